// std::numeric_limits for PyTorch's number types. The types themselves may come later, or not at all.
#pragma once
#include "../../limits"
#include "namespaces.h"

namespace __cudalink::torch {
// This holds what all of the types have in common.
template <int _Digits, int _Digits10, int _MaxDigits10, int _MinExponent, int _MinExponent10, int _MaxExponent,
          int _MaxExponent10>
struct __limits {
  static constexpr bool is_specialized = true, is_signed = true, is_bounded = true, has_quiet_NaN = true;
  static constexpr bool is_integer = false, is_exact = false, is_modulo = false, is_iec559 = false;
  static constexpr bool has_infinity = false, has_signaling_NaN = false, has_denorm = true, has_denorm_loss = true;
  static constexpr bool traps = false, tinyness_before = false;
  static constexpr auto round_style = ::std::round_to_nearest;
  static constexpr int radix = 2, digits = _Digits, digits10 = _Digits10, max_digits10 = _MaxDigits10;
  static constexpr int min_exponent = _MinExponent, min_exponent10 = _MinExponent10;
  static constexpr int max_exponent = _MaxExponent, max_exponent10 = _MaxExponent10;
};

// These are partial specialisations, so that a function is compiled only if it is used, when its type is complete.
template <class _Tp, class _Same = _Tp> struct __limits_of;

#define __CUDALINK_TORCH_LIMIT(_Name, _Bits) \
  __device__ static constexpr _Tp _Name() { return _Tp(_Bits, _Tp::from_bits()); }

template <class _Tp> struct __limits_of<c10::Half, _Tp> : __limits<11, 3, 5, -13, -4, 16, 4> {
  static constexpr bool has_infinity = true, has_signaling_NaN = true, has_denorm_loss = false, is_iec559 = true;
  static constexpr auto has_denorm = ::std::numeric_limits<float>::has_denorm;
  __CUDALINK_TORCH_LIMIT(min, 0x0400)
  __CUDALINK_TORCH_LIMIT(lowest, 0xFBFF)
  __CUDALINK_TORCH_LIMIT(max, 0x7BFF)
  __CUDALINK_TORCH_LIMIT(epsilon, 0x1400)
  __CUDALINK_TORCH_LIMIT(round_error, 0x3800)
  __CUDALINK_TORCH_LIMIT(infinity, 0x7C00)
  __CUDALINK_TORCH_LIMIT(quiet_NaN, 0x7E00)
  __CUDALINK_TORCH_LIMIT(signaling_NaN, 0x7D00)
  __CUDALINK_TORCH_LIMIT(denorm_min, 0x0001)
};

template <class _Tp> struct __limits_of<c10::BFloat16, _Tp> : __limits<8, 2, 4, -125, -37, 128, 38> {
  static constexpr bool has_infinity = true, has_signaling_NaN = true, has_denorm_loss = false;
  static constexpr auto has_denorm = ::std::numeric_limits<float>::has_denorm;
  __CUDALINK_TORCH_LIMIT(min, 0x0080)
  __CUDALINK_TORCH_LIMIT(lowest, 0xFF7F)
  __CUDALINK_TORCH_LIMIT(max, 0x7F7F)
  __CUDALINK_TORCH_LIMIT(epsilon, 0x3C00)
  __CUDALINK_TORCH_LIMIT(round_error, 0x3F00)
  __CUDALINK_TORCH_LIMIT(infinity, 0x7F80)
  __CUDALINK_TORCH_LIMIT(quiet_NaN, 0x7FC0)
  __CUDALINK_TORCH_LIMIT(signaling_NaN, 0x7F80)
  __CUDALINK_TORCH_LIMIT(denorm_min, 0x0001)
};

template <class _Tp> struct __limits_of<c10::Float8_e4m3fn, _Tp> : __limits<4, 0, 3, -5, -1, 8, 2> {
  __CUDALINK_TORCH_LIMIT(min, 0x08)
  __CUDALINK_TORCH_LIMIT(lowest, 0xFE)
  __CUDALINK_TORCH_LIMIT(max, 0x7E)
  __CUDALINK_TORCH_LIMIT(epsilon, 0x20)
  __CUDALINK_TORCH_LIMIT(round_error, 0x30)
  __CUDALINK_TORCH_LIMIT(quiet_NaN, 0x7F)
  __CUDALINK_TORCH_LIMIT(denorm_min, 0x01)
};

template <class _Tp> struct __limits_of<c10::Float8_e4m3fnuz, _Tp> : __limits<4, 0, 3, -6, -1, 8, 2> {
  __CUDALINK_TORCH_LIMIT(min, 0x08)
  __CUDALINK_TORCH_LIMIT(lowest, 0xFF)
  __CUDALINK_TORCH_LIMIT(max, 0x7F)
  __CUDALINK_TORCH_LIMIT(epsilon, 0x28)
  __CUDALINK_TORCH_LIMIT(round_error, 0x38)
  __CUDALINK_TORCH_LIMIT(infinity, 0x80)
  __CUDALINK_TORCH_LIMIT(quiet_NaN, 0x80)
  __CUDALINK_TORCH_LIMIT(denorm_min, 0x01)
};

template <class _Tp> struct __limits_of<c10::Float8_e5m2, _Tp> : __limits<3, 0, 2, -13, -4, 16, 4> {
  static constexpr bool has_infinity = true;
  __CUDALINK_TORCH_LIMIT(min, 0x04)
  __CUDALINK_TORCH_LIMIT(lowest, 0xFB)
  __CUDALINK_TORCH_LIMIT(max, 0x7B)
  __CUDALINK_TORCH_LIMIT(epsilon, 0x34)
  __CUDALINK_TORCH_LIMIT(round_error, 0x38)
  __CUDALINK_TORCH_LIMIT(infinity, 0x7C)
  __CUDALINK_TORCH_LIMIT(quiet_NaN, 0x7F)
  __CUDALINK_TORCH_LIMIT(denorm_min, 0x01)
};

template <class _Tp> struct __limits_of<c10::Float8_e5m2fnuz, _Tp> : __limits<3, 0, 2, -14, -4, 16, 4> {
  __CUDALINK_TORCH_LIMIT(min, 0x04)
  __CUDALINK_TORCH_LIMIT(lowest, 0xFF)
  __CUDALINK_TORCH_LIMIT(max, 0x7F)
  __CUDALINK_TORCH_LIMIT(epsilon, 0x34)
  __CUDALINK_TORCH_LIMIT(round_error, 0x38)
  __CUDALINK_TORCH_LIMIT(infinity, 0x80)
  __CUDALINK_TORCH_LIMIT(quiet_NaN, 0x80)
  __CUDALINK_TORCH_LIMIT(denorm_min, 0x01)
};

template <class _Tp> struct __limits_of<c10::Float8_e8m0fnu, _Tp> : __limits<1, 0, 1, -126, -38, 128, 38> {
  static constexpr bool is_signed = false, has_denorm = false, has_denorm_loss = false;
  __CUDALINK_TORCH_LIMIT(min, 0x00)
  __CUDALINK_TORCH_LIMIT(lowest, 0x00)
  __CUDALINK_TORCH_LIMIT(max, 0xFE)
  __CUDALINK_TORCH_LIMIT(epsilon, 0x7F)
  __CUDALINK_TORCH_LIMIT(round_error, 0x7E)
  __CUDALINK_TORCH_LIMIT(quiet_NaN, 0xFF)
};
#undef __CUDALINK_TORCH_LIMIT
}

namespace std {
template <> class numeric_limits<c10::Half> : public ::__cudalink::torch::__limits_of<c10::Half> {};
template <> class numeric_limits<c10::BFloat16> : public ::__cudalink::torch::__limits_of<c10::BFloat16> {};
template <> class numeric_limits<c10::Float8_e4m3fn> : public ::__cudalink::torch::__limits_of<c10::Float8_e4m3fn> {};
template <>
class numeric_limits<c10::Float8_e4m3fnuz> : public ::__cudalink::torch::__limits_of<c10::Float8_e4m3fnuz> {};
template <> class numeric_limits<c10::Float8_e5m2> : public ::__cudalink::torch::__limits_of<c10::Float8_e5m2> {};
template <>
class numeric_limits<c10::Float8_e5m2fnuz> : public ::__cudalink::torch::__limits_of<c10::Float8_e5m2fnuz> {};
template <> class numeric_limits<c10::Float8_e8m0fnu> : public ::__cudalink::torch::__limits_of<c10::Float8_e8m0fnu> {};
template <class _Tp> class numeric_limits<c10::complex<_Tp>> : public numeric_limits<_Tp> {};
}
