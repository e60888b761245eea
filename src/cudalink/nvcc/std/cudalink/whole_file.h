// This header comes first in the compile of a whole file. It makes the other headers follow nvcc, also where that
// means to differ from NVRTC and its libcu++.
#pragma once
#define __CUDALINK_WHOLE_FILE
#include "classification.h"
#include "with_libcudacxx.h"

#ifdef __LP64__
#undef NULL
#define NULL 0L
#endif

#ifdef __CUDALINK_LIGHT
// The light headers cannot be mixed with libcu++. If libcu++ is included after all, it fails at once on this name,
// and cudalink compiles again without the light headers.
struct cuda;
#elif defined(__LP64__) && __CUDALINK_WITH_LIBCUDACXX && __has_include(<cuda/std/cstdint>)

// Under NVRTC, libcu++ declares these types itself, and not as the host does. So its header is read with other names
// for them, and the right types are then put in its namespace.
#define int64_t __unused_int64_t
#define uint64_t __unused_uint64_t
#define int_least64_t __unused_int_least64_t
#define uint_least64_t __unused_uint_least64_t
#define int_fast16_t __unused_int_fast16_t
#define uint_fast16_t __unused_uint_fast16_t
#define int_fast32_t __unused_int_fast32_t
#define uint_fast32_t __unused_uint_fast32_t
#define int_fast64_t __unused_int_fast64_t
#define uint_fast64_t __unused_uint_fast64_t
#define intptr_t __unused_intptr_t
#define uintptr_t __unused_uintptr_t
#define intmax_t __unused_intmax_t
#define uintmax_t __unused_uintmax_t
#include <cuda/std/cstdint>
#undef int64_t
#undef uint64_t
#undef int_least64_t
#undef uint_least64_t
#undef int_fast16_t
#undef uint_fast16_t
#undef int_fast32_t
#undef uint_fast32_t
#undef int_fast64_t
#undef uint_fast64_t
#undef intptr_t
#undef uintptr_t
#undef intmax_t
#undef uintmax_t
#include "../cstdint"

#ifdef _CCCL_BEGIN_NAMESPACE_CUDA_STD
#define __CUDALINK_IN_LIBCUDACXX(...) _CCCL_BEGIN_NAMESPACE_CUDA_STD __VA_ARGS__ _CCCL_END_NAMESPACE_CUDA_STD
#else
#define __CUDALINK_IN_LIBCUDACXX(...) _LIBCUDACXX_BEGIN_NAMESPACE_STD __VA_ARGS__ _LIBCUDACXX_END_NAMESPACE_STD
#endif
__CUDALINK_IN_LIBCUDACXX(
  using ::int64_t; using ::uint64_t; using ::int_least64_t; using ::uint_least64_t;
  using ::int_fast16_t; using ::uint_fast16_t; using ::int_fast32_t; using ::uint_fast32_t;
  using ::int_fast64_t; using ::uint_fast64_t;
  using ::intptr_t; using ::uintptr_t; using ::intmax_t; using ::uintmax_t;
)

#ifndef __CUDALINK_OWN_TIME_T
#define time_t __unused_time_t
#include <cuda/std/ctime>
#undef time_t
typedef long time_t;
__CUDALINK_IN_LIBCUDACXX(using ::time_t;)
#endif
#undef __CUDALINK_IN_LIBCUDACXX
#endif
