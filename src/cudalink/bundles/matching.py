"""Asking bundles for a request's result, and saying why none had it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudalink.backends.base import Result
from cudalink.bundles.bundle import Bundle, Question
from cudalink.cache import older
from cudalink.cache.key import asked_of
from cudalink.errors import ToolchainError
from cudalink.plans import Plan, Request, Toolchain


class Answer(NamedTuple):
    """`plan` is the one with no toolchain. There is a `result`, or else the reason why there is none."""

    plan: Plan
    result: Result | None = None
    why_not: str = ""


def find(bundles: Sequence[Bundle], request: Request) -> Answer:
    plan = request.plan(Toolchain())
    if plan.finished is not None:
        return Answer(plan, plan.finished)
    if reason := plan.why_uncacheable():
        return Answer(plan, why_not=f"no bundle can have it, because {reason}")
    former = older.as_recorded_by_0_2(request)
    former_asked = asked_of(former.plan(Toolchain()).job) if former else None
    found = ask(bundles, Question(asked_of(plan.job), plan.job, former_asked))
    if isinstance(found, Result):
        return Answer(plan, found)
    return Answer(plan, why_not=found)


def ask(bundles: Sequence[Bundle], question: Question) -> Result | str:
    """The first bundle's result, or why none has one."""
    reasons = []
    for bundle in bundles:
        found = bundle._find(question)
        if isinstance(found, Result):
            return found
        reasons.append(f"in {bundle!r}, {found}")
    return "; ".join(reasons)


@contextlib.contextmanager
def saying_what_differed(name: str, why_not: str) -> Iterator[None]:
    """Where a bundle was meant to answer, why it did not matters more than what is not installed."""
    try:
        yield
    except (ToolchainError, ImportError) as error:
        if not why_not:
            raise
        message = f"'{name}' is a miss: {why_not}. Record the bundle again.\nIt cannot be built here either: {error}"
        raise ToolchainError(message, getattr(error, "log", "")) from None
