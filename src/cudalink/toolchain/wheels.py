"""Where NVIDIA's wheels keep their files, found without importing or loading anything."""

import contextlib
import os
import re
import sys
from typing import NamedTuple

from cudalink.arch import Release, dotted

WINDOWS = sys.platform == "win32"
MAJORS = (13, 12)


class _Wheel(NamedTuple):
    """How one library is shipped. In its file names, {major} stands for the CUDA major."""

    title: str
    package_13: str
    package_12: str
    folder_12: str
    linux_file: str
    windows_file: str


WHEELS = {
    "nvrtc": _Wheel(
        title="NVRTC",
        package_13="nvidia-cuda-nvrtc",
        package_12="nvidia-cuda-nvrtc-cu12",
        folder_12="cuda_nvrtc",
        linux_file="libnvrtc.so.{major}",
        windows_file="nvrtc64_{major}0_0.dll",
    ),
    "nvJitLink": _Wheel(
        title="nvJitLink",
        package_13="nvidia-nvjitlink",
        package_12="nvidia-nvjitlink-cu12",
        folder_12="nvjitlink",
        linux_file="libnvJitLink.so.{major}",
        windows_file="nvJitLink_{major}0_0.dll",
    ),
    "nvvm": _Wheel(
        title="libNVVM",
        package_13="nvidia-nvvm",
        package_12="nvidia-cuda-nvcc-cu12",
        folder_12=os.path.join("cuda_nvcc", "nvvm"),
        linux_file="libnvvm.so.4",
        windows_file="nvvm64_40_0.dll",
    ),
    "nvfatbin": _Wheel(
        title="nvFatbin",
        package_13="nvidia-nvfatbin",
        package_12="nvidia-nvfatbin-cu12",
        folder_12="nvfatbin",
        linux_file="libnvfatbin.so.{major}",
        windows_file="nvfatbin_{major}0_0.dll",
    ),
}


def title(library: str) -> str:
    return WHEELS[library].title


def package(library: str, major: int) -> str:
    if major == 12:
        return WHEELS[library].package_12
    return WHEELS[library].package_13


def install_command(library: str, major: int, at_least: Release | None = None) -> str:
    if at_least is None:
        return f"pip install {package(library, major)}"
    return f'pip install "{package(library, at_least[0])}>={dotted(at_least)}"'


def install_extra_command(extra: str) -> str:
    return f'pip install "cudalink[{extra}]"'


def install_headers_command(release: Release) -> str:
    parts = "cudart,cccl,nvcc" if release[0] == 12 else "cudart,cccl,crt"
    return f'pip install "cuda-toolkit[{parts}]=={dotted(release)}.*"'


def loader_name(library: str, major: int) -> str:
    """The name by which the system's loader knows a library."""
    if WINDOWS:
        return WHEELS[library].windows_file.format(major=major)
    return WHEELS[library].linux_file.format(major=major)


def roots() -> list[str]:
    """Every folder of NVIDIA wheels on `sys.path`."""
    folders = [os.path.join(entry, "nvidia") for entry in sys.path if isinstance(entry, str) and entry]
    return [os.path.abspath(folder) for folder in folders if os.path.isdir(folder)]


def find_library(library: str, major: int, within: list[str]) -> str | None:
    folder = WHEELS[library].folder_12 if major == 12 else f"cu{major}"
    name = loader_name(library, major)
    if WINDOWS:
        processor = "arm64" if "ARM64" in sys.version else "x86_64"
        places = [os.path.join("bin", processor, name), os.path.join("bin", name)]
    else:
        places = [os.path.join("lib", name)]
        if library == "nvvm":
            places.append(os.path.join("lib64", "libnvvm.so"))
    paths = (os.path.join(root, folder, place) for root in within for place in places)
    return next(filter(os.path.isfile, paths), None)


def include_dirs(major: int) -> list[str]:
    folders = ["cuda_runtime", "cuda_cccl", "cuda_nvcc"] if major == 12 else [f"cu{major}"]
    return [os.path.join(root, folder, "include") for root in roots() for folder in folders]


def bindings_major() -> int | None:
    """The major version of cuda-bindings, from the name of its metadata folder."""
    for entry in sys.path:
        if not isinstance(entry, str) or not os.path.isdir(os.path.join(entry, "cuda", "bindings")):
            continue
        with contextlib.suppress(OSError):
            for name in os.listdir(entry or "."):
                if match := re.match(r"cuda_bindings-(\d+)\.", name):
                    return int(match[1])
    return None
