"""Replacing a bundle's file in one step, so that a failure, or a kill, leaves the old one and nothing else."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence

from cudalink.bundles.merging import Merger, Stored, require_bundle, rows_in
from cudalink.errors import InputError
from cudalink.files import janitor
from cudalink.files.atomic import replacing
from cudalink.files.locks import locked
from cudalink.options.values import string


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
