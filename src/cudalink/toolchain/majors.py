"""Choosing between CUDA 12 and 13, on a machine that has both or whose driver can run only one."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from cudalink.toolchain import driver, loader, toolkits, wheels


class _Merits(NamedTuple):
    """What speaks for a CUDA major, the weightiest first."""

    libraries_loaded: int
    compiles_for_driver: bool
    can_compile_and_link: bool
    owns_loaded_nvvm: bool
    matches_bindings: bool
    wheels_installed: int


class ToolkitFile(NamedTuple):
    path: str
    found_via: str


def preferred(nvvm: ctypes.CDLL | None) -> int:
    """`nvvm` is the libNVVM that is loaded, if any. It has the same name in both majors, so it is told by its path."""
    return max(wheels.MAJORS, key=lambda major: _merits(major, nvvm))


def _merits(major: int, nvvm: ctypes.CDLL | None) -> _Merits:
    within = wheels.roots()
    paths = {name: wheels.find_library(name, major, within) for name in ("nvrtc", "nvJitLink", "nvvm")}
    loaded = [name for name in ("nvrtc", "nvJitLink") if loader.already_loaded(wheels.loader_name(name, major))]
    return _Merits(
        libraries_loaded=len(loaded),
        compiles_for_driver=bool(paths["nvrtc"]) and driver.can_run(major),
        can_compile_and_link=all(name in loaded or paths[name] for name in ("nvrtc", "nvJitLink")),
        owns_loaded_nvvm=nvvm is not None and loader.identify(nvvm).path == paths["nvvm"],
        matches_bindings=major == wheels.bindings_major(),
        wheels_installed=sum(path is not None for path in paths.values()),
    )


def in_older_toolkit(name: str, nvrtc_wheel: str | None) -> ToolkitFile | None:
    """The library of an installed toolkit, if the driver can run its code and not that of the wheel of NVRTC."""
    newest = max(wheels.MAJORS)
    oldest = min(wheels.MAJORS)
    if nvrtc_wheel is None or nvrtc_wheel != wheels.find_library("nvrtc", newest, wheels.roots()):
        return None
    if not driver.can_run(oldest):
        return None
    if any(loader.already_loaded(wheels.loader_name(library, newest)) for library in ("nvrtc", "nvJitLink")):
        return None
    for found_via, root in toolkits.roots().items():
        if path := toolkits.find_library(root, name, oldest):
            return ToolkitFile(path, found_via)
    return None
