"""The part of a build that follows a miss."""

from collections.abc import Callable

from cudalink.backends.base import Handle, Job, NativeFailure, Result, RunOptions, WorkerLost
from cudalink.cache import misses
from cudalink.cache.lookup import Lookup
from cudalink.errors import LinkError
from cudalink.pipeline import link_inputs
from cudalink.pipeline.runner import LocalRunner, Runner
from cudalink.plans import Plan, Request
from cudalink.runners import here
from cudalink.typing import CompilerBackendType


def make(
    request: Request,
    plan: Plan,
    lookup: Lookup | None,
    options: RunOptions,
    runner: Runner | None,
    why_no_bundle: Callable[[], str] | None,
) -> Result:
    """Run the plan's job and check its result. With a `lookup`, one process does that for all, and stores it."""

    def report(why_not_cached: Callable[[], str], *, is_cache_on: bool = True) -> None:
        def explain() -> str:
            return "; ".join(filter(None, [why_no_bundle and why_no_bundle(), why_not_cached()])) or "no cache is on"

        if not link_inputs.is_only_assembled(request):
            misses.report(plan.job.name, explain, is_cache_on=is_cache_on)

    if lookup is None:
        reason = plan.why_uncacheable() or ""
        report(lambda: reason, is_cache_on=bool(reason or why_no_bundle))
        result = run(plan.job, options, runner)
        request.check(plan, result)
        return result

    keep_pch = lookup.has_disk_store
    with lookup.lock(options.timeout):
        # Whoever held the lock may have built it.
        if found := lookup.find(with_older_keys=False):
            request.check(plan, found)
            return found
        lookup.count_miss()
        report(lambda: misses.explain(lookup))
        result = run(plan.job, options._replace(list_headers=True, keep_pch=keep_pch), runner)
        request.check(plan, result)
        misses.save(lookup, result)
        return result


def run(job: Job, options: RunOptions, runner: Runner | None = None) -> Result:
    try:
        return (runner or LocalRunner()).run(job, options)
    except NativeFailure as failure:
        if job.backend.kind is CompilerBackendType.NVRTC and not isinstance(failure, WorkerLost):
            from cudalink.nvcc import advice

            failure.about_source = advice.about_source(job, failure.log)
        raise job.backend.explain(failure, job) from failure.__cause__


def open_handle(request: Request, plan: Plan) -> Handle:
    """A native handle that holds the plan's sources. It has to live in this process."""
    job = plan.job
    if job.backend.is_risky(job):
        # This fails, if the job is going to, where that does no harm.
        request.check(plan, plan.finished or run(job, RunOptions()))
    try:
        return here.open_handle(job)
    except NativeFailure as failure:
        message = f"{job.backend.kind} gave no handle ({failure.name}). Call link() for the cause.\n{failure.log}"
        raise LinkError(message, failure.log) from None
