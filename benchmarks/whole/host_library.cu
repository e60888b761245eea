// A program whose host code uses much of the C++ library, and whose kernel uses none of it.
#include <algorithm>
#include <chrono>
#include <functional>
#include <iostream>
#include <memory>
#include <numeric>
#include <random>
#include <vector>

extern "C" __global__ void histogram(const int *values, int *bins, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) atomicAdd(&bins[values[i] & 255], 1);
}

int main() {
    std::vector<int> values(1 << 20);
    std::mt19937 engine(1);
    std::generate(values.begin(), values.end(), std::ref(engine));
    int *memory;
    cudaMallocManaged(&memory, (values.size() + 256) * sizeof(int));
    std::unique_ptr<int, decltype(&cudaFree)> owner(memory, cudaFree);
    int *bins = std::copy(values.begin(), values.end(), memory);
    std::fill_n(bins, 256, 0);
    auto start = std::chrono::steady_clock::now();
    histogram<<<values.size() / 256, 256>>>(memory, bins, values.size());
    cudaDeviceSynchronize();
    std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    std::cout << std::accumulate(bins, bins + 256, 0) << " values in " << taken.count() << " s\n";
}
