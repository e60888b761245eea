"""Checking a launch, and making it."""


class Refused(Exception):
    """A value cannot be used. The text completes a sentence whose subject is that value, and may go on to a remedy."""
