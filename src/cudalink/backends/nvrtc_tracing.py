"""NVRTC, with the undocumented front-end options that make it list the headers it reads."""

import contextlib
import functools
import os
import pathlib
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace

from cudalink.arch import Arch
from cudalink.backends import diagnostics, nvrtc
from cudalink.backends.base import COMPILATION_FAILED, Backend, Job, NativeFailure, Result, RunOptions
from cudalink.cpp.manifest import NO_LIST, Include, Manifest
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

# NVRTC as a preprocessor, through undocumented options of its front end.

TARGET = "preprocessed"
# NVRTC includes this file of its own after the source, so an output without its name was cut short.
_LAST_FILE = b'"__nv_name_map"'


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
    if _LAST_FILE not in output:
        cut_short = NativeFailure.of_compile(log)
        cut_short.advice = f"NVRTC did not write the whole preprocessed text to '{path}'. Is that disk full?"
        cut_short.output = output
        raise cut_short
    return Result(output, log, release=nvrtc.version())


# NVRTC, with the undocumented front-end options that make it list the headers it reads.


def run(job: Job, options: RunOptions) -> Result:
    """Compile or preprocess in this process."""
    call = preprocess if job.target == TARGET else nvrtc.compile_job
    if not job.reads_headers:
        result = call(job)
        # The text itself may still tell the time.
        return result._replace(manifest=observe_text(nvrtc.texts_of(job)) if options.list_headers else None)
    if not options.may_trace:
        return call(job)._replace(manifest=NO_LIST if options.list_headers else None)
    trace = Trace(job, for_manifest=options.list_headers)
    try:
        result = trace.compile(functools.partial(call, job))
    except NativeFailure as failure:
        # With no list, the front end never started.
        failure.may_be_due_to_tracing = trace.listing is None and can_be_traced(job)
        raise
    result = result._replace(listing=trace.listing or ())
    if not options.list_headers:
        return result
    if trace.listing is None or not listing_works(type(job.backend)):
        return result._replace(manifest=NO_LIST)
    return result._replace(manifest=trace.manifest(job, trace.listing))


def can_be_traced(job: Job) -> bool:
    """The user's own flags for the front end could redirect its reports."""
    return all(flag.name != "Xcudafe" for flag in job.settings.extra)


class Trace:
    """One compile, here or in another process, and the headers that it read.

    `listing` is None if NVRTC gave none, or only a part after a success. `contents` has the listed files.
    """

    def __init__(self, job: Job, *, for_manifest: bool) -> None:
        self._job = job
        self._stopwatch = Stopwatch() if for_manifest else None
        self._directory = working_directory_id()
        self.listing: tuple[Include, ...] | None = None
        self.contents: dict[str, bytes] = {}

    def compile(self, with_flags: Callable[[Sequence[str]], Result]) -> Result:
        """Call `with_flags`, which compiles with some more flags. A header that NVRTC would misread is refused."""
        with contextlib.ExitStack() as stack:
            path = None
            if can_be_traced(self._job):
                with contextlib.suppress(OSError):
                    path = stack.enter_context(report_file())
            if path is None:
                return with_flags(())
            try:
                result = with_flags(("-Xcudafe=-H", f"-Xcudafe=--error_output={path}"))
            except NativeFailure as failure:
                self._take_listing(read_or_empty(path), failure.log)
                raise
            listed = read_or_empty(path)
        # NVRTC includes its table of names last. A list without it was cut short, by a full disk for instance.
        if listed.rstrip().endswith(b"__nv_name_map"):
            self._take_listing(listed, result.log)
        return result

    def _take_listing(self, listed: bytes, log: str) -> None:
        if not listed:
            return
        job = self._job
        self.listing = tuple(parse_listing(process.to_utf8(listed)))
        in_memory = {source.name for source in job.sources[1:]}
        for path in dict.fromkeys(include.path for include in self.listing):
            is_users = not nvrtc.is_toolkit_header(path, job)
            if is_users or self._stopwatch:
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    self.contents[path] = file.read()
            if is_users and path not in in_memory and (fault := fault_on_disk(self.contents.get(path, b""))):
                raise InputError(f"The header '{path}', included by '{job.name}', {fault}.", log)

    def manifest(self, job: Job, listing: Sequence[Include], probes: frozenset[bytes] = frozenset()) -> Manifest:
        """The manifest of the job's text with these headers. `probes` are the ``__has_include`` macros of a PCH."""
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


@functools.cache
def listing_works(backend_class: type[Backend]) -> bool:
    """Try the listing on headers whose right answer is known. One of them is included twice."""
    try:
        with tempfile.TemporaryDirectory(prefix="cudalink-headers-") as folder:
            outer = pathlib.Path(folder, "outer.h")
            inner = pathlib.Path(folder, "inner.h")
            outer.write_bytes(b"#include <inner.h>\n#include <inner.h>\n")
            inner.write_bytes(b"#pragma once\n")
            settings = Settings.read({"include_path": folder}, ProgramOptions)
            source = Source("check.cu", "c++", b"#include <outer.h>\n")
            job = Job(backend_class(), source.name, "ptx", Arch(nvrtc.supported_archs()[-1]), settings, (source,))
            trace = Trace(job, for_manifest=False)
            trace.compile(functools.partial(nvrtc.compile_job, job))
    except (OSError, NativeFailure):
        return False
    found = [Include(include.depth, os.path.normpath(include.path)) for include in trace.listing or ()]
    return found == [Include(0, str(outer)), Include(1, str(inner)), Include(1, str(inner))]
