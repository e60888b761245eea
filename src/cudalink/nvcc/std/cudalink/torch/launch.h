// The constants that C10_LAUNCH_BOUNDS_1 and C10_LAUNCH_BOUNDS_2 use. They are PyTorch's figures, not always the GPU's.
#pragma once

#if __CUDA_ARCH__ == 750
constexpr unsigned CUDA_MAX_THREADS_PER_SM = 1024;
#elif __CUDA_ARCH__ == 860 || __CUDA_ARCH__ == 870 || __CUDA_ARCH__ == 890 || __CUDA_ARCH__ == 1200
constexpr unsigned CUDA_MAX_THREADS_PER_SM = 1536;
#else
constexpr unsigned CUDA_MAX_THREADS_PER_SM = 2048;
#endif
constexpr unsigned CUDA_MAX_THREADS_PER_BLOCK = 1024;
constexpr unsigned CUDA_THREADS_PER_BLOCK_FALLBACK = 256;
