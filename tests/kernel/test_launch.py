"""Kernels on a GPU, with no framework. Memory and streams come from cuda.core, and the checks from the driver."""

import ctypes
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from support import NVRTC, TESTS, build, ir, needs, needs_link, needs_nvfatbin, needs_nvvm, program, python, rdc

from cudalink import InputError, Kernel, ObjectCode, Program, ProgramOptions, ToolchainError, make_fatbin
from cudalink.toolchain import driver, toolkit
from cudalink.utils import Bundle, record_bundle

pytestmark = pytest.mark.gpu
DATA = TESTS / "data"
ARCH = driver.device_arch()
needs_clusters = needs(ARCH and ARCH.number >= 90, "sm_90 or newer")
FILL = "__global__ void k(int *out, int value) { out[threadIdx.x] = value + threadIdx.x; }"
FILLED = [7, 8, 9, 10]


def kernel(source, name="k", **options):
    return Kernel(program(source, **{"arch": None, **options}), name)


@pytest.fixture
def device():
    from cuda.core import Device

    device = Device()
    device.set_current()
    return device


@pytest.fixture
def out(device):
    """Pinned memory that is all zeros."""
    from cuda.core import LegacyPinnedMemoryResource

    buffer = LegacyPinnedMemoryResource().allocate(256)
    numpy.from_dlpack(buffer)[:] = 0
    return buffer


def seen(buffer, count=4, dtype=numpy.int32):
    driver.call("cuCtxSynchronize")
    return numpy.from_dlpack(buffer).view(dtype)[:count].tolist()


def test_numbers_arrive_as_the_declared_types(out):
    source = """#include <cuda_bf16.h>
    enum class Mode : short { Low = -2 };
    extern "C" __global__ void k(double *out, bool b, float f, signed char c, double d, __half h, unsigned long long u,
                                 __nv_bfloat16 bf, Mode m, float4 v, char e, float2 z, dim3 g) {
        double all[] = {double(b), f, double(c), d, __half2float(h), double(u), __bfloat162float(bf), double(short(m)),
                        v.x, v.w, double(e), z.y, double(g.z)};
        for (double one : all) *out++ = one;
    }"""
    kernel(source)(
        out, True, 2, -3, 0.1, 1.5, 1 << 63, 3.25, -2, (1, 2, 3, 4.5), 65, 1 + 2j, (7, 8, 9), grid=1, block=1
    )
    assert seen(out, 13, numpy.float64) == [1, 2, -3, 0.1, 1.5, 2.0**63, 3.25, -2, 1, 4.5, 65, 2, 9]


@pytest.mark.parametrize("length", [3, 2000])
def test_structs_of_ctypes_and_numpy(out, length):
    class Pair(ctypes.Structure):
        _fields_ = (("tag", ctypes.c_char), ("value", ctypes.c_double))

    table = numpy.zeros(1, [("values", "i4", length)])
    table["values"][0, -1] = 9
    source = """struct Pair { char tag; double value; }; struct Table { int values[LENGTH]; }; struct Empty {};
    __global__ void k(char c, Pair p, Empty, Table t, int *out) {
        out[0] = c; out[1] = p.tag; out[2] = p.value; out[3] = t.values[LENGTH - 1];
    }"""
    kernel(source, define_macro={"LENGTH": length})(1, Pair(b"A", 5), b"\0", table[0], out, grid=1, block=1)
    assert seen(out) == [1, 65, 5, 9]


def test_none_and_addresses(out):
    k = kernel("__global__ void k(int *out, const float *maybe, int at) { out[at] = maybe ? 2 : 1; }")
    k(out, None, 0, grid=1, block=1)
    k(int(out.handle), ctypes.c_void_p(8), 1, grid=1, block=1)
    k(ctypes.c_void_p(int(out.handle)), 0, 2, grid=1, block=1)
    assert seen(out) == [1, 2, 1, 0]


def test_a_buffer_on_the_device_and_one_that_is_closed(device, out):
    buffer = device.allocate(16, stream=device.default_stream)
    k = kernel(FILL)
    k(buffer, 7, grid=1, block=4)
    driver.call("cuMemcpy", int(out.handle), int(buffer.handle), 16)
    assert seen(out) == FILLED
    buffer.close()
    with pytest.raises(InputError, match="has been closed"):
        k(buffer, 7, grid=1, block=4)


def test_every_dimension(out):
    k = kernel("__global__ void k(dim3 *out) { out[0] = gridDim; out[1] = blockDim; }")
    k(out, grid=(2, 3, 4), block=[5, 6, 7])
    assert seen(out, 6) == [2, 3, 4, 5, 6, 7]


KINDS_OF_CODE = {
    "a cubin": lambda: build(FILL, arch=None),
    "PTX for an older GPU": lambda: build(FILL, "ptx", arch="compute_75"),
    "relocatable code": lambda: rdc(FILL, arch=None),
    "a Program for PTX": lambda: program(FILL, arch="compute_75"),
    "a Program of PTX": lambda: Program(build(FILL, "ptx", arch=75).code, "ptx"),
    "cuda.core's": lambda: build(FILL, arch=None).to_cuda_core(),
    "LTO-IR": pytest.param(lambda: build(FILL, "ltoir", arch=75), marks=needs_link),
    "a Program with LTO": pytest.param(lambda: program(FILL, arch=None, link_time_optimization=True), marks=needs_link),
    "a fatbin": pytest.param(lambda: make_fatbin(build(FILL, arch=75), build(FILL, arch=None)), marks=needs_nvfatbin),
    "a fatbin's PTX": pytest.param(
        lambda: make_fatbin(build(FILL, arch=75), build(FILL, "ptx", arch=75)), marks=needs_nvfatbin
    ),
}


@pytest.mark.parametrize("make", KINDS_OF_CODE.values(), ids=KINDS_OF_CODE)
def test_every_kind_of_code(out, make):
    Kernel(make(), "k")(out, 7, grid=1, block=4)
    assert seen(out) == FILLED


@needs_nvvm
def test_nvvm_ir(out):
    Kernel(Program(ir(), "nvvm"), "from_ir")(out, grid=1, block=1)
    assert seen(out, 1) == [5]


def test_a_foreign_cubin_takes_typed_scalars(out):
    k = Kernel(ObjectCode.from_cubin(build(f'extern "C" {FILL}', arch=None).code), "k")
    k(out, numpy.int32(7), grid=1, block=4)
    assert seen(out) == FILLED


def test_from_a_bundle_and_a_pickle(out):
    with record_bundle("k.bundle"):
        kernel(f'extern "C" {FILL}')
    bundle = Bundle("k.bundle")
    k = Kernel(program(f'extern "C" {FILL}', arch=None), "k", cache=bundle)
    k(out, 1, grid=1, block=4)
    pickle.loads(pickle.dumps(k))(out, 7, grid=1, block=2)
    assert (seen(out), bundle.hits) == ([7, 8, 3, 4], 1)


@needs(ARCH and ARCH.number == 90, "an sm_90")
def test_a_stored_tile_kernel(out):
    Kernel(ObjectCode.from_file(DATA / "tile-sm90.cubin"), "count")(out, 7, grid=1, block=1)
    assert seen(out) == FILLED


@needs(NVRTC >= (13, 3) and toolkit.find_tileiras(), "the tile extra")
def test_a_tile_kernel(out):
    Kernel(Program.from_file(DATA / "tile.cu", ProgramOptions(tile=True)), "count")(out, 7, grid=1, block=1)
    assert seen(out) == FILLED


SHARED = """__global__ void k(int *out, int count) {
    __shared__ int fixed[1000];
    extern __shared__ int dynamic[];
    fixed[count % 1000] = 1; dynamic[count - 1] = count;
    __syncthreads();
    *out = ((volatile int *)dynamic)[count - 1] + ((volatile int *)fixed)[count % 1000];
}"""


def test_dynamic_shared_memory_up_to_the_most_that_the_gpu_has(out):
    k = kernel(SHARED)
    most = driver.device_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", 0) - 4000
    for size in (1024, 46 << 10, 60_000, most, 1024):
        k(out, size // 4, grid=1, block=1, shared_memory=size)
        assert seen(out, 1) == [size // 4 + 1]
    with pytest.raises(InputError, match=f"at most {most}"):
        k(out, 1, grid=1, block=1, shared_memory=most + 1)


IN_CLUSTER = """__global__ void ATTRIBUTE k(int *out) {
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(out[0]));
    out[1] = gridDim.x; out[2] = blockDim.x;
}"""


@needs_clusters
@pytest.mark.parametrize(
    ("attribute", "shape", "expected"),
    [
        ("", {"grid": 8, "cluster": 4}, [4, 8, 32]),
        ("", {"grid": (4, 4), "cluster": (4, 4)}, [16, 4, 32]),
        ("__cluster_dims__(2, 1, 1)", {"grid": 8}, [2, 8, 32]),
        ("__cluster_dims__(2, 1, 1)", {"grid": 8, "cluster": 2}, [2, 8, 32]),
        ("__cluster_dims__(16, 1, 1)", {"grid": 16}, [16, 16, 32]),
        pytest.param(
            "__block_size__((32, 1, 1), (2, 1, 1))", {"grid": 3}, [2, 6, 32], marks=needs(NVRTC >= (13, 0), "13")
        ),
    ],
)
def test_clusters(out, attribute, shape, expected):
    kernel(IN_CLUSTER.replace("ATTRIBUTE", attribute))(out, block=32, **shape)
    assert seen(out, 3) == expected


def test_a_cooperative_launch_of_as_many_blocks_as_occupancy_allows(out):
    k = kernel("""#include <cooperative_groups.h>
    __global__ void k(int *out) {
        if (threadIdx.x == 0) atomicAdd(out, 1);
        cooperative_groups::this_grid().sync();
        if (threadIdx.x + blockIdx.x == 0) out[1] = atomicAdd(out, 0);
    }""")
    most = k.occupancy(256).blocks * driver.device_attribute("MULTIPROCESSOR_COUNT", 0)
    k(out, grid=most, block=256)
    assert seen(out, 2) == [most, most]
    with pytest.raises(ToolchainError, match=r"(?s)Launching k\(int\* out\).*TOO_LARGE.*occupancy\(block.*libcuda"):
        k(out, grid=most + 1, block=256, cooperative=True)


HUNGRY = """__global__ void BOUNDS k(float *p) {
    __shared__ float tile[STATIC];
    float v[VALUES];
    _Pragma("unroll") for (int j = 0; j < VALUES; ++j) v[j] = p[j];
    tile[threadIdx.x] = v[0];
    asm volatile("bar.sync %0;" ::"n"(BARRIER) : "memory");
    _Pragma("unroll") for (int j = 0; j < VALUES; ++j) p[j] = v[VALUES - 1 - j] + tile[0];
}"""


@pytest.mark.parametrize(
    ("values", "static", "barrier", "bounds"),
    [
        (1, 1, 0, ""),
        (30, 700, 0, ""),
        (70, 1, 2, ""),
        (200, 9000, 0, ""),
        (1, 1, 15, ""),
        (1, 1, 0, "__launch_bounds__(96)"),
    ],
)
def test_occupancy_equals_the_drivers(device, values, static, barrier, bounds):
    code = build(
        HUNGRY, arch=None, define_macro={"VALUES": values, "STATIC": static, "BARRIER": barrier, "BOUNDS": bounds}
    )
    ours = Kernel(code, "k")
    function = driver.call("cuModuleGetFunction", driver.call("cuModuleLoadData", code.code), b"_Z1kPf")
    most = driver.device_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", 0) - ours.resources.shared_memory
    attribute = driver.bindings().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    driver.call("cuFuncSetAttribute", function, attribute, most)
    for block in (1, 32, 33, 96, 100, 256, 384, 700, 1024):
        for shared in (0, 1, 5000, 40_000, 60_000, most, most + 1):
            theirs = driver.call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, block, shared)
            assert ours.occupancy(block, shared).blocks == theirs, (block, shared)


VARIABLES = """__constant__ float weights[4];
namespace state { __device__ int calls = 100; }
__managed__ double total;
__global__ void add() { atomicAdd(&state::calls, 1); atomicAdd(&total, weights[threadIdx.x]); }
__global__ void report(int *out) { *out = state::calls; }"""


def test_variables_by_name(out):
    add = kernel(VARIABLES, "add")
    add.write("weights", numpy.float32([1, 2, 3, 4]))
    add.write("total", ctypes.c_double(0.5))
    add(grid=1, block=4)
    assert add.read("calls") == add.read("state::calls") == numpy.int32(104).tobytes()
    assert add.read("total") == numpy.float64(10.5).tobytes()
    assert kernel(VARIABLES, "add").read("calls") == numpy.int32(100).tobytes()


@pytest.mark.parametrize("make", [program, build])
def test_kernels_of_one_program_or_one_code_share_their_variables(out, make):
    code = make(VARIABLES, arch=None)
    Kernel(code, "add")(grid=1, block=4)
    Kernel(code, "report")(out, grid=1, block=1)
    assert seen(out, 1) == [104]


SLOW = """__device__ int flag;
__global__ void k(int *out, int value) {
    for (long long start = clock64(); clock64() - start < 200000000;) {}
    *out = value + *(volatile int *)&flag;
    flag = 1000;
}
__global__ void twice(int *out) { *out *= 2; }"""


def test_variables_wait_for_every_stream(device, out):
    k, stream = kernel(SLOW), device.create_stream()
    k(out, 5, grid=1, block=1, stream=stream)
    assert k.read("flag") == numpy.int32(1000).tobytes()
    k(out, 5, grid=1, block=1, stream=stream)
    k.write("flag", numpy.int32(1))
    assert seen(out, 1) == [1005]


def is_busy(handle):
    return driver.bindings().cuStreamQuery(handle)[0].name == "CUDA_ERROR_NOT_READY"


@pytest.mark.parametrize(
    "spell", [lambda s: s, lambda s: s.handle, lambda s: int(s.handle)], ids=["protocol", "CUstream", "int"]
)
def test_it_runs_on_the_stream_that_is_named(device, out, spell):
    stream = device.create_stream()
    kernel(SLOW)(out, 5, grid=1, block=1, stream=spell(stream))
    assert (is_busy(stream.handle), is_busy(0)) == (True, False)
    assert seen(out, 1) == [5]


def on_stream(buffer, stream):
    interface = {"data": (int(buffer.handle), False), "shape": (4,), "typestr": "<i4", "stream": int(stream.handle)}
    return type("Array", (), {"__cuda_array_interface__": interface})()


def test_an_array_with_a_stream_of_its_own_stays_in_order(device, out):
    code = build(SLOW, arch=None)
    slow, twice = Kernel(code, "k"), Kernel(code, "twice")
    twice(out, grid=1, block=1)
    driver.call("cuCtxSynchronize")
    own, other = device.create_stream(), device.create_stream()
    array = on_stream(out, own)
    slow(array, 5, grid=1, block=1)
    assert (is_busy(own.handle), is_busy(0)) == (True, False)
    twice(array, grid=1, block=1, stream=other)
    assert seen(out, 1) == [10]
    slow(array, 5, grid=1, block=1, stream=other)
    twice(array, grid=1, block=1)
    assert seen(out, 1) == [2010]


def test_such_an_array_does_not_break_a_capture(device, out):
    k, captured = kernel(FILL), device.create_stream()
    mode = driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    array = on_stream(out, own := device.create_stream())
    driver.call("cuStreamBeginCapture", captured.handle, mode)
    k(array, 7, grid=1, block=4, stream=captured)
    graph = driver.call("cuStreamEndCapture", captured.handle)
    assert seen(out) == [0, 0, 0, 0]
    driver.call("cuGraphLaunch", driver.call("cuGraphInstantiate", graph, 0), own.handle)
    assert seen(out) == FILLED


def current_context():
    return int(driver.call("cuCtxGetCurrent"))


def test_threads_with_no_context_are_left_with_none(out):
    k = kernel("__global__ void k(int *out, int at, int value) { atomicAdd(out + at, value); }")

    def work(at):
        for _ in range(500):
            k(out, at, at + 1, grid=1, block=1)
        return current_context()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(4))) == {0}
    assert seen(out) == [500, 1000, 1500, 2000]


def test_a_context_of_the_callers_own_is_used_and_kept():
    assert "7 True True" == python("""
        from cudalink.toolchain import driver
        k = Kernel(Program("__device__ int v; __global__ void k(int x) { v = x; }", "c++"), "k")
        api = driver.bindings()
        own = driver.call("cuCtxCreate", *[None] * (api.CUDA_VERSION >= 13000), 0, 0)
        k(7, grid=1, block=1)
        _, _, has_primary = api.cuDevicePrimaryCtxGetState(0)
        print(k.read("v")[0], int(driver.call("cuCtxGetCurrent")) == int(own), not has_primary)
    """)


def test_an_arrays_stream_is_followed_under_a_second_context_and_a_destroyed_context_is_left():
    assert "[3] [6] [7]" == python("""
        import types
        from cudalink.toolchain import driver
        k = Kernel(Program("__global__ void k(int *a, int *b) { *a += 1; *b += 1; }", "c++"), "k")
        api = driver.bindings()
        create = lambda: driver.call("cuCtxCreate", *[None] * (api.CUDA_VERSION >= 13000), 0, 0)
        driver.call("cuInit", 0)
        driver.call("cuCtxPushCurrent", driver.call("cuDevicePrimaryCtxRetain", 0))
        address = driver.call("cuMemAllocManaged", 8, 1)
        driver.call("cuMemsetD32", address, 0, 2)
        def on(stream, offset):
            interface = {"data": (int(address) + offset, False), "shape": (1,), "typestr": "<i4", "stream": stream}
            return types.SimpleNamespace(__cuda_array_interface__=interface)
        def show():
            driver.call("cuStreamSynchronize", first)
            driver.call("cuCtxSynchronize")
            driver.call("cuMemcpyDtoH", data := bytearray(1), address, 1)
            print(list(data), end=" ")
        first = int(driver.call("cuStreamCreate", 0))
        k(on(first, 0), on(None, 4), grid=1, block=1)
        second = create()
        for _ in range(2):
            k(on(first, 0), on(None, 4), grid=1, block=1)
        show()
        own = int(driver.call("cuStreamCreate", 0))
        k(on(first, 0), on(own, 4), grid=1, block=1)
        k(on(first, 0), on(None, 4), grid=1, block=1, stream=0)
        k(int(address), int(address) + 4, grid=1, block=1)
        show()
        driver.call("cuCtxDestroy", second)
        create()
        k(int(address), int(address) + 4, grid=1, block=1)
        show()
    """)


@pytest.mark.posix
def test_registered_host_memory_may_have_a_small_address():
    assert "7" == python("""
        import ctypes, mmap
        from cudalink.toolchain import driver
        k = Kernel(Program("__global__ void k(int *p) { if (p) *p = 7; }", "c++"), "k")
        k(None, grid=1, block=1)
        driver.call("cuCtxPushCurrent", driver.call("cuDevicePrimaryCtxRetain", 0))
        in_the_first_2_gib = 0x40
        value = ctypes.c_int.from_buffer(mmap.mmap(-1, 4096, mmap.MAP_PRIVATE | in_the_first_2_gib))
        driver.call("cuMemHostRegister", ctypes.addressof(value), 4096, 0)
        k(ctypes.addressof(value), grid=1, block=1)
        driver.call("cuCtxSynchronize")
        print(value.value)
    """)


def test_it_imports_no_framework():
    assert "7 []" == python("""
        k = Kernel(Program("__device__ int v; __global__ void k(int x) { v = x; }", "c++"), "k")
        k(7, grid=1, block=1)
        print(k.read("v")[0], [name for name in ("cuda.core", "numpy", "torch", "cupy") if name in sys.modules])
    """)


@needs(ARCH and ARCH.number >= 80, "a GPU that cannot run sm_75")
def test_code_for_another_gpu_is_explained(out):
    with pytest.raises(InputError, match=f"built for sm_75, which cannot run on GPU 0.*arch='{ARCH}'"):
        kernel(FILL, arch=75)(out, 7, grid=1, block=4)


def test_a_fault_in_an_earlier_kernel_is_explained():
    message = python("""
        from cudalink.toolchain import driver
        k = Kernel(Program("__device__ int v; __global__ void k(int *p) { v = *p; }", "c++"), "k")
        k(driver.bindings().CUdeviceptr(8), grid=1, block=1)
        for attempt in (lambda: k.read("v"), lambda: k(None, grid=1, block=1)):
            try:
                attempt()
            except ToolchainError as error:
                print(error)
    """)
    assert "Reading 'v' failed" in message
    assert "Launching k(int* p) failed" in message
    assert message.count("ILLEGAL_ADDRESS") == message.count("compute-sanitizer") == 2


@pytest.mark.posix
def test_a_fork_is_explained():
    assert "'spawn'" in python("""
        k = Kernel(Program("__global__ void k() {}", "c++"), "k")
        k(grid=1, block=1)
        if os.fork() == 0:
            try:
                k(grid=1, block=1)
            except ToolchainError as error:
                print(error, flush=True)
            os._exit(0)
        os.wait()
    """)


@pytest.mark.posix
@pytest.mark.parametrize("route", ["ptx", "cubin", "lto", "program"])
def test_ptx_of_an_older_architecture_runs_with_no_compiler(route):
    """This machine's libraries cannot be uninstalled, so the process is kept from finding them."""
    script = """
        import array, contextlib, re
        warnings.simplefilter("error")
        route, *is_recording = sys.argv[1:]
        if not is_recording:
            from cudalink.toolchain import libraries, probe
            libraries.locate = lambda name: None
            probe._ask = lambda: probe._ProbeResult(None, "not available")
        source = "__device__ int out[4];"
        source += "template <int N> __global__ void k() { out[threadIdx.x] = shift(N * threadIdx.x); }"
        with record_bundle("b") if is_recording else contextlib.nullcontext():
            if route == "lto":
                parts = [Program('extern "C" __device__ int shift(int);' + source, "c++").compile("ltoir", ["k<3>"])]
                code = Linker(*parts, Program(CALLEE, "c++").compile("ltoir")).link("cubin")
            elif route == "program" and not is_recording:
                code = Program(CALLEE + source, "c++")
            else:
                code = Program(CALLEE + source, "c++").compile("ptx" if route == "program" else route, ["k<3>", "k<4>"])
        if not is_recording:
            kernel = Kernel(code, "k<3>")
            kernel(grid=1, block=4)
            compilers = re.findall("libnv(?:rtc|JitLink)", open("/proc/self/maps").read())
            print(array.array("i", kernel.read("out")).tolist(), compilers)
    """
    python(script, route, "record", CUDALINK_ARCH="compute_75")
    assert python(script, route, CUDALINK_BUNDLE="b", CUDALINK_ON_MISS="error") == "[10, 13, 16, 19] []"
