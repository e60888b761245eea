"""Running a plan through a store. No fault of a store ever fails a build."""

from __future__ import annotations

import hashlib

from cudalink.backends.job import Result
from cudalink.cache import entry
from cudalink.cache.base import BuildKey, ProgramCacheResource
from cudalink.errors import warn

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from contextlib import AbstractContextManager

    from cudalink.cache.settings import Store
    from cudalink.plans import Plan

_MANIFESTS_KEPT = 32
_warned: dict[str, Store] = {}  # holding a store keeps its address from being reused


def build(plan: Plan, store: Store | None, run: Callable[..., Result] | None = None) -> Result:
    """A checked result for the plan, from the store if it is there. `run` stands in for the plan's own."""
    if store is None or (reason := plan.uncacheable()):
        if store is not None:
            _say_why(plan, str(reason))
        result = (run or plan.run)(watch=False)
        plan.check(result)
        return result
    key, ours = plan.key(), store if isinstance(store, ProgramCacheResource) else None
    asked = key if ours is None else BuildKey(key)
    found = _fetch(store, asked)
    if found is None:
        with _exclusive(store, key):
            found = _fetch(store, asked)  # whoever held the lock may have built it
            if found is None:
                if ours is not None:
                    ours._count(False)
                result = (run or plan.run)(watch=True)
                plan.check(result)
                _save(store, plan, asked, result)
                return result
    if ours is not None:
        ours._count(True)
    plan.check(found)
    return found


def _exclusive(store: Store, key: bytes) -> AbstractContextManager[object]:
    """Keeps other threads and processes from building `key`, as far as the store allows."""
    import contextlib

    from cudalink.cache import threads

    lock = None
    with contextlib.suppress(OSError, ImportError):
        lock = store._exclusive(key) if isinstance(store, ProgramCacheResource) else None
    return lock or threads.exclusive((id(store), key))


def _fetch(store: Store, key: bytes) -> Result | None:
    found = _read(store, key)
    if not isinstance(found, list):
        return found
    digests: dict[str, bytes] = {}
    for packed in found:
        if entry.unpack_manifest(packed).first_change(digests) is None:
            result = _read(store, _result_key(key, packed))
            if isinstance(result, Result):
                return result
    return None


def _save(store: Store, plan: Plan, key: bytes, result: Result) -> None:
    manifest = result.manifest
    if manifest is not None and manifest.doubt:
        return _say_why(plan, manifest.doubt)
    if plan.key() != key:
        return _say_why(plan, "the library or the working directory changed during the build")
    try:
        if manifest is None or not (manifest.files or manifest.places):
            store[key] = entry.encode(key, result)
            return None
        packed = entry.pack_manifest(manifest)
        store[_result_key(key, packed)] = entry.encode(_result_key(key, packed), result)
        earlier = _read(store, key)
        others = [other for other in earlier if other != packed] if isinstance(earlier, list) else []
        store[key] = entry.encode(key, [packed, *others][:_MANIFESTS_KEPT])
    except Exception as error:
        _warn_once(store, "written", error)


def _result_key(key: bytes, packed_manifest: bytes) -> bytes:
    return type(key)(hashlib.sha256(key + packed_manifest).digest())


def _read(store: Store, key: bytes) -> Result | list[bytes] | None:
    try:
        data = store.get(key)
        return None if data is None else entry.decode(key, bytes(data))
    except Exception as error:
        _warn_once(store, "read", error)
        return None


def _warn_once(store: Store, action: str, error: Exception) -> None:
    from cudalink.cache.disk import FileStreamProgramCache

    name = repr(store) if isinstance(store, FileStreamProgramCache) else object.__repr__(store)
    if name not in _warned:
        _warned[name] = store
        warn(f"The cache {name} cannot be {action} ({error}). Builds go on, and are not cached until that is fixed.")


def _say_why(plan: Plan, reason: str) -> None:
    import logging

    logging.getLogger("cudalink.cache").debug("'%s' is not cached: %s", plan.name, reason)
