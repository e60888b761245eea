"""The names in a unit that the user has not declared, and the host headers that would have."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cudalink.nvcc import host_headers
from cudalink.skipping.headers import Header
from cudalink.skipping.outline import Outline
from cudalink.skipping.reading import Unit


class ForeignName(NamedTuple):
    """`name` is a word, or the first two parts of a qualified name. `position` is the index of its first token."""

    name: str
    position: int


class HostName(NamedTuple):
    """A foreign name that a skipped header would have declared."""

    name: str
    position: int
    header: str

    def __str__(self) -> str:
        return f"{self.name}, from <{self.header}>"


def skipped_rows(unit: Unit) -> list[tuple[host_headers.HostHeaders, Header]]:
    """Each row of the table that the unit includes a header of, with the first such header."""
    firsts: dict[str, tuple[host_headers.HostHeaders, Header]] = {}
    for header in unit.headers:
        if header.row is not None:
            firsts.setdefault(header.row.headers, (header.row, header))
    return list(firsts.values())


class ForeignNames:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._rows = skipped_rows(outline.unit)
        self._outer_names = {b"cuda", b"std", b">", *outline.own_names}
        self.header_of = functools.cache(self._header_of)

    def all_in(self, indices: Iterable[int]) -> Iterator[ForeignName]:
        """A word that starts a qualified name is given by itself too."""
        at = self._outline.at
        own = self._outline.own_names
        for index in indices:
            token = at(index)
            if not (token[:1].isalpha() or token.startswith(b"_")):
                continue
            before = at(index - 1)
            if before in (b".", b"->") or (before == b"::" and at(index - 2) in self._outer_names):
                continue
            if token not in own:
                yield ForeignName(token.decode("latin-1"), index)
            if at(index + 1) == b"::" and not (token in own and at(index + 2) in own):
                yield ForeignName((token + b"::" + at(index + 2)).decode("latin-1"), index)

    def of_the_host_in(self, indices: Iterable[int]) -> Iterator[HostName]:
        for name, position in self.all_in(indices):
            if header := self.header_of(name):
                yield HostName(name, position, header)

    def _header_of(self, name: str) -> str | None:
        for row, header in self._rows:
            if re.fullmatch(row.names, name) and name not in row.definitions:
                namesake = name.removeprefix("std::")
                return namesake if host_headers.is_of_the_system(namesake) else header.name
        return None

    def is_a_class(self, name: HostName) -> bool:
        """Whether it is a type that no other name stands for. Names such as ``mode_t`` are aliases of plain types."""
        after_arguments = self._outline.closers.get(name.position + 3, name.position + 2) + 1
        is_scope = self._outline.at(after_arguments) == b"::"
        return "::" in name.name and not is_scope and not name.name.endswith(("_t", "_type"))
