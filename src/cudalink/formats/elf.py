"""The parts of 64-bit little-endian ELF that cubins, host objects and shared libraries have in common."""

import struct
from collections.abc import Iterator
from mmap import mmap
from typing import NamedTuple

from cudalink.formats.image import Damaged

MAGIC = b"\x7fELF"
SYMTAB, RELA, NOBITS, REL = 2, 4, 8, 9
FIRST_RESERVED_INDEX = 0xFF00
UNDEFINED = 0
_WEAK = 2
_SECTION_AND_FILE_SYMBOLS = (3, 4)
SYMBOL = struct.Struct("<IBBHQQ")
_HEADER = struct.Struct("<16xHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
# A link has hundreds of sections and symbols, and looks into few. So a walk over a table reads only some fields.
_NAME_TYPE_OFFSET_SIZE_ALIGNMENT = struct.Struct("<II16xQQ8xQ8x")
_NAME_OFFSET_SIZE = struct.Struct("<I20xQQ24x")
_INFO_AND_SECTION = struct.Struct("<4xBxH16x")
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
    value: int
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
        self.section_table = self._read_section_table()
        self.section_count = len(self.section_table) // _SECTION.size
        names_section = self.header.names_section
        if names_section == _IN_FIRST_SECTION:
            names_section = self.section_at(0).link
        self._names = self.content(self.section_at(names_section))
        self.symbol_table: Section | None = None
        self._scan_sections()

    def _read_section_table(self) -> bytes:
        header = self.header
        if header.section_size != _SECTION.size or not header.sections_at:
            raise Damaged("is damaged: it has no ELF section table")
        self._require(header.segments_at + header.segment_size * header.segment_count)
        self._require(header.sections_at + _SECTION.size)
        count = header.section_count or Section(*_SECTION.unpack_from(self.data, header.sections_at)).size or 1
        end = header.sections_at + count * _SECTION.size
        self._require(end)
        return self.data[header.sections_at : end]

    def _scan_sections(self) -> None:
        """Check each section, and find the symbol table."""
        file_size = len(self.data)
        last_name_end = self._names.rfind(b"\0")
        rows = _NAME_TYPE_OFFSET_SIZE_ALIGNMENT.iter_unpack(self.section_table)
        for index, (name_at, kind, offset, size, alignment) in enumerate(rows):
            if offset + size > file_size and kind in _STORED_IN_FILE:
                self._require(offset + size)
            if name_at > last_name_end:
                raise Damaged("is damaged: the name of a section lies outside its string table")
            if alignment.bit_count() > 1:
                raise Damaged("is damaged: the alignment of a section is not a power of two")
            if kind == SYMTAB and self.symbol_table is None:
                self.symbol_table = self.section_at(index)

    def _require(self, size: int) -> None:
        if size > len(self.data):
            raise Damaged(f"is truncated: its header describes {size} bytes, and it has {len(self.data)}")

    def section_at(self, index: int) -> Section:
        if index >= self.section_count:
            raise Damaged("is damaged: it refers to a section that it does not have")
        return Section._make(_SECTION.unpack_from(self.section_table, index * _SECTION.size))

    def content(self, section: Section) -> bytes:
        return self.data[section.offset : section.offset + section.size]

    def section(self, name: str) -> bytes:
        """The bytes of a section. They are empty if there is no such section."""
        wanted = name.encode() + b"\0"
        for name_at, offset, size in _NAME_OFFSET_SIZE.iter_unpack(self.section_table):
            if self._names.startswith(wanted, name_at):
                return self.data[offset : offset + size]
        return b""

    def has_section_starting(self, prefix: str) -> bool:
        """Search the table of section names, which is quicker than a walk over the sections."""
        return b"\0" + prefix.encode() in self._names

    def sections_by_name(self) -> dict[str, Section]:
        names = Strings(self._names)
        return {names[section.name_at]: section for section in map(self.section_at, range(self.section_count))}

    def symbol_names(self) -> Strings:
        table = self.symbol_table
        return Strings(self.content(self.section_at(table.link)) if table else b"")

    def symbols(self, only_type: int | None = None) -> Iterator[Symbol]:
        """The functions and variables that the file defines or needs, each with its number in the table."""
        table = self.symbol_table
        if table is None:
            return
        if table.size % SYMBOL.size:
            raise Damaged("is damaged: its symbol table ends inside an entry")
        names = self.symbol_names()
        rows = self.content(table)
        for number, (info, section) in enumerate(_INFO_AND_SECTION.iter_unpack(rows)):
            # A weak symbol may stay undefined, and the assembler puts several in every cubin.
            if (section == UNDEFINED and info >> 4 == _WEAK) or info & 0xF in _SECTION_AND_FILE_SYMBOLS:
                continue
            if only_type is not None and info & 0xF != only_type:
                continue
            name_at, _, other, _, value, size = SYMBOL.unpack_from(rows, number * SYMBOL.size)
            if name_at:
                binding, kind = divmod(info, 16)
                yield Symbol(number, names[name_at], binding, kind, other, section, value, size)
