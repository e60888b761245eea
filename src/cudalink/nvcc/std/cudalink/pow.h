// Under nvcc these need no include, so they come with every standard header.
#pragma once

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
