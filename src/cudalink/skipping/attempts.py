"""Compiling a job without its host code. Each compile that fails shows what to do differently in the next."""

import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

from cudalink import formats
from cudalink.backends import diagnostics
from cudalink.backends.base import Job, NativeFailure, Result, RunOptions
from cudalink.cpp.manifest import Manifest
from cudalink.errors import CompileError, Diagnostic
from cudalink.formats.text import decode_log
from cudalink.nvcc import fallbacks, host_compiler
from cudalink.nvcc.advice import WAY_ROUND
from cudalink.nvcc.fallbacks import RunOnce
from cudalink.pch.opening import cuts_of
from cudalink.skipping import assumptions, checks, rewriting
from cudalink.skipping.files import Line
from cudalink.skipping.hazards import Hazards
from cudalink.skipping.outline import Outline, Space, spaces_of
from cudalink.skipping.parsing import Declaration, Kind
from cudalink.skipping.preprocessing import Reader, Unit
from cudalink.skipping.rewriting import Rewriting
from cudalink.skipping.selection import Fate, Refusal, Selection

# From the errors of a failed compile to the declarations that caused them.

_MOST_NOTES = 8
_NOT_ITS_OWN_FAULT = "^static assertion failed|was referenced but not defined"
_MISSING_NAME = r'identifier "(\w+)" is undefined|(\w+) is not a template'
_UNDECLARED = "undefined|has no member|must be a class|is not a template"


class Blame:
    """Reads the log of a compile of this selection."""

    def __init__(self, selection: Selection, log: str) -> None:
        self._outline = selection.outline
        self._selection = selection
        self._log = log
        self._errors = diagnostics.errors_in(log)

    def overlooked(self) -> set[bytes]:
        """Return the names that NVRTC misses and that nothing seemed to use, as when a library's macro pastes them."""
        return {word for word in self._missed_words if word in self._outline.named} - self._selection.kept_words

    def host_variables_in_use(self) -> list[Declaration]:
        """Return the host variables that NVRTC misses, because device code uses them."""
        selection = self._selection
        words = self._missed_words.union(*(self._words_on(_line_of(error)) for error in self._errors))
        named = (declaration for word in sorted(words) for declaration in self._outline.named.get(word, ()))
        variables = (
            declaration for declaration in named if declaration.kind is Kind.VARIABLE and declaration.owner is None
        )
        return [
            declaration
            for declaration in variables
            if declaration not in selection.fates and declaration not in selection.refusals
        ]

    def refusals(self) -> dict[Declaration, Refusal]:
        """Return the declarations that do not compile, and that device code may do without."""
        refusals: dict[Declaration, Refusal] = {}
        # In an instance of a template, the fault may be that of whoever asked for the instance.
        in_instances = re.findall(r"(?m)^(\S.*)\n(?: .*\n)*? +detected during", self._log)
        passed_over = set(diagnostics.parse("\n".join(in_instances), None))
        for error in self._errors:
            if error not in passed_over and not re.search(_NOT_ITS_OWN_FAULT, error.message):
                for declaration in self._culprits(error):
                    if refusal := self._refusal_of(declaration, error):
                        refusals.setdefault(declaration, refusal)
        return self._others_that_miss_the_same(refusals) | refusals

    def earlier_errors(self) -> str:
        """Return the errors of the refused declarations that device code turned out to need."""
        return "".join(
            dict.fromkeys(self._selection.refusals[declaration].error for declaration in self._needed_but_refused)
        )

    def advice(self, expressions: Set[str]) -> str:
        """Say what device code needs of what was skipped. `expressions` are the names in the name expressions."""
        outline = self._outline
        unclosed = (
            index for index, token in enumerate(outline.tokens) if token == b"{" and index not in outline.closers
        )
        if (brace := next(unclosed, None)) is not None:
            return f"{outline.unit.line_of(brace)} has a {{ that is never closed, so its host code cannot be skipped."
        notes = list(dict.fromkeys(self._notes(expressions)))[:_MOST_NOTES]
        if notes:
            return "\n".join([*notes, WAY_ROUND])
        skipped = dict.fromkeys(f"<{header.name}>" for header in self._outline.unit.headers if header.row)
        if skipped and self._missed_words:
            return f"These host headers were skipped, with all that they declare: {', '.join(skipped)}."
        return ""

    @functools.cached_property
    def _missed_words(self) -> set[bytes]:
        return set().union(*(_quoted_words(error) for error in self._errors if re.search(_UNDECLARED, error.message)))

    @functools.cached_property
    def _on_line(self) -> dict[Line, dict[Declaration, list[int]]]:
        """Return the tokens that were compiled on each line with an error, by their declarations."""
        owners = {
            index: declaration
            for declaration in self._selection.kept()
            for index in self._selection.visible(declaration)
        }
        found: dict[Line, dict[Declaration, list[int]]] = defaultdict(lambda: defaultdict(list))
        for line, indices in self._outline.unit.tokens_on(set(map(_line_of, self._errors))).items():
            for index in filter(owners.__contains__, indices):
                found[line][owners[index]].append(index)
        return found

    def _words_on(self, line: Line) -> set[bytes]:
        return set().union(*map(self._outline.words_in, self._on_line[line].values()))

    def _refusal_of(self, declaration: Declaration, error: Diagnostic) -> Refusal | None:
        selection = self._selection
        indices = self._on_line[_line_of(error)][declaration]
        host_name = next(selection.foreign.of_the_host_in(indices), None)
        # A host library declares more names than its row of the table knows.
        has_host_library = any(not row.of_the_system for row, _ in self._outline.unit.skipped_rows)
        may_be_from_there = (
            has_host_library
            and re.search(_UNDECLARED, error.message)
            and declaration not in selection.used.declarations
        )
        needs_host_code = bool(host_name or may_be_from_there or self._refused_among(self._outline.words_in(indices)))
        if not selection.can_do_without(declaration, needs_host_code=needs_host_code):
            return None
        cause = f"needs {host_name}" if host_name else f"does not compile: {error.message}"
        # The body is removed first. If the error is still there after that, it is in the rest.
        is_in_the_rest = not declaration.declaring or max(indices) < declaration.declaring.stop
        is_total = is_in_the_rest or selection.fates[declaration] is Fate.DECLARED
        missing = re.match(_MISSING_NAME, error.message)
        missing_name = "".join(missing.groups("")) if missing else ""
        return Refusal(cause, is_total, f"{_line_of(error)}: error: {error.message}\n", missing_name)

    def _others_that_miss_the_same(self, refusals: dict[Declaration, Refusal]) -> dict[Declaration, Refusal]:
        """Refuse the host declarations that have a name which NVRTC has found undefined in another.

        NVRTC reports an undefined function only once, and stops after 100 errors, so this saves many tries.
        """
        by_name = {}
        for refusal in refusals.values():
            if refusal.missing_name and refusal.missing_name.encode() not in self._outline.own_names:
                by_name[refusal.missing_name.encode()] = refusal._replace(is_total=True)
        found = {}
        at = self._outline.at
        for declaration in self._selection.kept() if by_name else ():
            if (
                self._selection.spaces[declaration] is Space.HOST
                and declaration.kind in (Kind.VARIABLE, Kind.FUNCTION)
                and not declaration.is_template
            ):
                indices = declaration.tokens if declaration.kind is Kind.VARIABLE else declaration.head
                for index in (index for index in indices if at(index) in by_name):
                    # A name that is being declared has a type before it.
                    if at(index - 1) in (b"(", b",", b"=", b"const", b"<") or index == declaration.tokens.start:
                        found[declaration] = by_name[at(index)]
        return found

    def _culprits(self, error: Diagnostic) -> list[Declaration]:
        """Return the declarations that the error may be in. NVRTC gives no column, and a line can hold many."""
        quoted = _quoted_words(error) - {b"std"}
        suspects = self._on_line[_line_of(error)]
        if "incomplete type" in error.message:
            # That type is the cause, and not the place.
            fates = self._selection.fates
            declared = {
                declaration
                for declaration in suspects
                if declaration.kind is Kind.TYPE and fates[declaration] is Fate.DECLARED
            }
            suspects = {
                declaration: indices for declaration, indices in suspects.items() if declaration not in declared
            }
        subject = error.message.partition(" ")[0].encode(errors="replace")
        counts = {
            declaration: len(quoted & self._outline.words_in(indices)) for declaration, indices in suspects.items()
        }
        most = max(counts.values(), default=0)
        naming = [declaration for declaration, count in counts.items() if count == most > 0]
        # A constructor has the name of its class, and is then the likelier place.
        owners = {declaration.owner for declaration in naming}
        naming = [declaration for declaration in naming if declaration not in owners]
        named = [declaration for declaration in suspects if subject in declaration.names]
        of_the_host = [
            declaration
            for declaration, indices in suspects.items()
            if any(self._selection.foreign.of_the_host_in(indices))
        ]
        if naming or named or of_the_host:
            return naming or named or of_the_host
        innermost = [
            declaration for declaration in suspects if not any(member in suspects for member in declaration.members)
        ]
        with_refused = [
            declaration
            for declaration in innermost
            if self._refused_among(self._outline.words_in(suspects[declaration]))
        ]
        is_clear = len(innermost) == 1 or all(
            self._selection.spaces[declaration] is Space.HOST for declaration in innermost
        )
        return with_refused or (innermost if is_clear else [])

    @functools.cached_property
    def _refused_by_name(self) -> dict[bytes, list[Declaration]]:
        refused = defaultdict(list)
        for declaration in self._selection.refusals:
            for name in set(declaration.names) - {b"operator"}:
                refused[name].append(declaration)
        return refused

    def _refused_among(self, words: Set[bytes]) -> list[Declaration]:
        return [
            declaration for word in sorted(words) for declaration in self._refused_by_name.get(word, ())[:_MOST_NOTES]
        ]

    @functools.cached_property
    def _needed_but_refused(self) -> list[Declaration]:
        words = set().union(*map(_quoted_words, self._errors), *map(self._words_on, list(self._on_line)))
        needed = self._refused_among(words)[:_MOST_NOTES]
        # The list grows as it is walked.
        for declaration in needed:
            behind = self._refused_among(self._outline.words_in(declaration.tokens))
            behind = [other for other in behind if other.owner is None and other not in needed]
            needed += list(dict.fromkeys(behind))[: _MOST_NOTES - len(needed)]
        return needed

    def _notes(self, expressions: Set[str]) -> Iterator[str]:
        selection = self._selection
        for line, suspects in self._on_line.items():
            for name in selection.foreign.of_the_host_in(index for indices in suspects.values() for index in indices):
                yield f"{line} needs {name}, which is a host header and was skipped."
        for macro in sorted(host_compiler.versions()):
            if macro.encode() in self._missed_words:
                yield f"{macro} is the version of the host compiler, which is not known. Pass -D{macro}=VERSION."
        for expression in sorted(expressions):
            if header := selection.foreign.header_of(expression):
                yield f"A name expression needs {expression}, from <{header}>, which is a host header and was skipped."
        for declaration in self._needed_but_refused:
            yield f"{self._outline.label(declaration)} was skipped, because it {selection.refusals[declaration].cause}."
        for declaration in self.host_variables_in_use():
            if declaration.scope or not self._missed_words.isdisjoint(declaration.names):
                yield f"{self._outline.label(declaration)} is a host variable. Mark it __device__ or constexpr."


def _line_of(error: Diagnostic) -> Line:
    return Line(error.file or "", error.line or 0)


def _quoted_words(error: Diagnostic) -> set[bytes]:
    quoted = " ".join(re.findall(r"""["']([^"']*)["']""", error.message))
    return set(re.findall(rb"\w+", quoted.encode(errors="replace")))


# Compiling a job without its host code. Each compile that fails shows what to do differently in the next.

_MOST_HAZARDS_SHOWN = 8
# For the alignment of a class that is only declared, NVRTC gives 1 and the warning with this number.
_INCOMPLETE_TYPE = "1273"


def first_attempt(job: Job, options: RunOptions, run_once: RunOnce) -> "SkippingAttempt":
    """Preprocess and parse the job's source, and return the attempt to compile its device code."""
    job = replace(job, settings=job.settings.without("skip_host_code"))
    reader = Reader(job, options, run_once)
    wanted = set(re.findall(rb"\w+", b" ".join(job.name_expressions)))
    device_is_default = job.settings.is_on("device_as_default_execution_space")

    def select(unit: Unit) -> Selection:
        outline = Outline(unit)
        spaces = spaces_of(outline, device_is_default=device_is_default)
        # A name expression can use the user's macros.
        return Selection(outline, spaces, unit.macros.reached_from(wanted), {}, is_relocatable=job.is_relocatable)

    return SkippingAttempt(_Preparation(reader, assumptions.select_under_all(reader, select)), options)


@dataclass(frozen=True)
class _Preparation:
    """Turns the declarations that were selected to stay into the job that compiles them.

    `learned` has the declarations for which earlier compiles reported errors, with the reason for leaving each out.
    """

    reader: Reader
    selection: Selection
    learned: Mapping[Declaration, Refusal] = field(default_factory=dict)

    @cached_property
    def expressions(self) -> set[str]:
        """Return the words of the name expressions, and their pairs such as ``at::Half``."""
        text = decode_log(b" ".join(self.reader.job.name_expressions))
        pairs = re.findall(r"(?=\b(\w+)\s*::\s*(\w+))", text)
        return {*map("::".join, pairs), *(decode_log(word) for word in self.selection.wanted)}

    @cached_property
    def rewriting(self) -> Rewriting:
        return Rewriting(self.selection, self.expressions)

    @cached_property
    def job(self) -> Job:
        job = self.reader.job.with_texts(self.rewriting.main_text, self.rewriting.header_texts)
        macros = (*job.settings.fields.get("define_macro", ()), *self.rewriting.macros)
        settings = job.settings.without("pre_include")
        settings = settings.with_fields(pre_include=self.rewriting.pre_includes, define_macro=macros)
        job = self.reader.with_search_path(replace(job, settings=settings, host_code_is_skipped=True))
        job = fallbacks.for_whole_file(job, self.rewriting.includes.names)
        if any(declaration.kind is Kind.TYPE for declaration in self.selection.refusals):
            job = job.with_options(diag_error=(*job.settings.fields.get("diag_error", ()), _INCOMPLETE_TYPE))
        # This spares the compile that would lead to the same fallback.
        if any(map(self.selection.is_host_function, self.selection.fates)):
            job = fallbacks.with_device_as_default(job)
        return job

    def corrected(self, blame: Blame, unresolved: list[str]) -> "_Preparation | None":
        """Return the preparation that answers the errors, or None if they are the user's to see."""
        selection = self.selection
        if overlooked := blame.overlooked():
            return self._selecting(selection.wanted | overlooked, self.learned, device_is_default=False)
        if refusals := blame.refusals():
            return self._selecting(selection.wanted, {**self.learned, **refusals}, device_is_default=False)
        lacks_marks = checks.calls_of_skipped_functions(selection, unresolved) or blame.host_variables_in_use()
        may_fall_back = fallbacks.with_device_as_default(self.reader.job) is not self.reader.job
        has_fallen_back = Space.BY_DEFAULT in selection.spaces.values()
        if lacks_marks and may_fall_back and not has_fallen_back and checks.was_written_for_nvrtc(selection):
            return self._selecting(selection.wanted, {}, device_is_default=True)
        return None

    def _selecting(
        self, wanted: Set[bytes], learned: Mapping[Declaration, Refusal], *, device_is_default: bool
    ) -> "_Preparation":
        old = self.selection
        spaces = spaces_of(old.outline, device_is_default=True) if device_is_default else old.spaces
        selection = Selection(old.outline, spaces, wanted, learned, is_relocatable=old.is_relocatable)
        return _Preparation(self.reader, selection, learned)


@dataclass(frozen=True)
class SkippingAttempt:
    """An attempt for the retry loop. `helpful_logs` are the logs of earlier failures that called for fallbacks."""

    preparation: _Preparation
    given_options: RunOptions
    helpful_logs: tuple[str, ...] = ()

    @cached_property
    def job(self) -> Job:
        job = self.preparation.job
        for log in self.helpful_logs:
            job = fallbacks.next_attempt(job, log) or job
        return job

    @cached_property
    def options(self) -> RunOptions:
        """Return the given options, with the length that the opening which a batch shares has in the new text."""
        shared = self.given_options.shared_opening
        lines = self.preparation.reader.job.sources[0].data.count(b"\n", 0, shared)
        cuts = cuts_of(self.job.sources[0].data) if shared else ()
        length = max((len(cut.prefix) for cut in cuts if cut.lines <= lines), default=0)
        return self.given_options._replace(shared_opening=length)

    def next_after(self, failure: NativeFailure) -> "SkippingAttempt":
        """Return the next attempt, or raise. This ends, because each attempt adds a fallback, a name or a refusal."""
        if fallbacks.next_attempt(self.job, failure.log) is not None:
            return replace(self, helpful_logs=(*self.helpful_logs, failure.log))
        selection = self.preparation.selection
        blame = Blame(selection, failure.log)
        unresolved = re.findall(checks.UNRESOLVED, failure.log)
        if corrected := self.preparation.corrected(blame, unresolved):
            return replace(self, preparation=corrected)
        calls = checks.calls_of_skipped_functions(selection, unresolved)
        failure.advice = "\n".join(filter(None, [calls, blame.advice(self.preparation.expressions)]))
        failure.log = blame.earlier_errors() + self._quiet(failure.log)
        raise failure

    def finish(self, result: Result) -> Result:
        """Return the result with its remarks. Raise if it may differ from nvcc's, or is of no use."""
        preparation = self.preparation
        selection = preparation.selection
        job = preparation.reader.job
        doubts = [*Hazards(selection).messages(), *rewriting.unsupported(selection, has_cpp20=job.has_cpp20)]
        if doubts:
            shown = "\n".join(list(dict.fromkeys(doubts))[:_MOST_HAZARDS_SHOWN])
            errors = "".join(dict.fromkeys(refusal.error for refusal in selection.refusals.values()))
            raise CompileError(
                f"'{job.name}' was not compiled, because the result could differ from nvcc's.\n{shown}\n{WAY_ROUND}",
                errors,
            )

        # The checks of every compile report an empty result.
        symbols = formats.read_image(result.code, job.target).symbols if len(result.code) > 1 else None
        if symbols is not None and checks.calls_of_skipped_functions(selection, symbols.undefined):
            raise checks.failure_for(symbols.undefined, selection)
        new_tokens = preparation.rewriting.new_tokens
        about_templates = [] if job.name_expressions else list(checks.about_templates(selection, new_tokens))
        if not job.name_expressions and (message := checks.lack_of_kernels(job, selection, symbols, about_templates)):
            raise CompileError(message, result.log)
        lines = [*checks.about_unfilled(selection, new_tokens)]
        if not job.settings.is_on("disable_warnings"):
            lines += about_templates
        log = self._quiet(result.log) + "".join(dict.fromkeys(lines))
        return result._replace(log=log, manifest=result.manifest and self._completed(result.manifest))

    def _quiet(self, log: str) -> str:
        return checks.without_noise(fallbacks.without_noise(self.job, log), self.preparation.selection)

    def _completed(self, manifest: Manifest) -> Manifest:
        """Return the manifest of the compile, with all that was read to prepare its text."""
        reader = self.preparation.reader
        unit = self.preparation.selection.outline.unit
        names = {file.alias: file.name for file in unit.source.files}
        files = {names.get(path, path): state for path, state in manifest.files.items()}
        return manifest._replace(files=files).merge(reader.manifest).merge(reader.headers.manifest(reader.files_read))
