// at::_isnan and at::_isinf, which take any of PyTorch's number types.
#pragma once
#include "traits.h"

namespace at {
template <class _Tp> __device__ inline bool _isnan(_Tp __x) {
  using namespace ::__cudalink::torch;
  if constexpr (__integer<_Tp>) return false;
  else if constexpr (__real<_Tp>) return ::isnan(__x);
  else if constexpr (__sixteen_bit<_Tp>) return ::isnan(static_cast<float>(__x));
  else if constexpr (__complex_number<_Tp>) return at::_isnan(__x.real()) || at::_isnan(__x.imag());
  else return __x.isnan();
}

template <class _Tp> __device__ inline bool _isinf(_Tp __x) {
  using namespace ::__cudalink::torch;
  if constexpr (__integer<_Tp>) return false;
  else if constexpr (__real<_Tp>) return ::isinf(__x);
  else if constexpr (__sixteen_bit<_Tp>) return ::isinf(static_cast<float>(__x));
  else return __x.isinf();
}
}
