"""Keeping a fork from catching a batch's threads in the middle of something.

A child has none of those threads, so whatever they held stays held in it: the lock of a module that was being
imported, or SQLite's. A fork therefore waits until each of them has finished, or is waiting for another process.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator

# A thread that stays busy for this long is waiting for a lock or a server, which does no harm.
_LONGEST_WAIT = 10


class _Gate:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._busy: set[int] = set()

    def set_busy(self, is_busy: bool) -> bool:
        """Returns whether this thread was busy before."""
        thread = threading.get_ident()
        with self._changed:
            was_busy = thread in self._busy
            if is_busy:
                self._busy.add(thread)
            else:
                self._busy.discard(thread)
                self._changed.notify_all()
            return was_busy

    def close(self) -> None:
        self._changed.acquire()
        self._changed.wait_for(lambda: self._busy <= {threading.get_ident()}, _LONGEST_WAIT)

    def open(self) -> None:
        self._changed.release()


_gate = _Gate()


@functools.cache
def install_hooks() -> None:
    """Call this before the first `held_back`."""
    # The hooks that were registered last run first. Those of these two take locks that a busy thread may need.
    with contextlib.suppress(ImportError):
        import logging  # noqa: F401, I001
        import filelock  # noqa: F401
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.reset)


@contextlib.contextmanager
def _while(*, busy: bool) -> Iterator[None]:
    was_busy = _gate.set_busy(busy)
    try:
        yield
    finally:
        _gate.set_busy(was_busy)


def held_back() -> contextlib.AbstractContextManager[None]:
    """No other thread forks while this one is in the block."""
    return _while(busy=True)


def allowed() -> contextlib.AbstractContextManager[None]:
    """Within `held_back`, a wait during which this thread holds nothing that a child would need."""
    return _while(busy=False)
