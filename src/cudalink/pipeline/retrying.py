"""The one loop that compiles a source again after a failure. No backend, worker or PCH retries by itself."""

from dataclasses import replace
from typing import NamedTuple

from cudalink.backends import nvrtc
from cudalink.backends.base import Job, NativeFailure, Result, RunOptions, TimedOut, WorkerLost
from cudalink.nvcc.fallbacks import Attempt, PlainAttempt, RunOnce


def first_attempt(job: Job, options: RunOptions, run_once: RunOnce) -> Attempt:
    """Return the attempt that a compile of C++ starts with. Skipping host code may need `run_once` to prepare it."""
    if not job.settings.is_on("skip_host_code"):
        return _AroundQuirks.of(PlainAttempt(job, options))
    from cudalink import skipping

    return _AroundQuirks.of(skipping.first_attempt(job, options, run_once))


def run(attempt: Attempt, run_once: RunOnce) -> Result:
    """Run one attempt after another until one succeeds. The last attempt raises if none does."""
    run_once = _sharing_one_timeout(run_once)
    while True:
        try:
            return attempt.finish(run_once(attempt.job, attempt.options))
        except WorkerLost:
            raise
        except NativeFailure as failure:
            attempt = attempt.next_after(failure)


def _sharing_one_timeout(run_once: RunOnce) -> RunOnce:
    """Return a function like `run_once`, which gives each attempt only the time that the failed attempts have left."""
    spent = 0.0

    def run_in_the_time_left(job: Job, options: RunOptions) -> Result:
        nonlocal spent
        timeout = options.timeout
        if timeout is None:
            return run_once(job, options)
        try:
            if spent < timeout:
                return run_once(job, options._replace(timeout=timeout - spent))
        except TimedOut:
            if not spent:
                raise
        except NativeFailure as failure:
            spent += failure.seconds
            raise
        raise TimedOut.because(f"its attempts gave no result in {timeout:g} seconds, and it was stopped")

    return run_in_the_time_left


class _AroundQuirks(NamedTuple):
    """An attempt that is repeated if what cudalink added to it spoiled the log, so that `inner` sees the real errors.

    `guarded_failure` is a failure that the guard of `source_end` caused. The job then runs only to get a better log.
    """

    inner: Attempt
    job: Job
    options: RunOptions
    guarded_failure: NativeFailure | None = None

    @staticmethod
    def of(inner: Attempt) -> "_AroundQuirks":
        return _AroundQuirks(inner, inner.job, inner.options)

    def next_after(self, failure: NativeFailure) -> Attempt:
        if failure.may_be_due_to_tracing:
            return self._replace(options=self.options._replace(may_trace=False))
        if self.job.name_expressions and nvrtc.was_stopped_by_guard(failure.log):
            return self._replace(job=replace(self.job, name_expressions=()), guarded_failure=failure)
        return _AroundQuirks.of(self.inner.next_after(failure))

    def finish(self, result: Result) -> Result:
        if self.guarded_failure is not None:
            raise self.guarded_failure
        return self.inner.finish(result)
