// at::cuda::detail::IntDivider, a divisor that host code has prepared for fast division.
#pragma once
#include "namespaces.h"

namespace at::cuda::detail {
template <class _Tp> struct DivMod {
  __device__ DivMod(_Tp __quotient, _Tp __rest) : div(__quotient), mod(__rest) {}
  _Tp div, mod;
};

template <class _Tp> struct IntDivider {
  __device__ _Tp div(_Tp __number) const { return __number / divisor; }
  __device__ _Tp mod(_Tp __number) const { return __number % divisor; }
  __device__ DivMod<_Tp> divmod(_Tp __number) const { return {div(__number), mod(__number)}; }
  _Tp divisor;
};

template <> struct IntDivider<unsigned> {
  __device__ unsigned div(unsigned __number) const { return (__umulhi(__number, m1) + __number) >> shift; }
  __device__ unsigned mod(unsigned __number) const { return __number - div(__number) * divisor; }
  __device__ DivMod<unsigned> divmod(unsigned __number) const { return {div(__number), mod(__number)}; }
  unsigned divisor, m1, shift;
};
}
