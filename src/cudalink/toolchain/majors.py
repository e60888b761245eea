"""Choosing between CUDA 12 and 13, on a machine that has both or whose driver can run only one."""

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


def preferred() -> int:
    """The CUDA major to take wheels from."""
    return max(wheels.MAJORS, key=_merits)


def _merits(major: int) -> _Merits:
    within = wheels.roots()
    paths = {name: wheels.find_library(name, major, within) for name in ("nvrtc", "nvJitLink", "nvvm")}
    loaded = _loaded(major)
    # libNVVM has the same name in both majors, so it is told by its path.
    nvvm = loader.already_loaded(wheels.loader_name("nvvm", major))
    return _Merits(
        libraries_loaded=len(loaded),
        compiles_for_driver=bool(paths["nvrtc"]) and driver.can_run(major),
        can_compile_and_link=all(name in loaded or paths[name] for name in ("nvrtc", "nvJitLink")),
        owns_loaded_nvvm=nvvm is not None and loader.identify(nvvm).path == paths["nvvm"],
        matches_bindings=major == wheels.bindings_major(),
        wheels_installed=sum(path is not None for path in paths.values()),
    )


def _loaded(major: int) -> list[str]:
    return [name for name in ("nvrtc", "nvJitLink") if loader.already_loaded(wheels.loader_name(name, major))]


def in_wheel(name: str) -> str | None:
    within = wheels.roots()
    found = {major: path for major in wheels.MAJORS if (path := wheels.find_library(name, major, within))}
    if len(found) > 1:
        return found[preferred()]
    return next(iter(found.values()), None)


def in_older_toolkit(name: str) -> tuple[str, str] | None:
    """An installed toolkit's library and how it was found, if the driver can run its code and not that of the wheel."""
    newest, oldest = wheels.MAJORS
    if driver.can_run(newest) or not driver.can_run(oldest) or _loaded(newest):
        return None
    nvrtc = in_wheel("nvrtc")
    if nvrtc is None or nvrtc != wheels.find_library("nvrtc", newest, wheels.roots()):
        return None
    for found_via, root in toolkits.roots().items():
        if toolkits.find_library(root, "nvrtc", oldest) and (path := toolkits.find_library(root, name, oldest)):
            return path, found_via
    return None
