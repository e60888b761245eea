"""Starting a process without address randomisation, which is what lets it use another process's PCH."""

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from typing import TypeVar

from cudalink.runners.stack import call_on_new_thread

BOOT_ID = "/proc/sys/kernel/random/boot_id"
_ADDR_NO_RANDOMIZE = 0x0040000
_ONLY_ASK = 0xFFFFFFFF

_Value = TypeVar("_Value")


@functools.cache
def can_be_fixed() -> bool:
    """Containers often refuse it."""
    return sys.platform == "linux" and os.access(BOOT_ID, os.R_OK) and call_on_new_thread(_fix_for_this_thread)


def call_with_fixed(start: Callable[[], _Value]) -> _Value:
    """The setting belongs to one thread and to the programs that it starts, so the caller's own never changes."""

    def fix_and_start() -> _Value:
        _fix_for_this_thread()
        return start()

    return call_on_new_thread(fix_and_start)


def _fix_for_this_thread() -> bool:
    personality = ctypes.CDLL(None).personality
    personality.argtypes = [ctypes.c_ulong]
    current = personality(_ONLY_ASK)
    if current == -1 or personality(current | _ADDR_NO_RANDOMIZE) == -1:
        return False
    return bool(personality(_ONLY_ASK) & _ADDR_NO_RANDOMIZE)
