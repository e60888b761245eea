"""The bytes of a bundle. docs/bundles.md has the layout.

The index has sorted rows of one size, so opening a bundle parses nothing, and a key is found by bisection.
"""

from __future__ import annotations

import bisect
import hashlib
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from cudalink import formats
from cudalink.arch import Release
from cudalink.backends.base import Job, Result
from cudalink.cache import entry, older_releases
from cudalink.cache.key import Asked, digest_of
from cudalink.cache.misses import Note
from cudalink.cpp.manifest import Manifest
from cudalink.files import BINARY_LIMIT
from cudalink.formats.image import Damaged, Image, images_of
from cudalink.formats.text import pack_list, unpack_list

# The bytes of a bundle. docs/bundles.md has the layout.

_MAGIC = b"CLKB"
# From 2, a value has three more items, and there are more kinds of rows with no value.
_VERSION = 2
_READABLE_VERSIONS = (1, 2)
_HEADER = struct.Struct("<4sIQI")
_ROW = struct.Struct("<32s8s8sQQQI")
_FAMILY_AT = 40


class Row(NamedTuple):
    """Rows of one `key` differ in `variant`. `size` is that of the unpacked value, and 0 for a marker."""

    key: bytes
    variant: bytes
    family: bytes
    offset: int
    packed_size: int
    size: int
    checksum: int


class Index(NamedTuple):
    header: bytes
    table: bytes

    def rows(self) -> Iterator[Row]:
        return map(Row._make, _ROW.iter_unpack(self.table))

    def with_key(self, key: bytes) -> Iterator[Row]:
        """The start of a key will do."""
        starts = range(0, len(self.table), _ROW.size)
        first = bisect.bisect_left(starts, key, key=lambda at: self.table[at : at + len(key)])
        for at in starts[first:]:
            if not self.table.startswith(key, at):
                break
            yield self._row_at(at)

    def with_family(self, family: bytes) -> Iterator[Row]:
        at = self.table.find(family)
        while at >= 0:
            if at % _ROW.size == _FAMILY_AT:
                yield self._row_at(at - _FAMILY_AT)
            at = self.table.find(family, at + 1)

    def _row_at(self, at: int) -> Row:
        return Row._make(_ROW.unpack_from(self.table, at))


def read_index(file: IO[bytes], known: Index | None = None) -> Index:
    """`known` is given back if the file still has it."""
    header = read_header(file)
    if known is not None and header == known.header:
        return known
    _, version, count, checksum = _HEADER.unpack(header)
    if version not in _READABLE_VERSIONS:
        raise Damaged(f"has format {version}, which needs a newer cudalink")
    table = _read_exactly(file, _HEADER.size, count * _ROW.size)
    if zlib.crc32(table) != checksum:
        raise Damaged("is damaged: the checksum of its index is wrong")
    return Index(header, table)


def read_header(file: IO[bytes]) -> bytes:
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise Damaged("is not a cudalink bundle")
    return header


def _read_exactly(file: IO[bytes], offset: int, size: int) -> bytes:
    if size > BINARY_LIMIT:
        raise Damaged("is damaged, or has an entry over the limit of 2 GiB")
    if offset + size > file.seek(0, os.SEEK_END):
        raise Damaged("is truncated")
    file.seek(offset)
    return file.read(size)


def read_packed(file: IO[bytes], row: Row) -> bytes:
    packed = _read_exactly(file, row.offset, row.packed_size)
    if zlib.crc32(packed) != row.checksum:
        raise Damaged("is damaged: the checksum of an entry is wrong")
    return packed


def read_value(file: IO[bytes], row: Row) -> bytes:
    if row.size > BINARY_LIMIT:
        raise Damaged("has an entry over the limit of 2 GiB")
    try:
        value = zlib.decompressobj().decompress(read_packed(file, row), row.size + 1)
    except zlib.error as error:
        raise Damaged(f"is damaged: {error}") from None
    if len(value) != row.size:
        raise Damaged("is damaged: an entry has another size than its index says")
    return value


def pack(key: bytes, variant: bytes, family: bytes, value: bytes) -> tuple[Row, bytes]:
    packed = zlib.compress(value)
    return Row(key, variant, family, 0, len(packed), len(value), zlib.crc32(packed)), packed


def head_for(rows: Sequence[Row]) -> bytes:
    """The header and the index of a file whose packed values follow in the order of `rows`."""
    offset = _HEADER.size + len(rows) * _ROW.size
    table = bytearray()
    for row in rows:
        table += _ROW.pack(*row._replace(offset=offset))
        offset += row.packed_size
    return _HEADER.pack(_MAGIC, _VERSION, len(rows), zlib.crc32(table)) + table


# What a bundle holds: a value for each build, and markers, which are rows with no value.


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
        return older_releases.can_trust(self.version, job, self.result, manifest)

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
