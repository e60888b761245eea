"""The numeric types of CUDA C++, and the bytes that a Python number has as each of them."""

import contextlib
import ctypes
import math
import numbers
import operator
import struct
from collections.abc import Callable
from typing import Any

from cudalink.formats.cpp_types import size_of
from cudalink.kernel.arrays import is_numpy_scalar
from cudalink.kernel.errors import Refused

_FLOAT_FORMATS = {"float16": "<e", "float32": "<f", "float64": "<d"}
_BFLOAT16_DIGITS, _BFLOAT16_LEAST_EXPONENT = 8, -125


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
