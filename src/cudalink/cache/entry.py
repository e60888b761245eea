"""The bytes that a build keeps in a store: a result, or a list of manifests that lead to results.

An entry is a short frame and then a body. The frame has a version, and a checksum that also covers the key. So damage,
an entry under the wrong key and an entry of a later release all read as a miss, in any store. Bundles hold their
results in the same format. docs/developers/formats.md gives the layout byte by byte.
"""

import functools
import struct
from binascii import crc32
from collections.abc import Sequence
from typing import NamedTuple

from cudalink.backends import nvrtc
from cudalink.backends.base import Job, Result
from cudalink.cpp.manifest import Manifest
from cudalink.formats.text import pack_list, unpack_list

# The version that is written. All versions have the same frame. older_releases.py lists how they differ.
VERSION = 7
# An entry before this version is served only if `older_releases.can_trust` agrees.
TRUSTED_SINCE = 4
# An entry before this version is built again if `older_releases.is_superseded` says so.
_UP_TO_DATE_SINCE = 6
_READABLE_VERSIONS = (1, 2, 3, 4, 5, 6, 7)
_MAGIC = b"CLKE"
_RESULT, _MANIFESTS = b"T", b"M"
# Before version 7, a result was of the kind "R", or "S" if it listed the kernels that use dynamic shared memory.
_OLD_RESULT_WITH_DYNAMIC_SHARED = b"S"
# The frame: the magic bytes, the version, the kind, a zero, and the checksum.
_FRAME = struct.Struct("<4sHcxI")
# The start of a result's body: NVRTC's major and minor version, and the size of the code.
_RESULT_HEAD = struct.Struct("<BBQ")

# A front end asks for the same few builds again and again, and for a small entry, decoding is a large part of a hit.
# So the latest small entries stay decoded. They are found by their bytes, so the store is still read at every hit.
_LARGEST_REMEMBERED = 16 << 10
_ENTRIES_REMEMBERED = 256


class CacheEntry(NamedTuple):
    """A decoded entry, which has either a result or manifests.

    Attributes:
        version: The `VERSION` of the release that wrote the entry.
        result: The stored result, or None if the entry is a list of manifests.
        manifests: The packed manifests, newest first.
    """

    version: int
    result: Result | None = None
    manifests: Sequence[bytes] = ()


def decode(key: bytes, data: bytes) -> CacheEntry | None:
    """Return the entry in `data`, or None unless it is whole, has a known version and was written for `key`."""
    if len(data) <= _LARGEST_REMEMBERED:
        return _decode_remembering(key, bytes(data))
    return _decode(key, data)


def encode_manifests(key: bytes, manifests: Sequence[bytes]) -> bytes:
    """Return the entry that holds a list of packed manifests under `key`."""
    body = pack_list(manifests)
    return _frame(key, VERSION, _MANIFESTS, body) + body


def encode_result(key: bytes, result: Result) -> bytes:
    """Return the entry that holds a result under `key`. The result's manifest is not part of it."""
    major, minor = result.release or (0, 0)
    body = _RESULT_HEAD.pack(major, minor, len(result.code)) + result.code
    lists = (result.kernels, result.dynamic_shared, result.flags, result.fallbacks)
    body += pack_list([result.log.encode(), result.error_log.encode(), *map(_pack_texts, lists), *result.lowered])
    return _frame(key, VERSION, _RESULT, body) + body


def is_outdated(version: int, job: Job, result: Result, manifest: Manifest | None) -> bool:
    """Detect a stored result that should be built again, if a compiler is there to build it.

    That is a result that today's release would build differently, or a Kernel's signature that lacks the layouts of its
    structs, whatever the version of its entry.
    """
    if result.lowered and any(map(nvrtc.lacks_types, result.lowered)):
        return True
    if version >= _UP_TO_DATE_SINCE:
        return False
    from cudalink.cache import older_releases

    return older_releases.is_superseded(version, job, result, manifest)


def _decode(key: bytes, data: bytes) -> CacheEntry | None:
    if len(data) < _FRAME.size:
        return None
    _, version, kind, _ = _FRAME.unpack_from(data)
    body = data[_FRAME.size :]
    if version not in _READABLE_VERSIONS or not data.startswith(_frame(key, version, kind, body)):
        return None
    if kind == _MANIFESTS:
        return CacheEntry(version, manifests=tuple(unpack_list(body)))
    return CacheEntry(version, _decode_result(kind, body))


_decode_remembering = functools.lru_cache(_ENTRIES_REMEMBERED)(_decode)


def _decode_result(kind: bytes, body: bytes) -> Result:
    major, minor, size = _RESULT_HEAD.unpack_from(body)
    release = (major, minor) if major else None
    end = _RESULT_HEAD.size + size
    code = body[_RESULT_HEAD.size : end]
    if end == len(body):
        return Result(code, release=release)
    log, error_log, kernels, *lowered = unpack_list(body[end:])
    dynamic_shared = flags = fallbacks = b""
    if kind == _RESULT:
        dynamic_shared, flags, fallbacks, *lowered = lowered
    elif kind == _OLD_RESULT_WITH_DYNAMIC_SHARED:
        dynamic_shared = lowered.pop()
    return Result(
        code,
        log.decode(),
        error_log.decode(),
        tuple(lowered),
        _unpack_texts(kernels),
        release,
        dynamic_shared=_unpack_texts(dynamic_shared),
        flags=_unpack_texts(flags) or (),
        fallbacks=_unpack_texts(fallbacks) or (),
    )


def _frame(key: bytes, version: int, kind: bytes, body: bytes) -> bytes:
    """Return the bytes that go before a body."""
    checksum = crc32(body, crc32(key + kind))
    return _FRAME.pack(_MAGIC, version, kind, checksum)


def _pack_texts(texts: Sequence[str] | None) -> bytes:
    """Pack a list of names or flags. None is stored as no bytes, which differs from an empty list."""
    if texts is None:
        return b""
    return pack_list([text.encode("utf-8", "surrogatepass") for text in texts])


def _unpack_texts(packed: bytes) -> tuple[str, ...] | None:
    if not packed:
        return None
    return tuple([text.decode("utf-8", "surrogatepass") for text in unpack_list(packed)])
