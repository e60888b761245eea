"""A process that cleans up after this one, even if it is killed."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence

from cudalink.files.locks import locked

# Its input ends when its caller dies.
_SCRIPT = "import sys; sys.stdin.read(); sys.path[:] = %a; import cudalink.files.janitor as j; j.clean(%a, %a)"


@contextlib.contextmanager
def watching(folders: Sequence[str], lock: str) -> Iterator[None]:
    """If this process dies within the block, the folders and the lock's file are removed."""
    if not sys.executable or getattr(sys, "frozen", False):
        yield
        return
    command = [sys.executable, "-c", _SCRIPT % (list(map(os.path.abspath, sys.path)), list(folders), lock)]
    quiet = subprocess.DEVNULL
    # In a session of its own, it outlives a signal to the whole process group.
    janitor = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
    try:
        yield
    finally:
        # A forked child may hold the pipe open, so closing it would not be enough.
        janitor.kill()
        janitor.communicate()


def clean(folders: Sequence[str], lock: str) -> None:
    # A child of the dead process may add a file during the first pass.
    for folder in [*folders] * 2:
        shutil.rmtree(folder, ignore_errors=True)
    # Its file goes with a lock, unless another process holds that.
    with locked(lock, wait=0):
        pass
