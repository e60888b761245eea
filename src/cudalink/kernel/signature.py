"""Find out a kernel's parameters, and bind the arguments of a call to those parameters.

When a Kernel is made, `describe_parameters` collects what is known about each parameter. The best source is the
compiler's answer to an extra name expression, which is kept in the code's `symbol_mapping`. The next best is the
kernel's mangled symbol. If there is neither, the cubin still gives the sizes.

A `Signature` then has a converter for each parameter's type. At a call, `Signature.bind` runs the converters, packs
their bytes, and names the argument in any error.

Only messages need the parameters' names, so parameter_names.py searches the source when the first message is written.
"""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from cudalink.backends import nvrtc
from cudalink.errors import InputError
from cudalink.formats import cpp_types, names
from cudalink.formats.cpp_types import CppType, Pointer, Struct, Unknown, type_named
from cudalink.formats.launch_needs import EntryPoint
from cudalink.formats.names import ParameterType, as_written
from cudalink.kernel import arrays, structs
from cudalink.kernel.arrays import DeviceArray
from cudalink.kernel.converters import Converted, Converter
from cudalink.kernel.errors import READ_ERRORS, UnusableValue, WrongCall
from cudalink.object_code import ObjectCode

# This matches the qualifier of a pointee, and not the qualifier of a template's or a function's argument.
_QUALIFIER_LAST = r"^(.+?)(?<![*&]) (const volatile|const|volatile)(?=(?:[*&]| \([*&]\))[^>)]*$)"

# Where a value is in a call: the index of its argument, and then the names and indices that lead to it in a struct.
Path = tuple[Any, ...]


class Signature:
    """A kernel's name and parameters, with a converter for each parameter. Its `str` is the kernel's declaration."""

    def __init__(self, name: str, description: ParameterList) -> None:
        self.name = name
        self.parameters = tuple(Parameter(spelling, cpp_type.size) for spelling, cpp_type in description.parameters)
        self._converters = [structs.converter_for(cpp_type) for _, cpp_type in description.parameters]
        *self._offsets, self._size = itertools.accumulate((parameter.size for parameter in self.parameters), initial=0)
        self._find_names = description.find_names

    def __str__(self) -> str:
        return f"{self.name}({', '.join(self._declarations())})"

    def _declarations(self) -> list[str]:
        """Return a declaration such as "float* y" for each parameter, without the name if that is not known."""
        names = self._find_names() or [""] * len(self.parameters)
        return [f"{parameter} {name}".rstrip() for parameter, name in zip(self.parameters, names, strict=True)]

    def error(self, wrong: WrongCall) -> InputError:
        """Return the error that a user gets for a wrong call. It shows the signature."""
        return InputError(f"{wrong}.\nThe kernel is {self}.")

    def bind(self, given: Sequence[object], stream: int | None) -> BoundArguments:
        """Check and convert the arguments of a call, or raise `WrongCall`. `stream` is the user's, or None."""
        values = self.values_of(given)
        if stream is None:
            stream = arrays.stream_for_dlpack([value.given for value in values])
        arguments = BoundArguments(bytearray(self._size), values, {}, {})
        for value in values:
            if not value.is_split:
                self._store(value, stream, arguments)
        return arguments

    def writable_values(self, given: Sequence[object], *, must_see_reads: bool) -> list[ArgumentValue]:
        """Return the arrays among a call's arguments that the kernel may write, which are those that are not const.

        Raise `WrongCall` if the kernel may write memory that the arguments do not show as arrays. With
        `must_see_reads`, the same goes for memory that the kernel only reads.
        """
        writable = []
        for value in self.values_of(given):
            if value.is_split or value.given is None or not value.converter.may_hold_address:
                continue
            pointer = value.converter.pointer
            is_table = pointer is not None and isinstance(pointer.pointee, Pointer)
            may_write = pointer is None or not pointer.is_const or is_table
            if (is_table or not arrays.is_array(value.given)) and (may_write or must_see_reads):
                raise WrongCall(f"{self._subject(value.path)} may hold a raw address, whose memory is not known")
            if may_write:
                writable.append(value)
        return writable

    def values_of(self, given: Sequence[object]) -> list[ArgumentValue]:
        """Return each argument, followed by its members or items. Raise `WrongCall` if any is missing."""
        if len(given) != len(self.parameters):
            raise WrongCall(self._explain_wrong_count(given))
        values: list[ArgumentValue] = []
        for index, converter in enumerate(self._converters):
            values += self._values_in((index,), given[index], converter, self._offsets[index])
        return values

    def _values_in(self, path: Path, given: object, converter: Converter, offset: int) -> Iterator[ArgumentValue]:
        """Yield a value, and then the values in its parts."""
        try:
            parts = converter.split(given)
        except UnusableValue as refused:
            raise WrongCall(f"{self._subject(path)} {refused}") from None
        except READ_ERRORS as error:
            raise WrongCall(f"{self._subject(path)} cannot be read: {error!r}") from error
        yield ArgumentValue(path, given, converter, offset, is_split=parts is not None)
        for part in parts or ():
            yield from self._values_in((*path, part.key), part.value, part.converter, offset + part.offset)

    def _store(self, value: ArgumentValue, stream: int | None, arguments: BoundArguments) -> None:
        """Convert a value that has no parts, and add its bytes and any array to `arguments`."""
        try:
            data, array = arguments.converted[value.path] = value.converter.convert(value.given, stream)
        except UnusableValue as refused:
            raise WrongCall(f"{self._subject(value.path)} {refused}") from None
        except READ_ERRORS as error:
            raise WrongCall(f"{self._subject(value.path)} cannot be read: {error!r}") from error
        if isinstance(value.converter, structs.BitFieldConverter):
            structs.add_bits(arguments.data, value.offset, data)
        else:
            arguments.data[value.offset : value.offset + len(data)] = data
        if array is not None:
            arguments.arrays[value.path] = array

    def describe(self, path: Path) -> str:
        """Return words such as "argument 2 (float* y)" or "member 'rows[1].x' of argument 1 (Params p)"."""
        index, *keys = path
        argument = f"argument {index + 1} ({self._declarations()[index]})"
        if not keys:
            return argument
        member = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        return f"member '{member.removeprefix('.')}' of {argument}"

    def _subject(self, path: Path) -> str:
        """Describe a value for the start of a sentence."""
        words = self.describe(path)
        return words[0].upper() + words[1:]

    def _explain_wrong_count(self, given: Sequence[object]) -> str:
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
                    f"{self._subject(first)} is on GPU {device}, and {self.describe(path)} is on GPU {other}. "
                    "Copy one of them, or for peer access pass its address as an int"
                )
            first, device = path, other
        return device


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
    """An argument, or a member or an item of an argument.

    Attributes:
        path: Where the value is in the call. For example, (0, "rows", 1) is ``rows[1]`` of the first argument.
        given: The user's object.
        converter: The converter for the value's C++ type.
        offset: The value's place in the bytes of all the arguments.
        is_split: Whether the value has parts, as a dict has. Such a value is not converted itself. Its parts follow it
            as values of their own.
    """

    path: Path
    given: Any
    converter: Converter
    offset: int
    is_split: bool


class BoundArguments(NamedTuple):
    """The arguments of a call that passed the checks.

    Attributes:
        data: The bytes of the arguments, one argument after the other.
        values: Each argument, followed by its members or items.
        converted: The result of converting each value that has no parts.
        arrays: The arrays among the values.
    """

    data: bytearray
    values: list[ArgumentValue]
    converted: dict[Path, Converted]
    arrays: dict[Path, DeviceArray]


# Finding a kernel and the types of its parameters


def find_symbol(code: ObjectCode, name: str, symbols: Collection[str], what: str) -> str:
    """Return the one symbol that the user means by `name`, or raise. `what` is "kernel" or "variable"."""
    lowered = code.symbol_mapping
    fitting = names.symbols_named(name, symbols, lowered) or names.symbols_named(f"&{name}", symbols, lowered)
    if len(fitting) == 1:
        return fitting[0]
    raise InputError(names.explain_failed_search(f"'{code.name or code.code_type}'", what, name, fitting, symbols))


def describe_parameters(code: ObjectCode, name: str, entry: EntryPoint, texts: list[bytes]) -> ParameterList:
    """Return the parameters of the kernel that the user calls `name`. `texts` are its sources, if they are known."""
    sizes = entry.parameter_sizes
    spelled, from_compiler = _types_of(code, name, entry.symbol)
    if spelled is None or len(spelled) != len(sizes):
        spelled, from_compiler = [ParameterType(f"<{size} bytes>", passed_as=None) for size in sizes], {}
    parameters = []
    for index, (found, size) in enumerate(zip(spelled, sizes, strict=True)):
        kind = from_compiler.get(index)
        if kind is None or kind.size != size:
            kind = type_named(found.passed_as, size)
        parameters.append(DeclaredParameter(as_written(found.declared), kind))
    in_source = names.plain_name(entry.symbol).rpartition("::")[2]
    find_names = functools.cache(functools.partial(_find_parameter_names, texts, in_source, len(sizes)))
    return ParameterList(tuple(parameters), find_names)


class ParameterList(NamedTuple):
    """What is known of a kernel's parameters.

    Attributes:
        parameters: The type of each parameter.
        find_names: A function that searches the source for the parameters' names. It returns None if it fails.
    """

    parameters: tuple[DeclaredParameter, ...]
    find_names: Callable[[], Sequence[str] | None]

    def contradicts(self, other: ParameterList) -> bool:
        """Detect parameters that differ between two builds. Either build may know less about a type than the other."""
        ours, theirs = ([parameter.type for parameter in found.parameters] for found in (self, other))
        if [cpp_type.size for cpp_type in ours] != [cpp_type.size for cpp_type in theirs]:
            return True
        return any(
            left != right and _is_known(left) and _is_known(right) for left, right in zip(ours, theirs, strict=True)
        )


class DeclaredParameter(NamedTuple):
    """A parameter's type, and the `spelling` of that type as a user would write it in C++."""

    spelling: str
    type: CppType


def _types_of(code: ObjectCode, name: str, symbol: str) -> tuple[list[ParameterType] | None, dict[int, CppType]]:
    """Return the spellings of the parameters, and the types that the compiler measured, by the parameters' indices."""
    answer = names.lowered_name(nvrtc.signature_expression_for(name), code.symbol_mapping)
    if answer is None:
        return names.parameters_of_kernel(symbol), {}
    signature, types = cpp_types.load_signature(answer)
    return names.parameters_of_signature(signature), types


def _is_known(cpp_type: CppType) -> bool:
    """Return whether more is known of a type than its size and its kind."""
    if isinstance(cpp_type, Pointer):
        return cpp_type.pointee is not None
    if isinstance(cpp_type, Struct):
        return cpp_type.members is not None
    return not isinstance(cpp_type, Unknown)


def _find_parameter_names(texts: list[bytes], kernel: str, count: int) -> tuple[str, ...] | None:
    from cudalink.kernel.parameter_names import find_parameter_names

    return find_parameter_names(texts, kernel, count)
