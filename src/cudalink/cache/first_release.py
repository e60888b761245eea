"""Which entries of version 1 can be served. The release that wrote them stored some results that are not right."""

from __future__ import annotations

import pathlib

from cudalink.backends.base import Job, Result
from cudalink.backends.nvrtc import api
from cudalink.includes.manifest import Manifest
from cudalink.includes.observe import why_unlistable
from cudalink.includes.scan import scan
from cudalink.toolchain import numbers
from cudalink.typing import CompilerBackendType

_ASKS_FOR_A_REPORT = {"-v", "--verbose"}


def can_trust(job: Job, result: Result, manifest: Manifest | None) -> bool:
    # It left tile kernels out.
    if job.settings.is_on("tile"):
        return False
    if job.target == "cubin" and numbers.has_decimal_comma():
        return False
    if job.target == "cubin" and not result.log and _wants_report(job):
        return False
    return job.backend.kind is not CompilerBackendType.NVRTC or _follows_every_header(job, manifest)


def _wants_report(job: Job) -> bool:
    words = " ".join(job.settings.texts("ptxas_options")).replace(",", " ").split()
    return not _ASKS_FOR_A_REPORT.isdisjoint(words)


def _follows_every_header(job: Job, manifest: Manifest | None) -> bool:
    """Whether today's guards would have let the compile be cached. The toolkit's own headers pass them."""
    paths = [*job.settings.texts("include_path"), *job.settings.texts("pre_include"), job.sources[0].name]
    if job.reads_headers and (why_unlistable(paths) or any(path != path.rstrip() for path in paths)):
        return False
    texts = api.texts_of(job)
    try:
        for path in manifest.files if manifest else ():
            if not api.is_toolkit_header(path, job):
                texts[f"{path} (on disk)"] = pathlib.Path(path).read_bytes()
    except OSError:
        return False
    return scan(texts, frozenset([b"_CCCL_HAS_INCLUDE"])).why_uncacheable is None
