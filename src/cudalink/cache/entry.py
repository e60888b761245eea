"""What a build keeps in a store: a result, or the manifests that lead to results. docs/cache.md has the layout."""

from __future__ import annotations

import os
import struct
from binascii import crc32

from cudalink.backends.job import Result
from cudalink.includes.manifest import Manifest

_FRAME = struct.Struct("<4sHcxI")  # magic, version, kind, checksum
_MAGIC, _VERSION = b"CLKE", 1
_RESULT, _MANIFESTS = b"R", b"M"
_RESULT_HEAD = struct.Struct("<BBQ")  # NVRTC's release, size of the code


def _pack(fields: list[bytes]) -> bytes:
    return b"".join([struct.pack(f"<Q{len(fields)}Q", len(fields), *map(len, fields)), *fields])


def _unpack(data: bytes) -> list[bytes]:
    count = int.from_bytes(data[:8], "little")
    at, fields = 8 + 8 * count, []
    for size in struct.unpack_from(f"<{count}Q", data, 8):
        fields.append(data[at : at + size])
        at += size
    return fields


def pack_manifest(manifest: Manifest) -> bytes:
    tables = (manifest.files.items(), manifest.places.items())
    return _pack([_pack([part for path, state in table for part in (os.fsencode(path), state)]) for table in tables])


def unpack_manifest(data: bytes) -> Manifest:
    files, places = (dict(zip(map(os.fsdecode, t[::2]), t[1::2], strict=True)) for t in map(_unpack, _unpack(data)))
    return Manifest(files, places)


def _frame(key: bytes, kind: bytes, body: bytes) -> bytes:
    return _FRAME.pack(_MAGIC, _VERSION, kind, crc32(body, crc32(key + kind)))


def encode(key: bytes, value: Result | list[bytes]) -> bytes:
    """`value` is a result, or packed manifests with the newest first."""
    if isinstance(value, list):
        kind, body = _MANIFESTS, _pack(value)
    else:
        kind, body = _RESULT, _RESULT_HEAD.pack(*value.release or (0, 0), len(value.code)) + value.code
        if value.log or value.error_log or value.lowered or value.kernels is not None:
            kernels = b"" if value.kernels is None else _pack([name.encode() for name in value.kernels])
            body += _pack([value.log.encode(), value.error_log.encode(), kernels, *value.lowered])
    return _frame(key, kind, body) + body


def decode(key: bytes, data: bytes) -> Result | list[bytes] | None:
    """None for anything but a whole entry of this version that was written for this key."""
    kind, body = data[6:7] or b"?", data[_FRAME.size :]
    if not data.startswith(_frame(key, kind, body)):
        return None
    if kind == _MANIFESTS:
        return _unpack(body)
    major, minor, size = _RESULT_HEAD.unpack_from(body)
    end, release = _RESULT_HEAD.size + size, (major, minor) if major else None
    code = body[_RESULT_HEAD.size : end]
    if end == len(body):
        return Result(code, "", "", (), None, release)
    log, error_log, packed_kernels, *lowered = _unpack(body[end:])
    kernels = tuple(name.decode() for name in _unpack(packed_kernels)) if packed_kernels else None
    return Result(code, log.decode(), error_log.decode(), tuple(lowered), kernels, release)
