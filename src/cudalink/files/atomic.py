"""Replacing a file in one step, so that a failure leaves the old one."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import IO

UNFINISHED = ".part"
_PAUSES = (0.002, 0.01, 0.03, 0.1, 0.2) if os.name == "nt" else ()


def patiently(change: Callable[..., None], *paths: str) -> None:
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
        patiently(os.replace, unfinished, path)
    finally:
        remove(unfinished)
