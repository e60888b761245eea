"""The state of every path that a result depends on."""

from __future__ import annotations

import hashlib
import os
import stat
import sys
from collections.abc import Sequence
from typing import NamedTuple

from cudalink.formats.text import pack_list, unpack_list

ABSENT, FILE, FOLDER = b"", b"f", b"d"
UNREADABLE = b"?"
# These are what os.fsdecode uses. Calling it for each of a thousand paths would slow a hit.
_ENCODING, _ERRORS = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()


def presence(path: str) -> bytes:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return ABSENT
    return FOLDER if stat.S_ISDIR(status.st_mode) else FILE


def digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


def content_of(path: str) -> bytes:
    try:
        with open(path, "rb", buffering=0) as file:
            return digest(file.read())
    except (OSError, ValueError):
        return UNREADABLE


class Include(NamedTuple):
    """One line of NVRTC's list of headers. The main source's own includes have depth 0."""

    depth: int
    path: str


class Manifest(NamedTuple):
    """`files` maps what was read to its digest. `searched` maps where else the compiler looked to what is there.

    Relative paths stay relative. `why_uncacheable` says why this may not be the whole story.
    `probes` are the macros that stand for ``__has_include``.
    """

    files: dict[str, bytes]
    searched: dict[str, bytes]
    why_uncacheable: str | None = None
    probes: frozenset[bytes] = frozenset()

    def first_change(self, digests: dict[str, bytes] | None = None) -> str | None:
        """A path that is no longer as recorded. Contents are hashed, never judged by size or time.

        `digests` lets several manifests that are checked together share the hashing.
        """
        if digests is None:
            digests = {}
        for path, state in self.searched.items():
            if presence(path) != state:
                return path
        for path, state in self.files.items():
            if path not in digests:
                digests[path] = content_of(path)
            if digests[path] != state:
                return path
        return None

    def outside(self, folders: Sequence[str]) -> Manifest:
        """The part that is about other paths than those in these folders."""
        prefixes = tuple(folder + os.sep for folder in folders)
        files = {path: state for path, state in self.files.items() if not path.startswith(prefixes)}
        return Manifest(files, {path: state for path, state in self.searched.items() if not path.startswith(prefixes)})

    def contradicts(self, other: Manifest) -> bool:
        """Whether no state of the disk could match both."""
        if any(other.files.get(path, state) != state for path, state in self.files.items()):
            return True
        theirs = other._presences()
        return any(theirs.get(path, state) != state for path, state in self._presences().items())

    def _presences(self) -> dict[str, bytes]:
        return self.searched | dict.fromkeys(self.files, FILE)

    def merge(self, other: Manifest) -> Manifest:
        files = self.files | other.files
        searched = self.searched | other.searched
        why_uncacheable = self.why_uncacheable or other.why_uncacheable
        agree = self.files.items() <= files.items() and self.searched.items() <= searched.items()
        if not agree and not why_uncacheable:
            why_uncacheable = "a header changed during the compile"
        unread = {path: state for path, state in sorted(searched.items()) if path not in files}
        return Manifest(files, unread, why_uncacheable, self.probes | other.probes)

    def pack(self) -> bytes:
        """The paths and their states, as they are stored. docs/cache.md has the layout."""
        return pack_list([_pack_paths(self.files), _pack_paths(self.searched)])

    @staticmethod
    def unpack(data: bytes) -> Manifest:
        files, searched = unpack_list(data)
        return Manifest(_unpack_paths(files), _unpack_paths(searched))


def _pack_paths(states: dict[str, bytes]) -> bytes:
    return pack_list([item for path, state in states.items() for item in (os.fsencode(path), state)])


def _unpack_paths(data: bytes) -> dict[str, bytes]:
    items = unpack_list(data)
    paths = (path.decode(_ENCODING, _ERRORS) for path in items[::2])
    return dict(zip(paths, items[1::2], strict=True))


NO_LIST = Manifest({}, {}, "this NVRTC did not list the headers that it read")
