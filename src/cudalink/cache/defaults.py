"""Which tiers a call uses, and which bundles are being recorded."""

from __future__ import annotations

import functools
import os
from collections.abc import MutableSet, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeGuard

from cudalink.cache.base import ReadOnlyTier, Store
from cudalink.cache.disk import FileStreamProgramCache, is_shared_by_default
from cudalink.cache.tiers import Tiers
from cudalink.errors import InputError, InputTypeError
from cudalink.toolchain import probe

if TYPE_CHECKING:
    from cudalink.cache.bundle import Bundle

TierArgument = Store | ReadOnlyTier | str | os.PathLike[str]
CacheArgument = TierArgument | Sequence[TierArgument] | Tiers | Literal[False] | None

_DEFAULT_CAP = 4 << 30
_NO_TIERS = Tiers()
_default: Tiers | None = None
# This is None until the process has made a Bundle.
_open_bundles: MutableSet[Bundle] | None = None
spools: list[str] = []
"""The folders that `record_bundle` is recording into."""


def set_default_cache(cache: CacheArgument) -> None:
    """Cache every compile and link that passes no ``cache=``. This takes all that ``cache=`` does.

    None goes back to what the environment says, and False turns the default off whatever it says.
    """
    global _default
    _default = None if cache is None else resolve_tiers(cache)


def resolve_tiers(cache: CacheArgument) -> Tiers:
    if cache is None:
        return _default or from_environment()
    if cache is False:
        return _NO_TIERS
    if isinstance(cache, Tiers):
        return cache
    if _is_store(cache):
        return Tiers([cache])
    stores = []
    bundles: list[Any] = []
    for item in cache if isinstance(cache, list | tuple) else [cache]:
        tier: Any = _named(item)
        if _is_store(tier):
            stores.append(tier)
        elif isinstance(tier, ReadOnlyTier):
            bundles.append(tier)
        else:
            raise InputTypeError(
                "cache must be a store, a Bundle, a directory, a redis:// URL, a list of those, False or None, "
                f"not {type(item).__name__}."
            )
    return Tiers(stores, bundles)


def _is_store(item: object) -> TypeGuard[Store]:
    return hasattr(item, "get") and hasattr(item, "__setitem__")


def from_environment(folder: str | None = None) -> Tiers:
    """`folder` takes the place of CUDALINK_CACHE_DIR."""
    stores: list[Store] = []
    if folder := folder or os.environ.get("CUDALINK_CACHE_DIR"):
        stores.append(directory(folder))
    if url := os.environ.get("CUDALINK_CACHE_URL"):
        stores.append(_server(url))
    paths = os.environ.get("CUDALINK_BUNDLE", "").split(os.pathsep)
    return Tiers(stores, [_bundle(os.path.abspath(os.path.expanduser(path))) for path in paths if path])


def _named(item: object) -> object:
    if isinstance(item, str) and "://" in item:
        return _server(item)
    if not isinstance(item, str | os.PathLike):
        return item
    return directory(item)


@functools.cache
def _server(url: str) -> Store:
    from cudalink.cache.redis import RedisProgramCache

    return RedisProgramCache(url)


@functools.cache
def _bundle(path: str) -> Bundle:
    from cudalink.cache.bundle import Bundle

    return Bundle(path)


def note_bundle(bundle: Bundle) -> None:
    import weakref

    global _open_bundles
    if _open_bundles is None:
        _open_bundles = weakref.WeakSet()
    _open_bundles.add(bundle)


def may_meet_a_bundle() -> bool:
    """Whether a link may be answered with no linker. Its ``cache=`` is not known when the Linker is made.

    A Bundle that is made for each call is gone by then, and counts until some link has needed a linker after all.
    """
    if _open_bundles or os.environ.get("CUDALINK_BUNDLE"):
        return True
    return _open_bundles is not None and not probe.has_been_asked()


def active_spools() -> list[str]:
    """`cudalink bundle record` names one in the environment, for its command and all that it starts."""
    if inherited := os.environ.get("CUDALINK_RECORD_INTO"):
        return [*spools, inherited]
    return spools


def directory(path: str | os.PathLike[str]) -> FileStreamProgramCache:
    """The process's store for a directory that was given by name, with the default size cap."""
    cap = os.environ.get("CUDALINK_CACHE_MAX_BYTES")
    return _directory(os.path.abspath(os.path.expanduser(path)), cap, is_shared_by_default())


@functools.cache
def _directory(path: str, cap: str | None, shared: bool) -> FileStreamProgramCache:
    if not cap:
        return FileStreamProgramCache(path, max_size_bytes=_DEFAULT_CAP, shared=shared)
    if not (cap.isascii() and cap.isdigit() and int(cap)):
        raise InputError(f"CUDALINK_CACHE_MAX_BYTES={cap!r} must be a positive whole number of bytes.")
    return FileStreamProgramCache(path, max_size_bytes=int(cap), shared=shared)
