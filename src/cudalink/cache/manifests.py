"""A manifest as an entry holds it. docs/cache.md has the layout."""

from __future__ import annotations

import os
import sys

from cudalink.cache.entry import pack_list, unpack_list
from cudalink.includes.manifest import Manifest

# These are what os.fsdecode uses. Calling it for each of a thousand paths would slow a hit.
_ENCODING, _ERRORS = sys.getfilesystemencoding(), sys.getfilesystemencodeerrors()


def _pack_paths(states: dict[str, bytes]) -> bytes:
    items = []
    for path, state in states.items():
        items += [os.fsencode(path), state]
    return pack_list(items)


def _unpack_paths(data: bytes) -> dict[str, bytes]:
    items = unpack_list(data)
    paths = (path.decode(_ENCODING, _ERRORS) for path in items[::2])
    return dict(zip(paths, items[1::2], strict=True))


def pack_manifest(manifest: Manifest) -> bytes:
    return pack_list([_pack_paths(manifest.files), _pack_paths(manifest.searched)])


def unpack_manifest(data: bytes) -> Manifest:
    files, searched = unpack_list(data)
    return Manifest(_unpack_paths(files), _unpack_paths(searched))
