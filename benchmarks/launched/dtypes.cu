// Two ways to serve six element types: a template, and one kernel that is told the type.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <class T> __device__ void add(const void *x, const void *y, void *out, float a, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) ((T *)out)[i] = T(a * float(((const T *)x)[i]) + float(((const T *)y)[i]));
}

template <class T> __global__ void typed(const T *x, const T *y, T *out, float a, int count) {
    add<T>(x, y, out, a, count);
}

__global__ void untyped(const void *x, const void *y, void *out, float a, int count, int type) {
    if (type == 0) add<float>(x, y, out, a, count);
    if (type == 1) add<double>(x, y, out, a, count);
    if (type == 2) add<__half>(x, y, out, a, count);
    if (type == 3) add<__nv_bfloat16>(x, y, out, a, count);
    if (type == 4) add<int>(x, y, out, a, count);
    if (type == 5) add<long long>(x, y, out, a, count);
}
