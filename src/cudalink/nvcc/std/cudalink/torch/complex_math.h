// The maths of c10::complex. PyTorch leaves nearly all of it to Thrust, and so does this header.
#pragma once
#include "../../cmath"
#include "complex.h"

#ifdef __CUDALINK_TORCH_WITH_THRUST
namespace c10 {
template <class _Tp> __device__ inline complex<_Tp> polar(const _Tp &__size, const _Tp &__angle = _Tp()) {
  return complex<_Tp>(::thrust::polar(__size, __angle));
}
}

namespace std {
template <class _Tp> __device__ inline _Tp abs(const c10::complex<_Tp> &__z) {
  return ::thrust::abs(static_cast<::thrust::complex<_Tp>>(__z));
}
}

namespace c10_complex_math {
#define __CUDALINK_TORCH_THRUST(__z) static_cast<::thrust::complex<_Tp>>(__z)
#define __CUDALINK_TORCH_UNARY(_Name)                                                            \
  template <class _Tp> __device__ inline c10::complex<_Tp> _Name(const c10::complex<_Tp> &__z) { \
    return c10::complex<_Tp>(::thrust::_Name(__CUDALINK_TORCH_THRUST(__z)));                     \
  }
__CUDALINK_TORCH_UNARY(acos)
__CUDALINK_TORCH_UNARY(acosh)
__CUDALINK_TORCH_UNARY(asin)
__CUDALINK_TORCH_UNARY(asinh)
__CUDALINK_TORCH_UNARY(atan)
__CUDALINK_TORCH_UNARY(atanh)
__CUDALINK_TORCH_UNARY(cos)
__CUDALINK_TORCH_UNARY(cosh)
__CUDALINK_TORCH_UNARY(exp)
__CUDALINK_TORCH_UNARY(log)
__CUDALINK_TORCH_UNARY(log10)
__CUDALINK_TORCH_UNARY(sin)
__CUDALINK_TORCH_UNARY(sinh)
__CUDALINK_TORCH_UNARY(sqrt)
__CUDALINK_TORCH_UNARY(tan)
__CUDALINK_TORCH_UNARY(tanh)
#undef __CUDALINK_TORCH_UNARY

template <class _Tp>
__device__ inline c10::complex<_Tp> pow(const c10::complex<_Tp> &__z, const c10::complex<_Tp> &__w) {
  return c10::complex<_Tp>(::thrust::pow(__CUDALINK_TORCH_THRUST(__z), __CUDALINK_TORCH_THRUST(__w)));
}
template <class _Tp> __device__ inline c10::complex<_Tp> pow(const c10::complex<_Tp> &__z, const _Tp &__x) {
  return c10::complex<_Tp>(::thrust::pow(__CUDALINK_TORCH_THRUST(__z), __x));
}
template <class _Tp> __device__ inline c10::complex<_Tp> pow(const _Tp &__x, const c10::complex<_Tp> &__z) {
  return c10::complex<_Tp>(::thrust::pow(__x, __CUDALINK_TORCH_THRUST(__z)));
}

// With mixed types, PyTorch rounds the result to the type of the first argument, and only then widens it.
template <class _Tp, class _Up>
__device__ inline c10::complex<decltype(_Tp() * _Up())> pow(const c10::complex<_Tp> &__z,
                                                            const c10::complex<_Up> &__w) {
  return c10::complex<_Tp>(::thrust::pow(__CUDALINK_TORCH_THRUST(__z), __CUDALINK_TORCH_THRUST(__w)));
}
template <class _Tp, class _Up>
__device__ inline c10::complex<decltype(_Tp() * _Up())> pow(const c10::complex<_Tp> &__z, const _Up &__x) {
  return c10::complex<_Tp>(::thrust::pow(__CUDALINK_TORCH_THRUST(__z), __x));
}
template <class _Tp, class _Up>
__device__ inline c10::complex<decltype(_Tp() * _Up())> pow(const _Tp &__x, const c10::complex<_Up> &__z) {
  return c10::complex<_Tp>(::thrust::pow(__x, __CUDALINK_TORCH_THRUST(__z)));
}
#undef __CUDALINK_TORCH_THRUST

template <class _Tp> __device__ inline c10::complex<_Tp> log2(const c10::complex<_Tp> &__z) {
  return c10_complex_math::log(__z) / c10::complex<_Tp>(::log(2.0), 0.0);
}

// Near zero, the square of |1 + z| is computed without its 1, which would swallow the digits.
template <class _Tp> __device__ inline c10::complex<_Tp> log1p(const c10::complex<_Tp> &__z) {
  const _Tp __re = __z.real(), __im = __z.imag();
  const _Tp __size = ::std::abs(__z), __angle = ::std::atan2(__im, __re + _Tp(1));
  if (!(__size < 0.5)) return {::std::log(::std::hypot(__re + 1, __im)), __angle};
  const _Tp __square_less_one = __re * (_Tp(2) + __re) + __im * __im;
  return {__square_less_one == 0 ? __re : _Tp(0.5) * ::std::log1p(__square_less_one), __angle};
}

// This uses cos(y) - 1 = -2 sin(y / 2)^2, for the same reason.
template <class _Tp> __device__ inline c10::complex<_Tp> expm1(const c10::complex<_Tp> &__z) {
  const _Tp __re = __z.real(), __im = __z.imag(), __sine_of_half = ::std::sin(__im / 2);
  return {::std::expm1(__re) * ::std::cos(__im) - _Tp(2) * __sine_of_half * __sine_of_half,
          ::std::exp(__re) * ::std::sin(__im)};
}
}

// These functions can be called both with std:: and without it.
#define __CUDALINK_TORCH_EXPORT(_Name) \
  using c10_complex_math::_Name;       \
  namespace std { using c10_complex_math::_Name; }
__CUDALINK_TORCH_EXPORT(acos)
__CUDALINK_TORCH_EXPORT(acosh)
__CUDALINK_TORCH_EXPORT(asin)
__CUDALINK_TORCH_EXPORT(asinh)
__CUDALINK_TORCH_EXPORT(atan)
__CUDALINK_TORCH_EXPORT(atanh)
__CUDALINK_TORCH_EXPORT(cos)
__CUDALINK_TORCH_EXPORT(cosh)
__CUDALINK_TORCH_EXPORT(exp)
__CUDALINK_TORCH_EXPORT(expm1)
__CUDALINK_TORCH_EXPORT(log)
__CUDALINK_TORCH_EXPORT(log10)
__CUDALINK_TORCH_EXPORT(log1p)
__CUDALINK_TORCH_EXPORT(log2)
__CUDALINK_TORCH_EXPORT(pow)
__CUDALINK_TORCH_EXPORT(sin)
__CUDALINK_TORCH_EXPORT(sinh)
__CUDALINK_TORCH_EXPORT(sqrt)
__CUDALINK_TORCH_EXPORT(tan)
__CUDALINK_TORCH_EXPORT(tanh)
#undef __CUDALINK_TORCH_EXPORT
#endif
