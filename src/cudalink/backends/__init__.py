"""One module per native library: a Job goes in, and a Result or a NativeFailure comes out."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from cudalink.backends.job import Job, Result


def nvjitlink_runner(*, risky: bool = False) -> Callable[[Job], Result]:
    """nvJitLink in this process where that is safe, and otherwise in a child."""
    from cudalink.backends import nvjitlink

    if not (risky or nvjitlink.may_hang):
        return nvjitlink.run
    from cudalink.backends import isolated

    return isolated.run
