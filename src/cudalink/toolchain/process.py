"""The state of the caller's process that the native libraries depend on: locale, stack and working directory."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import locale
import os
import sys
import threading
from collections.abc import Iterator
from typing import NamedTuple

_this_thread = threading.local()


class _Numbers(NamedTuple):
    """How a process writes numbers."""

    locale: str
    decimal_point: str

    @staticmethod
    def current() -> _Numbers:
        return _Numbers(locale.setlocale(locale.LC_NUMERIC), locale.localeconv()["decimal_point"])


# Older NVRTC changes the process's locale while it runs, so each call under way records the caller's own here.
_calls: dict[object, _Numbers] = {}


def _callers_numbers() -> _Numbers:
    # The locale is read first, so that a call that has changed it is still on record afterwards.
    current = _Numbers.current()
    return next(iter(_calls.copy().values()), current)


def has_decimal_comma() -> bool:
    """Whether the caller's locale would make a native library read 2.625 as 2."""
    return _callers_numbers().decimal_point != "."


@contextlib.contextmanager
def c_numbers() -> Iterator[None]:
    """Have this thread read numbers as the "C" locale does, and undo what a library does to the process's locale."""
    if sys.platform != "linux":
        yield
        return
    libc = _libc()
    call = object()
    found = _calls[call] = _callers_numbers()
    previous = libc.uselocale(None)
    ours = libc.newlocale(1 << locale.LC_NUMERIC, b"C", libc.duplocale(previous))
    libc.uselocale(ours)
    try:
        yield
    finally:
        libc.uselocale(previous)
        libc.freelocale(ours)
        if found.locale != "C" and locale.setlocale(locale.LC_NUMERIC) == "C":
            locale.setlocale(locale.LC_NUMERIC, found.locale)
        del _calls[call]


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    pointer = ctypes.c_void_p
    for function in (libc.uselocale, libc.duplocale, libc.freelocale):
        function.argtypes = [pointer]
        function.restype = pointer
    libc.newlocale.argtypes = [ctypes.c_int, ctypes.c_char_p, pointer]
    libc.newlocale.restype = pointer
    libc.pthread_self.restype = pointer
    return libc


def stack_size() -> int:
    """The size of this thread's stack in bytes, or 0 if the system does not say."""
    if not hasattr(_this_thread, "stack_size"):
        _this_thread.stack_size = _ask_stack_size()
    return int(_this_thread.stack_size)


def _ask_stack_size() -> int:
    if sys.platform != "linux" or not hasattr(_libc(), "pthread_getattr_np"):
        return 0
    libc = _libc()
    attributes = (ctypes.c_uint64 * 32)()
    if libc.pthread_getattr_np(ctypes.c_void_p(libc.pthread_self()), attributes):
        return 0
    size = ctypes.c_size_t()
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    return size.value


def working_directory() -> str:
    """The path of the working directory, or "" if it has been removed."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def working_directory_id() -> tuple[int, ...]:
    """A value that tells the working directory from every other, whatever it is called."""
    try:
        status = os.stat(".")
    except OSError:
        return ()
    return status.st_dev, status.st_ino
