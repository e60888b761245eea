"""The store that lives in one process."""

import threading
from collections import OrderedDict

from cudalink.cache.base import CountingTier, ProgramCacheResource, Tier, Value, check_cap, key_bytes, value_bytes


class InMemoryProgramCache(ProgramCacheResource):
    """Keeps entries in memory, dropping the least recently used once their values exceed `max_size_bytes`."""

    def __init__(self, *, max_size_bytes: int | None = None) -> None:
        self._cap = check_cap(max_size_bytes)
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()
        self._notes: dict[str, bytes] = {}
        self._size = 0
        self._lock = threading.Lock()

    def __getitem__(self, key: bytes | str) -> bytes:
        name = key_bytes(key)
        with self._lock:
            if (value := self._entries.get(name)) is not None:
                self._entries.move_to_end(name)
        return self._found(key, value)

    def __setitem__(self, key: bytes | str, value: Value) -> None:
        name = key_bytes(key)
        data = value_bytes(value)
        with self._lock:
            self._size -= len(self._entries.pop(name, b""))
            if self._cap is None or len(data) <= self._cap:
                self._entries[name] = data
                self._size += len(data)
            while self._cap is not None and self._size > self._cap:
                _, oldest = self._entries.popitem(last=False)
                self._size -= len(oldest)

    def __delitem__(self, key: bytes | str) -> None:
        with self._lock:
            self._size -= len(self._entries.pop(key_bytes(key)))

    def __len__(self) -> int:
        return len(self._entries)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._notes.clear()
            self._size = 0

    def _as_cudalink_tier(self) -> Tier:
        return _MemoryTier(self)


class _MemoryTier(CountingTier):
    store: InMemoryProgramCache

    def read_notes(self, shelf: str) -> bytes:
        return self.store._notes.get(shelf, b"")

    def write_notes(self, shelf: str, notes: bytes) -> None:
        self.store._notes[shelf] = notes
