"""What `doctor` finds wrong with the installed parts, and how to fix it with pip or conda."""

import os
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from cudalink.arch import Release, dotted
from cudalink.backends import remedies
from cudalink.backends.nvrtc import api as nvrtc
from cudalink.cache.stores import disk
from cudalink.cli.parts import Part
from cudalink.plans import Linkers
from cudalink.plans.route import why_not_nvjitlink
from cudalink.toolchain import driver, majors, probe, toolkits, wheels

_CONDA_PACKAGES = {
    "bindings": "cuda-bindings",
    "pathfinder": "cuda-pathfinder",
    "nvrtc": "cuda-nvrtc",
    "nvJitLink": "libnvjitlink",
    "nvvm": "cuda-nvvm-impl",
    "nvfatbin": "libnvfatbin",
}
_CONDA_HEADERS = "cuda-cudart-dev cuda-cccl cuda-crt"
_HEADER_WHEELS_OF_13 = ("nvidia-cuda-runtime", "nvidia-cuda-cccl", "nvidia-cuda-crt")


class Problem(NamedTuple):
    problem: str
    fix: str


def find_problems(parts: dict[str, Part]) -> Iterator[Problem]:
    major = majors.preferred()
    if installed := parts["driver"].release:
        major = min(major, max(12, installed[0]))
    if failure := driver.start_failure():
        yield Problem(*failure)
    yield from _missing_parts(parts, major)
    yield from _linker_problems(parts)
    yield from _compiler_problems(parts, major)
    yield from _header_problems(parts)
    yield from _neighbour_problems(parts)
    yield from _cache_problems()


def _cache_problems() -> Iterator[Problem]:
    folder = os.environ.get("CUDALINK_CACHE_DIR")
    if not folder:
        return
    if disk.is_url(folder):
        yield Problem("CUDALINK_CACHE_DIR holds a URL, so every build fails.", "Put the URL in CUDALINK_CACHE_URL.")
    elif fault := disk.why_unsafe(disk.absolute_path(folder), shared=disk.is_shared_by_default()):
        yield Problem("The cache in CUDALINK_CACHE_DIR is not used.", f"The reason: {fault}.")


def _missing_parts(parts: dict[str, Part], major: int) -> Iterator[Problem]:
    for key in ("bindings", "pathfinder", "nvrtc", "nvvm", "nvfatbin"):
        part = parts[key]
        command = _install(key, major)
        if part.error:
            yield Problem(f"{part.title} is broken: {part.error}", f"{command} --force-reinstall")
        elif not part.found:
            yield Problem(f"{part.title} not found.", command)


def _header_problems(parts: dict[str, Part]) -> Iterator[Problem]:
    compiler = parts["nvrtc"].release
    if compiler is None:
        return
    fix = _fix(wheels.install_headers_command(compiler), f'{_CONDA_HEADERS} "cuda-version={dotted(compiler)}"')
    for part in (parts["headers"], parts["cccl"], parts["crt"]):
        if not part.found:
            yield Problem(f"{part.title} not found. {part.error or ''}".rstrip(), fix)
        elif part.release and part.release != compiler:
            yield Problem(f"The {part.title} are from CUDA {part.version}, but NVRTC is {dotted(compiler)}.", fix)


def _neighbour_problems(parts: dict[str, Part]) -> Iterator[Problem]:
    core = parts["cuda_core"]
    if core.error:
        problem = f"cuda-core {core.version} cannot be imported, so get_kernel() cannot load code: {core.error}"
        bindings = parts["bindings"].release
        major = bindings[0] if bindings else max(wheels.MAJORS)
        upgrade = f'pip install -U "cuda-bindings=={major}.*"'
        pip = f'{upgrade}, or if another package pins those: pip install "cuda-core<1.3"'
        yield Problem(problem, _fix(pip, "cuda-core cuda-bindings", "update"))
    elif parts["gpu"].found and not core.found:
        fix = _fix(wheels.install_extra_command("launch"), "cuda-core")
        yield Problem("cuda-core not found, so get_kernel() cannot load code.", fix)
    if _is_installed("cupy-cuda12x") and _is_installed(wheels.package("nvrtc", 13)):
        problem = "CuPy for CUDA 12 is installed beside the wheel of NVRTC 13, which it may load in place of its own."
        yield Problem(problem, _move_to(12))


def _linker_problems(parts: dict[str, Part]) -> Iterator[Problem]:
    linker = parts["nvjitlink"].release
    if linker is None:
        problem = "No nvJitLink of 12.3 or newer, so there is no LTO, and no linking without a GPU."
        yield Problem(problem, _fix(probe.upgrade_command(), _conda_linker(probe.OLDEST_USABLE)))
        return
    driver_major = Linkers(linker, parts["driver"].release).driver_major
    if obstacle := why_not_nvjitlink(driver_major, linker):
        yield Problem(f"nvJitLink is not used: {obstacle}.", f"Upgrade the driver, or: {_move_to(12)}")
    for compiler in (parts["nvrtc"], parts["nvvm"]):
        if compiler.release and compiler.release > linker:
            pair = f"{compiler.title} {dotted(compiler.release)} is newer than nvJitLink {dotted(linker)}"
            fix = _fix(remedies.upgrade("nvJitLink", linker, compiler.release), _conda_linker(compiler.release))
            yield Problem(f"{pair}, which cannot link its output.", fix)


def _compiler_problems(parts: dict[str, Part], major: int) -> Iterator[Problem]:
    compiler = parts["nvrtc"].release
    if compiler is None:
        return
    title = f"NVRTC {dotted(compiler)}"
    installed = parts["driver"].release
    if installed and installed < compiler:
        older = f"The driver (CUDA {dotted(installed)}) is older than {title}"
        if installed[0] < compiler[0]:
            yield Problem(f"{older}: nothing that it compiles can run.", f"Upgrade the driver, or: {_move_to(major)}")
        else:
            pip = f'pip install "cuda-toolkit[nvrtc,nvjitlink]=={dotted(installed)}.*"'
            matching = _fix(pip, f'"cuda-version={dotted(installed)}"')
            yield Problem(f"{older}: its PTX has to be assembled first.", f"Upgrade the driver, or: {matching}")
    bindings = parts["bindings"].release
    if bindings and bindings[0] != compiler[0]:
        yield Problem(
            f"cuda-bindings {dotted(bindings)} and {title} are of different majors.",
            _install("bindings", compiler[0]),
        )
    arch = driver.device_arch() if parts["gpu"].found else None
    if arch and arch.number not in nvrtc.supported_archs():
        advice = remedies.arch_refused("nvrtc", title, compiler, arch, nvrtc.supported_archs())
        problem = "NVRTC cannot compile for this GPU."
        if arch.number > nvrtc.supported_archs()[0]:
            problem += " With arch unset, it compiles for an older architecture that the GPU can run."
        yield Problem(problem, advice)


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))


def _fix(pip_command: str, conda_packages: str, conda_action: str = "install") -> str:
    """A wheel is chosen before conda's library, so in an environment that has wheels, pip's command applies."""
    if not toolkits.in_conda() or any(_is_installed(wheels.package("nvrtc", major)) for major in wheels.MAJORS):
        return pip_command
    return f"conda {conda_action} -c conda-forge {conda_packages}"


def _conda_linker(at_least: Release) -> str:
    return f'"{_CONDA_PACKAGES["nvJitLink"]}>={dotted(at_least)}"'


def _install(part: str, major: int) -> str:
    others = {"bindings": f'pip install "cuda-bindings=={major}.*"', "pathfinder": "pip install cuda-pathfinder"}
    pip = others.get(part) or wheels.install_command(part, major)
    return _fix(pip, f'{_CONDA_PACKAGES[part]} "cuda-version={major}"')


def _move_to(major: int) -> str:
    """Remove the wheels of a newer major, which pip would leave behind, and install this one."""
    install = wheels.install_extra_command(f"cu{major}")
    if toolkits.in_conda():
        packages = " ".join(_CONDA_PACKAGES.values())
        install = f'conda install -c conda-forge {packages} {_CONDA_HEADERS} "cuda-version={major}"'
    of_13 = [*(wheel.package_13 for wheel in wheels.WHEELS.values()), *_HEADER_WHEELS_OF_13]
    if major < 13 and (strays := list(filter(_is_installed, of_13))):
        return f"pip uninstall {' '.join(strays)} && {install}"
    return install
