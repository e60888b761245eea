"""The one place where a plan meets the cache, a runner and the checks."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from cudalink.backends.base import Handle, NativeFailure, Result, TimedOut
from cudalink.cache import defaults
from cudalink.cache.lookup import Lookup
from cudalink.cache.tiers import Tiers
from cudalink.errors import LinkError, also
from cudalink.plans import Plan
from cudalink.runners import Runner


def choose_plan(make: Callable[[bool], Plan], tiers: Tiers) -> Plan:
    """`make(True)` plans without looking at the toolchain, which is how a bundle is asked."""
    if not tiers.bundles and not defaults.active_spools():
        return make(False)
    from cudalink import bundling

    return bundling.choose_plan(make(True), lambda: make(False), tiers.bundles)


def build(plan: Plan, tiers: Tiers, runner: Runner) -> Result:
    """A checked result for the plan, from the tiers if it is there."""
    watch = plan.job.watch
    if plan.portable is None:
        return _find_or_make(plan, tiers, runner, watch)
    from cudalink import bundling

    with bundling.saying_what_differed(plan.job.name, plan.bundle_miss):
        result = _find_or_make(plan, tiers, runner, watch or bool(defaults.active_spools()))
    return bundling.record(plan, result)


def _find_or_make(plan: Plan, tiers: Tiers, runner: Runner, watch: bool) -> Result:
    if plan.ready is not None:
        return _make(plan, runner, watch=False)
    uncacheable = plan.why_uncacheable() if tiers.stores else None
    _write_debug_source(plan)
    lookup = Lookup(plan, tiers) if tiers.stores and not uncacheable else None
    if lookup and (result := lookup.find()):
        plan.check(result)
        return result
    if plan.confirm is not None:
        return _find_or_make(replace(plan.confirm(), bundle_miss=plan.bundle_miss), tiers, runner, watch)
    if lookup is not None:
        return _make_and_save(plan, tiers, lookup, runner)
    if tiers.stores or tiers.bundles:
        _report_miss(plan, lambda: uncacheable or "")
    elif os.environ.get("CUDALINK_ON_MISS"):
        _report_miss(plan, lambda: "no cache is on")
    return _make(plan, runner, watch=watch)


def _make_and_save(plan: Plan, tiers: Tiers, lookup: Lookup, runner: Runner) -> Result:
    # A PCH brings along the places that other sources looked at, which a bundle's manifest should not have.
    keep_pch = tiers.has_disk() and not defaults.active_spools()
    if keep_pch:
        runner.expect(plan.job)
    with tiers.exclusive(lookup.key):
        # Whoever held the lock may have built it.
        if result := lookup.find():
            plan.check(result)
            return result
        lookup.count_miss()
        _report_miss(plan, lookup.explain_miss)
        result = _make(plan, runner, watch=True, keep_pch=keep_pch)
        lookup.save(result)
        return result


def _report_miss(plan: Plan, explain: Callable[[], str]) -> None:
    from cudalink.cache import misses

    misses.report(plan.job.name, lambda: "; ".join(filter(None, [plan.bundle_miss, explain()])))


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
