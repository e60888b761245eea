"""The cache names, where cuda.core has them."""

from cudalink.cache.base import ProgramCacheResource
from cudalink.cache.defaults import set_default_cache
from cudalink.cache.disk import FileStreamProgramCache
from cudalink.cache.memory import InMemoryProgramCache
from cudalink.cache_key import make_program_cache_key

__all__ = [
    "FileStreamProgramCache",
    "InMemoryProgramCache",
    "ProgramCacheResource",
    "make_program_cache_key",
    "set_default_cache",
]
