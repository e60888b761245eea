// Kernels that take a struct, accessors, or views with their strides.
#include <ATen/core/TensorAccessor.h>

struct Twenty {
    const float *v, *w, *x, *y, *z;
    float *out;
    float a, b, c, d, e;
    int count;
    long long v_step, w_step, x_step, y_step, z_step, out_step;
    int first;
    bool enabled;
};

__device__ void add(Twenty p) {
    int i = p.first + blockIdx.x * blockDim.x + threadIdx.x;
    if (p.enabled && i < p.count)
        p.out[i * p.out_step] = p.a * p.v[i * p.v_step] + p.b * p.w[i * p.w_step] + p.c * p.x[i * p.x_step] +
                                p.d * p.y[i * p.y_step] + p.e * p.z[i * p.z_step];
}

__global__ void members(Twenty p) { add(p); }

__global__ void parameters(const float *v, const float *w, const float *x, const float *y, const float *z, float *out,
                           float a, float b, float c, float d, float e, int count, long long v_step, long long w_step,
                           long long x_step, long long y_step, long long z_step, long long out_step, int first,
                           bool enabled) {
    add({v, w, x, y, z, out, a, b, c, d, e, count, v_step, w_step, x_step, y_step, z_step, out_step, first, enabled});
}

using Matrix = at::PackedTensorAccessor32<float, 2, at::RestrictPtrTraits>;

__global__ void accessors(const Matrix x, const Matrix y, Matrix out, float a, int count) {
    int row = blockIdx.x, column = threadIdx.x;
    if (row * blockDim.x + column < count) out[row][column] = a * x[row][column] + y[row][column];
}

__global__ void view(const float *x, const float *y, float *out, float a, int count, long long x_step) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = a * x[i * x_step] + y[i];
}
