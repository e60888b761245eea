"""A reader for the parts of 64-bit little-endian ELF that cubins, host objects and shared libraries have in common.

An ELF file has a header, which locates a table of sections. One section is the table of symbols, and others are
string tables that hold the names of the sections and of the symbols. `Elf` checks that these lie inside the file, and
reads them on demand. What is specific to CUDA is in cubin.py.

Every input of every link is read here, and pyelftools is far too slow for that. A link has hundreds of sections and
symbols and looks into few of them, so a walk over a table unpacks only the fields that it needs.
"""

import struct
from mmap import mmap
from typing import NamedTuple

from cudalink.formats.image import Damaged

MAGIC = b"\x7fELF"
_MAGIC_64_BIT_LITTLE_ENDIAN = MAGIC + b"\2\1"

# The types of sections.
_PROGBITS, SYMTAB, _STRTAB, RELA, _NOTE, NOBITS, REL = 1, 2, 3, 4, 7, 8, 9
# Sections of other types, CUDA's included, may have a size and no bytes.
_STORED_IN_FILE = frozenset((_PROGBITS, SYMTAB, _STRTAB, RELA, _NOTE, REL))

# The values of a symbol's `section` that are not the index of a section.
UNDEFINED = 0
FIRST_RESERVED_INDEX = 0xFF00
# A symbol's binding, and the types of the symbols that name neither a function nor a variable.
_WEAK = 2
_SECTION_AND_FILE_SYMBOLS = (3, 4)
# This value in the header means that the real number did not fit there, and is stored in the first section instead.
_IN_FIRST_SECTION = 0xFFFF

# The header, a row of the section table, and a row of the symbol table. Each row is followed by its partial views.
_HEADER = struct.Struct("<16xHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_NAME_TYPE_OFFSET_SIZE_ALIGNMENT = struct.Struct("<II16xQQ8xQ8x")
_NAME_OFFSET_SIZE = struct.Struct("<I20xQQ24x")
SYMBOL = struct.Struct("<IBBHQQ")
_INFO_AND_SECTION = struct.Struct("<4xBxH16x")


class ElfHeader(NamedTuple):
    """The header of an ELF file: the fields from e_type to e_shstrndx in the ELF specification, in that order."""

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
    """A row of the section table: the fields from sh_name to sh_entsize in the ELF specification, in that order."""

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
    """A row of the symbol table.

    Attributes:
        number: The row's index, by which relocations and other sections refer to the symbol.
        name: The name, which may be mangled.
        binding: Whether the symbol is local (0), global (1) or weak (2).
        type: What the symbol names, such as a variable (1) or a function (2).
        other: The field st_other, in which a cubin has flags of its own.
        section: The index of the section that defines the symbol, or `UNDEFINED`.
        value: The symbol's offset in that section.
        size: The symbol's size in bytes.
    """

    number: int
    name: str
    binding: int
    type: int
    other: int
    section: int
    value: int
    size: int


def is_elf64(data: bytes | mmap) -> bool:
    """Return whether the data starts as a 64-bit little-endian ELF file does. No other ELF file can be read here."""
    return data[:6] == _MAGIC_64_BIT_LITTLE_ENDIAN


def read_header(data: bytes | mmap) -> ElfHeader:
    return ElfHeader._make(_HEADER.unpack_from(data))


class Elf:
    """An ELF file whose tables, sections and section names are known to lie inside it.

    The constructor raises `Damaged` for any other file.

    Attributes:
        data: The whole file.
        header: The file's header.
        section_table: The bytes of the section table.
        section_count: The number of rows in that table.
        symbol_table: The section that holds the symbols, or None if the file has no such section.
    """

    def __init__(self, data: bytes | mmap) -> None:
        self.data = data
        self._require_size(_HEADER.size)
        self.header = read_header(data)
        self.section_table = self._read_section_table()
        self.section_count = len(self.section_table) // _SECTION.size
        names_section = self.header.names_section
        if names_section == _IN_FIRST_SECTION:
            names_section = self.section_at(0).link
        self._section_names = self.content_at(names_section)
        self.symbol_table: Section | None = None
        self._symbols: list[Symbol] | None = None
        self._scan_sections()

    def _read_section_table(self) -> bytes:
        header = self.header
        start = header.sections_at
        if header.section_size != _SECTION.size or not start:
            raise Damaged("is damaged: it has no ELF section table")
        self._require_size(header.segments_at + header.segment_size * header.segment_count)
        count = header.section_count
        if not count:
            # A count that does not fit in the header is stored as the size of the first section.
            self._require_size(start + _SECTION.size)
            count = Section._make(_SECTION.unpack_from(self.data, start)).size or 1
        end = start + count * _SECTION.size
        self._require_size(end)
        return self.data[start:end]

    def _scan_sections(self) -> None:
        """Check each section, and find the symbol table."""
        file_size = len(self.data)
        last_name_end = self._section_names.rfind(b"\0")
        rows = _NAME_TYPE_OFFSET_SIZE_ALIGNMENT.iter_unpack(self.section_table)
        for index, (name_at, kind, offset, size, alignment) in enumerate(rows):
            if offset + size > file_size and kind in _STORED_IN_FILE:
                self._require_size(offset + size)
            if name_at > last_name_end:
                raise Damaged("is damaged: the name of a section lies outside its string table")
            if alignment.bit_count() > 1:
                raise Damaged("is damaged: the alignment of a section is not a power of two")
            if kind == SYMTAB and self.symbol_table is None:
                self.symbol_table = self.section_at(index)

    def _require_size(self, size: int) -> None:
        if size > len(self.data):
            raise Damaged(f"is truncated: its header describes {size} bytes, and it has {len(self.data)}")

    def section_at(self, index: int) -> Section:
        """Return the row of the section table with this index."""
        return Section._make(_SECTION.unpack_from(self.section_table, self._offset_of_row(index)))

    def content_at(self, index: int) -> bytes:
        """Return the bytes of the section with this index."""
        _, offset, size = _NAME_OFFSET_SIZE.unpack_from(self.section_table, self._offset_of_row(index))
        return self.data[offset : offset + size]

    def _offset_of_row(self, index: int) -> int:
        if index >= self.section_count:
            raise Damaged("is damaged: it refers to a section that it does not have")
        return index * _SECTION.size

    def content(self, section: Section) -> bytes:
        """Return the bytes of a section."""
        return self.data[section.offset : section.offset + section.size]

    def section(self, name: str) -> bytes:
        """Return the bytes of the first section with this name. They are empty if there is no such section."""
        wanted = name.encode() + b"\0"
        starts_with = self._section_names.startswith
        for name_at, offset, size in _NAME_OFFSET_SIZE.iter_unpack(self.section_table):
            if starts_with(wanted, name_at):
                return self.data[offset : offset + size]
        return b""

    def has_section_starting(self, prefix: str) -> bool:
        """Return whether the name of some section starts with this prefix.

        This searches the string table of the names, which is quicker than a walk over the sections.
        """
        return b"\0" + prefix.encode() in self._section_names

    def sections_by_name(self) -> dict[str, Section]:
        names = StringTable(self._section_names)
        sections = map(Section._make, _SECTION.iter_unpack(self.section_table))
        return {names[section.name_at]: section for section in sections}

    def symbol_names(self) -> "StringTable":
        """Return the string table that holds the names of the symbols."""
        table = self.symbol_table
        return StringTable(self.content_at(table.link) if table else b"")

    @property
    def symbols(self) -> list[Symbol]:
        """The functions and variables that the file defines or needs. They are read once, for all the checks."""
        if self._symbols is None:
            self._symbols = self.read_symbols()
        return self._symbols

    def read_symbols(self, only_type: int | None = None, *, only_undefined: bool = False) -> list[Symbol]:
        """Return the functions and variables that the file defines or needs, or only some of them."""
        table = self.symbol_table
        if table is None:
            return []
        if table.size % SYMBOL.size:
            raise Damaged("is damaged: its symbol table ends inside an entry")
        names = self.symbol_names()
        rows = self.content(table)
        symbols = []
        for number, (info, section) in enumerate(_INFO_AND_SECTION.iter_unpack(rows)):
            if section == UNDEFINED:
                # A weak symbol may stay undefined, and the assembler puts several such symbols in every cubin.
                if info >> 4 == _WEAK:
                    continue
            elif only_undefined:
                continue
            kind = info & 0xF
            if kind in _SECTION_AND_FILE_SYMBOLS or (only_type is not None and kind != only_type):
                continue
            name_at, _, other, _, value, size = SYMBOL.unpack_from(rows, number * SYMBOL.size)
            if name_at:
                symbols.append(Symbol(number, names[name_at], info >> 4, kind, other, section, value, size))
        return symbols


class StringTable:
    """A section of names that each end in a zero byte. Indexing it with an offset gives the name that starts there.

    In a damaged file, many long names can overlap, and reading them all would take quadratic time. So the total length
    of the names that are read has a limit.
    """

    def __init__(self, table: bytes) -> None:
        self._table = table
        self._bytes_left = 64 * len(table) + 4096

    def __getitem__(self, offset: int) -> str:
        end = self._table.find(b"\0", offset)
        self._bytes_left -= end - offset
        if end < 0 or self._bytes_left < 0:
            raise Damaged("is damaged: a name lies outside its string table")
        return self._table[offset:end].decode("utf-8", "replace")
