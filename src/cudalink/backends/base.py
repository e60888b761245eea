"""The interface between cudalink and a native library: a `Job` goes into a `Backend`, and a `Result` comes out.

A backend calls its library once and never retries. If the library fails, the backend raises `NativeFailure`, which has
the raw status and log. The retry loop may react to that failure, and in the end the backend's `explain` turns it into
an error for the user. Jobs, results and failures can all be pickled, because a job may run in a worker process.
"""

from __future__ import annotations

import abc
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from cudalink.arch import Arch, Release
from cudalink.cpp.manifest import ListedHeader, Manifest
from cudalink.errors import CUDAError
from cudalink.formats.source import DynamicSharedUsers, Source
from cudalink.options.settings import OptionFlag, Settings
from cudalink.toolchain import libraries
from cudalink.typing import CompilerBackendType, PCHStatusType

# This is the status of NVRTC for a source that has errors.
COMPILATION_FAILED = 6


# A frozen dataclass takes four times as long to make, and every cache hit makes a Job.
@dataclass(eq=False, slots=True)
class Job:
    """The work for one call of a native library. Never change a Job: `dataclasses.replace` makes a changed copy.

    Attributes:
        backend: The library.
        name: What messages call the job.
        target: The kind of output, such as "cubin".
        arch: The architecture to build for.
        settings: The checked options.
        sources: The inputs. For a compile, the main source is first.
        lto: Whether a compile gives LTO-IR, or a link uses link-time optimisation.
        name_expressions: The C++ names that NVRTC is to instantiate and mangle.
        reads_headers: Whether the compile may read a header from disk.
        toolkit_dirs: The folders of CUDA's headers, which are searched after the user's folders.
        fixed_dirs: Folders of headers that are assumed not to change while the process runs, such as CuPy's own.
        host_code_is_skipped: Whether this job was made from a job with ``skip_host_code``, by removing that code.
        fallbacks: The names of the fallbacks that have changed this job, for the build's report.
        flags: The options as the library spells them. They go to the library and into keys, and are never parsed back:
            every decision is made from the other fields.
    """

    backend: Backend
    name: str
    target: str
    arch: Arch
    settings: Settings
    sources: tuple[Source, ...]
    lto: bool = False
    name_expressions: tuple[bytes, ...] = ()
    reads_headers: bool = False
    toolkit_dirs: tuple[str, ...] = ()
    fixed_dirs: tuple[str, ...] = ()
    host_code_is_skipped: bool = False
    fallbacks: tuple[str, ...] = ()
    flags: tuple[OptionFlag, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.flags = tuple(self.backend.flags(self))

    @property
    def arguments(self) -> list[str]:
        """The flags as plain strings."""
        return [flag.text for flag in self.flags]

    @property
    def is_relocatable(self) -> bool:
        """Return whether the code will be linked with other code."""
        return self.lto or self.settings.is_on("relocatable_device_code")

    @property
    def has_cpp20(self) -> bool:
        """Return whether the dialect is C++20 or newer."""
        return (self.settings.get("std") or "").startswith("c++2")

    def with_texts(self, main: bytes, headers: Mapping[str, bytes]) -> Job:
        """Return the job with another text for its main source, and with these headers in memory besides its own."""
        first, *in_memory = self.sources
        texts = {source.name: source.data for source in in_memory} | dict(headers)
        others = (Source(name, "header", text) for name, text in texts.items())
        return replace(self, sources=(first._replace(data=main), *others))

    def arguments_without_driver_cache(self, release: Release) -> list[str]:
        """Return the arguments, with the flag that turns off the driver's own cache if this release has such a flag."""
        no_cache = self.settings.row("no_cache")
        flag = no_cache.spellings[self.backend.kind].flag
        if release < no_cache.since or flag in self.arguments:
            return self.arguments
        return [flag, *self.arguments]

    def with_options(self, **fields: object) -> Job:
        """Return the job with these options set."""
        return replace(self, settings=self.settings.with_fields(**fields))


class RunOptions(NamedTuple):
    """How a job is run. None of this changes what the result should be, so none of it is in a key.

    Attributes:
        list_headers: Whether the result is to have a manifest of the headers that were read.
        keep_pch: Whether heavy includes may go into a precompiled header (PCH) that outlives the process.
        shared_opening: The length of the leading text that this source shares with later jobs of its batch.
        timeout: The seconds after which the job's worker is killed.
        may_trace: Whether NVRTC may be given the undocumented flags that make it list its headers.
    """

    list_headers: bool = False
    keep_pch: bool = False
    shared_opening: int = 0
    timeout: float | None = None
    may_trace: bool = True


class Result(NamedTuple):
    """What a job gave.

    Attributes:
        code: The output.
        log: The compiler's log, or the linker's information log.
        error_log: The linker's error log, which has its warnings after a success.
        lowered: The mangled name for each of the job's name expressions.
        kernels: The kernels, if they cannot be read from the code and the compiler knew them.
        release: The release of NVRTC that compiled the code.
        pch_status: Whether a PCH was written, if the options asked for a PCH.
        listing: NVRTC's own list of the headers that it read.
        manifest: The state of every path that the result depends on, if the headers were listed.
        tile_ir: What NVRTC made of tile code, until that has been assembled.
        dynamic_shared: The kernels of a finished cubin that use dynamic shared memory. None means that the build found
            no such memory or did not look, and that those kernels have to be detected from the cubin alone.
        flags: The flags that the library was given. If this is empty, they are the `arguments` of the planned job.
        fallbacks: The names of the changes that cudalink made to the planned job.
    """

    code: bytes
    log: str = ""
    error_log: str = ""
    lowered: tuple[bytes, ...] = ()
    kernels: tuple[str, ...] | None = None
    release: Release | None = None
    pch_status: PCHStatusType | None = None
    listing: tuple[ListedHeader, ...] = ()
    manifest: Manifest | None = None
    tile_ir: bytes = b""
    dynamic_shared: tuple[str, ...] | None = None
    flags: tuple[str, ...] = ()
    fallbacks: tuple[str, ...] = ()

    def dynamic_shared_users(self, arch: Arch) -> tuple[DynamicSharedUsers, ...]:
        """Return `dynamic_shared` in the form that `LaunchFacts` takes. `arch` is the architecture of the cubin."""
        if self.dynamic_shared is None:
            return ()
        return (DynamicSharedUsers(arch.number, self.dynamic_shared),)


class SourceAdvice(NamedTuple):
    """What can be said about a C++ source that failed, from its text and its log. The error's message is made from it.

    Attributes:
        message: A text that replaces the whole message.
        remedy: A remedy that is certain, and so replaces all guesses.
        guesses: Possible remedies, which are added to the backend's own guesses.
        lacks_nvidias_header: Whether the only error is that a header of NVIDIA's is not installed.
    """

    message: str | None = None
    remedy: str | None = None
    guesses: tuple[str, ...] = ()
    lacks_nvidias_header: bool = False


class NativeFailure(Exception):
    """A native library returned a status other than success. Users never see this: `Backend.explain` replaces it.

    The first four attributes come from the library. The others are set by the code that finds them out afterwards.

    Attributes:
        status: The library's status code.
        name: The name of that status.
        log: The library's log.
        culprit: The index of the source that was being added, if the library failed then.
        refused_flag: The flag that the library does not accept.
        unreadable: The index of a source that the library cannot read.
        advice: A sentence to add to the error.
        about_source: What is known about the C++ source that failed.
        output: The text that NVRTC wrote although preprocessing failed.
        may_be_due_to_tracing: Whether NVRTC may have refused the flags that ask for its list of headers.
        seconds: How long the job ran.
        attempted: For C++, the job of the attempt that failed, which has the flags of its fallbacks.
    """

    advice = ""
    about_source = SourceAdvice()
    output = b""
    may_be_due_to_tracing = False
    seconds = 0.0
    refused_flag: OptionFlag | None = None
    unreadable: int | None = None
    attempted: Job | None = None

    def __init__(self, status: int, name: str, log: str = "", culprit: int | None = None) -> None:
        super().__init__(status, name, log, culprit)
        self.status = status
        self.name = name
        self.log = log
        self.culprit = culprit

    @staticmethod
    def of_compile(log: str) -> NativeFailure:
        """Return the failure that NVRTC gives for a source with these errors."""
        return NativeFailure(COMPILATION_FAILED, "NVRTC_ERROR_COMPILATION", log)


class WorkerLost(NativeFailure):
    """The process that had the job gave no answer. `name` says what became of it, and `log` is what it printed."""

    @classmethod
    def because(cls, cause: str, printed: str = "") -> WorkerLost:
        """Return the failure for a cause, which is a phrase such as "it crashed"."""
        # The bindings' exception for a failed link needs a status, and nvJitLink's "internal error" fits best.
        return cls(6, cause, printed)


class TimedOut(WorkerLost):
    """The job took longer than it was allowed, and its process was killed."""


class Identity(NamedTuple):
    """The exact build of a backend, which is part of a cache key.

    Attributes:
        builds: The build IDs of the libraries and programs that make the output.
        library: The main library's file, or None for the driver's linker.
    """

    builds: tuple[str, ...]
    library: libraries.Library | None

    @staticmethod
    def of_library(name: str) -> Identity:
        """Return the identity of the library with this name. Raise a ToolchainError if it is not installed."""
        library = libraries.require(name)
        return Identity((library.build,), library)


class Handle:
    """A native object as the bindings represent it. It is destroyed with this object."""

    def __init__(self, value: object, destroy: Callable[[], object]) -> None:
        self.value = value
        self._destroy = destroy

    def __del__(self) -> None:
        # At exit the library may have been torn down already, and the system frees the memory anyway.
        if not sys.is_finalizing():
            self._destroy()


class Backend(abc.ABC):
    """One native library.

    Only runners/here.py calls `run` and `open`, because it prepares the thread for the library.

    Attributes:
        kind: The library's name.
        needs_gpu: Whether the library needs the calling thread's CUDA context.
        failure_harms_process: Whether a failed job leaves the library in a bad state, so that its worker has to end.
    """

    kind: ClassVar[CompilerBackendType]
    needs_gpu: ClassVar[bool] = False
    failure_harms_process: ClassVar[bool] = False

    @abc.abstractmethod
    def identity(self) -> Identity:
        """Return which build of the library this process would use. A library from a wheel is not loaded for this."""

    @abc.abstractmethod
    def flags(self, job: Job) -> list[OptionFlag]:
        """Return the job's options, as the library spells them."""

    @abc.abstractmethod
    def run(self, job: Job, options: RunOptions) -> Result:
        """Call the library once. Raises `NativeFailure`."""

    @abc.abstractmethod
    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        """Return the error for a failure, which names the input, the cause and the remedy."""

    def library_path(self) -> str | None:
        """Return the path of the library's file."""
        library = self.identity().library
        return library.path if library else None

    def open(self, job: Job) -> Handle:
        """Return a native handle that holds the job's sources. Only the backends of Program and Linker have this."""
        raise NotImplementedError

    def check(self, job: Job) -> None:  # noqa: B027
        """Refuse a job that this backend is known not to support."""

    def check_options(self, settings: Settings) -> None:  # noqa: B027
        """Refuse the options that this backend could honour for no target."""

    def warn_about_options(self, settings: Settings) -> None:  # noqa: B027
        """Warn about the options that this backend ignores."""

    def supported_archs(self) -> Sequence[int] | None:
        """Return the numbers of the architectures that the library can build for.

        None means that an older architecture is never substituted for a GPU that the library does not know.
        """
        return None

    def records_directory(self, job: Job) -> bool:
        """Return whether the output holds the path of the working directory."""
        return False

    def is_risky(self, job: Job) -> bool:
        """Return whether the job has to run in a worker, because it may crash this process or be misled by it."""
        return False

    def needs_new_thread(self, job: Job) -> bool:
        """Return whether an earlier job has left the calling thread unfit for this job."""
        return False

    def needs_rerun_in_worker(self, job: Job, result: Result) -> bool:
        """Return whether a result from this process may be wrong, so that the job has to run again in a worker."""
        return False
