"""Running a job in this process, under the locale and with the stack that the native libraries need."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from cudalink.backends.base import Handle, Job, Result
from cudalink.toolchain import process

# A CUB compile overflows 1 MiB. A thread with less than this hands its work to one with a deep stack.
_ENOUGH_STACK = 4 << 20
_DEEP_STACK = 32 << 20

_Value = TypeVar("_Value")
_stack_size_lock = threading.Lock()


def run(job: Job) -> Result:
    return _call(job.backend.run, job)


def open_handle(job: Job) -> Handle:
    return _call(job.backend.open, job)


def _call(method: Callable[[Job], _Value], job: Job) -> _Value:
    def work() -> _Value:
        with process.c_numbers():
            return method(job)

    # A job for the driver needs the context that is current on the caller's thread.
    if job.backend.needs_gpu or process.stack_size() >= _ENOUGH_STACK:
        return work()
    return _on_deep_stack(work)


def _on_deep_stack(work: Callable[[], _Value]) -> _Value:
    values: list[_Value] = []
    errors: list[BaseException] = []

    def keep_outcome() -> None:
        try:
            values.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=keep_outcome, name="cudalink")
    # The size is a setting of the whole process, so it is put back at once.
    with _stack_size_lock:
        callers_size = threading.stack_size(_DEEP_STACK)
        try:
            thread.start()
        finally:
            threading.stack_size(callers_size)
    thread.join()
    if errors:
        raise errors.pop()
    return values[0]
