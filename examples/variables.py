"""Launch with no framework at all: the input and the result are variables of the code. Needs a GPU."""

import array

from cudalink import Kernel, Program

SOURCE = """
__constant__ int factors[4];
__device__ int squares[4];
extern "C" __global__ void square(int offset) {
    squares[threadIdx.x] = factors[threadIdx.x] * factors[threadIdx.x] + offset;
}"""

square = Kernel(Program(SOURCE, "c++"), "square")
square.write("factors", array.array("i", [0, 1, 2, 3]))
square(100, grid=1, block=4)
print(array.array("i", square.read("squares")).tolist())
