// This includes Thrust's own complex numbers, and supplies the parts of the host's library that their header expects.
#pragma once
#include <thrust/detail/config.h>

#include <thrust/detail/type_traits.h>
#include <thrust/type_traits/is_trivially_relocatable.h>

#include "../../cmath"
#if THRUST_VERSION < 300500
#include "../../complex"
#include "../../limits"
#else
#include <cuda/std/cmath>
#include <cuda/std/limits>
#endif

// The streams get other names, because libcu++ declares some of them too.
#define basic_istream __cudalink_basic_istream
#define basic_ostream __cudalink_basic_ostream
#define ios_base __cudalink_ios_base
namespace std {
template <class, class> class basic_istream;
template <class, class> class basic_ostream;
struct ios_base {
  enum { failbit };
};
}

// NVRTC refuses the few functions that are for the host alone, so they become device functions.
#undef _CCCL_HOST
#define _CCCL_HOST __device__
#include <thrust/complex.h>
#undef _CCCL_HOST
#define _CCCL_HOST __host__

#undef basic_istream
#undef basic_ostream
#undef ios_base
