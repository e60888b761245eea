"""Replacing a bundle's file in one step, so that a failure, or a kill, leaves the old one and nothing else."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence

from cudalink.bundles.merging import Merger, Stored, rows_in
from cudalink.errors import InputError
from cudalink.files import janitor
from cudalink.files.atomic import replacing
from cudalink.files.locks import locked
from cudalink.options.values import string


class Target:
    """The bundle to write. What would keep it from being written is found at once, before any work is done.

    With `fresh`, what it holds is dropped.
    """

    def __init__(self, path: str | os.PathLike[str], *, fresh: bool) -> None:
        self.path = os.path.realpath(os.path.expanduser(string("path", path)))
        self.is_fresh = fresh
        folder = os.path.dirname(self.path)
        self._lock = f"{self.path}.lock"
        self._staging = os.path.join(folder, f".cudalink-{os.urandom(8).hex()}")
        if (os.path.exists(self.path) and not os.path.isfile(self.path)) or not os.path.isdir(folder):
            raise InputError(f"The bundle '{self.path}' must be a regular file in a folder that exists.")
        # A file that is not a bundle is refused, so that it is not replaced.
        with self._rows():
            pass
        with self._blaming():
            tempfile.TemporaryFile(dir=folder).close()

    def _rows(self) -> contextlib.AbstractContextManager[list[Stored]]:
        return rows_in(self.path) if os.path.exists(self.path) else contextlib.nullcontext([])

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
            out = stack.enter_context(replacing(self.path, staging=self._staging))
            # Windows replaces no file that is open, so this one is entered last, and closed first.
            if not self.is_fresh:
                merger.add(stack.enter_context(self._rows()))
            for rows in recordings:
                merger.add(rows)
            merger.write(out)
        return merger
