"""Sources, shortcuts and facts about the toolchain under test."""

import glob
import importlib.util
import os
import pathlib
import re
import shutil
import subprocess
import sys
import textwrap
import time
import warnings

import pytest

import cudalink
from cudalink import Linker, LinkerOptions, Program, ProgramOptions
from cudalink.backends import nvrtc
from cudalink.linker import INSTALLED
from cudalink.toolchain import driver, libraries, probe, toolkit, wheels

TESTS = pathlib.Path(__file__).parent
REPOSITORY = TESTS.parent

with warnings.catch_warnings(action="ignore"):
    NVJITLINK = probe.nvjitlink_version()
NVRTC = nvrtc.version()
DRIVER = driver.version()
HAS_GPU = driver.device_arch() is not None
HAS_CCCL = any(found.part == "CCCL" for found in toolkit.find_headers(libraries.load("nvrtc")))
CAN_LINK = NVJITLINK is not None and NVJITLINK >= NVRTC


def needs(condition, what):
    return pytest.mark.skipif(not condition, reason=f"needs {what}")


def installed(module):
    return importlib.util.find_spec(module) is not None


def tool(name):
    """A program or library of the wheels, or else of the system."""
    folder = "cuda_runtime" if NVRTC[0] == 12 else f"cu{NVRTC[0]}"
    found = [path for root in wheels.roots() for path in glob.glob(f"{root}/{folder}/*/{name}")]
    return found[0] if found else shutil.which(name) if HAS_GPU else None


needs_link = needs(CAN_LINK, "an nvJitLink as new as NVRTC")
needs_nvjitlink = needs(NVJITLINK, "a usable nvJitLink")
needs_blackwell = needs(NVRTC >= (12, 8), "a toolkit that knows sm_100")
needs_hopper_gpu = needs(HAS_GPU and driver.device_arch().number >= 90, "a GPU from sm_90")
needs_no_driver = needs(DRIVER is None, "a machine with no driver")
# It is loaded here, because a test that runs cuda.core first could bring in the libNVVM of another major.
needs_nvvm = needs(libraries.try_load("nvvm"), "libNVVM")
needs_nvfatbin = needs(libraries.locate("nvfatbin"), "nvFatbin")
needs_cccl = needs(HAS_CCCL, "the CUDA headers")
needs_cub = needs(HAS_CCCL and NVRTC >= (12, 8), "a CUB that NVRTC can compile")
# This is for slow tests that show no more on a second toolchain than on the first.
on_one_toolchain = needs(CAN_LINK and NVRTC >= (13, 0), "CUDA 13")
NVCC = os.environ.get("ORACLE_NVCC") or tool("nvcc")
needs_nvcc = needs(tool("nvcc") and CAN_LINK and NVRTC >= (13, 0), "an nvcc of the toolchain's major")

KERNEL = 'extern "C" __global__ void store(int *out) { out[threadIdx.x] = 42; }'
CALLER = """extern "C" __device__ int shift(int);
extern "C" __global__ void caller(int *out) { out[threadIdx.x] = shift(threadIdx.x); }"""
CALLEE = 'extern "C" __device__ int shift(int x) { return x + 10; }'
TEMPLATE = "template <int N> __global__ void fill(int *out) { out[threadIdx.x] = N; }"
SLOW = """template <int N> __device__ int f(int x) {
    if constexpr (N) return f<N - 1>(x * N) ^ f<N - 1>(x + N); else return x;
}
extern "C" __global__ void slow(int *p) { *p = f<22>(*p); }"""
NOISY = 'extern "C" __global__ void noisy(int *out) { int unused; *out = 1; }'
USES_VALUE = 'extern "C" __global__ void store(int *out) { *out = VALUE; }'
IR_HEAD = """target datalayout = "e-p:64:64:64-i1:8:8-i8:8:8-i16:16:16-i32:32:32-i64:64:64-i128:128:128-\
f32:32:32-f64:64:64-v16:16:16-v32:32:32-v64:64:64-v128:128:128-n16:32:64"
target triple = "nvptx64-nvidia-cuda"
!nvvmir.version = !{!0}
!0 = !{i32 2, i32 0}
"""


def ir(body="store i32 5, i32* %out", declarations="", *, used=False):
    listed = (
        '@llvm.used = appending global [1 x i8*] [i8* bitcast (void (i32*)* @from_ir to i8*)], section "llvm.metadata"'
    )
    return f"""{IR_HEAD}{declarations}
{listed if used else ""}
define void @from_ir(i32* %out) {{
  {body}
  ret void
}}
!nvvm.annotations = !{{!1}}
!1 = !{{void (i32*)* @from_ir, !"kernel", i32 1}}
"""


def ptx(isa="7.8", name="idle", target="sm_80"):
    return f".version {isa}\n.target {target}\n.address_size 64\n.visible .entry {name}()\n{{\n  ret;\n}}\n".encode()


def program(source, language="c++", headers=None, **options):
    return Program(source, language, ProgramOptions(**{"arch": "sm_80", **options}), headers=headers)


def build(source, target="cubin", language="c++", names=(), cache=None, logs=None, **options):
    return program(source, language, **options).compile(target, names, logs, cache=cache)


def rdc(source, target="cubin", **options):
    return build(source, target, relocatable_device_code=True, **options)


def linker(*codes, backend=None, **options):
    return Linker(*codes, options=LinkerOptions(**{"arch": "sm_80", **options}), backend=backend)


def link(*codes, target="cubin", cache=None, **options):
    return linker(*codes, **options).link(target, cache=cache)


def plan_of(builder, target="cubin", *arguments):
    """The plan of a Program or a Linker on this machine."""
    return builder._request(target, *arguments).plan(INSTALLED.without_guessing())


def read_process(pid, what):
    """One of a process's files in /proc, or "" if the process is gone."""
    try:
        return pathlib.Path(f"/proc/{pid}/{what}").read_text(errors="replace")
    except OSError:
        return ""


def is_worker(pid):
    """Whether the process is a worker, and is alive: one that has ended has no command line."""
    return re.search("cudalink.(runners|pch).serve", read_process(pid, "cmdline")) is not None


def workers_of(parent):
    pids = [int(name) for name in os.listdir("/proc") if name.isdigit()]
    return [pid for pid in pids if f"PPid:\t{parent}\n" in read_process(pid, "status") and is_worker(pid)]


def compiling_workers_of(parent):
    return [pid for pid in workers_of(parent) if "libnvrtc" in read_process(pid, "maps")]


def wait_for(look, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


PRELUDE = f"""import os, sys, warnings, cudalink
from cudalink import *
from cudalink.utils import *
KERNEL, CALLER, CALLEE, USES_VALUE = {(KERNEL, CALLER, CALLEE, USES_VALUE)!r}
def program(source, **options): return Program(source, "c++", ProgramOptions(arch="sm_80", **options))
def run_unchecked(linker):
    from cudalink.backends.base import RunOptions
    from cudalink.linker import INSTALLED
    from cudalink.runners import here
    here.run(linker._request("cubin").plan(INSTALLED.without_guessing()).job, RunOptions())
def ptx(isa="7.8"): return ObjectCode.from_ptx({ptx("ISA")!r}.replace(b"ISA", isa.encode()), name="idle.ptx")
"""


def start_python(code, *arguments, cwd=None, **environment):
    """A new interpreter that has this module's sources and shortcuts, but has not touched CUDA."""
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code), *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(
        command, cwd=cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, err
    return out.strip()


def python(code, *arguments, **keywords):
    return finish(start_python(code, *arguments, **keywords))


def define(path, value):
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"#define VALUE %d\n" % value)


def bare_python(*arguments, cwd, path=(), **environment):
    """An interpreter that can import cudalink, and no other package: so it has no compiler and no bindings."""
    site = pathlib.Path(cwd, "site")
    if not site.exists():
        shutil.copytree(os.path.dirname(cudalink.__file__), site / "cudalink")
    environment = os.environ | environment | {"PYTHONPATH": os.pathsep.join(map(str, [site, *path]))}
    # From Python 3.14, -S leaves sys.prefix in the virtual environment, where cuda-pathfinder would find the wheels.
    interpreter = os.path.realpath(sys.executable)
    return subprocess.run([interpreter, "-S", *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


def without_compiler(code, *arguments, **environment):
    """As `python`, on a machine that has cudalink and the bindings, and none of NVIDIA's libraries. Warnings fail."""
    bindings = pathlib.Path("bindings").absolute()
    if not bindings.exists():
        (bindings / "cuda").mkdir(parents=True)
        for name in ("bindings", "pathfinder"):
            (bindings / "cuda" / name).symlink_to(
                importlib.util.find_spec(f"cuda.{name}").submodule_search_locations[0]
            )
    variables = {name: str(value) for name, value in environment.items()} | {"CUDA_HOME": "", "CUDA_PATH": ""}
    script = PRELUDE + textwrap.dedent(code)
    done = bare_python("-Werror", "-c", script, *map(str, arguments), cwd=os.getcwd(), path=[bindings], **variables)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class FakeArray:
    """Looks like an array on a GPU, for calls that are only checked. With `has_dtype`, it has NumPy's dtype too."""

    def __init__(self, typestr="<f4", shape=(8,), has_dtype=False):
        self.__cuda_array_interface__ = {"data": (1 << 40, False), "typestr": typestr, "shape": shape, "version": 3}
        if has_dtype:
            self.dtype = pytest.importorskip("numpy").dtype(typestr)


def load_text(text, path="ops.cu", **keywords):
    """Write a file, and load it. It is built for this GPU, or for sm_80 if there is none."""
    pathlib.Path(path).write_text(text, encoding="utf-8")
    return cudalink.load(path, **{"flags": ["-arch=sm_80"], "cache": False, **keywords})
