// What PyTorch sizes its own grids with.
#pragma once
#include "namespaces.h"

namespace at::cuda {
template <class _Tp> __device__ __forceinline__ _Tp ATenCeilDiv(_Tp __a, _Tp __b) { return (__a + __b - 1) / __b; }

namespace detail {
constexpr int CUDA_NUM_THREADS = 1024;
}
}
