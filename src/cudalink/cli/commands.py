"""The commands that `doctor` recommends: conda's in a conda environment, and pip's elsewhere."""

from __future__ import annotations

from importlib import metadata

from cudalink.arch import Release, dotted
from cudalink.backends import remedies
from cudalink.toolchain import probe, toolkits, wheels

_CONDA = "conda install -c conda-forge"
_CONDA_PACKAGES = {
    "bindings": "cuda-bindings",
    "pathfinder": "cuda-pathfinder",
    "nvrtc": "cuda-nvrtc",
    "nvJitLink": "libnvjitlink",
    "nvvm": "cuda-nvvm-impl",
    "nvfatbin": "libnvfatbin",
}
_CONDA_HEADERS = "cuda-cudart-dev cuda-cccl cuda-crt"
_WHEELS_OF_13 = (
    "nvidia-cuda-nvrtc",
    "nvidia-nvjitlink",
    "nvidia-nvvm",
    "nvidia-nvfatbin",
    "nvidia-cuda-runtime",
    "nvidia-cuda-cccl",
    "nvidia-cuda-crt",
)


def is_installed(package: str) -> bool:
    try:
        metadata.distribution(package)
    except metadata.PackageNotFoundError:
        return False
    return True


def _conda_has_cuda() -> bool:
    """A wheel is chosen before conda's library, so in an environment that has wheels, pip's commands apply."""
    return toolkits.in_conda() and not any(is_installed(wheels.package("nvrtc", major)) for major in wheels.MAJORS)


def install(part: str, major: int) -> str:
    if _conda_has_cuda():
        return f'{_CONDA} {_CONDA_PACKAGES[part]} "cuda-version={major}"'
    if part == "bindings":
        return f'pip install "cuda-bindings=={major}.*"'
    if part == "pathfinder":
        return "pip install cuda-pathfinder"
    return wheels.install_command(part, major)


def install_headers(release: Release) -> str:
    if _conda_has_cuda():
        return f'{_CONDA} {_CONDA_HEADERS} "cuda-version={dotted(release)}"'
    return wheels.install_headers_command(release)


def install_launch() -> str:
    if _conda_has_cuda():
        return f"{_CONDA} cuda-core"
    return 'pip install "cudalink[launch]"'


def mend_cuda_core(bindings: Release | None) -> str:
    if _conda_has_cuda():
        return "conda update -c conda-forge cuda-core cuda-bindings"
    major = bindings[0] if bindings else max(wheels.MAJORS)
    return f'pip install -U "cuda-bindings=={major}.*", or if another package pins those: pip install "cuda-core<1.3"'


def upgrade_linker(installed: Release | None, needed: Release) -> str:
    if _conda_has_cuda():
        return f'{_CONDA} "{_CONDA_PACKAGES["nvJitLink"]}>={dotted(needed)}"'
    if installed is None:
        return probe.upgrade_command()
    return remedies.upgrade("nvJitLink", installed, needed)


def pin(release: Release) -> str:
    if _conda_has_cuda():
        return f'{_CONDA} "cuda-version={dotted(release)}"'
    return f'pip install "cuda-toolkit[nvrtc,nvjitlink]=={dotted(release)}.*"'


def move_to(major: int) -> str:
    """Remove the wheels of a newer major, which pip would leave behind, and install this one."""
    steps = []
    if major < 13 and (strays := list(filter(is_installed, _WHEELS_OF_13))):
        steps.append(f"pip uninstall {' '.join(strays)}")
    if toolkits.in_conda():
        packages = " ".join(_CONDA_PACKAGES.values())
        steps.append(f'{_CONDA} {packages} {_CONDA_HEADERS} "cuda-version={major}"')
    else:
        steps.append(f'pip install "cudalink[cu{major}]"')
    return " && ".join(steps)
