"""A process that cleans up after this one, even if it is killed."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence

from cudalink.files import locked

_SCRIPT = """
import sys
sys.stdin.read()  # This returns when the caller dies.
sys.path[:] = {path!a}
from cudalink.bundles.janitor import clean
clean({folders!a}, {lock!a})
"""


@contextlib.contextmanager
def watching(folders: Sequence[str], lock: str) -> Iterator[None]:
    """If this process dies within the block, the folders and the lock's file are removed."""
    # A frozen application has no interpreter to start. It would start itself again.
    if not sys.executable or getattr(sys, "frozen", False):
        yield
        return
    script = _SCRIPT.format(path=list(map(os.path.abspath, sys.path)), folders=list(folders), lock=lock)
    command = [sys.executable, "-c", script]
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
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
        # A child of the dead process may have added a file meanwhile.
        shutil.rmtree(folder, ignore_errors=True)
    # Its file goes with a lock, unless another process holds that.
    with locked(lock, wait=0):
        pass
