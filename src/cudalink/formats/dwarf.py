"""Reading C++ types from the debug information (DWARF) that a compile with -G writes into PTX.

To pass a struct to a kernel, a launch needs the offset and the type of each member, which only the compiler knows.
`read_struct` finds a struct in the debug information, with the help of pyelftools, and returns it as a tree of
`DebugType`. layouts.py then converts that tree to the types of cpp_types.py. In this file, an *entry* is one node of
the debug information, which DWARF calls a DIE.

NVRTC's debug information has exact offsets and sizes, but it lacks some facts about types:

- An enumeration has a size and no underlying type.
- A struct that is only pointed to may have no size, and no type has an alignment.
- CUDA 12 gives a struct its mangled name. CUDA 13.5 leaves out namespaces, and keeps typedefs in template arguments.
"""

from __future__ import annotations

import ctypes
import functools
import inspect
import io
import re
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from elftools.common.exceptions import DWARFError, ELFError
from elftools.dwarf.dwarfinfo import DebugSectionDescriptor, DwarfConfig, DWARFInfo

from cudalink.arch import Release
from cudalink.formats import names
from cudalink.formats.cpp_types import POINTER_SIZE
from cudalink.formats.text import decode_log

_TYPEDEF_AND_QUALIFIERS = ("DW_TAG_typedef", "DW_TAG_const_type", "DW_TAG_volatile_type", "DW_TAG_restrict_type")
_POINTERS = ("DW_TAG_pointer_type", "DW_TAG_reference_type", "DW_TAG_rvalue_reference_type")
_STRUCTS = ("DW_TAG_structure_type", "DW_TAG_class_type", "DW_TAG_union_type")
# These are the values of DW_AT_encoding.
_KINDS_OF_NUMBER = {2: "bool", 4: "float", 5: "int", 6: "int", 7: "uint", 8: "uint"}
_DW_OP_PLUS_UCONST = 0x23
# CUDA 12 describes a base class as a member with this prefix.
_BASE_PREFIX = "__b_"
# A class with virtual functions or virtual bases has a member with this name.
_VIRTUAL_TABLE = "__vptr"


class DebugField(NamedTuple):
    """A base class or a member of a struct.

    Attributes:
        name: The member's name, or "" for a base or an anonymous member.
        type: The field's type.
        offset: The bytes from the start of the struct to the field.
        bits: The width of a bit-field, or None for any other field.
        first_bit: How many bits (0 to 7) above the lowest bit of the byte at `offset` a bit-field starts.
        is_base: Whether the field is a base class.
        must_not_be_bit_field: Whether the offsets after this member are right only if it is not a bit-field. A
            bit-field that fills its type is described as a plain member, so the compiler has to be asked.
    """

    name: str
    type: DebugType
    offset: int
    bits: int | None = None
    first_bit: int = 0
    is_base: bool = False
    must_not_be_bit_field: bool = False


@dataclass(frozen=True, eq=False)
class DebugType:
    """A type as the debug information describes it, without its typedefs and qualifiers.

    Attributes:
        kind: What sort of type this is.
        size: The size in bytes, or 0 if it is not given.
        name: The name, in whichever form this release of the compiler gives it.
        element: For a number or an enumeration, a name such as "int32". The sign of an enumeration is a guess that
            suits its enumerators.
        target: The type that a pointer points to, or the type of an array's elements.
        is_const: Whether the target of a pointer is const.
        fields: The bases and members of a struct. This is None for a struct that is only pointed to, and for a struct
            whose layout is not understood.
    """

    kind: Literal["number", "enum", "pointer", "array", "struct", "union", "function", "other"]
    size: int
    name: str = ""
    element: str = ""
    target: DebugType | None = None
    is_const: bool = False
    fields: tuple[DebugField, ...] | None = None

    @property
    def identifier(self) -> str:
        """The name without namespaces and template arguments, which is the same in every release."""
        name = self.name
        while (shorter := re.sub(r"<[^<>]*>", "", name)) != name:
            name = shorter
        return name.rpartition("::")[2].strip()


def read_struct(ptx: bytes, name: str, release: Release) -> DebugType | None:
    """Return the global struct with this name, or None if the debug information lacks it or cannot be read.

    `release` is that of the compiler.
    """
    info = _assemble_section(ptx, ".debug_info")
    # A source that includes a large library has thousands of entries, and pyelftools needs seconds to walk them all.
    # The name is the first attribute of a struct's entry, so the entry starts one or two bytes before the name.
    name_at = info.find(name.encode() + b"\0")
    if name_at < 2:
        return None
    try:
        unit = _open_dwarf(info, _assemble_section(ptx, ".debug_abbrev")).get_CU_containing(name_at)
        # The entry starts with the code of its abbreviation. If that code has two bytes, the first has its top bit set.
        entry = unit.get_DIE_from_refaddr(name_at - 1 - (info[name_at - 2] >= 0x80))
        return _TypeReader(release).read(entry) if _name_of(entry) == name else None
    except (DWARFError, ELFError, KeyError):
        return None


def _assemble_section(ptx: bytes, name: str) -> bytes:
    """Return the bytes of a section of data, which PTX spells as directives such as ".b8 1,17".

    A label counts as 0, which is right for a label at the start of a section.
    """
    found = re.search(rb"\.section\s+%s\s*\{([^}]*)\}" % re.escape(name.encode()), ptx)
    data = bytearray()
    for bits, listed in re.findall(rb"^\s*\.b(\d+)\s+([^\s/]+)", found[1] if found else b"", re.MULTILINE):
        for item in listed.split(b","):
            number = item.rpartition(b"+")[2]
            value = int(number) if number.lstrip(b"-").isdigit() else 0
            data += (value % (1 << int(bits))).to_bytes(int(bits) // 8, "little")
    return bytes(data)


def _open_dwarf(info: bytes, abbreviations: bytes) -> Any:
    """Return pyelftools's reader for the sections .debug_info and .debug_abbrev."""
    # Each release of pyelftools has more sections as required parameters.
    arguments: dict[str, Any] = dict.fromkeys(inspect.signature(DWARFInfo).parameters)
    arguments["config"] = DwarfConfig(little_endian=True, machine_arch="", default_address_size=POINTER_SIZE)
    for parameter, data in (("debug_info_sec", info), ("debug_abbrev_sec", abbreviations)):
        arguments[parameter] = DebugSectionDescriptor(io.BytesIO(data), parameter, 0, len(data), 0)
    return DWARFInfo(**arguments)


class _TypeReader:
    """Converts entries to types. `read` converts each entry once, so that all uses of a type share one `DebugType`."""

    def __init__(self, release: Release) -> None:
        self._release = release
        self.read = functools.cache(self._read)

    def _read(self, entry: Any, is_pointed_to: bool = False) -> DebugType:
        size, name = _attribute(entry, "byte_size") or 0, _name_of(entry)
        if entry.tag in _TYPEDEF_AND_QUALIFIERS and _attribute(entry, "type"):
            return self.read(_referenced_type(entry), is_pointed_to)
        if entry.tag in _POINTERS and _attribute(entry, "type"):
            target = _referenced_type(entry)
            return DebugType("pointer", POINTER_SIZE, target=self.read(target, True), is_const=_is_const(target))
        if entry.tag == "DW_TAG_array_type":
            return self._array(entry, is_pointed_to)
        if entry.tag == "DW_TAG_subroutine_type":
            return DebugType("function", 0)
        if entry.tag == "DW_TAG_enumeration_type":
            return DebugType("enum", size, name, _element_for_enumerators(entry, size))
        if entry.tag == "DW_TAG_base_type" and (element := _element_of_number(entry, size)):
            return DebugType("number", size, name, element)
        if entry.tag not in _STRUCTS:
            return DebugType("other", size, name)
        # A pointer to a member function is described as a struct with no name.
        fields = self._fields(entry) if name and not is_pointed_to else None
        return DebugType("union" if entry.tag == "DW_TAG_union_type" else "struct", size, name, fields=fields)

    def _array(self, entry: Any, is_pointed_to: bool) -> DebugType:
        array = self.read(_referenced_type(entry), is_pointed_to)
        for dimension in reversed(list(entry.iter_children())):
            array = DebugType("array", (_attribute(dimension, "count") or 0) * array.size, target=array)
        return array

    def _fields(self, struct: Any) -> tuple[DebugField, ...] | None:
        """Return the bases and members of a struct, or None if it is virtual or has a member of unknown size."""
        fields = []
        for entry in struct.iter_children():
            if entry.tag not in ("DW_TAG_member", "DW_TAG_inheritance") or _attribute(entry, "declaration"):
                continue
            name, offset, kind = _name_of(entry), _offset_of(entry), self.read(_referenced_type(entry), False)
            if offset is None or name == _VIRTUAL_TABLE or not kind.size:
                return None
            if entry.tag == "DW_TAG_inheritance" or name.startswith(_BASE_PREFIX):
                base = _checked_for_cuda_12(kind) if self._release < (13, 0) else kind
                fields.append(DebugField("", base, offset, is_base=True))
            elif name and (bits := _attribute(entry, "bit_size")):
                start = _first_bit_of(entry, offset, bits)
                fields.append(DebugField(name, kind, start // 8, bits, start % 8))
            elif name or kind.kind in ("struct", "union"):
                fields.append(DebugField(name, kind, offset))
        return tuple(fields)


def _checked_for_cuda_12(base: DebugType) -> DebugType:
    """Guard against a fault of CUDA 12 in structs whose members may start in the padding of a base class.

    If the base ends in a bit-field, the code of CUDA 12 reads those members from later offsets than its debug
    information gives. Such a base is returned without its fields, which makes the layout unknown. If the base's last
    member may be a bit-field in disguise, that member is marked `must_not_be_bit_field`.
    """
    if not base.fields or base.size % _widest_scalar(base) == 0:
        return base
    *others, last = base.fields
    # A bit-field with no name is not described, and shows only as bytes after the last field.
    if last.bits or max(field.offset + field.type.size for field in base.fields) < base.size:
        return replace(base, fields=None)
    is_number = last.type.kind in ("number", "enum")
    return replace(base, fields=(*others, last._replace(must_not_be_bit_field=is_number)))


def _widest_scalar(found: DebugType) -> int:
    """Return the size of the largest number or pointer in a type."""
    if found.kind == "array" and found.target is not None:
        return _widest_scalar(found.target)
    return max((_widest_scalar(field.type) for field in found.fields or ()), default=found.size)


def _attribute(entry: Any, attribute: str) -> Any:
    """Return the value of an entry's attribute, which is named without "DW_AT_", or None if the entry lacks it."""
    found = entry.attributes.get(f"DW_AT_{attribute}")
    return found and found.value


def _referenced_type(entry: Any) -> Any:
    """Return the entry for the type that an entry refers to, such as a member's type or a pointer's target."""
    return entry.get_DIE_from_attribute("DW_AT_type")


def _name_of(entry: Any) -> str:
    name = decode_log(_attribute(entry, "name") or b"")
    return name if entry.tag == "DW_TAG_member" else names.demangle(name)


def _is_const(entry: Any) -> bool:
    """Return whether a type is const, looking through typedefs, other qualifiers and arrays."""
    while entry.tag != "DW_TAG_const_type":
        if entry.tag not in (*_TYPEDEF_AND_QUALIFIERS, "DW_TAG_array_type") or not _attribute(entry, "type"):
            return False
        entry = _referenced_type(entry)
    return True


def _offset_of(field: Any) -> int | None:
    """Return the offset of a base or a member, or None if it is computed at run time, as for a virtual base."""
    location = _attribute(field, "data_member_location")
    if not isinstance(location, list) or location[0] != _DW_OP_PLUS_UCONST:
        return None
    # The operand is a LEB128 number, which has seven bits in each byte.
    return sum((byte & 0x7F) << 7 * place for place, byte in enumerate(location[1:]))


def _first_bit_of(field: Any, offset: int, bits: int) -> int:
    """Return where a bit-field starts, in bits from the start of its struct."""
    if (start := _attribute(field, "data_bit_offset")) is not None:
        return int(start)
    # Before sm_100, NVRTC counts down from the highest bit of a storage unit. In a packed struct, a bit-field can end
    # beyond that unit, and the negative count is written as 64 unsigned bits.
    from_top = ctypes.c_int64(_attribute(field, "bit_offset")).value
    return 8 * (offset + int(_attribute(field, "byte_size"))) - from_top - bits


def _element_of_number(entry: Any, size: int) -> str | None:
    """Return the element, such as "uint16", for the entry of a built-in type, or None if no element fits it."""
    kind = _KINDS_OF_NUMBER.get(_attribute(entry, "encoding"))
    if kind is None or (kind == "float" and size not in (4, 8)):
        return None
    return kind if kind == "bool" else f"{kind}{8 * size}"


def _element_for_enumerators(entry: Any, size: int) -> str:
    """Guess the integer element of an enumeration. It is signed unless some enumerator is too large for that."""
    largest = max((_attribute(enumerator, "const_value") or 0 for enumerator in entry.iter_children()), default=0)
    return f"{'uint' if largest >= 1 << 8 * size - 1 else 'int'}{8 * size}"
