"""Compiling a job as it is, or else without its host code. Each try that fails shows what more has to go."""

import re
from dataclasses import replace

from cudalink.backends.base import Job, NativeFailure, Result, RunOptions, WorkerLost
from cudalink.backends.nvrtc import fallbacks, host_code
from cudalink.formats.source import Source
from cudalink.formats.text import decode_log
from cudalink.pch.opening import cuts_of
from cudalink.skipping import Compile, blame, reading
from cudalink.skipping.declarations import Declaration
from cudalink.skipping.findings import Findings
from cudalink.skipping.headers import File, Headers
from cudalink.skipping.includes import Includes
from cudalink.skipping.outline import Outline
from cudalink.skipping.reading import Place
from cudalink.skipping.rewriting import TRAP, Rewriting
from cudalink.skipping.selection import Refusal, Selection
from cudalink.sources import standard

_MOST_TRIES = 40


class Skipping:
    """`job` is the latest that was compiled, or the first that will be."""

    def __init__(self, original: Job) -> None:
        self._original = original
        self._main = File(original.sources[0].name, original.sources[0].data)
        self._headers = Headers(original)
        self._known_branches: dict[Place, bool] = {}
        expressions = b" ".join(original.name_expressions)
        self._asked = set(re.findall(rb"\w+", expressions))
        self._expressions = set(re.findall(r"(?=\b(\w+::\w+))", decode_log(expressions)))
        self._expressions.update(map(decode_log, self._asked))
        self._read()

    def _read(self) -> None:
        unit = reading.read(self._original, self._main, self._headers, self._known_branches)
        self._outline = Outline(
            unit, device_is_default=self._original.settings.is_on("device_as_default_execution_space")
        )
        self._refusals: dict[Declaration, Refusal] = {}
        self._select()

    def _select(self) -> None:
        settings = self._original.settings
        self._selection = Selection(
            self._outline,
            self._asked,
            self._refusals,
            is_relocatable=self._original.lto or settings.is_on("relocatable_device_code"),
        )
        includes = Includes(self._outline, self._selection, self._expressions)
        self._rewriting = Rewriting(self._outline, self._selection, includes)
        self.job = self._job_with(includes)

    def _job_with(self, includes: Includes) -> Job:
        unit = self._outline.unit
        texts = {file.alias: text for file, text in self._rewriting.texts().items()}
        main, *in_memory = self._original.sources
        main = main._replace(data=texts.pop(main.name))
        pre_includes = tuple(filter(None, map(includes.replacement, unit.pre_includes)))
        texts = {source.name: source.data for source in in_memory} | texts | includes.stand_ins
        settings = self._original.settings.without("pre_include")
        macros = (*settings.fields.get("define_macro", ()), *reading.macros_of_the_system(settings))
        settings = settings.with_fields(pre_include=pre_includes, define_macro=macros)
        sources = (main, *(Source(name, "header", text) for name, text in texts.items()))
        job = replace(self._original, settings=settings, sources=sources)
        # These two spare the tries that would lead to the same fallbacks.
        if any(standard.has(header.name) for header in unit.headers if not header.is_found):
            job = fallbacks.with_standard_headers(job)
        if any(map(self._selection.is_host_function, self._selection.fates)):
            job = fallbacks.with_device_as_default(job)
        return job

    def is_certainly_needed(self) -> bool:
        """Whether there is a main function or a launch that no condition can hide."""
        functions = filter(self._selection.is_host_function, self._outline.everything)
        signs = (index for function in functions for index in self._outline.signs_of_host_code(function))
        return not self._outline.unit.conditional.issuperset(signs)

    def may_mend(self, log: str) -> bool:
        """Whether host code may be what the source failed for. If not, those errors are the ones to see."""
        outline = self._outline
        if any(header.row for header in outline.unit.headers) or host_code.reported(self._original, log):
            return True
        errors = blame.errors_in(log)
        if "forwards to" in log:
            return True
        if not errors or errors[0].message.startswith("expected"):
            return False
        unused = (one for one in outline.everything if one.name not in self._selection.used)
        skipped = (index for one in unused for index in one.tokens if not self._rewriting.tokens[index])
        return any(blame.line_of(errors[0]) in outline.lines_of(index) for index in skipped)

    def compile(self, options: RunOptions, compile_job: Compile) -> Result:
        for tries_left in reversed(range(_MOST_TRIES)):
            try:
                result = compile_job(self.job, options._replace(shared_opening=self._moved(options.shared_opening)))
            except WorkerLost:
                raise
            except NativeFailure as failure:
                if not (tries_left and self._learn_from(failure.log)):
                    self._explain(failure)
                    raise
            else:
                break
        if result.manifest is not None:
            result = result._replace(manifest=self._headers.added_to(result.manifest))
        return self._findings().checked(result)

    def _moved(self, opening: int) -> int:
        """Where the opening that a batch shares ends in the new text."""
        lines = self._main.data.count(b"\n", 0, opening)
        cuts = cuts_of(self.job.sources[0].data) if opening else ()
        return max((len(cut.prefix) for cut in cuts if cut.lines <= lines), default=0)

    def _learn_from(self, log: str) -> bool:
        """Returns whether there is now another text to try."""
        sprung = {blame.line_of(error) for error in blame.errors_in(log) if TRAP in error.message}
        for branch, read_instead in self._outline.unit.dead_branches.items():
            if branch.file.line_at(branch.start) in sprung:
                self._known_branches[branch] = True
                if read_instead is not None:
                    self._known_branches.setdefault(read_instead, False)
                self._read()
                return True
        found = blame.Blame(self._outline, self._selection, log)
        if overlooked := found.overlooked():
            self._asked |= overlooked
        elif refusals := found.refusals():
            self._refusals |= refusals
        else:
            return False
        self._select()
        return True

    def _findings(self) -> Findings:
        return Findings(self._original, self._outline, self._selection, self._rewriting)

    def _explain(self, failure: NativeFailure) -> None:
        found = blame.Blame(self._outline, self._selection, failure.log)
        findings = self._findings()
        calls = findings.calls_of_host_functions(re.findall(r"Unresolved extern function '(\w+)'", failure.log))
        lacks = "".join(dict.fromkeys(findings.about_lacks())).rstrip()
        failure.advice = "\n".join(filter(None, [calls, found.advice(self._expressions), lacks]))
        failure.log = found.earlier_errors() + findings.without_noise(failure.log)
