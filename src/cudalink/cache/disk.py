"""The store that is a directory, one file per entry."""

from __future__ import annotations

import binascii
import contextlib
import hashlib
import os
import time
from typing import TYPE_CHECKING

from cudalink.cache import layout, staging
from cudalink.cache.base import ProgramCacheResource, Value, check_cap, key_bytes, value_bytes
from cudalink.options.values import string
from cudalink.toolchain.headers import user_cache_dir

if TYPE_CHECKING:
    from cudalink.cache.index import Index


def default_directory() -> str:
    return os.path.join(user_cache_dir(), "cudalink", "programs")


def _name_of(key: bytes | str) -> str:
    data = key_bytes(key)
    if len(data) == 32:
        return data.hex()
    return hashlib.sha256(b"cudalink key " + data).hexdigest()


def _header(name: str, value: bytes) -> bytes:
    checksum = binascii.crc32(value, binascii.crc32(name.encode()))
    return layout.MAGIC + checksum.to_bytes(4, "little")


class FileStreamProgramCache(ProgramCacheResource):
    """Keeps entries under `path`, for any number of processes at once.

    The least recently used are dropped once the values exceed `max_size_bytes`. A damaged entry reads as absent.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, max_size_bytes: int | None = None) -> None:
        if path is None:
            path = default_directory()
        # Stored pickles hold these three attributes, and name this module.
        self._cap = check_cap(max_size_bytes)
        self._path = os.path.abspath(os.path.expanduser(string("path", path)))
        self._root = os.path.join(self._path, layout.FOLDER)
        # The first write reports a failure. Reading may still work.
        with contextlib.suppress(OSError):
            layout.make_private(self._root)

    def __repr__(self) -> str:
        return f"FileStreamProgramCache({self._path!r})"

    @property
    def _layout(self) -> layout.Layout:
        return layout.Layout(self._root)

    @property
    def _index(self) -> Index:
        # Only a write needs SQLite, which is slow to import.
        from cudalink.cache.index import Index

        return Index(self._layout, self._cap)

    def __getitem__(self, key: bytes | str) -> bytes:
        return self._found(key, self._read(_name_of(key)))

    def _read(self, name: str) -> bytes | None:
        path = self._layout.file(name)
        try:
            with open(path, "rb", buffering=0) as file:
                header = file.read(layout.HEADER_SIZE)
                value = file.read()
        except OSError:
            return None
        if header != _header(name, value):
            return None
        # The modification time is the time of last use.
        now = time.time_ns()
        with contextlib.suppress(OSError):
            os.utime(path, ns=(now, now))
        return value

    def __setitem__(self, key: bytes | str, value: Value) -> None:
        name = _name_of(key)
        data = value_bytes(value)
        if self._cap is not None and len(data) > self._cap:
            self._index.remove([name])
            return
        layout.make_private(os.path.dirname(self._layout.file(name)))
        layout.make_private(self._layout.staging)
        with staging.written(self._layout.staging, _header(name, data), data) as temporary:
            self._index.add(name, len(data), temporary)

    def __delitem__(self, key: bytes | str) -> None:
        name = _name_of(key)
        if not os.path.exists(self._layout.file(name)):
            raise KeyError(key)
        self._index.remove([name])

    def __len__(self) -> int:
        return sum(1 for _ in self._layout.names())

    def clear(self) -> None:
        self._index.remove(list(self._layout.names()))
        staging.sweep(self._layout.staging)

    def _exclusive(self, key: bytes) -> contextlib.AbstractContextManager[object] | None:
        layout.make_private(self._layout.staging)
        return staging.locked(os.path.join(self._layout.staging, f"{key.hex()}.lock"))
