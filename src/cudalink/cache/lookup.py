"""Finds the result of a plan in the stores, and writes it there after a miss.

A result that read no header is stored directly under the plan's key. A result that read headers takes two entries:

    the plan's key                  ->  a list of manifests, newest first
    SHA-256 of the key + a manifest ->  the result that was built from the headers in that manifest

A lookup serves the result of the first manifest that matches the disk. The list keeps earlier manifests too, so
switching a header back to its earlier text finds the earlier result.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cudalink.backends.base import Result
from cudalink.cache import base, entry
from cudalink.cache.base import BuildKey, ProgramCacheResource, guarded, write_guarded
from cudalink.cache.key import Roots, circumstances_of, exact_key_of, key_of, literal_key_of
from cudalink.cpp.manifest import Manifest
from cudalink.plans import Plan

if TYPE_CHECKING:
    from cudalink.report import ReportedOrigin

_MANIFESTS_KEPT = 32


class Lookup:
    """The entries of one plan in a list of stores. No method fails because a store does.

    Attributes:
        plan: The plan whose result is wanted.
        stores: The stores, in the order in which they are asked.
        circumstances: The library builds and the working directory that went into the key.
        key: The plan's cache key.
        found_in: After a hit, the kind of store that had the result, such as "disk".
        changed_header: After `find`, a header that kept an entry from being served, if there was such a header.
        found_outdated: After `find`, whether it passed over an entry that an earlier version of cudalink may
            have got wrong.
    """

    found_in: ReportedOrigin = "store"
    changed_header: str | None = None
    found_outdated = False
    # The latest manifest that was written, and its stored form. Making that is slow, and every store needs the same.
    _packed: tuple[Manifest, bytes] | None = None

    def __init__(self, plan: Plan, stores: Sequence[ProgramCacheResource]) -> None:
        self.plan = plan
        self.stores = stores
        self.circumstances = circumstances_of(plan.job)
        self.key = key_of(plan, self.circumstances)

    def find(self, *, with_older_keys: bool = True) -> Result | None:
        """Return the first stored result whose headers are unchanged, or None.

        A hit is counted, and is copied into the stores that come before the store that had it. A miss is not counted,
        because the caller looks again once it has the lock. `with_older_keys` also tries the key that 0.1.0 used.
        """
        missed: list[ProgramCacheResource] = []
        for store in self.stores:
            result = self._find_under(store, self.key)
            if result is None and with_older_keys:
                result = self._find_under(store, literal_key_of(self.plan))
            if result is not None:
                store._count_lookup(True)
                self.found_in = store._origin_in_reports
                for earlier in missed:
                    earlier._count_lookup(False)
                    self.write(earlier, result)
                return result
            missed.append(store)
        return None

    def count_miss(self) -> None:
        """Add one to the `misses` of every store."""
        for store in self.stores:
            store._count_lookup(False)

    def lock(self, wait: float | None) -> contextlib.AbstractContextManager[None]:
        """Return a lock that keeps others from building the same plan. After `wait` seconds, it lets the caller in."""
        return base.exclusive(self.stores, self.key, wait)

    @property
    def has_disk_store(self) -> bool:
        return any(store._is_disk_cache for store in self.stores)

    def write(self, store: ProgramCacheResource, result: Result) -> bool:
        """Write the plan's result to a store, and return whether that succeeded."""
        manifest = result.manifest
        if manifest is None or not (manifest.files or manifest.searched):
            return write_guarded(store, self.key, entry.encode_result(self.key, self._roots.shorten_result(result)))
        # Shortening a manifest reads the user's headers, which may be gone by now.
        with contextlib.suppress(OSError):
            if self._packed is None or self._packed[0] is not manifest:
                self._packed = manifest, self._roots.shorten(manifest).pack()
            _, packed = self._packed
            result = self._roots.shorten_result(result)
            count = _write_with_manifest(store, self.key, packed, result)
            # Programs that differ only in their folders share a key, and may push each other's manifests out of its
            # list. So once the list overflows, each program also gets a list under a key that has its folders in it.
            if count > _MANIFESTS_KEPT and (exact_key := exact_key_of(self.plan)) != self.key:
                _write_with_manifest(store, exact_key, packed, result)
            return count > 0
        return False

    @functools.cached_property
    def _roots(self) -> Roots:
        return Roots(self.plan.job)

    def _find_under(self, store: ProgramCacheResource, key: bytes) -> Result | None:
        """Return the result that one key leads to in one store, directly or through a manifest."""
        found = _read_entry(store, key)
        if found is None:
            return None
        if found.result is not None:
            return self._result_to_serve(found, None)
        result = self._follow_manifests(store, key, found.manifests)
        if result is None and len(found.manifests) == _MANIFESTS_KEPT and key == self.key:
            # The list is full, so `write` may have started another.
            exact_key = exact_key_of(self.plan)
            if overflow := _read_entry(store, exact_key):
                return self._follow_manifests(store, exact_key, overflow.manifests)
        return result

    def _follow_manifests(self, store: ProgramCacheResource, key: bytes, manifests: Sequence[bytes]) -> Result | None:
        """Return the result of the first manifest that matches the disk and whose result can be served."""
        digests: dict[str, bytes] = {}
        for packed in manifests:
            manifest, changed = self._roots.check(packed, digests)
            if changed is not None:
                self.changed_header = self.changed_header or changed
                continue
            found = _read_entry(store, _result_key(key, packed))
            if found and (result := self._result_to_serve(found, manifest)):
                return result._replace(manifest=manifest)
        return None

    def _result_to_serve(self, found: entry.CacheEntry, manifest: Manifest | None) -> Result | None:
        """Return an entry's result with the log that a build would give now, or None if it has to be built again."""
        result = found.result
        if result is None:
            return None
        # A NUL marks a folder that was stored as its role.
        if "\0" in result.log or "\0" in "".join(result.flags):
            result = self._roots.expand_result(result)
        job = self.plan.job
        if entry.is_outdated(found.version, job, result, manifest):
            self.found_outdated = True
            return None
        if found.version >= entry.TRUSTED_SINCE:
            return result
        from cudalink.cache import older_releases

        if not older_releases.can_trust(found.version, job, result, manifest):
            self.found_outdated = True
            return None
        return result._replace(log=older_releases.log_with_remarks(job, result._replace(manifest=manifest)))


def _read_entry(store: ProgramCacheResource, key: bytes) -> entry.CacheEntry | None:
    """Return the entry under a key, or None if it is absent or damaged, or if the store fails."""
    data = guarded(store, "read", store.get, BuildKey(key))
    return None if data is None else entry.decode(key, data)


def _write_with_manifest(store: ProgramCacheResource, key: bytes, packed: bytes, result: Result) -> int:
    """Store a result, and put its manifest first in the key's list.

    Return how long the list would be with no limit, or 0 if the result could not be stored.
    """
    result_key = _result_key(key, packed)
    if not write_guarded(store, result_key, entry.encode_result(result_key, result)):
        return 0
    manifests = [packed]
    if earlier := _read_entry(store, key):
        manifests += [other for other in earlier.manifests if other != packed]
    write_guarded(store, key, entry.encode_manifests(key, manifests[:_MANIFESTS_KEPT]))
    return len(manifests)


def _result_key(key: bytes, packed_manifest: bytes) -> bytes:
    return hashlib.sha256(key + packed_manifest).digest()
