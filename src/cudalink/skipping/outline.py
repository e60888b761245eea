"""The declarations of a unit, and questions about their tokens."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator

from cudalink.formats.text import decode_log
from cudalink.skipping.brackets import closers_of
from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.parsing import Parser
from cudalink.skipping.places import Line
from cudalink.skipping.reading import Unit

_UNEVALUATED = b"sizeof alignof decltype noexcept requires typeof __typeof__ __alignof__".split()
_NULL_INITIALISER = frozenset(b"= { } ; 0 NULL nullptr".split())
_BEARING_ON_LAYOUT = frozenset(b"alignas __align__ __attribute__ [".split())
_BEFORE_A_STATEMENT = (b";", b"{", b"}", b")", b"else")


class Outline:
    """`top` are the declarations in namespaces, and `everything` has their members too.

    `own_names` are all that the user declares or defines, and `templates` are those of the primary templates.
    """

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.tokens = unit.tokens
        self.closers = closers_of(unit.tokens)
        parser = Parser(unit.tokens, self.closers)
        self.top = list(parser.declarations())
        self.everything = [one for declaration in self.top for one in declaration.with_members()]
        self.named: dict[bytes, list[Declaration]] = defaultdict(list)
        for declaration in self.everything:
            for name in declaration.names:
                self.named[name].append(declaration)
        self.own_names = {*self.named, *parser.namespaces, *unit.macros.words}
        self.templates = {one.name for one in self.everything if one.is_template and not one.is_specialisation}
        self._virtual_names = {one.name for one in self.everything if b"virtual" in one.words}
        self._doubted = {index for index, place in enumerate(unit.places) if place.doubts}

    def at(self, index: int) -> bytes:
        return self.tokens[index] if 0 <= index < len(self.tokens) else b""

    def words_in(self, indices: Iterable[int]) -> set[bytes]:
        """The tokens at these indices, and the macros that may have put others there."""
        indices = list(indices)
        places = {self.unit.places[index] for index in self._doubted.intersection(indices)}
        return {self.tokens[index] for index in indices}.union(*(place.doubts for place in places))

    def line_of(self, declaration: Declaration) -> Line:
        return self.unit.places[declaration.tokens.start].line

    def label(self, declaration: Declaration) -> str:
        return f"'{decode_log(declaration.name)}' of {self.line_of(declaration)}"

    def is_virtual(self, member: Declaration) -> bool:
        """An override need not say that it is one, so a namesake in a derived class counts."""
        if member.owner is None or member.kind is not Kind.FUNCTION:
            return False
        qualifiers = self.tokens[member.parameters.stop : member.head.stop]
        if b"virtual" in member.words or b"override" in qualifiers or b"final" in qualifiers:
            return True
        is_plain = not member.is_template and {b"static", b"friend"}.isdisjoint(member.words)
        is_named_so = member.name in self._virtual_names or (b"~" in member.words and bool(self._virtual_names))
        return is_plain and is_named_so and b":" in member.owner.words

    def is_plain_pointer(self, field: Declaration) -> bool:
        """Whether it is like ``T *p;`` or ``T *p = nullptr;``, so that its layout does not depend on T."""
        ends_with_its_name = field.words[-2:] == [b"*", self.at(field.head.stop - 1)] and field.words[-3:-2] != [b"::"]
        has_more = bool(field.parameters) or not _BEARING_ON_LAYOUT.isdisjoint(self.words_in(field.head))
        is_null = _NULL_INITIALISER.issuperset(self.tokens[field.head.stop : field.tokens.stop])
        return field.is_field and len(field.names) == 1 and ends_with_its_name and is_null and not has_more

    def throws_in(self, function: Declaration) -> Iterator[range]:
        """Each throw statement, without its semicolon."""
        start = None
        for index in range(function.head.stop, function.tokens.stop):
            if start is None and self.tokens[index] == b"throw" and self.at(index - 1) in _BEFORE_A_STATEMENT:
                start = index
            elif start is not None and self.tokens[index] == b";":
                yield range(start, index)
                start = None

    def unevaluated_in(self, indices: Iterable[int]) -> set[bytes]:
        """The words that are only asked about, as in ``sizeof(f(x))``. Device code can see host code through those."""
        words = set()
        until = -1
        for index in indices:
            if index <= until:
                words.add(self.tokens[index])
            elif self.tokens[index] in self._unevaluating:
                until = self.closers.get(index + 1, index + 1)
                # A requirement has its body after its parameters.
                if self.tokens[index] == b"requires":
                    until = self.closers.get(until + 1, until)
        return words

    @functools.cached_property
    def _unevaluating(self) -> dict[bytes, bytes]:
        return self.unit.macros.leading_to(_UNEVALUATED)
