"""NVRTC, with the undocumented front-end options that make it list the headers it reads."""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile

from cudalink.backends import nvrtc
from cudalink.backends.job import Job, NativeFailure, Result, Source
from cudalink.errors import InputError
from cudalink.formats.text import fault_on_disk
from cudalink.includes import observe
from cudalink.includes.clock import Stopwatch
from cudalink.includes.manifest import NO_LIST
from cudalink.toolchain import headers, libraries


def toolkit_dirs() -> tuple[str, ...]:
    return tuple(found.path + os.sep for found in headers.find_headers(libraries.require("nvrtc")))


def run(job: Job, *, watch: bool, probes: frozenset[bytes] = frozenset()) -> Result:
    """Compile, refusing headers that NVRTC would misread. With `watch`, the result has a manifest."""
    stopwatch, cwd = Stopwatch() if watch else None, os.stat(".")
    outcome, listing = _run_listed(job)
    in_memory, trusted = {source.name for source in job.sources[1:]}, toolkit_dirs()
    contents = {}
    for path in dict.fromkeys(path for _, path in listing or ()):
        if watch or not path.startswith(trusted):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                contents[path] = file.read()
                if path not in in_memory and not path.startswith(trusted) and (fault := fault_on_disk(contents[path])):
                    log = outcome.log
                    raise InputError(f"The header '{path}', included by '{job.sources[0].name}', {fault}.", log)
    if isinstance(outcome, NativeFailure):
        raise outcome
    if stopwatch is None:
        return outcome
    if listing is None or not _listing_works():
        return outcome._replace(manifest=NO_LIST)
    manifest = observe.observe(listing, contents, job.texts(), observe.search_dirs(job.flags), stopwatch, probes)
    if not os.path.samestat(cwd, os.stat(".")):
        manifest = manifest._replace(doubt="the working directory changed during the compile")
    return outcome._replace(manifest=manifest)


def _attempt(job: Job) -> Result | NativeFailure:
    try:
        return nvrtc.run(job)
    except NativeFailure as failure:
        return failure


def _run_listed(job: Job) -> tuple[Result | NativeFailure, list[tuple[int, str]] | None]:
    if any("Xcudafe" in flag for flag in job.flags):  # the user's own could redirect the list
        return _attempt(job), None
    try:
        descriptor, path = tempfile.mkstemp(prefix="cudalink-headers-")
    except OSError:
        return _attempt(job), None
    os.close(descriptor)
    try:
        outcome = _attempt(job._replace(flags=(*job.flags, "-Xcudafe=-H", f"-Xcudafe=--error_output={path}")))
        with open(path, "rb") as file:
            listing = file.read()
    finally:
        os.unlink(path)
    if isinstance(outcome, NativeFailure):
        # With nothing listed, the fault may be in the options added here.
        return (outcome, observe.parse_listing(listing)) if listing else (_attempt(job), None)
    # NVRTC includes its table of names last. A list without it was cut short, by a full disk for instance.
    return outcome, observe.parse_listing(listing) if listing.rstrip().endswith(b"__nv_name_map") else None


@functools.cache
def _listing_works() -> bool:
    """Try the listing on headers whose right answer is known, a repeated one included."""
    try:
        with tempfile.TemporaryDirectory(prefix="cudalink-") as folder:
            outer, inner = os.path.join(folder, "outer.h"), os.path.join(folder, "inner.h")
            for path, text in ((outer, "#include <inner.h>\n#include <inner.h>\n"), (inner, "#pragma once\n")):
                with open(path, "w") as file:
                    file.write(text)
            source = Source("check.cu", "c++", b"#include <outer.h>\n")
            _, listing = _run_listed(Job("NVRTC", "ptx", (f"--include-path={folder}",), (source,)))
    except OSError:
        return False
    return [(depth, os.path.normpath(path)) for depth, path in listing or ()] == [(0, outer), (1, inner), (1, inner)]
