"""The store that is a directory, with one file for each entry. Any number of processes can use it at once.

A read opens one file and takes no lock. A write renames a finished file into place, so that a reader never sees half
of it, and goes through the index in disk_index.py, which enforces the size cap. Each file has a checksum, so damage
reads as a miss. `Layout` says where the files are, and docs/developers/formats.md has their format.

Whoever can write to a cache chooses the code that its users run. So a directory that is open to every user of the
machine is refused, unless the user has called it `shared`.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import stat
import time
from binascii import crc32
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsIndex

from cudalink.cache.base import BuildKey, BuildLock, ProgramCacheResource, Value, check_cap, key_bytes, value_bytes
from cudalink.errors import InputError
from cudalink.files import HOUR, locked, read_or_empty, remove, replacing, sweep
from cudalink.options.table import read_string
from cudalink.toolchain.process import user_cache_dir

if TYPE_CHECKING:
    from cudalink.cache.disk_index import EvictionIndex

# cudalink's own folder within the directory that the user names.
FOLDER = "cudalink-v1"
# An entry's file starts with these bytes and a CRC-32.
_MAGIC = b"CLKF\1\0\0\0"
_HEADER_SIZE = len(_MAGIC) + 4

_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)
_UTIME_TAKES_DESCRIPTOR = os.utime in os.supports_fd
_SMALL_FILE = 1 << 16


class FileStreamProgramCache(ProgramCacheResource):
    """A cache that keeps its entries as files in a directory. Any number of threads and processes may share it.

    A damaged entry reads as absent. Processes that miss the same entry wait for one of them to build it.
    A pickle holds only the arguments, so the copy uses the same directory.

    Args:
        path: The directory, which is created if need be. The default is ``cudalink/programs`` in the user's cache
            folder, such as ``~/.cache``.
        max_size_bytes: The most bytes that the values may take together, or None for no limit. Past the limit, the
            least recently used entries are removed. A value that is larger than the limit is not stored.
        shared: If true, new files follow the umask, so that other users can read them. If false, they are private, and
            a directory that every user can write to is refused: builds warn and skip it, and other uses raise
            PermissionError. The default is true only with ``CUDALINK_CACHE_SHARED=1``.

    Raises:
        InputError: If `path` is a URL, or `max_size_bytes` is not positive.

    Example:
        >>> program = Program("__global__ void k() {}", "c++", ProgramOptions(arch="sm_80"))
        >>> built = program.compile("ptx", cache=FileStreamProgramCache("kernels"))
        >>> cache = FileStreamProgramCache("kernels")  # As a later process would open it.
        >>> program.compile("ptx", cache=cache).code == built.code
        True
        >>> cache.hits, cache.misses
        (1, 0)
    """

    # A pickle names the class by its public home, so that this file is free to move.
    __module__ = "cudalink.utils"

    _origin_in_reports = "disk"
    _is_disk_cache = True
    _bounds_its_own_waits = True

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        max_size_bytes: int | None = None,
        shared: bool | None = None,
    ) -> None:
        if path is None:
            path = default_directory()
        self._cap = check_cap(max_size_bytes)
        self._path = absolute_path(path)
        self._shared = is_shared_by_default() if shared is None else shared
        self._unchecked_layout = Layout(os.path.join(self._path, FOLDER), self._shared)
        # A failure here is left for the first write to report, because reading may still work.
        with contextlib.suppress(OSError):
            self._layout.make_folder(self._layout.root)

    def __repr__(self) -> str:
        return f"FileStreamProgramCache({self._path!r})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # A subclass may take other arguments, so it is pickled in Python's usual way.
        if type(self) is not FileStreamProgramCache:
            return super().__reduce_ex__(protocol)
        return functools.partial(FileStreamProgramCache, self._path, max_size_bytes=self._cap, shared=self._shared), ()

    def __getitem__(self, key: bytes | str) -> bytes:
        name = _file_name_of(key)
        return self._finish_getitem(key, _read_value(self._layout.file(name), name, time.time_ns()))

    def __setitem__(self, key: bytes | str, value: Value) -> None:
        name = _file_name_of(key)
        data = value_bytes(value)
        if self._cap is not None and len(data) > self._cap:
            self._index.remove([name])
            return
        layout = self._layout
        self._index.add(name, len(data), lambda: layout.write(layout.file(name), _header(name, data), data))

    def __delitem__(self, key: bytes | str) -> None:
        name = _file_name_of(key)
        if not os.path.exists(self._layout.file(name)):
            raise KeyError(key)
        self._index.remove([name])

    def __len__(self) -> int:
        return sum(1 for _ in self._layout.names())

    def clear(self) -> None:
        """Remove every entry. Files in the directory that are not cudalink's stay."""
        layout = self._layout
        self._index.remove(list(layout.names()))
        layout.sweep()
        for bucket in range(256):
            remove(layout.notes(f"{bucket:02x}"))

    def _name_in_warnings(self) -> str:
        return FileStreamProgramCache.__repr__(self)

    def _lock_for_build(self, key: bytes, wait: float) -> BuildLock | None:
        layout = self._layout
        try:
            layout.make_folder(layout.staging)
            # The umask is hard to ask for, but the mode of a folder that was made under it shows it.
            mode = os.stat(layout.staging).st_mode & layout.file_mode
        except OSError:
            return None
        return locked(os.path.join(layout.staging, f"{key.hex()}.lock"), wait=wait, mode=mode)

    def _read_build_notes(self, bucket: str) -> bytes:
        return read_or_empty(self._layout.notes(bucket))

    def _write_build_notes(self, bucket: str, notes: bytes) -> None:
        with contextlib.suppress(OSError):
            self._layout.write(self._layout.notes(bucket), notes)

    @property
    def _layout(self) -> Layout:
        """Return the layout of the cache's files, or raise if the directory is unsafe."""
        if fault := why_unsafe(self._path, shared=self._shared):
            raise PermissionError(fault)
        return self._unchecked_layout

    @property
    def _index(self) -> EvictionIndex:
        # Only a write needs SQLite, which is slow to import.
        from cudalink.cache.disk_index import EvictionIndex

        return EvictionIndex(self._layout, self._cap)


def _file_name_of(key: bytes | str) -> str:
    """Return the 64 hexadecimal digits that name a key's file. A key of 32 bytes is taken to be a digest already."""
    data = key if isinstance(key, BuildKey) else key_bytes(key)
    if len(data) == 32:
        return data.hex()
    return hashlib.sha256(b"cudalink key " + data).hexdigest()


def _header(name: str, value: bytes) -> bytes:
    """Return the start of an entry's file. The checksum covers the name, so a file under another name is damaged."""
    return _MAGIC + crc32(value, crc32(name.encode())).to_bytes(4, "little")


def _read_value(path: str, name: str, now: int) -> bytes | None:
    """Return the value in an entry's file and mark it as used `now`, or return None if it is absent or damaged."""
    value = None
    try:
        descriptor = os.open(path, _READ_FLAGS)
        try:
            # Most entries are small, and take a single system call.
            data = os.read(descriptor, _SMALL_FILE)
            if len(data) == _SMALL_FILE:
                with open(descriptor, "rb", buffering=0, closefd=False) as rest:
                    data += rest.read()
            stored = data[_HEADER_SIZE:]
            if data.startswith(_header(name, stored)):
                value = stored
                # The modification time is the time of last use. If it cannot be set, this is still a hit.
                os.utime(descriptor if _UTIME_TAKES_DESCRIPTOR else path, ns=(now, now))
        finally:
            os.close(descriptor)
    except OSError:
        pass
    return value


# Which directory to use, and whether it is safe.


def default_directory() -> str:
    """Return the cache directory that is used when the user names none."""
    return os.path.join(user_cache_dir(), "cudalink", "programs")


def is_shared_by_default() -> bool:
    """Return whether the environment says that cache directories are shared with other users."""
    return os.environ.get("CUDALINK_CACHE_SHARED") == "1"


def absolute_path(path: str | os.PathLike[str]) -> str:
    """Return the absolute path of a cache directory. A URL is refused, and is not shown: it may hold a password."""
    text = read_string("path", path)
    if is_url(text):
        raise InputError(
            "A URL was given where a cache directory belongs, as in CUDALINK_CACHE_DIR or --cache-dir. "
            "For a Redis server, use CUDALINK_CACHE_URL, or pass the URL as a str to cache=."
        )
    return os.path.abspath(os.path.expanduser(text))


def is_url(text: str) -> bool:
    """Detect a URL that was given as a path, even after pathlib has turned its two slashes into one."""
    return "://" in text or text.lstrip().startswith(("redis:/", "rediss:/", "unix:/"))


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


# Where the files are within the directory.


class EntryStatus(NamedTuple):
    """What the file system says about an entry.

    Attributes:
        name: The name of the entry's file.
        size: The size of the value in bytes, without the file's header.
        used: The time of the last read or write, in nanoseconds.
    """

    name: str
    size: int
    used: int


class Layout(NamedTuple):
    """The paths of a cache directory's files, and the permissions that new ones get.

    Attributes:
        root: cudalink's own folder within the directory.
        shared: Whether new files and folders follow the umask. Otherwise they are private to the user.
    """

    root: str
    shared: bool = False

    def file(self, name: str) -> str:
        """Return the path of an entry. Entries are spread over 256 folders, to keep each folder small."""
        return f"{self.root}/{name[:2]}/{name}"

    def notes(self, bucket: str) -> str:
        """Return the path of the file that has one bucket of notes."""
        return os.path.join(self.root, "notes", bucket)

    @property
    def database(self) -> str:
        """Return the path of the eviction index."""
        return os.path.join(self.root, "index.sqlite")

    @property
    def staging(self) -> str:
        """Return the folder for locks and unfinished files. What a killed process leaves there does no harm."""
        return os.path.join(self.root, "tmp")

    @property
    def file_mode(self) -> int:
        return 0o666 if self.shared else 0o600

    def make_folder(self, folder: str) -> None:
        """Create a folder like ``mkdir -p``, except that every new level gets the same mode."""
        if os.path.isdir(folder):
            return
        parent = os.path.dirname(folder)
        if parent != folder:
            self.make_folder(parent)
        os.makedirs(folder, 0o777 if self.shared else 0o700, exist_ok=True)

    def write(self, path: str, *parts: bytes) -> None:
        """Write `parts` to a new file, which then replaces `path` in one step."""
        self.make_folder(os.path.dirname(path))
        self.make_folder(self.staging)
        self.sweep()
        with replacing(path, mode=self.file_mode, staging=self.staging) as file:
            file.writelines(parts)

    def sweep(self) -> None:
        """Remove the unfinished files and the locks that killed processes left over an hour ago."""
        sweep(self.staging, r".*\.(?:part|lock)", HOUR)

    def names(self) -> Iterator[str]:
        """Yield the name of each entry. A file that is not named like an entry is somebody else's."""
        for prefix in _list_or_empty(self.root):
            if len(prefix) != 2:
                continue
            for name in _list_or_empty(os.path.join(self.root, prefix)):
                if name.startswith(prefix) and re.fullmatch("[0-9a-f]{64}", name):
                    yield name

    def statuses(self) -> Iterator[EntryStatus]:
        """Yield the size and the time of last use of each entry."""
        for name in self.names():
            with contextlib.suppress(OSError):
                status = os.stat(self.file(name))
                yield EntryStatus(name, max(0, status.st_size - _HEADER_SIZE), status.st_mtime_ns)


def _list_or_empty(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
