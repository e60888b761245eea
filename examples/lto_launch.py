"""Link a kernel template with a device function under LTO, and launch it with cuda.core. Needs a GPU."""

import numpy
from cuda.core import Device, LaunchConfig, LegacyPinnedMemoryResource, launch

from cudalink import Linker, Program, ProgramOptions

KERNEL = """
__device__ int square(int);
template <int Offset> __global__ void fill(int *out) { out[threadIdx.x] = square(threadIdx.x) + Offset; }
"""

device = Device()
device.set_current()

kernel = Program(KERNEL, "c++", ProgramOptions(name="fill.cu")).compile("ltoir", name_expressions=["fill<100>"])
helper = Program("__device__ int square(int x) { return x * x; }", "c++").compile("ltoir")
cubin = Linker(kernel, helper).link("cubin")

buffer = LegacyPinnedMemoryResource().allocate(4 * 4)
launch(device.default_stream, LaunchConfig(grid=1, block=4), cubin.get_kernel("fill<100>"), buffer)
device.sync()
print(numpy.from_dlpack(buffer).view(numpy.int32).tolist())
