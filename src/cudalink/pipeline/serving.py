"""Choosing between what bundles have and what the toolchain can build, so that a bundle never makes things worse."""

import functools
import re
from collections.abc import Callable

from cudalink.backends import nvrtc
from cudalink.backends.base import RunOptions
from cudalink.bundles import active_spools, matching
from cudalink.bundles.matching import Match
from cudalink.cache import older_releases
from cudalink.errors import CompileError, CUDAError, ForbiddenMiss, MissingPackage, ToolchainError
from cudalink.files import read_or_empty
from cudalink.pipeline import Built, assemble, link_inputs, newer_gpus
from cudalink.pipeline.caches import Caches
from cudalink.pipeline.installed import Installed
from cudalink.pipeline.link_inputs import Served
from cudalink.plans import Plan, Request, Toolchain
from cudalink.plans.compile import CompileRequest
from cudalink.plans.portable import Portable
from cudalink.plans.route import why_not_nvjitlink
from cudalink.toolchain import driver, libraries, probe
from cudalink.typing import CompilerBackendType

FromToolchain = Callable[[Callable[[], str]], Built]
"""Builds the request here. Its argument says why no bundle had it."""


def from_bundles_or(from_toolchain: FromToolchain, request: Request, caches: Caches) -> Built:
    """Answer the request with an exact match from a bundle, else with the toolchain, else with a bundle's stand-in."""
    plan = request.plan(Toolchain())
    if plan.finished is not None:
        request.check(plan, plan.finished)
        return Built(plan, plan.finished, from_bundle=True)
    if reason := plan.why_uncacheable():
        return _explained(from_toolchain, plan, lambda: f"no bundle can have it, because {reason}")

    bundles = caches.bundles
    find_exact = functools.cache(functools.partial(matching.find_exact, bundles, request, plan))
    # A recording builds anew, or else it would copy what is stale.
    match = None if active_spools() else find_exact()
    if match and not (match.found.is_too_new or match.found.is_outdated):
        return _serve(match, plan, caches)
    if not _has_toolchain(plan):
        if match := find_exact():
            return _serve(match, plan, caches)
        if match := _stand_in(request, caches):
            _raise_if_source_refuses_gpu(request, match)
            return _serve(match, plan, caches)
    elif match := _stand_in_for_newer_gpu(request, plan, caches):
        return _serve(match, plan, caches)
    try:
        built = _explained(from_toolchain, plan, lambda: matching.why_not(bundles, request, plan))
    except CUDAError as error:
        if match := _in_place_of(error, find_exact, request, caches):
            return _serve(match, plan, caches)
        matching.count(bundles, served_by=None)
        raise
    matching.count(bundles, served_by=None)
    return built


def _stand_in(request: Request, caches: Caches) -> Match | None:
    """Find a build that can replace the one that was asked for: the nearest architecture's, or an older release's."""
    # A recording has to hold exactly what it was asked for.
    if active_spools():
        return None
    if match := matching.find_nearest(caches.bundles, request):
        return match
    if former := older_releases.as_recorded_by_0_3(request):
        exact = matching.find_exact(caches.bundles, former, former.plan(Toolchain()))
        return exact or matching.find_nearest(caches.bundles, former)
    return None


def _is_the_sources_fault(error: Exception) -> bool:
    return isinstance(error, CompileError) and not error._blames_toolchain


def _raise_if_source_refuses_gpu(request: Request, stand_in: Match) -> None:
    """Raise the source's compile error for this GPU, if a compiler is installed whose output cannot be used here.

    That takes a whole compile, so it is done only if the user's files test the architecture and can stop a compile.
    """
    if not isinstance(request, CompileRequest):
        return
    manifest = stand_in.found.result.manifest
    headers = map(read_or_empty, manifest.files if manifest else ())
    text = b"\n".join([*nvrtc.texts_of(stand_in.plan.job).values(), *headers])
    if b"__CUDA_ARCH" not in text or not re.search(rb"#\s*error|static_assert", text):
        return
    from cudalink.pipeline import making

    try:
        making.run(request.plan(Installed()).job, RunOptions())
    except (CUDAError, ImportError) as error:
        if _is_the_sources_fault(error):
            raise


def _stand_in_for_newer_gpu(request: Request, plan: Plan, caches: Caches) -> Match | None:
    """Return a bundle's build to use instead of compiling, if the GPU is newer than the installed compiler.

    The compiler would fall back to an older architecture. The bundle's build is returned only if it is for that
    architecture or a newer architecture, because an even older build could hide an #error that the compile reaches.
    """
    fallback = newer_gpus.older_request(request, plan.job) if isinstance(request, CompileRequest) else None
    if fallback is None:
        return None
    match = _stand_in(request, caches)
    if match and not match.found.is_outdated and match.plan.job.arch.number >= fallback.inputs.arch.number:
        return match
    return None


def _in_place_of(
    error: CUDAError, find_exact: Callable[[], Match | None], request: Request, caches: Caches
) -> Match | None:
    # With a toolchain, the lack of an exact match is a miss, which the user may want to hear of.
    if isinstance(error, ForbiddenMiss):
        return find_exact()
    # An author has to hear that the source no longer builds.
    if active_spools() and not isinstance(error, ToolchainError):
        return None
    # The source may refuse this GPU on purpose, as with #error. Another architecture's build would hide that.
    if _is_the_sources_fault(error):
        match = find_exact()
        # Today's compile may refuse the source because the result that an earlier release gave for it was wrong.
        return None if match and match.found.is_outdated else match
    return find_exact() or _stand_in(request, caches)


def _explained(from_toolchain: FromToolchain, plan: Plan, why_not: Callable[[], str]) -> Built:
    with matching.saying_what_differed(plan.job.name, why_not):
        return from_toolchain(why_not)


def _has_toolchain(plan: Plan) -> bool:
    """Whether the libraries for the job are installed, and give code that this driver runs. It warns of nothing."""
    job = plan.job
    is_link = job.backend.kind is CompilerBackendType.NVJITLINK
    if (is_link or job.target == "ltoir") and not _has_linker():
        return False
    if is_link:
        return True
    try:
        compiler = job.backend.identity().library
    except (ToolchainError, ImportError):
        return False
    return compiler is not None and driver.can_run(libraries.major_of(compiler))


def _has_linker() -> bool:
    return why_not_nvjitlink(driver.major(), probe.quiet_nvjitlink_version()) is None


def _serve(match: Match, asked: Plan, caches: Caches) -> Built:
    matching.count(caches.bundles, served_by=match.bundle)
    request, plan, result = match.request, match.plan, match.found.result
    # The bundle has seen to the driver, and the compiler that a warning would speak of is not in use.
    (request._replace(driver=None) if isinstance(request, CompileRequest) else request).check(plan, result)
    link_inputs.remember(plan.job, Served(request, result, match.found.of_older_major))
    built = Built(plan, result, from_bundle=True)
    if plan.job.target == asked.job.target:
        return built
    assert isinstance(request, Portable)
    try:
        return assemble(request, built, asked, caches)
    except ImportError as error:
        raise MissingPackage(
            f"For {asked.job.arch}, the bundle has only the PTX of '{asked.job.name}'. "
            f"Assembling that needs cuda-bindings, and a driver or nvJitLink: {error}"
        ) from None
