"""Check a mirror, which is a ctypes structure or a NumPy dtype that a user wrote by hand to match a C++ struct.

Both sides are flattened to their numbers and pointers, which are then compared by offset. A mirror may group its fields
differently, name them differently, spell out the padding, and hold any member as plain bytes.
"""

import array
import ctypes
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from cudalink.formats import cpp_types
from cudalink.kernel.errors import Refused

_INTEGER = "an integer"


class _Field(NamedTuple):
    """A number or a pointer in a struct. Signed and unsigned integers have the same bytes, and so are one kind.

    `kind` is "an integer", "bytes", or a float's name such as "a float32". The kind "bytes" matches everything. It is
    for unions, bit-fields, arrays of bytes and types that are not known.
    """

    path: str
    offset: int
    size: int
    kind: str = _INTEGER

    def __str__(self) -> str:
        name = f"'{self.path}', " if self.path else ""
        size = f" of {8 * self.size} bits" if self.kind == _INTEGER else ""
        return f"{name}{self.kind}{size} at offset {self.offset}"


class MirrorCheck:
    """Checks the values that are given for one C++ type as their bytes. It remembers the mirrors that have passed."""

    def __init__(self, cpp_type: cpp_types.CppType) -> None:
        self._compare = functools.lru_cache(functools.partial(_compare, cpp_type))

    def check(self, value: Any) -> None:
        """Raise `Refused` if a value of the right size has other offsets or kinds than the type. Plain bytes pass."""
        if isinstance(value, ctypes.Structure | ctypes.Union | ctypes.Array | ctypes._SimpleCData):
            self._compare(_ctypes_fields, type(value))
        elif hasattr(value, "__array_interface__"):
            self._compare(_numpy_items, value.dtype, value.size)
        elif isinstance(value, array.array | memoryview) and value.itemsize > 1:
            raise Refused("has elements whose type cannot be checked. Pass a NumPy array, or its .tobytes()")


def _compare(cpp_type: cpp_types.CppType, fields_of: Callable[..., Iterator[_Field]], *mirror: object) -> None:
    given = list(fields_of(*mirror, "", 0))
    by_byte = {byte: field for field in given for byte in range(field.offset, field.offset + field.size)}
    by_path = {field.path: field for field in given}
    for wanted in _cpp_fields(cpp_type, "", 0):
        # Two members of one kind that have changed places can be detected only by their names.
        found = by_path.get(wanted.path) or by_byte.get(wanted.offset)
        if not _matches(wanted, found):
            raise Refused(
                f"has another layout than the C++ type, which has {wanted}. It has {found or 'only padding there'}. "
                "Fix its fields, or pass a dict for a struct or a tuple for a vector. Plain `bytes` are not checked"
            )


def _matches(wanted: _Field, found: _Field | None) -> bool:
    if found is None or not found.offset <= wanted.offset < found.offset + found.size:
        return False
    # ctypes has no floats of 8 or 16 bits, so their bits are held in integers, several at a time for a vector.
    is_small_float = wanted.kind != _INTEGER and wanted.size <= 2
    if found.kind == "bytes" or (is_small_float and found.kind == _INTEGER):
        return True
    # A bool is often mirrored as an int, which only spills into padding. A member in that place would not match.
    has_size = found.size == wanted.size or wanted.size == 1
    return (wanted.offset, wanted.kind) == (found.offset, found.kind) and has_size


def _joined(path: str, name: str) -> str:
    return ".".join(filter(None, (path, name)))


def _number(path: str, offset: int, element: str) -> _Field:
    """Return the field for an element with NumPy's name, such as "uint8" or "bfloat16"."""
    return _Field(path, offset, cpp_types.size_of(element), f"a {element}" if "float" in element else _INTEGER)


def _big_endian(path: str) -> Refused:
    return Refused(f"has '{path}' in big-endian byte order, and a GPU reads little-endian")


def _cpp_fields(cpp_type: cpp_types.CppType, path: str, offset: int) -> Iterator[_Field]:
    """Yield the fields that a mirror has to match. Unions, bit-fields, bytes and 128-bit integers are skipped."""
    match cpp_type:
        case cpp_types.Pointer():
            yield _Field(path, offset, cpp_type.size)
        case cpp_types.Numeric(element=element, length=length) if not element.endswith("128"):
            size = cpp_types.size_of(element)
            for index in range(length):
                yield _number(f"{path}[{index}]" if length > 1 else path, offset + index * size, element)
        case cpp_types.FixedArray(element=item) if item.size > 1:
            for index in range(cpp_type.length):
                yield from _cpp_fields(item, f"{path}[{index}]", offset + index * item.size)
        case cpp_types.Struct(is_union=False):
            for member in cpp_type.members or ():
                if member.bits is None:
                    yield from _cpp_fields(member.type, _joined(path, member.name), offset + member.offset)
        case cpp_types.View():
            yield _Field(_joined(path, "the address"), offset + cpp_type.pointer_offset, 8)
            size = cpp_types.size_of(cpp_type.index)
            for noun, starts in (("length", cpp_type.extent_offsets), ("stride", cpp_type.stride_offsets)):
                for axis, start in enumerate(starts):
                    if start is not None:
                        yield _Field(_joined(path, f"{noun} {axis}"), offset + start, size)


def _ctypes_fields(cls: Any, path: str, offset: int) -> Iterator[_Field]:
    size = ctypes.sizeof(cls)
    if issubclass(cls, ctypes.Structure):
        for base in reversed(cls.__mro__):
            for name, member, *bits in vars(base).get("_fields_", ()):
                start = offset + getattr(base, name).offset
                if bits:
                    yield _Field("", start, ctypes.sizeof(member), "bytes")
                else:
                    yield from _ctypes_fields(member, _joined(path, name), start)
    elif issubclass(cls, ctypes.Array) and ctypes.sizeof(cls._type_) > 1:
        for index in range(cls._length_):
            yield from _ctypes_fields(cls._type_, f"{path}[{index}]", offset + index * ctypes.sizeof(cls._type_))
    elif issubclass(cls, ctypes.Array | ctypes.Union):
        yield _Field(path, offset, size, "bytes")
    elif getattr(cls, "__ctype_le__", None) not in (None, cls) and getattr(cls, "__ctype_be__", None) is cls:
        raise _big_endian(path)
    else:
        is_float = issubclass(cls, ctypes.c_float | ctypes.c_double)
        yield _number(path, offset, f"{'float' if is_float else 'int'}{8 * size}")


def _numpy_items(dtype: Any, count: int, path: str, offset: int) -> Iterator[_Field]:
    """Yield the fields of `count` items in a row. A single record stands for a struct, and not for an array."""
    if dtype.itemsize == 1:
        yield _Field(path, offset, count, "bytes")
    elif count == 1 and not path:
        yield from _numpy_fields(dtype, path, offset)
    else:
        for index in range(count):
            yield from _numpy_fields(dtype, f"{path}[{index}]", offset + index * dtype.itemsize)


def _numpy_fields(dtype: Any, path: str, offset: int) -> Iterator[_Field]:
    if dtype.names is not None:
        for name in dtype.names:
            member, start, *_ = dtype.fields[name]
            yield from _numpy_fields(member, _joined(path, name), offset + start)
    elif dtype.shape:
        # Only the items of a flat array have the same names on both sides.
        name = path if len(dtype.shape) == 1 else f"{path}.flat"
        yield from _numpy_items(dtype.base, math.prod(dtype.shape), name, offset)
    elif not dtype.isnative:
        raise _big_endian(path)
    elif dtype.kind == "c":
        half = dtype.itemsize // 2
        yield from (_number(f"{path}[{index}]", offset + index * half, f"float{8 * half}") for index in range(2))
    elif dtype.kind in "biu" or "float" in dtype.name:
        yield _number(path, offset, dtype.name)
    else:
        yield _Field(path, offset, dtype.itemsize, "bytes")
