// The part of <algorithm> that a whole file gets if it needs nothing else of libcu++.
// The parentheses around the names keep a program's macros away.
// Declares: min max clamp
#pragma once
#include "utility.h"

namespace std {
template <class _Tp> __device__ __CUDALINK_CONSTEXPR_14 const _Tp &(min)(const _Tp &__a, const _Tp &__b) {
  if (__b < __a) return __b;
  return __a;
}
template <class _Tp> __device__ __CUDALINK_CONSTEXPR_14 const _Tp &(max)(const _Tp &__a, const _Tp &__b) {
  if (__a < __b) return __b;
  return __a;
}

template <class _Tp, class _Less>
__device__ constexpr const _Tp &(min)(const _Tp &__a, const _Tp &__b, _Less __less) {
  return __less(__b, __a) ? __b : __a;
}
template <class _Tp, class _Less>
__device__ constexpr const _Tp &(max)(const _Tp &__a, const _Tp &__b, _Less __less) {
  return __less(__a, __b) ? __b : __a;
}

template <class _Tp, class _Less>
__device__ __CUDALINK_CONSTEXPR_14 _Tp (min)(initializer_list<_Tp> __list, _Less __less) {
  const _Tp *__least = __list.begin();
  for (const _Tp *__next = __least + 1; __next != __list.end(); ++__next)
    if (__less(*__next, *__least)) __least = __next;
  return *__least;
}
template <class _Tp, class _Less>
__device__ __CUDALINK_CONSTEXPR_14 _Tp (max)(initializer_list<_Tp> __list, _Less __less) {
  const _Tp *__greatest = __list.begin();
  for (const _Tp *__next = __greatest + 1; __next != __list.end(); ++__next)
    if (__less(*__greatest, *__next)) __greatest = __next;
  return *__greatest;
}

struct __by_operator {
  template <class _Tp> __device__ constexpr bool operator()(const _Tp &__a, const _Tp &__b) const { return __a < __b; }
};
template <class _Tp> __device__ __CUDALINK_CONSTEXPR_14 _Tp (min)(initializer_list<_Tp> __list) {
  return (std::min)(__list, __by_operator());
}
template <class _Tp> __device__ __CUDALINK_CONSTEXPR_14 _Tp (max)(initializer_list<_Tp> __list) {
  return (std::max)(__list, __by_operator());
}

#if __cplusplus >= 201703L
template <class _Tp> __device__ constexpr const _Tp &(clamp)(const _Tp &__x, const _Tp &__low, const _Tp &__high) {
  return (std::min)((std::max)(__x, __low), __high);
}
template <class _Tp, class _Less>
__device__ constexpr const _Tp &(clamp)(const _Tp &__x, const _Tp &__low, const _Tp &__high, _Less __less) {
  return (std::min)((std::max)(__x, __low, __less), __high, __less);
}
#endif
}
