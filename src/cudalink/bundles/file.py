"""The format of a bundle's file: how to read it, and how to make its parts. docs/developers/formats.md has its layout.

A file is a header, then an *index* of rows, then the compressed *values* that the rows point to. The rows are sorted
and have a fixed size, so opening a bundle parses nothing, and a key is found by binary search.

A row is one of three things:

- A *build*, whose value holds the code and what it was built from.
- A *winner*, whose value says which variant of a tuned kernel was the fastest. module/winners.py has its format.
- A *marker*, which has no value. An input marker says that a recorded link takes some code (see `key_of_input`).
  An instance marker leads from one name expression to a build that has it (see `keys_of_instances`).

The functions that read raise `Damaged`, whose text continues a sentence about the file, such as "is truncated".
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
from cudalink.bundles import active_spools
from cudalink.cache import entry, older_releases
from cudalink.cache.key import Asked, digest_of
from cudalink.cache.misses import BuildNote
from cudalink.cpp.manifest import Manifest
from cudalink.files import BINARY_LIMIT
from cudalink.formats.image import Damaged, Image, images_of
from cudalink.formats.names import without_spacing
from cudalink.formats.text import pack_list, unpack_list

_MAGIC = b"CLKB"
_VERSION = 2
# The magic bytes, the version, the number of rows, and the checksum of the rows.
_HEADER = struct.Struct("<4sIQI")
# The fields of `Row`.
_ROW = struct.Struct("<32s8s8sQQQI")
_FAMILY_OFFSET = 40
# A winner's row has this in the place of a digest.
WINNER_FAMILY = b"\0winner\0"


class Row(NamedTuple):
    """One row of the index.

    Attributes:
        key: For a build, the digest of what was asked. For a marker, see `key_of_input` and `keys_of_instances`.
        variant: A digest of the CUDA major and the user's headers, which distinguishes builds with the same key.
            An instance marker has the first 8 bytes of its build's key here.
        family: A digest of the sources alone. It finds the builds of the same sources with other options, to explain
            a miss. An instance marker has its build's CUDA major here.
        offset: Where the compressed value starts in the file.
        packed_size: The size of the compressed value.
        size: The size of the value itself, which is 0 for a marker.
        checksum: The CRC-32 of the compressed value.
    """

    key: bytes
    variant: bytes
    family: bytes
    offset: int
    packed_size: int
    size: int
    checksum: int

    @property
    def is_build(self) -> bool:
        """Return whether the row is neither a marker nor a winner."""
        return bool(self.size) and self.family != WINNER_FAMILY


class BundleIndex(NamedTuple):
    """The rows of a bundle, kept as the bytes that were read.

    Attributes:
        header: The file's header. It has the checksum of the rows, so it shows whether the file has been replaced.
        table: The packed rows, sorted by key.
    """

    header: bytes
    table: bytes

    def rows(self) -> Iterator[Row]:
        return map(Row._make, _ROW.iter_unpack(self.table))

    def with_key(self, key: bytes) -> Iterator[Row]:
        """Yield the rows whose key is `key`, or starts with it."""
        starts = range(0, len(self.table), _ROW.size)
        first = bisect.bisect_left(starts, key, key=lambda offset: self.table[offset : offset + len(key)])
        for offset in starts[first:]:
            if not self.table.startswith(key, offset):
                break
            yield self._row_at(offset)

    def with_family(self, family: bytes) -> Iterator[Row]:
        """Yield the rows of one family. The table is not sorted by family, so this scans its bytes."""
        offset = self.table.find(family)
        while offset >= 0:
            if offset % _ROW.size == _FAMILY_OFFSET:
                yield self._row_at(offset - _FAMILY_OFFSET)
            offset = self.table.find(family, offset + 1)

    def _row_at(self, offset: int) -> Row:
        return Row._make(_ROW.unpack_from(self.table, offset))


def read_index(file: IO[bytes], known: BundleIndex | None = None) -> BundleIndex:
    """Read and check the index of a file that has just been opened. Return `known` if the file still has that index."""
    header = read_header(file)
    if known is not None and header == known.header:
        return known
    _, version, count, checksum = _HEADER.unpack(header)
    if version != _VERSION and version not in _OLDER_VERSIONS:
        raise Damaged(f"has format {version}, which needs a newer cudalink")
    table = _read_exactly(file, _HEADER.size, count * _ROW.size)
    if zlib.crc32(table) != checksum:
        raise Damaged("is damaged: the checksum of its index is wrong")
    return BundleIndex(header, table)


def read_header(file: IO[bytes]) -> bytes:
    """Read the header of a file that has just been opened, and check that the file is a bundle."""
    header = file.read(_HEADER.size)
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise Damaged("is not a cudalink bundle")
    return header


def _read_exactly(file: IO[bytes], offset: int, size: int) -> bytes:
    """Read `size` bytes at `offset`. The size comes from the file, so it is checked before any memory is allocated."""
    if size > BINARY_LIMIT:
        raise Damaged("is damaged, or has an entry over the limit of 2 GiB")
    if offset + size > file.seek(0, os.SEEK_END):
        raise Damaged("is truncated")
    file.seek(offset)
    return file.read(size)


def read_packed(file: IO[bytes], row: Row) -> bytes:
    """Return a row's value as it is stored, still compressed, after verifying its checksum."""
    packed = _read_exactly(file, row.offset, row.packed_size)
    if zlib.crc32(packed) != row.checksum:
        raise Damaged("is damaged: the checksum of an entry is wrong")
    return packed


def read_value(file: IO[bytes], row: Row) -> bytes:
    """Return a row's value, decompressed. No more is decompressed than the row declares."""
    if row.size > BINARY_LIMIT:
        raise Damaged("has an entry over the limit of 2 GiB")
    try:
        value = zlib.decompressobj().decompress(read_packed(file, row), row.size + 1)
    except zlib.error as error:
        raise Damaged(f"is damaged: {error}") from None
    if len(value) != row.size:
        raise Damaged("is damaged: an entry has another size than its index says")
    return value


def pack_row(key: bytes, variant: bytes, family: bytes, value: bytes) -> tuple[Row, bytes]:
    """Compress a value, and return its row and the compressed bytes. `head_for` sets the row's offset later."""
    packed = zlib.compress(value)
    return Row(key, variant, family, 0, len(packed), len(value), zlib.crc32(packed)), packed


def head_for(rows: Sequence[Row]) -> bytes:
    """Return the header and the index of a file whose compressed values follow in the order of `rows`."""
    offset = _HEADER.size + len(rows) * _ROW.size
    table = bytearray()
    for row in rows:
        table += _ROW.pack(*row._replace(offset=offset))
        offset += row.packed_size
    return _HEADER.pack(_MAGIC, _VERSION, len(rows), zlib.crc32(table)) + table


# What the rows mean: builds and markers.


class BundleValue(NamedTuple):
    """The items that are stored for one build, each still in its packed form.

    Attributes:
        note: A description of what was asked, as JSON, for explaining a miss and for `cudalink bundle info`.
        manifest: The user's headers that the build read, with a digest of each.
        entry: The result, in the format of a cache entry.
        expressions: The name expressions that the result has lowered (mangled) names for, in the same order.
        inputs: For a link or a fatbin, the `key_of_input` of each input.
        among_toolkit: The manifest of those headers of the user's that lie in the toolkit's include folders.
    """

    note: bytes
    manifest: bytes
    entry: bytes
    expressions: bytes
    inputs: bytes
    among_toolkit: bytes


class RecordedBuild(NamedTuple):
    """One build that has been read from a bundle.

    Attributes:
        value: The stored items.
        note: `value.note`, parsed.
        result: `value.entry`, parsed.
        version: The version of that cache entry, which shows which release of cudalink recorded the build.
    """

    value: BundleValue
    note: BuildNote
    result: Result
    version: int

    def images(self) -> list[Image]:
        """Return the images in the code. A fatbin has several, and other code has one."""
        return _images_in(self.result, self.note.target)

    def needs(self) -> Release:
        """Return the oldest CUDA release that is sure to read the code, or (0, 0) if that is not known."""
        return release_needed(self.result, self.note.target)

    def lowered_for(self, expressions: Sequence[bytes]) -> tuple[bytes, ...] | None:
        """Return the lowered name of each name expression, or None if the build lacks any of them."""
        recorded = map(without_spacing, unpack_list(self.value.expressions))
        known = dict(zip(recorded, self.result.lowered, strict=False))
        wanted = list(map(without_spacing, expressions))
        if not known.keys() >= set(wanted):
            return None
        return tuple(known[expression] for expression in wanted)


def read_recorded(file: IO[bytes], row: Row) -> RecordedBuild:
    """Read the build that `row` points to. The row must be that of a build."""
    value = BundleValue(*_with_items_of_format_2(unpack_list(read_value(file, row))))
    found = entry.decode(row.key, value.entry)
    note = BuildNote.from_json(value.note)
    if found is None or found.result is None or note is None:
        raise Damaged("has an entry that this cudalink cannot read")
    return RecordedBuild(value, note, found.result, found.version)


def builds_with_key(file: IO[bytes], index: BundleIndex, key: bytes) -> list[RecordedBuild]:
    """Read the builds whose key is `key`, or starts with it."""
    return [read_recorded(file, row) for row in index.with_key(key)]


def _images_in(result: Result, kind: str) -> list[Image]:
    return images_of(formats.read(result.code, kind).units)


def release_needed(result: Result, kind: str) -> Release:
    """Return the oldest CUDA release that is sure to read code of this `kind`, or (0, 0) if that is not known."""
    known = [image.needs for image in _images_in(result, kind) if image.needs]
    return max(known, default=result.release or (0, 0))


def key_of_input(code: bytes) -> bytes:
    """Return the key of the input marker for `code`. If a bundle has that marker, a recorded link takes this code."""
    return hashlib.sha256(b"cudalink input " + code.rstrip(b"\0")).digest()


def keys_of_instances(asked: Asked, expressions: Sequence[bytes]) -> list[bytes]:
    """Return the key of the instance marker for each name expression.

    Such a marker leads to a build that has the expression, and that is otherwise as `asked`. So a build that was
    recorded with ["fill<1>", "fill<2>"] is also found by a request for ["fill<2>"] alone.

    The expressions should have been through `without_spacing`. Releases up to 0.4.0 recorded them as they were written.
    """
    rest = asked._replace(expressions=()).digest()
    return [digest_of("cudalink instance", [rest, expression]) for expression in expressions]


# Bundles of earlier releases. All that this package knows about them is in this section.
#
# Format 1 has the same header and rows as format 2. Its values have only their first three items, and its only markers
# are for PTX that a link takes. Merging copies values as they are, so a file of format 2 can hold such values too.
# `cudalink.cache.older_releases` knows which requests and results of earlier releases differ from today's.

_OLDER_VERSIONS = (1,)


def _with_items_of_format_2(items: list[bytes]) -> list[bytes]:
    """Return the items of a value, with empty items added for those that a value of format 1 lacks."""
    if len(items) == 3:
        return [*items, pack_list([]), pack_list([]), Manifest({}, {}).pack()]
    return items


def builds_under_older_keys(
    file: IO[bytes], index: BundleIndex, as_in_format_1: Asked | None, as_in_0_2: Asked | None
) -> Iterator[list[RecordedBuild]]:
    """Yield the builds under each key that an earlier release gave to the same request. See `Question`."""
    if as_in_format_1 is not None:
        yield builds_with_key(file, index, as_in_format_1.digest())
    # Today that key belongs to a different request. So only builds that 0.2.0 or 0.1.0 made count, and a new
    # recording must not copy them.
    if as_in_0_2 is not None and not active_spools():
        builds = builds_with_key(file, index, as_in_0_2.digest())
        yield [build for build in builds if build.version < entry.TRUSTED_SINCE]


def can_be_recorded_again(recorded: RecordedBuild, job: Job, manifest: Manifest | None) -> bool:
    """Return whether a build is sure to be what today's cudalink would build, so that a new recording may keep it."""
    if entry.is_outdated(recorded.version, job, recorded.result, manifest):
        return False
    if recorded.version >= entry.TRUSTED_SINCE:
        return True
    return older_releases.can_trust(recorded.version, job, recorded.result, manifest)


def predates_ltoir_markers(recorded: RecordedBuild) -> bool:
    """Return whether 0.2.0 or 0.1.0 recorded the build. They wrote no marker for LTO-IR that a recorded link takes."""
    return recorded.version < entry.TRUSTED_SINCE
