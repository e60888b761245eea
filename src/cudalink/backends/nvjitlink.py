"""nvJitLink: the linker that needs no GPU, and does LTO.

Two rejections damage its process for good (seen from 12.4 to 13.5). After a cubin is rejected, a lock stays held, and
every other thread that links waits for ever. After a PTX version is rejected, later links accept undefined symbols in
silence. An unknown architecture, or an input of unknown layout, can also crash it. So the links that it may reject are
risky, and the runner keeps them out of the caller's process.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from ctypes import byref, c_size_t, c_void_p
from dataclasses import replace

from cudalink import formats
from cudalink.arch import NEWEST_KNOWN, Release, dotted, known_to
from cudalink.backends import diagnostics, link_errors
from cudalink.backends.base import Backend, Handle, Identity, Job, NativeFailure, Result, RunOptions
from cudalink.errors import CUDAError, ToolchainError, catchable_as
from cudalink.formats.image import Damaged, is_supplied_by_driver
from cudalink.formats.source import Part, Source, parts_of
from cudalink.formats.text import decode_log, encode
from cudalink.options.linker import LinkerOptions, nvjitlink_flags
from cudalink.options.settings import Flag, Settings
from cudalink.options.table import Effect
from cudalink.toolchain import driver, libraries, process
from cudalink.typing import CompilerBackendType

# The calls into nvJitLink, through the bindings' function pointers.
#
# The bindings' own wrappers free an input's name while nvJitLink still points at it, so that logs blame the wrong
# input, and they drop the handle whose log says why creating it failed.

_UNRECOGNIZED_OPTION = 1
_INVALID_INPUT = 3
_INPUT_TYPES = {"cubin": 1, "ptx": 2, "ltoir": 3, "fatbin": 4, "object": 5, "library": 6}
_OUTPUTS = {"cubin": "LinkedCubin", "ptx": "LinkedPtx", "ltoir": "LinkedLTOIR"}
# Before this release, destroying a handle whose creation failed after -lto was read is a segfault.
_DESTROYS_FAILED_HANDLES = (12, 8)
_SIGNS_OF_UNREADABLE_IR = ("parse ", "NO_MODULE", "IR version")

this_thread = threading.local()
stuck_thread: int | None = None
"""The thread on which nvJitLink rejected machine code. It then keeps a lock for which every other thread waits."""


@functools.cache
def _function(name: str) -> Callable[..., int]:
    library = libraries.native("nvJitLink")
    if "LTOIR" in name:
        # Older bindings do not know these.
        return library[f"nvJitLink{name}"]
    from cuda.bindings._internal import nvjitlink

    return ctypes.CFUNCTYPE(ctypes.c_int)(nvjitlink._inspect_function_pointer(f"__nvJitLink{name}"))


def _status_name(status: int) -> str:
    from cuda.bindings import nvjitlink

    return next((member.name for member in nvjitlink.Result if member == status), "ERROR")


class Link:
    """A native handle with its inputs added. It is used from one thread only: sharing one kills the process."""

    def __init__(self, release: Release, flags: Sequence[str], sources: Sequence[Source] = ()) -> None:
        if stuck_thread not in (None, threading.get_native_id()):
            raise ToolchainError(
                "nvJitLink rejected an input earlier in this process, and would now hang on this thread. "
                "No worker process can be started in its place. Fix that input, and restart the program."
            )
        self.handle = c_void_p()
        # nvJitLink points into these until the handle is destroyed.
        self._flags = (ctypes.c_char_p * len(flags))(*map(encode, flags))
        self._names = [encode(source.name) for source in sources]
        self._sources = sources
        if status := _function("Create")(byref(self.handle), len(flags), self._flags):
            failure = self._failure(status)
            if release >= _DESTROYS_FAILED_HANDLES:
                self.close()
            raise failure
        try:
            for index, (source, name) in enumerate(zip(sources, self._names, strict=True)):
                # PTX must end in a NUL, and a bytes object has one just past its length.
                size = c_size_t(len(source.data))
                if status := _function("AddData")(self.handle, _INPUT_TYPES[source.kind], source.data, size, name):
                    raise self._failure(status, index)
        except BaseException:
            self.close()
            raise

    def _failure(self, status: int, culprit: int | None = None) -> NativeFailure:
        global stuck_thread
        log = self._log("ErrorLog") if self.handle else ""
        # An input of the wrong type is refused before the lock is taken.
        if status == _INVALID_INPUT and "does not match type" not in log:
            stuck_thread = threading.get_native_id()
        return NativeFailure(status, _status_name(status), log, culprit)

    def _read(self, what: str, *, required: bool) -> bytes:
        size = c_size_t()
        status = _function(f"Get{what}Size")(self.handle, byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        if size.value and not status:
            status = _function(f"Get{what}")(self.handle, buffer)
        if status and required:
            raise self._failure(status)
        return ctypes.string_at(buffer, size.value)

    def _log(self, which: str) -> str:
        return decode_log(self._read(which, required=False))

    def complete(self, target: str) -> Result:
        if status := _function("Complete")(self.handle):
            raise self._failure(status)
        code = self._read(_OUTPUTS[target], required=True)
        return Result(code, self._log("InfoLog"), self._log("ErrorLog"))

    def close(self) -> None:
        if self.handle:
            _function("Destroy")(byref(self.handle))
            self.handle = c_void_p()


def would_misread_numbers(job: Job) -> bool:
    return bool(job.settings.having(Effect.OWN_THREADS)) and process.has_decimal_comma()


def arguments_for(job: Job, release: Release) -> list[str]:
    """Return the job's flags, with the driver's own cache turned off wherever it could do harm.

    Reaching that cache starts the driver, after which a forked child cannot use the GPU. The cache also keeps no
    reports, and programs under a decimal comma leave wrong numbers in it.
    """
    if driver.has_started() and not job.settings.having(Effect.REPORTS) and not process.has_decimal_comma():
        return job.arguments
    return job.arguments_without_driver_cache(release)


def run(job: Job, release: Release) -> Result:
    if would_misread_numbers(job):
        raise ToolchainError(
            "With split_compile_extended, nvJitLink would read 2.625 as 2 under this process's locale, and no worker "
            "process can be started. Leave the option out, or call locale.setlocale(locale.LC_NUMERIC, 'C')."
        )
    try:
        return _link(job, release)
    except NativeFailure as failure:
        # The log does not always name the flag or the LTO-IR that was at fault, so each is tried alone.
        if failure.status == _UNRECOGNIZED_OPTION:
            failure.refused_flag = _find_refused_flag(job, release)
        elif "NVVM_COMPILE" in failure.name:
            failure.unreadable = _find_unreadable_ltoir(job, release)
        raise


def _link(job: Job, release: Release) -> Result:
    if job.lto:
        this_thread.has_run_lto = True
    with contextlib.closing(Link(release, arguments_for(job, release), job.sources)) as link:
        return link.complete(job.target)


def _find_refused_flag(job: Job, release: Release) -> Flag | None:
    _arch, *others = job.flags
    without_options = replace(job, target="cubin", settings=Settings.read(None, LinkerOptions), lto=False)
    for flag in others:
        try:
            Link(release, [*arguments_for(without_options, release), flag.text]).close()
        except NativeFailure as failure:
            if failure.status == _UNRECOGNIZED_OPTION:
                return flag
    return None


def _find_unreadable_ltoir(job: Job, release: Release) -> int | None:
    no_options = Settings.read(None, LinkerOptions)
    for index, source in enumerate(job.sources):
        if source.kind != "ltoir":
            continue
        try:
            _link(replace(job, target="ptx", settings=no_options, sources=(source,)), release)
        except NativeFailure as failure:
            if any(sign in failure.log for sign in _SIGNS_OF_UNREADABLE_IR):
                return index
    return None


# nvJitLink: the linker that needs no GPU, and does LTO.

_LTOIR_OUTPUT_SINCE = (13, 3)


class NvJitLink(Backend):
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
            self._require(link_errors.LTOIR_OUTPUT_WORKS, "LTO-IR output")

    def _require(self, needed: Release, what: str) -> None:
        if self.release < needed:
            raise ToolchainError(
                f"{what} needs nvJitLink {dotted(needed)} or newer, but this is {self.describe()}. "
                f"{diagnostics.upgrade('nvJitLink', self.release, needed)}"
            )

    def flags(self, job: Job) -> list[Flag]:
        return nvjitlink_flags(job.settings, job.arch, self.release, lto=job.lto, ptx=job.target == "ptx")

    def supported_archs(self) -> list[int] | None:
        """Look the architectures up in cudalink's tables, as nvJitLink cannot list them. A newer release gives None."""
        return known_to(self.release) if self.release <= NEWEST_KNOWN else None

    def is_risky(self, job: Job) -> bool:

        if stuck_thread is not None or would_misread_numbers(job) or not job.arch.is_known_to(self.release):
            return True
        return any(self._may_reject(part, job) for part in parts_of(job.sources))

    def _may_reject(self, part: Part, job: Job) -> bool:
        if part.source.kind == "ltoir":
            return False
        image = part.unit.pick(job.arch, lto=False)
        if image is None:
            return True
        if image.kind == "ltoir":
            return False
        with formats.blaming(part.label):
            return image.needs is None or image.needs > self.release or image.is_irregular()

    def needs_new_thread(self, job: Job) -> bool:
        """After an LTO link, a mismatched prototype or variable in plain code, linked on that thread, is a segfault.

        A thread that holds nvJitLink's lock has to be used all the same.
        """

        has_plain_code = any(source.kind != "ltoir" for source in job.sources)
        return has_plain_code and hasattr(this_thread, "has_run_lto") and stuck_thread is None

    def distrusts(self, job: Job, result: Result) -> bool:
        """A finished cubin with an undefined symbol is the sign of a process that someone else has damaged."""
        if job.target != "cubin" or job.settings.is_on("incremental"):
            return False
        try:
            symbols = formats.read_image(result.code, "cubin").symbols
        except Damaged:
            return False
        return symbols is not None and not all(map(is_supplied_by_driver, symbols.undefined))

    def run(self, job: Job, options: RunOptions) -> Result:

        return run(job, self.release)

    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        error = link_errors.explain_link_failure(failure, job, self.release, self.describe())
        return catchable_as(error, "cuda.bindings.nvjitlink:nvJitLinkError")

    def open(self, job: Job) -> Handle:

        link = Link(self.release, arguments_for(job, self.release), job.sources)
        return Handle(link.handle.value, link.close)
