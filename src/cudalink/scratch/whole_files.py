"""Replacing a file in one step, so that a failure leaves the old one."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import IO


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """A new file, which follows the umask, and takes the place of `path` if the block ends well."""
    path = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(path), f".cudalink-{os.urandom(6).hex()}")
    try:
        with open(temporary, "xb") as file:
            yield file
        os.replace(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
