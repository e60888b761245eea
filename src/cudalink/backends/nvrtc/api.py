"""The calls into NVRTC."""

import ctypes
import functools
import os
import re
from collections.abc import Sequence
from typing import Any

from cudalink.arch import Release
from cudalink.backends.base import Job, NativeFailure, Result
from cudalink.backends.nvrtc import signatures, source_end
from cudalink.formats.source import Source
from cudalink.formats.text import decode_log, encode
from cudalink.toolchain import libraries, paths
from cudalink.typing import PCHStatusType

_BEFORE_A_PATH = r"-I[ =]?|(?:-Xcudafe=)?--?[\w-]*(?:include|path|pch|dir|headers|output|time|trace)[ =]"
_PCH_STATUSES = {0: PCHStatusType.CREATED, 13: PCHStatusType.NOT_ATTEMPTED}


@functools.cache
def _bindings() -> Any:
    libraries.load("nvrtc")
    from cuda.bindings import nvrtc

    return nvrtc


def _call(function: str, *arguments: object) -> Any:
    status, *results = getattr(_bindings(), f"nvrtc{function}")(*arguments)
    if status:
        raise NativeFailure(int(status), status.name)
    return results[0] if len(results) == 1 else results


def _fetch(program: object, what: str) -> bytes:
    buffer = bytearray(_call(f"Get{what}Size", program))
    if buffer:
        _call(f"Get{what}", program, buffer)
    return bytes(buffer)


def _fetch_tile_ir(program: Any) -> bytes:
    """The bindings may be older than the library, and lack these two functions."""
    library = libraries.native("nvrtc")
    handle = ctypes.c_void_p(int(program))
    size = ctypes.c_size_t()
    status = library.nvrtcGetTileIRSize(handle, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    if size.value:
        status = library.nvrtcGetTileIR(handle, buffer)
    if status:
        raise NativeFailure(status, f"status {status} from nvrtcGetTileIR")
    return buffer.raw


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


def texts_of(job: Job) -> dict[str, bytes]:
    """All the text that the preprocessor gets from memory, by name, with the main source first."""
    pieces: dict[str, list[bytes]] = {}
    for source in job.sources:
        pieces.setdefault(source.name, []).append(source.data)
    options = [encode(flag.text) for flag in job.flags if flag.field not in ("define_macro", "extra_flags")]
    options += [encode(" ".join(flag.words)) for flag in job.settings.extra if flag.field != "define_macro"]
    options += [encode(f"#define {macro.replace('=', ' ', 1)}") for macro in job.settings.texts("define_macro")]
    options += job.name_expressions
    # Each is a text of its own, or else the /* or the last backslash of one would hide the next.
    for number, option in enumerate(options, 1):
        pieces.setdefault(f"<option {number}>", []).append(option)
    return {name: b"\n".join(texts) for name, texts in pieces.items()}


def search_dirs(job: Job) -> list[str]:
    """The folders on the include path."""
    folders = []
    if bundle := job.settings.get("use_bundled_headers"):
        folders += [bundle, os.path.join(bundle, "cccl")]
    folders += [*job.settings.texts("include_path"), *job.toolkit_dirs]
    # NVRTC trims the end of every flag.
    return [folder.rstrip(" \t\n\r\v\f") for folder in folders]


def is_toolkit_header(path: str, job: Job) -> bool:
    """Whether it came with the toolkit or with a front end, and so was written for NVRTC."""
    folders = filter(None, (*job.toolkit_dirs, *job.fixed_dirs, job.settings.get("use_bundled_headers")))
    return any(path.startswith(folder + os.sep) for folder in folders)


def sources_of(job: Job) -> list[Source]:
    """The job's sources as NVRTC gets them."""
    main, *headers = job.sources
    text = signatures.declared_in(main.data, job.name_expressions)
    if job.name_expressions:
        text += source_end.TERMINATOR
    return [main._replace(data=text), *headers]


def create(job: Job) -> Any:
    main, *headers = sources_of(job)
    texts = [header.data for header in headers]
    names = [encode(header.name) for header in headers]
    return _call("CreateProgram", main.data, paths.name_to_native(main.name), len(headers), texts, names)


def destroy(program: object) -> None:
    _call("DestroyProgram", program)


def _native(flag: str) -> bytes:
    """A word that follows its flag is taken for a path if there is such a file."""
    named = None if flag.isascii() else re.match(_BEFORE_A_PATH, flag)
    if named is not None:
        return encode(named[0]) + paths.to_native(flag[named.end() :])
    if not flag.startswith("-") and os.path.exists(flag):
        return paths.to_native(flag)
    return encode(flag)


def needs_ptx_too(job: Job) -> bool:
    """Return whether the job gives a finished cubin, whose PTX is needed to detect dynamic shared memory."""
    return job.target == "cubin" and not job.is_relocatable


def with_facts_of_ptx(result: Result, ptx: bytes) -> Result:
    """Return the result with what the PTX of the same compile says about its kernels."""
    # A cache hit imports api.py, and should not wait for this import.
    from cudalink.formats import dynamic_shared

    return result._replace(dynamic_shared=dynamic_shared.kernels_in_ptx(ptx))


def compile_job(job: Job, more_flags: Sequence[str] = ()) -> Result:
    """Compile the job once, as it is.

    The driver's own cache is always off. NVRTC's key for it leaves out ftz, prec_div, prec_sqrt and gen_opt_lto, so it
    can answer with code that any program once built under other settings. Reaching it also starts the driver, after
    which a forked child cannot use the GPU.
    """
    arguments = [_native(flag) for flag in (*job.arguments_without_driver_cache(version()), *more_flags)]
    program = create(job)
    try:
        guard = [source_end.GUARD] if job.name_expressions else []
        for expression in (*guard, *job.name_expressions):
            _call("AddNameExpression", program, expression)
        (status,) = _bindings().nvrtcCompileProgram(program, len(arguments), arguments)
        log = decode_log(paths.to_utf8(_fetch(program, "ProgramLog")))
        if status:
            raise NativeFailure(int(status), status.name, log)
        pch_status = None
        if job.settings.is_on("pch") or job.settings.is_on("create_pch"):
            (status,) = _bindings().nvrtcGetPCHCreateStatus(program)
            pch_status = _PCH_STATUSES.get(int(status), PCHStatusType.FAILED)
        lowered = tuple(_call("GetLoweredName", program, expression) for expression in job.name_expressions)
        code = _fetch(program, job.target.upper())
        tile_ir = _fetch_tile_ir(program) if job.settings.is_on("tile") else b""
        result = Result(code, log, lowered=lowered, release=version(), pch_status=pch_status, tile_ir=tile_ir)
        return with_facts_of_ptx(result, _fetch(program, "PTX")) if needs_ptx_too(job) else result
    finally:
        destroy(program)
