"""Connecting and writing to one Redis server or to a cluster, in the same way on every redis-py from 5.0."""

import functools
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.cluster import RedisCluster
from redis.connection import parse_url
from redis.exceptions import MovedError, RedisClusterException
from redis.retry import Retry

# A retry is for a connection that the server closed while it was idle. A timeout gets none.
_RETRIED = (redis.ConnectionError,)
_PIECE = 128 << 10
_UNFINISHED_UPLOAD_SECONDS = 3600


class _Cluster(RedisCluster):  # type: ignore[misc]
    ERRORS_ALLOW_RETRY = _RETRIED


def connect(url: str, timeout: float | None) -> Any:
    """A client for the server at `url`, or for the whole cluster if that server is a node of one."""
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
    return _Cluster.from_url(url, connection_pool_class=pool, **settings)


def _tls_settings(url: str) -> dict[str, Any]:
    """Before 6.0, redis-py checks the host's name only if it is asked to."""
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


def store(server: Any, name: str, value: bytes, milliseconds: int | None, *, upload: str) -> None:
    """Set a key, which expires after `milliseconds` unless that is None.

    A large value is built up under the key `upload`, with one command for each piece, and is then renamed. The timeout
    so applies to each piece, and not to the whole value.
    """
    if len(value) <= _PIECE:
        server.set(name, value, px=milliseconds)
        return
    server.set(upload, b"", px=1000 * _UNFINISHED_UPLOAD_SECONDS)
    try:
        for start in range(0, len(value), _PIECE):
            piece = value[start : start + _PIECE]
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
    """Whether the client that raised this does not know the nodes, so that only a new one can recover."""
    return isinstance(error, MovedError | RedisClusterException)


def describe(error: Exception) -> str:
    if isinstance(error, MovedError):
        return "the server is a node of a cluster, so the user needs the right +cluster|slots"
    return f"{type(error).__name__}: {error}"
