"""What each kind of parameter takes, and the bytes that the kernel gets for it."""

import abc
import ctypes
import numbers
from collections.abc import Iterable, Sequence, Sized
from typing import Any, cast

from cudalink.formats import cpp_types
from cudalink.formats.cpp_types import Numeric
from cudalink.kernel.arrays import LOWEST_ADDRESS, DeviceArray, read_array
from cudalink.kernel.errors import Refused
from cudalink.kernel.numerics import encoder_for

POINTER_SIZE = 8
_BYTES = ("char", "signed char", "unsigned char")


class Converter(abc.ABC):
    """`size` is the parameter's, in bytes. An array has to start at a multiple of `alignment`."""

    alignment = 1

    def __init__(self, size: int) -> None:
        self.size = size

    @abc.abstractmethod
    def convert(self, value: Any, stream: int | None) -> bytes | DeviceArray:
        """Raises `Refused`. `stream` is the one that the launch will go on, if that is known."""


class Number(Converter):
    def __init__(self, numeric: Numeric) -> None:
        super().__init__(numeric.size)
        self._encode = encoder_for(numeric.element)

    def convert(self, value: Any, stream: int | None) -> bytes:
        return self._encode(value)


class Struct(Converter):
    """A type whose members are not known. It takes as many bytes as it has."""

    _advice = "Pass a ctypes structure or a NumPy record, or for an enumeration a NumPy integer"

    def convert(self, value: Any, stream: int | None) -> bytes | DeviceArray:
        data = host_bytes(value)
        if data is None:
            raise Refused(
                f"is of type {type(value).__name__}, and must be a value of {self.size} bytes. {self._advice}"
            )
        if len(data) != self.size:
            raise Refused(
                f"has {len(data)} bytes, and must have {self.size}. Check its type, its fields and its padding"
            )
        return data


class Vector(Converter):
    """Such as float4 or dim3. Only what has no numbers of its own to convert is taken as its bytes."""

    def __init__(self, numeric: Numeric) -> None:
        super().__init__(numeric.size)
        self._numeric = numeric
        self._encode = encoder_for(numeric.element)

    def convert(self, value: Any, stream: int | None) -> bytes | DeviceArray:
        if isinstance(value, bytes | bytearray | ctypes.Structure) or _is_record(value):
            return Struct(self.size).convert(value, stream)
        components = self._components_of(value)
        if len(components) != self._numeric.length:
            raise Refused(f"has {len(components)} components, and must have {self._numeric.length}")
        try:
            return b"".join(map(self._encode, components))
        except Refused as refused:
            raise Refused(f"has a component that {refused}") from None

    def _components_of(self, value: Any) -> Sequence[object]:
        if isinstance(value, numbers.Complex):
            is_pair = self._numeric.as_complex and not isinstance(value, numbers.Real)
            if is_pair or self._numeric.form == "complex":
                return value.real, value.imag
        if not isinstance(value, Sized) or hasattr(value, "__cuda_array_interface__"):
            raise Refused(f"is of type {type(value).__name__}. Pass a tuple of its {self._numeric.length} components")
        return list(cast("Iterable[object]", value))


class Pointer(Converter):
    """With no `elements`, it takes an array of any."""

    def __init__(self, elements: tuple[str, ...] = (), alignment: int = 1, *, is_const: bool) -> None:
        super().__init__(POINTER_SIZE)
        self._elements = elements
        self.alignment = alignment
        self._is_const = is_const

    def convert(self, value: Any, stream: int | None) -> bytes | DeviceArray:
        array = read_array(value, stream)
        if array is None:
            return _address_bytes(value)
        if self._elements and array.element and array.element not in self._elements:
            raise Refused(
                f"holds {array.element}, and must hold {' or '.join(self._elements)}. "
                "Convert it, or to have its bytes read as they are, pass its address as an int"
            )
        if array.is_read_only and not self._is_const:
            raise Refused("is read-only, and the kernel may write to it. Pass a copy, or make it a pointer to const")
        if array.address % self.alignment:
            raise Refused(
                f"starts at {array.address:#x}, and must start at a multiple of {self.alignment}. Pass a copy"
            )
        return array


class Unknown(Struct):
    """Only its size is known. With a pointer's size, it takes what a pointer does."""

    _advice = (
        "The code does not tell this parameter's type, so a number must come with a type of its own, such as "
        'numpy.float32(2) or ctypes.c_int(2). A Kernel that is made from a Program knows the types, for extern "C" too'
    )

    def convert(self, value: Any, stream: int | None) -> bytes | DeviceArray:
        if self.size == POINTER_SIZE and not _is_record(value):
            if array := read_array(value, stream):
                return array
            # A double is unlikely to be given as so large an int.
            is_address = type(value) is int and (value == 0 or value >= LOWEST_ADDRESS)
            if is_address or value is None or _is_driver_pointer(value):
                return _address_bytes(value)
        return super().convert(value, stream)


def converter_for(kind: cpp_types.CppType) -> Converter:
    if isinstance(kind, cpp_types.Unknown):
        return Unknown(kind.size)
    if isinstance(kind, Numeric):
        return Number(kind) if kind.form == "scalar" else Vector(kind)
    if not isinstance(kind, cpp_types.Pointer):
        return Struct(kind.size)
    to = kind.pointee
    if isinstance(to, cpp_types.Pointer):
        return Pointer(("int64", "uint64"), POINTER_SIZE, is_const=kind.is_const)
    if not isinstance(to, Numeric) or to == Numeric("scalar", "int8", 1, 1):
        return Pointer(is_const=kind.is_const)
    return Pointer(tuple(filter(None, (to.element, to.as_complex))), to.alignment, is_const=kind.is_const)


def host_bytes(value: Any) -> bytes | None:
    """The bytes of a ctypes value, a NumPy scalar or array, or any other buffer."""
    if hasattr(value, "__array_interface__"):
        return None if value.dtype.hasobject else bytes(value.tobytes())
    try:
        return memoryview(value).tobytes()
    except (TypeError, BufferError):
        return None


def _is_record(value: Any) -> bool:
    return hasattr(value, "__array_interface__") and value.dtype.names is not None


def _is_driver_pointer(value: object) -> bool:
    return type(value).__name__ == "CUdeviceptr"


def _address_bytes(value: Any) -> bytes:
    if isinstance(value, ctypes.c_void_p):
        value = value.value
    if value is None:
        return bytes(POINTER_SIZE)
    if isinstance(value, bool) or not (isinstance(value, numbers.Integral) or _is_driver_pointer(value)):
        raise Refused(
            f"is of type {type(value).__name__}, and must be an array on a GPU, None, or an address as an int"
        )
    return _encode_address(int(value))


_encode_address = encoder_for("uint64")
