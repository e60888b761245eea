"""A job on its way to another process."""

from __future__ import annotations

from typing import NamedTuple

from cudalink.backends.base import Identity, Job, RunOptions
from cudalink.errors import ToolchainError
from cudalink.toolchain.directory import working_directory


class Task(NamedTuple):
    """A job, with the library and the working directory that the caller would have run it with."""

    job: Job
    options: RunOptions
    identity: Identity
    directory: str

    @staticmethod
    def of(job: Job, options: RunOptions) -> Task:
        return Task(job, options, job.backend.identity(), working_directory())

    def check_this_process(self) -> None:
        """Refuse to run where the result would not be the caller's own."""
        job = self.job
        identity = job.backend.identity()
        if identity.builds != self.identity.builds:
            raise ToolchainError(
                f"The worker for '{job.name}' has another toolchain than the caller: its {job.backend.kind} is "
                f"{identity.library or 'another driver'} (build {identity.builds[0]}), and the caller's is "
                f"{self.identity.library or 'its driver'} (build {self.identity.builds[0]}). "
                "Install the same version on both."
            )
        directory = working_directory()
        if job.backend.records_directory(job) and directory != self.directory:
            raise ToolchainError(
                f"The worker for '{job.name}' runs in '{directory}' and the caller in '{self.directory}'. "
                "LTO-IR and debug information record that folder: start the workers in it."
            )
