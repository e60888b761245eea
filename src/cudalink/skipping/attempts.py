"""Compiling a job without its host code. Each try that fails shows what to do otherwise in the next."""

import re
from dataclasses import replace
from typing import NamedTuple

from cudalink import formats
from cudalink.backends.base import Job, NativeFailure, Result, RunOptions
from cudalink.errors import CompileError
from cudalink.formats.source import Source
from cudalink.formats.text import decode_log
from cudalink.nvcc import fallbacks, host_code, standard
from cudalink.nvcc.attempts import Attempt, PlainAttempt
from cudalink.pch.opening import cuts_of
from cudalink.skipping import checks, reading, remarks
from cudalink.skipping.blame import Blame
from cudalink.skipping.declarations import Declaration
from cudalink.skipping.headers import Headers
from cudalink.skipping.includes import Includes
from cudalink.skipping.noise import without_noise
from cudalink.skipping.outline import Outline
from cudalink.skipping.places import File
from cudalink.skipping.rewriting import Rewriting
from cudalink.skipping.selection import Refusal, Selection
from cudalink.skipping.spaces import spaces_of


class Skipping:
    """`job` is the latest that was compiled, or the first that will be."""

    def __init__(self, original: Job) -> None:
        self._original = original
        self._is_relocatable = original.lto or original.settings.is_on("relocatable_device_code")
        self._main = File(original.sources[0].name, original.sources[0].data)
        self._headers = Headers(original)
        self._corrections = reading.Corrections()
        expressions = b" ".join(original.name_expressions)
        self._wanted = set(re.findall(rb"\w+", expressions))
        self._expressions = set(re.findall(r"(?=\b(\w+::\w+))", decode_log(expressions)))
        self._expressions.update(map(decode_log, self._wanted))
        self._read()

    def _read(self) -> None:
        self._outline = Outline(reading.read(self._original, self._main, self._headers, self._corrections))
        device_is_default = self._original.settings.is_on("device_as_default_execution_space")
        self._spaces = spaces_of(self._outline, device_is_default=device_is_default)
        self._refusals: dict[Declaration, Refusal] = {}
        self._select()

    def _select(self) -> None:
        self._selection = Selection(
            self._outline, self._spaces, self._wanted, self._refusals, is_relocatable=self._is_relocatable
        )
        includes = Includes(self._selection, self._expressions)
        self._rewriting = Rewriting(self._selection, includes)
        self.job = self._job_with(includes)

    def _job_with(self, includes: Includes) -> Job:
        unit = self._outline.unit
        texts = self._rewriting.texts()
        main, *in_memory = self._original.sources
        main = main._replace(data=texts.pop(self._main))
        headers = {source.name: source.data for source in in_memory}
        headers |= {file.alias: text for file, text in texts.items()} | includes.stand_ins
        sources = (main, *(Source(name, "header", text) for name, text in headers.items()))

        settings = self._original.settings.without("pre_include")
        pre_includes = tuple(filter(None, map(includes.replacement, unit.pre_includes)))
        of_the_system = reading.macros_of_the_system(settings, self._corrections)
        mentioned = [macro for macro in of_the_system if any(macro.encode() in file.data for file in unit.files)]
        macros = (*settings.fields.get("define_macro", ()), *mentioned)
        settings = settings.with_fields(pre_include=pre_includes, define_macro=macros)
        job = replace(self._original, settings=settings, sources=sources, host_code_is_skipped=True)

        if includes.implied or any(standard.has(header.name) for header in unit.headers if not header.is_found):
            job = fallbacks.with_standard_headers(job, *includes.implied)
        # This spares the try that would lead to the same fallback.
        if any(map(self._selection.is_host_function, self._selection.fates)):
            job = fallbacks.with_device_as_default(job)
        return job

    def is_certainly_needed(self) -> bool:
        """Whether there is a main function, or a host function with a launch, that no condition can hide."""
        outline = self._outline
        for function in filter(self._selection.is_host_function, outline.everything):
            body = function.tokens[len(function.head) :]
            signs = [index for index in body if outline.at(index) == b"<<<" and outline.at(index - 1) != b"operator"]
            if function.name == b"main" and function.owner is None and not function.scope:
                signs.append(function.tokens.start)
            if not outline.unit.conditional.issuperset(signs):
                return True
        return False

    def may_mend(self, log: str) -> bool:
        """Whether host code may be what the source failed for. If not, those errors are the ones to see."""
        if any(header.row for header in self._outline.unit.headers) or host_code.reported(self._original, log):
            return True
        return self.is_certainly_needed() or Blame(self._selection, log).is_on_host_code()

    def attempt(self, options: RunOptions) -> Attempt:
        """The attempts end, because each reads another branch, wants another name or refuses more."""
        shifted = options._replace(shared_opening=self._opening(options.shared_opening))
        return _Skipped(self, PlainAttempt(self.job, shifted), options)

    def _opening(self, original_length: int) -> int:
        """How long the opening that a batch shares is in the new text."""
        lines = self._main.data.count(b"\n", 0, original_length)
        cuts = cuts_of(self.job.sources[0].data) if original_length else ()
        return max((len(cut.prefix) for cut in cuts if cut.lines <= lines), default=0)

    def _learn_from(self, log: str) -> bool:
        """Returns whether there is now another text to try."""
        blame = Blame(self._selection, log)
        if branch := blame.branch_taken():
            self._corrections.note_taken(branch)
            self._read()
        elif self._corrections.has_system_macros and 'source file "features.h"' in log:
            self._corrections.has_system_macros = False
            self._read()
        elif overlooked := blame.overlooked():
            self._wanted |= overlooked
            self._select()
        elif refusals := blame.refusals():
            self._refusals |= refusals
            self._select()
        else:
            return False
        return True

    def _explain(self, failure: NativeFailure) -> None:
        blame = Blame(self._selection, failure.log)
        unresolved = re.findall(r"Unresolved extern function '(\w+)'", failure.log)
        calls = checks.calls_of_skipped_functions(self._selection, unresolved)
        tests = "".join(dict.fromkeys(remarks.about_tests(self._rewriting.chains.doubtful))).rstrip()
        failure.advice = "\n".join(filter(None, [calls, blame.advice(self._expressions), tests]))
        failure.log = blame.earlier_errors() + without_noise(failure.log, self._selection)

    def _checked(self, result: Result) -> Result:
        """The result with its remarks. Raises if it is of no use."""
        job = self._original
        # The checks of every compile tell of an empty result.
        symbols = formats.read_image(result.code, job.target).symbols if len(result.code) > 1 else None
        if symbols is not None and (calls := checks.calls_of_skipped_functions(self._selection, symbols.undefined)):
            raise CompileError(f"Compiling '{job.name}' failed.\n{calls}", result.log)
        lines = [*remarks.about_refusals(self._selection), *remarks.about_tests(self._rewriting.chains.doubtful)]
        if not job.name_expressions:
            about_templates = list(remarks.about_templates(self._selection, self._rewriting.new_tokens))
            if message := checks.lack_of_kernels(job, self._selection, symbols, about_templates):
                raise CompileError(message, result.log)
            lines += about_templates
        if job.settings.is_on("disable_warnings"):
            lines = []
        return result._replace(log=without_noise(result.log, self._selection) + "".join(dict.fromkeys(lines)))


class _Skipped(NamedTuple):
    skipping: Skipping
    plain: PlainAttempt
    asked: RunOptions

    @property
    def job(self) -> Job:
        return self.plain.job

    @property
    def options(self) -> RunOptions:
        return self.plain.options

    def next_after(self, failure: NativeFailure) -> Attempt:
        try:
            return self._replace(plain=self.plain.next_after(failure))
        except NativeFailure:
            if not self.skipping._learn_from(failure.log):
                self.skipping._explain(failure)
                raise
        return self.skipping.attempt(self.asked)

    def finish(self, result: Result) -> Result:
        result = self.plain.finish(result)
        manifest = result.manifest and self.skipping._headers.added_to(result.manifest)
        return self.skipping._checked(result._replace(manifest=manifest))
