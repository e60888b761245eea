"""Workers that are started when a job needs one, and used again."""

import atexit
import os
import threading
from collections.abc import Callable
from typing import TypeVar

from cudalink.backends.base import Job, Result, RunOptions
from cudalink.errors import CUDAError
from cudalink.runners import here
from cudalink.runners.task import Task
from cudalink.runners.worker import NotTaken, Surroundings, Worker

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
