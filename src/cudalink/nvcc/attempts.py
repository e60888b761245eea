"""One try at compiling a source, and the choice of the next try. The loop itself is in `cudalink.build.retrying`."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from cudalink.backends.base import Job, NativeFailure, Result, RunOptions
from cudalink.nvcc import fallbacks, remarks

RunOnce = Callable[[Job, RunOptions], Result]
"""Runs a job exactly as it is. Raises `NativeFailure`."""


class Attempt(Protocol):
    """A job to run, which knows what to try next if it fails."""

    @property
    def job(self) -> Job:
        """Return the job to run."""

    @property
    def options(self) -> RunOptions:
        """Return how to run the job."""

    def next_after(self, failure: NativeFailure) -> "Attempt":
        """Return the attempt that answers this failure of the job. Raise if nothing is left to try."""

    def finish(self, result: Result) -> Result:
        """Turn the result of the job into the result that the user gets."""


class PlainAttempt(NamedTuple):
    """An attempt to compile the whole source, which answers a failure with the fallbacks that its log calls for."""

    job: Job
    options: RunOptions

    def next_after(self, failure: NativeFailure) -> "PlainAttempt":
        helped = fallbacks.next_attempt(self.job, failure.log)
        if helped is None:
            failure.log = fallbacks.without_noise(self.job, failure.log)
            raise failure
        return self._replace(job=helped)

    def finish(self, result: Result) -> Result:
        quiet = result._replace(log=fallbacks.without_noise(self.job, result.log))
        return remarks.added_to(quiet, self.job)
