"""Finding the device runtime, the static library that a kernel needs to launch another kernel."""

import os

from cudalink.arch import Release, dotted
from cudalink.errors import ToolchainError
from cudalink.toolchain import headers, libraries, majors

# The library lies beside the headers of the CUDA runtime, in wheels and in toolkits.
_BESIDE_THE_HEADERS = ("lib/libcudadevrt.a", "lib64/libcudadevrt.a", "lib/x64/cudadevrt.lib", "lib/cudadevrt.lib")


def find(label: str, release: Release | None) -> str:
    """Return the path of the device runtime for code of this CUDA release. `label` names the code in errors.

    The runtime must have the same major version as the code. The newest runtime that is not newer than the code is
    preferred, because every linker that can read the code can also read that runtime.
    """
    release = release or (majors.preferred(), 0)
    folders = headers.possible_dirs()
    if nvrtc := libraries.locate("nvrtc"):
        folders += headers.dirs_beside(nvrtc)
    found: dict[Release, str] = {}
    for folder in folders:
        paths = (os.path.normpath(os.path.join(folder, "..", place)) for place in _BESIDE_THE_HEADERS)
        path = next(filter(os.path.isfile, paths), None)
        if path and (own := headers.release_of(folder)) and own[0] == release[0]:
            found.setdefault(own, path)
    if not found:
        raise ToolchainError(
            f"{label} needs the device runtime, for example because a kernel launches another kernel. But no "
            f"libcudadevrt.a of CUDA {release[0]} was found in NVIDIA's wheels or in a toolkit. "
            f"Set CUDA_HOME to a toolkit of CUDA {release[0]}, or run: "
            f'pip install "cuda-toolkit[cudart]=={dotted(release)}.*"'
        )
    return found[max((own for own in found if own <= release), default=min(found))]
