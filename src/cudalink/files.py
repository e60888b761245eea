"""File operations that stay correct when several processes share a folder, or when a process is killed.

The rest of cudalink uses these functions, so that each of these jobs is done in one way:

- Atomic writes: `replacing` swaps a complete new file for the old file, so a reader never sees half a file.
- Locks between processes: `locked`.
- Sweeps: `sweep` removes the files that a killed process had no chance to remove.
- Temporary files and folders, which a later sweep finds by their names: `TemporaryFolder` and `report_file`.
- Debug sources: `write_debug_source`.
- Reading users' files within the size limits: `read_file`.

A warm cache hit imports this module. So `tempfile`, `shutil`, `weakref` and `filelock`, which are slow to import and
which a hit does not need, are imported inside the functions that use them.
"""

import contextlib
import functools
import hashlib
import os
import re
import stat
import time
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Literal

from cudalink.errors import InputError, MissingFile

if TYPE_CHECKING:
    from filelock import BaseFileLock


# Atomic writes.

# The suffix of a file that `replacing` is still writing.
UNFINISHED = ".part"
# The seconds that `retry_on_windows` waits between its tries.
_PAUSES = (0.002, 0.01, 0.03, 0.1, 0.2) if os.name == "nt" else ()


def retry_on_windows(change: Callable[..., None], *paths: str) -> None:
    """Call `change(*paths)`, and on Windows retry for a third of a second if it raises PermissionError.

    Windows lets nobody replace or remove a file that is open, and most files are open only for a moment.
    """
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            return change(*paths)
        time.sleep(pause)
    return change(*paths)


def remove(path: str) -> None:
    """Remove a file. Do nothing if the file is missing or cannot be removed."""
    with contextlib.suppress(OSError):
        os.unlink(path)


@contextlib.contextmanager
def replacing(path: str, *, mode: int = 0o666, staging: str | None = None) -> Iterator[IO[bytes]]:
    """Yield a new file to write, and atomically rename it to `path` when the block ends.

    If the block raises, the new file is removed and `path` stays as it was. While it is being written, the new file
    lies beside `path`, or in the folder `staging`, which must be on the same file system. `mode` gives its permissions,
    before the umask.
    """
    unfinished = os.path.join(staging or os.path.dirname(path), f".cudalink-{os.urandom(8).hex()}{UNFINISHED}")
    try:
        with open(unfinished, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
        retry_on_windows(os.replace, unfinished, path)
    finally:
        remove(unfinished)


# Locks between processes.

# The seconds to wait for a lock. The system releases the lock of a dead process at once, so this limit only matters
# when the holder is suspended or stuck.
LONGEST_WAIT = 600.0


@contextlib.contextmanager
def locked(path: str, *, wait: float = LONGEST_WAIT, mode: int = 0o600) -> Iterator[bool]:
    """Try to hold the lock file at `path` while the block runs, and yield whether the lock is held.

    The block runs without the lock if another holder keeps it for more than `wait` seconds, or if the file system has
    no working locks. The holder removes the lock file when the block ends.
    """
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
    """Return whether a free lock can be taken in `folder`. On some network file systems it cannot."""
    path = os.path.join(folder, f"{os.urandom(12).hex()}.lock")
    with locked(path, wait=0) as is_held:
        remove(path)
        return is_held


def _acquire(path: str, wait: float, mode: int) -> "BaseFileLock | None":
    """Take the lock at `path` and return it, or return None if it cannot be taken within `wait` seconds."""
    from filelock import FileLock

    # Where the system has no locks, filelock would fall back to a marker file, which a killed process leaves behind.
    lock = FileLock(path, mode=mode, thread_local=False, fallback_to_soft=False)
    try:
        lock.acquire(timeout=wait, poll_interval=0.01)
    # filelock's Timeout is an OSError.
    except (OSError, NotImplementedError):
        return None
    return lock


# Sweeps, which remove what killed processes left behind, and what has not been used for a long time.

HOUR = 3600
DAY = 24 * HOUR
# The process that owns a temporary folder holds a lock file in the folder for as long as it lives. It creates the
# marker file only after it has the lock. So a folder that has the marker, and whose lock is free, has a dead owner.
_OWNERS_LOCK = "owner.lock"
_OWNED_MARKER = "owned"


def user_id() -> int:
    """Return the ID of the current user, or 0 on Windows, where every file reports 0 as its owner."""
    if hasattr(os, "getuid"):
        return os.getuid()
    return 0


def sweep(folder: str, names: str, older_than: float) -> None:
    """Remove the abandoned files and folders in `folder` whose names match the regular expression `names`.

    A `TemporaryFolder` is abandoned as soon as its owner is dead. Anything else is abandoned when it has not been
    modified for `older_than` seconds. Symbolic links and other users' files are never removed, and errors are ignored.
    """
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                if re.fullmatch(names, entry.name) and _is_abandoned(entry, older_than):
                    _remove_entry(entry)


def _is_abandoned(entry: os.DirEntry[str], older_than: float) -> bool:
    """Return whether `sweep` may remove this file or folder."""
    status = entry.stat(follow_symlinks=False)
    if entry.is_symlink() or status.st_uid != user_id():
        return False
    if not os.path.exists(os.path.join(entry.path, _OWNED_MARKER)):
        return time.time() - status.st_mtime > older_than
    with locked(os.path.join(entry.path, _OWNERS_LOCK), wait=0) as is_free:
        return is_free


def _remove_entry(entry: os.DirEntry[str]) -> None:
    import shutil

    if entry.is_dir():
        shutil.rmtree(entry.path)
    else:
        os.unlink(entry.path)


# Temporary files and folders.

_Purpose = Literal["pch", "sass", "spool", "staging", "tile", "worker"]
# This is what `tempfile` puts after a prefix.
_RANDOM_PART = "[a-z0-9_]{8}"
_TEMPORARY_NAMES = "cudalink-(?:headers|pch|sass|spool|tile|worker)-" + _RANDOM_PART


class TemporaryFolder:
    """A private folder that is removed when this object is garbage collected, or when the process exits.

    If the process is killed, the next process that needs a temporary file in the same place removes the folder.

    Attributes:
        path: The folder, which lies in `parent`, or else in the system's temporary directory.
        remove: Call this to remove the folder now. Further calls do nothing.
    """

    def __init__(self, purpose: _Purpose, parent: str | None = None) -> None:
        import tempfile
        import weakref

        parent = parent or tempfile.gettempdir()
        # A staging folder lies among the user's own files, so it is hidden, and nothing else there is swept.
        prefix = ".cudalink-staging-" if purpose == "staging" else f"cudalink-{purpose}-"
        if purpose != "staging":
            _sweep_temporary_files_once(parent)
        # Every recording removes the folders of killed recordings, even in a process that has swept before.
        if purpose in ("spool", "staging"):
            sweep(parent, re.escape(prefix) + _RANDOM_PART, DAY)
        self.path = tempfile.mkdtemp(prefix=prefix, dir=parent)
        held = contextlib.ExitStack()
        self.remove = weakref.finalize(self, _remove_folder, self.path, held, os.getpid())
        if held.enter_context(locked(os.path.join(self.path, _OWNERS_LOCK), wait=0)):
            open(os.path.join(self.path, _OWNED_MARKER), "wb").close()


def _remove_folder(path: str, held: contextlib.ExitStack, owner: int) -> None:
    """Release the owner's lock and remove a `TemporaryFolder`. `owner` is the ID of the process that made it."""
    import shutil

    # A forked child inherits the object, but the folder stays its parent's.
    if os.getpid() == owner:
        held.close()
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def report_file() -> Iterator[str]:
    """Yield the path of an empty temporary file for NVRTC to write a report on headers to, and remove it afterwards."""
    import tempfile

    _sweep_temporary_files_once(tempfile.gettempdir())
    descriptor, path = tempfile.mkstemp(prefix="cudalink-headers-")
    os.close(descriptor)
    try:
        yield path
    finally:
        remove(path)


def users_folder(purpose: str, *, create: bool = True) -> str:
    """Return a private folder in the temporary directory that has the same path in all of this user's processes.

    Raises OSError if the path is taken by something that is not this user's folder.
    """
    import tempfile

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
def _sweep_temporary_files_once(parent: str) -> None:
    sweep(parent, _TEMPORARY_NAMES, DAY)


# Debug sources: copies of sources that exist only in memory, for debuggers and profilers to show.
#
# Each copy is named after its content, so that a cached binary refers to the same file as a fresh binary does.


def debug_source_path(folder: str, text: bytes) -> str:
    """Return the file for a source in the `debug_source_folder`.

    It is named by its content, so that a cached binary names the same file as a new binary.
    """
    return os.path.join(folder, f"{hashlib.sha256(text).hexdigest()[:24]}.cu")


def is_debug_source(path: str) -> bool:
    """Return whether a path came from `debug_source_path`, for any user on any machine."""
    return "cudalink-sources" in path and re.search(r"cudalink-sources-\d+[/\\][0-9a-f]{24}\.cu$", path) is not None


def debug_source_folder() -> str | None:
    """Return the folder for debug sources without creating it, or None if there is no safe place for them."""
    try:
        return users_folder("sources", create=False)
    except OSError:
        return None


def write_debug_source(path: str, text: bytes) -> None:
    """Write a debug source, or update its modification time if it exists, so that the sweep keeps it for a week.

    A build does not need the file, so a failure is ignored.
    """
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
    """Raise InputError if `size` is over `limit`, which is SOURCE_LIMIT or BINARY_LIMIT. `label` names the input."""
    if size > limit:
        allowed = LIMITS_IN_WORDS[limit]
        raise InputError(f"{label} has {size} bytes, over the limit of {allowed}. Split it into smaller parts.")


def read_file(path: str, limit: int, *, head: int = -1) -> bytes:
    """Return the contents of a user's file, or only its first `head` bytes.

    Raises InputError if the file cannot be read, is not a regular file, or is larger than `limit`. The size is checked
    before anything is read.
    """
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
    """Return the contents of a file, or b"" if it cannot be read. Use this for files that a build can do without."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
