// c10::BFloat16. Unlike Half, it becomes CUDA's type only through a cast.
#pragma once
#include <cuda_bf16.h>

#include "arithmetic.h"

namespace __cudalink::torch {
__device__ inline unsigned short __bfloat16_bits(float __value) {
#if __CUDA_ARCH__ >= 800
  return __bfloat16_as_ushort(__float2bfloat16(__value));
#else
  // Older GPUs have no instruction for this. PyTorch gives them another NaN than CUDA's conversion does.
  if (__value != __value) return 0x7FC0;
  const unsigned __bits = __float_as_uint(__value);
  const unsigned __is_odd = __bits >> 16 & 1;
  return (__bits + 0x7FFF + __is_odd) >> 16;
#endif
}
}

namespace c10 {
struct alignas(2) BFloat16 {
  __CUDALINK_TORCH_BITS(BFloat16, unsigned short)
  __device__ BFloat16(float __value) : x(::__cudalink::torch::__bfloat16_bits(__value)) {}
  __device__ BFloat16(const __nv_bfloat16 &__value) : x(reinterpret_cast<const unsigned short &>(__value)) {}
  __device__ operator float() const { return __bfloat162float(reinterpret_cast<const __nv_bfloat16 &>(x)); }
  __device__ explicit operator __nv_bfloat16() const { return reinterpret_cast<const __nv_bfloat16 &>(x); }
};

__CUDALINK_TORCH_ARITHMETIC(BFloat16)

__device__ inline BFloat16 operator-(const BFloat16 &__a) { return -static_cast<float>(__a); }
__device__ inline bool operator<(BFloat16 &__a, BFloat16 &__b) { return float(__a) < float(__b); }
__device__ inline bool operator>(BFloat16 &__a, BFloat16 &__b) { return float(__a) > float(__b); }

// In PyTorch these three change their left side, as |=, ^= and &= would.
__device__ inline BFloat16 &operator|(BFloat16 &__a, const BFloat16 &__b) { return __a.x |= __b.x, __a; }
__device__ inline BFloat16 &operator^(BFloat16 &__a, const BFloat16 &__b) { return __a.x ^= __b.x, __a; }
__device__ inline BFloat16 &operator&(BFloat16 &__a, const BFloat16 &__b) { return __a.x &= __b.x, __a; }

__device__ inline BFloat16 __ldg(const BFloat16 *__address) {
#if __CUDA_ARCH__ >= 800
  return ::__ldg(reinterpret_cast<const __nv_bfloat16 *>(__address));
#else
  return *__address;
#endif
}
}
