// NVRTC declares the functions of the device runtime only for relocatable code, although a few of them need no link.
#pragma once

#if __has_include(<cuda_device_runtime_api.h>) && __has_include(<crt/host_defines.h>)
// Without this macro, the toolkit warns that one of its internal headers is included directly.
#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#include <cuda_device_runtime_api.h>
#undef __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#endif
