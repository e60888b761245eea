"""Checks on the result of a compile."""

from cudalink.arch import Release, dotted
from cudalink.backends.base import Job, Result
from cudalink.errors import CompileError, NVRTCError, warn
from cudalink.formats.cubin import MARK_OF_TILE_CODE
from cudalink.nvcc import UNLIKE_NVCC, UnlikeNvccWarning

_NOT_FOR_TILE_CODE = ("max_register_count", "ptxas_options", "relocatable_device_code")


def check_compile(result: Result, job: Job, driver: Release | None) -> None:
    if result.code in (b"", b"\0"):
        raise CompileError(
            f"Compiling '{job.name}' reported success, and gave no {job.target}. "
            f"One of these flags asks for another kind of output: {' '.join(job.arguments)}",
            result.log,
        )
    if job.target == "ptx" and driver and result.release and driver < result.release:
        warn(
            f"The CUDA driver version is older than the backend version ({dotted(driver)} < NVRTC "
            f"{dotted(result.release)}), so the driver cannot load this PTX as it is. Compile to a cubin, "
            "or load it with get_kernel(), which assembles it first."
        )
    if result.log and job.settings.is_on("warnings_as_errors"):
        _refuse_warnings(result, job)
    if UNLIKE_NVCC in result.log and not job.settings.is_on("disable_warnings"):
        _warn_of_remarks(result.log, job)
    if job.settings.is_on("tile"):
        _check_tile_options(result, job)
    elif "Tile constructs is not enabled" in result.log:
        warn(f"'{job.name}' has Tile C++, whose kernels are left out of the result. Set tile=True in ProgramOptions.")
    main = job.sources[0]
    if main.kind == "c++" and not job.reads_headers and not main.data.lstrip():
        warn(f"The source of '{job.name}' is empty, and so is the result.")


def _refuse_warnings(result: Result, job: Job) -> None:
    """NVRTC has a flag for this only in its newest releases. Reading the log covers all, and ptxas and libNVVM too."""
    from cudalink.backends.explain import diagnostics

    found = diagnostics.parse(result.log, job.name)
    if not any(diagnostic.severity == "warning" for diagnostic in found):
        return
    error_class = NVRTCError if job.sources[0].kind == "c++" else CompileError
    error = error_class(f"'{job.name}' has warnings, and warnings_as_errors=True.\n{result.log.rstrip()}", result.log)
    error.diagnostics = found
    raise error


def _warn_of_remarks(log: str, job: Job) -> None:
    """These can change the numbers, and few people read the log. Each is told once, with its first place."""
    places: dict[str, str] = {}
    for line in log.splitlines():
        place, _, remark = line.partition(UNLIKE_NVCC)
        if remark:
            places.setdefault(remark, place)
    listed = "".join(f"\n{place}{remark}" for remark, place in places.items())
    warn(f"'{job.name}' may not do what it does under nvcc.{listed}", UnlikeNvccWarning)


def _check_tile_options(result: Result, job: Job) -> None:
    if MARK_OF_TILE_CODE not in result.code:
        return
    for field in filter(job.settings.is_on, _NOT_FOR_TILE_CODE):
        warn(f"{field} has no effect on the tile kernels of '{job.name}'.")
    if job.arch.suffix == "f":
        warn(f"The tile kernels of '{job.name}' run on sm_{job.arch.number} alone, and not on the rest of its family.")
