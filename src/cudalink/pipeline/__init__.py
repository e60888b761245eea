"""The way from a request to its result: bundles, a plan, the cache, a runner, and the checks."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from cudalink import object_code
from cudalink.backends.base import Result, RunOptions
from cudalink.bundles import active_spools
from cudalink.cache.lookup import Lookup
from cudalink.errors import CUDAError
from cudalink.pipeline import link_inputs
from cudalink.pipeline.caches import Caches
from cudalink.pipeline.installed import Installed, read_override
from cudalink.plans import Plan, Request
from cudalink.plans.link import assembly_of, implied_arch
from cudalink.plans.portable import Portable
from cudalink.toolchain import probe

if TYPE_CHECKING:
    from cudalink.pipeline.runner import Runner

_PLAINLY = RunOptions()


class Built(NamedTuple):
    """A checked result, and the plan that it answers."""

    plan: Plan
    result: Result
    from_bundle: bool = False


def build(request: Request, caches: Caches, options: RunOptions = _PLAINLY, runner: Runner | None = None) -> Built:
    """With no `runner`, a job runs on this machine. A link that fails gets other code for a bundle's inputs."""
    try:
        return _as_asked(request, caches, options, runner)
    except CUDAError:
        for other in link_inputs.alternatives(request, lambda one: _as_asked(one, Caches(caches.stores)).result):
            with contextlib.suppress(CUDAError):
                return _as_asked(other, caches, options, runner)
        raise


def _as_asked(request: Request, caches: Caches, options: RunOptions = _PLAINLY, runner: Runner | None = None) -> Built:
    if not active_spools():
        return _from_bundle_or_toolchain(request, caches, options, runner)
    from cudalink.pipeline import while_recording

    listing = options._replace(list_headers=True)
    unrecorded = functools.partial(_from_bundle_or_toolchain, caches=caches, options=listing, runner=runner)
    return while_recording.build_and_record(request, unrecorded)


def _from_bundle_or_toolchain(request: Request, caches: Caches, options: RunOptions, runner: Runner | None) -> Built:
    if not caches.bundles:
        return _from_toolchain(request, caches, options, runner)
    from cudalink.pipeline import serving

    return serving.from_bundles_or(
        functools.partial(_from_toolchain, request, caches, options, runner), request, caches
    )


def _from_toolchain(
    request: Request,
    caches: Caches,
    options: RunOptions,
    runner: Runner | None,
    why_no_bundle: Callable[[], str] | None = None,
) -> Built:
    request = link_inputs.with_quiet_linker(request)
    plan = request.plan(Installed(may_guess=True))
    lookup = _lookup(plan, caches)
    write_debug_source(plan)
    if result := plan.finished or (lookup and lookup.find()):
        request.check(plan, result)
        return Built(plan, result)

    # A hit needs nothing below, and importing it would slow a warm start.
    from cudalink.pipeline import making, newer_gpus

    if plan.guessed_nvjitlink and plan.guessed_nvjitlink != probe.nvjitlink_version():
        plan = request.plan(Installed())
        lookup = _lookup(plan, caches)
    if older := newer_gpus.older_request(request, plan.job):
        newer_gpus.warn_once(plan.job, older.inputs.arch)
        built = _from_toolchain(older, caches, options, runner, why_no_bundle)
        return built if older.target == plan.job.target else assemble(older, built, plan, caches)
    return Built(plan, making.make(request, plan, lookup, options, runner, why_no_bundle))


def assemble(request: Portable, ptx: Built, asked: Plan, caches: Caches) -> Built:
    """Turn the PTX that `request` gave into the cubin that the plan `asked` for."""
    # Relocatable code is on its way to a linker, which takes PTX as well.
    if asked.job.settings.is_on("relocatable_device_code"):
        return ptx
    sources = object_code.read_sources([request.wrap(ptx.plan, ptx.result)])
    assembly = assembly_of(sources[0], implied_arch(sources, asked.job.arch), read_override())
    cubin = build(assembly, Caches(caches.stores)).result
    return ptx._replace(plan=asked, result=ptx.result._replace(code=cubin.code, dynamic_shared=cubin.dynamic_shared))


def _lookup(plan: Plan, caches: Caches) -> Lookup | None:
    if not caches.stores or plan.finished or plan.why_uncacheable():
        return None
    return Lookup(plan, caches.stores)


def write_debug_source(plan: Plan) -> None:
    if plan.debug_source is not None:
        from cudalink import files

        files.write_debug_source(plan.debug_source.path, plan.debug_source.text)
