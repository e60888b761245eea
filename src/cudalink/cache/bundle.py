"""Pickles of earlier releases name this module."""

from cudalink.bundles.bundle import Bundle

__all__ = ["Bundle"]
