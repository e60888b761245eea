"""Saying why a build is about to run, to the debug log, or as CUDALINK_ON_MISS asks."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable

from cudalink.errors import CUDAError, InputError, warn


def report(name: str, explain: Callable[[], str]) -> None:
    """`explain` is called only if somebody listens."""
    policy = os.environ.get("CUDALINK_ON_MISS", "").strip().lower()
    if policy not in ("", "warn", "error"):
        raise InputError(f"CUDALINK_ON_MISS={policy!r} must be 'warn' or 'error'.")
    # Nobody can be listening to the log unless logging has been imported, which takes a while.
    logging = sys.modules.get("logging")
    logger = logging and logging.getLogger("cudalink.cache")
    if not policy and not (logging and logger and logger.isEnabledFor(logging.DEBUG)):
        return
    message = f"'{name}' is a cache miss: {explain()}."
    if logger:
        logger.debug("%s", message)
    if policy == "warn":
        warn(message)
    elif policy == "error":
        raise CUDAError(f"{message} CUDALINK_ON_MISS=error forbids building it.")
