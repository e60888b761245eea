// The few type traits that this folder needs. <type_traits> would add a second to each compile.
#pragma once
#include "../../cstdint"
#include "namespaces.h"

namespace __cudalink::torch {
template <bool _Condition, class _Tp = int> struct __enable_if {};
template <class _Tp> struct __enable_if<true, _Tp> { using type = _Tp; };
template <bool _Condition, class _Tp = int> using __when = typename __enable_if<_Condition, _Tp>::type;

template <class _Tp, class _Up> constexpr bool __same = false;
template <class _Tp> constexpr bool __same<_Tp, _Tp> = true;
template <class _Tp, class... _Types>
constexpr bool __one_of = (__same<const volatile _Tp, const volatile _Types> || ...);

template <class _Tp>
constexpr bool __integer = __one_of<_Tp, bool, char, signed char, unsigned char, short, unsigned short, int, unsigned,
                                    long, unsigned long, long long, unsigned long long, wchar_t, char16_t, char32_t>;
template <class _Tp> constexpr bool __real = __one_of<_Tp, float, double>;
template <class _Tp, class _Ip> using __if_real_and_integer = __when<__real<_Tp> && __integer<_Ip>>;
template <class _Tp> constexpr bool __sixteen_bit = __one_of<_Tp, c10::Half, c10::BFloat16>;
template <class _Tp> constexpr bool __complex_number = false;
template <class _Tp> constexpr bool __complex_number<c10::complex<_Tp>> = true;

// This has the members of std::integral_constant.
template <class _Tp, _Tp _Value> struct __constant {
  using value_type = _Tp;
  using type = __constant;
  static constexpr _Tp value = _Value;
  __device__ constexpr operator _Tp() const { return _Value; }
  __device__ constexpr _Tp operator()() const { return _Value; }
};
}
