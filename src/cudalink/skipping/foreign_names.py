"""The names in a unit that the user has not declared, and the host headers that would have declared them."""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cudalink.nvcc import host_headers
from cudalink.skipping.brackets import is_word
from cudalink.skipping.declarations import Declaration
from cudalink.skipping.outline import Outline

# These are known to be classes. Any other name of a host header may be an alias of a plain type, as pid_t is.
_HOST_CLASSES = (
    r"std::(?:any|deque|exception|function|(?:forward_)?list|[io]?(?:f|string)?stream|iostream|(?:basic_|w)?string"
    r"|basic_[io]stream|(?:unordered_)?(?:multi)?(?:map|set)|mutex|(?:priority_)?queue|(?:shared|weak)_ptr|stack"
    r"|thread|valarray|vector|(?:runtime|logic)_error)"
    r"|(?:at|c10|torch)::(?:Tensor(?:Base|List|Options|Iterator)?|(?:Int)?ArrayRef|Scalar|Device|Generator|IValue"
    r"|Float[48]_\w+|qu?int\d\w*|bits\d\w*)"
    r"|thrust::(?:device|host|universal)_vector|cv::Mat|(?:py|pybind11)::(?:array|array_t|module_?|object)"
    r"|FILE|DIR|timeval|timespec"
)
_TOKENS_OF_A_PAIR = 3
_MOST_NAME_PARTS = 5
_AFTER_A_TYPE = (b"<", b"&", b"&&", b"*")


class HostName(NamedTuple):
    """A name that a skipped header would have declared. `position` is the index of its first token."""

    name: str
    position: int
    header: str

    def __str__(self) -> str:
        return f"{self.name}, from <{self.header}>"


class ForeignNames:
    """Finds foreign names. Each is a word, or two neighbouring parts of a qualified name such as ``at::Half``.

    `open_namespaces` are those whose names the code may use unqualified.
    """

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._rows = outline.unit.skipped_rows
        self.header_of = functools.cache(self._header_of)
        self.is_brought = functools.cache(self._is_brought)
        after_keyword = (index + 1 for index, token in enumerate(outline.tokens) if token == b"namespace")
        names = (outline.at(index + (outline.at(index) == b"::")) for index in after_keyword)
        self.open_namespaces = {name.decode("latin-1") for name in names if is_word(name)}

    def all_in(self, indices: Sequence[int]) -> set[str]:
        """Return the foreign words at these indices, and the pairs that start there."""
        # The padding lets every token have two neighbours. The first token's neighbour at -1 is padding too.
        tokens = [*self._outline.tokens, b"", b""]
        names = {tokens[index] for index in indices if tokens[index - 1] not in (b".", b"->")} - self._outline.own_names
        names |= {b"::".join(tokens[index : index + 3 : 2]) for index in indices if tokens[index + 1] == b"::"}
        return {name.decode("latin-1") for name in names if is_word(name)}

    def of_the_host_in(self, indices: Iterable[int]) -> Iterator[HostName]:
        """Yield the names of skipped headers that start at these indices, unless cudalink has them for device code."""
        tokens = self._outline.tokens
        for index in indices if self._first_words else ():
            if tokens[index] in self._first_words and self._starts_a_name(index):
                name = self._name_at(index)
                if name and (header := self.header_of(name)):
                    yield HostName(name, index, header)

    @functools.cached_property
    def _first_words(self) -> set[bytes]:
        """Return the words that can start a name of a skipped header. Most tokens need no closer look."""
        if not self._rows:
            return set()
        tokens = self._outline.tokens
        words = {before for before, token in itertools.pairwise(tokens) if token == b"::" and is_word(before)}
        for word in filter(is_word, set(tokens) - self._outline.own_names):
            name = word.decode("latin-1")
            if self.header_of(name) or self._class_named(name):
                words.add(word)
        return words

    def _class_named(self, word: str) -> str | None:
        """Return the host class that this word names through an open namespace, if there is one."""
        candidates = (f"{namespace}::{word}" for namespace in self.open_namespaces & {"std", "at", "torch"})
        return next(filter(is_a_class, candidates), None)

    def has_a_host_class(self, declaration: Declaration, brackets: range) -> bool:
        """Return whether one of these parameters or template arguments needs a class that device code cannot have.

        Nothing in device code can select such an overload or specialisation. A class inside a condition, as in
        ``enable_if_t<...>``, does not count, and neither does a parameter with a default.
        """
        outline = self._outline
        for item in outline.items_in(brackets):
            tokens = outline.words_in(item)
            is_a_null_pointer = b"*" in tokens and brackets is declaration.parameters
            if tokens.isdisjoint((b"=", b"(", b"...")) and not is_a_null_pointer:
                for name in self.of_the_host_in(item):
                    length = _TOKENS_OF_A_PAIR if outline.at(name.position + 1) == b"::" else 1
                    rest = [index for index in item if index >= name.position + length]
                    if is_a_class(name.name) and b"::" not in outline.words_in(rest):
                        return True
        return False

    def _starts_a_name(self, index: int) -> bool:
        """Return whether this word is no member, and no later part of a qualified name. ``::std`` starts a name."""
        if self._outline.at(index - 1) != b"::":
            return self._outline.at(index - 1) not in (b".", b"->")
        before = self._outline.at(index - 2)
        return before in (b"const", b"return", b"typename") or not (is_word(before) or before in (b">", b">>", b")"))

    def _name_at(self, index: int) -> str | None:
        """Return the foreign name that starts here, with its namespace if it is a known class of an open namespace."""
        at = self._outline.at
        own = self._outline.own_names
        parts = [at(index)]
        while at(index + 2 * len(parts) - 1) == b"::" and len(parts) < _MOST_NAME_PARTS:
            parts.append(at(index + 2 * len(parts)))
        if own.issuperset(parts[:2]):
            return None
        names = [part.decode("latin-1") for part in parts]
        if len(names) > 1:
            pairs = [f"{outer}::{inner}" for outer, inner in itertools.pairwise(names)]
            return None if any(map(self.is_brought, pairs)) else pairs[0]
        if at(index + 1) in _AFTER_A_TYPE or is_word(at(index + 1)):
            return self._class_named(names[0]) or names[0]
        return names[0]

    def _is_brought(self, name: str) -> bool:
        return any(re.fullmatch(names, name) for row, _ in self._rows for names in row.brings)

    def _header_of(self, name: str) -> str | None:
        """Return the skipped header that would have declared the name, or None if there is none."""
        for row, header in self._rows:
            if re.fullmatch(row.names, name) and not self.is_brought(name):
                namesake = name.removeprefix("std::")
                return namesake if host_headers.is_of_the_system(namesake) else header.name
        return None


def is_a_class(name: str) -> bool:
    return re.fullmatch(_HOST_CLASSES, name) is not None
