"""Link two sources, and launch the result on a CuPy array. Needs a GPU."""

import cupy

from cudalink import Kernel, Linker, Program, ProgramOptions

SOURCES = [
    "__device__ int twice(int); __global__ void run(int *x) { x[threadIdx.x] = twice(x[threadIdx.x]); }",
    "__device__ int twice(int x) { return 2 * x; }",
]

options = ProgramOptions(relocatable_device_code=True)
cubin = Linker(*(Program(source, "c++", options).compile("cubin") for source in SOURCES)).link("cubin")

values = cupy.arange(4, dtype=cupy.int32)
Kernel(cubin, "run")(values, grid=1, block=4)
print(values.tolist())
