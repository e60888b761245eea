"""Jobs on the user's executor, whose workers may be on other machines."""

import contextlib
import os
import pickle
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from cudalink.backends.base import Job, NativeFailure, Result, RunOptions, WorkerLost
from cudalink.cpp.manifest import NO_LIST
from cudalink.errors import CUDAError, ToolchainError
from cudalink.pipeline.runner import LocalRunner
from cudalink.runners import pool
from cudalink.runners.here import Task
from cudalink.toolchain import libraries


class Executor(Protocol):
    """All that is used of a `concurrent.futures.Executor`."""

    def submit(self, function: Callable[[bytes, bytes], Result], /, *arguments: bytes) -> Future[Result]: ...


class OnExecutor:
    """The executor is only borrowed: closing cancels the jobs that wait in it, and leaves it running."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._lock = threading.Lock()
        self._futures: set[Future[Result]] = set()
        self._closed = False

    def run(self, job: Job, options: RunOptions) -> Result:
        # The manifest is what shows whether the worker read the same headers as this process would.
        task = Task.of(job, RunOptions(list_headers=True, timeout=options.timeout))
        try:
            # A process pool forks its workers as tasks are submitted.
            with pool.allowed():
                result = self._wait_for(task)
        except (CUDAError, NativeFailure):
            raise
        except Exception as cause:
            raise WorkerLost.because(f"{type(cause).__name__}: {' '.join(str(cause).split())}") from cause
        _check_headers(job, result)
        return result

    def _wait_for(self, task: Task) -> Result:
        with self._lock:
            if self._closed:
                raise CUDAError("The build was interrupted.")
            # Dask would look inside a task that is not opaque bytes, and reuse the result of an equal call.
            future = self._executor.submit(run_task, pickle.dumps(task), os.urandom(16))
            self._futures.add(future)
        try:
            return future.result()
        finally:
            with self._lock:
                self._futures.remove(future)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for future in self._futures:
                future.cancel()


def _check_headers(job: Job, result: Result) -> None:
    manifest = result.manifest
    if manifest is None:
        return
    if manifest.why_uncacheable == NO_LIST.why_uncacheable:
        raise ToolchainError(f"The worker's headers for '{job.name}' cannot be checked: {manifest.why_uncacheable}.")
    if path := manifest.first_change():
        raise ToolchainError(
            f"The worker that compiled '{job.name}' has other headers than this process: '{path}' differs. "
            "Give the workers the same files at the same paths, or pass the text with Program(headers=...)."
        )


def run_task(pickled_task: bytes, nonce: bytes) -> Result:
    """The executor's side. It uses its own libraries, and a runner of its own, which can kill a late job."""
    task: Task = pickle.loads(pickled_task)
    if task.identity.library is not None:
        libraries.load(task.identity.library.name)
    task.check_this_process()
    runner = LocalRunner() if task.options.timeout is None else LocalRunner.with_own_workers()
    with contextlib.closing(runner):
        return runner.run(task.job, task.options)
