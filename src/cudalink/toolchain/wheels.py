"""Where NVIDIA's wheels keep their files, found without importing or loading anything."""

import contextlib
import os
import re
import sys
from typing import NamedTuple

from cudalink.arch import Release, dotted

# Where NVIDIA's wheels keep their files, found without importing or loading anything.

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


# The headers that come in NVIDIA's other wheels, such as cuRAND's.

# Each pattern of header names has its package for CUDA 13, and its package for CUDA 12.
_PACKAGES = {
    r"(cublasdx|cufftdx|curanddx|cusolverdx)[./]": ("nvidia-mathdx", "nvidia-mathdx"),
    r"curand": ("nvidia-curand", "nvidia-curand-cu12"),
    r"cublas": ("nvidia-cublas", "nvidia-cublas-cu12"),
    r"cufft": ("nvidia-cufft", "nvidia-cufft-cu12"),
    r"cusolver": ("nvidia-cusolver", "nvidia-cusolver-cu12"),
    r"cusparse": ("nvidia-cusparse", "nvidia-cusparse-cu12"),
    r"cudnn": ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
    r"nccl": ("nvidia-nccl-cu13", "nvidia-nccl-cu12"),
    r"nvshmem": ("nvidia-nvshmem-cu13", "nvidia-nvshmem-cu12"),
    r"nvtx3/|nvToolsExt": ("nvidia-nvtx", "nvidia-nvtx-cu12"),
    r"npp\w*\.h": ("nvidia-npp", "nvidia-npp-cu12"),
    r"cuda_profiler_api\.h": ("nvidia-cuda-profiler-api", "nvidia-cuda-profiler-api-cu12"),
    r"cute/|cutlass/": ("nvidia-cutlass", "nvidia-cutlass"),
}
# These hold the headers of the compiler itself, which must not be taken from another major.
_OF_A_COMPILER = r"cu\d+|cuda_runtime|cuda_cccl|cuda_nvcc"


def package_of(header: str, major: int) -> str | None:
    for pattern, (for_13, for_12) in _PACKAGES.items():
        if re.match(pattern, header):
            return for_12 if major == 12 else for_13
    return None


def folders(major: int) -> dict[str, str]:
    """The include folder of each wheel that NVRTC of this major may use, by its name, with the major's own first."""
    paths = include_dirs(major)
    for root in roots():
        names = sorted(name for name in os.listdir(root) if not re.fullmatch(_OF_A_COMPILER, name))
        paths += [os.path.join(root, name, "include") for name in names]
    named = [(os.path.basename(os.path.dirname(path)), path) for path in paths]
    named += [("cutlass", os.path.join(entry, "cutlass_library", "source", "include")) for entry in sys.path if entry]
    found: dict[str, str] = {}
    for name, path in named:
        if os.path.isdir(path):
            # The folder for CUDA 13 is shared, so it can be in several places.
            found[name if name not in found else f"{name} {len(found)}"] = os.path.abspath(path)
    return found


def folder_of(header: str, major: int) -> str | None:
    for folder in folders(major).values():
        if not os.path.isabs(header) and os.path.isfile(os.path.join(folder, header)):
            return folder
    return None


# CUDA installations that are not wheels: a conda environment, or NVIDIA's own installer.

_LIBRARY_FOLDERS = ("lib64", "lib", "targets/x86_64-linux/lib", "targets/sbsa-linux/lib", "bin", "Library/bin")
_NVVM_FOLDERS = ("nvvm/lib64", "nvvm/bin", "Library/nvvm/bin")


def toolkit_roots() -> dict[str, str]:
    """The folders to look in, in order, each under the words that say how it was found."""
    named = {f"from {variable}": os.environ.get(variable) for variable in ("CONDA_PREFIX", "CUDA_PATH", "CUDA_HOME")}
    named["from the default toolkit"] = "/usr/local/cuda"
    return {found_via: root for found_via, root in named.items() if root}


def find_toolkit_library(root: str, library: str, major: int) -> str | None:
    """A library's file within one installation."""
    for folder in _NVVM_FOLDERS if library == "nvvm" else _LIBRARY_FOLDERS:
        path = os.path.join(root, folder, loader_name(library, major))
        if os.path.isfile(path):
            return os.path.abspath(path)
    return None


def in_conda() -> bool:
    """Whether this interpreter belongs to a conda environment."""
    return os.path.isdir(os.path.join(sys.prefix, "conda-meta"))
