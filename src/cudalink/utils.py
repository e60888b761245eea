"""The cache names, where cuda.core has them."""

from importlib import import_module
from typing import TYPE_CHECKING

from cudalink.build.caches import set_default_cache
from cudalink.cache.stores.base import ProgramCacheResource, Store
from cudalink.cache.stores.disk import FileStreamProgramCache
from cudalink.cache.stores.memory import InMemoryProgramCache
from cudalink.cache_key import make_program_cache_key

if TYPE_CHECKING:
    from cudalink.bundles.bundle import Bundle
    from cudalink.bundles.recording import record_bundle
    from cudalink.cache.stores.redis import RedisProgramCache
else:
    _HOMES = {
        "Bundle": "cudalink.bundles.bundle",
        "record_bundle": "cudalink.bundles.recording",
        "RedisProgramCache": "cudalink.cache.stores.redis",
    }

    def __getattr__(name):
        """Import these when they are first used, which keeps them out of a warm start."""
        if name not in _HOMES:
            raise AttributeError(f"module 'cudalink.utils' has no attribute {name!r}")
        return getattr(import_module(_HOMES[name]), name)


__all__ = [
    "Bundle",
    "FileStreamProgramCache",
    "InMemoryProgramCache",
    "ProgramCacheResource",
    "RedisProgramCache",
    "Store",
    "make_program_cache_key",
    "record_bundle",
    "set_default_cache",
]
