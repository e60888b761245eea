"""The parts of 64-bit little-endian ELF that cubins, host objects and shared libraries have in common."""

from __future__ import annotations

import functools
import struct

from cudalink.formats.image import Damaged

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from mmap import mmap

MAGIC = b"\x7fELF"
SYMTAB = 2
_HEADER = struct.Struct("<16xHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_STORED_IN_FILE = frozenset((1, 2, 3, 4, 7, 9))  # other types, CUDA's included, may have a size and no bytes
_ESCAPE = 0xFFFF


def is_elf64(data: bytes | mmap) -> bool:
    return data[:6] == MAGIC + b"\2\1"


class Strings:
    """A string table. Overlapping names could make reading quadratic, so the total read is capped."""

    def __init__(self, table: bytes) -> None:
        self._table = table
        self._budget = 64 * len(table) + 4096

    def __getitem__(self, offset: int) -> str:
        end = self._table.find(b"\0", offset)
        self._budget -= end - offset
        if end < 0 or self._budget < 0:
            raise Damaged("is damaged: a name lies outside its string table")
        return self._table[offset:end].decode("utf-8", "replace")


class Elf:
    """An ELF file whose tables and sections are known to lie inside it."""

    def __init__(self, data: bytes | mmap) -> None:
        self._data = data
        self._require(_HEADER.size)
        header = _HEADER.unpack_from(data)
        self.type, _, self.version, _, segments_at, sections_at, self.flags = header[:7]
        segment_size, segment_count, section_size, count, names_index = header[8:]
        if section_size != _SECTION.size or not sections_at:
            raise Damaged("is damaged: it has no ELF section table")
        self._require(max(segments_at + segment_size * segment_count, sections_at + section_size))
        first = _SECTION.unpack_from(data, sections_at)
        count = count or first[5]
        self._require(sections_at + count * section_size)
        self._sections = list(_SECTION.iter_unpack(data[sections_at : sections_at + count * section_size]))
        self._require(max([0] + [s[4] + s[5] for s in self._sections if s[1] in _STORED_IN_FILE]))
        self._names = self._content(first[6] if names_index == _ESCAPE else names_index)

    @functools.cached_property
    def _index(self) -> dict[str, int]:
        names = Strings(self._names)
        return {names[section[0]]: index for index, section in enumerate(self._sections)}

    def _require(self, size: int) -> None:
        if size > len(self._data):
            raise Damaged(f"is truncated: its header describes {size} bytes, and it has {len(self._data)}")

    def _content(self, index: int) -> bytes:
        if index >= len(self._sections):
            raise Damaged("is damaged: it refers to a section that it does not have")
        offset, size = self._sections[index][4:6]
        return self._data[offset : offset + size]

    def section(self, name: str) -> bytes:
        """The bytes of a section; empty if there is none."""
        wanted = name.encode() + b"\0"
        for index, section in enumerate(self._sections):
            if self._names.startswith(wanted, section[0]):
                return self._content(index)
        return b""

    def section_size(self, name: str) -> int:
        return self._sections[self._index[name]][5] if name in self._index else 0

    def symbols(self) -> tuple[Strings, Iterator[tuple[int, ...]]]:
        """The names, and rows of (name offset, info, other, section, value, size)."""
        for index, section in enumerate(self._sections):
            if section[1] == SYMTAB:
                if section[5] % _SYMBOL.size:
                    raise Damaged("is damaged: its symbol table ends inside an entry")
                return Strings(self._content(section[6])), _SYMBOL.iter_unpack(self._content(index))
        return Strings(b""), iter(())
