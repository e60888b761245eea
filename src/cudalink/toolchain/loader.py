"""Questions for the system's loader and for library files: is it loaded, which build is it, what does it export."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import os
import struct
import sys

from cudalink.formats.elf import Elf, is_elf64
from cudalink.formats.image import Damaged

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_PT_NOTE, _GNU_BUILD_ID = 4, 3
_RTLD_DI_LINKMAP = 2


def already_loaded(name: str) -> ctypes.CDLL | None:
    if sys.platform == "win32":
        get_handle = ctypes.WinDLL("kernel32").GetModuleHandleW
        get_handle.restype = ctypes.c_void_p
        handle = get_handle(name)
        return ctypes.CDLL(name, handle=handle) if handle else None
    handle = _libc().dlopen(os.fsencode(name), os.RTLD_NOLOAD | os.RTLD_LAZY)
    return ctypes.CDLL(name, handle=handle) if handle else None


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = ctypes.c_void_p
    return libc


def _link_map(handle: int) -> Any:
    """The loader's record of a library. It starts with: load bias, name, dynamic section, next record."""
    record = ctypes.POINTER(ctypes.c_void_p)()
    _libc().dlinfo(ctypes.c_void_p(handle), _RTLD_DI_LINKMAP, ctypes.byref(record))
    return record


def watch_loads() -> Callable[[], bool]:
    """A quick test of whether any library may have been loaded after this call. Asking by name searches the disk."""
    if sys.platform == "linux":
        last = _link_map(_libc()._handle)
        while last[3]:
            last = ctypes.cast(last[3], type(last))
        # New libraries go after the last one. Opening that again keeps its record from being freed.
        if pinned := already_loaded(os.fsdecode(ctypes.string_at(last[1]))):
            record = _link_map(pinned._handle)
            return lambda: record[3] is not None
    return lambda: True


def identify(library: ctypes.CDLL) -> tuple[str, str]:
    """The path and the build of a loaded library."""
    if sys.platform == "win32":
        buffer = ctypes.create_unicode_buffer(32768)
        ctypes.WinDLL("kernel32").GetModuleFileNameW(ctypes.c_void_p(library._handle), buffer, len(buffer))
        return buffer.value, build_of(buffer.value)
    place = (ctypes.c_void_p * 4)()  # Dl_info, which starts with: name, base address
    _libc().dladdr(ctypes.c_void_p(_link_map(library._handle)[2]), place)
    path, base = os.path.abspath(os.fsdecode(ctypes.string_at(place[0] or b""))), place[1] or 0
    # The file may have been upgraded since it was loaded. What counts is the code in memory.
    in_memory = _build_id(lambda at, size: ctypes.string_at(base + at, size), mapped=True)
    on_disk = build_of(path)
    return path, on_disk if on_disk.startswith(in_memory) else in_memory


def build_of(path: str) -> str:
    """Names a library's exact build, the same on every machine: its size, and its build ID or else a digest."""
    try:
        with open(path, "rb") as file:

            def read(at: int, size: int) -> bytes:
                file.seek(at)
                return file.read(size)

            head = read(0, 4096)
            if head.startswith(b"MZ"):  # a PE header holds the link time and a checksum of the file
                mark = hashlib.sha256(head).hexdigest()
            elif not (mark := _build_id(read, mapped=False)):
                file.seek(0)
                mark = hashlib.file_digest(file, "sha256").hexdigest()
            return f"{mark}-{os.fstat(file.fileno()).st_size}"
    except (OSError, struct.error):
        return f"unreadable-{os.urandom(16).hex()}"


def _build_id(read: Callable[[int, int], bytes], *, mapped: bool) -> str:
    header = read(0, 64)
    if not is_elf64(header):
        return ""
    table_at, count = struct.unpack_from("<Q16xH", header, 32)
    for kind, _, offset, address, _, size, _, _ in struct.iter_unpack("<IIQQQQQQ", read(table_at, 56 * count)):
        notes = read(address if mapped else offset, size) if kind == _PT_NOTE else b""
        while len(notes) >= 12:
            name_size, body_size, note = struct.unpack_from("<III", notes)
            body = 12 + (name_size + 3) // 4 * 4
            if note == _GNU_BUILD_ID and notes[12:16] == b"GNU\0":
                return notes[body : body + body_size].hex()
            notes = notes[body + (body_size + 3) // 4 * 4 :]
    return ""


def exported_names(path: str) -> list[bytes] | None:
    """The dynamic symbol names of a library, read without loading it. None when that cannot be done."""
    import mmap

    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return Elf(data).section(".dynstr").split(b"\0") if is_elf64(data) else None
    except (OSError, ValueError, Damaged):
        return None
