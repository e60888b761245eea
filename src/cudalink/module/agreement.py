"""Compare the results of two variants on the GPU, with the kernels of agreement.cu.

Variants add their numbers in different orders, so floats are compared with a tolerance. A difference counts as a
fraction of the larger of the two values. But a sum that happens to be near zero has a rounding error as large as that
of its neighbours, so the fraction is never taken of less than the array's *typical* value. That is the geometric mean
of the values that the kernel wrote, which a few huge values, such as a mask of -1e30, hardly move.

A whole result can be nothing but rounding errors, as the gradient of ``softmax(x).sum()`` is. Two right variants then
agree in no digit. Such a result is recognised by being far smaller than even the smallest of the kernel's inputs.
"""

from __future__ import annotations

import array
import math
import pathlib
import struct
from typing import NamedTuple

from cudalink.formats import cpp_types
from cudalink.kernel.kernel import Kernel
from cudalink.options.program import ProgramOptions
from cudalink.pipeline.caches import Caches
from cudalink.program import Program
from cudalink.toolchain import driver

# The bits of the exponent and of the fraction, for each kind of float.
_FLOATS = {
    "float8_e4m3fn": (4, 3),
    "float8_e5m2": (5, 2),
    "float16": (5, 10),
    "bfloat16": (8, 7),
    "float32": (8, 23),
    "float64": (11, 52),
}
_PARTS_OF_COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
# The kernels report up to three numbers of 64 bits.
ANSWER_SIZE = 24
_GRID, _BLOCK = 512, 256
_ROUNDING_STEPS = 256


class ElementFormat(NamedTuple):
    """How the elements of an array are stored. It is the `Format` of agreement.cu."""

    size: int
    exponent_bits: int = 0
    fraction_bits: int = 0
    is_signed: int = 0

    @staticmethod
    def of(element: str | None) -> ElementFormat:
        """Return the format for NumPy's name of an element. Records and unknown elements count as plain bytes."""
        element = _PARTS_OF_COMPLEX.get(element or "", element or "")
        if element in _FLOATS:
            return ElementFormat(cpp_types.size_of(element), *_FLOATS[element])
        if element.startswith(("int", "uint")):
            return ElementFormat(cpp_types.size_of(element) or 1, is_signed=int(element.startswith("int")))
        return ElementFormat(1)

    @property
    def smallest_normal(self) -> float:
        """Return the smallest number above zero that has all its digits."""
        return 2.0 ** (2 - (1 << self.exponent_bits) // 2) if self.exponent_bits else 1.0

    @property
    def default_tolerance(self) -> float:
        """Return the square root of a float's epsilon, or 0 for an integer."""
        return float(2 ** (-self.fraction_bits / 2)) if self.exponent_bits else 0.0


class Change(NamedTuple):
    """What a kernel has done to an array.

    Attributes:
        elements: How many elements it has changed.
        typical: The geometric mean of the sizes of their new values, or 0 if none of those is a normal float.
    """

    elements: int = 0
    typical: float = 0.0


def rounding_noise(number: ElementFormat, smallest_input: float) -> float:
    """Return the most that rounding may add to a result of this format. Narrow floats are computed in float32."""
    return _ROUNDING_STEPS * 2.0 ** -max(number.fraction_bits, _FLOATS["float32"][1]) * smallest_input


def build_kernels(caches: Caches) -> list[Kernel]:
    """Return the three kernels of agreement.cu for the current GPU."""
    text = pathlib.Path(__file__).with_name("agreement.cu").read_bytes()
    program = Program(text, "c++", ProgramOptions(name="cudalink_agreement.cu"))
    code = program.compile("cubin", cache=caches)
    return [Kernel(code, name, cache=caches) for name in ("survey", "compare", "halve")]


class Comparer:
    """Runs the kernels of agreement.cu on one stream. Arrays are given by their address, size in bytes and format.

    `answer` is the address of ANSWER_SIZE bytes on the GPU, for the kernels' results.
    """

    def __init__(self, caches: Caches, stream: int, answer: int) -> None:
        self._survey, self._compare, self._halve = build_kernels(caches)
        self._stream = stream
        self._answer = answer

    def survey(self, after: int, before: int, size: int, number: ElementFormat) -> Change:
        """Return how a kernel has changed an array, which held the halved values of `before`.

        With 0 for `before`, every value counts as changed.
        """
        answer = self._ask(self._survey, after, before, size // number.size, self._answer, *number)
        count, normal, exponents = struct.unpack("<3Q", answer)
        return Change(count, 2.0 ** (exponents / normal - 1 + math.log2(number.smallest_normal)) if normal else 0.0)

    def difference(self, first: int, second: int, size: int, number: ElementFormat, typical: float) -> float:
        """Return the largest relative difference between two arrays. It is huge if only one has a NaN somewhere."""
        # A smaller float has fewer digits, so that even its last digit is a large fraction of it.
        least = max(typical, number.smallest_normal)
        answer = self._ask(self._compare, first, second, size // number.size, self._answer, least, *number)
        return float(struct.unpack_from("<d", answer)[0])

    def halve(self, address: int, size: int, number: ElementFormat) -> None:
        """Halve the floats of an array in place."""
        self._halve(address, size // number.size, *number, grid=_GRID, block=_BLOCK, stream=self._stream)

    def _ask(self, kernel: Kernel, *arguments: float) -> bytes:
        """Launch a kernel that adds to the answer, and wait for that answer."""
        answer = array.array("B", bytes(ANSWER_SIZE))
        driver.call("cuMemsetD8Async", self._answer, 0, ANSWER_SIZE, self._stream)
        kernel(*arguments, grid=_GRID, block=_BLOCK, stream=self._stream)
        driver.call("cuMemcpyDtoHAsync", answer.buffer_info()[0], self._answer, ANSWER_SIZE, self._stream)
        driver.call("cuStreamSynchronize", self._stream)
        return answer.tobytes()
