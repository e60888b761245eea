"""Whether nvJitLink is usable, and its version."""

import functools
import re
import sys
import threading
from typing import NamedTuple

from cudalink.arch import Release
from cudalink.errors import warn
from cudalink.toolchain import libraries, loader, wheels

OLDEST_USABLE = (12, 3)
# Each release adds an entry point that carries its number, such as __nvJitLinkCreate_12_9.
_NUMBERED_ENTRY_POINT = rb"(?m)^__nvJitLinkCreate_(\d+)_(\d+)$"


class _Answer(NamedTuple):
    version: Release | None
    problem: str | None = None


_lock = threading.RLock()
_answer: _Answer | None = None


def nvjitlink_version() -> Release | None:
    """Ask the library, once per process. None, with one warning, when it is missing or older than 12.3."""
    global _answer
    with _lock:
        version, problem = _answer or _ask()
        _answer = _Answer(version)
        if problem:
            file = "nvJitLink*.dll" if wheels.WINDOWS else "libnvJitLink.so*"
            warn(
                f"{file} is {problem}, so links go to the driver, which needs a GPU and cannot do LTO. "
                f"Fix it with: {upgrade_command()}"
            )
        return version


def quiet_nvjitlink_version() -> Release | None:
    """The same with no warning, for a process that may need no linker. It loads nothing that comes from a wheel."""
    global _answer
    try:
        if expected := expected_nvjitlink_version():
            return expected
        with _lock:
            _answer = _answer or _ask()
            return _answer.version
    except ImportError:
        return None


def upgrade_command(major: int | None = None) -> str:
    major = major or libraries.preferred()
    if major == 12:
        return wheels.install_command("nvJitLink", major, OLDEST_USABLE)
    return wheels.install_command("nvJitLink", major)


def _ask() -> _Answer:
    from cuda.bindings import nvjitlink
    from cuda.bindings._internal import nvjitlink as symbols
    from cuda.pathfinder import DynamicLibNotFoundError

    library = libraries.try_load("nvJitLink")
    try:
        pointer = symbols._inspect_function_pointer("__nvJitLinkVersion")
    except DynamicLibNotFoundError:
        return _Answer(None, "not available")
    # Before 12.3 the library has no such function, and calling it would raise.
    if pointer:
        major, minor = nvjitlink.version()
        if (major, minor) >= OLDEST_USABLE:
            return _Answer((major, minor))
    return _Answer(None, f"too old (<12.3) ({library})")


def expected_nvjitlink_version() -> Release | None:
    """What the probe is expected to say, read from a wheel's file. No link runs on that word alone.

    None means that the probe has to be asked, or that asking it imports nothing new.
    """
    if "cuda.bindings._internal.nvjitlink" in sys.modules:
        return None
    library = libraries.locate("nvJitLink")
    if library is None or library.found_via != libraries.FROM_WHEEL:
        return None
    return _version_in_file(library)


@functools.cache
def _version_in_file(library: libraries.Library) -> Release | None:
    numbers = re.findall(_NUMBERED_ENTRY_POINT, b"\n".join(loader.exported_names(library.path) or ()))
    releases = [(int(major), int(minor)) for major, minor in numbers]
    return max((release for release in releases if release >= OLDEST_USABLE), default=None)
