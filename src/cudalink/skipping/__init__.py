"""Compiling the kernels of a file that also has host code. docs/architecture.md has the method."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from cudalink.backends.base import Job, NativeFailure, Result, RunOptions, WorkerLost
from cudalink.nvcc import host_code

if TYPE_CHECKING:
    from cudalink.skipping.attempts import Skipping


def run(job: Job, options: RunOptions, compile_job: Callable[[Job, RunOptions], Result]) -> Result:
    """Compile the job as it is, or else without its host code.

    Raises `NativeFailure`, or `CompileError` for a result that is of no use.
    """
    job = replace(job, settings=job.settings.without("skip_host_code"))
    skipping = _start(job) if _seems_to_have_host_code(job) else None
    if skipping is None or not skipping.is_certainly_needed():
        try:
            return compile_job(job, options)
        except WorkerLost:
            raise
        except NativeFailure as failure:
            skipping = skipping or _start(job)
            if not skipping.may_mend(failure.log):
                raise
    return skipping.compile(options, compile_job)


def _seems_to_have_host_code(job: Job) -> bool:
    text = job.sources[0].data
    return (b"main" in text or b"<<<" in text) and host_code.in_text(job) is not None


def _start(job: Job) -> Skipping:
    # A source that compiles as it is does not wait for this import.
    from cudalink.skipping.attempts import Skipping

    return Skipping(job)
