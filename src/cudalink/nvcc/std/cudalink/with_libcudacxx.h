// This says whether a C header may include its twin in libcu++. That of CUDA 13 refuses older dialects.
#pragma once
#ifdef __CUDALINK_LIGHT
#define __CUDALINK_WITH_LIBCUDACXX 0
#else
#define __CUDALINK_WITH_LIBCUDACXX (__CUDACC_VER_MAJOR__ < 13 || __cplusplus >= 201703L)
#endif
