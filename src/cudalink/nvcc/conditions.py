"""What can be told of a text's ``#if`` directives when only some macros are known."""

import enum
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from cudalink.formats import cpp


class Truth(enum.IntEnum):
    """In this order, "or" is the greater of two truths, and "and" is the lesser."""

    FALSE = 0
    MAYBE = 1
    TRUE = 2

    @property
    def negated(self) -> "Truth":
        return Truth(Truth.TRUE - self)


IsDefined = Callable[[bytes], Truth]

_SYMBOLS = (b"0", b"@", b"1")
_DEFINED = rb"\bdefined\b\s*+(?:\(\s*+(\w++)\s*+\)|(\w++))"
_CONDITION_OF = {
    b"if": b"%s",
    b"ifdef": b"defined %s",
    b"ifndef": b"!defined %s",
    b"elif": b"%s",
    b"elifdef": b"defined %s",
    b"elifndef": b"!defined %s",
}


class Use(NamedTuple):
    """A macro or an attribute, and the `offset` of a directive that depends on it."""

    name: str
    offset: int


class _Chain(NamedTuple):
    """From an ``#if`` to its ``#endif``: whether the present branch is taken, and whether a later one can be."""

    is_taken: Truth
    is_open: Truth


def reachable(text: bytes, is_defined: IsDefined) -> Iterator[cpp.Directive]:
    """Yield the directives of the text that the preprocessor may have to carry out or to work out."""
    return reachable_among(cpp.directives(text), lambda directive: truth(condition_of(directive) or b"1", is_defined))


def reachable_among(
    directives: Iterable[cpp.Directive], truth_of: Callable[[cpp.Directive], Truth]
) -> Iterator[cpp.Directive]:
    """Yield the directives that the preprocessor may reach. `truth_of` says whether a branch's condition holds."""
    chains = [_Chain(Truth.TRUE, Truth.FALSE)]
    for directive in directives:
        is_later_branch = directive.name.startswith(b"el") and len(chains) > 1
        is_reached = chains.pop().is_open if is_later_branch else chains[-1].is_taken
        if is_reached:
            yield directive
        if is_later_branch or directive.name.startswith(b"if"):
            holds = truth_of(directive)
            chains.append(_Chain(min(is_reached, holds), min(is_reached, holds.negated)))
        elif directive.name == b"endif" and len(chains) > 1:
            chains.pop()


def condition_of(directive: cpp.Directive) -> bytes:
    """What an ``#if`` in the directive's place would have. It is empty if the directive tests nothing."""
    if directive.name not in _CONDITION_OF:
        return b""
    return _CONDITION_OF[directive.name] % directive.operand


def truth(condition: bytes, is_defined: IsDefined) -> Truth:
    """Only ``defined``, ``!``, ``&&`` and ``||`` are worked out. Any arithmetic is MAYBE."""
    condition = re.sub(_DEFINED, lambda test: _SYMBOLS[is_defined(test[1] or test[2])], condition)
    groups: list[list[bytes]] = [[]]
    for piece in re.split(rb"([()])", condition):
        if piece == b"(":
            groups.append([])
        elif piece == b")" and len(groups) > 1:
            inner = _truth_of_group(groups.pop(), is_defined)
            groups[-1].append(_SYMBOLS[inner])
        else:
            groups[-1].append(piece)
    return _truth_of_group(groups[0], is_defined)


def _truth_of_group(pieces: list[bytes], is_defined: IsDefined) -> Truth:
    text = b" ".join(pieces)
    if b"?" in text:
        return Truth.MAYBE
    return max(min(_truth_of_term(term, is_defined) for term in choice.split(b"&&")) for choice in text.split(b"||"))


def _truth_of_term(term: bytes, is_defined: IsDefined) -> Truth:
    operand = term.lstrip(b"! \t").rstrip()
    if operand in _SYMBOLS:
        holds = Truth(_SYMBOLS.index(operand))
    elif re.fullmatch(rb"(?!true$)[A-Za-z_]\w*", operand):
        # A macro that is defined may still be 0.
        holds = min(is_defined(operand), Truth.MAYBE)
    else:
        return Truth.MAYBE
    return holds.negated if term.count(b"!") % 2 else holds
