// WARP_SHFL and its kin, which are CUDA's warp functions with the mask last, and the whole warp as its default.
#pragma once
#include "half.h"

__device__ __forceinline__ unsigned ACTIVE_MASK() { return __activemask(); }
__device__ __forceinline__ void WARP_SYNC(unsigned __mask = ~0u) { __syncwarp(__mask); }
__device__ __forceinline__ unsigned WARP_BALLOT(int __vote, unsigned __mask = ~0u) {
  return __ballot_sync(__mask, __vote);
}

#define __CUDALINK_TORCH_SHUFFLE(_Name, _Lane, _Cuda)                                                              \
  template <class _Tp>                                                                                             \
  __device__ __forceinline__ _Tp _Name(_Tp __value, _Lane __lane, int __width = warpSize, unsigned __mask = ~0u) { \
    return _Cuda(__mask, __value, __lane, __width);                                                                \
  }
__CUDALINK_TORCH_SHUFFLE(WARP_SHFL, int, __shfl_sync)
__CUDALINK_TORCH_SHUFFLE(WARP_SHFL_XOR, int, __shfl_xor_sync)
__CUDALINK_TORCH_SHUFFLE(WARP_SHFL_UP, unsigned, __shfl_up_sync)
__CUDALINK_TORCH_SHUFFLE(WARP_SHFL_DOWN, unsigned, __shfl_down_sync)
#undef __CUDALINK_TORCH_SHUFFLE

// PyTorch has these two forms for the shuffle down alone.
template <>
__device__ __forceinline__ c10::Half WARP_SHFL_DOWN<c10::Half>(c10::Half __value, unsigned __lane, int __width,
                                                               unsigned __mask) {
  return c10::Half(WARP_SHFL_DOWN(__value.x, __lane, __width, __mask), c10::Half::from_bits());
}

template <class _Tp>
__device__ __forceinline__ c10::complex<_Tp> WARP_SHFL_DOWN(c10::complex<_Tp> __value, unsigned __lane,
                                                            int __width = warpSize, unsigned __mask = ~0u) {
  return c10::complex<_Tp>(__shfl_down_sync(__mask, __value.real_, __lane, __width),
                           __shfl_down_sync(__mask, __value.imag_, __lane, __width));
}

template <class _Tp> __device__ __forceinline__ _Tp doLdg(const _Tp *__address) { return __ldg(__address); }
