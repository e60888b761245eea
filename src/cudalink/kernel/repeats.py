"""A shortcut for a call that is like one which has passed every check.

It refuses nothing itself. Whatever differs goes the whole way, which gives the same launch or says what is wrong.
"""

from collections.abc import Sequence
from typing import Any

from cudalink.kernel import contexts
from cudalink.kernel.arrays import LOWEST_ADDRESS, Framework
from cudalink.kernel.converters import POINTER_SIZE
from cudalink.kernel.errors import UNREADABLE, Refused
from cudalink.kernel.functions import Function
from cudalink.kernel.shapes import Shape
from cudalink.kernel.signature import Arguments, Signature


class Repeat:
    """For calls like the one `given`, whose arrays are all of one framework. Its other arguments keep their classes."""

    def __init__(
        self, function: Function, framework: Framework, signature: Signature, given: Sequence[object], bound: Arguments
    ) -> None:
        self._function = function
        self._glance = framework.glance
        self._current_stream = framework.current_stream
        self._converters = signature.converters
        self._traits = {index: framework.glance(given[index])[1] for index in bound.arrays}
        self._others = {index: type(value) for index, value in enumerate(given) if index not in bound.arrays}

    def launch(self, given: Sequence[Any], shape: Shape, stream: int | None, cooperative: bool) -> bool:
        """Returns whether it did. `stream` is the one that the user named."""
        values = list(given)
        if len(values) != len(self._converters):
            return False
        try:
            for index, expected in self._traits.items():
                address, traits = self._glance(given[index])
                if traits != expected or address < LOWEST_ADDRESS or address % self._converters[index].alignment:
                    return False
                values[index] = address.to_bytes(POINTER_SIZE, "little")
            for index, cls in self._others.items():
                if type(given[index]) is not cls:
                    return False
                values[index] = self._converters[index].convert(given[index], None)
        except (Refused, *UNREADABLE):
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
