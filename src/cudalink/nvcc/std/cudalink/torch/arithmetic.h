// What PyTorch's 16-bit and 8-bit floats have in common: a field with their bits, and arithmetic that is done in float.
//
// The operators are plain functions, as PyTorch's are. Templates would lose where a program has overloads of its own.
#pragma once
#include "../../cstdint"
#include "namespaces.h"

// limits.h defines these if the program names numeric_limits. If that is ever missed, a use is an error and not a zero.
namespace std {
template <class _Tp> class numeric_limits;
template <> class numeric_limits<c10::Half>;
template <> class numeric_limits<c10::BFloat16>;
template <> class numeric_limits<c10::Float8_e4m3fn>;
template <> class numeric_limits<c10::Float8_e4m3fnuz>;
template <> class numeric_limits<c10::Float8_e5m2>;
template <> class numeric_limits<c10::Float8_e5m2fnuz>;
template <> class numeric_limits<c10::Float8_e8m0fnu>;
}

#define __CUDALINK_TORCH_BITS(_Number, _Bits)                        \
  _Bits x;                                                           \
  struct from_bits_t {};                                             \
  __device__ static constexpr from_bits_t from_bits() { return {}; } \
  _Number() = default;                                               \
  __device__ constexpr _Number(_Bits __bits, from_bits_t) : x(__bits) {}

// With a float or a double, the result has that wider type.
#define __CUDALINK_TORCH_WITH_REAL(_Number, _Op, _Real)                                                    \
  __device__ inline _Real operator _Op(_Number __a, _Real __b) { return static_cast<_Real>(__a) _Op __b; } \
  __device__ inline _Real operator _Op(_Real __a, _Number __b) { return __a _Op static_cast<_Real>(__b); }

// An integer is first rounded to the narrow type, which the result has too.
#define __CUDALINK_TORCH_WITH_INTEGER(_Number, _Op, _Integer)                                                     \
  __device__ inline _Number operator _Op(_Number __a, _Integer __b) { return __a _Op static_cast<_Number>(__b); } \
  __device__ inline _Number operator _Op(_Integer __a, _Number __b) { return static_cast<_Number>(__a) _Op __b; }

#define __CUDALINK_TORCH_OPERATOR(_Number, _Op, _Assign)                           \
  __device__ inline _Number operator _Op(const _Number &__a, const _Number &__b) { \
    return static_cast<float>(__a) _Op static_cast<float>(__b);                    \
  }                                                                                \
  __device__ inline _Number &operator _Assign(_Number &__a, const _Number &__b) {  \
    __a = __a _Op __b;                                                             \
    return __a;                                                                    \
  }                                                                                \
  __device__ inline float &operator _Assign(float &__a, const _Number &__b) {      \
    return __a _Assign static_cast<float>(__b);                                    \
  }                                                                                \
  __CUDALINK_TORCH_WITH_REAL(_Number, _Op, float)                                  \
  __CUDALINK_TORCH_WITH_REAL(_Number, _Op, double)                                 \
  __CUDALINK_TORCH_WITH_INTEGER(_Number, _Op, int)                                 \
  __CUDALINK_TORCH_WITH_INTEGER(_Number, _Op, int64_t)

#define __CUDALINK_TORCH_ARITHMETIC(_Number) \
  __CUDALINK_TORCH_OPERATOR(_Number, +, +=)  \
  __CUDALINK_TORCH_OPERATOR(_Number, -, -=)  \
  __CUDALINK_TORCH_OPERATOR(_Number, *, *=)  \
  __CUDALINK_TORCH_OPERATOR(_Number, /, /=)
