// libcu++ aligns a complex number to its whole size, and the host's library aligns it like one of its parts.
// So a whole file gets this class, which has the host's layout, and which leaves the arithmetic to libcu++.
#pragma once
#include "constexpr_14.h"

namespace std {
template <class _Tp> class complex {
  _Tp __real_part, __imag_part;

public:
  typedef _Tp value_type;

  __device__ constexpr complex(const _Tp &__re = _Tp(), const _Tp &__im = _Tp())
      : __real_part(__re), __imag_part(__im) {}
  __device__ constexpr complex(const ::cuda::std::complex<_Tp> &__z)
      : __real_part(__z.real()), __imag_part(__z.imag()) {}
  template <class _Up, typename enable_if<(sizeof(_Up) <= sizeof(_Tp)), int>::type = 0>
  __device__ constexpr complex(const complex<_Up> &__z) : __real_part(__z.real()), __imag_part(__z.imag()) {}
  template <class _Up, typename enable_if<(sizeof(_Up) > sizeof(_Tp)), int>::type = 0>
  __device__ constexpr explicit complex(const complex<_Up> &__z) : __real_part(__z.real()), __imag_part(__z.imag()) {}

  __device__ constexpr ::cuda::std::complex<_Tp> __aligned() const { return {__real_part, __imag_part}; }
  __device__ constexpr operator ::cuda::std::complex<_Tp>() const { return __aligned(); }

  __device__ constexpr _Tp real() const { return __real_part; }
  __device__ constexpr _Tp imag() const { return __imag_part; }
  __device__ __CUDALINK_CONSTEXPR_14 void real(_Tp __re) { __real_part = __re; }
  __device__ __CUDALINK_CONSTEXPR_14 void imag(_Tp __im) { __imag_part = __im; }

  template <class _Up> __device__ __CUDALINK_CONSTEXPR_14 complex &operator=(const complex<_Up> &__z) {
    return *this = complex(__z);
  }
#define __CUDALINK_ASSIGNMENT(assign, op)                                                                      \
  __device__ __CUDALINK_CONSTEXPR_14 complex &operator assign(const _Tp &__x) { return *this = *this op __x; } \
  template <class _Up> __device__ __CUDALINK_CONSTEXPR_14 complex &operator assign(const complex<_Up> &__z) {  \
    return *this = *this op complex(__z);                                                                      \
  }
  __CUDALINK_ASSIGNMENT(+=, +)
  __CUDALINK_ASSIGNMENT(-=, -)
  __CUDALINK_ASSIGNMENT(*=, *)
  __CUDALINK_ASSIGNMENT(/=, /)
#undef __CUDALINK_ASSIGNMENT
};

#define __CUDALINK_BINARY(result, op)                                                                            \
  template <class _Tp> __device__ constexpr result operator op(const complex<_Tp> &__z, const complex<_Tp> &__w) { \
    return __z.__aligned() op __w.__aligned();                                                                   \
  }                                                                                                              \
  template <class _Tp> __device__ constexpr result operator op(const complex<_Tp> &__z, const _Tp &__x) {        \
    return __z.__aligned() op __x;                                                                               \
  }                                                                                                              \
  template <class _Tp> __device__ constexpr result operator op(const _Tp &__x, const complex<_Tp> &__z) {        \
    return __x op __z.__aligned();                                                                               \
  }
__CUDALINK_BINARY(complex<_Tp>, +)
__CUDALINK_BINARY(complex<_Tp>, -)
__CUDALINK_BINARY(complex<_Tp>, *)
__CUDALINK_BINARY(complex<_Tp>, /)
__CUDALINK_BINARY(bool, ==)
__CUDALINK_BINARY(bool, !=)
#undef __CUDALINK_BINARY

template <class _Tp> __device__ constexpr complex<_Tp> operator+(const complex<_Tp> &__z) { return __z; }
template <class _Tp> __device__ constexpr complex<_Tp> operator-(const complex<_Tp> &__z) { return -__z.__aligned(); }

#define __CUDALINK_UNARY(result, name)                                              \
  template <class _Tp> __device__ constexpr result name(const complex<_Tp> &__z) { \
    return ::cuda::std::name(__z.__aligned());                                      \
  }
__CUDALINK_UNARY(_Tp, abs)
__CUDALINK_UNARY(_Tp, arg)
__CUDALINK_UNARY(_Tp, imag)
__CUDALINK_UNARY(_Tp, norm)
__CUDALINK_UNARY(_Tp, real)
__CUDALINK_UNARY(complex<_Tp>, acos)
__CUDALINK_UNARY(complex<_Tp>, acosh)
__CUDALINK_UNARY(complex<_Tp>, asin)
__CUDALINK_UNARY(complex<_Tp>, asinh)
__CUDALINK_UNARY(complex<_Tp>, atan)
__CUDALINK_UNARY(complex<_Tp>, atanh)
__CUDALINK_UNARY(complex<_Tp>, conj)
__CUDALINK_UNARY(complex<_Tp>, cos)
__CUDALINK_UNARY(complex<_Tp>, cosh)
__CUDALINK_UNARY(complex<_Tp>, exp)
__CUDALINK_UNARY(complex<_Tp>, log)
__CUDALINK_UNARY(complex<_Tp>, log10)
__CUDALINK_UNARY(complex<_Tp>, proj)
__CUDALINK_UNARY(complex<_Tp>, sin)
__CUDALINK_UNARY(complex<_Tp>, sinh)
__CUDALINK_UNARY(complex<_Tp>, sqrt)
__CUDALINK_UNARY(complex<_Tp>, tan)
__CUDALINK_UNARY(complex<_Tp>, tanh)
#undef __CUDALINK_UNARY

template <class _Tp, class _Rp = ::__cudalink::__real_t<_Tp>> __device__ constexpr complex<_Rp> conj(_Tp __x) {
  return std::conj(complex<_Rp>(__x));
}
template <class _Tp, class _Rp = ::__cudalink::__real_t<_Tp>> __device__ inline complex<_Rp> proj(_Tp __x) {
  return std::proj(complex<_Rp>(__x));
}
template <class _Tp> __device__ inline complex<_Tp> polar(const _Tp &__size, const _Tp &__angle = _Tp()) {
  return ::cuda::std::polar(__size, __angle);
}

template <class _Tp, class _Up, class _Rp = ::__cudalink::__both_t<_Tp, _Up>>
__device__ inline complex<_Rp> pow(const complex<_Tp> &__z, const complex<_Up> &__w) {
  return ::cuda::std::pow(complex<_Rp>(__z).__aligned(), complex<_Rp>(__w).__aligned());
}
template <class _Tp, class _Up, class _Rp = ::__cudalink::__both_t<_Tp, _Up>>
__device__ inline complex<_Rp> pow(const complex<_Tp> &__z, const _Up &__x) {
  return std::pow(__z, complex<_Rp>(__x));
}
template <class _Tp, class _Up, class _Rp = ::__cudalink::__both_t<_Tp, _Up>>
__device__ inline complex<_Rp> pow(const _Tp &__x, const complex<_Up> &__z) {
  return std::pow(complex<_Rp>(__x), __z);
}
// The host's library keeps the type here, and multiplies.
template <class _Tp> __device__ inline complex<_Tp> pow(const complex<_Tp> &__z, int __exponent) {
  unsigned __left = __exponent < 0 ? 0u - __exponent : __exponent;
  complex<_Tp> __square = __z, __product = __left % 2 ? __z : complex<_Tp>(1);
  while (__left /= 2) {
    __square *= __square;
    if (__left % 2) __product *= __square;
  }
  return __exponent < 0 ? complex<_Tp>(1) / __product : __product;
}
}
