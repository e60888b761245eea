"""Whether nvJitLink is usable, and its version."""

from __future__ import annotations

import functools
import sys
import threading

from cudalink.arch import Release
from cudalink.errors import warn
from cudalink.toolchain import libraries, loader, wheels

OLDEST_USABLE = (12, 3)

_lock = threading.RLock()
_answer: list[Release | None] = []


def nvjitlink_version() -> Release | None:
    """Ask the library, once per process. None, with one warning, when it is missing or older than 12.3."""
    with _lock:
        if not _answer:
            version, problem = _ask()
            _answer.append(version)
            if problem:
                file = "nvJitLink*.dll" if wheels.WINDOWS else "libnvJitLink.so*"
                warn(
                    f"{file} is {problem}, so links go to the driver, which needs a GPU and cannot do LTO. "
                    f"Fix it with: {upgrade_command()}"
                )
        return _answer[0]


def upgrade_command(major: int | None = None) -> str:
    major = major or libraries.preferred_major()
    return wheels.install_command("nvJitLink", major, OLDEST_USABLE if major == 12 else None)


def _ask() -> tuple[Release | None, str | None]:
    from cuda.bindings import nvjitlink
    from cuda.bindings._internal import nvjitlink as symbols
    from cuda.pathfinder import DynamicLibNotFoundError

    library = libraries.try_load("nvJitLink")
    too_old = f"too old (<12.3) ({library})"
    try:
        pointer = symbols._inspect_function_pointer("__nvJitLinkVersion")
    except DynamicLibNotFoundError:
        return None, "not available"
    if not pointer:
        return None, too_old
    major, minor = nvjitlink.version()
    return ((major, minor), None) if (major, minor) >= OLDEST_USABLE else (None, too_old)


def expected_nvjitlink_version() -> Release | None:
    """What `nvjitlink_version` would say, read from the library's file while that spares importing CUDA."""
    if not _answer and "cuda.bindings._internal.nvjitlink" not in sys.modules:
        library = libraries.locate("nvJitLink")
        if library and library.found_via == libraries.FROM_WHEEL and (version := _version_in_file(library)):
            return version
    return nvjitlink_version()


@functools.cache
def _version_in_file(library: libraries.Library) -> Release | None:
    # Each release adds an entry point that carries its number: __nvJitLinkCreate_12_9.
    names = loader.exported_names(library.path) or []
    tails = [name.split(b"_")[3:] for name in names if name.startswith(b"__nvJitLinkCreate_")]
    releases = [(int(t[0]), int(t[1])) for t in tails if len(t) == 2 and all(map(bytes.isdigit, t))]
    return max(releases) if releases and max(releases) >= OLDEST_USABLE else None
