"""The doctor command. Each part is examined on its own, so that one broken part does not hide the rest."""

from __future__ import annotations

import argparse
import json
import os
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

from cudalink.arch import Release, dotted
from cudalink.backends import nvfatbin, nvrtc, nvvm
from cudalink.checks import remedies
from cudalink.linker import Linker, choose_backend, nvjitlink_remedy, why_not_nvjitlink
from cudalink.toolchain import driver, headers, libraries, probe, wheels

Part = dict[str, Any]
Report = dict[str, Any]


def _part(version: object = None, path: str | None = None, found_via: str | None = None) -> Part:
    shown = dotted(version) if isinstance(version, tuple) else version
    return {"found": bool(version or path), "version": shown, "path": path, "found_via": found_via}


def _driver() -> Part:
    return _part(driver.version(), driver.identity()[0], "the system's loader") if driver.version() else _part()


def _gpu() -> Part:
    device = driver.current_device()
    if device is None:
        return _part()
    name = driver.call("cuDeviceGetName", 128, device).partition(b"\0")[0].decode()
    return _part(str(driver.device_arch()), None, "the driver") | {"name": name}


def _library(name: str, version: Callable[[], Release | None]) -> Part:
    library = libraries.try_load(name)
    return _part(version(), library.path, library.found_via) if library else _part()


def _package(name: str) -> Part:
    try:
        package = metadata.distribution(name)
    except metadata.PackageNotFoundError:
        return _part()
    return _part(package.version, str(package.locate_file("cuda")), "on sys.path")


def _headers(part: str) -> Part:
    compiler = libraries.try_load("nvrtc")
    for found in headers.find_headers(compiler) if compiler else ():
        if found.part == part:
            return _part(headers.release_of(found.path.removesuffix(os.sep + "cccl")), found.path, found.found_via)
    return _part()


# key: (title, how to examine it)
_PARTS: dict[str, tuple[str, Callable[[], Part]]] = {
    "driver": ("driver", _driver),
    "gpu": ("GPU", _gpu),
    "nvrtc": ("NVRTC", lambda: _library("nvrtc", nvrtc.version)),
    "nvvm": ("libNVVM", lambda: _library("nvvm", nvvm.version)),
    "nvjitlink": ("nvJitLink", lambda: _library("nvJitLink", probe.nvjitlink_version)),
    "nvfatbin": ("nvFatbin", lambda: _library("nvfatbin", nvfatbin.version)),
    "bindings": ("cuda-bindings", lambda: _package("cuda-bindings")),
    "pathfinder": ("cuda-pathfinder", lambda: _package("cuda-pathfinder")),
    "cuda_core": ("cuda-core", lambda: _package("cuda-core")),
    "headers": ("CUDA headers", lambda: _headers("CUDA")),
    "cccl": ("CCCL headers", lambda: _headers("CCCL")),
}


def _release(part: Part) -> Release | None:
    major, _, rest = str(part["version"]).partition(".")
    minor = rest.partition(".")[0]
    return (int(major), int(minor)) if major.isdigit() and minor.isdigit() else None


def _backends(report: Report) -> dict[str, dict[str, str | None]]:
    installed, linker = _release(report["driver"]), _release(report["nvjitlink"])
    major, forced = installed[0] if installed else None, os.environ.get("CUDALINK_BACKEND")
    why = why_not_nvjitlink(major, linker)
    try:
        plain = str(Linker.which_backend() if forced else choose_backend(major, linker, False, False))
    except ValueError as error:
        return {kind: {"backend": None, "why": str(error)} for kind in ("plain", "lto")}
    why = (
        f"CUDALINK_BACKEND={forced}"
        if forced
        else why or "nvJitLink is 12.3 or newer, and no older driver is in its way"
    )
    if plain == "nvJitLink":
        usable = {"backend": plain if linker else None, "why": why if linker else f"{why}, but it is not usable"}
        return {"plain": usable, "lto": usable}
    works = report["gpu"]["found"]
    return {
        "plain": {"backend": plain, "why": why if works else f"{why}; with no GPU, such a link will fail"},
        "lto": {"backend": None, "why": f"the driver's linker cannot do LTO, and {why}"},
    }


def _problems(report: Report) -> Iterator[tuple[str, str]]:
    installed, compiler, linker, bindings = (_release(report[k]) for k in ("driver", "nvrtc", "nvjitlink", "bindings"))
    major = min(libraries.preferred_major(), max(12, installed[0]) if installed else 99)
    extra = f'pip install "cudalink[cu{major}]"'
    for key, command in {
        "bindings": f'pip install "cuda-bindings=={major}.*"',
        "pathfinder": "pip install cuda-pathfinder",
        "nvrtc": wheels.install_command("nvrtc", major),
        "nvvm": wheels.install_command("nvvm", major),
        "nvfatbin": wheels.install_command("nvfatbin", major),
        "headers": extra,
        "cccl": extra,
    }.items():
        if "error" in report[key]:
            yield f"{_PARTS[key][0]} is broken: {report[key]['error']}", f"{command} --force-reinstall"
        elif not report[key]["found"]:
            yield f"{_PARTS[key][0]} not found.", command
    if linker is None:
        yield (
            "No nvJitLink of 12.3 or newer, so there is no LTO, and no linking without a GPU.",
            probe.upgrade_command(),
        )
    elif obstacle := why_not_nvjitlink(installed and installed[0], linker):
        yield f"nvJitLink is not used: {obstacle}.", nvjitlink_remedy(installed and installed[0], linker)
    for key in ("nvrtc", "nvvm"):
        if linker and (release := _release(report[key])) and release > linker:
            pair = f"{_PARTS[key][0]} {dotted(release)} is newer than nvJitLink {dotted(linker)}"
            yield f"{pair}, which cannot link its output.", remedies.upgrade("nvJitLink", linker, release)
    if compiler and installed and installed < compiler:
        what = "nothing that it compiles can run" if installed[0] < compiler[0] else "its PTX has to be assembled first"
        match = f'pip install "cuda-toolkit[nvrtc,nvjitlink]=={dotted(installed)}.*"'
        yield (
            f"The driver (CUDA {dotted(installed)}) is older than NVRTC {dotted(compiler)}: {what}.",
            f"Upgrade the driver, or: {extra if installed[0] < compiler[0] else match}",
        )
    if compiler and bindings and bindings[0] != compiler[0]:
        yield f"cuda-bindings {dotted(bindings)} and NVRTC {dotted(compiler)} are of different majors.", extra
    if (
        compiler
        and (arch := report["gpu"]["found"] and driver.device_arch())
        and arch.number not in nvrtc.supported_archs()
    ):
        advice = remedies.arch_refused("nvrtc", f"NVRTC {dotted(compiler)}", compiler, arch, nvrtc.supported_archs())
        yield "NVRTC cannot compile for this GPU.", advice
    if report["gpu"]["found"] and not report["cuda_core"]["found"]:
        yield "cuda-core not found, so get_kernel() cannot load code.", 'pip install "cudalink[launch]"'


def examine() -> Report:
    report: Report = {}
    with warnings.catch_warnings(action="ignore"):
        for key, (_, look) in _PARTS.items():
            try:
                report[key] = look()
            except Exception as error:
                report[key] = _part() | {"error": f"{type(error).__name__}: {error}"}
        if report["nvjitlink"]["found"] and not report["nvjitlink"]["version"]:
            report["nvjitlink"]["version"] = "<12.3"
        report["backends"] = _backends(report)
    report["problems"] = [{"problem": problem, "fix": fix} for problem, fix in _problems(report)]
    return report


def run(arguments: argparse.Namespace) -> None:
    report = examine()
    if arguments.json:
        print(json.dumps(report, indent=2))
        return
    for key, (title, _) in _PARTS.items():
        part = report[key]
        where = f"{part.get('name') or part['path']} ({part['found_via']})" if part["found"] else part.get("error", "")
        print(f"{title:16}{(part['version'] or 'found') if part['found'] else 'not found':11}{where}".rstrip())
    print()
    for key, title in (("plain", "plain link"), ("lto", "LTO link")):
        print(f"{title:16}{report['backends'][key]['backend'] or 'none':11}{report['backends'][key]['why']}")
    print()
    for entry in report["problems"]:
        print(f"- {entry['problem']}\n  {entry['fix']}")
    if not report["problems"]:
        print("No problems found.")
