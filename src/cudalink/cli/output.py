"""What the commands have in common: misuse, progress and writing a file."""

import contextlib
import os
import stat
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO

from cudalink.files.atomic import replacing

STANDARD_OUTPUT = "-"


class Misuse(Exception):
    """The command line itself is wrong."""


def require_file(path: str) -> None:
    if not os.path.exists(path):
        raise Misuse(f"'{path}' does not exist.")
    if not os.path.isfile(path):
        raise Misuse(f"'{path}' is not a file.")


@contextlib.contextmanager
def progress(action: str, total: int) -> Iterator[Callable[[int], None]]:
    """On a terminal, keep a line up to date once the work has taken half a second. Yields a way to count."""
    done: list[int] = []
    finished = threading.Event()
    start = time.monotonic()

    def draw() -> None:
        line = ""
        while not finished.wait(0.5):
            line = f"{action} {sum(done)}/{total} ({time.monotonic() - start:.0f} s)"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)

    painter = threading.Thread(target=draw, daemon=True)
    if sys.stderr.isatty():
        painter.start()
    try:
        yield done.append
    finally:
        finished.set()
        if painter.is_alive():
            painter.join()


def write_whole(path: str, data: bytes) -> None:
    """A regular file is replaced in one step, through any symbolic link. A pipe or a device is written as it is."""
    try:
        with _opened(path) as file:
            file.write(data)
            file.flush()
    except OSError as error:
        raise OSError(f"'{path}' cannot be written: {error.strerror}.") from None


def _opened(path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if is_standard_output(path):
        return contextlib.nullcontext(sys.stdout.buffer)
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(path).st_mode):
            return open(path, "wb")
    return replacing(os.path.realpath(path))


def is_standard_output(path: str) -> bool:
    """/dev/stdout can lead to a regular file that the shell has open, which must not be replaced."""
    with contextlib.suppress(OSError):
        return path == STANDARD_OUTPUT or (os.path.islink(path) and os.path.samestat(os.stat(path), os.fstat(1)))
    return False
