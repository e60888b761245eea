"""Finding where a source asks for an attribute that changes a layout, and NVRTC says no where nvcc says yes."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cudalink.arch import Release
from cudalink.formats import cpp
from cudalink.nvcc import conditions
from cudalink.nvcc.conditions import IsDefined, Truth, Use

_GNU_OPERATOR = b"__has_attribute"
_STANDARD_OPERATOR = b"__has_cpp_attribute"
_FIRST_WITHOUT_GNU_OPERATOR = (13, 3)
_ATTRIBUTE = rb"(?:__)?(?P<attribute>packed|aligned|vector_size|no_unique_address)(?:__)?"
_SCOPE = rb"(?P<scope>(?:__)?gnu(?:__)?\s*+::\s*+)?"
_TEST = rb"\b(?P<macro>\w++)\s*+\(\s*+%s%s\s*+[,)]" % (_SCOPE, _ATTRIBUTE)


class Compiler(NamedTuple):
    """What NVRTC's answers depend on."""

    release: Release
    has_cpp20: bool

    def answers_as_nvcc(self, operator: bytes, attribute: bytes, *, is_scoped: bool) -> bool:
        if attribute == b"no_unique_address":
            # It is not in GNU's scope, so both say no there.
            return is_scoped or (operator == _STANDARD_OPERATOR and self.has_cpp20)
        if is_scoped or attribute == b"vector_size":
            return False
        return operator == _STANDARD_OPERATOR or self.release < _FIRST_WITHOUT_GNU_OPERATOR


def may_test_one(text: bytes) -> bool:
    """This is quick. It may say yes in vain."""
    if not re.search(rb"\b%s\b" % _ATTRIBUTE, cpp.spliced(text)):
        return False
    return any(re.search(_TEST, directive.operand) for directive in cpp.directives(text))


def operators_by_macro(texts: Iterable[bytes], is_defined: IsDefined) -> dict[bytes, set[bytes]]:
    """Portable code asks through macros of its own, such as HAS_ATTRIBUTE(name), which may call one another."""
    callers = defaultdict(list)
    for text in texts:
        for definition in cpp.definitions_among(conditions.reachable(text, is_defined)):
            for word in re.findall(rb"\w+", definition.rest):
                callers[word].append(definition.name)
    operators: dict[bytes, set[bytes]] = {}
    for operator in (_GNU_OPERATOR, _STANDARD_OPERATOR):
        waiting = [operator]
        while waiting:
            macro = waiting.pop()
            if operator not in operators.setdefault(macro, set()):
                operators[macro].add(operator)
                waiting += callers[macro]
    return operators


def denials_in(
    text: bytes, operators: dict[bytes, set[bytes]], is_defined: IsDefined, compiler: Compiler
) -> Iterator[Use]:
    """A directive may ask for one attribute in several ways, and then one good answer is enough."""
    for directive in conditions.reachable(text, is_defined):
        answers = defaultdict(list)
        for test in re.finditer(_TEST, _question_of(directive, is_defined)):
            for operator in operators.get(test["macro"], ()):
                is_good = compiler.answers_as_nvcc(operator, test["attribute"], is_scoped=bool(test["scope"]))
                answers[test["attribute"]].append(is_good)
        yield from (Use(name.decode(), directive.start) for name, are_good in answers.items() if not any(are_good))


def _question_of(directive: cpp.Directive, is_defined: IsDefined) -> bytes:
    """A definition can keep an answer for later. A condition counts if it can go either way."""
    if directive.name == b"define":
        return directive.operand
    condition = conditions.condition_of(directive)
    return condition if conditions.truth(condition, is_defined) == Truth.MAYBE else b""
