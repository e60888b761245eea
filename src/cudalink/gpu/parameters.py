"""What each kind of parameter takes, and the bytes that the kernel gets for it."""

import abc
import ctypes
import numbers
import re
from typing import Any

from cudalink.formats.parameter_types import ParameterType
from cudalink.gpu import Refused
from cudalink.gpu.arrays import DeviceArray, read_array
from cudalink.gpu.numerics import Numeric, encoder_for, numeric_type

_POINTER_SIZE = 8
_QUALIFIERS = r"(?P<qualifiers>(?: const| volatile| restrict)*)"
# A reference is passed as a pointer, and a pointer to an array points to its first element.
_POINTER = rf"(?P<pointee>.*?){_QUALIFIERS}(?:[*&]| \([*&]\) (?:\[\d*\] ?)+)"
_FUNCTION_POINTER = r".*\(\*\)\(.*\)(?: noexcept)?"
_BYTES = ("char", "signed char", "unsigned char")
# No GPU's memory lies below this, and no double is likely to be given as so large an int.
_LOWEST_ADDRESS = 1 << 32


class Parameter(abc.ABC):
    """A kernel's parameter. Its `str` is its C++ type, and `size` is in bytes."""

    _alignment = 1

    def __init__(self, spelling: str, size: int) -> None:
        self._spelling = spelling
        self.size = size

    def __str__(self) -> str:
        return self._spelling

    def __repr__(self) -> str:
        return f"<Parameter {self}>"

    @abc.abstractmethod
    def _convert(self, value: Any, stream: int | None) -> bytes | DeviceArray:
        """Raises `Refused`. `stream` is the one that the user named for the launch."""


class Number(Parameter):
    def __init__(self, spelling: str, numeric: Numeric) -> None:
        super().__init__(spelling, numeric.size)
        self._encode = encoder_for(numeric.element)

    def _convert(self, value: Any, stream: int | None) -> bytes:
        return self._encode(value)


class Struct(Parameter):
    """A type whose members are not known. It takes as many bytes as it has."""

    _advice = "Pass a ctypes structure or a NumPy record, or for an enumeration a NumPy integer"

    def _convert(self, value: Any, stream: int | None) -> bytes | DeviceArray:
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


class Vector(Struct):
    """Such as float4 or dim3. It also takes its components, and a pair of floats takes a complex number."""

    _advice = "Pass a tuple of its components"

    def __init__(self, spelling: str, numeric: Numeric) -> None:
        super().__init__(spelling, numeric.size)
        self._numeric = numeric
        self._encode = encoder_for(numeric.element)

    def _convert(self, value: Any, stream: int | None) -> bytes | DeviceArray:
        if self._numeric.as_complex and isinstance(value, numbers.Complex):
            value = (value.real, value.imag)
        elif isinstance(value, ctypes.Array) or _is_plain_host_array(value):
            value = list(value) if getattr(value, "ndim", 1) else [value]
        if not isinstance(value, tuple | list):
            return super()._convert(value, stream)
        if len(value) != self._numeric.length:
            raise Refused(f"has {len(value)} components, and must have {self._numeric.length}")
        try:
            return b"".join(map(self._encode, value))
        except Refused as refused:
            raise Refused(f"has a component that {refused}") from None


class Pointer(Parameter):
    """With no `elements`, it takes an array of any."""

    def __init__(self, spelling: str, elements: tuple[str, ...] = (), alignment: int = 1, *, is_const: bool) -> None:
        super().__init__(spelling, _POINTER_SIZE)
        self._elements = elements
        self._alignment = alignment
        self._is_const = is_const

    def _convert(self, value: Any, stream: int | None) -> bytes | DeviceArray:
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
        if array.address % self._alignment:
            raise Refused(
                f"starts at {array.address:#x}, and must start at a multiple of {self._alignment}. Pass a copy"
            )
        return array


class Unknown(Struct):
    """Only its size is known. With a pointer's size, it takes what a pointer does."""

    _advice = (
        "The code does not tell this parameter's type, so a number must come with a type of its own, such as "
        'numpy.float32(2) or ctypes.c_int(2). A Kernel that is made from a Program knows the types, for extern "C" too'
    )

    def _convert(self, value: Any, stream: int | None) -> bytes | DeviceArray:
        if self.size == _POINTER_SIZE and not _is_record(value):
            if array := read_array(value, stream):
                return array
            is_address = type(value) is int and (value == 0 or value >= _LOWEST_ADDRESS)
            if is_address or value is None or _is_driver_pointer(value):
                return _address_bytes(value)
        return super()._convert(value, stream)


def parameters_of(types: list[ParameterType] | None, sizes: tuple[int, ...]) -> tuple[Parameter, ...]:
    """The sizes are those in the cubin. A type that disagrees with them is not believed."""
    if types is None or len(types) != len(sizes):
        return tuple(Unknown(f"<{size} bytes>", size) for size in sizes)
    return tuple(map(_parameter, types, sizes))


def _parameter(known: ParameterType, size: int) -> Parameter:
    spelling = _with_const_first(known.declared)
    if known.passed_as is None:
        return Unknown(spelling, size)
    if size == _POINTER_SIZE and (pointer := _pointer(spelling, known.passed_as)):
        return pointer
    numeric = numeric_type(known.passed_as)
    if numeric is None or numeric.size != size:
        return Struct(spelling, size)
    if known.passed_as[-1] == "1" or numeric.length > 1:
        return Vector(spelling, numeric)
    return Number(spelling, numeric)


def _pointer(spelling: str, passed_as: str) -> Pointer | None:
    if re.fullmatch(_FUNCTION_POINTER, passed_as):
        return Pointer(spelling, is_const=True)
    parts = re.fullmatch(_POINTER, passed_as)
    if parts is None:
        return None
    pointee = parts["pointee"]
    is_const = "const" in parts["qualifiers"]
    if pointee.endswith("*"):
        return Pointer(spelling, ("int64", "uint64"), _POINTER_SIZE, is_const=is_const)
    numeric = numeric_type(pointee)
    if numeric is None or pointee in _BYTES:
        return Pointer(spelling, is_const=is_const)
    elements = tuple(filter(None, (numeric.element, numeric.as_complex)))
    return Pointer(spelling, elements, numeric.alignment, is_const=is_const)


def _with_const_first(spelling: str) -> str:
    """A demangler writes float const*, and people write const float*."""
    return re.sub(r"^([^*&]+?) ((?:const|volatile)(?: const| volatile)?)(?=[*&]| \([*&])", r"\2 \1", spelling)


def host_bytes(value: Any) -> bytes | None:
    """The bytes of a ctypes value, a NumPy scalar or array, or any other buffer."""
    if hasattr(value, "__array_interface__"):
        return None if value.dtype.hasobject else bytes(value.tobytes())
    try:
        return memoryview(value).tobytes()
    except TypeError:
        return None


def _is_record(value: Any) -> bool:
    return hasattr(value, "__array_interface__") and value.dtype.names is not None


def _is_plain_host_array(value: Any) -> bool:
    return hasattr(value, "__array_interface__") and hasattr(value, "__dlpack__") and not _is_record(value)


def _is_driver_pointer(value: object) -> bool:
    return type(value).__name__ == "CUdeviceptr"


def _address_bytes(value: Any) -> bytes:
    if isinstance(value, ctypes.c_void_p):
        value = value.value
    if value is None:
        return bytes(_POINTER_SIZE)
    if isinstance(value, bool) or not (isinstance(value, numbers.Integral) or _is_driver_pointer(value)):
        raise Refused(
            f"is of type {type(value).__name__}, and must be an array on a GPU, None, or an address as an int"
        )
    return _encode_address(int(value))


_encode_address = encoder_for("uint64")
