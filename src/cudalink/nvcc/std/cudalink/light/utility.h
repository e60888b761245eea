// The part of <utility> that a whole file gets if it needs nothing else of libcu++. NVRTC has move and forward itself.
// Declares: move forward swap
#pragma once
#include "../move.h"
#include "type_traits.h"

#if __cplusplus >= 201402L
#define __CUDALINK_CONSTEXPR_14 constexpr
#else
#define __CUDALINK_CONSTEXPR_14 inline
#endif

namespace std {
template <class _Tp> __device__ __CUDALINK_CONSTEXPR_14 void swap(_Tp &__a, _Tp &__b) {
  _Tp __kept = static_cast<_Tp &&>(__a);
  __a = static_cast<_Tp &&>(__b);
  __b = static_cast<_Tp &&>(__kept);
}
template <class _Tp, size_t _Size> __device__ __CUDALINK_CONSTEXPR_14 void swap(_Tp (&__a)[_Size], _Tp (&__b)[_Size]) {
  for (size_t __i = 0; __i < _Size; ++__i) swap(__a[__i], __b[__i]);
}
}
