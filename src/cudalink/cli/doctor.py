"""The doctor command. Each part is examined on its own, so that one broken part does not hide the rest."""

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
from cudalink.errors import CUDAError
from cudalink.linker import choose_linker, why_not_nvjitlink
from cudalink.pch import automatic
from cudalink.toolchain import driver, libraries, probe, toolkit, wheels

# What `doctor` finds installed.


@dataclass(frozen=True)
class Part:
    """`name` is a GPU's, and `error` is what went wrong in examining the part."""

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
        match = re.match(r"(\d+)\.(\d+)", self.version or "")
        if match is None:
            return None
        return int(match[1]), int(match[2])

    def as_json(self) -> dict[str, object]:
        always = {"found": self.found, "version": self.version, "path": self.path, "found_via": self.found_via}
        if_set = {"name": self.name, "error": self.error}
        return {**always, **{key: value for key, value in if_set.items() if value}}


def _shown(release: Release | None) -> str | None:
    return dotted(release) if release else None


def _driver() -> Part:
    if driver.open_library() is None:
        return Part()
    return Part(_shown(driver.version()), driver.library_file().path, "the system's loader")


def _gpu() -> Part:
    device = driver.current_device()
    if device is None:
        return Part(error="the driver did not start" if driver.start_failure() else None)
    name = driver.call("cuDeviceGetName", 128, device).partition(b"\0")[0].decode()
    return Part(str(driver.device_arch()), found_via="the driver", name=name)


def _library(name: str, version: Callable[[], Release | None], unknown: str | None = None) -> Part:
    library = libraries.try_load(name)
    if library is None:
        return Part()
    return Part(_shown(version()) or unknown, library.path, library.found_via)


def _package(name: str) -> Part:
    try:
        package = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return Part()
    return Part(package.version, str(package.locate_file("cuda")), "on sys.path")


def _cuda_core() -> Part:
    """Installed is not enough: a cuda-core that is too new for the bindings fails at import."""
    part = _package("cuda-core")
    if part.found:
        try:
            import_module("cuda.core")
        except Exception as error:
            return replace(part, error=f"{type(error).__name__}: {error}")
    return part


def _headers(part: str) -> Part:
    compiler = libraries.try_load("nvrtc")
    if compiler is None:
        return Part()
    for found in toolkit.find_headers(compiler):
        if found.part == part:
            release = toolkit.release_of_headers(found.path.removesuffix(os.sep + "cccl"))
            return Part(_shown(release), found.path, found.found_via)
    return Part()


def _examine(title: str, look: Callable[..., Part], *arguments: object) -> Part:
    try:
        return replace(look(*arguments), title=title)
    except Exception as error:
        return Part(error=f"{type(error).__name__}: {error}", title=title)


def examine_parts() -> dict[str, Part]:
    """Each part, under its key in the JSON report."""
    return {
        "driver": _examine("driver", _driver),
        "gpu": _examine("GPU", _gpu),
        "nvrtc": _examine("NVRTC", _library, "nvrtc", nvrtc.version),
        "nvvm": _examine("libNVVM", _library, "nvvm", nvvm.version),
        "nvjitlink": _examine("nvJitLink", _library, "nvJitLink", probe.nvjitlink_version, "<12.3"),
        "nvfatbin": _examine("nvFatbin", _library, "nvfatbin", nvfatbin.version),
        "bindings": _examine("cuda-bindings", _package, "cuda-bindings"),
        "pathfinder": _examine("cuda-pathfinder", _package, "cuda-pathfinder"),
        "cuda_core": _examine("cuda-core", _cuda_core),
        "headers": _examine("CUDA headers", _headers, "CUDA"),
        "cccl": _examine("CCCL headers", _headers, "CCCL"),
        "crt": _examine("CRT headers", _headers, "CRT"),
    }


# What `doctor` finds wrong with the installed parts, and how to fix it with pip or conda.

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
    driver_major = parts["driver"].release[0] if parts["driver"].release else None
    if obstacle := why_not_nvjitlink(driver_major, linker):
        yield Problem(f"nvJitLink is not used: {obstacle}.", f"Upgrade the driver, or: {_move_to(12)}")
    for compiler in (parts["nvrtc"], parts["nvvm"]):
        if compiler.release and compiler.release > linker:
            pair = f"{compiler.title} {dotted(compiler.release)} is newer than nvJitLink {dotted(linker)}"
            fix = _fix(
                diagnostics.upgrade_advice("nvJitLink", linker, compiler.release), _conda_linker(compiler.release)
            )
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
        advice = diagnostics.arch_refused("nvrtc", title, compiler, arch, nvrtc.supported_archs())
        problem = "NVRTC cannot compile for this GPU."
        if arch.number > nvrtc.supported_archs()[0]:
            problem += " With arch unset, it compiles for an older architecture that the GPU can run."
        yield Problem(problem, advice)


def _is_installed(package: str) -> bool:
    return any(metadata.distributions(name=package))


def _fix(pip_command: str, conda_packages: str, conda_action: str = "install") -> str:
    """A wheel is chosen before conda's library, so in an environment that has wheels, pip's command applies."""
    if not wheels.in_conda() or any(_is_installed(wheels.package("nvrtc", major)) for major in wheels.MAJORS):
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
    if wheels.in_conda():
        packages = " ".join(_CONDA_PACKAGES.values())
        install = f'conda install -c conda-forge {packages} {_CONDA_HEADERS} "cuda-version={major}"'
    of_13 = [*(wheel.package_13 for wheel in wheels.WHEELS.values()), *_HEADER_WHEELS_OF_13]
    if major < 13 and (strays := list(filter(_is_installed, of_13))):
        return f"pip uninstall {' '.join(strays)} && {install}"
    return install


# The doctor command. Each part is examined on its own, so that one broken part does not hide the rest.


class _Choice(NamedTuple):
    backend: str | None
    why: str


class _Pch(NamedTuple):
    is_kept: bool
    why: str


def _choose(parts: dict[str, Part], *, lto: bool) -> _Choice:
    try:
        route = choose_linker(lto_requested=lto)
    except (CUDAError, ImportError) as error:
        return _Choice(None, str(error))
    if route.backend.needs_gpu and not parts["gpu"].found:
        return _Choice(route.backend.kind, f"{route.reason}; with no GPU, such a link will fail")
    return _Choice(route.backend.kind, route.reason)


def _about_pch(parts: dict[str, Part]) -> _Pch:
    if obstacle := automatic.why_no_pch_is_kept(parts["nvrtc"].release):
        return _Pch(False, f"{obstacle}, so each edit compiles its headers again")
    return _Pch(True, "with a disk cache, heavy headers are compiled once")


def _row(part: Part) -> str:
    if not part.found:
        return f"{part.title:16}{'not found':11}{part.error or ''}".rstrip()
    return f"{part.title:16}{part.version or 'found':11}{part.name or part.path} ({part.found_via})"


def run(arguments: argparse.Namespace) -> None:
    with warnings.catch_warnings(action="ignore"):
        parts = examine_parts()
        choices = {"plain": _choose(parts, lto=False), "lto": _choose(parts, lto=True)}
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
        print(_row(part))
    print()
    for title, choice in (("plain link", choices["plain"]), ("LTO link", choices["lto"])):
        print(f"{title:16}{choice.backend or 'none':11}{choice.why}")
    print(f"{'PCH':16}{'on' if pch.is_kept else 'off':11}{pch.why}")
    print()
    for problem in problems:
        print(f"- {problem.problem}\n  {problem.fix}")
    if not problems:
        print("No problems found.")
