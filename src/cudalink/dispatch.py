"""Building a stream of plans several at a time, holding only a few more than are under way."""

from __future__ import annotations

import collections
import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from cudalink.backends.base import Result
from cudalink.build import build
from cudalink.cache.tiers import Tiers
from cudalink.errors import CUDAError, InputError, InputTypeError
from cudalink.plans import Plan
from cudalink.precompiled.opening import cuts_of
from cudalink.runners import Executor, Runner

_IN_FLIGHT = 256
# A PCH adds a third to one compile, and saves three quarters of each later one.
_LATER_USES_PER_PCH = 2

_Item = TypeVar("_Item")


class Limits(NamedTuple):
    """With `in_process`, the plans are built one by one, with no worker of their own."""

    max_workers: int | None = None
    executor: Executor | None = None
    timeout: float | None = None
    in_process: bool = False

    @staticmethod
    def checked(max_workers: Any, executor: Any, timeout: Any) -> Limits:
        if max_workers is not None and (not isinstance(max_workers, int) or max_workers < 1):
            raise InputError(f"max_workers must be a positive int or None, not {max_workers!r}.")
        if executor is not None and not hasattr(executor, "submit"):
            raise InputTypeError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}.")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InputError(f"timeout must be a positive number of seconds or None, not {timeout!r}.")
        if timeout is not None and timeout > threading.TIMEOUT_MAX:
            timeout = None
        return Limits(max_workers, executor, timeout)

    def width(self) -> int:
        if self.in_process:
            return 1
        if self.max_workers is not None:
            return self.max_workers
        if self.executor is not None:
            return _IN_FLIGHT
        try:
            # Unlike os.cpu_count, this heeds the CPU quota of a container.
            from loky import cpu_count
        except ImportError:
            # An install that only serves bundles has no dependencies.
            return 1
        return int(cpu_count())


class _Waiting(NamedTuple):
    """`opening` is equal for plans that may be able to share a PCH."""

    item: Any
    plan: Plan | CUDAError
    opening: bytes | None


def dispatch(
    items: Iterable[_Item], plan_of: Callable[[_Item], Plan | CUDAError], tiers: Tiers, limits: Limits
) -> Generator[tuple[_Item, Result | Exception], None, None]:
    """Yield each item with its result or its error, as they finish. Closing the generator ends the work."""
    width = limits.width()
    upcoming = (_waiting(item, plan_of(item)) for item in items)
    waiting: collections.deque[_Waiting] = collections.deque()
    finished: queue.SimpleQueue[tuple[_Item, Result | Exception]] = queue.SimpleQueue()
    under_way = 0

    def settle(item: _Item, plan: Plan | CUDAError) -> None:
        try:
            finished.put((item, build(plan, tiers, runner) if isinstance(plan, Plan) else plan))
        except Exception as error:
            finished.put((item, error))

    def fill() -> None:
        nonlocal under_way
        while under_way < width:
            waiting.extend(itertools.islice(upcoming, width + _LATER_USES_PER_PCH - len(waiting)))
            if not waiting:
                return
            first = waiting.popleft()
            threading.Thread(target=settle, args=(first.item, _sharing(first, waiting, width)), daemon=True).start()
            under_way += 1

    with Runner(workers=not limits.in_process, executor=limits.executor, timeout=limits.timeout) as runner:
        fill()
        while under_way:
            done = _next_of(finished)
            under_way -= 1
            # The workers stay busy while the caller looks at this one.
            fill()
            yield done


def _waiting(item: object, plan: Plan | CUDAError) -> _Waiting:
    cuts = cuts_of(plan.job.sources[0].data) if isinstance(plan, Plan) and plan.job.reads_headers else []
    return _Waiting(item, plan, cuts[0].prefix if cuts else None)


def _sharing(first: _Waiting, later: Iterable[_Waiting], width: int) -> Plan | CUDAError:
    """Ask for a PCH if it would be used. The other workers start their sources before it is ready."""
    alike = sum(other.opening == first.opening for other in later)
    if not isinstance(first.plan, Plan) or first.opening is None or alike < width - 1 + _LATER_USES_PER_PCH:
        return first.plan
    return replace(first.plan, job=first.plan.job._replace(share_pch=True))


def _next_of(finished: queue.SimpleQueue[_Item]) -> _Item:
    # On Windows, Ctrl-C does not interrupt an endless wait.
    while True:
        try:
            return finished.get(timeout=0.2)
        except queue.Empty:
            continue
