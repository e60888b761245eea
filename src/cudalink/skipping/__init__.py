"""Compiling the kernels of a file that also has host code. docs/architecture.md has the method."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from cudalink.backends.base import Job, NativeFailure, Result, RunOptions, WorkerLost

if TYPE_CHECKING:
    from cudalink.skipping.attempts import Skipping

Compile = Callable[[Job, RunOptions], Result]


def run(job: Job, options: RunOptions, compile_job: Compile) -> Result:
    """Compile the job as it is, or else without its host code. Raises `NativeFailure`."""
    skipping = _start(job) if re.search(rb"\bmain\s*\(|<<<", job.sources[0].data) else None
    if skipping is None or not skipping.is_certainly_needed():
        try:
            return compile_job(replace(job, settings=job.settings.without("skip_host_code")), options)
        except WorkerLost:
            raise
        except NativeFailure as failure:
            skipping = skipping or _start(job)
            if not skipping.may_mend(failure.log):
                raise
    return skipping.compile(options, compile_job)


def _start(job: Job) -> Skipping:
    # A source that compiles as it is does not wait for this import.
    from cudalink.skipping.attempts import Skipping

    return Skipping(job)
