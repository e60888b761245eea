// at::native::fastAtomicAdd. For a 16-bit type it adds a pair, of which one half is zero, because that is faster.
#pragma once
#include "atomics.h"

namespace __cudalink::torch {
// The neighbour in the pair must be in the tensor too. If it is not, the element is added alone.
template <class _Pair, class _Tp, class _Index>
__device__ __forceinline__ void __add_in_pair(_Tp *__tensor, _Index __at, _Index __count, _Tp __value) {
  _Tp *const __element = __tensor + __at;
  const bool __is_first = reinterpret_cast<size_t>(__element) % sizeof(_Pair) == 0;
  if (__is_first && __at < __count - 1) {
    const unsigned __bits = __value.x;
    atomicAdd(reinterpret_cast<_Pair *>(__element), reinterpret_cast<const _Pair &>(__bits));
  } else if (!__is_first && __at > 0) {
    const unsigned __bits = static_cast<unsigned>(__value.x) << 16;
    atomicAdd(reinterpret_cast<_Pair *>(__element - 1), reinterpret_cast<const _Pair &>(__bits));
  } else {
    gpuAtomicAddNoReturn(__element, __value);
  }
}
}

namespace at::native {
template <class _Tp, class _Index>
__device__ __forceinline__ void fastSpecializedAtomicAdd(_Tp *__tensor, _Index __at, const _Index __count,
                                                         _Tp __value) {
  using namespace ::__cudalink::torch;
  if constexpr (__same<_Tp, Half> && __CUDA_ARCH__ >= 700) {
    __add_in_pair<__half2>(__tensor, __at, __count, __value);
  } else if constexpr (__same<_Tp, BFloat16> && __CUDA_ARCH__ >= 800) {
    __add_in_pair<__nv_bfloat162>(__tensor, __at, __count, __value);
  } else {
    gpuAtomicAddNoReturn(__tensor + __at, __value);
  }
}

template <class _Tp, class _Index>
__device__ __forceinline__ void fastAtomicAdd(_Tp *__tensor, _Index __at, const _Index __count, _Tp __value,
                                              bool __is_fast) {
  if (__is_fast) fastSpecializedAtomicAdd(__tensor, __at, __count, __value);
  else gpuAtomicAddNoReturn(__tensor + __at, __value);
}
}
