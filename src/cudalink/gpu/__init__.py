"""Checking a launch, and making it."""

# Other packages raise these for an array that is sparse, fake, closed or deleted, and so does a malformed interface.
UNREADABLE = (AttributeError, BufferError, KeyError, RuntimeError, TypeError, ValueError)


class Refused(Exception):
    """A value cannot be used. The text completes a sentence whose subject is that value, and may go on to a remedy."""


class WrongCall(Exception):
    """A launch cannot be made as it is asked for. Whoever knows the signature makes an InputError of this."""
