"""What a build keeps in a store: a result, or the manifests that lead to results. docs/cache.md has the layout."""

from __future__ import annotations

import hashlib
import os
import struct

from cudalink.backends.job import Result
from cudalink.includes.manifest import Manifest

_MAGIC = b"CLKE\1\0\0\0"
_BODY = len(_MAGIC) + 32
_RESULT, _MANIFESTS = b"result", b"manifests"


def _pack(fields: list[bytes]) -> bytes:
    return b"".join([struct.pack(f"<Q{len(fields)}Q", len(fields), *map(len, fields)), *fields])


def _unpack(data: bytes) -> list[bytes]:
    count = int.from_bytes(data[:8], "little")
    at, fields = 8 + 8 * count, []
    for size in struct.unpack_from(f"<{count}Q", data, 8):
        fields.append(data[at : at + size])
        at += size
    return fields


def _checksum(key: bytes, body: bytes) -> bytes:
    hasher = hashlib.sha256(key)
    hasher.update(body)
    return hasher.digest()


def pack_manifest(manifest: Manifest) -> bytes:
    tables = (manifest.files, manifest.places)
    return _pack(
        [_pack([part for path, state in table.items() for part in (os.fsencode(path), state)]) for table in tables]
    )


def unpack_manifest(data: bytes) -> Manifest:
    files, places = (dict(zip(map(os.fsdecode, t[::2]), t[1::2], strict=True)) for t in map(_unpack, _unpack(data)))
    return Manifest(files, places)


def encode(key: bytes, value: Result | list[bytes]) -> bytes:
    """`value` is a result, or packed manifests with the newest first."""
    if isinstance(value, list):
        body = _pack([_MANIFESTS, *value])
    else:
        kernels = b"" if value.kernels is None else _pack([name.encode() for name in value.kernels])
        logs = (value.log.encode(), value.error_log.encode())
        body = _pack([_RESULT, value.code, *logs, _pack(list(value.lowered)), kernels, bytes(value.release or ())])
    return _MAGIC + _checksum(key, body) + body


def decode(key: bytes, data: bytes) -> Result | list[bytes] | None:
    """None for anything but a whole entry of this version that was written for this key."""
    body = data[_BODY:]
    if data[:_BODY] != _MAGIC + _checksum(key, body):
        return None
    kind, *fields = _unpack(body)
    if kind == _MANIFESTS:
        return fields
    code, log, error_log, lowered, kernels, release = fields
    return Result(
        code,
        log.decode(),
        error_log.decode(),
        tuple(_unpack(lowered)),
        tuple(name.decode() for name in _unpack(kernels)) if kernels else None,
        (release[0], release[1]) if release else None,
    )
