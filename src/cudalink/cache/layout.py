"""Pickles of earlier releases name this module."""

from cudalink.cache.stores.layout import Layout

__all__ = ["Layout"]
