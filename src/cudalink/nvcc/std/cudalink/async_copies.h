// Under NVRTC, these two headers of the toolkit declare uint64_t as unsigned long long. In a whole file it is the
// host's type. So they are read here as nvcc reads them, and then take the type from <stdint.h>.
#pragma once
#include "../cstdint"

#pragma nv_diagnostic push
#pragma nv_diag_suppress 45, 46
#undef __CUDACC_RTC__
#include <cuda_pipeline_helpers.h>
#include <cuda_awbarrier_helpers.h>
#define __CUDACC_RTC__ 1
#pragma nv_diagnostic pop
