// A program that keeps its data in Thrust's vectors, and uses Thrust's pairs and functors in a kernel.
#include <iostream>
#include <thrust/device_vector.h>
#include <thrust/functional.h>
#include <thrust/pair.h>

extern "C" __global__ void clamp_all(int *x, int low, int high) {
    thrust::pair<int, int> limits(low, high);
    int value = x[threadIdx.x];
    if (thrust::less<int>()(value, limits.first)) value = limits.first;
    if (thrust::greater<int>()(value, limits.second)) value = limits.second;
    x[threadIdx.x] = value;
}

int main() {
    thrust::device_vector<int> x(32, 9);
    clamp_all<<<1, 32>>>(thrust::raw_pointer_cast(x.data()), 0, 5);
    std::cout << x[0] << '\n';
}
