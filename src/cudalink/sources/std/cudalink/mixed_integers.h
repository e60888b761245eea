// Under nvcc on Linux, int64_t is long, so sources pass the two together. Here it is long long.
#pragma once

namespace __cudalink {
template <class T> struct rank {};
template <> struct rank<long> { enum { value = 1 }; };
template <> struct rank<unsigned long> { enum { value = 1 }; };
template <> struct rank<long long> { enum { value = 2 }; };
template <> struct rank<unsigned long long> { enum { value = 2 }; };
template <bool IsMixed, class T, class... More> struct if_mixed {};
template <class T> struct if_mixed<true, T> { typedef T type; };
template <class T, class U, class... More>
using mixed_t = typename if_mixed<int(rank<T>::value) != int(rank<U>::value), decltype(T() + U()), More...>::type;

// Being variadic, these yield to a program's own templates. The parentheses keep its macros away.
template <class T, class U, class... More, class R = mixed_t<T, U, More...>>
__device__ constexpr R (min)(T a, U b, More...) {
  return R(a) < R(b) ? R(a) : R(b);
}
template <class T, class U, class... More, class R = mixed_t<T, U, More...>>
__device__ constexpr R (max)(T a, U b, More...) {
  return R(a) < R(b) ? R(b) : R(a);
}
}

using ::__cudalink::max;
using ::__cudalink::min;
