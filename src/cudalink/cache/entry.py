"""What a build keeps in a store: a result, or the manifests that lead to results. docs/cache.md has the layout."""

import struct
from binascii import crc32
from collections.abc import Sequence
from typing import NamedTuple

from cudalink.backends import nvrtc
from cudalink.backends.base import Job, Result
from cudalink.cpp.manifest import Manifest
from cudalink.formats.text import pack_list, unpack_list
from cudalink.nvcc import is_standard_header
from cudalink.typing import CompilerBackendType

# All versions have one layout. From 2, the writer had guards that the first release lacked. From 3, paths have roles.
# From 4, a result that came through a PCH equals a plain compile's. From 5, skipping host code gives nvcc's result or
# an error. From 6, a cubin comes with the kernels that use dynamic shared memory, if it does not show them itself.
VERSION = 6
# An entry before this version is also judged by `cudalink.cache.older`.
TRUSTED_SINCE = 4
_LIKE_NVCC_SINCE = 5
_KNOWS_DYNAMIC_SHARED_SINCE = 6
_READABLE_VERSIONS = (1, 2, 3, 4, 5, 6)
_MAGIC = b"CLKE"
# The kind "S" is a result whose details end in a list of the kernels that use dynamic shared memory.
_RESULT, _RESULT_WITH_DYNAMIC_SHARED, _MANIFESTS = b"R", b"S", b"M"
_FRAME = struct.Struct("<4sHcxI")
_RESULT_HEAD = struct.Struct("<BBQ")


class Entry(NamedTuple):
    """It holds a `result`, or else packed `manifests` with the newest first."""

    version: int
    result: Result | None = None
    manifests: Sequence[bytes] = ()


def is_outdated(version: int, job: Job, result: Result, manifest: Manifest | None) -> bool:
    """Detect a result of an earlier release that should be built again where that is possible.

    A Kernel's signature that lacks the layouts of its structs counts, whatever the version of its entry.
    """
    if any(map(nvrtc.lacks_types, result.lowered)):
        return True
    return _may_differ_from_nvcc(version, job, manifest) or _lacks_dynamic_shared_users(version, job, result)


def _lacks_dynamic_shared_users(version: int, job: Job, result: Result) -> bool:
    """Detect a cubin of an earlier release with a kernel that may or may not use dynamic shared memory."""
    if version >= _KNOWS_DYNAMIC_SHARED_SINCE or job.target != "cubin" or b".nv.shared." not in result.code:
        return False
    from cudalink.formats import launch_needs

    return launch_needs.has_undecided_kernels(result.code)


def _may_differ_from_nvcc(version: int, job: Job, manifest: Manifest | None) -> bool:
    """Detect a result of an earlier release that skipped host code or read our standard headers.

    Both have changed in ways that can alter the code. Every compile with `skip_host_code` counts, because a file with
    no host code is now compiled differently too.
    """
    if version >= _LIKE_NVCC_SINCE or job.backend.kind is not CompilerBackendType.NVRTC:
        return False
    if job.settings.is_on("skip_host_code"):
        return True
    return manifest is not None and any(map(is_standard_header, manifest.files))


def _frame(key: bytes, version: int, kind: bytes, body: bytes) -> bytes:
    checksum = crc32(body, crc32(key + kind))
    return _FRAME.pack(_MAGIC, version, kind, checksum)


def encode_manifests(key: bytes, manifests: Sequence[bytes]) -> bytes:
    body = pack_list(manifests)
    return _frame(key, VERSION, _MANIFESTS, body) + body


def encode_result(key: bytes, result: Result) -> bytes:
    major, minor = result.release or (0, 0)
    body = _RESULT_HEAD.pack(major, minor, len(result.code)) + result.code
    kernels = b"" if result.kernels is None else _pack_names(result.kernels)
    details = [result.log.encode(), result.error_log.encode(), kernels, *result.lowered]
    kind = _RESULT
    if result.dynamic_shared is not None:
        kind = _RESULT_WITH_DYNAMIC_SHARED
        details.append(_pack_names(result.dynamic_shared))
    if any(details):
        body += pack_list(details)
    return _frame(key, VERSION, kind, body) + body


def _pack_names(names: Sequence[str]) -> bytes:
    return pack_list([name.encode() for name in names])


def _unpack_names(packed: bytes) -> tuple[str, ...]:
    return tuple(name.decode() for name in unpack_list(packed))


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
    return Entry(version, result=_decode_result(kind, body))


def _decode_result(kind: bytes, body: bytes) -> Result:
    major, minor, size = _RESULT_HEAD.unpack_from(body)
    release = (major, minor) if major else None
    end = _RESULT_HEAD.size + size
    code = body[_RESULT_HEAD.size : end]
    if end == len(body):
        return Result(code, release=release)
    log, error_log, packed_kernels, *lowered = unpack_list(body[end:])
    kernels = _unpack_names(packed_kernels) if packed_kernels else None
    users = _unpack_names(lowered.pop()) if kind == _RESULT_WITH_DYNAMIC_SHARED else None
    return Result(code, log.decode(), error_log.decode(), tuple(lowered), kernels, release, dynamic_shared=users)
