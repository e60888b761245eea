"""Questions for the system's loader and for library files: is it loaded, which build is it, what does it export."""

import ctypes
import hashlib
import mmap
import os
import struct
import sys
from collections.abc import Callable
from typing import NamedTuple

from cudalink.formats import elf
from cudalink.formats.image import Damaged

_SEGMENT = struct.Struct("<I4xQQ8xQ16x")
_NOTE = struct.Struct("<III")
_PT_NOTE = 4
_GNU_BUILD_ID = 3
_RTLD_DI_LINKMAP = 2
_PE_HEADER_OFFSET_AT, _PE_FILE_HEADER_SIZE = 0x3C, 24
_PE_HEADER = struct.Struct("<6xH12xH2x112xII")
_PE_SECTION = struct.Struct("<8xII4xI16x")


class LoadedFile(NamedTuple):
    path: str
    build: str


class _LinkMap(ctypes.Structure):
    """The start of the loader's record of one library, from <link.h>."""

    _fields_ = (
        ("bias", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("dynamic_section", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


class _DlInfo(ctypes.Structure):
    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = ctypes.c_void_p
    return libc


def already_loaded(name: str) -> ctypes.CDLL | None:
    if sys.platform == "win32":
        get_handle = ctypes.WinDLL("kernel32").GetModuleHandleW
        get_handle.restype = ctypes.c_void_p
        handle = get_handle(name)
    else:
        handle = _libc().dlopen(os.fsencode(name), os.RTLD_NOLOAD | os.RTLD_LAZY)
    if not handle:
        return None
    return ctypes.CDLL(name, handle=handle)


def _link_map(library: ctypes.CDLL) -> _LinkMap:
    record = ctypes.POINTER(_LinkMap)()
    _libc().dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(record))
    return record.contents


def watch_loads() -> Callable[[], bool]:
    """Return a test of whether any library may have been loaded since this call.

    Asking for a library by name searches the disk, which would double the time of a cache hit.
    """
    if sys.platform == "linux":
        last = _link_map(_libc())
        while last.next:
            last = _LinkMap.from_address(last.next)
        # New libraries go after the last one. Opening that one again keeps its record from being freed.
        if pinned := already_loaded(os.fsdecode(last.name)):
            record = _link_map(pinned)
            return lambda: record.next is not None
    return lambda: True


def identify(library: ctypes.CDLL) -> LoadedFile:
    if sys.platform == "win32":
        buffer = ctypes.create_unicode_buffer(32768)
        ctypes.WinDLL("kernel32").GetModuleFileNameW(ctypes.c_void_p(library._handle), buffer, len(buffer))
        return LoadedFile(buffer.value, build_of(buffer.value))
    place = _DlInfo()
    _libc().dladdr(ctypes.c_void_p(_link_map(library).dynamic_section), ctypes.byref(place))
    path = os.path.abspath(os.fsdecode(place.file))
    # The file may have been upgraded since it was loaded. What counts is the code in memory.
    in_memory = _build_id(lambda at, size: ctypes.string_at(place.base + at, size), mapped=True)
    on_disk = build_of(path)
    if on_disk.startswith(in_memory):
        return LoadedFile(path, on_disk)
    return LoadedFile(path, in_memory)


def stamp_of(path: str) -> tuple[int, ...]:
    """A value that changes when the file is replaced."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def build_of(path: str) -> str:
    """Name a library's exact build, the same on every machine: its build ID or else a digest, and its size."""
    try:
        with open(path, "rb") as file:

            def read(at: int, size: int) -> bytes:
                file.seek(at)
                return file.read(size)

            head = read(0, 4096)
            if head.startswith(b"MZ"):
                # The header of a Windows library holds the link time and a checksum of the file.
                mark = hashlib.sha256(head).hexdigest()
            else:
                mark = _build_id(read, mapped=False)
            if not mark:
                file.seek(0)
                mark = hashlib.file_digest(file, "sha256").hexdigest()
            return f"{mark}-{os.fstat(file.fileno()).st_size}"
    except (OSError, struct.error):
        return f"unreadable-{os.urandom(16).hex()}"


def _build_id(read: Callable[[int, int], bytes], *, mapped: bool) -> str:
    """The GNU build ID, or "". `read` takes an offset into the file, or into the library's memory if `mapped`."""
    start = read(0, 64)
    if not elf.is_elf64(start):
        return ""
    header = elf.read_header(start)
    segments = read(header.segments_at, _SEGMENT.size * header.segment_count)
    for kind, offset, address, size in _SEGMENT.iter_unpack(segments):
        if kind != _PT_NOTE:
            continue
        notes = read(address if mapped else offset, size)
        while len(notes) >= _NOTE.size:
            name_size, body_size, note = _NOTE.unpack_from(notes)
            body_at = _NOTE.size + _padded(name_size)
            if note == _GNU_BUILD_ID and notes[_NOTE.size : body_at] == b"GNU\0":
                return notes[body_at : body_at + body_size].hex()
            notes = notes[body_at + _padded(body_size) :]
    return ""


def _padded(size: int) -> int:
    return (size + 3) // 4 * 4


def exported_names(path: str) -> list[bytes] | None:
    """The dynamic symbol names of a library, read without loading it. None when that cannot be done."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:2] == b"MZ":
                return _exports_of_dll(data).split(b"\0")
            if not elf.is_elf64(data):
                return None
            return elf.Elf(data).section(".dynstr").split(b"\0")
    except (OSError, ValueError, struct.error, Damaged):
        return None


def _exports_of_dll(data: mmap.mmap) -> bytes:
    """The export directory of a 64-bit Windows library, which ends with the names."""
    (header_at,) = struct.unpack_from("<I", data, _PE_HEADER_OFFSET_AT)
    section_count, optional_size, address, size = _PE_HEADER.unpack_from(data, header_at)
    for number in range(section_count):
        at = header_at + _PE_FILE_HEADER_SIZE + optional_size + number * _PE_SECTION.size
        section_size, section_address, offset = _PE_SECTION.unpack_from(data, at)
        if 0 <= address - section_address < section_size:
            start = offset + address - section_address
            return data[start : start + size]
    raise Damaged("has no exports")
