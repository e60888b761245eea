"""CUDA installations that are not wheels: a conda environment, or NVIDIA's own installer."""

import os
import sys

from cudalink.toolchain import wheels

_LIBRARY_FOLDERS = ("lib64", "lib", "targets/x86_64-linux/lib", "targets/sbsa-linux/lib", "bin", "Library/bin")
_NVVM_FOLDERS = ("nvvm/lib64", "nvvm/bin", "Library/nvvm/bin")


def roots() -> dict[str, str]:
    """The folders to look in, in order, each under the words that say how it was found."""
    named = {f"from {variable}": os.environ.get(variable) for variable in ("CONDA_PREFIX", "CUDA_PATH", "CUDA_HOME")}
    named["from the default toolkit"] = "/usr/local/cuda"
    return {found_via: root for found_via, root in named.items() if root}


def find_library(root: str, library: str, major: int) -> str | None:
    """A library's file within one installation."""
    for folder in _NVVM_FOLDERS if library == "nvvm" else _LIBRARY_FOLDERS:
        path = os.path.join(root, folder, wheels.loader_name(library, major))
        if os.path.isfile(path):
            return os.path.abspath(path)
    return None


def in_conda() -> bool:
    """Whether this interpreter belongs to a conda environment."""
    return os.path.isdir(os.path.join(sys.prefix, "conda-meta"))
