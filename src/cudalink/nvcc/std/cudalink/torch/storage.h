// The types that only wrap bits: quantised integers, and pairs of 4-bit floats.
#pragma once
#include "namespaces.h"

namespace c10 {
#define __CUDALINK_TORCH_WRAPPER(_Name, _Bits)                \
  struct _Name {                                              \
    using underlying = _Bits;                                 \
    _Bits val_;                                               \
    _Name() = default;                                        \
    __device__ explicit _Name(_Bits __bits) : val_(__bits) {} \
  };
__CUDALINK_TORCH_WRAPPER(qint8, signed char)
__CUDALINK_TORCH_WRAPPER(quint8, unsigned char)
__CUDALINK_TORCH_WRAPPER(qint32, int)
__CUDALINK_TORCH_WRAPPER(quint4x2, unsigned char)
__CUDALINK_TORCH_WRAPPER(quint2x4, unsigned char)
__CUDALINK_TORCH_WRAPPER(Float4_e2m1fn_x2, unsigned char)
#undef __CUDALINK_TORCH_WRAPPER

__device__ inline bool operator==(const Float4_e2m1fn_x2 &__a, const Float4_e2m1fn_x2 &__b) {
  return __a.val_ == __b.val_;
}
__device__ inline bool operator!=(const Float4_e2m1fn_x2 &__a, const Float4_e2m1fn_x2 &__b) { return !(__a == __b); }
}
