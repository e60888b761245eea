"""Turns the ``cache=`` argument of a call into the bundles and stores that its builds use.

With ``cache=None``, a call uses the default: what `set_default_cache` chose, or else what the environment variables
name. A directory, URL or bundle path of the environment is opened once in a process, so that all calls share its
connection, its index and its counts.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

from cudalink.bundles import BundleBase
from cudalink.cache.base import ProgramCacheResource, Store, as_cache_resource, is_store
from cudalink.cache.disk import FileStreamProgramCache, absolute_path, default_directory, is_shared_by_default, is_url
from cudalink.errors import InputError, InputTypeError
from cudalink.options.table import size_from_environment

if TYPE_CHECKING:
    from cudalink.bundles.bundle import Bundle


class Caches(NamedTuple):
    """The bundles and stores that one call uses.

    Attributes:
        stores: The stores, in the order in which they are asked.
        bundles: The bundles. They are asked before the stores, because they answer without a toolchain.
    """

    stores: Sequence[ProgramCacheResource] = ()
    bundles: Sequence[Bundle] = ()


_SingleCache = Store | BundleBase | str | os.PathLike[str] | Literal[True]
CacheArgument = _SingleCache | Sequence[_SingleCache] | Caches | bool | None

_DEFAULT_CAP = 4 << 30
# What `set_default_cache` chose, or None if the environment decides.
_default: Caches | None = None


def resolve_caches(cache: CacheArgument) -> Caches:
    """Return the bundles and stores that a ``cache=`` argument stands for."""
    return default_caches() if cache is None else _resolve(cache, default_caches)


def set_default_cache(cache: CacheArgument) -> None:
    """Choose the cache for every compile and link in this process that passes no ``cache=``.

    That includes the calls that front ends such as numba-cuda make. A call can still opt out with ``cache=False``.
    This function is for applications: a library that called it would replace their choice.

    Args:
        cache: Anything that ``cache=`` takes: a store, a Bundle, a directory, a ``redis://`` URL, or a list of those.
            True is the user's cache folder, or CUDALINK_CACHE_DIR, along with any bundle or server in the environment.
            None goes back to what CUDALINK_BUNDLE, CUDALINK_CACHE_DIR and CUDALINK_CACHE_URL say. False turns the
            default cache off, whatever they say.

    Raises:
        TypeError: If `cache` is none of those.

    Example:
        >>> cache = InMemoryProgramCache()
        >>> set_default_cache(cache)
        >>> code = Program("__global__ void k() {}", "c++", ProgramOptions(arch="sm_80")).compile("ptx")
        >>> cache.misses
        1
        >>> set_default_cache(None)
    """
    global _default
    _default = None if cache is None else _resolve(cache, from_environment)


def default_caches() -> Caches:
    """Return the bundles and stores of a call that passes no ``cache=``."""
    return _default or from_environment()


def is_default_off() -> bool:
    """Return whether `set_default_cache` has turned caching off, as opposed to nobody having turned it on."""
    return _default is not None and not _default.stores and not _default.bundles


def with_a_store_by_default(given: Caches | None) -> Caches:
    """Return the caches of `cudalink.load`: the given or the default caches, with a store if they have none.

    That store is the default store, or else the user's folder. No store is added if `set_default_cache` has turned
    caching off.
    """
    caches = default_caches() if given is None else given
    if caches.stores or is_default_off():
        return caches
    return caches._replace(stores=default_caches().stores or _environment_with_a_directory().stores)


def _resolve(cache: CacheArgument, default: Callable[[], Caches]) -> Caches:
    """Return the bundles and stores of a ``cache=`` argument that is not None.

    Bundles that are given with no store go in front of the caches that `default` returns. Bundles are read-only, so
    otherwise nothing would keep the builds that they lack.
    """
    if is_store(cache):
        return Caches([as_cache_resource(cache)])
    if cache is False:
        return Caches()
    if isinstance(cache, Caches):
        return cache
    stores: list[ProgramCacheResource] = []
    bundles: list[Bundle] = []
    items = cache if isinstance(cache, list | tuple) else [cache]
    for item in items:
        if is_store(item):
            stores.append(as_cache_resource(item))
        elif item is True:
            turned_on = _environment_with_a_directory()
            stores += turned_on.stores
            bundles += turned_on.bundles
        elif isinstance(item, BundleBase):
            bundles.append(cast("Bundle", item))
        elif isinstance(item, str) and "://" in item:
            stores.append(_open_server(item))
        elif isinstance(item, str | os.PathLike):
            stores.append(directory(item))
        else:
            raise InputTypeError(
                "cache must be a store, a Bundle, a directory, a redis:// URL, a list of those, True, False or None, "
                f"not {type(item).__name__}."
            )
    if stores or not bundles:
        return Caches(stores, list(dict.fromkeys(bundles)))
    defaults = default()
    return Caches(defaults.stores, list(dict.fromkeys([*bundles, *defaults.bundles])))


def _environment_with_a_directory() -> Caches:
    """Return the caches of ``cache=True``: those of the environment, with the user's folder if that names none."""
    try:
        folder = os.environ.get("CUDALINK_CACHE_DIR") or default_directory()
    except ImportError:
        # An install that only serves bundles lacks platformdirs, and has no compiler whose results it could keep.
        folder = None
    return from_environment(folder)


def from_environment(folder: str | None = None) -> Caches:
    """Return the caches that the environment variables name. `folder` takes the place of CUDALINK_CACHE_DIR."""
    stores: list[ProgramCacheResource] = []
    if folder := folder or os.environ.get("CUDALINK_CACHE_DIR"):
        stores.append(directory(folder))
    if url := os.environ.get("CUDALINK_CACHE_URL"):
        stores.append(_open_server(url))
    return Caches(stores, bundles_of_environment())


def bundles_of_environment() -> list[Bundle]:
    """Return the bundles that CUDALINK_BUNDLE lists."""
    return [_open_bundle(path) for path in bundle_paths_of_environment()]


def bundle_paths_of_environment() -> list[str]:
    """Return the absolute paths that CUDALINK_BUNDLE lists."""
    listed = os.environ.get("CUDALINK_BUNDLE", "")
    if is_url(listed):
        raise InputError("CUDALINK_BUNDLE takes the paths of files. For a Redis server, use CUDALINK_CACHE_URL.")
    return [os.path.abspath(os.path.expanduser(path)) for path in listed.split(os.pathsep) if path]


@functools.cache
def _open_bundle(path: str) -> Bundle:
    from cudalink.bundles.bundle import Bundle

    return Bundle(path)


@functools.cache
def _open_server(url: str) -> ProgramCacheResource:
    from cudalink.cache.redis import RedisProgramCache

    return RedisProgramCache(url)


def directory(path: str | os.PathLike[str]) -> FileStreamProgramCache:
    """Return this process's store for a directory that was given by its path, with the default size cap."""
    cap = size_from_environment("CUDALINK_CACHE_MAX_BYTES", _DEFAULT_CAP)
    return _open_directory(absolute_path(path), max_size_bytes=cap, shared=is_shared_by_default())


_open_directory = functools.cache(FileStreamProgramCache)
