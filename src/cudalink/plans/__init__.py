"""A plan fixes the job for one build, and judges its result.

Everything here is pure: it writes no file, loads no library and runs no link. What it has to know about the machine is
handed to it.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cudalink.arch import Arch
from cudalink.backends.base import Job, Result
from cudalink.errors import InputError
from cudalink.object_code import ObjectCode


class DebugSource(NamedTuple):
    """A file that the binary names, and that the build therefore has to write."""

    path: str
    text: bytes


@dataclass(eq=False, repr=False)
class Plan(abc.ABC):
    """`ready` is a result that needs no job at all.

    `key_notes` are what else the result depends on. A plan with `confirm` rests on a guess about the toolchain, and
    may serve a cache lookup only: that function asks the toolchain, and gives the plan to run.

    Where bundles are read or recorded, `portable` is the job as it would be with no toolchain, and `bundle_miss` says
    why no bundle had it. `from_bundle` marks a `ready` result that one did have.
    """

    job: Job
    ready: Result | None = None
    debug_source: DebugSource | None = None
    key_notes: tuple[str, ...] = ()
    confirm: Callable[[], Plan] | None = None
    portable: Job | None = None
    bundle_miss: str = ""
    from_bundle: bool = False

    @abc.abstractmethod
    def check(self, result: Result) -> None:
        """Refuse a result, fresh or cached, or warn about it."""

    @abc.abstractmethod
    def wrap(self, result: Result) -> ObjectCode:
        """The result as the user gets it."""

    def why_uncacheable(self) -> str | None:
        if self.ready is not None:
            return "a finished cubin needs no link"
        if option := self.job.settings.untraceable():
            return f"{option} reads or writes files, or reports times"
        return None


def read_target(target_type: object, allowed: Sequence[str], of: str) -> str:
    target = str(target_type).lower()
    if target not in allowed:
        raise InputError(f"Unsupported target_type={target_type!r} for {of}. Choose from: {', '.join(allowed)}.")
    return target


def require_real_arch(arch: Arch, target: str) -> None:
    if target == "cubin" and arch.virtual:
        raise InputError(f"The target 'cubin' needs a real architecture: use {arch.as_real()}, not {arch}.")
