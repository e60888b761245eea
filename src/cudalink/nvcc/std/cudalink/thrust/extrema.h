// This gives thrust::min and thrust::max. Thrust's own header for them also has algorithms that NVRTC cannot compile.
#pragma once
#include <thrust/detail/config.h>

#if __has_include(<thrust/detail/minmax.h>)
#include <thrust/detail/minmax.h>
#else
#include <cuda/std/__algorithm/max.h>
#include <cuda/std/__algorithm/min.h>

THRUST_NAMESPACE_BEGIN
using ::cuda::std::max;
using ::cuda::std::min;
THRUST_NAMESPACE_END
#endif
