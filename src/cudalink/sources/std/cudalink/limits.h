// Programs specialise this for their own types, which a using-declaration does not allow.
// Not forwarded: numeric_limits
namespace std {
template <class T> class numeric_limits : public ::cuda::std::numeric_limits<T> {};
template <class T> class numeric_limits<const T> : public numeric_limits<T> {};
template <class T> class numeric_limits<volatile T> : public numeric_limits<T> {};
template <class T> class numeric_limits<const volatile T> : public numeric_limits<T> {};
}

// Up to CUDA 12.8, libcu++ makes these at run time.
#if _LIBCUDACXX_CUDA_API_VERSION < 2008000
#include "constants.h"

namespace __cudalink {
template <class T> struct limits_of_real : ::cuda::std::numeric_limits<T> {
  __device__ static constexpr T infinity() noexcept { return special<T>::infinity; }
  __device__ static constexpr T quiet_NaN() noexcept { return special<T>::nan; }
};
}

namespace std {
template <> class numeric_limits<float> : public ::__cudalink::limits_of_real<float> {};
template <> class numeric_limits<double> : public ::__cudalink::limits_of_real<double> {};
}
#endif
