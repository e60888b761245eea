"""Where things stand in the user's files."""

import bisect
import functools
import re
from typing import NamedTuple

from cudalink.formats import cpp, text

_MOST_LINES = 100


class Line(NamedTuple):
    """A line, as the compiler's messages call it."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}({self.number})"


class File:
    """The main source, or a header of the user's. Messages call it `name`, and includes are to call it `alias`."""

    def __init__(self, name: str, data: bytes, alias: str | None = None) -> None:
        self.name = name
        self.alias = alias or name
        self.data = data

    @functools.cached_property
    def directives(self) -> list[cpp.Directive]:
        return list(cpp.directives(self.data))

    @functools.cached_property
    def _line_ends(self) -> list[int]:
        return [match.start() for match in re.finditer(b"\n", self.data)]

    @functools.cached_property
    def _renumberings(self) -> dict[int, Line]:
        """What each ``#line`` calls the line after it, by that line's index."""
        found = {0: Line(self.name, 1)}
        name = self.name
        for directive in self.directives:
            given = re.match(rb'(\d{1,9})(?:\s*"(.*)")?', directive.operand)
            if given and directive.name in (b"line", b""):
                name = text.decode_log(re.sub(rb"\\(.)", rb"\1", given[2])) if given[2] else name
                found[bisect.bisect_left(self._line_ends, directive.end)] = Line(name, int(given[1]))
        return found

    @functools.cached_property
    def _renumbered(self) -> list[int]:
        return list(self._renumberings)

    def line_at(self, offset: int) -> Line:
        index = bisect.bisect_left(self._line_ends, offset)
        start = self._renumbered[bisect.bisect_right(self._renumbered, index) - 1]
        first = self._renumberings[start]
        return Line(first.file, first.number + index - start)


class Place(NamedTuple):
    """Where a token stands. All that come from one use of a macro share a place, and its `doubts`."""

    file: File
    start: int
    end: int
    doubts: frozenset[bytes] = frozenset()

    @property
    def line(self) -> Line:
        return self.file.line_at(self.start)

    @property
    def lines(self) -> set[Line]:
        """The use of a macro can take several."""
        first = self.line
        count = min(self.file.line_at(self.end - 1).number - first.number, _MOST_LINES)
        return {first, *(Line(first.file, first.number + more) for more in range(1, count + 1))}
