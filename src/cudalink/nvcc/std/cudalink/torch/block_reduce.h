// at::native::cuda_utils: sums, maxima and other reductions over a warp or a block. Thread 0 gets the result.
#pragma once
#include "classify.h"
#include "limits.h"
#include "shuffles.h"

namespace __cudalink::torch {
// These have the two functions that WarpReduce asks of an operation.
struct __sum {
  template <class _Tp> __device__ _Tp combine(_Tp __a, _Tp __b) const { return __a += __b; }
  template <class _Tp> __device__ _Tp warp_shfl_down(_Tp __value, int __by) const {
    return WARP_SHFL_DOWN(__value, __by);
  }
};

struct __maximum : __sum {
  template <class _Tp> __device__ _Tp combine(_Tp __a, _Tp __b) const {
    if constexpr (__sixteen_bit<_Tp>) return at::_isnan(__b) || float(__a) < float(__b) ? __b : __a;
    else return at::_isnan(__b) || __a < __b ? __b : __a;
  }
};
}

namespace at::native::cuda_utils {
constexpr int kCUDABlockReduceNumThreads = 512;
__device__ constexpr int kCUDABlockReduceMaxThreads() { return 32 * 32; }

struct Block1D {
  __device__ static __forceinline__ int Tid() { return threadIdx.x; }
  __device__ static __forceinline__ int Warps() { return blockDim.x / 32; }
};

struct Block2D {
  __device__ static __forceinline__ int Tid() { return threadIdx.x + threadIdx.y * blockDim.x; }
  __device__ static __forceinline__ int Warps() { return blockDim.x * blockDim.y / 32; }
};

template <class _Tp, class _Operation> __device__ inline _Tp WarpReduce(_Tp __value, const _Operation &__operation) {
#pragma unroll
  for (int __by = 16; __by > 0; __by /= 2)
    __value = __operation.combine(__value, __operation.warp_shfl_down(__value, __by));
  return __value;
}

// Each warp leaves its result in shared memory, and the first warp reduces those.
template <class _Tp, class _Operation, class _Block = Block1D>
__device__ inline _Tp BlockReduce(_Tp __value, const _Operation &__operation, const _Tp &__neutral, _Tp *__of_warps) {
  const int __thread_number = _Block::Tid(), __lane = __thread_number % 32, __warp = __thread_number / 32;
  __value = WarpReduce(__value, __operation);
  // An earlier reduction may still be reading the same memory.
  __syncthreads();
  if (__lane == 0) __of_warps[__warp] = __value;
  __syncthreads();
  __value = __thread_number < _Block::Warps() ? __of_warps[__lane] : __neutral;
  return __warp == 0 ? WarpReduce(__value, __operation) : __value;
}

template <class _Tp> __device__ inline _Tp WarpReduceSum(_Tp __value) {
  return WarpReduce(__value, ::__cudalink::torch::__sum());
}
template <class _Tp> __device__ inline _Tp WarpReduceMax(_Tp __value) {
  return WarpReduce(__value, ::__cudalink::torch::__maximum());
}
template <class _Tp, class _Block = Block1D> __device__ inline _Tp BlockReduceSum(_Tp __value, _Tp *__of_warps) {
  return BlockReduce<_Tp, ::__cudalink::torch::__sum, _Block>(__value, {}, _Tp(0), __of_warps);
}
template <class _Tp, class _Block = Block1D> __device__ inline _Tp BlockReduceMax(_Tp __value, _Tp *__of_warps) {
  const _Tp __lowest = ::std::numeric_limits<_Tp>::lowest();
  return BlockReduce<_Tp, ::__cudalink::torch::__maximum, _Block>(__value, {}, __lowest, __of_warps);
}
}
