"""Get a request's result with the installed toolchain: from a store if one has it, and else by running the job.

This is the middle of every build that no bundle answers. `pipeline.build` is the start.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from cudalink import files
from cudalink.backends.base import Result, RunOptions
from cudalink.cache.lookup import Lookup
from cudalink.pipeline.caches import Caches
from cudalink.plans import Built, Plan, Request, Toolchain
from cudalink.plans.link import LinkRequest
from cudalink.toolchain import probe

if TYPE_CHECKING:
    from cudalink.pipeline.from_bundles import BundleLookup
    from cudalink.pipeline.running import Runner


DEFAULT_OPTIONS = RunOptions()


class BuildContext(NamedTuple):
    """The arguments of `build` besides the request, which every step needs."""

    toolchain: Toolchain
    caches: Caches
    options: RunOptions = DEFAULT_OPTIONS
    runner: Runner | None = None

    def for_side_job(self) -> BuildContext:
        """Return the context for a job that only prepares or finishes the user's build. It runs in this process."""
        return BuildContext(self.toolchain, Caches(self.caches.stores))


def build_with_toolchain(request: Request, context: BuildContext, bundles: BundleLookup | None = None) -> Built:
    """Get the result with the installed toolchain: plan, look in the stores, and on a miss lock, run, check and save.

    `bundles` is the search that came before this call and found nothing. It is used only to explain a miss.
    """
    plan, lookup, result = _plan_and_look_up(request, context.toolchain, context.caches)

    # The first plan is made without loading the native library, so that a hit never loads it. After a miss the library
    # is loaded, and may call for a new plan. First, nvJitLink may be another release than its file suggested.
    if result is None and plan.guessed_nvjitlink and plan.guessed_nvjitlink != probe.nvjitlink_version():
        plan, lookup, result = _plan_and_look_up(request, context.toolchain.without_guessing(), context.caches)
    # Second, the library may not know this machine's GPU, and has to build for an older architecture.
    if result is None:
        from cudalink.pipeline import newer_gpus

        if older := newer_gpus.request_for_older_arch(request, plan.job):
            newer_gpus.warn_once(plan.job, older.inputs.arch)
            request = older
            plan, lookup, result = _plan_and_look_up(request, context.toolchain.without_guessing(), context.caches)
    if result is not None:
        request.check(plan, result)
        return Built(request, plan, result, origin=lookup.found_in if lookup else "built")

    from cudalink.cache import misses
    from cudalink.pipeline import running

    options = context.options
    if lookup is None:
        _report_miss(request, plan, None, bundles)
        result = running.run_job(plan.job, options, context.runner)
        request.check(plan, result)
        return Built(request, plan, result)

    # When many processes miss the same key at once, the first builds the result and the others wait for it.
    with lookup.lock(options.timeout):
        result = lookup.find(with_older_keys=False)
        if result is not None:
            request.check(plan, result)
            return Built(request, plan, result, origin=lookup.found_in)
        lookup.count_miss()
        _report_miss(request, plan, lookup, bundles)
        options = options._replace(list_headers=True, keep_pch=lookup.has_disk_store)
        result = running.run_job(plan.job, options, context.runner)
        request.check(plan, result)
        misses.save(lookup, result)
    return Built(request, plan, result)


def _plan_and_look_up(
    request: Request, toolchain: Toolchain, caches: Caches
) -> tuple[Plan, Lookup | None, Result | None]:
    """Return the request's plan, its entry in the stores if it may have an entry, and its result if that is known."""
    plan = request.plan(toolchain)
    if plan.debug_source is not None:
        files.write_debug_source(*plan.debug_source)
    if not caches.stores or plan.finished or plan.why_uncacheable():
        return plan, None, plan.finished
    lookup = Lookup(plan, caches.stores)
    return plan, lookup, lookup.find()


def _report_miss(request: Request, plan: Plan, lookup: Lookup | None, bundles: BundleLookup | None) -> None:
    """Log why a job has to run, and warn or raise if CUDALINK_ON_MISS asks for that."""
    from cudalink.cache import misses

    # Assembling a bundle's PTX is not a miss, because the driver would do the same in loading that PTX.
    if isinstance(request, LinkRequest) and request.only_assembles_served_ptx():
        return
    # Stores never keep fatbins, so only a bundle can miss one.
    if request.target == "fatbin" and bundles is None:
        return

    def explain() -> str:
        reasons = []
        if bundles is not None:
            reasons.append(bundles.explain_miss())
        if lookup is not None:
            reasons.append(misses.explain(lookup))
        elif uncacheable := plan.why_uncacheable():
            reasons.append(uncacheable)
        return "; ".join(filter(None, reasons)) or "no cache is on"

    misses.report(plan.job.name, explain, is_cache_on=bool(lookup or bundles or plan.why_uncacheable()))
