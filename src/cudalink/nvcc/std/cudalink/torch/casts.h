// c10::bit_cast, c10::load and c10::convert.
#pragma once
#include "traits.h"

namespace c10 {
template <class _To, class _From, ::__cudalink::torch::__when<sizeof(_To) == sizeof(_From)> = 0>
__device__ constexpr _To bit_cast(const _From &__from) noexcept {
  return __builtin_bit_cast(_To, __from);
}

// A tensor of bool can hold other bytes than 0 and 1.
template <class _Tp> __device__ inline _Tp load(const void *__address) {
  if constexpr (::__cudalink::torch::__same<_Tp, bool>) return *static_cast<const unsigned char *>(__address) != 0;
  else return *static_cast<const _Tp *>(__address);
}
template <class _Tp> __device__ inline _Tp load(const _Tp *__address) {
  return c10::load<_Tp>(static_cast<const void *>(__address));
}

// Convert a number as Tensor.to does.
template <class _To, class _From> __device__ inline _To convert(_From __from) {
  using namespace ::__cudalink::torch;
  if constexpr (__complex_number<_From> && __same<_To, bool>) return __from.real() || __from.imag();
  else if constexpr (__complex_number<_From> && !__complex_number<_To>) return c10::convert<_To>(__from.real());
  // A negative float wraps around, where a plain cast would be undefined.
  else if constexpr (__same<_To, unsigned char>) return static_cast<_To>(static_cast<long long>(__from));
  else if constexpr (__same<_To, complex<Half>>) return static_cast<__when<sizeof(_To) != 0, complex<float>>>(__from);
  else return static_cast<_To>(__from);
}
}
