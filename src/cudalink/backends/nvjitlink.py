"""The backend for nvJitLink, the linker that needs no GPU and that can do link-time optimisation (LTO).

`NvJitLink` is the backend, and `_NativeLink` wraps one native handle.

Some failures damage the process in which nvJitLink runs, for good (seen from 12.4 to 13.5):

- After nvJitLink rejects a cubin, it keeps a lock, and every other thread that links waits for ever.
- After it rejects the version of some PTX, later links silently accept undefined symbols.
- An unknown architecture, or an input of unknown layout, can crash it.

So the backend detects the links that nvJitLink may reject. It calls them *risky*, and they run in a worker process.

The native functions are called through ctypes, with the function pointers that cuda.bindings has loaded. The bindings'
own wrappers have two faults. They free an input's name while nvJitLink still points at it, so that logs blame the wrong
input. And when creating a handle fails, they drop the handle whose log says why.

A cache hit imports this module and never links, so ctypes and the explanations of errors are imported on first use.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace

from cudalink import formats
from cudalink.arch import NEWEST_KNOWN_RELEASE, Release, arch_numbers_known_to, dotted
from cudalink.backends import diagnostics
from cudalink.backends.base import Backend, Handle, Identity, Job, NativeFailure, Result, RunOptions
from cudalink.errors import CUDAError, ToolchainError, catchable_as
from cudalink.formats.cubin import Cubin
from cudalink.formats.image import Damaged, is_supplied_by_driver
from cudalink.formats.source import LinkPart, Source, parts_of
from cudalink.formats.text import decode_log, encode
from cudalink.options.linker import LinkerOptions, nvjitlink_flags
from cudalink.options.settings import OptionFlag, Settings
from cudalink.options.table import Effect
from cudalink.toolchain import driver, libraries, process
from cudalink.typing import CompilerBackendType

_LTOIR_OUTPUT_SINCE = (13, 3)

# These numbers are values of nvJitLinkResult and of nvJitLinkInputType.
_UNRECOGNIZED_OPTION = 1
_INVALID_INPUT = 3
_INPUT_TYPES = {"cubin": 1, "ptx": 2, "ltoir": 3, "fatbin": 4, "object": 5, "library": 6}
# The function that returns each target is called nvJitLinkGet, followed by this name.
_OUTPUT_GETTERS = {"cubin": "LinkedCubin", "ptx": "LinkedPtx", "ltoir": "LinkedLTOIR"}
# Before this release, destroying a handle whose creation failed after -lto was read is a segfault.
_DESTROYS_FAILED_HANDLES = (12, 8)
# The log has one of these texts if nvJitLink could not read some LTO-IR.
_SIGNS_OF_UNREADABLE_IR = ("parse ", "NO_MODULE", "IR version")

# This has the attribute `has_run_lto` on each thread that has linked with LTO.
_this_thread = threading.local()
# The thread on which nvJitLink rejected machine code. That thread keeps a lock that no other thread can get.
stuck_thread: int | None = None


class NvJitLink(Backend):
    """The installed nvJitLink, as a backend. `Backend` describes the methods.

    Attributes:
        release: The library's release, such as (12, 9).
    """

    kind = CompilerBackendType.NVJITLINK
    failure_harms_process = True

    def __init__(self, release: Release) -> None:
        self.release = release

    def identity(self) -> Identity:
        return Identity.of_library("nvJitLink")

    def describe(self) -> str:
        return f"nvJitLink {dotted(self.release)} ({libraries.require('nvJitLink')})"

    def check(self, job: Job) -> None:
        job.settings.check_extra_flags()
        if job.settings.is_on("incremental"):
            self._require(job.settings.row("incremental").since, "The option incremental")
        if job.target == "ltoir" and self.release < _LTOIR_OUTPUT_SINCE:
            from cudalink.backends import link_errors

            # The first release that has this output writes it wrongly, so the error asks for a release that works.
            self._require(link_errors.LTOIR_OUTPUT_WORKS, "LTO-IR output")

    def _require(self, needed: Release, what: str) -> None:
        """Raise ToolchainError if this nvJitLink is older than the release that a feature needs."""
        if self.release < needed:
            raise ToolchainError(
                f"{what} needs nvJitLink {dotted(needed)} or newer, but this is {self.describe()}. "
                f"{diagnostics.upgrade_advice('nvJitLink', self.release, needed)}"
            )

    def flags(self, job: Job) -> list[OptionFlag]:
        return nvjitlink_flags(job.settings, job.arch, self.release, lto=job.lto, ptx=job.target == "ptx")

    def supported_archs(self) -> list[int] | None:
        """Return the architectures that this release knows, or None if the release is newer than cudalink's tables.

        nvJitLink has no function that lists them.
        """
        return arch_numbers_known_to(self.release) if self.release <= NEWEST_KNOWN_RELEASE else None

    def is_risky(self, job: Job) -> bool:
        """Return whether the link may damage this process, or cannot be done correctly in it."""
        if stuck_thread is not None or _would_misread_numbers(job) or not job.arch.is_known_to(self.release):
            return True
        return any(self._may_reject(part, job) for part in parts_of(job.sources))

    def _may_reject(self, part: LinkPart, job: Job) -> bool:
        """Return whether a part has no code for the job's GPU, or has code that is too new, unknown or irregular."""
        if part.source.kind == "ltoir":
            return False
        image = part.unit.pick(job.arch, lto=False)
        if image is None:
            return True
        if image.kind == "ltoir":
            return False
        try:
            needed = image.needs
            return needed is None or needed > self.release or image.is_irregular()
        except Damaged as damage:
            raise formats.blame(part.label, damage) from None

    def needs_new_thread(self, job: Job) -> bool:
        """Return whether the job has to run on a thread that has never linked with LTO.

        On a thread that has linked with LTO, a mismatched prototype or variable in a cubin or PTX causes a segfault.
        A thread that holds nvJitLink's lock has to be used all the same.
        """
        has_plain_code = any(source.kind != "ltoir" for source in job.sources)
        return has_plain_code and hasattr(_this_thread, "has_run_lto") and stuck_thread is None

    def needs_rerun_in_worker(self, job: Job, result: Result) -> bool:
        """Return whether the result shows that other code has damaged nvJitLink's state in this process.

        The sign is a finished cubin with an undefined symbol, which an undamaged nvJitLink would have refused.
        """
        if job.target != "cubin" or job.settings.is_on("incremental"):
            return False
        try:
            output = formats.read_image(result.code, "cubin")
            return isinstance(output, Cubin) and not all(map(is_supplied_by_driver, output.undefined_names()))
        except Damaged:
            return False

    def run(self, job: Job, options: RunOptions) -> Result:
        if _would_misread_numbers(job):
            raise ToolchainError(
                "With split_compile_extended, nvJitLink would read 2.625 as 2 under this process's locale, and no "
                "worker process can be started. Leave the option out, or call locale.setlocale(locale.LC_NUMERIC, 'C')."
            )
        try:
            return _link_once(job, self.release)
        except NativeFailure as failure:
            # The log does not always name the flag or the LTO-IR that was at fault, so each candidate is tried alone.
            if failure.status == _UNRECOGNIZED_OPTION:
                failure.refused_flag = _find_refused_flag(job, self.release)
            elif "NVVM_COMPILE" in failure.name:
                failure.unreadable = _find_unreadable_ltoir(job, self.release)
            raise

    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        from cudalink.backends import link_errors

        error = link_errors.explain_link_failure(failure, job, self.release, self.describe())
        return catchable_as(error, "cuda.bindings.nvjitlink:nvJitLinkError")

    def open(self, job: Job) -> Handle:
        link = _NativeLink(self.release, _arguments_for(job, self.release), job.sources)
        return Handle(link.handle.value, link.close)


def _link_once(job: Job, release: Release) -> Result:
    """Link the job's inputs on this thread. Raise `NativeFailure` if nvJitLink fails."""
    if job.lto:
        _this_thread.has_run_lto = True
    arguments = _arguments_for(job, release)
    with contextlib.closing(_NativeLink(release, arguments, job.sources)) as link:
        return link.complete(job.target)._replace(flags=tuple(arguments))


def _arguments_for(job: Job, release: Release) -> list[str]:
    """Return the job's flags, with the driver's own cache turned off wherever it could do harm.

    Reaching that cache starts the driver, after which a forked child cannot use the GPU. The cache also keeps no
    reports, and programs under a decimal comma leave wrong numbers in it.
    """
    if driver.has_started() and not job.settings.having(Effect.REPORTS) and not process.has_decimal_comma():
        return job.arguments
    return job.arguments_without_driver_cache(release)


def _would_misread_numbers(job: Job) -> bool:
    """Return whether nvJitLink would read a number such as 2.625 as 2.

    It reads numbers with the locale, which may have a decimal comma. cudalink sets the C locale for the calling thread,
    but that does not reach the threads that nvJitLink starts for some options.
    """
    return bool(job.settings.having(Effect.OWN_THREADS)) and process.has_decimal_comma()


def _find_refused_flag(job: Job, release: Release) -> OptionFlag | None:
    """Return the first of the job's flags that nvJitLink does not recognise when it gets that flag alone, or None."""
    _arch, *others = job.flags
    without_options = replace(job, target="cubin", settings=Settings.read(None, LinkerOptions), lto=False)
    for flag in others:
        try:
            _NativeLink(release, [*_arguments_for(without_options, release), flag.text]).close()
        except NativeFailure as failure:
            if failure.status == _UNRECOGNIZED_OPTION:
                return flag
    return None


def _find_unreadable_ltoir(job: Job, release: Release) -> int | None:
    """Return the index of the first LTO-IR input that nvJitLink cannot read when it links that input alone, or None."""
    no_options = Settings.read(None, LinkerOptions)
    for index, source in enumerate(job.sources):
        if source.kind != "ltoir":
            continue
        try:
            _link_once(replace(job, target="ptx", settings=no_options, sources=(source,)), release)
        except NativeFailure as failure:
            if any(sign in failure.log for sign in _SIGNS_OF_UNREADABLE_IR):
                return index
    return None


class _NativeLink:
    """A native handle to which the inputs of a link have been added.

    Only one thread may use a handle: sharing it between threads kills the process. The constructor raises
    `NativeFailure` if nvJitLink refuses a flag or an input.
    """

    def __init__(self, release: Release, flags: Sequence[str], sources: Sequence[Source] = ()) -> None:
        from ctypes import byref, c_char_p, c_size_t, c_void_p

        if stuck_thread not in (None, threading.get_native_id()):
            raise ToolchainError(
                "nvJitLink rejected an input earlier in this process, and would now hang on this thread. "
                "No worker process can be started in its place. Fix that input, and restart the program."
            )
        self.handle = c_void_p()
        self._handle_address = byref(self.handle)
        # nvJitLink points into the flags, the names and the inputs until the handle is destroyed.
        self._flags = (c_char_p * len(flags))(*map(encode, flags))
        self._names = [encode(source.name) for source in sources]
        self._sources = sources
        if status := _function("Create")(self._handle_address, len(flags), self._flags):
            failure = self._failure(status)
            if release >= _DESTROYS_FAILED_HANDLES:
                self.close()
            raise failure
        try:
            add_data = _function("AddData")
            for index, (source, name) in enumerate(zip(sources, self._names, strict=True)):
                # PTX must end in a NUL, and a bytes object has one just past its length.
                size = c_size_t(len(source.data))
                if status := add_data(self.handle, _INPUT_TYPES[source.kind], source.data, size, name):
                    raise self._failure(status, index)
        except BaseException:
            self.close()
            raise

    def _failure(self, status: int, culprit: int | None = None) -> NativeFailure:
        """Return the exception for a status, and note whether nvJitLink has kept its lock.

        `culprit` is the index of the input that was being added.
        """
        global stuck_thread
        log = self._log("ErrorLog") if self.handle else ""
        # An input of the wrong type is refused before the lock is taken.
        if status == _INVALID_INPUT and "does not match type" not in log:
            stuck_thread = threading.get_native_id()
        return NativeFailure(status, _status_name(status), log, culprit)

    def _read(self, what: str, *, required: bool) -> bytes:
        """Return an output or a log, such as "LinkedCubin". Failing to read it is an error only if it is `required`."""
        import ctypes

        size = ctypes.c_size_t()
        status = _function(f"Get{what}Size")(self.handle, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        if size.value and not status:
            status = _function(f"Get{what}")(self.handle, buffer)
        if status and required:
            raise self._failure(status)
        return ctypes.string_at(buffer, size.value)

    def _log(self, which: str) -> str:
        return decode_log(self._read(which, required=False))

    def complete(self, target: str) -> Result:
        """Link the inputs, and return the code for the target, with the logs."""
        if status := _function("Complete")(self.handle):
            raise self._failure(status)
        code = self._read(_OUTPUT_GETTERS[target], required=True)
        return Result(code, self._log("InfoLog"), self._log("ErrorLog"))

    def close(self) -> None:
        if self.handle:
            _function("Destroy")(self._handle_address)
            self.handle.value = None


@functools.cache
def _function(name: str) -> Callable[..., int]:
    """Return the native function whose name is "nvJitLink" followed by `name`."""
    import ctypes

    library = libraries.load_handle("nvJitLink")
    if "LTOIR" in name:
        # Older bindings do not know the functions that return LTO-IR.
        return library[f"nvJitLink{name}"]
    from cuda.bindings._internal import nvjitlink

    return ctypes.CFUNCTYPE(ctypes.c_int)(nvjitlink._inspect_function_pointer(f"__nvJitLink{name}"))


def _status_name(status: int) -> str:
    """Return the name of a status, such as "ERROR_INVALID_INPUT"."""
    from cuda.bindings import nvjitlink

    return next((member.name for member in nvjitlink.Result if member == status), "ERROR")
