// A program that includes all of CUB, and uses one of its algorithms in a kernel.
#include <cub/cub.cuh>
#include <iostream>

extern "C" __global__ void warp_sums(int *x) {
    __shared__ cub::WarpScan<int>::TempStorage storage;
    cub::WarpScan<int>(storage).InclusiveSum(x[threadIdx.x], x[threadIdx.x]);
}

int main() {
    int *x;
    cudaMallocManaged(&x, 32 * sizeof(int));
    for (int i = 0; i < 32; i++) x[i] = i;
    warp_sums<<<1, 32>>>(x);
    cudaDeviceSynchronize();
    std::cout << x[31] << '\n';
}
