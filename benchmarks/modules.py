"""`cudalink.load` and its tuner beside their peers. Needs a GPU, nvcc, a host compiler, PyTorch, CuPy and tvm-ffi.

Usage: modules.py [PART ...], where a part is "first_result", "tuning", "winner" or "calls". The default is all of them.

The first two parts time new processes. The clock starts when PyTorch or CuPy has made the arrays, before the library
under test is imported, and it stops when the result is there.
"""

import compileall
import itertools
import os
import pathlib
import random
import statistics
import subprocess
import sys
import tempfile
import time

REPOSITORY = pathlib.Path(__file__).resolve().parents[1]
RMS_NORM = REPOSITORY / "examples/rms_norm.cu"
HIDDEN = 4096
# The peers that run nvcc need a launcher in C++. It instantiates only the one dtype that is timed, as cudalink does.
LAUNCH = """#include <cuda_bf16.h>
#include "%s"
void launch(long long x, long long w, long long y, long long rows) {
    using T = __nv_bfloat16;
    rms_norm<T, 4096><<<rows, 256>>>((const T *)x, (const T *)w, (T *)y, 1e-6f);
}"""
CUB_KERNEL = """#include <cub/block/block_load.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/block/block_store.cuh>
template <int BLOCK, int ITEMS, int TRANSPOSE> __global__ void __launch_bounds__(BLOCK) scan_rows(const int *x, int *y, int length) {
    using Load = cub::BlockLoad<int, BLOCK, ITEMS, TRANSPOSE ? cub::BLOCK_LOAD_WARP_TRANSPOSE : cub::BLOCK_LOAD_DIRECT>;
    using Store = cub::BlockStore<int, BLOCK, ITEMS, TRANSPOSE ? cub::BLOCK_STORE_WARP_TRANSPOSE : cub::BLOCK_STORE_DIRECT>;
    using Scan = cub::BlockScan<int, BLOCK>;
    __shared__ union { typename Load::TempStorage load; typename Scan::TempStorage scan; typename Store::TempStorage store; } shared;
    int before = 0, items[ITEMS], total;
    for (size_t at = size_t(blockIdx.x) * length, end = at + length; at < end; at += BLOCK * ITEMS) {
        Load(shared.load).Load(x + at, items);
        __syncthreads();
        Scan(shared.scan).InclusiveSum(items, items, total);
        __syncthreads();
        for (int &item : items) item += before;
        before += total;
        Store(shared.store).Store(y + at, items);
        __syncthreads();
    }
}"""  # noqa: E501
CUB_CHOICES = {"BLOCK": [64, 128, 256, 512], "ITEMS": [2, 4, 8, 16], "TRANSPOSE": [0, 1]}
# Each of these variables names a folder in which some library keeps its builds.
CACHE_VARIABLES = (
    "XDG_CACHE_HOME", "TRITON_CACHE_DIR", "TVM_FFI_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUPY_CACHE_DIR",
    "CUDA_CACHE_PATH",
)  # fmt: skip


# The work that is timed in a new process


def rms_norm_with_cudalink(x, w, y):
    import cudalink

    cudalink.load(RMS_NORM).rms_norm(x, w, y, 1e-6, H=HIDDEN, grid=len(x), block=256)


def rms_norm_with_tvm_ffi(x, w, y):
    import tvm_ffi.cpp

    module = tvm_ffi.cpp.load_inline("rms", cuda_sources=LAUNCH % RMS_NORM, functions=["launch"])
    module.launch(x.data_ptr(), w.data_ptr(), y.data_ptr(), len(x))


def rms_norm_with_load_inline(x, w, y):
    from torch.utils.cpp_extension import load_inline

    bindings = """#include <pybind11/pybind11.h>
    void launch(long long, long long, long long, long long);
    PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("launch", &launch); }"""
    flags = ["-U__CUDA_NO_BFLOAT16_CONVERSIONS__"]
    module = load_inline("rms", bindings, LAUNCH % RMS_NORM, extra_cuda_cflags=flags, no_implicit_headers=True)
    module.launch(x.data_ptr(), w.data_ptr(), y.data_ptr(), len(x))


def rms_norm_with_triton(x, w, y):
    import triton
    import triton.language as tl

    @triton.jit
    def rms_norm(x, w, y, eps, hidden: tl.constexpr):
        columns = tl.arange(0, hidden)
        row = tl.load(x + tl.program_id(0) * hidden + columns).to(tl.float32)
        scale = tl.rsqrt(tl.sum(row * row) / hidden + eps)
        tl.store(y + tl.program_id(0) * hidden + columns, row * scale * tl.load(w + columns))

    rms_norm[(len(x),)](x, w, y, 1e-6, HIDDEN)


def time_rms_norm(library):
    import torch

    x, w, y = (torch.randn(*shape, HIDDEN, device="cuda", dtype=torch.bfloat16) for shape in ([512], [], [512]))
    torch.cuda.synchronize()
    start = time.perf_counter()
    globals()[f"rms_norm_with_{library}"](x, w, y)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    torch.testing.assert_close(y, torch.rms_norm(x, [HIDDEN], w, 1e-6), rtol=0.02, atol=0.02)
    return seconds


def tune_with_cudalink(x, y):
    import cudalink

    pathlib.Path("scan.cu").write_text(CUB_KERNEL)
    tuned = cudalink.load("scan.cu").scan_rows.tune(**CUB_CHOICES)
    tuned(x, y, x.shape[1], grid=len(x), block=lambda settings: settings["BLOCK"])
    assert all(trial.microseconds for trial in tuned.results)
    return tuned


def tune_with_cupy(x, y):
    import cupy
    from cupyx.profiler import benchmark

    for values in itertools.product(*CUB_CHOICES.values()):
        name = f"scan_rows<{', '.join(map(str, values))}>"
        kernel = cupy.RawModule(code=CUB_KERNEL, options=("-std=c++17",), name_expressions=[name]).get_function(name)
        benchmark(kernel, ((len(x),), values[:1], (x, y, cupy.int32(x.shape[1]))), n_repeat=20, name=name)


def time_tuning(library):
    import cupy
    import numpy

    values = numpy.random.default_rng(0).integers(100, size=(2048, 8192), dtype="int32")
    x, y = cupy.asarray(values), cupy.empty(values.shape, "int32")
    cupy.cuda.Device().synchronize()
    start = time.perf_counter()
    globals()[f"tune_with_{library}"](x, y)
    cupy.cuda.Device().synchronize()
    seconds = time.perf_counter() - start
    assert (y.get() == values.cumsum(1)).all()
    return seconds


def in_new_process(work, library, folder):
    """Return the seconds that `time_rms_norm` or `time_tuning` reports, with every cache inside `folder`."""
    variables = {name: os.path.join(folder, name) for name in CACHE_VARIABLES}
    command = [sys.executable, os.path.abspath(__file__), "--child", work.__name__, library]
    return float(subprocess.check_output(command, cwd=folder, env=os.environ | variables).split()[-1])


# The parts


def print_row(title, seconds):
    ours = seconds.pop("cudalink")
    others = ", ".join(f"{library} {value:.3f} s" for library, value in seconds.items())
    print(f"| {title} | {ours:.3f} s | {others} | {min(seconds.values()) / ours:.2f}x |")


def first_result(rounds=3):
    libraries = ("cudalink", "tvm_ffi", "triton", "load_inline")
    cold, second = ({library: [] for library in libraries} for _ in range(2))
    for _, library in itertools.product(range(rounds), libraries):
        with tempfile.TemporaryDirectory() as folder:
            cold[library].append(in_new_process(time_rms_norm, library, folder))
            second[library].append(in_new_process(time_rms_norm, library, folder))
    for title, times in (("RMSNorm from an empty cache", cold), ("RMSNorm in a second process", second)):
        print_row(title, {library: statistics.median(seconds) for library, seconds in times.items()})


def tuning():
    times = {"cudalink": [], "cupy": []}
    # CuPy's round takes a minute, and varies little.
    for library in ("cudalink", "cupy", "cudalink", "cudalink"):
        with tempfile.TemporaryDirectory() as folder:
            times[library].append(in_new_process(time_tuning, library, folder))
    print_row("Tuning 32 variants of a CUB kernel", {name: statistics.median(found) for name, found in times.items()})


def careful_times(launches, rounds=400):
    """Return the median microseconds of each launch with a cold L2 cache, by PyTorch's events. The order is random."""
    import torch

    flushed = torch.empty(1 << 29, dtype=torch.uint8, device="cuda")
    events = [[[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(rounds)] for _ in launches]
    turns = [(launch, pair) for launch, pairs in zip(launches, events, strict=True) for pair in pairs]
    random.Random(1).shuffle(turns)
    for launch, (start, end) in turns:
        flushed.zero_()
        start.record()
        launch()
        end.record()
    torch.cuda.synchronize()
    return [1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs) for pairs in events]


def winner():
    import functools

    import torch

    import cudalink

    def compare(title, kernel, choices, *arguments, **keywords):
        tuned = kernel.tune(**choices)
        tuned(*arguments, **keywords)
        times = careful_times(
            [functools.partial(kernel, *arguments, **keywords, **t.choice) for t in tuned.results[-32:]]
        )
        ours = next(time for time, trial in zip(times, tuned.results[-32:], strict=True) if trial.is_winner)
        best = min(times)
        print(f"| The winner: {title} | {ours:.2f} µs | The best of 32: {best:.2f} µs | {ours / best - 1:+.1%} |")

    with tempfile.TemporaryDirectory() as folder:
        scan = cudalink.load_inline(CUB_KERNEL, cache=folder).scan_rows
        rms_norm = cudalink.load(RMS_NORM, cache=folder).rms_norm
        for rows in (8, 64, 300, 1000, 16000):
            x = torch.randint(100, [rows, 8192], device="cuda", dtype=torch.int32)
            shape = {"grid": rows, "block": lambda settings: settings["BLOCK"]}
            compare(f"a scan of {rows} rows", scan, CUB_CHOICES, x, torch.empty_like(x), 8192, **shape)
            x = torch.randn(rows, HIDDEN, device="cuda", dtype=torch.bfloat16)
            choices = {"block": range(128, 1025, 128), "UNROLL": [1, 2, 4, 8]}
            compare(
                f"RMSNorm of {rows} rows", rms_norm, choices, x, x[0], torch.empty_like(x), 1e-6, H=HIDDEN, grid=rows
            )


def calls(rounds=201, length=200):
    import torch

    import cudalink

    ops = cudalink.load(RMS_NORM)
    kernel, tuned = ops["rms_norm<float, 256>"], ops.rms_norm.tune(block=[128, 256])
    x, w, y = (torch.randn(256, device="cuda") for _ in range(3))
    launches = {
        "A Kernel": lambda: kernel(x, w, y, 1e-6, grid=1, block=256),
        "A module's template": lambda: ops.rms_norm(x, w, y, 1e-6, H=256, grid=1, block=256),
        "The same with a function": lambda: ops.rms_norm(x, w, y, 1e-6, H=256, grid=1, block=lambda s: s["H"]),
        "A tuned kernel": lambda: tuned(x, w, y, 1e-6, H=256, grid=1),
    }
    times = {title: [] for title in launches}
    for _, (title, launch) in itertools.product(range(rounds), launches.items()):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(length):
            launch()
        times[title].append(1e6 * (time.perf_counter() - start) / length)
    medians = {title: statistics.median(values) for title, values in times.items()}
    for title, median in medians.items():
        print(f"| One call: {title} | {median:.2f} µs | | {median - medians['A Kernel']:+.2f} µs |")


def main(names):
    parts = {part.__name__: part for part in (first_result, tuning, winner, calls)}
    if unknown := set(names) - set(parts):
        sys.exit(f"No such part: {', '.join(unknown)}. Choose from: {', '.join(parts)}.")
    import cudalink

    compileall.compile_dir(os.path.dirname(cudalink.__file__), quiet=2)
    print("\n| Work | cudalink | Peers | Ratio |\n|---|---|---|---|")
    for name in names or parts:
        parts[name]()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(globals()[sys.argv[2]](sys.argv[3]))
    else:
        main(sys.argv[1:])
