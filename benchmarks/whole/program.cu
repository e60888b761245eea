// A small complete program.
#include <cstdio>
#include <iostream>
#include <vector>

#include <cuda_runtime.h>

#define CHECK(call)                                                \
    do {                                                           \
        if (cudaError_t status = (call)) {                         \
            std::cerr << cudaGetErrorString(status) << std::endl;  \
            return 1;                                              \
        }                                                          \
    } while (0)

constexpr int BLOCK = 256;

extern "C" __global__ void saxpy(float a, const float *x, float *y, int n) {
    int i = blockIdx.x * BLOCK + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}

int main() {
    const int n = 1 << 20;
    std::vector<float> values(n, 1.0f);
    float *x, *y;
    CHECK(cudaMalloc(&x, n * sizeof(float)));
    CHECK(cudaMalloc(&y, n * sizeof(float)));
    CHECK(cudaMemcpy(x, values.data(), n * sizeof(float), cudaMemcpyHostToDevice));
    CHECK(cudaMemcpy(y, values.data(), n * sizeof(float), cudaMemcpyHostToDevice));
    saxpy<<<n / BLOCK, BLOCK>>>(2.0f, x, y, n);
    CHECK(cudaMemcpy(values.data(), y, n * sizeof(float), cudaMemcpyDeviceToHost));
    std::printf("%g\n", values[0]);
    return 0;
}
