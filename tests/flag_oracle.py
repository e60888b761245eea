"""Running one command line through nvcc and through cudalink, and what can be compared of the two."""

import contextlib
import functools
import io
import os
import pathlib
import re
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from support import NVCC

from cudalink import ObjectCode
from cudalink.cli import main
from cudalink.flags import reading
from cudalink.flags.command import UsageError, require_file
from cudalink.formats.elf import Elf

# nvcc has a copy of the files beside cudalink's, so that the two can run at once.
OUR_FOLDER = pathlib.Path("../cudalink")
NVCC_FOLDER = pathlib.Path("../nvcc")

# The source shows its macros in an array, and has something for each flag to change or to warn of.
SOURCE = """
#define QUOTE(...) #__VA_ARGS__
#define SHOW(...) QUOTE(__VA_ARGS__)
#ifdef INCLUDES
#include <found.h>
#endif
#ifdef NOISY_HEADER
#include <noisy.h>
#endif
#ifdef __CUDACC_RDC__
#define RDC yes
#endif
__device__ char macros[] = SHOW(A; B; F(1, 2); RDC; FOUND; FIRST; SECOND; __cplusplus);
template <int N> struct Deep { enum { value = Deep<N - 1>::value + 1 }; };
template <> struct Deep<0> { enum { value = 0 }; };
struct Pair { int a, b; __device__ Pair(int x) : b(x), a(1) {} };
[[deprecated]] __device__ inline int old(int x) { return x + Deep<20>::value; }
[[deprecated("why")]] __device__ inline int older(int x) { return x; }
extern "C" __global__ void maths(float *p, float *q) {
    q[0] = p[1] * p[2] + p[3] / sqrtf(p[4]);
}
extern "C" __global__ void other(volatile int *p, long long n) {
#ifndef QUIET
    int unused;
    p[1] = old(n);
    p[2] = older(Pair(p[0]).b);
#endif
#ifdef HEAVY
    int held[40], local[64];
    _Pragma("unroll") for (int i = 0; i < 40; ++i) held[i] = p[i];
    _Pragma("unroll") for (int i = 0; i < 40; ++i) p[i] = held[39 - i];
    _Pragma("unroll 1") for (int i = 0; i < n; ++i) local[p[i]] = i;
    p[3] = local[p[4]];
#endif
#ifdef SWITCH
#define CASE(i) case i: p[i * i] = p[i] + i; p[i + 9] = i; break;
    switch (p[0]) { CASE(0) CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) }
#endif
    p[5] = __CUDA_ARCH__;
}
"""
# Most of nvcc's time goes to cuda_runtime.h, so it gets only the part that the source needs.
_LEAN_RUNTIME = """
#define __CUDA_INCLUDE_COMPILER_INTERNAL_HEADERS__
#include <crt/host_defines.h>
extern "C" __device__ __device_builtin__ float sqrtf(float);
"""
FILES = {
    "s.cu": SOURCE,
    "lean.h": _LEAN_RUNTIME,
    "first.h": "#define FIRST 1\n#undef A\n#define A first\n",
    "second.h": "#define SECOND 2\n#undef A\n#define A second\n",
    "one/found.h": "#define FOUND one\n",
    "one/com,ma.h": "#define FIRST comma\n",
    "two/found.h": "#define FOUND two\n",
    "com,ma/found.h": "#define FOUND comma\n",
    "sp ace/found.h": "#define FOUND space\n",
    "none/empty.h": "",
    "vendor/noisy.h": '#include "beside.h"\n[[deprecated]] __device__ void o();\n__device__ inline void n() { o(); }',
    "vendor/beside.h": "__device__ inline void beside() { int unused; }\n",
    "vendor/cuda_fp16.h": "#define FOUND vendor\n",
    "half.h": "#if __has_include(<cuda_fp16.h>)\n#define __CUDA_FP16_H__\n#include <cuda_fp16.h>\n#endif\n",
    "app/main.cu": '#include "own.h"\n#include <nested.h>\n#include <app/lib/found.h>\n#include <noisy.h>\n',
    "app/own.h": '#include "lib/quoted.h"\n__device__ inline void own() { int unused; }\n',
    "app/inc/nested.h": "",
    "app/lib/found.h": "",
    "app/lib/quoted.h": "",
    "app/computed.cu": '#define NAME "own.h"\n#include NAME\n#include <noisy.h>\n',
    "undefined.cu": "__device__ int elsewhere();\n__global__ void k(int *p) { *p = elsewhere(); }\n",
    "flags.txt": "-DA=file",
}
# NVRTC keeps these on for the rest of its process.
_OUTLAST_THEIR_COMPILE = {"--restrict", "--optimization-info", "--source-in-ptx"}
# The help shows no value for these, and they take one.
_HAVE_A_HIDDEN_VALUE = ("--dependency-output", "--qpp-config")


class Outcome(NamedTuple):
    """What is in each new file, and what was warned of. A build that fails has neither."""

    is_built: bool
    files: dict[str, object]
    warnings: frozenset[str]


FAILED = Outcome(False, {}, frozenset())


def write_files(files):
    for name, text in files.items():
        for path in (OUR_FOLDER / name, NVCC_FOLDER / name):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)


def side_by_side(theirs, ours, probes):
    """Each probe, with what the two functions make of it."""
    with ThreadPoolExecutor(1) as pool:
        their_results = pool.map(theirs, probes)
        our_results = list(map(ours, probes))
        return list(zip(probes, their_results, our_results, strict=True))


def _nvcc(words):
    lean = f"-D__CUDA_RUNTIME_H__ -include {os.path.abspath('lean.h')}"
    environment = os.environ | {"NVCC_PREPEND_FLAGS": lean, "NVCC_APPEND_FLAGS": ""}
    return subprocess.run(
        [NVCC, *words], cwd=NVCC_FOLDER, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def steps_of_nvcc(words):
    """The commands that nvcc would run, or None if it refuses the line."""
    done = _nvcc(["--dryrun", *words])
    if done.returncode:
        return None
    return re.sub(r"tmpxft_\w+-\d+|\w+_std(out|err)", "", done.stdout)


def command_of_cudalink(words):
    """How cudalink reads the line, or its complaint."""
    try:
        command = reading.read_command("compile", words)
        for path in command.files:
            require_file(path)
    except UsageError as misuse:
        return str(misuse)
    return command


def outcome_of_nvcc(words):
    before = _listing(NVCC_FOLDER)
    done = _nvcc(words)
    return _outcome(done.returncode, done.stdout, NVCC_FOLDER, before)


def outcome_of_cudalink(words):
    before = _listing(OUR_FOLDER)
    if _OUTLAST_THEIR_COMPILE.intersection(words):
        done = subprocess.run([sys.executable, "-m", "cudalink", "compile", *words], capture_output=True, text=True)
        return _outcome(done.returncode, done.stderr, OUR_FOLDER, before)
    with contextlib.redirect_stderr(io.StringIO()) as log, contextlib.redirect_stdout(io.StringIO()):
        status = main(["compile", *words])
    return _outcome(status, log.getvalue(), OUR_FOLDER, before)


def _listing(top):
    return {pathlib.Path(folder, name) for folder, _, names in os.walk(top) for name in names}


def _outcome(status, log, folder, before):
    files = {}
    for path in _listing(folder) - before:
        files[path.relative_to(folder).as_posix()] = _VIEWS.get(path.suffix, bool)(path.read_bytes())
        path.unlink()
    if status:
        return FAILED
    warnings = set(re.findall(r"(?m)^(?:\./)?([\w/.]+\(\d+\): warning(?: #\d+)?)", log))
    warnings.update(re.findall(r"ptxas warning|Used \d+ registers|\^(?=\n)|inlined into", log))
    return Outcome(True, files, frozenset(warnings))


def _cubin(data):
    info = ObjectCode.from_cubin(data).info
    elf = Elf(data)
    return {
        "archs": info.archs,
        "relocatable": info.relocatable,
        "code": {kernel: elf.section(f".text.{kernel}") for kernel in info.kernels},
        "macros": elf.section(".nv.global.init"),
        "debug": [bool(elf.section(name)) for name in (".debug_line", ".debug_info")],
    }


def _ptx(data):
    text = data.decode()
    return {
        "target": re.search(r"\.target .*", text)[0],
        "instructions": sorted(re.findall(r"(?m)^\t([a-z][\w.]+)", text)),
        "quotes the source": "sqrtf(p[4])" in text,
    }


def _fatbin(data):
    """Each entry's kind and architecture. PTX also has the assembler's flags, and may be compressed."""
    entries = []
    at = 16
    while at < len(data):
        kind, header_size, size, options_at, arch, flags = struct.unpack_from("<H2xIQ4xI4xI8xQ", data, at)
        entry = [kind, arch]
        if kind == 1:
            start, length = struct.unpack_from("<II", data, at + options_at) if options_at else (0, 0)
            entry += [sorted(data[at + start : at + start + length].split()), bool(flags & 0xA000)]
        entries.append(entry)
        at += header_size + size
    return sorted(entries)


def _depfile(data):
    """Only the project's own paths, which are relative. The two compilers have different headers of their own."""
    words = data.decode().replace("\\\n", " ").replace(" :", ":").split()
    return {os.path.normpath(word) for word in words if not os.path.isabs(word)}


_VIEWS = {".cubin": _cubin, ".ptx": _ptx, ".fatbin": _fatbin, ".d": _depfile}


class Documented(NamedTuple):
    """A flag in nvcc's help. `choices` are the values that it allows, without the default."""

    long: str
    short: str | None
    takes_value: bool
    choices: list[str]


@functools.cache
def documented_flags():
    text = subprocess.check_output([NVCC, "--help"], text=True)
    flags = []
    for entry in re.split(r"(?m)^(?=--)", text)[1:]:
        long, shape, short = re.match(r"(\S+)(.*?)(?:\((-[\w-]+)\)|--\S+) *\n", entry).groups()
        choices = re.findall(r"[\w+-]+", shape) if re.match(r" *[{\[]", shape) else []
        default = re.search(r"Default value: +'?([\w-]+)", entry)
        others = [choice for choice in choices if not default or choice != default[1]]
        flags.append(Documented(long, short, bool(shape.strip()) or long in _HAVE_A_HIDDEN_VALUE, others or choices))
    return flags
