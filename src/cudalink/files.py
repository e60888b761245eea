"""The one atomic write, the one lock and the one sweep, and the temporary files that rest on them."""

import contextlib
import functools
import os
import re
import shutil
import stat
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Literal

from cudalink.errors import InputError, MissingFile

if TYPE_CHECKING:
    from filelock import BaseFileLock


# Replacing a file in one step, so that a failure leaves the old one.

UNFINISHED = ".part"
_PAUSES = (0.002, 0.01, 0.03, 0.1, 0.2) if os.name == "nt" else ()


def retry_on_windows(change: Callable[..., None], *paths: str) -> None:
    """Windows lets nobody replace or remove a file that is open, and most are open only for a moment."""
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            return change(*paths)
        time.sleep(pause)
    return change(*paths)


def remove(path: str) -> None:
    """Remove a file, if it is there and can be removed."""
    with contextlib.suppress(OSError):
        os.unlink(path)


@contextlib.contextmanager
def replacing(path: str, *, mode: int = 0o666, staging: str | None = None) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path` if the block ends well. It starts beside that, or in `staging`."""
    unfinished = os.path.join(staging or os.path.dirname(path), f".cudalink-{os.urandom(8).hex()}{UNFINISHED}")
    try:
        with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        retry_on_windows(os.replace, unfinished, path)
    finally:
        remove(unfinished)


# Locks between processes. The system releases one whose holder dies.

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


# Removing what killed processes left behind, and what has not been used for long.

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


# Files and folders in the temporary directory. Importing `tempfile` is slow, so a cache hit does without this.

_OURS = r"cudalink-(?:headers|pch|sass|spool|tile|worker)-[a-z0-9_]{8}"


class TemporaryFolder:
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


# Files for debuggers and profilers to show, when a source exists only in memory.
#
# Each is named by its content, so that a cached binary names the same file as a fresh one.


def debug_source_folder() -> str | None:
    """Where the files go, without creating it. None if there is no safe place."""
    try:
        return users_folder("sources", create=False)
    except OSError:
        return None


def write_debug_source(path: str, text: bytes) -> None:
    """Make sure that the file is there, and mark it as used. A build does not need it, so a failure is ignored."""
    with contextlib.suppress(OSError):
        _sweep_debug_sources_once(users_folder("sources"))
        if os.path.isfile(path) and os.path.getsize(path) == len(text):
            os.utime(path)
            return
        with replacing(path, mode=0o600) as file:
            file.write(text)


@functools.cache
def _sweep_debug_sources_once(parent: str) -> None:
    sweep(parent, ".*", 7 * DAY)


# Reading users' files, within the size limits.

SOURCE_LIMIT = 256 << 20
BINARY_LIMIT = 2 << 30
LIMITS_IN_WORDS = {SOURCE_LIMIT: "256 MiB for source text", BINARY_LIMIT: "2 GiB for a binary input"}
_LOOKS_LIKE_CODE = "A str is taken as a path, and this one looks like code. Pass code as bytes."


def check_size(size: int, limit: int, label: str) -> None:
    if size > limit:
        allowed = LIMITS_IN_WORDS[limit]
        raise InputError(f"{label} has {size} bytes, over the limit of {allowed}. Split it into smaller parts.")


def read_file(path: str, limit: int, *, head: int = -1) -> bytes:
    """Read a file, or its first `head` bytes. The limit is checked before anything is read."""
    if "\0" in path:
        raise InputError(_LOOKS_LIKE_CODE)
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"'{path}' is not a regular file.")
        check_size(status.st_size, limit, f"'{path}'")
        with open(path, "rb") as file:
            return file.read(head)
    except (OSError, UnicodeError) as cause:
        if "\n" in path:
            raise InputError(_LOOKS_LIKE_CODE) from None
        error_class = MissingFile if isinstance(cause, FileNotFoundError) else InputError
        raise error_class(f"'{path}' cannot be read: {getattr(cause, 'strerror', cause)}.") from None


def read_or_empty(path: str) -> bytes:
    """The contents of a file that may be gone, or that a build can do without."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
