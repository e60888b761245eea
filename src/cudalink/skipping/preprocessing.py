"""Letting NVRTC preprocess the marked files, and reading its output back into tokens that know where they came from."""

import bisect
import functools
import itertools
import re
import time
from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cudalink.backends import nvrtc_tracing
from cudalink.backends.base import Job, NativeFailure, RunOptions, TimedOut, WorkerLost
from cudalink.cpp import lexer
from cudalink.cpp.manifest import Manifest
from cudalink.errors import CompileError, InputError
from cudalink.formats.text import decode_log
from cudalink.nvcc import host_compiler, remarks, standard
from cudalink.nvcc.fallbacks import RunOnce
from cudalink.nvcc.host_compiler import HostHeaders
from cudalink.skipping import files, marking
from cudalink.skipping.files import File, Header, Headers, Line, including
from cudalink.skipping.marking import Event, MarkedSource, Marker, Position

# The preprocessed source: its tokens, and the part of which file each token came from.

TO_SPACES = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))


@dataclass(eq=False)
class Inclusion:
    """Records what the preprocessor did as it read a file. A header that is included twice has two Inclusions.

    `reached` has the directives that were carried out, by their offsets. For a condition, that means that its branch
    was taken. `includes` has what each include led to. `restorations` has the directives that must follow an include
    or replace a ``#pragma pop_macro``.
    """

    file: File
    reached: dict[int, lexer.Directive] = field(default_factory=dict)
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

        def truth_of(branch: lexer.Directive) -> remarks.Truth:
            return remarks.Truth.TRUE if branch.start in self.reached else remarks.Truth.FALSE

        return {directive.start for directive in remarks.reachable_among(self.file.directives, truth_of)}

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
    definitions: list[lexer.Definition] = field(default_factory=list)
    reached_directives: list[tuple[File, lexer.Directive]] = field(default_factory=list)
    has_error_directive: bool = False
    failure: NativeFailure | None = None

    @functools.cached_property
    def macros(self) -> files.MacroGraph:
        return files.MacroGraph(self.definitions)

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
        written = lexer.code_tokens(code)
        spans = [range(segment.start + start, segment.start + end) for start, end in lexer.code_token_spans(code)]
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


# Letting NVRTC preprocess the marked files, and reading its output back into tokens that know where they came from.

# Each inclusion of a header gets a text of its own. Those after the first may add up to this many bytes.
_MOST_BYTES_READ_AGAIN = 64 << 20
_BYTES_FOR_A_FILE = 1000
_MOST_RUNS = 200
# libcu++ undefines these two and restores them with pop_macro, which NVRTC ignores.
_UNDEFINED_BY_LIBCUDACXX = {b"min", b"max"}


class Reader:
    """Preprocesses one source, under any assumptions. `manifest` has what the preprocessor read besides its texts."""

    def __init__(self, job: Job, options: RunOptions, run_once: RunOnce) -> None:
        self.job = job
        self.headers = Headers(job)
        self.manifest = Manifest({}, {})
        self._options = RunOptions(list_headers=options.list_headers, timeout=options.timeout)
        self._run_once = run_once
        self._start: float | None = None
        pre_includes = b"".join(including(path) + b"\n" for path in job.settings.texts("pre_include"))
        self._roots = [File("pre_include", pre_includes), File(job.sources[0].name, job.sources[0].data)]
        self._computed: dict[str, Header] = {}
        self._restorations: dict[Position, bytes] = {}
        self._source = self._marked_source()
        self.files_read: set[File] = set()

    def read(self, assumed: Mapping[str, str]) -> Unit:
        """Preprocess the source. That is repeated while it shows new computed includes, or new macros to restore."""
        for _ in range(_MOST_RUNS):
            output, failure = self._preprocess(assumed)
            # The first run may wait for a worker to start, which does not count.
            self._start = self._start or time.monotonic()
            walk = _Walk(self._source, self.headers, self.job)
            unit = walk.through(output)
            if (
                walk.computed.items() <= self._computed.items()
                and walk.restorations.items() <= self._restorations.items()
            ):
                unit.failure = failure
                self.files_read.update(inclusion.file for inclusion in unit.inclusions)
                return unit
            self._computed |= walk.computed
            self._restorations |= walk.restorations
            self._source = self._marked_source()
        raise CompileError(
            f"The includes and macros of '{self.job.name}' did not settle. "
            "Check that no macro names two different headers with one spelling.",
            "",
        )

    def _marked_source(self) -> MarkedSource:
        return MarkedSource(self.job, self._roots, self.headers, self._computed, self._restorations)

    def with_search_path(self, job: Job) -> Job:
        """Return the job with the folders that its headers were found in, and without the host compiler's macros."""
        given = job.settings.fields.get("define_macro", ())
        kept = tuple(macro for macro in given if not host_compiler.is_of_the_host_compiler(macro.partition("=")[0]))
        job = job if kept == given else job.with_options(define_macro=kept)
        folders = [folder for folder in self.headers.added_folders if folder not in job.toolkit_dirs]
        return replace(job, toolkit_dirs=(*job.toolkit_dirs, *folders)) if job.reads_headers else job

    def _options_for_the_next_run(self) -> RunOptions:
        """Return the options with the time that is left. All runs of the preprocessor share one timeout."""
        timeout = self._options.timeout
        if timeout is None or self._start is None:
            return self._options
        left = timeout - (time.monotonic() - self._start)
        if left <= 0:
            raise TimedOut.because(f"it was not preprocessed in {timeout:g} seconds, and was stopped")
        return self._options._replace(timeout=round(left, 3))

    def _preprocess(self, assumed: Mapping[str, str]) -> tuple[bytes, NativeFailure | None]:
        job = self.job.with_texts(*self._source.texts(assumed))
        job = replace(job, target=nvrtc_tracing.TARGET, settings=job.settings.without("pre_include"))
        try:
            result = self._run_once(self.with_search_path(job), self._options_for_the_next_run())
        except WorkerLost:
            raise
        except NativeFailure as failure:
            failure.log = marking.without_markers(failure.log)
            return failure.output, failure
        if result.manifest is not None:
            # A __TIME__ in host code is no reason not to cache, but a probe that cannot be followed is.
            reason = result.manifest.why_uncacheable if b"__has_include" in self._source.tested else None
            self.manifest = self.manifest.merge(result.manifest._replace(why_uncacheable=reason))
        return result.code, None


class _Walk:
    """Follows the markers in the preprocessor's output. `computed` and `restorations` are as for `MarkedSource`."""

    def __init__(self, source: MarkedSource, headers: Headers, job: Job) -> None:
        self.computed: dict[str, Header] = {}
        self.restorations: dict[Position, bytes] = {}
        self._source = source
        self._headers = headers
        self._unit = Unit(source)
        self._open: list[Inclusion] = []
        self._include: Include | None = None
        self._computed_header: Header | None = None
        # The segment that is being read starts at this offset. There is none while a library's text passes.
        self._start: int | None = None
        self._texts: list[bytes] = []
        self._definitions = dict(files.definitions_in_options(job))
        # A header would change these macros of the user's here, and would not under nvcc.
        self._fragile = self._definitions.keys() & _UNDEFINED_BY_LIBCUDACXX
        self._pushed: dict[bytes, list[bytes | None]] = defaultdict(list)

    def through(self, output: bytes) -> Unit:
        """Return the unit that the output describes."""
        _, *parts = re.split(marking.MARKER, output)
        for number, text in zip(parts[::2], parts[1::2], strict=True):
            self._follow(self._source.markers[int(number)], text)
            self._texts.append(text.replace(marking.IS_DEFINED, b""))
        self._check_size()
        self._check_line_numbers()
        return self._unit

    def _follow(self, marker: Marker, text: bytes) -> None:
        if marker.event is Event.START:
            self._enter(marker.file)
            return
        if not self._open or marker.file is not self._open[-1].file:
            return
        if marker.event is not Event.REACHED:
            self._cut(marker.offset)
        if marker.event is Event.END:
            self._open.pop()
        elif marker.event is Event.CUT:
            self._start = marker.offset
        if marker.event is Event.COMPUTED_INCLUDE:
            self._computed_header = self._headers.find(_spelling_in(text), marker.file)
        elif marker.event is Event.INCLUDE:
            self._note_include(marker)
        elif marker.directive is not None and marker.directive.start not in self._open[-1].reached:
            self._open[-1].reached[marker.directive.start] = marker.directive
            self._unit.reached_directives.append((marker.file, marker.directive))
            self._carry_out(marker.directive, is_defined=marking.IS_DEFINED in text)

    def _enter(self, file: File) -> None:
        inclusion = Inclusion(file)
        if self._open and self._include is not None:
            self._include.inclusion = inclusion
        self._unit.inclusions.append(inclusion)
        self._open.append(inclusion)
        self._start = 0
        self._texts = []

    def _cut(self, end: int) -> None:
        """End the segment that is being read."""
        tokens = self._unit.tokens
        first = len(tokens)
        if self._start is not None:
            tokens += lexer.code_tokens(b" ".join(self._texts))
            if len(tokens) > first:
                self._open[-1].has_tokens = True
                self._unit.segments.append(Segment(self._open[-1], self._start, end, range(first, len(tokens))))
        self._start = None
        self._texts = []

    def _note_include(self, marker: Marker) -> None:
        header = self._source.included.get(Position(marker.file, marker.offset))
        if header is None and (header := self._computed_header) is not None:
            self.computed[header.name] = header
        self._include = None
        if header is None:
            return
        self._include = self._open[-1].includes[marker.offset] = Include(header)
        self._unit.headers.append(header)
        if header.file is None and self._fragile:
            restoration = b"\n".join(_restoration(name, self._definitions.get(name)) for name in sorted(self._fragile))
            self._open[-1].restorations[marker.offset] = restoration
            self.restorations.setdefault(Position(marker.file, marker.offset), restoration)

    def _carry_out(self, directive: lexer.Directive, *, is_defined: bool) -> None:
        """Keep track of the user's macros."""
        if directive.name in (b"define", b"undef") and (changed := re.match(rb"\w+", directive.operand)):
            # nvcc has read the headers of its implicit macros already, so that it does not define them again.
            is_implicit = changed[0].decode() in standard.implicit_macros()
            if is_implicit or (changed[0] in _UNDEFINED_BY_LIBCUDACXX and directive.name == b"define"):
                self._fragile.add(changed[0])
        for definition in lexer.definitions_among([directive]):
            self._unit.definitions.append(definition)
            self._definitions[definition.name] = definition.rest
        if directive.name == b"undef":
            self._definitions.pop(directive.operand, None)
        elif directive.name == b"error":
            self._unit.has_error_directive = True
        elif name := files.macro_in_pragma(directive, b"push_macro"):
            if is_defined and name not in self._definitions and name in self._source.graph.words:
                self._raise_about_pop_macro(directive, f"'{decode_log(name)}' is not one of your own macros")
            self._pushed[name].append(self._definitions.get(name))
        elif (name := files.macro_in_pragma(directive, b"pop_macro")) and self._pushed[name]:
            self._pop(directive, name)

    def _pop(self, directive: lexer.Directive, name: bytes) -> None:
        """Note the directives that do what ``#pragma pop_macro`` does, because NVRTC ignores it."""
        saved = self._pushed[name].pop()
        restoration = b"" if saved == self._definitions.get(name) else _restoration(name, saved)
        self._definitions.pop(name, None)
        if saved is not None:
            self._definitions[name] = saved
        self._open[-1].restorations[directive.start] = restoration
        position = Position(self._open[-1].file, directive.start)
        if self.restorations.setdefault(position, restoration) != restoration:
            self._raise_about_pop_macro(directive, f"this line restores different definitions of '{decode_log(name)}'")

    def _raise_about_pop_macro(self, directive: lexer.Directive, reason: str) -> None:
        line = self._open[-1].file.line_at(directive.start)
        raise CompileError(
            f"{line}: NVRTC ignores pop_macro, and cudalink cannot imitate it here, because {reason}. "
            "Use #undef and #define instead.",
            "",
        )

    def _check_size(self) -> None:
        counts = Counter(inclusion.file for inclusion in self._unit.inclusions if not inclusion.is_empty)
        read_again = {file.name: (len(file.data) + _BYTES_FOR_A_FILE) * (count - 1) for file, count in counts.items()}
        if sum(read_again.values()) > _MOST_BYTES_READ_AGAIN:
            name = max(read_again, key=read_again.__getitem__)
            raise InputError(f"'{name}' is included too often to skip its host code. Give it #pragma once.")

    def _check_line_numbers(self) -> None:
        """Raise if a condition tests __LINE__, and `File.line_at` may have numbered the lines wrongly."""
        for inclusion in self._unit.inclusions if b"__LINE__" in self._source.tested else ():
            for directive in (found for found in inclusion.file.directives if found.name == b"line"):
                if not inclusion.is_empty and not (
                    directive.start in inclusion.reached and directive.operand[:1].isdigit()
                ):
                    raise CompileError(
                        f"A condition in '{inclusion.file.name}' may test __LINE__ after a #line that is skipped "
                        "or has a macro for its number. Write that #line with a plain number, outside any #if.",
                        "",
                    )


def _restoration(name: bytes, rest: bytes | None) -> bytes:
    return b"#undef %s" % name if rest is None else b"#undef %s\n#define %s%s" % (name, name, rest)


def _spelling_in(expanded: bytes) -> bytes:
    """Return a header's name, such as ``<a/b.h>``, from what its macro has expanded to."""
    return b"".join(lexer.code_tokens(expanded))
