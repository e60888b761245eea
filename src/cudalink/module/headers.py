"""Detect a header that was edited after its module was loaded.

A module reads its main file at once, and compiles much later. A header that was edited in between would give a mixture
of old and new code, which nobody has written. Only the compiler knows exactly which headers a source needs, and loading
must not run it. So `HeaderSnapshot` follows every line that looks like an include, even in a comment or in a branch
that is not taken, and notes the state of each path on the way. A library such as PyTorch or the toolkit has thousands
of headers that nobody edits, so the includes in its headers are not followed.
"""

import contextlib
import os
import re
import time
from collections.abc import Mapping, Sequence

from cudalink.cpp.manifest import FILE, Manifest, digest, presence
from cudalink.files import read_or_empty
from cudalink.formats.image import Damaged
from cudalink.formats.text import clean

_INCLUDE = rb'include(?:_next)?[ \t(]*+(?:"(?P<quoted>[^"\n\0]++)"|<(?P<angled>[^>\n\0]++)>)'
# This is an include whose name is not written plainly on the same line, as in `#include CONFIG_HEADER`.
_COMPUTED_INCLUDE = rb'#[ \t]*+include(?:_next)?+[ \t]*+[^"<\s]'
# An include folder that has one of these files belongs to a library.
_LANDMARKS = ("cuda_runtime.h", "cub/version.cuh", "ATen/ATen.h", "torch/types.h", "pybind11/pybind11.h", "Python.h")
# The clock that gives a file its times may lag by this much.
_TICK_NANOSECONDS = 16_000_000


class HeaderSnapshot:
    """The state of the user's headers at the time of a `load`.

    Args:
        texts: The text of the main source under its path, and of each header in memory under its name.
        folders: The user's include path.

    Attributes:
        is_complete: Whether every include could be followed. If not, `add_headers_read` has to supply the rest.
    """

    def __init__(self, texts: Mapping[str, bytes], folders: Sequence[str]) -> None:
        self.is_complete = True
        self._folders = folders
        self._libraries = {
            folder for folder in folders if any(os.path.isfile(os.path.join(folder, name)) for name in _LANDMARKS)
        }
        self._manifest = Manifest({}, {})
        unscanned = list(texts.items())
        # Two headers can reach each other by ever longer paths, such as "../a/../a/x.h".
        scanned: set[str] = set()
        while unscanned:
            for path, is_librarys in self._paths_included_by(*unscanned.pop()):
                data = read_or_empty(path)
                self._manifest.files[path] = digest(data)
                if not is_librarys and (identity := os.path.realpath(path)) not in scanned:
                    scanned.add(identity)
                    # A damaged header is reported by the compile, if that reads it.
                    with contextlib.suppress(Damaged):
                        unscanned.append((path, clean(data)))
        if not self.is_complete:
            # After this wait, a file's times show whether it was written before or after the load.
            time.sleep(2 * _TICK_NANOSECONDS / 1e9)
        self._loaded_at = time.time_ns() - _TICK_NANOSECONDS

    @property
    def digests(self) -> list[bytes]:
        """Return the digest of each header."""
        return list(self._manifest.files.values())

    def first_change(self) -> str | None:
        """Return the path of a header that has been edited, added or removed, or None if there is no such header."""
        return self._manifest.first_change()

    def add_headers_read(self, headers: Mapping[str, bytes]) -> str | None:
        """Add the digests of the user's headers that the preprocessor has read, by their paths.

        If a header was not known before and has been written since the load, add nothing and return its path.
        """
        unknown = {path: state for path, state in headers.items() if path not in self._manifest.files}
        for path in unknown:
            status = os.stat(path)
            # A time in the future comes from another machine's clock, and says nothing.
            if any(self._loaded_at < changed <= time.time_ns() for changed in (status.st_mtime_ns, status.st_ctime_ns)):
                return path
        self._manifest = self._manifest.merge(Manifest(unknown, {}))
        self.is_complete = True
        return None

    def _paths_included_by(self, includer: str, text: bytes) -> list[tuple[str, bool]]:
        """Return each file that a text may include and that is new to the search, with whether it is a library's."""
        if re.search(_COMPUTED_INCLUDE, text):
            self.is_complete = False
        found = []
        for include in re.finditer(_INCLUDE, text):
            name = os.fsdecode(include["quoted"] or include["angled"])
            beside = [os.path.dirname(includer)] if include["quoted"] else []
            for folder in (*beside, *self._folders):
                path = os.path.join(folder, name)
                if path not in self._manifest.searched:
                    state = self._manifest.searched[path] = presence(path)
                    if state == FILE and os.path.isfile(path) and os.access(path, os.R_OK):
                        found.append((path, folder in self._libraries))
        return found
