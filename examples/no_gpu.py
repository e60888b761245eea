"""Compile two sources and link them into a cubin. Needs no GPU, so it suits CI; with one, it also runs the kernel."""

from cudalink import InputError, Linker, Program, ProgramOptions

KERNEL = """
__device__ float scale(float);
extern "C" __global__ void apply(float *x) { x[threadIdx.x] = scale(threadIdx.x); }
"""
LIBRARY = "__device__ float scale(float x) { return 3 * x; }"


def build(arch):
    parts = [
        Program(code, "c++", ProgramOptions(name=name, arch=arch)).compile("ltoir")
        for name, code in (("kernel.cu", KERNEL), ("library.cu", LIBRARY))
    ]
    return Linker(*parts).link("cubin")


try:
    cubin, has_gpu = build(None), True  # None: the GPU that is present
except InputError:
    cubin, has_gpu = build("sm_90"), False
print(f"linked {len(cubin.code)} bytes for {cubin.info.arch}, with kernels {cubin.info.kernels}")

if has_gpu:
    import numpy
    from cuda.core import Device, LaunchConfig, LegacyPinnedMemoryResource, launch

    device = Device()
    device.set_current()
    buffer = LegacyPinnedMemoryResource().allocate(4 * 8)
    launch(device.default_stream, LaunchConfig(grid=1, block=8), cubin.get_kernel("apply"), buffer)
    device.sync()
    print("result:", numpy.from_dlpack(buffer).view(numpy.float32).tolist())
