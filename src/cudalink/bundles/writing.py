"""Writing a bundle's file, by merging the rows of spools and of other bundles.

`Merger` decides which rows are kept: a newer build replaces an older build of the same request. `BundleWriter` then
replaces the file atomically. It holds the lock file "BUNDLE.lock" meanwhile, so that recordings which end at the same
time lose nothing, and it writes the new file in a hidden *staging folder* beside the bundle. If a writer is killed, the
old bundle is untouched, and the next writer removes the staging folder and the lock file.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from cudalink.bundles import file as bundle_file
from cudalink.bundles.file import RecordedBuild, Row, key_of_input, read_recorded
from cudalink.cpp.manifest import Manifest
from cudalink.errors import InputError
from cudalink.files import TemporaryFolder, locked, replacing
from cudalink.formats import blaming
from cudalink.options.table import read_string


class BundleWriter:
    """Replaces the bundle at `path`. With `fresh`, the builds that the bundle already holds are dropped.

    Making a writer raises InputError if the bundle could not be written, so that a long recording does not start in
    vain.
    """

    def __init__(self, path: str | os.PathLike[str], *, fresh: bool) -> None:
        given = read_string("path", path)
        self.path = os.path.realpath(os.path.expanduser(given))
        self.is_fresh = fresh
        self._folder = os.path.dirname(self.path)
        self._lock = f"{self.path}.lock"
        # A path that ends in a slash names a folder, even if that folder does not exist yet.
        is_a_file = os.path.isfile(self.path) if os.path.exists(self.path) else bool(os.path.basename(given))
        if not is_a_file or not os.path.isdir(self._folder):
            raise InputError(f"The bundle '{self.path}' must be a regular file in a folder that exists.")
        # A file that is not a bundle must never be replaced, and a damaged bundle cannot be added to.
        if os.path.exists(self.path):
            _require_bundle(self.path)
        next(self._kept_rows(), None)
        # Making a staging folder shows that the bundle can be written, and removes those of killed writers.
        with self._reporting_write_errors():
            TemporaryFolder("staging", self._folder).remove()
        # A killed writer also leaves its lock file. Taking and releasing the lock removes that, unless it is in use.
        if os.path.exists(self._lock):
            with locked(self._lock, wait=0):
                pass

    def write(self, recordings: Sequence[Iterable[RowInFile]]) -> Merger:
        """Merge the recordings, given with the newest last, into the bundle. Return the Merger that did it."""
        merger = Merger()
        with self._reporting_write_errors(), locked(self._lock), contextlib.ExitStack() as stack:
            staging = TemporaryFolder("staging", self._folder)
            stack.callback(staging.remove)
            for rows in (self._kept_rows(), *recordings):
                merger.add(rows)
            with replacing(self.path, staging=staging.path) as out:
                merger.write(out)
        return merger

    def _kept_rows(self) -> Iterator[RowInFile]:
        """Yield the rows that the bundle has now, unless they are to be dropped."""
        if os.path.exists(self.path) and not self.is_fresh:
            yield from rows_in(self.path)

    @contextlib.contextmanager
    def _reporting_write_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"The bundle '{self.path}' cannot be written: {error.strerror}.") from None


class Merger:
    """Collects the rows of several recordings, oldest first, and keeps those that no later recording replaces."""

    def __init__(self) -> None:
        self._by_key: dict[bytes, list[RowInFile]] = {}
        # The builds that were replaced by a build with different code.
        self._replaced: list[RecordedBuild] = []

    def add(self, rows: Iterable[RowInFile]) -> None:
        """Add the rows of one recording or bundle. They replace the rows of the same builds that were added before."""
        added: dict[bytes, list[RowInFile]] = {}
        for stored in rows:
            added.setdefault(stored.row.key, []).append(stored)
        for key, newer in added.items():
            self._by_key[key] = [*self._rows_to_keep(self._by_key.get(key, []), newer), *newer]

    def _rows_to_keep(self, older: list[RowInFile], newer: list[RowInFile]) -> Iterator[RowInFile]:
        """Yield the `older` rows of one key that none of the `newer` rows replaces.

        Two builds of one key stay side by side if every machine can detect which is meant for it, because they differ
        in their CUDA major or in the contents of a header.
        """
        audience_of = functools.cache(_audience_of)
        variants = {new.row.variant: new for new in newer}
        families = {new.row.family for new in newer}
        for old in older:
            # A marker is replaced by a newer marker of the same CUDA major, which a marker keeps in `family`.
            # All winners have the same `family`, so a newer winner always replaces an older winner.
            if not old.row.is_build:
                if old.row.family not in families:
                    yield old
                continue
            rivals = (new for new in newer if audience_of(new).overlaps(audience_of(old)))
            new = variants.get(old.row.variant) or next(rivals, None)
            if new is None:
                yield old
                continue
            replaced = old.read()
            if replaced.result.code != new.read().result.code:
                self._replaced.append(replaced)

    def lost_inputs(self) -> list[str]:
        """Return the names of the builds that a recorded link takes, and that were replaced by different code.

        A link is found by the bytes of its inputs, so such a link will no longer be found.
        """
        lost = (recorded for recorded in self._replaced if key_of_input(recorded.result.code) in self._by_key)
        return sorted({name for recorded in lost for name in recorded.note.names})

    def write(self, out: IO[bytes]) -> None:
        """Write the rows that were kept as a bundle. They are sorted, so the same builds always give the same file."""
        in_order: Sequence[RowInFile] = sorted(
            (stored for of_key in self._by_key.values() for stored in of_key), key=lambda stored: stored.row[:3]
        )
        out.write(bundle_file.head_for([stored.row for stored in in_order]))
        out.writelines(stored.packed() for stored in in_order)


class RowInFile(NamedTuple):
    """A row whose value has not been read yet. No file stays open, because a spool has a file for each row.

    Attributes:
        row: The row.
        path: The bundle or the spooled file that holds the row's value.
    """

    row: Row
    path: str

    def packed(self) -> bytes:
        """Read the value, still compressed."""
        with _opened(self.path) as file:
            return bundle_file.read_packed(file, self.row)

    def value(self) -> bytes:
        """Read the value."""
        with _opened(self.path) as file:
            return bundle_file.read_value(file, self.row)

    def read(self) -> RecordedBuild:
        """Read the build. The row must be that of a build."""
        with _opened(self.path) as file:
            return read_recorded(file, self.row)


def rows_in(*paths: str) -> Iterator[RowInFile]:
    """Yield the rows of each of these bundle files. An empty file counts as a bundle with no rows."""
    for path in paths:
        with _opened(path) as file:
            rows = bundle_file.read_index(file).rows() if os.path.getsize(path) else ()
        yield from (RowInFile(row, path) for row in rows)


class _Audience(NamedTuple):
    """The machines that a build is meant for, among the builds with the same key.

    Attributes:
        major: The CUDA major of the code.
        headers: The user's headers as they were when the build was recorded.
    """

    major: int
    headers: Manifest

    def overlaps(self, other: _Audience) -> bool:
        """Return whether one machine could be meant by both builds, and so could not choose between them."""
        return self.major == other.major and not self.headers.contradicts(other.headers)


def _audience_of(stored: RowInFile) -> _Audience:
    recorded = stored.read()
    return _Audience(recorded.needs()[0], Manifest.unpack(recorded.value.manifest))


@contextlib.contextmanager
def _opened(path: str) -> Iterator[IO[bytes]]:
    """Open a bundle for reading. If it is damaged or cannot be read, raise an InputError that names it."""
    try:
        with blaming(f"'{path}'"), open(path, "rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"The bundle '{path}' cannot be read: {error.strerror}.") from None


def _require_bundle(path: str) -> None:
    """Raise InputError for a file that never was a bundle. A damaged bundle passes, and so does an empty file."""
    with _opened(path) as file:
        if os.path.getsize(path):
            bundle_file.read_header(file)
