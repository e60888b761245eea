"""compile_many: many programs at once, in worker processes."""

from __future__ import annotations

import collections
import functools
import threading

from cudalink.backends.job import Result
from cudalink.batch import lanes
from cudalink.cache import lookup, settings
from cudalink.errors import BatchError, CUDAError, InputError, InputTypeError
from cudalink.program import Program

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from concurrent.futures import Executor
    from typing import Any

    from cudalink.cache.settings import CacheArgument, Store
    from cudalink.object_code import ObjectCode
    from cudalink.plans import Plan
    from cudalink.typing import ObjectCodeFormatType

    Order = tuple[Program, object, object]

_FAILURES_SHOWN = 5
_IN_FLIGHT = 256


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
    orders: list[Order] = []
    for index, item in enumerate(programs):
        program, expressions = item if isinstance(item, tuple | list) and len(item) == 2 else (item, ())
        if not isinstance(program, Program):
            raise InputTypeError(f"Item {index} is {item!r}, not a Program or a (Program, name_expressions) pair.")
        orders.append((program, target_type, expressions))
    return build_all(orders, settings.resolve(cache), max_workers, executor)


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
    twins: dict[object, list[int]] = {}
    for index, (program, target, expressions) in enumerate(orders):
        try:
            plan = plans[index] = program._plan(target, expressions)
            twins.setdefault(index if plan.uncacheable() else plan.key(), []).append(index)
        except CUDAError as error:
            outcomes[index] = error

    def settle(indexes: list[int], lane: lanes.Lane, share_pch: bool) -> None:
        plan = plans[indexes[0]]
        outcome: Result | Exception
        try:
            outcome = lookup.build(plan, store, functools.partial(lane.run, plan, share_pch))
        except Exception as error:
            outcome = error
        outcomes.update(dict.fromkeys(indexes, outcome))
        on_done(len(indexes))

    if twins:
        count = min(len(twins), max_workers or (_IN_FLIGHT if executor else lanes.cores()))
        jobs = _schedule([(indexes, plans[indexes[0]]) for indexes in twins.values()], count)
        with lanes.opened(count, executor) as pool:
            _drain(jobs, pool, settle)
    return _collect(orders, plans, outcomes, logs)


def _schedule(jobs: list[tuple[list[int], Plan]], workers: int) -> collections.deque[tuple[list[int], bool]]:
    """Put sources that can share a PCH next to each other, and say whether making one would pay."""
    groups: dict[object, list[list[int]]] = {}
    for indexes, plan in jobs:
        groups.setdefault(lanes.pch_group(plan), []).append(indexes)
    # A PCH costs most of a compile to make, in each worker, and saves about 70% of each later one.
    return collections.deque(
        (indexes, key is not None and len(group) >= 3 * workers) for key, group in groups.items() for indexes in group
    )


def _drain(
    jobs: collections.deque[tuple[list[int], bool]],
    pool: Sequence[lanes.Lane],
    settle: Callable[[list[int], lanes.Lane, bool], None],
) -> None:
    def work(lane: lanes.Lane) -> None:
        while True:
            try:
                indexes, share_pch = jobs.popleft()
            except IndexError:
                return
            settle(indexes, lane, share_pch)

    threads = [threading.Thread(target=work, args=(lane,), daemon=True) for lane in pool]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                thread.join(0.2)  # on Windows, Ctrl-C does not interrupt an endless wait
    finally:
        jobs.clear()


def _collect(
    orders: Sequence[Order], plans: dict[int, Plan], outcomes: dict[int, Result | Exception], logs: Any
) -> list[ObjectCode]:
    results: list[Any] = [None] * len(orders)
    errors: dict[int, Exception] = {}
    for index, outcome in sorted(outcomes.items()):
        if isinstance(outcome, Exception):
            errors[index] = outcome
        else:
            results[index] = plans[index].wrap(outcome)
            orders[index][0]._note(outcome, logs)
    if not errors:
        return results
    labels = {index: f"'{orders[index][0]._name}' (program {index})" for index in errors}
    details = [f"{labels[index]}: {error}" for index, error in list(errors.items())[:_FAILURES_SHOWN]]
    summary = f"{len(errors)} of {len(orders)} programs failed: {', '.join(labels.values())}."
    failure = BatchError("\n\n".join([summary, *details]), "".join(getattr(e, "log", "") for e in errors.values()))
    failure.results, failure.errors = results, errors
    raise failure
