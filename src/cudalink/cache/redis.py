"""The store that is a Redis server or cluster, for many machines at once."""

import contextlib
import importlib.util
import os
import re
import threading
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any

from cudalink.cache.base import CountingTier, Lock, ProgramCacheResource, Tier, Value, key_bytes, value_bytes
from cudalink.errors import InputError, ToolchainError
from cudalink.toolchain.wheels import install_extra_command

SCHEMES = ("redis", "rediss", "unix")
_YES = ("1", "true", "yes", "on")
_NO = ("0", "false", "no", "off")
_BAD_URL = "A Redis URL looks like redis://user:password@host:6379/0. Percent-encode any / ? # or @ in the password."


class RedisProgramCache(ProgramCacheResource):
    """Keeps entries on the server at `url`, under keys that start with `prefix`. It needs the redis extra.

    Machines that miss together wait for one of them. With `ttl`, an entry expires that many seconds after it is
    written. With `read_only`, builds write nothing. `timeout` is in seconds, for connecting and for each reply.
    The URL can set these too, as in ``redis://host/0?ttl=86400&read_only=1``. For a cluster, give any node's URL.
    """

    # No pickle holds this attribute.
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
        parts = _split(url)
        query = dict(urllib.parse.parse_qsl(parts.query))
        self._prefix = query.pop("prefix", prefix)
        self._ttl = _seconds("ttl", query.pop("ttl", ttl))
        self._timeout = _seconds("timeout", query.pop("timeout", timeout))
        self._is_read_only = _is_read_only(parts.query, read_only)
        query.pop("read_only", None)
        self._url = f"{parts.scheme}://{parts.netloc}{parts.path}?{urllib.parse.urlencode(query)}"
        self._shown = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        passwords = (parts.password, urllib.parse.unquote(parts.password or ""), query.get("password"))
        self._passwords = [password for password in passwords if password]

    def __repr__(self) -> str:
        return f"RedisProgramCache({self._shown!r}, prefix={self._prefix!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}

    @contextlib.contextmanager
    def _server(self) -> Iterator[Any]:
        """The client. Its errors become an OSError without the password, which a server can echo."""
        # redis-py is slow to import, so that waits until the tiers above have missed.
        from cudalink.cache import redis_client

        try:
            # Threads do not take turns to connect, or each would add its own timeout to the wait of the next.
            if (client := self._client) is None:
                client = self._client = redis_client.connect(self._url, self._timeout)
            yield client
        except Exception as error:
            if redis_client.has_lost_the_cluster(error):
                self._client = None
            message = redis_client.describe(error)
            for password in self._passwords:
                message = message.replace(password, "***")
            raise OSError(message) from None

    def _name(self, kind: str, key: bytes | str) -> str:
        return f"{self._prefix}v1:{kind}:{key_bytes(key).hex()}"

    def _names(self, kind: str) -> list[bytes]:
        pattern = re.sub(r"([][*?\\])", r"\\\1", f"{self._prefix}v1:") + f"{kind}:*"
        with self._server() as server:
            return list(set(server.scan_iter(pattern, count=1000)))

    def _set(self, name: str, value: bytes) -> None:
        from cudalink.cache import redis_client

        self._require_writable()
        with self._server() as server:
            milliseconds = None if self._ttl is None else max(1, round(1000 * self._ttl))
            # In a cluster, the braces put an upload on the same node as its entry, which RENAME requires.
            upload = f"{self._prefix}v1:upload:{{{name}}}:{os.urandom(8).hex()}"
            redis_client.store(server, name, value, milliseconds, upload=upload)

    def _require_writable(self) -> None:
        if self._is_read_only:
            raise InputError(f"{self!r} is read-only.")

    def __getitem__(self, key: bytes | str) -> bytes:
        name = self._name("entry", key)
        with self._server() as server:
            value = server.get(name)
        return self._found(key, value)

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
        self._require_writable()
        names = self._names("entry") + self._names("notes") + self._names("upload")
        with self._server() as server:
            for start in range(0, len(names), 1000):
                server.unlink(*names[start : start + 1000])

    def close(self) -> None:
        if client := vars(self).pop("_client", None):
            client.close()

    def _as_cudalink_tier(self) -> Tier:
        tier = _RedisTier(self)
        tier.is_read_only = self._is_read_only
        return tier


class _RedisTier(CountingTier):
    store: RedisProgramCache

    @property
    def name(self) -> str:
        return repr(self.store)

    def read_notes(self, shelf: str) -> bytes:
        with self.store._server() as server:
            return bytes(server.get(self.store._name("notes", shelf)) or b"")

    def write_notes(self, shelf: str, notes: bytes) -> None:
        self.store._set(self.store._name("notes", shelf), notes)

    def lock(self, key: bytes, wait: float) -> Lock | None:
        with self.store._server() as server:
            return acquire(server, self.store._name("lock", key), wait)


def _split(url: object) -> urllib.parse.SplitResult:
    """No error shows the URL, because a password that is not encoded can end up in any part of it."""
    try:
        parts = urllib.parse.urlsplit(str(url))
        is_sound = parts.scheme in SCHEMES and parts.port != 0 and not parts.fragment
    except ValueError:
        is_sound = False
    if not is_sound or "@" in parts.path + parts.query.partition("=")[0]:
        raise InputError(_BAD_URL)
    return parts


def _is_read_only(query: str, keyword: object) -> bool:
    """A value that is unclear or empty is refused, because it must never mean writable."""
    settings = dict(urllib.parse.parse_qsl(query, keep_blank_values=True))
    value = settings.get("read_only", False if keyword is None else keyword)
    word = str(value).lower()
    if word not in _YES + _NO:
        raise InputError(f"read_only must be one of {', '.join(_YES + _NO)}.")
    return word in _YES


def _seconds(name: str, value: Any) -> float | None:
    if value is None:
        return None
    with contextlib.suppress(TypeError, ValueError):
        if 0 < float(value) < float("inf"):
            return float(value)
    raise InputError(f"{name} must be a positive number of seconds, not {value!r}.")


# A lock on a Redis server, made of plain commands because a user may not have the right to run scripts.
#
# Checking the holder and then renewing or releasing is not atomic. At worst, one more machine builds the same entry.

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
