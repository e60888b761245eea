"""The calls into the NVRTC library that make up one compile.

Two programs use this file: `cudalink.backends.nvrtc` in an ordinary process, and the bare worker of
`cudalink.pch.serve`, which imports neither cudalink nor cuda-bindings. So the file uses only the standard library, and
calls NVRTC through ctypes. Its arguments and results are built-in types, which can be pickled between the two.

Every function takes the loaded library as `nvrtc`.
"""

import ctypes
from typing import TypedDict


class NvrtcInput(TypedDict):
    """What NVRTC is given for one compile.

    Attributes:
        sources: Pairs of a name and a text. The main source is first, and the headers in memory follow.
        flags: The command line.
        expressions: The name expressions, such as ``b"fill<1>"``, whose lowered (mangled) names are wanted.
        outputs: What to read after a success, as NVRTC's functions spell it: "PTX", "CUBIN", "LTOIR" or "TileIR".
        wants_pch_status: Whether to ask if a precompiled header was created, which needs NVRTC 12.8.
    """

    sources: list[tuple[bytes, bytes]]
    flags: list[bytes]
    expressions: list[bytes]
    outputs: list[str]
    wants_pch_status: bool


class NvrtcOutput(TypedDict):
    """What NVRTC returned for one compile. After a failure, only the first three fields have a meaning.

    Attributes:
        status: 0 for a success, or else the status of the first call that failed.
        status_name: The name of a failure's status, such as "NVRTC_ERROR_COMPILATION".
        log: The errors and warnings.
        lowered: The lowered name of each name expression, in order.
        outputs: The contents of each output that was asked for.
        pch_status: The answer of ``nvrtcGetPCHCreateStatus``, if it was asked for.
    """

    status: int
    status_name: str
    log: bytes
    lowered: list[bytes]
    outputs: dict[str, bytes]
    pch_status: int | None


class NvrtcCallError(Exception):
    """A function of NVRTC returned a status other than success."""

    def __init__(self, status: int, name: str) -> None:
        super().__init__(status, name)
        self.status = status
        self.name = name


def compile_program(nvrtc: ctypes.CDLL, given: NvrtcInput) -> NvrtcOutput:
    """Create a program, compile it, read its results, and destroy it. A failure is returned, and not raised."""
    output = NvrtcOutput(status=0, status_name="", log=b"", lowered=[], outputs={}, pch_status=None)
    program = None
    try:
        program = create_program(nvrtc, given["sources"])
        for expression in given["expressions"]:
            call(nvrtc, "AddNameExpression", program, expression)

        status = nvrtc.nvrtcCompileProgram(program, len(given["flags"]), _string_array(given["flags"]))
        output["log"] = _read_output(nvrtc, program, "ProgramLog")
        _check(nvrtc, status)

        if given["wants_pch_status"]:
            output["pch_status"] = nvrtc.nvrtcGetPCHCreateStatus(program)
        for expression in given["expressions"]:
            lowered = ctypes.c_char_p()
            call(nvrtc, "GetLoweredName", program, expression, ctypes.byref(lowered))
            output["lowered"].append(lowered.value or b"")
        for kind in given["outputs"]:
            output["outputs"][kind] = _read_output(nvrtc, program, kind)
    except NvrtcCallError as error:
        output["status"] = error.status
        output["status_name"] = error.name
    finally:
        if program is not None:
            destroy_program(nvrtc, program)
    return output


def create_program(nvrtc: ctypes.CDLL, sources: list[tuple[bytes, bytes]]) -> ctypes.c_void_p:
    """Return a new ``nvrtcProgram``, which the caller must destroy. `sources` are as in `NvrtcInput`."""
    (main_name, main_text), *headers = sources
    names = _string_array([name for name, _ in headers])
    texts = _string_array([text for _, text in headers])
    program = ctypes.c_void_p()
    call(nvrtc, "CreateProgram", ctypes.byref(program), main_text, main_name, len(headers), texts, names)
    return program


def destroy_program(nvrtc: ctypes.CDLL, program: ctypes.c_void_p) -> None:
    call(nvrtc, "DestroyProgram", ctypes.byref(program))


def call(nvrtc: ctypes.CDLL, function: str, *arguments: object) -> None:
    """Call a function of NVRTC, named without its "nvrtc" prefix. Raise `NvrtcCallError` if it fails."""
    _check(nvrtc, getattr(nvrtc, f"nvrtc{function}")(*arguments))


def _check(nvrtc: ctypes.CDLL, status: int) -> None:
    if status:
        nvrtc.nvrtcGetErrorString.restype = ctypes.c_char_p
        raise NvrtcCallError(status, nvrtc.nvrtcGetErrorString(status).decode())


def _read_output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, kind: str) -> bytes:
    """Return an output through its pair of functions, such as ``nvrtcGetPTXSize`` and ``nvrtcGetPTX`` for "PTX"."""
    size = ctypes.c_size_t()
    call(nvrtc, f"Get{kind}Size", program, ctypes.byref(size))
    if not size.value:
        return b""
    buffer = ctypes.create_string_buffer(size.value)
    call(nvrtc, f"Get{kind}", program, buffer)
    return buffer.raw


def _string_array(strings: list[bytes]) -> object:
    """Return a C array of ``const char *``."""
    return (ctypes.c_char_p * len(strings))(*strings)
