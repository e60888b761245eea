"""Following names from declaration to declaration. A name reaches every declaration that has it, in any scope."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.outline import Outline

# The language calls these without naming them.
IMPLICIT_NAMES = frozenset(b"operator begin end get".split())
_NAMES_OF_CHRONO = frozenset(
    b"duration duration_cast time_point hours minutes seconds milliseconds microseconds nanoseconds system_clock "
    b"high_resolution_clock".split()
)


class Reach(NamedTuple):
    """The declarations that were reached, and all the words in them."""

    declarations: set[Declaration]
    words: set[bytes]


def reach_from(
    outline: Outline,
    roots: Iterable[Declaration],
    words: Iterable[bytes],
    candidates: Iterable[Declaration],
    visible: Callable[[Declaration], Iterable[int]],
    members_of: Callable[[Declaration], Iterable[Declaration]],
) -> Reach:
    """Return the candidates that the roots and the words lead to.

    Only the `visible` tokens of a declaration lead further. A class brings along its `members_of`.
    """
    by_word = defaultdict(list)
    for candidate in candidates:
        for word in _keys_of(outline, candidate):
            by_word[word].append(candidate)
    reach = Reach(set(), set())
    pending = list(roots)
    new_words = {*words, *IMPLICIT_NAMES}
    # These have been named, and wait for a type that they need.
    waiting: dict[bytes, list[Declaration]] = defaultdict(list)
    while pending or new_words:
        if not pending:
            word = new_words.pop()
            reach.words.add(word)
            pending += waiting.pop(word, ())
            for named in by_word.get(word, ()):
                types = types_needed_by(outline, named)
                if types and types.isdisjoint(reach.words):
                    for name in types:
                        waiting[name].append(named)
                else:
                    pending.append(named)
        elif (declaration := pending.pop()) not in reach.declarations:
            reach.declarations.add(declaration)
            new_words |= outline.words_in(visible(declaration)) - reach.words
            pending += members_of(declaration)
    return reach


def _keys_of(outline: Outline, declaration: Declaration) -> set[bytes]:
    """Return the words that lead to the declaration.

    A library can name a declaration where the user does not: it can use a specialisation of its own template, and find
    a constexpr function through the types of the arguments. The user's types in such a declaration lead to it.
    """
    keys = set(declaration.names)
    if declaration.kind is Kind.USING and b"chrono" in declaration.words:
        return set(_NAMES_OF_CHRONO)
    if outline.specialises_a_librarys_template(declaration):
        keys |= outline.words_in(declaration.arguments) & outline.types
    if declaration.kind is Kind.FUNCTION and declaration.is_constant and declaration.owner is None:
        keys |= outline.words_in(declaration.parameters) & outline.types
    return keys


def types_needed_by(outline: Outline, declaration: Declaration) -> set[bytes]:
    """Return the user's types of which device code must have one before it can use the declaration."""
    if declaration.owner is not None:
        return set(declaration.owner.names)
    if declaration.qualifier in outline.types:
        return {declaration.qualifier}
    if declaration.name == b"operator" and not declaration.is_constant and b"__device__" not in declaration.words:
        return outline.words_in(declaration.parameters) & outline.types
    return set()
