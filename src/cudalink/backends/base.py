"""What a backend is, what it is asked, and what it answers. All of these can be pickled."""

from __future__ import annotations

import abc
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, NamedTuple

from cudalink.arch import Arch, Release
from cudalink.cpp.manifest import Include, Manifest
from cudalink.errors import CUDAError
from cudalink.formats.source import DynamicSharedUsers, Source
from cudalink.options.settings import Flag, Settings
from cudalink.toolchain import libraries
from cudalink.typing import CompilerBackendType, PCHStatusType

# This is the status of NVRTC for a source that has errors.
COMPILATION_FAILED = 6


@dataclass(frozen=True, eq=False)
class Job:
    """What one native library is to build. `name` is what messages call it.

    `reads_headers` is False when no header can be read, and `toolkit_dirs` are searched after the user's folders.
    `fixed_dirs` have a front end's own headers, which are taken not to change while the process runs.
    `host_code_is_skipped` marks the job that is made from one with `skip_host_code`.
    `flags` are for the library and for keys. Decisions are made from the other fields.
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
    flags: tuple[Flag, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "flags", tuple(self.backend.flags(self)))

    @property
    def arguments(self) -> list[str]:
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
        return replace(self, settings=self.settings.with_fields(**fields))


class RunOptions(NamedTuple):
    """How a job is run. None of this changes what its result should be, so none of it is in a key.

    With `list_headers`, the result has a manifest. With `keep_pch`, heavy includes go through a PCH that outlives the
    process. `shared_opening` is how many bytes at the start of the source later jobs of the batch will have too.
    A worker is killed after `timeout` seconds. Without `may_trace`, NVRTC is not asked which headers it reads.
    """

    list_headers: bool = False
    keep_pch: bool = False
    shared_opening: int = 0
    timeout: float | None = None
    may_trace: bool = True


class Result(NamedTuple):
    """`lowered` answers the job's name expressions, and `release` is NVRTC's.

    `listing` is NVRTC's own list of the headers that it read, and `manifest` is all that the result depends on.
    `tile_ir` is what NVRTC made of tile code, until that has been assembled.
    `dynamic_shared` lists the kernels of a finished cubin that use dynamic shared memory. If it is None, the build
    found no such memory or did not look, and those kernels are detected from the cubin alone.
    """

    code: bytes
    log: str = ""
    error_log: str = ""
    lowered: tuple[bytes, ...] = ()
    kernels: tuple[str, ...] | None = None
    release: Release | None = None
    pch_status: PCHStatusType | None = None
    listing: tuple[Include, ...] = ()
    manifest: Manifest | None = None
    tile_ir: bytes = b""
    dynamic_shared: tuple[str, ...] | None = None

    def dynamic_shared_users(self, arch: Arch) -> tuple[DynamicSharedUsers, ...]:
        """Return `dynamic_shared` in the form that `LaunchFacts` takes. `arch` is the architecture of the cubin."""
        if self.dynamic_shared is None:
            return ()
        return (DynamicSharedUsers(arch.number, self.dynamic_shared),)


class SourceAdvice(NamedTuple):
    """What is known about a C++ source that failed, apart from the compiler and its options.

    `message` replaces the whole text of the error. `remedy` is certain, so it replaces all guesses, and `guesses` join
    the backend's own. `lacks_nvidias_header` means that the only error is a header of NVIDIA's that is not installed.
    """

    message: str | None = None
    remedy: str | None = None
    guesses: tuple[str, ...] = ()
    lacks_nvidias_header: bool = False


class NativeFailure(Exception):
    """A status other than success. `culprit` is the index of the source being added, if it failed there.

    What is found out afterwards may be added: the `refused_flag`, the index of an `unreadable` source, `advice`, or
    what is known `about_source`. `output` is the text that NVRTC wrote although preprocessing failed.
    `may_be_due_to_tracing` means that NVRTC may have refused the flags that ask for its list of headers.
    `seconds` is how long the job ran.
    """

    advice = ""
    about_source = SourceAdvice()
    output = b""
    may_be_due_to_tracing = False
    seconds = 0.0
    refused_flag: Flag | None = None
    unreadable: int | None = None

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
        # The bindings' exception for a failed link needs a status, and nvJitLink's "internal error" fits best.
        return cls(6, cause, printed)


class TimedOut(WorkerLost):
    """The job took longer than it was allowed, and its process was killed."""


class Identity(NamedTuple):
    """The exact build of a backend, as it goes into a cache key. `library` is None for the driver."""

    builds: tuple[str, ...]
    library: libraries.Library | None

    @staticmethod
    def of_library(name: str) -> Identity:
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
    """One native library. Only a runner calls `run`, because the libraries depend on the state of their process."""

    kind: ClassVar[CompilerBackendType]
    needs_gpu: ClassVar[bool] = False
    failure_harms_process: ClassVar[bool] = False

    @abc.abstractmethod
    def identity(self) -> Identity:
        """Which build of the library this process would use. It loads nothing that comes from a wheel."""

    @abc.abstractmethod
    def check(self, job: Job) -> None:
        """Refuse a job that this backend is known not to support."""

    @abc.abstractmethod
    def flags(self, job: Job) -> list[Flag]:
        """The job's options, as the library spells them."""

    @abc.abstractmethod
    def run(self, job: Job, options: RunOptions) -> Result:
        """Call the library once. Raises `NativeFailure`."""

    @abc.abstractmethod
    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        """An error that names the input, the cause and the remedy."""

    @abc.abstractmethod
    def open(self, job: Job) -> Handle:
        """A native handle that holds the job's sources."""

    def check_options(self, settings: Settings) -> None:  # noqa: B027
        """Refuse the options that this backend could honour for no target."""

    def warn_about_options(self, settings: Settings) -> None:  # noqa: B027
        """Warn about the options that it ignores."""

    def supported_archs(self) -> Sequence[int] | None:
        """Return the numbers of the architectures that the library can build for.

        None means that an older architecture is never substituted for a GPU that the library does not know.
        """
        return None

    def records_directory(self, job: Job) -> bool:
        """Whether the output holds the path of the working directory."""
        return False

    def is_risky(self, job: Job) -> bool:
        """Whether the job may harm the caller's process, or be led astray by it."""
        return False

    def needs_new_thread(self, job: Job) -> bool:
        """Whether an earlier job has left this thread unfit for this one."""
        return False

    def distrusts(self, job: Job, result: Result) -> bool:
        """Whether a result from the caller's process has to be made again in a clean one."""
        return False
