"""NVRTC: C++ to PTX, a cubin or LTO-IR."""

from cudalink.backends.base import Backend, Handle, Identity, Job, NativeFailure, Result, RunOptions
from cudalink.backends.nvrtc import api
from cudalink.errors import CUDAError, NVRTCError
from cudalink.options.settings import Flag
from cudalink.options.table import Effect
from cudalink.typing import CompilerBackendType


class Nvrtc(Backend):
    kind = CompilerBackendType.NVRTC

    def identity(self) -> Identity:
        return Identity.of_library("nvrtc")

    def check(self, job: Job) -> None:
        job.settings.check_extra_flags()

    def flags(self, job: Job) -> list[Flag]:
        flags = job.settings.render(self.kind, arch=job.arch, link_time_optimization=job.lto)
        for folder in job.toolkit_dirs:
            flags.append(Flag("include_path", job.settings.row("include_path").spellings[self.kind].flag + folder))
        return flags

    def supported_archs(self) -> list[int] | None:
        return api.supported_archs()

    def records_directory(self, job: Job) -> bool:
        return job.lto or bool(job.settings.having(Effect.RECORDS_DIRECTORY))

    def run(self, job: Job, options: RunOptions) -> Result:
        from cudalink.backends.nvrtc import traced

        return traced.run(job, options)

    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        from cudalink.backends.explain import compiles

        compiler = compiles.Compiler("nvrtc", api.version, api.supported_archs, NVRTCError)
        return compiles.explain(failure, job, compiler)

    def open(self, job: Job) -> Handle:
        program = api.create(job)
        return Handle(program, lambda: api.destroy(program))
