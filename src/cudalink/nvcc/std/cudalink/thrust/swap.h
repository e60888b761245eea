// This gives thrust::swap. Thrust's own header for it also has an algorithm that NVRTC cannot compile.
#pragma once
#include <thrust/detail/config.h>

#include <cuda/std/utility>

THRUST_NAMESPACE_BEGIN
using ::cuda::std::swap;
THRUST_NAMESPACE_END
