// PyTorch's 8-bit floats. They round to the nearest even number, and differ in what they do with NaN and overflow.
#pragma once
#include "arithmetic.h"

namespace __cudalink::torch {
// A format has a sign, an exponent with this bias, and so many bits of fraction. A "code" is all but the sign.
template <int _Fraction, int _Bias> struct __format {
  static constexpr int __dropped = 23 - _Fraction;
  static constexpr unsigned __bias_change = (127u - _Bias) << 23;

  // Return the code that is nearest to the size of a float. It is above 0x7F if that is far too large, or NaN.
  __device__ static unsigned __encode(float __value) {
    unsigned __bits = __float_as_uint(__value) & 0x7FFFFFFF;
    int __shift = __dropped;
    const int __below_normal = 128 - _Bias - static_cast<int>(__bits >> 23);
    if (__below_normal > 0) {
      __bits = (__bits & 0x7FFFFF) | 0x800000;
      __shift = __shift + __below_normal < 31 ? __shift + __below_normal : 31;
    } else {
      __bits -= __bias_change;
    }
    const unsigned __just_under_half = (1u << (__shift - 1)) - 1;
    const unsigned __is_odd = __bits >> __shift & 1;
    return (__bits + __just_under_half + __is_odd) >> __shift;
  }

  // Return the bits of the float that a finite code stands for.
  __device__ static unsigned __decode(unsigned __code) {
    if (__code >> _Fraction) return (__code << __dropped) + __bias_change;
    return __float_as_uint(__code * (1.0f / (1 << (_Bias - 1 + _Fraction))));
  }
};

__device__ inline bool __is_nan(float __value) { return (__float_as_uint(__value) & 0x7FFFFFFF) > 0x7F800000; }
__device__ inline unsigned __sign_of(float __value) { return __float_as_uint(__value) >> 24 & 0x80; }
__device__ inline float __with_sign(unsigned __byte, unsigned __size) {
  return __uint_as_float((__byte & 0x80) << 24 | __size);
}

// These formats have NaN at 0x7F. A number that is too large gets the code `_Overflow`.
template <class _Format, unsigned _Overflow> __device__ inline unsigned char __to_signed_zero_format(float __value) {
  const unsigned __code = _Format::__encode(__value);
  return __sign_of(__value) | (__is_nan(__value) ? 0x7F : __code < _Overflow ? __code : _Overflow);
}

// The "fnuz" formats have no infinity and no negative zero. The bits of the latter are their NaN.
template <class _Format> __device__ inline unsigned char __to_fnuz(float __value) {
  const unsigned __code = _Format::__encode(__value);
  if (__code == 0) return 0;
  return __code > 0x7F ? 0x80 : __sign_of(__value) | __code;
}

template <class _Format> __device__ inline float __from_fnuz(unsigned __byte) {
  return __byte == 0x80 ? __uint_as_float(0x7F800001) : __with_sign(__byte, _Format::__decode(__byte & 0x7F));
}

// From PyTorch 2.13, a number that is too large for e4m3fn becomes 448. Earlier releases give NaN.
#if defined(TORCH_VERSION_MINOR) && TORCH_VERSION_MINOR < 13 && TORCH_VERSION_MAJOR <= 2
constexpr unsigned __e4m3fn_overflow = 0x7F;
#else
constexpr unsigned __e4m3fn_overflow = 0x7E;
#endif
}

namespace c10 {
struct alignas(1) Float8_e4m3fn {
  using _Format = ::__cudalink::torch::__format<3, 7>;
  __CUDALINK_TORCH_BITS(Float8_e4m3fn, unsigned char)
  __device__ Float8_e4m3fn(float __value)
      : x(::__cudalink::torch::__to_signed_zero_format<_Format, ::__cudalink::torch::__e4m3fn_overflow>(__value)) {}
  __device__ operator float() const {
    return ::__cudalink::torch::__with_sign(x, isnan() ? 0x7FF00000 : _Format::__decode(x & 0x7F));
  }
  __device__ bool isnan() const { return (x & 0x7F) == 0x7F; }
  __device__ bool isinf() const { return false; }
};

struct alignas(1) Float8_e5m2 {
  using _Format = ::__cudalink::torch::__format<2, 15>;
  __CUDALINK_TORCH_BITS(Float8_e5m2, unsigned char)
  __device__ Float8_e5m2(float __value) : x(::__cudalink::torch::__to_signed_zero_format<_Format, 0x7C>(__value)) {}
  __device__ operator float() const {
    const unsigned __size = isnan() ? 0x7FFFFFFF : isinf() ? 0x7F800000 : _Format::__decode(x & 0x7F);
    return ::__cudalink::torch::__with_sign(x, __size);
  }
  __device__ bool isnan() const { return (x & 0x7F) > 0x7C; }
  __device__ bool isinf() const { return (x & 0x7F) == 0x7C; }
};

#define __CUDALINK_TORCH_FNUZ(_Number, _Fraction, _Bias)                                       \
  struct alignas(1) _Number {                                                                  \
    using _Format = ::__cudalink::torch::__format<_Fraction, _Bias>;                           \
    __CUDALINK_TORCH_BITS(_Number, unsigned char)                                              \
    __device__ _Number(float __value) : x(::__cudalink::torch::__to_fnuz<_Format>(__value)) {} \
    __device__ operator float() const { return ::__cudalink::torch::__from_fnuz<_Format>(x); } \
    __device__ bool isnan() const { return x == 0x80; }                                        \
    __device__ bool isinf() const { return false; }                                            \
  };
__CUDALINK_TORCH_FNUZ(Float8_e4m3fnuz, 3, 8)
__CUDALINK_TORCH_FNUZ(Float8_e5m2fnuz, 2, 16)
#undef __CUDALINK_TORCH_FNUZ

#define __CUDALINK_TORCH_OPERATORS(_Number) \
  __CUDALINK_TORCH_ARITHMETIC(_Number)      \
  __device__ inline _Number operator-(const _Number &__a) { return -static_cast<float>(__a); }
__CUDALINK_TORCH_OPERATORS(Float8_e4m3fn)
__CUDALINK_TORCH_OPERATORS(Float8_e4m3fnuz)
__CUDALINK_TORCH_OPERATORS(Float8_e5m2)
__CUDALINK_TORCH_OPERATORS(Float8_e5m2fnuz)
#undef __CUDALINK_TORCH_OPERATORS

// This is a power of two, with no sign and no zero. It is meant for scales, and has no arithmetic of its own.
struct alignas(1) Float8_e8m0fnu {
  __CUDALINK_TORCH_BITS(Float8_e8m0fnu, unsigned char)
  __device__ Float8_e8m0fnu(float __value) {
    const unsigned __bits = __float_as_uint(__value) & 0x7FFFFFFF;
    // A tie rounds up, unless the float is subnormal.
    const unsigned __half_step = __bits >> 23 ? 0x400000 : 0x3FFFFF;
    x = __bits >= 0x7F800000 ? 0xFF : (__bits + __half_step) >> 23;
  }
  __device__ operator float() const { return __uint_as_float(isnan() ? 0x7F800001 : x ? x << 23 : 0x400000); }
  __device__ bool isnan() const { return x == 0xFF; }
};
}
