"""cudalink and cuda.core side by side: interleaved, byte-compiled, medians, and with their outputs compared.

Usage: run.py [NAME ...]. With no name it runs all but "gpu" and "cute", and "many64" only on 16 cores.
Linux only.
"""

import compileall
import itertools
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time

import jobs

import cudalink

LIBRARIES = ("cuda.core", "cudalink")
CORES = sorted(os.sched_getaffinity(0))


def compare(title, work, rounds, goal=None, warm_up=True, calls=1):
    """`work(library)` returns (output, peak KiB or None), and the outputs have to be equal. A round times `calls`."""
    times, peaks = {name: [] for name in LIBRARIES}, {}
    for number in range(-warm_up, rounds):
        outputs = []
        for name in LIBRARIES[:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            for _ in range(calls):
                output, peaks[name] = work(name)
            times[name] += [(time.perf_counter() - start) / calls] * (number >= 0)
            outputs.append(output)
        if outputs[0] != outputs[1]:
            sys.exit(f"{title}: the outputs differ")
    theirs, ours = (statistics.median(times[name]) for name in LIBRARIES)
    memory = " / ".join(f"{peaks[name] // 1024}" for name in LIBRARIES) if peaks["cudalink"] else ""
    verdict = f"{goal}x {'met' if theirs / ours >= goal else 'MISSED'}" if goal else ""
    print(
        f"| {title} | {1e3 * theirs:.5g} | {1e3 * ours:.5g} | {theirs / ours:.2f}x | {verdict} | {memory} |", flush=True
    )


def process(job, *, cache=None, cores=None, edit=False):
    """`cache` is "warm" or "cold". When cold, the PCH folder and the driver's own cache start empty too, but stay on.

    With `edit`, each run has another body than the one before.
    """
    root = tempfile.mkdtemp(dir=".")
    runs = {name: itertools.count() for name in LIBRARIES}

    def work(name):
        run = next(runs[name])
        folder = os.path.abspath(f"{root}/{name}-{run if cache == 'cold' else ''}")
        environment = {"CUDA_CACHE_PATH": f"{folder}-driver", "XDG_CACHE_HOME": f"{folder}-home"}
        done = subprocess.run(
            [sys.executable, jobs.__file__, job, name, *[folder] * bool(cache)],
            env=os.environ | environment | {"EDIT": str(run * edit), "PYTHONWARNINGS": "ignore"},
            preexec_fn=cores and (lambda: os.sched_setaffinity(0, CORES[:cores])),
            stdout=subprocess.PIPE,
            check=True,
        )
        checksum, peak = done.stdout.split()
        return checksum, int(peak)

    return work


def editing(job):
    """The second run makes the PCH, so one is done here, before the usual warm-up."""
    work = process(job, cache="warm", edit=True)
    for name in LIBRARIES:
        work(name)
    return work


def edit_loop():
    compare("New process, after editing a CUB kernel's body", editing("cub"), 9, 3)
    compare("The very first compile of it, empty cache", process("cub", cache="cold"), 7, 0.85)


def cute():
    compare("New process, after editing a CuTe kernel's body", editing("cute"), 9, 3)
    compare("The very first compile of it, empty cache", process("cute-told", cache="cold"), 5, 0.85)
    compare("The same, where cudalink is not told the execution space", process("cute", cache="cold"), 5)


def variants():
    compare("16 variants of a CUB kernel on 2 cores, against a loop", process("variants", cores=2), 3, 3, warm_up=False)


def start_up():
    compare("New process, warm cache: the small job", process("small", cache="warm"), 21, 4)
    compare("New process, warm cache: a CUB kernel", process("cub", cache="warm"), 5, 25)
    compare("New process, no cache: the small job", process("small"), 21, 1.4)
    compare("New process, empty cache: the small job", process("small", cache="cold"), 11)
    compare("New process, no cache: a CUB kernel", process("cub"), 5)


def running():
    caches = {name: jobs.open_cache(name, tempfile.mkdtemp(dir=".")) for name in LIBRARIES}
    modules = {name: jobs.library(name) for name in LIBRARIES}

    def hit(name):
        m = modules[name]
        program = m.Program(jobs.SMALL[1], "c++", m.ProgramOptions(arch=jobs.ARCH))
        return bytes(program.compile("cubin", cache=caches[name]).code), None

    compare("Running process: one disk hit, timed 100 at a time", hit, 101, 1, calls=100)
    compare("The same, alternating the libraries at every hit", hit, 2001, 1)
    compare("Running process, no cache: the small job", lambda name: (bytes(jobs.small(name).code), None), 101, 0.95)


def links():
    options = cudalink.ProgramOptions(arch=jobs.ARCH, relocatable_device_code=True)
    source = 'extern "C" __global__ void kNUMBER(int *x) { x[threadIdx.x] *= NUMBER; }'
    cubins = [
        cudalink.Program(source.replace("NUMBER", str(n)), "c++", options).compile("cubin").code for n in range(2000)
    ]
    for count, rounds in ((20, 101), (200, 21), (2000, 3)):

        def link(name, count=count):
            m = jobs.library(name)
            linker = m.Linker(*map(m.ObjectCode.from_cubin, cubins[:count]), options=m.LinkerOptions(arch=jobs.ARCH))
            return bytes(linker.link("cubin").code), None

        compare(f"Link {count} cubins", link, rounds)


def sources():
    for count, rounds in ((10, 21), (100, 7), (1000, 3)):
        text = "\n".join(f'extern "C" __global__ void k{n}(int *x) {{ x[threadIdx.x] *= {n}; }}' for n in range(count))

        def build(name, text=text):
            m = jobs.library(name)
            return bytes(m.Program(text, "c++", m.ProgramOptions(arch=jobs.ARCH)).compile("cubin").code), None

        compare(f"Compile a source of {count} kernels", build, rounds)


def full_cache():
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
    compare("16 CUB kernels on 2 cores, against a loop", process("many16", cores=2), 3, 3, warm_up=False)
    compare("The same, against a loop with a PCH", process("many16-pch", cores=2), 3, warm_up=False)


def many64():
    compare("64 CUB kernels on 16 cores, against a loop", process("many64", cores=16), 1, 10, warm_up=False)


def gpu():
    for job, title in (("launch-cub", "cuda.core launch"), ("launch-cub-lean", "our launch through cuda-bindings")):
        compare(f"First result of a CUB kernel, unchanged: {title}", process(job, cache="warm"), 5)
        compare(f"First result of a CUB kernel, after an edit: {title}", editing(job), 5)
    compare("First results of twenty numba kernels, warm", process("numba-twenty", cache="warm"), 3)
    for job, title in (("launch", "cuda.core launch"), ("numba", "numba-cuda kernel")):
        for cache in ("cold", "warm"):
            compare(f"Process start to first result, {cache}: {title}", process(job, cache=cache), 5)


def main(names):
    runs = (start_up, edit_loop, cute, variants, running, links, sources, full_cache, many16, many64, gpu)
    benchmarks = {run.__name__: run for run in runs}
    if unknown := set(names) - set(benchmarks):
        sys.exit(f"No such benchmark: {', '.join(unknown)}. Choose from: {', '.join(benchmarks)}.")
    cannot = {"many64": len(CORES) < 16, "gpu": True, "cute": True}
    for module in (*LIBRARIES, "cuda.bindings", "cuda.pathfinder", "numpy", "loky", "filelock"):
        compileall.compile_dir(pathlib.Path(jobs.library(module).__file__).parent, quiet=2)
    print("| Work | cuda.core (ms) | cudalink (ms) | Ratio | Goal | Peak MiB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in names or [name for name in benchmarks if not cannot.get(name)]:
            benchmarks[name]()


if __name__ == "__main__":
    main(sys.argv[1:])
