"""Which NVRTC, libNVVM, nvJitLink and nvFatbin this process uses.

A library that is already loaded settles the question. Otherwise a wheel is chosen here and later loaded by its full
path, which cuda-pathfinder and the bindings then keep. That is what lets a cache hit name the library without loading
it. An installed toolkit takes the wheel's place only if the driver can run its code and not the wheel's. Anything else
is left to cuda-pathfinder, and has to be loaded to be known.
"""

import ctypes
import os
import re
import threading
from collections.abc import Callable
from typing import NamedTuple

from cudalink.arch import Release, dotted
from cudalink.errors import ToolchainError, warn
from cudalink.toolchain import driver, loader, wheels

# Choosing between CUDA 12 and 13, on a machine that has both or whose driver can run only one.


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
    loaded = _loaded_major(major)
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


def _loaded_major(major: int) -> list[str]:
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
    if driver.can_run(newest) or not driver.can_run(oldest) or _loaded_major(newest):
        return None
    nvrtc = in_wheel("nvrtc")
    if nvrtc is None or nvrtc != wheels.find_library("nvrtc", newest, wheels.roots()):
        return None
    for found_via, root in wheels.toolkit_roots().items():
        if wheels.find_toolkit_library(root, "nvrtc", oldest) and (
            path := wheels.find_toolkit_library(root, name, oldest)
        ):
            return path, found_via
    return None


# Which NVRTC, libNVVM, nvJitLink and nvFatbin this process uses.

FROM_WHEEL = "from a wheel"
_ALREADY_LOADED = "already loaded when cudalink looked"
_BUILTINS = ("libnvrtc-builtins.so.", "nvrtc-builtins64_")


class Library(NamedTuple):
    name: str
    path: str
    found_via: str
    build: str

    def __str__(self) -> str:
        return f"{self.path}, {self.found_via}"


class _Loaded(NamedTuple):
    library: Library
    handle: ctypes.CDLL


class _Chosen(NamedTuple):
    """A wheel that has not been loaded. The choice holds until its file changes or the process loads anything."""

    library: Library
    stamp: tuple[int, ...]
    anything_loaded: Callable[[], bool]

    def holds(self) -> bool:
        return not self.anything_loaded() and loader.stamp_of(self.library.path) == self.stamp


_lock = threading.RLock()
_loaded: dict[str, _Loaded] = {}
_chosen: dict[str, _Chosen] = {}


def locate(name: str) -> Library | None:
    """The library that is in use or would be, loading it only if there is no other way to know."""
    if name in _loaded:
        return _loaded[name].library
    with _lock:
        if name in _loaded:
            return _loaded[name].library
        if name in _chosen and _chosen[name].holds():
            return _chosen[name].library
        anything_loaded = loader.watch_loads()
        if handle := _in_process(name):
            return _adopt(name, handle, _ALREADY_LOADED)
        path, found_via = in_older_toolkit(name) or (in_wheel(name), FROM_WHEEL)
        if path is None:
            return _search(name)
        stamp = loader.stamp_of(path)
        library = _describe(name, path, loader.build_of(path), found_via)
        _chosen[name] = _Chosen(library, stamp, anything_loaded)
        return library


def require(name: str) -> Library:
    """`locate`, or an error that says what to install."""
    if library := locate(name):
        return library
    major = preferred()
    raise ToolchainError(
        f"{wheels.title(name)} is not available. Install it with: {wheels.install_command(name, major)} "
        f"(cudalink's cu{major} extra includes it)."
    )


def load(name: str) -> Library:
    return load_file(require(name))


def try_load(name: str) -> Library | None:
    library = locate(name)
    if library is None:
        return None
    return load_file(library)


def load_file(library: Library) -> Library:
    """Load this very file, unless the process has settled on one."""
    name = library.name
    with _lock:
        if name in _loaded:
            return _loaded[name].library
        try:
            # Some NVRTC wheels cannot find their own builtins, so those are loaded first.
            for path in _companions(name, library.path):
                ctypes.CDLL(path)
            return _adopt(name, ctypes.CDLL(library.path), library.found_via)
        except OSError as error:
            raise ToolchainError(
                f"{wheels.title(name)} cannot be loaded ({error}). "
                f"Reinstall it with: {wheels.install_command(name, major_of(library))} --force-reinstall"
            ) from None


def native(name: str) -> ctypes.CDLL:
    load(name)
    return _loaded[name].handle


def major_of(library: Library) -> int:
    file = os.path.basename(library.path)
    for major in wheels.MAJORS:
        if f".so.{major}" in file or f"_{major}0_" in file:
            return major
    # libNVVM has the same name in both majors, but its wheels have different folders.
    for major in wheels.MAJORS:
        if library.path == wheels.find_library(library.name, major, wheels.roots()):
            return major
    return preferred()


def release_of_nvrtc(library: Library) -> Release | None:
    """Read from the name of its builtins library, such as libnvrtc-builtins.so.12.9, so that nothing is loaded."""
    for path in _companions("nvrtc", library.path):
        match = re.search(r"builtins(?:\.so\.|64_)(\d\d)\.?(\d+)", os.path.basename(path))
        if match and int(match[1]) == major_of(library):
            return int(match[1]), int(match[2])
    return None


def _in_process(name: str) -> ctypes.CDLL | None:
    for major in wheels.MAJORS:
        if handle := loader.already_loaded(wheels.loader_name(name, major)):
            return handle
    return None


def _search(name: str) -> Library | None:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        found = load_nvidia_dynamic_lib(name)
    except DynamicLibNotFoundError:
        return None
    return _adopt(name, ctypes.CDLL(found.abs_path), f"found by cuda-pathfinder via {found.found_via}")


def _adopt(name: str, handle: ctypes.CDLL, found_via: str) -> Library:
    file = loader.identify(handle)
    library = _describe(name, file.path, file.build, found_via)
    _loaded[name] = _Loaded(library, handle)
    return library


def _describe(name: str, path: str, build: str, found_via: str) -> Library:
    builds = [build, *map(loader.build_of, _companions(name, path))]
    return Library(name, path, found_via, "+".join(builds))


def files_of(library: Library) -> list[str]:
    """The files to load, in order."""
    return [*_companions(library.name, library.path), library.path]


def _companions(name: str, path: str) -> list[str]:
    """The other files that make up a library. NVRTC keeps its built-in headers in one."""
    folder = os.path.dirname(path)
    if name != "nvrtc" or not os.path.isdir(folder):
        return []
    files = [os.path.join(folder, file) for file in os.listdir(folder) if file.startswith(_BUILTINS)]
    return sorted(set(map(os.path.realpath, files)))


# The warning and the error for code that is too new for this machine's driver.

_warned = threading.Event()


def warn_if_too_new(compiler: Library) -> None:
    """Warn, once per process."""
    installed = driver.version()
    major = major_of(compiler)
    if installed is None or driver.can_run(major) or _warned.is_set():
        return
    _warned.set()
    warn(
        f"{wheels.title(compiler.name)} ({compiler}) is from CUDA {major}, so what it compiles cannot run under this "
        f"machine's CUDA {dotted(installed)} driver. Run 'cudalink doctor' for the packages to remove and add. "
        "To build for another machine, set CUDALINK_BACKEND=nvJitLink."
    )


def check_major(subject: str, release: Release | None) -> None:
    """Raise if code from this CUDA release has a newer major version than the driver. `subject` starts the message."""
    installed = driver.version()
    if release and installed and release[0] > installed[0]:
        raise ToolchainError(
            f"{subject} from CUDA {dotted(release)}, but the driver supports CUDA {dotted(installed)}. "
            f"Upgrade the driver, or compile with cudalink's cu{installed[0]} extra."
        )
