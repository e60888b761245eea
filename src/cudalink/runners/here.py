"""Call a native library in this process, and describe such a call for another process.

The libraries depend on the state of the calling thread in two ways. They read numbers in PTX with the thread's locale,
so under a German locale 2.625 would become 2. And they recurse deeply, so a CUB compile overflows a stack of 1 MiB.
`run` therefore switches the thread to the "C" locale, and moves to a new thread if the stack is too small.

A worker process calls `run` too. `Task` is the job that is sent to a worker.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from cudalink.backends.base import Handle, Identity, Job, NativeFailure, Result, RunOptions
from cudalink.errors import ToolchainError
from cudalink.toolchain import process
from cudalink.toolchain.process import working_directory

# A thread whose stack is smaller than the first size hands its work to a new thread with a stack of the second size.
_ENOUGH_STACK = 4 << 20
_DEEP_STACK = 32 << 20

_Value = TypeVar("_Value")
_this_thread = threading.local()
_stack_size_lock = threading.Lock()


def run(job: Job, options: RunOptions) -> Result:
    """Run a job once. Raise `NativeFailure`, with the seconds that the job took."""
    start = time.monotonic()
    try:
        if _needs_new_thread(job):
            return call_on_new_thread(functools.partial(job.backend.run, job, options))
        with process.use_c_locale_for_numbers():
            return job.backend.run(job, options)
    except NativeFailure as failure:
        failure.seconds = time.monotonic() - start
        raise


def open_handle(job: Job) -> Handle:
    """Return a native handle that holds the job's sources. Adding PTX to a link can already parse it."""
    if _needs_new_thread(job):
        return call_on_new_thread(functools.partial(job.backend.open, job))
    with process.use_c_locale_for_numbers():
        return job.backend.open(job)


class Task(NamedTuple):
    """A job for another process, with the library and the working directory that the caller would have used."""

    job: Job
    options: RunOptions
    identity: Identity
    directory: str

    @staticmethod
    def of(job: Job, options: RunOptions) -> Task:
        """Return the task for a job of this process."""
        return Task(job, options, job.backend.identity(), working_directory())

    def check_this_process(self) -> None:
        """Raise if this process would give another result than the process that made the task."""
        job = self.job
        identity = job.backend.identity()
        if identity.builds != self.identity.builds:
            raise ToolchainError(
                f"The worker for '{job.name}' has another toolchain than the caller: its {job.backend.kind} is "
                f"{identity.library or 'another driver'} (build {identity.builds[0]}), and the caller's is "
                f"{self.identity.library or 'its driver'} (build {self.identity.builds[0]}). "
                "Install the same version on both."
            )
        directory = working_directory()
        if job.backend.records_directory(job) and directory != self.directory:
            raise ToolchainError(
                f"The worker for '{job.name}' runs in '{directory}' and the caller in '{self.directory}'. "
                "LTO-IR and debug information record that folder: start the workers in it."
            )


def _needs_new_thread(job: Job) -> bool:
    """Return whether the calling thread is unfit for the job."""
    # A job for the driver needs the context that is current on the calling thread, so it always stays there.
    if job.backend.needs_gpu:
        return False
    if not hasattr(_this_thread, "stack_size"):
        _this_thread.stack_size = _stack_size()
    return job.backend.needs_new_thread(job) or _this_thread.stack_size < _ENOUGH_STACK


def _stack_size() -> int:
    """Return the size of this thread's stack in bytes, or 0 if the system does not say."""
    if sys.platform != "linux":
        return 0
    libc = ctypes.CDLL(None)
    if not hasattr(libc, "pthread_getattr_np"):
        return 0
    libc.pthread_self.restype = ctypes.c_void_p
    attributes = (ctypes.c_uint64 * 32)()
    if libc.pthread_getattr_np(ctypes.c_void_p(libc.pthread_self()), attributes):
        return 0
    size = ctypes.c_size_t()
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    return size.value


def call_on_new_thread(work: Callable[[], _Value]) -> _Value:
    """Call `work` under the "C" locale on a new thread with a deep stack, and wait for its value or its exception."""
    values: list[_Value] = []
    errors: list[BaseException] = []

    def keep_outcome() -> None:
        try:
            with process.use_c_locale_for_numbers():
                values.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=keep_outcome, name="cudalink")
    # The size is a setting of the whole process, so it is put back at once.
    with _stack_size_lock:
        callers_size = threading.stack_size(_DEEP_STACK)
        try:
            # No thread can start while the interpreter shuts down.
            with contextlib.suppress(RuntimeError):
                thread.start()
        finally:
            threading.stack_size(callers_size)
    if thread.ident is None:
        keep_outcome()
    else:
        thread.join()
    if errors:
        raise errors.pop()
    return values[0]
