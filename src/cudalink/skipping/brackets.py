"""Which brackets belong together."""

import re

_OPENER_OF = {b")": b"(", b"]": b"[", b"}": b"{"}
_OPENERS = frozenset(_OPENER_OF.values())
_ANGLES_CLOSED_BY = {b">": 1, b">=": 1, b">>": 2, b">>=": 2, b">>>": 3}
_BEFORE_A_TYPE_PARAMETER = (b"class", b"typename", b"struct", b"template", b"...", b"const")


def is_word(token: bytes) -> bool:
    return re.match(rb"[A-Za-z_$\x80-\xff][^\"']*\Z", token) is not None


def closers_of(tokens: list[bytes]) -> dict[int, int]:
    """Map the index of each opening bracket to the index of its closing bracket, for angle brackets too.

    A bracket that is never closed is left out. A ``<`` is taken for a bracket if it follows a name that is not known
    to be a value, and is closed within its statement.
    """
    closers = {}
    brackets: list[int] = []
    angles: list[list[int]] = [[]]
    values = {b"value", b"operator"}
    for index, token in enumerate(tokens):
        if token in _OPENERS:
            brackets.append(index)
            angles.append([])
        elif token in _OPENER_OF:
            if brackets and tokens[brackets[-1]] == _OPENER_OF[token]:
                closers[brackets.pop()] = index
                angles.pop()
        elif token == b"<":
            if index and tokens[index - 1] not in values and is_word(tokens[index - 1]):
                angles[-1].append(index)
        elif token == b";":
            angles[-1].clear()
            values = {b"value", b"operator"}
        elif angles[-1] and (token in _ANGLES_CLOSED_BY or token in (b",", b"=")):
            if _ends_value_parameter(tokens, index):
                values.add(tokens[index - 1])
            for _ in angles[-1][: _ANGLES_CLOSED_BY.get(token, 0)]:
                closers[angles[-1].pop()] = index
    return closers


def _ends_value_parameter(tokens: list[bytes], index: int) -> bool:
    """Return whether the two tokens before this one are like ``int N``."""
    kind, name = tokens[index - 2], tokens[index - 1]
    return kind not in _BEFORE_A_TYPE_PARAMETER and is_word(kind) and is_word(name)
