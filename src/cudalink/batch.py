"""compile_many and compile_each: many programs at once, in worker processes."""

from __future__ import annotations

import collections
import contextlib
import itertools
import queue
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar, cast

from cudalink.backends.base import Result, RunOptions
from cudalink.errors import BatchError, CUDAError, InputError, InputTypeError
from cudalink.object_code import ObjectCode
from cudalink.pch.opening import cuts_of
from cudalink.pipeline import Built, build
from cudalink.pipeline.caches import CacheArgument, Caches, resolve_caches
from cudalink.pipeline.executor import Executor, OnExecutor
from cudalink.pipeline.runner import LocalRunner, Runner
from cudalink.plans.compile import CompileRequest
from cudalink.plans.link import LinkRequest
from cudalink.program import Program
from cudalink.runners import pool
from cudalink.typing import Log, ObjectCodeFormatType

# Building a stream of requests several at a time, holding only a few more than are under way.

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
    pool.install_hooks()
    upcoming = iter(items)
    waiting: collections.deque[_Item] = collections.deque()
    openings = _Openings(uses_needed=width - 1 + _LATER_USES_PER_PCH)
    finished: queue.SimpleQueue[tuple[_Item, Built | Exception]] = queue.SimpleQueue()
    under_way = 0

    def settle(item: _Item, options: RunOptions) -> None:
        request = item.request
        try:
            with pool.held_back():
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


# compile_many and compile_each: many programs at once, in worker processes.

Programs = Iterable[Program | tuple[Program, Sequence[str | bytes]]]

_FAILURES_SHOWN = 5


@dataclass(frozen=True)
class Outcome:
    """What became of the program at `index`. Exactly one of `code` and `error` is None. `log` is the compiler's."""

    index: int
    code: ObjectCode | None
    error: Exception | None
    log: str


class Order(NamedTuple):
    program: Program
    target_type: str
    name_expressions: Sequence[str | bytes] = ()
    log_filter: Callable[[str], str] | None = None


class _Ticket(NamedTuple):
    """An order with its position, and its request or the reason why it has none."""

    position: int
    program: Program
    request: CompileRequest | LinkRequest | CUDAError


def compile_each(
    programs: Programs,
    target_type: ObjectCodeFormatType | str,
    *,
    cache: CacheArgument = None,
    max_workers: int | None = None,
    executor: Executor | None = None,
    timeout: float | None = None,
) -> Iterator[Outcome]:
    """Compile each program, or each (program, name_expressions) pair, and yield the outcomes as they finish.

    `programs` is read only a little ahead of the work, so it may be endless. Leaving the loop stops the work.
    A program that takes more than `timeout` seconds is killed, and its error is also a TimeoutError.
    """
    limits = Limits.checked(max_workers, executor, timeout)
    return _each(_orders(programs, target_type), resolve_caches(cache), limits)


def compile_many(
    programs: Programs,
    target_type: ObjectCodeFormatType | str,
    *,
    cache: CacheArgument = None,
    max_workers: int | None = None,
    executor: Executor | None = None,
    timeout: float | None = None,
    progress: bool = False,
) -> list[ObjectCode]:
    """Compile each program, or each (program, name_expressions) pair, and return the results in order.

    The work goes to `max_workers` new processes (default: one per core), or to `executor`, which is left running.
    If any program fails, or takes more than `timeout` seconds, the rest still finish, and a `BatchError` carries their
    results. `progress` shows a bar, in a terminal or a notebook.
    """
    orders = list(_orders(programs, target_type))
    limits = Limits.checked(max_workers, executor, timeout)
    if not progress:
        return build_all(orders, resolve_caches(cache), limits)
    from tqdm.auto import tqdm

    with tqdm(total=len(orders), desc="compiling", unit="program") as bar:
        return build_all(orders, resolve_caches(cache), limits, on_done=bar.update)


def _orders(programs: Programs, target_type: str) -> Iterator[Order]:
    if isinstance(programs, Program):
        raise InputTypeError("programs must be a list of Programs, not one Program.")
    return (_order(index, item, target_type) for index, item in enumerate(programs))


def _order(index: int, item: object, target_type: str) -> Order:
    match item:
        case Program():
            return Order(item, target_type)
        case (Program() as program, expressions):
            return Order(program, target_type, cast("Sequence[str | bytes]", expressions))
    raise InputTypeError(f"Item {index} is {item!r}, not a Program or a (Program, name_expressions) pair.")


def _ticket(position: int, order: Order) -> _Ticket:
    try:
        request = order.program._request(order.target_type, order.name_expressions)
    except CUDAError as error:
        return _Ticket(position, order.program, error)
    if isinstance(request, CompileRequest):
        request = request._replace(log_filter=order.log_filter)
    return _Ticket(position, order.program, request)


def _identity(ticket: _Ticket) -> object:
    """A value that is equal for tickets that one build can answer."""
    request = ticket.request
    if isinstance(request, CUDAError) or request.inputs.settings.untraceable():
        return ticket.position
    inputs = request.inputs
    sources = tuple((source.name, source.kind, source.data) for source in inputs.sources)
    expressions = request.expressions if isinstance(request, CompileRequest) else ()
    return sources, repr(inputs.settings.fields), inputs.arch, request.target, expressions


def _each(orders: Iterable[Order], caches: Caches, limits: Limits) -> Iterator[Outcome]:
    tickets = (_ticket(position, order) for position, order in enumerate(orders))
    with contextlib.closing(build_each(tickets, caches, limits)) as finished:
        for ticket, built in finished:
            yield _outcome(ticket, _naming_macros(built, ticket.program))


def build_all(
    orders: Sequence[Order],
    caches: Caches,
    limits: Limits,
    *,
    list_headers: bool = False,
    logs: Log | None = None,
    on_done: Callable[[int], object] = lambda count: None,
    on_result: Callable[[Result], object] = lambda result: None,
) -> list[ObjectCode]:
    """Equal orders are built once. `on_done` is told how many more orders have been settled."""
    groups: dict[object, list[_Ticket]] = {}
    for position, order in enumerate(orders):
        ticket = _ticket(position, order)
        groups.setdefault(_identity(ticket), []).append(ticket)
    outcomes = []
    firsts = (group[0] for group in groups.values())
    with contextlib.closing(build_each(firsts, caches, limits, list_headers=list_headers)) as finished:
        for first, built in finished:
            group = groups[_identity(first)]
            built = _naming_macros(built, first.program)
            outcomes += [_outcome(ticket, built) for ticket in group]
            on_done(len(group))
            if isinstance(built, Built):
                on_result(built.result)
    outcomes.sort(key=lambda outcome: outcome.index)
    if logs is not None:
        logs.write("".join(outcome.log for outcome in outcomes if outcome.code and outcome.log.strip()))
    if any(outcome.error for outcome in outcomes):
        raise _batch_error(orders, outcomes)
    return [outcome.code for outcome in outcomes if outcome.code]


def _naming_macros(built: Built | Exception, program: Program) -> Built | Exception:
    """Variants often differ in nothing else."""
    if isinstance(built, CUDAError) and (macros := program._settings.texts("define_macro")):
        built.args = (f"{built}\nThe macros are: {', '.join(macros)}",)
    return built


def _outcome(ticket: _Ticket, built: Built | Exception) -> Outcome:
    if isinstance(built, Exception):
        return Outcome(ticket.position, None, built, getattr(built, "log", ""))
    assert not isinstance(ticket.request, CUDAError)
    ticket.program._note(built)
    return Outcome(ticket.position, ticket.request.wrap(built.plan, built.result), None, built.result.log)


def _batch_error(orders: Sequence[Order], outcomes: list[Outcome]) -> BatchError:
    errors = {outcome.index: outcome.error for outcome in outcomes if outcome.error}
    labels = {position: f"'{orders[position].program._name}' (program {position})" for position in errors}
    summary = f"{len(errors)} of {len(orders)} programs failed: {', '.join(labels.values())}."
    details = [f"{labels[position]}: {error}" for position, error in errors.items()]
    log = "".join(outcome.log for outcome in outcomes if outcome.error)
    failure = BatchError("\n\n".join([summary, *details[:_FAILURES_SHOWN]]), log)
    failure.results = [outcome.code for outcome in outcomes]
    failure.errors = errors
    return failure
