"""Ask the operating system's dynamic loader what is loaded, and read facts from a library's file.

Nothing here loads a library: that is the job of libraries.py, which uses these functions to identify a library before
it is loaded. A library is identified by its *build*: a string that is the same for every copy of the same binary, on
any machine, and that differs for every other binary. Builds are part of cache keys.
"""

import ctypes
import functools
import hashlib
import mmap
import os
import struct
import sys
from collections.abc import Callable
from typing import NamedTuple

from cudalink.formats import elf
from cudalink.formats.image import Damaged

# An ELF program header: its type, its offset in the file, its address in memory and its size.
_SEGMENT = struct.Struct("<I4xQQ8xQ16x")
# The header of an ELF note: the size of its name, the size of its body and its type.
_NOTE = struct.Struct("<III")
_PT_NOTE = 4
_GNU_BUILD_ID = 3
# The request that makes dlinfo return a library's link map.
_RTLD_DI_LINKMAP = 2
# Windows libraries are in the PE format.
_PE_HEADER_OFFSET_AT, _PE_FILE_HEADER_SIZE = 0x3C, 24
# The number of sections, the size of the optional header, and the address and size of the export directory.
_PE_HEADER = struct.Struct("<6xH12xH2x112xII")
# A section's size, its address in memory and its offset in the file.
_PE_SECTION = struct.Struct("<8xII4xI16x")


class LoadedFile(NamedTuple):
    """A library that is in memory.

    Attributes:
        path: The full path that it was loaded from.
        build: Identifies the code in memory, which may be older than the file that is now at `path`.
    """

    path: str
    build: str


class _LinkMap(ctypes.Structure):
    """The first fields of glibc's ``struct link_map``, from <link.h>. The loader has a linked list of these records."""

    _fields_ = (
        ("bias", ctypes.c_void_p),
        ("name", ctypes.c_char_p),
        ("dynamic_section", ctypes.c_void_p),
        ("next", ctypes.c_void_p),
    )


class _DlInfo(ctypes.Structure):
    """glibc's ``Dl_info``, from <dlfcn.h>. `base` is the address at which the library starts in memory."""

    _fields_ = (
        ("file", ctypes.c_char_p),
        ("base", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
    )


def already_loaded(name: str) -> ctypes.CDLL | None:
    """Return the library of this file name if the process has loaded it, and otherwise None. Never load it."""
    if sys.platform == "win32":
        get_handle = ctypes.WinDLL("kernel32").GetModuleHandleW
        get_handle.restype = ctypes.c_void_p
        handle = get_handle(name)
    else:
        handle = _libc().dlopen(os.fsencode(name), os.RTLD_NOLOAD | os.RTLD_LAZY)
    if not handle:
        return None
    return ctypes.CDLL(name, handle=handle)


def watch_loads() -> Callable[[], bool]:
    """Return a quick function that says whether the process may have loaded any library since this call.

    It saves calling `already_loaded` again, which searches the disk and would double the time of a cache hit. Where the
    loader's list cannot be watched, as on Windows, the function always returns True.
    """
    if sys.platform == "linux":
        last = _link_map(_libc())
        while last.next:
            last = _LinkMap.from_address(last.next)
        # The loader appends each new library to the list. Opening the last library again keeps its record from
        # being freed, so that the record's `next` can be read later.
        if pinned := already_loaded(os.fsdecode(last.name)):
            record = _link_map(pinned)
            return lambda: record.next is not None
    return lambda: True


def identify(library: ctypes.CDLL) -> LoadedFile:
    """Return the path and the build of a loaded library."""
    if sys.platform == "win32":
        buffer = ctypes.create_unicode_buffer(32768)
        ctypes.WinDLL("kernel32").GetModuleFileNameW(ctypes.c_void_p(library._handle), buffer, len(buffer))
        return LoadedFile(buffer.value, build_of(buffer.value))
    location = _DlInfo()
    _libc().dladdr(ctypes.c_void_p(_link_map(library).dynamic_section), ctypes.byref(location))
    path = os.path.abspath(os.fsdecode(location.file))
    # The file may have been upgraded since it was loaded. What counts is the code in memory.
    in_memory = _build_id(lambda at, size: ctypes.string_at(location.base + at, size), mapped=True)
    on_disk = build_of(path)
    if on_disk.startswith(in_memory):
        return LoadedFile(path, on_disk)
    return LoadedFile(path, in_memory)


def stamp_of(path: str) -> tuple[int, ...]:
    """Return a value that changes when the file is modified or replaced. It is empty if the file is missing."""
    try:
        status = os.stat(path)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_ctime_ns


def build_of(path: str) -> str:
    """Return the build of a library or a program: its GNU build ID, or else a digest, followed by the file's size.

    A file that cannot be read gets a random build, which matches no cache entry.
    """
    try:
        with open(path, "rb") as file:

            def read(at: int, size: int) -> bytes:
                file.seek(at)
                return file.read(size)

            head = read(0, 4096)
            if head.startswith(b"MZ"):
                # The header of a Windows library holds the link time and a checksum of the file.
                identifier = hashlib.sha256(head).hexdigest()
            else:
                identifier = _build_id(read, mapped=False)
            if not identifier:
                file.seek(0)
                identifier = hashlib.file_digest(file, "sha256").hexdigest()
            return f"{identifier}-{os.fstat(file.fileno()).st_size}"
    except (OSError, struct.error):
        return f"unreadable-{os.urandom(16).hex()}"


def exported_names(path: str) -> list[bytes] | None:
    """Return the names of a library's dynamic symbols without loading it, or None if the file is unreadable."""
    try:
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if data[:2] == b"MZ":
                return _exports_of_dll(data).split(b"\0")
            if not elf.is_elf64(data):
                return None
            return elf.Elf(data).section(".dynstr").split(b"\0")
    except (OSError, ValueError, struct.error, Damaged):
        return None


@functools.cache
def _libc() -> ctypes.CDLL:
    """Return the C library, for its functions dlopen, dlinfo and dladdr."""
    libc = ctypes.CDLL(None)
    libc.dlopen.restype = ctypes.c_void_p
    return libc


def _link_map(library: ctypes.CDLL) -> _LinkMap:
    """Return the loader's own record of the library. It is not a copy, so it shows later changes."""
    record = ctypes.POINTER(_LinkMap)()
    _libc().dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(record))
    return record.contents


def _build_id(read: Callable[[int, int], bytes], *, mapped: bool) -> str:
    """Return the GNU build ID of an ELF file in hexadecimal, or "" if there is none.

    ``read(offset, size)`` reads from the file, or from the loaded library's memory if `mapped` is True.
    """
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
    """Round up to a multiple of 4, to which the parts of an ELF note are aligned."""
    return (size + 3) // 4 * 4


def _exports_of_dll(data: mmap.mmap) -> bytes:
    """Return the export directory of a 64-bit Windows library. It ends with the names, separated by NUL bytes."""
    (header_at,) = struct.unpack_from("<I", data, _PE_HEADER_OFFSET_AT)
    section_count, optional_size, address, size = _PE_HEADER.unpack_from(data, header_at)
    for number in range(section_count):
        at = header_at + _PE_FILE_HEADER_SIZE + optional_size + number * _PE_SECTION.size
        section_size, section_address, offset = _PE_SECTION.unpack_from(data, at)
        if 0 <= address - section_address < section_size:
            start = offset + address - section_address
            return data[start : start + size]
    raise Damaged("has no exports")
