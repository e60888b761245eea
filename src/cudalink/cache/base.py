"""The interface of a store, and the way in which builds use stores.

`ProgramCacheResource` is the base class of the stores. Its public methods are the mapping that users see. Its private
members are the little else that builds need, such as a lock, and each has a default. Users may also pass any object
that has ``get`` and ``__setitem__``, which `as_cache_resource` wraps, so that the rest of cudalink sees only one type.

A cache only saves time, so a fault of a store must never fail a build. Builds therefore reach a store through
`guarded`, which turns an exception into one warning, and which pauses a store that is slow to fail.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self, TypeGuard, TypeVar

from cudalink import object_code
from cudalink.errors import InputError, InputTypeError, warn
from cudalink.files import LONGEST_WAIT
from cudalink.options.table import is_cuda_core

if TYPE_CHECKING:
    from cudalink.report import ReportedOrigin

Value = bytes | bytearray | memoryview | object_code.ObjectCode
BuildLock = contextlib.AbstractContextManager[object]

_counter_lock = threading.Lock()


class Store(Protocol):
    """The two methods that an object needs in order to be passed as ``cache=``.

    A build passes keys of 32 bytes, and values that are bytes. If either method raises, cudalink warns once and builds
    without the store. A plain dict qualifies, and so do the stores of cuda.core.

    Example:
        >>> store = {}
        >>> code = Program("__global__ void k() {}", "c++", ProgramOptions(arch="sm_80")).compile("ptx", cache=store)
        >>> len(store)
        1
    """

    def get(self, key: Any, /) -> bytes | None:
        """Return the value that is stored under `key`, or None if there is no such value."""

    def __setitem__(self, key: Any, value: Any, /) -> None:
        """Store `value` under `key`, in place of any earlier value."""


class ProgramCacheResource(abc.ABC):
    """The base class of cudalink's stores: a mapping from keys to bytes.

    A key is bytes or str, and a str stands for its UTF-8 encoding. There is no ``in``, because another process could
    remove the entry between the test and the read. Use `get`. A store is a context manager, which calls `close`.

    To write a store of your own, define the five abstract methods. A `Store` needs only two, but counts nothing.

    Attributes:
        hits: How many lookups through this object found an entry. A compile or a link counts as one lookup.
        misses: How many lookups through this object found no entry.

    Example:
        >>> store = InMemoryProgramCache()
        >>> isinstance(store, ProgramCacheResource)
        True
        >>> store["key"] = b"value"
        >>> store.get("key"), store.get("other"), store.hits, store.misses
        (b'value', None, 1, 1)
    """

    hits: int = 0
    misses: int = 0

    @abc.abstractmethod
    def __getitem__(self, key: bytes | str) -> bytes:
        """Return the bytes that are stored under `key`. Raises KeyError if there is no such entry."""

    @abc.abstractmethod
    def __setitem__(self, key: bytes | str, value: Value) -> None:
        """Store bytes, or the code of an ObjectCode, under `key`."""

    @abc.abstractmethod
    def __delitem__(self, key: bytes | str) -> None:
        """Remove the entry under `key`. Raises KeyError if there is no such entry."""

    @abc.abstractmethod
    def __len__(self) -> int:
        """Return the number of entries."""

    @abc.abstractmethod
    def clear(self) -> None:
        """Remove every entry."""

    def get(self, key: bytes | str, default: bytes | None = None) -> bytes | None:
        """Return the bytes that are stored under `key`, or `default` if there is no such entry."""
        try:
            return self[key]
        except KeyError:
            return default

    def update(self, items: Mapping[Any, Value] | Iterable[tuple[bytes | str, Value]], /) -> None:
        """Store the entries of a mapping, or a sequence of (key, value) pairs, one after the other."""
        pairs = items.items() if hasattr(items, "items") else items
        for key, value in pairs:
            self[key] = value

    def close(self) -> None:  # noqa: B027
        """Release what the store holds open, such as a connection. The store can be used again afterwards."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # The rest is what builds need besides the mapping. These members are for all of `cudalink.cache`, and not for
    # users. Their names are long so that they do not collide with the attributes of a user's subclass.

    _origin_in_reports: ReportedOrigin = "store"
    """The `BuildReport.origin` of a result that this store has served."""
    _is_disk_cache = False
    """Whether the entries are files. A disk cache also turns on precompiled headers."""
    _refuses_build_writes = False
    """Whether the store is read-only, so that a build must neither write to it nor lock it."""
    _bounds_its_own_waits = False
    """Whether the store avoids repeating a slow failure by itself, so that `guarded` need not pause it."""

    def _name_in_warnings(self) -> str:
        """Return a name that identifies the store. The repr of a user's store could be all of its contents."""
        return object.__repr__(self)

    def _lock_for_build(self, key: bytes, wait: float) -> BuildLock | None:
        """Return a lock that keeps other processes from building `key`, or None if the store has none to give.

        The wait for another holder of the lock lasts at most `wait` seconds.
        """
        return None

    def _read_build_notes(self, bucket: str) -> bytes:
        """Return the notes in one of 256 buckets, "00" to "ff". Notes only explain misses: see `misses`."""
        return b""

    def _write_build_notes(self, bucket: str, notes: bytes) -> None:  # noqa: B027
        """Replace the notes in a bucket. Notes are not entries, and a store need not keep them."""

    def _count_lookup(self, hit: bool) -> None:
        with _counter_lock:
            if hit:
                self.hits += 1
            else:
                self.misses += 1

    def _finish_getitem(self, key: bytes | str, value: bytes | None) -> bytes:
        """Count a user's own lookup, and return the `value` that it found. Raises KeyError if `value` is None."""
        if not isinstance(key, BuildKey):
            self._count_lookup(value is not None)
        if value is None:
            raise KeyError(key)
        return value


class BuildKey(bytes):
    """A key that a build uses. Reading it counts as no hit or miss, because one build may read several keys.

    Never rename or move this class. A user's store that pickles its keys has its full name in every stored key.
    """


def is_store(item: object) -> TypeGuard[Store]:
    """Return whether an object has the methods of a `Store`."""
    return hasattr(item, "get") and hasattr(item, "__setitem__")


def as_cache_resource(store: Store) -> ProgramCacheResource:
    """Return the store itself if it is a ProgramCacheResource, and otherwise a wrapper that makes it one."""
    # This is isinstance, but several times quicker, and it leaves out a class that is only registered with the ABC.
    if ProgramCacheResource in type(store).__mro__:
        return store  # type: ignore[return-value]
    return _ForeignStore(store)


class _ForeignStore(ProgramCacheResource):
    """Wraps a store that does not derive from ProgramCacheResource, such as a dict or one of cuda.core's stores.

    Builds only read and write entries, so the wrapped store needs no other method.
    """

    def __init__(self, store: Any) -> None:
        self._store = store
        self._is_disk_cache = is_cuda_core(store, "FileStreamProgramCache")

    def __getitem__(self, key: bytes | str) -> bytes:
        value = self.get(key)
        if value is None:
            raise KeyError(key)
        return value

    def get(self, key: bytes | str, default: bytes | None = None) -> bytes | None:
        value = self._store.get(key_bytes(key))
        return default if value is None else bytes(value)

    def __setitem__(self, key: bytes | str, value: Value) -> None:
        self._store[key_bytes(key)] = value

    def __delitem__(self, key: bytes | str) -> None:
        del self._store[key_bytes(key)]

    def __len__(self) -> int:
        return len(self._store)

    def clear(self) -> None:
        self._store.clear()

    def _name_in_warnings(self) -> str:
        return object.__repr__(self._store)


def key_bytes(key: object) -> bytes:
    """Return a key as plain bytes, or raise if it has the wrong type."""
    if isinstance(key, (bytes, bytearray)):
        return bytes(key)
    if isinstance(key, str):
        return key.encode()
    raise InputTypeError(f"A cache key must be bytes or str, not {type(key).__name__}.")


def value_bytes(value: object) -> bytes:
    """Return the bytes to store for a value, or raise if it has the wrong type."""
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if isinstance(value, object_code.ObjectCode) or is_cuda_core(value, "ObjectCode"):
        return object_code.content(object_code.coerce(value))
    raise InputTypeError(f"A cache value must be bytes or an ObjectCode, not {type(value).__name__}.")


def check_cap(max_size_bytes: int | None) -> int | None:
    """Return a store's size cap, or raise if it is not positive."""
    if max_size_bytes is not None and max_size_bytes <= 0:
        raise InputError(f"max_size_bytes must be positive, or None for no limit; it is {max_size_bytes}.")
    return max_size_bytes


# How builds use a store.

# A failure that takes longer than this pauses the store. Otherwise a frozen server would cost every build a timeout.
_SLOW_FAILURE_SECONDS = 0.1
# The pause lasts this many times as long as the failure took. It doubles with each further slow failure of the same
# action, until that action succeeds.
_PAUSE_FACTOR = 100
# The time that a lock took to fail may have gone into waiting for its holder, so no more than this counts.
_SLOWEST_LOCK_FAILURE_SECONDS = 1.0

# Each of these completes the warning "The cache ... cannot be".
_Action = Literal["read", "written", "locked"]
_Returned = TypeVar("_Returned")

_failures_by_store: dict[str, _StoreFailures] = {}
_thread_locks: weakref.WeakValueDictionary[object, threading.Semaphore] = weakref.WeakValueDictionary()
_thread_locks_guard = threading.Lock()


def guarded(
    store: ProgramCacheResource, action: _Action, work: Callable[..., _Returned], *arguments: object
) -> _Returned | None:
    """Return ``work(*arguments)``, which uses the store, or None if that raises. A store's first failure warns.

    The work is skipped, and the answer is None, if the store is paused, or if it is read-only and would be changed.
    """
    if action != "read" and store._refuses_build_writes:
        return None
    failures = _failures_by_store.get(store._name_in_warnings()) if _failures_by_store else None
    if failures and failures.is_paused(action):
        return None
    start = time.monotonic()
    try:
        returned = work(*arguments)
    except Exception as error:
        _record_failure(store, action, error, time.monotonic() - start)
        return None
    if failures:
        failures.slow_in_a_row[action] = 0
    return returned


def write_guarded(store: ProgramCacheResource, key: bytes, value: bytes) -> bool:
    """Write an entry for a build, and return whether that succeeded."""

    def write() -> bool:
        store[BuildKey(key)] = value
        return True

    return bool(guarded(store, "written", write))


@contextlib.contextmanager
def exclusive(stores: Sequence[ProgramCacheResource], key: bytes, wait: float | None = None) -> Iterator[None]:
    """Keep other threads and processes from building `key` while the block runs.

    After waiting for `wait` seconds in all, the block runs without the locks. At worst, the key is then built twice.
    """
    deadline = time.monotonic() + (LONGEST_WAIT if wait is None else min(wait, LONGEST_WAIT))

    def time_left() -> float:
        return max(0.0, deadline - time.monotonic())

    # The process ID keeps a forked child from waiting for a thread that exists only in its parent.
    lock_name = (os.getpid(), stores[0]._name_in_warnings(), key)
    with _thread_locks_guard:
        thread_lock = _thread_locks.setdefault(lock_name, threading.Semaphore())
    with contextlib.ExitStack() as held:
        if thread_lock.acquire(timeout=time_left()):
            held.callback(thread_lock.release)
        # The last store is shared most widely, so its lock keeps out the most builders.
        for store in reversed(stores):
            if lock := guarded(store, "locked", store._lock_for_build, key, time_left()):
                held.enter_context(lock)
                break
        yield


class _StoreFailures:
    """The record of a store that has failed: how often it was slow to fail, and until when it is paused."""

    def __init__(self, store: ProgramCacheResource) -> None:
        # A store's name may contain its address. Keeping the store alive keeps another from getting that address.
        self._store = store
        self.slow_in_a_row: collections.Counter[_Action] = collections.Counter()
        self._reads_paused_until = 0.0
        self._writes_paused_until = 0.0

    def is_paused(self, action: _Action) -> bool:
        if action == "read":
            return time.monotonic() < self._reads_paused_until
        return time.monotonic() < self._writes_paused_until

    def pause(self, action: _Action, seconds_to_fail: float) -> None:
        """Pause writes and locks. Pause reads only if a read failed: a store that cannot write may still serve hits."""
        until = time.monotonic() + seconds_to_fail * _PAUSE_FACTOR * 2 ** self.slow_in_a_row[action]
        self.slow_in_a_row[action] += 1
        self._writes_paused_until = max(self._writes_paused_until, until)
        if action == "read":
            self._reads_paused_until = until


def _record_failure(store: ProgramCacheResource, action: _Action, error: Exception, seconds: float) -> None:
    """Pause the store if it was slow to fail, and warn if this is its first failure."""
    name = store._name_in_warnings()
    new_record = _StoreFailures(store)
    failures = _failures_by_store.setdefault(name, new_record)
    if action == "locked":
        seconds = min(seconds, _SLOWEST_LOCK_FAILURE_SECONDS)
    if seconds > _SLOW_FAILURE_SECONDS and not store._bounds_its_own_waits and not failures.is_paused(action):
        failures.pause(action, seconds)
    if failures is new_record:
        warn(f"The cache {name} cannot be {action} ({error}). Builds go on without it until that is fixed.")
