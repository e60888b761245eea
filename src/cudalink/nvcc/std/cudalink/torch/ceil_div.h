// Division of integers that rounds up.
#pragma once
#include "traits.h"

namespace at {
template <class _Tp, class = ::__cudalink::torch::__when<::__cudalink::torch::__integer<_Tp>>>
__device__ __forceinline__ _Tp ceil_div(_Tp __a, _Tp __b) {
  return (__a + __b - 1) / __b;
}
template <class _Tp> __device__ __forceinline__ _Tp round_up(_Tp __a, _Tp __b) { return at::ceil_div(__a, __b) * __b; }
}
