"""Convert a Python number to the bytes of a numeric C++ type.

A type is given by its *element* name, which is NumPy's name for it, such as "int32" or "bfloat16". A number that does
not fit is refused, where C++ would wrap it around or make it infinite. A float is rounded to the nearest value.

The full path converts with `encoder_for`. `format_code` says when the `struct` module gives the same result, which lets
many numbers be packed with one call.
"""

import contextlib
import ctypes
import functools
import math
import numbers
import operator
import re
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

from cudalink.formats.cpp_types import size_of
from cudalink.kernel.arrays import is_numpy_scalar
from cudalink.kernel.errors import UnusableValue

# The `struct` module's formats. It checks an integer's range, and refuses a finite float that would become infinite.
_INTEGER_FORMATS = {
    "int8": "b", "uint8": "B", "int16": "h", "uint16": "H", "int32": "i", "uint32": "I", "int64": "q", "uint64": "Q"
}  # fmt: skip
_FLOAT_FORMATS = {"float16": "e", "float32": "f", "float64": "d"}
# The `struct` module reads these classes just as the encoders do. NumPy's bool and long double are left out.
_INTEGER_CLASSES = r"builtins\.(int|bool)|numpy\.u?(int\d+|longlong)"
_FLOAT_CLASSES = rf"{_INTEGER_CLASSES}|builtins\.float|numpy\.float(16|32|64)"


def encoder_for(element: str) -> Callable[[object], bytes]:
    """Return a function that gives a number's bytes, or raises `UnusableValue` for any value that does not fit."""
    if element in _FLOAT_PACKERS:
        return _float_encoder(_FLOAT_PACKERS[element])
    size, allowed = size_of(element), range_of(element)

    def encode(value: object) -> bytes:
        number = checked_integer(value, allowed)
        return number.to_bytes(size, "little", signed=number < 0)

    return encode


@functools.lru_cache
def format_code(element: str, cls: type) -> str | None:
    """Return the code with which the `struct` module checks and packs this class of number just as the encoder does."""
    if element == "bool":
        return "?" if cls is bool else None
    for formats, classes in ((_INTEGER_FORMATS, _INTEGER_CLASSES), (_FLOAT_FORMATS, _FLOAT_CLASSES)):
        if element in formats and re.fullmatch(classes, f"{cls.__module__}.{cls.__name__}"):
            return formats[element]
    return None


def range_of(element: str, bits: int | None = None) -> range:
    """Return the values of an integer type, or of a bit-field of that type with this many bits."""
    if element == "bool":
        return range(2)
    count = 1 << (bits or 8 * size_of(element))
    if element.startswith("int"):
        return range(-count // 2, count // 2)
    return range(count)


def checked_integer(value: object, allowed: range) -> int:
    """Return the int that a value stands for. Raise `UnusableValue` if it is not a whole number in the range."""
    number = value if type(value) is int else _whole_number(value)
    if number not in allowed:
        raise UnusableValue(f"is {_format_number(number)}, and must be from {allowed.start} to {allowed.stop - 1}")
    return number


def _whole_number(value: object) -> int:
    """Return the int that a value such as 8.0 or numpy.int32(8) equals, or raise `UnusableValue`."""
    number = _plain_number(value)
    with contextlib.suppress(ValueError, OverflowError):
        if int(number) == number:
            return int(number)
    raise UnusableValue(f"is {value}, and must be a whole number")


def _float_encoder(pack: Callable[[float], bytes]) -> Callable[[object], bytes]:
    """Return an encoder that calls `pack`, and that refuses a finite number which would become infinite."""

    def encode(value: object) -> bytes:
        number = _plain_number(value)
        try:
            # A Decimal or a long double becomes infinite with no error.
            if not math.isinf(number) or number == float(number):
                return pack(float(number))
        except OverflowError:
            pass
        raise UnusableValue(f"is {_format_number(number)}, which is too large for that type")

    return encode


def _plain_number(value: Any) -> Any:
    """Return the int or the real number that a value stands for, without losing a digit."""
    if type(value) is int or type(value) is float:
        return value
    if isinstance(value, ctypes._SimpleCData):
        return _plain_number(value.value)
    if not is_numpy_scalar(value) and (hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__")):
        if hasattr(value, "__array_interface__") and value.ndim == 0:
            return _plain_number(value[()])
        # Taking the value of an array with one element would wait for the GPU, and hide a mistake in the order.
        raise UnusableValue("is an array, and must be a number. For an array of one element, pass its .item()")
    if isinstance(value, numbers.Complex) and not isinstance(value, numbers.Real):
        raise UnusableValue(f"is {value}, and must be a real number")
    if isinstance(value, numbers.Number):
        return value
    if not isinstance(value, str | bytes):
        for convert in (operator.index, float):
            with contextlib.suppress(TypeError, ValueError):
                return convert(value)
    raise UnusableValue(f"is of type {type(value).__name__}, and must be a number")


def _format_number(number: float) -> str:
    """Return a number as text for a message. Python refuses to print an int of thousands of digits."""
    if isinstance(number, int) and number.bit_length() > 256:
        return f"a number of {number.bit_length()} bits"
    return str(number)


# Floats that the `struct` module lacks


class _SmallFloat(NamedTuple):
    """The format of an 8-bit or 16-bit float.

    Attributes:
        size: Its number of bytes.
        fraction_bits: The number of bits that follow the exponent.
        bias: The number that is added to the exponent before it is stored.
        largest: The bits of the largest finite value.
        nan: The bits of a NaN.
        infinity: The bits of positive infinity, or None if the format has no infinity.
    """

    size: int
    fraction_bits: int
    bias: int
    largest: int
    nan: int
    infinity: int | None = None

    def pack(self, number: float) -> bytes:
        """Round a number to the nearest value, ties to even, and return its bytes."""
        sign_bit = 1 << 8 * self.size - 1
        bits = self._magnitude(abs(number))
        # Some formats have their NaN in the place of a negative zero.
        if math.copysign(1, number) < 0 and (bits or self.nan != sign_bit):
            bits |= sign_bit
        return bits.to_bytes(self.size, "little")

    def _magnitude(self, number: float) -> int:
        """Return the bits of a number that is not negative. Raise OverflowError if the number is too large."""
        if math.isnan(number):
            return self.nan
        if math.isinf(number) and self.infinity:
            return self.infinity
        # Subnormal numbers have the exponent of the smallest normal number.
        exponent = math.frexp(max(number, 2.0 ** (1 - self.bias)))[1] - 1
        significand = round(math.ldexp(number, self.fraction_bits - exponent))
        bits = (exponent + self.bias - 1 << self.fraction_bits) + significand
        if bits > self.largest:
            raise OverflowError
        return bits


def _pack_power_of_two(number: float) -> bytes:
    """Return the byte of a float8_e8m0fnu, which is a biased exponent with no sign and no fraction."""
    if math.isnan(number):
        return b"\xff"
    if number <= 0:
        raise UnusableValue(f"is {number}, and must be positive, because that type holds only powers of two")
    fraction, exponent = math.frexp(number)
    bits = max(exponent + 125 + round(2 * fraction), 0)
    if bits >= 0xFF:
        raise OverflowError
    return bytes([bits])


_FLOAT_PACKERS: dict[str, Callable[[float], bytes]] = {
    **{element: struct.Struct(f"<{code}").pack for element, code in _FLOAT_FORMATS.items()},
    "bfloat16": _SmallFloat(2, fraction_bits=7, bias=127, largest=0x7F7F, nan=0x7FC0, infinity=0x7F80).pack,
    "float8_e4m3fn": _SmallFloat(1, fraction_bits=3, bias=7, largest=0x7E, nan=0x7F).pack,
    "float8_e5m2": _SmallFloat(1, fraction_bits=2, bias=15, largest=0x7B, nan=0x7E, infinity=0x7C).pack,
    "float8_e4m3fnuz": _SmallFloat(1, fraction_bits=3, bias=8, largest=0x7F, nan=0x80).pack,
    "float8_e5m2fnuz": _SmallFloat(1, fraction_bits=2, bias=16, largest=0x7F, nan=0x80).pack,
    "float8_e8m0fnu": _pack_power_of_two,
}
