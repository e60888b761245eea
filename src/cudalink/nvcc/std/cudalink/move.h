// These stand in for NVRTC's own, which are ambiguous wherever argument-dependent lookup finds those of libcu++ too.
// Being variadic, they yield there. They cannot forward, because libcu++ includes headers that need them.
#pragma once

#if !__NV_BUILTIN_MOVE_FORWARD
namespace __cudalink {
template <class _Tp, class... _More> struct value {};
template <class _Tp> struct value<_Tp> { typedef _Tp type; };
template <class _Tp> struct value<_Tp &> { typedef _Tp type; };
template <class _Tp> struct value<_Tp &&> { typedef _Tp type; };
}

namespace std {
template <class _Tp, class... _More>
__device__ constexpr typename __cudalink::value<_Tp, _More...>::type &&move(_Tp &&__x, _More...) noexcept {
  return static_cast<typename __cudalink::value<_Tp>::type &&>(__x);
}
template <class _Tp, class _Up, class... _More> __device__ constexpr _Tp &&forward(_Up &&__x, _More...) noexcept {
  return static_cast<_Tp &&>(__x);
}
}
#endif
