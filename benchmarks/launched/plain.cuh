// The kernels that cudalink and its peers both launch.

extern "C" __global__ void two_terms(const float *x, const float *y, float *out, float a, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = a * x[i] + y[i];
}

extern "C" __global__ void five_terms(const float *v, const float *w, const float *x, const float *y, const float *z,
                                      float *out, float a, float b, float c, float d, float e, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) out[i] = a * v[i] + b * w[i] + c * x[i] + d * y[i] + e * z[i];
}
