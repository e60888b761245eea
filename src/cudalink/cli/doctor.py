"""The command ``doctor``, which shows what is installed, which linker is used, what is wrong, and how to fix it.

A *part* is anything that cudalink needs or can use: the driver, the GPU, a library, a package or a folder of headers.
Each part is examined separately, so that one broken part does not hide the others.
"""

import argparse
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module, metadata
from typing import NamedTuple

from cudalink.arch import Release, dotted
from cudalink.backends import diagnostics, nvfatbin, nvrtc, nvvm
from cudalink.cache import disk
from cudalink.errors import CUDAError, InputError
from cudalink.linker import choose_linker, read_override, why_not_nvjitlink
from cudalink.pch import automatic
from cudalink.toolchain import driver, libraries, probe, toolkit, wheels


def run(arguments: argparse.Namespace) -> None:
    """Print the report, as text or as JSON."""
    with warnings.catch_warnings(action="ignore"):
        parts = examine_parts()
        choices = {"plain": _about_linker(parts, lto=False), "lto": _about_linker(parts, lto=True)}
        problems = list(find_problems(parts))
    pch = _about_pch(parts)
    if arguments.json:
        report: dict[str, object] = {key: part.as_json() for key, part in parts.items()}
        report["backends"] = {key: choice._asdict() for key, choice in choices.items()}
        report["pch"] = pch._asdict()
        report["problems"] = [problem._asdict() for problem in problems]
        print(json.dumps(report, indent=2))
        return
    for part in parts.values():
        print(_format_part(part))
    print()
    for title, choice in (("plain link", choices["plain"]), ("LTO link", choices["lto"])):
        print(f"{title:16}{choice.backend or 'none':11}{choice.why}")
    print(f"{'PCH':16}{'on' if pch.is_kept else 'off':11}{pch.why}")
    print()
    for problem in problems:
        print(f"- {problem.problem}\n  {problem.fix}")
    if not problems:
        print("No problems found.")


# Examining what is installed.


@dataclass(frozen=True)
class InstalledPart:
    """What was found out about one part. A part that is missing has neither a version nor a path.

    Attributes:
        version: The part's version. For the GPU, this is its architecture.
        path: The part's file or folder.
        found_via: How the part was found.
        name: The GPU's model.
        error: What went wrong while the part was examined.
        title: What the report calls the part.
    """

    version: str | None = None
    path: str | None = None
    found_via: str | None = None
    name: str | None = None
    error: str | None = None
    title: str = ""

    @property
    def found(self) -> bool:
        return bool(self.version or self.path)

    @property
    def release(self) -> Release | None:
        """The major and the minor of the version, or None if the version does not start with them."""
        match = re.match(r"(\d+)\.(\d+)", self.version or "")
        if match is None:
            return None
        return int(match[1]), int(match[2])

    def as_json(self) -> dict[str, object]:
        always = {"found": self.found, "version": self.version, "path": self.path, "found_via": self.found_via}
        if_set = {"name": self.name, "error": self.error}
        return {**always, **{key: value for key, value in if_set.items() if value}}


def _dotted_or_none(release: Release | None) -> str | None:
    return dotted(release) if release else None


def _examine_driver() -> InstalledPart:
    if driver.open_library() is None:
        return InstalledPart()
    return InstalledPart(_dotted_or_none(driver.version()), driver.library_file().path, "the system's loader")


def _examine_gpu() -> InstalledPart:
    device = driver.current_device()
    if device is None:
        return InstalledPart(error="the driver did not start" if driver.start_failure() else None)
    name = driver.call("cuDeviceGetName", 128, device).partition(b"\0")[0].decode()
    return InstalledPart(str(driver.device_arch()), found_via="the driver", name=name)


def _examine_library(name: str, version: Callable[[], Release | None], unknown: str | None = None) -> InstalledPart:
    """Load one of NVIDIA's libraries. `unknown` is shown as its version if the library cannot report a version."""
    library = libraries.try_load(name)
    if library is None:
        return InstalledPart()
    return InstalledPart(_dotted_or_none(version()) or unknown, library.path, library.found_via)


def _examine_package(name: str) -> InstalledPart:
    try:
        package = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return InstalledPart()
    return InstalledPart(package.version, str(package.locate_file("cuda")), "on sys.path")


def _examine_cuda_core() -> InstalledPart:
    """Find cuda-core and import it, because a cuda-core that is too new for the bindings fails at import."""
    part = _examine_package("cuda-core")
    if part.found:
        try:
            import_module("cuda.core")
        except Exception as error:
            return replace(part, error=f"{type(error).__name__}: {error}")
    return part


def _examine_headers(part: str) -> InstalledPart:
    compiler = libraries.try_load("nvrtc")
    if compiler is None:
        return InstalledPart()
    for found in toolkit.find_headers(compiler):
        if found.part == part:
            release = toolkit.release_of_headers(found.path.removesuffix(os.sep + "cccl"))
            return InstalledPart(_dotted_or_none(release), found.path, found.found_via)
    return InstalledPart()


def _examine(title: str, look: Callable[..., InstalledPart], *arguments: object) -> InstalledPart:
    """Call `look` to examine one part, and turn any exception into that part's error."""
    try:
        return replace(look(*arguments), title=title)
    except Exception as error:
        return InstalledPart(error=f"{type(error).__name__}: {error}", title=title)


def examine_parts() -> dict[str, InstalledPart]:
    """Examine every part, and return each under its key in the JSON report."""
    return {
        "driver": _examine("driver", _examine_driver),
        "gpu": _examine("GPU", _examine_gpu),
        "nvrtc": _examine("NVRTC", _examine_library, "nvrtc", nvrtc.version),
        "nvvm": _examine("libNVVM", _examine_library, "nvvm", nvvm.version),
        "nvjitlink": _examine("nvJitLink", _examine_library, "nvJitLink", probe.nvjitlink_version, "<12.3"),
        "nvfatbin": _examine("nvFatbin", _examine_library, "nvfatbin", nvfatbin.version),
        "bindings": _examine("cuda-bindings", _examine_package, "cuda-bindings"),
        "pathfinder": _examine("cuda-pathfinder", _examine_package, "cuda-pathfinder"),
        "cuda_core": _examine("cuda-core", _examine_cuda_core),
        "headers": _examine("CUDA headers", _examine_headers, "CUDA"),
        "cccl": _examine("CCCL headers", _examine_headers, "CCCL"),
        "crt": _examine("CRT headers", _examine_headers, "CRT"),
    }


# Finding what is wrong with the installed parts, and the pip or conda command that fixes it.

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


# How the report shows the choices that cudalink makes on this machine.


class _LinkerReport(NamedTuple):
    """The linker that a link would use, or None if no linker can be used, and the reason."""

    backend: str | None
    why: str


class _PchReport(NamedTuple):
    """Whether precompiled headers are kept on this machine, and the reason."""

    is_kept: bool
    why: str


def _about_linker(parts: dict[str, InstalledPart], *, lto: bool) -> _LinkerReport:
    try:
        route = choose_linker(override=read_override(), lto_requested=lto)
    except CUDAError as error:
        return _LinkerReport(None, str(error))
    except ImportError as error:
        return _LinkerReport(None, f"both linkers need cuda-bindings and cuda-pathfinder ({error})")
    if route.backend.needs_gpu and not parts["gpu"].found:
        return _LinkerReport(route.backend.kind, f"{route.reason}; with no GPU, such a link will fail")
    return _LinkerReport(route.backend.kind, route.reason)


def _about_pch(parts: dict[str, InstalledPart]) -> _PchReport:
    if obstacle := automatic.why_no_pch_is_kept(parts["nvrtc"].release):
        return _PchReport(False, f"{obstacle}, so each edit compiles its headers again")
    return _PchReport(True, "with a disk cache, heavy headers are compiled once")


def _format_part(part: InstalledPart) -> str:
    if not part.found:
        return f"{part.title:16}{'not found':11}{part.error or ''}".rstrip()
    return f"{part.title:16}{part.version or 'found':11}{part.name or part.path} ({part.found_via})"
