"""The cache key of a plan. Stored caches depend on every byte that is hashed here."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

from cudalink.formats.text import encode
from cudalink.plans import Plan
from cudalink.toolchain.directory import working_directory


def key_of(plan: Plan) -> bytes:
    """The digest of what is asked, of the library that would answer, and of what else the result depends on."""
    return digest_of(" ".join(["cudalink build 2", *plan.job.settings.unspoken()]), [first_key_of(plan)])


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
