"""Compiling a Program for a kernel's name, finding that name in code, and describing the kernel's parameters."""

import contextlib
import functools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from cudalink.backends.explain import diagnostics
from cudalink.backends.nvrtc import signatures
from cudalink.build.caches import CacheArgument
from cudalink.errors import CompileError, InputError, NVRTCError, ToolchainError, warn
from cudalink.formats import names, parameter_names, parameter_types, stored_types
from cudalink.formats.cpp_types import CppType
from cudalink.formats.entry_points import EntryPoint
from cudalink.formats.parameter_types import ParameterType
from cudalink.formats.type_names import type_named
from cudalink.object_code import ObjectCode
from cudalink.program import Program
from cudalink.typing import CompilerBackendType

# NVRTC reports a fault in a name expression as one in this file.
_NAME_MAP = "__nv_name_map"
_IN_FULL = "Name a __global__ function, with its namespaces."
_ADVICE = {
    "overloaded": "Ask for an overload by its symbol, or by a cast such as '(void (*)(int))scale'.",
    "template": "A template needs all its arguments, as in 'scale<float>'.",
}


class DeclaredParameter(NamedTuple):
    """A parameter's type, and the `spelling` of that type in C++."""

    spelling: str
    type: CppType


class Description(NamedTuple):
    """What is known of a kernel's parameters. `find_names` gives their names if it can, and only messages call it."""

    parameters: tuple[DeclaredParameter, ...]
    find_names: Callable[[], Sequence[str] | None]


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
        parameters.append(DeclaredParameter(found.declared, kind))
    in_source = names.plain_name(entry.symbol).rpartition("::")[2]
    find_names = functools.cache(functools.partial(parameter_names.find, texts, in_source, len(sizes)))
    return Description(tuple(parameters), find_names)


def compile_for(program: Program, name: str, cache: CacheArgument) -> ObjectCode:
    """Compile a program for one kernel.

    The types of the kernel's parameters are in the result's `symbol_mapping`, so caches, bundles and pickles keep them.
    """
    target = program._target_to_run()
    if program.backend != CompilerBackendType.NVRTC or name.startswith("_Z"):
        return program.compile(target, cache=cache)
    expressions = [name] if program._settings.get("std") == "c++03" else [name, signatures.expression_for(name)]
    try:
        return program.compile(target, expressions, cache=cache)
    except NVRTCError as error:
        errors = diagnostics.errors_in(error.log)
        if not errors or any(found.file != _NAME_MAP for found in errors):
            raise
        problem = errors[0].message
    except ToolchainError:
        if code := _recorded_plainly(program, name, cache):
            return code
        raise
    return _compile_plainly(program, name, problem, cache)


def _recorded_plainly(program: Program, name: str, cache: CacheArgument) -> ObjectCode | None:
    """Return a bundle's build that has no name expressions, if the kernel's symbol spells its parameters."""
    with contextlib.suppress(ToolchainError):
        code = program.compile(program._target_to_run(), cache=cache)
        symbols = names.symbols_named(name, code.info.kernels or (), {})
        if len(symbols) == 1 and symbols[0].startswith("_Z"):
            return code
    return None


def _compile_plainly(program: Program, name: str, problem: str, cache: CacheArgument) -> ObjectCode:
    """Compile for a name that C++ refuses. Warn if exactly one kernel has the name, and otherwise raise."""
    code = None
    # Without its host code, a file of templates has no kernel, which is an error.
    with contextlib.suppress(CompileError):
        code = program.compile(program._target_to_run(), cache=cache)
    kernels = (code.info.kernels if code else None) or ()
    symbols = names.symbols_named(name, kernels, {})
    if code is not None and len(symbols) == 1:
        warn(
            f"C++ does not take '{name}' for a kernel ({problem}), which costs a compile each time. "
            f"Write its namespaces, or if it is overloaded, ask for its symbol: {names.quoted(symbols[0])}."
        )
        return code
    sentences = [f"'{name}' does not name a kernel of '{program._name}': {problem}."]
    if kernels:
        sentences.append(f"Its kernels include {names.listed(symbols or kernels)}.")
    sentences.append(next((advice for word, advice in _ADVICE.items() if word in problem), _IN_FULL))
    raise InputError(" ".join(sentences))


def find_symbol(code: ObjectCode, name: str, symbols: Collection[str], what: str) -> str:
    """Return the one symbol that the user means by `name`, or raise. `what` is "kernel" or "variable"."""
    lowered = code.symbol_mapping
    fitting = names.symbols_named(name, symbols, lowered) or names.symbols_named(f"&{name}", symbols, lowered)
    if len(fitting) == 1:
        return fitting[0]
    problem = f"'{code.name or code.code_type}' has {len(fitting) or 'no'} {what}s called '{name}'."
    sentences = [problem]
    if symbols:
        sentences.append(f"Ask for one of: {names.listed(fitting or symbols)}.")
    if not fitting:
        sentences.append("An instance of a template is there only if name_expressions lists it.")
    raise InputError(" ".join(sentences))


def _types_of(code: ObjectCode, name: str, symbol: str) -> tuple[list[ParameterType] | None, dict[int, CppType]]:
    """Return the spellings of the parameters, and by their index the types that only the compiler could give."""
    answer = names.lowered_name(signatures.expression_for(name), code.symbol_mapping)
    if answer is None:
        return parameter_types.of_kernel(symbol), {}
    signature, types = stored_types.split(answer)
    return parameter_types.of_signature(signature), types
