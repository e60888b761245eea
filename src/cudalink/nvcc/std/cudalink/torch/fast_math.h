// at::exp, log, log1p and tan. For all types but double, these are the GPU's fast and less exact functions.
#pragma once
#include "namespaces.h"

namespace at {
template <class _Tp> __device__ inline _Tp exp(_Tp __x) { return __expf(__x); }
template <class _Tp> __device__ inline _Tp log(_Tp __x) { return __logf(__x); }
template <class _Tp> __device__ inline _Tp log1p(_Tp __x) { return __logf(1.0f + __x); }
template <class _Tp> __device__ inline _Tp tan(_Tp __x) { return __tanf(__x); }
template <> __device__ inline double exp<double>(double __x) { return ::exp(__x); }
template <> __device__ inline double log<double>(double __x) { return ::log(__x); }
template <> __device__ inline double log1p<double>(double __x) { return ::log1p(__x); }
template <> __device__ inline double tan<double>(double __x) { return ::tan(__x); }
}
