"""Threads whose stacks are deep enough for a compiler."""

import contextlib
import ctypes
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

# A CUB compile overflows 1 MiB. A thread with less than this hands its work to one with a deep stack.
_ENOUGH = 4 << 20
_DEEP = 32 << 20

_Value = TypeVar("_Value")
_this_thread = threading.local()
_size_lock = threading.Lock()


def call_with_enough_stack(work: Callable[[], _Value]) -> _Value:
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


def call_on_new_thread(work: Callable[[], _Value]) -> _Value:
    """The thread has a deep stack, and ends with the call."""
    values: list[_Value] = []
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
