// These are Thrust's algorithms as one thread runs them, with thrust::seq or thrust::device as the first argument.
// Thrust's own headers include its code for launches, which NVRTC cannot compile. The values are the same as Thrust's.
#pragma once
#include <thrust/detail/config.h>

#include <cuda/std/iterator>
#include <thrust/detail/seq.h>
#include <thrust/iterator/iterator_traits.h>

#if __cplusplus >= 201703L
#define __CUDALINK_ALGORITHM __device__ constexpr
#else
#define __CUDALINK_ALGORITHM __device__ inline
#endif

namespace __cudalink {
namespace __sequential {
#if THRUST_VERSION < 300000
using ::thrust::iterator_traits;
#else
using ::cuda::std::iterator_traits;
#endif
template <class _It> using __value_t = typename iterator_traits<_It>::value_type;
template <class _It> using __distance_t = typename iterator_traits<_It>::difference_type;

struct __less {
  template <class _Tp, class _Up> __CUDALINK_ALGORITHM bool operator()(const _Tp &__a, const _Up &__b) const {
    return __a < __b;
  }
};
struct __equal {
  template <class _Tp, class _Up> __CUDALINK_ALGORITHM bool operator()(const _Tp &__a, const _Up &__b) const {
    return __a == __b;
  }
};
// Thrust converts both operands to the type of the result, and adds them then.
template <class _Tp> struct __plus {
  __CUDALINK_ALGORITHM _Tp operator()(const _Tp &__a, const _Tp &__b) const { return __a + __b; }
};
struct __any_plus {
  template <class _Tp, class _Up> __CUDALINK_ALGORITHM auto operator()(const _Tp &__a, const _Up &__b) const {
    return __a + __b;
  }
};

// An iterator such as a zip_iterator gives no real reference, so its values are copied.
template <class _It> __CUDALINK_ALGORITHM void __exchange(_It __a, _It __b) {
  __value_t<_It> __first = *__a, __second = *__b;
  *__a = __second;
  *__b = __first;
}

// This is a stable sort that needs no memory. `__precedes` and `__swap` take two indices.
template <class _Precedes, class _Swap> struct __sorter {
  _Precedes __precedes;
  _Swap __swap;

  __CUDALINK_ALGORITHM void __reverse(long long __begin, long long __end) {
    while (__begin < --__end) __swap(__begin++, __end);
  }

  // Each step cuts the longer of two sorted runs in half, and the other where that middle value belongs. It exchanges
  // the two inner pieces, which leaves two smaller merges. The larger of those waits on a stack.
  __CUDALINK_ALGORITHM void __merge(long long __begin, long long __middle, long long __end) {
    struct __runs { long long __begin, __middle, __end; };
    __runs __waiting[40] = {{__begin, __middle, __end}};
    for (int __count = 1; __count > 0;) {
      const __runs __now = __waiting[--__count];
      if (__now.__begin == __now.__middle || __now.__middle == __now.__end) continue;
      if (!__precedes(__now.__middle, __now.__middle - 1)) continue;
      const bool __is_left_longer = __now.__middle - __now.__begin >= __now.__end - __now.__middle;
      long long __low = __is_left_longer ? __now.__middle : __now.__begin;
      long long __high = __is_left_longer ? __now.__end : __now.__middle;
      const long long __cut = (__now.__middle + (__is_left_longer ? __now.__begin : __now.__end)) / 2;
      while (__low < __high) {
        const long long __probe = (__low + __high) / 2;
        if (__is_left_longer ? __precedes(__probe, __cut) : !__precedes(__cut, __probe)) __low = __probe + 1;
        else __high = __probe;
      }
      const long long __left = __is_left_longer ? __cut : __low, __right = __is_left_longer ? __low : __cut;
      __reverse(__left, __now.__middle);
      __reverse(__now.__middle, __right);
      __reverse(__left, __right);
      const long long __border = __left + __right - __now.__middle;
      const __runs __lower = {__now.__begin, __left, __border}, __upper = {__border, __right, __now.__end};
      const bool __is_lower_larger = __border - __now.__begin > __now.__end - __border;
      __waiting[__count++] = __is_lower_larger ? __lower : __upper;
      __waiting[__count++] = __is_lower_larger ? __upper : __lower;
    }
  }

  __CUDALINK_ALGORITHM void __sort(long long __size) {
    constexpr int __short_run = 32;
    for (long long __next = 1; __next < __size; ++__next)
      for (long long __i = __next; __i % __short_run != 0 && __precedes(__i, __i - 1); --__i) __swap(__i, __i - 1);
    for (long long __run = __short_run; __run < __size; __run *= 2)
      for (long long __begin = 0; __begin + __run < __size; __begin += 2 * __run)
        __merge(__begin, __begin + __run, __begin + 2 * __run < __size ? __begin + 2 * __run : __size);
  }
};

template <class _It, class _Less, class _Swap>
__CUDALINK_ALGORITHM void __sort(_It __first, _It __last, _Less __is_less, _Swap __swap) {
  auto __precedes = [&](long long __i, long long __j) {
    __value_t<_It> __a = __first[__i], __b = __first[__j];
    return bool(__is_less(__a, __b));
  };
  __sorter<decltype(__precedes), _Swap>{__precedes, __swap}.__sort(__last - __first);
}
}
}

THRUST_NAMESPACE_BEGIN
namespace __own = ::__cudalink::__sequential;
typedef const detail::seq_t &__one_thread;

// In device code, Thrust runs an algorithm with this policy in the calling thread too.
__device__ constexpr detail::seq_t device;

template <class _It, class _Fn> __CUDALINK_ALGORITHM _It for_each(__one_thread, _It __first, _It __last, _Fn __fn) {
  for (; __first != __last; ++__first) __fn(*__first);
  return __first;
}

template <class _It, class _Out> __CUDALINK_ALGORITHM _Out copy(__one_thread, _It __first, _It __last, _Out __out) {
  for (; __first != __last; ++__first, ++__out) *__out = *__first;
  return __out;
}
template <class _It, class _Size, class _Out>
__CUDALINK_ALGORITHM _Out copy_n(__one_thread __policy, _It __first, _Size __count, _Out __out) {
  return thrust::copy(__policy, __first, __first + __count, __out);
}
template <class _It, class _Out, class _Test>
__CUDALINK_ALGORITHM _Out copy_if(__one_thread, _It __first, _It __last, _Out __out, _Test __test) {
  for (; __first != __last; ++__first)
    if (__test(*__first)) *__out++ = *__first;
  return __out;
}

template <class _It, class _Tp> __CUDALINK_ALGORITHM void fill(__one_thread, _It __first, _It __last, const _Tp &__x) {
  for (const _Tp __copy = __x; __first != __last; ++__first) *__first = __copy;
}
template <class _It, class _Size, class _Tp>
__CUDALINK_ALGORITHM _It fill_n(__one_thread __policy, _It __first, _Size __count, const _Tp &__x) {
  thrust::fill(__policy, __first, __first + __count, __x);
  return __first + __count;
}
template <class _It, class _Tp = __own::__value_t<_It>>
__CUDALINK_ALGORITHM void sequence(__one_thread, _It __first, _It __last, _Tp __start = _Tp(0), _Tp __step = _Tp(1)) {
  for (size_t __i = 0; __first != __last; ++__first, ++__i) *__first = _Tp(__start + __step * _Tp(__i));
}

template <class _It, class _Out, class _Fn>
__CUDALINK_ALGORITHM _Out transform(__one_thread, _It __first, _It __last, _Out __out, _Fn __fn) {
  for (; __first != __last; ++__first, ++__out) *__out = __fn(*__first);
  return __out;
}
template <class _It, class _Other, class _Out, class _Fn>
__CUDALINK_ALGORITHM _Out transform(__one_thread, _It __first, _It __last, _Other __other, _Out __out, _Fn __fn) {
  for (; __first != __last; ++__first, ++__other, ++__out) *__out = __fn(*__first, *__other);
  return __out;
}

template <class _It, class _Tp = __own::__value_t<_It>, class _Fn = __own::__plus<_Tp>>
__CUDALINK_ALGORITHM _Tp reduce(__one_thread, _It __first, _It __last, _Tp __sum = _Tp(0), _Fn __fn = _Fn()) {
  for (; __first != __last; ++__first) __sum = __fn(__sum, *__first);
  return __sum;
}
template <class _It, class _Map, class _Tp, class _Fn>
__CUDALINK_ALGORITHM _Tp transform_reduce(__one_thread, _It __first, _It __last, _Map __map, _Tp __sum, _Fn __fn) {
  for (; __first != __last; ++__first) __sum = __fn(__sum, _Tp(__map(*__first)));
  return __sum;
}
template <class _It, class _Out, class _Fn = __own::__any_plus>
__CUDALINK_ALGORITHM _Out inclusive_scan(__one_thread, _It __first, _It __last, _Out __out, _Fn __fn = _Fn()) {
  if (__first == __last) return __out;
  __own::__value_t<_It> __sum = *__first;
  for (*__out = __sum, ++__out; ++__first != __last; ++__out) *__out = __sum = __fn(__sum, *__first);
  return __out;
}
template <class _It, class _Out, class _Tp = __own::__value_t<_It>, class _Fn = __own::__any_plus>
__CUDALINK_ALGORITHM _Out exclusive_scan(__one_thread, _It __first, _It __last, _Out __out, _Tp __sum = _Tp(),
                                         _Fn __fn = _Fn()) {
  for (; __first != __last; ++__first, ++__out) {
    const _Tp __next = *__first;
    *__out = __sum;
    __sum = __fn(__sum, __next);
  }
  return __out;
}

template <class _It, class _Test>
__CUDALINK_ALGORITHM _It find_if(__one_thread, _It __first, _It __last, _Test __test) {
  while (__first != __last && !__test(*__first)) ++__first;
  return __first;
}
template <class _It, class _Tp> __CUDALINK_ALGORITHM _It find(__one_thread, _It __first, _It __last, const _Tp &__x) {
  while (__first != __last && !(*__first == __x)) ++__first;
  return __first;
}
template <class _It, class _Test>
__CUDALINK_ALGORITHM __own::__distance_t<_It> count_if(__one_thread, _It __first, _It __last, _Test __test) {
  __own::__distance_t<_It> __count = 0;
  for (; __first != __last; ++__first) __count += bool(__test(*__first));
  return __count;
}
template <class _It, class _Tp>
__CUDALINK_ALGORITHM __own::__distance_t<_It> count(__one_thread __policy, _It __first, _It __last, const _Tp &__x) {
  return thrust::count_if(__policy, __first, __last, [&](const auto &__y) { return __y == __x; });
}

template <class _It, class _Less = __own::__less>
__CUDALINK_ALGORITHM _It min_element(__one_thread, _It __first, _It __last, _Less __is_less = _Less()) {
  _It __least = __first;
  for (; __first != __last; ++__first)
    if (__is_less(*__first, *__least)) __least = __first;
  return __least;
}
template <class _It, class _Less = __own::__less>
__CUDALINK_ALGORITHM _It max_element(__one_thread, _It __first, _It __last, _Less __is_less = _Less()) {
  _It __greatest = __first;
  for (; __first != __last; ++__first)
    if (__is_less(*__greatest, *__first)) __greatest = __first;
  return __greatest;
}

template <class _It, class _Tp, class _Less = __own::__less>
__CUDALINK_ALGORITHM _It lower_bound(__one_thread, _It __first, _It __last, const _Tp &__x, _Less __is_less = _Less()) {
  for (auto __size = __last - __first; __size > 0;) {
    const auto __step = __size / 2;
    if (__is_less(__first[__step], __x)) __first += __step + 1, __size -= __step + 1;
    else __size = __step;
  }
  return __first;
}
template <class _It, class _Tp, class _Less = __own::__less>
__CUDALINK_ALGORITHM _It upper_bound(__one_thread __policy, _It __first, _It __last, const _Tp &__x,
                                     _Less __is_less = _Less()) {
  return thrust::lower_bound(__policy, __first, __last, __x,
                             [&](const auto &__y, const _Tp &) { return !__is_less(__x, __y); });
}
template <class _It, class _Tp, class _Less = __own::__less>
__CUDALINK_ALGORITHM bool binary_search(__one_thread __policy, _It __first, _It __last, const _Tp &__x,
                                        _Less __is_less = _Less()) {
  __first = thrust::lower_bound(__policy, __first, __last, __x, __is_less);
  return __first != __last && !__is_less(__x, *__first);
}

template <class _It> __CUDALINK_ALGORITHM void reverse(__one_thread, _It __first, _It __last) {
  while (__first != __last && __first != --__last) __own::__exchange(__first++, __last);
}
template <class _It, class _Equal = __own::__equal>
__CUDALINK_ALGORITHM _It unique(__one_thread, _It __first, _It __last, _Equal __is_equal = _Equal()) {
  if (__first == __last) return __first;
  _It __kept = __first;
  while (++__first != __last)
    if (!__is_equal(*__kept, *__first)) *++__kept = *__first;
  return ++__kept;
}

template <class _It, class _Less = __own::__less>
__CUDALINK_ALGORITHM void stable_sort(__one_thread, _It __first, _It __last, _Less __is_less = _Less()) {
  __own::__sort(__first, __last, __is_less,
                [&](long long __i, long long __j) { __own::__exchange(__first + __i, __first + __j); });
}
template <class _It, class _Values, class _Less = __own::__less>
__CUDALINK_ALGORITHM void stable_sort_by_key(__one_thread, _It __first, _It __last, _Values __values,
                                             _Less __is_less = _Less()) {
  __own::__sort(__first, __last, __is_less, [&](long long __i, long long __j) {
    __own::__exchange(__first + __i, __first + __j);
    __own::__exchange(__values + __i, __values + __j);
  });
}
// Thrust's sequential sort is stable too.
template <class _It, class _Less = __own::__less>
__CUDALINK_ALGORITHM void sort(__one_thread __policy, _It __first, _It __last, _Less __is_less = _Less()) {
  thrust::stable_sort(__policy, __first, __last, __is_less);
}
template <class _It, class _Values, class _Less = __own::__less>
__CUDALINK_ALGORITHM void sort_by_key(__one_thread __policy, _It __first, _It __last, _Values __values,
                                      _Less __is_less = _Less()) {
  thrust::stable_sort_by_key(__policy, __first, __last, __values, __is_less);
}
THRUST_NAMESPACE_END

#undef __CUDALINK_ALGORITHM
