"""Checks on the result of a compile."""

from __future__ import annotations

from cudalink.arch import Release, dotted
from cudalink.backends.base import Job, Result
from cudalink.errors import CompileError, warn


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
    main = job.sources[0]
    if main.kind == "c++" and not job.reads_headers and not main.data.lstrip():
        warn(f"The source of '{job.name}' is empty, and so is the result.")
