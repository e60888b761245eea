#include "mixed_integers.h"

// A using-declaration would also bring the move of one argument, which NVRTC has in std already.
// Being variadic, this one yields where argument-dependent lookup finds that of libcu++ too.
namespace std {
template <class First, class Second, class... Rest>
__device__ constexpr auto move(First first, Second second, Rest... rest)
    -> decltype(::cuda::std::move(first, second, rest...)) {
  return ::cuda::std::move(first, second, rest...);
}

using ::__cudalink::max;
using ::__cudalink::min;

#if __cplusplus >= 201703L
// This too takes an int64_t with a long.
template <class T, class U, class V, class... More, class R = decltype(T() + U() + V()),
          int Sum = int(__cudalink::rank<T>::value) + int(__cudalink::rank<U>::value) + int(__cudalink::rank<V>::value),
          class = typename __cudalink::if_mixed<Sum % 3 != 0, R, More...>::type>
__device__ constexpr R (clamp)(T x, U low, V high, More...) {
  return (::cuda::std::clamp<R>)(x, low, high);
}
#endif
}
