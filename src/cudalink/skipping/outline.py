"""The declarations of a unit, with where each one runs and what it names."""

import enum
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cudalink.formats.text import decode_log
from cudalink.skipping.brackets import closers_of
from cudalink.skipping.declarations import Declaration, Kind, Parser
from cudalink.skipping.headers import Header, Line
from cudalink.skipping.macros import DEVICE_MARKS, KERNEL_MARKS
from cudalink.skipping.reading import Unit
from cudalink.sources import host_headers

# Libraries mark device code with macros whose definitions are not read here, and whose names are like this.
_LIBRARYS_MARK = rb"_*[A-Z\d_]*(?:DEVICE|GLOBAL|KERNEL|HOSTDEV|_API|_HD)[A-Z\d_]*"
_MOST_LINES = 100
_UNEVALUATED = frozenset(b"sizeof alignof decltype noexcept requires typeof __typeof__ __alignof__".split())
_MISSPELT_MARK = rb"__(?!(?:host|forceinline|noinline|inline|restrict|attribute|align|extension|typeof)__)[a-z_]+__"


class Space(enum.IntEnum):
    """What is on the device BY_DEFAULT has no mark, and is there because the user has set that option."""

    HOST = 0
    BY_DEFAULT = 1
    DEVICE = 2
    KERNEL = 3


class HostName(NamedTuple):
    """A name that a skipped header would have declared."""

    name: str
    header: str

    def __str__(self) -> str:
        return f"{self.name}, from <{self.header}>"


class Outline:
    """`top` are the declarations in namespaces, and `everything` has their members too."""

    def __init__(self, unit: Unit, *, device_is_default: bool) -> None:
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
        self.own_names = {*self.named, *parser.namespaces, *unit.macro_words}
        self.templates = {one.name for one in self.everything if one.is_template and not one.is_specialisation}
        self.header_of = functools.cache(self._header_of)
        self._doubted = {index for index, place in enumerate(unit.places) if place.doubts}
        self._kernel_marks = self._with_macros_for(KERNEL_MARKS)
        self._device_marks = self._with_macros_for(DEVICE_MARKS)
        self.spaces = {declaration: self._marked_space(declaration) for declaration in self.everything}
        self._inherit_spaces()
        for declaration in filter(self._may_be_on_the_device, self.everything) if device_is_default else ():
            self.spaces[declaration] = max(self.spaces[declaration], Space.BY_DEFAULT)

    def words_in(self, indices: Iterable[int]) -> set[bytes]:
        """The tokens at these indices, and the macros that may have put others there."""
        indices = list(indices)
        places = {self.unit.places[index] for index in self._doubted.intersection(indices)}
        return {self.tokens[index] for index in indices}.union(*(place.doubts for place in places))

    def line_of(self, index: int) -> Line:
        place = self.unit.places[index]
        return place.file.line_at(place.start)

    def lines_of(self, index: int) -> set[Line]:
        """The use of a macro can take several lines."""
        place = self.unit.places[index]
        first = place.file.line_at(place.start)
        count = min(place.file.line_at(place.end - 1).number - first.number, _MOST_LINES)
        return {first, *(Line(first.file, first.number + more) for more in range(1, count + 1))}

    def label(self, declaration: Declaration) -> str:
        return f"'{decode_log(declaration.name)}' of {self.line_of(declaration.tokens.start)}"

    def signs_of_host_code(self, function: Declaration) -> Iterator[int]:
        """The indices of its launches, and its own if it is the main function."""
        if function.name == b"main" and function.owner is None and not function.scope:
            yield function.tokens.start
        yield from (index for index in function.tokens if self._is_launch(index))

    def _is_launch(self, index: int) -> bool:
        return self.tokens[index] == b"<<<" and self.tokens[index - 1] != b"operator"

    def _with_macros_for(self, words: frozenset[bytes]) -> set[bytes]:
        """The words, and each macro that may stand for one of them."""
        users = defaultdict(list)
        for macro, body in self.unit.macro_words.items():
            for word in body:
                users[word].append(macro)
        found = set(words)
        pending = list(words)
        while pending:
            fresh = set(users[pending.pop()]) - found
            found |= fresh
            pending += fresh
        return found

    def _marked_space(self, declaration: Declaration) -> Space:
        # A kernel is never lost, even in what has been taken for the body of something else.
        if not declaration.members and not KERNEL_MARKS.isdisjoint(self.words_in(declaration.tokens)):
            return Space.KERNEL
        head = self.words_in(declaration.head)
        if declaration.kind is Kind.TYPE and declaration.members:
            head |= self.words_in(range(declaration.members[-1].tokens.stop, declaration.tokens.stop))
        if b"__attribute__" in head:
            # These are the spellings that the marks stand for.
            named = (index for index in declaration.head if self.tokens[index - 2 : index] == [b"(", b"("])
            head |= {b"__%s__" % self.tokens[index] for index in named}
        if not self._kernel_marks.isdisjoint(head):
            return Space.KERNEL
        if not self._device_marks.isdisjoint(head):
            return Space.DEVICE
        specifiers = (word for word in declaration.words[:-1] if word not in self.own_names)
        is_marked = any(re.fullmatch(_LIBRARYS_MARK, word) or re.fullmatch(_MISSPELT_MARK, word) for word in specifiers)
        return Space.DEVICE if is_marked and declaration.kind is Kind.FUNCTION else Space.HOST

    def _inherit_spaces(self) -> None:
        """A function's mark need not be repeated where it is defined, specialised or instantiated."""
        marked: dict[object, Space] = {}
        functions = [declaration for declaration in self.everything if declaration.kind is Kind.FUNCTION]
        for function in functions:
            owner = function.owner.name if function.owner else function.qualifier
            signature = (owner, function.name, self._parameter_types(function))
            space = self.spaces[function]
            if space is Space.HOST and function.owner is None and b"__host__" not in function.words:
                is_of_template = function.is_instantiation or function.is_specialisation
                inherited = marked.get(function.name) if is_of_template else marked.get(signature)
                self.spaces[function] = inherited or Space.HOST
            elif space is not Space.HOST and not function.has_body:
                marked[signature] = space
            if space is not Space.HOST and function.is_template:
                marked[function.name] = max(space, marked.get(function.name, space))

    def _may_be_on_the_device(self, declaration: Declaration) -> bool:
        if declaration.kind is Kind.FUNCTION:
            return b"__host__" not in declaration.words and next(self.signs_of_host_code(declaration), None) is None
        return declaration.kind is Kind.VARIABLE and declaration.owner is None

    def _parameter_types(self, function: Declaration) -> tuple[bytes, ...]:
        """Enough of the parameters to tell overloads apart: the first word of each."""
        tokens = [self.tokens[index] for index in function.parameters if self.tokens[index] not in (b"const", b"void")]
        return tuple(after for before, after in itertools.pairwise(tokens) if before in (b"(", b","))

    def unevaluated_in(self, indices: Iterable[int]) -> set[bytes]:
        """The words that are only asked about, as in ``sizeof(f(x))``. Device code can see host code through those."""
        words = set()
        until = -1
        for index in indices:
            if index <= until:
                words.add(self.tokens[index])
            elif self.tokens[index] in self._unevaluating:
                # The second bracket is that of a requirement's body, and the next token is the operand of sizeof x.
                until = self.closers.get(index + 1, index + 1)
                until = self.closers.get(until + 1, until) if self.tokens[index] == b"requires" else until
        return words

    @functools.cached_property
    def _unevaluating(self) -> set[bytes]:
        return self._with_macros_for(_UNEVALUATED)

    @functools.cached_property
    def _host_headers(self) -> list[Header]:
        """One for each row of the table."""
        rows = {header.row.headers: header for header in reversed(self.unit.headers) if header.row}
        return list(rows.values())[::-1]

    def host_names_in(self, indices: Iterable[int]) -> Iterator[HostName]:
        for name in self.foreign_names_in(indices):
            if header := self.header_of(name):
                yield HostName(name, header)

    def foreign_names_in(self, indices: Iterable[int]) -> Iterator[str]:
        """Each word that the user has not declared. One that starts a qualified name comes with the next name too."""
        tokens = self.tokens
        for index in indices:
            token = tokens[index]
            if not token[:1].isalpha() and not token.startswith(b"_"):
                continue
            is_inner = index > 1 and tokens[index - 1] == b"::" and tokens[index - 2] in self._outer_names
            if is_inner or (index and tokens[index - 1] in (b".", b"->")):
                continue
            if token not in self.own_names:
                yield token.decode("latin-1")
            following = tokens[index + 1 : index + 3]
            if len(following) == 2 and following[0] == b"::" and following[1] not in self._own_in(token):
                yield f"{token.decode('latin-1')}::{following[1].decode('latin-1')}"

    @functools.cached_property
    def _outer_names(self) -> set[bytes]:
        return {b"cuda", b"std", b">", *self.own_names}

    def _own_in(self, namespace: bytes) -> set[bytes]:
        return self.own_names if namespace in self.own_names else set()

    def _header_of(self, name: str) -> str | None:
        for header in self._host_headers:
            if header.row and re.fullmatch(header.row.names, name) and name not in header.row.definitions:
                namesake = name.removeprefix("std::")
                return namesake if host_headers.is_of_the_system(namesake) else header.name
        return None
