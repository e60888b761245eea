"""The store that is a directory, one file per entry."""

from __future__ import annotations

import binascii
import hashlib
import os
import time

from cudalink.cache.base import ProgramCacheResource, check_cap, key_bytes, value_bytes
from cudalink.options.values import string

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from contextlib import AbstractContextManager

    from cudalink.cache.base import Value

_MAGIC = b"CLKF\1\0\0\0"
_HEADER_SIZE = len(_MAGIC) + 4
LAYOUT = "cudalink-v1"
_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_ONE_READ = 1 << 16
_UTIME_TAKES_DESCRIPTOR = os.utime in os.supports_fd
_HEX = frozenset("0123456789abcdef")


def default_directory() -> str:
    from cudalink.toolchain.headers import user_cache_dir

    return os.path.join(user_cache_dir(), "cudalink", "programs")


def make_private(folder: str) -> None:
    """Like ``mkdir -p``, with every new level open to its owner alone."""
    if not os.path.isdir(folder):
        if (parent := os.path.dirname(folder)) != folder:
            make_private(parent)
        os.makedirs(folder, 0o700, exist_ok=True)


def _name_of(key: bytes | str) -> str:
    data = key if isinstance(key, bytes) else key_bytes(key)
    return data.hex() if len(data) == 32 else hashlib.sha256(b"cudalink key " + data).hexdigest()


def _header(name: str, value: bytes) -> bytes:
    return _MAGIC + binascii.crc32(value, binascii.crc32(name.encode())).to_bytes(4, "little")


class FileStreamProgramCache(ProgramCacheResource):
    """Keeps entries under `path`, for any number of processes at once.

    The least recently used are dropped once the values exceed `max_size_bytes`. A damaged entry reads as absent.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, max_size_bytes: int | None = None) -> None:
        self._cap = check_cap(max_size_bytes)
        self._path = os.path.abspath(default_directory() if path is None else os.path.expanduser(string("path", path)))
        self._root = os.path.join(self._path, LAYOUT)
        try:  # noqa: SIM105
            make_private(self._root)
        except OSError:  # reported by the first write; reading may still work
            pass

    def __repr__(self) -> str:
        return f"FileStreamProgramCache({self._path!r})"

    def _file(self, name: str) -> str:
        return f"{self._root}/{name[:2]}/{name}"

    def __getitem__(self, key: bytes | str) -> bytes:
        name = _name_of(key)
        value = None
        try:
            descriptor = os.open(path := self._file(name), _READ)
            try:
                data = os.read(descriptor, _ONE_READ)
                if len(data) == _ONE_READ:
                    with open(descriptor, "rb", buffering=0, closefd=False) as rest:
                        data += rest.read()
                if data[:_HEADER_SIZE] == _header(name, body := data[_HEADER_SIZE:]):
                    value, now = body, time.time_ns()
                    # The modification time is the time of last use.
                    os.utime(descriptor if _UTIME_TAKES_DESCRIPTOR else path, ns=(now, now))
            finally:
                os.close(descriptor)
        except OSError:
            pass
        return self._found(key, value)

    def __setitem__(self, key: bytes | str, value: Value) -> None:
        from cudalink.cache import index, scratch

        name, data = _name_of(key), value_bytes(value)
        if self._cap is not None and len(data) > self._cap:
            index.remove(self, [name])
            return
        for folder in (os.path.dirname(self._file(name)), self._scratch):
            make_private(folder)
        with scratch.written(self._scratch, _header(name, data), data) as temporary:
            index.add(self, name, len(data), temporary)

    def __delitem__(self, key: bytes | str) -> None:
        from cudalink.cache import index

        name = _name_of(key)
        if not os.path.exists(self._file(name)):
            raise KeyError(key)
        index.remove(self, [name])

    def __len__(self) -> int:
        return sum(1 for _ in self._names())

    def clear(self) -> None:
        from cudalink.cache import index, scratch

        index.remove(self, list(self._names()))
        scratch.sweep(self._scratch)

    @property
    def _scratch(self) -> str:
        return os.path.join(self._root, "tmp")

    def _names(self) -> Iterator[str]:
        """The entries. A file that is not named like one is somebody else's."""
        for prefix in _listing(self._root):
            for name in _listing(os.path.join(self._root, prefix)) if len(prefix) == 2 else ():
                if len(name) == 64 and name.startswith(prefix) and _HEX.issuperset(name):
                    yield name

    def _stats(self) -> Iterator[tuple[str, int, int]]:
        """The name, the value's size and the time of last use of each entry."""
        for name in self._names():
            try:
                status = os.stat(self._file(name))
            except OSError:
                continue
            yield name, max(0, status.st_size - _HEADER_SIZE), status.st_mtime_ns

    def _exclusive(self, key: bytes) -> AbstractContextManager[object] | None:
        from cudalink.cache import scratch

        make_private(self._scratch)
        return scratch.locked(os.path.join(self._scratch, f"{key.hex()}.lock"))


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
