"""Link with cudalink, and launch with CuPy. Needs a GPU."""

import pathlib
import tempfile

import cupy

from cudalink import Linker, Program, ProgramOptions

SOURCES = [
    '__device__ int twice(int); extern "C" __global__ void run(int *x) { x[threadIdx.x] = twice(x[threadIdx.x]); }',
    "__device__ int twice(int x) { return 2 * x; }",
]

values = cupy.arange(4, dtype=cupy.int32)
options = ProgramOptions(relocatable_device_code=True)
cubin = Linker(*(Program(source, "c++", options).compile("cubin") for source in SOURCES)).link("cubin")

with tempfile.TemporaryDirectory() as folder:  # CuPy's public way in is a file
    path = pathlib.Path(folder, "run.cubin")
    path.write_bytes(cubin.code)
    cupy.RawModule(path=str(path)).get_function("run")((1,), (4,), (values,))
print(values.get().tolist())
