"""Making a PCH from the prefix of a source, and learning from NVRTC what it may be used for."""

import os
import pathlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cudalink.backends.base import Job, NativeFailure
from cudalink.backends.explain import diagnostics
from cudalink.backends.nvrtc import api
from cudalink.backends.nvrtc.traced import Trace
from cudalink.files.temporary import report_file
from cudalink.formats import cpp
from cudalink.includes.manifest import Include
from cudalink.nvcc import fallbacks
from cudalink.pch import Unusable, macros, seam
from cudalink.pch.opening import Cut
from cudalink.pch.store import Record
from cudalink.pch.worker import BareWorker

# This follows a prefix that is compiled alone, and spares NVRTC the generation of code.
_STOP_WORD = "cudalink_stop"
_STOP = f"#error {_STOP_WORD}\n".encode()
_STOP_ERROR = rf"(?m)^.*#error directive: {_STOP_WORD}\n(?: .*\n)*"


class Made(NamedTuple):
    """A PCH, with its headers and NVRTC's line about it."""

    record: Record
    listing: Sequence[Include]
    message: str


class _Compiled(NamedTuple):
    """`references` is NVRTC's report of the names that the prefix referred to."""

    log: str
    trace: Trace
    references: bytes


def failure_with(log: str) -> NativeFailure:
    """Return the failure of a compile whose includes gave these errors."""
    return NativeFailure.of_compile(log)


def create(job: Job, cut: Cut, path: str, worker: BareWorker) -> Made:
    """Write the PCH to `path`.

    Raises `NativeFailure` with the errors of the includes if they do not compile, and `Unusable` if a compile through
    the PCH could differ from a plain one.
    """
    compiled = _compile_prefix(job, cut, path, worker)
    if not os.path.exists(path):
        raise failure_with(re.sub(_STOP_ERROR, "", seam.without_messages(compiled.log)))

    creating = seam.find_message(compiled.log, "creating")
    listing = compiled.trace.listing or ()
    if creating is None or Include(0, seam.END_HEADER) not in listing:
        raise Unusable("NVRTC did not list the headers")
    listing = listing[: listing.index(Include(0, seam.END_HEADER))]
    # A warning from inside a PCH is not repeated when the PCH is used.
    if fallbacks.without_noise(job, compiled.log[: creating.start()]).strip():
        raise Unusable("its headers give warnings")
    manifest = compiled.trace.manifest(_with_text(job, cut.prefix), listing)
    if manifest.why_uncacheable:
        raise Unusable(manifest.why_uncacheable)
    main, *in_memory = job.sources
    texts = [cut.prefix, *(header.data for header in in_memory), *compiled.trace.contents.values()]
    if any(map(_defers_a_quoted_probe, texts)):
        raise Unusable("a macro looks for a header beside whichever file expands it")

    has_users_headers = in_memory or not all(api.is_toolkit_header(file, job) for file in manifest.files)
    if has_users_headers and seam.names_local_types(job) and not _ends_between_declarations(job, cut, worker):
        raise Unusable("its includes end inside a declaration")

    record = Record(
        path=path,
        process=worker.process_id(),
        definitions=macros.definitions_of(job),
        hidden=list(map(macros.form_of, _unused_macros(job, compiled.references, texts, worker))),
        # A definition in a user's header puts the name of the PCH's creator into internal symbols.
        creator=main.name if has_users_headers else None,
        manifest=manifest,
    )
    return Made(record, listing, creating[0])


def _ends_between_declarations(job: Job, cut: Cut, worker: BareWorker) -> bool:
    """Compile the prefix once more, with the strict seam. The #error is then the only fault of sound includes."""
    try:
        worker.compile(_prefix_alone(job, cut, strict=True))
    except NativeFailure as failure:
        return all(_STOP_WORD in error.message for error in diagnostics.errors_in(failure.log))
    return False


def _defers_a_quoted_probe(text: bytes) -> bool:
    """The manifest of the rest of the source would not know what such a macro looks for."""
    if b"has_include" not in text:
        return False
    return any(b"has_include" in macro.rest and b'"' in macro.rest for macro in cpp.definitions(text))


def _with_text(job: Job, text: bytes) -> Job:
    main, *headers = job.sources
    return replace(job, sources=(main._replace(data=text), *headers), name_expressions=())


def _prefix_alone(job: Job, cut: Cut, *, strict: bool = False) -> Job:
    return seam.with_seam(_with_text(job, b""), cut._replace(rest=_STOP), macros.definitions_of(job), strict=strict)


def _compile_prefix(job: Job, cut: Cut, path: str, worker: BareWorker) -> _Compiled:
    prefix = _prefix_alone(job, cut)
    trace = Trace(job, for_manifest=True)
    with report_file() as report:
        flags = [f"--create-pch={path}", *seam.FLAGS]
        if macros.movable(job):
            flags.append(f"-Xcudafe=--xref={report}")
        try:
            log = trace.compile(lambda more: worker.compile(prefix, [*flags, *more])).log
        except NativeFailure as failure:
            log = failure.log
        return _Compiled(log, trace, pathlib.Path(report).read_bytes())


def _unused_macros(job: Job, references: bytes, texts: Sequence[bytes], worker: BareWorker) -> list[str]:
    # The report is undocumented, and a full disk can cut it short.
    if seam.END_MACRO not in references:
        return []
    unused = macros.unreferenced(macros.movable(job), references, texts)
    if not unused:
        return []
    # The text of NVRTC's built-in header is not at hand, so NVRTC is asked whether that defines any of them.
    bare = replace(job, settings=job.settings.without("define_macro", "pre_include"))
    try:
        worker.compile(_with_text(bare, macros.refusing(unused)))
    except NativeFailure:
        return []
    return unused
