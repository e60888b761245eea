"""nvJitLink: the linker that needs no GPU, and does LTO.

Two rejections damage its process for good (seen from 12.4 to 13.5). After a cubin is rejected, a lock stays held, and
every other thread that links waits for ever. After a PTX version is rejected, later links accept undefined symbols in
silence. An unknown architecture, or an input of unknown layout, can also crash it. So the links that it may reject are
risky, and the runner keeps them out of the caller's process.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace

from cudalink import formats
from cudalink.arch import Release, dotted
from cudalink.backends.base import Backend, Handle, Identity, Job, NativeFailure, Result
from cudalink.backends.explain import links, remedies
from cudalink.backends.nvjitlink import api
from cudalink.errors import CUDAError, ToolchainError, also
from cudalink.formats.image import Damaged
from cudalink.formats.source import Part, parts_of
from cudalink.options.linker import LinkerOptions, nvjitlink_flags
from cudalink.options.settings import Flag, Settings
from cudalink.options.table import Effect
from cudalink.toolchain import libraries, process
from cudalink.typing import CompilerBackendType

_LTOIR_OUTPUT_SINCE = (13, 3)
_SIGNS_OF_UNREADABLE_IR = ("parse ", "NO_MODULE", "IR version")


@dataclass(frozen=True)
class NvJitLink(Backend):
    kind = CompilerBackendType.NVJITLINK
    failure_harms_process = True

    release: Release

    def identity(self) -> Identity:
        return Identity.of_library("nvJitLink")

    def describe(self) -> str:
        return f"nvJitLink {dotted(self.release)} ({libraries.require('nvJitLink')})"

    def check(self, job: Job) -> None:
        job.settings.check_extra_flags()
        if job.settings.is_on("incremental"):
            self._require(job.settings.row("incremental").since, "The option incremental")
        if job.target == "ltoir":
            self._require(_LTOIR_OUTPUT_SINCE, "LTO-IR output")

    def _require(self, needed: Release, what: str) -> None:
        if self.release < needed:
            raise ToolchainError(
                f"{what} needs nvJitLink {dotted(needed)} or newer, but this is {self.describe()}. "
                f"{remedies.upgrade('nvJitLink', self.release, needed)}"
            )

    def flags(self, job: Job) -> list[Flag]:
        return nvjitlink_flags(job.settings, job.arch, self.release, lto=job.lto, ptx=job.target == "ptx")

    def is_risky(self, job: Job) -> bool:
        if api.stuck_thread is not None or _would_misread_numbers(job) or not job.arch.is_known_to(self.release):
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

    def distrusts(self, job: Job, result: Result) -> bool:
        """A finished cubin with an undefined symbol is the sign of a process that someone else has damaged."""
        if job.target != "cubin" or job.settings.is_on("incremental"):
            return False
        try:
            symbols = formats.read_image(result.code, "cubin").symbols
        except Damaged:
            return False
        return symbols is not None and not all(map(links.is_supplied_by_driver, symbols.undefined))

    def run(self, job: Job) -> Result:
        if _would_misread_numbers(job):
            raise ToolchainError(
                "With split_compile_extended, nvJitLink would read 2.625 as 2 under this process's locale, and no "
                "worker process can be started. Leave the option out, or call locale.setlocale(locale.LC_NUMERIC, 'C')."
            )
        try:
            return self._link(job)
        except NativeFailure as failure:
            # The log does not always name the flag or the LTO-IR that was at fault, so each is tried alone.
            if failure.status == api.UNRECOGNIZED_OPTION:
                failure.refused_flag = self._find_refused_flag(job)
            elif "NVVM_COMPILE" in failure.name:
                failure.unreadable = self._find_unreadable_ltoir(job)
            raise

    def _link(self, job: Job) -> Result:
        with contextlib.closing(api.Link(self.release, job.arguments, job.sources)) as link:
            return link.complete(job.target)

    def _find_refused_flag(self, job: Job) -> Flag | None:
        arch, *others = job.flags
        for flag in others:
            try:
                api.Link(self.release, [arch.text, flag.text]).close()
            except NativeFailure as failure:
                if failure.status == api.UNRECOGNIZED_OPTION:
                    return flag
        return None

    def _find_unreadable_ltoir(self, job: Job) -> int | None:
        no_options = Settings.read(None, LinkerOptions)
        for index, source in enumerate(job.sources):
            if source.kind != "ltoir":
                continue
            try:
                self._link(replace(job, target="ptx", settings=no_options, sources=(source,)))
            except NativeFailure as failure:
                if any(sign in failure.log for sign in _SIGNS_OF_UNREADABLE_IR):
                    return index
        return None

    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        error = links.explain(failure, job, self.release, self.describe())
        return also(error, "cuda.bindings.nvjitlink:nvJitLinkError")

    def open(self, job: Job) -> Handle:
        link = api.Link(self.release, job.arguments, job.sources)
        return Handle(link.handle.value, link.close)


def _would_misread_numbers(job: Job) -> bool:
    return bool(job.settings.having(Effect.OWN_THREADS)) and process.has_decimal_comma()
