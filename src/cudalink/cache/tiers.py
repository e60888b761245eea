"""The stores of one call, in order. This owns the counting, the locking and the back-off, so a store only keeps bytes.

No fault of a store ever fails a build.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from cudalink.cache.base import BuildKey, ProgramCacheResource, Store
from cudalink.errors import warn

if TYPE_CHECKING:
    from cudalink.cache.bundle import Bundle

# A store that is slow to fail is left alone for this many times as long, and twice that after each further failure.
_SLOW_FAILURE_SECONDS = 0.1
_PAUSE_FACTOR = 100

_Value = TypeVar("_Value")


class _Trouble:
    """What is known of a store that has failed. Holding the store keeps its address from being reused."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.slow_failures = 0
        self.reads_paused_until = 0.0
        self.writes_paused_until = 0.0

    def paused_until(self, action: str) -> float:
        """A store that is slow to write may still serve hits."""
        return self.reads_paused_until if action == "read" else self.writes_paused_until


_troubles: dict[object, _Trouble] = {}


class Tier:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._ours = store if isinstance(store, ProgramCacheResource) else None

    def _place(self) -> str:
        """The repr of somebody else's store could be all of its contents."""
        if self._ours is not None and self._ours._repr_names_a_place:
            return repr(self.store)
        return object.__repr__(self.store)

    def _guarded(self, action: str, work: Callable[..., _Value], *arguments: Any) -> _Value | None:
        start = time.monotonic()
        if _troubles and (trouble := _troubles.get(self._place())) and start < trouble.paused_until(action):
            return None
        try:
            return work(*arguments)
        except Exception as error:
            self._note_failure(action, error, time.monotonic() - start)
            return None

    def _note_failure(self, action: str, error: Exception, seconds: float) -> None:
        new = _Trouble(self.store)
        trouble = _troubles.setdefault(self._place(), new)
        is_slow = seconds > _SLOW_FAILURE_SECONDS and not (self._ours is not None and self._ours._limits_its_own_waits)
        if is_slow and trouble.paused_until(action) < time.monotonic():
            trouble.writes_paused_until = time.monotonic() + seconds * _PAUSE_FACTOR * 2**trouble.slow_failures
            if action == "read":
                trouble.reads_paused_until = trouble.writes_paused_until
            trouble.slow_failures += 1
        if trouble is new:
            warn(
                f"The cache {self._place()} cannot be {action} ({error}). Builds go on without it until that is fixed."
            )

    def _key(self, key: bytes) -> bytes:
        """Our own stores are told not to count this key, because one build may look up several."""
        return key if self._ours is None else BuildKey(key)

    def read(self, key: bytes) -> bytes | None:
        return self._guarded("read", self._read, key)

    def _read(self, key: bytes) -> bytes | None:
        data = self.store.get(self._key(key))
        return None if data is None else bytes(data)

    def write(self, key: bytes, value: bytes) -> bool:
        return bool(self.takes_writes and self._guarded("written", self._write, key, value))

    def _write(self, key: bytes, value: bytes) -> bool:
        self.store[self._key(key)] = value
        return True

    @property
    def takes_writes(self) -> bool:
        return self._ours is None or not self._ours._is_read_only

    def count(self, *, hit: bool) -> None:
        if self._ours is not None:
            self._ours._count(hit)

    def read_notes(self, shelf: str) -> bytes:
        if self._ours is None:
            return b""
        return self._guarded("read", self._ours._read_notes, shelf) or b""

    def write_notes(self, shelf: str, notes: bytes) -> None:
        if self._ours is not None and self.takes_writes:
            self._guarded("written", self._ours._write_notes, shelf, notes)

    def lock(self, key: bytes, held: contextlib.ExitStack) -> bool:
        """Take the store's lock on a key, if it has one, until `held` is closed."""
        if self._ours is None or not self.takes_writes:
            return False
        lock = self._guarded("locked", self._ours._exclusive, key)
        if lock is None:
            return False
        held.enter_context(lock)
        return True


class Tiers:
    """Bundles are asked before the stores, because they answer with no toolchain."""

    def __init__(self, stores: Sequence[Store] = (), bundles: Sequence[Bundle] = ()) -> None:
        self.stores = [Tier(store) for store in stores]
        self.bundles = bundles

    def has_disk(self) -> bool:
        """cuda.core's store of that name counts too."""
        classes = (cls for tier in self.stores for cls in type(tier.store).__mro__)
        return any(cls.__name__ == "FileStreamProgramCache" for cls in classes)

    @contextlib.contextmanager
    def exclusive(self, key: bytes) -> Iterator[None]:
        """Keep others from building this key. The last tier is shared most widely, so its lock is the one to take."""
        from cudalink.cache import threads

        with contextlib.ExitStack() as held:
            held.enter_context(threads.exclusive((id(self.stores[0].store), key)))
            any(tier.lock(key, held) for tier in reversed(self.stores))
            yield
