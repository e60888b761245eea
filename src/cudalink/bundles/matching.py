"""Asking bundles for a request's result, for its own architecture or the nearest, and saying why none had it."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cudalink.arch import Arch, every_arch
from cudalink.bundles.bundle import Bundle
from cudalink.bundles.search import Found, Question, Search
from cudalink.cache import older_releases
from cudalink.cache.key import asked_of
from cudalink.errors import ToolchainError
from cudalink.plans import Plan, Request, Toolchain
from cudalink.plans.portable import Portable, is_for_any_gpu


class Answer(NamedTuple):
    bundle: Bundle
    found: Found


class Match(NamedTuple):
    """What a bundle has for a request, whose `plan` is the one with no toolchain."""

    request: Request
    plan: Plan
    bundle: Bundle
    found: Found


def find_exact(bundles: Sequence[Bundle], request: Request, plan: Plan) -> Match | None:
    """PTX and LTO-IR for the GPU's virtual architecture are the same code as for the GPU's own."""
    if match := _find(bundles, request, plan):
        return match
    if not is_for_any_gpu(request) or request.target == "cubin":
        return None
    virtual = request.for_arch(request.inputs.arch.as_virtual(), request.target)
    return _find(bundles, virtual, virtual.plan(Toolchain()))


def _find(bundles: Sequence[Bundle], request: Request, plan: Plan) -> Match | None:
    answer = ask(bundles, _question(request, plan))
    return answer and Match(request, plan, *answer)


def ask(bundles: Sequence[Bundle], question: Question) -> Answer | None:
    """Return the first bundle's answer. An outdated answer gives way to that of a later bundle."""
    outdated = None
    for bundle in bundles:
        found = bundle._ask(functools.partial(Search.find, question=question))
        if found and not found.is_outdated:
            return Answer(bundle, found)
        if found and outdated is None:
            outdated = Answer(bundle, found)
    return outdated


def _question(request: Request, plan: Plan) -> Question:
    asked = asked_of(plan.job, movable=True)
    nested = asked_of(plan.job)
    former = older_releases.as_recorded_by_0_2(request)
    as_in_0_2 = asked_of(former.plan(Toolchain()).job) if former else None
    return Question(asked, plan.job, None if nested.flags == asked.flags else nested, as_in_0_2)


def find_nearest(bundles: Sequence[Bundle], request: Request) -> Match | None:
    """The best build that the GPU can run, for a request that names no architecture. It may be PTX for a cubin."""
    if not is_for_any_gpu(request):
        return None
    matches = (_find(bundles, other, other.plan(Toolchain())) for other in _stand_ins(request))
    return next(filter(None, matches), None)


def _stand_ins(request: Portable) -> Iterator[Portable]:
    """The requests whose results the GPU could run, with the best first."""
    gpu = request.inputs.arch
    runnable = (arch for arch in every_arch() if arch.runs_on(gpu, machine_code=False))
    archs = sorted(runnable, key=Arch.order, reverse=True)
    of_its_family = [arch for arch in archs if arch.runs_on(gpu, machine_code=True)]
    either_way = [spelled for arch in archs for spelled in (arch, arch.as_virtual())]
    if request.target == "cubin":
        yield from (request.for_arch(arch, "cubin") for arch in of_its_family)
        yield from (request.for_arch(arch, "ptx") for arch in either_way)
    elif request.target == "ltoir":
        # The link has to be there too. Its cubin serves the family, and only a virtual architecture has its PTX.
        in_order = dict.fromkeys([*of_its_family, *map(Arch.as_virtual, archs), *archs])
        yield from (request.for_arch(arch, "ltoir") for arch in in_order)
    else:
        yield from (request.for_arch(arch, "ptx") for arch in either_way)


def why_not(bundles: Sequence[Bundle], request: Request, plan: Plan) -> str:
    reasons = []
    for bundle in bundles:
        reason = _why_not_nearest(bundle, request) or explain([bundle], _question(request, plan))
        if archs := _recorded_archs(bundle, request):
            reason += f" (it has this build for {', '.join(map(str, archs))})"
        reasons.append(reason)
    return "; ".join(reasons)


def _why_not_nearest(bundle: Bundle, request: Request) -> str | None:
    """Where the bundle has a build that the GPU could run, the architecture is not to blame."""
    if not is_for_any_gpu(request):
        return None
    for other in _stand_ins(request):
        question = _question(other, other.plan(Toolchain()))
        if refusal := bundle._ask(functools.partial(Search.why_refused, question=question)):
            return f"in {bundle!r}, {refusal}"
    return None


def explain(bundles: Sequence[Bundle], question: Question) -> str:
    why_not = functools.partial(Search.why_not, question=question)
    return "; ".join(f"in {bundle!r}, {bundle._ask(why_not) or bundle._fault}" for bundle in bundles)


def _recorded_archs(bundle: Bundle, request: Request) -> list[Arch]:
    if not isinstance(request, Portable):
        return []
    target = request.target
    others = [request.for_arch(arch, target) for arch in every_arch()]
    others += [request.for_arch(arch.as_virtual(), "ptx" if target == "cubin" else target) for arch in every_arch()]

    def recorded(search: Search) -> list[Arch]:
        return [other.inputs.arch for other in others if search.has(_question(other, other.plan(Toolchain())))]

    return bundle._ask(recorded) or []


def count(bundles: Sequence[Bundle], served_by: Bundle | None) -> None:
    """One build is one lookup in each bundle, up to the one that served it."""
    for bundle in bundles:
        bundle._count(hit=bundle is served_by)
        if bundle is served_by:
            return


@contextlib.contextmanager
def saying_what_differed(name: str, why_not: Callable[[], str]) -> Iterator[None]:
    """Where a bundle was meant to answer, why it did not matters more than what is not installed."""
    try:
        yield
    except (ToolchainError, ImportError) as error:
        if not (reason := why_not()):
            raise
        message = f"'{name}' is a miss: {reason}. Record the bundle again.\nIt cannot be built here either: {error}"
        raise ToolchainError(message, getattr(error, "log", "")) from None
