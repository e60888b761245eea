"""Deciding where a job runs on this machine: in this process, in a worker, or through a PCH."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from cudalink.backends.base import Job, Result, RunOptions
from cudalink.options.table import Effect
from cudalink.pipeline import dynamic_shared_users
from cudalink.runners import here
from cudalink.runners.pool import Pool, pool_of_this_process
from cudalink.typing import CompilerBackendType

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
        if job.backend.kind is not CompilerBackendType.NVRTC:
            return dynamic_shared_users.added_to(self.run_once(job, options), job, options, self.run_once)
        # A link does not wait for these imports.
        from cudalink.pipeline import describing, retrying

        attempt = describing.around(retrying.first_attempt(job, options, self.run_once), self.run)
        wants_pch = attempt.job.reads_headers and (attempt.options.keep_pch or attempt.options.shared_opening)
        if not (wants_pch or job.settings.having(Effect.USES_PCH)):
            return retrying.run(attempt, self.run_once)
        from cudalink.pch import automatic

        if job.settings.having(Effect.NAMES_PCH):
            return retrying.run(attempt, automatic.run)
        choice = (self._pch or automatic.for_this_process()).choose(attempt.job, attempt.options)
        if choice.has_pch:
            with choice.trying_pch():
                return choice.finish(retrying.run(attempt, choice.run_once))
        # If a PCH has failed, the later attempts answered what it reported. So the loop starts from the first again.
        return choice.finish(retrying.run(attempt, lambda job, how: self.run_once(choice.plain_job(job), how)))

    def run_once(self, job: Job, options: RunOptions) -> Result:
        """Run the job exactly as it is: with no PCH, and with no retry after a failure."""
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
