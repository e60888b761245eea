// c10::complex. Its products and quotients have no special cases for infinity, unlike those of std::complex.
#pragma once
#include "../../cmath"
#include "../../complex"
#include "../../type_traits"
#include "half.h"
#include "traits.h"

// NVRTC cannot compile the complex numbers of an older Thrust. Then there is arithmetic here, but no maths.
#include <thrust/version.h>
#if THRUST_VERSION >= 200800
#define __CUDALINK_TORCH_WITH_THRUST
#include "../thrust/complex.h"
#endif

namespace c10 {
template <class _Tp> struct alignas(2 * sizeof(_Tp)) complex {
  using value_type = _Tp;
  _Tp real_ = _Tp(0);
  _Tp imag_ = _Tp(0);

  constexpr complex() = default;
  __device__ constexpr complex(const _Tp &__re, const _Tp &__im = _Tp()) : real_(__re), imag_(__im) {}

  // Widening is implicit, and narrowing needs a cast.
  template <class _Up = _Tp, ::__cudalink::torch::__when<::__cudalink::torch::__same<_Up, double>> = 0>
  __device__ constexpr complex(const ::__cudalink::torch::__when<sizeof(_Up) != 0, complex<float>> &__z)
      : real_(__z.real_), imag_(__z.imag_) {}
  template <class _Up = _Tp, ::__cudalink::torch::__when<::__cudalink::torch::__same<_Up, float>> = 0>
  __device__ constexpr explicit complex(const ::__cudalink::torch::__when<sizeof(_Up) != 0, complex<double>> &__z)
      : real_(__z.real_), imag_(__z.imag_) {}

#define __CUDALINK_TORCH_FOREIGN(_Other)                                                                  \
  template <class _Up>                                                                                    \
  __device__ constexpr explicit complex(const _Other<_Up> &__z) : real_(__z.real()), imag_(__z.imag()) {} \
  template <class _Up> __device__ constexpr complex &operator=(const _Other<_Up> &__z) {                  \
    return *this = complex(__z);                                                                          \
  }                                                                                                       \
  template <class _Up> __device__ constexpr explicit operator _Other<_Up>() const { return _Other<_Up>(real_, imag_); }
  __CUDALINK_TORCH_FOREIGN(::std::complex)
#ifdef __CUDALINK_TORCH_WITH_THRUST
  __CUDALINK_TORCH_FOREIGN(::thrust::complex)
#endif
#undef __CUDALINK_TORCH_FOREIGN

  __device__ constexpr explicit operator bool() const { return real_ || imag_; }
  __device__ constexpr _Tp real() const { return real_; }
  __device__ constexpr _Tp imag() const { return imag_; }
  __device__ constexpr void real(_Tp __re) { real_ = __re; }
  __device__ constexpr void imag(_Tp __im) { imag_ = __im; }

  __device__ constexpr complex &operator=(_Tp __x) { return __set(__x, 0); }
  __device__ constexpr complex &operator+=(_Tp __x) { return __set(real_ + __x, imag_); }
  __device__ constexpr complex &operator-=(_Tp __x) { return __set(real_ - __x, imag_); }
  __device__ constexpr complex &operator*=(_Tp __x) { return __set(real_ * __x, imag_ * __x); }
  __device__ constexpr complex &operator/=(_Tp __x) { return __set(real_ / __x, imag_ / __x); }

  template <class _Up> __device__ constexpr complex &operator=(const complex<_Up> &__w) {
    return __set(__w.real(), __w.imag());
  }
  template <class _Up> __device__ constexpr complex &operator+=(const complex<_Up> &__w) {
    return __set(real_ + __w.real(), imag_ + __w.imag());
  }
  template <class _Up> __device__ constexpr complex &operator-=(const complex<_Up> &__w) {
    return __set(real_ - __w.real(), imag_ - __w.imag());
  }
  template <class _Up> __device__ constexpr complex &operator*=(const complex<_Up> &__w) {
    return __set(real_ * __w.real() - imag_ * __w.imag(), real_ * __w.imag() + imag_ * __w.real());
  }

  // This is Smith's method, which divides by the larger part of the divisor first, so that no square overflows.
  template <class _Up> __device__ constexpr complex &operator/=(const complex<_Up> &__w) {
    const _Up __re = __w.real(), __im = __w.imag();
    const auto __size_of_re = ::std::abs(__re), __size_of_im = ::std::abs(__im);
    if (__size_of_re >= __size_of_im) {
      if (__size_of_re == _Up(0) && __size_of_im == _Up(0)) return __set(real_ / __size_of_re, imag_ / __size_of_im);
      const auto __ratio = __im / __re;
      const auto __scale = _Up(1) / (__re + __im * __ratio);
      return __set((real_ + imag_ * __ratio) * __scale, (imag_ - real_ * __ratio) * __scale);
    }
    const auto __ratio = __re / __im;
    const auto __scale = _Up(1) / (__im + __re * __ratio);
    return __set((real_ * __ratio + imag_) * __scale, (imag_ * __ratio - real_) * __scale);
  }

 private:
  __device__ constexpr complex &__set(_Tp __re, _Tp __im) {
    real_ = __re;
    imag_ = __im;
    return *this;
  }
};

// This one is mostly for storage, and computes in float.
template <> struct alignas(4) complex<Half> {
  Half real_;
  Half imag_;

  complex() = default;
  __device__ explicit complex(const Half &__re, const Half &__im) : real_(__re), imag_(__im) {}
  __device__ complex(const complex<float> &__z) : real_(__z.real()), imag_(__z.imag()) {}
  __device__ operator complex<float>() const { return {real_, imag_}; }
  __device__ constexpr Half real() const { return real_; }
  __device__ constexpr Half imag() const { return imag_; }

  __device__ complex &operator+=(const complex &__w) { return *this = __widened() += __w.__widened(); }
  __device__ complex &operator-=(const complex &__w) { return *this = __widened() -= __w.__widened(); }
  __device__ complex &operator*=(const complex &__w) { return *this = __widened() *= __w.__widened(); }

 private:
  __device__ complex<float> __widened() const { return {real_, imag_}; }
};

template <class _Tp> __device__ constexpr complex<_Tp> operator+(const complex<_Tp> &__z) { return __z; }
template <class _Tp> __device__ constexpr complex<_Tp> operator-(const complex<_Tp> &__z) {
  return complex<_Tp>(-__z.real(), -__z.imag());
}

// The last argument is the result for a real number `__x` on the left.
#define __CUDALINK_TORCH_COMPLEX(_Op, _Assign, ...)                                                              \
  template <class _Tp>                                                                                           \
  __device__ constexpr complex<_Tp> operator _Op(const complex<_Tp> &__z, const complex<_Tp> &__w) {             \
    return complex<_Tp>(__z) _Assign __w;                                                                        \
  }                                                                                                              \
  template <class _Tp> __device__ constexpr complex<_Tp> operator _Op(const complex<_Tp> &__z, const _Tp &__x) { \
    return complex<_Tp>(__z) _Assign __x;                                                                        \
  }                                                                                                              \
  template <class _Tp> __device__ constexpr complex<_Tp> operator _Op(const _Tp &__x, const complex<_Tp> &__z) { \
    return __VA_ARGS__;                                                                                          \
  }                                                                                                              \
  template <class _Tp, class _Ip, ::__cudalink::torch::__if_real_and_integer<_Tp, _Ip> = 0>                      \
  __device__ constexpr complex<_Tp> operator _Op(const complex<_Tp> &__z, const _Ip &__n) {                      \
    return __z _Op static_cast<_Tp>(__n);                                                                        \
  }                                                                                                              \
  template <class _Tp, class _Ip, ::__cudalink::torch::__if_real_and_integer<_Tp, _Ip> = 0>                      \
  __device__ constexpr complex<_Tp> operator _Op(const _Ip &__n, const complex<_Tp> &__z) {                      \
    return static_cast<_Tp>(__n) _Op __z;                                                                        \
  }
__CUDALINK_TORCH_COMPLEX(+, +=, complex<_Tp>(__x + __z.real(), __z.imag()))
__CUDALINK_TORCH_COMPLEX(-, -=, -__z += __x)
__CUDALINK_TORCH_COMPLEX(*, *=, __z *__x)
__CUDALINK_TORCH_COMPLEX(/, /=, complex<_Tp>(__x, _Tp()) /= __z)
#undef __CUDALINK_TORCH_COMPLEX

template <class _Tp> __device__ constexpr bool operator==(const complex<_Tp> &__z, const complex<_Tp> &__w) {
  return __z.real() == __w.real() && __z.imag() == __w.imag();
}
template <class _Tp> __device__ constexpr bool operator==(const complex<_Tp> &__z, const _Tp &__x) {
  return __z.real() == __x && __z.imag() == _Tp();
}
template <class _Tp> __device__ constexpr bool operator==(const _Tp &__x, const complex<_Tp> &__z) {
  return __z == __x;
}
template <class _Tp> __device__ constexpr bool operator!=(const complex<_Tp> &__z, const complex<_Tp> &__w) {
  return !(__z == __w);
}
template <class _Tp> __device__ constexpr bool operator!=(const complex<_Tp> &__z, const _Tp &__x) {
  return !(__z == __x);
}
template <class _Tp> __device__ constexpr bool operator!=(const _Tp &__x, const complex<_Tp> &__z) {
  return !(__z == __x);
}

template <class _Tp> struct is_complex : ::std::false_type {};
template <class _Tp> struct is_complex<complex<_Tp>> : ::std::true_type {};
template <class _Tp> struct is_complex<::std::complex<_Tp>> : ::std::true_type {};

template <class _Tp> struct scalar_value_type { using type = _Tp; };
template <class _Tp> struct scalar_value_type<complex<_Tp>> { using type = _Tp; };
template <class _Tp> struct scalar_value_type<::std::complex<_Tp>> { using type = _Tp; };
}

namespace std {
template <class _Tp> __device__ constexpr _Tp real(const c10::complex<_Tp> &__z) { return __z.real(); }
template <class _Tp> __device__ constexpr _Tp imag(const c10::complex<_Tp> &__z) { return __z.imag(); }
template <class _Tp> __device__ inline _Tp arg(const c10::complex<_Tp> &__z) {
  return ::std::atan2(__z.imag(), __z.real());
}
template <class _Tp> __device__ constexpr _Tp norm(const c10::complex<_Tp> &__z) {
  return __z.real() * __z.real() + __z.imag() * __z.imag();
}
template <class _Tp> __device__ constexpr c10::complex<_Tp> conj(const c10::complex<_Tp> &__z) {
  return c10::complex<_Tp>(__z.real(), -__z.imag());
}
template <class _Tp> __device__ inline bool isnan(const c10::complex<_Tp> &__z) {
  return ::std::isnan(__z.real()) || ::std::isnan(__z.imag());
}
}
