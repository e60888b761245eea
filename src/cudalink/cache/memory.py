"""The store that lives in the memory of one process."""

import functools
import threading
from collections import OrderedDict
from typing import Any, SupportsIndex

from cudalink.cache.base import BuildKey, ProgramCacheResource, Value, check_cap, key_bytes, value_bytes


class InMemoryProgramCache(ProgramCacheResource):
    """A cache that keeps its entries in memory. Threads may share it.

    A pickle holds the argument and no entries, so another process gets an empty cache of its own.

    Args:
        max_size_bytes: The most bytes that the values may take together, or None for no limit. Past the limit, the
            least recently used entries are removed. A value that is larger than the limit is not stored.

    Raises:
        InputError: If `max_size_bytes` is not positive.

    Example:
        >>> cache = InMemoryProgramCache(max_size_bytes=1 << 20)
        >>> program = Program("__global__ void k() {}", "c++", ProgramOptions(arch="sm_80"))
        >>> program.compile("ptx", cache=cache).code == program.compile("ptx", cache=cache).code
        True
        >>> cache.hits, cache.misses
        (1, 1)
    """

    # A pickle names the class by its public home, so that this file is free to move.
    __module__ = "cudalink.utils"

    _origin_in_reports = "memory"

    def __init__(self, *, max_size_bytes: int | None = None) -> None:
        self._cap = check_cap(max_size_bytes)
        self._entries: OrderedDict[bytes, bytes] = OrderedDict()
        self._notes: dict[str, bytes] = {}
        self._size = 0
        self._lock = threading.Lock()

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # A subclass may take other arguments, so it is pickled in Python's usual way.
        if type(self) is not InMemoryProgramCache:
            return super().__reduce_ex__(protocol)
        return functools.partial(InMemoryProgramCache, max_size_bytes=self._cap), ()

    def __getitem__(self, key: bytes | str) -> bytes:
        name = key if isinstance(key, BuildKey) else key_bytes(key)
        with self._lock:
            value = self._entries.get(name)
            if value is not None:
                self._entries.move_to_end(name)
        return self._finish_getitem(key, value)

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
        """Remove every entry."""
        with self._lock:
            self._entries.clear()
            self._notes.clear()
            self._size = 0

    def _read_build_notes(self, bucket: str) -> bytes:
        return self._notes.get(bucket, b"")

    def _write_build_notes(self, bucket: str, notes: bytes) -> None:
        self._notes[bucket] = notes
