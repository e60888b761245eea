"""The interface of a store: what users see of one, and what builds need of one."""

from __future__ import annotations

import abc
import collections
import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, Self, TypeVar

from cudalink import object_code
from cudalink.errors import InputError, InputTypeError, warn
from cudalink.files import LONGEST_WAIT
from cudalink.options.table import is_cuda_core

# Stores that pickle their keys have the name of this module in them.


class BuildKey(bytes):
    """A key that a build uses. A store leaves it out of its counts, because one build may look up several."""


# The interface of a store: what users see of one, and what builds need of one.

Value = bytes | bytearray | memoryview | object_code.ObjectCode
Lock = contextlib.AbstractContextManager[object]

_counter_lock = threading.Lock()


class Store(Protocol):
    """All that a build needs of a store. `key` is 32 bytes, and `value` is bytes."""

    def get(self, key: Any, /) -> bytes | None: ...
    def __setitem__(self, key: Any, value: Any, /) -> None: ...


class Tier:
    """A store as builds use it. This class serves any `Store`, and cudalink's own stores offer more in subclasses.

    Any method may raise. A store that `is_on_disk` turns the PCH on. One that `limits_its_waits` is never left alone
    for being slow to fail.
    """

    is_read_only = False
    is_on_disk = False
    limits_its_waits = False

    def __init__(self, store: Store) -> None:
        self.store = store

    @property
    def name(self) -> str:
        """What messages call it. The repr of somebody else's store could be all of its contents."""
        return object.__repr__(self.store)

    def read(self, key: bytes) -> bytes | None:
        data = self.store.get(key)
        return None if data is None else bytes(data)

    def write(self, key: bytes, value: bytes) -> None:
        self.store[key] = value

    def count(self, *, hit: bool) -> None:
        """Count one build, which may have read several keys."""

    def lock(self, key: bytes, wait: float) -> Lock | None:
        """A lock that keeps other processes from building the same key, if one can be had in `wait` seconds."""
        return None

    def read_notes(self, shelf: str) -> bytes:
        """Notes explain misses. They are not entries, and a store need not keep them."""
        return b""

    def write_notes(self, shelf: str, notes: bytes) -> None:
        """Replace the notes on one of 256 shelves."""


class CountingTier(Tier):
    store: ProgramCacheResource

    def read(self, key: bytes) -> bytes | None:
        return self.store.get(BuildKey(key))

    def write(self, key: bytes, value: bytes) -> None:
        self.store[BuildKey(key)] = value

    def count(self, *, hit: bool) -> None:
        self.store._count(hit)


def tier_of(store: Store) -> Tier:
    if isinstance(store, ProgramCacheResource):
        return store._as_cudalink_tier()
    tier = Tier(store)
    tier.is_on_disk = is_cuda_core(store, "FileStreamProgramCache")
    return tier


class ProgramCacheResource(abc.ABC):
    """A mapping from keys to bytes. A str key stands for its UTF-8 encoding.

    There is no ``in``: the entry could be gone before it is read. Use `get`.
    `hits` and `misses` count this object's lookups, one per compile or link.
    """

    hits: int = 0
    misses: int = 0

    @abc.abstractmethod
    def __getitem__(self, key: bytes | str) -> bytes:
        """The stored bytes. Raises KeyError."""

    @abc.abstractmethod
    def __setitem__(self, key: bytes | str, value: Value) -> None:
        """Store bytes, or the code of an ObjectCode."""

    @abc.abstractmethod
    def __delitem__(self, key: bytes | str) -> None:
        """Remove an entry. Raises KeyError."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of entries."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Remove every entry."""

    def get(self, key: bytes | str, default: bytes | None = None) -> bytes | None:
        """The stored bytes, or `default`."""
        try:
            return self[key]
        except KeyError:
            return default

    def update(self, items: Mapping[Any, Value] | Iterable[tuple[bytes | str, Value]], /) -> None:
        """Store several entries, one after the other."""
        pairs = items.items() if hasattr(items, "items") else items
        for key, value in pairs:
            self[key] = value

    def close(self) -> None:  # noqa: B027
        """Release what the store holds open. It can be used again afterwards."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _count(self, hit: bool) -> None:
        with _counter_lock:
            if hit:
                self.hits += 1
            else:
                self.misses += 1

    def _found(self, key: bytes | str, value: bytes | None) -> bytes:
        if not isinstance(key, BuildKey):
            self._count(value is not None)
        if value is None:
            raise KeyError(key)
        return value

    def _as_cudalink_tier(self) -> Tier:
        return CountingTier(self)


def key_bytes(key: object) -> bytes:
    if isinstance(key, (bytes, bytearray)):
        return bytes(key)
    if isinstance(key, str):
        return key.encode()
    raise InputTypeError(f"A cache key must be bytes or str, not {type(key).__name__}.")


def value_bytes(value: object) -> bytes:
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, object_code.ObjectCode) or is_cuda_core(value, "ObjectCode"):
        return object_code.content(object_code.coerce(value))
    raise InputTypeError(f"A cache value must be bytes or an ObjectCode, not {type(value).__name__}.")


def check_cap(max_size_bytes: int | None) -> int | None:
    if max_size_bytes is not None and max_size_bytes <= 0:
        raise InputError(f"max_size_bytes must be positive, or None for no limit; it is {max_size_bytes}.")
    return max_size_bytes


# Using stores so that no fault of one ever fails a build. This owns the back-off and the locking.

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
