"""Running the user's command so that it does not outlive a `cudalink` that is told to stop."""

import contextlib
import glob
import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from cudalink.formats.files import read_or_empty

_SECONDS_TO_STOP = 3


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run the command and return its exit status. SIGTERM, SIGHUP or Ctrl-C stops it, and whatever it started.

    It stays in this process group, so that it can use the terminal, and so that a signal to the group reaches it.
    """
    with _exiting_on_signals():
        child = subprocess.Popen(command, env=environment)
        try:
            return child.wait()
        except BaseException:
            _stop(child)
            raise


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that the code which cleans up gets to run."""

    def exit_as_a_shell_reports_it(number: int, frame: object) -> NoReturn:
        raise SystemExit(128 + number)

    # Only the main thread may set a handler.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
    handled = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in handled:
        signal.signal(number, exit_as_a_shell_reports_it)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Ask the child and its descendants to end, and kill those that take too long."""
    descendants = _descendants_of(child.pid)
    child.terminate()
    _send(descendants, signal.SIGTERM)
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while (child.poll() is None or descendants) and time.monotonic() < deadline:
        time.sleep(0.02)
        # A process that has ended has no command line.
        descendants = [pid for pid in descendants if read_or_empty(f"/proc/{pid}/cmdline")]
    if descendants:
        _send(descendants, signal.SIGKILL)
    child.kill()
    child.wait()


def _send(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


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
