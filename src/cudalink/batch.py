"""compile_many: many programs at once, in worker processes."""

from __future__ import annotations

import collections
import re
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cudalink.backends.base import Result
from cudalink.build import build
from cudalink.cache.base import CacheArgument, Store
from cudalink.cache.defaults import resolve_store
from cudalink.cache.key import key_of
from cudalink.errors import BatchError, CUDAError, InputError, InputTypeError
from cudalink.object_code import ObjectCode
from cudalink.plans import Plan
from cudalink.program import Program
from cudalink.runners import Executor, Runner
from cudalink.typing import ObjectCodeFormatType

_FAILURES_SHOWN = 5
_IN_FLIGHT = 256
# A PCH costs each worker most of a compile to make, and saves about 70% of each later one.
_SOURCES_PER_PCH = 3
_OPENING = rb"(?s)(?:\s++|//[^\n]*+|/\*.*?\*/|#(?:[^\n\\]++|\\.)*)*"
_DIRECTIVE = rb"(?m)^[ \t]*+#.*"


class Order(NamedTuple):
    program: Program
    target_type: str
    name_expressions: object = ()


class _Work(NamedTuple):
    """One plan, and the positions of the orders that it serves."""

    plan: Plan
    positions: list[int]


def compile_many(
    programs: Iterable[Program | tuple[Program, Sequence[str | bytes]]],
    target_type: ObjectCodeFormatType | str,
    *,
    cache: CacheArgument = None,
    max_workers: int | None = None,
    executor: Executor | None = None,
) -> list[ObjectCode]:
    """Compile each program, or each (program, name_expressions) pair, and return the results in order.

    The work goes to `max_workers` new processes (default: one per core), or to `executor`, which is left running.
    If any program fails, the rest still finish, and a `BatchError` carries their results.
    """
    if isinstance(programs, Program):
        raise InputTypeError("programs must be a list of Programs, not one Program.")
    orders = []
    for index, item in enumerate(programs):
        match item:
            case Program():
                orders.append(Order(item, target_type))
            case (Program() as program, expressions):
                orders.append(Order(program, target_type, expressions))
            case _:
                raise InputTypeError(f"Item {index} is {item!r}, not a Program or a (Program, name_expressions) pair.")
    return build_all(orders, resolve_store(cache), max_workers, executor)


def build_all(
    orders: Sequence[Order],
    store: Store | None,
    max_workers: int | None,
    executor: Executor | None = None,
    *,
    logs: Any = None,
    on_done: Callable[[int], None] = lambda count: None,
) -> list[ObjectCode]:
    """`on_done` is told, from any thread, how many more orders have been settled."""
    if max_workers is not None and (not isinstance(max_workers, int) or max_workers < 1):
        raise InputError(f"max_workers must be a positive int or None, not {max_workers!r}.")
    if executor is not None and not hasattr(executor, "submit"):
        raise InputTypeError(f"executor must be a concurrent.futures.Executor, not {type(executor).__name__}.")
    plans: dict[int, Plan] = {}
    outcomes: dict[int, Result | Exception] = {}
    distinct: dict[object, _Work] = {}
    for position, order in enumerate(orders):
        try:
            plan = plans[position] = order.program._plan(order.target_type, order.name_expressions)
            identity = position if plan.why_uncacheable() else key_of(plan)
            distinct.setdefault(identity, _Work(plan, [])).positions.append(position)
        except CUDAError as error:
            outcomes[position] = error

    def settle(work: _Work) -> None:
        outcome: Result | Exception
        try:
            outcome = build(work.plan, store, runner)
        except Exception as error:
            outcome = error
        outcomes.update(dict.fromkeys(work.positions, outcome))
        on_done(len(work.positions))

    at_once = min(len(distinct), max_workers or _default_width(executor))
    with Runner(workers=True, executor=executor) as runner:
        _drain(_schedule(distinct.values(), at_once), at_once, settle)
    return _collect(orders, plans, outcomes, logs)


def _default_width(executor: Executor | None) -> int:
    if executor is not None:
        return _IN_FLIGHT
    # Unlike os.cpu_count, this heeds the CPU quota of a container.
    from loky import cpu_count

    return int(cpu_count())


def _schedule(works: Iterable[_Work], workers: int) -> collections.deque[_Work]:
    """Put the sources that can share a PCH next to each other, and ask for one where it would pay."""
    groups: dict[object, list[_Work]] = {}
    for work in works:
        groups.setdefault(_pch_group(work.plan), []).append(work)
    queue: collections.deque[_Work] = collections.deque()
    for key, group in groups.items():
        if key is not None and len(group) >= _SOURCES_PER_PCH * workers:
            queue.extend(map(_sharing_pch, group))
        else:
            queue.extend(group)
    return queue


def _sharing_pch(work: _Work) -> _Work:
    job = work.plan.job._replace(share_pch=True)
    return work._replace(plan=replace(work.plan, job=job))


def _pch_group(plan: Plan) -> object:
    """Equal for plans that can share a PCH: the same flags and the same opening directives. None if it has no use."""
    job = plan.job
    if not job.reads_headers or plan.why_uncacheable():
        return None
    main, *headers = job.sources
    opening = re.match(_OPENING, main.data)
    directives = re.findall(_DIRECTIVE, opening[0]) if opening else []
    if not any(b"include" in directive for directive in directives):
        return None
    return tuple(job.arguments), tuple(headers), tuple(directives)


def _drain(queue: collections.deque[_Work], at_once: int, settle: Callable[[_Work], None]) -> None:
    def take_until_empty() -> None:
        while True:
            try:
                work = queue.popleft()
            except IndexError:
                return
            settle(work)

    threads = [threading.Thread(target=take_until_empty, daemon=True) for _ in range(at_once)]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            # On Windows, Ctrl-C does not interrupt an endless wait.
            while thread.is_alive():
                thread.join(0.2)
    finally:
        queue.clear()


def _collect(
    orders: Sequence[Order], plans: dict[int, Plan], outcomes: dict[int, Result | Exception], logs: Any
) -> list[ObjectCode]:
    results: list[Any] = [None] * len(orders)
    errors: dict[int, Exception] = {}
    for position, order in enumerate(orders):
        outcome = outcomes[position]
        if isinstance(outcome, Exception):
            errors[position] = outcome
        else:
            results[position] = plans[position].wrap(outcome)
            order.program._note(plans[position], outcome, logs)
    if not errors:
        return results
    labels = {position: f"'{orders[position].program._name}' (program {position})" for position in errors}
    summary = f"{len(errors)} of {len(orders)} programs failed: {', '.join(labels.values())}."
    details = [f"{labels[position]}: {error}" for position, error in errors.items()]
    log = "".join(getattr(error, "log", "") for error in errors.values())
    failure = BatchError("\n\n".join([summary, *details[:_FAILURES_SHOWN]]), log)
    failure.results = results
    failure.errors = errors
    raise failure
