"""Connects and writes to a Redis server or cluster, in the same way on every redis-py from 5.0.

This is the only file that imports redis-py. It is apart from redis.py because that import is slow, and a build that
hits an earlier store never needs it.
"""

import functools
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.cluster import RedisCluster
from redis.connection import parse_url
from redis.exceptions import MovedError, RedisClusterException
from redis.retry import Retry

# A retry is for a connection that the server closed while it was idle. A timeout is not retried.
_RETRIED = (redis.ConnectionError,)
_PIECE_BYTES = 128 << 10
_UNFINISHED_UPLOAD_SECONDS = 3600


class _ClusterClient(RedisCluster):  # type: ignore[misc]
    """redis-py's cluster client, except that it does not retry after a timeout."""

    ERRORS_ALLOW_RETRY = _RETRIED


def connect(url: str, timeout: float | None) -> Any:
    """Return a client for the server at `url`, or for the whole cluster if that server is a node of a cluster."""
    tls = _tls_settings(url)
    settings = {
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "retry": Retry(NoBackoff(), 1, _RETRIED),
    }
    server = redis.Redis.from_url(url, **settings, **tls)
    if not _is_cluster_node(server):
        return server
    server.connection_pool.disconnect()
    # The cluster client of redis-py 5.0 drops some TLS settings, so they go straight to each node's pool.
    pool = functools.partial(redis.ConnectionPool, **tls)
    return _ClusterClient.from_url(url, connection_pool_class=pool, **settings)


def _tls_settings(url: str) -> dict[str, Any]:
    """Return the TLS settings of a URL, with the check of the host's name on unless the URL turns it off.

    Before 6.0, redis-py checks the host's name only if it is asked to.
    """
    if not url.startswith("rediss:"):
        return {}
    given = {name: value for name, value in parse_url(url).items() if name.startswith("ssl_")}
    return {"ssl_check_hostname": given.get("ssl_cert_reqs") != "none", **given}


def _is_cluster_node(server: Any) -> bool:
    try:
        server.execute_command("CLUSTER", "SLOTS")
    except redis.ResponseError:
        return False
    return True


def set_value(server: Any, name: str, value: bytes, milliseconds: int | None, *, upload: str) -> None:
    """Set the key `name`, which expires after `milliseconds` unless that is None.

    A large value is built up under the key `upload`, with one command for each piece, and is then renamed. That way the
    timeout applies to each piece, and not to the whole value.
    """
    if len(value) <= _PIECE_BYTES:
        server.set(name, value, px=milliseconds)
        return
    server.set(upload, b"", px=1000 * _UNFINISHED_UPLOAD_SECONDS)
    try:
        for start in range(0, len(value), _PIECE_BYTES):
            piece = value[start : start + _PIECE_BYTES]
            # The server may evict the unfinished value, and the client may repeat a command after a lost connection.
            if server.append(upload, piece) != start + len(piece):
                raise redis.ResponseError("the server lost a part of the upload")
        server.rename(upload, name)
    except redis.ResponseError:
        server.unlink(upload)
        raise
    if milliseconds is None:
        server.persist(name)
    else:
        server.pexpire(name, milliseconds)


def has_lost_the_cluster(error: Exception) -> bool:
    """Return whether the client that raised `error` does not know the nodes, so that it has to be replaced."""
    return isinstance(error, MovedError | RedisClusterException)


def describe_error(error: Exception) -> str:
    """Return the text that a user is shown for an error of redis-py."""
    if isinstance(error, MovedError):
        return "the server is a node of a cluster, so the user needs the right +cluster|slots"
    return f"{type(error).__name__}: {error}"
