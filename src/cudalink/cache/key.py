"""The cache key of a plan. Stored caches and bundles depend on every byte that is hashed here.

A key has two halves: what was asked, and the toolchain that answers. A cache needs both to match, and a bundle only the
first.
"""

import hashlib
import os
from collections.abc import Sequence
from typing import NamedTuple

from cudalink.backends.base import Job
from cudalink.cache import roots
from cudalink.formats.source import Source
from cudalink.formats.text import encode
from cudalink.options.table import Effect
from cudalink.plans import Plan
from cudalink.toolchain.directory import working_directory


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


def asked_of(job: Job, *, movable: bool = False) -> Asked:
    """Bundles are `movable`: an installed package has its folders side by side, wherever they were as it was built."""
    flags = [*roots.flags_of(job, movable=movable), *job.settings.flagless_values()]
    return Asked(job.backend.kind, job.target, flags, job.sources, job.name_expressions)


class Circumstances(NamedTuple):
    """What a key takes from the process, and what could change during a build. Most keys have no `directory`."""

    builds: tuple[str, ...]
    directory: str | None


def circumstances_of(job: Job) -> Circumstances:
    return Circumstances(job.backend.identity().builds, working_directory() if is_tied_to_paths(job) else None)


def toolchain_of(plan: Plan, builds: Sequence[str]) -> list[str]:
    return [*builds, *plan.key_notes, f"{len(plan.job.toolkit_dirs)} header folders"]


def is_tied_to_paths(job: Job) -> bool:
    """A debugger looks for the sources where the binary says that they are."""
    return bool(job.settings.having(Effect.RECORDS_DIRECTORY))


def key_of(plan: Plan, circumstances: Circumstances) -> bytes:
    if circumstances.directory is not None:
        return exact_key_of(plan)
    return asked_of(plan.job).digest(toolchain_of(plan, circumstances.builds))


def exact_key_of(plan: Plan) -> bytes:
    """A key with every path in it. Plans that share it give the same result."""
    return digest_of(" ".join(["cudalink exact 1", *plan.job.settings.flagless_values()]), [literal_key_of(plan)])


def literal_key_of(plan: Plan) -> bytes:
    """A digest of the flags and names as the library gets them. Exact keys and manual keys are made from it."""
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
