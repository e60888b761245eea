"""Kernels on the arrays and the streams of PyTorch, CuPy, numba and JAX."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import program, python

from cudalink import InputError, Kernel, strided
from cudalink.kernel.signature import Signature

pytestmark = pytest.mark.gpu
SOURCE = """#include <cuda_bf16.h>
template <class T> __global__ void axpy(T a, const T *x, T *y, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] += a * x[i];
}
template <class T> __global__ void first(const T *x, unsigned char *bytes) { memcpy(bytes, x, sizeof(T)); }
__constant__ float table[4];
__global__ void slowly(float *x) {
    for (long long start = clock64(); clock64() - start < 200000000;) {}
    *x += 1 + *table;
}"""
ONE = {"grid": 1, "block": 1}
FOUR = {"grid": 1, "block": 4}


def kernel(name):
    return Kernel(program(SOURCE, arch=None), name)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.mark.parametrize(
    ("declared", "dtype"),
    [
        ("float", "float32"),
        ("double", "float64"),
        ("__half", "float16"),
        ("__nv_bfloat16", "bfloat16"),
        ("long", "int64"),
    ],
)
def test_tensors(torch, declared, dtype):
    x = torch.arange(4, device="cuda").to(getattr(torch, dtype))
    y = torch.ones_like(x)
    kernel(f"axpy<{declared}>")(2.0, x, y, x.numel(), **FOUR)
    assert y.tolist() == [1, 3, 5, 7]


def test_a_parameter_that_requires_grad_a_slice_and_an_empty_tensor(torch):
    axpy = kernel("axpy<float>")
    x = torch.nn.Parameter(torch.arange(8.0, device="cuda"))
    y = torch.zeros(2, 4, device="cuda")
    axpy(1, x[4:], y[1], 4, **FOUR)
    axpy(1, x[:0], y[:0], 0, grid=0, block=4)
    assert y.tolist() == [[0, 0, 0, 0], [4, 5, 6, 7]]


def test_vectors_take_their_components(torch):
    out = torch.zeros(4, device="cuda")
    kernel("first<float4>")(torch.arange(8.0, device="cuda")[4:], out, **ONE)
    assert out.tolist() == [4, 5, 6, 7]
    kernel("first<float2>")(torch.tensor([1 + 2j], device="cuda"), out, **ONE)
    assert out.tolist() == [1, 2, 6, 7]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda torch, x: x.double(), "holds float64, and must hold float32"),
        (lambda torch, x: x.cpu(), "on the device 'cpu'"),
        (lambda torch, x: x.cpu().pin_memory(), "on the device 'cpu'"),
        (lambda torch, x: x.to("meta"), "on the device 'meta'"),
        (lambda torch, x: x.t(), "not C-contiguous"),
        (lambda torch, x: x[:1].expand(4, 4), "not C-contiguous"),
        (lambda torch, x: x.to_sparse(), "cannot be read"),
        (lambda torch, x: torch.complex(x, x).conj(), "other signs"),
        (lambda torch, x: torch.complex(x, x)[0, :1].conj().imag, "other signs"),
        (lambda torch, x: (view := x.clone()[2:], view.untyped_storage().resize_(0))[0], "has been freed"),
        (lambda torch, x: x.flatten()[1:], "multiple of 8"),
        (lambda torch, x: torch._efficientzerotensor(4, device="cuda"), "no memory of its own"),
    ],
)
@pytest.mark.parametrize("before", [None, "float32", "complex64"])
def test_tensors_that_would_give_wrong_numbers(torch, make, message, before):
    first, x = kernel("first<float2>"), torch.ones(4, 4, device="cuda")
    if before:
        first(torch.ones(2, dtype=getattr(torch, before), device="cuda"), x, **ONE)
    with pytest.raises(InputError, match=rf"Argument 1 \(const float2\* x\) .*{message}"):
        first(make(torch, x), x, **ONE)


def test_a_tensor_is_no_number(torch):
    x = torch.ones(1, device="cuda")
    with pytest.raises(InputError, match=r"\(float a\) is an array"):
        kernel("axpy<float>")(x[0], x, x, 1, **ONE)


def test_pytorchs_current_stream_and_its_named_one(torch):
    slowly, x, stream = kernel("slowly"), torch.zeros(1, device="cuda"), torch.cuda.Stream()
    slowly(x, **ONE)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        slowly(x, **ONE)
    assert (stream.query(), torch.cuda.default_stream().query()) == (False, True)
    stream.synchronize()
    slowly(x, stream=stream, **ONE)
    assert (stream.query(), torch.cuda.default_stream().query()) == (False, True)
    stream.synchronize()
    assert x.item() == 3


def test_autograds_backward(torch):
    axpy = kernel("axpy<float>")

    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.result = torch.zeros_like(x)
            return 3 * x

        @staticmethod
        def backward(ctx, gradient):
            axpy(3, gradient, ctx.result, 4, **FOUR)
            return ctx.result

    x = torch.ones(4, device="cuda", requires_grad=True)
    Triple.apply(x).backward(torch.arange(4.0, device="cuda"))
    assert x.grad.tolist() == [0, 3, 6, 9]


def test_a_graph_captures_even_the_first_launch_and_outlives_the_kernel(torch):
    axpy, x, y = kernel("axpy<float>"), torch.arange(4.0, device="cuda"), torch.zeros(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        axpy(1, x, y, 4, shared_memory=60_000, **FOUR)
        axpy(10, x, y, 4, **FOUR)
    del axpy
    assert y.tolist() == [0, 0, 0, 0]
    graph.replay()
    graph.replay()
    assert y.tolist() == [0, 22, 44, 66]


def test_a_graph_captures_addresses_dlpack_and_another_frameworks_arrays(torch, cupy):
    axpy, x, y = kernel("axpy<float>"), cupy.arange(4, dtype="f4"), torch.zeros(4, device="cuda")
    ones = torch.ones(4, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        axpy(1, x, y, 4, **FOUR)
        axpy(10, ones.data_ptr(), y.data_ptr(), 4, **FOUR)
        axpy(100, OnlyDLPack(ones), y, 4, **FOUR)
    assert y.tolist() == [0, 0, 0, 0]
    graph.replay()
    assert y.tolist() == [110, 111, 112, 113]


def test_pytorchs_class_of_stream_for_any_device(torch):
    x, stream = torch.zeros(1, device="cuda"), torch.Stream("cuda")
    torch.cuda.synchronize()
    kernel("slowly")(x, stream=stream, **ONE)
    assert (stream.query(), torch.cuda.default_stream().query()) == (False, True)
    stream.synchronize()


def test_a_variable_from_a_tensor(torch):
    slowly, x = kernel("slowly"), torch.zeros(1, device="cuda")
    slowly.write("table", torch.full((4,), 10.0, device="cuda"))
    slowly(x, **ONE)
    assert x.item() == 11


def test_cupy_arrays(cupy):
    axpy, x, y = kernel("axpy<float>"), cupy.arange(8, dtype="f4"), cupy.ones(4, "f4")
    axpy(2, x[4:], y, 4, **FOUR)
    assert y.tolist() == [9, 11, 13, 15]
    for wrong, message in (
        (x[::2], "not C-contiguous"),
        (x.astype("i4"), "holds int32"),
        (x.get(), "host's memory"),
        (x.view(">f4"), "holds '>f4'"),
    ):
        with pytest.raises(InputError, match=message):
            axpy(2, wrong, y, 4, **FOUR)


def test_cupys_current_stream_and_its_named_one(cupy):
    slowly, x, stream = kernel("slowly"), cupy.zeros(1, "f4"), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        slowly(x, **ONE)
    assert (stream.done, cupy.cuda.Stream.null.done) == (False, True)
    stream.synchronize()
    slowly(x, stream=stream, **ONE)
    assert (stream.done, cupy.cuda.Stream.null.done) == (False, True)
    stream.synchronize()
    assert x.item() == 2


def test_two_frameworks_on_two_streams_stay_in_order(torch, cupy):
    slowly, axpy = kernel("slowly"), kernel("axpy<float>")
    x, y = torch.zeros(1, device="cuda"), cupy.zeros(1, "f4")
    axpy(1, x, y, 1, **ONE)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        slowly(y, **ONE)
        axpy(5, y, x, 1, **ONE)
        assert x.item() == 5


def test_numba_arrays_and_streams():
    cuda = pytest.importorskip("numba.cuda")
    import numpy

    slowly, stream = kernel("slowly"), cuda.stream()
    x = cuda.to_device(numpy.zeros(1, "f4"), stream=stream)
    slowly(x, **ONE)
    slowly(x, stream=stream, **ONE)
    assert x.copy_to_host().tolist() == [2]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


def test_dlpack(torch, cupy):
    x, y = torch.arange(8, device="cuda").bfloat16(), torch.ones(4, device="cuda").bfloat16()
    kernel("axpy<__nv_bfloat16>")(2, OnlyDLPack(x[4:]), OnlyDLPack(y), 4, **FOUR)
    assert y.tolist() == [9, 11, 13, 15]
    slowly, axpy, z = kernel("slowly"), kernel("axpy<float>"), cupy.zeros(1, "f4")
    axpy(1, z, z, 1, **ONE)
    with cupy.cuda.Stream(non_blocking=True):
        slowly(z, **ONE)
        axpy(1, OnlyDLPack(z), OnlyDLPack(z), 1, **ONE)
    cupy.cuda.Device().synchronize()
    assert z.item() == 2


def test_jax_arrays_are_waited_for_and_are_read_only():
    pytest.importorskip("jax_plugins")
    script = """
        import cupy, jax.numpy
        axpy = Kernel(Program(sys.argv[1], "c++"), "axpy<float>")
        big, y = jax.numpy.ones((8192, 8192)), cupy.ones(4, "f4")
        slowly = jax.jit(lambda big, n: (big @ big @ big @ big)[0, :4] * 0 + n * jax.numpy.arange(4.0))
        for n in range(5):
            axpy(1, x := slowly(big, n), y, 4, grid=1, block=4)
            cupy.cuda.Device().synchronize()
        axpy.write("table", x)
        assert axpy.read("table") == jax.device_get(x).tobytes()
        try:
            axpy(2, y, x, 4, grid=1, block=4)
        except InputError as error:
            print(y.tolist(), "read-only" in str(error))
    """
    assert python(script, SOURCE, XLA_PYTHON_CLIENT_PREALLOCATE="false") == "[1.0, 11.0, 21.0, 31.0] True"


def test_a_repeated_call_follows_every_change(torch, mocker):
    axpy, x, y = kernel("axpy<float>"), torch.arange(8.0, device="cuda"), torch.zeros(8, device="cuda")
    axpy(1, x, y, 4, **FOUR)
    full_path = mocker.spy(Signature, "bind")
    axpy(10, x[4:], y[4:], 3, grid=2, block=2)
    assert (y.tolist(), full_path.call_count) == ([0, 1, 2, 3, 40, 50, 60, 0], 0)
    with pytest.raises(InputError, match=r"\(int count\) is 4294967296"):
        axpy(1, x, y, 1 << 32, **FOUR)
    with pytest.raises(InputError, match="nothing would run"):
        axpy(1, x, y, 4, grid=0, block=4)
    with ThreadPoolExecutor() as pool:
        pool.submit(axpy, 1, x, y, 2, **FOUR).result()
    assert y[:3].tolist() == [0, 2, 2]


def test_a_negative_view_after_a_plain_tensor(torch):
    first, x = kernel("first<float>"), torch.ones(1, device="cuda")
    first(x, x, **ONE)
    with pytest.raises(InputError, match="other signs"):
        first(torch.complex(x, x).conj().imag, x, **ONE)


def test_a_repeated_call_on_tensors_follows_the_threads_context(torch):
    script = """
        import torch
        from cudalink.toolchain import driver
        k = Kernel(Program("__device__ int calls; __global__ void k(int *p) { *p = ++calls; }", "c++"), "k")
        x, seen = torch.zeros(1, dtype=torch.int32, device="cuda"), []
        def launch():
            k(x, grid=1, block=1)
            driver.call("cuCtxSynchronize")
            seen.append(k.read("calls")[0])
        launch(), launch()
        for _ in range(2):
            own = driver.call("cuCtxCreate", *[None] * (driver.bindings().CUDA_VERSION >= 13000), 0, 0)
            launch(), launch()
            driver.call("cuCtxDestroy", own)
        launch()
        print(seen)
    """
    assert python(script) == "[1, 2, 1, 2, 1, 2, 3]"


def test_torch_compile_breaks_its_graph_at_a_write(torch):
    axpy = kernel("axpy<float>")

    @torch.compile(backend="aot_eager")
    def model(x):
        y = x + 1
        axpy.write("table", bytes(16))
        axpy(2, x, y, x.numel(), grid=1, block=x.numel())
        return 10 * y

    for count in (2, 3, 3):
        assert model(torch.arange(count, device="cuda").float()).tolist() == [10, 40, 70][:count]


def test_a_broadcast_numba_array_and_a_freed_view_after_good_calls(torch):
    cuda = pytest.importorskip("numba.cuda")
    first, x = kernel("first<float>"), torch.ones(4, 4, device="cuda")
    first(cuda.as_cuda_array(x), x, **ONE)
    with pytest.raises(InputError, match="not C-contiguous"):
        first(cuda.as_cuda_array(x[:1].expand(4, 4)), x, **ONE)
    first(x, x, **ONE)
    view = torch.empty((1 << 30) + 4, device="cuda")[1 << 30 :]
    view.untyped_storage().resize_(0)
    with pytest.raises(InputError, match="has been freed"):
        first(view, x, **ONE)


def test_a_pointer_to_an_8_bit_float_refuses_the_other_kind(torch):
    k = Kernel(program("#include <cuda_fp8.h>\n__global__ void k(const __nv_fp8_e4m3 *x) {}", arch=None), "k")
    x = torch.ones(4, device="cuda")
    for wrap in (lambda tensor: tensor, OnlyDLPack):
        k(wrap(x.to(torch.float8_e4m3fn)), **ONE)
        with pytest.raises(InputError, match="holds float8_e5m2"):
            k(wrap(x.to(torch.float8_e5m2)), **ONE)


def test_jax_arrays_of_bfloat16_are_read_only():
    pytest.importorskip("jax_plugins")
    script = """
        import jax.numpy
        axpy, x = Kernel(Program(sys.argv[1], "c++"), "axpy<__nv_bfloat16>"), jax.numpy.ones(4, "bfloat16")
        axpy(1, x, None, 0, grid=1, block=4)
        try:
            axpy(1, x, x, 4, grid=1, block=4)
        except InputError as error:
            print(error)
    """
    assert "(__nv_bfloat16* y) is read-only" in python(script, SOURCE, XLA_PYTHON_CLIENT_PREALLOCATE="false")


ECHO = """#include <cuda/std/mdspan>
using Matrix = cuda::std::mdspan<float, cuda::std::dextents<int, 2>, cuda::std::layout_stride>;
template <class T> __global__ void echo(T value, T *out) { memcpy(out, &value, sizeof value); }"""


@pytest.mark.parametrize("parameter", ["float *", "void *", "Matrix"])
def test_prepared_launchers_agree_with_the_full_path_on_real_arrays(torch, cupy, mocker, parameter):
    numba = pytest.importorskip("numba.cuda")
    source = program(ECHO, arch=None, std="c++20")
    fast, full = (Kernel(source, f"echo<{parameter}>") for _ in range(2))
    full._launcher._prepare = lambda *_: None
    full_path = mocker.spy(fast._signature, "bind")
    draw, out = random.Random(1), torch.zeros(8, dtype=torch.int64, device="cuda")
    changes = [
        *[lambda x: x, lambda x: x[1:], lambda x: x[:2]] * 3,
        lambda x: x.t(), lambda x: x[:, ::2], lambda x: x[:0], lambda x: x[:1].expand(3, -1), lambda x: x[0],
        lambda x: x.double(), lambda x: x.int(), lambda x: x.cfloat(),
    ]  # fmt: skip
    only_for_tensors = [lambda x: x.cpu(), torch._neg_view, lambda x: x.cfloat().conj(), lambda x: x.to_sparse()]
    only_for_tensors.append(lambda x: torch.nested.nested_tensor([x, x[:1]]))

    def outcome(kernel, value):
        try:
            kernel(value, out.zero_(), **ONE)
        except InputError as error:
            return str(error)
        return out.tolist()

    launches = 0
    for _ in range(400):
        wrap = draw.choice([None, cupy.asarray, numba.as_cuda_array])
        value = draw.choice(changes if wrap else changes + only_for_tensors)(torch.ones(4, 6, device="cuda"))
        value = wrap(value) if wrap else value
        value = strided(value) if draw.random() < 0.2 else value
        expected = outcome(full, value)
        assert outcome(fast, value) == expected
        launches += isinstance(expected, list)
    assert 400 - full_path.call_count > launches / 2 > 100
