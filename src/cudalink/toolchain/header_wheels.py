"""The headers that come in NVIDIA's other wheels, such as cuRAND's."""

import os
import re
import sys

from cudalink.toolchain import wheels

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
    paths = wheels.include_dirs(major)
    for root in wheels.roots():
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
