"""Find what is wrong with the installed parts, and the pip or conda command that fixes it."""

import os
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from cudalink.arch import Release, dotted
from cudalink.backends import diagnostics, nvrtc
from cudalink.cache import disk
from cudalink.doctor.parts import InstalledPart
from cudalink.errors import InputError
from cudalink.linker import read_override, why_not_nvjitlink
from cudalink.toolchain import driver, libraries, probe, wheels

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
    """Something that is wrong with the installation, and the command or the advice that fixes it."""

    problem: str
    fix: str


def find_problems(parts: dict[str, InstalledPart]) -> Iterator[Problem]:
    """Yield each problem of this installation."""
    # The fixes install the CUDA major that is in use, unless the driver is too old for that major.
    major = libraries.preferred_major()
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
    try:
        read_override()
    except InputError as error:
        yield Problem("CUDALINK_BACKEND has a wrong value, so every link that names no backend fails.", str(error))


def _cache_problems() -> Iterator[Problem]:
    folder = os.environ.get("CUDALINK_CACHE_DIR")
    if not folder:
        return
    if disk.is_url(folder):
        yield Problem("CUDALINK_CACHE_DIR holds a URL, so every build fails.", "Put the URL in CUDALINK_CACHE_URL.")
    elif fault := disk.why_unsafe(disk.absolute_path(folder), shared=disk.is_shared_by_default()):
        yield Problem("The cache in CUDALINK_CACHE_DIR is not used.", f"The reason: {fault}.")


def _missing_parts(parts: dict[str, InstalledPart], major: int) -> Iterator[Problem]:
    for key in ("bindings", "pathfinder", "nvrtc", "nvvm", "nvfatbin"):
        part = parts[key]
        command = _install_command(key, major)
        if part.error:
            yield Problem(f"{part.title} is broken: {part.error}", f"{command} --force-reinstall")
        elif not part.found:
            yield Problem(f"{part.title} not found.", command)


def _header_problems(parts: dict[str, InstalledPart]) -> Iterator[Problem]:
    """Yield a problem for each set of headers that is missing, or is from another release than NVRTC."""
    compiler = parts["nvrtc"].release
    if compiler is None:
        return
    fix = _pip_or_conda(wheels.install_headers_command(compiler), f'{_CONDA_HEADERS} "cuda-version={dotted(compiler)}"')
    for part in (parts["headers"], parts["cccl"], parts["crt"]):
        if not part.found:
            yield Problem(f"{part.title} not found. {part.error or ''}".rstrip(), fix)
        elif part.release and part.release != compiler:
            yield Problem(f"The {part.title} are from CUDA {part.version}, but NVRTC is {dotted(compiler)}.", fix)


def _neighbour_problems(parts: dict[str, InstalledPart]) -> Iterator[Problem]:
    """Yield the problems with packages that are used beside cudalink: cuda-core and CuPy."""
    core = parts["cuda_core"]
    if core.error:
        problem = f"cuda-core {core.version} cannot be imported, so get_kernel() cannot load code: {core.error}"
        bindings = parts["bindings"].release
        major = bindings[0] if bindings else max(wheels.MAJORS)
        upgrade = f'pip install -U "cuda-bindings=={major}.*"'
        pip = f'{upgrade}, or if another package pins those: pip install "cuda-core<1.3"'
        yield Problem(problem, _pip_or_conda(pip, "cuda-core cuda-bindings", "update"))
    elif parts["gpu"].found and not core.found:
        fix = _pip_or_conda(wheels.install_extra_command("launch"), "cuda-core")
        yield Problem("cuda-core not found, so get_kernel() cannot load code.", fix)
    if _is_installed("cupy-cuda12x") and _is_installed(wheels.package("nvrtc", 13)):
        problem = "CuPy for CUDA 12 is installed beside the wheel of NVRTC 13, which it may load in place of its own."
        yield Problem(problem, _switch_major_command(12))


def _linker_problems(parts: dict[str, InstalledPart]) -> Iterator[Problem]:
    """Yield a problem if nvJitLink is missing, too new for the driver, or too old for a compiler."""
    linker = parts["nvjitlink"].release
    if linker is None:
        problem = "No nvJitLink of 12.3 or newer, so there is no LTO, and no linking without a GPU."
        yield Problem(problem, _pip_or_conda(probe.upgrade_command(), _conda_nvjitlink(probe.OLDEST_USABLE)))
        return
    driver_major = parts["driver"].release[0] if parts["driver"].release else None
    if obstacle := why_not_nvjitlink(driver_major, linker):
        yield Problem(f"nvJitLink is not used: {obstacle}.", f"Upgrade the driver, or: {_switch_major_command(12)}")
    for compiler in (parts["nvrtc"], parts["nvvm"]):
        if compiler.release and compiler.release > linker:
            pair = f"{compiler.title} {dotted(compiler.release)} is newer than nvJitLink {dotted(linker)}"
            fix = _pip_or_conda(
                diagnostics.upgrade_advice("nvJitLink", linker, compiler.release), _conda_nvjitlink(compiler.release)
            )
            yield Problem(f"{pair}, which cannot link its output.", fix)


def _compiler_problems(parts: dict[str, InstalledPart], major: int) -> Iterator[Problem]:
    """Yield a problem if NVRTC does not suit the driver, the bindings or the GPU."""
    compiler = parts["nvrtc"].release
    if compiler is None:
        return
    title = f"NVRTC {dotted(compiler)}"
    installed = parts["driver"].release
    if installed and installed < compiler:
        older = f"The driver (CUDA {dotted(installed)}) is older than {title}"
        if installed[0] < compiler[0]:
            yield Problem(
                f"{older}: nothing that it compiles can run.", f"Upgrade the driver, or: {_switch_major_command(major)}"
            )
        else:
            pip = f'pip install "cuda-toolkit[nvrtc,nvjitlink]=={dotted(installed)}.*"'
            matching = _pip_or_conda(pip, f'"cuda-version={dotted(installed)}"')
            yield Problem(f"{older}: its PTX has to be assembled first.", f"Upgrade the driver, or: {matching}")
    bindings = parts["bindings"].release
    if bindings and bindings[0] != compiler[0]:
        yield Problem(
            f"cuda-bindings {dotted(bindings)} and {title} are of different majors.",
            _install_command("bindings", compiler[0]),
        )
    arch = driver.device_arch() if parts["gpu"].found else None
    if arch and arch.number not in nvrtc.supported_archs():
        advice = diagnostics.arch_refused("nvrtc", title, compiler, arch, nvrtc.supported_archs())
        problem = "NVRTC cannot compile for this GPU."
        if arch.number > nvrtc.supported_archs()[0]:
            problem += " With arch unset, it compiles for an older architecture that the GPU can run."
        yield Problem(problem, advice)


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))


def _pip_or_conda(pip_command: str, conda_packages: str, conda_action: str = "install") -> str:
    """Return the command that suits this environment.

    A conda environment that has NVRTC's wheel gets pip's command, because a wheel is loaded before conda's library.
    """
    if not wheels.in_conda() or any(_is_installed(wheels.package("nvrtc", major)) for major in wheels.MAJORS):
        return pip_command
    return f"conda {conda_action} -c conda-forge {conda_packages}"


def _conda_nvjitlink(at_least: Release) -> str:
    return f'"{_CONDA_PACKAGES["nvJitLink"]}>={dotted(at_least)}"'


def _install_command(part: str, major: int) -> str:
    others = {"bindings": f'pip install "cuda-bindings=={major}.*"', "pathfinder": "pip install cuda-pathfinder"}
    pip = others.get(part) or wheels.install_command(part, major)
    return _pip_or_conda(pip, f'{_CONDA_PACKAGES[part]} "cuda-version={major}"')


def _switch_major_command(major: int) -> str:
    """Return the command that installs this CUDA major, and first removes the wheels of a newer major."""
    install = wheels.install_extra_command(f"cu{major}")
    if wheels.in_conda():
        packages = " ".join(_CONDA_PACKAGES.values())
        install = f'conda install -c conda-forge {packages} {_CONDA_HEADERS} "cuda-version={major}"'
    of_13 = [*(wheel.package_13 for wheel in wheels.WHEELS.values()), *_HEADER_WHEELS_OF_13]
    if major < 13 and (strays := list(filter(_is_installed, of_13))):
        return f"pip uninstall {' '.join(strays)} && {install}"
    return install
