"""The preprocessed source: its tokens, and the part of which file each token came from."""

import bisect
import functools
import itertools
from collections import defaultdict
from collections.abc import Set
from dataclasses import dataclass, field
from typing import NamedTuple

from cudalink.backends.base import NativeFailure
from cudalink.formats import cpp
from cudalink.nvcc import conditions
from cudalink.nvcc.host_headers import HostHeaders
from cudalink.skipping import macros
from cudalink.skipping.files import File, Header, Line
from cudalink.skipping.marking import MarkedSource

TO_SPACES = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))


@dataclass(eq=False)
class Inclusion:
    """Records what the preprocessor did as it read a file. A header that is included twice has two Inclusions.

    `reached` has the directives that were carried out, by their offsets. For a condition, that means that its branch
    was taken. `includes` has what each include led to. `restorations` has the directives that must follow an include
    or replace a ``#pragma pop_macro``.
    """

    file: File
    reached: dict[int, cpp.Directive] = field(default_factory=dict)
    includes: dict[int, "Include"] = field(default_factory=dict)
    restorations: dict[int, bytes] = field(default_factory=dict)
    has_tokens: bool = False

    @functools.cached_property
    def is_empty(self) -> bool:
        """Return whether the pass had no effect, as when a guard has skipped the whole file."""
        return not self.has_tokens and all(directive.name == b"endif" for directive in self.reached.values())

    @functools.cached_property
    def evaluated(self) -> set[int]:
        """Return the offsets of the directives that the preprocessor has looked at."""

        def truth_of(branch: cpp.Directive) -> conditions.Truth:
            return conditions.Truth.TRUE if branch.start in self.reached else conditions.Truth.FALSE

        return {directive.start for directive in conditions.reachable_among(self.file.directives, truth_of)}

    @functools.cached_property
    def code(self) -> bytes:
        """Return the file with spaces in place of its directives and of the branches that were not taken."""
        code = bytearray(self.file.data)
        directives = self.file.directives
        ends = [*(directive.start for directive in directives[1:]), len(code)]
        for directive, next_start in zip(directives, ends, strict=False):
            is_condition = directive.name.startswith((b"if", b"el"))
            is_followed_by_code = directive.start in (self.reached if is_condition else self._live)
            end = directive.end if is_followed_by_code else next_start
            code[directive.start : end] = code[directive.start : end].translate(TO_SPACES)
        return bytes(code)

    @functools.cached_property
    def _live(self) -> Set[int]:
        return self.reached.keys() | self.evaluated


@dataclass(eq=False)
class Include:
    """An include that was reached. It has an `inclusion` if it leads to a file of the user's that had an effect."""

    header: Header
    inclusion: Inclusion | None = None


class Segment(NamedTuple):
    """The part of a file between two markers, and the indices of the tokens that it became."""

    inclusion: Inclusion
    start: int
    end: int
    tokens: range


@dataclass(eq=False)
class Unit:
    """The source as the preprocessor saw it.

    `inclusions` start with a made-up file that has an include for each `pre_include`. `failure` is NVRTC's, if it
    reported an error. `reached_directives` show which way the preprocessor took.
    """

    source: MarkedSource
    tokens: list[bytes] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    inclusions: list[Inclusion] = field(default_factory=list)
    headers: list[Header] = field(default_factory=list)
    definitions: list[cpp.Definition] = field(default_factory=list)
    reached_directives: list[tuple[File, cpp.Directive]] = field(default_factory=list)
    has_error_directive: bool = False
    failure: NativeFailure | None = None

    @functools.cached_property
    def macros(self) -> macros.MacroGraph:
        return macros.MacroGraph(self.definitions)

    @functools.cached_property
    def skipped_rows(self) -> list[tuple[HostHeaders, Header]]:
        """Return each row of the table of host headers that the unit includes, with the first header of that row."""
        firsts: dict[str, tuple[HostHeaders, Header]] = {}
        for header in self.headers:
            if header.row is not None:
                firsts.setdefault(header.row.headers, (header.row, header))
        return list(firsts.values())

    def spans_in(self, segment: Segment) -> list[range]:
        """Return the offsets in the file of each of the segment's tokens.

        The tokens are matched with those of the file from both ends. Those in between come from macros, and share the
        offsets of all the text that did not match.
        """
        code = segment.inclusion.code[segment.start : segment.end]
        written = cpp.code_tokens(code)
        spans = [range(segment.start + start, segment.start + end) for start, end in cpp.code_token_spans(code)]
        expanded = self.tokens[segment.tokens.start : segment.tokens.stop]
        if written == expanded:
            return spans
        most = max(min(len(written), len(expanded)) - 1, 0)
        first = next((count for count in range(most) if written[count] != expanded[count]), most)
        # A closing parenthesis may be the end of a macro's arguments.
        is_last = (written[-count] == expanded[-count] != b")" for count in range(1, most - first + 1))
        last = sum(itertools.takewhile(bool, is_last))
        between = range(spans[first].start, spans[-last - 1].stop) if spans else range(segment.start, segment.end)
        return [*spans[:first], *[between] * (len(expanded) - first - last), *spans[len(spans) - last :]]

    def line_of(self, index: int) -> Line:
        """Return the line of the token at this index."""
        segment = self.segments[bisect.bisect_right(self.segments, index, key=lambda segment: segment.tokens.start) - 1]
        return segment.inclusion.file.line_at(self.spans_in(segment)[index - segment.tokens.start].start)

    def tokens_on(self, lines: Set[Line]) -> dict[Line, list[int]]:
        """Return the indices of the tokens on each of these lines. A macro's tokens are on every line of its use."""
        found = defaultdict(list)
        for segment in self.segments:
            file = segment.inclusion.file
            if not lines.isdisjoint(_lines_of(file, range(segment.start, segment.end))):
                for index, span in zip(segment.tokens, self.spans_in(segment), strict=True):
                    for line in lines & _lines_of(file, span):
                        found[line].append(index)
        return found


def _lines_of(file: File, span: range) -> set[Line]:
    first = file.line_at(span.start)
    last = file.line_at(span.stop - 1)
    return {first, last, *(Line(last.file, number) for number in range(first.number, last.number))}
