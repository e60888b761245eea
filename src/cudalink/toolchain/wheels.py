"""Where NVIDIA's wheels keep their files, found without importing or loading anything."""

from __future__ import annotations

import os
import sys

from cudalink.arch import Release, dotted

WINDOWS = sys.platform == "win32"
MAJORS = (13, 12)

# library: (its name in prose, its wheel for CUDA 13, its wheel for CUDA 12, its folder in that wheel)
_WHEELS = {
    "nvrtc": ("NVRTC", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12", "cuda_nvrtc"),
    "nvJitLink": ("nvJitLink", "nvidia-nvjitlink", "nvidia-nvjitlink-cu12", "nvjitlink"),
    "nvvm": ("libNVVM", "nvidia-nvvm", "nvidia-cuda-nvcc-cu12", os.path.join("cuda_nvcc", "nvvm")),
    "nvfatbin": ("nvFatbin", "nvidia-nvfatbin", "nvidia-nvfatbin-cu12", "nvfatbin"),
}


def title(library: str) -> str:
    return _WHEELS[library][0]


def install_command(library: str, major: int, at_least: Release | None = None) -> str:
    wheel = _WHEELS[library][2 if (at_least[0] if at_least else major) == 12 else 1]
    return f'pip install "{wheel}>={dotted(at_least)}"' if at_least else f"pip install {wheel}"


def loader_name(library: str, major: int) -> str:
    """The name by which the system's loader knows a library."""
    if not WINDOWS:
        return "libnvvm.so.4" if library == "nvvm" else f"lib{library}.so.{major}"
    return "nvvm64_40_0.dll" if library == "nvvm" else f"{'nvrtc64' if library == 'nvrtc' else library}_{major}0_0.dll"


def roots() -> list[str]:
    """Every folder of NVIDIA wheels on `sys.path`."""
    folders = (os.path.abspath(os.path.join(entry, "nvidia")) for entry in sys.path if isinstance(entry, str) and entry)
    return [folder for folder in folders if os.path.isdir(folder)]


def find_library(library: str, major: int, within: list[str]) -> str | None:
    folder = f"cu{major}" if major > 12 else _WHEELS[library][3]
    name = loader_name(library, major)
    if WINDOWS:
        places = [("bin", "arm64" if "ARM64" in sys.version else "x86_64", name), ("bin", name)]
    else:
        places = [("lib", name), ("lib64", "libnvvm.so")] if library == "nvvm" else [("lib", name)]
    paths = (os.path.join(root, folder, *place) for root in within for place in places)
    return next(filter(os.path.isfile, paths), None)


def include_dirs(major: int) -> list[str]:
    folders = [f"cu{major}"] if major > 12 else ["cuda_runtime", "cuda_cccl", "cuda_nvcc"]
    return [os.path.join(root, folder, "include") for root in roots() for folder in folders]


def bindings_major() -> int | None:
    """The major version of cuda-bindings, from the name of its metadata folder."""
    for entry in sys.path:
        if isinstance(entry, str) and os.path.isdir(os.path.join(entry, "cuda", "bindings")):
            for name in os.listdir(entry or "."):
                major = name.removeprefix("cuda_bindings-").partition(".")[0]
                if name.startswith("cuda_bindings-") and major.isdigit():
                    return int(major)
    return None
