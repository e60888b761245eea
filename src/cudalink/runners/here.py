"""Running a job in this process, under the locale and with the stack that the native libraries need."""

from __future__ import annotations

import contextlib
import ctypes
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from cudalink.backends.base import Handle, Identity, Job, NativeFailure, Result, RunOptions
from cudalink.errors import ToolchainError
from cudalink.toolchain import process
from cudalink.toolchain.process import working_directory

# Threads whose stacks are deep enough for a compiler.

# A CUB compile overflows 1 MiB. A thread with less than this hands its work to one with a deep stack.
_ENOUGH = 4 << 20
_DEEP = 32 << 20

_Returned = TypeVar("_Returned")
_this_thread = threading.local()
_size_lock = threading.Lock()


def call_with_enough_stack(work: Callable[[], _Returned]) -> _Returned:
    if not hasattr(_this_thread, "stack_size"):
        _this_thread.stack_size = _stack_size()
    if _this_thread.stack_size >= _ENOUGH:
        return work()
    return call_on_new_thread(work)


def _stack_size() -> int:
    """The size of this thread's stack in bytes, or 0 if the system does not say."""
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


def call_on_new_thread(work: Callable[[], _Returned]) -> _Returned:
    """The thread has a deep stack, and ends with the call."""
    values: list[_Returned] = []
    errors: list[BaseException] = []

    def keep_outcome() -> None:
        try:
            values.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=keep_outcome, name="cudalink")
    # The size is a setting of the whole process, so it is put back at once.
    with _size_lock:
        callers_size = threading.stack_size(_DEEP)
        try:
            # No thread can start while the interpreter shuts down.
            with contextlib.suppress(RuntimeError):
                thread.start()
        finally:
            threading.stack_size(callers_size)
    if thread.ident is None:
        return work()
    thread.join()
    if errors:
        raise errors.pop()
    return values[0]


# Running a job in this process, under the locale and with the stack that the native libraries need.

_Value = TypeVar("_Value")


def run(job: Job, options: RunOptions) -> Result:
    start = time.monotonic()
    try:
        return _call(job, lambda: job.backend.run(job, options))
    except NativeFailure as failure:
        failure.seconds = time.monotonic() - start
        raise


def open_handle(job: Job) -> Handle:
    return _call(job, lambda: job.backend.open(job))


def _call(job: Job, native: Callable[[], _Value]) -> _Value:
    def work() -> _Value:
        with process.c_numbers():
            return native()

    # A job for the driver needs the context that is current on the caller's thread.
    if job.backend.needs_gpu:
        return work()
    if job.backend.needs_new_thread(job):
        return call_on_new_thread(work)
    return call_with_enough_stack(work)


# A job on its way to another process.


class Task(NamedTuple):
    """A job, with the library and the working directory that the caller would have run it with."""

    job: Job
    options: RunOptions
    identity: Identity
    directory: str

    @staticmethod
    def of(job: Job, options: RunOptions) -> Task:
        return Task(job, options, job.backend.identity(), working_directory())

    def check_this_process(self) -> None:
        """Refuse to run where the result would not be the caller's own."""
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
