"""NVRTC, with the undocumented front-end options that make it list the headers it reads."""

import contextlib
import functools
import os
import pathlib
import tempfile
from collections.abc import Callable, Sequence

from cudalink.arch import Arch
from cudalink.backends.base import Backend, Job, NativeFailure, Result, RunOptions
from cudalink.backends.nvrtc import api, preprocessing
from cudalink.errors import InputError
from cudalink.files.temporary import report_file
from cudalink.formats.files import read_or_empty
from cudalink.formats.source import Source
from cudalink.formats.text import fault_on_disk
from cudalink.includes.clock import Stopwatch
from cudalink.includes.manifest import NO_LIST, Include, Manifest
from cudalink.includes.observe import observe, observe_text, parse_listing, why_unlistable
from cudalink.options.program import ProgramOptions
from cudalink.options.settings import Settings
from cudalink.toolchain import paths
from cudalink.toolchain.directory import working_directory_id


def run(job: Job, options: RunOptions) -> Result:
    """Compile or preprocess in this process."""
    call = preprocessing.preprocess if job.target == preprocessing.TARGET else api.compile_job
    if not job.reads_headers:
        result = call(job)
        # The text itself may still tell the time.
        return result._replace(manifest=observe_text(api.texts_of(job)) if options.list_headers else None)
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
        self.listing = tuple(parse_listing(paths.to_utf8(listed)))
        in_memory = {source.name for source in job.sources[1:]}
        for path in dict.fromkeys(include.path for include in self.listing):
            is_users = not api.is_toolkit_header(path, job)
            if is_users or self._stopwatch:
                with contextlib.suppress(OSError), open(path, "rb") as file:
                    self.contents[path] = file.read()
            if is_users and path not in in_memory and (fault := fault_on_disk(self.contents.get(path, b""))):
                raise InputError(f"The header '{path}', included by '{job.name}', {fault}.", log)

    def manifest(self, job: Job, listing: Sequence[Include], probes: frozenset[bytes] = frozenset()) -> Manifest:
        """The manifest of the job's text with these headers. `probes` are the ``__has_include`` macros of a PCH."""
        assert self._stopwatch is not None
        contents = {include.path: self.contents[include.path] for include in listing if include.path in self.contents}
        toolkit = {path for path in contents if api.is_toolkit_header(path, job)}
        texts = api.texts_of(job)
        manifest = observe(list(listing), contents, texts, api.search_dirs(job), self._stopwatch, probes, toolkit)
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
            job = Job(backend_class(), source.name, "ptx", Arch(api.supported_archs()[-1]), settings, (source,))
            trace = Trace(job, for_manifest=False)
            trace.compile(functools.partial(api.compile_job, job))
    except (OSError, NativeFailure):
        return False
    found = [Include(include.depth, os.path.normpath(include.path)) for include in trace.listing or ()]
    return found == [Include(0, str(outer)), Include(1, str(inner)), Include(1, str(inner))]
