"""libNVVM: NVVM IR to PTX or LTO-IR."""

from __future__ import annotations

import functools

from cudalink.arch import Release, known_to
from cudalink.backends.job import Job, NativeFailure, Result, Source
from cudalink.formats import nvvm_ir
from cudalink.formats.ptx import Ptx
from cudalink.formats.text import decode_log, release_in
from cudalink.toolchain import libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


@functools.cache
def _api() -> Any:
    libraries.load("nvvm")
    from cuda.bindings import nvvm

    return nvvm


def _fetch(program: int, what: str) -> bytes:
    buffer = bytearray(getattr(_api(), f"get_{what}_size")(program))
    if buffer:
        getattr(_api(), f"get_{what}")(program, buffer)
    return bytes(buffer)


def create(job: Job) -> int:
    program: int = _api().create_program()
    for source in job.sources:
        if source.kind == "nvvm":
            _api().add_module_to_program(program, source.data, len(source.data), source.name)
    return program


def destroy(program: int) -> None:
    _api().destroy_program(program)


def _compile(job: Job) -> Result:
    api, flags = _api(), list(job.flags)
    program = create(job)
    try:
        api.verify_program(program, len(flags), flags)
        for source in job.sources:
            if source.kind == "lazy":  # after verifying: libdevice does not pass
                api.lazy_add_module_to_program(program, source.data, len(source.data), source.name)
        api.compile_program(program, len(flags), flags)
        return Result(_fetch(program, "compiled_result"), decode_log(_fetch(program, "program_log")))
    except api.nvvmError as error:
        name = f"NVVM_{api.Result(error.status).name}"
        raise NativeFailure(int(error.status), name, decode_log(_fetch(program, "program_log"))) from None
    finally:
        destroy(program)


def run(job: Job) -> Result:
    """Compile. For LTO, kernels missing from ``@llvm.used`` are added to it: the link would drop them."""
    if job.target != "ltoir":
        return _compile(job)
    modules = [source.data for source in job.sources if source.kind == "nvvm"]
    kernels: set[bytes] = set()
    at_risk: set[bytes] = set()
    for module in modules:
        if not nvvm_ir.is_bitcode(module):
            exported, unlisted = nvvm_ir.kernels(module)
            kernels |= exported
            at_risk |= unlisted
    if bitcode := list(filter(nvvm_ir.is_bitcode, modules)):
        # Bitcode has no reader here, so its kernels are learned from a compile to PTX.
        as_ptx = _compile(job._replace(flags=tuple(flag for flag in job.flags if flag != "-gen-lto")))
        if symbols := Ptx(as_ptx.code).symbols:
            in_bitcode = {name.encode() for name in symbols.kernels & (symbols.strong | symbols.weak)} - kernels
            kernels |= in_bitcode
            if not all(b"llvm.used" in module for module in bitcode):
                at_risk |= in_bitcode
    if at_risk:
        job = job._replace(sources=(*job.sources, _keeper(sorted(at_risk), modules[0])))
    return _compile(job)._replace(kernels=tuple(sorted(name.decode("utf-8", "replace") for name in kernels)))


def _keeper(kernels: list[bytes], like: bytes = b"") -> Source:
    major, minor, *_ = _api().ir_version()
    return Source("<kernels to keep>", "nvvm", nvvm_ir.keeper(kernels, like, (major, minor)))


def _compile_nothing(number: int) -> bytes:
    try:
        return _compile(Job("NVVM", "ptx", (f"-arch=compute_{number}",), (_keeper([]),))).code
    except NativeFailure:
        return b""


def version() -> Release | None:
    """libNVVM reports no CUDA release, except in the banner of its PTX."""
    return release_in(_compile_nothing(90))


def supported_archs() -> list[int]:
    return [number for number in sorted({*known_to((12, 9)), *known_to((99, 0))}) if _compile_nothing(number)]
