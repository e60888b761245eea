"""The bytes of a bundle. docs/bundles.md has the layout.

The index has sorted rows of one size, so opening a bundle parses nothing, and a key is found by bisection.
"""

import bisect
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from cudalink.formats.files import BINARY_LIMIT
from cudalink.formats.image import Damaged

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
