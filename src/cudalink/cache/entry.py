"""What a build keeps in a store: a result, or the manifests that lead to results. docs/cache.md has the layout."""

from __future__ import annotations

import os
import struct
from binascii import crc32
from collections.abc import Sequence
from typing import NamedTuple

from cudalink.backends.base import Result
from cudalink.includes.manifest import Manifest

# Both versions have one layout. Version 2 tells that the writer had guards which the first release lacked.
VERSION = 2
_READABLE_VERSIONS = (1, 2)
_MAGIC = b"CLKE"
_RESULT, _MANIFESTS = b"R", b"M"
_FRAME = struct.Struct("<4sHcxI")
_RESULT_HEAD = struct.Struct("<BBQ")


class Entry(NamedTuple):
    """It holds a `result`, or else packed `manifests` with the newest first."""

    version: int
    result: Result | None = None
    manifests: Sequence[bytes] = ()


def _pack(items: Sequence[bytes]) -> bytes:
    sizes = struct.pack(f"<Q{len(items)}Q", len(items), *map(len, items))
    return b"".join([sizes, *items])


def _unpack(data: bytes) -> list[bytes]:
    count = int.from_bytes(data[:8], "little")
    at = 8 + 8 * count
    items = []
    for size in struct.unpack_from(f"<{count}Q", data, 8):
        items.append(data[at : at + size])
        at += size
    return items


def _pack_paths(states: dict[str, bytes]) -> bytes:
    items = []
    for path, state in states.items():
        items += [os.fsencode(path), state]
    return _pack(items)


def _unpack_paths(data: bytes) -> dict[str, bytes]:
    items = _unpack(data)
    paths = map(os.fsdecode, items[::2])
    return dict(zip(paths, items[1::2], strict=True))


def pack_manifest(manifest: Manifest) -> bytes:
    return _pack([_pack_paths(manifest.files), _pack_paths(manifest.places)])


def unpack_manifest(data: bytes) -> Manifest:
    files, places = _unpack(data)
    return Manifest(_unpack_paths(files), _unpack_paths(places))


def _frame(key: bytes, version: int, kind: bytes, body: bytes) -> bytes:
    checksum = crc32(body, crc32(key + kind))
    return _FRAME.pack(_MAGIC, version, kind, checksum)


def encode_manifests(key: bytes, manifests: Sequence[bytes]) -> bytes:
    body = _pack(manifests)
    return _frame(key, VERSION, _MANIFESTS, body) + body


def encode_result(key: bytes, result: Result) -> bytes:
    major, minor = result.release or (0, 0)
    body = _RESULT_HEAD.pack(major, minor, len(result.code)) + result.code
    kernels = b""
    if result.kernels is not None:
        kernels = _pack([name.encode() for name in result.kernels])
    details = [result.log.encode(), result.error_log.encode(), kernels, *result.lowered]
    if any(details):
        body += _pack(details)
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
        return Entry(version, manifests=_unpack(body))
    return Entry(version, result=_decode_result(body))


def _decode_result(body: bytes) -> Result:
    major, minor, size = _RESULT_HEAD.unpack_from(body)
    release = (major, minor) if major else None
    end = _RESULT_HEAD.size + size
    code = body[_RESULT_HEAD.size : end]
    if end == len(body):
        return Result(code, release=release)
    log, error_log, packed_kernels, *lowered = _unpack(body[end:])
    kernels = None
    if packed_kernels:
        kernels = tuple(name.decode() for name in _unpack(packed_kernels))
    return Result(code, log.decode(), error_log.decode(), tuple(lowered), kernels, release)
