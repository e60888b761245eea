"""The linker in the GPU driver (the cuLink functions), for links that nvJitLink cannot do or is not installed for.

Unlike nvJitLink, it needs a GPU and a current context, and it cannot take LTO-IR. It is called through ctypes and not
through cuda-bindings, because its option arrays and log buffers must outlive the call that takes them.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from ctypes import byref, c_size_t, c_void_p

from cudalink.arch import Release, dotted
from cudalink.backends.base import Backend, Handle, Identity, Job, NativeFailure, Result, RunOptions
from cudalink.errors import CUDAError, InputError, ToolchainError, warn
from cudalink.formats.text import decode_log, encode
from cudalink.options.settings import OptionFlag, Settings
from cudalink.options.table import OnDriver
from cudalink.toolchain import driver, probe
from cudalink.typing import CompilerBackendType

# These are the values of CUjitInputType.
_INPUT_TYPES = {"cubin": 0, "ptx": 1, "fatbin": 2, "object": 3, "library": 4}
# These are values of CUjit_option. The option after each log buffer gives its size.
_INFO_LOG, _ERROR_LOG, _TARGET = 3, 5, 9
# A CUjit_target is the number of the architecture, plus this for its suffix.
_TARGET_BASE = {"": 0, "a": 0x10000, "f": 0x20000}
_LOG_SIZE = 1 << 18


class CuLink(Backend):
    """The backend for the driver's linker.

    Attributes:
        reason: Why this linker is in use and not nvJitLink, as a clause that follows "because" in messages.
    """

    kind = CompilerBackendType.DRIVER
    needs_gpu = True

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def identity(self) -> Identity:
        return Identity((driver.library_file().build, str(driver.version())), None)

    def library_path(self) -> str | None:
        return driver.library_file().path

    def check(self, job: Job) -> None:
        self.check_options(job.settings)

    def check_options(self, settings: Settings) -> None:
        if refused := settings.treated_by_driver(OnDriver.REFUSED):
            raise InputError(
                f"The option {', '.join(refused)} is not supported by the driver's linker, in use because "
                f"{self.reason}. Leave it out, or link with nvJitLink."
            )

    def warn_about_options(self, settings: Settings) -> None:
        if ignored := settings.treated_by_driver(OnDriver.IGNORED):
            message = f"The driver's linker ignores {', '.join(ignored)}. It is in use because {self.reason}."
            if "no_cache" in ignored:
                message += " To turn the driver's cache off, set CUDA_CACHE_DISABLE=1 before the process starts."
            warn(message, DeprecationWarning)

    def flags(self, job: Job) -> list[OptionFlag]:
        """Return "field=value" texts for the cache key. The driver itself takes numbers, which `_jit_options` makes."""
        flags = [OptionFlag("arch", f"arch={job.arch}")]
        for field in job.settings.asked():
            # no_cache changes nothing here, but stored cache keys include it.
            if isinstance(job.settings.row(field).driver, int) or field == "no_cache":
                flags.append(OptionFlag(field, f"{field}={int(job.settings.get(field))}"))
        return flags

    def run(self, job: Job, options: RunOptions) -> Result:
        with _current_context(), contextlib.closing(_DriverLinkState(job)) as link:
            return link.complete()

    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        from cudalink.backends import link_errors

        release = _driver_release()
        in_use = f"the linker of the CUDA {dotted(release)} driver ({driver.library_file().path})"
        return link_errors.explain_link_failure(failure, job, release, in_use)

    def open(self, job: Job) -> Handle:
        from cuda.bindings.driver import CUlinkState

        link = _DriverLinkState(job)
        return Handle(CUlinkState(link.handle.value), link.close)


def _driver_release() -> Release:
    release = driver.version()
    if release is None:
        raise _unusable_driver_error("no NVIDIA driver was found")
    return release


def _unusable_driver_error(problem: str) -> ToolchainError:
    """Return the error for a driver that cannot link, with advice on how to link with nvJitLink instead."""
    if probe.nvjitlink_version():
        remedy = "pass backend='nvJitLink', with an nvJitLink at least as new as the inputs."
    else:
        remedy = f"install nvJitLink 12.3 or newer with: {probe.upgrade_command()}"
    if failure := driver.start_failure():
        return ToolchainError(f"This link has to go to the driver's linker. {failure}\nTo link with no GPU, {remedy}")
    return ToolchainError(f"This link has to go to the driver's linker, but {problem}. To link with no GPU, {remedy}")


@contextlib.contextmanager
def _current_context() -> Iterator[None]:
    """Make sure that this thread has a current context, which cuLink needs. If it has none, use the primary context."""
    device = driver.current_device()
    if device is None:
        raise _unusable_driver_error(f"the CUDA {dotted(_driver_release())} driver reports no GPU")
    with contextlib.ExitStack() as undo:
        if not driver.has_context():
            context = driver.call("cuDevicePrimaryCtxRetain", device)
            undo.callback(driver.call, "cuDevicePrimaryCtxRelease", device)
            driver.call("cuCtxPushCurrent", context)
            undo.callback(driver.call, "cuCtxPopCurrent")
        yield


def _jit_options(job: Job) -> dict[int, int]:
    """Return the job's architecture and options, as a dict from CUjit_option to value."""
    options = {_TARGET: _TARGET_BASE[job.arch.suffix] + job.arch.number}
    for field in job.settings.asked():
        number = job.settings.row(field).driver
        if isinstance(number, int):
            options[number] = int(job.settings.get(field))
    return options


class _DriverLinkState:
    """A CUlinkState with the job's inputs added, and the memory that it points into. It needs a current context."""

    def __init__(self, job: Job) -> None:
        cuda = driver.open_library()
        if cuda is None:
            raise _unusable_driver_error("no NVIDIA driver was found")
        self._cuda = cuda
        self.handle = c_void_p()
        # The driver points into all of these until the state is destroyed.
        self._sources = job.sources
        self._names = [encode(source.name) for source in job.sources]
        self._logs = {option: ctypes.create_string_buffer(_LOG_SIZE) for option in (_INFO_LOG, _ERROR_LOG)}
        options = _jit_options(job)
        for option, buffer in self._logs.items():
            options[option] = ctypes.addressof(buffer)
            options[option + 1] = _LOG_SIZE
        self._keys = (ctypes.c_int * len(options))(*options)
        self._values = (c_void_p * len(options))(*options.values())
        self._check(cuda.cuLinkCreate_v2(len(options), self._keys, self._values, byref(self.handle)))
        try:
            for index, (source, name) in enumerate(zip(job.sources, self._names, strict=True)):
                size = c_size_t(len(source.data))
                if source.kind == "ptx":
                    # PTX must end in a NUL, and a bytes object has one just past its length.
                    size.value += 1
                kind = _INPUT_TYPES[source.kind]
                self._check(cuda.cuLinkAddData_v2(self.handle, kind, source.data, size, name, 0, None, None), index)
        except BaseException:
            self.close()
            raise

    def _log(self, option: int) -> str:
        return decode_log(self._logs[option].value)

    def _check(self, status: int, culprit: int | None = None) -> None:
        """Raise NativeFailure unless `status` is success. `culprit` is the index of the input that was being added."""
        if status:
            name = ctypes.c_char_p()
            self._cuda.cuGetErrorName(status, byref(name))
            raise NativeFailure(status, (name.value or b"CUDA_ERROR").decode(), self._log(_ERROR_LOG), culprit)

    def complete(self) -> Result:
        """Link, and return a copy of the cubin. The driver's own copy is freed with the state."""
        cubin = c_void_p()
        size = c_size_t()
        self._check(self._cuda.cuLinkComplete(self.handle, byref(cubin), byref(size)))
        return Result(ctypes.string_at(cubin, size.value), self._log(_INFO_LOG), self._log(_ERROR_LOG))

    def close(self) -> None:
        if self.handle:
            self._cuda.cuLinkDestroy(self.handle)
            self.handle = c_void_p()
