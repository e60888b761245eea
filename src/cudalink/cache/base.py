"""Stores that pickle their keys have the name of this module in them."""


class BuildKey(bytes):
    """A key that a build uses. A store leaves it out of its counts, because one build may look up several."""
