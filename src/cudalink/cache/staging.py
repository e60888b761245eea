"""Half-written entries and lock files, in a folder of their own so that a killed process leaves them harmless."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Iterator

from cudalink.cache.layout import Layout

_ABANDONED_AFTER = 3600
# A dead process loses its lock at once. This limit is for one that is stopped.
_LONGEST_WAIT = 600


@contextlib.contextmanager
def written(layout: Layout, *parts: bytes) -> Iterator[str]:
    """A new file with these contents. It is removed on exit, unless it was moved."""
    sweep(layout.staging)
    path = os.path.join(layout.staging, f"{os.urandom(12).hex()}.part")
    try:
        with open(path, "xb", opener=lambda name, flags: os.open(name, flags, layout.file_mode)) as file:
            file.writelines(parts)
        yield path
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)


def sweep(folder: str) -> None:
    with contextlib.suppress(OSError), os.scandir(folder) as files:
        for file in files:
            with contextlib.suppress(OSError):
                if file.name.endswith((".part", ".lock")) and file.stat().st_mtime < time.time() - _ABANDONED_AFTER:
                    os.unlink(file.path)


@functools.cache
def locks_work(folder: str) -> bool:
    """Whether a lock that nobody holds can be taken. On some network file systems it cannot."""
    from filelock import FileLock

    path = os.path.join(folder, f"{os.urandom(12).hex()}.lock")
    try:
        with FileLock(path, timeout=0, mode=0o600):
            return True
    except (OSError, NotImplementedError):
        return False
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)


@contextlib.contextmanager
def locked(path: str, mode: int = 0o600) -> Iterator[None]:
    """Hold a lock that the system releases if the process dies. It only saves work, so failing to get it is fine."""
    from filelock import FileLock

    lock = FileLock(path, mode=mode)
    # filelock's Timeout is an OSError.
    with contextlib.suppress(OSError, NotImplementedError):
        lock.acquire(timeout=_LONGEST_WAIT, poll_interval=0.01)
    try:
        yield
    finally:
        if lock.is_locked:
            with contextlib.suppress(OSError):
                os.unlink(path)
            lock.release()
