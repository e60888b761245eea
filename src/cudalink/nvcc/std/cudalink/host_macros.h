// Under nvcc, the host's compiler and its C library define these before every source.
// Those that promise GCC or an operating system are left out, because code behind them would not compile.
#pragma once

#include "begin_macros.h"
#define __ORDER_LITTLE_ENDIAN__ 1234
#define __ORDER_BIG_ENDIAN__ 4321
#define __ORDER_PDP_ENDIAN__ 3412
#define __BYTE_ORDER__ __ORDER_LITTLE_ENDIAN__
#define __FLOAT_WORD_ORDER__ __ORDER_LITTLE_ENDIAN__
#define __LITTLE_ENDIAN 1234
#define __BIG_ENDIAN 4321
#define __PDP_ENDIAN 3412
#define __BYTE_ORDER __LITTLE_ENDIAN
#define __FLOAT_WORD_ORDER __BYTE_ORDER
#ifndef __CUDALINK_OWN_LITTLE_ENDIAN
#define LITTLE_ENDIAN __LITTLE_ENDIAN
#endif
#ifndef __CUDALINK_OWN_BIG_ENDIAN
#define BIG_ENDIAN __BIG_ENDIAN
#endif
#ifndef __CUDALINK_OWN_PDP_ENDIAN
#define PDP_ENDIAN __PDP_ENDIAN
#endif
#ifndef __CUDALINK_OWN_BYTE_ORDER
#define BYTE_ORDER __BYTE_ORDER
#endif

#define __CHAR_BIT__ 8
#define __SIZEOF_SHORT__ 2
#define __SIZEOF_INT__ 4
#define __SIZEOF_LONG_LONG__ 8
#define __SIZEOF_FLOAT__ 4
#define __SIZEOF_DOUBLE__ 8
#define __SIZEOF_POINTER__ 8
#define __SIZEOF_SIZE_T__ 8
#define __SIZEOF_PTRDIFF_T__ 8
#define __WORDSIZE 64
#define __SCHAR_MAX__ 127
#define __SHRT_MAX__ 32767
#define __INT_MAX__ 2147483647
#define __LONG_LONG_MAX__ 9223372036854775807LL
#ifdef __LP64__
#define _LP64 1
#define __SIZEOF_LONG__ 8
#define __LONG_MAX__ 9223372036854775807L
#define __SIZE_MAX__ 18446744073709551615UL
#else
#define __SIZEOF_LONG__ 4
#define __LONG_MAX__ 2147483647L
#define __SIZE_MAX__ 18446744073709551615ULL
#endif
#include "end_macros.h"
