// at::numeric_limits, whose bounds are the infinities where a type has them.
#pragma once
#include "limits.h"

namespace at {
template <class _Tp> struct numeric_limits {
  using _Limits = ::std::numeric_limits<_Tp>;
  __device__ static _Tp lowest() { return _Limits::lowest(); }
  __device__ static _Tp max() { return _Limits::max(); }
  __device__ static _Tp lower_bound() {
    if constexpr (_Limits::has_infinity) return -_Limits::infinity();
    else return lowest();
  }
  __device__ static _Tp upper_bound() {
    if constexpr (_Limits::has_infinity) return _Limits::infinity();
    else return max();
  }
};
}
