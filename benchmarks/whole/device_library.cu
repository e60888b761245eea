// A program whose kernel uses the C++ library.
#include <algorithm>
#include <array>
#include <iostream>
#include <limits>
#include <type_traits>
#include <utility>

template <class T>
__device__ std::pair<T, T> range_of(const std::array<T, 4> &values) {
    static_assert(std::is_integral_v<T>);
    T low = std::numeric_limits<T>::max(), high = std::numeric_limits<T>::lowest();
    for (T value : values) {
        low = std::min(low, value);
        high = std::max(high, value);
    }
    return {low, high};
}

extern "C" __global__ void extremes(const std::array<int, 4> *rows, int *widths) {
    auto [low, high] = range_of(rows[threadIdx.x]);
    widths[threadIdx.x] = high - low;
}

int main() {
    std::array<int, 4> *row;
    int *width;
    cudaMallocManaged(&row, sizeof *row);
    cudaMallocManaged(&width, sizeof *width);
    *row = {3, 1, 4, 1};
    extremes<<<1, 1>>>(row, width);
    cudaDeviceSynchronize();
    std::cout << *width << '\n';
}
