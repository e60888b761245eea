"""What the name of a C++ type tells about the type."""

import ctypes
import re

from cudalink.formats.cpp_types import CppType, Numeric, Pointer, Struct, Unknown, size_of

_LONG_BITS = 8 * ctypes.sizeof(ctypes.c_long)
# The elements have NumPy's names.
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
_COMPLEX = r"(?:cuda|std|thrust|c10)(?:::\w+)*::complex<(float|double)>"
_QUALIFIERS = r"(?P<qualifiers>(?: const| volatile| restrict)*)"
# A reference is passed as a pointer, and a pointer to an array points to its first element.
_POINTER = rf"(?P<pointee>.*?){_QUALIFIERS}(?:[*&]| \([*&]\) (?:\[\d*\] ?)+)"
_FUNCTION_POINTER = r".*\(\*[^()]*\)\(.*\)(?: noexcept)?"


def numeric_type(spelling: str) -> Numeric | None:
    """None for any type that is not a number, or a vector of numbers."""
    if element := _ELEMENTS.get(spelling):
        return Numeric("scalar", element, 1, size_of(element))
    if spelling == "dim3":
        return Numeric("vector", "uint32", 3, 4)
    if match := re.fullmatch(_COMPLEX, spelling):
        element = _ELEMENTS[match[1]]
        return Numeric("complex", element, 2, 2 * size_of(element))
    if match := re.fullmatch(_VECTOR, spelling):
        element = _ELEMENTS[_COMPONENTS[match[1]]]
        length = int(match[2])
        natural = size_of(element) if length == 3 else min(length * size_of(element), 16)
        return Numeric("vector", element, length, int(match[3] or natural))
    return None


def type_named(spelling: str | None, size: int) -> CppType:
    """Return the type of a parameter. `size` is its size in the cubin, and a name that disagrees is not believed."""
    if spelling is None:
        return Unknown(size)
    known = _pointer(spelling) or numeric_type(spelling)
    if known is None or known.size != size:
        return Struct(spelling, size)
    return known


def _pointer(spelling: str) -> Pointer | None:
    if re.fullmatch(_FUNCTION_POINTER, spelling):
        return Pointer(None, is_const=True)
    parts = re.fullmatch(_POINTER, spelling)
    if parts is None:
        return None
    pointee = parts["pointee"]
    is_const = "const" in parts["qualifiers"]
    if pointee in ("char", "unsigned char"):
        return Pointer(None, is_const)
    if pointee.endswith("*"):
        return Pointer(Pointer(None, is_const=False), is_const)
    return Pointer(numeric_type(pointee), is_const)
