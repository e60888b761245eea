"""A shortcut for a call that is like one which has passed every check.

It refuses nothing itself. Whatever differs goes the whole way, which gives the same launch or says what is wrong.
"""

from collections.abc import Sequence
from typing import Any

from cudalink.gpu import Refused, contexts
from cudalink.gpu.arrays import Framework
from cudalink.gpu.functions import Function
from cudalink.gpu.shapes import Shape
from cudalink.gpu.signature import Arguments, Signature


class Repeat:
    """For arguments of the same classes as those `given`, whose arrays are all of one framework."""

    def __init__(
        self, function: Function, framework: Framework, signature: Signature, given: Sequence[object], bound: Arguments
    ) -> None:
        self._function = function
        self._glance = framework.glance
        self._current_stream = framework.current_stream
        self._arrays = []
        self._others = []
        for index, parameter in enumerate(signature.parameters):
            if index + 1 in bound.arrays:
                _, traits = framework.glance(given[index])
                self._arrays.append((index, parameter._alignment, traits))
            else:
                self._others.append((index, parameter))

    def launch(self, given: Sequence[Any], shape: Shape, stream: int | None, cooperative: bool) -> bool:
        """Returns whether it did. `stream` is the one that the user named."""
        values = list(given)
        try:
            for index, alignment, expected in self._arrays:
                address, traits = self._glance(given[index])
                if traits != expected or not address or address % alignment:
                    return False
                values[index] = address.to_bytes(8, "little")
            for index, parameter in self._others:
                values[index] = parameter._convert(given[index], None)
        except (Refused, RuntimeError):
            return False
        device = self._function.device
        if 0 in shape.grid or contexts.current_device() != device:
            return False
        if stream is None:
            stream = self._current_stream(device)
        elif not contexts.has_stream(stream):
            return False
        self._function.launch(values, shape, stream, cooperative)
        return True
