"""Running a job in this process, under the locale and with the stack that the native libraries need."""

import time
from collections.abc import Callable
from typing import TypeVar

from cudalink.backends.base import Handle, Job, NativeFailure, Result, RunOptions
from cudalink.runners.stack import call_on_new_thread, call_with_enough_stack
from cudalink.toolchain import numbers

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
        with numbers.c_numbers():
            return native()

    # A job for the driver needs the context that is current on the caller's thread.
    if job.backend.needs_gpu:
        return work()
    if job.backend.needs_new_thread(job):
        return call_on_new_thread(work)
    return call_with_enough_stack(work)
