"""How a call of a module's kernel chooses the instance of its template."""

import enum
import random

import pytest
from support import NVRTC, FakeArray, load_text, needs, needs_cccl

from cudalink import InputError
from cudalink.formats import names
from cudalink.kernel.kernel import KernelLauncher

numpy = pytest.importorskip("numpy")
ONE = {"grid": 1, "block": 1}
F32, F64, F16, BF16, I32 = map(FakeArray, ("<f4", "<f8", "<f2", "<V2", "<i4"))
SCALE = "template <class T, int WIDTH = 1> __global__ void scale(const T *__restrict__ x, T y[], float a) {}"


@pytest.fixture
def launched(mocker):
    """Each launch's template arguments as the compiler spells them, and its shape. No GPU has a FakeArray's memory."""
    found = []

    def note(launcher, arguments, *keywords):
        launcher.signature.bind(arguments, None)
        found.append((", ".join(names.template_arguments_of(launcher.builds.first.entry.symbol)), *keywords[:3]))

    mocker.patch.object(KernelLauncher, "launch", note)
    return found


def instances(launched):
    return [launch[0] for launch in launched]


@needs_cccl
def test_types_are_deduced_although_the_file_includes_nothing(launched):
    ops = load_text("// #include <cuda_fp8.h>\n" + SCALE)
    expected = {
        "<f4": "float", "<f2": "__half", "<V2": "__nv_bfloat16", "|i1": "signed char", "|u1": "unsigned char",
        "|b1": "bool", "<f1": "__nv_fp8_e5m2", "<u2": "unsigned short",
    }  # fmt: skip
    for typestr in expected:
        ops.scale(FakeArray(typestr), FakeArray(typestr), 2, **ONE)
    assert instances(launched) == [f"{name}, 1" for name in expected.values()]


@needs_cccl
def test_int64_finds_the_specialisation_for_int64_t(launched):
    ops = load_text("""#include <cstdint>
        template <class T> __global__ void k(T *);
        template <> __global__ void k<int64_t>(int64_t *) {}""")
    ops.k(FakeArray("<i8"), **ONE)
    assert len(launched) == 1


@needs_cccl
def test_pytorchs_types_and_accessors(launched):
    ops = load_text("""#include <torch/extension.h>
        template <class U> using Matrix = torch::PackedTensorAccessor32<U, 2, torch::RestrictPtrTraits>;
        template <int N, class U> using Second = const U *;
        template <typename A, typename B, typename C>
        __global__ void k(const at::PackedTensorAccessor64<const A, 1> a, Matrix<B> b, Second<1, C> c) {}""")
    ops.k(F16, FakeArray("<V2", (2, 2)), F64, **ONE)
    assert instances(launched) == ["c10::Half, c10::BFloat16, double"]


@needs_cccl
@needs(NVRTC >= (12, 8), "libcu++'s span")
def test_spans_and_complex_numbers(launched):
    ops = load_text("#include <cuda/std/span>\ntemplate <class T> __global__ void k(cuda::std::span<const T> x) {}")
    ops.k(FakeArray("<c8"), **ONE)
    assert launched[0][0].endswith("::complex<float>")


def test_keywords(launched):
    ops = load_text("""namespace n { enum class Mode { Slow, Fast };
        template <class T, Mode M = Mode::Slow, bool FLAG = false, auto ANY = 0, int... REST>
        __global__ void k(T *x) {} }""")
    mode = enum.Enum("Mode", {"FAST": 1})
    for keywords in (
        {"T": "float4"}, {"T": numpy.float32}, {"T": numpy.dtype("f4"), "M": "n::Mode::Fast"}, {"M": mode.FAST},
        {"FLAG": True}, {"ANY": 1}, {"ANY": True}, {"ANY": numpy.int64(-2)}, {"REST": (3, 4)}, {"REST": [5]},
    ):  # fmt: skip
        ops.k(FakeArray(has_dtype=True), **keywords, **ONE)
    assert [found.replace("(n::Mode)", "") for found in instances(launched)] == [
        "float4, 0, false, 0", "float, 0, false, 0", "float, 1, false, 0", "float, 1, false, 0", "float, 0, true, 0",
        "float, 0, false, 1", "float, 0, false, true", "float, 0, false, -2", "float, 0, false, 0, 3, 4",
        "float, 0, false, 0, 5",
    ]  # fmt: skip


def test_defaults_from_a_declaration_a_namespace_and_earlier_parameters(launched):
    ops = load_text("""namespace outer { constexpr int base = 3; namespace detail { constexpr int step = 5; }
        template <class T> struct Wide { typedef double type; };
        namespace inner {
        template <class U, int A = base * sizeof(U), class W = typename Wide<U>::type, int B = A - detail::step,
                  int LAST = 0, class = Wide<Wide<U>>>
        __global__ void k(U *);
        template <class T, int FIRST, class Acc, int SECOND, int LAST, class> __global__ void k(T *) {} } }""")
    seen = []
    ops.k(F32, LAST=1, grid=lambda settings: seen.append(dict(settings)) or 1, block=1)
    assert instances(launched) == ["float, 12, double, 7, 1, outer::Wide<outer::Wide<float>>"]
    assert {name: seen[0][name] for name in ("T", "FIRST", "SECOND", "LAST")} == {
        "T": "float", "FIRST": 12, "SECOND": 7, "LAST": 1
    }  # fmt: skip


@pytest.mark.parametrize("seed", range(4))
def test_a_default_before_a_given_parameter_is_the_default_that_the_compiler_gives(launched, seed):
    generator = random.Random(seed)
    names, declarations = [], []
    for number in range(4):
        a, b, c = (generator.choice(["7", "2u", "limit", "used", "sizeof(T)", "T(3)", *names]) for _ in range(3))
        default = generator.choice([f"~{a} / 2 + {b}", f"({a} - 9 > {b} ? 1 : {c})", f"{a} * {b} - {c}", a])
        kind = generator.choice(["int", "unsigned", "long long", "unsigned short", "size_t"])
        names.append(f"P{number}")
        declarations.append(f"{kind} P{number} = ({kind})({default})")
    ops = load_text(f"""const int limit = 1; namespace other {{ const unsigned used = 5; }}
        namespace n {{ inline namespace v1 {{ const short limit = 9; }} using namespace other;
        template <class T, {", ".join(declarations)}, int LAST = 0> __global__ void k(T *) {{}} }}""")
    for given in ({}, {"P0": 4}, {"P0": 1, "P1": 0}):
        ops.k(FakeArray("<u4"), **given, grid=dict, block=1)
        ops.k(FakeArray("<u4"), **given, LAST=0, grid=dict, block=1)
        assert launched[-1] == launched[-2]
        assert list(map(type, map(launched[-1][1].get, names))) == [int] * 4


def test_a_default_that_would_mean_something_else_after_the_file_is_refused():
    ops = load_text("""__device__ constexpr int f(long) { return 1; }
        template <int M = f(0), int LAST = 0> __global__ void k() {}
        __device__ constexpr int f(int) { return 2; }""")
    with pytest.raises(InputError, match="M has to be given"):
        ops.k.instance(LAST=1)


def test_function_pointers_constraints_and_expressions(launched):
    ops = load_text("""#define TILE 8
        template <bool> struct If {}; template <> struct If<true> { typedef int type; };
        template <class T> __device__ T twice(const T &x) { return x + x; }
        template <int A = 1, class T, T (*ACT)(const T &), int B = A + 1, bool C = true> __global__ void act(T *x) {}
        template <int W, typename If<(W > 0)>::type = 0> __global__ void pick(float *) {}
        template <int W, typename If<W == 0>::type = 0> __global__ void pick(int *) {}""")
    ops.act(F32, A="2 * TILE", ACT="twice<float>", C="4 > 2", grid=lambda s: (s["A"], s["B"], s["C"]), block=1)
    ops.pick(F32, W=1, **ONE)
    ops.pick(I32, W=0, **ONE)
    assert [launch[1] for launch in launched] == [(16, 17, True), 1, 1]
    with pytest.raises(InputError, match=r"each has to suit its parameter\.\nThe kernel is template"):
        ops.act(F32, ACT="twice<int>", **ONE)


def test_functions_of_the_settings_are_called_each_time(launched):
    ops, x = load_text(SCALE), FakeArray(has_dtype=True)
    for rows in (8, 16):
        shape = {"grid": lambda s, rows=rows: rows // s["WIDTH"], "block": lambda s: s["WIDTH"]}
        ops.scale(x, x, 2, WIDTH=4.0, **shape, shared_memory=lambda s: len(s["T"]))
    assert launched == [("float, 4", 2, 4, 5), ("float, 4", 4, 4, 5)]


@needs(NVRTC >= (13, 0), "floats as template arguments")
def test_floats_in_cpp20():
    k = load_text("template <float F> __global__ void k() {}", flags=["-std=c++20", "-arch=sm_80"]).k
    assert len({k.instance(F=value)._entry.symbol for value in (0.0, -0.0, 0.1)}) == 3


def test_a_repeated_call_chooses_as_a_first_call_does(launched):
    text = "template <class T = char, auto N = 0> __global__ void k(const T *x, T *y) {}"
    ops, generator = load_text(text, cache={}), random.Random(0)
    values = [None, 1 << 40, F32, I32, *(FakeArray(typestr, has_dtype=True) for typestr in ("<f4", "|u1", "|i1"))]

    def outcome(kernel, arguments, settings):
        try:
            kernel(*arguments, **settings, **ONE)
        except InputError as error:
            return str(error)
        return launched[-1]

    for _ in range(300):
        call = generator.choices(values, k=2), generator.choice([{}, {"N": 1}, {"N": True}])
        fresh = type(ops.k)(ops.k._family)
        assert outcome(ops.k, *call) == outcome(fresh, *call)
    assert len(ops.k._by_call) > 10


@pytest.mark.parametrize(
    ("arguments", "keywords", "message"),
    [
        ((F32, F64, 2), {}, "T cannot be deduced, because argument 1 holds float32 and argument 2 holds float64"),
        ((F32, F32, 2), {"T": "double"}, "T is given as double, and argument 1 holds float32"),
        ((F32, F32, 2), {"T": numpy.float64}, "T is given as double, and argument 1 holds float32"),
        ((None, 1 << 40, 2), {}, "T is not given, and cannot be deduced"),
        ((FakeArray("|V12"), None, 2), {}, "holds records, for which cudalink knows no C"),
        ((F32, F32, 2), {"WITDH": 1}, "no template parameter 'WITDH'. Its template parameters are T, WIDTH"),
        ((F32, F32, 2), {"T": 4}, "T is 4, and must be a type"),
        ((F32, F32, 2), {"WIDTH": 1.5}, "WIDTH is 1.5, and must be an int"),
        ((F32, F32, 2), {"WIDTH": None}, "WIDTH is None, and must be an int"),
        ((F32, F32, 2), {"WIDTH": ""}, "WIDTH is '', and must be an int"),
        ((F32,), {}, "scale takes 3 arguments, and got 1"),
    ],
)
def test_a_wrong_call_shows_the_template(arguments, keywords, message):
    with pytest.raises(InputError, match=message) as caught:
        load_text(SCALE).scale(*arguments, **keywords, **ONE)
    assert str(caught.value).endswith(
        "The kernel is template <class T, int WIDTH = 1> scale(const T* x, T y[], float a)."
    )


def test_a_parameter_with_no_value():
    ops = load_text("template <int N> __global__ void k() {} template <int block> __global__ void clash() {}")
    with pytest.raises(InputError, match="N is not given, and has no default"):
        ops.k(**ONE)
    with pytest.raises(InputError, match="the name of a launch's keyword"):
        ops.clash(**ONE)
    assert "clash<2>" in repr(ops.clash.instance(block=2))


@pytest.mark.gpu
def test_results_on_each_frameworks_arrays():
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    text = "template <class T, int N> __global__ void add(const T *x, T *y) { y[threadIdx.x] = x[threadIdx.x] + T(N); }"
    dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64, torch.uint8, torch.complex64)
    for ops in (load_text(text), load_text("#include <torch/extension.h>\n" + text)):
        for dtype in dtypes * 2:
            x = torch.arange(4, device="cuda").to(dtype)
            ops.add(x, x, N=3, grid=1, block=4)
            assert x.tolist() == [3, 4, 5, 6]
        y = cupy.arange(4, dtype="float16")
        ops.add(y, y, N=1, T=torch.float16, grid=1, block=4)
        assert y.tolist() == [1, 2, 3, 4]
