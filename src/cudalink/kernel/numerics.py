"""The numeric types of CUDA C++, and the bytes that a Python number has as each of them."""

import contextlib
import ctypes
import math
import numbers
import operator
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from cudalink.kernel.arrays import is_numpy_scalar
from cudalink.kernel.errors import Refused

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
_FLOAT_FORMATS = {"float16": "<e", "float32": "<f", "float64": "<d"}
_BFLOAT16_DIGITS, _BFLOAT16_LEAST_EXPONENT = 8, -125


class Numeric(NamedTuple):
    """`length` elements in a row, at a multiple of `alignment` bytes. `form` is "scalar", "vector" or "complex"."""

    form: str
    element: str
    length: int
    alignment: int

    @property
    def size(self) -> int:
        return self.length * size_of(self.element)

    @property
    def as_complex(self) -> str | None:
        """The complex type that has the same bytes."""
        if self.length == 2 and self.element in ("float32", "float64"):
            return f"complex{8 * self.size}"
        return None


def size_of(element: str) -> int:
    return int(re.sub(r"\D", "", element) or 8) // 8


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


def encoder_for(element: str) -> Callable[[object], bytes]:
    """A function that raises `Refused` for what is no number, or does not fit."""
    if element == "bfloat16":
        return _float_encoder(_pack_bfloat16)
    if element in _FLOAT_FORMATS:
        return _float_encoder(struct.Struct(_FLOAT_FORMATS[element]).pack)
    size = size_of(element)
    count = 2 if element == "bool" else 1 << 8 * size
    least = -count // 2 if element.startswith("int") else 0
    return _integer_encoder(least, least + count - 1, size)


def _integer_encoder(least: int, most: int, size: int) -> Callable[[object], bytes]:
    def encode(value: object) -> bytes:
        number = value if type(value) is int else _whole_number(value)
        if not least <= number <= most:
            raise Refused(f"is {_shown(number)}, and must be from {least} to {most}")
        return number.to_bytes(size, "little", signed=number < 0)

    return encode


def _whole_number(value: object) -> int:
    number = _plain_number(value)
    with contextlib.suppress(ValueError, OverflowError):
        if int(number) == number:
            return int(number)
    raise Refused(f"is {value}, and must be a whole number")


def _float_encoder(pack: Callable[[float], bytes]) -> Callable[[object], bytes]:
    def encode(value: object) -> bytes:
        number = _plain_number(value)
        try:
            # A Decimal or a long double becomes infinite with no error.
            if not math.isinf(number) or number == float(number):
                return pack(float(number))
        except OverflowError:
            pass
        raise Refused(f"is {_shown(number)}, which is too large for that type")

    return encode


def _shown(number: float) -> str:
    """Python refuses to print an int of thousands of digits."""
    if isinstance(number, int) and number.bit_length() > 256:
        return f"a number of {number.bit_length()} bits"
    return str(number)


def _pack_bfloat16(number: float) -> bytes:
    """It is rounded once, to the nearest. What is left fits the upper half of a float."""
    if math.isfinite(number):
        step = 2.0 ** (max(math.frexp(number)[1], _BFLOAT16_LEAST_EXPONENT) - _BFLOAT16_DIGITS)
        number = math.copysign(round(number / step) * step, number)
    return struct.pack("<f", number)[2:]


def _plain_number(value: Any) -> Any:
    """An int, or a real number that has lost no digit."""
    if type(value) is int or type(value) is float:
        return value
    if isinstance(value, ctypes._SimpleCData):
        return _plain_number(value.value)
    if not is_numpy_scalar(value) and (hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")):
        if hasattr(value, "__array_interface__") and value.ndim == 0:
            return _plain_number(value[()])
        # Taking the value of an array with one element would wait for the GPU, and hide a mistake in the order.
        raise Refused("is an array, and must be a number. For an array of one element, pass its .item()")
    if isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real):
        raise Refused(f"is {value}, and must be a real number")
    if isinstance(value, numbers.Number):
        return value
    if not isinstance(value, str | bytes):
        for convert in (operator.index, float):
            with contextlib.suppress(TypeError, ValueError):
                return convert(value)
    raise Refused(f"is of type {type(value).__name__}, and must be a number")
