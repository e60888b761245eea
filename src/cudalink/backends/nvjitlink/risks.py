"""Which links could harm the caller's process, or be led astray by it.

Two rejections damage its process for good (seen from 12.4 to 13.5). After a cubin is rejected, a lock stays held, and
every other thread that links waits for ever. After a PTX version is rejected, later links accept undefined symbols in
silence. An unknown architecture, or an input of unknown layout, can also crash it. So the links that it may reject are
risky, and the runner keeps them out of the caller's process.
"""

from __future__ import annotations

from cudalink import formats
from cudalink.arch import Release
from cudalink.backends.base import Job, Result
from cudalink.backends.nvjitlink import api
from cudalink.formats.image import Damaged, is_supplied_by_driver
from cudalink.formats.source import Part, parts_of


def is_risky(job: Job, release: Release) -> bool:
    if api.stuck_thread is not None or api.would_misread_numbers(job) or not job.arch.is_known_to(release):
        return True
    return any(_may_reject(part, job, release) for part in parts_of(job.sources))


def _may_reject(part: Part, job: Job, release: Release) -> bool:
    if part.source.kind == "ltoir":
        return False
    image = part.unit.pick(job.arch, lto=False)
    if image is None:
        return True
    if image.kind == "ltoir":
        return False
    with formats.blaming(part.label):
        return image.needs is None or image.needs > release or image.is_irregular()


def needs_new_thread(job: Job) -> bool:
    """After an LTO link, a mismatched prototype or variable in plain code, linked on that thread, is a segfault.

    A thread that holds nvJitLink's lock has to be used all the same.
    """
    has_plain_code = any(source.kind != "ltoir" for source in job.sources)
    return has_plain_code and hasattr(api.this_thread, "has_run_lto") and api.stuck_thread is None


def shows_damage(job: Job, result: Result) -> bool:
    """A finished cubin with an undefined symbol is the sign of a process that someone else has damaged."""
    if job.target != "cubin" or job.settings.is_on("incremental"):
        return False
    try:
        symbols = formats.read_image(result.code, "cubin").symbols
    except Damaged:
        return False
    return symbols is not None and not all(map(is_supplied_by_driver, symbols.undefined))
