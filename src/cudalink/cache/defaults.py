"""Which store a call uses."""

from __future__ import annotations

import functools
import os

from cudalink.cache.base import CacheArgument, Store
from cudalink.cache.disk import FileStreamProgramCache
from cudalink.errors import InputError, InputTypeError

_DEFAULT_CAP = 4 << 30
_default: CacheArgument = None


def set_default_cache(cache: CacheArgument | str | os.PathLike[str]) -> None:
    """Cache every compile and link that passes no ``cache=``, in this store or directory.

    None goes back to what ``CUDALINK_CACHE_DIR`` says, and False turns the default off whatever it says.
    """
    global _default
    if isinstance(cache, str | os.PathLike):
        cache = directory(cache)
    _check(cache)
    _default = cache


def resolve_store(cache: CacheArgument) -> Store | None:
    _check(cache)
    if cache is None:
        cache = _default
    if cache is None and (path := os.environ.get("CUDALINK_CACHE_DIR")):
        return directory(path)
    if cache is False:
        return None
    return cache


def _check(cache: CacheArgument) -> None:
    if cache is None or cache is False:
        return
    if not (hasattr(cache, "get") and hasattr(cache, "__setitem__")):
        raise InputTypeError(
            f"cache must be a store such as FileStreamProgramCache(path), False or None, not {cache!r}."
        )


def directory(path: str | os.PathLike[str]) -> FileStreamProgramCache:
    """The process's store for a directory that was given by name, with the default size cap."""
    return _directory(os.path.abspath(os.path.expanduser(path)), os.environ.get("CUDALINK_CACHE_MAX_BYTES"))


@functools.cache
def _directory(path: str, cap: str | None) -> FileStreamProgramCache:
    if not cap:
        return FileStreamProgramCache(path, max_size_bytes=_DEFAULT_CAP)
    if not (cap.isascii() and cap.isdigit() and int(cap)):
        raise InputError(f"CUDALINK_CACHE_MAX_BYTES={cap!r} must be a positive whole number of bytes.")
    return FileStreamProgramCache(path, max_size_bytes=int(cap))
