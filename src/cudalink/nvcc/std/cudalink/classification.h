// NVRTC's isnan and its kin return an int, and no declaration can replace them. So in a whole file each of these names
// that the file uses becomes a macro, for a function that returns a bool.
#pragma once

#define __CUDALINK_AS_BOOL(name)                                                  \
  __device__ inline bool __cudalink_##name(float __x) { return ::name(__x); }     \
  __device__ inline bool __cudalink_##name(double __x) { return ::name(__x); }

#ifdef __CUDALINK_RENAME_isfinite
__CUDALINK_AS_BOOL(isfinite)
#define isfinite __cudalink_isfinite
#endif
#ifdef __CUDALINK_RENAME_isinf
__CUDALINK_AS_BOOL(isinf)
#define isinf __cudalink_isinf
#endif
#ifdef __CUDALINK_RENAME_isnan
__CUDALINK_AS_BOOL(isnan)
#define isnan __cudalink_isnan
#endif
#ifdef __CUDALINK_RENAME_signbit
__CUDALINK_AS_BOOL(signbit)
#define signbit __cudalink_signbit
#endif
#undef __CUDALINK_AS_BOOL
