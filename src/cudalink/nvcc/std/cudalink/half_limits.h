// The host's numeric_limits does not know CUDA's 16-bit types, and gives 0 for each limit. That of libcu++ knows them.
// A whole file cannot be given either without a surprise, so it has to choose.
#pragma once

#ifdef __CUDALINK_WHOLE_FILE
struct __half;
struct __nv_bfloat16;
#endif

namespace __cudalink {
template <class _Tp, class _Limits> struct unless_half : _Limits {};

#ifdef __CUDALINK_WHOLE_FILE
template <class _Limits> struct unless_half<__half, _Limits> : _Limits {
  static_assert(sizeof(_Limits) == 0, "Under nvcc, std::numeric_limits gives 0 for the limits of a 16-bit float. "
                "Write cuda::std::numeric_limits, or specialise std::numeric_limits for the type.");
};
template <class _Limits> struct unless_half<__nv_bfloat16, _Limits> : unless_half<__half, _Limits> {};
#endif
}
