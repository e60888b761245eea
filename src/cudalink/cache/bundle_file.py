"""Pickles of earlier releases name this module."""

from cudalink.bundles.file import Index

__all__ = ["Index"]
