"""Pickles of earlier releases name this module."""

from cudalink.cache.stores.redis import RedisProgramCache

__all__ = ["RedisProgramCache"]
