"""Replacing a file in one step, so that a failure leaves the old one."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import IO

_PAUSES = (0.002, 0.01, 0.03, 0.1, 0.2) if os.name == "nt" else ()


def patiently(change: Callable[..., None], *paths: str) -> None:
    """Windows lets nobody replace or remove a file that is open, and most are open only for a moment."""
    for pause in _PAUSES:
        with contextlib.suppress(PermissionError):
            return change(*paths)
        time.sleep(pause)
    return change(*paths)


@contextlib.contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """A new file, which follows the umask, and takes the place of `path` if the block ends well."""
    path = os.path.realpath(path)
    temporary = os.path.join(os.path.dirname(path), f".cudalink-{os.urandom(6).hex()}")
    try:
        with open(temporary, "xb") as file:
            yield file
        patiently(os.replace, temporary, path)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(temporary)
