"""The work that is timed, written once for cudalink and cuda.core. Run as a script, it is one whole timed process.

Usage: jobs.py JOB LIBRARY [CACHE_DIR]. The variable EDIT stands for an edit of the kernel's body.
It prints a checksum of the output, its peak memory in KiB, and the time on the system's clock when it had the output.
Each job takes the name of the library to use, and its cache if there is one.
Imports stay inside the functions, because they are part of what is measured.
"""

import os
import sys

EDIT = int(os.environ.get("EDIT", 0))
ARCH = "sm_90"
SMALL = (
    "__device__ float scale(float); "
    'extern "C" __global__ void apply(float *x) { x[threadIdx.x] = scale(threadIdx.x); }',
    "__device__ float scale(float x) { return 3 * x; }",
)


def cub_source(number):
    """Return the source of a CUB kernel. Its name, block size and body depend on `number`."""
    return f"""#include <cub/block/block_reduce.cuh>
extern "C" __global__ void sum{number}(int *x) {{
    using Reduce = cub::BlockReduce<int, {32 * (number % 32 + 1)}>;
    __shared__ Reduce::TempStorage storage;
    x[blockIdx.x] = Reduce(storage).Sum(x[threadIdx.x] + {number});
}}"""


def library(name):
    """Import a module by its dotted name, and return it."""
    return __import__(name, fromlist=["Program"])


def open_cache(name, folder):
    """Return the library's disk cache in this folder, or None if there is no object for it."""
    if name in ("cupy", "torch"):
        # Their caches are always on, and have no object to pass around.
        os.environ["CUPY_CACHE_DIR"] = os.environ["TORCH_EXTENSIONS_DIR"] = folder
        return None
    if not folder:
        return None
    return library(f"{name}.utils").FileStreamProgramCache(folder)


def small(name, cache=None):
    """Run two LTO compiles and a link. cuda.core cannot cache a link, so its result gets a hand-made key."""
    module = library(name)
    options = module.ProgramOptions(arch=ARCH, link_time_optimization=True)
    parts = [module.Program(source, "c++", options).compile("ltoir", cache=cache) for source in SMALL]

    def linker():
        return module.Linker(*parts, options=module.LinkerOptions(arch=ARCH, link_time_optimization=True))

    if name == "cudalink":
        return linker().link("cubin", cache=cache)
    if cache is None:
        return linker().link("cubin")
    key = b"link" + b"".join(bytes(part.code) for part in parts)
    if found := cache.get(key):
        return module.ObjectCode.from_cubin(found)
    cache[key] = result = linker().link("cubin")
    return result


def with_headers(name, source, folders=(), /, **options):
    """Return a Program that can include the toolkit's headers. Only cuda.core has to be told where they are."""
    module = library(name)
    if name == "cuda.core":
        from cuda.pathfinder import find_nvidia_header_directory

        folders = [*folders, *(find_nvidia_header_directory(part) for part in ("cudart", "cccl"))]
    return module.Program(
        source, "c++", module.ProgramOptions(arch=ARCH, include_path=list(folders) or None, **options)
    )


def cub_program(name, number, **options):
    return with_headers(name, cub_source(number), **options)


def cub(name, cache=None):
    """Compile one CUB kernel. cuda.core's cache refuses include paths."""
    return cub_program(name, 32 * EDIT).compile("cubin", cache=cache if name == "cudalink" else None)


def cute(name, cache=None, default_device=None):
    """Compile one CuTe kernel. Only cuda.core needs to be told the default execution space."""
    from importlib.util import find_spec

    source = f"""#include <cute/tensor.hpp>
extern "C" __global__ void place(float *p) {{
    using namespace cute;
    make_tensor(make_gmem_ptr(p), make_layout(make_shape(_8{{}}, _4{{}})))(threadIdx.x, 1) = {EDIT};
}}"""
    folder = os.path.join(os.path.dirname(find_spec("cutlass_library").origin), "source", "include")
    default_device = True if name == "cuda.core" else default_device
    program = with_headers(name, source, [folder], device_as_default_execution_space=default_device)
    return program.compile("cubin", cache=cache if name == "cudalink" else None)


def variants(name, cache=None):
    """Compile one CUB kernel with sixteen settings of its macros."""
    source = cub_source(0).replace("32>", "WIDTH>").replace("+ 0", "+ BIAS")
    macros = [[f"WIDTH={32 * width}", f"BIAS={bias}"] for width in range(1, 5) for bias in range(4)]
    programs = [with_headers(name, source, define_macro=setting, no_cache=True) for setting in macros]
    if name == "cudalink":
        return library(name).compile_many(programs, "cubin", cache=cache)
    return [program.compile("cubin") for program in programs]


def named(name, cache=None):
    """Compile twelve sources in turn, as a JIT does. Each has its own name, and includes the JIT's header."""
    results = []
    for number in range(12):
        _, _, kernel = cub_source(number).partition("\n")
        source = f'#include "runtime.h"\n{kernel}'
        program = with_headers(name, source, [os.path.abspath("jit")], name=f"module_{number}.cu")
        results.append(program.compile("cubin", cache=cache if name == "cudalink" else None))
    return results


def many(name, count, **options):
    """Compile many CUB kernels with compile_many, or with cuda.core in a loop. The driver's own cache is off."""
    programs = [cub_program(name, number, no_cache=True, **options) for number in range(count)]
    if name == "cudalink":
        return library(name).compile_many(programs, "cubin")
    return [program.compile("cubin") for program in programs]


def many_with_pch(name, count):
    """Run `many`, with NVRTC's own PCH turned on for cuda.core. cudalink needs no option for that."""
    if name == "cudalink":
        return many(name, count)
    import tempfile

    from cuda.bindings import nvrtc

    nvrtc.nvrtcSetPCHHeapSize(1 << 30)
    with tempfile.TemporaryDirectory() as folder:
        return many(name, count, pch=True, pch_dir=folder)


def launch(name, cache=None):
    """Build the small job, and launch it with cuda.core."""
    import numpy
    from cuda import core

    device = core.Device()
    device.set_current()
    code, buffer = small(name, cache), core.LegacyPinnedMemoryResource().allocate(32)
    core.launch(device.default_stream, core.LaunchConfig(grid=1, block=8), code.get_kernel("apply"), buffer)
    device.sync()
    return numpy.from_dlpack(buffer).tobytes()


def launch_cub(name, cache=None):
    """Compile and launch the CUB kernel with cuda.core. Its cache gets a hand-made key, which ignores the headers."""
    import numpy
    from cuda import core

    device = core.Device()
    device.set_current()
    buffer = core.LegacyPinnedMemoryResource().allocate(128)
    values = numpy.from_dlpack(buffer).view(numpy.int32)
    values[:] = 1
    key = cub_source(32 * EDIT)
    if found := cache.get(key):
        code = core.ObjectCode.from_cubin(found)
    else:
        cache[key] = code = cub(name)
    kernel = code.get_kernel(f"sum{32 * EDIT}")
    core.launch(device.default_stream, core.LaunchConfig(grid=1, block=32), kernel, buffer)
    device.sync()
    return values[:1].tobytes()


def launch_cub_kernel(name, cache=None):
    """Compile and launch the CUB kernel with cudalink's Kernel, on memory from cuda-bindings."""
    from cuda.bindings import driver

    from cudalink import Kernel

    kernel = Kernel(cub_program(name, 32 * EDIT), f"sum{32 * EDIT}", cache=cache)
    driver.cuInit(0)
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    _, memory = driver.cuMemAlloc(128)
    driver.cuMemsetD32(memory, 1, 32)
    kernel(memory, grid=1, block=32)
    result = bytearray(4)
    driver.cuMemcpyDtoH(result, memory, 4)
    return bytes(result)


def launch_cub_cupy(name, cache=None):
    """Compile and launch the CUB kernel with CuPy, which has its own copy of CUB.

    The input comes from NumPy, so that CuPy needs no other kernel.
    """
    import cupy
    import numpy

    values = cupy.asarray(numpy.ones(32, dtype=numpy.int32))
    kernel = cupy.RawKernel(cub_source(32 * EDIT), f"sum{32 * EDIT}", options=("--std=c++17",))
    kernel((1,), (32,), (values,))
    return values.get()[:1].tobytes()


def through_cudalink(name):
    """Install the CuPy integration for cudalink's turn. Nothing is configured, so it uses the user's cache folder."""
    if name == "cudalink":
        import cudalink.integrations.cupy

        assert cudalink.integrations.cupy.install()


def cupy_cub(name, cache=None):
    through_cudalink(name)
    return launch_cub_cupy(name, cache)


def cupy_thirty(name, cache=None):
    import cupy_operations

    through_cudalink(name)
    return b"".join(result.get().tobytes() for result in cupy_operations.thirty())


def extension(name, cache=None):
    """Build the file of a PyTorch extension for this GPU alone, and call its kernel."""
    import torch

    path = os.path.join(os.path.dirname(__file__), "whole", "extension.cu")
    x = torch.arange(-4.0, 4.0, device="cuda")
    if name == "cudalink":
        from cudalink import Kernel, Program

        y = torch.empty_like(x)
        Kernel(Program.from_file(path), "leaky_relu<float>", cache=cache)(x, y, 0.5, x.numel(), grid=1, block=256)
    else:
        from torch.utils.cpp_extension import load_inline

        os.environ["TORCH_CUDA_ARCH_LIST"] = "{}.{}".format(*torch.cuda.get_device_capability())
        with open(path) as file:
            y = load_inline("extension", "", file.read(), no_implicit_headers=True).forward(x, 0.5)
    return repr(y.tolist()).encode()


def from_file(name, cache=None):
    """Compile the whole file that the variable SOURCE names."""
    from cudalink import Program, ProgramOptions

    return Program.from_file(os.environ["SOURCE"], ProgramOptions(arch=ARCH)).compile("cubin", cache=cache)


def numba_twenty(name, cache=None):
    """Run twenty numba kernels with much arithmetic. "cuda.core" stands for numba-cuda without cudalink."""
    import math

    import numpy
    from numba import cuda

    if name == "cudalink":
        library(name).set_default_cache(cache)
        library("cudalink.integrations.numba").install()

    def kernel_for(number):
        @cuda.jit
        def apply(values):
            x = values[cuda.grid(1)] + number
            waves = math.sin(x) * math.cos(x) + math.tan(x) + math.atan2(x, 2.0)
            values[cuda.grid(1)] = math.erf(waves) + math.lgamma(x * x + 1) ** 0.3 + math.log1p(math.exp(-x * x))

        return apply

    values = cuda.to_device(numpy.arange(8.0))
    for number in range(20):
        kernel_for(number)[1, 8](values)
    return values.copy_to_host().tobytes()


def numba(name, cache=None):
    """Run a numba kernel with a linked .cu source. "cuda.core" stands for numba-cuda without cudalink."""
    import numpy
    from numba import cuda

    if name == "cudalink":
        library(name).set_default_cache(cache)
        library("cudalink.integrations.numba").install()
    source = cuda.CUSource(
        '#include <cuda_fp16.h>\nextern "C" __device__ int cube(int *r, int x) { *r = x * x * x; return 0; }'
    )
    cube = cuda.declare_device("cube", "int32(int32)", link=source)

    @cuda.jit
    def apply(values):
        values[cuda.grid(1)] = cube(values[cuda.grid(1)])

    values = cuda.to_device(numpy.arange(8, dtype=numpy.int32))
    apply[1, 8](values)
    return values.copy_to_host().tobytes()


JOBS = {
    "small": small,
    "cub": cub,
    "cute": cute,
    "cute-told": lambda name, cache: cute(name, cache, default_device=True),
    "variants": variants,
    "named": named,
    "launch": launch,
    "launch-cub": launch_cub,
    "launch-cub-kernel": launch_cub_kernel,
    "launch-cub-cupy": launch_cub_cupy,
    "cupy-cub": cupy_cub,
    "cupy-thirty": cupy_thirty,
    "extension": extension,
    "from-file": from_file,
    "numba-twenty": numba_twenty,
    "numba": numba,
    "many16": lambda name, cache: many(name, 16),
    "many16-pch": lambda name, cache: many_with_pch(name, 16),
    "many64": lambda name, cache: many(name, 64),
}

if __name__ == "__main__":
    import time

    job, name, folder = [*sys.argv[1:], None][:3]
    output = JOBS[job](name, open_cache(name, folder))
    finished = time.perf_counter()

    import resource
    import zlib

    data = b"".join(bytes(getattr(item, "code", item)) for item in (output if isinstance(output, list) else [output]))
    # The high-water mark of this process, or of its largest worker.
    with open("/proc/self/status") as status:
        own = int(status.read().partition("VmHWM:")[2].split()[0])
    print(zlib.crc32(data), max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss), finished)
