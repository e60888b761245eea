"""`tune`: its checks and its stored winners with no GPU, and its trials on a GPU."""

import io
import json
import math
import pathlib
import sys

import pytest
from support import FakeArray, define, load_text, needs_no_driver, python

from cudalink import CompileError, ForbiddenMiss, InputError, ToolchainError, Trial, strided
from cudalink.cli import main
from cudalink.module import results, trials, winners
from cudalink.pipeline.caches import Caches, resolve_caches
from cudalink.toolchain import driver
from cudalink.utils import Bundle, record_bundle

# Each variant adds 1 to every element. WASTE makes it slow, and SKIP makes it leave elements out.
ADD = """template <class T, int WASTE = 0, int SKIP = 0> __global__ void __launch_bounds__(256) add(T *x, int count) {
    static_assert(WASTE >= 0, "no negative waste");
    for (long long start = clock64(); clock64() - start < WASTE * 50000;) {}
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count - SKIP) x[i] += T(1);
}"""
SHAPE = {"grid": 4, "block": 256}
CHOICES = [{"N": 1}, {"N": 2}]
TRIALS = [
    Trial("a key", CHOICES[0], False, None, None, None, "error: no"),
    Trial("a key", CHOICES[1], True, 2.5, 8, 1, None),
]
STORAGE = bytes(range(32))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def tunings(mocker):
    return mocker.spy(trials, "run_trials")


def winner_of(tuned):
    return [dict(trial.choice) for trial in tuned.results if trial.is_winner]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "tune needs a list of choices"),
        ({"WASTE": []}, "is empty"),
        ({"WASTE": 3}, "must be a list, not int"),
        ({"T": "float"}, "must be a list, not str"),
        ({"grid": [1]}, "grid cannot be tuned"),
        ({"WASTE": range(10**9)}, "over 4,096 combinations"),
        ({"WASTE": [1], "key": 3}, "key must be a function"),
        ({"WASTE": [1], "tolerance": -1}, "tolerance is -1"),
        ({"WASTE": [1], "tolerance": math.nan}, "tolerance is nan"),
    ],
)
def test_wrong_choices(keywords, message):
    with pytest.raises((InputError, TypeError), match=message):
        load_text(ADD).add.tune(**keywords)


@needs_no_driver
def test_calls_are_checked_with_no_gpu():
    add, x = load_text(ADD).add, FakeArray()
    assert add.tune(WASTE={2, 1}) is add.tune(WASTE=(1, 2))
    with pytest.raises(ToolchainError, match="needs a GPU"):
        add.tune(WASTE=[-1, 0])(x, 8, **SHAPE)
    for choices, keywords, message in (
        ({"WASTE": [0]}, {"WASTE": 0, **SHAPE}, "WASTE is tuned"),
        ({"WAIST": [0]}, SHAPE, "no template parameter 'WAIST'"),
        ({"block": [32]}, SHAPE, "block is tuned"),
        ({"WASTE": [0]}, {"grid": 1}, "block is not given"),
        ({"block": [512]}, {"grid": 1}, "__launch_bounds__ allow 256"),
    ):
        with pytest.raises(InputError, match=message):
            add.tune(**choices)(x, 8, **keywords)
    with pytest.raises(CompileError, match=r"None of the 2 variants(?s:.*)\(WASTE=-2\): (?s:.*)no negative waste"):
        add.tune(WASTE=[-1, -2])(x, 8, **SHAPE)


def test_variants_compile_as_they_would_alone():
    text = """#include "value.h"
        __global__ void child() {}
        template <int N> __global__ void k() { static_assert(N); if constexpr (N > 1) child<<<1, 1>>>(); }"""
    define("value.h", 1)
    source, steps = load_text(text, options={"arch": "sm_80"})._source, []
    found = source.kernels(["k<0>", "k<1>", "k<2>"], lambda: steps.append(1))
    assert [type(result).__name__ for result in found.values()] == ["NVRTCError", "Kernel", "Kernel"]
    assert len(steps) == 3
    define("value.h", 2)
    with pytest.raises(InputError, match="has changed since"):
        source.kernels(["k<1>", "k<3>"], lambda: None)


def test_the_stored_format():
    store = {}
    caches = resolve_caches(store)
    winners.save(caches, STORAGE, "k", TRIALS)
    stored = {
        "version": 1, "stored_under": STORAGE.hex(), "kernel": "k", "key": "a key", "winner": "N=2",
        "trials": [[False, None, None, None, "error: no"], [True, 2.5, 8, 1, None]],
    }  # fmt: skip
    assert json.loads(store[STORAGE]) == stored
    assert winners.storage_key(b"source", ["k<1> None"], "a key", None).hex()[:16] == "704c93fbd9a60195"
    assert winners.find(caches, STORAGE, CHOICES) == TRIALS
    changes = [{"version": 2}, {"stored_under": "00"}, {"trials": stored["trials"][:1] * 2}, {"trials": [[True]] * 2}]
    for damaged in (b"\xff", b"[]", store[STORAGE][:-9], *(json.dumps(stored | change).encode() for change in changes)):
        store[STORAGE] = damaged
        assert winners.find(caches, STORAGE, CHOICES) is None


def test_winners_are_recorded_replaced_merged_and_listed(capsys):
    swapped = [trial._replace(is_winner=not trial.is_winner) for trial in TRIALS]
    for path, found in (("a", TRIALS), ("a", swapped), ("b", TRIALS)):
        with record_bundle(path):
            winners.record(STORAGE, "k", found)
    assert winners.find(Caches(bundles=[Bundle("a")]), STORAGE, CHOICES) == swapped
    assert main(["bundle", "merge", "-o", "c", "a", "b"]) == main(["bundle", "info", "c"]) == 0
    assert capsys.readouterr().out.split()[4:] == ["winner", "k", "with", "N=2", "for", "a", "key"]


def test_the_table():
    assert repr(results.TrialTable(TRIALS)).splitlines() == [
        "a key",
        "N  time (us)  registers  occupancy",
        "2       2.50          8       100%  winner",
        "1          -          -          -  no",
    ]


def test_what_makes_a_winner_stale(monkeypatch, tmp_path):
    def digest(text=ADD, **keywords):
        return load_text('#include "value.h"\n' + text, **keywords)._source.portable_digest

    define("value.h", 1)
    first = digest()
    others = [digest(ADD + " "), digest(flags=["-arch=sm_80", "--use_fast_math"]), digest(headers={"value.h": ""})]
    define("value.h", 2)
    assert len({first, digest(), *others}) == 5
    define("elsewhere/value.h", 1)
    monkeypatch.chdir(tmp_path / "elsewhere")
    monkeypatch.setenv("CUDALINK_ARCH", "sm_86")
    assert digest() == first


@pytest.mark.gpu
def test_the_fastest_wins_and_an_in_place_kernel_runs_once(torch, tunings):
    tuned = load_text(ADD).add.tune(WASTE=[2, -1, 0, 1], block=[512, 256])
    x = torch.zeros(1000, device="cuda")
    for calls in (1, 2):
        tuned(x, len(x), grid=lambda settings: -(-len(x) // settings["block"]))
        assert x.tolist() == [calls] * 1000
    assert (winner_of(tuned), tunings.call_count) == ([{"WASTE": 0, "block": 256}], 1)
    by_choice = {tuple(trial.choice.values()): trial for trial in tuned.results}
    assert "no negative waste" in by_choice[-1, 256].error
    assert "__launch_bounds__" in by_choice[0, 512].error
    assert by_choice[0, 256].microseconds < by_choice[1, 256].microseconds < by_choice[2, 256].microseconds
    assert (by_choice[0, 256].occupancy, by_choice[0, 256].registers > 0) == (1, True)
    assert [len(found.samples) for found in tunings.call_args.args[0] if found.samples] == [4, 4, 4]
    assert tuned.results[0].key == f"{torch.cuda.get_device_name()}; T=float, SKIP=0; float32[1024]"


@pytest.mark.gpu
def test_the_key(torch, tunings):
    add = load_text(ADD).add

    def tunes(tuned, length, dtype=torch.float32, **settings):
        before = tunings.call_count
        tuned(torch.zeros(length, device="cuda", dtype=dtype), length, **{**SHAPE, **settings})
        return tunings.call_count > before

    tuned = add.tune(WASTE=[0, 1])
    assert [tunes(tuned, length) for length in (600, 600, 1024, 512, 300)] == [True, False, False, True, False]
    assert [tunes(tuned, 600, torch.float16), tunes(tuned, 600, SKIP=1), tunes(tuned, 600, block=128)] == [True] * 3
    tuned = add.tune(WASTE=[0, 1], key=lambda x, count: (count % 2, x.dtype))
    assert not tunes(tuned, 0, grid=0)
    assert [tunes(tuned, length) for length in (2, 1000, 3)] == [True, False, True]
    with pytest.raises(InputError, match="key returned a Tensor"):
        tunes(add.tune(WASTE=[0], key=lambda x, count: x), 1)


@pytest.mark.gpu
def test_an_optional_array_in_another_place_is_another_call(torch):
    text = "template <class A = int, class B = int> __global__ void k(A *a, B *b) { if (a) *a = 1; if (b) *b = 2; }"
    tuned, x = load_text(text).k.tune(block=[1, 2]), torch.zeros(1, device="cuda")
    for arguments, expected in (((x, None), 1), ((None, x), 2)):
        tuned(*arguments, grid=1)
        assert x.item() == expected


@pytest.mark.gpu
def test_winners_come_from_the_cache_or_a_bundle_until_an_edit(torch, tunings, monkeypatch):
    def call(text=ADD, length=1000, **keywords):
        tuned = load_text(text, **keywords).add.tune(WASTE=[1, 0])
        tuned(torch.zeros(length, device="cuda"), length, **SHAPE)
        return tuned.results

    first = call(cache="cache")
    with record_bundle("winners.bundle"):
        assert call(cache="cache") == first
    assert tunings.call_count == 1
    call(ADD + "\n// edited", cache="cache")
    assert tunings.call_count == 2
    monkeypatch.setenv("CUDALINK_ON_MISS", "error")
    assert call(cache=[Bundle("winners.bundle"), {}]) == first
    assert tunings.call_count == 2
    assert all(trial.microseconds for trial in call(length=100, cache=[Bundle("winners.bundle"), {}]))
    with pytest.raises(ForbiddenMiss):
        call(cache={})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32", "int64", "uint8"])
def test_variants_that_disagree(torch, dtype):
    add = load_text(ADD).add
    x = torch.full([1000], 3, device="cuda", dtype=getattr(torch, dtype))
    with pytest.raises(InputError, match=r"\(SKIP=0\) and \(SKIP=1\) disagree about argument 1 .* up to 0\.(4|25)"):
        add.tune(SKIP=[0, 1])(x, len(x), **SHAPE)
    assert x.tolist() == [3] * 1000
    for tolerance in (0.41, math.inf):
        add.tune(SKIP=[0, 1], tolerance=tolerance)(x, len(x), **SHAPE)
    assert x[:-1].tolist() == [5] * 999


@pytest.mark.gpu
@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_variant_that_skips_work_is_found_although_the_output_is_right_already(torch, order):
    text = """template <int SKIP> __global__ void copy(float *x, float *y) {
        if (threadIdx.x >= SKIP) y[threadIdx.x] = 2 * x[threadIdx.x] + 1;
    }"""
    x = torch.arange(1.0, 33, device="cuda")
    y = 2 * x + 1
    with pytest.raises(InputError, match="disagree about argument 2"):
        load_text(text).copy.tune(SKIP=order)(x, y, grid=1, block=32)
    assert (x[0], y[0]) == (1, 3)


@pytest.mark.gpu
def test_the_comparison_equals_numpys(torch):
    from cudalink.module.agreement import Comparer, ElementFormat

    answer = torch.zeros(3, dtype=torch.int64, device="cuda")
    comparer = Comparer(Caches(), 0, answer.data_ptr())
    generator = torch.Generator().manual_seed(0)
    for name in (
        "float8_e4m3fn",
        "float8_e5m2",
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "int8",
        "uint16",
        "int32",
    ):
        number = ElementFormat.of(name)
        for _ in range(200):
            bits = torch.randint(256, [2, number.size], dtype=torch.uint8, generator=generator)
            x, y = bits.view(getattr(torch, name)).double().flatten().tolist()
            on_gpu = bits.cuda()
            found = comparer.difference(on_gpu[0].data_ptr(), on_gpu[1].data_ptr(), number.size, number, 1)
            if x == y or (math.isnan(x) and math.isnan(y)):
                assert found == 0
            elif math.isfinite(x - y):
                assert found == pytest.approx(abs(x - y) / max(abs(x), abs(y), 1))
            else:
                assert found > 2


@pytest.mark.gpu
def test_rounding_is_tolerated_and_a_huge_value_hides_nothing(torch):
    text = """template <int BAD> __global__ void sums(const float *x, float *y) {
        for (int i = threadIdx.x; i < 4096; i += blockDim.x) atomicAdd(y + blockIdx.x, x[blockIdx.x * 4096 + i]);
        if (blockIdx.x == 1 && threadIdx.x == 0) atomicAdd(y + 1, BAD);
    }"""
    sums = load_text(text).sums
    x, y = torch.randn(5000, 4096, device="cuda"), torch.zeros(5000, device="cuda")
    x[0] = -1e30
    sums.tune(block=[32, 1024])(x, y, BAD=0, grid=len(x))
    with pytest.raises(InputError, match="disagree"):
        sums.tune(BAD=[0, 1])(x, y, grid=len(x), block=64)


@pytest.mark.gpu
def test_the_last_digit_of_a_subnormal_float_is_tolerated(torch):
    text = "template <class T, int N> __global__ void k(T *y) { *y = T(N * 6e-8f); }"
    y = torch.zeros(1, device="cuda", dtype=torch.float16)
    load_text(text).k.tune(N=[1, 2])(y, grid=1, block=1)
    assert 0 < y.item() < 2e-7


@pytest.mark.gpu
def test_a_result_that_is_only_rounding_errors_is_tolerated_but_a_small_result_is_compared(torch):
    text = """template <int N> __global__ void residue(const float *x, float *y, float scale) {
        float a = x[threadIdx.x];
        y[threadIdx.x] = __fsub_rn(__fmul_rn(__fdiv_rn(a, N), N), a) + scale * (N == 3);
    }"""
    residue, x = load_text(text).residue, torch.randn(1024, device="cuda")
    residue.tune(N=[7, 3])(x, torch.zeros_like(x), 0, grid=1, block=1024)
    with pytest.raises(InputError, match="disagree"):
        residue.tune(N=[3, 1])(x, torch.zeros_like(x), 1e-6, grid=1, block=1024)
    for inputs, scale, keywords in ((x, 1e-3, {}), (x * 1e-6, 1e-9, {}), (x, 0, {"tolerance": 0.1})):
        with pytest.raises(InputError, match="disagree"):
            residue.tune(N=[11, 3], **keywords)(inputs, torch.zeros_like(x), scale, grid=1, block=1024)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*built apart")
def test_structs_views_and_variables_are_restored_on_any_stream(torch):
    text = """struct Params { const float *step; float *x; long long stride; };
        __device__ int calls;
        template <int N> __global__ void k(Params p) {
            p.x[threadIdx.x * p.stride] += *p.step;
            atomicAdd(&calls, 1);
        }"""
    ops, x, step = load_text(text), torch.zeros(8, 3, device="cuda"), torch.ones(1, device="cuda")
    tuned = ops.k.tune(N=[1, 2])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        x += 1
        tuned({"step": step, "x": strided(x[:, 1]), "stride": 3}, grid=1, block=8)
        assert x.tolist() == [[1, 2, 1]] * 8
    assert sorted(ops.k.instance(N=n).read("calls")[0] for n in (1, 2)) == [0, 8]


@pytest.mark.gpu
def test_cupy_with_a_negative_stride():
    cupy = pytest.importorskip("cupy")
    text = "__global__ void k(int *x) { x[-int(threadIdx.x)] += 1; }"
    x = cupy.zeros(32, "int32")
    load_text(text).k.tune(block=[32, (32, 1)])(strided(x[::-1]), grid=1)
    assert x.tolist() == [1] * 32


@pytest.mark.gpu
def test_memory_that_cannot_be_restored_is_refused(torch):
    ops = load_text("__global__ void k(const int *a, int *b, int **table) { if (b) *b += *a; }")
    tuned, x = ops.k.tune(block=[1, (1, 1)]), torch.ones(1, device="cuda", dtype=torch.int32)
    for arguments in ((x, x.data_ptr(), None), (x, x, torch.zeros(1, device="cuda", dtype=torch.int64))):
        with pytest.raises(InputError, match="could not undo"):
            tuned(*arguments, grid=1)
    tuned(x.data_ptr(), x, None, grid=1)
    assert x.item() == 2


@pytest.mark.gpu
def test_addresses_inside_an_array_are_refused_unless_nothing_is_to_be_restored(torch):
    k = load_text("struct Job { int *out; }; __global__ void k(const Job *job, int n) { if (n) *job->out = n; }").k
    x = torch.zeros(1, device="cuda", dtype=torch.int32)
    jobs = torch.tensor([x.data_ptr()], device="cuda")
    with pytest.raises(InputError, match="holds addresses of other memory"):
        k.tune(block=[1, 2])(jobs, 7, grid=1)
    k.tune(block=[1, 2])(torch.randint(-(2**63), 2**63 - 1, [99], device="cuda"), 0, grid=1)
    k.tune(block=[1, 2], restore=False)(jobs, 7, grid=1)
    assert x.item() == 7


@pytest.mark.gpu
def test_a_small_step_that_a_variant_skips_is_found(torch):
    text = """__global__ void step(float *w, const float *g) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        w[i] -= 1e-5f * g[i];
    }"""
    tuned = load_text(text).step.tune(block=[1024, 512])
    w, g = torch.rand(2, 4096, device="cuda") + 1
    with pytest.raises(InputError, match="changes 4,096 of its elements, and the second changes 2,048"):
        tuned(w, g, grid=4)
    tuned(w, g, grid=lambda settings: 4096 // settings["block"])


@pytest.mark.gpu
def test_a_lack_of_memory_is_explained_and_nothing_leaks(torch, mocker):
    tuned, x = load_text(ADD).add.tune(WASTE=[0, 1]), torch.zeros(1 << 26, device="cuda")
    mocker.patch.object(trials, "_L2_SIZES_WRITTEN", 1 << 20)
    frees = mocker.spy(driver.bindings(), "cuMemFree")
    with pytest.raises(ToolchainError, match="Tuning cannot get"):
        tuned(x, 8, **SHAPE)
    assert (frees.call_count, x.any()) == (3, False)


@pytest.mark.gpu
def test_a_winner_among_only_the_variants_that_could_be_had_is_not_kept(torch, tunings, monkeypatch):
    x, store = torch.zeros(8, device="cuda"), {}
    load_text(ADD, cache=store).add.tune(WASTE=[1])(x, 8, **SHAPE)
    for policy, expected in (("error", 1), ("", 0)):
        monkeypatch.setenv("CUDALINK_ON_MISS", policy)
        tuned = load_text(ADD, cache=store).add.tune(WASTE=[1, 0])
        tuned(x, 8, **SHAPE)
        assert winner_of(tuned) == [{"WASTE": expected}]


@pytest.mark.gpu
def test_a_call_that_no_variant_can_make(torch):
    x = torch.zeros(8, device="cuda")
    with pytest.raises(InputError, match=r"None of the 2 .*\n\n\(block=1\), \(block=2\): Argument 2 \(int count\)"):
        load_text(ADD).add.tune(block=[1, 2])(x, 0.5, grid=1)


@pytest.mark.gpu
def test_a_variant_that_crashes_is_named(torch):
    pathlib.Path("ops.cu").write_text("template <long long N> __global__ void k(float *x) { x[N << 40] = 1; }")
    script = """
        import torch
        try:
            load("ops.cu").k.tune(N=[0, 1])(torch.zeros(1, device="cuda"), grid=1, block=1)
        except ToolchainError as error:
            print(error, flush=True)
        os._exit(0)
    """
    assert python(script).startswith("Running the variant (N=1) failed.")


@pytest.mark.gpu
def test_graph_capture_uses_a_known_winner_or_raises(torch):
    x = torch.zeros(1000, device="cuda")
    load_text(ADD, cache="cache").add.tune(WASTE=[0, 1])(x, len(x), **SHAPE)
    tuned, graph = load_text(ADD, cache="cache").add.tune(WASTE=[0, 1]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tuned(x, len(x), **SHAPE)
        with pytest.raises(InputError, match="once with such arguments before the capture"):
            tuned(x[:10], 10, **SHAPE)
    graph.replay()
    assert x.tolist() == [2] * 1000


@pytest.mark.gpu
def test_progress_is_shown_only_on_a_terminal(torch, monkeypatch):
    monkeypatch.setattr("cudalink.module.tuned_kernel._SECONDS_BEFORE_PROGRESS", 0)
    for is_terminal in (False, True):
        monkeypatch.setattr(sys, "stderr", type("Output", (io.StringIO,), {"isatty": lambda _: is_terminal})())  # noqa: B023
        load_text(ADD).add.tune(WASTE=[0, 1])(torch.zeros(8, device="cuda"), 8, **SHAPE)
        assert ("tuning add" in sys.stderr.getvalue()) == is_terminal
