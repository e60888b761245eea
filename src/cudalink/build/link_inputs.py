"""The inputs of links that bundles have served in this process. Those may not suit the installed linker.

They are known by their bytes, because front ends pass code on without its ObjectCode.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cudalink import formats
from cudalink.backends.base import Job, Result
from cudalink.errors import CUDAError
from cudalink.formats.source import Source, restore_suffixes
from cudalink.plans import Override, Request
from cudalink.plans.link import LinkRequest
from cudalink.plans.route import choose_backend
from cudalink.toolchain import driver, probe


class Served(NamedTuple):
    request: Request
    result: Result
    of_older_major: Result | None


_served: dict[bytes, Served] = {}


def remember(job: Job, served: Served) -> None:
    if job.target != "cubin" or job.settings.is_on("relocatable_device_code"):
        _served[_digest(served.result.code)] = served


def origin_of(source: Source) -> Served | None:
    return _served.get(_digest(source.data)) if _served else None


def _digest(code: bytes) -> bytes:
    return hashlib.sha256(code.rstrip(b"\0")).digest()


def alternatives(request: Request, build_here: Callable[[Request], Result]) -> Iterator[LinkRequest]:
    """The link with other code for what bundles gave it: that of an older CUDA major, then the compiler's own."""

    def built_here(served: Served) -> Result | None:
        with contextlib.suppress(CUDAError, ImportError):
            return build_here(served.request)
        return None

    if isinstance(request, LinkRequest):
        for substitute in (lambda served: served.of_older_major, built_here):
            if other := _with_substitutes(request, substitute):
                yield other


def _with_substitutes(request: LinkRequest, substitute: Callable[[Served], Result | None]) -> LinkRequest | None:
    """None if that changes nothing."""
    sources = []
    renamed: dict[str | bytes, bytes] = {}
    for source in request.inputs.sources:
        if (served := origin_of(source)) and (result := substitute(served)):
            data, units = formats.read(result.code, source.kind)
            restore_suffixes(units, source.origins)
            source = source._replace(data=data, units=units, kernels=result.kernels)
            renamed.update(zip(served.result.lowered, result.lowered, strict=True))
        sources.append(source)
    if all(new.data == old.data for new, old in zip(sources, request.inputs.sources, strict=True)):
        return None
    names = {expression: renamed.get(symbol, symbol) for expression, symbol in request.inputs.names.items()}
    return request._replace(inputs=request.inputs._replace(sources=tuple(sources), names=names))


def with_quiet_linker(request: Request) -> Request:
    """A machine that lives on bundles need have no nvJitLink. The driver then links their code, with no warning."""
    if not isinstance(request, LinkRequest) or request.override:
        return request
    if not all(map(origin_of, request.inputs.sources)) or probe.quiet_nvjitlink_version():
        return request
    installed = driver.version()
    # This refuses LTO, for which a bundle may yet have another answer.
    backend = choose_backend(installed[0] if installed else None, None, request.inputs.lto, lto_requested=False)
    return request._replace(override=Override(backend, "with no usable nvJitLink, backend"))


def is_only_assembled(request: Request) -> bool:
    """Whether it makes a cubin of a bundle's PTX, as the driver would in loading it. That is no miss."""
    if not isinstance(request, LinkRequest):
        return False
    first, *others = request.inputs.sources
    return not others and first.kind == "ptx" and origin_of(first) is not None
