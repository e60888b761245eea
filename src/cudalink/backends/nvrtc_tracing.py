"""Two uses of NVRTC's undocumented front-end options: listing the headers of a compile, and only preprocessing.

A cached result is valid only while its headers are unchanged, so cudalink must know which headers a compile read.
*Tracing* a compile means passing ``-Xcudafe=-H``, which makes NVRTC write that list, the *listing*, to a file.
`HeaderTrace` does this, and turns the listing into a `Manifest`: the record of everything that a result depends on.
`Nvrtc.run` then calls `finish_traced` or `finish_untraced` to attach the manifest to the result.

`preprocess` is for skipping host code, which has to see a source as the compiler does.
"""

import contextlib
import functools
import os
import pathlib
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cudalink.arch import Arch
from cudalink.backends import diagnostics, nvrtc
from cudalink.backends.base import COMPILATION_FAILED, Backend, Job, NativeFailure, Result, RunOptions
from cudalink.cpp.manifest import HEADERS_NOT_LISTED, ListedHeader, Manifest
from cudalink.cpp.observe import Stopwatch, observe, observe_text, parse_listing, why_unlistable
from cudalink.errors import InputError, ToolchainError
from cudalink.files import read_or_empty, report_file
from cudalink.formats.source import Source
from cudalink.formats.text import fault_on_disk
from cudalink.options.program import ProgramOptions
from cudalink.options.settings import Settings
from cudalink.options.table import Effect
from cudalink.toolchain import process
from cudalink.toolchain.process import working_directory_id

# This is the target of a job that is only preprocessed.
PREPROCESSED_TARGET = "preprocessed"
# NVRTC includes this file of its own after the source. So a listing or a preprocessed text without its name was cut
# short, by a full disk for instance.
_LAST_FILE = b"__nv_name_map"


class HeaderTrace:
    """The headers that one compile read. The compile may run in this process or in a worker.

    Use it like this::

        with trace.recording() as listing_flags:
            result = compile_job(job, listing_flags)
        trace.finish(result.log)

    Attributes:
        listing: Each include, in order. It is None if NVRTC gave no listing, or only part of one after a success.
        contents: The text of each listed file, by path. The toolkit's files are read only if `for_manifest` is true.
    """

    def __init__(self, job: Job, *, for_manifest: bool) -> None:
        self._job = job
        self._stopwatch = Stopwatch() if for_manifest else None
        self._directory = working_directory_id()
        self._report = b""
        self.listing: tuple[ListedHeader, ...] | None = None
        self.contents: dict[str, bytes] = {}

    @contextlib.contextmanager
    def recording(self) -> Iterator[Sequence[str]]:
        """Yield the flags that make a compile list its headers. There are none if no listing can be had.

        The headers of a compile that fails are checked as in `finish`, because a bad header may be the cause.
        """
        with contextlib.ExitStack() as stack:
            path = None
            if can_be_traced(self._job):
                with contextlib.suppress(OSError):
                    path = stack.enter_context(report_file())
            try:
                yield ("-Xcudafe=-H", f"-Xcudafe=--error_output={path}") if path else ()
            except NativeFailure as failure:
                if path:
                    self._read_headers(read_or_empty(path), failure.log)
                # If there is no listing, the front end never started. So NVRTC may have refused these flags.
                failure.may_be_due_to_tracing = self.listing is None and can_be_traced(self._job)
                raise
            if path:
                self._report = read_or_empty(path)

    def finish(self, log: str) -> None:
        """Read the headers of a compile that succeeded with this log.

        Raise `InputError` for a header of the user's that NVRTC misreads, such as a file in UTF-16.
        """
        if self._report.rstrip().endswith(_LAST_FILE):
            self._read_headers(self._report, log)

    def manifest(self, job: Job, listing: Sequence[ListedHeader], probes: frozenset[bytes] = frozenset()) -> Manifest:
        """Return the manifest of the job's text together with these headers, which are all or some of `listing`.

        `probes` are the macros that stand for ``__has_include`` in the precompiled header that the job used.
        """
        assert self._stopwatch is not None
        contents = {include.path: self.contents[include.path] for include in listing if include.path in self.contents}
        toolkit = {path for path in contents if nvrtc.is_toolkit_header(path, job)}
        texts = nvrtc.texts_of(job)
        manifest = observe(list(listing), contents, texts, nvrtc.search_dirs(job), self._stopwatch, probes, toolkit)
        if working_directory_id() != self._directory:
            return manifest._replace(why_uncacheable="the working directory changed during the compile")
        if reason := why_unlistable(job.settings.texts("pre_include")):
            return manifest._replace(why_uncacheable=reason)
        return manifest

    def _read_headers(self, report: bytes, log: str) -> None:
        """Set `listing` and `contents` from NVRTC's report, and check the user's headers."""
        if not report:
            return
        job = self._job
        self.listing = tuple(parse_listing(process.restore_paths(report)))
        in_memory = {source.name for source in job.sources[1:]}
        for path in dict.fromkeys(include.path for include in self.listing):
            is_users = not nvrtc.is_toolkit_header(path, job)
            if is_users or self._stopwatch:
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    self.contents[path] = file.read()
            if is_users and path not in in_memory and (fault := fault_on_disk(self.contents.get(path, b""))):
                raise InputError(f"The header '{path}', included by '{job.name}', {fault}.", log)


def finish_traced(result: Result, job: Job, options: RunOptions, trace: HeaderTrace) -> Result:
    """Return the result of a traced compile with its listing, and with its manifest if the options ask for that."""
    result = result._replace(listing=trace.listing or ())
    if not options.list_headers:
        return result
    if trace.listing is None or not listing_works(type(job.backend)):
        return result._replace(manifest=HEADERS_NOT_LISTED)
    return result._replace(manifest=trace.manifest(job, trace.listing))


def finish_untraced(result: Result, job: Job, options: RunOptions) -> Result:
    """Return the result of a compile that was not traced, with its manifest if the options ask for that."""
    if not options.list_headers:
        return result
    if job.reads_headers:
        return result._replace(manifest=HEADERS_NOT_LISTED)
    # There are no headers, but the text itself may use __TIME__, which would make the result uncacheable.
    return result._replace(manifest=observe_text(nvrtc.texts_of(job)))


def can_be_traced(job: Job) -> bool:
    """Return whether the job is free of the user's own ``-Xcudafe`` flags, which could redirect the listing."""
    return all(flag.name != "Xcudafe" for flag in job.settings.extra)


@functools.cache
def listing_works(backend_class: type[Backend]) -> bool:
    """Return whether this NVRTC lists headers correctly. The option is undocumented, so any release could change it.

    This compiles a small source whose right listing is known, and in which one header is included twice.
    """
    try:
        with tempfile.TemporaryDirectory(prefix="cudalink-headers-") as folder:
            outer = pathlib.Path(folder, "outer.h")
            inner = pathlib.Path(folder, "inner.h")
            outer.write_bytes(b"#include <inner.h>\n#include <inner.h>\n")
            inner.write_bytes(b"#pragma once\n")
            settings = Settings.read({"include_path": folder}, ProgramOptions)
            source = Source("check.cu", "c++", b"#include <outer.h>\n")
            job = Job(backend_class(), source.name, "ptx", Arch(nvrtc.supported_archs()[-1]), settings, (source,))
            trace = HeaderTrace(job, for_manifest=False)
            with trace.recording() as listing_flags:
                result = nvrtc.compile_job(job, listing_flags)
            trace.finish(result.log)
    except (OSError, NativeFailure):
        return False
    found = [ListedHeader(include.depth, os.path.normpath(include.path)) for include in trace.listing or ()]
    return found == [ListedHeader(0, str(outer)), ListedHeader(1, str(inner)), ListedHeader(1, str(inner))]


def preprocess(job: Job, more_flags: Sequence[str] = ()) -> Result:
    """Return the job's text with its directives carried out and its macros expanded, as `Result.code`.

    The text starts with NVRTC's built-in header, and has ``#line`` directives. If NVRTC reports an error, this raises
    a `NativeFailure` whose `output` is the text that NVRTC wrote all the same.
    """
    # The compile that follows writes the PCH files and the reports that the user asked for.
    settings = job.settings.without(*job.settings.having(Effect.USES_PCH, Effect.SIDE_EFFECT))
    # The target only chooses what would be fetched after a success.
    job = replace(job, settings=settings, name_expressions=(), target="ptx")
    with contextlib.ExitStack() as stack:
        try:
            path = stack.enter_context(report_file())
        except OSError as error:
            raise ToolchainError(
                f"Skipping the host code of '{job.name}' needs a temporary file, and none can be written: {error}. "
                "Set TMPDIR to a folder that can be written."
            ) from None
        try:
            log = nvrtc.compile_job(job, [*more_flags, "-Xcudafe=--preprocess", f"-Xcudafe=--output={path}"]).log
        except NativeFailure as failure:
            log = failure.log
            # NVRTC reports a failure whenever it only preprocesses, because it then has no code to return.
            if failure.status != COMPILATION_FAILED or diagnostics.errors_in(log):
                failure.output = read_or_empty(path)
                raise
        output = read_or_empty(path)
    if b'"%s"' % _LAST_FILE not in output:
        cut_short = NativeFailure.of_compile(log)
        cut_short.advice = f"NVRTC did not write the whole preprocessed text to '{path}'. Is that disk full?"
        cut_short.output = output
        raise cut_short
    return Result(output, log, release=nvrtc.version())
