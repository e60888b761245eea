"""What a backend is, what it is asked, and what it answers. All of these can be pickled."""

from __future__ import annotations

import abc
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from cudalink.arch import Arch, Release
from cudalink.errors import CUDAError
from cudalink.formats.source import Source
from cudalink.options.settings import Flag, Settings
from cudalink.toolchain import libraries
from cudalink.typing import CompilerBackendType

if TYPE_CHECKING:
    from cudalink.includes.manifest import Manifest


class Job(NamedTuple):
    """Everything that is passed to one native library. `name` is what messages call it.

    `reads_headers` is False when no header can be read, and `toolkit_dirs` are searched after the user's folders.
    With `watch`, the result lists the files that it depends on.
    With `keep_pch`, heavy includes go through a PCH that outlives the process. With `share_pch`, one that lasts for
    the batch is worth making, because more sources with the same includes are to come.
    With `afresh`, the library is kept from using the driver's cache of earlier builds, if it can be.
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
    watch: bool = False
    keep_pch: bool = False
    share_pch: bool = False
    afresh: bool = False

    @property
    def flags(self) -> list[Flag]:
        """What the library is given. Decisions are made from the fields above, never from these."""
        return self.backend.flags(self)

    @property
    def arguments(self) -> list[str]:
        return [flag.text for flag in self.flags]

    def arguments_for(self, release: Release) -> list[str]:
        """The arguments for a run on this release. What `afresh` adds cannot change the code, and is in no key."""
        if self.afresh and release >= self.settings.row("no_cache").since:
            return self._replace(settings=self.settings.with_fields(no_cache=True)).arguments
        return self.arguments


class Result(NamedTuple):
    """`lowered` answers the job's name expressions, `release` is NVRTC's, and `manifest` lists what it read.

    `tile_ir` is what NVRTC made of tile code, until that has been assembled.
    """

    code: bytes
    log: str = ""
    error_log: str = ""
    lowered: tuple[bytes, ...] = ()
    kernels: tuple[str, ...] | None = None
    release: Release | None = None
    pch_status: str | None = None
    manifest: Manifest | None = None
    tile_ir: bytes = b""


class NativeFailure(Exception):
    """A status other than success. `culprit` is the index of the source being added, if it failed there.

    A backend may add what it found out afterwards: the `refused_flag`, the index of an `unreadable` source, or the
    `manifest` of what it read.
    """

    refused_flag: Flag | None = None
    unreadable: int | None = None
    manifest: Manifest | None = None

    def __init__(self, status: int, name: str, log: str = "", culprit: int | None = None) -> None:
        super().__init__(status, name, log, culprit)
        self.status = status
        self.name = name
        self.log = log
        self.culprit = culprit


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

    def __init__(self, value: Any, destroy: Callable[[], object]) -> None:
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
    def run(self, job: Job) -> Result:
        """Call the library. Raises `NativeFailure`."""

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

    def records_directory(self, job: Job) -> bool:
        """Whether the output holds the path of the working directory."""
        return False

    def distrusts_driver_cache(self, job: Job) -> bool:
        """Whether the driver's cache of earlier builds could answer this job with another's code."""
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
