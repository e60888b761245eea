"""What a bundle holds: a value for each build, and markers, which are rows with no value."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import IO, NamedTuple

from cudalink import formats
from cudalink.arch import Release
from cudalink.backends.base import Job, Result
from cudalink.bundles.file import Row, read_value
from cudalink.cache import entry, older
from cudalink.cache.key import Asked, digest_of
from cudalink.cache.notes import Note
from cudalink.formats.image import Damaged, Image, images_of
from cudalink.formats.lists import pack_list, unpack_list
from cudalink.includes.manifest import Manifest


class Value(NamedTuple):
    """One build: its note as JSON, the packed manifest of the user's headers, and the result as a cache entry.

    Format 2 adds packed lists of the name `expressions` and of the keys of a link's `inputs`, and the manifest of the
    user's headers that lie `among_toolkit` headers.
    """

    note: bytes
    manifest: bytes
    entry: bytes
    expressions: bytes = pack_list([])
    inputs: bytes = pack_list([])
    among_toolkit: bytes = Manifest({}, {}).pack()


class Recorded(NamedTuple):
    """A value that has been read. `version` is that of its entry."""

    value: Value
    note: Note
    result: Result
    version: int

    def images(self) -> list[Image]:
        return images_in(self.result, self.note.target)

    def needs(self) -> Release:
        return release_needed(self.result, self.note.target)

    def is_trusted(self, job: Job | None, manifest: Manifest | None) -> bool:
        if job is not None and entry.is_outdated(self.version, job, self.result, manifest):
            return False
        if job is None or self.version >= entry.TRUSTED_SINCE:
            return True
        return older.can_trust(self.version, job, self.result, manifest)

    def lowered_for(self, expressions: Sequence[bytes]) -> tuple[bytes, ...] | None:
        """The lowered names of these, or None if it lacks one."""
        known = dict(zip(unpack_list(self.value.expressions), self.result.lowered, strict=False))
        if not known.keys() >= set(expressions):
            return None
        return tuple(known[expression] for expression in expressions)


def read_recorded(file: IO[bytes], row: Row) -> Recorded:
    value = Value(*unpack_list(read_value(file, row)))
    found = entry.decode(row.key, value.entry)
    note = Note.from_json(value.note)
    if found is None or found.result is None or note is None:
        raise Damaged("has an entry that this cudalink cannot read")
    return Recorded(value, note, found.result, found.version)


def images_in(result: Result, kind: str) -> list[Image]:
    return images_of(formats.read(result.code, kind).units)


def release_needed(result: Result, kind: str) -> Release:
    """The oldest CUDA release that is sure to read the code, or (0, 0) if that is not known."""
    known = [image.needs for image in images_in(result, kind) if image.needs]
    return max(known, default=result.release or (0, 0))


def key_of_input(code: bytes) -> bytes:
    """A marker with this key says that a recorded link takes this code."""
    return hashlib.sha256(b"cudalink input " + code.rstrip(b"\0")).digest()


def keys_of_instances(asked: Asked, expressions: Sequence[bytes]) -> list[bytes]:
    """A marker with such a key leads to a build that has the expression, and is otherwise as asked."""
    rest = asked._replace(expressions=()).digest()
    return [digest_of("cudalink instance", [rest, expression]) for expression in expressions]
