"""Running the user's command so that it does not outlive a `cudalink` that is told to stop."""

import contextlib
import glob
import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from cudalink.formats.files import read_or_empty

_SECONDS_TO_STOP = 5


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run the command and return its exit status. SIGTERM or Ctrl-C stops it, with the processes that it started.

    It stays in this process group, so that it can use the terminal, and so that a signal to the group reaches it.
    """
    with _exiting_on_sigterm():
        child = subprocess.Popen(command, env=environment)
        try:
            return child.wait()
        except BaseException:
            _stop(child)
            raise


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into SystemExit, so that the code which cleans up gets to run."""

    def exit_as_a_shell_reports_it(number: int, frame: object) -> NoReturn:
        raise SystemExit(128 + number)

    # Only the main thread may set a handler.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, exit_as_a_shell_reports_it)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Ask the child and its descendants to end, and kill the child if it takes too long."""
    descendants = _descendants_of(child.pid)
    child.terminate()
    for pid in descendants:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGTERM)
    try:
        child.wait(_SECONDS_TO_STOP)
    except subprocess.TimeoutExpired:
        child.kill()
        child.wait()


def _descendants_of(ancestor: int) -> list[int]:
    """List the processes below `ancestor`. A shell that is stopped would leave them running. This needs /proc."""
    children: dict[int, list[int]] = {}
    for path in glob.glob("/proc/[0-9]*/stat"):
        # The line is "pid (name) state parent ...", and the name can contain anything.
        if line := read_or_empty(path):
            parent = int(line.rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(line.split()[0]))
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return found
