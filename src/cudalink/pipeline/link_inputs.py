"""The inputs of links that bundles have served in this process. Those may not suit the installed linker.

They are known by their bytes, because front ends pass code on without its ObjectCode.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Sequence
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


class _Fatbin(NamedTuple):
    sources: Sequence[Source]
    pack: Callable[[Sequence[Source]], bytes]


_Substitute = Callable[[Served], Result | None]

_served: dict[bytes, Served] = {}
_fatbins: dict[bytes, _Fatbin] = {}


def remember(job: Job, served: Served) -> None:
    if job.target != "cubin" or job.settings.is_on("relocatable_device_code"):
        _served[_digest(served.result.code)] = served


def remember_fatbin(code: bytes, sources: Sequence[Source], pack: Callable[[Sequence[Source]], bytes]) -> None:
    """A fatbin that holds served code can be packed again, with other code in its place."""
    if any(map(origin_of, sources)):
        _fatbins[_digest(code)] = _Fatbin(sources, pack)


def origin_of(source: Source) -> Served | None:
    return _served.get(_digest(source.data)) if _served else None


def _digest(code: bytes) -> bytes:
    return hashlib.sha256(code.rstrip(b"\0")).digest()


def alternatives(request: Request, build_here: Callable[[Request], Result]) -> Iterator[LinkRequest]:
    """The link with other code for what bundles gave it: that of an older CUDA major, then the compiler's own."""
    if not isinstance(request, LinkRequest) or not _served:
        return
    inputs = request.inputs
    for substitute in (lambda served: served.of_older_major, lambda served: build_here(served.request)):
        renamed: dict[bytes, bytes] = {}
        sources = tuple(_substituted(source, substitute, renamed) for source in inputs.sources)
        if any(new.data != old.data for new, old in zip(sources, inputs.sources, strict=True)):
            names = {expression: renamed.get(symbol, symbol) for expression, symbol in inputs.names.items()}
            yield request._replace(inputs=inputs._replace(sources=sources, names=names))


def _substituted(source: Source, substitute: _Substitute, renamed: dict[bytes, bytes]) -> Source:
    """`renamed` gets the new symbol for each old one. A source that has no substitute stays as it is."""
    with contextlib.suppress(CUDAError, ImportError):
        if (served := origin_of(source)) and (result := substitute(served)):
            renamed.update(zip(served.result.lowered, result.lowered, strict=True))
            return _with_code(source, result.code)._replace(kernels=result.kernels)
        if fatbin := _fatbins.get(_digest(source.data)):
            return _with_code(source, fatbin.pack([_substituted(one, substitute, renamed) for one in fatbin.sources]))
    return source


def _with_code(source: Source, code: bytes) -> Source:
    data, units = formats.read(code, source.kind)
    restore_suffixes(units, source.origins)
    return source._replace(data=data, units=units)


def with_quiet_linker(request: Request) -> Request:
    """A machine that lives on bundles need have no nvJitLink. The driver then links their code, with no warning."""
    if not isinstance(request, LinkRequest) or request.override:
        return request
    if not all(map(origin_of, request.inputs.sources)) or probe.quiet_nvjitlink_version():
        return request
    # This refuses LTO, for which a bundle may yet have another answer.
    backend = choose_backend(driver.major(), None, request.inputs.lto, lto_requested=False)
    return request._replace(override=Override(backend, "with no usable nvJitLink, backend"))


def is_only_assembled(request: Request) -> bool:
    """Whether it makes a cubin of a bundle's PTX, as the driver would in loading it. That is no miss."""
    if not isinstance(request, LinkRequest):
        return False
    first, *others = request.inputs.sources
    return not others and first.kind == "ptx" and origin_of(first) is not None
