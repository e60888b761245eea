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

    def records_directory(self, job: Job) -> bool:
        return job.lto or bool(job.settings.having(Effect.RECORDS_DIRECTORY))

    def distrusts_driver_cache(self, job: Job, options: RunOptions) -> bool:
        """Other programs may have left such code there, and a result with a manifest is about to be kept."""
        effects = (job.settings.row(field).effects for field in job.settings.values)
        return options.list_headers or any(Effect.UNSEEN_BY_DRIVER_CACHE in of_field for of_field in effects)

    def run(self, job: Job, options: RunOptions) -> Result:
        from cudalink.backends.nvrtc import fallbacks, traced

        return fallbacks.compile_with(job, lambda attempt: traced.run(attempt, options))

    def with_remarks(self, job: Job, result: Result) -> Result:
        from cudalink.backends.nvrtc import remarks

        return remarks.added_to(result, job)

    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        from cudalink.backends.explain import compiles

        compiler = compiles.Compiler("nvrtc", api.version, api.supported_archs, NVRTCError)
        return compiles.explain(failure, job, compiler)

    def open(self, job: Job) -> Handle:
        program = api.create(job)
        return Handle(program, lambda: api.destroy(program))
