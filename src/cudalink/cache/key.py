"""The cache key of a plan. Stored caches and bundles depend on every byte that is hashed here.

A key has two halves: what was asked, and the toolchain that answers. A cache needs both to match, and a bundle only the
first.
"""

import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from cudalink.backends.base import Job
from cudalink.formats.source import Source
from cudalink.formats.text import encode
from cudalink.options.table import Effect
from cudalink.plans import Plan
from cudalink.toolchain.directory import working_directory

PATH_FIELDS = ("include_path", "pre_include", "use_bundled_headers")


class Asked(NamedTuple):
    """What a build is asked for. It has no absolute path, and says nothing of the toolchain."""

    kind: str
    target: str
    flags: list[str]
    sources: Sequence[Source]
    expressions: Sequence[bytes] = ()

    def digest(self, toolchain: Sequence[str] = ()) -> bytes:
        words = ["cudalink build 2", self.kind, self.target, str(len(self.flags)), *self.flags]
        words += [str(len(toolchain)), *toolchain]
        contents = list(self.expressions)
        for source in self.sources:
            words += [source.kind, portable_name(source)]
            contents.append(source.data)
        return digest_of("\0".join(words), contents)


def portable_name(source: Source) -> str:
    """A header in memory keeps its whole name, because that is what a directive has to say."""
    if source.kind != "header" and os.path.isabs(source.name):
        return f".../{os.path.basename(source.name)}"
    return source.name


def asked_of(job: Job) -> Asked:
    if job.toolkit_dirs or not job.settings.values.keys().isdisjoint(PATH_FIELDS):
        from cudalink.cache import portable

        flags = portable.flags_of(job)
    else:
        flags = job.arguments
    return Asked(
        job.backend.kind, job.target, flags + job.settings.flagless_values(), job.sources, job.name_expressions
    )


def toolchain_of(plan: Plan) -> list[str]:
    job = plan.job
    return [*job.backend.identity().builds, *plan.key_notes, f"{len(job.toolkit_dirs)} header folders"]


def is_tied_to_paths(job: Job) -> bool:
    """A debugger looks for the sources where the binary says that they are."""
    return bool(job.settings.having(Effect.RECORDS_DIRECTORY))


def key_of(plan: Plan) -> bytes:
    if is_tied_to_paths(plan.job):
        return exact_key_of(plan)
    return asked_of(plan.job).digest(toolchain_of(plan))


def exact_key_of(plan: Plan) -> bytes:
    """A key with every path in it. Plans that share it give the same result."""
    return digest_of(" ".join(["cudalink exact 1", *plan.job.settings.flagless_values()]), [first_key_of(plan)])


def first_key_of(plan: Plan) -> bytes:
    """The key that the first release gave the plan."""
    job = plan.job
    notes = plan.key_notes
    if job.backend.records_directory(job):
        notes += (working_directory(),)
    words = ["cudalink build 1", job.backend.kind, job.target]
    for group in (job.arguments, job.backend.identity().builds, notes):
        words.append(str(len(group)))
        words += group
    contents = list(job.name_expressions)
    for source in job.sources:
        words += [source.kind, source.name]
        contents.append(source.data)
    return digest_of("\0".join(words), contents)


def digest_of(header: str, contents: Sequence[bytes]) -> bytes:
    hasher = hashlib.sha256(encode(f"{len(header)} {header}"))
    for content in contents:
        hasher.update(len(content).to_bytes(8))
        hasher.update(content)
    return hasher.digest()
