"""Launches under torch.compile."""

import collections
import ctypes
import enum
import pathlib

import pytest
from support import load_text, program, python

from cudalink import InputError, Kernel, strided

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
SOURCE = """#include <torch/extension.h>
template <class T, int TIMES = 2, int TILE = 16 * TIMES> __global__ void times(const T *x, T *y, int count) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) y[i] = x[i] * TIMES;
}
struct Params { const float *x; float *y[2]; float2 line; unsigned long long seed; int spare; };
__global__ void params(Params p) { p.y[0][threadIdx.x] = p.line.x * p.x[threadIdx.x] + p.line.y + (p.seed >> 63); }
__global__ void corner(torch::PackedTensorAccessor32<const float, 2> x, float *y) { *y = x[0][1]; y[1] = x.stride(0); }
__device__ float total;
__global__ void add_up(const float *x) { total += *x; }
__global__ void take(float *y) { *y = total; total = 0; }
__global__ void check(const float *x) { assert(*x >= 0); }
"""
ONE = {"grid": 1, "block": 1}


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    return torch


@pytest.fixture
def ops():
    return load_text(SOURCE)


def graphs(torch):
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def tiles(x):
    return {
        "grid": lambda settings: (x.numel() + settings["TILE"] - 1) // settings["TILE"],
        "block": lambda s: s["TILE"],
    }


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("kind", ["Kernel", "template", "tuned"])
def test_dynamic_shapes_in_one_graph(torch, ops, kind, mode):
    kernel = Kernel(program(SOURCE, arch=None, skip_host_code=True), "times<float>")

    @torch.compile(fullgraph=True, dynamic=True, mode=mode)
    def model(x):
        y = torch.empty_like(x)
        if kind == "Kernel":
            kernel(x + 1, y, x.numel(), grid=(x.numel() + 31) // 32, block=32)
        elif kind == "template":
            ops.times(x + 1, y, x.numel(), **tiles(x))
        else:
            ops.times.tune(TILE=[32, 2048, 128])(x + 1, y, x.numel(), **tiles(x))
        return y * 10

    for length in (100, 5000, 100, 100, 5000, 5000, 100):
        x = torch.rand(length, device="cuda")
        torch.testing.assert_close(model(x), (x + 1) * 20)
    assert graphs(torch) == 1
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


def test_a_setting_from_a_shape_gets_a_graph_of_its_own(torch, ops):
    @torch.compile(fullgraph=True, dynamic=True)
    def model(x):
        ops.times(x, x, x.numel(), TIMES=x.shape[1], **tiles(x))

    for shape in ((5, 2), (7, 2), (7, 3)):
        model(x := torch.ones(shape, device="cuda"))
        assert (x == shape[1]).all()
    assert graphs(torch) == 2


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inside_an_autograd_function(torch, ops, mode):
    tuned = ops.times.tune(TILE=[32, 64])

    class Triple(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            tuned(x, y := torch.empty_like(x), x.numel(), TIMES=3, **tiles(x))
            return y

        @staticmethod
        def backward(ctx, dy):
            tuned(dy.contiguous(), dx := torch.empty_like(dy), dy.numel(), TIMES=3, **tiles(dy))
            return dx

    model = torch.compile(lambda x: Triple.apply(x).square().sum(), fullgraph=True, mode=mode)
    for _ in range(4):
        x = torch.rand(100, device="cuda", requires_grad=True)
        model(x).backward()
        torch.testing.assert_close(x.grad, 18 * x)


def test_const_says_what_is_written_in_structs_too(torch, ops):
    seen = []

    def model(x, y):
        members = {"x": x, "y": [y, None], "line": (2.0, 1), "seed": 1 << 63}
        ops["params"](collections.defaultdict(int, members), grid=1, block=len(x))
        return y + ops.constant("sizeof(float2)")

    def backend(graph, inputs):
        seen.extend((node.args[4:], node.args[1]) for node in graph.graph.nodes if "launch" in str(node.target))
        return graph

    for options in ({"backend": backend}, {}):
        x, y = torch.ones(4, device="cuda"), torch.zeros(4, device="cuda")
        assert torch.compile(model, fullgraph=True, **options)(x, y).tolist() == [12] * 4
        assert y.tolist() == [4] * 4
    assert [[list(map(str, tensors)) for tensors in lists] for lists in seen] == [[["l_y_"], ["l_x_"]]]


def test_views_keep_their_strides(torch, ops):
    def model(x):
        y = torch.zeros(3, 2, device="cuda")
        ops.corner((x + 1).T, y[1], **ONE)
        ops.times.instance(T=x.dtype)(strided(y[1:, 0]), strided(y[2:, 1]), 1, **ONE)
        return y

    x = torch.arange(12.0, device="cuda").view(3, 4)
    assert torch.compile(model, fullgraph=True)(x).tolist() == model(x).tolist() == [[0, 0], [5, 1], [0, 10]]


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_kernels_that_share_a_variable_stay_in_order(torch, ops, mode):
    @torch.compile(fullgraph=True, mode=mode)
    def model(x):
        unused, y = torch.empty_like(x), torch.empty_like(x)
        ops.add_up(x, **ONE)
        ops.take(unused, **ONE)
        ops.add_up(x * 2, **ONE)
        ops.add_up(x * 2, **ONE)
        ops.take(y, **ONE)
        return y

    assert [model(torch.full([1], float(n), device="cuda")).item() for n in range(1, 5)] == [4, 8, 12, 16]


@pytest.mark.parametrize(
    ("obstacle", "message"),
    [
        ("address", "a raw address"),
        ("stream", "stream="),
        ("ctypes", "only tensors"),
        ("", "no tensor"),
    ],
)
def test_an_obstacle_breaks_the_graph_and_says_why(torch, ops, obstacle, message):
    y = torch.zeros(1, device="cuda")
    target = y.data_ptr() if obstacle == "address" else y
    count = ctypes.c_int(1) if obstacle == "ctypes" else 1

    def model(x):
        if obstacle:
            ops.times(x + 1, target, count, stream=torch.cuda.current_stream() if obstacle == "stream" else None, **ONE)
        else:
            ops.check(x, **ONE)
        return y + 1

    x = torch.ones(1, device="cuda")
    with pytest.raises(torch._dynamo.exc.Unsupported, match=message):
        torch.compile(model, fullgraph=True)(x)
    torch._dynamo.reset()
    assert torch.compile(model)(x).item() == (5 if obstacle else 1)


@pytest.mark.parametrize("part", [slice(None), slice(2)])
def test_one_tensor_for_two_pointers_that_are_not_const(torch, part):
    ops = load_text("__global__ void k(float *out, float *in) { *out = 3 * *in; }")

    def model(x):
        y = x + 1
        ops.k(y, y, **ONE)
        z = x + 1
        ops.k(z[part], z[part], **ONE)
        return y + z

    assert torch.compile(model, fullgraph=True)(torch.ones(3, device="cuda")).tolist() == [12, 4, 4]


def test_inside_a_condition_and_with_an_enum(torch, ops):
    times = enum.IntEnum("Times", {"THREE": 3}).THREE

    def triple(x):
        ops.times(x, y := torch.empty_like(x), 1, TIMES=times, **ONE)
        return y

    model = torch.compile(lambda x: torch.cond(x.sum() > 0, triple, torch.neg, (x,)), fullgraph=True)
    assert [model(torch.full([1], value, device="cuda")).item() for value in (2.0, -2.0)] == [6, 2]


def test_numpys_numbers_and_structs_that_may_hold_addresses_break_the_graph(torch, ops):
    import numpy

    two = numpy.int64(2)
    for keywords in ({"grid": two}, {"grid": 1, "TIMES": two}):
        torch._dynamo.reset()
        torch.compile(lambda x, k: ops.times(x, x, 1, block=1, **k))(x := torch.ones(1, device="cuda"), keywords)
        assert x.item() == 2
    k = load_text("struct Job { float *out; }; __global__ void k(const Job *job, float *y) {}").k
    with pytest.raises(torch._dynamo.exc.Unsupported, match="may hold addresses"):
        torch.compile(lambda x: k(x.long(), x, **ONE), fullgraph=True)(x)


def test_every_variant_counts_for_what_a_tuned_kernel_writes(torch):
    text = """template <bool> struct Pointer { typedef const float *type; };
        template <> struct Pointer<true> { typedef float *type; };
        __device__ int calls;
        template <bool W> __global__ void k(typename Pointer<W>::type x, float *y) { if (W) ++calls; }"""
    tuned, targets = load_text(text).k.tune(W=[False, True]), []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes if "cudalink" in str(node.target))
        return graph

    torch.compile(lambda x, y: tuned(x, y, **ONE), backend=backend, fullgraph=True)(*torch.ones(2, 1, device="cuda"))
    assert [target.split(".")[1] for target in targets if "launch_1" not in target] == ["fence", "launch_3", "fence"]


def test_a_wrong_call_raises_as_it_does_without_a_graph(torch, ops):
    x = torch.ones(4, device="cuda")
    with pytest.raises(InputError, match="holds float64"):
        torch.compile(lambda x: ops.times(x.double(), x, 4, **ONE))(x)
    with pytest.raises(InputError, match="block has 2048 threads"):
        torch.compile(lambda x: ops.times(x, x, 4, grid=1, block=(1024, 2)), fullgraph=True)(x)


def test_an_edit_never_meets_a_stale_graph(torch, tmp_path):
    script = """
        import torch
        def model(a):
            b = a + 1
            ops.k(a2 := a * 1, b, grid=1, block=1)
            return a2 * 10 + b
        model = torch.compile(model, fullgraph=True)
        for path in sys.argv[1:]:
            ops = load(path)
            print(model(torch.ones(1, device="cuda")).item())
        print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
    """
    pathlib.Path("k.cu").write_text("__global__ void k(const float *a, float *b) { *b += *a; }")
    cache = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / "inductor"}
    assert python(script, "k.cu", **cache).split() == ["13.0", "0"]
    assert python(script, "k.cu", **cache).split() == ["13.0", "1"]
    pathlib.Path("k.cu").rename("old.cu")
    pathlib.Path("k.cu").write_text("__global__ void k(float *a, const float *b) { *a += *b; }")
    assert python(script, "k.cu", "old.cu", **cache).split()[:2] == ["32.0", "13.0"]
