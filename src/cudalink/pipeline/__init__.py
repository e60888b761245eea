"""The way from a request to its checked result. Every compile, link and fatbin goes through `build`.

    request          what was asked: sources, settings and a target                  plans/
      -> bundles     may have the result, whatever toolchain is installed            from_bundles.py
      -> plan        the job that the installed toolchain makes of the request       plans/
      -> cache       the stores in order, such as memory, disk and Redis             cache/lookup.py
      -> run         the native library, here or in a worker, and the retry loop     running.py
      -> check       of the result, whether it is new or stored                      plans/
      -> recording   adds the result to the bundle that is being recorded, if any    recording.py

The other files of this package are:

- caches.py: turns a user's ``cache=`` argument into stores and bundles.
- newer_gpus.py: picks an older architecture for a GPU that the installed library does not know.
- struct_layouts.py: the further compiles that tell a Kernel the layouts of its struct parameters.
- handles.py: the base class of Program and Linker, which gives out native handles.

Of this package, a cache hit needs only this file, caches.py and handles.py. The functions below import the other files
when they first need them, because imports are most of the time that a process takes to reach its first hit.
"""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, NamedTuple

from cudalink import files, object_code
from cudalink.backends.base import Result, RunOptions
from cudalink.bundles import active_spools
from cudalink.cache.lookup import Lookup
from cudalink.errors import CUDAError, MissingPackage
from cudalink.pipeline.caches import Caches
from cudalink.plans import NOTHING_INSTALLED, Built, Plan, Request, Toolchain
from cudalink.plans.compile import CompileRequest
from cudalink.plans.link import LinkRequest, assembly_request, implied_arch
from cudalink.toolchain import probe

if TYPE_CHECKING:
    from cudalink.pipeline.from_bundles import BundleLookup
    from cudalink.pipeline.running import Runner

_DEFAULT_OPTIONS = RunOptions()


def build(
    request: Request,
    toolchain: Toolchain,
    caches: Caches,
    options: RunOptions = _DEFAULT_OPTIONS,
    runner: Runner | None = None,
) -> Built:
    """Return the checked result of a request, from a bundle, from a store or from a native library.

    Args:
        request: What to build.
        toolchain: The libraries of this machine, which is `cudalink.linker.INSTALLED`.
        caches: The bundles and stores to search. A new result is saved in the stores.
        options: How to run the job. They never change the result.
        runner: Where to run the job. By default it runs in this process, unless it could crash the process.
    """
    is_recording = bool(active_spools())
    if is_recording:
        # A bundle has to know which of the user's headers a result depends on.
        options = options._replace(list_headers=True)
    context = BuildContext(toolchain, caches, options, runner)
    try:
        built = _find_or_build(request, context)
    except CUDAError:
        retried = _link_with_other_inputs(request, context)
        if retried is None:
            raise
        request, built = retried.request, retried
    if is_recording:
        built = _record(request, built, context)
    return built


class BuildContext(NamedTuple):
    """The arguments of `build` besides the request, which every step needs."""

    toolchain: Toolchain
    caches: Caches
    options: RunOptions = _DEFAULT_OPTIONS
    runner: Runner | None = None

    def for_side_job(self) -> BuildContext:
        """Return the context for a job that only prepares or finishes the user's build. It runs in this process."""
        return BuildContext(self.toolchain, Caches(self.caches.stores))


def _find_or_build(request: Request, context: BuildContext) -> Built:
    """Take the result from a bundle if that is best, else build it, else take a stand-in from a bundle."""
    if not context.caches.bundles:
        return _assemble_if_ptx(request, build_with_toolchain(request, context), context)

    from cudalink.pipeline.from_bundles import BundleLookup

    bundles = BundleLookup(request, context.toolchain, context.caches.bundles)
    built = bundles.find_before_building()
    if built is None:
        try:
            built = _assemble_if_ptx(request, build_with_toolchain(request, context, bundles), context)
        except (CUDAError, ImportError) as error:
            built = bundles.find_after_failure(error)
        else:
            bundles.count_miss()
            return built
    return _assemble_if_ptx(request, built, context)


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
        return Built(request, plan, result)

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
            return Built(request, plan, result)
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


def _assemble_if_ptx(request: Request, built: Built, context: BuildContext) -> Built:
    """Assemble the result if it is PTX that was substituted for a cubin. Relocatable code stays PTX.

    PTX is substituted if the installed compiler, or a bundle, has no machine code that this GPU can run.
    """
    if built.plan.job.target == request.target:
        return built
    assert isinstance(built.request, CompileRequest | LinkRequest)
    plan = request.plan(NOTHING_INSTALLED if built.from_bundle else context.toolchain)
    # Relocatable code is on its way to a linker, which takes PTX as well.
    if plan.job.settings.is_on("relocatable_device_code"):
        return built
    sources = object_code.read_sources([built.request.wrap(built)])
    assembly = assembly_request(sources[0], implied_arch(sources, plan.job.arch))
    try:
        cubin = build_with_toolchain(assembly, context.for_side_job()).result
    except ImportError as error:
        if not built.from_bundle:
            raise
        raise MissingPackage(
            f"For {plan.job.arch}, the bundle has only the PTX of '{plan.job.name}'. "
            f"Assembling that needs cuda-bindings, and a driver or nvJitLink: {error}"
        ) from None
    result = built.result._replace(code=cubin.code, dynamic_shared=cubin.dynamic_shared)
    return Built(request, plan, result, built.from_bundle)


def _link_with_other_inputs(request: Request, context: BuildContext) -> Built | None:
    """Try a failed link again with other code for the inputs that came from bundles. Return None if that fails too.

    A bundle's code can be too new for the installed linker. The first try takes the bundle's builds of an older CUDA
    major. The second try compiles those inputs with the installed compiler.
    """
    if not isinstance(request, LinkRequest) or not any(source.served for source in request.inputs.sources):
        return None
    from cudalink.pipeline.from_bundles import InputReplacer

    for compiles_again in (False, True):
        if other := InputReplacer(context.for_side_job(), compiles_again).replace_in(request):
            with contextlib.suppress(CUDAError):
                return _find_or_build(other, context)
    return None


def _record(request: Request, built: Built, context: BuildContext) -> Built:
    """Add a build to the bundles that are being recorded, with the related builds that other machines will ask for.

    Return the build to use, whose code is that of an earlier recording of the same request if there is such code.
    """
    from cudalink.pipeline import recording

    if built.plan.finished is not None:
        return built
    recorded = _record_with_signatures(built, context)
    if as_ptx := recording.request_for_newer_gpus(request):
        _record_with_signatures(_find_or_build(as_ptx, context), context)
    return recorded


def _record_with_signatures(built: Built, context: BuildContext) -> Built:
    """Record one build, with the signatures of its kernels if they can be had, so that it also serves a Kernel."""
    from cudalink.pipeline import recording

    with_signatures = None
    if signatures_request := recording.request_for_signatures(built):
        # Without the signatures the build is still recorded, and only a Kernel misses it.
        with contextlib.suppress(CUDAError):
            with_signatures = _find_or_build(signatures_request, context)
    return recording.add(built, with_signatures)
