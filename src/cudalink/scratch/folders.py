"""Files and folders in the temporary directory that belong to one process."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import shutil
import tempfile
import time
import weakref
from collections.abc import Iterator
from typing import Any, Literal

_OURS = re.compile(r"cudalink-(?:headers|pch|spool|tile|worker)-[a-z0-9_]{8}")
_LOCK, _LOCK_TAKEN = "owner.lock", "owned"
_ABANDONED_AFTER = 24 * 3600


def user_id() -> int:
    return os.getuid() if hasattr(os, "getuid") else 0


def lock_at(path: str) -> Any:
    """A lock that the system releases if its holder dies. By default it is not waited for."""
    from filelock import FileLock

    return FileLock(path, timeout=0, thread_local=False)


def _lock_of(folder: str) -> Any:
    return lock_at(os.path.join(folder, _LOCK))


class Folder:
    """A private folder, removed with this object or at exit.

    Its owner holds a lock in it, which the system releases if the owner is killed. That tells a sweep to remove it.
    """

    def __init__(self, purpose: Literal["pch", "spool", "tile", "worker"], parent: str | None = None) -> None:
        sweep_once(parent or tempfile.gettempdir())
        self.path = tempfile.mkdtemp(prefix=f"cudalink-{purpose}-", dir=parent)
        lock = _lock_of(self.path)
        self.remove = weakref.finalize(self, _remove, self.path, lock, os.getpid())
        with contextlib.suppress(OSError, NotImplementedError):
            lock.acquire()
            open(os.path.join(self.path, _LOCK_TAKEN), "wb").close()


def _remove(path: str, lock: Any, owner: int) -> None:
    # A forked child inherits the object, but the folder stays its parent's.
    if os.getpid() == owner:
        lock.release()
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def header_list() -> Iterator[str]:
    """The path of an empty file for NVRTC's list of headers. It is removed on exit."""
    sweep_once(tempfile.gettempdir())
    descriptor, path = tempfile.mkstemp(prefix="cudalink-headers-")
    os.close(descriptor)
    try:
        yield path
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)


@functools.cache
def sweep_once(parent: str) -> None:
    """Remove what this user's dead processes left in `parent`."""
    with contextlib.suppress(OSError), os.scandir(parent) as entries:
        for entry in entries:
            if _OURS.fullmatch(entry.name):
                with contextlib.suppress(OSError, NotImplementedError):
                    _remove_if_abandoned(entry)


def _remove_if_abandoned(entry: os.DirEntry[str]) -> None:
    status = entry.stat(follow_symlinks=False)
    if entry.is_symlink() or status.st_uid != user_id():
        return
    if os.path.exists(os.path.join(entry.path, _LOCK_TAKEN)):
        # While the owner lives this raises Timeout, which is an OSError.
        lock = _lock_of(entry.path)
        lock.acquire()
        lock.release()
    elif time.time() - status.st_mtime < _ABANDONED_AFTER:
        return
    if entry.is_dir():
        shutil.rmtree(entry.path, ignore_errors=True)
    else:
        os.unlink(entry.path)
