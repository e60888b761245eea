"""Check a Python value against a C++ type, and convert it to the bytes that the kernel gets.

Each kind of type has a `Converter`. This module has the converters for numbers, vectors, pointers and opaque bytes.
structs.py has the converters for structs, and `structs.converter_for` picks the converter for any type.

A user may also pass a *mirror*, which is a ctypes structure or a NumPy record that was written by hand to match a C++
type. A mirror of the right size can still have the wrong layout, which the last part of this module detects.
"""

from __future__ import annotations

import abc
import array
import contextlib
import ctypes
import functools
import importlib
import math
import numbers
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence, Set, Sized
from typing import Any, NamedTuple

from cudalink.formats import cpp_types
from cudalink.formats.cpp_types import POINTER_SIZE
from cudalink.kernel import contexts, numerics
from cudalink.kernel.arrays import RECORDS, DeviceArray, is_numpy_scalar, read_array, unwrap_strided
from cudalink.kernel.errors import UnusableValue

# No GPU has memory below this address.
LOWEST_ADDRESS = 1 << 32
_TENSOR_MAP_SIZE = 128
# The elements of an array that is used as raw bytes.
_PLAIN_BYTES = ("uint8", "int8", RECORDS)
# The classes of cuda-bindings for the handles that are pointers in C++, and for the handles that are integers.
_POINTER_HANDLES = ("CUdeviceptr", "CUgraphExec", "cudaGraphExec_t", "CUgraphDeviceNode", "cudaGraphDeviceNode_t")
_INTEGER_HANDLES = (
    "CUtexObject", "cudaTextureObject_t", "CUsurfObject", "cudaSurfaceObject_t", "CUgraphConditionalHandle",
    "cudaGraphConditionalHandle",
)  # fmt: skip
# The classes of cuda.core and CuPy that own such a handle.
_HANDLE_OWNERS = ("TextureObject", "SurfaceObject", "GraphCondition")


class Converter(abc.ABC):
    """Checks and converts the values for one C++ type.

    Attributes:
        size: The bytes of the type.
        address_offset: For a converter that takes an array, where the array's address is in the converted bytes.
        alignment: The number of which that address has to be a multiple.
        pointer: The pointer through which the kernel reaches that array, or None if that is not known.
        may_hold_address: Whether a value that is converted as a whole may have an address in its bytes.
    """

    address_offset = 0
    alignment = 1
    pointer: cpp_types.Pointer | None = None
    may_hold_address = False

    def __init__(self, size: int) -> None:
        self.size = size

    def split(self, value: Any) -> Sequence[SubValue] | None:
        """Return the parts of a value such as a dict, or None if the value is converted as a whole."""
        return None

    @abc.abstractmethod
    def convert(self, value: Any, stream: int | None) -> Converted:
        """Convert a whole value, or raise `UnusableValue`. `stream` is the stream of the launch, if that is known."""


class Converted(NamedTuple):
    """The bytes that the kernel gets for a value, and the array that they point to, if the value is an array."""

    data: bytes
    array: DeviceArray | None = None


class SubValue(NamedTuple):
    """A member or an item of a value, which has a converter of its own.

    Attributes:
        key: The member's name or the item's index.
        value: The user's object for it.
        converter: The converter for its type.
        offset: Its place in bytes, from the start of the value that contains it.
    """

    key: str | int
    value: Any
    converter: Converter
    offset: int


def numeric_converter(numeric: cpp_types.Numeric) -> Converter:
    """Return the converter for a number, a vector such as float4, or a complex number."""
    is_float8 = numeric.element.startswith("float8")
    number = _Float8Converter(numeric.element) if is_float8 else NumberConverter(numeric.element)
    if numeric.form == "scalar":
        return number
    if numeric.form == "complex" or numeric.as_complex:
        return _ComplexConverter(number, numeric)
    return VectorConverter(number, numeric)


class OpaqueConverter(Converter):
    """A type whose members are not known. It takes any value that has the right number of bytes.

    `wanted` tells a user what to pass. It continues the words "and must be".
    """

    def __init__(self, size: int, wanted: str) -> None:
        super().__init__(size)
        self.may_hold_address = size >= POINTER_SIZE
        self._wanted = wanted

    def convert(self, value: Any, stream: int | None) -> Converted:
        data = host_bytes(value)
        if data is None:
            raise UnusableValue(f"is of type {type(value).__name__}, and must be {self._wanted}")
        if len(data) != self.size:
            raise UnusableValue(
                f"has {len(data)} bytes, and must have {self.size}. Check its type, its fields and its padding"
            )
        return Converted(data)


class MirroredConverter(OpaqueConverter):
    """A type whose layout is known. It takes plain bytes, or a ctypes or NumPy value that has the same layout."""

    def __init__(self, cpp_type: cpp_types.CppType, wanted: str) -> None:
        super().__init__(cpp_type.size, wanted)
        self._mirrors = _MirrorCheck(cpp_type)
        self.may_hold_address = cpp_types.may_hold_address(cpp_type)

    def convert(self, value: Any, stream: int | None) -> Converted:
        converted = super().convert(value, stream)
        self._mirrors.check(value)
        return converted


class NumberConverter(Converter):
    """An integer, a float, a bool or an enumeration. A texture or another handle is an integer of 64 bits."""

    def __init__(self, element: str) -> None:
        super().__init__(cpp_types.size_of(element))
        self.element = element
        self._encode = numerics.encoder_for(element)

    def convert(self, value: Any, stream: int | None) -> Converted:
        if self.element == "uint64" and (handle := _handle_in(value)) is not None:
            value = handle
        return Converted(self._encode(value))


class _Float8Converter(NumberConverter):
    """An 8-bit float. It takes a number, or its bits as one plain byte."""

    def convert(self, value: Any, stream: int | None) -> Converted:
        if is_taken_as_bytes(value):
            return _ONE_BYTE.convert(value, stream)
        is_numpy_byte = is_numpy_scalar(value) and value.dtype.name in _PLAIN_BYTES
        if is_numpy_byte or isinstance(value, ctypes.c_uint8 | ctypes.c_int8):
            raise UnusableValue(
                "is an 8-bit integer, which may mean a number or its bits. Pass a float, or the bits as bytes"
            )
        return super().convert(value, stream)


class VectorConverter(MirroredConverter):
    """A fixed number of components that hold no pointer: a float4, a dim3, a complex number or a member array."""

    def __init__(self, component: Converter, vector: cpp_types.Numeric | cpp_types.FixedArray) -> None:
        super().__init__(vector, f"a tuple of its {vector.length} components")
        self._component = component
        self._length = vector.length

    def convert(self, value: Any, stream: int | None) -> Converted:
        if is_taken_as_bytes(value) or self._has_right_bytes(value):
            return super().convert(value, stream)
        components = items_of(value, self._length, "components")
        if packed := self._pack_at_once(components):
            return Converted(packed)
        try:
            return Converted(b"".join([self._component.convert(component, None).data for component in components]))
        except UnusableValue as refused:
            raise UnusableValue(f"has a component that {refused}") from None

    def _pack_at_once(self, components: list[Any]) -> bytes | None:
        """Pack plain numbers with one call. Return None if any component has to be converted or refused by itself."""
        if not isinstance(self._component, NumberConverter):
            return None
        classes: set[type] = set(map(type, components))
        code, *others = {numerics.format_code(self._component.element, cls) for cls in classes} or {None}
        with contextlib.suppress(struct.error, OverflowError):
            return struct.pack(f"<{self._length}{code}", *components) if code and not others else None
        return None

    def _has_right_bytes(self, value: Any) -> bool:
        """Detect a NumPy array whose bytes are already right, so that a long table is not converted item by item."""
        if not isinstance(self._component, NumberConverter) or not hasattr(value, "__array_interface__"):
            return False
        return bool(value.shape == (self._length,) and str(value.dtype) == self._component.element)


class _ComplexConverter(VectorConverter):
    """Two floats that also take a complex number. A real number suits a complex type, and not a float2 or a double2."""

    def __init__(self, component: Converter, pair: cpp_types.Numeric) -> None:
        super().__init__(component, pair)
        self._takes_real = pair.form == "complex"

    def convert(self, value: Any, stream: int | None) -> Converted:
        if isinstance(value, numbers.Complex) and (self._takes_real or not isinstance(value, numbers.Real)):
            value = (value.real, value.imag)
        return super().convert(value, stream)


class PointerConverter(Converter):
    """A pointer or a reference. It takes an array, None, or an address."""

    pointer: cpp_types.Pointer
    may_hold_address = True

    def __init__(self, pointer: cpp_types.Pointer) -> None:
        super().__init__(POINTER_SIZE)
        self.pointer = pointer
        if pointer.pointee is not None:
            self.alignment = pointer.pointee.alignment

    def convert(self, value: Any, stream: int | None) -> Converted:
        array = read_array(value, stream)
        if array is None:
            return Converted(address_bytes(self._address_in(value)))
        self.check(array, "Convert it, or to have its bytes read as they are, pass its address as an int")
        return Converted(address_bytes(array.address), array)

    def check(self, array: DeviceArray, remedy: str) -> None:
        """Refuse an array that this pointer must not point to. `remedy` is for an array with the wrong elements."""
        if array.element and (wanted := self._elements_wanted(array)):
            held = f"records of {array.element_size} bytes" if array.element == RECORDS else array.element
            raise UnusableValue(f"holds {held}, and must hold {wanted}. {remedy}")
        if array.is_read_only and not self.pointer.is_const:
            raise UnusableValue(
                "is read-only, and the kernel may write to it. Pass a copy, or make it a pointer to const"
            )
        if array.address % self.alignment:
            raise UnusableValue(
                f"starts at {array.address:#x}, and must start at a multiple of {self.alignment}. Pass a copy"
            )

    def _elements_wanted(self, array: DeviceArray) -> str | None:
        """Describe the elements that the array should have, or return None if its elements are right."""
        pointee = self.pointer.pointee
        if pointee is None:
            return None
        if isinstance(pointee, cpp_types.Struct):
            # An array of plain numbers is a common way to allocate structs, so only records are compared.
            is_right = array.element != RECORDS or array.element_size == pointee.size
            wanted = f"records of {pointee.size} bytes, the size of {pointee.name} with its padding"
        elif isinstance(pointee, cpp_types.Pointer):
            is_right = array.element in ("int64", "uint64")
            wanted = "int64 or uint64"
        elif pointee.element.startswith("float8"):
            is_right = array.element_size == 1 and array.element in (pointee.element, *_PLAIN_BYTES)
            wanted = f"{pointee.element} or plain bytes"
        elif pointee.element == "int8" and pointee.form == "scalar":
            is_right = array.element_size == 1
            wanted = "int8 or other elements of one byte"
        else:
            is_right = array.element in (pointee.element, pointee.as_complex)
            wanted = " or ".join(filter(None, (pointee.element, pointee.as_complex)))
        return None if is_right else wanted

    def _address_in(self, value: Any) -> int:
        """Return the address that a value other than an array stands for."""
        value = unwrap_strided(value)
        if value is None:
            return 0
        if isinstance(value, ctypes.c_void_p):
            return value.value or 0
        if type(value).__name__ in _POINTER_HANDLES:
            return int(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise UnusableValue(
                f"is of type {type(value).__name__}, and must be an array on a GPU, None, or an address as an int"
            )
        address = numerics.checked_integer(value, range(1 << 64))
        # The address of a device function can be small. So can that of host memory which is registered with the driver.
        if 0 < address < LOWEST_ADDRESS and not (self.pointer.is_function or contexts.is_pinned(address)):
            raise UnusableValue(
                f"is {address}, which is too small to be an address on a GPU. Check the order of the arguments. "
                "To pass it all the same, wrap it in ctypes.c_void_p"
            )
        return address


class UnknownConverter(OpaqueConverter):
    """A parameter of which only the size is known. If that is the size of a pointer, it also takes an array."""

    def __init__(self, size: int) -> None:
        super().__init__(
            size,
            f"a value of {size} bytes. The code does not tell this parameter's type, so a number must come with a type "
            "of its own, such as numpy.float32(2) or ctypes.c_int(2). A Kernel that is made from a Program knows the "
            'types, for extern "C" too',
        )

    def convert(self, value: Any, stream: int | None) -> Converted:
        if self.size == POINTER_SIZE and not is_numpy_scalar(value) and not is_record(value):
            if array := read_array(value, stream):
                return Converted(address_bytes(array.address), array)
            # A double is unlikely to be given as so large an int.
            is_address = type(value) is int and (value == 0 or value >= LOWEST_ADDRESS)
            if is_address or value is None:
                return _ANY_POINTER.convert(value, stream)
            if (handle := _handle_in(value)) is not None:
                return Converted(address_bytes(handle))
        return super().convert(value, stream)


_ONE_BYTE = OpaqueConverter(1, "a number or one byte")
_ANY_POINTER = PointerConverter(cpp_types.Pointer(None, is_const=True))
address_bytes = struct.Struct("<Q").pack


def items_of(value: Any, length: int, noun: str) -> list[Any]:
    """Return the items of a tuple, a list or an array in the host's memory, which must have `length` of them."""
    is_ordered = isinstance(value, Sized) and not isinstance(value, Mapping | Set | str)
    if not is_ordered or hasattr(value, "__cuda_array_interface__"):
        raise UnusableValue(f"is of type {type(value).__name__}. Pass a tuple of its {length} {noun}")
    if len(value) != length:
        raise UnusableValue(f"has {len(value)} {noun}, and must have {length}")
    return list(value)


def host_bytes(value: Any) -> bytes | None:
    """Return the bytes of a ctypes value, a NumPy scalar or array, a tensor map or any buffer. Else return None."""
    if hasattr(value, "__array_interface__"):
        return None if value.dtype.hasobject else bytes(value.tobytes())
    if type(value).__name__ in ("CUtensorMap", "CUtensorMap_st") and hasattr(value, "getPtr"):
        return ctypes.string_at(value.getPtr(), _TENSOR_MAP_SIZE)
    if type(value).__name__ == "TensorMapDescriptor":
        # cuda.core gives the bytes only to its own launcher, as a table of pointers to the arguments.
        arguments = importlib.import_module("cuda.core._kernel_arg_handler").ParamHolder([value])
        return ctypes.string_at(ctypes.c_void_p.from_address(arguments.ptr), _TENSOR_MAP_SIZE)
    try:
        return memoryview(value).tobytes()
    except (TypeError, BufferError):
        return None


def is_record(value: Any) -> bool:
    """Detect a NumPy scalar or array that has named fields."""
    return hasattr(value, "__array_interface__") and value.dtype.names is not None


def is_taken_as_bytes(value: Any) -> bool:
    """Detect a value that has no numbers of its own to convert, and so is taken as its bytes."""
    return isinstance(value, bytes | bytearray | ctypes.Structure) or is_record(value)


def _handle_in(value: Any) -> int | None:
    """Return the handle that a texture, a surface, a graph or a CUdeviceptr holds. Return None for any other value."""
    name = type(value).__name__
    if name in _POINTER_HANDLES or name in _INTEGER_HANDLES:
        return int(value)
    if name in _HANDLE_OWNERS:
        return int(value.ptr if hasattr(value, "ptr") else value.handle)
    return None


# Checking the layout of a mirror


_INTEGER = "an integer"


class _MirrorCheck:
    """Checks the layout of the mirrors that are given for one C++ type. It remembers the mirrors that have passed.

    Both sides are flattened to their numbers and pointers, which are then compared by offset. So a mirror may group its
    fields differently, name them differently, spell out the padding, and hold any member as plain bytes.
    """

    def __init__(self, cpp_type: cpp_types.CppType) -> None:
        self._compare_layouts = functools.lru_cache(functools.partial(_compare_layouts, cpp_type))

    def check(self, value: Any) -> None:
        """Raise `UnusableValue` if a value of the right size has another layout than the type. Plain bytes pass."""
        if isinstance(value, ctypes.Structure | ctypes.Union | ctypes.Array | ctypes._SimpleCData):
            self._compare_layouts(_ctypes_fields, type(value))
        elif hasattr(value, "__array_interface__"):
            self._compare_layouts(_numpy_items, value.dtype, value.size)
        elif isinstance(value, array.array | memoryview) and value.itemsize > 1:
            raise UnusableValue("has elements whose type cannot be checked. Pass a NumPy array, or its .tobytes()")


class _MirrorField(NamedTuple):
    """A number or a pointer in a C++ type or in its mirror.

    Attributes:
        path: Its name within the type, such as "rows[1].x".
        offset: Its place in bytes, from the start of the type.
        size: Its number of bytes.
        kind: "an integer", "bytes", or a float's name such as "a float32". Signed and unsigned integers have the same
            bytes, and so are one kind. "bytes" matches everything, and is for unions, bit-fields, arrays of bytes and
            types that are not known.
    """

    path: str
    offset: int
    size: int
    kind: str = _INTEGER

    def __str__(self) -> str:
        name = f"'{self.path}', " if self.path else ""
        size = f" of {8 * self.size} bits" if self.kind == _INTEGER else ""
        return f"{name}{self.kind}{size} at offset {self.offset}"


def _compare_layouts(
    cpp_type: cpp_types.CppType, fields_of: Callable[..., Iterator[_MirrorField]], *mirror: object
) -> None:
    """Raise `UnusableValue` unless a mirror matches every field of the C++ type.

    `fields_of` is `_ctypes_fields` or `_numpy_items`, and `mirror` has its first arguments.
    """
    given = list(fields_of(*mirror, "", 0))
    by_byte = {byte: field for field in given for byte in range(field.offset, field.offset + field.size)}
    by_path = {field.path: field for field in given}
    for wanted in _cpp_fields(cpp_type, "", 0):
        # Two members of one kind that have changed places can be detected only by their names.
        found = by_path.get(wanted.path) or by_byte.get(wanted.offset)
        if not _field_matches(wanted, found):
            raise UnusableValue(
                f"has another layout than the C++ type, which has {wanted}. It has {found or 'only padding there'}. "
                "Fix its fields, or pass a dict for a struct or a tuple for a vector. Plain `bytes` are not checked"
            )


def _field_matches(wanted: _MirrorField, found: _MirrorField | None) -> bool:
    """Return whether the mirror's field `found` can hold the C++ type's field `wanted`."""
    if found is None or not found.offset <= wanted.offset < found.offset + found.size:
        return False
    # ctypes has no floats of 8 or 16 bits, so their bits are held in integers, several at a time for a vector.
    is_small_float = wanted.kind != _INTEGER and wanted.size <= 2
    if found.kind == "bytes" or (is_small_float and found.kind == _INTEGER):
        return True
    # A bool is often mirrored as an int, which only spills into padding. A member in that place would not match.
    has_size = found.size == wanted.size or wanted.size == 1
    return (wanted.offset, wanted.kind) == (found.offset, found.kind) and has_size


def _cpp_fields(cpp_type: cpp_types.CppType, path: str, offset: int) -> Iterator[_MirrorField]:
    """Yield the fields that a mirror has to match. Unions, bit-fields, bytes and 128-bit integers are skipped."""
    match cpp_type:
        case cpp_types.Pointer():
            yield _MirrorField(path, offset, cpp_type.size)
        case cpp_types.Numeric(element=element, length=length) if not element.endswith("128"):
            size = cpp_types.size_of(element)
            for index in range(length):
                yield _number_field(f"{path}[{index}]" if length > 1 else path, offset + index * size, element)
        case cpp_types.FixedArray(element=item) if item.size > 1:
            for index in range(cpp_type.length):
                yield from _cpp_fields(item, f"{path}[{index}]", offset + index * item.size)
        case cpp_types.Struct(is_union=False):
            for member in cpp_type.members or ():
                if member.bits is None:
                    yield from _cpp_fields(member.type, _join_path(path, member.name), offset + member.offset)
        case cpp_types.View():
            yield _MirrorField(_join_path(path, "the address"), offset + cpp_type.pointer_offset, 8)
            size = cpp_types.size_of(cpp_type.index)
            for noun, starts in (("length", cpp_type.extent_offsets), ("stride", cpp_type.stride_offsets)):
                for axis, start in enumerate(starts):
                    if start is not None:
                        yield _MirrorField(_join_path(path, f"{noun} {axis}"), offset + start, size)


def _ctypes_fields(cls: Any, path: str, offset: int) -> Iterator[_MirrorField]:
    """Yield the fields of a ctypes class, which lies at this path and offset in the mirror."""
    size = ctypes.sizeof(cls)
    if issubclass(cls, ctypes.Structure):
        for base in reversed(cls.__mro__):
            for name, member, *bits in vars(base).get("_fields_", ()):
                start = offset + getattr(base, name).offset
                if bits:
                    yield _MirrorField("", start, ctypes.sizeof(member), "bytes")
                else:
                    yield from _ctypes_fields(member, _join_path(path, name), start)
    elif issubclass(cls, ctypes.Array) and ctypes.sizeof(cls._type_) > 1:
        for index in range(cls._length_):
            yield from _ctypes_fields(cls._type_, f"{path}[{index}]", offset + index * ctypes.sizeof(cls._type_))
    elif issubclass(cls, ctypes.Array | ctypes.Union):
        yield _MirrorField(path, offset, size, "bytes")
    elif getattr(cls, "__ctype_le__", None) not in (None, cls) and getattr(cls, "__ctype_be__", None) is cls:
        raise _big_endian(path)
    else:
        is_float = issubclass(cls, ctypes.c_float | ctypes.c_double)
        yield _number_field(path, offset, f"{'float' if is_float else 'int'}{8 * size}")


def _numpy_items(dtype: Any, count: int, path: str, offset: int) -> Iterator[_MirrorField]:
    """Yield the fields of `count` items in a row. A single record stands for a struct, and not for an array."""
    if dtype.itemsize == 1:
        yield _MirrorField(path, offset, count, "bytes")
    elif count == 1 and not path:
        yield from _numpy_fields(dtype, path, offset)
    else:
        for index in range(count):
            yield from _numpy_fields(dtype, f"{path}[{index}]", offset + index * dtype.itemsize)


def _numpy_fields(dtype: Any, path: str, offset: int) -> Iterator[_MirrorField]:
    """Yield the fields of a NumPy dtype, which lies at this path and offset in the mirror."""
    if dtype.names is not None:
        for name in dtype.names:
            member, start, *_ = dtype.fields[name]
            yield from _numpy_fields(member, _join_path(path, name), offset + start)
    elif dtype.shape:
        # Only the items of a flat array have the same names on both sides.
        name = path if len(dtype.shape) == 1 else f"{path}.flat"
        yield from _numpy_items(dtype.base, math.prod(dtype.shape), name, offset)
    elif not dtype.isnative:
        raise _big_endian(path)
    elif dtype.kind == "c":
        half = dtype.itemsize // 2
        yield from (_number_field(f"{path}[{index}]", offset + index * half, f"float{8 * half}") for index in range(2))
    elif dtype.kind in "biu" or "float" in dtype.name:
        yield _number_field(path, offset, dtype.name)
    else:
        yield _MirrorField(path, offset, dtype.itemsize, "bytes")


def _join_path(path: str, name: str) -> str:
    return ".".join(filter(None, (path, name)))


def _number_field(path: str, offset: int, element: str) -> _MirrorField:
    """Return the field for an element with NumPy's name, such as "uint8" or "bfloat16"."""
    return _MirrorField(path, offset, cpp_types.size_of(element), f"a {element}" if "float" in element else _INTEGER)


def _big_endian(path: str) -> UnusableValue:
    return UnusableValue(f"has '{path}' in big-endian byte order, and a GPU reads little-endian")
