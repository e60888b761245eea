"""Building a stream of requests several at a time, holding only a few more than are under way."""

from __future__ import annotations

import collections
import contextlib
import itertools
import queue
import threading
from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeVar

from cudalink.backends.base import RunOptions
from cudalink.build import Built, build
from cudalink.build.caches import Caches
from cudalink.build.executor import Executor, OnExecutor
from cudalink.build.runner import LocalRunner, Runner
from cudalink.errors import CUDAError, InputError, InputTypeError
from cudalink.pch.opening import cuts_of
from cudalink.plans.compile import CompileRequest
from cudalink.plans.link import LinkRequest
from cudalink.runners import forks

_IN_FLIGHT = 256
# A PCH adds a third to one compile, and saves three quarters of each later one.
_LATER_USES_PER_PCH = 2


class Item(Protocol):
    @property
    def request(self) -> CompileRequest | LinkRequest | CUDAError:
        """What to build, or why that cannot be asked for."""


_Item = TypeVar("_Item", bound=Item)
_Value = TypeVar("_Value")


class Limits(NamedTuple):
    """With `in_process`, the requests are built one by one, with no worker of their own."""

    max_workers: int | None = None
    executor: Executor | None = None
    timeout: float | None = None
    in_process: bool = False

    @staticmethod
    def checked(max_workers: int | None, executor: Executor | None, timeout: float | None) -> Limits:
        if max_workers is not None and (not isinstance(max_workers, int) or max_workers < 1):
            raise InputError(f"max_workers must be a positive int or None, not {max_workers!r}.")
        if executor is not None and not hasattr(executor, "submit"):
            raise InputTypeError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}.")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
            raise InputError(f"timeout must be a positive number of seconds or None, not {timeout!r}.")
        if timeout is not None and timeout > threading.TIMEOUT_MAX:
            timeout = None
        return Limits(max_workers, executor, timeout)

    def runner(self) -> Runner:
        if self.executor is not None:
            return OnExecutor(self.executor)
        return LocalRunner() if self.in_process else LocalRunner.with_own_workers()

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


def build_each(
    items: Iterable[_Item], caches: Caches, limits: Limits, *, list_headers: bool = False
) -> Generator[tuple[_Item, Built | Exception], None, None]:
    """Yield each item with its result or its error, as they finish. Closing the generator ends the work."""
    width = limits.width()
    forks.install_hooks()
    upcoming = iter(items)
    waiting: collections.deque[_Item] = collections.deque()
    openings = _Openings(uses_needed=width - 1 + _LATER_USES_PER_PCH)
    finished: queue.SimpleQueue[tuple[_Item, Built | Exception]] = queue.SimpleQueue()
    under_way = 0

    def settle(item: _Item, options: RunOptions) -> None:
        request = item.request
        try:
            with forks.held_back():
                outcome = request if isinstance(request, Exception) else build(request, caches, options, runner)
        except Exception as error:
            finished.put((item, error))
        else:
            finished.put((item, outcome))

    def fill() -> None:
        nonlocal under_way
        while under_way < width:
            for item in itertools.islice(upcoming, width + _LATER_USES_PER_PCH - len(waiting)):
                waiting.append(item)
                openings.add(item)
            if not waiting:
                return
            options = RunOptions(list_headers, shared_opening=openings.take_first(), timeout=limits.timeout)
            threading.Thread(target=settle, args=(waiting.popleft(), options), daemon=True).start()
            under_way += 1

    with contextlib.closing(limits.runner()) as runner:
        fill()
        while under_way:
            done = _next_of(finished)
            under_way -= 1
            # The workers stay busy while the caller looks at this one.
            fill()
            yield done


class _Openings:
    """The leading includes of the sources that wait. Those that enough of them share are worth a PCH.

    The other workers start their sources before a PCH is ready, so `uses_needed` has to count those too.
    """

    def __init__(self, uses_needed: int) -> None:
        self._uses_needed = uses_needed
        self._waiting: collections.deque[Sequence[bytes]] = collections.deque()
        self._shared: set[bytes] = set()

    def add(self, item: Item) -> None:
        cuts = []
        if isinstance(item.request, CompileRequest) and item.request.inputs.reads_headers:
            cuts = cuts_of(item.request.inputs.sources[0].data)[1:]
        self._waiting.append([cut.prefix for cut in cuts])

    def take_first(self) -> int:
        """The length of the first source's longest opening that is shared, or 0."""
        for opening in reversed(self._waiting.popleft()):
            if opening in self._shared or sum(opening in later for later in self._waiting) >= self._uses_needed:
                self._shared.add(opening)
                return len(opening)
        return 0


def _next_of(finished: queue.SimpleQueue[_Value]) -> _Value:
    # On Windows, Ctrl-C does not interrupt an endless wait.
    while True:
        try:
            return finished.get(timeout=0.2)
        except queue.Empty:
            continue
