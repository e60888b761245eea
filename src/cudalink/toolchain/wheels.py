"""Know where NVIDIA's wheels and toolkits keep their files, and which package to install for a file that is missing.

Everything here looks at the disk, and imports and loads nothing. Wheels install under a folder "nvidia" on `sys.path`.
For CUDA 12 each wheel has its own folder there, while the wheels for CUDA 13 share one::

    nvidia/cuda_nvrtc/lib/libnvrtc.so.12
    nvidia/cu13/lib/libnvrtc.so.13

A parameter `library` is a key of `WHEELS`, such as "nvrtc". The choice among the files is made in libraries.py and
toolkit.py.
"""

import contextlib
import os
import re
import sys
from typing import NamedTuple

from cudalink.arch import Release, dotted

WINDOWS = sys.platform == "win32"
# The CUDA majors that cudalink supports, newest first.
MAJORS = (13, 12)


class _LibraryWheel(NamedTuple):
    """How NVIDIA ships one library.

    Attributes:
        title: The library's name in messages.
        package_13: The package on PyPI for CUDA 13.
        package_12: The package on PyPI for CUDA 12.
        folder_12: The folder below "nvidia" for CUDA 12.
        linux_file: The file's name on Linux, where {major} stands for the CUDA major.
        windows_file: The same for Windows.
    """

    title: str
    package_13: str
    package_12: str
    folder_12: str
    linux_file: str
    windows_file: str


WHEELS = {
    "nvrtc": _LibraryWheel(
        title="NVRTC",
        package_13="nvidia-cuda-nvrtc",
        package_12="nvidia-cuda-nvrtc-cu12",
        folder_12="cuda_nvrtc",
        linux_file="libnvrtc.so.{major}",
        windows_file="nvrtc64_{major}0_0.dll",
    ),
    "nvJitLink": _LibraryWheel(
        title="nvJitLink",
        package_13="nvidia-nvjitlink",
        package_12="nvidia-nvjitlink-cu12",
        folder_12="nvjitlink",
        linux_file="libnvJitLink.so.{major}",
        windows_file="nvJitLink_{major}0_0.dll",
    ),
    "nvvm": _LibraryWheel(
        title="libNVVM",
        package_13="nvidia-nvvm",
        package_12="nvidia-cuda-nvcc-cu12",
        folder_12=os.path.join("cuda_nvcc", "nvvm"),
        linux_file="libnvvm.so.4",
        windows_file="nvvm64_40_0.dll",
    ),
    "nvfatbin": _LibraryWheel(
        title="nvFatbin",
        package_13="nvidia-nvfatbin",
        package_12="nvidia-nvfatbin-cu12",
        folder_12="nvfatbin",
        linux_file="libnvfatbin.so.{major}",
        windows_file="nvfatbin_{major}0_0.dll",
    ),
}


# The files in wheels.


def roots() -> list[str]:
    """Return each folder "nvidia" on `sys.path`."""
    folders = [os.path.join(entry, "nvidia") for entry in sys.path if isinstance(entry, str) and entry]
    return [os.path.abspath(folder) for folder in folders if os.path.isdir(folder)]


def find_library(library: str, major: int, within: list[str]) -> str | None:
    """Return the path of the library's file in a wheel, or None. `within` is the result of `roots`."""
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


def loader_name(library: str, major: int) -> str:
    """Return the file name by which the operating system's loader knows the library, such as libnvrtc.so.13."""
    if WINDOWS:
        return WHEELS[library].windows_file.format(major=major)
    return WHEELS[library].linux_file.format(major=major)


def include_dirs(major: int) -> list[str]:
    """Return the folders where wheels would keep the CUDA and CCCL headers of this major. They need not exist."""
    folders = ["cuda_runtime", "cuda_cccl", "cuda_nvcc"] if major == 12 else [f"cu{major}"]
    return [os.path.join(root, folder, "include") for root in roots() for folder in folders]


def bindings_major() -> int | None:
    """Return the major version of cuda-bindings, or None. It is read from the name of the package's metadata folder."""
    for entry in sys.path:
        if not isinstance(entry, str) or not os.path.isdir(os.path.join(entry, "cuda", "bindings")):
            continue
        with contextlib.suppress(OSError):
            for name in os.listdir(entry or "."):
                if match := re.match(r"cuda_bindings-(\d+)\.", name):
                    return int(match[1])
    return None


# Names and commands for messages.


def title(library: str) -> str:
    """Return the library's name for messages, such as "libNVVM" for "nvvm"."""
    return WHEELS[library].title


def package(library: str, major: int) -> str:
    """Return the package on PyPI that has the library for this CUDA major."""
    if major == 12:
        return WHEELS[library].package_12
    return WHEELS[library].package_13


def install_command(library: str, major: int, at_least: Release | None = None) -> str:
    """Return the pip command that installs the library. If `at_least` is given, its major replaces `major`."""
    if at_least is None:
        return f"pip install {package(library, major)}"
    return f'pip install "{package(library, at_least[0])}>={dotted(at_least)}"'


def install_extra_command(extra: str) -> str:
    """Return the pip command that installs one of cudalink's extras, such as "cu13"."""
    return f'pip install "cudalink[{extra}]"'


def install_headers_command(release: Release) -> str:
    """Return the pip command that installs the CUDA and CCCL headers of this release."""
    parts = "cudart,cccl,nvcc" if release[0] == 12 else "cudart,cccl,crt"
    return f'pip install "cuda-toolkit[{parts}]=={dotted(release)}.*"'


# The headers of NVIDIA's other libraries, such as cuRAND.

# Each pattern of header names has its package for CUDA 13, and its package for CUDA 12.
_PACKAGES_BY_HEADER = {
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
# These folders below "nvidia" hold the compiler's own headers, which must not be taken from another major.
_COMPILER_FOLDERS = r"cu\d+|cuda_runtime|cuda_cccl|cuda_nvcc"


def package_with_header(header: str, major: int) -> str | None:
    """Return the package that has this header, such as nvidia-curand for curand_kernel.h, or None if none is known."""
    for pattern, (for_13, for_12) in _PACKAGES_BY_HEADER.items():
        if re.match(pattern, header):
            return for_12 if major == 12 else for_13
    return None


def header_folders(major: int) -> dict[str, str]:
    """Return the include folder of each installed wheel that NVRTC of this major may use, in the order of the search.

    The keys are short names that do not depend on where the wheels are installed, such as "cu13" and "cutlass". The
    folders with the major's own CUDA headers come first.
    """
    paths = include_dirs(major)
    for root in roots():
        names = sorted(name for name in os.listdir(root) if not re.fullmatch(_COMPILER_FOLDERS, name))
        paths += [os.path.join(root, name, "include") for name in names]
    named = [(os.path.basename(os.path.dirname(path)), path) for path in paths]
    named += [("cutlass", os.path.join(entry, "cutlass_library", "source", "include")) for entry in sys.path if entry]
    found: dict[str, str] = {}
    for name, path in named:
        if os.path.isdir(path):
            # Several entries of sys.path can each have a folder such as cu13, so a repeated name gets a number.
            key = f"{name} {len(found)}" if name in found else name
            found[key] = os.path.abspath(path)
    return found


def folder_with_header(header: str, major: int) -> str | None:
    """Return the include folder of the first installed wheel that has this header, or None."""
    for folder in header_folders(major).values():
        if not os.path.isabs(header) and os.path.isfile(os.path.join(folder, header)):
            return folder
    return None


# Toolkits: a conda environment, or the result of NVIDIA's own installer.

_LIBRARY_FOLDERS = ("lib64", "lib", "targets/x86_64-linux/lib", "targets/sbsa-linux/lib", "bin", "Library/bin")
_NVVM_FOLDERS = ("nvvm/lib64", "nvvm/bin", "Library/nvvm/bin")


def toolkit_roots() -> dict[str, str]:
    """Return the folders that may hold a toolkit, in order. Each key says how it was found, as in "from CUDA_HOME"."""
    named = {f"from {variable}": os.environ.get(variable) for variable in ("CONDA_PREFIX", "CUDA_PATH", "CUDA_HOME")}
    named["from the default toolkit"] = "/usr/local/cuda"
    return {found_via: root for found_via, root in named.items() if root}


def find_toolkit_library(root: str, library: str, major: int) -> str | None:
    """Return the path of the library's file in the toolkit at `root`, or None."""
    for folder in _NVVM_FOLDERS if library == "nvvm" else _LIBRARY_FOLDERS:
        path = os.path.join(root, folder, loader_name(library, major))
        if os.path.isfile(path):
            return os.path.abspath(path)
    return None


def in_conda() -> bool:
    """Return whether this interpreter belongs to a conda environment."""
    return os.path.isdir(os.path.join(sys.prefix, "conda-meta"))
