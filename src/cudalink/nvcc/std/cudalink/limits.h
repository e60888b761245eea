// Programs specialise this for their own types, which a using-declaration does not allow.
// Not forwarded: numeric_limits
#include "half_limits.h"

namespace std {
template <class _Tp> class numeric_limits : public ::__cudalink::unless_half<_Tp, ::cuda::std::numeric_limits<_Tp>> {};
template <class _Tp> class numeric_limits<const _Tp> : public numeric_limits<_Tp> {};
template <class _Tp> class numeric_limits<volatile _Tp> : public numeric_limits<_Tp> {};
template <class _Tp> class numeric_limits<const volatile _Tp> : public numeric_limits<_Tp> {};
}

// Up to CUDA 12.8, libcu++ makes these at run time.
#if _LIBCUDACXX_CUDA_API_VERSION < 2008000
#include "constants.h"

namespace __cudalink {
template <class _Tp> struct limits_of_real : ::cuda::std::numeric_limits<_Tp> {
  __device__ static constexpr _Tp infinity() noexcept { return __special<_Tp>::infinity; }
  __device__ static constexpr _Tp quiet_NaN() noexcept { return __special<_Tp>::nan; }
};
}

namespace std {
template <> class numeric_limits<float> : public ::__cudalink::limits_of_real<float> {};
template <> class numeric_limits<double> : public ::__cudalink::limits_of_real<double> {};
}
#endif
