"""A request says what was asked for. With a toolchain it gives a plan, which fixes the job.

Everything here is pure: it writes no file, loads no library and runs no link. What it has to know about the machine, it
asks of the toolchain that it is handed.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from cudalink.arch import Arch, Release
from cudalink.backends.base import Job, Result
from cudalink.errors import InputError
from cudalink.options.settings import Settings
from cudalink.typing import CompilerBackendType

# The flags of this release are in the keys of stored bundles, so it must never change.
_NVJITLINK_IN_BUNDLES = (13, 5)


class Override(NamedTuple):
    """A linker that the user named, and the argument or variable that named it."""

    backend: CompilerBackendType
    origin: str


class Linkers(NamedTuple):
    """The releases of the two linkers, or None for one that is not there.

    `guessed` marks a release of nvJitLink that was read from its file, and not from the probe.
    """

    nvjitlink: Release | None
    driver: Release | None
    override: Override | None = None
    guessed: bool = False

    @property
    def driver_major(self) -> int | None:
        return self.driver[0] if self.driver else None


class Toolchain:
    """What a plan may ask about the machine. This one has nothing installed: bundles know a request by its plans."""

    def toolkit_dirs(self) -> tuple[str, ...]:
        return ()

    def libdevice(self) -> bytes | None:
        return None

    def debug_folder(self) -> str | None:
        """Where a source that exists only in memory is written, for debuggers to show."""
        return None

    def linkers(self, override: Override | None) -> Linkers:
        return Linkers(_NVJITLINK_IN_BUNDLES, None)


class DebugSource(NamedTuple):
    """A file that the binary names, and that the build therefore has to write."""

    path: str
    text: bytes


class Plan(NamedTuple):
    """`key_notes` are what the result depends on besides the job, and `warnings` are about its options.

    `finished` is a result that needs no job at all. `guessed_nvjitlink` is set if the plan rests on a release that the
    probe has not confirmed, which is enough for a cache lookup. `names` is the symbol mapping of a link's inputs.
    """

    job: Job
    key_notes: tuple[str, ...] = ()
    warnings: Sequence[str] = ()
    debug_source: DebugSource | None = None
    finished: Result | None = None
    guessed_nvjitlink: Release | None = None
    names: dict[str | bytes, bytes] | None = None

    def why_uncacheable(self) -> str | None:
        if option := self.job.settings.untraceable():
            return f"{option} reads or writes files, or reports times"
        return None


class Request(Protocol):
    """Sources, settings and a target."""

    def plan(self, toolchain: Toolchain) -> Plan:
        """Raises if the toolchain cannot do it."""

    def check(self, plan: Plan, result: Result) -> None:
        """Refuse a result, fresh or stored, or warn about it."""


def read_target(target_type: object, allowed: Sequence[str], of: str) -> str:
    target = str(target_type).lower()
    if target not in allowed:
        raise InputError(f"Unsupported target_type={target_type!r} for {of}. Choose from: {', '.join(allowed)}.")
    return target


def arch_for(target: str, arch: Arch, settings: Settings) -> Arch:
    """A cubin needs a real architecture. A default that is virtual stands for its real one."""
    if target != "cubin" or not arch.virtual:
        return arch
    if "arch" in settings.fields:
        raise InputError(f"The target 'cubin' needs a real architecture: use {arch.as_real()}, not {arch}.")
    return arch.as_real()
