"""The C++ types of a kernel's parameters, as far as a launch needs to know them. Sizes and offsets are in bytes.

A launch checks each Python argument against its parameter's type, and converts it to that type's bytes. The file has
three parts. The first defines the types, whose union is `CppType`. The second works out a type from its name, which is
enough for numbers and pointers; the members of structs come from layouts.py. The third stores the types with the code.

The types are named tuples, because defining dataclasses would cost 4 ms in every process that makes a Kernel.
"""

from __future__ import annotations

import os
import re
import struct
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from cudalink.formats import names

POINTER_SIZE = 8


class Numeric(NamedTuple):
    """A number, or several numbers in a row, as in float4. An enumeration counts as its underlying integer.

    Attributes:
        form: Whether this is one number, a vector or a complex number.
        element: NumPy's or PyTorch's name for the type of each number, such as "int32" or "float8_e5m2".
        length: How many numbers there are. A complex number has two.
        alignment: The alignment of the whole type.
    """

    form: Literal["scalar", "vector", "complex"]
    element: str
    length: int
    alignment: int

    @property
    def size(self) -> int:
        return self.length * size_of(self.element)

    @property
    def as_complex(self) -> str | None:
        """The name of the complex element that has the same bytes, such as "complex64" for float2, or else None."""
        if self.length == 2 and self.element in ("float32", "float64"):
            return f"complex{8 * self.size}"
        return None


class Pointer(NamedTuple):
    """A pointer or a reference. A pointer to an array counts as a pointer to its first element.

    Attributes:
        pointee: The type that is pointed to. It is None where any elements will do: for void, char, unsigned char, an
            enumeration, a function, or a type whose size is not known. For a struct, the members are not listed.
        is_const: Whether the type that is pointed to is const.
        is_function: Whether this is a pointer to a function.
    """

    pointee: Numeric | Pointer | Struct | None
    is_const: bool
    is_function: bool = False

    @property
    def size(self) -> int:
        return POINTER_SIZE

    @property
    def alignment(self) -> int:
        return POINTER_SIZE


class FixedArray(NamedTuple):
    """An array that is a member of a struct.

    Attributes:
        element: The type of each element. In an array with several dimensions, that type is a FixedArray too.
        length: The number of elements.
    """

    element: CppType
    length: int

    @property
    def size(self) -> int:
        return self.length * self.element.size


class Member(NamedTuple):
    """A member of a struct.

    Attributes:
        name: The member's name, or "" for an anonymous struct or union.
        type: The member's type.
        offset: The bytes from the start of the struct to the member.
        bits: The width of a bit-field, or None for any other member.
        first_bit: How many bits (0 to 7) above the lowest bit of the byte at `offset` a bit-field starts.
    """

    name: str
    type: CppType
    offset: int
    bits: int | None = None
    first_bit: int = 0


class Struct(NamedTuple):
    """A struct, a class or a union.

    Attributes:
        name: The type's name in C++.
        size: The type's size.
        members: The members, or None if they are not known. The members of bases come first, as if they were the
            struct's own. A member that a later member hides is named "Base::name".
        is_union: Whether the type is a union.
        alignment: The type's alignment, or 1 if that is not known.
    """

    name: str
    size: int
    members: tuple[Member, ...] | None = None
    is_union: bool = False
    alignment: int = 1


class View(NamedTuple):
    """A struct that holds an array's address, shape and strides: an accessor, a TensorInfo, a span or an mdspan.

    A launch builds such a struct from an array, so this record says where in the struct each value goes.

    Attributes:
        name: The struct's name in C++.
        size: The struct's size.
        pointer: The type of the pointer to the array's elements.
        pointer_offset: Where that pointer is stored.
        index: The integer element in which the lengths and strides are stored, and in which the kernel indexes.
        order: "strided" if the struct stores strides. Otherwise the array must be contiguous in this order.
        extents: The fixed length of each dimension, or None where the length is dynamic.
        extent_offsets: Where each length is stored, or None for a length that is not stored.
        stride_offsets: Where each stride is stored, if `order` is "strided". The strides count elements.
        rank_offset: Where the number of dimensions is stored as an int, or None. A view that stores this number takes
            any number of dimensions up to the length of `extents`.
        is_flat: Whether the view has one dimension and takes a contiguous array of any shape, as a span does.
    """

    name: str
    size: int
    pointer: Pointer
    pointer_offset: int
    index: str  # type: ignore[assignment]
    order: Literal["strided", "C", "F"]
    extents: tuple[int | None, ...]
    extent_offsets: tuple[int | None, ...]
    stride_offsets: tuple[int, ...] = ()
    rank_offset: int | None = None
    is_flat: bool = False


class Unknown(NamedTuple):
    """A parameter of which only the size is known."""

    size: int


CppType = Numeric | Pointer | FixedArray | Struct | View | Unknown


def size_of(element: str) -> int:
    """Return the bytes that one element takes. The first number in its name is its bits, and a bool has 8."""
    bits = re.search(r"\d+", element)
    return int(bits[0]) // 8 if bits else 1


def may_hold_address(cpp_type: CppType) -> bool:
    """Return whether the type is a pointer, has a pointer in it, or is too little known to rule that out."""
    if isinstance(cpp_type, FixedArray):
        return may_hold_address(cpp_type.element)
    if isinstance(cpp_type, Struct) and cpp_type.members is not None:
        return any(may_hold_address(member.type) for member in cpp_type.members)
    return not isinstance(cpp_type, Numeric) and cpp_type.size >= POINTER_SIZE


# Working out a C++ type from its name.

# A long has the same size in device code as on the host, which is 32 bits on Windows.
_LONG_BITS = 8 * struct.calcsize("l")
# The element for each numeric C++ type. The elements have NumPy's or PyTorch's names.
_ELEMENTS = {
    "bool": "bool",
    **dict.fromkeys(("char", "signed char"), "int8"),
    **dict.fromkeys(("unsigned char", "char8_t"), "uint8"),
    "short": "int16",
    **dict.fromkeys(("unsigned short", "char16_t"), "uint16"),
    "int": "int32",
    **dict.fromkeys(("unsigned int", "char32_t"), "uint32"),
    "long": f"int{_LONG_BITS}",
    "unsigned long": f"uint{_LONG_BITS}",
    "long long": "int64",
    "unsigned long long": "uint64",
    "__int128": "int128",
    "unsigned __int128": "uint128",
    **dict.fromkeys(("__half", "cutlass::half_t", "c10::Half"), "float16"),
    **dict.fromkeys(("__nv_bfloat16", "cutlass::bfloat16_t", "c10::BFloat16"), "bfloat16"),
    **dict.fromkeys(("__nv_fp8_e4m3", "cutlass::float_e4m3_t", "c10::Float8_e4m3fn"), "float8_e4m3fn"),
    **dict.fromkeys(("__nv_fp8_e5m2", "cutlass::float_e5m2_t", "c10::Float8_e5m2"), "float8_e5m2"),
    **dict.fromkeys(("__nv_fp8_e8m0", "cutlass::float_ue8m0_t", "c10::Float8_e8m0fnu"), "float8_e8m0fnu"),
    "c10::Float8_e4m3fnuz": "float8_e4m3fnuz",
    "c10::Float8_e5m2fnuz": "float8_e5m2fnuz",
    "float": "float32",
    "double": "float64",
}
# The C++ type of each number in a vector type such as uint4, by the start of the vector's name.
_COMPONENTS = {
    **{name: name for name in ("char", "short", "int", "long", "float", "double", "__half", "__nv_bfloat16")},
    **{f"u{name}": f"unsigned {name}" for name in ("char", "short", "int", "long")},
    "longlong": "long long",
    "ulonglong": "unsigned long long",
}
_VECTOR = rf"({'|'.join(_COMPONENTS)})([1-4])(?:_(16|32)a)?"
_FLOAT8_VECTOR = r"__nv_fp8x([24])_(e4m3|e5m2|e8m0)"
_COMPLEX = r"(?:cuda|std|thrust|c10)(?:::\w+)*::complex<(float|double)>"
_QUALIFIERS = r"(?P<qualifiers>(?: const| volatile| restrict)*)"
# A reference is passed as a pointer, and a pointer to an array points to its first element.
_POINTER = rf"(?P<pointee>.*?){_QUALIFIERS}(?:[*&]| \([*&]\) (?:\[\d*\] ?)+)"
_FUNCTION_POINTER = r".*\([*&][^()]*\)\(.*\)(?: noexcept)?"

FUNCTION_POINTER = Pointer(None, is_const=True, is_function=True)
# A pointer to one of these types may point to anything.
BYTES = ("char", "unsigned char")


class TypeMeasurement(NamedTuple):
    """What the compiler says about a type, or about the type that a pointer points to.

    Attributes:
        name: The type's name, or "" if the name was not asked for.
        size: The type's size, or 0 for a type that is not a struct or that is only declared.
        alignment: The type's alignment.
        is_empty: Whether the type is a struct with no data.
    """

    name: str = ""
    size: int = 0
    alignment: int = 1
    is_empty: bool = False


def numeric_type(spelling: str) -> Numeric | None:
    """Return the numeric type with a name such as "float", "uint4" or "cuda::std::complex<float>", or else None."""
    if element := _ELEMENTS.get(spelling):
        return Numeric("scalar", element, 1, size_of(element))
    if spelling == "dim3":
        return Numeric("vector", "uint32", 3, 4)
    if match := re.fullmatch(_COMPLEX, spelling):
        element = _ELEMENTS[match[1]]
        return Numeric("complex", element, 2, 2 * size_of(element))
    if match := re.fullmatch(_FLOAT8_VECTOR, spelling):
        return Numeric("vector", _ELEMENTS[f"__nv_fp8_{match[2]}"], int(match[1]), int(match[1]))
    if match := re.fullmatch(_VECTOR, spelling):
        element = _ELEMENTS[_COMPONENTS[match[1]]]
        length = int(match[2])
        # A vector is aligned to its size, up to 16 bytes, unless it has three numbers or its name gives the alignment.
        natural = size_of(element) if length == 3 else min(length * size_of(element), 16)
        return Numeric("vector", element, length, int(match[3] or natural))
    return None


def may_be_numeric(identifier: str) -> bool:
    """Return whether a numeric type has this name, apart from its namespaces and its template arguments."""
    spellings = (identifier, f"c10::{identifier}", f"cutlass::{identifier}", f"std::{identifier}<float>")
    return any(map(numeric_type, spellings))


def type_named(spelling: str | None, size: int) -> CppType:
    """Return the type of a parameter from its name and its size.

    If the name is not that of a pointer or a number of this size, the result is a struct whose members are not known.
    """
    if spelling is None:
        return Unknown(size)
    known = pointer_or_numeric(spelling)
    if known is None or known.size != size:
        return Struct(spelling, size)
    return known


def pointer_or_numeric(spelling: str, measurement: TypeMeasurement | None = None) -> Pointer | Numeric | None:
    """Return the type with this name, or None if it is neither a pointer nor numeric."""
    if re.fullmatch(_FUNCTION_POINTER, spelling):
        return FUNCTION_POINTER
    parts = re.fullmatch(_POINTER, spelling)
    if parts is None:
        return numeric_type(spelling)
    return Pointer(pointee_named(parts["pointee"], measurement), is_const="const" in parts["qualifiers"])


def pointee_named(spelling: str, measurement: TypeMeasurement | None) -> Numeric | Pointer | Struct | None:
    """Return the `pointee` of a pointer to the type with this name. A struct's size comes from the `measurement`."""
    if spelling in BYTES:
        return None
    if spelling.endswith("*"):
        return Pointer(None, is_const=False)
    if numeric := numeric_type(spelling):
        return numeric
    if measurement is None or not measurement.size:
        return None
    return Struct(spelling, measurement.size, alignment=measurement.alignment)


def may_involve_struct(spelling: str) -> bool:
    """Return whether the type may be a struct or a pointer to a struct, which the compiler has to measure."""
    any_struct = TypeMeasurement(size=1)
    known = pointer_or_numeric(spelling, any_struct)
    if isinstance(known, Pointer):
        return isinstance(known.pointee, Struct) and known.pointee.name != "void"
    return known is None


# How caches, bundles and pickles store the types of a kernel's parameters.
#
# The types follow the lowered name of the kernel's signature, as a zero byte and then JSON. Earlier releases pass all
# those bytes to a C function, which stops at the zero byte, so they read only the name. The JSON also has the demangled
# name, because a machine that only serves bundles may have no demangler for a long name.
#
# A type is stored as an object, with the name of its class under "class" and its fields under their own names. Stored
# data depends on those names. So never rename these classes or their fields, and give every new field a default.

_CLASSES: dict[str, type] = {
    kind.__name__: kind for kind in (Numeric, Pointer, FixedArray, Member, Struct, View, Unknown)
}


def store_signature(lowered: bytes, types: Mapping[int, CppType]) -> bytes:
    """Return the bytes to store for a signature: its lowered name, followed by the types of some of its parameters.

    `types` has those types by the index of their parameter.
    """
    import json

    stored = [names.demangle(os.fsdecode(lowered)), _as_json(tuple(types.items()))]
    return lowered + b"\0" + json.dumps(stored, separators=(",", ":")).encode()


def load_signature(answer: str) -> tuple[str, dict[int, CppType]]:
    """Split what `store_signature` returned into the name, which may be demangled, and the types by their index.

    If a newer release wrote a class or a field that is not known here, no types are returned.
    """
    lowered, _, text = answer.partition("\0")
    if not text:
        return lowered, {}
    # A kernel without structs has no JSON, so its cache hit is spared this import.
    import json

    try:
        demangled, types = json.loads(text, object_hook=_from_object)
        return demangled, dict(types)
    except (KeyError, TypeError, ValueError):
        return lowered, {}


def _as_json(value: Any) -> object:
    """Return a value with its types as dicts and its other tuples as lists. Fields at their default are left out."""
    if not isinstance(value, tuple):
        return value
    kind: Any = type(value)
    if kind is tuple:
        return list(map(_as_json, value))
    fields = zip(kind._fields, value, strict=True)
    given = {name: _as_json(field) for name, field in fields if (name, field) not in kind._field_defaults.items()}
    return {"class": kind.__name__, **given}


def _from_object(fields: dict[str, Any]) -> object:
    """Return the type that a JSON object stands for. This is the reverse of `_as_json`."""
    kind = _CLASSES[fields.pop("class")]
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})
