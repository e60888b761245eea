"""The CUDA and CCCL headers that match the NVRTC in use, and libdevice."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os

from cudalink.errors import ToolchainError
from cudalink.records import Frozen
from cudalink.toolchain import libraries, loader, wheels

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

LANDMARKS = {"CUDA": "cuda_fp16.h", "CCCL": "cuda/std/type_traits", "CRT": "crt/host_defines.h"}


class HeaderDir(Frozen):
    part: str
    path: str
    found_via: str


def user_cache_dir() -> str:
    home = os.path.expanduser("~")
    if wheels.WINDOWS:
        return os.environ.get("LOCALAPPDATA") or os.path.join(home, "AppData", "Local")
    return os.environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")


@functools.cache
def find_headers(nvrtc: libraries.Library) -> tuple[HeaderDir, ...]:
    """Each part of the headers, from the first place that has it for NVRTC's own major."""
    found: dict[str, HeaderDir] = {}
    for folder, found_via in _places(nvrtc):
        for part, landmark in LANDMARKS.items():
            for candidate in (folder, os.path.join(folder, "cccl")):
                if part not in found and os.path.isfile(os.path.join(candidate, landmark)):
                    found[part] = HeaderDir(part, candidate, found_via)
        if len(found) == len(LANDMARKS):
            break
    return tuple(found.values())


def _places(nvrtc: libraries.Library) -> Iterator[tuple[str, str]]:
    major = libraries.major_of(nvrtc)
    for folder in wheels.include_dirs(major):
        yield folder, libraries.FROM_WHEEL
    if bundled := _unpack_bundled(nvrtc):
        yield bundled, "bundled with NVRTC"
    roots = {
        "beside NVRTC": os.path.dirname(os.path.dirname(os.path.realpath(nvrtc.path))),
        **{f"from {name}": os.environ.get(name, "") for name in ("CONDA_PREFIX", "CUDA_PATH", "CUDA_HOME")},
        "from the default toolkit": "/usr/local/cuda",
    }
    for found_via, root in roots.items():
        for inner in ("", "targets/x86_64-linux", "targets/sbsa-linux", "Library") if root else ():
            folder = os.path.abspath(os.path.join(root, inner, "include"))
            release = release_of(folder)
            if release and release[0] == major:
                yield folder, found_via


def release_of(folder: str) -> tuple[int, int] | None:
    """The CUDA release of a folder of headers."""
    try:
        with open(os.path.join(folder, "cuda_runtime_api.h"), "rb") as file:
            number = int(file.read().partition(b"#define CUDART_VERSION")[2][:32].split()[0])
    except (OSError, ValueError, IndexError):
        return None
    return number // 1000, number % 1000 // 10


def _unpack_bundled(nvrtc: libraries.Library) -> str | None:
    """From 13.3, NVRTC carries headers of its own. They are unpacked once per build."""
    folder = os.path.join(
        user_cache_dir(), "cudalink", "headers", hashlib.sha256(nvrtc.build.encode()).hexdigest()[:16]
    )
    marker = os.path.join(folder, "complete")
    if os.path.exists(marker):
        return folder
    exported = loader.exported_names(nvrtc.path)
    if exported is not None and b"nvrtcInstallBundledHeaders" not in exported:
        return None
    install = getattr(libraries.native("nvrtc"), "nvrtcInstallBundledHeaders", None)
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        if install is None or install(os.fsencode(folder), 0, ctypes.byref(ctypes.c_char_p())):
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
        command = wheels.install_command("nvvm", libraries.preferred_major())
        raise ToolchainError(f"use_libdevice=True, but libdevice.10.bc was not found. Install it: {command}") from None
