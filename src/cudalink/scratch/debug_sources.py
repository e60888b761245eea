"""Files for debuggers and profilers to show, when a source exists only in memory.

Each is named by its content, so that a cached binary names the same file as a fresh one.
"""

from __future__ import annotations

import contextlib
import functools
import os
import stat
import tempfile
import time

from cudalink.scratch.folders import user_id

_KEPT_FOR = 7 * 24 * 3600


def folder() -> str | None:
    """Where the files go, without creating it. None if there is no safe place."""
    try:
        path = os.path.join(tempfile.gettempdir(), f"cudalink-sources-{user_id()}")
        if os.path.lexists(path) and not _is_ours(path):
            return None
    except OSError:
        return None
    return path


def _is_ours(path: str) -> bool:
    status = os.lstat(path)
    return stat.S_ISDIR(status.st_mode) and status.st_uid == user_id()


def write(path: str, text: bytes) -> None:
    """Make sure that the file is there, and mark it as used. A build does not need it, so a failure is ignored."""
    parent = os.path.dirname(path)
    with contextlib.suppress(OSError):
        os.makedirs(parent, 0o700, exist_ok=True)
        if not _is_ours(parent):
            return
        _sweep_once(parent)
        if os.path.isfile(path) and os.path.getsize(path) == len(text):
            os.utime(path)
            return
        with tempfile.NamedTemporaryFile(dir=parent, delete=False) as file:
            file.write(text)
        os.replace(file.name, path)


@functools.cache
def _sweep_once(parent: str) -> None:
    with os.scandir(parent) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if time.time() - entry.stat().st_mtime > _KEPT_FOR:
                    os.unlink(entry.path)
