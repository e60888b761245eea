"""Writing a bundle from others, of which the later ones win."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, NamedTuple

from cudalink.bundles import file as bundle_file
from cudalink.bundles.file import Row
from cudalink.bundles.value import Recorded, Value, key_of_input
from cudalink.errors import InputError
from cudalink.formats import blaming
from cudalink.includes.manifest import Manifest

_Open = Callable[[], contextlib.AbstractContextManager[IO[bytes]]]


class Stored(NamedTuple):
    """A row, and the file that has its value."""

    row: Row
    path: str
    open: _Open

    def packed(self) -> bytes:
        with blaming(f"'{self.path}'"), self.open() as file:
            return bundle_file.read_packed(file, self.row)

    def read(self) -> Recorded:
        with blaming(f"'{self.path}'"), self.open() as file:
            return Value.unpack(bundle_file.read_value(file, self.row)).read(self.row.key)


@contextlib.contextmanager
def rows_in(path: str) -> Iterator[list[Stored]]:
    """The file stays open, so it may be replaced meanwhile. An empty one has no rows."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(open(path, "rb"))
        except OSError as error:
            raise InputError(f"The bundle '{path}' cannot be read: {error.strerror}.") from None
        with blaming(f"'{path}'"):
            rows = bundle_file.read_index(file).rows() if os.path.getsize(path) else ()
        yield [Stored(row, path, lambda: contextlib.nullcontext(file)) for row in rows]


def rows_in_each(paths: Iterable[str]) -> Iterator[Stored]:
    """For more files than a process may have open."""
    for path in paths:
        with rows_in(path) as rows:
            yield from (stored._replace(open=_opener(path)) for stored in rows)


def _opener(path: str) -> _Open:
    return lambda: open(path, "rb")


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
            kept = [old for old in self._by_key.get(key, ()) if not any(self._replaces(new, old) for new in newer)]
            self._by_key[key] = kept + newer

    def _replaces(self, new: Stored, old: Stored) -> bool:
        """Builds stay side by side if a machine can tell which is its own: by their CUDA majors, or their headers."""
        if not (new.row.size and old.row.size):
            return new.row.family == old.row.family
        now, then = new.read(), old.read()
        if now.needs()[0] != then.needs()[0]:
            return False
        if Manifest.unpack(now.value.manifest).contradicts(Manifest.unpack(then.value.manifest)):
            return False
        if now.result.code != then.result.code:
            self._replaced.append(then)
        return True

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
