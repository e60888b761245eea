"""Reading users' files, within the size limits."""

from __future__ import annotations

import os
import stat

from cudalink.errors import InputError, also

SOURCE_LIMIT = 256 << 20
BINARY_LIMIT = 2 << 30


def check_size(size: int, limit: int, label: str) -> None:
    if size > limit:
        allowed = "256 MiB for source text" if limit == SOURCE_LIMIT else "2 GiB for a binary input"
        raise InputError(f"{label} has {size} bytes, over the limit of {allowed}. Split it into smaller parts.")


def read_file(path: str, limit: int, *, head: int = -1) -> bytes:
    """Read a file, or its first `head` bytes. The limit is checked before anything is read."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"'{path}' is not a regular file.")
        check_size(status.st_size, limit, f"'{path}'")
        with open(path, "rb") as file:
            return file.read(head)
    except (OSError, ValueError) as cause:
        if isinstance(cause, InputError):
            raise
        if "\n" in path or "\0" in path:
            raise InputError("A str is taken as a path, and this one looks like code. Pass code as bytes.") from None
        error = InputError(f"'{path}' cannot be read: {getattr(cause, 'strerror', cause)}.")
        raise (also(error, "builtins:FileNotFoundError") if isinstance(cause, FileNotFoundError) else error) from None
