"""What a build keeps in a store: a result, or the manifests that lead to results. docs/cache.md has the layout."""

import struct
from binascii import crc32
from collections.abc import Sequence
from typing import NamedTuple

from cudalink.backends.base import Result
from cudalink.formats.lists import pack_list, unpack_list

# All versions have one layout. From 2, the writer had guards that the first release lacked. From 3, paths have roles.
# From 4, a result that came through a PCH equals a plain compile's.
VERSION = 4
TRUSTED_SINCE = 4
_READABLE_VERSIONS = (1, 2, 3, 4)
_MAGIC = b"CLKE"
_RESULT, _MANIFESTS = b"R", b"M"
_FRAME = struct.Struct("<4sHcxI")
_RESULT_HEAD = struct.Struct("<BBQ")


class Entry(NamedTuple):
    """It holds a `result`, or else packed `manifests` with the newest first."""

    version: int
    result: Result | None = None
    manifests: Sequence[bytes] = ()


def _frame(key: bytes, version: int, kind: bytes, body: bytes) -> bytes:
    checksum = crc32(body, crc32(key + kind))
    return _FRAME.pack(_MAGIC, version, kind, checksum)


def encode_manifests(key: bytes, manifests: Sequence[bytes]) -> bytes:
    body = pack_list(manifests)
    return _frame(key, VERSION, _MANIFESTS, body) + body


def encode_result(key: bytes, result: Result) -> bytes:
    major, minor = result.release or (0, 0)
    body = _RESULT_HEAD.pack(major, minor, len(result.code)) + result.code
    kernels = b""
    if result.kernels is not None:
        kernels = pack_list([name.encode() for name in result.kernels])
    details = [result.log.encode(), result.error_log.encode(), kernels, *result.lowered]
    if any(details):
        body += pack_list(details)
    return _frame(key, VERSION, _RESULT, body) + body


def decode(key: bytes, data: bytes) -> Entry | None:
    """None for anything but a whole entry of a known version that was written for this key."""
    if len(data) < _FRAME.size:
        return None
    _, version, kind, _ = _FRAME.unpack_from(data)
    body = data[_FRAME.size :]
    if version not in _READABLE_VERSIONS or not data.startswith(_frame(key, version, kind, body)):
        return None
    if kind == _MANIFESTS:
        return Entry(version, manifests=unpack_list(body))
    return Entry(version, result=_decode_result(body))


def _decode_result(body: bytes) -> Result:
    major, minor, size = _RESULT_HEAD.unpack_from(body)
    release = (major, minor) if major else None
    end = _RESULT_HEAD.size + size
    code = body[_RESULT_HEAD.size : end]
    if end == len(body):
        return Result(code, release=release)
    log, error_log, packed_kernels, *lowered = unpack_list(body[end:])
    kernels = None
    if packed_kernels:
        kernels = tuple(name.decode() for name in unpack_list(packed_kernels))
    return Result(code, log.decode(), error_log.decode(), tuple(lowered), kernels, release)
