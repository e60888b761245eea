"""Finding the device variables that only the skipped host code fills, and that would therefore read as zeros."""

import re
from collections import defaultdict
from collections.abc import Iterator

from cudalink.formats.text import decode_log
from cudalink.nvcc import unfilled
from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.outline import Outline
from cudalink.skipping.selection import Selection
from cudalink.skipping.spaces import Space

_ASSIGNMENTS = frozenset(b"= += -= *= /= %= &= |= ^= <<= >>= ++ --".split())
_ZEROS = rb"[={},;]|0[.0]*[fFuUlL]*|NULL|nullptr|false"
_WRITES_A_SYMBOL = rb"(?i)\w*(?:ToSymbol|GetSymbolAddress)\w*"
_ONLY_READS = rb"sizeof|\w*FromSymbol\w*"
_LOOK_BEHIND_TOKENS = 8


def about_unfilled(selection: Selection, new_tokens: list[bytes]) -> Iterator[str]:
    """Yield a line for the log about each such variable that device code uses."""
    outline = selection.outline
    variables = [one for one in selection.kept() if _starts_as_zeros(selection, one)]
    names = {name for variable in variables for name in variable.names}
    places = defaultdict(list)
    for index, token in enumerate(outline.tokens if names else ()):
        if token in names and outline.at(index - 1) not in (b".", b"->"):
            places[token].append(index)

    for variable in variables:
        for name in variable.names:
            uses = [index for index in places[name] if index not in variable.tokens]
            on_the_device = [index for index in uses if new_tokens[index]]
            on_the_host = [index for index in uses if not new_tokens[index]]
            is_filled = any(_host_may_write(outline, variable, index) for index in on_the_host)
            is_written = b"__constant__" not in variable.words and any(_is_written(outline, i) for i in on_the_device)
            if is_filled and on_the_device and not is_written:
                line = outline.line_of(variable)
                qualified = decode_log(b"::".join([*variable.scope, name]))
                yield unfilled.remark(line.file, line.number, qualified, _kernels_that_use(selection, name))


def _starts_as_zeros(selection: Selection, one: Declaration) -> bool:
    if one.kind is not Kind.VARIABLE or one.owner is not None or selection.spaces[one] is not Space.DEVICE:
        return False
    initialiser = selection.outline.tokens[one.head.stop : one.tokens.stop] if not one.parameters else [b"?"]
    is_zero = all(re.fullmatch(_ZEROS, token) for token in initialiser)
    return is_zero and {b"__shared__", b"constexpr"}.isdisjoint(one.words)


def _host_may_write(outline: Outline, variable: Declaration, index: int) -> bool:
    """Return whether this use of the variable in host code may set its value."""
    before = (outline.at(index - count) for count in range(1, _LOOK_BEHIND_TOKENS))
    function = next((word for word in before if re.fullmatch(_WRITES_A_SYMBOL + b"|" + _ONLY_READS, word)), b"")
    if re.fullmatch(_WRITES_A_SYMBOL, function):
        return True
    if function:
        return False
    if b"__constant__" in variable.words:
        # Host code can do nothing else with a constant, so it is probably passed to a helper that fills it.
        return outline.at(index - 1) in (b"(", b",", b"&") and outline.at(index + 1) in (b",", b")")
    is_an_array = b"[" in outline.words_in(variable.head)
    decays = is_an_array and outline.at(index + 1) != b"["
    return b"__managed__" in variable.words and (
        decays or outline.at(index - 1) == b">>" or _is_written(outline, index)
    )


def _is_written(outline: Outline, index: int) -> bool:
    """Return whether the variable here, or a part of it, is assigned to or has its address taken."""
    following = index + 1
    while outline.at(following) in (b"[", b"."):
        following = outline.after(following) + (outline.at(following) == b".")
    has_address_taken = outline.at(index - 1) == b"&" and outline.at(index - 2) in (b"(", b",", b"=", b")", b"return")
    return outline.at(following) in _ASSIGNMENTS or outline.at(index - 1) in (b"++", b"--") or has_address_taken


def _kernels_that_use(selection: Selection, name: bytes) -> list[str]:
    kept = list(selection.kept())
    kernels = (one for one in kept if selection.spaces[one] is Space.KERNEL and one.has_body)
    return sorted({one.qualified_name for one in kernels if name in selection.reach_from([one], set(), kept).words})
