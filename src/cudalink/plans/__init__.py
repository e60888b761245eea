"""Requests and plans: what a user asked for, and the job that a toolchain makes of it.

A *request* holds sources, settings and a target. It names no library and no folder of the toolkit, so it means the same
on every machine. `request.plan(toolchain)` gives a *plan*, whose job says which native library runs with which flags.
`request.check(plan, result)` then refuses a result that would be wrong, whether it is new or comes from a cache.

The code in this package is pure: it writes no file, loads no library and runs no job. It learns about the machine only
by asking the `Toolchain` that it is given.

Files, in reading order:

- compile.py: requests for NVRTC and libNVVM, and the checks of their results.
- link.py: requests for nvJitLink and the driver's linker.
- link_checks.py: the faults in a link's inputs and output that the linkers do not report.
- inherit.py: the options of a compile that have to be repeated when its code is linked.
- fatbin.py: requests for nvFatbin.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Protocol

from cudalink.arch import Arch, Release
from cudalink.backends.base import Backend, Job, Result
from cudalink.backends.nvjitlink import NvJitLink
from cudalink.errors import InputError
from cudalink.formats.source import name_of_handwritten_ptx
from cudalink.options.settings import Settings
from cudalink.typing import CompilerBackendType

if TYPE_CHECKING:
    from cudalink.plans.link import LinkInputs
    from cudalink.report import BuildReport, ReportedOrigin

# A link is recorded in a bundle with the flags that this release of nvJitLink would get. Those flags are part of the
# keys of stored bundles, so the release must never change.
_NVJITLINK_IN_BUNDLES = (13, 5)

# How many plans of small compiles a process remembers, each with its cache key.
PLANS_REMEMBERED = 256


class Request(Protocol):
    """Something to build. `CompileRequest`, `LinkRequest` and `FatbinRequest` are the three kinds."""

    @property
    def target(self) -> str:
        """The kind of code that is wanted, such as "cubin"."""

    def plan(self, toolchain: Toolchain) -> Plan:
        """Return the plan for building this request with a toolchain. Raise if the toolchain cannot build it."""

    def check(self, plan: Plan, result: Result) -> None:
        """Raise if the result would be wrong, and warn if it is doubtful. The result may be new or stored."""


class Plan(NamedTuple):
    """How one toolchain builds a request.

    Attributes:
        job: The work for the native library.
        key_notes: Facts besides the job that the result depends on. They become part of the cache key.
        warnings: Messages about the job's options, which are shown for a stored result too.
        debug_source: A file that has to be written because the code's debug information names it.
        finished: The result, if no job has to run. A link whose only input is a finished cubin returns that cubin.
        guessed_nvjitlink: The release of nvJitLink, if it was read from the library's file without loading it. After a
            miss, the pipeline loads the library to confirm the release.
        is_remembered: Whether equal requests get this same plan, so that its cache key is worth remembering too.
    """

    job: Job
    key_notes: tuple[str, ...] = ()
    warnings: Sequence[str] = ()
    debug_source: DebugSource | None = None
    finished: Result | None = None
    guessed_nvjitlink: Release | None = None
    is_remembered: bool = False

    def why_uncacheable(self) -> str | None:
        """Return why no cache or bundle may answer this plan, or None if they may."""
        if option := self.job.settings.first_uncacheable_option():
            return f"{option} reads or writes files, or reports times"
        return None


class DebugSource(NamedTuple):
    """The path and the text of a file that lets a debugger show a source which exists only in memory."""

    path: str
    text: bytes


# Every cache hit makes a Built and then sets its `seconds`, which is several times slower with a NamedTuple.
@dataclass(eq=False, slots=True)
class Built:
    """A checked result, with the request and the plan that it answers.

    Attributes:
        request: The request that was built. It can differ from the request that was made: it may be for an older
            architecture that the GPU can run, or it may be a link with some inputs replaced.
        plan: The plan of that request.
        result: The code and its logs.
        from_bundle: Whether the search of the bundles gave the result: a bundle's build, or a link's input that needs
            no work. The plan is then that for `NOTHING_INSTALLED`.
        served: What a later link has to know about code from a bundle.
        origin: Where the result came from.
        seconds: How long `pipeline.build` took.
        fallbacks: How this request was answered with other code. Unlike the result's fallbacks, these are never stored.
    """

    request: Request
    plan: Plan
    result: Result
    from_bundle: bool = False
    served: ServedCode | None = None
    origin: ReportedOrigin = "built"
    seconds: float = 0.0
    fallbacks: tuple[str, ...] = ()

    def report(self) -> BuildReport:
        """Make the build's report now."""
        return self.report_later()()

    def report_later(self) -> Callable[[], BuildReport]:
        """Return a function that makes the build's report.

        Few reports are read, and making one takes about as long as a cache hit. The function does not refer to the
        job, so an ObjectCode that keeps the function does not keep the sources in memory.
        """
        job, result = self.plan.job, self.result
        log = result.log + result.error_log
        return functools.partial(
            _make_report,
            self.origin,
            self.seconds,
            job.backend,
            not self.from_bundle,
            result.flags or tuple(job.arguments),
            result.fallbacks + self.fallbacks,
            log,
            name_of_handwritten_ptx(job.sources) if log else None,
        )

    def with_fallback(self, name: str) -> Built:
        """Return the build with one more name among the fallbacks of its report."""
        return replace(self, fallbacks=(*self.fallbacks, name))


def _make_report(
    origin: ReportedOrigin,
    seconds: float,
    backend: Backend,
    is_installed: bool,
    flags: tuple[str, ...],
    fallbacks: tuple[str, ...],
    log: str,
    ptx_name: str | None,
) -> BuildReport:
    from cudalink.backends import diagnostics
    from cudalink.report import BuildReport

    library = backend.library_path() if is_installed else None
    found = tuple(diagnostics.parse_log(log, ptx_name))
    return BuildReport(origin, seconds, str(backend.kind), library, flags, fallbacks, found)


class ServedCode(NamedTuple):
    """The origin of code that came from a bundle. It stays with the ObjectCode, and so reaches the link that takes it.

    Another toolchain built such code, so the installed linker may refuse it. The link then uses this record to get
    other code for the same request.

    Attributes:
        request: The request that the code answers. The installed toolchain may be able to build it.
        result: The result that the bundle gave, or None for a fatbin, whose `request` holds the served images.
        of_older_major: The bundle's build of the same request by an older CUDA major, if it has such a build.
    """

    request: Request
    result: Result | None = None
    of_older_major: Result | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle as None. Only this process replaces an input, so a job for a worker need not carry the record."""
        return type(None), ()


class LinkerOverride(NamedTuple):
    """A linker that is used in place of the automatic choice. `origin` is the argument or variable that named it."""

    backend: CompilerBackendType
    origin: str


class LinkerChoice(NamedTuple):
    """The linker for one link.

    Attributes:
        backend: The chosen linker.
        reason: Why it was chosen, in words for the user.
        nvjitlink: The release of the installed nvJitLink, or None if there is none or the probe was not needed.
        is_guess: Whether that release was read from the library's file, and not from the probe.
    """

    backend: Backend
    reason: str
    nvjitlink: Release | None
    is_guess: bool = False


class Toolchain:
    """The questions that a plan may ask about the machine.

    This base class answers as a machine with nothing installed, so its plans are the same everywhere. Bundles identify
    a request by such a plan. Its subclass `linker.InstalledToolchain` answers for the real machine.
    """

    def toolkit_dirs(self) -> tuple[str, ...]:
        """Return the folders of the CUDA and CCCL headers."""
        return ()

    def libdevice(self) -> bytes | None:
        """Return the bitcode of libdevice, the library of math functions for NVVM IR."""
        return None

    def debug_folder(self) -> str | None:
        """Return the folder for the files that `DebugSource` describes, or None if no file is to be written."""
        return None

    def choose_linker(self, inputs: LinkInputs, override: LinkerOverride | None) -> LinkerChoice:
        """Return the linker for these inputs."""
        return LinkerChoice(NvJitLink(_NVJITLINK_IN_BUNDLES), "bundles assume it", _NVJITLINK_IN_BUNDLES)

    def named_linker(self) -> LinkerOverride | None:
        """Return the linker that CUDALINK_BACKEND names, for a link that cudalink starts by itself."""
        return None

    def has_usable_nvjitlink(self) -> bool:
        """Return whether nvJitLink is installed and suits the driver. This never warns."""
        return False

    def without_guessing(self) -> Toolchain:
        """Return this toolchain in a form whose plans never have a `guessed_nvjitlink`."""
        return self


NOTHING_INSTALLED = Toolchain()


def read_target(target_type: object, allowed: Sequence[str], subject: str) -> str:
    """Return a user's `target_type` in lower case. `subject` names what is built, for the error."""
    target = str(target_type).lower()
    if target not in allowed:
        raise InputError(f"Unsupported target_type={target_type!r} for {subject}. Choose from: {', '.join(allowed)}.")
    return target


def arch_for_target(target: str, arch: Arch, settings: Settings) -> Arch:
    """Return the architecture to build a target for.

    A cubin needs a real architecture such as sm_90. If a default is virtual, such as CUDALINK_ARCH=compute_90, its real
    counterpart is used. A virtual architecture that the options name is an error.
    """
    if target != "cubin" or not arch.virtual:
        return arch
    if "arch" in settings.fields:
        raise InputError(f"The target 'cubin' needs a real architecture: use {arch.as_real()}, not {arch}.")
    return arch.as_real()
