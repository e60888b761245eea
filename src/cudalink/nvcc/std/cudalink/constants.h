// NVRTC has no way to spell an infinity or a NaN. A division in a macro would be carried out by the GPU.
// Here the front end has to work the quotient out, because it initialises a constant.
#pragma once
#include "../climits"

namespace __cudalink {
template <class _Tp> struct __special {
  static constexpr _Tp infinity = _Tp(1) / _Tp(0);
  // The quotient has its sign bit set.
  static constexpr _Tp nan = -(_Tp(0) / _Tp(0));
};
}

// Up to CUDA 12.8, libcu++ defines INFINITY and NAN through these macros of its own, which are no constants.
#ifdef __builtin_huge_val
#include "begin_macros.h"
#define __builtin_huge_val() (+::__cudalink::__special<float>::infinity)
#define __builtin_nan(payload) (+::__cudalink::__special<float>::nan)
#include "end_macros.h"
#endif
