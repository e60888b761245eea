// at::native::memory::aligned_vector, which the GPU loads and stores with one instruction.
#pragma once
#include "traits.h"

namespace at::native::memory {
template <class _Tp, int _Count> struct alignas(sizeof(_Tp) * _Count) aligned_vector { _Tp val[_Count]; };

template <int _Count, class _Tp>
__device__ aligned_vector<_Tp, _Count> load_vector(const _Tp *__start, unsigned __number) {
  return reinterpret_cast<const aligned_vector<_Tp, _Count> *>(__start)[__number];
}

// A tensor of bool can hold other bytes than 0 and 1.
template <int _Count> __device__ aligned_vector<bool, _Count> load_vector(const bool *__start, unsigned __number) {
  const auto __bytes = load_vector<_Count>(reinterpret_cast<const unsigned char *>(__start), __number);
  aligned_vector<bool, _Count> __flags;
  for (int __at = 0; __at < _Count; ++__at) __flags.val[__at] = __bytes.val[__at] != 0;
  return __flags;
}
}
