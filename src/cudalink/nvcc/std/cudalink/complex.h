// Not forwarded: complex conj polar proj
#include "../cmath"

#ifdef __CUDALINK_WHOLE_FILE
#include "host_complex.h"
#else
namespace std {
using ::cuda::std::complex;
using ::cuda::std::conj;
using ::cuda::std::polar;
using ::cuda::std::proj;
}
#endif

// Using-declarations would also bring the overloads for real numbers, which would be ambiguous with NVRTC's.
// These take complex numbers alone, and yield where argument-dependent lookup finds those of libcu++ too.
namespace __cudalink {
template <class _Tp> __device__ void take_complex(const ::cuda::std::complex<_Tp> &);
}

namespace std {
// <cmath> has this from C++20. Earlier dialects get the one that libcu++ brings along.
#if _LIBCUDACXX_CUDA_API_VERSION >= 2008000 && __cplusplus < 202002L
using ::cuda::std::lerp;
#endif

#define __CUDALINK_COMPLEX(name)                                                    \
  template <class _Zp, class = decltype(__cudalink::take_complex(declval<_Zp>()))>  \
  __device__ inline auto name(const _Zp &__z) -> decltype(::cuda::std::name(__z)) { \
    return ::cuda::std::name(__z);                                                  \
  }
__CUDALINK_COMPLEX(abs)
__CUDALINK_COMPLEX(acos)
__CUDALINK_COMPLEX(acosh)
__CUDALINK_COMPLEX(asin)
__CUDALINK_COMPLEX(asinh)
__CUDALINK_COMPLEX(atan)
__CUDALINK_COMPLEX(atanh)
__CUDALINK_COMPLEX(cos)
__CUDALINK_COMPLEX(cosh)
__CUDALINK_COMPLEX(exp)
__CUDALINK_COMPLEX(log)
__CUDALINK_COMPLEX(log10)
__CUDALINK_COMPLEX(sin)
__CUDALINK_COMPLEX(sinh)
__CUDALINK_COMPLEX(sqrt)
__CUDALINK_COMPLEX(tan)
__CUDALINK_COMPLEX(tanh)
#undef __CUDALINK_COMPLEX

template <class _Xp, class _Yp, class _Zp = decltype(::cuda::std::pow(declval<_Xp>(), declval<_Yp>())),
          class = decltype(__cudalink::take_complex(declval<_Zp>()))>
__device__ inline _Zp pow(const _Xp &__x, const _Yp &__y) {
  return ::cuda::std::pow(__x, __y);
}
}
