"""The parts of 64-bit little-endian ELF that cubins, host objects and shared libraries have in common."""

import struct
from collections.abc import Iterator
from itertools import repeat
from mmap import mmap
from typing import NamedTuple

from cudalink.formats.image import Damaged

MAGIC = b"\x7fELF"
SYMTAB, RELA, NOBITS, REL = 2, 4, 8, 9
FIRST_RESERVED_INDEX = 0xFF00
UNDEFINED = 0
_WEAK = 2
_SECTION_SYMBOL, _FILE_SYMBOL = 3, 4
SYMBOL = struct.Struct("<IBBHQQ")
_HEADER = struct.Struct("<16xHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
# Sections of other types, CUDA's included, may have a size and no bytes.
_STORED_IN_FILE = frozenset((1, SYMTAB, 3, RELA, 7, REL))
# A header field with this value is too small, and the first section holds the number in its place.
_IN_FIRST_SECTION = 0xFFFF


class Header(NamedTuple):
    type: int
    machine: int
    version: int
    entry: int
    segments_at: int
    sections_at: int
    flags: int
    header_size: int
    segment_size: int
    segment_count: int
    section_size: int
    section_count: int
    names_section: int


class Section(NamedTuple):
    name_at: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Symbol(NamedTuple):
    number: int
    name: str
    binding: int
    type: int
    other: int
    section: int
    size: int


def is_elf64(data: bytes | mmap) -> bool:
    return data[:6] == MAGIC + b"\2\1"


def read_header(data: bytes | mmap) -> Header:
    return Header(*_HEADER.unpack_from(data))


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
    """An ELF file whose tables, sections and section names are known to lie inside it."""

    def __init__(self, data: bytes | mmap) -> None:
        self.data = data
        self._require(_HEADER.size)
        self.header = read_header(data)
        self.sections = self._read_sections()
        names_section = self.header.names_section
        if names_section == _IN_FIRST_SECTION:
            names_section = self.sections[0].link
        self._names = self._content_at(names_section)
        self._check_sections()

    def _read_sections(self) -> list[Section]:
        header = self.header
        if header.section_size != _SECTION.size or not header.sections_at:
            raise Damaged("is damaged: it has no ELF section table")
        self._require(header.segments_at + header.segment_size * header.segment_count)
        self._require(header.sections_at + _SECTION.size)
        count = header.section_count or Section(*_SECTION.unpack_from(self.data, header.sections_at)).size or 1
        end = header.sections_at + count * _SECTION.size
        self._require(end)
        # This is `Section._make`, without the cost of a call in Python for each row.
        return list(map(tuple.__new__, repeat(Section), _SECTION.iter_unpack(self.data[header.sections_at : end])))

    def _check_sections(self) -> None:
        self._require(max([s.offset + s.size for s in self.sections if s.type in _STORED_IN_FILE], default=0))
        last_name_end = self._names.rfind(b"\0")
        for section in self.sections:
            if section.name_at > last_name_end:
                raise Damaged("is damaged: the name of a section lies outside its string table")
            if section.alignment.bit_count() > 1:
                raise Damaged("is damaged: the alignment of a section is not a power of two")

    def _require(self, size: int) -> None:
        if size > len(self.data):
            raise Damaged(f"is truncated: its header describes {size} bytes, and it has {len(self.data)}")

    def _content_at(self, index: int) -> bytes:
        if index >= len(self.sections):
            raise Damaged("is damaged: it refers to a section that it does not have")
        return self.content(self.sections[index])

    def content(self, section: Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    def section(self, name: str) -> bytes:
        """The bytes of a section. They are empty if there is no such section."""
        wanted = name.encode() + b"\0"
        for section in self.sections:
            if self._names.startswith(wanted, section.name_at):
                return self.content(section)
        return b""

    def sections_by_name(self) -> dict[str, Section]:
        names = Strings(self._names)
        return {names[section.name_at]: section for section in self.sections}

    @property
    def symbol_table(self) -> Section | None:
        for section in self.sections:
            if section.type == SYMTAB:
                return section
        return None

    def symbol_names(self) -> Strings:
        table = self.symbol_table
        return Strings(self._content_at(table.link) if table else b"")

    def symbols(self) -> Iterator[Symbol]:
        """The functions and variables that the file defines or needs, each with its number in the table."""
        table = self.symbol_table
        if table is None:
            return
        if table.size % SYMBOL.size:
            raise Damaged("is damaged: its symbol table ends inside an entry")
        names = self.symbol_names()
        for number, (name_at, info, other, section, _, size) in enumerate(SYMBOL.iter_unpack(self.content(table))):
            binding, kind = info >> 4, info & 0xF
            # A weak symbol may stay undefined, and the assembler puts several in every cubin.
            if section == UNDEFINED and binding == _WEAK:
                continue
            if name_at and kind not in (_SECTION_SYMBOL, _FILE_SYMBOL):
                yield Symbol(number, names[name_at], binding, kind, other, section, size)
