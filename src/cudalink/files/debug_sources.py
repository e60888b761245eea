"""Files for debuggers and profilers to show, when a source exists only in memory.

Each is named by its content, so that a cached binary names the same file as a fresh one.
"""

import contextlib
import functools
import os

from cudalink.files.atomic import replacing
from cudalink.files.sweep import DAY, sweep
from cudalink.files.temporary import users_folder


def folder() -> str | None:
    """Where the files go, without creating it. None if there is no safe place."""
    try:
        return users_folder("sources", create=False)
    except OSError:
        return None


def write(path: str, text: bytes) -> None:
    """Make sure that the file is there, and mark it as used. A build does not need it, so a failure is ignored."""
    with contextlib.suppress(OSError):
        _sweep_once(users_folder("sources"))
        if os.path.isfile(path) and os.path.getsize(path) == len(text):
            os.utime(path)
            return
        with replacing(path, mode=0o600) as file:
            file.write(text)


@functools.cache
def _sweep_once(parent: str) -> None:
    sweep(parent, ".*", 7 * DAY)
