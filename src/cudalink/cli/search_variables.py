"""CPATH and CPLUS_INCLUDE_PATH: the header folders that nvcc gets from the environment, through its host compiler."""

import os

from cudalink.toolchain import headers, libraries

_SIGNS_OF_A_LIBRARY = (("features.h", "stdio.h"), ("cstdint", "iostream"))


def folders_in(variable: str) -> list[str]:
    """Return the folders to search for this variable, in the order in which nvcc would search them."""
    value = os.environ.get(variable)
    if not value:
        return []
    # An empty entry stands for the working directory.
    listed = [folder or os.curdir for folder in value.split(os.pathsep)]
    folders = [folder for folder in listed if os.path.isdir(folder) and not _has_a_standard_library(folder)]
    return [*_toolkit_folders_hidden_by(folders), *folders]


def _has_a_standard_library(folder: str) -> bool:
    """Detect the host's C or C++ library, as in /usr/include. Its headers would hide cudalink's standard headers."""
    return any(all(os.path.isfile(os.path.join(folder, name)) for name in signs) for signs in _SIGNS_OF_A_LIBRARY)


def _toolkit_folders_hidden_by(folders: list[str]) -> list[str]:
    """Return the toolkit's folders that have to be searched first, because these folders have some of the same names.

    On a cluster, CPATH often has the headers of another CUDA release. nvcc searches its own headers before those,
    except that it searches the folder "cccl" last.
    """
    if not folders or libraries.locate("nvrtc") is None:
        return []
    return [
        toolkit
        for toolkit in headers.toolkit_dirs()
        if os.path.basename(toolkit) != "cccl"
        and any(os.path.exists(os.path.join(folder, name)) for name in os.listdir(toolkit) for folder in folders)
    ]
