"""Compiling the kernels of a file that also has host code. docs/architecture.md has the method."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from cudalink.backends.base import Job, NativeFailure, Result, RunOptions
from cudalink.nvcc import host_code
from cudalink.nvcc.attempts import Attempt, PlainAttempt

if TYPE_CHECKING:
    from cudalink.skipping.attempts import Skipping


def first_attempt(job: Job, options: RunOptions, run_once: Callable[[Job, RunOptions], Result]) -> Attempt:
    """Return the attempt to compile the job as it is, or else without its host code."""
    job = replace(job, settings=job.settings.without("skip_host_code"))
    skipping = _start(job) if _seems_to_have_host_code(job) else None
    if skipping is not None and skipping.is_certainly_needed():
        return skipping.attempt(options)
    return _AsItIs(PlainAttempt(job, options), job, skipping)


class _AsItIs(NamedTuple):
    plain: PlainAttempt
    original: Job
    skipping: Skipping | None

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
            skipping = self.skipping or _start(self.original)
            if not skipping.may_mend(failure.log):
                raise
        return skipping.attempt(self.options)

    def finish(self, result: Result) -> Result:
        return self.plain.finish(result)


def _seems_to_have_host_code(job: Job) -> bool:
    text = job.sources[0].data
    return (b"main" in text or b"<<<" in text) and host_code.in_text(job) is not None


def _start(job: Job) -> Skipping:
    # A source that compiles as it is does not wait for this import.
    from cudalink.skipping.attempts import Skipping

    return Skipping(job)
