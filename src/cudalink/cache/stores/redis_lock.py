"""A lock on a Redis server, made of plain commands because a user may not have the right to run scripts.

Checking the holder and then renewing or releasing is not atomic. At worst, one more machine builds the same entry.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

from cudalink.cache.stores.base import Lock

# A builder renews its lock while it lives, so this is how long a dead one holds up the others.
_LOCK_SECONDS = 10
_POLL_SECONDS = 0.05


def acquire(server: Any, name: str, wait: float) -> Lock | None:
    """The lock, already held, or None if another still holds it after `wait` seconds."""
    token = os.urandom(16).hex().encode()
    deadline = time.monotonic() + wait
    while not server.set(name, token, nx=True, px=1000 * _LOCK_SECONDS):
        if time.monotonic() >= deadline:
            return None
        time.sleep(_POLL_SECONDS)
    return _holding(server, name, token)


@contextlib.contextmanager
def _holding(server: Any, name: str, token: bytes) -> Iterator[None]:
    """A lock that is lost only costs another machine a build, so no failure here matters."""
    done = threading.Event()

    def renew() -> None:
        while not done.wait(_LOCK_SECONDS / 4):
            with contextlib.suppress(Exception):
                if server.get(name) == token:
                    server.pexpire(name, 1000 * _LOCK_SECONDS)

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield
    finally:
        done.set()
        with contextlib.suppress(Exception):
            if server.get(name) == token:
                # For a cluster, delete() makes a pipeline, which in redis-py 6.0 gives a DeprecationWarning.
                server.execute_command("DEL", name)
