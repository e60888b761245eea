#pragma once

typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef ptrdiff_t ssize_t;
#ifndef __CUDALINK_OWN_OFF_T
typedef long off_t;
#endif
// This is the type that libcu++ gives it.
#ifndef __CUDALINK_OWN_TIME_T
typedef long long time_t;
#endif
