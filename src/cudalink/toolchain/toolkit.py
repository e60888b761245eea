"""Find the parts of CUDA that are not shared libraries: headers, libdevice, the device runtime and programs.

Each of them may come from a wheel or from a toolkit, and should match the compiler that libraries.py chose. Headers of
another major are never used. cuda-pathfinder's own search for headers is avoided, because it can return another
major's headers, and can start a subprocess.
"""

import ctypes
import functools
import hashlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.arch import Release, dotted, release_from_number
from cudalink.errors import ToolchainError
from cudalink.toolchain import libraries, loader, process, wheels

# A folder has a part of the headers if it has that part's file.
_LANDMARKS = {"CUDA": "cuda_fp16.h", "CCCL": "cuda/std/type_traits", "CRT": "crt/host_defines.h"}
# The folder "include" of a toolkit is in one of these.
_INSIDE_A_TOOLKIT = ("", "targets/x86_64-linux", "targets/sbsa-linux", "Library")
# The device runtime lies beside the folder of CUDA's headers, in wheels and in toolkits.
_BESIDE_THE_HEADERS = ("lib/libcudadevrt.a", "lib64/libcudadevrt.a", "lib/x64/cudadevrt.lib", "lib/cudadevrt.lib")


class HeaderDir(NamedTuple):
    """The folder in which one part of the headers was found.

    Attributes:
        part: "CUDA", "CCCL" or "CRT". CCCL is libcu++, CUB and Thrust, and CRT is the compiler's internal headers.
        path: The folder to put on the include path.
        found_via: A phrase for messages that says how it was found, such as "from a wheel".
    """

    part: str
    path: str
    found_via: str


class _HeaderInstallation(NamedTuple):
    """Include folders that were installed together.

    Attributes:
        folders: The folders, which need not exist.
        found_via: A phrase for messages that says how they were found.
        release: Their CUDA release, or None if they do not state it.
    """

    folders: list[str]
    found_via: str
    release: Release | None


# Headers.


def toolkit_dirs() -> tuple[str, ...]:
    """Return the include folders with the CUDA headers for the NVRTC in use."""
    return tuple(dict.fromkeys(found.path for found in find_headers(libraries.require("nvrtc"))))


@functools.cache
def find_headers(nvrtc: libraries.Library) -> tuple[HeaderDir, ...]:
    """Return the folder of each part of the headers that is installed, from the first installation that has the part.

    Installations of NVRTC's own release are tried before the other releases of its major.
    """
    found: dict[str, HeaderDir] = {}
    for installation in _own_release_first(_installations(nvrtc), libraries.release_of_nvrtc(nvrtc)):
        for folder in installation.folders:
            for part, landmark in _LANDMARKS.items():
                for candidate in (folder, os.path.join(folder, "cccl")):
                    if part not in found and os.path.isfile(os.path.join(candidate, landmark)):
                        found[part] = HeaderDir(part, candidate, installation.found_via)
        if len(found) == len(_LANDMARKS):
            break
    return tuple(found.values())


def possible_dirs() -> list[str]:
    """Return every folder where CUDA headers of any major could be. This works on a machine with no NVRTC."""
    in_wheels = [folder for major in wheels.MAJORS for folder in wheels.include_dirs(major)]
    return in_wheels + [folder for root in wheels.toolkit_roots().values() for folder in _include_dirs(root)]


def dirs_beside(nvrtc: libraries.Library) -> list[str]:
    """Return the folders where the installation that holds this NVRTC would have its headers."""
    return _include_dirs(_root_of(nvrtc))


def release_of_headers(folder: str) -> Release | None:
    """Return the CUDA release of the headers in a folder, or None if it has no cuda_runtime_api.h that states it."""
    try:
        with open(os.path.join(folder, "cuda_runtime_api.h"), "rb") as file:
            match = re.search(rb"#define CUDART_VERSION\s+(\d+)", file.read())
    except OSError:
        return None
    if match is None:
        return None
    return release_from_number(int(match[1]))


def _installations(nvrtc: libraries.Library) -> Iterator[_HeaderInstallation]:
    """Yield each installation with headers of NVRTC's major: the wheels, NVRTC's bundled headers, and then toolkits.

    Each step costs more than the step before it, so the caller stops as soon as it has every part.
    """
    major = libraries.major_of(nvrtc)
    in_wheels = wheels.include_dirs(major)
    yield _HeaderInstallation(
        in_wheels, libraries.FROM_WHEEL, next(filter(None, map(release_of_headers, in_wheels)), None)
    )
    if bundled := _unpack_bundled_headers(nvrtc):
        yield _HeaderInstallation([bundled], "bundled with NVRTC", None)
    for found_via, root in {"beside NVRTC": _root_of(nvrtc), **wheels.toolkit_roots()}.items():
        for folder in _include_dirs(root):
            release = release_of_headers(folder)
            if release and release[0] == major:
                yield _HeaderInstallation([os.path.abspath(folder)], found_via, release)


def _own_release_first(
    installations: Iterator[_HeaderInstallation], nvrtc_release: Release | None
) -> Iterator[_HeaderInstallation]:
    """Yield the installations, with those that are known to be of another release than NVRTC moved to the end."""
    others = []
    for installation in installations:
        if nvrtc_release is None or installation.release in (nvrtc_release, None):
            yield installation
        else:
            others.append(installation)
    yield from others


def _unpack_bundled_headers(nvrtc: libraries.Library) -> str | None:
    """Return a folder with the headers that NVRTC carries inside itself from 13.3, or None if it has none.

    They are unpacked into the user's cache folder, once for each build of NVRTC. Only that first time loads NVRTC.
    """
    exported = loader.exported_names(nvrtc.path)
    if exported is not None and b"nvrtcInstallBundledHeaders" not in exported:
        return None
    build = hashlib.sha256(nvrtc.build.encode()).hexdigest()[:16]
    try:
        folder = os.path.join(process.user_cache_dir(), "cudalink", "headers", build)
        marker = os.path.join(folder, "complete")
        if os.path.exists(marker):
            return folder
        install = getattr(libraries.load_handle("nvrtc"), "nvrtcInstallBundledHeaders", None)
        os.makedirs(folder, 0o700, exist_ok=True)
        if install is None or install(process.encode_path(folder), 0, ctypes.byref(ctypes.c_char_p())):
            return None
        open(marker, "wb").close()
    except OSError:
        return None
    return folder


def _root_of(nvrtc: libraries.Library) -> str:
    """Return the top folder of the installation that holds this NVRTC."""
    return os.path.dirname(os.path.dirname(os.path.realpath(nvrtc.path)))


def _include_dirs(root: str) -> list[str]:
    """Return the folders where an installation at `root` would have its headers."""
    return [os.path.join(root, inner, "include") for inner in _INSIDE_A_TOOLKIT]


# Libraries of device code.


def find_libdevice(nvvm: libraries.Library) -> str:
    """Return the path of this libNVVM's own libdevice, or else of any libdevice. Raise if there is none."""
    above = os.path.dirname(os.path.dirname(nvvm.path))
    for folder in (above, os.path.join(above, "nvvm"), os.path.join(os.path.dirname(above), "nvvm")):
        if os.path.isfile(path := os.path.join(folder, "libdevice", "libdevice.10.bc")):
            return path
    from cuda.pathfinder import BitcodeLibNotFoundError, find_bitcode_lib

    try:
        return str(find_bitcode_lib("device"))
    except BitcodeLibNotFoundError:
        command = wheels.install_command("nvvm", libraries.preferred_major())
        raise ToolchainError(f"use_libdevice=True, but libdevice.10.bc was not found. Install it: {command}") from None


def find_device_runtime(label: str, release: Release | None) -> str:
    """Return the path of the device runtime for code of this CUDA release. `label` names the code in errors.

    The device runtime is the static library that a kernel needs in order to launch another kernel. It must have the
    same major as the code. The newest runtime that is not newer than the code is preferred, because every linker that
    can read the code can also read that runtime.
    """
    release = release or (libraries.preferred_major(), 0)
    folders = possible_dirs()
    if nvrtc := libraries.locate("nvrtc"):
        folders += dirs_beside(nvrtc)
    found: dict[Release, str] = {}
    for folder in folders:
        paths = (os.path.normpath(os.path.join(folder, "..", place)) for place in _BESIDE_THE_HEADERS)
        path = next(filter(os.path.isfile, paths), None)
        if path and (runtime_release := release_of_headers(folder)) and runtime_release[0] == release[0]:
            found.setdefault(runtime_release, path)
    if not found:
        raise ToolchainError(
            f"{label} needs the device runtime, for example because a kernel launches another kernel. But no "
            f"libcudadevrt.a of CUDA {release[0]} was found in NVIDIA's wheels or in a toolkit. "
            f"Set CUDA_HOME to a toolkit of CUDA {release[0]}, or run: "
            f'pip install "cuda-toolkit[cudart]=={dotted(release)}.*"'
        )
    not_newer = [runtime_release for runtime_release in found if runtime_release <= release]
    return found[max(not_newer, default=min(found))]


# Programs.


def find_program(name: str) -> str | None:
    """Return the path of one of NVIDIA's programs, such as nvdisasm, or None if it is not installed.

    The search goes through the wheels for CUDA 13, the installation that holds NVRTC, other toolkits, and then PATH.
    """
    import shutil

    installations = [os.path.join(root, "cu13") for root in wheels.roots()]
    if nvrtc := libraries.locate("nvrtc"):
        installations.append(_root_of(nvrtc))
    installations += wheels.toolkit_roots().values()
    folders = os.pathsep.join(os.path.join(root, "bin") for root in installations)
    return shutil.which(name, path=folders) or shutil.which(name)


class Assembler(NamedTuple):
    """An installation of tileiras, the program that assembles Tile IR.

    Attributes:
        path: The path of the program.
        builds: For cache keys: the builds of tileiras, and of the ptxas and the libNVVM that it runs.
    """

    path: str
    builds: tuple[str, ...]


def find_tileiras() -> Assembler | None:
    """Return the installation of tileiras, or None if it is not installed."""
    import shutil

    path = find_program("tileiras")
    if path is None:
        return None
    folder = os.path.dirname(os.path.realpath(path))
    nvvm = wheels.loader_name("nvvm", 13)
    parts = [path, shutil.which("ptxas", path=folder)]
    parts += [os.path.join(folder, place, nvvm) for place in ("../lib", "../nvvm/lib64", "x86_64", "../nvvm/bin/x64")]
    builds = [_cached_build_of(part, loader.stamp_of(part)) for part in parts if part and os.path.isfile(part)]
    return Assembler(path, tuple(builds))


@functools.cache
def _cached_build_of(path: str, stamp: tuple[int, ...]) -> str:
    """Return the build of a program. These programs have no build ID and must be hashed, so the result is remembered.

    `stamp` is only part of the memo's key, so that a changed file is hashed again.
    """
    return loader.build_of(path)
