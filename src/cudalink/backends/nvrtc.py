"""NVRTC: C++ to PTX, a cubin or LTO-IR."""

from __future__ import annotations

import functools

from cudalink.arch import Release
from cudalink.backends.job import Job, NativeFailure, Result, c_string
from cudalink.formats.text import decode_log
from cudalink.toolchain import libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

INVALID_OPTION = 5
_NOT_ATTEMPTED, _HEAP_EXHAUSTED = 13, 14


@functools.cache
def _api() -> Any:
    libraries.load("nvrtc")
    from cuda.bindings import nvrtc

    return nvrtc


def _call(function: str, *arguments: object) -> Any:
    status, *results = getattr(_api(), f"nvrtc{function}")(*arguments)
    if status:
        raise NativeFailure(int(status), status.name)
    return results[0] if len(results) == 1 else tuple(results)


def _fetch(program: object, what: str) -> bytes:
    buffer = bytearray(_call(f"Get{what}Size", program))
    if buffer:
        _call(f"Get{what}", program, buffer)
    return bytes(buffer)


@functools.cache
def version() -> Release:
    major, minor = _call("Version")
    return major, minor


def supported_archs() -> list[int]:
    return sorted(_call("GetSupportedArchs"))


def reserve_pch_heap(size: int) -> None:
    """Growing the heap makes every existing PCH of this process unusable."""
    if _call("GetPCHHeapSize") < size:
        _call("SetPCHHeapSize", size)


def create(job: Job) -> Any:
    main, *headers = job.sources
    texts, names = [header.data for header in headers], [c_string(header.name) for header in headers]
    return _call("CreateProgram", main.data, c_string(main.name), len(headers), texts, names)


def destroy(program: object) -> None:
    _call("DestroyProgram", program)


def run(job: Job, *, may_retry: bool = True) -> Result:
    program = create(job)
    try:
        for expression in job.name_expressions:
            _call("AddNameExpression", program, expression)
        (status,) = _api().nvrtcCompileProgram(program, len(job.flags), [c_string(flag) for flag in job.flags])
        log = decode_log(_fetch(program, "ProgramLog"))
        if status:
            raise NativeFailure(int(status), status.name, log)
        pch_status = None
        if any(flag == "--pch" or flag.startswith("--create-pch=") for flag in job.flags):
            outcome = int(_api().nvrtcGetPCHCreateStatus(program)[0])
            if outcome == _HEAP_EXHAUSTED and may_retry:
                reserve_pch_heap(_call("GetPCHHeapSizeRequired", program))
                return run(job, may_retry=False)
            pch_status = {0: "created", _NOT_ATTEMPTED: "not_attempted"}.get(outcome, "failed")
        lowered = tuple(_call("GetLoweredName", program, expression) for expression in job.name_expressions)
        code = _fetch(program, job.target.upper())
        return Result(code, log, lowered=lowered, release=version(), pch_status=pch_status)
    finally:
        destroy(program)
