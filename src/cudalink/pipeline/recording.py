"""What a build adds to a bundle that is being recorded.

The machine that uses the bundle may have no compiler, so the bundle also gets two related builds that such a machine
may ask for: the same compile with the signatures of its kernels, and PTX for GPUs that are newer than the cubin. This
module says what those requests are, and `pipeline.build` builds them. bundles/recording.py writes the files.
"""

from dataclasses import replace

from cudalink.backends import nvrtc
from cudalink.bundles import recording
from cudalink.cache.key import asked_of
from cudalink.errors import InputError, warn
from cudalink.plans import NOTHING_INSTALLED, Built, Request
from cudalink.plans.compile import CompileRequest, as_bytes
from cudalink.plans.link import inputs_for_target, leaves_arch_unset
from cudalink.toolchain import driver


def add(built: Built, with_signatures: Built | None) -> Built:
    """Add a build to every recording, and return the build to use.

    `with_signatures` is the build of `request_for_signatures`. Only its further lowered names are recorded.
    """
    request, plan, result = built.request, built.plan, built.result
    if reason := plan.why_uncacheable():
        recording.warn_not_recorded(plan.job.name, reason)
        return built
    asked = asked_of(request.plan(NOTHING_INSTALLED).job, movable=True)
    library_builds = () if built.from_bundle else plan.job.backend.identity().builds
    signatures = {}
    if with_signatures is not None:
        answers = zip(with_signatures.plan.job.name_expressions, with_signatures.result.lowered, strict=True)
        signatures = dict(list(answers)[len(plan.job.name_expressions) :])
    return replace(built, result=recording.record(asked, plan.job, result, library_builds, signatures))


def request_for_signatures(built: Built) -> CompileRequest | None:
    """Return the compile that also asks for the signature of each name expression, or None if it needs no more.

    A Kernel asks for its signature beside its name. That changes no code, so one recorded build can answer both a plain
    compile and a Kernel.
    """
    request = built.request
    if not isinstance(request, CompileRequest) or built.from_bundle or built.plan.why_uncacheable():
        return None
    names = [as_bytes(name).decode(errors="replace") for name in request.expressions]
    kernels = [name for name in names if not name.startswith(nvrtc.OWN_PREFIX)]
    missing = [signature for signature in map(nvrtc.signature_expression_for, kernels) if signature not in names]
    if not missing:
        return None
    return request._replace(expressions=(*request.expressions, *missing)).without_warnings()


def request_for_newer_gpus(request: Request) -> Request | None:
    """Return the request for the PTX of a cubin, if the recording is for a virtual architecture such as compute_90.

    A GPU that is too new for every recorded cubin assembles that PTX.
    """
    if not leaves_arch_unset(request) or request.target != "cubin":
        return None
    default = driver.default_arch()
    if default is None or not default.virtual:
        return None
    virtual = request.inputs.arch.as_virtual()
    if isinstance(request, CompileRequest):
        # Tile kernels have no PTX.
        if request.inputs.settings.is_on("tile"):
            return None
        return request.for_arch(virtual, "ptx").without_warnings()
    # A link without LTO needs no PTX of its own, because the driver can link the PTX of its inputs.
    if not request.inputs.lto:
        return None
    try:
        inputs_for_target(request.inputs, "ptx")
    except InputError as error:
        warn(f"The bundle gets no PTX of this link, so it serves no GPU beyond {virtual.as_real()}'s family: {error}")
        return None
    return request.for_arch(virtual, "ptx")
