"""The entry point of skipping host code, and the corrections that follow a failed compile.

cudalink does not understand C++ well enough to predict every declaration that NVRTC will reject. So it compiles its
best guess and learns from the errors. The pipeline's retry loop runs a `SkippingAttempt`, whose job comes from a
`_Preparation`. After a failure, `_ErrorAnalysis` traces the errors to declarations, and the next attempt has a
preparation that leaves those declarations out, or that restores a declaration which turned out to be needed.
"""

from __future__ import annotations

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
from cudalink.nvcc.advice import HOW_TO_USE_NVCC
from cudalink.nvcc.fallbacks import RunOnce
from cudalink.pch.opening import cuts_of
from cudalink.skipping import assumptions, checks
from cudalink.skipping.files import FileLine
from cudalink.skipping.hazards import HazardFinder, layout_differences
from cudalink.skipping.outline import ExecutionSpace, Outline, spaces_of
from cudalink.skipping.parsing import Declaration, DeclarationKind
from cudalink.skipping.preprocessing import Preprocessor, TranslationUnit
from cudalink.skipping.rewriting import RewrittenSource
from cudalink.skipping.selection import Fate, Refusal, Selection

_MOST_NOTES = 8
# These errors never lead to the removal of the declaration that they point at.
_NOT_ITS_OWN_FAULT = "^static assertion failed|was referenced but not defined"
# NVRTC's errors about a name that it does not know. The first pattern captures the name, and the second is broader.
_MISSING_NAME = r'identifier "(\w+)" is undefined|(\w+) is not a template'
_UNDECLARED = "undefined|has no member|must be a class|is not a template"

_MOST_HAZARDS_SHOWN = 8
# For the alignment of a class that is only declared, NVRTC gives 1 and the warning with this number. The warning is
# made an error whenever a class is refused.
_INCOMPLETE_TYPE = "1273"


def first_attempt(job: Job, options: RunOptions, run_once: RunOnce) -> SkippingAttempt:
    """Preprocess and parse the job's source, and return the first attempt to compile its device code.

    Args:
        job: The compile, with the source as the user wrote it.
        options: How to run the compile. The runs of the preprocessor share its timeout.
        run_once: Runs NVRTC once. It is used here only to preprocess.

    Raises:
        CompileError: Device code depends on a condition that only nvcc can decide.
        NativeFailure: The preprocessor reported an error.
    """
    job = replace(job, settings=job.settings.without("skip_host_code"))
    preprocessor = Preprocessor(job, options, run_once)
    wanted = set(re.findall(rb"\w+", b" ".join(job.name_expressions)))
    device_is_default = job.settings.is_on("device_as_default_execution_space")

    def select(unit: TranslationUnit) -> Selection:
        outline = Outline(unit)
        spaces = spaces_of(outline, device_is_default=device_is_default)
        # A name expression can use the user's macros.
        return Selection(outline, spaces, unit.macros.reached_from(wanted), {}, is_relocatable=job.is_relocatable)

    return SkippingAttempt(_Preparation(preprocessor, assumptions.select_device_code(preprocessor, select)), options)


@dataclass(frozen=True)
class SkippingAttempt:
    """One attempt to compile a source without its host code, for the pipeline's retry loop.

    Attributes:
        preparation: What stays of the source, and the job that compiles it.
        given_options: The options for running the original job.
        helpful_logs: The logs of earlier failures that called for a fallback, such as adding a standard header. Each
            new preparation makes a new job, so the fallbacks are applied again from these logs.
    """

    preparation: _Preparation
    given_options: RunOptions
    helpful_logs: tuple[str, ...] = ()

    @cached_property
    def job(self) -> Job:
        """Return the job to run: the rewritten source, with the fallbacks that earlier failures called for."""
        job = self.preparation.job
        for log in self.helpful_logs:
            job = fallbacks.apply_fallbacks(job, log) or job
        return job

    @cached_property
    def options(self) -> RunOptions:
        """Return the given options, with `shared_opening` measured in the rewritten source.

        `shared_opening` is the number of leading bytes that other jobs of a batch have too, and that can be
        precompiled. Rewriting keeps the lines but can change their lengths, so the opening is found again by its number
        of lines.
        """
        shared = self.given_options.shared_opening
        lines = self.preparation.preprocessor.job.sources[0].data.count(b"\n", 0, shared)
        cuts = cuts_of(self.job.sources[0].data) if shared else ()
        length = max((len(cut.prefix) for cut in cuts if cut.lines <= lines), default=0)
        return self.given_options._replace(shared_opening=length)

    def next_after(self, failure: NativeFailure) -> SkippingAttempt:
        """Return the attempt to make after this failure, or raise the failure with advice if nothing is left to try.

        The retries end, because each attempt adds a fallback, a wanted name or a refusal.
        """
        if fallbacks.apply_fallbacks(self.job, failure.log) is not None:
            return replace(self, helpful_logs=(*self.helpful_logs, failure.log))
        selection = self.preparation.selection
        analysis = _ErrorAnalysis(selection, failure.log)
        unresolved = re.findall(checks.UNRESOLVED, failure.log)
        if corrected := self.preparation.corrected(analysis, unresolved):
            return replace(self, preparation=corrected)
        calls = checks.describe_skipped_calls(selection, unresolved)
        failure.advice = "\n".join(filter(None, [calls, analysis.advice(self.preparation.expressions)]))
        failure.log = analysis.earlier_errors() + self._without_noise(failure.log)
        raise failure

    def finish(self, result: Result) -> Result:
        """Check the result of a successful compile, and return it with remarks in its log and with a full manifest.

        Raises:
            CompileError: The result could differ from nvcc's, or has no kernel.
            NativeFailure: Device code calls a function whose body was skipped. `next_after` may correct that.
        """
        selection = self.preparation.selection
        job = self.preparation.preprocessor.job
        self._raise_for_hazards()

        # An empty result has no symbols to read. The checks that follow every compile report it.
        symbols = formats.read_image(result.code, job.target).symbols if len(result.code) > 1 else None
        if symbols is not None and checks.describe_skipped_calls(selection, symbols.undefined):
            raise checks.unresolved_call_failure(selection, symbols.undefined)

        new_tokens = self.preparation.rewritten.new_tokens
        template_remarks: list[str] = []
        if not job.name_expressions:
            template_remarks = list(checks.template_remarks(selection, new_tokens))
            if message := checks.describe_missing_kernels(job, selection, symbols, template_remarks):
                raise CompileError(message, result.log)

        remarks = list(checks.unfilled_variable_remarks(selection, new_tokens))
        if not job.settings.is_on("disable_warnings"):
            remarks += template_remarks
        log = self._without_noise(result.log) + "".join(dict.fromkeys(remarks))
        return result._replace(log=log, manifest=result.manifest and self.complete_manifest(result.manifest))

    def _raise_for_hazards(self) -> None:
        """Raise if the code that NVRTC has accepted could differ from the code that nvcc makes."""
        selection = self.preparation.selection
        job = self.preparation.preprocessor.job
        hazards = [*HazardFinder(selection).messages(), *layout_differences(selection, has_cpp20=job.has_cpp20)]
        if not hazards:
            return
        shown = "\n".join(list(dict.fromkeys(hazards))[:_MOST_HAZARDS_SHOWN])
        errors = "".join(dict.fromkeys(refusal.error for refusal in selection.refusals.values()))
        raise CompileError(
            f"'{job.name}' was not compiled, because the result could differ from nvcc's.\n{shown}\n{HOW_TO_USE_NVCC}",
            errors,
        )

    def _without_noise(self, log: str) -> str:
        """Return the log without the warnings that only the fallbacks and the skipping caused."""
        return checks.without_unused_warnings(fallbacks.without_noise(self.job, log), self.preparation.selection)

    def complete_manifest(self, manifest: Manifest) -> Manifest:
        """Return the compile's manifest, extended with every file that was read to prepare its text.

        The cache uses the manifest to detect edits. NVRTC got the user's headers from memory, rewritten, so its own
        manifest does not describe them as they are on disk.
        """
        preprocessor = self.preparation.preprocessor
        unit = self.preparation.selection.outline.unit
        names = {file.alias: file.name for file in unit.source.files}
        files = {names.get(path, path): state for path, state in manifest.files.items()}
        return (
            manifest._replace(files=files)
            .merge(preprocessor.manifest)
            .merge(preprocessor.headers.manifest(preprocessor.files_read))
        )


@dataclass(frozen=True)
class _Preparation:
    """Turns a selection of declarations into the job that compiles them.

    Attributes:
        preprocessor: Holds the original job, and knows which files were read.
        selection: The declarations that stay.
        learned: The declarations in which earlier compiles found errors, with the reason for leaving each out.
    """

    preprocessor: Preprocessor
    selection: Selection
    learned: Mapping[Declaration, Refusal] = field(default_factory=dict)

    @cached_property
    def expressions(self) -> set[str]:
        """Return the words of the name expressions, and their qualified pairs such as ``at::Half``."""
        text = decode_log(b" ".join(self.preprocessor.job.name_expressions))
        pairs = re.findall(r"(?=\b(\w+)\s*::\s*(\w+))", text)
        return {*map("::".join, pairs), *(decode_log(word) for word in self.selection.wanted)}

    @cached_property
    def rewritten(self) -> RewrittenSource:
        return RewrittenSource(self.selection, self.expressions)

    @cached_property
    def job(self) -> Job:
        """Return the original job with the rewritten texts, and with the options that those texts need."""
        job = self.preprocessor.job.with_texts(self.rewritten.main_text, self.rewritten.header_texts)
        macros = (*job.settings.fields.get("define_macro", ()), *self.rewritten.macros)
        settings = job.settings.without("pre_include")
        settings = settings.with_fields(pre_include=self.rewritten.pre_includes, define_macro=macros)
        job = replace(job, settings=settings, host_code_is_skipped=True, fallbacks=("host code skipped",))
        job = self.preprocessor.with_search_path(job)
        job = fallbacks.for_whole_file(job, self.rewritten.includes.names)
        if any(declaration.kind is DeclarationKind.TYPE for declaration in self.selection.refusals):
            job = job.with_options(diag_error=(*job.settings.fields.get("diag_error", ()), _INCOMPLETE_TYPE))
        # NVRTC rejects a host function even as a declaration, so those that stay are compiled as device functions.
        # Applying the fallback now saves the failed compile that would lead to it.
        if any(map(self.selection.is_host_function, self.selection.fates)):
            job = fallbacks.with_device_as_default(job)
        return job

    def corrected(self, analysis: _ErrorAnalysis, unresolved: list[str]) -> _Preparation | None:
        """Return a preparation that should avoid the errors, or None if the user has to see them.

        `unresolved` has the symbols of the functions that device code calls and that have no body.
        """
        selection = self.selection
        if overlooked := analysis.overlooked_names():
            return self._reselect(selection.wanted | overlooked, self.learned, device_is_default=False)
        if refusals := analysis.refusals():
            return self._reselect(selection.wanted, {**self.learned, **refusals}, device_is_default=False)
        # A source with no sign of host code may simply have left out its __device__ marks.
        lacks_marks = checks.describe_skipped_calls(selection, unresolved) or analysis.host_variables_in_use()
        may_fall_back = fallbacks.with_device_as_default(self.preprocessor.job) is not self.preprocessor.job
        has_fallen_back = ExecutionSpace.BY_DEFAULT in selection.spaces.values()
        if lacks_marks and may_fall_back and not has_fallen_back and checks.was_written_for_nvrtc(selection):
            return self._reselect(selection.wanted, {}, device_is_default=True)
        return None

    def _reselect(
        self, wanted: Set[bytes], learned: Mapping[Declaration, Refusal], *, device_is_default: bool
    ) -> _Preparation:
        """Return the preparation for a new selection from the same declarations."""
        old = self.selection
        spaces = spaces_of(old.outline, device_is_default=True) if device_is_default else old.spaces
        selection = Selection(old.outline, spaces, wanted, learned, is_relocatable=old.is_relocatable)
        return _Preparation(self.preprocessor, selection, learned)


class _ErrorAnalysis:
    """Traces the errors in the log of a failed compile to the declarations of its selection."""

    def __init__(self, selection: Selection, log: str) -> None:
        self._outline = selection.outline
        self._selection = selection
        self._log = log
        self._errors = diagnostics.errors_in(log)

    def overlooked_names(self) -> set[bytes]:
        """Return the names that were removed as unused, and that NVRTC reports as undeclared.

        This happens when a library's macro builds the name with ``##``, so that no token spells it.
        """
        return {word for word in self._undeclared_words if word in self._outline.by_name} - self._selection.kept_words

    def host_variables_in_use(self) -> list[Declaration]:
        """Return the removed host variables that an error names, or that the line of an error uses."""
        selection = self._selection
        words = self._undeclared_words.union(*(self._words_on(_line_of(error)) for error in self._errors))
        variables = []
        for word in sorted(words):
            for declaration in self._outline.by_name.get(word, ()):
                is_global = declaration.kind is DeclarationKind.VARIABLE and declaration.owner is None
                if is_global and declaration not in selection.fates and declaration not in selection.refusals:
                    variables.append(declaration)
        return variables

    def refusals(self) -> dict[Declaration, Refusal]:
        """Return a refusal for each declaration that does not compile, and that device code may not need."""
        refusals: dict[Declaration, Refusal] = {}
        # An error in an instance of a template may be the fault of the code that asked for the instance.
        in_instances = re.findall(r"(?m)^(\S.*)\n(?: .*\n)*? +detected during", self._log)
        passed_over = set(diagnostics.parse_log("\n".join(in_instances)))
        for error in self._errors:
            if error not in passed_over and not re.search(_NOT_ITS_OWN_FAULT, error.message):
                for declaration in self._culprits(error):
                    if refusal := self._refusal_of(declaration, error):
                        refusals.setdefault(declaration, refusal)
        return self._other_users_of_missing_names(refusals) | refusals

    def earlier_errors(self) -> str:
        """Return the errors that earlier compiles gave for refused declarations that device code turned out to need."""
        return "".join(
            dict.fromkeys(self._selection.refusals[declaration].error for declaration in self._needed_but_refused)
        )

    def advice(self, expressions: Set[str]) -> str:
        """Return the advice for the user: which skipped code the device code needs. It may be empty.

        `expressions` has the names in the name expressions.
        """
        outline = self._outline
        unclosed = (
            index for index, token in enumerate(outline.tokens) if token == b"{" and index not in outline.closers
        )
        if (brace := next(unclosed, None)) is not None:
            return f"{outline.unit.line_of(brace)} has a {{ that is never closed, so its host code cannot be skipped."
        notes = list(dict.fromkeys(self._notes(expressions)))[:_MOST_NOTES]
        if notes:
            return "\n".join([*notes, HOW_TO_USE_NVCC])
        skipped = dict.fromkeys(f"<{header.name}>" for header in self._outline.unit.headers if header.host_group)
        if skipped and self._undeclared_words:
            return f"These host headers were skipped, with all that they declare: {', '.join(skipped)}."
        return ""

    @cached_property
    def _undeclared_words(self) -> set[bytes]:
        """Return the words that are quoted in the errors about undeclared names."""
        return set().union(*(_quoted_words(error) for error in self._errors if re.search(_UNDECLARED, error.message)))

    @cached_property
    def _tokens_on_error_lines(self) -> dict[FileLine, dict[Declaration, list[int]]]:
        """Return the indices of the compiled tokens on each line that has an error, grouped by declaration."""
        owners = {
            index: declaration
            for declaration in self._selection.kept()
            for index in self._selection.tokens_that_stay(declaration)
        }
        found: dict[FileLine, dict[Declaration, list[int]]] = defaultdict(lambda: defaultdict(list))
        for line, indices in self._outline.unit.tokens_on(set(map(_line_of, self._errors))).items():
            for index in filter(owners.__contains__, indices):
                found[line][owners[index]].append(index)
        return found

    def _words_on(self, line: FileLine) -> set[bytes]:
        return set().union(*map(self._outline.words_in, self._tokens_on_error_lines[line].values()))

    def _refusal_of(self, declaration: Declaration, error: Diagnostic) -> Refusal | None:
        """Return the refusal for a declaration that has this error, or None if the declaration must stay."""
        selection = self._selection
        indices = self._tokens_on_error_lines[_line_of(error)][declaration]
        skipped_name = next(selection.foreign.skipped_names_in(indices), None)
        # A host library declares more names than the table of host headers lists for it.
        has_host_library = any(not host_group.comes_with_system for host_group, _ in self._outline.unit.skipped_groups)
        may_be_from_there = (
            has_host_library
            and re.search(_UNDECLARED, error.message)
            and declaration not in selection.used.declarations
        )
        needs_host_code = bool(
            skipped_name or may_be_from_there or self._refused_among(self._outline.words_in(indices))
        )
        if not selection.can_do_without(declaration, needs_host_code=needs_host_code):
            return None
        cause = f"needs {skipped_name}" if skipped_name else f"does not compile: {error.message}"
        # Only the body is removed at first. If the error is still there after that, the whole declaration is removed.
        is_outside_the_body = not declaration.forward_declaration or max(indices) < declaration.forward_declaration.stop
        is_total = is_outside_the_body or selection.fates[declaration] is Fate.DECLARED
        missing = re.match(_MISSING_NAME, error.message)
        missing_name = "".join(missing.groups("")) if missing else ""
        return Refusal(cause, is_total, f"{_line_of(error)}: error: {error.message}\n", missing_name)

    def _other_users_of_missing_names(self, refusals: dict[Declaration, Refusal]) -> dict[Declaration, Refusal]:
        """Return refusals for the other host declarations that use a name which NVRTC has found undefined.

        NVRTC reports an undefined function only once, and stops after 100 errors, so this saves many compiles.
        """
        by_name = {}
        for refusal in refusals.values():
            if refusal.missing_name and refusal.missing_name.encode() not in self._outline.own_names:
                by_name[refusal.missing_name.encode()] = refusal._replace(is_total=True)
        if not by_name:
            return {}
        found = {}
        at = self._outline.at
        for declaration in self._selection.kept():
            if (
                self._selection.spaces[declaration] is ExecutionSpace.HOST
                and declaration.kind in (DeclarationKind.VARIABLE, DeclarationKind.FUNCTION)
                and not declaration.is_template
            ):
                indices = declaration.tokens if declaration.kind is DeclarationKind.VARIABLE else declaration.head
                for index in (index for index in indices if at(index) in by_name):
                    # After any other token, the name may follow a type and be declared here, not used.
                    if at(index - 1) in (b"(", b",", b"=", b"const", b"<") or index == declaration.tokens.start:
                        found[declaration] = by_name[at(index)]
        return found

    def _culprits(self, error: Diagnostic) -> list[Declaration]:
        """Return the declarations that the error may be in.

        NVRTC gives no column, and a line can hold many declarations. So these clues are tried in order:

        1. The declarations with the most words that the message quotes.
        2. The declarations whose name starts the message.
        3. The declarations that use a name from a skipped header.
        4. The innermost declarations that use a refused declaration.
        5. All the innermost declarations, if there is only one or if all are host code.
        """
        selection = self._selection
        suspects = dict(self._tokens_on_error_lines[_line_of(error)])
        if "incomplete type" in error.message:
            # The class that has lost its body is the cause of this error, but the error is in the code that uses it.
            for suspect in list(suspects):
                if suspect.kind is DeclarationKind.TYPE and selection.fates[suspect] is Fate.DECLARED:
                    del suspects[suspect]
        words = {suspect: self._outline.words_in(indices) for suspect, indices in suspects.items()}

        quoted = _quoted_words(error) - {b"std"}
        counts = {suspect: len(quoted & words[suspect]) for suspect in suspects}
        if most := max(counts.values(), default=0):
            best = [suspect for suspect in suspects if counts[suspect] == most]
            # A constructor has the name of its class, and is then the likelier place.
            owners = {suspect.owner for suspect in best}
            return [suspect for suspect in best if suspect not in owners]

        subject = error.message.partition(" ")[0].encode(errors="replace")
        if found := [suspect for suspect in suspects if subject in suspect.names]:
            return found
        if found := [suspect for suspect in suspects if any(selection.foreign.skipped_names_in(suspects[suspect]))]:
            return found

        innermost = [suspect for suspect in suspects if not any(member in suspects for member in suspect.members)]
        if found := [suspect for suspect in innermost if self._refused_among(words[suspect])]:
            return found
        if len(innermost) == 1 or all(selection.spaces[suspect] is ExecutionSpace.HOST for suspect in innermost):
            return innermost
        return []

    @cached_property
    def _refused_by_name(self) -> dict[bytes, list[Declaration]]:
        refused = defaultdict(list)
        for declaration in self._selection.refusals:
            for name in set(declaration.names) - {b"operator"}:
                refused[name].append(declaration)
        return refused

    def _refused_among(self, words: Set[bytes]) -> list[Declaration]:
        """Return the refused declarations that these words name."""
        return [
            declaration for word in sorted(words) for declaration in self._refused_by_name.get(word, ())[:_MOST_NOTES]
        ]

    @cached_property
    def _needed_but_refused(self) -> list[Declaration]:
        """Return the refused declarations that the errors involve, and the refused declarations that those use."""
        words = set().union(*map(_quoted_words, self._errors), *map(self._words_on, list(self._tokens_on_error_lines)))
        needed = self._refused_among(words)[:_MOST_NOTES]
        # The list grows during the loop, so that a chain of refusals is followed to its cause.
        for declaration in needed:
            causes = self._refused_among(self._outline.words_in(declaration.tokens))
            causes = [other for other in causes if other.owner is None and other not in needed]
            needed += list(dict.fromkeys(causes))[: _MOST_NOTES - len(needed)]
        return needed

    def _notes(self, expressions: Set[str]) -> Iterator[str]:
        """Yield a sentence for each skipped thing that may explain an error."""
        selection = self._selection
        for line, suspects in self._tokens_on_error_lines.items():
            for name in selection.foreign.skipped_names_in(index for indices in suspects.values() for index in indices):
                yield f"{line} needs {name}, which is a host header and was skipped."
        for macro in sorted(host_compiler.version_macros()):
            if macro.encode() in self._undeclared_words:
                yield f"{macro} is the version of the host compiler, which is not known. Pass -D{macro}=VERSION."
        for expression in sorted(expressions):
            if header := selection.foreign.header_of(expression):
                yield f"A name expression needs {expression}, from <{header}>, which is a host header and was skipped."
        for declaration in self._needed_but_refused:
            yield f"{self._outline.label(declaration)} was skipped, because it {selection.refusals[declaration].cause}."
        for declaration in self.host_variables_in_use():
            if declaration.scope or not self._undeclared_words.isdisjoint(declaration.names):
                yield f"{self._outline.label(declaration)} is a host variable. Mark it __device__ or constexpr."


def _line_of(error: Diagnostic) -> FileLine:
    return FileLine(error.file or "", error.line or 0)


def _quoted_words(error: Diagnostic) -> set[bytes]:
    quoted = " ".join(re.findall(r"""["']([^"']*)["']""", error.message))
    return set(re.findall(rb"\w+", quoted.encode(errors="replace")))
