"""The CUDA and CCCL headers that match the NVRTC in use, and libdevice."""

import ctypes
import functools
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.arch import Release, dotted
from cudalink.errors import ToolchainError
from cudalink.toolchain import libraries, loader, process, wheels
from cudalink.toolchain.process import user_cache_dir

# The CUDA and CCCL headers that match the NVRTC in use, and libdevice.

LANDMARKS = {"CUDA": "cuda_fp16.h", "CCCL": "cuda/std/type_traits", "CRT": "crt/host_defines.h"}
_INSIDE_A_TOOLKIT = ("", "targets/x86_64-linux", "targets/sbsa-linux", "Library")


class HeaderDir(NamedTuple):
    part: str
    path: str
    found_via: str


class _Place(NamedTuple):
    """Folders that were installed together. `release` is None if they do not say."""

    folders: list[str]
    found_via: str
    release: Release | None


def toolkit_dirs() -> tuple[str, ...]:
    """The folders that hold the headers for the NVRTC in use."""
    return tuple(dict.fromkeys(found.path for found in find_headers(libraries.require("nvrtc"))))


def possible_dirs() -> list[str]:
    """Where a toolkit of any major would have its headers, for a machine with no NVRTC to tell which."""
    in_wheels = [folder for major in wheels.MAJORS for folder in wheels.include_dirs(major)]
    return in_wheels + [folder for root in wheels.toolkit_roots().values() for folder in _include_dirs(root)]


def dirs_beside(nvrtc: libraries.Library) -> list[str]:
    """Return the folders where the installation that holds this NVRTC would have its headers."""
    return _include_dirs(_root_of(nvrtc))


def _root_of(nvrtc: libraries.Library) -> str:
    return os.path.dirname(os.path.dirname(os.path.realpath(nvrtc.path)))


def _include_dirs(root: str) -> list[str]:
    return [os.path.join(root, inner, "include") for inner in _INSIDE_A_TOOLKIT]


@functools.cache
def find_headers(nvrtc: libraries.Library) -> tuple[HeaderDir, ...]:
    """Each part of the headers, from the first place that has it. Places of NVRTC's own release come first."""
    found: dict[str, HeaderDir] = {}
    for place in _best_first(_places(nvrtc), libraries.release_of_nvrtc(nvrtc)):
        for folder in place.folders:
            for part, landmark in LANDMARKS.items():
                for candidate in (folder, os.path.join(folder, "cccl")):
                    if part not in found and os.path.isfile(os.path.join(candidate, landmark)):
                        found[part] = HeaderDir(part, candidate, place.found_via)
        if len(found) == len(LANDMARKS):
            break
    return tuple(found.values())


def _best_first(places: Iterator[_Place], own: Release | None) -> Iterator[_Place]:
    others = []
    for place in places:
        if own is None or place.release in (own, None):
            yield place
        else:
            others.append(place)
    yield from others


def _places(nvrtc: libraries.Library) -> Iterator[_Place]:
    """Every place with headers of NVRTC's major. Looking costs more at each step."""
    major = libraries.major_of(nvrtc)
    in_wheels = wheels.include_dirs(major)
    yield _Place(in_wheels, libraries.FROM_WHEEL, next(filter(None, map(release_of, in_wheels)), None))
    if bundled := _unpack_bundled(nvrtc):
        yield _Place([bundled], "bundled with NVRTC", None)
    for found_via, root in {"beside NVRTC": _root_of(nvrtc), **wheels.toolkit_roots()}.items():
        for folder in _include_dirs(root):
            release = release_of(folder)
            if release and release[0] == major:
                yield _Place([os.path.abspath(folder)], found_via, release)


def release_of(folder: str) -> Release | None:
    """The CUDA release of a folder of headers."""
    try:
        with open(os.path.join(folder, "cuda_runtime_api.h"), "rb") as file:
            match = re.search(rb"#define CUDART_VERSION\s+(\d+)", file.read())
    except OSError:
        return None
    if match is None:
        return None
    number = int(match[1])
    return number // 1000, number % 1000 // 10


def _unpack_bundled(nvrtc: libraries.Library) -> str | None:
    """From 13.3, NVRTC carries headers of its own. They are unpacked once per build."""
    exported = loader.exported_names(nvrtc.path)
    if exported is not None and b"nvrtcInstallBundledHeaders" not in exported:
        return None
    build = hashlib.sha256(nvrtc.build.encode()).hexdigest()[:16]
    try:
        folder = os.path.join(user_cache_dir(), "cudalink", "headers", build)
        marker = os.path.join(folder, "complete")
        if os.path.exists(marker):
            return folder
        install = getattr(libraries.native("nvrtc"), "nvrtcInstallBundledHeaders", None)
        os.makedirs(folder, 0o700, exist_ok=True)
        if install is None or install(process.to_native(folder), 0, ctypes.byref(ctypes.c_char_p())):
            return None
        open(marker, "wb").close()
    except OSError:
        return None
    return folder


def find_libdevice(nvvm: libraries.Library) -> str:
    """The libdevice that came with this libNVVM, or failing that any."""
    above = os.path.dirname(os.path.dirname(nvvm.path))
    for folder in (above, os.path.join(above, "nvvm"), os.path.join(os.path.dirname(above), "nvvm")):
        if os.path.isfile(path := os.path.join(folder, "libdevice", "libdevice.10.bc")):
            return path
    from cuda.pathfinder import BitcodeLibNotFoundError, find_bitcode_lib

    try:
        return str(find_bitcode_lib("device"))
    except BitcodeLibNotFoundError:
        command = wheels.install_command("nvvm", libraries.preferred())
        raise ToolchainError(f"use_libdevice=True, but libdevice.10.bc was not found. Install it: {command}") from None


# Finding NVIDIA's programs.


def find_program(name: str) -> str | None:
    """The one from a wheel, else the one of NVRTC's toolkit or of another toolkit, else the one on PATH."""
    homes = [os.path.join(root, "cu13") for root in wheels.roots()]
    if nvrtc := libraries.locate("nvrtc"):
        homes.append(os.path.dirname(os.path.dirname(os.path.realpath(nvrtc.path))))
    homes += wheels.toolkit_roots().values()
    folders = os.pathsep.join(os.path.join(home, "bin") for home in homes)
    return shutil.which(name, path=folders) or shutil.which(name)


# tileiras, the program that assembles Tile IR.


class Assembler(NamedTuple):
    """`builds` are its own, and those of the ptxas and the libNVVM that it runs."""

    path: str
    builds: tuple[str, ...]


def find_tileiras() -> Assembler | None:
    path = find_program("tileiras")
    if path is None:
        return None
    folder = os.path.dirname(os.path.realpath(path))
    nvvm = wheels.loader_name("nvvm", 13)
    parts = [path, shutil.which("ptxas", path=folder)]
    parts += [os.path.join(folder, place, nvvm) for place in ("../lib", "../nvvm/lib64", "x86_64", "../nvvm/bin/x64")]
    builds = [_build_of(part, loader.stamp_of(part)) for part in parts if part and os.path.isfile(part)]
    return Assembler(path, tuple(builds))


@functools.cache
def _build_of(path: str, stamp: tuple[int, ...]) -> str:
    """These programs have no build ID, so they are hashed, once for as long as `stamp` stays the same."""
    return loader.build_of(path)


# Finding the device runtime, the static library that a kernel needs to launch another kernel.

# The library lies beside the headers of the CUDA runtime, in wheels and in toolkits.
_BESIDE_THE_HEADERS = ("lib/libcudadevrt.a", "lib64/libcudadevrt.a", "lib/x64/cudadevrt.lib", "lib/cudadevrt.lib")


def find_device_runtime(label: str, release: Release | None) -> str:
    """Return the path of the device runtime for code of this CUDA release. `label` names the code in errors.

    The runtime must have the same major version as the code. The newest runtime that is not newer than the code is
    preferred, because every linker that can read the code can also read that runtime.
    """
    release = release or (libraries.preferred(), 0)
    folders = possible_dirs()
    if nvrtc := libraries.locate("nvrtc"):
        folders += dirs_beside(nvrtc)
    found: dict[Release, str] = {}
    for folder in folders:
        paths = (os.path.normpath(os.path.join(folder, "..", place)) for place in _BESIDE_THE_HEADERS)
        path = next(filter(os.path.isfile, paths), None)
        if path and (own := release_of(folder)) and own[0] == release[0]:
            found.setdefault(own, path)
    if not found:
        raise ToolchainError(
            f"{label} needs the device runtime, for example because a kernel launches another kernel. But no "
            f"libcudadevrt.a of CUDA {release[0]} was found in NVIDIA's wheels or in a toolkit. "
            f"Set CUDA_HOME to a toolkit of CUDA {release[0]}, or run: "
            f'pip install "cuda-toolkit[cudart]=={dotted(release)}.*"'
        )
    return found[max((own for own in found if own <= release), default=min(found))]
