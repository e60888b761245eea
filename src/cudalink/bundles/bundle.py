"""Bundle: recorded builds that answer with any toolchain, or with none."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import IO, TYPE_CHECKING, TypeVar

from cudalink import bundles
from cudalink.bundles import file as bundle_file
from cudalink.bundles.file import Index
from cudalink.bundles.search import Search
from cudalink.cache import misses
from cudalink.errors import InputTypeError, warn
from cudalink.formats.image import Damaged
from cudalink.formats.source import Source

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

_Answer = TypeVar("_Answer")

_counter_lock = threading.Lock()


class Bundle(bundles.BundleBase):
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
        self._fault = ""
        bundles.opened[repr(self)] = self

    def __repr__(self) -> str:
        return f"Bundle({str(self._file)!r})"

    def _open(self) -> IO[bytes]:
        """The file is opened anew for each question, because it may have been replaced."""
        return open(self._file, "rb") if isinstance(self._file, str) else self._file.open("rb")

    def _read_index(self, file: IO[bytes]) -> Index:
        self._index = bundle_file.read_index(file, self._index)
        return self._index

    def _has_built(self, sources: Sequence[Source]) -> bool:
        """Whether it holds a build of these inputs, with whatever options."""
        with contextlib.suppress(OSError, Damaged), self._open() as file:
            return any(self._read_index(file).with_family(bytes.fromhex(misses.family_of(sources))))
        return False

    def _ask(self, work: Callable[[Search], _Answer]) -> _Answer | None:
        """What `work` finds. A fault of the file warns once, is kept in `_fault`, and never fails a build."""
        try:
            with self._open() as file:
                return work(Search(file, self._read_index(file)))
        except Damaged as damage:
            fault = f"it {damage}"
        except OSError as error:
            fault = f"it cannot be read ({error})"
        has_warned = bool(self._fault)
        self._fault = fault
        if not has_warned:
            warn(f"{self!r} gives no answer: {fault}.")
        return None

    def _count(self, *, hit: bool) -> None:
        with _counter_lock:
            self.hits += hit
            self.misses += not hit
