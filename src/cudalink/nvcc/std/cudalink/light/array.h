// The part of <array> that a whole file gets if it needs nothing else of libcu++.
// A use of a member that is missing here is an error, after which cudalink compiles again with libcu++.
// Declares: array
#pragma once
#include "utility.h"

namespace std {
template <class _Tp, size_t _Size> struct array {
  _Tp __elements[_Size];

  typedef _Tp value_type, *pointer, *iterator, &reference;
  typedef const _Tp *const_pointer, *const_iterator, &const_reference;
  typedef size_t size_type;
  typedef ptrdiff_t difference_type;

  __device__ constexpr size_t size() const noexcept { return _Size; }
  __device__ constexpr size_t max_size() const noexcept { return _Size; }
  __device__ constexpr bool empty() const noexcept { return false; }

  __device__ constexpr const _Tp &operator[](size_t __i) const noexcept { return __elements[__i]; }
  __device__ constexpr const _Tp &front() const noexcept { return __elements[0]; }
  __device__ constexpr const _Tp &back() const noexcept { return __elements[_Size - 1]; }
  __device__ constexpr const _Tp *data() const noexcept { return __elements; }
  __device__ constexpr const _Tp *begin() const noexcept { return __elements; }
  __device__ constexpr const _Tp *end() const noexcept { return __elements + _Size; }
  __device__ constexpr const _Tp *cbegin() const noexcept { return begin(); }
  __device__ constexpr const _Tp *cend() const noexcept { return end(); }

  __device__ __CUDALINK_CONSTEXPR_14 _Tp &operator[](size_t __i) noexcept { return __elements[__i]; }
  __device__ __CUDALINK_CONSTEXPR_14 _Tp &front() noexcept { return __elements[0]; }
  __device__ __CUDALINK_CONSTEXPR_14 _Tp &back() noexcept { return __elements[_Size - 1]; }
  __device__ __CUDALINK_CONSTEXPR_14 _Tp *data() noexcept { return __elements; }
  __device__ __CUDALINK_CONSTEXPR_14 _Tp *begin() noexcept { return __elements; }
  __device__ __CUDALINK_CONSTEXPR_14 _Tp *end() noexcept { return __elements + _Size; }

  __device__ __CUDALINK_CONSTEXPR_14 void fill(const _Tp &__x) {
    for (size_t __i = 0; __i < _Size; ++__i) __elements[__i] = __x;
  }
  __device__ __CUDALINK_CONSTEXPR_14 void swap(array &__other) { std::swap(__elements, __other.__elements); }
};
template <class _Tp> struct array<_Tp, 0>;

#if __cplusplus >= 201703L
template <class _Tp, class... _More> __device__ array(_Tp, _More...) -> array<_Tp, 1 + sizeof...(_More)>;
#endif

template <class _Tp, size_t _Size>
__device__ __CUDALINK_CONSTEXPR_14 void swap(array<_Tp, _Size> &__a, array<_Tp, _Size> &__b) {
  __a.swap(__b);
}
template <class _Tp, size_t _Size>
__device__ __CUDALINK_CONSTEXPR_14 bool operator==(const array<_Tp, _Size> &__a, const array<_Tp, _Size> &__b) {
  for (size_t __i = 0; __i < _Size; ++__i)
    if (!(__a[__i] == __b[__i])) return false;
  return true;
}
template <class _Tp, size_t _Size>
__device__ constexpr bool operator!=(const array<_Tp, _Size> &__a, const array<_Tp, _Size> &__b) {
  return !(__a == __b);
}

template <class _Tp, size_t _Size> struct tuple_size<array<_Tp, _Size>> : integral_constant<size_t, _Size> {};
template <size_t _Index, class _Tp, size_t _Size>
struct tuple_element<_Index, array<_Tp, _Size>> : enable_if<(_Index < _Size), _Tp> {};

#define __CUDALINK_GET(qualifier, reference)                                                                   \
  template <size_t _Index, class _Tp, size_t _Size>                                                            \
  __device__ constexpr qualifier _Tp reference get(qualifier array<_Tp, _Size> reference __whole) noexcept {   \
    static_assert(_Index < _Size, "The index is beyond the end of the array.");                                \
    return static_cast<qualifier _Tp reference>(__whole.__elements[_Index]);                                   \
  }
__CUDALINK_GET(, &)
__CUDALINK_GET(, &&)
__CUDALINK_GET(const, &)
__CUDALINK_GET(const, &&)
#undef __CUDALINK_GET
}
