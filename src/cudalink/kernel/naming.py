"""Compiling a Program for a kernel's name, and finding that name in code."""

import warnings
from collections.abc import Collection

from cudalink.build.caches import CacheArgument
from cudalink.errors import CompileError, InputError, NVRTCError, warn
from cudalink.formats import names, parameter_types
from cudalink.formats.parameter_types import ParameterType
from cudalink.object_code import ObjectCode
from cudalink.program import Program
from cudalink.sources import UnlikeNvccWarning, signatures
from cudalink.typing import CompilerBackendType

# NVRTC reports a fault in a name expression as one in this file.
_NAME_MAP = "__nv_name_map"


def compile_for(program: Program, name: str, cache: CacheArgument) -> ObjectCode:
    """The result's `symbol_mapping` also has the kernel's signature, which so goes wherever the code does."""
    target = program._target_to_run()
    if program.backend != CompilerBackendType.NVRTC or name.startswith("_Z"):
        return program.compile(target, cache=cache)
    expressions = [name] if program._settings.get("std") == "c++03" else [name, signatures.expression_for(name)]
    try:
        return program.compile(target, expressions, cache=cache)
    except NVRTCError as error:
        errors = [found for found in error.diagnostics if found.severity == "error"]
        if not errors or any(found.file != _NAME_MAP for found in errors):
            raise
        problem = errors[0].message
    kernels = _kernels_of(program, target, cache)
    symbols = names.symbols_named(name, kernels, {})
    if len(symbols) == 1 and (in_full := names.plain_name(symbols[0])) != name.partition("<")[0]:
        in_full += "".join(name.partition("<")[1:])
        warn(f"The kernel '{name}' is in a namespace. Ask for '{in_full}', which takes one compile in place of three.")
        return compile_for(program, in_full, cache)
    if len(symbols) > 1:
        advice = "Ask for one of these overloads by its symbol, or by a cast such as '(void (*)(int))scale'."
    else:
        advice = "A template needs all its arguments, as in 'scale<float>'."
    found = f" Its kernels include {names.listed(symbols or kernels)}." if kernels else ""
    raise InputError(f"'{name}' does not name a kernel of '{program._name}': {problem}.{found} {advice}")


def _kernels_of(program: Program, target: str, cache: CacheArgument) -> Collection[str]:
    """Those that need no name expression. Without its host code, a file of templates has none, which is an error."""
    try:
        with warnings.catch_warnings(action="ignore", category=UnlikeNvccWarning):
            return program.compile(target, cache=cache).info.kernels or ()
    except CompileError:
        return ()


def find_symbol(code: ObjectCode, name: str, symbols: Collection[str], what: str) -> str:
    """`what` is "kernel" or "variable"."""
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


def types_of(code: ObjectCode, symbol: str) -> list[ParameterType] | None:
    """As the compiler told them, or else as the kernel's symbol spells them."""
    lowered = code.symbol_mapping
    for expression in (expression for expression in lowered if lowered[expression] == symbol.encode()):
        if signature := names.lowered_name(signatures.expression_for(expression), lowered):
            return parameter_types.of_signature(signature)
    return parameter_types.of_kernel(symbol)
