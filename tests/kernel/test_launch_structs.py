"""Structs, views, handles, 8-bit floats and dependent launches on a GPU: the kernel must see what was passed."""

import functools
import math
import random

import numpy
import pytest
from cuda.bindings import driver
from generated_structs import generate
from support import NVRTC, needs_cccl, needs_hopper_gpu, program, python

import cudalink
from cudalink import InputError, Kernel

pytestmark = [pytest.mark.gpu, needs_cccl]
ONE = {"grid": 1, "block": 1}


@functools.cache
def kernel(source, name):
    return Kernel(program(source, arch=None, skip_host_code=True), name)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def call(function, *arguments):
    """Call a function of the driver, and return its first result if it has any."""
    status, *results = function(*arguments)
    assert status == driver.CUresult.CUDA_SUCCESS
    return next(iter(results), None)


def echo_source(struct):
    """Return a kernel that stores each member in 8 bytes of its own: a float as a double, and the rest as integers."""
    stores = []
    for index, leaf in enumerate(struct.leaves):
        is_float = not leaf.is_pointer and leaf.element.startswith("float")
        stores.append(f"out[{index}] = {'__double_as_longlong' if is_float else '(long long)'}(s.{leaf.path});")
    # nvcc and NVRTC can read the bases of a packed struct with aligned loads, which fault at an odd offset.
    before = "long long" if "#pragma pack" in struct.source else "char"
    return f"""{struct.source}
    __global__ void echo({before} before, {struct.name} s, short after, unsigned long long *out) {{
        {" ".join(stores)}
        out[{len(stores)}] = before + after;
    }}"""


def as_echoed(value):
    if isinstance(value, float):
        return int(numpy.float64(value).view("u8"))
    if isinstance(value, int):
        return value % 2**64
    return 0 if value is None else value.data_ptr()


@pytest.mark.parametrize("seed", range(24))
def test_a_generated_struct_arrives_member_by_member(torch, seed):
    # CUDA 12 gives no usable layout for some packed structs.
    struct = generate(seed, packing=NVRTC >= (13, 0), anonymous_structs=NVRTC >= (12, 9))
    draw = random.Random(seed)
    echo = kernel(echo_source(struct), "echo")
    out = torch.zeros(len(struct.leaves) + 1, dtype=torch.uint64, device="cuda")

    def array_or_null(leaf):
        array = torch.empty(4, dtype=getattr(torch, leaf.element or "int16"), device="cuda")
        return draw.choice([array, array, array[1:], None])

    # The later calls can take the launcher that an earlier call has prepared.
    for _ in range(6):
        values = struct.values(draw, array_or_null)
        echo(1, values, 20, out, **ONE)
        expected = {leaf.path: as_echoed(leaf.value_in(values)) for leaf in struct.leaves} | {"neighbours": 21}
        assert dict(zip(expected, out.tolist(), strict=True)) == expected


# Each kernel stores the shape that it sees, and then the elements row by row.
COPY = """template <class Read> __device__ void copy(int rows, int columns, Read read, float *out) {
    *out++ = rows;
    *out++ = columns;
    for (int row = 0; row < rows; ++row)
        for (int column = 0; column < columns; ++column) *out++ = read(row, column);
}
"""
PYTORCH_VIEWS = f"""#include <ATen/cuda/detail/TensorInfo.cuh>
#include <torch/extension.h>
{COPY}
template <class Accessor> __global__ void accessor(Accessor x, float *out) {{
    copy(x.size(0), x.size(1), [&](int row, int column) {{ return x[row][column]; }}, out);
}}
__global__ void info(at::cuda::detail::TensorInfo<const float, unsigned> x, float *out) {{
    using Offsets = at::cuda::detail::IndexToOffset<const float, unsigned, -1>;
    auto read = [&](int row, int column) {{ return x.data[Offsets::get(row * x.sizes[1] + column, x)]; }};
    copy(x.sizes[0], x.sizes[1], read, out);
}}"""
STANDARD_VIEWS = f"""#include <cuda/std/mdspan>
#include <cuda/std/span>
using namespace cuda::std;
{COPY}
template <class Extents, class Layout> __global__ void matrix(mdspan<const float, Extents, Layout> x, float *out) {{
    copy(x.extent(0), x.extent(1), x, out);
}}
template <size_t Extent> __global__ void row(span<const float, Extent> x, float *out) {{
    copy(1, x.size(), [&](int, int column) {{ return x[column]; }}, out);
}}
struct Nested {{ char before; mdspan<const float, dextents<int, 2>, layout_stride> x; float *out; }};
__global__ void nested(Nested p) {{ copy(p.x.extent(0), p.x.extent(1), p.x, p.out); }}
__global__ void pointer(const float *x, int rows, int columns, int row_step, int column_step, float *out) {{
    copy(rows, columns, [&](int row, int column) {{ return x[row * row_step + column * column_step]; }}, out);
}}"""
MATRIX = numpy.arange(24, dtype="f4").reshape(4, 6)
VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "sliced": lambda x: x[1:, 1::2],
    "last rows": lambda x: x[2:],
}
# name: (the source, the views that the kernel takes)
MATRIX_KERNELS = {
    "accessor<torch::PackedTensorAccessor32<const float, 2, torch::RestrictPtrTraits>>": (PYTORCH_VIEWS, VIEWS),
    "accessor<at::PackedTensorAccessor64<const float, 2>>": (PYTORCH_VIEWS, VIEWS),
    "info": (PYTORCH_VIEWS, VIEWS),
    "matrix<dextents<int, 2>, layout_stride>": (STANDARD_VIEWS, VIEWS),
    "matrix<dextents<size_t, 2>, layout_right>": (STANDARD_VIEWS, ["whole", "last rows"]),
    "matrix<dextents<short, 2>, layout_left>": (STANDARD_VIEWS, ["transposed"]),
    "matrix<extents<int, dynamic_extent, 6>, layout_stride>": (STANDARD_VIEWS, ["whole", "last rows"]),
    "matrix<extents<int, 4, 6>, layout_right>": (STANDARD_VIEWS, ["whole"]),
}


@pytest.fixture(params=["torch", "cupy", "numba.cuda"])
def view_on_gpu(request):
    """A function that applies one of VIEWS to a copy of MATRIX in a framework."""
    framework = pytest.importorskip(request.param)
    if request.param == "torch":
        return lambda view: view(framework.tensor(MATRIX, device="cuda"))
    if request.param == "cupy":
        return lambda view: view(framework.asarray(MATRIX))

    def with_numba(view):
        # numba's own transposition makes a contiguous copy.
        if view is VIEWS["transposed"]:
            return framework.to_device(MATRIX.T)
        return view(framework.to_device(MATRIX))

    return with_numba


def seen_by(launch):
    """Return the rows that a kernel has stored with `copy`."""
    out = pytest.importorskip("torch").zeros(2 + MATRIX.size, device="cuda")
    launch(out)
    rows, columns = map(int, out[:2].tolist())
    return out[2 : 2 + rows * columns].reshape(rows, columns).tolist()


@pytest.mark.parametrize("name", MATRIX_KERNELS)
def test_a_matrix_parameter_sees_the_views_that_suit_it_and_refuses_the_rest(view_on_gpu, name):
    source, suitable = MATRIX_KERNELS[name]
    for title, view in [*VIEWS.items()] * 2:
        launch = functools.partial(kernel(source, name), view_on_gpu(view), **ONE)
        if title in suitable:
            assert seen_by(launch) == view(MATRIX).tolist(), title
        else:
            with pytest.raises(InputError):
                seen_by(launch)


@pytest.mark.parametrize("extent", ["dynamic_extent", 6])
def test_a_span_sees_a_row_and_refuses_a_column(view_on_gpu, extent):
    row = kernel(STANDARD_VIEWS, f"row<{extent}>")
    for index in range(3):
        x = view_on_gpu(lambda x, index=index: x[index])
        assert seen_by(functools.partial(row, x, **ONE)) == [MATRIX[index].tolist()]
    with pytest.raises(InputError):
        seen_by(functools.partial(row, view_on_gpu(lambda x: x[:, 0]), **ONE))


def test_an_mdspan_inside_a_struct(view_on_gpu):
    nested = kernel(STANDARD_VIEWS, "nested")
    for view in VIEWS.values():
        x = view_on_gpu(view)
        assert seen_by(lambda out, x=x: nested({"before": 1, "x": x, "out": out}, **ONE)) == view(MATRIX).tolist()


def test_a_pointer_takes_a_view_only_if_it_is_marked_as_strided(view_on_gpu):
    pointer = kernel(STANDARD_VIEWS, "pointer")
    for view in (VIEWS["transposed"], VIEWS["sliced"]) * 2:
        x, expected = view_on_gpu(view), view(MATRIX)
        layout = (*expected.shape, *(stride // 4 for stride in expected.strides))
        assert seen_by(functools.partial(pointer, cudalink.strided(x), *layout, **ONE)) == expected.tolist()
        with pytest.raises(InputError, match="strided"):
            seen_by(functools.partial(pointer, x, *layout, **ONE))


def test_views_of_jax_arrays():
    pytest.importorskip("jax_plugins")
    script = """
        import cupy, jax.numpy
        x, options = jax.numpy.arange(24.0).reshape(4, 6), ProgramOptions(skip_host_code=True)
        for source, name, arrays in [
            (sys.argv[1], "accessor<at::PackedTensorAccessor64<const float, 2>>", [x, x.T, x[1:, 1::2]]),
            (sys.argv[1], "info", [x, x.T]),
            (sys.argv[2], "matrix<dextents<int, 2>, layout_stride>", [x, x.T, x[1:, 1::2]]),
            (sys.argv[2], "row<6>", [x[1]]),
        ]:
            copy = Kernel(Program(source, "c++", options), name)
            for array in arrays:
                copy(array, out := cupy.zeros(2 + array.size, "f4"), grid=1, block=1)
                assert out.tolist() == [*jax.numpy.atleast_2d(array).shape, *array.ravel().tolist()], name
        writes = Kernel(Program(sys.argv[1], "c++", options), "accessor<at::PackedTensorAccessor64<float, 2>>")
        try:
            writes(x, out, grid=1, block=1)
        except InputError as error:
            print("read-only" in str(error))
    """
    assert python(script, PYTORCH_VIEWS, STANDARD_VIEWS, XLA_PYTHON_CLIENT_PREALLOCATE="false") == "True"


INCREMENT = """struct Inner { float *arrays[1]; };
struct Outer { long long cycles; Inner inner; };
__global__ void increment(Outer p) {
    float before = *p.inner.arrays[0];
    for (long long start = clock64(); clock64() - start < p.cycles;) {}
    *p.inner.arrays[0] = before + 1;
}"""


def test_a_tensor_inside_a_dict_brings_pytorchs_current_stream(torch):
    increment, x = kernel(INCREMENT, "increment"), torch.zeros(1, device="cuda")
    argument = {"cycles": 0, "inner": {"arrays": [x]}}
    increment(argument, **ONE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        increment(argument, **ONE)
    assert x.item() == 1
    graph.replay()
    graph.replay()
    assert x.item() == 3


def test_an_array_inside_a_dict_brings_the_stream_in_its_interface(torch):
    class OnItsOwnStream:
        def __init__(self, tensor, stream):
            self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | {"version": 3, "stream": stream}

    increment, x, stream = kernel(INCREMENT, "increment"), torch.zeros(1, device="cuda"), torch.cuda.Stream()
    array = OnItsOwnStream(x, stream.cuda_stream)
    increment({"cycles": 0, "inner": {"arrays": [x]}}, **ONE)
    torch.cuda.synchronize()
    # If the quick launch did not wait for the slow launch, an increment would be lost.
    for other_stream in (None, torch.cuda.Stream()):
        increment({"cycles": 200_000_000, "inner": {"arrays": [x]}}, stream=stream, **ONE)
        increment({"cycles": 0, "inner": {"arrays": [array]}}, stream=other_stream, **ONE)
        torch.cuda.synchronize()
    assert x.item() == 5


TILE = """#include <cuda.h>
__device__ void load_tile(const CUtensorMap *map, int column, int row, float *out) {
    __shared__ alignas(128) float tile[8];
    __shared__ unsigned long long loaded;
    unsigned barrier = __cvta_generic_to_shared(&loaded), target = __cvta_generic_to_shared(tile);
    asm volatile(R"({
        .reg .pred done;
        mbarrier.init.shared.b64 [%0], 1;
        fence.proxy.async;
        mbarrier.arrive.expect_tx.shared.b64 _, [%0], 32;
        cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%1], [%2, {%3, %4}], [%0];
        wait: mbarrier.try_wait.parity.shared.b64 done, [%0], 0;
        @!done bra wait;
    })" :: "r"(barrier), "r"(target), "l"(map), "r"(column), "r"(row) : "memory");
    memcpy(out, tile, sizeof(tile));
}
__global__ void alone(int column, const __grid_constant__ CUtensorMap map, int row, float *out) {
    load_tile(&map, column, row, out);
}
struct Load { int column; CUtensorMap map; int row; };
__global__ void member(float *out, const __grid_constant__ Load p) { load_tile(&p.map, p.column, p.row, out); }"""


def map_from_bindings(matrix):
    rows, columns = matrix.shape
    return call(
        driver.cuTensorMapEncodeTiled,
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
        2,
        matrix.data_ptr(),
        [driver.cuuint64_t(columns), driver.cuuint64_t(rows)],
        [driver.cuuint64_t(4 * columns)],
        [driver.cuuint32_t(4), driver.cuuint32_t(2)],
        [driver.cuuint32_t(1)] * 2,
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )


def map_from_cuda_core(matrix):
    pytest.importorskip("cuda.core").Device().set_current()
    view = pytest.importorskip("cuda.core.utils").StridedMemoryView.from_dlpack(matrix, stream_ptr=-1)
    return view.as_tensor_map(box_dim=(2, 4))


@needs_hopper_gpu
@pytest.mark.parametrize("make_map", [map_from_bindings, map_from_cuda_core])
def test_a_tensor_map_loads_a_tile(torch, make_map):
    out = torch.zeros(2, 4, device="cuda")
    for matrix in torch.rand(3, 8, 16, device="cuda"):
        tensor_map = make_map(matrix)
        kernel(TILE, "alone")(4, tensor_map, 3, out, **ONE)
        assert torch.equal(out, matrix[3:5, 4:8])
        kernel(TILE, "member")(out, {"column": 8, "map": tensor_map, "row": 1}, **ONE)
        assert torch.equal(out, matrix[1:3, 8:12])


HANDLES = """
__global__ void store(cudaSurfaceObject_t surface) { surf1Dwrite(10.f + threadIdx.x, surface, 4 * threadIdx.x); }
struct Fetch { float *out; cudaTextureObject_t texture; };
__global__ void fetch(Fetch p) { p.out[threadIdx.x] = tex1D<float>(p.texture, threadIdx.x); }
__global__ void decide(cudaGraphConditionalHandle handle, const int *flag) { cudaGraphSetConditional(handle, *flag); }
__global__ void count(int *runs) { ++*runs; }"""


def test_a_texture_reads_what_a_surface_wrote(torch):
    out = torch.zeros(4, device="cuda")
    shape = driver.CUDA_ARRAY3D_DESCRIPTOR()
    shape.Width, shape.NumChannels, shape.Format = 4, 1, driver.CUarray_format.CU_AD_FORMAT_FLOAT
    shape.Flags = driver.CUDA_ARRAY3D_SURFACE_LDST
    resource = driver.CUDA_RESOURCE_DESC()
    resource.resType = driver.CUresourcetype.CU_RESOURCE_TYPE_ARRAY
    resource.res.array.hArray = array = call(driver.cuArray3DCreate, shape)
    surface = call(driver.cuSurfObjectCreate, resource)
    texture = call(driver.cuTexObjectCreate, resource, driver.CUDA_TEXTURE_DESC(), None)
    for _ in range(2):
        kernel(HANDLES, "store")(surface, grid=1, block=4)
        kernel(HANDLES, "fetch")({"out": out.zero_(), "texture": texture}, grid=1, block=4)
        assert out.tolist() == [10, 11, 12, 13]
    call(driver.cuTexObjectDestroy, texture)
    call(driver.cuSurfObjectDestroy, surface)
    call(driver.cuArrayDestroy, array)


def test_a_kernel_sets_the_condition_of_a_graph(torch):
    device = pytest.importorskip("cuda.core").Device()
    device.set_current()
    decide, count = kernel(HANDLES, "decide"), kernel(HANDLES, "count")
    choice, runs = torch.zeros(2, 1, dtype=torch.int32, device="cuda")
    builder = device.create_graph_builder().begin_building()
    condition = builder.create_condition()
    decide(driver.CUgraphConditionalHandle(int(condition.handle)), choice, stream=builder.stream, **ONE)
    body = builder.if_then(condition).begin_building()
    count(runs, stream=body.stream, **ONE)
    body.end_building()
    graph = builder.end_building().complete()
    for chosen, expected in [(0, 0), (1, 1), (0, 1), (1, 2)]:
        choice.fill_(chosen)
        graph.launch(device.default_stream)
        assert runs.item() == expected


EIGHT_BITS = """#include <cuda_fp8.h>
#include <torch/extension.h>
template <class T> __global__ void store(T value, T *out) { *out = value; }"""


@pytest.mark.parametrize(
    ("declared", "dtype"),
    [
        ("__nv_fp8_e4m3", "float8_e4m3fn"),
        ("__nv_fp8_e5m2", "float8_e5m2"),
        ("c10::Float8_e4m3fn", "float8_e4m3fn"),
        ("c10::Float8_e5m2", "float8_e5m2"),
        ("c10::Float8_e4m3fnuz", "float8_e4m3fnuz"),
        ("c10::Float8_e5m2fnuz", "float8_e5m2fnuz"),
    ],
)
def test_a_number_becomes_the_8_bit_float_that_pytorch_makes_of_it(torch, declared, dtype):
    store, dtype = kernel(EIGHT_BITS, f"store<{declared}>"), getattr(torch, dtype)
    exact = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    exact = exact[exact.isfinite()].sort().values
    ties = (exact[1:] + exact[:-1]) / 2
    numbers = torch.cat([exact, ties, ties.nextafter(exact[1:]), ties.nextafter(exact[:-1])])
    out = torch.empty(len(numbers), 1, dtype=dtype, device="cuda")
    for number, element in zip(numbers.tolist(), out, strict=True):
        store(number, element, **ONE)
    assert out.view(torch.uint8).flatten().tolist() == numbers.to(dtype).view(torch.uint8).tolist()
    store(math.nan, out[0], **ONE)
    assert out[0].float().isnan().item()


DEPENDENT = """struct State { int has_started, overlapped, result, seen; };
__global__ void primary(volatile int *words, long long patience) {
    auto state = (volatile State *)words;
    cudaTriggerProgrammaticLaunchCompletion();
    for (long long start = clock64(); !state->has_started && clock64() - start < patience;) {}
    state->overlapped = state->has_started;
    state->result = 42;
}
__global__ void dependent(volatile int *words) {
    auto state = (volatile State *)words;
    state->has_started = 1;
    cudaGridDependencySynchronize();
    state->seen = state->result;
}"""


@needs_hopper_gpu
@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("shape", [ONE, {"grid": 2, "block": 1, "cluster": 2}], ids=["plain", "cluster"])
def test_only_a_dependent_launch_starts_before_the_kernel_before_it_ends(torch, captured, shape):
    primary, dependent = kernel(DEPENDENT, "primary"), kernel(DEPENDENT, "dependent")
    state = torch.zeros(4, dtype=torch.int32, device="cuda")

    def launch_both(pdl, patience):
        state.zero_()
        primary(state, patience, **ONE)
        dependent(state, pdl=pdl, **shape)

    # Loading a kernel may wait for the GPU, so both are loaded first.
    launch_both(False, 0)
    for pdl, patience in [(True, 10**10), (False, 10**8)] * 2:
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                launch_both(pdl, patience)
            graph.replay()
        else:
            launch_both(pdl, patience)
        assert state.tolist() == [1, pdl, 42, 42]
