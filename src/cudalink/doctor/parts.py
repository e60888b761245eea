"""Examine each *part*: anything that cudalink needs or can use, such as the driver, a library or a folder of headers.

Each part is examined separately, so that one broken part does not hide the others.
"""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module, metadata

from cudalink.arch import Release, dotted
from cudalink.backends import nvfatbin, nvrtc, nvvm
from cudalink.toolchain import driver, libraries, probe, toolkit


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


def _try_load(name: str) -> libraries.Library | None:
    """Load a library. An install that only serves bundles has no cuda-pathfinder, and so finds no library."""
    try:
        return libraries.try_load(name)
    except ModuleNotFoundError:
        return None


def _examine_library(name: str, version: Callable[[], Release | None], unknown: str | None = None) -> InstalledPart:
    """Load one of NVIDIA's libraries. `unknown` is shown as its version if the library cannot report a version."""
    library = _try_load(name)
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
    compiler = _try_load("nvrtc")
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
