"""One worker process, as its caller sees it. `cudalink.runners.serve` is the other side.

A worker is a new interpreter, started by `subprocess`. A fork is unsafe once CUDA is up, and `multiprocessing` runs the
caller's main script again and refuses to work inside its own pools.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, Any, NamedTuple, cast

from cudalink.backends.base import Result, TimedOut, WorkerLost
from cudalink.files.temporary import Folder
from cudalink.formats.text import decode_log
from cudalink.runners import forks
from cudalink.runners.lifetime import TAKEN
from cudalink.toolchain.directory import working_directory_id

_START = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import cudalink.runners.serve as s; s.main()"
START_SECONDS = 60


class NotTaken(Exception):
    """The worker never began the job: it could not start, or it had ended for lack of work."""


class Surroundings(NamedTuple):
    """What a worker inherits. It serves its caller only while those are unchanged."""

    environment: dict[str, str]
    directory: tuple[int, ...]

    @staticmethod
    def current() -> Surroundings:
        return Surroundings(dict(os.environ), working_directory_id())


class Worker:
    """It runs one job at a time, so a crash is known to belong to that job."""

    def __init__(self) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise NotTaken
        self.surroundings = Surroundings.current()
        self.timed_out = False
        self.is_new = True
        self.is_sound = True
        self._folder: Folder | None = None
        self._printed: IO[bytes] | None = None
        self._make_files()
        try:
            self._process = self._start(self._folder.path if self._folder else "")
        except OSError:
            self._remove_files()
            raise NotTaken from None
        self._tasks = cast(IO[bytes], self._process.stdin)
        self._answers = cast(IO[bytes], self._process.stdout)

    def _make_files(self) -> None:
        # A worker can do without a temporary directory.
        with contextlib.suppress(OSError):
            self._folder = Folder("worker")
            self._printed = tempfile.TemporaryFile("a+b", buffering=0, dir=self._folder.path)  # noqa: SIM115

    def _start(self, folder: str) -> subprocess.Popen[bytes]:
        return self._spawn("-c", _START, folder)

    def _spawn(self, *arguments: str) -> subprocess.Popen[bytes]:
        # In a session of its own it gets no signal that is meant for the caller, and so can clean up after it.
        return subprocess.Popen(
            [sys.executable, "-P", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._printed or subprocess.DEVNULL,
            start_new_session=True,
        )

    def _greet(self) -> None:
        """Send what the worker needs before its first task."""
        pickle.dump(sys.path, self._tasks)

    def run(self, task: object, timeout: float | None) -> Any:
        """The answer to a task. That of a `Task` is its result or its exception. Raises `NotTaken` or `WorkerLost`."""
        with self._killed_after(START_SECONDS), forks.allowed():
            self._hand_over(task)
        self.is_new = False
        try:
            with self._killed_after(timeout), forks.allowed():
                outcome = pickle.load(self._answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            lost = TimedOut if self.timed_out else WorkerLost
            raise lost.because(self._cause_of_death(timeout), self._take_printed()) from None
        printed = self._take_printed()
        # nvJitLink reports some faults of a link that succeeds on stderr alone.
        if printed and isinstance(outcome, Result) and sys.stderr is not None:
            sys.stderr.write(printed)
        return outcome

    def _hand_over(self, task: object) -> None:
        try:
            if self.is_new:
                self._greet()
            pickle.dump(task, self._tasks)
            self._tasks.flush()
            # Whatever the interpreter printed as it started comes first.
            if any(line.endswith(TAKEN) for line in self._answers):
                return
        except OSError:
            pass
        raise NotTaken

    @contextlib.contextmanager
    def _killed_after(self, seconds: float | None) -> Iterator[None]:
        def expire() -> None:
            self.timed_out = True
            self.kill()

        if seconds is None:
            yield
            return
        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()

    def _cause_of_death(self, timeout: float | None) -> str:
        # It may be alive, if it wrote something that is not an answer.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        status = self._process.returncode
        if self.timed_out:
            return f"it gave no answer in {timeout:g} seconds, and was stopped"
        if status is None:
            return "its answer could not be read"
        if status < 0:
            return f"it was ended by signal {-status} ({signal.strsignal(-status)})"
        return f"it exited with status {status}"

    def _take_printed(self) -> str:
        if self._printed is None:
            return ""
        self._printed.seek(0)
        text = decode_log(self._printed.read())
        self._printed.truncate(0)
        return text

    def kill(self) -> None:
        """End the process. This may be called while another thread waits for it."""
        if sys.platform != "win32" and self._process.returncode is None:
            # The interpreter may be behind a wrapper script, in the same process group.
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def remove(self) -> None:
        """End the process, and release all that it held. Only the thread that uses the worker may call this."""
        self.kill()
        self._process.wait()
        for pipe in (self._tasks, self._answers):
            with contextlib.suppress(OSError):
                pipe.close()
        self._remove_files()

    def _remove_files(self) -> None:
        if self._printed is not None:
            self._printed.close()
        if self._folder is not None:
            self._folder.remove()
