"""Replacing a bundle's file in one step, so that a failure, or a kill, leaves the old one and nothing else."""

import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from cudalink.bundles import file as bundle_file
from cudalink.bundles import janitor
from cudalink.bundles.file import Recorded, Row, key_of_input, read_recorded
from cudalink.cpp.manifest import Manifest
from cudalink.errors import InputError
from cudalink.files import locked, replacing
from cudalink.formats import blaming
from cudalink.options.table import string

# Writing a bundle from others, of which the later ones win.


class Stored(NamedTuple):
    """A row, and the file that has its value. No file stays open, because a recording has one for each row."""

    row: Row
    path: str

    def packed(self) -> bytes:
        with _opened(self.path) as file:
            return bundle_file.read_packed(file, self.row)

    def read(self) -> Recorded:
        with _opened(self.path) as file:
            return read_recorded(file, self.row)


class _Circumstances(NamedTuple):
    """What tells a machine which of the builds under one key is its own."""

    major: int
    headers: Manifest

    def could_be(self, other: "_Circumstances") -> bool:
        return self.major == other.major and not self.headers.contradicts(other.headers)


def _circumstances(stored: Stored) -> _Circumstances:
    recorded = stored.read()
    return _Circumstances(recorded.needs()[0], Manifest.unpack(recorded.value.manifest))


@contextlib.contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    try:
        with blaming(f"'{path}'"), open(path, "rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"The bundle '{path}' cannot be read: {error.strerror}.") from None


def rows_in(*paths: str) -> Iterator[Stored]:
    """An empty file has no rows."""
    for path in paths:
        with _opened(path) as file:
            rows = bundle_file.read_index(file).rows() if os.path.getsize(path) else ()
        yield from (Stored(row, path) for row in rows)


def require_bundle(path: str) -> None:
    """Refuse a file that never was a bundle. A damaged one passes, as does an empty file."""
    with _opened(path) as file:
        if os.path.getsize(path):
            bundle_file.read_header(file)


class Merger:
    def __init__(self) -> None:
        self._by_key: dict[bytes, list[Stored]] = {}
        self._replaced: list[Recorded] = []

    def add(self, rows: Iterable[Stored]) -> None:
        """The rows of one recording, which replace those of the same builds in earlier ones."""
        added: dict[bytes, list[Stored]] = {}
        for stored in rows:
            added.setdefault(stored.row.key, []).append(stored)
        for key, newer in added.items():
            self._by_key[key] = [*self._outlasting(self._by_key.get(key, []), newer), *newer]

    def _outlasting(self, older: list[Stored], newer: list[Stored]) -> Iterator[Stored]:
        """Builds stay side by side if a machine can tell which is its own: by their CUDA majors, or their headers."""
        circumstances = functools.cache(_circumstances)
        variants = {new.row.variant: new for new in newer}
        families = {new.row.family for new in newer}
        for old in older:
            if not old.row.size:
                if old.row.family not in families:
                    yield old
                continue
            rivals = (new for new in newer if circumstances(new).could_be(circumstances(old)))
            new = variants.get(old.row.variant) or next(rivals, None)
            if new is None:
                yield old
                continue
            replaced = old.read()
            if replaced.result.code != new.read().result.code:
                self._replaced.append(replaced)

    def lost_inputs(self) -> list[str]:
        """The names of the replaced builds that a recorded link takes. Nothing leads to that link any more."""
        lost = (recorded for recorded in self._replaced if key_of_input(recorded.result.code) in self._by_key)
        return sorted({name for recorded in lost for name in recorded.note.names})

    def write(self, out: IO[bytes]) -> None:
        in_order: Sequence[Stored] = sorted(
            (stored for of_key in self._by_key.values() for stored in of_key), key=lambda stored: stored.row[:3]
        )
        out.write(bundle_file.head_for([stored.row for stored in in_order]))
        out.writelines(stored.packed() for stored in in_order)


# Replacing a bundle's file in one step, so that a failure, or a kill, leaves the old one and nothing else.


class BundleWriter:
    """What would keep the bundle from being written is found at once, before any work is done.

    With `fresh`, what the bundle holds is dropped.
    """

    def __init__(self, path: str | os.PathLike[str], *, fresh: bool) -> None:
        given = string("path", path)
        self.path = os.path.realpath(os.path.expanduser(given))
        self.is_fresh = fresh
        folder = os.path.dirname(self.path)
        self._lock = f"{self.path}.lock"
        self._staging = os.path.join(folder, f".cudalink-{os.urandom(8).hex()}")
        is_a_file = os.path.isfile(self.path) if os.path.exists(self.path) else bool(os.path.basename(given))
        if not is_a_file or not os.path.isdir(folder):
            raise InputError(f"The bundle '{self.path}' must be a regular file in a folder that exists.")
        # What is not a bundle must not be replaced, and what is damaged cannot be added to.
        if os.path.exists(self.path):
            require_bundle(self.path)
        next(self._kept_rows(), None)
        with self._blaming():
            tempfile.TemporaryFile(dir=folder).close()

    def _kept_rows(self) -> Iterator[Stored]:
        if os.path.exists(self.path) and not self.is_fresh:
            yield from rows_in(self.path)

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"The bundle '{self.path}' cannot be written: {error.strerror}.") from None

    def guarded(self, *folders: str) -> contextlib.AbstractContextManager[None]:
        """Within this, the death of the process leaves neither these folders nor anything beside the bundle."""
        return janitor.watching([*folders, self._staging], self._lock)

    def write(self, recordings: Sequence[Iterable[Stored]]) -> Merger:
        """Add the recordings, with the newest last."""
        merger = Merger()
        with self._blaming(), locked(self._lock), contextlib.ExitStack() as stack:
            os.mkdir(self._staging)
            stack.callback(shutil.rmtree, self._staging, ignore_errors=True)
            for rows in (self._kept_rows(), *recordings):
                merger.add(rows)
            with replacing(self.path, staging=self._staging) as out:
                merger.write(out)
        return merger
