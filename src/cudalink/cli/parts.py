"""What `doctor` finds installed."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module, metadata

from cudalink.arch import Release, dotted
from cudalink.backends import nvfatbin, nvvm
from cudalink.backends.nvrtc import api as nvrtc
from cudalink.toolchain import driver, headers, libraries, probe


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
    if driver.native() is None:
        return Part()
    return Part(_shown(driver.version()), driver.identity().path, "the system's loader")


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
    for found in headers.find_headers(compiler):
        if found.part == part:
            release = headers.release_of(found.path.removesuffix(os.sep + "cccl"))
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
