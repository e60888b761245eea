"""Fatbins, bare or inside a host object."""

import functools
import struct
from typing import NamedTuple

from cudalink.arch import Arch, Release
from cudalink.formats import cubin, elf, packing, ptx, recorded_flags
from cudalink.formats.image import Damaged, Image, Prototype, Symbols, Unit

MAGIC = b"\x50\xed\x55\xba"
_HEADER = struct.Struct("<4xHHQ")
_ENTRY = struct.Struct("<H2xIQIIHHI8xQ8xQ")
# An entry's `options_at` leads to the offset and the length of a command line. Offsets count from the entry's start.
_TEXT_PLACE = struct.Struct("<II")
_KINDS = {1: "ptx", 2: "cubin", 8: "ltoir"}
_LZ4, _ZSTD, _OPAQUE = 0x2000, 0x8000, 0x10000
_SUFFIXES = {0x100000: "a", 0x200000: "f"}


class _Entry(NamedTuple):
    kind: int
    header_size: int
    payload_size: int
    packed_size: int
    options_at: int
    isa_minor: int
    isa_major: int
    arch_number: int
    flags: int
    unpacked_size: int


class Packed(Image):
    """An entry of a fatbin. It is unpacked only when more than its kind and architecture is asked for."""

    def __init__(self, entry: _Entry, header: bytes, payload: bytes) -> None:
        self._entry = entry
        self._header = header
        self._payload = payload
        self.kind = _KINDS.get(entry.kind)
        if self.kind:
            suffix = next((letter for bit, letter in _SUFFIXES.items() if entry.flags & bit), "")
            self.arch = Arch(entry.arch_number, suffix)

    def _unpack(self) -> bytes | None:
        entry = self._entry
        if entry.flags & _OPAQUE or self.kind not in ("ptx", "cubin"):
            return None
        if not entry.flags & (_LZ4 | _ZSTD):
            return self._payload
        unpack = packing.unpack_zstd if entry.flags & _ZSTD else packing.unpack_lz4
        try:
            data = unpack(self._payload[: entry.packed_size], entry.unpacked_size)
        except ImportError:
            return None
        if data is None or len(data) != entry.unpacked_size:
            raise Damaged("is damaged: a compressed image in it does not unpack")
        return data

    @functools.cached_property
    def _inner(self) -> Image:
        data = self._unpack()
        if data is None:
            return Image()
        if self.kind == "ptx":
            return ptx.Ptx(data.rstrip(b"\0"))
        if elf.is_elf64(data):
            return cubin.Cubin(data)
        return Image()

    @property
    def relocatable(self) -> bool | None:
        if self.kind in ("ptx", "ltoir"):
            return True
        return self._inner.relocatable

    @property
    def toolkit(self) -> Release | None:
        return self._inner.toolkit

    @property
    def needs(self) -> Release | None:
        if self.kind == "ptx":
            return ptx.release_of_isa((self._entry.isa_major, self._entry.isa_minor))
        return self.toolkit

    @property
    def symbols(self) -> Symbols | None:
        return self._inner.symbols

    def prototype(self, name: str) -> Prototype | None:
        return self._inner.prototype(name)

    def text(self) -> bytes | None:
        return self._inner.text()

    def machine_code(self) -> bytes | None:
        return self._inner.machine_code()

    def unpacked(self) -> Image:
        return self._inner

    def as_fatbin(self) -> bytes:
        size = len(self._header) + len(self._payload)
        return b"".join([MAGIC, _HEADER.pack(1, _HEADER.size, size)[len(MAGIC) :], self._header, self._payload])

    def recorded_options(self) -> dict[str, object]:
        at = self._entry.options_at
        if not _ENTRY.size <= at <= len(self._header) - _TEXT_PLACE.size:
            return {}
        start, length = _TEXT_PLACE.unpack_from(self._header, at)
        return recorded_flags.read(self._header[start : start + length].decode("ascii", "replace"))

    def unpacked_size(self) -> int:
        if self._entry.flags & (_LZ4 | _ZSTD):
            return self._entry.unpacked_size
        return 0

    def is_irregular(self) -> bool:
        return self._inner.is_irregular()


def read_fatbins(data: bytes, member: str = "", *, whole_program: bool = False) -> list[Unit]:
    """Read fatbins that follow one another, as they do in a section of a host file."""
    units: list[Unit] = []
    at = data.find(MAGIC)
    while at >= 0:
        if at + _HEADER.size > len(data):
            raise Damaged("is truncated: it ends inside a fatbin header")
        version, header_size, size = _HEADER.unpack_from(data, at)
        if version != 1:
            return [*units, Unit((Image(),), member)]
        start = at + header_size
        end = start + size
        if header_size < _HEADER.size or end > len(data):
            raise Damaged(f"is truncated: its fatbin header describes {end} bytes, and it has {len(data)}")
        if images := _read_entries(data, start, end):
            units.append(Unit(images, member, whole_program))
        at = data.find(MAGIC, end)
    return units


def _read_entries(data: bytes, at: int, end: int) -> tuple[Image, ...]:
    misfit = Damaged("is damaged: the entries of its fatbin do not fit inside it")
    images = []
    while at < end:
        if at + _ENTRY.size > end:
            raise misfit
        entry = _Entry(*_ENTRY.unpack_from(data, at))
        header_at, start = at, at + entry.header_size
        at = start + entry.payload_size
        if entry.header_size < _ENTRY.size or at > end:
            raise misfit
        images.append(Packed(entry, data[header_at:start], data[start:at]))
    return tuple(images)


def read_object(data: bytes, member: str = "") -> list[Unit]:
    """Read the device code of a host object. One that is not ELF, such as COFF, is a single unknown unit."""
    if not elf.is_elf64(data):
        return [Unit((Image(),), member)]
    host = elf.Elf(data)
    relocatable = read_fatbins(host.section("__nv_relfatbin"), member)
    # After a device link a file has both sections, and the second repeats the first.
    return relocatable or read_fatbins(host.section(".nv_fatbin"), member, whole_program=True)
