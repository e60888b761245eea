"""Manifests: the state of every path that a compile's result depends on, and the check that the state is unchanged.

A result depends on more than the headers that were read. It also depends on each place where the compiler looked for
a header and found none, because a new file there would be included instead. A manifest records both, so a cached
result or a precompiled header is valid for as long as its manifest matches the disk.

Files are compared by a hash of their content, so a manifest holds on another machine, and after a header is changed
back. The end of this file explains when a process may skip hashing a file again. observe.py makes the manifests.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import os
import stat
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cudalink.formats.text import pack_list, unpack_list

# What `presence` can find at a path. These values are stored.
ABSENT, FILE, FOLDER = b"", b"f", b"d"
# What `content_of` returns in place of a digest.
UNREADABLE = b"?"
# These are what os.fsdecode uses. Calling it for each of a thousand paths would slow a hit.
_ENCODING, _ERRORS = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()


class Manifest(NamedTuple):
    """The paths that a compile depended on. Relative paths stay relative.

    Attributes:
        files: The digest of each file that was read, by path.
        searched: What is at each other path where the compiler may have looked: ABSENT, FILE or FOLDER.
        why_uncacheable: The reason why the result may depend on more than these paths, such as a use of ``__TIME__``.
            It is None if the manifest is complete.
        probes: The names of the macros that stand for ``__has_include``.
    """

    files: dict[str, bytes]
    searched: dict[str, bytes]
    why_uncacheable: str | None = None
    probes: frozenset[bytes] = frozenset()

    def first_change(self, digests: dict[str, bytes] | None = None) -> str | None:
        """Return a path that is no longer as recorded, or None if the manifest still matches the disk.

        Several manifests that are checked together can share a dict as `digests`. Each file is then looked at once.
        """
        return ManifestChecker(self).first_change(digests)

    def contradicts(self, other: Manifest) -> bool:
        """Return whether no state of the disk could match both manifests."""
        if any(other.files.get(path, state) != state for path, state in self.files.items()):
            return True
        theirs = other._presences()
        return any(theirs.get(path, state) != state for path, state in self._presences().items())

    def _presences(self) -> dict[str, bytes]:
        return self.searched | dict.fromkeys(self.files, FILE)

    def merge(self, other: Manifest) -> Manifest:
        """Return the manifest of a result that depends on both manifests. It is uncacheable if they disagree."""
        files = self.files | other.files
        searched = self.searched | other.searched
        why_uncacheable = self.why_uncacheable or other.why_uncacheable
        agree = self.files.items() <= files.items() and self.searched.items() <= searched.items()
        if not agree and not why_uncacheable:
            why_uncacheable = "a header changed during the compile"
        unread = {path: state for path, state in sorted(searched.items()) if path not in files}
        return Manifest(files, unread, why_uncacheable, self.probes | other.probes)

    def pack(self) -> bytes:
        """Return the paths and their states as they are stored. docs/developers/formats.md gives the layout."""
        return pack_list([_pack_paths(self.files), _pack_paths(self.searched)])

    @staticmethod
    def unpack(data: bytes) -> Manifest:
        """Return the manifest that `pack` stored. `why_uncacheable` and `probes` are not stored."""
        files, searched = unpack_list(data)
        return Manifest(_unpack_paths(files), _unpack_paths(searched))


HEADERS_NOT_LISTED = Manifest({}, {}, "this NVRTC did not list the headers that it read")


class ListedHeader(NamedTuple):
    """One line of NVRTC's list of the headers that it read.

    Attributes:
        depth: How deeply the include is nested. The main source's own includes have depth 0.
        path: The header's path, as NVRTC spells it.
    """

    depth: int
    path: str


class ManifestChecker:
    """Compares one manifest with the disk. Keeping the checker makes later comparisons quicker."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        # Most searched paths were absent. They are grouped by folder, so that one listing of a folder covers them all.
        self._absent_by_folder: dict[str, dict[str, str]] = {}
        self._other_searched: dict[str, bytes] = {}
        for path, state in manifest.searched.items():
            folder, separator, name = path.rpartition("/")
            # A listing has no "." or "..", and a file system may have several spellings for a name that is not ASCII.
            if state == ABSENT and name.isascii() and name.strip("."):
                paths_by_name = self._absent_by_folder.setdefault(folder + separator or ".", {})
                if paths_by_name.setdefault(name.casefold(), path) == path:
                    continue
            self._other_searched[path] = state

    def first_change(self, digests: dict[str, bytes] | None = None) -> str | None:
        """Return a path that is no longer as recorded, or None. See `Manifest.first_change`."""
        if digests is None:
            digests = {}
        disk = _DiskReader()
        for folder, paths_by_name in self._absent_by_folder.items():
            listed = disk.names_in(folder)
            if listed is not None and listed.isdisjoint(paths_by_name):
                continue
            for path in paths_by_name.values():
                if presence(path) != ABSENT:
                    return path
        for path, state in self._other_searched.items():
            if presence(path) != state:
                return path
        for path, state in self._manifest.files.items():
            found = digests.get(path)
            if found is None:
                found = digests[path] = disk.content_of(path)
            if found != state:
                return path
        return None

    def outside(self, folders: Sequence[str]) -> ManifestChecker:
        """Return a checker for only the paths that are not in these folders."""
        prefixes = tuple(folder + os.sep for folder in folders)
        files = {path: state for path, state in self._manifest.files.items() if not path.startswith(prefixes)}
        searched = {path: state for path, state in self._manifest.searched.items() if not path.startswith(prefixes)}
        return ManifestChecker(Manifest(files, searched))


def presence(path: str) -> bytes:
    """Return what a path leads to: ABSENT, FILE or FOLDER."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ABSENT
    return FOLDER if stat.S_ISDIR(status.st_mode) else FILE


def content_of(path: str) -> bytes:
    """Return the digest of the file's present content, or UNREADABLE."""
    return _DiskReader().content_of(path)


def digest(data: bytes) -> bytes:
    """Return the hash by which a manifest knows a file's content."""
    return hashlib.sha256(data).digest()


def _pack_paths(states: dict[str, bytes]) -> bytes:
    return pack_list([item for path, state in states.items() for item in (os.fsencode(path), state)])


def _unpack_paths(data: bytes) -> dict[str, bytes]:
    items = unpack_list(data)
    paths = (path.decode(_ENCODING, _ERRORS) for path in items[::2])
    return dict(zip(paths, items[1::2], strict=True))


# Not reading the same header twice.
#
# Hashing CUB's 420 headers takes most of a hit's time. So a process remembers each file's digest, and each folder's
# listing, together with its *stamp*: the device, inode, size, modification time and change time (ctime). The system
# sets the change time when a file is written or a folder gains or loses an entry, and no program can set it back. So
# what was remembered is still right while the stamp is the same, on three conditions:
#
# - No program has the file mapped for writing. Through a memory mapping, only the first write to a page sets the times.
# - The last change was well before the file was read. Timestamps are coarse, up to whole seconds, so a second edit soon
#   after the first could get the same stamp.
# - The file is on one of Linux's local file systems. A network file system stamps files by another machine's clock,
#   and may answer `stat` from a cache. On Windows, the "ctime" is the time of creation. There, nothing is remembered.
#
# The stamp is that of the file which the path leads to, so it also changes when a symbolic link on the way is
# redirected, or when the working directory of a relative path changes.

_SETTLED_NANOSECONDS = 3 * 10**9
# The numbers that statfs gives for ext2 to ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs.
_LOCAL_FILE_SYSTEMS = frozenset((0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0x01021994, 0x794C7630))
# Listing a folder that is larger than this, in bytes, would take longer than looking for a few names in it.
_LARGEST_LISTED_FOLDER = 32 << 10
_MOST_DIGESTS = 16384
_MOST_LISTINGS = 1024
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0)

_stamp_of = operator.attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
# These map a path to its stamp and to what was read. Threads need no lock, because a pair is replaced as a whole.
_remembered_digests: dict[str, tuple[object, bytes]] = {}
_remembered_listings: dict[str, tuple[object, frozenset[str]]] = {}


class _DiskReader:
    """Hashes files and lists folders for one comparison with the disk, unless their stamps are unchanged."""

    def __init__(self) -> None:
        self._settled_before = time.time_ns() - _SETTLED_NANOSECONDS
        # This is not kept for longer, because a device's number is reused after an unmount.
        self._is_local_by_device: dict[int, bool] = {}

    def content_of(self, path: str) -> bytes:
        """Return the digest of the file's present content, or UNREADABLE."""
        try:
            remembered = _remembered_digests.get(path)
            if remembered is not None and remembered[0] == _stamp_of(os.stat(path)):
                return remembered[1]
            # A file object would take twice as many system calls.
            descriptor = os.open(path, _READ_FLAGS)
            try:
                # The stamp is taken first. If the file is written while it is read, the stamp never matches again.
                status = os.fstat(descriptor)
                data = os.read(descriptor, status.st_size + 1)
                if len(data) != status.st_size:
                    with open(descriptor, "rb", buffering=0, closefd=False) as rest:
                        data += rest.read()
                found = digest(data)
                if stat.S_ISREG(status.st_mode) and self._is_settled(status) and self._is_local(descriptor, status):
                    _remember(_remembered_digests, _MOST_DIGESTS, path, (_stamp_of(status), found))
            finally:
                os.close(descriptor)
            return found
        except (OSError, ValueError):
            return UNREADABLE

    def names_in(self, folder: str) -> frozenset[str] | None:
        """Return the names in a folder, or None if the caller should look for each of its names instead.

        The names are case-folded, because the folder may ignore case.
        """
        if sys.platform != "linux":
            return None
        try:
            remembered = _remembered_listings.get(folder)
            if remembered is not None and remembered[0] == _stamp_of(os.stat(folder)):
                return remembered[1]
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                status = os.fstat(descriptor)
                if status.st_size > _LARGEST_LISTED_FOLDER or not self._is_local(descriptor, status):
                    return None
                names = frozenset(map(str.casefold, os.listdir(descriptor)))
            finally:
                os.close(descriptor)
        except (OSError, ValueError):
            return None
        if self._is_settled(status):
            _remember(_remembered_listings, _MOST_LISTINGS, folder, (_stamp_of(status), names))
        return names

    def _is_settled(self, status: os.stat_result) -> bool:
        """Return whether the last change was so long ago that a further change is sure to get a later time."""
        return status.st_ctime_ns < self._settled_before

    def _is_local(self, descriptor: int, status: os.stat_result) -> bool:
        """Return whether an open file or folder is on one of the file systems whose stamps are trusted."""
        if sys.platform != "linux":
            return False
        if status.st_dev not in self._is_local_by_device:
            self._is_local_by_device[status.st_dev] = _file_system_of(descriptor) in _LOCAL_FILE_SYSTEMS
        return self._is_local_by_device[status.st_dev]


def _remember(table: dict[str, Any], limit: int, path: str, pair: object) -> None:
    """Add to a table, which starts again from nothing when it is full."""
    if len(table) >= limit:
        table.clear()
    table[path] = pair


def _file_system_of(descriptor: int) -> int:
    """Return Linux's number for the type of file system that an open file is on, or 0 if it is unknown."""
    import ctypes

    # The type is the first member of struct statfs, which has 15 words.
    words = (ctypes.c_ulong * 32)()
    if _fstatfs()(descriptor, words) != 0:
        return 0
    return int(words[0])


@functools.cache
def _fstatfs() -> Callable[..., int]:
    import ctypes

    return ctypes.CDLL(None).fstatfs
