"""Check a call's arguments against a kernel's parameters, and pack them into bytes."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cudalink.errors import InputError
from cudalink.kernel import arrays, structs
from cudalink.kernel.arrays import DeviceArray
from cudalink.kernel.converters import Converted, Converter
from cudalink.kernel.description import Description
from cudalink.kernel.errors import UNREADABLE, Refused, WrongCall

# This matches the qualifier of a pointee, and not the qualifier of a template's or a function's argument.
_QUALIFIER_LAST = r"^(.+?)(?<![*&]) (const volatile|const|volatile)(?=(?:[*&]| \([*&]\))[^>)]*$)"

# Where a value is in a call: the index of its argument, and then the names and indices that lead to it in a struct.
Path = tuple[Any, ...]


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


class ArgumentValue(NamedTuple):
    """An argument, or a member or an item of an argument. `offset` is its place in the bytes of all the arguments.

    A value that `is_split`, such as a dict, is not converted itself. Its parts follow it as values of their own.
    """

    path: Path
    given: Any
    converter: Converter
    offset: int
    is_split: bool


class Arguments(NamedTuple):
    """The arguments of a call that passed the checks. `data` has their bytes, one argument after the other."""

    data: bytearray
    values: list[ArgumentValue]
    converted: dict[Path, Converted]
    arrays: dict[Path, DeviceArray]


class Signature:
    """A kernel's name and parameters. Its `str` is the kernel's declaration."""

    def __init__(self, name: str, description: Description) -> None:
        self.name = name
        self.parameters = tuple(Parameter(spelling, cpp_type.size) for spelling, cpp_type in description.parameters)
        self._converters = [structs.converter_for(cpp_type) for _, cpp_type in description.parameters]
        *self._offsets, self._size = itertools.accumulate((parameter.size for parameter in self.parameters), initial=0)
        self._find_names = description.find_names

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self._declarations())})"

    def _declarations(self) -> list[str]:
        names = self._find_names() or [""] * len(self.parameters)
        return [f"{parameter} {name}".rstrip() for parameter, name in zip(self.parameters, names, strict=True)]

    def error(self, wrong: WrongCall) -> InputError:
        """Return the error that a user gets for a wrong call. It shows the signature."""
        return InputError(f"{wrong}.\nThe kernel is {self}.")

    def bind(self, given: Sequence[object], stream: int | None) -> Arguments:
        """Check and convert the arguments of a call, or raise `WrongCall`. `stream` is the user's, or None."""
        if len(given) != len(self.parameters):
            raise WrongCall(self._about_count(given))
        values: list[ArgumentValue] = []
        for index, converter in enumerate(self._converters):
            values += self._values_in((index,), given[index], converter, self._offsets[index])
        if stream is None:
            stream = arrays.stream_for_dlpack([value.given for value in values])
        arguments = Arguments(bytearray(self._size), values, {}, {})
        for value in values:
            if not value.is_split:
                self._store(value, stream, arguments)
        return arguments

    def _values_in(self, path: Path, given: object, converter: Converter, offset: int) -> Iterator[ArgumentValue]:
        """Yield a value, and then the values in its parts."""
        try:
            parts = converter.split(given)
        except Refused as refused:
            raise WrongCall(f"{self._subject(path)} {refused}") from None
        except UNREADABLE as error:
            raise WrongCall(f"{self._subject(path)} cannot be read: {error!r}") from error
        yield ArgumentValue(path, given, converter, offset, is_split=parts is not None)
        for part in parts or ():
            yield from self._values_in((*path, part.key), part.value, part.converter, offset + part.offset)

    def _store(self, value: ArgumentValue, stream: int | None, arguments: Arguments) -> None:
        try:
            data, array = arguments.converted[value.path] = value.converter.convert(value.given, stream)
        except Refused as refused:
            raise WrongCall(f"{self._subject(value.path)} {refused}") from None
        except UNREADABLE as error:
            raise WrongCall(f"{self._subject(value.path)} cannot be read: {error!r}") from error
        if isinstance(value.converter, structs.BitFieldConverter):
            structs.add_bits(arguments.data, value.offset, data)
        else:
            arguments.data[value.offset : value.offset + len(data)] = data
        if array is not None:
            arguments.arrays[value.path] = array

    def _describe(self, path: Path) -> str:
        """Return words such as "argument 2 (float* y)" or "member 'rows[1].x' of argument 1 (Params p)"."""
        index, *keys = path
        argument = f"argument {index + 1} ({self._declarations()[index]})"
        if not keys:
            return argument
        member = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        return f"member '{member.removeprefix('.')}' of {argument}"

    def _subject(self, path: Path) -> str:
        """Describe a value for the start of a sentence."""
        words = self._describe(path)
        return words[0].upper() + words[1:]

    def _about_count(self, given: Sequence[object]) -> str:
        count = len(self.parameters)
        problem = f"{self.name} takes {count} argument{'s' * (count != 1)}, and got {len(given)}"
        if len(given) == 1 and isinstance(given[0], tuple | list):
            return f"{problem}. Unpack a {type(given[0]).__name__} with *"
        if len(given) < count:
            return f"{problem}. {self._subject((len(given),))} is the first that is missing"
        return problem

    def device_of(self, devices: dict[Path, int | None]) -> int | None:
        """Return the GPU of the arrays, given the device of each. Raise `WrongCall` if they are on two GPUs."""
        first = device = None
        for path, other in devices.items():
            if other is None or other == device:
                continue
            if first is not None:
                raise WrongCall(
                    f"{self._subject(first)} is on GPU {device}, and {self._describe(path)} is on GPU {other}. "
                    "Copy one of them, or for peer access pass its address as an int"
                )
            first, device = path, other
        return device
