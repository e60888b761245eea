"""Choose and load the NVRTC, libNVVM, nvJitLink and nvFatbin that this process uses.

Functions take a library by its name in cuda-pathfinder: "nvrtc", "nvvm", "nvJitLink" or "nvfatbin".

**Which file is chosen.** `locate` takes the first of these that exists:

1. The library that the process has already loaded, whoever loaded it.
2. The library of an installed toolkit, but only if the wheels are too new for the driver and the toolkit is not.
3. The library in a wheel. If there are wheels of both CUDA 12 and CUDA 13, `preferred_major` chooses between them.
4. Whatever cuda-pathfinder finds. It comes last because it finds each library separately, and so can pair NVRTC 13
   with nvJitLink 12.

**When it is loaded.** Choosing a file does not load it. A backend calls `load` or `load_handle` just before it calls
the library. The file is loaded by its full path. cuda-pathfinder and cuda-bindings keep a library that is already
loaded, so they then use the same file. From that moment the choice is final. Until then it is provisional, because
another package may load its own copy first, or pip may replace the file.

**Why a warm start loads nothing.** A cache key needs only the library's build ID, and in steps 2 and 3 that is read
from the file. Step 4 is the exception: cuda-pathfinder has to load a library in order to find it.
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

# Values of `Library.found_via`.
FROM_WHEEL = "from a wheel"
_ALREADY_LOADED = "already loaded when cudalink looked"
# NVRTC keeps its built-in headers in a second library, whose file name starts like this on Linux and on Windows.
_BUILTINS_PREFIXES = ("libnvrtc-builtins.so.", "nvrtc-builtins64_")


class Library(NamedTuple):
    """One of NVIDIA's libraries, which may or may not be loaded.

    Attributes:
        name: "nvrtc", "nvvm", "nvJitLink" or "nvfatbin".
        path: The full path of its file.
        found_via: A phrase for messages that says how it was found, such as "from a wheel".
        build: Identifies its exact build in cache keys. For NVRTC, that includes the builtins library.
    """

    name: str
    path: str
    found_via: str
    build: str

    def __str__(self) -> str:
        return f"{self.path}, {self.found_via}"


class _LoadedLibrary(NamedTuple):
    """A library that is in memory, with the handle through which ctypes calls it."""

    library: Library
    handle: ctypes.CDLL


class _ProvisionalChoice(NamedTuple):
    """A library that has been chosen and not yet loaded. It is remembered because searching is slow.

    Attributes:
        library: The chosen library.
        stamp: The result of `loader.stamp_of` for its file, when it was chosen.
        has_loaded_anything: Returns whether the process may have loaded any library since the choice.
    """

    library: Library
    stamp: tuple[int, ...]
    has_loaded_anything: Callable[[], bool]

    def is_still_valid(self) -> bool:
        return not self.has_loaded_anything() and loader.stamp_of(self.library.path) == self.stamp


# Both tables are keyed by the library's name, and are changed only under the lock.
_lock = threading.RLock()
_loaded: dict[str, _LoadedLibrary] = {}
_provisional: dict[str, _ProvisionalChoice] = {}
_has_warned_of_newer_major = threading.Event()


# Choosing a file.


def require(name: str) -> Library:
    """Return the library that `locate` finds, or raise a ToolchainError that says what to install."""
    if library := locate(name):
        return library
    major = preferred_major()
    raise ToolchainError(
        f"{wheels.title(name)} is not available. Install it with: {wheels.install_command(name, major)} "
        f"(cudalink's cu{major} extra includes it)."
    )


def locate(name: str) -> Library | None:
    """Return the library that this process uses or would use, or None if it is not installed.

    This follows the four steps in the module's docstring. Only the last step loads anything.
    """
    # Every cache hit comes here. An entry of `_loaded` never changes, so reading it needs no lock.
    if name in _loaded:
        return _loaded[name].library
    with _lock:
        if name in _loaded:
            return _loaded[name].library
        if name in _provisional and _provisional[name].is_still_valid():
            return _provisional[name].library
        # The watch starts before the search, so that it notices a load by another thread during the search.
        has_loaded_anything = loader.watch_loads()
        if handle := _find_in_process(name):
            return _record_as_loaded(name, handle, _ALREADY_LOADED)
        path, found_via = _find_in_older_toolkit(name) or (_find_in_wheels(name), FROM_WHEEL)
        if path is None:
            return _load_with_pathfinder(name)
        stamp = loader.stamp_of(path)
        library = _describe(name, path, loader.build_of(path), found_via)
        _provisional[name] = _ProvisionalChoice(library, stamp, has_loaded_anything)
        return library


def _find_in_process(name: str) -> ctypes.CDLL | None:
    """Return the handle of the library, of either major, if anything in this process has loaded it."""
    for major in wheels.MAJORS:
        if handle := _handle_if_loaded(name, major):
            return handle
    return None


def _handle_if_loaded(name: str, major: int) -> ctypes.CDLL | None:
    return loader.already_loaded(wheels.loader_name(name, major))


def _find_in_older_toolkit(name: str) -> tuple[str, str] | None:
    """Return the path of a toolkit's library and how it was found, if the toolkit must replace the wheels.

    That is so when the driver is for CUDA 12, NVRTC would come from a wheel of CUDA 13, nothing of CUDA 13 is loaded
    yet, and a toolkit has NVRTC 12.
    """
    newest, oldest = wheels.MAJORS
    if driver.can_run(newest) or not driver.can_run(oldest) or _loaded_names(newest):
        return None
    nvrtc = _find_in_wheels("nvrtc")
    if nvrtc is None or nvrtc != wheels.find_library("nvrtc", newest, wheels.roots()):
        return None
    for found_via, root in wheels.toolkit_roots().items():
        path = wheels.find_toolkit_library(root, name, oldest)
        if path and wheels.find_toolkit_library(root, "nvrtc", oldest):
            return path, found_via
    return None


def _find_in_wheels(name: str) -> str | None:
    """Return the path of the library in a wheel. If both majors have the library, return the preferred major's."""
    wheel_roots = wheels.roots()
    paths = {major: path for major in wheels.MAJORS if (path := wheels.find_library(name, major, wheel_roots))}
    if len(paths) > 1:
        return paths[preferred_major()]
    return next(iter(paths.values()), None)


def _load_with_pathfinder(name: str) -> Library | None:
    """Let cuda-pathfinder search the rest of the machine. It loads the library that it finds."""
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        found = load_nvidia_dynamic_lib(name)
    except DynamicLibNotFoundError:
        return None
    return _open_files(name, [found.abs_path], f"found by cuda-pathfinder via {found.found_via}")


# Loading the chosen file.


def load(name: str) -> Library:
    """Load the library if it is not loaded yet, and return it. Raise a ToolchainError if it is missing or broken."""
    return load_file(require(name))


def try_load(name: str) -> Library | None:
    """Load the library as `load` does, but return None if it is not installed."""
    library = locate(name)
    if library is None:
        return None
    return load_file(library)


def load_handle(name: str) -> ctypes.CDLL:
    """Load the library as `load` does, and return the handle through which ctypes calls it."""
    load(name)
    return _loaded[name].handle


def load_file(library: Library) -> Library:
    """Load exactly this file, unless a library of its name is already in use. Return the library that is in use.

    A worker process calls this directly, with the library that its parent chose.
    """
    name = library.name
    with _lock:
        if name in _loaded:
            return _loaded[name].library
        try:
            return _open_files(name, files_of(library), library.found_via)
        except OSError as error:
            raise ToolchainError(
                f"{wheels.title(name)} cannot be loaded ({error}). "
                f"Reinstall it with: {wheels.install_command(name, major_of(library))} --force-reinstall"
            ) from None


def files_of(library: Library) -> list[str]:
    """Return the files that make up the library, in the order in which to load them.

    NVRTC's builtins library comes before NVRTC, because in some wheels NVRTC cannot find it by itself.
    """
    return [*_builtins_files(library.name, library.path), library.path]


def _open_files(name: str, paths: list[str], found_via: str) -> Library:
    """Open the files in order, and record the last file as the library in use. Every load ends here."""
    handles = [ctypes.CDLL(path) for path in paths]
    return _record_as_loaded(name, handles[-1], found_via)


def _record_as_loaded(name: str, handle: ctypes.CDLL, found_via: str) -> Library:
    """Make the choice final. The library is identified from memory, in case its file has been replaced."""
    file = loader.identify(handle)
    library = _describe(name, file.path, file.build, found_via)
    _loaded[name] = _LoadedLibrary(library, handle)
    return library


def _describe(name: str, path: str, build: str, found_via: str) -> Library:
    """Return the record of a library, whose main file has this `build`."""
    builds = [build, *map(loader.build_of, _builtins_files(name, path))]
    return Library(name, path, found_via, "+".join(builds))


def _builtins_files(name: str, path: str) -> list[str]:
    """Return the builtins libraries in the folder of NVRTC's `path`. Other libraries have no such files."""
    folder = os.path.dirname(path)
    if name != "nvrtc" or not os.path.isdir(folder):
        return []
    files = [os.path.join(folder, file) for file in os.listdir(folder) if file.startswith(_BUILTINS_PREFIXES)]
    return sorted(set(map(os.path.realpath, files)))


# Choosing between CUDA 12 and CUDA 13.


class _MajorScore(NamedTuple):
    """The reasons to use a CUDA major. Scores compare as tuples, so each field outweighs all the fields after it.

    Attributes:
        libraries_loaded: How many of its NVRTC and nvJitLink are already loaded.
        compiles_for_driver: It has an NVRTC wheel, whose code the driver can run.
        can_compile_and_link: Both NVRTC and nvJitLink are loaded or in a wheel.
        owns_loaded_nvvm: The libNVVM that is loaded comes from its wheel.
        matches_bindings: cuda-bindings has the same major.
        wheels_installed: How many of NVRTC, nvJitLink and libNVVM it has wheels for.
    """

    libraries_loaded: int
    compiles_for_driver: bool
    can_compile_and_link: bool
    owns_loaded_nvvm: bool
    matches_bindings: bool
    wheels_installed: int


def preferred_major() -> int:
    """Return the CUDA major to take wheels from, and to recommend in errors. The newer major wins a tie."""
    return max(wheels.MAJORS, key=_score)


def _score(major: int) -> _MajorScore:
    wheel_roots = wheels.roots()
    paths = {name: wheels.find_library(name, major, wheel_roots) for name in ("nvrtc", "nvJitLink", "nvvm")}
    loaded = _loaded_names(major)
    # libNVVM has the same file name in both majors, so only its path shows which major it belongs to.
    nvvm = _handle_if_loaded("nvvm", major)
    return _MajorScore(
        libraries_loaded=len(loaded),
        compiles_for_driver=bool(paths["nvrtc"]) and driver.can_run(major),
        can_compile_and_link=all(name in loaded or paths[name] for name in ("nvrtc", "nvJitLink")),
        owns_loaded_nvvm=nvvm is not None and loader.identify(nvvm).path == paths["nvvm"],
        matches_bindings=major == wheels.bindings_major(),
        wheels_installed=sum(path is not None for path in paths.values()),
    )


def _loaded_names(major: int) -> list[str]:
    """Return which of "nvrtc" and "nvJitLink" the process has loaded from this major."""
    return [name for name in ("nvrtc", "nvJitLink") if _handle_if_loaded(name, major)]


# The version of a library, and whether the driver can run its code.


def major_of(library: Library) -> int:
    """Return the library's CUDA major, judged by its path. If the path does not show it, assume the preferred major."""
    file = os.path.basename(library.path)
    for major in wheels.MAJORS:
        if f".so.{major}" in file or f"_{major}0_" in file:
            return major
    # libNVVM has the same file name in both majors, but its wheels have different folders.
    for major in wheels.MAJORS:
        if library.path == wheels.find_library(library.name, major, wheels.roots()):
            return major
    return preferred_major()


def release_of_nvrtc(library: Library) -> Release | None:
    """Return NVRTC's release without loading it, or None if its files do not show the release.

    The release is in the name of the builtins library, such as libnvrtc-builtins.so.12.9.
    """
    for path in _builtins_files("nvrtc", library.path):
        match = re.search(r"builtins(?:\.so\.|64_)(\d\d)\.?(\d+)", os.path.basename(path))
        if match and int(match[1]) == major_of(library):
            return int(match[1]), int(match[2])
    return None


def warn_if_too_new(compiler: Library) -> None:
    """Warn, once per process, if the compiler's major is newer than the driver's, so that its code cannot run here."""
    driver_release = driver.version()
    if driver_release is None or _has_warned_of_newer_major.is_set():
        return
    major = major_of(compiler)
    if driver.can_run(major):
        return
    _has_warned_of_newer_major.set()
    warn(
        f"{wheels.title(compiler.name)} ({compiler}) is from CUDA {major}, so what it compiles cannot run under this "
        f"machine's CUDA {dotted(driver_release)} driver. Run 'cudalink doctor' for the packages to remove and add. "
        "To build for another machine, set CUDALINK_BACKEND=nvJitLink."
    )


def check_driver_can_run(subject: str, release: Release | None) -> None:
    """Raise a ToolchainError if code from this release has a newer major than the driver.

    `subject` starts the message, which continues with "from CUDA 13.0, but ...".
    """
    driver_release = driver.version()
    if release and driver_release and release[0] > driver_release[0]:
        raise ToolchainError(
            f"{subject} from CUDA {dotted(release)}, but the driver supports CUDA {dotted(driver_release)}. "
            f"Upgrade the driver, or compile with cudalink's cu{driver_release[0]} extra."
        )
