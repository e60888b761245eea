"""Checking a call's arguments against a kernel's parameters."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cudalink.errors import InputError
from cudalink.gpu import Refused
from cudalink.gpu.arrays import DeviceArray
from cudalink.gpu.parameters import Parameter


class Arguments(NamedTuple):
    """`values` has the bytes of each argument. `arrays` has those that are arrays, by their position from 1."""

    values: list[bytes]
    arrays: dict[int, DeviceArray]


class Signature:
    """`find_names` gives the names of the parameters, if it can. It is called only for a message."""

    def __init__(
        self, name: str, parameters: tuple[Parameter, ...], find_names: Callable[[], Sequence[str] | None]
    ) -> None:
        self.name = name
        self.parameters = parameters
        self._find_names = find_names

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self._declarations())})"

    def _declarations(self) -> list[str]:
        names = self._find_names() or [""] * len(self.parameters)
        return [f"{parameter} {name}".rstrip() for parameter, name in zip(self.parameters, names, strict=True)]

    def describe(self, position: int) -> str:
        return f"{position} ({self._declarations()[position - 1]})"

    def error(self, problem: str) -> InputError:
        return InputError(f"{problem}.\nThe kernel is {self}.")

    def bind(self, given: Sequence[object], stream: int | None) -> Arguments:
        """`stream` is the one that the user named for the launch."""
        if len(given) != len(self.parameters):
            raise self._wrong_count(given)
        arguments = Arguments([], {})
        for position, parameter in enumerate(self.parameters, 1):
            try:
                value = parameter._convert(given[position - 1], stream)
            except Refused as refused:
                raise self.error(f"Argument {self.describe(position)} {refused}") from None
            if isinstance(value, DeviceArray):
                arguments.arrays[position] = value
                value = value.address.to_bytes(parameter.size, "little")
            arguments.values.append(value)
        return arguments

    def _wrong_count(self, given: Sequence[object]) -> InputError:
        count = len(self.parameters)
        problem = f"{self.name} takes {count} argument{'s' * (count != 1)}, and got {len(given)}"
        if len(given) == 1 and isinstance(given[0], tuple | list):
            return self.error(f"{problem}. Unpack a {type(given[0]).__name__} with *")
        if len(given) < count:
            return self.error(f"{problem}. Argument {self.describe(len(given) + 1)} is the first that is missing")
        return self.error(problem)

    def device_of(self, arrays: dict[int, DeviceArray]) -> int | None:
        """The one GPU that these arrays are known to be on."""
        first = device = None
        for position, array in arrays.items():
            if array.device is None or array.device == device:
                continue
            if first is not None:
                raise self.error(
                    f"Argument {self.describe(first)} is on GPU {device}, and argument {self.describe(position)} is on "
                    f"GPU {array.device}. Copy one of them, or for peer access pass its address as an int"
                )
            first, device = position, array.device
        return device
