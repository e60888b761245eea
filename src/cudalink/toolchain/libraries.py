"""Which NVRTC, libNVVM, nvJitLink and nvFatbin this process uses.

A library that is already loaded settles the question. Otherwise a wheel is chosen here and later loaded by its full
path, which cuda-pathfinder and the bindings then keep. That is what lets a cache hit name the library without loading
it. A library from anywhere else is left to cuda-pathfinder, and has to be loaded to be known.
"""

from __future__ import annotations

import ctypes
import os
import threading

from cudalink.errors import ToolchainError
from cudalink.records import Frozen
from cudalink.toolchain import loader, wheels

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_MATCHED = ("nvrtc", "nvJitLink", "nvvm")
_ALREADY_LOADED = "already loaded when cudalink looked"
FROM_WHEEL = "from a wheel"


class Library(Frozen):
    name: str
    path: str
    found_via: str
    build: str

    def __str__(self) -> str:
        return f"{self.path}, {self.found_via}"


_lock = threading.RLock()
_loaded: dict[str, tuple[Library, ctypes.CDLL]] = {}
_unloaded: dict[str, tuple[Library, tuple[int, ...], Callable[[], bool]]] = {}


def locate(name: str) -> Library | None:
    """The library that is in use or would be, loading it only if there is no other way to know."""
    if name in _loaded:
        return _loaded[name][0]
    if name in _unloaded:
        library, stamp, more_loaded = _unloaded[name]
        if not more_loaded() and _stamp(library.path) == stamp:
            return library
    with _lock:
        if name in _loaded:
            return _loaded[name][0]
        more_loaded = loader.watch_loads()
        if handle := _in_process(name):
            return _adopt(name, handle, _ALREADY_LOADED)
        path = _in_wheel(name)
        if path is None:
            return _search(name)
        stamp = _stamp(path)
        library = _describe(name, path, loader.build_of(path), FROM_WHEEL)
        _unloaded[name] = library, stamp, more_loaded
        return library


def try_load(name: str) -> Library | None:
    with _lock:
        library = locate(name)
        if library is None or name in _loaded:
            return library
        return load_file(library)


def load_file(library: Library) -> Library:
    """Load this very file, unless the process has settled on one."""
    name = library.name
    with _lock:
        if name in _loaded:
            return _loaded[name][0]
        try:
            # Some NVRTC wheels cannot find their own builtins.
            for path in _builtins_beside(library.path) if name == "nvrtc" else ():
                ctypes.CDLL(path)
            return _adopt(name, ctypes.CDLL(library.path), library.found_via)
        except OSError as error:
            raise ToolchainError(
                f"{wheels.title(name)} cannot be loaded ({error}). "
                f"Reinstall it with: {wheels.install_command(name, major_of(library))} --force-reinstall"
            ) from None


def load(name: str) -> Library:
    return _loaded[name][0] if name in _loaded else try_load(name) or require(name)


def require(name: str) -> Library:
    """`locate`, or an error that says what to install."""
    if name in _loaded:
        return _loaded[name][0]
    if library := locate(name):
        return library
    major = preferred_major()
    raise ToolchainError(
        f"{wheels.title(name)} is not available. Install it with: {wheels.install_command(name, major)} "
        f"(cudalink's cu{major} extra includes it)."
    )


def native(name: str) -> ctypes.CDLL:
    load(name)
    return _loaded[name][1]


def major_of(library: Library) -> int:
    file = os.path.basename(library.path)
    told = (major for major in wheels.MAJORS if f".so.{major}" in file or f"_{major}0_" in file)
    return next(told, None) or preferred_major()


def preferred_major() -> int:
    """The CUDA major to take wheels from: that of what is loaded, then of a whole set, then of the bindings."""
    within, bindings = wheels.roots(), wheels.bindings_major()
    nvvm = _in_process("nvvm")  # its name is the same in both majors, so it is told by its path
    nvvm_path = nvvm and loader.identify(nvvm)[0]

    def rank(major: int) -> tuple[int, bool, bool, bool, int]:
        loaded = [bool(loader.already_loaded(wheels.loader_name(name, major))) for name in _MATCHED[:2]]
        paths = [wheels.find_library(name, major, within) for name in _MATCHED]
        whole = all(a or b for a, b in zip(loaded, paths, strict=False))
        return sum(loaded), whole, paths[2] == (nvvm_path or ""), major == bindings, sum(map(bool, paths))

    return max(wheels.MAJORS, key=rank)


def _in_process(name: str) -> ctypes.CDLL | None:
    names = dict.fromkeys(wheels.loader_name(name, major) for major in wheels.MAJORS)
    return next(filter(None, map(loader.already_loaded, names)), None)


def _in_wheel(name: str) -> str | None:
    within = wheels.roots()
    found = {major: path for major in wheels.MAJORS if (path := wheels.find_library(name, major, within))}
    return found[preferred_major()] if len(found) > 1 else next(iter(found.values()), None)


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def _search(name: str) -> Library | None:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        found = load_nvidia_dynamic_lib(name)
    except DynamicLibNotFoundError:
        return None
    return _adopt(name, ctypes.CDLL(found.abs_path), f"found by cuda-pathfinder via {found.found_via}")


def _adopt(name: str, handle: ctypes.CDLL, found_via: str) -> Library:
    library = _describe(name, *loader.identify(handle), found_via)
    _loaded[name] = library, handle
    return library


def _describe(name: str, path: str, build: str, found_via: str) -> Library:
    companions = _builtins_beside(path) if name == "nvrtc" else []
    return Library(name, path, found_via, "+".join([build, *map(loader.build_of, companions)]))


def _builtins_beside(path: str) -> list[str]:
    folder = os.path.dirname(path)
    names = os.listdir(folder) if os.path.isdir(folder) else []
    paths = (os.path.join(folder, n) for n in names if n.startswith(("libnvrtc-builtins.so.", "nvrtc-builtins64_")))
    return sorted(set(map(os.path.realpath, paths)))
