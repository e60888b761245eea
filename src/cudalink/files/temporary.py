"""Files and folders in the temporary directory. Importing `tempfile` is slow, so a cache hit does without this."""

import contextlib
import functools
import os
import shutil
import stat
import tempfile
import weakref
from collections.abc import Iterator
from typing import Literal

from cudalink.files.atomic import remove
from cudalink.files.locks import locked
from cudalink.files.sweep import DAY, OWNED, OWNERS_LOCK, sweep, user_id

_OURS = r"cudalink-(?:headers|pch|sass|spool|tile|worker)-[a-z0-9_]{8}"


class Folder:
    """A private folder, removed with this object or at exit. If its owner is killed, the next sweep removes it."""

    def __init__(self, purpose: Literal["pch", "sass", "spool", "tile", "worker"], parent: str | None = None) -> None:
        _sweep_once(parent or tempfile.gettempdir())
        self.path = tempfile.mkdtemp(prefix=f"cudalink-{purpose}-", dir=parent)
        held = contextlib.ExitStack()
        self.remove = weakref.finalize(self, _remove_folder, self.path, held, os.getpid())
        if held.enter_context(locked(os.path.join(self.path, OWNERS_LOCK), wait=0)):
            open(os.path.join(self.path, OWNED), "wb").close()


def _remove_folder(path: str, held: contextlib.ExitStack, owner: int) -> None:
    # A forked child inherits the object, but the folder stays its parent's.
    if os.getpid() == owner:
        held.close()
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def report_file() -> Iterator[str]:
    """The path of an empty file for one of NVRTC's reports on headers. It is removed on exit."""
    _sweep_once(tempfile.gettempdir())
    descriptor, path = tempfile.mkstemp(prefix="cudalink-headers-")
    os.close(descriptor)
    try:
        yield path
    finally:
        remove(path)


def users_folder(purpose: str, *, create: bool = True) -> str:
    """A private folder that has the same path in all of this user's processes. Raises OSError if another took it."""
    path = os.path.join(tempfile.gettempdir(), f"cudalink-{purpose}-{user_id()}")
    if create:
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
    with contextlib.suppress(FileNotFoundError):
        status = os.lstat(path)
        if not stat.S_ISDIR(status.st_mode) or status.st_uid != user_id():
            raise PermissionError(f"{path} is not this user's folder")
    return path


@functools.cache
def _sweep_once(parent: str) -> None:
    sweep(parent, _OURS, DAY)
