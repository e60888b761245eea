"""Finding where a source asks for an attribute that changes a layout, and NVRTC says no where nvcc says yes."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cudalink.arch import Release
from cudalink.formats import cpp
from cudalink.sources import conditions
from cudalink.sources.conditions import IsDefined, Truth

_OPERATORS = (b"__has_attribute", b"__has_cpp_attribute")
_TEST = (
    rb"\b(?P<macro>\w++)\s*+\(\s*+(?P<scope>(?:__)?gnu(?:__)?\s*+::\s*+)?"
    rb"(?:__)?(?P<attribute>packed|aligned|vector_size|no_unique_address)(?:__)?\s*+\)"
)
_DROPPED_HAS_ATTRIBUTE = (13, 3)


class Compiler(NamedTuple):
    """What NVRTC's answers depend on."""

    release: Release
    has_cpp20: bool

    def admits(self, operator: bytes, attribute: bytes, *, is_scoped: bool) -> bool:
        if is_scoped or attribute == b"vector_size":
            return False
        is_standard_operator = operator == b"__has_cpp_attribute"
        if attribute == b"no_unique_address":
            return is_standard_operator and self.has_cpp20
        return is_standard_operator or self.release < _DROPPED_HAS_ATTRIBUTE


class Denial(NamedTuple):
    """`test` is as the source writes it, and `offset` is that of its directive."""

    test: str
    offset: int


def may_test_one(text: bytes) -> bool:
    """This is quick. It may say yes in vain."""
    lines = re.findall(rb"#[ \t]*+(?:if|elif).*", cpp.spliced(text))
    return bool(re.search(_TEST, b" ".join(lines)))


def operators_by_macro(texts: Iterable[bytes]) -> dict[bytes, bytes]:
    """Portable code asks through a macro of its own, such as HAS_ATTRIBUTE(name)."""
    operators = {operator: operator for operator in _OPERATORS}
    for text in texts:
        for definition in cpp.definitions(text):
            if used := [word for word in re.findall(rb"\w+", definition.rest) if word in operators]:
                operators.setdefault(definition.name, operators[used[0]])
    return operators


def denials_in(
    text: bytes, operators: dict[bytes, bytes], is_defined: IsDefined, compiler: Compiler
) -> Iterator[Denial]:
    """The first denied test of each condition that can go either way."""
    for directive in conditions.reachable(text, is_defined):
        condition = conditions.condition_of(directive)
        denied = [
            test[0]
            for test in re.finditer(_TEST, condition)
            if test["macro"] in operators
            and not compiler.admits(operators[test["macro"]], test["attribute"], is_scoped=bool(test["scope"]))
        ]
        if denied and conditions.truth(condition, is_defined) == Truth.MAYBE:
            yield Denial(denied[0].decode(), directive.start)
