"""One build per key among the threads of a process, for stores that have no lock of their own."""

from __future__ import annotations

import contextlib
import os
import threading
import weakref
from collections.abc import Iterator

_locks: weakref.WeakValueDictionary[object, threading.Semaphore] = weakref.WeakValueDictionary()
_guard = threading.Lock()


@contextlib.contextmanager
def exclusive(key: object) -> Iterator[None]:
    with _guard:
        lock = _locks.setdefault((os.getpid(), key), threading.Semaphore())
    with lock:
        yield
