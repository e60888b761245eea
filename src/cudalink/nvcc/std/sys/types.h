#pragma once

typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef unsigned char u_int8_t;
typedef unsigned short u_int16_t;
typedef unsigned int u_int32_t;
typedef unsigned long u_int64_t;
typedef ptrdiff_t ssize_t;
#ifndef __CUDALINK_OWN_OFF_T
typedef long off_t;
#endif
#ifndef __CUDALINK_OWN_TIME_T
#if defined(__CUDALINK_WHOLE_FILE) && defined(__LP64__)
typedef long time_t;
#else
// This is the type that libcu++ gives it.
typedef long long time_t;
#endif
#endif
