"""Checking a call's arguments against a kernel's parameters."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from cudalink.errors import InputError
from cudalink.kernel.arrays import DeviceArray
from cudalink.kernel.converters import POINTER_SIZE, converter_for
from cudalink.kernel.description import Description
from cudalink.kernel.errors import UNREADABLE, Refused, WrongCall

# This is the qualifier of a pointee, and not of an argument of a template or a function.
_QUALIFIER_LAST = r"^(.+?)(?<![*&]) (const volatile|const|volatile)(?=(?:[*&]| \([*&]\))[^>)]*$)"


class Parameter:
    """A kernel's parameter. Its `str` is its C++ type, and `size` is in bytes."""

    def __init__(self, declared: str, size: int) -> None:
        # A demangler writes float const*, and people write const float*.
        self._spelling = re.sub(_QUALIFIER_LAST, r"\2 \1", declared)
        self.size = size

    def __str__(self) -> str:
        return self._spelling

    def __repr__(self) -> str:
        return f"<Parameter {self}>"


class Arguments(NamedTuple):
    """`values` has the bytes of each argument. `arrays` has those that are arrays, by their index."""

    values: list[bytes]
    arrays: dict[int, DeviceArray]


class Signature:
    """`sizes` are those in the cubin. `find_names` gives the parameters' names if it can, and only messages need it."""

    def __init__(self, name: str, description: Description) -> None:
        self.name = name
        self.parameters = tuple(Parameter(spelling, kind.size) for spelling, kind in description.parameters)
        self.converters = tuple(converter_for(kind) for _, kind in description.parameters)
        self._find_names = description.find_names

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self._declarations())})"

    def _declarations(self) -> list[str]:
        names = self._find_names() or [""] * len(self.parameters)
        return [f"{parameter} {name}".rstrip() for parameter, name in zip(self.parameters, names, strict=True)]

    def _describe(self, index: int) -> str:
        return f"{index + 1} ({self._declarations()[index]})"

    def error(self, wrong: WrongCall) -> InputError:
        return InputError(f"{wrong}.\nThe kernel is {self}.")

    def bind(self, given: Sequence[object], stream: int | None) -> Arguments:
        """`stream` is the one that the launch will go on, if that is known."""
        if len(given) != len(self.parameters):
            raise WrongCall(self._about_count(given))
        arguments = Arguments([], {})
        for index, converter in enumerate(self.converters):
            try:
                value = converter.convert(given[index], stream)
            except Refused as refused:
                raise WrongCall(f"Argument {self._describe(index)} {refused}") from None
            except UNREADABLE as error:
                raise WrongCall(f"Argument {self._describe(index)} cannot be read: {error!r}") from error
            if isinstance(value, DeviceArray):
                arguments.arrays[index] = value
                value = value.address.to_bytes(POINTER_SIZE, "little")
            arguments.values.append(value)
        return arguments

    def _about_count(self, given: Sequence[object]) -> str:
        count = len(self.parameters)
        problem = f"{self.name} takes {count} argument{'s' * (count != 1)}, and got {len(given)}"
        if len(given) == 1 and isinstance(given[0], tuple | list):
            return f"{problem}. Unpack a {type(given[0]).__name__} with *"
        if len(given) < count:
            return f"{problem}. Argument {self._describe(len(given))} is the first that is missing"
        return problem

    def device_of(self, arrays: dict[int, DeviceArray]) -> int | None:
        """The one GPU that these arrays are known to be on."""
        first = device = None
        for index, array in arrays.items():
            if array.device is None or array.device == device:
                continue
            if first is not None:
                raise WrongCall(
                    f"Argument {self._describe(first)} is on GPU {device}, and argument {self._describe(index)} is on "
                    f"GPU {array.device}. Copy one of them, or for peer access pass its address as an int"
                )
            first, device = index, array.device
        return device
