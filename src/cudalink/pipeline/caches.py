"""Which bundles and stores a call uses."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeGuard, cast

from cudalink.bundles import BundleBase
from cudalink.cache.base import Store, Tier, tier_of
from cudalink.cache.disk import FileStreamProgramCache, absolute_path, is_shared_by_default, is_url
from cudalink.errors import InputError, InputTypeError
from cudalink.options.table import size_from_environment

if TYPE_CHECKING:
    from cudalink.bundles.bundle import Bundle


class Caches(NamedTuple):
    """Bundles are asked before the stores, because they answer with no toolchain."""

    stores: Sequence[Tier] = ()
    bundles: Sequence[Bundle] = ()


OneCache = Store | BundleBase | str | os.PathLike[str]
CacheArgument = OneCache | Sequence[OneCache] | Caches | Literal[False] | None

_DEFAULT_CAP = 4 << 30
_default: Caches | None = None


def set_default_cache(cache: CacheArgument) -> None:
    """Cache every compile and link that passes no ``cache=``. This takes all that ``cache=`` does.

    None goes back to what the environment says, and False turns the default off whatever it says.
    """
    global _default
    _default = None if cache is None else _resolve(cache, from_environment)


def default_caches() -> Caches:
    return _default or from_environment()


def is_default_off() -> bool:
    return _default is not None and not _default.stores and not _default.bundles


def resolve_caches(cache: CacheArgument) -> Caches:
    return default_caches() if cache is None else _resolve(cache, default_caches)


def _resolve(cache: CacheArgument, default: Callable[[], Caches]) -> Caches:
    """Bundles that are given with no store go in front of the `default`, which keeps what they lack."""
    if cache is False:
        return Caches()
    if isinstance(cache, Caches):
        return cache
    stores = []
    bundles = []
    for item in cache if isinstance(cache, list | tuple) else [cache]:
        if _is_store(item):
            stores.append(tier_of(item))
        elif isinstance(item, BundleBase):
            bundles.append(cast("Bundle", item))
        elif isinstance(item, str) and "://" in item:
            stores.append(tier_of(_server(item)))
        elif isinstance(item, str | os.PathLike):
            stores.append(tier_of(directory(item)))
        else:
            raise InputTypeError(
                "cache must be a store, a Bundle, a directory, a redis:// URL, a list of those, False or None, "
                f"not {type(item).__name__}."
            )
    if stores or not bundles:
        return Caches(stores, bundles)
    behind = default()
    return Caches(behind.stores, list(dict.fromkeys([*bundles, *behind.bundles])))


def _is_store(item: object) -> TypeGuard[Store]:
    return hasattr(item, "get") and hasattr(item, "__setitem__")


def from_environment(folder: str | None = None) -> Caches:
    """`folder` takes the place of CUDALINK_CACHE_DIR."""
    stores = []
    if folder := folder or os.environ.get("CUDALINK_CACHE_DIR"):
        stores.append(tier_of(directory(folder)))
    if url := os.environ.get("CUDALINK_CACHE_URL"):
        stores.append(tier_of(_server(url)))
    return Caches(stores, bundles_of_environment())


def bundles_of_environment() -> list[Bundle]:
    return [_bundle(path) for path in bundle_paths_of_environment()]


def bundle_paths_of_environment() -> list[str]:
    """Return the absolute paths that CUDALINK_BUNDLE lists."""
    listed = os.environ.get("CUDALINK_BUNDLE", "")
    if is_url(listed):
        raise InputError("CUDALINK_BUNDLE takes the paths of files. For a Redis server, use CUDALINK_CACHE_URL.")
    return [os.path.abspath(os.path.expanduser(path)) for path in listed.split(os.pathsep) if path]


@functools.cache
def _bundle(path: str) -> Bundle:
    from cudalink.bundles.bundle import Bundle

    return Bundle(path)


@functools.cache
def _server(url: str) -> Store:
    from cudalink.cache.redis import RedisProgramCache

    return RedisProgramCache(url)


def directory(path: str | os.PathLike[str]) -> FileStreamProgramCache:
    """The process's store for a directory that was given by name, with the default size cap."""
    cap = size_from_environment("CUDALINK_CACHE_MAX_BYTES", _DEFAULT_CAP)
    return _directory(absolute_path(path), max_size_bytes=cap, shared=is_shared_by_default())


_directory = functools.cache(FileStreamProgramCache)
