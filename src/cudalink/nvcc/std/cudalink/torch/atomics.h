// gpuAtomicAdd, Mul, Max and Min, and the overloads of atomicAdd for the types that CUDA has none for.
#pragma once
#include "bfloat16.h"
#include "classify.h"
#include "half.h"

namespace __cudalink::torch {
// Replace a value with `__change(value)` in one atomic step, and return the old value.
// A value of one or two bytes is swapped together with the rest of its 32-bit word.
template <class _Tp, class _Change> __device__ inline _Tp __update(_Tp *__address, _Change __change) {
  if constexpr (sizeof(_Tp) == 8) {
    auto *const __word = reinterpret_cast<unsigned long long *>(__address);
    for (unsigned long long __seen = *__word;;) {
      const _Tp __old = __builtin_bit_cast(_Tp, __seen), __new = __change(__old);
      const unsigned long long __found = atomicCAS(__word, __seen, __builtin_bit_cast(unsigned long long, __new));
      if (__found == __seen) return __old;
      __seen = __found;
    }
  } else {
    const unsigned __offset = sizeof(_Tp) == 4 ? 0 : reinterpret_cast<size_t>(__address) % 4;
    auto *const __word = reinterpret_cast<unsigned *>(reinterpret_cast<char *>(__address) - __offset);
    const unsigned __shift = 8 * __offset, __mask = ~0u >> (32 - 8 * sizeof(_Tp));
    for (unsigned __seen = *__word;;) {
      unsigned __bits = __seen >> __shift & __mask;
      _Tp __old;
      if constexpr (__same<_Tp, bool>) __old = __bits;
      else memcpy(&__old, &__bits, sizeof(_Tp));
      const _Tp __new = __change(__old);
      memcpy(&__bits, &__new, sizeof(_Tp));
      const unsigned __found = atomicCAS(__word, __seen, (__seen & ~(__mask << __shift)) | __bits << __shift);
      if (__found == __seen) return __old;
      __seen = __found;
    }
  }
}

// Where PyTorch swaps a BFloat16 in a loop, it returns the old bits read as an integer, and not the old value.
template <class _Tp> __device__ inline _Tp __as_returned(_Tp __old) { return __old; }
__device__ inline c10::BFloat16 __as_returned(c10::BFloat16 __old) { return static_cast<float>(__old.x); }

// The 16-bit types are compared as floats, because CUDA's operators for __half would make `<` ambiguous.
template <class _Tp> __device__ inline bool __less(_Tp __a, _Tp __b) {
  if constexpr (__sixteen_bit<_Tp>) return float(__a) < float(__b);
  else return __a < __b;
}
}

// These return the second number if it is NaN, and the first if the two are equal or the first is NaN.
template <class _Tp> __device__ inline _Tp safe_max(_Tp __a, _Tp __b) {
  return at::_isnan(__b) || ::__cudalink::torch::__less(__a, __b) ? __b : __a;
}
template <class _Tp> __device__ inline _Tp safe_min(_Tp __a, _Tp __b) {
  return at::_isnan(__b) || ::__cudalink::torch::__less(__b, __a) ? __b : __a;
}

#define __CUDALINK_TORCH_LOOP(_Result, _Name, _Type, ...)                                        \
  __device__ inline _Result _Name(_Type *__address, _Type __value) {                             \
    const auto __change = [__value](_Type __old) -> _Type { return __VA_ARGS__; };               \
    return static_cast<_Result>(                                                                 \
        ::__cudalink::torch::__as_returned(::__cudalink::torch::__update(__address, __change))); \
  }

__CUDALINK_TORCH_LOOP(void, gpuAtomicAdd, bool, __old || __value)
__CUDALINK_TORCH_LOOP(void, gpuAtomicAdd, unsigned char, __old + __value)
__CUDALINK_TORCH_LOOP(void, gpuAtomicAdd, signed char, __old + __value)
__CUDALINK_TORCH_LOOP(void, gpuAtomicAdd, short, __old + __value)
__device__ inline int gpuAtomicAdd(int *__address, int __value) { return atomicAdd(__address, __value); }
__device__ inline float gpuAtomicAdd(float *__address, float __value) { return atomicAdd(__address, __value); }
__device__ inline void gpuAtomicAdd(int64_t *__address, int64_t __value) {
  atomicAdd(reinterpret_cast<unsigned long long *>(__address), static_cast<unsigned long long>(__value));
}

#if __CUDA_ARCH__ < 600
__CUDALINK_TORCH_LOOP(double, atomicAdd, double, __value + __old)
#endif
__device__ inline double gpuAtomicAdd(double *__address, double __value) { return atomicAdd(__address, __value); }

#if __CUDA_ARCH__ < 700
__CUDALINK_TORCH_LOOP(c10::Half, gpuAtomicAdd, c10::Half, __old + __value)
#else
__device__ inline c10::Half gpuAtomicAdd(c10::Half *__address, c10::Half __value) {
  return atomicAdd(reinterpret_cast<__half *>(__address), __ushort_as_half(__value.x));
}
#endif

#if __CUDA_ARCH__ < 800
__CUDALINK_TORCH_LOOP(c10::BFloat16, gpuAtomicAdd, c10::BFloat16, __old + __value)
#else
__device__ inline c10::BFloat16 gpuAtomicAdd(c10::BFloat16 *__address, c10::BFloat16 __value) {
  return atomicAdd(reinterpret_cast<__nv_bfloat16 *>(__address), __ushort_as_bfloat16(__value.x));
}
#endif

template <class _Tp> __device__ inline void gpuAtomicAdd(c10::complex<_Tp> *__address, c10::complex<_Tp> __value) {
  gpuAtomicAdd(&__address->real_, __value.real_);
  gpuAtomicAdd(&__address->imag_, __value.imag_);
}
template <class _Tp>
__device__ inline void gpuAtomicAddNoReturn(c10::complex<_Tp> *__address, c10::complex<_Tp> __value) {
  gpuAtomicAdd(__address, __value);
}

#define __CUDALINK_TORCH_ADD(_Result, _Name, _Type)                  \
  __device__ inline _Result _Name(_Type *__address, _Type __value) { \
    return static_cast<_Result>(gpuAtomicAdd(__address, __value));   \
  }
__CUDALINK_TORCH_ADD(void, atomicAdd, bool)
__CUDALINK_TORCH_ADD(void, atomicAdd, unsigned char)
__CUDALINK_TORCH_ADD(void, atomicAdd, signed char)
__CUDALINK_TORCH_ADD(void, atomicAdd, short)
__CUDALINK_TORCH_ADD(void, atomicAdd, int64_t)
__CUDALINK_TORCH_ADD(c10::Half, atomicAdd, c10::Half)
__CUDALINK_TORCH_ADD(c10::BFloat16, atomicAdd, c10::BFloat16)
__CUDALINK_TORCH_ADD(void, gpuAtomicAddNoReturn, bool)

// The last two arguments are in the order in which PyTorch compares them, which matters for NaN and for -0.
#define __CUDALINK_TORCH_OTHERS(_Result, _Type, _First, _Second)                 \
  __CUDALINK_TORCH_ADD(void, gpuAtomicAddNoReturn, _Type)                        \
  __CUDALINK_TORCH_LOOP(_Result, gpuAtomicMul, _Type, _First *_Second)           \
  __CUDALINK_TORCH_LOOP(_Result, gpuAtomicMax, _Type, safe_max(_First, _Second)) \
  __CUDALINK_TORCH_LOOP(_Result, gpuAtomicMin, _Type, safe_min(_First, _Second))
__CUDALINK_TORCH_OTHERS(void, unsigned char, __value, __old)
__CUDALINK_TORCH_OTHERS(void, signed char, __value, __old)
__CUDALINK_TORCH_OTHERS(void, short, __value, __old)
__CUDALINK_TORCH_OTHERS(void, int, __value, __old)
__CUDALINK_TORCH_OTHERS(void, int64_t, __value, __old)
__CUDALINK_TORCH_OTHERS(float, float, __value, __old)
__CUDALINK_TORCH_OTHERS(double, double, __value, __old)
__CUDALINK_TORCH_OTHERS(c10::Half, c10::Half, __old, __value)
__CUDALINK_TORCH_OTHERS(c10::BFloat16, c10::BFloat16, __old, __value)
#undef __CUDALINK_TORCH_OTHERS
#undef __CUDALINK_TORCH_ADD
#undef __CUDALINK_TORCH_LOOP
