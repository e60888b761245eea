"""The store that is a directory, one file per entry."""

from __future__ import annotations

import binascii
import contextlib
import hashlib
import os
import re
import stat
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from cudalink.cache.base import CountingTier, Lock, ProgramCacheResource, Tier, Value, check_cap, key_bytes, value_bytes
from cudalink.errors import InputError
from cudalink.files import HOUR, locked, read_or_empty, remove, replacing, sweep
from cudalink.options.table import string
from cudalink.toolchain.process import user_cache_dir

if TYPE_CHECKING:
    from cudalink.cache.disk_index import Index


# Where the files of a cache directory are. docs/cache.md describes the layout.

FOLDER = "cudalink-v1"
MAGIC = b"CLKF\1\0\0\0"
HEADER_SIZE = len(MAGIC) + 4


class EntryStatus(NamedTuple):
    """`size` is that of the value, and `used` is the time of last use in nanoseconds."""

    name: str
    size: int
    used: int


class Layout(NamedTuple):
    """In a `shared` directory, new files and folders follow the umask. In another they are private."""

    root: str
    shared: bool = False

    @property
    def file_mode(self) -> int:
        return 0o666 if self.shared else 0o600

    def make_folder(self, folder: str) -> None:
        """Like ``mkdir -p``, except that every new level gets the same mode."""
        if os.path.isdir(folder):
            return
        parent = os.path.dirname(folder)
        if parent != folder:
            self.make_folder(parent)
        os.makedirs(folder, 0o777 if self.shared else 0o700, exist_ok=True)

    def write(self, path: str, *parts: bytes) -> None:
        """Unfinished files lie in a folder of their own, where those of a killed process do no harm."""
        self.make_folder(os.path.dirname(path))
        self.make_folder(self.staging)
        self.sweep()
        with replacing(path, mode=self.file_mode, staging=self.staging) as file:
            file.writelines(parts)

    def sweep(self) -> None:
        sweep(self.staging, r".*\.(?:part|lock)", HOUR)

    def notes(self, shelf: str) -> str:
        return os.path.join(self.root, "notes", shelf)

    @property
    def database(self) -> str:
        return os.path.join(self.root, "index.sqlite")

    @property
    def staging(self) -> str:
        return os.path.join(self.root, "tmp")

    def file(self, name: str) -> str:
        return f"{self.root}/{name[:2]}/{name}"

    def names(self) -> Iterator[str]:
        """The entries. A file that is not named like one is somebody else's."""
        for prefix in _listing(self.root):
            if len(prefix) != 2:
                continue
            for name in _listing(os.path.join(self.root, prefix)):
                if name.startswith(prefix) and re.fullmatch("[0-9a-f]{64}", name):
                    yield name

    def statuses(self) -> Iterator[EntryStatus]:
        for name in self.names():
            with contextlib.suppress(OSError):
                status = os.stat(self.file(name))
                yield EntryStatus(name, max(0, status.st_size - HEADER_SIZE), status.st_mtime_ns)


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


# The store that is a directory, one file per entry.

_READ = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_UTIME_TAKES_DESCRIPTOR = os.utime in os.supports_fd
_SMALL_FILE = 1 << 16


def default_directory() -> str:
    return os.path.join(user_cache_dir(), "cudalink", "programs")


def is_url(text: str) -> bool:
    """Detect a URL that was given as a path. pathlib turns the two slashes of a URL into one."""
    return "://" in text or text.lstrip().startswith(("redis:/", "rediss:/", "unix:/"))


def absolute_path(path: str | os.PathLike[str]) -> str:
    """Return the absolute path of a cache directory. A URL is refused, and is not shown: it may hold a password."""
    text = string("path", path)
    if is_url(text):
        raise InputError(
            "A URL was given where a cache directory belongs, as in CUDALINK_CACHE_DIR or --cache-dir. "
            "For a Redis server, use CUDALINK_CACHE_URL, or pass the URL as a str to cache=."
        )
    return os.path.abspath(os.path.expanduser(text))


def why_unsafe(path: str, *, shared: bool) -> str | None:
    """Return the reason not to use this cache directory, with the remedy, or None if it is safe or `shared`."""
    if shared or not _is_open_to_everyone(path, f"{path}/{FOLDER}"):
        return None
    return (
        f"any user of this machine can write to '{path}', and so could plant code in it. Remove that right with "
        "chmod -R o-w, or if you trust every user, pass shared=True or set CUDALINK_CACHE_SHARED=1"
    )


def _is_open_to_everyone(path: str, root: str) -> bool:
    """Detect a cache in which any user could plant code. `root` is cudalink's own folder within `path`."""
    if os.name != "posix":
        return False
    try:
        outer = os.stat(path).st_mode
        if outer & stat.S_IWOTH and not outer & stat.S_ISVTX:
            return True
        inner = os.stat(root)
        # In a sticky folder such as /tmp, nobody can replace our folder, but another user may have made it first.
        is_planted = bool(outer & stat.S_IWOTH) and os.lstat(root).st_uid not in (0, os.geteuid())
    except OSError:
        return False
    return is_planted or bool(inner.st_mode & stat.S_IWOTH)


def is_shared_by_default() -> bool:
    return os.environ.get("CUDALINK_CACHE_SHARED") == "1"


def _name_of(key: bytes | str) -> str:
    data = key_bytes(key)
    if len(data) == 32:
        return data.hex()
    return hashlib.sha256(b"cudalink key " + data).hexdigest()


def _header(name: str, value: bytes) -> bytes:
    checksum = binascii.crc32(value, binascii.crc32(name.encode()))
    return MAGIC + checksum.to_bytes(4, "little")


def _read_all(descriptor: int) -> bytes:
    """Most entries are small, and take a single system call."""
    data = os.read(descriptor, _SMALL_FILE)
    if len(data) < _SMALL_FILE:
        return data
    with open(descriptor, "rb", buffering=0, closefd=False) as rest:
        return data + rest.read()


class FileStreamProgramCache(ProgramCacheResource):
    """Keeps entries under `path`, for any number of processes at once.

    The least recently used are dropped once the values exceed `max_size_bytes`. A damaged entry reads as absent.
    New files are private to the user. With `shared`, or ``CUDALINK_CACHE_SHARED=1``, they follow the umask instead.
    Without that, a directory that every user can write to is refused: builds skip it, and other uses raise.
    """

    # A pickle of the first release has no such attribute.
    _shared = False

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        max_size_bytes: int | None = None,
        shared: bool | None = None,
    ) -> None:
        if path is None:
            path = default_directory()
        # Stored pickles hold these attributes.
        self._cap = check_cap(max_size_bytes)
        self._path = absolute_path(path)
        self._root = os.path.join(self._path, FOLDER)
        self._shared = is_shared_by_default() if shared is None else shared
        # The first write reports a failure. Reading may still work.
        with contextlib.suppress(OSError):
            self._layout.make_folder(self._root)

    def __repr__(self) -> str:
        return f"FileStreamProgramCache({self._path!r})"

    @property
    def _layout(self) -> Layout:
        """Return the layout of the cache's files, or raise if the directory is unsafe. Every access starts here."""
        if fault := why_unsafe(self._path, shared=self._shared):
            raise PermissionError(fault)
        return Layout(self._root, self._shared)

    @property
    def _index(self) -> Index:
        # Only a write needs SQLite, which is slow to import.
        from cudalink.cache.disk_index import Index

        return Index(self._layout, self._cap)

    def __getitem__(self, key: bytes | str) -> bytes:
        return self._found(key, self._read(_name_of(key)))

    def _read(self, name: str) -> bytes | None:
        path = self._layout.file(name)
        value = None
        try:
            descriptor = os.open(path, _READ)
            try:
                data = _read_all(descriptor)
                stored = data[HEADER_SIZE:]
                if data.startswith(_header(name, stored)):
                    value = stored
                    # The modification time is the time of last use. If it cannot be set, this is still a hit.
                    now = time.time_ns()
                    os.utime(descriptor if _UTIME_TAKES_DESCRIPTOR else path, ns=(now, now))
            finally:
                os.close(descriptor)
        except OSError:
            pass
        return value

    def __setitem__(self, key: bytes | str, value: Value) -> None:
        name = _name_of(key)
        data = value_bytes(value)
        if self._cap is not None and len(data) > self._cap:
            self._index.remove([name])
            return
        self._index.add(name, len(data), lambda: self._layout.write(self._layout.file(name), _header(name, data), data))

    def __delitem__(self, key: bytes | str) -> None:
        name = _name_of(key)
        if not os.path.exists(self._layout.file(name)):
            raise KeyError(key)
        self._index.remove([name])

    def __len__(self) -> int:
        return sum(1 for _ in self._layout.names())

    def clear(self) -> None:
        self._index.remove(list(self._layout.names()))
        self._layout.sweep()
        for shelf in range(256):
            remove(self._layout.notes(f"{shelf:02x}"))

    def _as_cudalink_tier(self) -> Tier:
        return _DiskTier(self)


class _DiskTier(CountingTier):
    store: FileStreamProgramCache
    is_on_disk = True
    limits_its_waits = True

    @property
    def name(self) -> str:
        return repr(self.store)

    def lock(self, key: bytes, wait: float) -> Lock | None:
        files = self.store._layout
        try:
            files.make_folder(files.staging)
            # A folder was made under the umask, which is otherwise hard to ask for.
            mode = os.stat(files.staging).st_mode & files.file_mode
        except OSError:
            return None
        return locked(os.path.join(files.staging, f"{key.hex()}.lock"), wait=wait, mode=mode)

    def read_notes(self, shelf: str) -> bytes:
        return read_or_empty(self.store._layout.notes(shelf))

    def write_notes(self, shelf: str, notes: bytes) -> None:
        with contextlib.suppress(OSError):
            self.store._layout.write(self.store._layout.notes(shelf), notes)
