"""nvJitLink: the linker that needs no GPU, and does LTO."""

from __future__ import annotations

from cudalink.arch import Release, dotted
from cudalink.backends.base import Backend, Handle, Identity, Job, NativeFailure, Result, RunOptions
from cudalink.errors import CUDAError, ToolchainError, catchable_as
from cudalink.options.linker import nvjitlink_flags
from cudalink.options.settings import Flag
from cudalink.toolchain import libraries
from cudalink.typing import CompilerBackendType

_LTOIR_OUTPUT_SINCE = (13, 3)
# 13.3 has the functions, but they fail in its first build.
LTOIR_OUTPUT_WORKS = (13, 4)


class NvJitLink(Backend):
    kind = CompilerBackendType.NVJITLINK
    failure_harms_process = True

    def __init__(self, release: Release) -> None:
        self.release = release

    def identity(self) -> Identity:
        return Identity.of_library("nvJitLink")

    def describe(self) -> str:
        return f"nvJitLink {dotted(self.release)} ({libraries.require('nvJitLink')})"

    def check(self, job: Job) -> None:
        job.settings.check_extra_flags()
        if job.settings.is_on("incremental"):
            self._require(job.settings.row("incremental").since, "The option incremental")
        if job.target == "ltoir" and self.release < _LTOIR_OUTPUT_SINCE:
            self._require(LTOIR_OUTPUT_WORKS, "LTO-IR output")

    def _require(self, needed: Release, what: str) -> None:
        if self.release < needed:
            from cudalink.backends import remedies

            raise ToolchainError(
                f"{what} needs nvJitLink {dotted(needed)} or newer, but this is {self.describe()}. "
                f"{remedies.upgrade('nvJitLink', self.release, needed)}"
            )

    def flags(self, job: Job) -> list[Flag]:
        return nvjitlink_flags(job.settings, job.arch, self.release, lto=job.lto, ptx=job.target == "ptx")

    def is_risky(self, job: Job) -> bool:
        from cudalink.backends.nvjitlink import risks

        return risks.is_risky(job, self.release)

    def needs_new_thread(self, job: Job) -> bool:
        from cudalink.backends.nvjitlink import risks

        return risks.needs_new_thread(job)

    def distrusts(self, job: Job, result: Result) -> bool:
        from cudalink.backends.nvjitlink import risks

        return risks.shows_damage(job, result)

    def run(self, job: Job, options: RunOptions) -> Result:
        from cudalink.backends.nvjitlink import api

        return api.run(job, options, self.release)

    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        from cudalink.backends.explain import links

        error = links.explain(failure, job, self.release, self.describe())
        return catchable_as(error, "cuda.bindings.nvjitlink:nvJitLinkError")

    def open(self, job: Job) -> Handle:
        from cudalink.backends.nvjitlink import api

        link = api.Link(self.release, job.arguments, job.sources)
        return Handle(link.handle.value, link.close)
