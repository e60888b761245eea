"""Fatbins, bare or inside a host object."""

from __future__ import annotations

import functools
import struct

from cudalink.arch import Arch, Release
from cudalink.formats import cubin, elf, ptx
from cudalink.formats.files import BINARY_LIMIT
from cudalink.formats.image import Damaged, Image, Symbols, Unit

_HEADER = struct.Struct("<4sHHQ")
_ENTRY = struct.Struct("<HHIQIIHHIIIQQQ")
_MAGIC = b"\x50\xed\x55\xba"
_KINDS = {1: "ptx", 2: "cubin", 8: "ltoir"}
_LZ4, _ZSTD, _OPAQUE, _SUFFIX_A, _SUFFIX_F = 0x2000, 0x8000, 0x10000, 0x100000, 0x200000
_LZ4_BEST_RATIO = 256


class Packed(Image):
    """An entry of a fatbin. It is unpacked only when more than its kind and architecture is asked for."""

    def __init__(self, entry: tuple[int, ...], payload: bytes) -> None:
        kind, _, _, _, packed_size, _, minor, major, number, _, _, self._flags, _, self._size = entry
        self._payload = payload[:packed_size] if self._flags & (_LZ4 | _ZSTD) else payload
        self._isa = (major, minor)
        self.kind = _KINDS.get(kind)
        if self.kind:
            self.arch = Arch(number, "a" if self._flags & _SUFFIX_A else "f" if self._flags & _SUFFIX_F else "")

    def _unpack(self) -> bytes | None:
        if self._flags & _OPAQUE or self.kind not in ("ptx", "cubin"):
            return None
        if self._flags & (_LZ4 | _ZSTD):
            try:
                data = _zstd(self._payload, self._size) if self._flags & _ZSTD else _lz4(self._payload, self._size)
            except ImportError:
                return None
            if data is None or len(data) != self._size:
                raise Damaged("is damaged: a compressed image in it does not unpack")
            return data
        return self._payload

    @functools.cached_property
    def _inner(self) -> Image:
        data = self._unpack()
        if data is not None and self.kind == "ptx":
            return ptx.Ptx(data.rstrip(b"\0"))
        return cubin.Cubin(data) if data is not None and elf.is_elf64(data) else Image()

    @property
    def relocatable(self) -> bool | None:  # type: ignore[override]
        return self._inner.relocatable if self.kind == "cubin" else True if self.kind else None

    @functools.cached_property
    def toolkit(self) -> Release | None:
        return self._inner.toolkit

    @property
    def needs(self) -> Release | None:
        return ptx.release_of_isa(self._isa) if self.kind == "ptx" else self.toolkit

    @functools.cached_property
    def symbols(self) -> Symbols | None:
        return self._inner.symbols

    def text(self) -> bytes | None:
        return self._inner.text()


def _zstd(payload: bytes, size: int) -> bytes | None:
    import zstandard

    try:
        if size > BINARY_LIMIT or zstandard.frame_content_size(payload) not in (size, -1):
            return None
        return zstandard.ZstdDecompressor().decompress(payload, max_output_size=size)
    except zstandard.ZstdError:
        return None


def _lz4(payload: bytes, size: int) -> bytes | None:
    import lz4.block

    if not 0 < size < min(BINARY_LIMIT, _LZ4_BEST_RATIO * len(payload)):
        return None
    try:
        return bytes(lz4.block.decompress(payload, uncompressed_size=size))
    except lz4.block.LZ4BlockError:
        return None


def read_fatbins(data: bytes, member: str = "", *, whole_program: bool = False) -> list[Unit]:
    """Read fatbins that follow one another, as they do in a section of a host file."""
    units: list[Unit] = []
    at = 0
    while (at := data.find(_MAGIC, at)) >= 0:
        if at + _HEADER.size > len(data):
            raise Damaged("is truncated: it ends inside a fatbin header")
        _, version, header_size, size = _HEADER.unpack_from(data, at)
        if version != 1:
            return [*units, Unit((Image(),), member)]
        start, at = at + header_size, at + header_size + size
        if header_size < _HEADER.size or at > len(data):
            raise Damaged(f"is truncated: its fatbin header describes {at} bytes, and it has {len(data)}")
        if images := _read_entries(data, start, at):
            units.append(Unit(images, member, whole_program))
    return units


def _read_entries(data: bytes, at: int, end: int) -> tuple[Image, ...]:
    images = []
    while at < end:
        entry = _ENTRY.unpack_from(data, at) if at + _ENTRY.size <= end else (0, 0, 0, 0)
        start, at = at + entry[2], at + entry[2] + entry[3]
        if entry[2] < _ENTRY.size or at > end:
            raise Damaged("is damaged: the entries of its fatbin do not fit inside it")
        images.append(Packed(entry, data[start:at]))
    return tuple(images)


def read_object(data: bytes, member: str = "") -> list[Unit]:
    """Read the device code of a host object. One that is not ELF, such as COFF, is a single unknown unit."""
    if not elf.is_elf64(data):
        return [Unit((Image(),), member)]
    host = elf.Elf(data)
    relocatable = read_fatbins(host.section("__nv_relfatbin"), member)
    # After a device link a file has both sections, and the second repeats the first.
    return relocatable or read_fatbins(host.section(".nv_fatbin"), member, whole_program=True)
