"""Connecting to one Redis server or to a cluster, in the same way on every redis-py from 5.0."""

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


def has_lost_the_cluster(error: Exception) -> bool:
    """Whether the client that raised this does not know the nodes, so that only a new one can recover."""
    return isinstance(error, MovedError | RedisClusterException)


def describe(error: Exception) -> str:
    if isinstance(error, MovedError):
        return "the server is a node of a cluster, so the user needs the right +cluster|slots"
    return f"{type(error).__name__}: {error}"
