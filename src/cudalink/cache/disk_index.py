"""The index that lets a cache directory keep to its size cap: the size and the age of each entry, in SQLite.

With the index, a write into a full cache can evict the oldest entries without listing the directory. The files are
the truth, and the index is rebuilt from them when it is lost or damaged. Reads do not touch the index. They update the
file's modification time, and an entry that is about to be evicted is first checked against that time.
"""

import contextlib
import os
import pathlib
import sqlite3
import time
from collections.abc import Callable, Iterator

from cudalink.cache.disk import Layout
from cudalink.files import locks_work, retry_on_windows

_SCHEMA = (
    "CREATE TABLE entries (name TEXT PRIMARY KEY, size INTEGER NOT NULL, used INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE INDEX by_use ON entries (used)",
    # The total is stored twice, so that damage to it fails the check.
    "CREATE TABLE total (size INTEGER, copy INTEGER, CHECK (size IS copy))",
    "PRAGMA user_version = 1",
)
# A change takes milliseconds, so a longer wait means that the lock is broken or its holder is stopped.
_BUSY_SECONDS = 5
# The indexes whose lock this process has waited for in vain.
_stuck_databases: set[str] = set()
# After these errors the index may be sound, so it is not rebuilt.
_NOT_DAMAGE = tuple(f"SQLITE_{name}" for name in ("BUSY", "CANTOPEN", "FULL", "IOERR", "NOMEM", "PERM", "READONLY"))


class EvictionIndex:
    """Adds and removes the entries of a directory. `cap` is the most bytes that their values may take together."""

    def __init__(self, layout: Layout, cap: int | None) -> None:
        self._layout = layout
        self._cap = cap

    def add(self, name: str, size: int, write: Callable[[], None]) -> None:
        """Evict old entries until `size` more bytes fit, and then call `write` to put the new file in place."""
        now = time.time_ns()
        path = self._layout.file(name)

        def record(db: sqlite3.Connection) -> None:
            _forget(db, name)
            if self._cap is not None:
                self._evict(db, self._cap - size)
            db.execute("INSERT INTO entries VALUES (?, ?, ?)", (name, size, now))
            db.execute("UPDATE total SET size = size + :n, copy = copy + :n", {"n": size})
            # The row is committed first, so a kill can leave a row with no file, but no file without a row.
            db.execute("COMMIT")
            with _unless_in_use(path):
                write()
            # The file system's own clock is too coarse to put entries in order.
            with contextlib.suppress(OSError):
                os.utime(path, ns=(now, now))
            # Another writer may have evicted the row in between.
            if not _has_row(db, name):
                _unlink(path)

        self._transact(record)

    def remove(self, names: list[str]) -> None:
        """Remove these entries: their files and their rows."""

        def record(db: sqlite3.Connection) -> None:
            for name in names:
                _unlink(self._layout.file(name))
                _forget(db, name)
            db.execute("COMMIT")

        if names:
            self._transact(record)

    def _evict(self, db: sqlite3.Connection, most_bytes: int) -> None:
        """Remove the least recently used entries until the rest take at most `most_bytes`."""
        while db.execute("SELECT size FROM total").fetchone()[0] > most_bytes:
            oldest = db.execute("SELECT name, used FROM entries ORDER BY used LIMIT 1").fetchone()
            if oldest is None or not _has_row(db, oldest[0]):
                raise sqlite3.DatabaseError("the index contradicts itself")
            name, used = oldest
            with contextlib.suppress(OSError):
                last_read = os.stat(self._layout.file(name)).st_mtime_ns
                if last_read > used:
                    db.execute("UPDATE entries SET used = ? WHERE name = ?", (last_read, name))
                    continue
                os.unlink(self._layout.file(name))
            _forget(db, name)

    def _transact(self, change: Callable[[sqlite3.Connection], None], *, may_rebuild: bool = True) -> None:
        """Call `change` in a transaction, which `change` has to commit. Raises OSError if SQLite fails.

        A damaged index is removed, and the change is tried once more on a rebuilt index.
        """
        path = self._layout.database
        try:
            with contextlib.closing(self._connect()) as db:
                db.execute("PRAGMA synchronous = OFF")
                db.execute("BEGIN IMMEDIATE")
                if not db.execute("PRAGMA user_version").fetchone()[0]:
                    self._create_tables(db)
                change(db)
            _stuck_databases.discard(path)
        except sqlite3.Error as error:
            name = getattr(error, "sqlite_errorname", "")
            if name.startswith("SQLITE_BUSY"):
                _stuck_databases.add(path)
            is_damaged = not name.startswith(_NOT_DAMAGE)
            if not (is_damaged and may_rebuild):
                raise OSError(f"{path}: {error}") from error
            _unlink(f"{path}-journal")
            _unlink(path)
            self._transact(change, may_rebuild=False)

    def _connect(self) -> sqlite3.Connection:
        """Open the index.

        Where the file system has no locks, it is opened without them. Writers that meet may then damage it, after which
        it is rebuilt.
        """
        path = self._layout.database
        self._layout.make_folder(self._layout.staging)
        if self._layout.shared and not os.path.exists(path):
            # SQLite would make it writable by its owner alone.
            os.close(os.open(path, os.O_CREAT, self._layout.file_mode))
        address = pathlib.Path(path).as_uri()
        if not locks_work(self._layout.staging):
            address += "?nolock=1"
        # A process waits for a stuck index once. After that it tries without waiting.
        seconds = 0 if path in _stuck_databases else _BUSY_SECONDS
        return sqlite3.connect(address, uri=True, timeout=seconds, isolation_level=None)

    def _create_tables(self, db: sqlite3.Connection) -> None:
        """Fill a new index from the files that are in the directory."""
        for statement in _SCHEMA:
            db.execute(statement)
        db.executemany("INSERT INTO entries VALUES (?, ?, ?)", self._layout.statuses())
        db.execute("INSERT INTO total SELECT coalesce(sum(size), 0), coalesce(sum(size), 0) FROM entries")


def _unlink(path: str) -> None:
    """Remove a file, unless it is gone already or Windows keeps it because it is open."""
    with contextlib.suppress(FileNotFoundError), _unless_in_use(path):
        retry_on_windows(os.unlink, path)


@contextlib.contextmanager
def _unless_in_use(path: str) -> Iterator[None]:
    """Ignore the error that Windows gives for replacing or removing a file that somebody has open."""
    try:
        yield
    except PermissionError:
        if os.name != "nt" or not os.path.exists(path):
            raise


def _has_row(db: sqlite3.Connection, name: str) -> bool:
    return db.execute("SELECT 1 FROM entries WHERE name = ?", (name,)).fetchone() is not None


def _forget(db: sqlite3.Connection, name: str) -> None:
    """Remove an entry's row, if it has a row, and take its size off the total."""
    if row := db.execute("SELECT size FROM entries WHERE name = ?", (name,)).fetchone():
        db.execute("DELETE FROM entries WHERE name = ?", (name,))
        db.execute("UPDATE total SET size = size - :n, copy = copy - :n", {"n": row[0]})
