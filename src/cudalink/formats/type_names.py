"""Working out a C++ type from its name."""

import ctypes
import re
from typing import NamedTuple

from cudalink.formats.cpp_types import CppType, Numeric, Pointer, Struct, Unknown, size_of

_LONG_BITS = 8 * ctypes.sizeof(ctypes.c_long)
# The elements have NumPy's or PyTorch's names.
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
    """The compiler's measurement of a type, or of the type that a pointer points to.

    `name` is "" unless it was asked for. `size` is 0 for a type that is not a struct, or that is only declared.
    """

    name: str = ""
    size: int = 0
    alignment: int = 1
    is_empty: bool = False


def numeric_type(spelling: str) -> Numeric | None:
    """Return the number or the vector of numbers with this name, or None for any other type."""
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
    """Return what a pointer to the type with this name has as its `pointee`."""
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
