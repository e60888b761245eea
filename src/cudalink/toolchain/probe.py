"""Find out whether nvJitLink is usable, and which release it is. `choose_backend` picks a linker by the answer.

The *probe* loads nvJitLink and asks it for its version, once per process. The probe is the authority, and runs before
any native link. But it imports cuda-bindings and loads a large library, which a cache hit should not pay for. So the
release can also be read from the file of a wheel. There are three entry points:

- `nvjitlink_version` runs the probe, and warns if nvJitLink is unusable.
- `expected_nvjitlink_version` only reads the file.
- `quiet_nvjitlink_version` reads the file if it can, and otherwise runs the probe without the warning.
"""

import functools
import re
import sys
import threading
from typing import NamedTuple

from cudalink.arch import Release
from cudalink.errors import warn
from cudalink.toolchain import libraries, loader, wheels

# This is the first release that can report its version.
OLDEST_USABLE = (12, 3)
# Each release adds an entry point that carries its number, such as __nvJitLinkCreate_12_9.
_NUMBERED_ENTRY_POINT = rb"(?m)^__nvJitLinkCreate_(\d+)_(\d+)$"


class _ProbeResult(NamedTuple):
    """The result of the probe.

    Attributes:
        version: nvJitLink's release, or None if nvJitLink is unusable.
        problem: Why it is unusable, such as "not available". This becomes None once the user has been warned.
    """

    version: Release | None
    problem: str | None = None


_lock = threading.RLock()
_answer: _ProbeResult | None = None


def nvjitlink_version() -> Release | None:
    """Return nvJitLink's release from the probe. Return None, and warn once, if it is missing or older than 12.3."""
    global _answer
    with _lock:
        version, problem = _answer or _ask()
        _answer = _ProbeResult(version)
        if problem:
            file = "nvJitLink*.dll" if wheels.WINDOWS else "libnvJitLink.so*"
            warn(
                f"{file} is {problem}, so links go to the driver, which needs a GPU and cannot do LTO. "
                f"Fix it with: {upgrade_command()}"
            )
        return version


def quiet_nvjitlink_version() -> Release | None:
    """Return nvJitLink's release, or None if it is unusable, for a process that may never need a linker.

    This never warns, and does not load a wheel whose file shows its release. It also returns None if cuda-bindings is
    not installed, as on a machine that only serves bundles.
    """
    global _answer
    if expected := expected_nvjitlink_version():
        return expected
    try:
        with _lock:
            _answer = _answer or _ask()
            return _answer.version
    except ImportError:
        return None


def expected_nvjitlink_version() -> Release | None:
    """Return the release that the probe is expected to report, read from a wheel's file without loading it.

    That is enough to look in a cache, but the probe must confirm it before a link runs. None means "run the probe
    instead": either the file does not show a usable release, or the bindings are imported already and the probe is
    cheap.
    """
    if "cuda.bindings._internal.nvjitlink" in sys.modules:
        return None
    try:
        library = libraries.locate("nvJitLink")
    except ImportError:
        # An install that only serves bundles lacks cuda-pathfinder.
        return None
    if library is None or library.found_via != libraries.FROM_WHEEL:
        return None
    return _version_in_file(library)


def upgrade_command(major: int | None = None) -> str:
    """Return the pip command that installs a usable nvJitLink for this CUDA major, or else for the preferred major."""
    major = major or libraries.preferred_major()
    if major == 12:
        return wheels.install_command("nvJitLink", major, OLDEST_USABLE)
    return wheels.install_command("nvJitLink", major)


def _ask() -> _ProbeResult:
    """Run the probe: load nvJitLink, and ask it for its version through cuda-bindings."""
    from cuda.bindings import nvjitlink
    from cuda.bindings._internal import nvjitlink as symbols
    from cuda.pathfinder import DynamicLibNotFoundError

    # The bindings keep a library that is already loaded, so this makes them use the file that cudalink chose.
    library = libraries.try_load("nvJitLink")
    try:
        pointer = symbols._inspect_function_pointer("__nvJitLinkVersion")
    except DynamicLibNotFoundError:
        return _ProbeResult(None, "not available")
    # Before 12.3 the library has no such function, and calling it would raise.
    if pointer:
        major, minor = nvjitlink.version()
        if (major, minor) >= OLDEST_USABLE:
            return _ProbeResult((major, minor))
    return _ProbeResult(None, f"too old (<12.3) ({library})")


@functools.cache
def _version_in_file(library: libraries.Library) -> Release | None:
    """Return the newest usable release that is in the name of one of the library's entry points."""
    numbers = re.findall(_NUMBERED_ENTRY_POINT, b"\n".join(loader.exported_names(library.path) or ()))
    releases = [(int(major), int(minor)) for major, minor in numbers]
    return max((release for release in releases if release >= OLDEST_USABLE), default=None)
