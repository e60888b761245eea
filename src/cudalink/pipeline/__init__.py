"""The way from a request to its checked result. Every compile, link and fatbin goes through `build`.

    request          what was asked: sources, settings and a target                  plans/
      -> bundles     may have the result, whatever toolchain is installed            from_bundles.py
      -> plan        the job that the installed toolchain makes of the request       plans/
      -> cache       the stores in order, such as memory, disk and Redis             cache/lookup.py
      -> run         the native library, here or in a worker, and the retry loop     running.py
      -> check       of the result, whether it is new or stored                      plans/
      -> recording   adds the result to the bundle that is being recorded, if any    recording.py
      -> report      is logged, and the build is saved if CUDALINK_DUMP_DIR is set   dump.py

with_toolchain.py takes a request through the steps from the plan to the check. The other files of this package are:

- caches.py: turns a user's ``cache=`` argument into stores and bundles.
- newer_gpus.py: picks an older architecture for a GPU that the installed library does not know.
- struct_layouts.py: the further compiles that tell a Kernel the layouts of its struct parameters.
- kernel_lists.py: the job that lists a source's kernels for `cudalink.load`, in place of compiling them.
- handles.py: the base class of Program and Linker, which gives out native handles.

The files that a cache hit does not need are imported by the functions that use them, because imports are most of the
time that a process takes to reach its first hit.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from typing import TYPE_CHECKING

from cudalink import object_code
from cudalink.backends.base import RunOptions
from cudalink.bundles import active_spools
from cudalink.errors import CUDAError, MissingPackage
from cudalink.pipeline.caches import Caches
from cudalink.pipeline.with_toolchain import DEFAULT_OPTIONS, BuildContext, build_with_toolchain
from cudalink.plans import NOTHING_INSTALLED, Built, Request, Toolchain
from cudalink.plans.compile import CompileRequest
from cudalink.plans.link import LinkRequest, assembly_request, implied_arch

if TYPE_CHECKING:
    from logging import Logger

    from cudalink.pipeline.running import Runner

# This is logging.DEBUG. A cache hit does not wait for that module to be imported.
_DEBUG_LEVEL = 10


def build(
    request: Request,
    toolchain: Toolchain,
    caches: Caches,
    options: RunOptions = DEFAULT_OPTIONS,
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
    started = time.perf_counter()
    is_recording = bool(active_spools())
    if is_recording:
        # A bundle has to know which of the user's headers a result depends on.
        options = options._replace(list_headers=True)
    context = BuildContext(toolchain, caches, options, runner)
    try:
        try:
            built = _find_or_build(request, context)
        except CUDAError as error:
            built = _link_with_other_inputs(request, context, error)
            request = built.request
    except CUDAError as error:
        dump_if_asked(request, toolchain, error)
        raise
    if is_recording:
        built = _record(request, built, context)
    built.seconds = time.perf_counter() - started
    _log_report(built)
    dump_if_asked(request, toolchain, built)
    return built


def dump_if_asked(request: Request, toolchain: Toolchain, outcome: Built | CUDAError) -> None:
    """Save a build with its result or its error, if CUDALINK_DUMP_DIR is set."""
    if folder := os.environ.get("CUDALINK_DUMP_DIR"):
        from cudalink.pipeline import dump

        dump.save(os.path.expanduser(folder), request, toolchain, outcome)


def _log_report(built: Built) -> None:
    """Log the build's report in one line. If nothing has imported `logging`, nothing can be listening."""
    if "logging" not in sys.modules:
        return
    logger = _logger()
    if logger.isEnabledFor(_DEBUG_LEVEL):
        logger.debug("%r to %s: %s", built.plan.job.name, built.plan.job.target, built.report())


@functools.cache
def _logger() -> Logger:
    import logging

    return logging.getLogger("cudalink.build")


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


def _assemble_if_ptx(request: Request, built: Built, context: BuildContext) -> Built:
    """Assemble the result if it is PTX that was substituted for a cubin. Relocatable code stays PTX.

    PTX is substituted if the installed compiler, or a bundle, has no machine code that this GPU can run.
    """
    if built.request is not request and _arch_number(built.request) != _arch_number(request):
        built = built.with_fallback("older architecture")
    if built.plan.job.target == request.target:
        return built
    assert isinstance(built.request, CompileRequest | LinkRequest)
    plan = request.plan(NOTHING_INSTALLED if built.from_bundle else context.toolchain)
    # Relocatable code is on its way to a linker, which takes PTX as well.
    if plan.job.settings.is_on("relocatable_device_code"):
        return built
    sources = object_code.read_sources([built.request.wrap(built)])
    assembly = assembly_request(sources[0], implied_arch(sources, plan.job.arch), context.toolchain.named_linker())
    try:
        cubin = build_with_toolchain(assembly, context.for_side_job()).result
    except ImportError as error:
        if not built.from_bundle:
            raise
        raise MissingPackage(
            f"For {plan.job.arch}, the bundle has only the PTX of '{plan.job.name}'. "
            f"Assembling that needs cuda-bindings, and a driver or nvJitLink: {error}"
        ) from None
    except CUDAError as error:
        cubin = _link_with_other_inputs(assembly, context.for_side_job(), error).result
    result = built.result._replace(code=cubin.code, dynamic_shared=cubin.dynamic_shared)
    assembled = Built(request, plan, result, built.from_bundle, origin=built.origin, fallbacks=built.fallbacks)
    return assembled.with_fallback("PTX assembled")


def _arch_number(request: Request) -> int | None:
    """Return the number of the architecture that a compile or a link is for."""
    return request.inputs.arch.number if isinstance(request, CompileRequest | LinkRequest) else None


def _link_with_other_inputs(request: Request, context: BuildContext, error: CUDAError) -> Built:
    """Try a failed link again with other code for the inputs that came from bundles. Raise `error` if that cannot help.

    A bundle's code can be too new for the installed linker. The first try takes the bundle's builds of an older CUDA
    major. The second try compiles those inputs with the installed compiler.
    """
    if not isinstance(request, LinkRequest) or not any(source.served for source in request.inputs.sources):
        raise error
    from cudalink.pipeline.from_bundles import InputReplacer

    for compiles_again in (False, True):
        if other := InputReplacer(context.for_side_job(), compiles_again).replace_in(request):
            with contextlib.suppress(CUDAError):
                return _find_or_build(other, context).with_fallback("inputs from a bundle replaced")
    raise error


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
