// A thread's lane in its warp, the masks of the lanes around it, and fields of bits.
#pragma once
#include "namespaces.h"

namespace at::cuda {
#define __CUDALINK_TORCH_REGISTER(_Result, _Name, _Register) \
  __device__ __forceinline__ _Result _Name() {               \
    _Result __value;                                         \
    asm("mov.u32 %0, %%" _Register ";" : "=r"(__value));     \
    return __value;                                          \
  }
__CUDALINK_TORCH_REGISTER(int, getLaneId, "laneid")
__CUDALINK_TORCH_REGISTER(unsigned, getLaneMaskLt, "lanemask_lt")
__CUDALINK_TORCH_REGISTER(unsigned, getLaneMaskLe, "lanemask_le")
__CUDALINK_TORCH_REGISTER(unsigned, getLaneMaskGt, "lanemask_gt")
__CUDALINK_TORCH_REGISTER(unsigned, getLaneMaskGe, "lanemask_ge")
#undef __CUDALINK_TORCH_REGISTER

template <class _Tp> struct Bitfield {
  static_assert(_Tp(-1) > 0 && sizeof(_Tp) >= 4, "Bitfield takes an unsigned integer of 32 or 64 bits.");

  __device__ static __forceinline__ _Tp getBitfield(_Tp __whole, int __start, int __length) {
    _Tp __field;
    if constexpr (sizeof(_Tp) == 4)
      asm("bfe.u32 %0, %1, %2, %3;" : "=r"(__field) : "r"(__whole), "r"(__start), "r"(__length));
    else asm("bfe.u64 %0, %1, %2, %3;" : "=l"(__field) : "l"(__whole), "r"(__start), "r"(__length));
    return __field;
  }

  __device__ static __forceinline__ _Tp setBitfield(_Tp __whole, _Tp __field, int __start, int __length) {
    _Tp __changed;
    if constexpr (sizeof(_Tp) == 4) {
      asm("bfi.b32 %0, %1, %2, %3, %4;" : "=r"(__changed) : "r"(__field), "r"(__whole), "r"(__start), "r"(__length));
    } else {
      asm("bfi.b64 %0, %1, %2, %3, %4;" : "=l"(__changed) : "l"(__field), "l"(__whole), "r"(__start), "r"(__length));
    }
    return __changed;
  }
};
}
