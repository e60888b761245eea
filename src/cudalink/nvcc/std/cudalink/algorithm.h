#include "mixed_integers.h"

// A using-declaration would also bring the move of one argument, which NVRTC has in std already.
// Being variadic, this one yields where argument-dependent lookup finds that of libcu++ too.
namespace std {
template <class _First, class _Second, class... _Rest>
__device__ constexpr auto move(_First __first, _Second __second, _Rest... __rest)
    -> decltype(::cuda::std::move(__first, __second, __rest...)) {
  return ::cuda::std::move(__first, __second, __rest...);
}

using ::__cudalink::max;
using ::__cudalink::min;

#if __cplusplus >= 201703L
// This too takes an int64_t with a long.
template <class _Tp, class _Up, class _Vp, class... _More, class _Rp = decltype(_Tp() + _Up() + _Vp()),
          int _Sum = int(__cudalink::__rank<_Tp>::value) + int(__cudalink::__rank<_Up>::value) +
                     int(__cudalink::__rank<_Vp>::value),
          class = typename __cudalink::if_mixed<_Sum % 3 != 0, _Rp, _More...>::type>
__device__ constexpr _Rp (clamp)(_Tp __x, _Up __low, _Vp __high, _More...) {
  return (::cuda::std::clamp<_Rp>)(__x, __low, __high);
}
#endif
}
