// The part of <utility> that a whole file gets if it needs nothing else of libcu++. NVRTC has move and forward itself.
// A use of a member that is missing here is an error, after which cudalink compiles again with libcu++.
// Declares: move forward swap pair make_pair get tuple_size tuple_size_v tuple_element tuple_element_t
#pragma once
#include "../constexpr_14.h"
#include "../move.h"
#include "type_traits.h"

namespace std {
template <class _Tp> __device__ __CUDALINK_CONSTEXPR_14 void swap(_Tp &__a, _Tp &__b) {
  _Tp __kept = static_cast<_Tp &&>(__a);
  __a = static_cast<_Tp &&>(__b);
  __b = static_cast<_Tp &&>(__kept);
}
template <class _Tp, size_t _Size> __device__ __CUDALINK_CONSTEXPR_14 void swap(_Tp (&__a)[_Size], _Tp (&__b)[_Size]) {
  for (size_t __i = 0; __i < _Size; ++__i) swap(__a[__i], __b[__i]);
}

template <class _Tp> struct tuple_size;
template <class _Tp, class = void> struct __size_of_const {};
template <class _Tp>
struct __size_of_const<_Tp, decltype(void(tuple_size<_Tp>::value))>
    : integral_constant<size_t, tuple_size<_Tp>::value> {};
template <class _Tp> struct tuple_size<const _Tp> : __size_of_const<_Tp> {};
#if __cplusplus >= 201402L
template <class _Tp> constexpr size_t tuple_size_v = tuple_size<_Tp>::value;
#endif

template <size_t _Index, class _Tp> struct tuple_element;
template <size_t _Index, class _Tp> using tuple_element_t = typename tuple_element<_Index, _Tp>::type;
template <size_t _Index, class _Tp> struct tuple_element<_Index, const _Tp> {
  typedef const tuple_element_t<_Index, _Tp> type;
};

template <class _Tp> __device__ void __take(_Tp);
template <class _From, class _To> using __if_converts = decltype(std::__take<_To>(declval<_From>()));

template <class _T1, class _T2> struct pair {
  typedef _T1 first_type;
  typedef _T2 second_type;
  _T1 first;
  _T2 second;

  __device__ constexpr pair() : first(), second() {}
  pair(const pair &) = default;
  pair(pair &&) = default;
  __device__ constexpr pair(const _T1 &__a, const _T2 &__b) : first(__a), second(__b) {}
  template <class _U1 = _T1, class _U2 = _T2, class = __if_converts<_U1, _T1>, class = __if_converts<_U2, _T2>>
  __device__ constexpr pair(_U1 &&__a, _U2 &&__b) : first(static_cast<_U1 &&>(__a)), second(static_cast<_U2 &&>(__b)) {}
  template <class _U1, class _U2, class = __if_converts<const _U1 &, _T1>, class = __if_converts<const _U2 &, _T2>>
  __device__ constexpr pair(const pair<_U1, _U2> &__p) : first(__p.first), second(__p.second) {}
  template <class _U1, class _U2, class = __if_converts<_U1, _T1>, class = __if_converts<_U2, _T2>>
  __device__ constexpr pair(pair<_U1, _U2> &&__p)
      : first(static_cast<_U1 &&>(__p.first)), second(static_cast<_U2 &&>(__p.second)) {}

  __device__ __CUDALINK_CONSTEXPR_14 pair &operator=(const pair &__p) {
    first = __p.first;
    second = __p.second;
    return *this;
  }
  __device__ __CUDALINK_CONSTEXPR_14 pair &operator=(pair &&__p) {
    first = static_cast<_T1 &&>(__p.first);
    second = static_cast<_T2 &&>(__p.second);
    return *this;
  }
  __device__ __CUDALINK_CONSTEXPR_14 void swap(pair &__other) {
    using std::swap;
    swap(first, __other.first);
    swap(second, __other.second);
  }
};

#if __cplusplus >= 201703L
template <class _T1, class _T2> __device__ pair(_T1, _T2) -> pair<_T1, _T2>;
#endif

template <class _T1, class _T2> __device__ constexpr pair<decay_t<_T1>, decay_t<_T2>> make_pair(_T1 &&__a, _T2 &&__b) {
  return {static_cast<_T1 &&>(__a), static_cast<_T2 &&>(__b)};
}
template <class _T1, class _T2> __device__ __CUDALINK_CONSTEXPR_14 void swap(pair<_T1, _T2> &__a, pair<_T1, _T2> &__b) {
  __a.swap(__b);
}

#define __CUDALINK_COMPARISON(op, test)                                                                        \
  template <class _T1, class _T2>                                                                              \
  __device__ constexpr bool operator op(const pair<_T1, _T2> &__a, const pair<_T1, _T2> &__b) { return test; }
__CUDALINK_COMPARISON(==, __a.first == __b.first && __a.second == __b.second)
__CUDALINK_COMPARISON(!=, !(__a == __b))
// From C++20 pairs are ordered by <=>, which treats a NaN in another way.
#if __cplusplus < 202002L
__CUDALINK_COMPARISON(<, __a.first < __b.first || (!(__b.first < __a.first) && __a.second < __b.second))
__CUDALINK_COMPARISON(>, __b < __a)
__CUDALINK_COMPARISON(<=, !(__b < __a))
__CUDALINK_COMPARISON(>=, !(__a < __b))
#endif
#undef __CUDALINK_COMPARISON

template <class _T1, class _T2> struct tuple_size<pair<_T1, _T2>> : integral_constant<size_t, 2> {};
template <class _T1, class _T2> struct tuple_element<0, pair<_T1, _T2>> { typedef _T1 type; };
template <class _T1, class _T2> struct tuple_element<1, pair<_T1, _T2>> { typedef _T2 type; };

#define __CUDALINK_GET_ONE(index, type, member, qualifier, reference)                                   \
  template <size_t _Index, class _T1, class _T2, enable_if_t<_Index == index, int> = 0>                 \
  __device__ constexpr qualifier type reference get(qualifier pair<_T1, _T2> reference __p) noexcept {  \
    return static_cast<qualifier type reference>(__p.member);                                           \
  }
#define __CUDALINK_GET(qualifier, reference)             \
  __CUDALINK_GET_ONE(0, _T1, first, qualifier, reference) \
  __CUDALINK_GET_ONE(1, _T2, second, qualifier, reference)
__CUDALINK_GET(, &)
__CUDALINK_GET(, &&)
__CUDALINK_GET(const, &)
__CUDALINK_GET(const, &&)
#undef __CUDALINK_GET
#undef __CUDALINK_GET_ONE
}
