#pragma once

typedef unsigned short ushort;
typedef unsigned int uint;
typedef unsigned long ulong;
typedef ptrdiff_t ssize_t;
typedef long off_t;
// This is the type that libcu++ gives it.
typedef long long time_t;
