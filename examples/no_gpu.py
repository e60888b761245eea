"""Compile two sources and link them into a cubin. Needs no GPU, so it suits CI; with one, it also runs the kernel."""

from cudalink import Linker, Program, ProgramOptions

KERNEL = """
__device__ float scale(float);
extern "C" __global__ void apply(float *x) { x[threadIdx.x] = scale(threadIdx.x); }
"""
LIBRARY = "__device__ float scale(float x) { return 3 * x; }"

try:
    from cuda import core

    device = core.Device()
except Exception:  # no cuda.core, no driver or no GPU
    device = None

parts = [
    Program(code, "c++", ProgramOptions(name=name, arch=device.arch if device else "sm_90")).compile("ltoir")
    for name, code in (("kernel.cu", KERNEL), ("library.cu", LIBRARY))
]
cubin = Linker(*parts).link("cubin")
print(f"linked {len(cubin.code)} bytes for {cubin.info.arch}, with kernels {cubin.info.kernels}")

if device:
    import numpy

    device.set_current()
    buffer = core.LegacyPinnedMemoryResource().allocate(4 * 8)
    core.launch(device.default_stream, core.LaunchConfig(grid=1, block=8), cubin.get_kernel("apply"), buffer)
    device.sync()
    print("result:", numpy.from_dlpack(buffer).view(numpy.float32).tolist())
