// GCC's keywords, macros and built-in functions, which nvcc takes from the host's compiler and NVRTC lacks.
#pragma once
#include "constants.h"

namespace __cudalink {
template <class _Tp> struct referred { typedef _Tp type; };
template <class _Tp> struct referred<_Tp &> { typedef _Tp type; };
template <class _Tp> struct referred<_Tp &&> { typedef _Tp type; };
template <class _Tp> using referred_t = typename referred<_Tp>::type;

// These count by recursion, for constant expressions. At run time the functions below use one instruction.
typedef unsigned long long __word;
__device__ constexpr int count_ones(__word __x) { return __x ? 1 + count_ones(__x & (__x - 1)) : 0; }
__device__ constexpr int count_digits(__word __x) { return __x ? 1 + count_digits(__x >> 1) : 0; }
__device__ constexpr int count_trailing_zeros(__word __x) { return count_ones(~__x & (__x - 1)); }

template <class _Tp> __device__ constexpr int popcount(_Tp __x) {
  return __builtin_is_constant_evaluated() ? count_ones(__x) : sizeof(_Tp) == 4 ? __popc(__x) : __popcll(__x);
}
template <class _Tp> __device__ constexpr int clz(_Tp __x) {
  return __builtin_is_constant_evaluated() ? 8 * int(sizeof(_Tp)) - count_digits(__x)
                                           : sizeof(_Tp) == 4 ? __clz(__x) : __clzll(__x);
}
template <class _Tp> __device__ constexpr int ctz(_Tp __x) {
  return __builtin_is_constant_evaluated() ? count_trailing_zeros(__x)
                                           : sizeof(_Tp) == 4 ? __clz(__brev(__x)) : __clzll(__brevll(__x));
}
template <class _Tp> __device__ constexpr int ffs(_Tp __x) {
  return __builtin_is_constant_evaluated() ? count_digits(__x & -__x) : sizeof(_Tp) == 4 ? __ffs(__x) : __ffsll(__x);
}
template <class _Tp> __device__ constexpr int parity(_Tp __x) { return popcount(__x) & 1; }

__device__ constexpr unsigned short bswap16(unsigned short __x) { return __x << 8 | __x >> 8; }
__device__ constexpr unsigned bswap32(unsigned __x) {
  return __x << 24 | (__x & 0xff00) << 8 | (__x >> 8 & 0xff00) | __x >> 24;
}
__device__ constexpr size_t bswap64(size_t __x) { return size_t(bswap32(__x)) << 32 | bswap32(__x >> 32); }

template <class _Tp, int _PayloadLength> __device__ constexpr _Tp nan_without() {
  static_assert(_PayloadLength == 0, "A NaN with a payload has to be made with __int_as_float.");
  return __special<_Tp>::nan;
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
#define __FLT_EPSILON__ 1.1920928955078125e-7F
#define __FLT_MAX__ 3.40282347e+38F
#define __FLT_MIN__ 1.17549435e-38F
#define __DBL_EPSILON__ 2.2204460492503131e-16
#define __DBL_MAX__ 1.7976931348623157e+308
#define __DBL_MIN__ 2.2250738585072014e-308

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

#define __builtin_inf() (+::__cudalink::__special<double>::infinity)
#define __builtin_inff() (+::__cudalink::__special<float>::infinity)
#define __builtin_huge_valf() __builtin_inff()
#define __builtin_nanf(payload) __cudalink::nan_without<float, sizeof(payload) - 1>()
// An old libcu++ has these two already, and constants.h has mended them.
#ifndef __builtin_huge_val
#define __builtin_huge_val() __builtin_inf()
#define __builtin_nan(payload) __cudalink::nan_without<double, sizeof(payload) - 1>()
#endif

// A cast picks the overload for double, which is the only one that GCC has.
#define __builtin_ceil(...) static_cast<double (*)(double)>(::ceil)(__VA_ARGS__)
#define __builtin_ceilf(...) ::ceilf(__VA_ARGS__)
#define __builtin_cos(...) static_cast<double (*)(double)>(::cos)(__VA_ARGS__)
#define __builtin_cosf(...) ::cosf(__VA_ARGS__)
#define __builtin_exp(...) static_cast<double (*)(double)>(::exp)(__VA_ARGS__)
#define __builtin_expf(...) ::expf(__VA_ARGS__)
#define __builtin_exp2(...) static_cast<double (*)(double)>(::exp2)(__VA_ARGS__)
#define __builtin_exp2f(...) ::exp2f(__VA_ARGS__)
#define __builtin_fabs(...) static_cast<double (*)(double)>(::fabs)(__VA_ARGS__)
#define __builtin_fabsf(...) ::fabsf(__VA_ARGS__)
#define __builtin_floor(...) static_cast<double (*)(double)>(::floor)(__VA_ARGS__)
#define __builtin_floorf(...) ::floorf(__VA_ARGS__)
#define __builtin_fma(...) static_cast<double (*)(double, double, double)>(::fma)(__VA_ARGS__)
#define __builtin_fmaf(...) ::fmaf(__VA_ARGS__)
#define __builtin_fmax(...) static_cast<double (*)(double, double)>(::fmax)(__VA_ARGS__)
#define __builtin_fmaxf(...) ::fmaxf(__VA_ARGS__)
#define __builtin_fmin(...) static_cast<double (*)(double, double)>(::fmin)(__VA_ARGS__)
#define __builtin_fminf(...) ::fminf(__VA_ARGS__)
#define __builtin_log(...) static_cast<double (*)(double)>(::log)(__VA_ARGS__)
#define __builtin_logf(...) ::logf(__VA_ARGS__)
#define __builtin_log2(...) static_cast<double (*)(double)>(::log2)(__VA_ARGS__)
#define __builtin_log2f(...) ::log2f(__VA_ARGS__)
#define __builtin_pow(...) static_cast<double (*)(double, double)>(::pow)(__VA_ARGS__)
#define __builtin_powf(...) ::powf(__VA_ARGS__)
#define __builtin_rint(...) static_cast<double (*)(double)>(::rint)(__VA_ARGS__)
#define __builtin_rintf(...) ::rintf(__VA_ARGS__)
#define __builtin_round(...) static_cast<double (*)(double)>(::round)(__VA_ARGS__)
#define __builtin_roundf(...) ::roundf(__VA_ARGS__)
#define __builtin_sin(...) static_cast<double (*)(double)>(::sin)(__VA_ARGS__)
#define __builtin_sinf(...) ::sinf(__VA_ARGS__)
#define __builtin_sqrt(...) static_cast<double (*)(double)>(::sqrt)(__VA_ARGS__)
#define __builtin_sqrtf(...) ::sqrtf(__VA_ARGS__)
#define __builtin_tanh(...) static_cast<double (*)(double)>(::tanh)(__VA_ARGS__)
#define __builtin_tanhf(...) ::tanhf(__VA_ARGS__)
#define __builtin_trunc(...) static_cast<double (*)(double)>(::trunc)(__VA_ARGS__)
#define __builtin_truncf(...) ::truncf(__VA_ARGS__)
#define __builtin_signbit(...) ::signbit(__VA_ARGS__)
#define __builtin_abs(...) ::abs(static_cast<int>(__VA_ARGS__))
#define __builtin_labs(...) ::labs(__VA_ARGS__)
#define __builtin_llabs(...) ::llabs(__VA_ARGS__)

#define __builtin_memcpy(...) memcpy(__VA_ARGS__)
#define __builtin_memset(...) memset(__VA_ARGS__)
#define __builtin_printf(...) printf(__VA_ARGS__)
#define __builtin_trap() __trap()
#include "end_macros.h"
