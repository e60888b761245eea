"""The declarations of a unit, and questions about their tokens."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from cudalink.formats.text import decode_log
from cudalink.skipping.brackets import closers_of
from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.files import Line
from cudalink.skipping.parsing import Parser
from cudalink.skipping.unit import Unit

_UNEVALUATING = frozenset(b"sizeof alignof decltype noexcept requires typeof __typeof__ __alignof__".split())
_POINTER_DECLARATORS = (
    rb"(?:(?:\* (?:const |__restrict(?:__)? )*)+\w+ (?:= (?:0|NULL|nullptr) |\{ (?:nullptr )?\} )?[,;] )+"
)
_LONGEST_BARE_OPERAND = 4
_BEARING_ON_LAYOUT = frozenset(b"alignas __align__ __attribute__ [".split())
_BEFORE_A_STATEMENT = (b";", b"{", b"}", b")", b"else")


class Outline:
    """The declarations of a unit, with ways to look at their tokens.

    `top` are the declarations in namespaces, and `everything` has their members too.
    `own_names` are all the names that the user declares outside functions. `types` are the names of the user's types,
    and `templates` those of the user's primary templates.
    """

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.tokens = unit.tokens
        self.closers = closers_of(unit.tokens)
        parser = Parser(unit.tokens, self.closers, self.is_skipped_macro)
        self.top = list(parser.declarations())
        self.everything = [other for declaration in self.top for other in declaration.with_members()]
        self.named: dict[bytes, list[Declaration]] = defaultdict(list)
        for declaration in self.everything:
            for name in declaration.names:
                self.named[name].append(declaration)
        self.own_names = {*self.named, *parser.namespaces}
        self.types = {
            other.name for other in self.everything if other.kind is Kind.TYPE and not other.is_specialisation
        }
        self.templates = {other.name for other in self.everything if other.is_template and not other.is_specialisation}
        self._virtual_names = {other.name for other in self.everything if b"virtual" in other.words}

    def at(self, index: int) -> bytes:
        return self.tokens[index] if 0 <= index < len(self.tokens) else b""

    def after(self, index: int) -> int:
        """Return the index after this token, and after all that it encloses."""
        return self.closers.get(index, index) + 1

    def words_in(self, indices: Iterable[int]) -> set[bytes]:
        return set(map(self.tokens.__getitem__, indices))

    def line_of(self, declaration: Declaration) -> Line:
        return self.unit.line_of(declaration.tokens.start)

    def label(self, declaration: Declaration) -> str:
        """Return what messages call the declaration."""
        name = declaration.name or self.tokens[declaration.tokens.start]
        return f"'{decode_log(name)}' of {self.line_of(declaration)}"

    def specialises_a_librarys_template(self, declaration: Declaration) -> bool:
        return declaration.is_specialisation and declaration.name not in self.templates

    def is_skipped_macro(self, word: bytes) -> bool:
        """Return whether the word looks like a macro of one of the host headers that the unit includes."""
        name = word.decode("latin-1")
        return name[:2].isupper() and any(re.fullmatch(row.macros, name) for row, _ in self.unit.skipped_rows)

    def items_in(self, brackets: range) -> Iterator[list[int]]:
        """Yield each parameter or template argument between these brackets, as the indices of its outermost tokens."""
        item: list[int] = []
        index = brackets.start + 1
        while index < brackets.stop - 1:
            if self.tokens[index] == b",":
                yield item
                item = []
            else:
                item.append(index)
            index = self.after(index)
        yield item

    def template_parameters_of(self, declaration: Declaration) -> set[bytes]:
        """Return the names of the type parameters of the declaration and of the classes that it is in."""
        names = self.template_parameters_of(declaration.owner) if declaration.owner else set()
        index = declaration.tokens.start
        while self.at(index) == b"template" and self.at(index + 1) == b"<":
            for item in self.items_in(range(index + 1, self.after(index + 1))):
                words = [word for word in map(self.at, item) if word not in (b"...", b"template", b"<")]
                if len(words) > 1 and words[0] in (b"class", b"typename") and words[2:3] != [b"::"]:
                    names.add(words[1])
            index = self.after(index + 1)
        return names

    def is_virtual(self, member: Declaration) -> bool:
        """Return whether the member may be virtual. An override need not say so, so a namesake of one counts."""
        if member.owner is None or member.kind is not Kind.FUNCTION:
            return False
        qualifiers = self.tokens[member.parameters.stop : member.head.stop]
        if b"virtual" in member.words or b"override" in qualifiers or b"final" in qualifiers:
            return True
        is_plain = not member.is_template and {b"static", b"friend"}.isdisjoint(member.words)
        is_named_so = member.name in self._virtual_names or (b"~" in member.words and bool(self._virtual_names))
        return is_plain and is_named_so and b":" in member.owner.words

    def pointer_declarators(self, field: Declaration) -> bytes:
        """Return ``*p;`` for a field such as ``T *p;``, whose layout does not depend on T, or else nothing."""
        if not field.is_field or field.parameters or not _BEARING_ON_LAYOUT.isdisjoint(self.words_in(field.tokens)):
            return b""
        first_item = next(self.items_in(range(field.tokens.start - 1, field.tokens.stop + 1)))
        star = next((index for index in first_item if self.tokens[index] == b"*"), None)
        if star is None or self.tokens[star - 1] == b"::":
            return b""
        declarators = b" ".join([*self.tokens[star : field.tokens.stop], b""])
        return declarators if re.fullmatch(_POINTER_DECLARATORS, declarators) else b""

    def throws_in(self, function: Declaration) -> Iterator[range]:
        """Yield each throw statement, without its semicolon."""
        start = None
        for index in range(function.head.stop, function.tokens.stop):
            if start is None and self.tokens[index] == b"throw" and self.at(index - 1) in _BEFORE_A_STATEMENT:
                start = index
            elif start is not None and self.tokens[index] == b";":
                yield range(start, index)
                start = None

    def unevaluated_among(self, indices: Iterable[int], keywords: frozenset[bytes] = _UNEVALUATING) -> Iterator[int]:
        """Yield the indices of the tokens that are only asked about, as in ``sizeof(f(x))``.

        Through those tokens, device code can depend on the declarations of host code.
        """
        until = -1
        for index in indices:
            if index <= until:
                yield index
            elif self.tokens[index] in keywords:
                until = self.after(index + 1) - 1
                if self.tokens[index] == b"requires" and self.at(until + 1) == b"{":
                    until = self.after(until + 1) - 1
                elif self.at(index + 1) not in (b"(", b"{"):
                    # This is like sizeof *a.b, whose end is not marked.
                    until = index + _LONGEST_BARE_OPERAND
