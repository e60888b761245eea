"""Bundle: recorded builds that answer with any toolchain, or with none."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, NamedTuple

from cudalink import formats
from cudalink.arch import dotted
from cudalink.backends.base import Result
from cudalink.cache import bundle_file, defaults, entry
from cudalink.cache.base import ReadOnlyTier
from cudalink.cache.bundle_file import Index, Row
from cudalink.cache.key import Asked
from cudalink.cache.manifests import unpack_manifest
from cudalink.cache.portable import Roots
from cudalink.errors import InputTypeError, warn
from cudalink.formats.image import Damaged
from cudalink.toolchain import driver

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

_lock = threading.Lock()


class Value(NamedTuple):
    """One build: its note as JSON, the packed manifest of the user's headers, and the result as a cache entry."""

    note: bytes
    manifest: bytes
    entry: bytes

    @staticmethod
    def unpack(data: bytes) -> Value:
        return Value(*entry.unpack_list(data))

    def result(self, key: bytes) -> Result:
        found = entry.decode(key, self.entry)
        if found is None or found.result is None:
            raise Damaged("has an entry that this cudalink cannot read")
        return found.result


def key_of_input(code: bytes) -> bytes:
    """A row with this key, and no value, says that a recorded link takes this code."""
    return hashlib.sha256(b"cudalink input " + code.rstrip(b"\0")).digest()


class Bundle(ReadOnlyTier):
    """A file made by `record_bundle`, as a read-only cache tier. `path` may be a package resource.

    It answers whatever toolchain is installed, and loads none. `hits` and `misses` count its lookups.
    """

    def __init__(self, path: str | os.PathLike[str] | Traversable) -> None:
        self._file: str | Traversable
        if isinstance(path, str | os.PathLike):
            self._file = os.path.abspath(os.path.expanduser(path))
        elif hasattr(path, "open"):
            self._file = path
        else:
            raise InputTypeError(f"A bundle is a path or a package resource, not {type(path).__name__}.")
        self.hits = 0
        self.misses = 0
        self._index: Index | None = None
        self._has_warned = False
        defaults.note_bundle(self)

    def __repr__(self) -> str:
        return f"Bundle({str(self._file)!r})"

    def _open(self) -> IO[bytes]:
        return open(self._file, "rb") if isinstance(self._file, str) else self._file.open("rb")

    def _values(self, pick: Callable[[Index], Iterator[Row]]) -> Iterator[tuple[Row, Value]]:
        """The file is opened anew each time, because it may have been replaced."""
        with self._open() as file:
            index = self._index = bundle_file.read_index(file, self._index)
            for row in pick(index):
                if row.size:
                    yield row, Value.unpack(bundle_file.read_value(file, row))

    def _find(self, asked: Asked, roots: Roots | None) -> Result | str:
        """The result, or why there is none. `roots` is None for a build that cannot read headers."""
        found: Result | str
        try:
            found = self._search(asked, roots)
        except (OSError, Damaged) as error:
            found = f"it {error}" if isinstance(error, Damaged) else f"it cannot be read ({error})"
            if not self._has_warned:
                self._has_warned = True
                warn(f"{self!r} gives no answer: {found}.")
        with _lock:
            self.hits += isinstance(found, Result)
            self.misses += isinstance(found, str)
        return found

    def _search(self, asked: Asked, roots: Roots | None) -> Result | str:
        key = asked.digest()
        reason = None
        for _, value in self._values(lambda index: index.with_key(key)):
            result = value.result(key)
            if roots is not None:
                manifest = roots.expand(unpack_manifest(value.manifest))
                result = result._replace(log=roots.expand_log(result.log), manifest=manifest)
            if result.manifest and (changed := result.manifest.first_change()):
                reason = reason or f"the header '{changed}' has changed, or has come or gone"
            else:
                return self._why_it_cannot_run(result.code, asked.target) or result
        return reason or self._what_differs(asked)

    def _what_differs(self, asked: Asked) -> str:
        from cudalink.cache import notes

        wanted = notes.note_of(asked, [])
        family = self._values(lambda index: index.with_family(bytes.fromhex(wanted.family)))
        return notes.difference(wanted, filter(None, (notes.Note.from_json(value.note) for _, value in family)))

    def _why_it_cannot_run(self, code: bytes, kind: str) -> str | None:
        """Machine code runs on any driver of its major or newer. PTX needs a driver that knows its very release."""
        installed = driver.version()
        if installed is None:
            return None
        images = [image for unit in formats.read(code, kind).units for image in unit.images]
        needs = max((image.needs for image in images if image.needs), default=installed)
        is_linked_later = self._index is not None and any(self._index.with_key(key_of_input(code)))
        if needs[0] > installed[0] or (kind == "ptx" and needs > installed and not is_linked_later):
            return f"its code is from CUDA {dotted(needs)}, which this driver, for CUDA {dotted(installed)}, cannot run"
        return None
