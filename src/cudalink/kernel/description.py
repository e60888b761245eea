"""Finding a kernel or a variable by its name, and describing a kernel's parameters."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from cudalink.backends.nvrtc import signatures
from cudalink.errors import InputError
from cudalink.formats import names, parameter_names, parameter_types, stored_types
from cudalink.formats.cpp_types import CppType, Pointer, Struct, Unknown
from cudalink.formats.entry_points import EntryPoint
from cudalink.formats.parameter_types import ParameterType
from cudalink.formats.spellings import as_written
from cudalink.formats.type_names import type_named
from cudalink.object_code import ObjectCode


class DeclaredParameter(NamedTuple):
    """A parameter's type, and the `spelling` of that type as a user would write it in C++."""

    spelling: str
    type: CppType


class Description(NamedTuple):
    """What is known of a kernel's parameters. `find_names` searches the source for their names, for messages."""

    parameters: tuple[DeclaredParameter, ...]
    find_names: Callable[[], Sequence[str] | None]

    def contradicts(self, other: "Description") -> bool:
        """Detect parameters that differ between two builds. Either build may know less about a type than the other."""
        ours, theirs = ([parameter.type for parameter in found.parameters] for found in (self, other))
        if [cpp_type.size for cpp_type in ours] != [cpp_type.size for cpp_type in theirs]:
            return True
        return any(
            left != right and _is_known(left) and _is_known(right) for left, right in zip(ours, theirs, strict=True)
        )


def describe(code: ObjectCode, name: str, entry: EntryPoint, texts: list[bytes]) -> Description:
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
    find_names = functools.cache(functools.partial(parameter_names.find, texts, in_source, len(sizes)))
    return Description(tuple(parameters), find_names)


def find_symbol(code: ObjectCode, name: str, symbols: Collection[str], what: str) -> str:
    """Return the one symbol that the user means by `name`, or raise. `what` is "kernel" or "variable"."""
    lowered = code.symbol_mapping
    fitting = names.symbols_named(name, symbols, lowered) or names.symbols_named(f"&{name}", symbols, lowered)
    if len(fitting) == 1:
        return fitting[0]
    raise InputError(names.about_search(f"'{code.name or code.code_type}'", what, name, fitting, symbols))


def _types_of(code: ObjectCode, name: str, symbol: str) -> tuple[list[ParameterType] | None, dict[int, CppType]]:
    """Return the spellings of the parameters, and the types that the compiler measured, by the parameters' indices."""
    answer = names.lowered_name(signatures.expression_for(name), code.symbol_mapping)
    if answer is None:
        return parameter_types.of_kernel(symbol), {}
    signature, types = stored_types.split(answer)
    return parameter_types.of_signature(signature), types


def _is_known(cpp_type: CppType) -> bool:
    if isinstance(cpp_type, Pointer):
        return cpp_type.pointee is not None
    if isinstance(cpp_type, Struct):
        return cpp_type.members is not None
    return not isinstance(cpp_type, Unknown)
