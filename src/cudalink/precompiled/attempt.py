"""One compile through a PCH: finding one or making one, and telling whether the outcome equals a plain compile's."""

from __future__ import annotations

import hashlib
import os
import pathlib
import re
import time
from typing import Any

from cudalink.backends.base import Job, NativeFailure, Result
from cudalink.backends.explain import diagnostics
from cudalink.backends.nvrtc import api, fallbacks, host_code, traced
from cudalink.includes import standard
from cudalink.includes.manifest import FILE, Manifest
from cudalink.precompiled import macros
from cudalink.precompiled.opening import Cut, Estimate
from cudalink.precompiled.store import PchStore, Record
from cudalink.scratch.folders import lock_at
from cudalink.toolchain.directory import working_directory

# NVRTC warns about the #line that follows the end of the PCH, although it does no harm there.
_QUIETLY = ("--pch-messages=false", "--diag-suppress=20283")
_ABOUT_THE_PCH = r"\bPCH\b|(?i:precompiled header|out of memory|internal error)|end_of_pch"
_MARKER = standard.path_of("cudalink/end_of_pch.h")
_TRY_AGAIN_EVERY = 16
# Waiting for another's PCH pays only if it is nearly done.
_NEARLY_DONE_AFTER, _LONGEST_WAIT = 1.5, 1.5


class Unusable(Exception):
    """The source has to be compiled plainly. The text says why."""


class Mismatch(Unusable):
    """NVRTC would not take the PCH at this path."""


def key_of(job: Job, cut: Cut, process: str) -> str:
    """What a PCH depends on, apart from macros and files. `process` is equal for processes that can share one."""
    main, *headers = job.sources
    flags = [flag.text for flag in job.flags if flag.field != "define_macro"]
    directory = working_directory() if job.backend.records_directory(job) else ""
    builds = job.backend.identity().builds
    parts = (
        process,
        builds,
        flags,
        job.settings.flagless_values(),
        directory,
        os.path.dirname(main.name),
        headers,
        cut.prefix,
    )
    return hashlib.sha256(repr(parts).encode("utf-8", "backslashreplace")).hexdigest()[:32]


def _inside_pch(manifest: Manifest | None) -> Manifest | None:
    """The part that was read before the marker. The PCH may still have asked whether a later file exists."""
    if manifest is None or _MARKER not in manifest.files:
        return None
    paths = list(manifest.files)
    end = paths.index(_MARKER)
    files = {path: manifest.files[path] for path in paths[:end]}
    return manifest._replace(files=files, searched=manifest.searched | dict.fromkeys(paths[end + 1 :], FILE))


class Attempt:
    """`job` gains the fallbacks that its headers turn out to need.

    `made` is the path of the PCH that it made, and `story` says what became of that.
    """

    def __init__(self, job: Job, store: PchStore, process: str, compile_job: traced.Compile) -> None:
        self.job = job
        self._store = store
        self._process = process
        self._compile = compile_job
        self.made: str | None = None
        self.story = "made no PCH"

    def reuse(self, cuts: list[Cut]) -> Result | NativeFailure | None:
        """None if there is no PCH for the job."""
        for cut in reversed(cuts):
            key = key_of(self.job, cut, self._process)
            for record in self._store.records(key):
                if not self._fits(record):
                    continue
                if record.manifest.first_change() is None:
                    outcome = self._use(cut, record)
                    self._store.note_use(key, record)
                    return outcome
                self._store.discard(record.path)
        return None

    def _fits(self, record: Record) -> bool:
        if record.creator not in (None, self.job.sources[0].name):
            return False
        if not macros.unmovable(self.job).isdisjoint(record.hidden):
            return False
        return macros.visible(self.job, record.hidden) == record.visible

    def _use(self, cut: Cut, record: Record) -> Result | NativeFailure:
        for log in record.logs:
            self._help(log)
        try:
            outcome = self._run(cut, record.hidden, f"--use-pch={record.path}", record.manifest.probes)
        except Mismatch:
            self._store.discard(record.path)
            raise Mismatch(record.path) from None
        self._check_log(outcome.log)
        if isinstance(outcome, Result) and outcome.manifest is not None:
            return outcome._replace(manifest=record.manifest.merge(outcome.manifest))
        return outcome

    def make(self, cuts: list[Cut], estimate: Estimate) -> Result | NativeFailure:
        """Make the PCH in the course of the compile, unless somebody else is making it."""
        cut = estimate.best_cut(cuts)
        key = key_of(self.job, cut, self._process)
        self._store.open()
        lock = lock_at(self._store.lock_path(key))
        if not self._take(lock):
            raise Unusable("another compile is making it")
        try:
            if outcome := self.reuse(cuts):
                self.story = "reused a PCH"
                return outcome
            misses = self._store.note_miss(key)
            # Where each PCH is out of date before it is used, they are made less and less often.
            if misses.bit_count() > 1 and misses % _TRY_AGAIN_EVERY:
                raise Unusable("the last ones were never used")
            return self._make(key, cut, estimate)
        finally:
            lock.release()

    def _take(self, lock: Any) -> bool:
        try:
            is_nearly_done = time.time() - os.path.getmtime(lock.lock_file) > _NEARLY_DONE_AFTER
        except OSError:
            is_nearly_done = False
        try:
            lock.acquire(timeout=_LONGEST_WAIT * is_nearly_done, poll_interval=0.02)
        except (TimeoutError, NotImplementedError):
            return False
        return True

    def _make(self, key: str, cut: Cut, estimate: Estimate) -> Result | NativeFailure:
        earlier = list(self._store.records(key))
        known = {name for record in earlier for name in record.hidden}
        names = (known | macros.movable(self.job)) - macros.unmovable(self.job)
        hidden = macros.hideable(self.job, names, [cut.prefix, *estimate.texts_before(cut)])
        logs: list[str] = []
        path = self._store.new_path(key)
        try:
            while True:
                outcome = self._run(cut, hidden, f"--create-pch={path}")
                if hidden and (
                    macros.TRAP in outcome.log or not self._are_unnamed(hidden, _inside_pch(outcome.manifest))
                ):
                    hidden = []
                elif os.path.exists(path):
                    break
                elif isinstance(outcome, Result):
                    raise Unusable("NVRTC made none, perhaps because the includes end inside a declaration")
                else:
                    logs.append(self._errors_before(cut, outcome.log))
                    self._help(logs[-1])
                pathlib.Path(path).unlink(missing_ok=True)
            if manifest := _inside_pch(outcome.manifest):
                self._keep(path, cut, Record(hidden, [], None, logs, manifest), outcome.log, earlier)
        finally:
            pathlib.Path(path).unlink(missing_ok=True)
        self._check_log(outcome.log)
        if outcome.manifest is not None:
            outcome.manifest.files.pop(_MARKER, None)
        return outcome

    def _are_unnamed(self, hidden: list[str], manifest: Manifest | None) -> bool:
        """The estimate can miss headers, so the files that were really read are searched too."""
        if manifest is None:
            return True
        texts = [pathlib.Path(path).read_bytes() for path in manifest.files]
        texts += [header.data for header in self.job.sources[1:]]
        return macros.not_named_in(texts, set(hidden)) == set(hidden)

    def _keep(self, path: str, cut: Cut, record: Record, log: str, earlier: list[Record]) -> None:
        manifest = record.manifest
        # A warning from inside a PCH is not repeated when the PCH is used.
        if manifest.why_uncacheable or self._has_warnings_before(cut, fallbacks.without_noise(log)):
            self.story = f"kept no PCH: {manifest.why_uncacheable or 'its headers give warnings'}"
            return
        record = record._replace(visible=macros.visible(self.job, record.hidden))
        # A definition in a user's header puts the name of the PCH's creator into internal symbols.
        if len(self.job.sources) > 1 or not all(api.is_toolkit_header(file, self.job) for file in manifest.files):
            record = record._replace(creator=self.job.sources[0].name)
        for other in earlier:
            if (other.visible, other.creator) == (record.visible, record.creator):
                self._store.discard(other.path)
        try:
            self._store.add(path, record)
        except OSError as error:
            self.story = f"kept no PCH: {error}"
            return
        self.story = "made a PCH"
        self.made = path.removesuffix(".part") + ".pch"

    def _help(self, log: str) -> None:
        # The errors that tell host code from plain functions are not in this log.
        helped = None if host_code.in_text(self.job) else fallbacks.next_attempt(self.job, log)
        if helped is None:
            raise Unusable("the headers do not compile")
        self.job = helped

    def _run(
        self, cut: Cut, hidden: list[str], flag: str, probes: frozenset[bytes] = frozenset()
    ) -> Result | NativeFailure:
        is_use = flag.startswith("--use-pch")
        marker = None if is_use else _MARKER

        def compile_job(job: Job, more_flags: tuple[str, ...]) -> Result | NativeFailure:
            return self._compile(macros.around_pch(job, cut, hidden, marker), (*more_flags, flag, *_QUIETLY))

        outcome = traced.attempt(self.job._replace(watch=True), compile_job, probes, trusts_listing=is_use)
        if re.search(_ABOUT_THE_PCH, outcome.log):
            raise Mismatch(outcome.log.strip().partition("\n")[0])
        return outcome

    def _check_log(self, log: str) -> None:
        """Such a warning says where the first definition is, and a hidden macro's has moved."""
        if "redefinition of macro" in fallbacks.without_noise(log):
            raise Unusable("a macro is defined again")
        if macros.TRAP in log:
            raise Unusable("a hidden macro was expanded")

    def _is_after(self, cut: Cut, file: str | None, line: int | None) -> bool:
        return file == self._name_after(cut) and (line or 0) > cut.lines

    def _name_after(self, cut: Cut) -> str:
        return os.fsdecode(cut.file[2:-1]) or self.job.sources[0].name

    def _errors_before(self, cut: Cut, log: str) -> str:
        found = diagnostics.blocks(log)
        return "".join(text for about, text in found if about.line and not self._is_after(cut, about.file, about.line))

    def _has_warnings_before(self, cut: Cut, log: str) -> bool:
        """One in a template counts only if the rest of the source did not instantiate it."""
        for about, text in diagnostics.blocks(log):
            if about.line is None or about.severity in ("error", "note") or text.startswith("ptxas"):
                continue
            if not self._is_after(cut, about.file, about.line) and f" of {self._name_after(cut)}" not in text:
                return True
        return False
