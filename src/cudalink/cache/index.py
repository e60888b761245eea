"""The sizes and ages of a directory's entries, in SQLite, so that a write never has to list the directory.

The files are the truth, and the index is rebuilt from them when it is lost or damaged. Reads do not touch it: they
update the file's time, and an entry about to be evicted is first checked against that.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from cudalink.cache.disk import FileStreamProgramCache

_SCHEMA = (
    "CREATE TABLE entries (name TEXT PRIMARY KEY, size INTEGER NOT NULL, used INTEGER NOT NULL) WITHOUT ROWID",
    "CREATE INDEX by_use ON entries (used)",
    "CREATE TABLE total (size INTEGER, copy INTEGER, CHECK (size IS copy))",  # the copy shows damage
    "PRAGMA user_version = 1",
)
_BUSY_TIMEOUT = 20
_NOT_DAMAGE = tuple(f"SQLITE_{name}" for name in ("BUSY", "CANTOPEN", "FULL", "IOERR", "NOMEM", "PERM", "READONLY"))


def add(store: FileStreamProgramCache, name: str, size: int, temporary: str) -> None:
    """Make room for a finished file, then move it into place."""
    now = time.time_ns()
    os.utime(temporary, ns=(now, now))

    def record(db: sqlite3.Connection) -> None:
        _forget(db, name)
        if store._cap is not None:
            _evict(db, store, store._cap - size)
        db.execute("INSERT INTO entries VALUES (?, ?, ?)", (name, size, now))
        db.execute("UPDATE total SET size = size + :n, copy = copy + :n", {"n": size})
        # Committed before the move, so that a kill can leave a row with no file, but no file without a row.
        db.execute("COMMIT")
        os.replace(temporary, store._file(name))
        # Another writer may have evicted the row in between.
        if not db.execute("SELECT 1 FROM entries WHERE name = ?", (name,)).fetchone():
            _unlink(store._file(name))

    _transact(store, record)


def remove(store: FileStreamProgramCache, names: list[str]) -> None:
    def record(db: sqlite3.Connection) -> None:
        for name in names:
            _unlink(store._file(name))
            _forget(db, name)
        db.execute("COMMIT")

    if names:
        _transact(store, record)


def _unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _forget(db: sqlite3.Connection, name: str) -> None:
    if row := db.execute("SELECT size FROM entries WHERE name = ?", (name,)).fetchone():
        db.execute("DELETE FROM entries WHERE name = ?", (name,))
        db.execute("UPDATE total SET size = size - :n, copy = copy - :n", {"n": row[0]})


def _evict(db: sqlite3.Connection, store: FileStreamProgramCache, room: int) -> None:
    while db.execute("SELECT size FROM total").fetchone()[0] > room:
        oldest = db.execute("SELECT name, used FROM entries ORDER BY used LIMIT 1").fetchone()
        if oldest is None or not db.execute("SELECT 1 FROM entries WHERE name = ?", oldest[:1]).fetchone():
            raise sqlite3.DatabaseError("the index contradicts itself")
        name, used = oldest
        with contextlib.suppress(OSError):
            if (last_read := os.stat(store._file(name)).st_mtime_ns) > used:
                db.execute("UPDATE entries SET used = ? WHERE name = ?", (last_read, name))
                continue
            os.unlink(store._file(name))
        _forget(db, name)


def _transact(store: FileStreamProgramCache, change: Callable[[sqlite3.Connection], None]) -> None:
    path = os.path.join(store._root, "index.sqlite")
    for may_rebuild in (True, False):
        try:
            with contextlib.closing(sqlite3.connect(path, timeout=_BUSY_TIMEOUT, isolation_level=None)) as db:
                db.execute("PRAGMA synchronous = OFF")
                db.execute("BEGIN IMMEDIATE")
                if not db.execute("PRAGMA user_version").fetchone()[0]:
                    _build(db, store)
                return change(db)
        except sqlite3.Error as error:
            damaged = not getattr(error, "sqlite_errorname", "").startswith(_NOT_DAMAGE)
            if not (damaged and may_rebuild):
                raise OSError(f"{path}: {error}") from error
            _unlink(f"{path}-journal")
            _unlink(path)


def _build(db: sqlite3.Connection, store: FileStreamProgramCache) -> None:
    for statement in _SCHEMA:
        db.execute(statement)
    db.executemany("INSERT INTO entries VALUES (?, ?, ?)", store._stats())
    db.execute("INSERT INTO total SELECT coalesce(sum(size), 0), coalesce(sum(size), 0) FROM entries")
