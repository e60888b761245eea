"""The interface of a store: what users see of one, and what builds need of one."""

from __future__ import annotations

import abc
import contextlib
import threading
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, Self

from cudalink import object_code
from cudalink.cache.base import BuildKey
from cudalink.errors import InputError, InputTypeError
from cudalink.options.values import is_cuda_core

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
