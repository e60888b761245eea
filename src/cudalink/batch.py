"""compile_many and compile_each: many programs at once, in worker processes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

from cudalink.backends.base import Result
from cudalink.build import Built
from cudalink.build.caches import CacheArgument, Caches, resolve_caches
from cudalink.build.executor import Executor
from cudalink.build.stream import Limits, build_each
from cudalink.errors import BatchError, CUDAError, InputTypeError
from cudalink.object_code import ObjectCode
from cudalink.plans.compile import CompileRequest
from cudalink.plans.link import LinkRequest
from cudalink.program import Program
from cudalink.typing import Log, ObjectCodeFormatType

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
