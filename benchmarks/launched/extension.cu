// The launches of the PyTorch extension. This file includes nothing of PyTorch's, so that nvcc is quick.
#include "plain.cuh"

void launch_two_terms(const float *x, const float *y, float *out, float a, int count, cudaStream_t stream) {
    two_terms<<<(count + 255) / 256, 256, 0, stream>>>(x, y, out, a, count);
}

void launch_five_terms(const float *v, const float *w, const float *x, const float *y, const float *z, float *out,
                       float a, float b, float c, float d, float e, int count, cudaStream_t stream) {
    five_terms<<<(count + 255) / 256, 256, 0, stream>>>(v, w, x, y, z, out, a, b, c, d, e, count);
}
