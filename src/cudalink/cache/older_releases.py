"""All the code that exists only to read what earlier releases of cudalink stored, in caches and in bundles.

It answers two questions. Under which request did an earlier release record this build? And is the result that an
earlier release stored still right? The second goes by the version of the entry:

- 1: written by 0.1.0.
- 2: the writer had guards against uncacheable sources that 0.1.0 lacked.
- 3: paths are stored by their roles. Written by 0.2.0.
- 4: a result that came through a PCH equals that of a plain compile. Written by 0.3.0.
- 5: skipping host code gives nvcc's result or an error.
- 6: a cubin comes with the list of its kernels that use dynamic shared memory, if it does not show them itself.
- 7: a result has the flags and the fallbacks of its build.

The keys of 0.1.0 are `key.literal_key_of`, which today's keys are also made from.
"""

import os
import re

from cudalink.backends import nvrtc
from cudalink.backends.base import Job, Result
from cudalink.cache.key import is_in_a_directive
from cudalink.cpp import lexer
from cudalink.cpp.manifest import Manifest
from cudalink.files import read_or_empty
from cudalink.formats.image import images_of
from cudalink.formats.source import Origin
from cudalink.nvcc import is_standard_header
from cudalink.plans import Request, inherit
from cudalink.plans.compile import CompileRequest
from cudalink.plans.fatbin import FatbinRequest
from cudalink.plans.link import LinkRequest
from cudalink.toolchain import process
from cudalink.typing import CompilerBackendType

_LIKE_NVCC_SINCE = 5
_KNOWS_DYNAMIC_SHARED_SINCE = 6
# These flags of ptxas ask for its report.
_ASKS_FOR_A_REPORT = {"v", "verbose"}
# These say when 0.2.0 used a PCH, so they must never change.
_PCH_SINCE = (12, 9)
_HEAVY_FILES = 150
_HEAVY_BYTES = 1 << 20
_C_HEADERS = ("cmath", "cstdlib", "cstring", "ctime")
_INCLUDE = rb'include[ \t]*+([<"])([^<>"\n\0]++)'


def as_recorded_by_0_2(request: Request) -> Request | None:
    """Return the request that a bundle of 0.2.0 has in place of this request, or None if they are the same."""
    if isinstance(request, LinkRequest):
        return _without_inherited_ptxas_options(request)
    if isinstance(request, CompileRequest):
        return _without_newer_options(request)
    if isinstance(request, FatbinRequest) and request.packing.ptx_flags:
        # 0.2.0 stored no flags with PTX.
        return _without_recorded_options(request)._replace(packing=request.packing._replace(ptx_flags=()))
    return None


def as_recorded_by_0_3(request: Request) -> Request | None:
    """Return the request that a bundle of 0.3.0 has in place of this request, or None if they are the same.

    0.3.0 did not record the options of a compile in a fatbin, and its links ignored the options that a fatbin records.
    """
    if isinstance(request, FatbinRequest):
        return _without_recorded_options(request)
    if not isinstance(request, LinkRequest):
        return None
    sources = []
    for source in request.inputs.sources:
        # An Origin takes priority over the options in a fatbin, so an empty Origin makes the link ignore those options.
        recording = [image for image in images_of(source.units) if image.recorded_options()]
        blank = tuple(Origin(str(image.kind), image.arch, {}) for image in recording if image.arch)
        sources.append(source._replace(origins=source.origins or blank))
    if tuple(sources) == request.inputs.sources:
        return None
    return request._replace(inputs=request.inputs._replace(sources=tuple(sources)))


def is_superseded(version: int, job: Job, result: Result, manifest: Manifest | None) -> bool:
    """Detect a result of version 5 or earlier that today's release would build differently, or know more about."""
    return _may_differ_from_nvcc(version, job, manifest) or _lacks_dynamic_shared_users(version, job, result)


def can_trust(version: int, job: Job, result: Result, manifest: Manifest | None) -> bool:
    """Return whether the result in an entry of 0.1.0 or 0.2.0 is what a build would give now."""
    if version == 1 and not _first_release_was_right(job, result):
        return False
    if job.backend.kind is not CompilerBackendType.NVRTC:
        return True
    if version > 1 and (result.release or (0, 0)) >= _PCH_SINCE and _may_have_had_a_pch(job):
        return False
    texts = nvrtc.texts_of(job)
    for path in manifest.files if manifest else ():
        if not nvrtc.is_toolkit_header(path, job):
            texts[f"{path} (on disk)"] = read_or_empty(path)
    # 0.2.0 took any header in a folder such as site-packages to move with its package, even if an include had
    # reached it from an outer folder.
    if version > 1 and is_in_a_directive(b"-packages", texts.values()):
        return False
    # A bundle's hit imports this module, and seldom needs the scan.
    from cudalink.cpp.scan import scan

    # The toolkit's own headers are left out, because they pass today's guards. They define this macro.
    return scan(texts, frozenset([b"_CCCL_HAS_INCLUDE"])).why_uncacheable is None


def log_with_remarks(job: Job, result: Result) -> str:
    """Return the log of an old result, with the remarks that 0.3.0 began to add."""
    if job.backend.kind is not CompilerBackendType.NVRTC:
        return result.log
    from cudalink.nvcc import remarks

    return remarks.add_remarks(result, job).log


def _without_recorded_options(request: FatbinRequest) -> FatbinRequest:
    """Return the request for a fatbin that does not record how its images were compiled."""
    return request._replace(sources=tuple(source._replace(origins=()) for source in request.sources))


def _without_newer_options(request: CompileRequest) -> CompileRequest | None:
    """Return a compile as the command line of 0.2.0 asked for it, or None if that is the same.

    That command line skipped no host code, and dropped ``-Xcudafe --diag_suppress``, which changes no code.
    """
    settings = request.inputs.settings
    flags = settings.fields.get("extra_flags", ())
    kept = tuple(flag for flag in flags if not flag.startswith("-Xcudafe=--diag_suppress"))
    if kept == flags and not settings.is_on("skip_host_code"):
        return None
    settings = settings.without("skip_host_code").with_fields(extra_flags=kept)
    return request._replace(inputs=request.inputs._replace(settings=settings))


def _without_inherited_ptxas_options(request: LinkRequest) -> LinkRequest | None:
    """Return a link without the ptxas_options of its inputs, which 0.2.0 lost, or None if they have none."""
    sources = []
    for source in request.inputs.sources:
        origins = [origin._replace(options=dict(origin.options)) for origin in source.origins]
        for origin in origins:
            origin.options.pop("ptxas_options", None)
        sources.append(source._replace(origins=tuple(origins)))
    if all(new.origins == old.origins for new, old in zip(sources, request.inputs.sources, strict=True)):
        return None
    return request._replace(inputs=request.inputs._replace(sources=tuple(sources)))


def _may_differ_from_nvcc(version: int, job: Job, manifest: Manifest | None) -> bool:
    """Detect a result of an earlier release that skipped host code or read our standard headers.

    Both have changed in ways that can alter the code. Every compile with `skip_host_code` counts, because a file with
    no host code is now compiled differently too.
    """
    if version >= _LIKE_NVCC_SINCE or job.backend.kind is not CompilerBackendType.NVRTC:
        return False
    if job.settings.is_on("skip_host_code"):
        return True
    return manifest is not None and any(map(is_standard_header, manifest.files))


def _lacks_dynamic_shared_users(version: int, job: Job, result: Result) -> bool:
    """Detect a cubin of an earlier release with a kernel that may or may not use dynamic shared memory."""
    if version >= _KNOWS_DYNAMIC_SHARED_SINCE or job.target != "cubin" or b".nv.shared." not in result.code:
        return False
    from cudalink.formats import launch_needs

    return launch_needs.has_undecided_kernels(result.code)


def _first_release_was_right(job: Job, result: Result) -> bool:
    """Return whether a build avoids all the known faults of 0.1.0."""
    # 0.1.0 left tile kernels out.
    if job.settings.is_on("tile"):
        return False
    if job.target == "cubin" and process.has_decimal_comma():
        return False
    ptxas_flags = inherit.parse_assembler_flags(job.settings.texts("ptxas_options"))
    if job.target == "cubin" and not result.log and not _ASKS_FOR_A_REPORT.isdisjoint(ptxas_flags):
        return False
    from cudalink.cpp.observe import why_unlistable

    paths = [*job.settings.texts("include_path"), *job.settings.texts("pre_include"), job.sources[0].name]
    return not (job.reads_headers and (why_unlistable(paths) or any(path != path.rstrip() for path in paths)))


def _may_have_had_a_pch(job: Job) -> bool:
    """Return whether 0.2.0 may have compiled a job through a PCH, which could change the result.

    0.2.0 made a PCH where the leading includes seemed heavy. This repeats its estimate, which followed the includes in
    the text and ignored every ``#if``.
    """
    main = job.sources[0]
    leading = b"\n".join(
        b"include " + directive.operand
        for directive in lexer.leading_directives(main.data)
        if directive.name == b"include"
    )
    names = [os.fsdecode(name) for _, name in re.findall(_INCLUDE, leading)]
    if not names:
        return False
    in_memory = {source.name: source.data for source in job.sources[1:]}
    folders = nvrtc.search_dirs(job)

    def find(name: str, beside: str = "") -> str | None:
        if name in in_memory:
            return name
        paths = (os.path.normpath(os.path.join(folder, name)) for folder in (beside, *folders))
        return next(filter(os.path.isfile, paths), None)

    pending = [find(name) for name in job.settings.texts("pre_include")]
    for name in names:
        cccl_header = None if name in _C_HEADERS else find(f"cuda/std/{name}")
        pending.append(find(name, os.path.dirname(main.name)) or cccl_header)
    seen: set[str] = set()
    users_bytes = 0
    while pending and len(seen) < _HEAVY_FILES and users_bytes < _HEAVY_BYTES:
        path = pending.pop()
        if path is None or path in seen:
            continue
        seen.add(path)
        text = in_memory[path] if path in in_memory else read_or_empty(path)
        if not nvrtc.is_toolkit_header(path, job):
            users_bytes += len(text)
        for bracket, name in re.findall(_INCLUDE, text):
            pending.append(find(os.fsdecode(name), os.path.dirname(path) if bracket == b'"' else ""))
    return len(seen) >= _HEAVY_FILES or users_bytes >= _HEAVY_BYTES
