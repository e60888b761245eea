"""Finding the device variables that only the skipped host code fills, and that would therefore read as zeros."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

from cudalink.formats.text import decode_log
from cudalink.nvcc import unfilled
from cudalink.skipping.declarations import KERNEL_MARKS, Declaration, Kind
from cudalink.skipping.outline import Outline
from cudalink.skipping.selection import Selection
from cudalink.skipping.spaces import Space

_UPDATES = frozenset(b"+= -= *= /= %= &= |= ^= <<= >>= ++ --".split())
_ZEROS = rb"[={},;]|0[.0]*[fFuUlL]*|NULL|nullptr|false"
_ONLY_READS = rb"sizeof|\w*FromSymbol\w*"
_LONGEST_CALL_TOKENS = 100


def about_unfilled(selection: Selection, new_tokens: list[bytes]) -> Iterator[str]:
    """Yield a line for the log about each such variable that device code uses."""
    outline = selection.outline
    variables = [declaration for declaration in selection.kept() if _starts_as_zeros(selection, declaration)]
    names = {name for variable in variables for name in variable.names}
    if not names:
        return
    mentions = defaultdict(list)
    for index, token in enumerate(outline.tokens):
        if token in names and outline.at(index - 1) not in (b".", b"->"):
            mentions[token].append(index)
    users = defaultdict(list)
    for declaration in selection.kept():
        for word in outline.words_in(selection.visible(declaration)):
            users[word].append(declaration)

    for variable in variables:
        for name in variable.names:
            on_the_device = [index for index in mentions[name] if new_tokens[index] and index not in variable.tokens]
            on_the_host = [index for index in mentions[name] if not new_tokens[index]]
            if on_the_device and _is_only_filled_by_the_host(outline, variable, on_the_host, on_the_device):
                line = outline.line_of(variable)
                qualified = decode_log(b"::".join([*variable.scope, name]))
                yield unfilled.remark(line.file, line.number, qualified, _kernels_that_use(selection, name, users))


def _starts_as_zeros(selection: Selection, variable: Declaration) -> bool:
    if variable.kind is not Kind.VARIABLE or variable.owner or selection.spaces[variable] is not Space.DEVICE:
        return False
    initialiser = selection.outline.tokens[variable.head.stop : variable.tokens.stop]
    # Parentheses hold a first value here, and so do the tokens after the head.
    is_zero = not variable.parameters and all(re.fullmatch(_ZEROS, token) for token in initialiser)
    return is_zero and {b"__shared__", b"constexpr"}.isdisjoint(variable.words)


def _is_only_filled_by_the_host(
    outline: Outline, variable: Declaration, on_the_host: list[int], on_the_device: list[int]
) -> bool:
    """Judge a variable by the places where host code and device code mention it.

    Any mention in host code may fill the variable, unless it plainly only reads. A variable that device code changes
    may instead be a result that the host reads, so then the host must plainly give it a value.
    """
    calls = {index: _enclosing_calls(outline, index) for index in on_the_host}
    may_fill = [index for index in on_the_host if not any(re.fullmatch(_ONLY_READS, call) for call in calls[index])]
    if not may_fill or b"__constant__" in variable.words:
        return bool(may_fill)
    if any(outline.at(_after_access(outline, index)) == b"=" for index in on_the_device):
        return False
    if not any(_may_be_changed(outline, variable, index) for index in on_the_device):
        return True
    is_copied_to = any(b"ToSymbol" in call for index in may_fill for call in calls[index])
    return is_copied_to or any(_is_assigned_a_value(outline, index) for index in may_fill)


def _enclosing_calls(outline: Outline, index: int) -> list[bytes]:
    """Return the word before each parenthesis of the statement that is open at this token."""
    calls = [b"sizeof"] if outline.at(index - 1) == b"sizeof" else []
    for before in range(index - 1, max(index - _LONGEST_CALL_TOKENS, 0), -1):
        if outline.tokens[before] in (b";", b"{", b"}"):
            break
        if outline.tokens[before] == b"(" and outline.after(before) > index:
            calls.append(outline.at(before - 1))
    return calls


def _after_access(outline: Outline, index: int) -> int:
    """Return the index after an expression such as ``x[i].y`` that starts at this token."""
    index += 1
    while outline.at(index) in (b"[", b"."):
        index = outline.after(index) + (outline.at(index) == b".")
    return index


def _may_be_changed(outline: Outline, variable: Declaration, index: int) -> bool:
    """Detect an update of the variable, or a pointer to it, through which it may be changed."""
    has_address_taken = outline.at(index - 1) == b"&" and outline.at(index - 2) in (b"(", b",", b"=", b")", b"return")
    decays = b"[" in outline.words_in(variable.head) and outline.at(index + 1) != b"["
    is_updated = outline.at(_after_access(outline, index)) in _UPDATES or outline.at(index - 1) in (b"++", b"--")
    return has_address_taken or decays or is_updated


def _is_assigned_a_value(outline: Outline, index: int) -> bool:
    """Detect an assignment of anything but zero."""
    sign = _after_access(outline, index)
    is_zero = re.fullmatch(_ZEROS, outline.at(sign + 1)) and outline.at(sign + 2) == b";"
    return outline.at(sign) == b"=" and not is_zero


def _kernels_that_use(selection: Selection, name: bytes, users: Mapping[bytes, list[Declaration]]) -> list[str]:
    """Return the names of the kernels that may use the variable. `users` has the declarations that spell each word."""
    kernels = set()
    seen = {name}
    pending = [name]
    while pending:
        for user in users.get(pending.pop(), ()):
            if selection.spaces[user] is Space.KERNEL:
                kernels.add(user.qualified_name)
                continue
            # Code can use an operator or a member without naming it, but not without naming a type.
            names = {*user.names, user.qualifier, *(user.owner.names if user.owner else ())}
            if user.name == b"operator" and user.owner is None:
                # An operator that takes none of the user's types may serve any kernel.
                names |= selection.outline.words_in(user.parameters) & selection.outline.types or KERNEL_MARKS
            names -= {b"operator"}
            pending += names - seen
            seen |= names
    return sorted(kernels)
