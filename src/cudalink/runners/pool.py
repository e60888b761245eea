"""Workers that are started when a job needs one, and used again."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, TypeVar, cast

from cudalink.backends.base import Job, Result, RunOptions, TimedOut, WorkerLost
from cudalink.errors import CUDAError
from cudalink.files import TemporaryFolder
from cudalink.formats.text import decode_log
from cudalink.runners import here
from cudalink.runners.here import Task
from cudalink.runners.lifetime import TAKEN
from cudalink.toolchain.process import working_directory_id

# Keeping a fork from catching a batch's threads in the middle of something.
#
# A child has none of those threads, so whatever they held stays held in it: the lock of a module that was being
# imported, or SQLite's. A fork therefore waits until each of them has finished, or is waiting for another process.

# A thread that stays busy for this long is waiting for a lock or a server, which does no harm.
_LONGEST_WAIT = 10


class _Gate:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._busy: set[int] = set()

    def set_busy(self, is_busy: bool) -> bool:
        """Returns whether this thread was busy before."""
        thread = threading.get_ident()
        with self._changed:
            was_busy = thread in self._busy
            if is_busy:
                self._busy.add(thread)
            else:
                self._busy.discard(thread)
                self._changed.notify_all()
            return was_busy

    def close(self) -> None:
        self._changed.acquire()
        self._changed.wait_for(lambda: self._busy <= {threading.get_ident()}, _LONGEST_WAIT)

    def open(self) -> None:
        self._changed.release()


_gate = _Gate()


@functools.cache
def install_hooks() -> None:
    """Call this before the first `held_back`."""
    # The hooks that were registered last run first. Those of these two take locks that a busy thread may need.
    with contextlib.suppress(ImportError):
        import logging  # noqa: F401, I001
        import filelock  # noqa: F401
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.reset)


@contextlib.contextmanager
def _while(*, busy: bool) -> Iterator[None]:
    was_busy = _gate.set_busy(busy)
    try:
        yield
    finally:
        _gate.set_busy(was_busy)


def held_back() -> contextlib.AbstractContextManager[None]:
    """No other thread forks while this one is in the block."""
    return _while(busy=True)


def allowed() -> contextlib.AbstractContextManager[None]:
    """Within `held_back`, a wait during which this thread holds nothing that a child would need."""
    return _while(busy=False)


# One worker process, as its caller sees it. `cudalink.runners.serve` is the other side.
#
# A worker is a new interpreter, started by `subprocess`. A fork is unsafe once CUDA is up, and `multiprocessing` runs
# the
# caller's main script again and refuses to work inside its own pools.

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
        self._folder: TemporaryFolder | None = None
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
            self._folder = TemporaryFolder("worker")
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
        with self._killed_after(START_SECONDS), allowed():
            self._hand_over(task)
        self.is_new = False
        try:
            with self._killed_after(timeout), allowed():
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


# Workers that are started when a job needs one, and used again.

_Value = TypeVar("_Value")


class Pool:
    """As many workers as there are threads that call `run` at once."""

    def __init__(self, start: Callable[[], Worker] = Worker) -> None:
        self._start = start
        self._owner = os.getpid()
        self._changed = threading.Condition()
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._closed = False
        self._start_hangs = False

    def run(self, job: Job, options: RunOptions) -> Result:
        """Where no worker can start, the job runs here after all."""
        task = Task.of(job, options)

        def ask(worker: Worker) -> Result | Exception:
            outcome: Result | Exception = worker.run(task, options.timeout)
            worker.is_sound = isinstance(outcome, Result) or not job.backend.failure_harms_process
            return outcome

        try:
            outcome = self.lend(ask)
        except NotTaken:
            return here.run(job, options)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def lend(self, use: Callable[[Worker], _Value]) -> _Value:
        """Call `use` with a worker. Raises `NotTaken` if none can start."""
        while True:
            worker = self._take()
            is_sound = False
            try:
                value = use(worker)
                is_sound = worker.is_sound
                return value
            except NotTaken:
                # An old worker may have ended for lack of work, and closing the pool kills new ones too.
                if worker.is_new and not self._closed:
                    self._start_hangs = worker.timed_out
                    raise
            finally:
                self._give_back(worker, keep=is_sound and not worker.timed_out)

    def _take(self) -> Worker:
        surroundings = Surroundings.current()
        with self._changed:
            if self._closed:
                raise CUDAError("The build was interrupted.")
            while self._idle:
                worker = self._idle.pop()
                if worker.surroundings == surroundings:
                    break
                worker.remove()
            else:
                if self._start_hangs:
                    raise NotTaken
                worker = self._start()
            self._busy.add(worker)
            return worker

    def _give_back(self, worker: Worker, *, keep: bool) -> None:
        with self._changed:
            if keep and not self._closed:
                self._idle.append(worker)
            else:
                worker.remove()
            self._busy.remove(worker)
            self._changed.notify_all()

    def close(self) -> None:
        # A forked child inherits the pool, but the workers stay its parent's.
        if os.getpid() != self._owner:
            return
        with self._changed:
            self._closed = True
            for worker in (*self._busy, *self._idle):
                worker.kill()
            while self._idle:
                self._idle.pop().remove()
            # Each busy worker is removed by the thread that waited for it.
            self._changed.wait_for(lambda: not self._busy, timeout=10)


_pools: dict[tuple[int, object], Pool] = {}


def pool_of_this_process(start: Callable[[], Worker] = Worker) -> Pool:
    """The pool that this process keeps until it exits. Its workers end by themselves when they are idle."""
    return _pools.setdefault((os.getpid(), start), Pool(start))


@atexit.register
def _close_at_exit() -> None:
    for pool in list(_pools.values()):
        pool.close()
