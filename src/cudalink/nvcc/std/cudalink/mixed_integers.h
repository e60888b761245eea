// Under nvcc on Linux, int64_t is long, so sources pass the two together. Here it is long long.
#pragma once

namespace __cudalink {
template <class _Tp> struct __rank {};
template <> struct __rank<long> { enum { value = 1 }; };
template <> struct __rank<unsigned long> { enum { value = 1 }; };
template <> struct __rank<long long> { enum { value = 2 }; };
template <> struct __rank<unsigned long long> { enum { value = 2 }; };
template <bool _IsMixed, class _Tp, class... _More> struct if_mixed {};
template <class _Tp> struct if_mixed<true, _Tp> { typedef _Tp type; };
template <class _Tp, class _Up, class... _More>
using mixed_t =
    typename if_mixed<int(__rank<_Tp>::value) != int(__rank<_Up>::value), decltype(_Tp() + _Up()), _More...>::type;

// Being variadic, these yield to a program's own templates. The parentheses keep its macros away.
template <class _Tp, class _Up, class... _More, class _Rp = mixed_t<_Tp, _Up, _More...>>
__device__ constexpr _Rp (min)(_Tp __a, _Up __b, _More...) {
  return _Rp(__a) < _Rp(__b) ? _Rp(__a) : _Rp(__b);
}
template <class _Tp, class _Up, class... _More, class _Rp = mixed_t<_Tp, _Up, _More...>>
__device__ constexpr _Rp (max)(_Tp __a, _Up __b, _More...) {
  return _Rp(__a) < _Rp(__b) ? _Rp(__b) : _Rp(__a);
}
}

using ::__cudalink::max;
using ::__cudalink::min;
