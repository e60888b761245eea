"""Build for a GPU that came out after the installed compiler or linker.

If the user named no architecture, the build is for the newest architecture that the library knows and the GPU can run.
"""

import os

from cudalink.arch import Arch
from cudalink.backends.base import Job
from cudalink.errors import InputError, warn
from cudalink.formats.source import parts_of
from cudalink.plans import Request
from cudalink.plans.compile import CompileRequest
from cudalink.plans.link import LinkRequest, inputs_for_target, leaves_arch_unset

_OLDEST_RELEASE = (12, 0)
_warned_about: set[int] = set()


def request_for_older_arch(request: Request, job: Job) -> CompileRequest | LinkRequest | None:
    """Return the request for an older architecture, if the job's library does not know this machine's GPU.

    Code of the GPU's own family is preferred, because its cubins run there. If there is no such architecture, a request
    for a cubin becomes a request for PTX, which the caller has to assemble.
    """
    if not leaves_arch_unset(request) or os.environ.get("CUDALINK_ARCH"):
        return None
    gpu = request.inputs.arch
    # Asking libNVVM takes a while, so the query is skipped for the GPUs that CUDA 12.0 already supported.
    if gpu.is_known_to(_OLDEST_RELEASE):
        return None
    supported = job.backend.supported_archs()
    if supported is None or gpu.number in supported:
        return None
    candidates = [Arch(number, gpu.suffix) for number in supported]
    usable = [arch for arch in candidates if arch.runs_on(gpu, machine_code=False) and _can_build_for(request, arch)]
    of_its_family = [arch for arch in usable if arch.runs_on(gpu, machine_code=True)]
    if not usable:
        return None
    arch = max(of_its_family or usable, key=Arch.order)
    if request.target == "ptx" or (request.target == "cubin" and not of_its_family):
        return _as_ptx(request, arch.as_virtual())
    return request.for_arch(arch, request.target)


def _can_build_for(request: CompileRequest | LinkRequest, arch: Arch) -> bool:
    """Return whether the request's inputs can be built for an architecture. A link needs a fitting image in each."""
    if isinstance(request, CompileRequest):
        return True
    return all(part.unit.pick(arch, lto=True) for part in parts_of(request.inputs.sources))


def _as_ptx(request: CompileRequest | LinkRequest, arch: Arch) -> CompileRequest | LinkRequest | None:
    """Return the request with PTX as its target, or None for a link that cannot give PTX."""
    as_ptx = request.for_arch(arch, "ptx")
    if isinstance(as_ptx, CompileRequest):
        return as_ptx
    try:
        return as_ptx._replace(inputs=inputs_for_target(as_ptx.inputs, "ptx"))
    except InputError:
        return None


def warn_once(job: Job, older: Arch) -> None:
    """Warn that the job is built for an older architecture. A process is warned once for each kind of GPU."""
    if job.arch.number in _warned_about:
        return
    _warned_about.add(job.arch.number)
    warn(
        f"This GPU is an sm_{job.arch.number}, which the installed {job.backend.kind} "
        f"({job.backend.identity().library}) does not know. Code is built for {older} instead, which the GPU can run. "
        "Run 'cudalink doctor' for the upgrade that builds for the GPU itself."
    )
