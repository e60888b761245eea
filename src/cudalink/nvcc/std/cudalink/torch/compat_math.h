// c10::cuda::compat, which has CUDA's maths for float and double under one name each.
#pragma once
#include "namespaces.h"

namespace c10::cuda::compat {
#define __CUDALINK_TORCH_UNARY(_Name, _Cuda)                           \
  __device__ inline float _Name(float __x) { return ::_Cuda##f(__x); } \
  __device__ inline double _Name(double __x) { return ::_Cuda(__x); }
#define __CUDALINK_TORCH_BINARY(_Name, _Cuda)                                          \
  __device__ inline float _Name(float __x, float __y) { return ::_Cuda##f(__x, __y); } \
  __device__ inline double _Name(double __x, double __y) { return ::_Cuda(__x, __y); }
__CUDALINK_TORCH_UNARY(abs, fabs)
__CUDALINK_TORCH_UNARY(ceil, ceil)
__CUDALINK_TORCH_UNARY(exp, exp)
__CUDALINK_TORCH_UNARY(floor, floor)
__CUDALINK_TORCH_UNARY(log, log)
__CUDALINK_TORCH_UNARY(log1p, log1p)
__CUDALINK_TORCH_UNARY(normcdf, normcdf)
__CUDALINK_TORCH_UNARY(rsqrt, rsqrt)
__CUDALINK_TORCH_UNARY(sqrt, sqrt)
__CUDALINK_TORCH_UNARY(tan, tan)
__CUDALINK_TORCH_UNARY(tanh, tanh)
__CUDALINK_TORCH_BINARY(copysign, copysign)
__CUDALINK_TORCH_BINARY(max, fmax)
__CUDALINK_TORCH_BINARY(min, fmin)
__CUDALINK_TORCH_BINARY(pow, pow)
#undef __CUDALINK_TORCH_UNARY
#undef __CUDALINK_TORCH_BINARY

__device__ inline void sincos(float __x, float *__sine, float *__cosine) { ::sincosf(__x, __sine, __cosine); }
__device__ inline void sincos(double __x, double *__sine, double *__cosine) { ::sincos(__x, __sine, __cosine); }
}
