"""The one place where a plan meets the cache, a runner and the checks."""

from __future__ import annotations

from cudalink.backends.base import Handle, NativeFailure, Result, TimedOut
from cudalink.cache.base import Store
from cudalink.cache.lookup import Lookup, is_on_disk, log_not_cached
from cudalink.errors import LinkError, also
from cudalink.plans import Plan
from cudalink.runners import Runner


def build(plan: Plan, store: Store | None, runner: Runner) -> Result:
    """A checked result for the plan, from the store if it is there."""
    if store is not None and (reason := plan.why_uncacheable()):
        log_not_cached(plan, reason)
        store = None
    _write_debug_source(plan)
    lookup = None if store is None else Lookup(plan, store)
    if lookup and (result := lookup.find()):
        plan.check(result)
        return result
    if plan.confirm is not None:
        return build(plan.confirm(), store, runner)
    if lookup is None:
        return _make(plan, runner, watch=False)
    keep_pch = is_on_disk(store)
    if keep_pch:
        runner.expect(plan.job)
    with lookup.exclusive():
        # Whoever held the lock may have built it.
        if result := lookup.find():
            plan.check(result)
            return result
        lookup.count_miss()
        result = _make(plan, runner, watch=True, keep_pch=keep_pch)
        lookup.save(result)
        return result


def _write_debug_source(plan: Plan) -> None:
    if plan.debug_source is not None:
        from cudalink.scratch import debug_sources

        debug_sources.write(plan.debug_source.path, plan.debug_source.text)


def _make(plan: Plan, runner: Runner, *, watch: bool, keep_pch: bool = False) -> Result:
    job = plan.job._replace(watch=watch, keep_pch=keep_pch)
    try:
        result = plan.ready or runner.run(job)
    except TimedOut as failure:
        raise also(job.backend.explain(failure, job), "builtins:TimeoutError") from None
    except NativeFailure as failure:
        raise job.backend.explain(failure, job) from failure.__cause__
    plan.check(result)
    return result


def open_handle(plan: Plan) -> Handle:
    """A native handle that holds the plan's sources. It has to live in this process."""
    if plan.confirm is not None:
        plan = plan.confirm()
    job = plan.job
    _write_debug_source(plan)
    if job.backend.is_risky(job):
        # This fails, if the job is going to, where that does no harm.
        _make(plan, Runner(), watch=False)
    try:
        return Runner().open_handle(job)
    except NativeFailure as failure:
        message = f"{job.backend.kind} gave no handle ({failure.name}). Call link() for the cause.\n{failure.log}"
        raise LinkError(message, failure.log) from None
