"""Locks between processes. The system releases one whose holder dies."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

from cudalink.files.atomic import remove

if TYPE_CHECKING:
    from filelock import BaseFileLock

# A dead process loses its lock at once. This limit is for one that is stopped.
LONGEST_WAIT = 600.0


@contextlib.contextmanager
def locked(path: str, *, wait: float = LONGEST_WAIT, mode: int = 0o600) -> Iterator[bool]:
    """Yields whether the lock is held, after at most `wait` seconds. Its file is removed at the end."""
    lock = None
    if not wait or locks_work(os.path.dirname(path)):
        lock = _acquire(path, wait, mode)
    holder = os.getpid()
    try:
        yield lock is not None
    finally:
        # A forked child shares the lock, which stays its parent's.
        if lock is not None and os.getpid() == holder:
            remove(path)
            lock.release()


@functools.cache
def locks_work(folder: str) -> bool:
    """Whether a lock that nobody holds can be taken. On some network file systems it cannot."""
    path = os.path.join(folder, f"{os.urandom(12).hex()}.lock")
    with locked(path, wait=0) as is_held:
        remove(path)
        return is_held


def _acquire(path: str, wait: float, mode: int) -> "BaseFileLock | None":
    from filelock import FileLock

    # Where the system has no locks, filelock would fall back to a marker file, which a killed process leaves behind.
    lock = FileLock(path, mode=mode, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout=wait, poll_interval=0.01)
    # filelock's Timeout is an OSError.
    except (OSError, NotImplementedError):
        return None
    return lock
