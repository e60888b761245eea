"""NVRTC, with the undocumented front-end options that make it list the headers it reads."""

from __future__ import annotations

import contextlib
import functools
import os
import pathlib
import tempfile
from collections.abc import Callable
from typing import NamedTuple

from cudalink.arch import Arch
from cudalink.backends.base import Backend, Job, NativeFailure, Result
from cudalink.backends.nvrtc import api
from cudalink.errors import InputError
from cudalink.formats.source import Source
from cudalink.formats.text import fault_on_disk
from cudalink.includes.clock import Stopwatch
from cudalink.includes.manifest import NO_LIST
from cudalink.includes.observe import Include, observe, parse_listing, why_unlistable
from cudalink.options.program import ProgramOptions
from cudalink.options.settings import Settings
from cudalink.scratch import folders
from cudalink.toolchain import paths
from cudalink.toolchain.directory import working_directory_id

Compile = Callable[[Job, tuple[str, ...]], Result | NativeFailure]
"""Compiles a job with some more flags, here or in another process."""


class _Attempt(NamedTuple):
    """`listing` is None if NVRTC gave no complete list."""

    outcome: Result | NativeFailure
    listing: list[Include] | None = None


def run(job: Job, probes: frozenset[bytes] = frozenset()) -> Result:
    """Compile, refusing headers that NVRTC would misread. `probes` are the ``__has_include`` macros of a PCH."""
    outcome = attempt(job, _compile, probes, failure_too=False)
    if isinstance(outcome, NativeFailure):
        raise outcome
    return outcome


def attempt(
    job: Job, compile_job: Compile, probes: frozenset[bytes], *, failure_too: bool = True, trusts_listing: bool = False
) -> Result | NativeFailure:
    """With `failure_too`, a failure gets a manifest. `trusts_listing` says that this NVRTC's list has been tried."""
    stopwatch = Stopwatch() if job.watch else None
    directory = working_directory_id()
    outcome, listing = _compile_and_list(job, compile_job)
    contents = _read_headers(job, listing or [])
    _refuse_misread_headers(job, contents, outcome.log)
    if stopwatch is None or (isinstance(outcome, NativeFailure) and not failure_too):
        return outcome
    manifest = NO_LIST
    if listing is not None and (trusts_listing or listing_works(type(job.backend))):
        toolkit = {path for path in contents if api.is_toolkit_header(path, job)}
        manifest = observe(listing, contents, api.texts_of(job), api.search_dirs(job), stopwatch, probes, toolkit)
        if doubt := why_unlistable(job.settings.texts("pre_include")):
            manifest = manifest._replace(why_uncacheable=doubt)
        if working_directory_id() != directory:
            manifest = manifest._replace(why_uncacheable="the working directory changed during the compile")
    if isinstance(outcome, Result):
        return outcome._replace(manifest=manifest)
    outcome.manifest = manifest
    return outcome


def _read_headers(job: Job, listing: list[Include]) -> dict[str, bytes]:
    """The contents of the listed files. The toolkit's are read only for a manifest."""
    contents = {}
    for path in dict.fromkeys(include.path for include in listing):
        if job.watch or not api.is_toolkit_header(path, job):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                contents[path] = file.read()
    return contents


def _refuse_misread_headers(job: Job, contents: dict[str, bytes], log: str) -> None:
    in_memory = {source.name for source in job.sources[1:]}
    for path, data in contents.items():
        if path in in_memory or api.is_toolkit_header(path, job):
            continue
        if fault := fault_on_disk(data):
            raise InputError(f"The header '{path}', included by '{job.name}', {fault}.", log)


def _compile(job: Job, more_flags: tuple[str, ...]) -> Result | NativeFailure:
    try:
        return api.compile_job(job, more_flags)
    except NativeFailure as failure:
        return failure


def _compile_and_list(job: Job, compile_job: Compile) -> _Attempt:
    # The user's own flags for the front end could redirect the list.
    if any(flag.name == "Xcudafe" for flag in job.settings.extra):
        return _Attempt(compile_job(job, ()))
    with contextlib.ExitStack() as stack:
        try:
            path = stack.enter_context(folders.header_list())
        except OSError:
            return _Attempt(compile_job(job, ()))
        outcome = compile_job(job, ("-Xcudafe=-H", f"-Xcudafe=--error_output={path}"))
        listing = b""
        with contextlib.suppress(OSError):
            listing = pathlib.Path(path).read_bytes()
    if isinstance(outcome, NativeFailure):
        if not listing:
            # The fault may be in the flags that were added here.
            return _Attempt(compile_job(job, ()))
    elif not listing.rstrip().endswith(b"__nv_name_map"):
        # NVRTC includes its table of names last. A list without it was cut short, by a full disk for instance.
        return _Attempt(outcome)
    return _Attempt(outcome, parse_listing(paths.to_utf8(listing)))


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
            listing = _compile_and_list(job, _compile).listing
    except OSError:
        return False
    found = [Include(include.depth, os.path.normpath(include.path)) for include in listing or ()]
    return found == [Include(0, str(outer)), Include(1, str(inner)), Include(1, str(inner))]
