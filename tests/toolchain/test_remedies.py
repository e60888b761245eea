"""The pip command in an error message fixes that error. Each test installs real wheels into a new environment."""

import os
import re
import shlex
import subprocess
import sys

import pytest
from support import PRELUDE, REPOSITORY, needs, needs_no_driver

UV = os.environ.get("UV_FOR_REMEDIES")
pytestmark = [needs(UV, "uv and a package index, which nox provides"), needs_no_driver, pytest.mark.posix]
ROOT = REPOSITORY
BINDINGS_12, BINDINGS_13 = "cuda-bindings==12.9.11", "cuda-bindings==13.5.1"
NVRTC_12_9 = "nvidia-cuda-nvrtc-cu12==12.9.86"
CUDA_12_WITHOUT_LINKER = [BINDINGS_12, NVRTC_12_9]
CUDA_13 = [BINDINGS_13, "nvidia-cuda-nvrtc", "nvidia-nvjitlink"]
LTO = 'Linker(program(KERNEL).compile("ltoir")).link("cubin")'
DOCTOR = """import contextlib, io, cudalink.cli
with contextlib.redirect_stdout(io.StringIO()) as report: cudalink.cli.main(["doctor"])
if "- " in (problems := report.getvalue().rpartition("\\n\\n")[2]): raise CUDAError(problems)"""
# What is installed, and what then fails with it.
MACHINES = {
    "LTO with nvJitLink 12.0": ([*CUDA_12_WITHOUT_LINKER, "nvidia-nvjitlink-cu12==12.0.140"], LTO),
    "LTO with no nvJitLink": (CUDA_12_WITHOUT_LINKER, LTO),
    "LTO with no nvJitLink 13": (CUDA_13[:2], LTO),
    "a linker older than the compiler": ([*CUDA_12_WITHOUT_LINKER, "nvidia-nvjitlink-cu12==12.4.127"], LTO),
    "a link with no linker": (CUDA_12_WITHOUT_LINKER, 'Linker(ptx()).link("cubin")'),
    "a link that needs CUDA 13": (
        [*CUDA_12_WITHOUT_LINKER, "nvidia-nvjitlink-cu12==12.9.86"],
        'Linker(ptx(), options=LinkerOptions(incremental=True)).link("cubin")',
    ),
    "a newer architecture": (
        [BINDINGS_12, "nvidia-cuda-nvrtc-cu12==12.4.127"],
        'Program(KERNEL, "c++", ProgramOptions(arch=120)).compile("cubin")',
    ),
    "no NVRTC": ([BINDINGS_12], 'program(KERNEL).compile("cubin")'),
    "no nvFatbin": (CUDA_12_WITHOUT_LINKER, "make_fatbin(ptx())"),
    "no headers": (
        CUDA_12_WITHOUT_LINKER,
        'program("#include <cuda_fp16.h>\\n#include <cub/version.cuh>").compile("ptx")',
    ),
    "no nvdisasm": (CUDA_13, 'Kernel(program(KERNEL), "store").sass()'),
    "no cuda.core": (CUDA_13, 'program(KERNEL).compile("cubin").to_cuda_core()'),
    "no redis-py": (CUDA_13, 'RedisProgramCache("unix:///absent")'),
    "doctor": ([*CUDA_12_WITHOUT_LINKER, "nvidia-nvjitlink-cu12==12.0.140"], DOCTOR),
}


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    return next(folder.iterdir())


def install(*arguments):
    command = [UV, "pip", "install", "-q", "-p", "venv", "-c", ROOT / "constraints.txt", *arguments]
    subprocess.run(command, check=True)


def failure_of(action):
    """The message that the action fails with, or "". The machine's own toolkit is kept out of sight."""
    script = f"""{PRELUDE}
import cuda.pathfinder as finder
from cudalink.toolchain import libraries, wheels
libraries._load_with_pathfinder, wheels.toolkit_roots = lambda name: None, dict
try:
    exec({action!r})
except CUDAError as error:
    print(error)"""
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "CUDA_HOME")}
    command = ["venv/bin/python", "-Wignore", "-c", script]
    return subprocess.run(command, env=environment | {"PATH": ""}, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.parametrize(("packages", "action"), MACHINES.values(), ids=MACHINES)
def test_the_commands_in_a_message_fix_the_error(wheel, packages, action):
    subprocess.run([UV, "venv", "-q", "-p", sys.executable, "venv"], check=True)
    install("--no-deps", wheel)
    install("filelock", "platformdirs", *packages)
    message = failure_of(action)
    commands = re.findall(r'pip install ((?:-U )?(?:"[^"]+"|[\w-]+))', message)
    assert commands, message
    for command in commands:
        install("--find-links", wheel.parent, *shlex.split(command))
    assert failure_of(action) == "", message
