"""Bundle: recorded builds that answer with any toolchain, or with none."""

from __future__ import annotations

import contextlib
import hashlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import IO, TYPE_CHECKING, NamedTuple

from cudalink import bundles, formats
from cudalink.arch import dotted
from cudalink.backends.base import Job, Result
from cudalink.bundles import file as bundle_file
from cudalink.bundles.file import Index, Row
from cudalink.cache import entry, notes, older
from cudalink.cache.key import Asked
from cudalink.cache.roots import Roots
from cudalink.errors import InputTypeError, warn
from cudalink.formats.image import Damaged, images_of
from cudalink.formats.lists import unpack_list
from cudalink.formats.source import Source
from cudalink.includes.manifest import Manifest
from cudalink.toolchain import driver

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

_counter_lock = threading.Lock()


class Question(NamedTuple):
    """`job` is None for a fatbin. `as_in_0_2` is what that release recorded in its place, if that differs."""

    asked: Asked
    job: Job | None = None
    as_in_0_2: Asked | None = None


class Recorded(NamedTuple):
    """A result with its manifest, and the version of the entry that held it."""

    result: Result
    version: int

    def is_trusted(self, job: Job | None) -> bool:
        if job is None or self.version >= entry.TRUSTED_SINCE:
            return True
        return older.can_trust(self.version, job, self.result, self.result.manifest)


class Value(NamedTuple):
    """One build: its note as JSON, the packed manifest of the user's headers, and the result as a cache entry."""

    note: bytes
    manifest: bytes
    entry: bytes

    @staticmethod
    def unpack(data: bytes) -> Value:
        return Value(*unpack_list(data))

    def read(self, key: bytes, job: Job | None = None) -> Recorded:
        """With a job, its folders take the place of their roles."""
        found = entry.decode(key, self.entry)
        if found is None or found.result is None:
            raise Damaged("has an entry that this cudalink cannot read")
        result = found.result
        if job is not None and job.sources[0].kind == "c++":
            roots = Roots(job)
            manifest = roots.expand(Manifest.unpack(self.manifest))
            result = result._replace(log=roots.expand_log(result.log), manifest=manifest)
        return Recorded(result, found.version)


def key_of_input(code: bytes) -> bytes:
    """A row with this key, and no value, says that a recorded link takes this code."""
    return hashlib.sha256(b"cudalink input " + code.rstrip(b"\0")).digest()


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
        self._has_warned = False
        bundles.opened[repr(self)] = self

    def __repr__(self) -> str:
        return f"Bundle({str(self._file)!r})"

    def _open(self) -> IO[bytes]:
        return open(self._file, "rb") if isinstance(self._file, str) else self._file.open("rb")

    def _read_index(self, file: IO[bytes]) -> Index:
        self._index = bundle_file.read_index(file, self._index)
        return self._index

    def _values(self, pick: Callable[[Index], Iterator[Row]]) -> Iterator[tuple[Row, Value]]:
        """The file is opened anew each time, because it may have been replaced."""
        with self._open() as file:
            for row in pick(self._read_index(file)):
                if row.size:
                    yield row, Value.unpack(bundle_file.read_value(file, row))

    def _has_built(self, sources: Sequence[Source]) -> bool:
        """Whether it holds a build of these inputs, with whatever options."""
        with contextlib.suppress(OSError, Damaged), self._open() as file:
            return any(self._read_index(file).with_family(bytes.fromhex(notes.family_of(sources))))
        return False

    def _find(self, question: Question) -> Result | str:
        """The result, or why there is none."""
        found: Result | str
        try:
            found = self._search(question)
        except (OSError, Damaged) as error:
            found = f"it {error}" if isinstance(error, Damaged) else f"it cannot be read ({error})"
            if not self._has_warned:
                self._has_warned = True
                warn(f"{self!r} gives no answer: {found}.")
        with _counter_lock:
            self.hits += isinstance(found, Result)
            self.misses += isinstance(found, str)
        return found

    def _search(self, question: Question) -> Result | str:
        reason = None
        for recorded in self._candidates(question):
            result = recorded.result
            if result.manifest and (changed := result.manifest.first_change()):
                reason = reason or f"the header '{changed}' has changed, or has come or gone"
            elif bundles.active_spools() and not recorded.is_trusted(question.job):
                reason = reason or "an earlier release recorded it, and may have got it wrong"
            else:
                return self._why_it_cannot_run(result.code, question.asked.target) or result
        return reason or self._what_differs(question.asked)

    def _candidates(self, question: Question) -> Iterator[Recorded]:
        """A recording by an earlier release can stand beside the one that replaced it, so the newest come first."""
        yield from sorted(self._recorded_as(question.asked, question.job), key=lambda recorded: -recorded.version)
        # A new recording takes nothing that 0.2.0 built for another request.
        if question.as_in_0_2 is not None and not bundles.active_spools():
            yield from (
                old for old in self._recorded_as(question.as_in_0_2, question.job) if old.version < entry.TRUSTED_SINCE
            )

    def _recorded_as(self, asked: Asked, job: Job | None) -> Iterator[Recorded]:
        key = asked.digest()
        return (value.read(key, job) for _, value in self._values(lambda index: index.with_key(key)))

    def _what_differs(self, asked: Asked) -> str:
        wanted = notes.note_of(asked, [])
        family = self._values(lambda index: index.with_family(bytes.fromhex(wanted.family)))
        return notes.difference(wanted, filter(None, (notes.Note.from_json(value.note) for _, value in family)))

    def _why_it_cannot_run(self, code: bytes, kind: str) -> str | None:
        """Machine code runs on any driver of its major or newer. PTX needs a driver that knows its very release."""
        installed = driver.version()
        if installed is None:
            return None
        images = images_of(formats.read(code, kind).units)
        needs = max((image.needs for image in images if image.needs), default=installed)
        is_linked_later = self._index is not None and any(self._index.with_key(key_of_input(code)))
        if needs[0] > installed[0] or (kind == "ptx" and needs > installed and not is_linked_later):
            return f"its code is from CUDA {dotted(needs)}, which this driver, for CUDA {dotted(installed)}, cannot run"
        return None
