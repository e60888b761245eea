"""Time cudalink beside cuda.core, CuPy and nvcc, and print the tables of docs/performance.md.

The libraries take turns, so that a noisy machine slows them alike. Each figure is a median, the outputs of the
libraries must be equal, and a ratio is the best other library's time divided by cudalink's. The work that is timed in
a new process is in jobs.py.

Usage: run.py [NAME ...]. With no name it runs all but "cute", those that need nvcc ("whole", "whole_extension" and
"skipping"), and those that need a GPU ("first_result", "cupy", "extension", "launches", "modules" and "gpu").
"many64" needs 16 cores. Linux only.
"""

import collections
import compileall
import functools
import importlib.util
import io
import itertools
import os
import pathlib
import re
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from typing import NamedTuple
from unittest import mock

import jobs

import cudalink

LIBRARIES = ("cuda.core", "cudalink")
CORES = sorted(os.sched_getaffinity(0))
WHOLE = pathlib.Path(__file__).resolve().with_name("whole")
# The driver's cache outlives a run, so each run starts its edits from another number.
FIRST_EDIT = time.time_ns() % 10**9


class Measurement(NamedTuple):
    """The median time of one library's work, and its peak memory if the work ran in a new process."""

    seconds: float
    peak_kib: int | None


class Done(NamedTuple):
    """What one piece of work returns.

    Attributes:
        output: A value that must be equal for all libraries.
        peak_kib: The peak memory of the work's process.
        finished: The `time.perf_counter` time at which the timing ends. If None, it ends when the work returns.
    """

    output: object
    peak_kib: int | None = None
    finished: float | None = None


class Table:
    """Prints rows of Markdown, and starts another table whenever the columns change."""

    def __init__(self):
        self.columns = []

    def add(self, row):
        if list(row) != self.columns:
            self.columns = list(row)
            print(f"\n| {' | '.join(row)} |")
            print("|---" * len(row) + "|")
        print(f"| {' | '.join(row.values())} |", flush=True)


TABLE = Table()


def measure(title, works, rounds, warm_up=True, calls=1):
    """Time each function in the dict `works`, and return a `Measurement` for each of its keys.

    Each function returns the fields of a `Done`. A round times `calls` calls of each function, and the order of the
    functions alternates from round to round.
    """
    times = {name: [] for name in works}
    peaks = {}
    for number in range(-warm_up, rounds):
        outputs = set()
        for name in works if number % 2 else reversed(works):
            start = time.perf_counter()
            for _ in range(calls):
                output, peaks[name], finished = Done(*works[name]())
            if number >= 0:
                times[name].append(((finished or time.perf_counter()) - start) / calls)
            outputs.add(output)
        if len(outputs) > 1:
            sys.exit(f"{title}: the outputs differ")
    return {name: Measurement(statistics.median(times[name]), peaks[name]) for name in works}


def time_cells(measured):
    return {f"{name} (ms)": f"{1e3 * result.seconds:.5g}" for name, result in measured.items()}


def memory_cell(measured):
    return " / ".join(str(result.peak_kib // 1024) for result in measured.values() if result.peak_kib)


def ratio_cell(measured):
    """Return the best time of the other libraries, divided by cudalink's time."""
    best = min(result.seconds for name, result in measured.items() if name != "cudalink")
    return f"{best / measured['cudalink'].seconds:.2f}x"


def compare(title, work, rounds, *, warm_up=True, calls=1):
    """Time `work(library)` for cuda.core and for cudalink, and print a row."""
    works = {name: functools.partial(work, name) for name in LIBRARIES}
    measured = measure(title, works, rounds, warm_up, calls)
    TABLE.add({"Work": title, **time_cells(measured), "Ratio": ratio_cell(measured), "Peak MiB": memory_cell(measured)})


def process(job, *, cache=None, cores=None, edit=False, with_exit=True, variables=None, parent="."):
    """Return a function that takes a library's name, and runs a job of jobs.py with that library in a new process.

    `cache` is None, "warm" or "cold". When cold, the PCH folder and the driver's own cache start empty too, but stay
    on. With `edit`, the kernel has a different body in each run. Without `with_exit`, the timing ends at the result.
    The caches are in a new folder inside `parent`.
    """
    root = tempfile.mkdtemp(dir=parent)
    runs = collections.defaultdict(itertools.count)

    def work(name):
        run = next(runs[name])
        folder = os.path.abspath(f"{root}/{name}-{run if cache == 'cold' else ''}")
        environment = {"CUDA_CACHE_PATH": f"{folder}-driver", "XDG_CACHE_HOME": f"{folder}-home"} | (variables or {})
        done = subprocess.run(
            [sys.executable, jobs.__file__, job, name, *[folder] * bool(cache)],
            env=os.environ | environment | {"EDIT": str(run * edit), "PYTHONWARNINGS": "ignore"},
            preexec_fn=cores and (lambda: os.sched_setaffinity(0, CORES[:cores])),
            stdout=subprocess.PIPE,
            check=True,
        )
        checksum, peak, finished = done.stdout.split()
        return Done(checksum, int(peak), None if with_exit else float(finished))

    return work


def editing(job, libraries=LIBRARIES, *, with_exit=True):
    """Return work as `process` does, whose timed runs are edits that find a PCH.

    The second run makes the PCH. So the first run is done here, and the usual warm-up is the second.
    """
    work = process(job, cache="warm", edit=True, with_exit=with_exit)
    for name in libraries:
        work(name)
    return work


def first_edit(job, *, with_exit=True):
    """Return work as `process` does, which times the first edit after a first compile. That edit makes the PCH."""

    def work(name):
        # Each round starts with an empty cache, and fills it with a run that is not timed.
        start = time.perf_counter()
        # The folder is removed at once, because each round's PCH takes 300 MB.
        with tempfile.TemporaryDirectory(dir=".") as folder:
            run = process(job, cache="warm", edit=True, with_exit=with_exit, parent=folder)
            run(name)
            untimed = time.perf_counter() - start
            done = run(name)
            return done._replace(finished=(done.finished or time.perf_counter()) - untimed)

    return work


def edit_loop():
    """Time a new process at each stage of editing a CUB kernel."""
    compare("New process, the first edit of a CUB kernel, to its result", first_edit("cub", with_exit=False), 7)
    compare("The same, to the exit, which waits for the PCH", first_edit("cub"), 7)
    compare("New process, after editing a CUB kernel's body", editing("cub"), 9)
    compare("The very first compile of it, empty cache", process("cub", cache="cold"), 7)


def cute():
    """Time a new process that compiles a CuTe kernel. This needs CUTLASS's wheel."""
    compare("New process, after editing a CuTe kernel's body", editing("cute"), 9)
    compare("The very first compile of it, empty cache", process("cute-told", cache="cold"), 5)
    compare("The same, where cudalink is not told the execution space", process("cute", cache="cold"), 5)


def variants():
    compare("16 variants of a CUB kernel on 2 cores, against a loop", process("variants", cores=2), 3, warm_up=False)


def named():
    """Time a JIT whose sources each have their own name, and share a header of the JIT's that includes CUB."""
    os.mkdir("jit")
    pathlib.Path("jit/runtime.h").write_text("#include <cub/block/block_reduce.cuh>\nstruct Runtime {};\n")
    compare("12 named sources with one header, empty cache", process("named", cache="cold"), 3, warm_up=False)


def start_up():
    compare("New process, warm cache: the small job", process("small", cache="warm"), 21)
    compare("New process, warm cache: a CUB kernel", process("cub", cache="warm"), 5)
    compare("New process, no cache: the small job", process("small"), 21)
    compare("New process, empty cache: the small job", process("small", cache="cold"), 11)
    compare("New process, no cache: a CUB kernel", process("cub"), 5)


def running():
    """Time cache hits and small builds in a process that is already running."""
    on_disk = {name: jobs.open_cache(name, tempfile.mkdtemp(dir=".")) for name in LIBRARIES}
    in_memory = {name: jobs.library(f"{name}.utils").InMemoryProgramCache() for name in LIBRARIES}
    modules = {name: jobs.library(name) for name in LIBRARIES}

    def hit(caches, name):
        module = modules[name]
        program = module.Program(jobs.SMALL[1], "c++", module.ProgramOptions(arch=jobs.ARCH))
        return bytes(program.compile("cubin", cache=caches[name]).code), None

    compare("Running process: one memory hit, timed 100 at a time", functools.partial(hit, in_memory), 101, calls=100)
    compare("Running process: one disk hit, timed 100 at a time", functools.partial(hit, on_disk), 101, calls=100)
    compare("The same, alternating the libraries at every hit", functools.partial(hit, on_disk), 2001)
    compare("Running process, no cache: the small job", lambda name: (bytes(jobs.small(name).code), None), 101)

    # cuda.core does not cache a kernel that reads headers, so this row has no peer.
    measured = measure("CUB", {"cudalink": lambda: (jobs.cub("cudalink", on_disk["cudalink"]).code, None)}, 101)
    TABLE.add({"Work": "Running process: a repeated disk hit of a CUB kernel", **time_cells(measured)})


def links():
    options = cudalink.ProgramOptions(arch=jobs.ARCH, relocatable_device_code=True)
    source = 'extern "C" __global__ void kNUMBER(int *x) { x[threadIdx.x] *= NUMBER; }'
    cubins = [
        cudalink.Program(source.replace("NUMBER", str(n)), "c++", options).compile("cubin").code for n in range(2000)
    ]
    for count, rounds in ((20, 101), (200, 21), (2000, 3)):

        def link(name, count=count):
            module = jobs.library(name)
            linker = module.Linker(
                *map(module.ObjectCode.from_cubin, cubins[:count]), options=module.LinkerOptions(arch=jobs.ARCH)
            )
            return bytes(linker.link("cubin").code), None

        compare(f"Link {count} cubins", link, rounds)


def sources():
    """Time the compile of one source with more and more kernels."""
    for count, rounds in ((10, 21), (100, 7), (1000, 3)):
        text = "\n".join(f'extern "C" __global__ void k{n}(int *x) {{ x[threadIdx.x] *= {n}; }}' for n in range(count))

        def build(name, text=text):
            module = jobs.library(name)
            return bytes(module.Program(text, "c++", module.ProgramOptions(arch=jobs.ARCH)).compile("cubin").code), None

        compare(f"Compile a source of {count} kernels", build, rounds)


def full_cache():
    """Time a write that has to evict an entry."""
    for count in (100, 10_000):
        folders, keys, value = {name: tempfile.mkdtemp(dir=".") for name in LIBRARIES}, itertools.count(), bytes(4096)
        for name, folder in folders.items():
            jobs.open_cache(name, folder).update((f"old{n}", value) for n in range(count))

        def write(name, count=count, folders=folders, keys=keys, value=value):
            store = jobs.library(f"{name}.utils").FileStreamProgramCache(
                folders[name], max_size_bytes=count * len(value)
            )
            store[key := str(next(keys))] = value
            return store[key], None

        compare(f"Open, and write into, a full cache of {count} entries", write, 41)


def many16():
    compare("16 CUB kernels on 2 cores, against a loop", process("many16", cores=2), 3, warm_up=False)
    compare("The same, against a loop with a PCH", process("many16-pch", cores=2), 3, warm_up=False)


def many64():
    compare("64 CUB kernels on 16 cores, against a loop", process("many64", cores=16), 1, warm_up=False)


def first_result():
    """Time the README's rows for a CUB kernel. Each library has its disk cache on, if that cache accepts the kernel."""
    compile_modules("cupy", "cupyx", "cupy_backends")

    def unchanged(job, library):
        return functools.partial(process(job, cache="warm", with_exit=False), library)

    def edited(job, library):
        return functools.partial(editing(job, [library], with_exit=False), library)

    def edited_once(job, library):
        return functools.partial(first_edit(job, with_exit=False), library)

    rows = {
        "A CUB kernel, unchanged": unchanged,
        "The same, after the first edit": edited_once,
        "The same, after a later edit": edited,
    }
    for title, work_for in rows.items():
        works = {
            "cuda.core": work_for("launch-cub", "cuda.core"),
            "CuPy": work_for("launch-cub-cupy", "cupy"),
            "cudalink": work_for("launch-cub-kernel", "cudalink"),
        }
        measured = measure(title, works, 7)
        cells = {**time_cells(measured), "Ratio": ratio_cell(measured), "Peak MiB": memory_cell(measured)}
        TABLE.add({"Process start to first result": title, **cells})


def cupy():
    """Time CuPy without and with cudalink's integration."""
    compile_modules("cupy", "cupyx", "cupy_backends")
    libraries = ("cupy", "cudalink")
    bundle = os.path.abspath("cupy.bundle")
    record = [sys.executable, "-m", "cudalink", "bundle", "record", "-o", bundle, "--"]
    subprocess.run([*record, sys.executable, jobs.__file__, "cupy-thirty", "cudalink"], check=True, capture_output=True)
    only_the_bundle = {"CUDALINK_BUNDLE": bundle, "CUDALINK_ON_MISS": "error"}
    thirty = functools.partial(process, "cupy-thirty", with_exit=False)
    for title, work, rounds in (
        ("A CUB kernel, after an edit", editing("cupy-cub", libraries, with_exit=False), 7),
        ("The same, unchanged", process("cupy-cub", cache="warm", with_exit=False), 15),
        ("Thirty operations, with only a bundle", thirty(cache="cold", variables=only_the_bundle), 3),
        ("The same, with empty caches", thirty(cache="cold"), 1),
        ("The same, with warm caches", thirty(cache="warm"), 15),
    ):
        measured = measure(title, {name: functools.partial(work, name) for name in libraries}, rounds)
        TABLE.add({"Process start to last result": title, **time_cells(measured), "Ratio": ratio_cell(measured)})


def extension():
    """Time a PyTorch extension's file from an empty cache, against PyTorch's `load_inline`."""
    work = process("extension", cache="cold", with_exit=False)
    works = {"load_inline": functools.partial(work, "torch"), "cudalink": functools.partial(work, "cudalink")}
    # This brings PyTorch's files into memory.
    work("cudalink")
    measured = measure("extension", works, 1, warm_up=False)
    title = "A PyTorch extension's file, empty cache"
    TABLE.add({"Process start to first result": title, **time_cells(measured), "Ratio": ratio_cell(measured)})


def launches():
    """Time one launch of a Kernel beside other launchers. Run launches.py itself to choose among its rows."""
    subprocess.run([sys.executable, WHOLE.with_name("launches.py")], check=True)


def modules():
    """Time `cudalink.load` and its tuner beside their peers. Run modules.py itself to choose among its parts."""
    subprocess.run([sys.executable, WHOLE.with_name("modules.py")], check=True)


def gpu():
    """Time a new process to its first result on the GPU, through cuda.core's launch and through numba-cuda."""
    compare("First results of twenty numba kernels, warm", process("numba-twenty", cache="warm"), 3)
    for job, title in (("launch", "cuda.core launch"), ("numba", "numba-cuda kernel")):
        for cache in ("cold", "warm"):
            compare(f"Process start to first result, {cache}: {title}", process(job, cache=cache), 5)


def machine_code(cubin, kernels):
    """Return the instructions of the kernels whose names contain a match of the pattern `kernels`."""
    from elftools.elf.elffile import ELFFile

    sections = ELFFile(io.BytesIO(cubin)).iter_sections()
    code = frozenset(section.data() for section in sections if re.match(rf"\.text\..*({kernels})", section.name))
    return code or sys.exit(f"No kernel matches {kernels}")


def nvcc_command():
    """Return the command for the nvcc of NVIDIA's wheel, with the folders of PyTorch's headers."""
    packages = pathlib.Path(sysconfig.get_path("purelib"))
    for_torch = ["torch/include", "torch/include/torch/csrc/api/include", "nvidia/cu13/include"]
    nvcc = [packages / "nvidia/cu13/bin/nvcc", "--expt-relaxed-constexpr", "-DTORCH_EXTENSION_NAME=extension"]
    return nvcc + [f"-I{folder}" for folder in (sysconfig.get_path("include"), *(packages / sub for sub in for_torch))]


def run_compiler(command, source, kernels):
    """Make a cubin with a command line. The output is the machine code of `kernels`."""
    arguments = [source, "-cubin", f"-arch={jobs.ARCH}", "-o", "out.cubin"]
    subprocess.run([*command, *arguments], check=True, stdout=subprocess.DEVNULL)
    finished = time.perf_counter()
    return Done(machine_code(pathlib.Path("out.cubin").read_bytes(), kernels), finished=finished)


def against_nvcc(title, file, kernels, rounds, names=()):
    """Time both command lines on a file, with no cache, and print a row. `kernels` must get the same machine code."""
    ours = [sys.executable, "-m", "cudalink", "compile", *(f"--name-expression={name}" for name in names)]
    commands = {"nvcc": nvcc_command(), "cudalink": ours}
    works = {
        name: functools.partial(run_compiler, command, WHOLE / file, kernels) for name, command in commands.items()
    }
    measured = measure(title, works, rounds)
    TABLE.add({"Whole file": title, **time_cells(measured), "Ratio": ratio_cell(measured)})


def whole():
    """Time whole files, from a small one to those with large header libraries."""
    against_nvcc("A small complete program", "program.cu", "saxpy", 11)
    against_nvcc("The C++ library, in host code only", "host_library.cu", "histogram", 5)
    against_nvcc("The C++ library, in device code too", "device_library.cu", "extremes", 5)
    against_nvcc("CUB", "cub.cu", "warp_sums", 3)
    against_nvcc("Thrust", "thrust.cu", "clamp_all", 3)


def whole_extension():
    instances = [f"leaky_relu<{kind}>" for kind in ("float", "double")]
    against_nvcc("A PyTorch extension", "extension.cu", "leaky", 3, instances)


def edits_of(path):
    """Return a function that gives the text of a file with another number in its kernel at each call."""
    text, numbers = path.read_text(), itertools.count(FIRST_EDIT)
    return lambda: text.replace("EDIT", str(next(numbers)))


def as_file(text):
    """Save a text, as an editor would, and return the path."""
    path = pathlib.Path("edited.cu")
    path.write_text(text)
    return path


def without_includes(text):
    """Return a text without its includes. NVRTC alone cannot compile <cuda.h>, which needs the C library."""
    return re.sub(r"(?m)^#include.*", "", text)


def count_nvrtc_runs(work):
    """Return how often `work` has NVRTC compile in this process, and how often it has NVRTC only preprocess."""
    from cudalink.backends import nvrtc_calls

    with mock.patch.object(nvrtc_calls, "compile_program", wraps=nvrtc_calls.compile_program) as spy:
        work()
    preprocessing = sum(b"-Xcudafe=--preprocess" in call.args[1]["flags"] for call in spy.call_args_list)
    return spy.call_count - preprocessing, preprocessing


def add_edit_row(title, works):
    """Time an edit, and print a row that also has the number of times that cudalink ran NVRTC."""
    measured = measure(title, works, 41)
    compiles, preprocessing = count_nvrtc_runs(works["cudalink"])
    counts = {"Our NVRTC compiles": str(compiles), "Our runs of its preprocessor": str(preprocessing)}
    TABLE.add({"An edit, in a running process": title, **time_cells(measured), "Ratio": ratio_cell(measured), **counts})


def edit():
    """Time an edit of a file that includes <cuda.h>, with no cache: to a cubin, and on a GPU to a result too."""
    from cuda.bindings import nvrtc

    for_nvrtc, for_us = edits_of(WHOLE / "edited.cu"), edits_of(WHOLE / "edited.cu")

    def done(cubin):
        finished = time.perf_counter()
        return Done(machine_code(cubin, "shift"), finished=finished)

    def bare():
        _, program = nvrtc.nvrtcCreateProgram(without_includes(for_nvrtc()).encode(), b"edited.cu", 0, [], [])
        # Without --no-cache, NVRTC would start the driver and fill its cache, which cudalink does not do.
        nvrtc.nvrtcCompileProgram(program, 2, [f"-arch={jobs.ARCH}".encode(), b"--no-cache"])
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        nvrtc.nvrtcDestroyProgram(program)
        return done(cubin)

    def ours():
        program = cudalink.Program.from_file(as_file(for_us()), cudalink.ProgramOptions(arch=jobs.ARCH))
        return done(program.compile("cubin", cache=False).code)

    add_edit_row("To a cubin", {"NVRTC alone": bare, "cudalink": ours})
    if importlib.util.find_spec("torch") and jobs.library("torch").cuda.is_available():
        edit_to_result()


def edit_to_result():
    """Time an edit up to the kernel's result, against PyTorch's own use of NVRTC."""
    import torch

    for_torch, for_us = edits_of(WHOLE / "edited.cu"), edits_of(WHOLE / "edited.cu")

    def theirs():
        values = torch.zeros(32, dtype=torch.int32, device="cuda")
        kernel = torch.cuda._compile_kernel(without_includes(for_torch()), "shift")
        kernel(grid=(1, 1, 1), block=(32, 1, 1), args=[values, 32])
        return Done(tuple(values.tolist()))

    def ours():
        values = torch.zeros(32, dtype=torch.int32, device="cuda")
        kernel = cudalink.Kernel(cudalink.Program.from_file(as_file(for_us())), "shift", cache=False)
        kernel(values, 32, grid=1, block=32)
        return Done(tuple(values.tolist()))

    add_edit_row("To the kernel's result", {"_compile_kernel": theirs, "cudalink": ours})


def skipping():
    """Time a new process on the small program, with no more host code, with some, and with ten times as much."""

    def printers(count):
        template = "struct S{0} {{ int a; }};\nostream &operator<<(ostream &out, S{0} s) {{ return out << s.a; }}\n"
        return "using namespace std;\n" + "".join(map(template.format, range(count)))

    def table(count):
        return "extern const unsigned char table[] = {\n" + ("0x1f, " * 20 + "\n") * (count // 20) + "0};\n"

    def functions(count):
        main = program[program.index("int main()") :]
        return "".join(main.replace("main", f"run{number}") for number in range(count))

    program = (WHOLE / "program.cu").read_text()
    for title, host_code, count in (
        ("300 overloads of `operator<<`", printers, 300),
        ("A table of 1.2 MB", table, 200_000),
        ("300 functions that launch a kernel", functions, 300),
    ):
        works = {}
        for times in (0, 1, 10):
            path = pathlib.Path(f"{times}/whole.cu").resolve()
            path.parent.mkdir(exist_ok=True)
            path.write_text(program + host_code(times * count))
            work = process("from-file", with_exit=False, variables={"SOURCE": str(path)})
            works[f"{times}x"] = functools.partial(work, "cudalink")
        measured = measure(title, works, 3, warm_up=False)
        measured |= measure(
            title, {"nvcc, 10x": functools.partial(run_compiler, nvcc_command(), path, "saxpy")}, 1, False
        )
        TABLE.add({"Host code at 1x": title, **time_cells(measured), "Peak MiB": memory_cell(measured)})


def compile_modules(*modules):
    """Byte-compile each of these packages that is installed, so that no timed run has to."""
    for spec in filter(None, map(importlib.util.find_spec, modules)):
        for folder in spec.submodule_search_locations:
            compileall.compile_dir(folder, quiet=2)


def main(names):
    runs = (start_up, edit_loop, cute, variants, named, running, links, sources, full_cache, many16, many64, edit)
    with_nvcc = (whole, whole_extension, skipping)
    on_a_gpu = (first_result, cupy, extension, launches, modules, gpu)
    benchmarks = {run.__name__: run for run in (*runs, *with_nvcc, *on_a_gpu)}
    if unknown := set(names) - set(benchmarks):
        sys.exit(f"No such benchmark: {', '.join(unknown)}. Choose from: {', '.join(benchmarks)}.")
    cannot = dict.fromkeys([run.__name__ for run in (cute, *with_nvcc, *on_a_gpu)], True)
    cannot["many64"] = len(CORES) < 16
    compile_modules(*LIBRARIES, "cuda.bindings", "cuda.pathfinder", "numpy", "loky", "filelock")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in names or [name for name in benchmarks if not cannot.get(name)]:
            benchmarks[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
