"""Pickles of earlier releases name this module."""

from cudalink.cache.stores.disk import FileStreamProgramCache

__all__ = ["FileStreamProgramCache"]
