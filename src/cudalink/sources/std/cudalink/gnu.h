// GCC's keywords, macros and built-in functions, which nvcc takes from the host's compiler and NVRTC lacks.
#pragma once
#include "../cfloat"
#include "../cstdint"
#include "constants.h"

namespace __cudalink {
template <class T> struct referred { typedef T type; };
template <class T> struct referred<T &> { typedef T type; };
template <class T> struct referred<T &&> { typedef T type; };
template <class T> using referred_t = typename referred<T>::type;

// These count by recursion, for constant expressions. At run time the functions below use one instruction.
typedef unsigned long long word;
__device__ constexpr int count_ones(word x) { return x ? 1 + count_ones(x & (x - 1)) : 0; }
__device__ constexpr int count_digits(word x) { return x ? 1 + count_digits(x >> 1) : 0; }
__device__ constexpr int count_trailing_zeros(word x) { return count_ones(~x & (x - 1)); }

template <class T> __device__ constexpr int popcount(T x) {
  return __builtin_is_constant_evaluated() ? count_ones(x) : sizeof(T) == 4 ? __popc(x) : __popcll(x);
}
template <class T> __device__ constexpr int clz(T x) {
  return __builtin_is_constant_evaluated() ? 8 * int(sizeof(T)) - count_digits(x)
                                           : sizeof(T) == 4 ? __clz(x) : __clzll(x);
}
template <class T> __device__ constexpr int ctz(T x) {
  return __builtin_is_constant_evaluated() ? count_trailing_zeros(x)
                                           : sizeof(T) == 4 ? __clz(__brev(x)) : __clzll(__brevll(x));
}
template <class T> __device__ constexpr int ffs(T x) { return x ? ctz(x) + 1 : 0; }
template <class T> __device__ constexpr int parity(T x) { return popcount(x) & 1; }

__device__ constexpr uint16_t bswap16(uint16_t x) { return uint16_t(x << 8 | x >> 8); }
__device__ constexpr uint32_t bswap32(uint32_t x) {
  return x << 24 | (x & 0xff00) << 8 | (x >> 8 & 0xff00) | x >> 24;
}
__device__ constexpr uint64_t bswap64(uint64_t x) { return uint64_t(bswap32(x)) << 32 | bswap32(x >> 32); }

template <class T, int PayloadLength> __device__ constexpr T nan_without() {
  static_assert(PayloadLength == 0, "A NaN with a payload has to be made with __int_as_float.");
  return special<T>::nan;
}
}

#include "begin_macros.h"
#define __alignof alignof
#define __asm asm
#define __asm__ asm
#define __const const
#define __const__ const
#define __extension__
#define __null nullptr
#define __signed signed
#define __signed__ signed
#define __typeof(...) ::__cudalink::referred_t<decltype(__VA_ARGS__)>
#define __typeof__(...) __typeof(__VA_ARGS__)
#define typeof(...) __typeof(__VA_ARGS__)
#define __volatile volatile

#define __SIZE_TYPE__ decltype(sizeof(0))
#define __PTRDIFF_TYPE__ decltype((char *)0 - (char *)0)
#define __SCHAR_MAX__ 127
#define __SHRT_MAX__ 32767
#define __INT_MAX__ 2147483647
#define __LONG_MAX__ LONG_MAX
#define __LONG_LONG_MAX__ 9223372036854775807LL
#define __SIZE_MAX__ SIZE_MAX
#define __FLT_EPSILON__ FLT_EPSILON
#define __FLT_MAX__ FLT_MAX
#define __FLT_MIN__ FLT_MIN
#define __DBL_EPSILON__ DBL_EPSILON
#define __DBL_MAX__ DBL_MAX
#define __DBL_MIN__ DBL_MIN

#define __builtin_clz(...) __cudalink::clz<unsigned>(__VA_ARGS__)
#define __builtin_clzl(...) __cudalink::clz<unsigned long>(__VA_ARGS__)
#define __builtin_clzll(...) __cudalink::clz<unsigned long long>(__VA_ARGS__)
#define __builtin_ctz(...) __cudalink::ctz<unsigned>(__VA_ARGS__)
#define __builtin_ctzl(...) __cudalink::ctz<unsigned long>(__VA_ARGS__)
#define __builtin_ctzll(...) __cudalink::ctz<unsigned long long>(__VA_ARGS__)
#define __builtin_ffs(...) __cudalink::ffs<unsigned>(__VA_ARGS__)
#define __builtin_ffsl(...) __cudalink::ffs<unsigned long>(__VA_ARGS__)
#define __builtin_ffsll(...) __cudalink::ffs<unsigned long long>(__VA_ARGS__)
#define __builtin_parity(...) __cudalink::parity<unsigned>(__VA_ARGS__)
#define __builtin_parityl(...) __cudalink::parity<unsigned long>(__VA_ARGS__)
#define __builtin_parityll(...) __cudalink::parity<unsigned long long>(__VA_ARGS__)
#define __builtin_popcount(...) __cudalink::popcount<unsigned>(__VA_ARGS__)
#define __builtin_popcountl(...) __cudalink::popcount<unsigned long>(__VA_ARGS__)
#define __builtin_popcountll(...) __cudalink::popcount<unsigned long long>(__VA_ARGS__)
#define __builtin_bswap16(...) __cudalink::bswap16(__VA_ARGS__)
#define __builtin_bswap32(...) __cudalink::bswap32(__VA_ARGS__)
#define __builtin_bswap64(...) __cudalink::bswap64(__VA_ARGS__)

#define __builtin_inf() (+::__cudalink::special<double>::infinity)
#define __builtin_inff() (+::__cudalink::special<float>::infinity)
#define __builtin_huge_valf() __builtin_inff()
#define __builtin_nanf(payload) __cudalink::nan_without<float, sizeof(payload) - 1>()
// An old libcu++ has these two already, and constants.h has mended them.
#ifndef __builtin_huge_val
#define __builtin_huge_val() __builtin_inf()
#define __builtin_nan(payload) __cudalink::nan_without<double, sizeof(payload) - 1>()
#endif

#define __builtin_alloca(...) alloca(__VA_ARGS__)
#define __builtin_memcpy(...) memcpy(__VA_ARGS__)
#define __builtin_memset(...) memset(__VA_ARGS__)
#define __builtin_printf(...) printf(__VA_ARGS__)
#define __builtin_trap() __trap()
#include "end_macros.h"
