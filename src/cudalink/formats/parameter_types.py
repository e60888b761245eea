"""The parameter types that a mangled name spells."""

import re
from typing import NamedTuple

from cudalink.formats import names

# A template argument may be the address of an operator, whose name looks like a bracket or a comma.
_OPERATOR = r"\boperator(<=>|<<=?|>>=?|->\*?|[<>]=?|,)"


class ParameterType(NamedTuple):
    """`passed_as` differs from `declared` for an enumeration. It is None if the name does not settle the type."""

    declared: str
    passed_as: str | None


def of_signature(symbol: str) -> list[ParameterType] | None:
    """Return the types in the lowered name of `signatures.expression_for`, or None if that name cannot be read."""
    functions = functions_in(symbol)
    if len(functions) != 2:
        return None
    return list(map(ParameterType, *functions))


def functions_in(symbol: str) -> list[list[str]]:
    """Return the parameter types of each function type that is a template argument of a kernel with no parameters."""
    arguments = re.fullmatch(r"void [\w:]+<(.*)>\(\)", names.demangle(symbol))
    if arguments is None:
        return []
    return [_parameters_of(function) or [] for function in _split(arguments[1])]


def split_template(spelling: str) -> tuple[str, list[str]]:
    """Return the name of a type's template and its arguments. Any other type is returned whole, with no arguments."""
    template, _, rest = spelling.partition("<")
    # A type that is nested in an instance, such as A<int>::B<int>, splits into several items here.
    if not rest.endswith(">") or len(_split(spelling.replace(">::", ">,"))) > 1:
        return spelling, []
    return template, _split(rest[:-1])


def of_kernel(symbol: str) -> list[ParameterType] | None:
    """Return the types that a kernel's own symbol spells, or None for an extern "C" kernel."""
    signature = names.demangle(symbol)
    declared = _parameters_of(signature)
    if declared is None:
        return None
    # Only a template's symbol has the result's type, and only there can a type be left to work out.
    is_template = " " in signature.replace("(anonymous namespace)", "").partition("(")[0]
    return [ParameterType(name, None if is_template and _may_be_dependent(name) else name) for name in declared]


def _may_be_dependent(spelling: str) -> bool:
    return not spelling.endswith("*") and ("::" in spelling or "decltype" in spelling)


def _parameters_of(function: str) -> list[str] | None:
    """Return the items in the last pair of parentheses of a function or of its type."""
    function = function.strip().removesuffix(" noexcept")
    if not function.endswith(")"):
        return None
    depth = 0
    for at in reversed(range(len(function))):
        depth += (function[at] == ")") - (function[at] == "(")
        if depth == 0:
            return _split(function[at + 1 : -1])
    return None


def _split(listed: str) -> list[str]:
    """Split a list at its outermost commas. Within parentheses, an angle bracket may be an operator."""
    items = []
    start = parentheses = angles = 0
    without_operators = re.sub(_OPERATOR, lambda found: " " * len(found[0]), listed)
    for at, character in enumerate(without_operators):
        parentheses += (character in "({") - (character in ")}")
        if not parentheses:
            angles += (character == "<") - (character == ">")
        if character == "," and not (parentheses or angles):
            items.append(listed[start:at].strip())
            start = at + 1
    return [*items, listed[start:].strip()] if listed else []
