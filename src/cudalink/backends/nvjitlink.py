"""nvJitLink, called through the bindings' function pointers.

The bindings' own wrappers free an input's name while nvJitLink still points at it, so that logs blame the wrong
input, and they drop the handle whose log says why creating it failed.
"""

from __future__ import annotations

import ctypes
import functools
from ctypes import byref, c_size_t, c_void_p

from cudalink.backends.job import Job, NativeFailure, Result, c_string
from cudalink.formats.text import decode_log
from cudalink.toolchain import libraries

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_INPUT_TYPES = {"cubin": 1, "ptx": 2, "ltoir": 3, "fatbin": 4, "object": 5, "library": 6}
_OUTPUTS = {"cubin": "LinkedCubin", "ptx": "LinkedPtx", "ltoir": "LinkedLTOIR"}
_INVALID_INPUT = 3

may_hang = False
"""Set once a binary has been rejected in this process. See `cudalink.backends.isolated`."""


@functools.cache
def _function(name: str) -> Callable[..., int]:
    library = libraries.native("nvJitLink")
    if "LTOIR" in name:  # unknown to older bindings
        return library[f"nvJitLink{name}"]
    from cuda.bindings._internal import nvjitlink

    return ctypes.CFUNCTYPE(ctypes.c_int)(nvjitlink._inspect_function_pointer(f"__nvJitLink{name}"))


class Link:
    """A native handle with the job's inputs added. Used from one thread only: sharing one kills the process."""

    def __init__(self, job: Job) -> None:
        self.handle = c_void_p()
        self._flags = (ctypes.c_char_p * len(job.flags))(*map(c_string, job.flags))
        self._names = [c_string(source.name) for source in job.sources]
        self._job = job
        try:
            self.check(_function("Create")(byref(self.handle), len(job.flags), self._flags))
            for index, (source, name) in enumerate(zip(job.sources, self._names, strict=True)):
                # PTX must end in a NUL, and a bytes object has one just past its length.
                kind, size = _INPUT_TYPES[source.kind], c_size_t(len(source.data))
                self.check(_function("AddData")(self.handle, kind, source.data, size, name), index)
        except BaseException:
            self.close()
            raise

    def check(self, status: int, culprit: int | None = None) -> None:
        global may_hang
        if status:
            is_binary = culprit is not None and self._job.sources[culprit].kind not in ("ptx", "ltoir")
            may_hang = may_hang or (is_binary and status == _INVALID_INPUT)
            from cuda.bindings.nvjitlink import Result as Status

            name = next((member.name for member in Status if member == status), "ERROR")
            raise NativeFailure(status, name, self.log("Error") if self.handle else "", culprit)

    def _read(self, what: str) -> tuple[int, bytes]:
        size = c_size_t()
        if (status := _function(f"Get{what}Size")(self.handle, byref(size))) or not size.value:
            return status, b""
        buffer = ctypes.create_string_buffer(size.value + 1)
        return _function(f"Get{what}")(self.handle, buffer), ctypes.string_at(buffer, size.value)

    def output(self, target: str) -> bytes:
        status, code = self._read(_OUTPUTS[target])
        self.check(status)
        return code

    def log(self, which: str) -> str:
        return decode_log(self._read(f"{which}Log")[1])

    def for_bindings(self) -> object:
        return self.handle.value

    def close(self) -> None:
        if self.handle:
            _function("Destroy")(byref(self.handle))
            self.handle = c_void_p()


def run(job: Job) -> Result:
    link = Link(job)
    try:
        link.check(_function("Complete")(link.handle))
        return Result(link.output(job.target), link.log("Info"), link.log("Error"))
    finally:
        link.close()
