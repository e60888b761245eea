// Under nvcc these need no include, so they come with every standard header.
#pragma once

#ifdef __CUDALINK_RENAME_pow
// NVRTC's pow(float, int) returns a float, and wins over every template. No declaration can replace it. So in a whole
// file the name becomes a macro, for a function that has only nvcc's overloads. <cmath> adds those for mixed types.
__device__ inline float __cudalink_pow(float __x, float __y) { return ::pow(__x, __y); }
__device__ inline double __cudalink_pow(double __x, double __y) { return ::pow(__x, __y); }
#define pow __cudalink_pow

#elif defined(__CUDALINK_REFUSE_POW_OF_INT)
// The file has its own use for the name, so a macro would do harm. These make each call of NVRTC's overloads ambiguous.
inline namespace __cudalink_refused {
__device__ double pow(float, int);
__device__ double pow(double, int);
}

#else
// NVRTC declares these two, and would multiply in a loop. The result of the second cannot be made a double,
// so it is marked, and cudalink turns NVRTC's warning into its own.
#ifndef __CUDALINK_OWN_POW_OF_DOUBLE
__device__ inline double pow(double __x, int __y) { return ::pow(__x, static_cast<double>(__y)); }
#endif
#ifndef __CUDALINK_OWN_POW_OF_FLOAT
#ifndef __CUDALINK_UNMARKED_POW
__attribute__((deprecated("write std::pow or powf")))
#endif
__device__ inline float pow(float __x, int __y) {
  return static_cast<float>(::pow(static_cast<double>(__x), static_cast<double>(__y)));
}
#endif
#endif
