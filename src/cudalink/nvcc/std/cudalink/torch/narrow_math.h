// The overloads in std that <c10/util/BFloat16-math.h> has for Half and BFloat16. They round to that type.
// Without that header, std::exp(Half) and the others are the functions for float.
#pragma once
#include "../../cmath"
#include "bfloat16.h"
#include "half.h"
#include "traits.h"

namespace c10 {
template <class _Tp> constexpr bool is_reduced_floating_point_v = ::__cudalink::torch::__sixteen_bit<_Tp>;
template <class _Tp>
struct is_reduced_floating_point : ::__cudalink::torch::__constant<bool, is_reduced_floating_point_v<_Tp>> {};
}

namespace std {
using c10::is_reduced_floating_point;
using c10::is_reduced_floating_point_v;

#define __CUDALINK_TORCH_NARROW \
  template <class _Tp, ::__cudalink::torch::__when<is_reduced_floating_point_v<_Tp>> = 0> __device__ inline
#define __CUDALINK_TORCH_UNARY(_Name) \
  __CUDALINK_TORCH_NARROW _Tp _Name(_Tp __x) { return ::std::_Name(float(__x)); }
__CUDALINK_TORCH_UNARY(abs)
__CUDALINK_TORCH_UNARY(acos)
__CUDALINK_TORCH_UNARY(asin)
__CUDALINK_TORCH_UNARY(atan)
__CUDALINK_TORCH_UNARY(atanh)
__CUDALINK_TORCH_UNARY(ceil)
__CUDALINK_TORCH_UNARY(cos)
__CUDALINK_TORCH_UNARY(cosh)
__CUDALINK_TORCH_UNARY(erf)
__CUDALINK_TORCH_UNARY(erfc)
__CUDALINK_TORCH_UNARY(exp)
__CUDALINK_TORCH_UNARY(expm1)
__CUDALINK_TORCH_UNARY(floor)
__CUDALINK_TORCH_UNARY(lgamma)
__CUDALINK_TORCH_UNARY(log)
__CUDALINK_TORCH_UNARY(log10)
__CUDALINK_TORCH_UNARY(log1p)
__CUDALINK_TORCH_UNARY(log2)
__CUDALINK_TORCH_UNARY(nearbyint)
__CUDALINK_TORCH_UNARY(sin)
__CUDALINK_TORCH_UNARY(sinh)
__CUDALINK_TORCH_UNARY(sqrt)
__CUDALINK_TORCH_UNARY(tan)
__CUDALINK_TORCH_UNARY(tanh)
__CUDALINK_TORCH_UNARY(trunc)
#undef __CUDALINK_TORCH_UNARY

__CUDALINK_TORCH_NARROW bool isfinite(_Tp __x) { return ::std::isfinite(float(__x)); }
__CUDALINK_TORCH_NARROW _Tp rsqrt(_Tp __x) { return 1.0f / ::std::sqrt(float(__x)); }
__CUDALINK_TORCH_NARROW _Tp pow(_Tp __x, double __y) { return ::std::pow(float(__x), __y); }
__CUDALINK_TORCH_NARROW _Tp pow(_Tp __x, _Tp __y) { return ::std::pow(float(__x), float(__y)); }
__CUDALINK_TORCH_NARROW _Tp fmod(_Tp __x, _Tp __y) { return ::std::fmod(float(__x), float(__y)); }

// Neighbouring numbers of one sign have neighbouring bits.
__CUDALINK_TORCH_NARROW _Tp nextafter(_Tp __from, _Tp __to) {
  if (::isnan(float(__from)) || ::isnan(float(__to))) return __from + __to;
  const unsigned __size = __from.x & 0x7FFF, __wanted_size = __to.x & 0x7FFF;
  if (__from.x == __to.x || (__size == 0 && __wanted_size == 0)) return __to;
  if (__size == 0) return _Tp((__to.x & 0x8000) | 1, _Tp::from_bits());
  const bool __is_towards_zero = __wanted_size < __size || (__from.x ^ __to.x) & 0x8000;
  return _Tp(__is_towards_zero ? __from.x - 1 : __from.x + 1, _Tp::from_bits());
}
#undef __CUDALINK_TORCH_NARROW
}
