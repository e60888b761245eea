// c10::Half. It uses none of CUDA's operators or conversions for __half, which PyTorch's default flags turn off.
#pragma once
#include <cuda_fp16.h>

#include "arithmetic.h"

namespace c10 {
struct alignas(2) Half {
  __CUDALINK_TORCH_BITS(Half, unsigned short)
  __device__ Half(float __value) : x(__half_as_ushort(__float2half(__value))) {}
  __device__ Half(const __half &__value) : x(__half_as_ushort(__value)) {}
  __device__ operator float() const { return __half2float(__ushort_as_half(x)); }
  __device__ operator __half() const { return __ushort_as_half(x); }
};

__CUDALINK_TORCH_ARITHMETIC(Half)

__device__ inline Half operator-(const Half &__a) {
#if __CUDA_ARCH__ >= 530
  return __hneg(__ushort_as_half(__a.x));
#else
  return -static_cast<float>(__a);
#endif
}

__device__ inline Half __ldg(const Half *__address) { return ::__ldg(reinterpret_cast<const __half *>(__address)); }
}
