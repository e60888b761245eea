"""The locale's way of writing numbers, with which the native libraries read the literals in PTX."""

import contextlib
import ctypes
import functools
import locale
import sys
from collections.abc import Iterator
from typing import NamedTuple


class _Numbers(NamedTuple):
    """How a process writes numbers."""

    locale: str
    decimal_point: str


# Older NVRTC changes the process's locale while it runs, so each call under way records the caller's own here.
_calls: dict[object, _Numbers] = {}


def _callers_numbers() -> _Numbers:
    # The locale is read first, so that a call that has changed it is still on record afterwards.
    current = _Numbers(locale.setlocale(locale.LC_NUMERIC), locale.localeconv()["decimal_point"])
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
    return libc
