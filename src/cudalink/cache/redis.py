"""The store that is a Redis server or cluster, so that a fleet of machines builds each kernel once.

A key on the server is ``PREFIXv1:KIND:HEX``, where the kind is entry, notes or lock. The URL may hold a password, so no
message or repr here shows the URL as it was given. This file does not import redis-py: redis_client.py does, when the
store first connects. docs/redis.md is the guide for users.
"""

import contextlib
import functools
import importlib.util
import os
import re
import threading
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any, SupportsIndex

from cudalink.cache.base import BuildLock, ProgramCacheResource, Value, key_bytes, value_bytes
from cudalink.errors import InputError, ToolchainError
from cudalink.toolchain.wheels import install_extra_command

_SCHEMES = ("redis", "rediss", "unix")
_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off")
_BAD_URL = "A Redis URL looks like redis://user:password@host:6379/0. Percent-encode any / ? # or @ in the password."


class RedisProgramCache(ProgramCacheResource):
    """A cache that keeps its entries on a Redis server or cluster. It needs the ``redis`` extra.

    Machines that miss the same entry wait for one of them to build it. The store connects when it is first used. If the
    server fails, a build warns once and goes on without it, and other uses raise OSError.

    The URL's query can give the settings too, as in ``redis://host/0?ttl=86400&read_only=1``, and wins over the
    arguments. No message or repr shows the password. A pickle holds only the arguments, and so it does hold the
    password, which the copy needs in order to connect.

    Args:
        url: ``redis://user:password@host:6379/0``, ``rediss://`` for TLS, or ``unix://``. For a cluster, give the URL
            of any node.
        prefix: The start of every key on the server.
        ttl: The seconds after which an entry expires, counted from when it is written, or None for never.
        read_only: If true, builds write nothing and take no lock, and other changes raise InputError.
        timeout: The seconds to wait for a connection, and for each reply.

    Raises:
        InputError: If the URL or a setting is not valid.
        ToolchainError: If redis-py is not installed.

    Example:
        >>> cache = RedisProgramCache("redis://:secret@cache.example:6379/0", ttl=86400)  # doctest: +SKIP
        >>> set_default_cache(["kernels", cache])  # doctest: +SKIP
    """

    # A pickle names the class by its public home, so that this file is free to move.
    __module__ = "cudalink.utils"

    _origin_in_reports = "redis"

    # The redis-py client, once the store has connected. No pickle holds it.
    _client: Any = None

    def __init__(
        self,
        url: str,
        *,
        prefix: str = "cudalink:",
        ttl: float | None = None,
        read_only: bool = False,
        timeout: float = 1.0,
    ) -> None:
        if importlib.util.find_spec("redis") is None:
            raise ToolchainError(f"A Redis cache needs redis-py. Install it with: {install_extra_command('redis')}")
        parts = _split_url(url)
        query = dict(urllib.parse.parse_qsl(parts.query))
        self._prefix = query.pop("prefix", prefix)
        self._ttl = _read_seconds("ttl", query.pop("ttl", ttl))
        self._timeout = _read_seconds("timeout", query.pop("timeout", timeout))
        self._refuses_build_writes = _is_read_only(parts.query, read_only)
        query.pop("read_only", None)
        self._url = f"{parts.scheme}://{parts.netloc}{parts.path}?{urllib.parse.urlencode(query)}"
        self._url_to_show = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        passwords = (parts.password, urllib.parse.unquote(parts.password or ""), query.get("password"))
        self._passwords = [password for password in passwords if password]

    def __repr__(self) -> str:
        return f"RedisProgramCache({self._url_to_show!r}, prefix={self._prefix!r})"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        # A subclass may take other arguments, so it is pickled in Python's usual way, through `__getstate__`.
        if type(self) is not RedisProgramCache:
            return super().__reduce_ex__(protocol)
        settings: dict[str, Any] = {
            "prefix": self._prefix,
            "ttl": self._ttl,
            "read_only": self._refuses_build_writes,
            "timeout": self._timeout,
        }
        return functools.partial(RedisProgramCache, self._url, **settings), ()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}

    def __getitem__(self, key: bytes | str) -> bytes:
        name = self._name("entry", key)
        with self._server() as server:
            value = server.get(name)
        return self._finish_getitem(key, value)

    def __setitem__(self, key: bytes | str, value: Value) -> None:
        self._set(self._name("entry", key), value_bytes(value))

    def __delitem__(self, key: bytes | str) -> None:
        self._require_writable()
        name = self._name("entry", key)
        with self._server() as server:
            was_there = server.delete(name)
        if not was_there:
            raise KeyError(key)

    def __len__(self) -> int:
        return len(self._names("entry"))

    def clear(self) -> None:
        """Remove every entry under this store's prefix."""
        self._require_writable()
        names = self._names("entry") + self._names("notes") + self._names("upload")
        with self._server() as server:
            for start in range(0, len(names), 1000):
                server.unlink(*names[start : start + 1000])

    def close(self) -> None:
        """Close the connection. The store connects again when it is next used."""
        if client := vars(self).pop("_client", None):
            client.close()

    def _name_in_warnings(self) -> str:
        return RedisProgramCache.__repr__(self)

    def _lock_for_build(self, key: bytes, wait: float) -> BuildLock | None:
        with self._server() as server:
            return _acquire_lock(server, self._name("lock", key), wait)

    def _read_build_notes(self, bucket: str) -> bytes:
        with self._server() as server:
            return bytes(server.get(self._name("notes", bucket)) or b"")

    def _write_build_notes(self, bucket: str, notes: bytes) -> None:
        self._set(self._name("notes", bucket), notes)

    @contextlib.contextmanager
    def _server(self) -> Iterator[Any]:
        """Yield the redis-py client, and connect first if need be.

        An error in the block becomes an OSError without the password, which a server can echo in its reply.
        """
        # redis-py is slow to import, so that waits until the stores before this store have missed.
        from cudalink.cache import redis_client

        try:
            # Threads do not take turns to connect, or each would add its own timeout to the wait of the next.
            if (client := self._client) is None:
                client = self._client = redis_client.connect(self._url, self._timeout)
            yield client
        except Exception as error:
            if redis_client.has_lost_the_cluster(error):
                self._client = None
            message = redis_client.describe_error(error)
            for password in self._passwords:
                message = message.replace(password, "***")
            raise OSError(message) from None

    def _name(self, kind: str, key: bytes | str) -> str:
        """Return the server's key for an entry, a bucket of notes or a lock."""
        return f"{self._prefix}v1:{kind}:{key_bytes(key).hex()}"

    def _names(self, kind: str) -> list[bytes]:
        """Return all of the server's keys of one kind that are under this store's prefix."""
        pattern = re.sub(r"([][*?\\])", r"\\\1", f"{self._prefix}v1:") + f"{kind}:*"
        with self._server() as server:
            return list(set(server.scan_iter(pattern, count=1000)))

    def _set(self, name: str, value: bytes) -> None:
        """Set a key on the server, with the store's time to live."""
        from cudalink.cache import redis_client

        self._require_writable()
        with self._server() as server:
            milliseconds = None if self._ttl is None else max(1, round(1000 * self._ttl))
            # In a cluster, the braces put an upload on the same node as its entry, which RENAME requires.
            upload = f"{self._prefix}v1:upload:{{{name}}}:{os.urandom(8).hex()}"
            redis_client.set_value(server, name, value, milliseconds, upload=upload)

    def _require_writable(self) -> None:
        if self._refuses_build_writes:
            raise InputError(f"{self!r} is read-only. To change it, open it without read_only.")


def _split_url(url: object) -> urllib.parse.SplitResult:
    """Return the parts of a Redis URL, or raise if it is not valid.

    The error does not show the URL, because a password that is not percent-encoded can end up in any part of it.
    """
    try:
        parts = urllib.parse.urlsplit(str(url))
        is_valid = parts.scheme in _SCHEMES and parts.port != 0 and not parts.fragment
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.path + parts.query.partition("=")[0]:
        raise InputError(_BAD_URL)
    return parts


def _is_read_only(query: str, keyword: object) -> bool:
    """Return the read_only setting, from the URL's query or else from the keyword argument.

    A value that is unclear or empty is refused, because it must never be taken to mean writable.
    """
    settings = dict(urllib.parse.parse_qsl(query, keep_blank_values=True))
    value = settings.get("read_only", False if keyword is None else keyword)
    word = str(value).lower()
    if word not in _YES + _NO:
        raise InputError(f"read_only must be one of {', '.join(_YES + _NO)}.")
    return word in _YES


def _read_seconds(name: str, value: Any) -> float | None:
    """Return the setting `name` as a positive number of seconds, or None if it is not set."""
    if value is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < float("inf"):
            return float(value)
    raise InputError(f"{name} must be a positive number of seconds, not {value!r}.")


# The lock is a key on the server whose value is a random token of its holder. It is made of plain commands, because a
# user may not have the right to run scripts. So checking the token and then renewing or releasing the lock is not
# atomic. At worst, one more machine builds the same entry.

# A machine renews its lock while it builds, so this is how long a machine that has died holds up the others.
_LOCK_SECONDS = 10
_POLL_SECONDS = 0.05


def _acquire_lock(server: Any, name: str, wait: float) -> BuildLock | None:
    """Take the lock `name` and return it, or return None if another holder still has it after `wait` seconds."""
    token = os.urandom(16).hex().encode()
    deadline = time.monotonic() + wait
    while not server.set(name, token, nx=True, px=1000 * _LOCK_SECONDS):
        if time.monotonic() >= deadline:
            return None
        time.sleep(_POLL_SECONDS)
    return _hold_lock(server, name, token)


@contextlib.contextmanager
def _hold_lock(server: Any, name: str, token: bytes) -> Iterator[None]:
    """Renew a lock in a thread while the block runs, and release it afterwards.

    Failures are ignored, because a lock that is lost only costs another machine a build.
    """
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
