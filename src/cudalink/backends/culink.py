"""The driver's linker. It is called through ctypes, because the option arrays must outlive the call that takes them."""

from __future__ import annotations

import contextlib
import ctypes
from ctypes import byref, c_size_t, c_void_p

from cudalink.arch import parse_arch
from cudalink.backends.job import Job, NativeFailure, Result, c_string
from cudalink.errors import ToolchainError
from cudalink.formats.text import decode_log
from cudalink.toolchain import driver

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_INPUT_TYPES = {"cubin": 0, "ptx": 1, "fatbin": 2, "object": 3, "library": 4}
# Values of CUjit_option. Each log buffer is followed by the option for its size.
_OPTIONS = {"max_register_count": 0, "optimization_level": 7, "debug": 11, "verbose": 12, "lineinfo": 13}
_INFO_LOG, _ERROR_LOG, _TARGET, _CACHE_MODE = 3, 5, 9, 14
_TARGET_BASE = {"": 0, "a": 0x10000, "f": 0x20000}
_LOG_SIZE = 1 << 18


@contextlib.contextmanager
def _context() -> Iterator[None]:
    """cuLink needs a current context. Borrow the primary one if the thread has none."""
    device = driver.current_device()
    if device is None:
        raise ToolchainError("The driver's linker needs a GPU, and the driver reports none.")
    if int(driver.call("cuCtxGetCurrent")):
        yield
        return
    with contextlib.ExitStack() as undo:
        context = driver.call("cuDevicePrimaryCtxRetain", device)
        undo.callback(driver.call, "cuDevicePrimaryCtxRelease", device)
        driver.call("cuCtxPushCurrent", context)
        undo.callback(driver.call, "cuCtxPopCurrent")
        yield


def _jit_options(flags: tuple[str, ...]) -> dict[int, int]:
    options = {}
    for field, _, value in (flag.partition("=") for flag in flags):
        if field == "arch":
            arch = parse_arch(value)
            options[_TARGET] = _TARGET_BASE[arch.suffix] + arch.number
        elif field == "no_cache":
            options[_CACHE_MODE] = 0
        else:
            options[_OPTIONS[field]] = int(value)
    return options


class Link:
    """A native link state with the job's inputs added. Needs a current context."""

    def __init__(self, job: Job) -> None:
        cuda = driver.native()
        if cuda is None:
            raise ToolchainError("No NVIDIA driver was found.")
        self._cuda, self._job, self.handle = cuda, job, c_void_p()
        self.logs = {option: ctypes.create_string_buffer(_LOG_SIZE) for option in (_INFO_LOG, _ERROR_LOG)}
        options = _jit_options(job.flags)
        for option, buffer in self.logs.items():
            options |= {option: ctypes.addressof(buffer), option + 1: _LOG_SIZE}
        self._keys = (ctypes.c_int * len(options))(*options)
        self._values = (c_void_p * len(options))(*options.values())
        self._names = [c_string(source.name) for source in job.sources]
        self._check(cuda.cuLinkCreate_v2(len(options), self._keys, self._values, byref(self.handle)))
        try:
            for index, (source, name) in enumerate(zip(job.sources, self._names, strict=True)):
                kind, size = _INPUT_TYPES[source.kind], c_size_t(len(source.data) + (source.kind == "ptx"))
                self._check(cuda.cuLinkAddData_v2(self.handle, kind, source.data, size, name, 0, None, None), index)
        except BaseException:
            self.close()
            raise

    def _check(self, status: int, culprit: int | None = None) -> None:
        if status:
            name = ctypes.c_char_p()
            self._cuda.cuGetErrorName(status, byref(name))
            log = decode_log(self.logs[_ERROR_LOG].value)
            raise NativeFailure(status, (name.value or b"CUDA_ERROR").decode(), log, culprit)

    def complete(self) -> Result:
        cubin, size = c_void_p(), c_size_t()
        self._check(self._cuda.cuLinkComplete(self.handle, byref(cubin), byref(size)))
        info, errors = (decode_log(buffer.value) for buffer in self.logs.values())
        return Result(ctypes.string_at(cubin, size.value), info, errors)

    def for_bindings(self) -> object:
        from cuda.bindings.driver import CUlinkState

        return CUlinkState(self.handle.value)

    def close(self) -> None:
        if self.handle:
            self._cuda.cuLinkDestroy(self.handle)
            self.handle = c_void_p()


def run(job: Job) -> Result:
    with _context(), contextlib.closing(Link(job)) as link:
        return link.complete()
