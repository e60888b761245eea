"""One plan's entries in one store. No fault of a store ever fails a build."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cudalink.backends.base import Result
from cudalink.cache import entry
from cudalink.cache.base import BuildKey, ProgramCacheResource, Store
from cudalink.cache.disk import FileStreamProgramCache
from cudalink.cache.key import first_key_of, key_of
from cudalink.errors import warn
from cudalink.plans import Plan

if TYPE_CHECKING:
    from cudalink.includes.manifest import Manifest

_MANIFESTS_KEPT = 32
# Holding each store keeps its address, which is part of its name here, from being reused.
_warned: dict[str, Store] = {}


class Lookup:
    def __init__(self, plan: Plan, store: Store) -> None:
        self._plan = plan
        self._store = store
        self._our_store = store if isinstance(store, ProgramCacheResource) else None
        self._key = key_of(plan)

    def find(self) -> Result | None:
        """The stored result, if its headers are unchanged. It counts as a hit."""
        result = self._find_under(self._key) or self._find_under(first_key_of(self._plan))
        if result is not None:
            self._count(hit=True)
        return result

    def _find_under(self, key: bytes) -> Result | None:
        found = self._read(key)
        if found is None:
            return None
        return self._trusted(found, None) or self._follow(key, found.manifests)

    def _follow(self, key: bytes, manifests: Sequence[bytes]) -> Result | None:
        from cudalink.cache.manifests import unpack_manifest

        digests: dict[str, bytes] = {}
        for packed in manifests:
            manifest = unpack_manifest(packed)
            if manifest.first_change(digests) is not None:
                continue
            found = self._read(_result_key(key, packed))
            if found is not None and (result := self._trusted(found, manifest)):
                return result
        return None

    def _trusted(self, found: entry.Entry, manifest: Manifest | None) -> Result | None:
        if found.result is None or found.version > 1:
            return found.result
        from cudalink.cache.first_release import can_trust

        if can_trust(self._plan.job, found.result, manifest):
            return found.result
        return None

    def count_miss(self) -> None:
        self._count(hit=False)

    def _count(self, *, hit: bool) -> None:
        if self._our_store is not None:
            self._our_store._count(hit)

    def exclusive(self) -> contextlib.AbstractContextManager[object]:
        """Keeps other threads and processes from building this key, as far as the store allows."""
        from cudalink.cache import threads

        lock = None
        if self._our_store is not None:
            with contextlib.suppress(OSError):
                lock = self._our_store._exclusive(self._key)
        return lock or threads.exclusive((id(self._store), self._key))

    def save(self, result: Result) -> None:
        manifest = result.manifest
        if manifest is not None and manifest.doubt:
            log_not_cached(self._plan, manifest.doubt)
        elif key_of(self._plan) != self._key:
            log_not_cached(self._plan, "the library or the working directory changed during the build")
        else:
            try:
                self._write(result)
            except Exception as error:
                self._warn_once("written", error)

    def _write(self, result: Result) -> None:
        manifest = result.manifest
        if manifest is None or not (manifest.files or manifest.places):
            self._store[self._for_store(self._key)] = entry.encode_result(self._key, result)
            return
        from cudalink.cache.manifests import pack_manifest

        packed = pack_manifest(manifest)
        result_key = _result_key(self._key, packed)
        self._store[self._for_store(result_key)] = entry.encode_result(result_key, result)
        manifests = [packed]
        if earlier := self._read(self._key):
            manifests += [other for other in earlier.manifests if other != packed]
        self._store[self._for_store(self._key)] = entry.encode_manifests(self._key, manifests[:_MANIFESTS_KEPT])

    def _for_store(self, key: bytes) -> bytes:
        """Our own stores are told not to count this key, because one build may look up several."""
        if self._our_store is not None:
            return BuildKey(key)
        return key

    def _read(self, key: bytes) -> entry.Entry | None:
        try:
            data = self._store.get(self._for_store(key))
            if data is None:
                return None
            return entry.decode(key, bytes(data))
        except Exception as error:
            self._warn_once("read", error)
            return None

    def _warn_once(self, action: str, error: Exception) -> None:
        # The repr of somebody else's store could be all of its contents.
        name = object.__repr__(self._store)
        if isinstance(self._store, FileStreamProgramCache):
            name = repr(self._store)
        if name not in _warned:
            _warned[name] = self._store
            warn(
                f"The cache {name} cannot be {action} ({error}). Builds go on, and are not cached until that is fixed."
            )


def is_on_disk(store: Store | None) -> bool:
    """cuda.core's store of that name counts too."""
    return any(cls.__name__ == "FileStreamProgramCache" for cls in type(store).__mro__)


def _result_key(key: bytes, packed_manifest: bytes) -> bytes:
    return hashlib.sha256(key + packed_manifest).digest()


def log_not_cached(plan: Plan, reason: str) -> None:
    # A hit never logs, and this import would slow a warm start.
    import logging

    logging.getLogger("cudalink.cache").debug("'%s' is not cached: %s", plan.job.name, reason)
