"""The inputs of links that bundles have served in this process. Those may not suit the installed linker.

They are known by their bytes, because front ends pass code on without its ObjectCode.
"""

import hashlib
from typing import NamedTuple

from cudalink.backends.base import Job, Result
from cudalink.formats.source import Source
from cudalink.plans import Override, Request
from cudalink.plans.link import LinkRequest
from cudalink.toolchain import probe
from cudalink.typing import CompilerBackendType


class Served(NamedTuple):
    request: Request
    lowered: tuple[bytes, ...]


_served: dict[bytes, Served] = {}


def remember(request: Request, job: Job, result: Result) -> None:
    if job.target != "cubin" or job.settings.is_on("relocatable_device_code"):
        _served[_digest(result.code)] = Served(request, result.lowered)


def origin_of(source: Source) -> Served | None:
    return _served.get(_digest(source.data)) if _served else None


def _digest(code: bytes) -> bytes:
    return hashlib.sha256(code.rstrip(b"\0")).digest()


def with_quiet_linker(request: Request) -> Request:
    """A machine that lives on bundles need have no nvJitLink. The driver then links their code, with no warning."""
    if not isinstance(request, LinkRequest) or request.override or request.inputs.lto:
        return request
    if not all(map(origin_of, request.inputs.sources)) or probe.quiet_nvjitlink_version():
        return request
    return request._replace(override=Override(CompilerBackendType.DRIVER, "with no usable nvJitLink, backend"))


def is_only_assembled(request: Request) -> bool:
    """Whether it makes a cubin of a bundle's PTX, as the driver would in loading it. That is no miss."""
    if not isinstance(request, LinkRequest):
        return False
    first, *others = request.inputs.sources
    return not others and first.kind == "ptx" and origin_of(first) is not None
