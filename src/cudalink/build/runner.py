"""Deciding where a job runs on this machine: in this process, in a worker, or through a PCH."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from cudalink.backends.base import Job, Result, RunOptions
from cudalink.options.table import Effect
from cudalink.runners import here
from cudalink.runners.pool import Pool, pool_of_this_process

if TYPE_CHECKING:
    from cudalink.pch.automatic import PchRunner

# A risky link can hang where it does not crash. No sound link comes near this.
RISKY_JOB_SECONDS = 3600


class Runner(Protocol):
    """It may be used from several threads."""

    def run(self, job: Job, options: RunOptions) -> Result:
        """Raises `NativeFailure`, for the job's backend to explain."""

    def close(self) -> None:
        """End the work that is under way, and remove its files."""


class LocalRunner:
    """A job runs here, unless its backend calls it risky: then it goes to a worker that the process keeps for that."""

    def __init__(self, pool: Pool | None = None, pch: PchRunner | None = None) -> None:
        self._pool = pool
        self._pch = pch

    @staticmethod
    def with_own_workers() -> LocalRunner:
        """Each job goes to a worker that ends with this runner."""
        from cudalink.pch import automatic

        return LocalRunner(Pool(), automatic.for_batch())

    def run(self, job: Job, options: RunOptions) -> Result:
        if not job.settings.is_on("skip_host_code") or job.sources[0].kind != "c++":
            return self.run_as_it_is(job, options)
        from cudalink import skipping

        return skipping.run(job, options, self.run_as_it_is)

    def run_as_it_is(self, job: Job, options: RunOptions) -> Result:
        return job.backend.with_remarks(job, self._run(job, options))

    def _run(self, job: Job, options: RunOptions) -> Result:
        wants_pch = job.reads_headers and (options.keep_pch or options.shared_opening)
        if not (wants_pch or job.settings.having(Effect.USES_PCH)):
            return self._run_plainly(job, options)
        from cudalink.pch import automatic, named

        if job.settings.having(Effect.NAMES_PCH):
            return named.run(job, options)
        pch = self._pch or automatic.for_this_process()
        return pch.run(job, options, lambda plain: self._run_plainly(plain, options))

    def _run_plainly(self, job: Job, options: RunOptions) -> Result:
        if self._pool is not None:
            return self._pool.run(job, options)
        if not job.backend.is_risky(job):
            result = here.run(job, options)
            if not job.backend.distrusts(job, result):
                return result
        return pool_of_this_process().run(job, options._replace(timeout=options.timeout or RISKY_JOB_SECONDS))

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()
        if self._pch is not None:
            self._pch.close()
