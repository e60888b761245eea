// This is <limits> for a whole file that needs nothing else of libcu++.
// The parentheses around min and max keep a program's macros away.
// Declares: numeric_limits float_denorm_style denorm_absent denorm_indeterminate denorm_present float_round_style
// Declares: round_indeterminate round_toward_zero round_to_nearest round_toward_infinity round_toward_neg_infinity
#pragma once
#include "../constants.h"
#include "../half_limits.h"

namespace std {
enum float_denorm_style { denorm_indeterminate = -1, denorm_absent, denorm_present };
enum float_round_style {
  round_indeterminate = -1, round_toward_zero, round_to_nearest, round_toward_infinity, round_toward_neg_infinity
};
}

namespace __cudalink {
template <class _Tp> struct unknown_limits {
  static constexpr bool is_specialized = false, is_signed = false, is_integer = false, is_exact = false,
                        is_bounded = false, is_modulo = false, is_iec559 = false, has_infinity = false,
                        has_quiet_NaN = false, has_signaling_NaN = false, has_denorm_loss = false, traps = false,
                        tinyness_before = false;
  static constexpr int radix = 0, digits = 0, digits10 = 0, max_digits10 = 0, min_exponent = 0, min_exponent10 = 0,
                       max_exponent = 0, max_exponent10 = 0;
  static constexpr ::std::float_denorm_style has_denorm = ::std::denorm_absent;
  static constexpr ::std::float_round_style round_style = ::std::round_toward_zero;
  __device__ static constexpr _Tp (min)() noexcept { return _Tp(); }
  __device__ static constexpr _Tp (max)() noexcept { return _Tp(); }
  __device__ static constexpr _Tp lowest() noexcept { return _Tp(); }
  __device__ static constexpr _Tp epsilon() noexcept { return _Tp(); }
  __device__ static constexpr _Tp round_error() noexcept { return _Tp(); }
  __device__ static constexpr _Tp infinity() noexcept { return _Tp(); }
  __device__ static constexpr _Tp quiet_NaN() noexcept { return _Tp(); }
  __device__ static constexpr _Tp signaling_NaN() noexcept { return _Tp(); }
  __device__ static constexpr _Tp denorm_min() noexcept { return _Tp(); }
};

template <class _Tp, bool _IsSigned = (_Tp(0) > _Tp(-1)), int _Digits = 8 * int(sizeof(_Tp)) - _IsSigned>
struct integer_limits : unknown_limits<_Tp> {
  static constexpr bool is_specialized = true, is_signed = _IsSigned, is_integer = true, is_exact = true,
                        is_bounded = true, is_modulo = !_IsSigned && _Digits > 1, traps = true;
  static constexpr int radix = 2, digits = _Digits, digits10 = _Digits * 30103 / 100000;
  __device__ static constexpr _Tp (max)() noexcept { return _Tp(~0ULL >> (64 - _Digits)); }
  __device__ static constexpr _Tp (min)() noexcept { return _Tp(_IsSigned ? ~0ULL << (_Digits % 64) : 0); }
  __device__ static constexpr _Tp lowest() noexcept { return (min)(); }
};

template <class _Tp> struct real_limits : unknown_limits<_Tp> {
  static constexpr bool is_specialized = true, is_signed = true, is_bounded = true, is_iec559 = true,
                        has_infinity = true, has_quiet_NaN = true, has_signaling_NaN = true;
  static constexpr int radix = 2;
  static constexpr ::std::float_denorm_style has_denorm = ::std::denorm_present;
  static constexpr ::std::float_round_style round_style = ::std::round_to_nearest;
  __device__ static constexpr _Tp round_error() noexcept { return _Tp(0.5); }
  __device__ static constexpr _Tp infinity() noexcept { return __special<_Tp>::infinity; }
  __device__ static constexpr _Tp quiet_NaN() noexcept { return __special<_Tp>::nan; }
  // A use of this is an error, after which cudalink compiles again with libcu++.
  __device__ static _Tp signaling_NaN() = delete;
};
}

namespace std {
template <class _Tp> struct numeric_limits : ::__cudalink::unless_half<_Tp, ::__cudalink::unknown_limits<_Tp>> {};
template <class _Tp> struct numeric_limits<const _Tp> : numeric_limits<_Tp> {};
template <class _Tp> struct numeric_limits<volatile _Tp> : numeric_limits<_Tp> {};
template <class _Tp> struct numeric_limits<const volatile _Tp> : numeric_limits<_Tp> {};

#define __CUDALINK_INTEGER(type) template <> struct numeric_limits<type> : ::__cudalink::integer_limits<type> {};
__CUDALINK_INTEGER(char)
__CUDALINK_INTEGER(signed char)
__CUDALINK_INTEGER(unsigned char)
__CUDALINK_INTEGER(wchar_t)
__CUDALINK_INTEGER(char16_t)
__CUDALINK_INTEGER(char32_t)
#ifdef __cpp_char8_t
__CUDALINK_INTEGER(char8_t)
#endif
__CUDALINK_INTEGER(short)
__CUDALINK_INTEGER(unsigned short)
__CUDALINK_INTEGER(int)
__CUDALINK_INTEGER(unsigned)
__CUDALINK_INTEGER(long)
__CUDALINK_INTEGER(unsigned long)
__CUDALINK_INTEGER(long long)
__CUDALINK_INTEGER(unsigned long long)
#undef __CUDALINK_INTEGER
template <> struct numeric_limits<bool> : ::__cudalink::integer_limits<bool, false, 1> {};
// A GPU has no long double, so this stays incomplete, and a use of it is an error.
template <> struct numeric_limits<long double>;

template <> struct numeric_limits<float> : ::__cudalink::real_limits<float> {
  static constexpr int digits = 24, digits10 = 6, max_digits10 = 9, min_exponent = -125, min_exponent10 = -37,
                       max_exponent = 128, max_exponent10 = 38;
  __device__ static constexpr float (min)() noexcept { return 1.17549435e-38F; }
  __device__ static constexpr float (max)() noexcept { return 3.40282347e+38F; }
  __device__ static constexpr float lowest() noexcept { return -(max)(); }
  __device__ static constexpr float epsilon() noexcept { return 1.1920928955078125e-7F; }
  __device__ static constexpr float denorm_min() noexcept { return 1.40129846e-45F; }
};

template <> struct numeric_limits<double> : ::__cudalink::real_limits<double> {
  static constexpr int digits = 53, digits10 = 15, max_digits10 = 17, min_exponent = -1021, min_exponent10 = -307,
                       max_exponent = 1024, max_exponent10 = 308;
  __device__ static constexpr double (min)() noexcept { return 2.2250738585072014e-308; }
  __device__ static constexpr double (max)() noexcept { return 1.7976931348623157e+308; }
  __device__ static constexpr double lowest() noexcept { return -(max)(); }
  __device__ static constexpr double epsilon() noexcept { return 2.2204460492503131e-16; }
  __device__ static constexpr double denorm_min() noexcept { return 4.9406564584124654e-324; }
};
}
