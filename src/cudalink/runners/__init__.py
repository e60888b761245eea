"""Where a job runs: here, in a worker process, or on an executor. The caller's process is left as it was found.

A cache hit runs no job, so each of those places is imported when it is first used.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, Self

from cudalink.backends.base import Handle, Job, Result
from cudalink.options.table import Effect

if TYPE_CHECKING:
    from cudalink.runners.precompiled import BatchPlaces

# A risky link can hang where it does not crash. No sound link comes near this.
RISKY_JOB_SECONDS = 3600


class Executor(Protocol):
    """All that is used of a `concurrent.futures.Executor`."""

    def submit(self, function: Callable[..., Any], /, *arguments: Any) -> Any: ...


class _Elsewhere(Protocol):
    def run(self, job: Job, timeout: float | None) -> Result: ...
    def close(self) -> None: ...


class Runner:
    """Decides where each job runs. It may be used from several threads.

    By default a job runs here, unless its backend calls it risky: then it goes to a worker that the process keeps for
    that. With `workers`, each job goes to a worker of this runner's own, and with `executor`, to that.
    A source with heavy includes may go to a bare worker instead, which has a PCH for them.
    A worker is killed after `timeout` seconds. Where no worker can start, the job runs here after all.
    """

    def __init__(self, *, workers: bool = False, executor: Executor | None = None, timeout: float | None = None):
        self._timeout = timeout
        self._elsewhere: _Elsewhere | None = None
        self._has_executor = executor is not None
        self._batch: BatchPlaces | None = None
        if executor is not None:
            from cudalink.runners.executor import OnExecutor

            self._elsewhere = OnExecutor(executor)
        elif workers:
            from cudalink.runners import pool, precompiled

            self._elsewhere = pool.Pool()
            self._batch = precompiled.BatchPlaces()

    def expect(self, job: Job) -> None:
        """Say that the job, with `keep_pch`, is about to be run."""
        if job.reads_headers and self._elsewhere is None:
            from cudalink.runners import precompiled

            precompiled.prepare(job)

    def run(self, job: Job) -> Result:
        """Raises `NativeFailure`, for the job's backend to explain."""
        from cudalink.runners import here
        from cudalink.toolchain import numbers

        # The driver's cache keeps no reports, and other programs under a decimal comma leave wrong numbers in it.
        if (
            job.settings.having(Effect.REPORTS)
            or numbers.has_decimal_comma()
            or job.backend.distrusts_driver_cache(job)
        ):
            job = job._replace(afresh=True)
        if job.settings.having(Effect.NAMES_PCH):
            return here.run(job)
        if job.reads_headers and (job.keep_pch or self._batch) and not self._has_executor:
            from cudalink.runners import precompiled

            if result := precompiled.run(job, self._batch, self._timeout):
                return result
        if self._elsewhere is not None:
            return self._elsewhere.run(job, self._timeout)
        if not job.backend.is_risky(job):
            result = here.run(job)
            if not job.backend.distrusts(job, result):
                return result
        from cudalink.runners.pool import pool_of_this_process

        return pool_of_this_process().run(job, self._timeout or RISKY_JOB_SECONDS)

    def open_handle(self, job: Job) -> Handle:
        """A native handle that holds the job's sources. It is of use in this process only."""
        from cudalink.runners import here

        return here.open_handle(job)

    def close(self) -> None:
        """End this runner's workers, busy or not, and remove their files."""
        if self._elsewhere is not None:
            self._elsewhere.close()
        if self._batch is not None:
            self._batch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
