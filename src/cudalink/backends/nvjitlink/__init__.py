"""nvJitLink: the linker that needs no GPU, and does LTO.

Two rejections damage its process for good (seen from 12.4 to 13.5). After a cubin is rejected, a lock stays held, and
every other thread that links waits for ever. After a PTX version is rejected, later links accept undefined symbols in
silence. An unknown architecture, or an input of unknown layout, can also crash it. So the links that it may reject are
risky, and the runner keeps them out of the caller's process.
"""

from cudalink import formats
from cudalink.arch import NEWEST_KNOWN, Release, dotted, known_to
from cudalink.backends import remedies
from cudalink.backends.base import Backend, Handle, Identity, Job, NativeFailure, Result, RunOptions
from cudalink.backends.explain import links
from cudalink.errors import CUDAError, ToolchainError, catchable_as
from cudalink.formats.image import Damaged, is_supplied_by_driver
from cudalink.formats.source import Part, parts_of
from cudalink.options.linker import nvjitlink_flags
from cudalink.options.settings import Flag
from cudalink.toolchain import libraries
from cudalink.typing import CompilerBackendType

_LTOIR_OUTPUT_SINCE = (13, 3)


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
            self._require(links.LTOIR_OUTPUT_WORKS, "LTO-IR output")

    def _require(self, needed: Release, what: str) -> None:
        if self.release < needed:
            raise ToolchainError(
                f"{what} needs nvJitLink {dotted(needed)} or newer, but this is {self.describe()}. "
                f"{remedies.upgrade('nvJitLink', self.release, needed)}"
            )

    def flags(self, job: Job) -> list[Flag]:
        return nvjitlink_flags(job.settings, job.arch, self.release, lto=job.lto, ptx=job.target == "ptx")

    def supported_archs(self) -> list[int] | None:
        """Look the architectures up in cudalink's tables, as nvJitLink cannot list them. A newer release gives None."""
        return known_to(self.release) if self.release <= NEWEST_KNOWN else None

    def is_risky(self, job: Job) -> bool:
        from cudalink.backends.nvjitlink import api

        if api.stuck_thread is not None or api.would_misread_numbers(job) or not job.arch.is_known_to(self.release):
            return True
        return any(self._may_reject(part, job) for part in parts_of(job.sources))

    def _may_reject(self, part: Part, job: Job) -> bool:
        if part.source.kind == "ltoir":
            return False
        image = part.unit.pick(job.arch, lto=False)
        if image is None:
            return True
        if image.kind == "ltoir":
            return False
        with formats.blaming(part.label):
            return image.needs is None or image.needs > self.release or image.is_irregular()

    def needs_new_thread(self, job: Job) -> bool:
        """After an LTO link, a mismatched prototype or variable in plain code, linked on that thread, is a segfault.

        A thread that holds nvJitLink's lock has to be used all the same.
        """
        from cudalink.backends.nvjitlink import api

        has_plain_code = any(source.kind != "ltoir" for source in job.sources)
        return has_plain_code and hasattr(api.this_thread, "has_run_lto") and api.stuck_thread is None

    def distrusts(self, job: Job, result: Result) -> bool:
        """A finished cubin with an undefined symbol is the sign of a process that someone else has damaged."""
        if job.target != "cubin" or job.settings.is_on("incremental"):
            return False
        try:
            symbols = formats.read_image(result.code, "cubin").symbols
        except Damaged:
            return False
        return symbols is not None and not all(map(is_supplied_by_driver, symbols.undefined))

    def run(self, job: Job, options: RunOptions) -> Result:
        from cudalink.backends.nvjitlink import api

        return api.run(job, self.release)

    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        error = links.explain(failure, job, self.release, self.describe())
        return catchable_as(error, "cuda.bindings.nvjitlink:nvJitLinkError")

    def open(self, job: Job) -> Handle:
        from cudalink.backends.nvjitlink import api

        link = api.Link(self.release, api.arguments_for(job, self.release), job.sources)
        return Handle(link.handle.value, link.close)
