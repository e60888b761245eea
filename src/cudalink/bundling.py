"""Where a build meets the bundles: those that may answer it, and those that are being recorded."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence

from cudalink.backends.base import Job, Result
from cudalink.cache import defaults, misses
from cudalink.cache.bundle import Bundle
from cudalink.cache.key import Asked, asked_of
from cudalink.cache.portable import Roots
from cudalink.errors import ToolchainError
from cudalink.formats.source import Source
from cudalink.plans import Plan
from cudalink.toolchain import libraries


def choose_plan(portable: Plan, real: Callable[[], Plan], bundles: Sequence[Bundle]) -> Plan:
    """The portable plan with a bundle's answer in it, or else the plan for this machine's toolchain."""
    if portable.ready is not None:
        return portable
    job = portable.job
    if reason := portable.why_uncacheable():
        found: Result | str = f"no bundle can have it, because {reason}" if bundles else ""
    else:
        found = _ask(bundles, asked_of(job), _roots_of(job))
    if isinstance(found, Result):
        plan = portable
        plan.ready = found
        plan.from_bundle = True
    else:
        with saying_what_differed(job.name, found):
            plan = real()
            plan.job.backend.identity()
        plan.bundle_miss = found
    plan.portable = job
    return plan


def _roots_of(job: Job) -> Roots | None:
    return Roots(job) if job.sources[0].kind == "c++" else None


def _ask(bundles: Sequence[Bundle], asked: Asked, roots: Roots | None) -> Result | str:
    reasons = []
    for bundle in bundles:
        found = bundle._find(asked, roots)
        if isinstance(found, Result):
            return found
        reasons.append(f"in {bundle!r}, {found}")
    return "; ".join(reasons)


@contextlib.contextmanager
def saying_what_differed(name: str, bundle_miss: str) -> Iterator[None]:
    """Where a bundle was meant to answer, why it did not matters more than what is not installed."""
    try:
        yield
    except (ToolchainError, ImportError) as error:
        if not bundle_miss:
            raise
        message = (
            f"'{name}' is a miss: {bundle_miss}. Record the bundle again.\nIt cannot be built here either: {error}"
        )
        raise ToolchainError(message, getattr(error, "log", "")) from None


def record(plan: Plan, result: Result) -> Result:
    """Add the result to the bundles that are being recorded. Returns the one to use."""
    if plan.portable is None or not defaults.active_spools():
        return result
    from cudalink.cache import recording

    if option := plan.job.settings.untraceable():
        recording.warn_not_recorded(plan.job.name, f"{option} reads or writes files, or reports times")
        return result
    toolchain = [] if plan.from_bundle else list(plan.job.backend.identity().builds)
    return recording.record(asked_of(plan.portable), result, _roots_of(plan.job), toolchain)


def pack_fatbin(sources: Sequence[Source], bundles: Sequence[Bundle], pack: Callable[[], bytes]) -> bytes:
    """A fatbin is quick to make and is never cached, but a machine with a bundle may have no nvFatbin."""
    asked = Asked("nvFatbin", "fatbin", [], sources)
    result = found = _ask(bundles, asked, None)
    toolchain = []
    if isinstance(result, str):
        if bundles:
            misses.report(sources[0].name, lambda: str(found))
        with saying_what_differed(sources[0].name, result):
            result = Result(pack())
        toolchain = [libraries.require("nvfatbin").build]
    if not defaults.active_spools():
        return result.code
    from cudalink.cache import recording

    return recording.record(asked, result, None, toolchain).code
