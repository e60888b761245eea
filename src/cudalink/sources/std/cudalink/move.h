// These stand in for NVRTC's own, which are ambiguous wherever argument-dependent lookup finds those of libcu++ too.
// Being variadic, they yield there. They cannot forward, because libcu++ includes headers that need them.
#pragma once

#if !__NV_BUILTIN_MOVE_FORWARD
namespace __cudalink {
template <class T, class... More> struct value {};
template <class T> struct value<T> { typedef T type; };
template <class T> struct value<T &> { typedef T type; };
template <class T> struct value<T &&> { typedef T type; };
}

namespace std {
template <class T, class... More>
__device__ constexpr typename __cudalink::value<T, More...>::type &&move(T &&x, More...) noexcept {
  return static_cast<typename __cudalink::value<T>::type &&>(x);
}
template <class T, class U, class... More> __device__ constexpr T &&forward(U &&x, More...) noexcept {
  return static_cast<T &&>(x);
}
}
#endif
