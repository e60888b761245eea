"""Pass a struct as a dict, a transposed tensor as an mdspan, and a view with its stride. Needs a GPU and PyTorch."""

import torch

from cudalink import Kernel, Program, strided

SOURCE = """#include <cuda/std/mdspan>

struct Range { float low, high; };
struct Clamp { const float *x; float *y; Range range; };

__global__ void clamp(Clamp p) { p.y[threadIdx.x] = fminf(fmaxf(p.x[threadIdx.x], p.range.low), p.range.high); }

using Matrix = cuda::std::mdspan<const float, cuda::std::dextents<int, 2>, cuda::std::layout_stride>;

__global__ void sum_rows(Matrix matrix, float *sums) {
    sums[threadIdx.x] = 0;
    for (int column = 0; column < matrix.extent(1); ++column) sums[threadIdx.x] += matrix(threadIdx.x, column);
}

__global__ void negate(float *x, long long stride) { x[threadIdx.x * stride] *= -1; }"""

program = Program(SOURCE, "c++")
clamp, sum_rows, negate = (Kernel(program, name) for name in ("clamp", "sum_rows", "negate"))

matrix = torch.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], device="cuda")
out = torch.empty(3, device="cuda")

# The layout of the struct comes from the compiler, and each member is checked as a parameter is.
clamp({"x": matrix[0], "y": out, "range": {"low": 1.5, "high": 2.5}}, grid=1, block=3)
print("clamped:", out.tolist())

# An mdspan, like PyTorch's packed accessors, gets the shape and the strides of its array.
sum_rows(matrix.T, out, grid=1, block=3)
print("sums:", out.tolist())

# A pointer refuses a view with gaps, unless `strided` says that the kernel knows the strides.
column = matrix[:, 1]
negate(strided(column), column.stride(0), grid=1, block=2)
print("negated:", matrix.tolist())
