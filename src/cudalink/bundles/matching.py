"""Search several bundles for a request's result, and explain why none of them has it.

search.py looks for one key in one bundle. This module turns a request into the keys to look for: its own key, and, if
the request names no architecture, the keys of the same request for the other architectures that the GPU can run.
pipeline/from_bundles.py decides whether a match is then used.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudalink.arch import Arch, every_arch
from cudalink.bundles.bundle import Bundle
from cudalink.bundles.search import Found, Question, Search
from cudalink.cache import older_releases
from cudalink.cache.key import asked_of
from cudalink.plans import NOTHING_INSTALLED, Plan, Request
from cudalink.plans.compile import CompileRequest
from cudalink.plans.link import LinkRequest, leaves_arch_unset


class Match(NamedTuple):
    """A build that a bundle has.

    Attributes:
        request: The request that the build answers, which may be for another architecture than was asked for.
        plan: That request's plan with nothing installed.
        bundle: The bundle that has the build.
        found: The build's result, and what limits its use.
    """

    request: Request
    plan: Plan
    bundle: Bundle
    found: Found


def find_exact(bundles: Sequence[Bundle], request: Request, plan: Plan) -> Match | None:
    """Find the build of exactly this request. `plan` is the request's plan with nothing installed."""
    if match := _find(bundles, request, plan):
        return match
    if not leaves_arch_unset(request) or request.target == "cubin":
        return None
    # PTX and LTO-IR are the same code for compute_90 as for sm_90, but they are recorded under different keys.
    virtual = request.for_arch(request.inputs.arch.as_virtual(), request.target)
    return _find(bundles, virtual, virtual.plan(NOTHING_INSTALLED))


def find_nearest(bundles: Sequence[Bundle], request: Request) -> Match | None:
    """Find the best build that the GPU can run, for a request that names no architecture. It may be PTX for a cubin."""
    if not leaves_arch_unset(request):
        return None
    for other in _requests_that_gpu_can_run(request, every_arch()):
        if match := _find(bundles, other, other.plan(NOTHING_INSTALLED)):
            return match
    return None


def find_winners(bundles: Sequence[Bundle], key: bytes) -> Iterator[bytes]:
    """Yield the stored winner of a tuning from each bundle that has one under this key."""
    return filter(None, (bundle._ask(functools.partial(Search.find_winner, key=key)) for bundle in bundles))


def explain_miss(bundles: Sequence[Bundle], request: Request, plan: Plan) -> str:
    """Return, for each bundle, why it does not serve the request, and the architectures for which it has the build."""
    question = _question_for(request, plan)
    reasons = []
    for bundle in bundles:
        reason = bundle._ask(functools.partial(_explain_in_one_bundle, request=request, question=question))
        reasons.append(f"in {bundle!r}, {reason or bundle._last_fault}")
    return "; ".join(reasons)


def count_lookup(bundles: Sequence[Bundle], served_by: Bundle | None) -> None:
    """Count one build as a hit of the bundle that served it, and as a miss of each bundle before that bundle."""
    for bundle in bundles:
        bundle._count(hit=bundle is served_by)
        if bundle is served_by:
            return


def _find(bundles: Sequence[Bundle], request: Request, plan: Plan) -> Match | None:
    """Return the first bundle's build of a request. An outdated build gives way to that of a later bundle."""
    question = _question_for(request, plan)
    outdated = None
    for bundle in bundles:
        found = bundle._ask(functools.partial(Search.find, question=question))
        if found and not found.is_outdated:
            return Match(request, plan, bundle, found)
        if found and outdated is None:
            outdated = Match(request, plan, bundle, found)
    return outdated


def _question_for(request: Request, plan: Plan) -> Question:
    """Return what to look for in a bundle: the request's key, and the keys that older releases gave the request."""
    asked = asked_of(plan.job, movable=True)
    as_in_format_1 = asked_of(plan.job)
    former = older_releases.as_recorded_by_0_2(request)
    as_in_0_2 = asked_of(former.plan(NOTHING_INSTALLED).job) if former else None
    return Question(asked, plan.job, None if as_in_format_1.flags == asked.flags else as_in_format_1, as_in_0_2)


def _requests_that_gpu_can_run(
    request: CompileRequest | LinkRequest, among: Sequence[Arch]
) -> Iterator[CompileRequest | LinkRequest]:
    """Yield the request for each of these architectures whose code the GPU can run, with the best first."""
    gpu = request.inputs.arch
    archs = sorted((arch for arch in among if arch.runs_on(gpu, machine_code=False)), key=Arch.order, reverse=True)
    of_its_family = [arch for arch in archs if arch.runs_on(gpu, machine_code=True)]
    real_and_virtual = [spelling for arch in archs for spelling in (arch, arch.as_virtual())]
    if request.target == "cubin":
        yield from (request.for_arch(arch, "cubin") for arch in of_its_family)
        yield from (request.for_arch(arch, "ptx") for arch in real_and_virtual)
    elif request.target == "ltoir":
        # The bundle must have the link of this LTO-IR too. That link's cubin serves only the GPU's family, and its PTX
        # was recorded only under a virtual architecture.
        in_order = dict.fromkeys([*of_its_family, *map(Arch.as_virtual, archs), *archs])
        yield from (request.for_arch(arch, "ltoir") for arch in in_order)
    else:
        yield from (request.for_arch(arch, "ptx") for arch in real_and_virtual)


def _explain_in_one_bundle(search: Search, request: Request, question: Question) -> str:
    """Return why one bundle does not serve the request."""
    if not isinstance(request, CompileRequest | LinkRequest):
        return search.why_not(question)

    def question_for(other: Request) -> Question:
        return _question_for(other, other.plan(NOTHING_INSTALLED))

    # Only the architectures for which the bundle has any build of these sources are worth a plan and a search.
    archs = search.archs_to_try(question)
    reason = None
    if leaves_arch_unset(request):
        # If the bundle has a build that the GPU could run, the architecture is not the cause. Something refused it.
        others = _requests_that_gpu_can_run(request, archs)
        reason = next(filter(None, (search.why_refused(question_for(other)) for other in others)), None)
    reason = reason or search.why_not(question)

    virtual_target = "ptx" if request.target == "cubin" else request.target
    same_build = [request.for_arch(arch, request.target) for arch in archs]
    same_build += [request.for_arch(arch.as_virtual(), virtual_target) for arch in archs]
    if recorded := [str(other.inputs.arch) for other in same_build if search.has(question_for(other))]:
        reason += f" (it has this build for {', '.join(recorded)})"
    return reason
