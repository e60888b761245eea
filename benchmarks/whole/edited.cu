// A small kernel in a file that includes the driver's header, as many do. The benchmark puts a number in its body.
#include <cuda.h>
#include <cuda_runtime.h>

extern "C" __global__ void shift(int *x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] += i + EDIT;
}
