"""Removing what killed processes left behind, and what has not been used for long."""

import contextlib
import os
import re
import time

from cudalink.files.locks import locked

HOUR = 3600
DAY = 24 * HOUR
# A folder whose owner holds this lock also has this mark, which is made once the lock is held.
OWNERS_LOCK, OWNED = "owner.lock", "owned"


def user_id() -> int:
    return os.getuid() if hasattr(os, "getuid") else 0


def sweep(folder: str, names: str, older_than: float) -> None:
    """Remove this user's entries whose names match a pattern, if they are old or have outlived their owner."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if re.fullmatch(names, entry.name) and _is_abandoned(entry, older_than):
                    _remove(entry)


def _is_abandoned(entry: os.DirEntry[str], older_than: float) -> bool:
    status = entry.stat(follow_symlinks=False)
    if entry.is_symlink() or status.st_uid != user_id():
        return False
    if not os.path.exists(os.path.join(entry.path, OWNED)):
        return time.time() - status.st_mtime > older_than
    with locked(os.path.join(entry.path, OWNERS_LOCK), wait=0) as is_free:
        return is_free


def _remove(entry: os.DirEntry[str]) -> None:
    if not entry.is_dir():
        return os.unlink(entry.path)
    import shutil

    return shutil.rmtree(entry.path)
