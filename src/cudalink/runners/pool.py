"""Worker processes, as their caller sees them. `cudalink.runners.serve` is the program that a worker runs.

A `Pool` starts a `Worker` when a job needs one, and reuses it for later jobs. A worker is a new interpreter, started by
`subprocess`. It is not a fork, because a fork is unsafe once CUDA has started. Nor does it use `multiprocessing`, which
runs the caller's main script again, and refuses to work inside its own pools.

The last part of the file makes it safe for the user's program to fork while cudalink's threads are using workers.
"""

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

_WORKER_CODE = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); import cudalink.runners.serve as s; s.main()"
)
# A worker that has not taken its task after this long is killed.
START_SECONDS = 60

_Value = TypeVar("_Value")


class TaskNotTaken(Exception):
    """The worker never began the task: it could not start, or it had ended for lack of work."""


class Worker:
    """One worker process. It runs one task at a time, so a crash is known to belong to that task.

    Creating it starts the process, or raises `TaskNotTaken`.

    Attributes:
        inherited_state: The caller's environment and working directory when the worker started.
        timed_out: Whether the worker was killed for taking too long.
        is_new: Whether the worker has yet to take its first task.
        is_reusable: Whether the pool may give the worker another task.
    """

    def __init__(self) -> None:
        if not sys.executable or getattr(sys, "frozen", False):
            raise TaskNotTaken
        self.inherited_state = _InheritedState.current()
        self.timed_out = False
        self.is_new = True
        self.is_reusable = True
        self._folder: TemporaryFolder | None = None
        self._printed: IO[bytes] | None = None
        self._make_files()
        try:
            self._process = self._start(self._folder.path if self._folder else "")
        except OSError:
            self._remove_files()
            raise TaskNotTaken from None
        self._tasks = cast(IO[bytes], self._process.stdin)
        self._answers = cast(IO[bytes], self._process.stdout)

    def run(self, task: object, timeout: float | None) -> Any:
        """Send a task to the worker, and return its answer. The answer to a `Task` is a result or an exception.

        Raise `TaskNotTaken` if the worker never began the task, `TimedOut` if it was killed after `timeout` seconds,
        and `WorkerLost` if it died for another reason.
        """
        with self._killed_after(START_SECONDS), allowing_forks():
            self._send_task(task)
        self.is_new = False
        try:
            with self._killed_after(timeout), allowing_forks():
                outcome = pickle.load(self._answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            lost = TimedOut if self.timed_out else WorkerLost
            raise lost.because(self._cause_of_death(timeout), self._take_printed()) from None
        printed = self._take_printed()
        # nvJitLink reports some faults of a link that succeeds on stderr alone.
        if printed and isinstance(outcome, Result) and sys.stderr is not None:
            sys.stderr.write(printed)
        return outcome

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

    def _make_files(self) -> None:
        """Make the worker's temporary folder, and a file for what it prints. A worker can do without both."""
        with contextlib.suppress(OSError):
            self._folder = TemporaryFolder("worker")
            self._printed = tempfile.TemporaryFile("a+b", buffering=0, dir=self._folder.path)  # noqa: SIM115

    def _start(self, folder: str) -> subprocess.Popen[bytes]:
        """Start the process, with `folder` for its temporary files."""
        return self._spawn("-c", _WORKER_CODE, folder)

    def _spawn(self, *arguments: str) -> subprocess.Popen[bytes]:
        """Start a Python interpreter with these arguments."""
        # In its own session, the worker gets no signal that is meant for the caller, and so can clean up after it.
        return subprocess.Popen(
            [sys.executable, "-P", *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._printed or subprocess.DEVNULL,
            start_new_session=True,
        )

    def _send_import_path(self) -> None:
        """Send `sys.path`, which the worker needs before its first task to import the same cudalink."""
        pickle.dump(sys.path, self._tasks)

    def _send_task(self, task: object) -> None:
        """Send a task, and wait until the worker says that it has taken the task."""
        try:
            if self.is_new:
                self._send_import_path()
            pickle.dump(task, self._tasks)
            self._tasks.flush()
            # Whatever the interpreter printed as it started comes first.
            if any(line.endswith(TAKEN) for line in self._answers):
                return
        except OSError:
            pass
        raise TaskNotTaken

    @contextlib.contextmanager
    def _killed_after(self, seconds: float | None) -> Iterator[None]:
        """Kill the worker if the block takes longer than `seconds`."""

        def expire() -> None:
            self.timed_out = True
            self.kill()

        if seconds is None:
            yield
            return
        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        try:
            timer.start()
        except RuntimeError:
            # Python 3.12.0 to 3.12.2 start no thread once the main thread has ended. A PCH that is being made in the
            # background is then finished without a time limit.
            if threading.main_thread().is_alive():
                raise
        try:
            yield
        finally:
            timer.cancel()
            if timer.is_alive():
                timer.join()

    def _cause_of_death(self, timeout: float | None) -> str:
        """Return a clause for an error message that says why the worker gave no answer."""
        # The worker may still be alive, if it wrote something that is not an answer.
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
        """Return what the worker has printed since the last call."""
        if self._printed is None:
            return ""
        self._printed.seek(0)
        text = decode_log(self._printed.read())
        self._printed.truncate(0)
        return text

    def _remove_files(self) -> None:
        if self._printed is not None:
            self._printed.close()
        if self._folder is not None:
            self._folder.remove()


class Pool:
    """A set of workers that grows to the number of threads that use it at once. `start` makes a new worker."""

    def __init__(self, start: Callable[[], Worker] = Worker) -> None:
        self._start = start
        self._owner = os.getpid()
        self._changed = threading.Condition()
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        self._closed = False
        self._start_hangs = False

    def run(self, job: Job, options: RunOptions) -> Result:
        """Run a job in a worker. If no worker can start, as in a frozen program, run it in this process."""
        task = Task.of(job, options)

        def ask(worker: Worker) -> Result | Exception:
            outcome: Result | Exception = worker.run(task, options.timeout)
            worker.is_reusable = isinstance(outcome, Result) or not job.backend.failure_harms_process
            return outcome

        try:
            outcome = self.call_with_worker(ask)
        except TaskNotTaken:
            return here.run(job, options)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def call_with_worker(self, use: Callable[[Worker], _Value]) -> _Value:
        """Call `use` with a worker that no other thread has. Raise `TaskNotTaken` if no worker can start.

        The worker is kept for later, unless `use` raises or clears the worker's `is_reusable`.
        """
        while True:
            worker = self._take()
            is_reusable = False
            try:
                value = use(worker)
                is_reusable = worker.is_reusable
                return value
            except TaskNotTaken:
                # Only a new worker in an open pool shows that workers cannot start. An old worker may have ended for
                # lack of work, and closing the pool kills new workers too. In those cases the loop goes on.
                if worker.is_new and not self._closed:
                    self._start_hangs = worker.timed_out
                    raise
            finally:
                self._give_back(worker, keep=is_reusable and not worker.timed_out)

    def _take(self) -> Worker:
        """Return an idle worker that is still fit for this process, or else start a worker."""
        inherited_state = _InheritedState.current()
        with self._changed:
            if self._closed:
                raise CUDAError("The build was interrupted.")
            while self._idle:
                worker = self._idle.pop()
                if worker.inherited_state == inherited_state:
                    break
                worker.remove()
            else:
                # After one worker has hung as it started, no job waits for another.
                if self._start_hangs:
                    raise TaskNotTaken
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
        """End all workers, including the busy workers, and refuse further jobs."""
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


# The key has the process ID, so that a forked child gets pools of its own.
_pools: dict[tuple[int, object], Pool] = {}


def pool_of_this_process(start: Callable[[], Worker] = Worker) -> Pool:
    """Return the pool of this kind of worker that the process keeps until it exits. Idle workers end by themselves."""
    return _pools.setdefault((os.getpid(), start), Pool(start))


@atexit.register
def _close_at_exit() -> None:
    for pool in list(_pools.values()):
        pool.close()


class _InheritedState(NamedTuple):
    """What a worker inherits as it starts. The worker is reused only while the caller's own state is the same.

    Attributes:
        environment: The environment variables.
        directory: The identity of the working directory.
    """

    environment: dict[str, str]
    directory: tuple[int, ...]

    @staticmethod
    def current() -> _InheritedState:
        return _InheritedState(dict(os.environ), working_directory_id())


# Keeping a fork from catching cudalink's threads in the middle of their work.
#
# A forked child has none of those threads, so any lock that they held stays held in the child for ever: the lock of a
# module that was being imported, or SQLite's. A thread that may hold such a lock is called *busy*. A fork waits until
# each busy thread has finished, or is only waiting for another process.

# A thread that stays busy for this many seconds is waiting for a lock or a server, which does no harm.
_LONGEST_FORK_WAIT = 10


@functools.cache
def install_fork_hooks() -> None:
    """Make every fork of this process wait for the busy threads. Call this before the first `blocking_forks`."""
    # The hooks that were registered last run first. The hooks of logging and filelock take locks that a busy thread
    # may need. So those modules are imported here, and our hook runs before theirs.
    with contextlib.suppress(ImportError):
        import logging  # noqa: F401, I001
        import filelock  # noqa: F401
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_fork_gate.close, after_in_parent=_fork_gate.open, after_in_child=_fork_gate.reset)


def blocking_forks() -> contextlib.AbstractContextManager[None]:
    """Return a context in which this thread is busy, so that a fork by another thread waits."""
    return _marking_this_thread(busy=True)


def allowing_forks() -> contextlib.AbstractContextManager[None]:
    """Return a context that allows forks again inside `blocking_forks`, for a wait with no lock held."""
    return _marking_this_thread(busy=False)


@contextlib.contextmanager
def _marking_this_thread(*, busy: bool) -> Iterator[None]:
    was_busy = _fork_gate.set_busy(busy)
    try:
        yield
    finally:
        _fork_gate.set_busy(was_busy)


class _ForkGate:
    """The set of busy threads, and the lock that keeps threads from becoming busy during a fork."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all threads, as a forked child must."""
        self._changed = threading.Condition()
        self._busy: set[int] = set()

    def set_busy(self, is_busy: bool) -> bool:
        """Mark this thread as busy or not. Return whether it was busy before."""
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
        """Wait until no other thread is busy, and keep it so until `open`."""
        self._changed.acquire()
        self._changed.wait_for(lambda: self._busy <= {threading.get_ident()}, _LONGEST_FORK_WAIT)

    def open(self) -> None:
        self._changed.release()


_fork_gate = _ForkGate()
