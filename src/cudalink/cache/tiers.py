"""Using stores so that no fault of one ever fails a build. This owns the back-off and the locking."""

import collections
import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, TypeVar

from cudalink.cache.stores.base import Tier
from cudalink.errors import warn
from cudalink.files.locks import LONGEST_WAIT

# A store that is slow to fail is left alone for this many times as long, and twice that after each further failure.
# A success at the same action ends the doubling.
_SLOW_FAILURE_SECONDS = 0.1
_PAUSE_FACTOR = 100
# The time that a lock took to fail may have gone into waiting for its holder, so no more than this counts.
_SLOWEST_LOCK_FAILURE_SECONDS = 1.0

_Action = Literal["read", "written", "locked"]
_Value = TypeVar("_Value")


class _Trouble:
    """What is known of a store that has failed. Holding its tier keeps its address from being reused."""

    def __init__(self, tier: Tier) -> None:
        self.tier = tier
        self.slow_failures: collections.Counter[_Action] = collections.Counter()
        self.reads_paused_until = 0.0
        self.writes_paused_until = 0.0

    def is_paused(self, action: _Action) -> bool:
        """A store that is slow to write may still serve hits."""
        return time.monotonic() < (self.reads_paused_until if action == "read" else self.writes_paused_until)

    def pause(self, action: _Action, seconds_to_fail: float) -> None:
        until = time.monotonic() + seconds_to_fail * _PAUSE_FACTOR * 2 ** self.slow_failures[action]
        self.slow_failures[action] += 1
        self.writes_paused_until = max(self.writes_paused_until, until)
        if action == "read":
            self.reads_paused_until = until


_troubles: dict[str, _Trouble] = {}
_thread_locks: weakref.WeakValueDictionary[object, threading.Semaphore] = weakref.WeakValueDictionary()
_thread_locks_guard = threading.Lock()


def guarded(tier: Tier, action: _Action, work: Callable[[], _Value]) -> _Value | None:
    """What `work` returns, or None if the store fails, is being left alone, or is read-only and would be changed."""
    if action != "read" and tier.is_read_only:
        return None
    trouble = _troubles.get(tier.name) if _troubles else None
    if trouble and trouble.is_paused(action):
        return None
    start = time.monotonic()
    try:
        value = work()
    except Exception as error:
        _note_failure(tier, action, error, time.monotonic() - start)
        return None
    if trouble:
        trouble.slow_failures[action] = 0
    return value


def _note_failure(tier: Tier, action: _Action, error: Exception, seconds: float) -> None:
    new = _Trouble(tier)
    trouble = _troubles.setdefault(tier.name, new)
    if action == "locked":
        seconds = min(seconds, _SLOWEST_LOCK_FAILURE_SECONDS)
    if seconds > _SLOW_FAILURE_SECONDS and not tier.limits_its_waits and not trouble.is_paused(action):
        trouble.pause(action, seconds)
    if trouble is new:
        warn(f"The cache {tier.name} cannot be {action} ({error}). Builds go on without it until that is fixed.")


def read(tier: Tier, key: bytes) -> bytes | None:
    return guarded(tier, "read", lambda: tier.read(key))


def write(tier: Tier, key: bytes, value: bytes) -> bool:
    def work() -> bool:
        tier.write(key, value)
        return True

    return bool(guarded(tier, "written", work))


@contextlib.contextmanager
def exclusive(tiers: Sequence[Tier], key: bytes, wait: float | None = None) -> Iterator[None]:
    """Keep other threads and processes from building this key. After `wait` seconds in all, go on without a lock."""
    deadline = time.monotonic() + (LONGEST_WAIT if wait is None else min(wait, LONGEST_WAIT))

    def time_left() -> float:
        return max(0.0, deadline - time.monotonic())

    with _thread_locks_guard:
        thread_lock = _thread_locks.setdefault((os.getpid(), id(tiers[0].store), key), threading.Semaphore())
    with contextlib.ExitStack() as held:
        if thread_lock.acquire(timeout=time_left()):
            held.callback(thread_lock.release)
        # The last tier is shared most widely, so its lock is the one to take.
        for tier in reversed(tiers):
            if lock := guarded(tier, "locked", functools.partial(tier.lock, key, time_left())):
                held.enter_context(lock)
                break
        yield
