"""Run NVRTC's preprocessor on the marked files, and trace each token of its output back to where it was written.

`Preprocessor` runs NVRTC, and `_OutputReader` follows the markers in the output (see marking.py). The result is a
`TranslationUnit`: the tokens of the user's files, without those of any library, and a record of the branches and
includes that were taken. The later steps decide about tokens, and use that record to edit the original files.

Two things that nvcc does right need help under NVRTC. NVRTC ignores ``#pragma pop_macro``, and some headers change a
macro of the user's that they would leave alone under nvcc. Both are fixed with a *restoration*: an ``#undef`` and a
``#define`` that give the macro its earlier definition again.
"""

from __future__ import annotations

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
from cudalink.skipping.files import FileLine, HeaderFinder, ResolvedHeader, UserFile, include_directive
from cudalink.skipping.marking import FileOffset, MarkedSource, Marker, MarkerKind

# A table for bytes.translate that blanks a text and keeps its line breaks.
TO_SPACES = bytes(byte if byte == ord("\n") else ord(" ") for byte in range(256))

# Each inclusion of a header gets a rewritten text of its own. The repeated inclusions may add up to this many bytes,
# with `_BYTES_FOR_A_FILE` added for each.
_MOST_BYTES_READ_AGAIN = 64 << 20
_BYTES_FOR_A_FILE = 1000
_MOST_RUNS = 200
# libcu++ undefines these two and restores them with pop_macro, which NVRTC ignores.
_UNDEFINED_BY_LIBCUDACXX = {b"min", b"max"}


class Preprocessor:
    """Preprocesses one source with NVRTC, as often as needed and under any assumptions about unknown macros.

    Attributes:
        job: The original job.
        headers: Finds the headers, and records the search.
        manifest: The files that NVRTC read from disk while preprocessing, which are the headers of libraries.
        files_read: The user's files that any run has entered.
    """

    def __init__(self, job: Job, options: RunOptions, run_once: RunOnce) -> None:
        self.job = job
        self.headers = HeaderFinder(job)
        self.manifest = Manifest({}, {})
        self._options = RunOptions(list_headers=options.list_headers, timeout=options.timeout)
        self._run_once = run_once
        self._start: float | None = None
        pre_includes = b"".join(include_directive(path) + b"\n" for path in job.settings.texts("pre_include"))
        self._roots = [UserFile("pre_include", pre_includes), UserFile(job.sources[0].name, job.sources[0].data)]
        self._computed: dict[str, ResolvedHeader] = {}
        self._restorations: dict[FileOffset, bytes] = {}
        self._source = self._marked_source()
        self.files_read: set[UserFile] = set()

    def preprocess(self, assumed: Mapping[str, str]) -> TranslationUnit:
        """Preprocess the source, with the unknown macros defined as in `assumed`.

        A run can reveal a computed include, or a macro that needs a restoration. The source is then marked and
        preprocessed again, until a run reveals nothing new. An error of NVRTC's is not raised but stored in the unit,
        because it may only show that the assumptions are false.
        """
        for _ in range(_MOST_RUNS):
            output, failure = self._run_nvrtc(assumed)
            # The first run may wait for a worker to start, which does not count.
            self._start = self._start or time.monotonic()
            reader = _OutputReader(self._source, self.headers, self.job)
            unit = reader.read_unit(output)
            if (
                reader.computed.items() <= self._computed.items()
                and reader.restorations.items() <= self._restorations.items()
            ):
                unit.failure = failure
                self.files_read.update(inclusion.file for inclusion in unit.inclusions)
                return unit
            self._computed |= reader.computed
            self._restorations |= reader.restorations
            self._source = self._marked_source()
        raise CompileError(
            f"The includes and macros of '{self.job.name}' still changed after {_MOST_RUNS} runs of the preprocessor. "
            "Check that no macro names two different headers with one spelling.",
            "",
        )

    def _marked_source(self) -> MarkedSource:
        return MarkedSource(self.job, self._roots, self.headers, self._computed, self._restorations)

    def with_search_path(self, job: Job) -> Job:
        """Return the job with the folders that its headers were found in, and without the host compiler's macros."""
        given = job.settings.fields.get("define_macro", ())
        kept = tuple(macro for macro in given if not host_compiler.is_host_compiler_macro(macro.partition("=")[0]))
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

    def _run_nvrtc(self, assumed: Mapping[str, str]) -> tuple[bytes, NativeFailure | None]:
        """Run the preprocessor once. Return its output, which exists even after an error, and its failure if any."""
        job = self.job.with_texts(*self._source.texts(assumed))
        job = replace(job, target=nvrtc_tracing.PREPROCESSED_TARGET, settings=job.settings.without("pre_include"))
        try:
            result = self._run_once(self.with_search_path(job), self._options_for_the_next_run())
        except WorkerLost:
            raise
        except NativeFailure as failure:
            failure.log = marking.without_markers(failure.log)
            return failure.output, failure
        if result.manifest is not None:
            # A __TIME__ in host code is no reason not to cache, but a __has_include that cannot be followed is.
            reason = result.manifest.why_uncacheable if b"__has_include" in self._source.tested_words else None
            self.manifest = self.manifest.merge(result.manifest._replace(why_uncacheable=reason))
        return result.code, None


@dataclass(eq=False)
class TranslationUnit:
    """The user's code after preprocessing, with the origin of each token.

    Attributes:
        source: The marked files that were preprocessed.
        tokens: The tokens of the user's files, with macros expanded.
        segments: The segments that gave any tokens, in order.
        inclusions: The passes through the user's files. The first is for the made-up file that has an include for each
            `pre_include` option.
        headers: The header of each include that was reached.
        definitions: The user's ``#define`` directives that were reached.
        reached_directives: All the directives that were reached, in order. They identify the branches that were taken.
        has_error_directive: Whether an ``#error`` was reached.
        failure: NVRTC's failure, if the preprocessor reported an error.
    """

    source: MarkedSource
    tokens: list[bytes] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    inclusions: list[Inclusion] = field(default_factory=list)
    headers: list[ResolvedHeader] = field(default_factory=list)
    definitions: list[lexer.Definition] = field(default_factory=list)
    reached_directives: list[tuple[UserFile, lexer.Directive]] = field(default_factory=list)
    has_error_directive: bool = False
    failure: NativeFailure | None = None

    @functools.cached_property
    def macros(self) -> files.MacroGraph:
        """Return the macros that the user's files define in the branches that were taken."""
        return files.MacroGraph(self.definitions)

    @functools.cached_property
    def skipped_groups(self) -> list[tuple[HostHeaders, ResolvedHeader]]:
        """Return each group of host headers that the unit includes, with its first header from that group."""
        firsts: dict[str, tuple[HostHeaders, ResolvedHeader]] = {}
        for header in self.headers:
            if header.host_group is not None:
                firsts.setdefault(header.host_group.headers, (header.host_group, header))
        return list(firsts.values())

    def spans_in(self, segment: Segment) -> list[range]:
        """Return, for each of the segment's tokens, the range of offsets in the file that it came from.

        The expanded tokens are matched with the written tokens from both ends. The tokens in between come from macros,
        and share one range: all the text that did not match. In ``int a = TWICE(b);``, every token of the macro's
        expansion gets the range of ``TWICE(b)``.
        """
        code = segment.inclusion.code[segment.start : segment.end]
        written = lexer.code_tokens(code)
        spans = [range(segment.start + start, segment.start + end) for start, end in lexer.code_token_spans(code)]
        expanded = self.tokens[segment.tokens.start : segment.tokens.stop]
        if written == expanded:
            return spans
        # `first` and `last` count the tokens that match at the start and at the end.
        most = max(min(len(written), len(expanded)) - 1, 0)
        first = next((count for count in range(most) if written[count] != expanded[count]), most)
        # A closing parenthesis may be the end of a macro's arguments.
        is_last = (written[-count] == expanded[-count] != b")" for count in range(1, most - first + 1))
        last = sum(itertools.takewhile(bool, is_last))
        between = range(spans[first].start, spans[-last - 1].stop) if spans else range(segment.start, segment.end)
        return [*spans[:first], *[between] * (len(expanded) - first - last), *spans[len(spans) - last :]]

    def line_of(self, index: int) -> FileLine:
        """Return the line of the token at this index."""
        segment = self.segments[bisect.bisect_right(self.segments, index, key=lambda segment: segment.tokens.start) - 1]
        return segment.inclusion.file.line_at(self.spans_in(segment)[index - segment.tokens.start].start)

    def tokens_on(self, lines: Set[FileLine]) -> dict[FileLine, list[int]]:
        """Return the indices of the tokens on each of these lines. A macro's tokens are on every line of its use."""
        found = defaultdict(list)
        for segment in self.segments:
            file = segment.inclusion.file
            if not lines.isdisjoint(_lines_of(file, range(segment.start, segment.end))):
                for index, span in zip(segment.tokens, self.spans_in(segment), strict=True):
                    for line in lines & _lines_of(file, span):
                        found[line].append(index)
        return found


class Segment(NamedTuple):
    """The part of a file between two markers. It is the smallest part whose tokens are known exactly.

    Attributes:
        inclusion: The pass through the file.
        start: The offset at which the segment starts.
        end: The offset after the segment.
        tokens: The indices of the tokens that the segment expanded to.
    """

    inclusion: Inclusion
    start: int
    end: int
    tokens: range


@dataclass(eq=False)
class Inclusion:
    """One pass of the preprocessor through one of the user's files. A header that is included twice has two.

    Attributes:
        file: The file.
        reached: The directives whose markers came out, by offset. For a condition, this means that its branch was
            taken.
        includes: What each include that was reached led to, by offset.
        restorations: The directives that must follow an include or replace a ``#pragma pop_macro``, by offset.
        has_tokens: Whether any code came out.
    """

    file: UserFile
    reached: dict[int, lexer.Directive] = field(default_factory=dict)
    includes: dict[int, ReachedInclude] = field(default_factory=dict)
    restorations: dict[int, bytes] = field(default_factory=dict)
    has_tokens: bool = False

    @functools.cached_property
    def is_empty(self) -> bool:
        """Return whether the pass had no effect, as when a guard has skipped the whole file."""
        return not self.has_tokens and all(directive.name == b"endif" for directive in self.reached.values())

    @functools.cached_property
    def evaluated(self) -> set[int]:
        """Return the offsets of the directives that the preprocessor evaluated, including false conditions."""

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
class ReachedInclude:
    """An include that the preprocessor reached.

    Attributes:
        header: The header that the include leads to.
        inclusion: The pass through the header, if it is the user's and the preprocessor entered it.
    """

    header: ResolvedHeader
    inclusion: Inclusion | None = None


class _OutputReader:
    """Builds a `TranslationUnit` by following the markers in the output of one run of the preprocessor.

    Attributes:
        computed: The headers that computed includes led to, by name.
        restorations: The restorations that the source turned out to need.
    """

    def __init__(self, source: MarkedSource, headers: HeaderFinder, job: Job) -> None:
        self.computed: dict[str, ResolvedHeader] = {}
        self.restorations: dict[FileOffset, bytes] = {}
        self._source = source
        self._headers = headers
        self._unit = TranslationUnit(source)
        # The files that the preprocessor is in, with the innermost last.
        self._open_files: list[Inclusion] = []
        self._include: ReachedInclude | None = None
        self._computed_header: ResolvedHeader | None = None
        # The offset at which the current segment starts. It is None during a library's text, which is dropped.
        self._start: int | None = None
        self._texts: list[bytes] = []
        self._definitions = dict(files.definitions_in_options(job))
        # The user's macros that a library's header would change here, and would not change under nvcc.
        self._macros_to_restore = self._definitions.keys() & _UNDEFINED_BY_LIBCUDACXX
        self._pushed: dict[bytes, list[bytes | None]] = defaultdict(list)

    def read_unit(self, output: bytes) -> TranslationUnit:
        """Return the unit that the output describes."""
        _, *parts = re.split(marking.MARKER, output)
        for number, text in zip(parts[::2], parts[1::2], strict=True):
            self._follow(self._source.markers[int(number)], text)
            self._texts.append(text.replace(marking.IS_DEFINED, b""))
        self._check_size()
        self._check_line_numbers()
        return self._unit

    def _follow(self, marker: Marker, text: bytes) -> None:
        """Process one marker. `text` is the output between this marker and the next."""
        if marker.kind is MarkerKind.START:
            self._enter(marker.file)
            return
        if not self._open_files or marker.file is not self._open_files[-1].file:
            return
        if marker.kind is not MarkerKind.REACHED:
            self._end_segment(marker.offset)
        if marker.kind is MarkerKind.END:
            self._open_files.pop()
        elif marker.kind is MarkerKind.CUT:
            self._start = marker.offset
        if marker.kind is MarkerKind.COMPUTED_INCLUDE:
            self._computed_header = self._headers.find_include(_spelling_in(text), marker.file)
        elif marker.kind is MarkerKind.INCLUDE:
            self._note_include(marker)
        elif marker.directive is not None and marker.directive.start not in self._open_files[-1].reached:
            self._open_files[-1].reached[marker.directive.start] = marker.directive
            self._unit.reached_directives.append((marker.file, marker.directive))
            self._track_macros(marker.directive, is_defined=marking.IS_DEFINED in text)

    def _enter(self, file: UserFile) -> None:
        inclusion = Inclusion(file)
        if self._open_files and self._include is not None:
            self._include.inclusion = inclusion
        self._unit.inclusions.append(inclusion)
        self._open_files.append(inclusion)
        self._start = 0
        self._texts = []

    def _end_segment(self, end: int) -> None:
        """End the current segment at this offset, and add its tokens to the unit."""
        tokens = self._unit.tokens
        first = len(tokens)
        if self._start is not None:
            tokens += lexer.code_tokens(b" ".join(self._texts))
            if len(tokens) > first:
                self._open_files[-1].has_tokens = True
                self._unit.segments.append(Segment(self._open_files[-1], self._start, end, range(first, len(tokens))))
        self._start = None
        self._texts = []

    def _note_include(self, marker: Marker) -> None:
        """Record the include at this marker, with the restorations that must follow it."""
        header = self._source.included.get(FileOffset(marker.file, marker.offset))
        if header is None and (header := self._computed_header) is not None:
            self.computed[header.name] = header
        self._include = None
        if header is None:
            return
        self._include = self._open_files[-1].includes[marker.offset] = ReachedInclude(header)
        self._unit.headers.append(header)
        if header.file is None and self._macros_to_restore:
            restoration = b"\n".join(
                _restoration(name, self._definitions.get(name)) for name in sorted(self._macros_to_restore)
            )
            self._open_files[-1].restorations[marker.offset] = restoration
            self.restorations.setdefault(FileOffset(marker.file, marker.offset), restoration)

    def _track_macros(self, directive: lexer.Directive, *, is_defined: bool) -> None:
        """Track what a directive does to the user's macros. `is_defined` tells whether a pushed macro was defined."""
        if directive.name in (b"define", b"undef") and (changed := re.match(rb"\w+", directive.operand)):
            # nvcc has read the headers of its implicit macros before the first line, so including such a header does
            # not define them again.
            is_implicit = changed[0].decode() in standard.implicit_macros()
            if is_implicit or (changed[0] in _UNDEFINED_BY_LIBCUDACXX and directive.name == b"define"):
                self._macros_to_restore.add(changed[0])
        for definition in lexer.definitions_among([directive]):
            self._unit.definitions.append(definition)
            self._definitions[definition.name] = definition.rest
        if directive.name == b"undef":
            self._definitions.pop(directive.operand, None)
        elif directive.name == b"error":
            self._unit.has_error_directive = True
        elif name := files.macro_in_pragma(directive, b"push_macro"):
            if is_defined and name not in self._definitions and name in self._source.macro_graph.words:
                self._raise_about_pop_macro(directive, f"'{decode_log(name)}' is not one of your own macros")
            self._pushed[name].append(self._definitions.get(name))
        elif (name := files.macro_in_pragma(directive, b"pop_macro")) and self._pushed[name]:
            self._imitate_pop_macro(directive, name)

    def _imitate_pop_macro(self, directive: lexer.Directive, name: bytes) -> None:
        """Record the restoration that imitates this ``#pragma pop_macro``, which NVRTC ignores."""
        saved = self._pushed[name].pop()
        restoration = b"" if saved == self._definitions.get(name) else _restoration(name, saved)
        self._definitions.pop(name, None)
        if saved is not None:
            self._definitions[name] = saved
        self._open_files[-1].restorations[directive.start] = restoration
        position = FileOffset(self._open_files[-1].file, directive.start)
        if self.restorations.setdefault(position, restoration) != restoration:
            self._raise_about_pop_macro(directive, f"this line restores different definitions of '{decode_log(name)}'")

    def _raise_about_pop_macro(self, directive: lexer.Directive, reason: str) -> None:
        line = self._open_files[-1].file.line_at(directive.start)
        raise CompileError(
            f"{line}: NVRTC ignores pop_macro, and cudalink cannot imitate it here, because {reason}. "
            "Use #undef and #define instead.",
            "",
        )

    def _check_size(self) -> None:
        """Raise if headers are included so often that their rewritten copies would take too much memory."""
        counts = Counter(inclusion.file for inclusion in self._unit.inclusions if not inclusion.is_empty)
        read_again = {file.name: (len(file.data) + _BYTES_FOR_A_FILE) * (count - 1) for file, count in counts.items()}
        if sum(read_again.values()) > _MOST_BYTES_READ_AGAIN:
            name = max(read_again, key=read_again.__getitem__)
            raise InputError(f"'{name}' is included too often to skip its host code. Give it #pragma once.")

    def _check_line_numbers(self) -> None:
        """Raise if a condition tests __LINE__, and `UserFile.line_at` may have numbered the lines wrongly."""
        if b"__LINE__" not in self._source.tested_words:
            return
        for inclusion in self._unit.inclusions:
            for directive in inclusion.file.directives:
                if directive.name != b"line" or inclusion.is_empty:
                    continue
                if directive.start not in inclusion.reached or not directive.operand[:1].isdigit():
                    raise CompileError(
                        f"A condition in '{inclusion.file.name}' may test __LINE__ after a #line that is skipped "
                        "or has a macro for its number. Write that #line with a plain number, outside any #if.",
                        "",
                    )


def _lines_of(file: UserFile, span: range) -> set[FileLine]:
    first = file.line_at(span.start)
    last = file.line_at(span.stop - 1)
    return {first, last, *(FileLine(last.file, number) for number in range(first.number, last.number))}


def _restoration(name: bytes, rest: bytes | None) -> bytes:
    """Return the directives that restore a macro. `rest` is the text after its name, or None if it was undefined."""
    return b"#undef %s" % name if rest is None else b"#undef %s\n#define %s%s" % (name, name, rest)


def _spelling_in(expanded: bytes) -> bytes:
    """Return a header's name, such as ``<a/b.h>``, from what its macro has expanded to."""
    return b"".join(lexer.code_tokens(expanded))
