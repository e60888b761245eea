"""Compiling a job without its host code. Each compile that fails shows what to do differently in the next."""

import re
from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

from cudalink import formats
from cudalink.backends.base import Job, NativeFailure, Result, RunOptions
from cudalink.errors import CompileError
from cudalink.formats.text import decode_log
from cudalink.includes.manifest import Manifest
from cudalink.nvcc import fallbacks
from cudalink.nvcc.advice import WAY_ROUND
from cudalink.nvcc.attempts import RunOnce
from cudalink.pch.opening import cuts_of
from cudalink.skipping import assumptions, attributes, checks, remarks, variables
from cudalink.skipping.blame import Blame
from cudalink.skipping.declarations import Declaration, Kind
from cudalink.skipping.hazards import Hazards
from cudalink.skipping.outline import Outline
from cudalink.skipping.reading import Reader
from cudalink.skipping.rewriting import Rewriting
from cudalink.skipping.selection import Refusal, Selection
from cudalink.skipping.spaces import Space, spaces_of
from cudalink.skipping.unit import Unit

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
        doubts = [*Hazards(selection).messages(), *attributes.unsupported(selection, has_cpp20=job.has_cpp20)]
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
        about_templates = [] if job.name_expressions else list(remarks.about_templates(selection, new_tokens))
        if not job.name_expressions and (message := checks.lack_of_kernels(job, selection, symbols, about_templates)):
            raise CompileError(message, result.log)
        lines = [*variables.about_unfilled(selection, new_tokens)]
        if not job.settings.is_on("disable_warnings"):
            lines += about_templates
        log = self._quiet(result.log) + "".join(dict.fromkeys(lines))
        return result._replace(log=log, manifest=result.manifest and self._completed(result.manifest))

    def _quiet(self, log: str) -> str:
        return remarks.without_noise(fallbacks.without_noise(self.job, log), self.preparation.selection)

    def _completed(self, manifest: Manifest) -> Manifest:
        """Return the manifest of the compile, with all that was read to prepare its text."""
        reader = self.preparation.reader
        unit = self.preparation.selection.outline.unit
        names = {file.alias: file.name for file in unit.source.files}
        files = {names.get(path, path): state for path, state in manifest.files.items()}
        return manifest._replace(files=files).merge(reader.manifest).merge(reader.headers.manifest(reader.files_read))
