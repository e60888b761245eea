"""Reading users' files, within the size limits."""

import os
import stat

from cudalink.errors import InputError, MissingFile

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
