"""A build while a bundle is being recorded. It also records what other machines will ask for in its place."""

import contextlib
from collections.abc import Callable

from cudalink.backends import nvrtc
from cudalink.backends.base import Result
from cudalink.bundles import recording
from cudalink.cache.key import asked_of
from cudalink.errors import CUDAError, InputError, warn
from cudalink.pipeline import Built
from cudalink.plans import Request, Toolchain
from cudalink.plans.compile import CompileRequest, as_bytes
from cudalink.plans.link import for_target
from cudalink.plans.portable import is_for_any_gpu
from cudalink.toolchain import driver

Unrecorded = Callable[[Request], Built]
"""Builds a request, and lists its headers."""


def build_and_record(request: Request, unrecorded: Unrecorded) -> Built:
    built = unrecorded(request)
    built = built._replace(result=_record(request, built, unrecorded))
    if built.plan.finished is None and (as_ptx := _as_ptx(request)):
        _record(as_ptx, unrecorded(as_ptx), unrecorded)
    return built


def _record(request: Request, built: Built, unrecorded: Unrecorded) -> Result:
    """Returns the result to use."""
    plan, result, from_bundle = built
    if plan.finished is not None:
        return result
    if reason := plan.why_uncacheable():
        recording.warn_not_recorded(plan.job.name, reason)
        return result
    if is_for_any_gpu(request) and plan.job.arch.number != request.inputs.arch.number:
        # The GPU is newer than the compiler, so this is the build of an older architecture, and serves that one too.
        request = request.for_arch(plan.job.arch, plan.job.target)
    if from_bundle:
        return recording.record(asked_of(plan.job, movable=True), plan.job, result, ())
    asked = asked_of(request.plan(Toolchain()).job, movable=True)
    builds = plan.job.backend.identity().builds
    return recording.record(asked, plan.job, result, builds, _signatures(request, unrecorded))


def _signatures(request: Request, unrecorded: Unrecorded) -> dict[bytes, bytes]:
    """A Kernel asks for its signature beside its name. That changes no code, so one build can answer both."""
    if not isinstance(request, CompileRequest):
        return {}
    names = [as_bytes(name).decode(errors="replace") for name in request.expressions]
    kernels = [name for name in names if not name.startswith(nvrtc.TEMPLATE)]
    lacking = [wanted for wanted in map(nvrtc.expression_for, kernels) if wanted not in names]
    if lacking:
        # Without them the build is still recorded, and a Kernel misses.
        with contextlib.suppress(CUDAError):
            with_signatures = request._replace(expressions=(*request.expressions, *lacking))
            result = unrecorded(with_signatures.without_warnings()).result
            return dict(zip(map(as_bytes, lacking), result.lowered[len(names) :], strict=True))
    return {}


def _as_ptx(request: Request) -> Request | None:
    """Under a virtual default architecture, the PTX for a cubin is recorded too. Newer GPUs assemble that."""
    if not is_for_any_gpu(request) or request.target != "cubin":
        return None
    default = driver.default_arch()
    if default is None or not default.virtual:
        return None
    virtual = request.inputs.arch.as_virtual()
    if isinstance(request, CompileRequest):
        # Tile kernels have no PTX.
        return None if request.inputs.settings.is_on("tile") else request.for_arch(virtual, "ptx").without_warnings()
    # With no LTO, the driver can link the PTX of the inputs.
    if not request.inputs.lto:
        return None
    try:
        for_target(request.inputs, "ptx")
    except InputError as error:
        warn(
            f"The bundle gets no PTX of this link, which so serves no GPU beyond {virtual.as_real()}'s family: {error}"
        )
        return None
    return request.for_arch(virtual, "ptx")
