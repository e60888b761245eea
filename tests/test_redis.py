"""RedisProgramCache, on a real server that these tests start on the loopback address."""

import contextlib
import pickle
import shutil
import signal
import socket
import subprocess
import time
import traceback
import warnings

import pytest
from support import KERNEL, NOISY, SLOW, build, finish, installed, needs, python, start_python, wait_for

from cudalink import InputError
from cudalink.cache.stores.base import tier_of
from cudalink.utils import RedisProgramCache

pytestmark = needs(shutil.which("redis-server") and installed("redis"), "redis-server on PATH, and redis-py")
PASSWORD = "s3cr/et"


class Server:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"redis://:s3cr%2Fet@127.0.0.1:{self.port}/0"
        settings = {"port": self.port, "bind": "127.0.0.1", "requirepass": PASSWORD, "save": "", "dir": folder}
        words = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        self.process = subprocess.Popen(["redis-server", *words], stdout=subprocess.DEVNULL)
        wait_for(self.answers)
        self.client = RedisProgramCache(self.url)._client

    def answers(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def server(tmp_path):
    started = Server(tmp_path)
    yield started
    started.stop()


def test_it_is_a_store(server):
    store, other = RedisProgramCache(server.url, prefix="a*"), RedisProgramCache(f"{server.url}?prefix=ab")
    store["key"] = other["key"] = b"value"
    assert (pickle.loads(pickle.dumps(store))["key"], store.get("missing"), len(store)) == (b"value", None, 1)
    del store["key"]
    with pytest.raises(KeyError):
        del store["key"]
    build(KERNEL, cache=store)
    store.clear()
    assert (len(store), len(other), len(server.client.keys())) == (0, 1, 1)


def test_the_environments_tiers_in_order(server):
    script = """
        from cudalink.build.caches import resolve_caches
        program(KERNEL).compile("cubin")
        print([tier.store.hits for tier in resolve_caches(None).stores], "redis" in sys.modules)
    """
    seen = [python(script, CUDALINK_CACHE_DIR=folder, CUDALINK_CACHE_URL=server.url) for folder in "abb"]
    assert seen == ["[0, 0] True", "[0, 1] True", "[1, 0] False"]


def test_machines_that_miss_together_compile_once(server):
    """The compile outlasts the lock, which therefore has to be renewed."""
    script = """
        import cudalink.cache.stores.redis
        cudalink.cache.stores.redis._LOCK_SECONDS = 1
        store = RedisProgramCache(sys.argv[1])
        program(sys.argv[2]).compile("cubin", cache=[sys.argv[3], store])
        print(store.misses)
    """
    machines = [start_python(script, server.url, SLOW.replace("<22>", "<11>"), folder) for folder in "abc"]
    assert sorted(map(finish, machines)) == ["0", "0", "1"]


def test_the_lock_of_a_dead_machine_expires(server):
    script = """
        import cudalink.cache.stores.redis
        cudalink.cache.stores.redis._LOCK_SECONDS = 1
        program(sys.argv[2]).compile("cubin", cache=sys.argv[1])
    """
    machine = start_python(script, server.url, SLOW)
    (lock,) = wait_for(lambda: server.client.keys("*:lock:*"))
    time.sleep(1.5)
    assert server.client.exists(lock)
    machine.kill()
    machine.communicate()
    wait_for(lambda: not server.client.exists(lock), seconds=3)


@pytest.mark.parametrize("fault", ["down", "frozen", "full", "wrong password"])
def test_a_fault_costs_seconds_and_one_warning(server, fault):
    url = server.url
    if fault == "down":
        server.stop()
    elif fault == "frozen":
        server.process.send_signal(signal.SIGSTOP)
    elif fault == "full":
        server.client.config_set("maxmemory", 1)
    else:
        url = url.replace("s3cr", "s3cr3")
    start = time.monotonic()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for number in range(8):
            assert build(KERNEL, name=f"k{number}", cache=url).info.kernels
    assert time.monotonic() - start < 5
    assert len(caught) == 1
    assert f"127.0.0.1:{server.port}" in str(caught[0].message)
    assert "s3cr" not in str(caught[0].message)


def test_read_only_and_expiry(server):
    build(KERNEL, cache=RedisProgramCache(server.url, ttl=500))
    names = server.client.keys()
    assert names
    assert all(400 < server.client.ttl(name) <= 500 for name in names)
    reader = RedisProgramCache(f"{server.url}?read_only=1")
    with warnings.catch_warnings(action="error"):
        build(KERNEL, cache=reader)
        build(NOISY, cache=reader)
    assert (reader.hits, reader.misses, sorted(server.client.keys())) == (1, 1, sorted(names))
    with pytest.raises(InputError, match="read-only"):
        reader.clear()


def test_a_password_that_the_server_echoes_is_hidden(server):
    store = RedisProgramCache(server.url)
    with pytest.raises(OSError, match=r"unknown command.*\*\*\*") as caught, store._server() as client:
        client.execute_command("NO-SUCH-COMMAND", PASSWORD)
    assert "s3cr" not in "".join(traceback.format_exception(caught.value))
    assert "s3cr" not in repr(store) + repr(RedisProgramCache("redis://localhost?password=s3cret"))


@pytest.mark.parametrize("url", ["redis://:{}/et@localhost", "redis://:1#{}@localhost", "http://me:{}@localhost"])
def test_a_bad_url_is_refused_without_being_shown(url):
    url = url.format(PASSWORD[:4])
    with pytest.raises(InputError, match="Percent-encode") as caught:
        build(KERNEL, cache=url)
    assert PASSWORD[:4] not in "".join(traceback.format_exception(caught.value))


def test_a_lock_that_is_held_for_too_long_is_not_taken(server):
    tier = tier_of(RedisProgramCache(server.url))
    with tier.lock(b"key", 0.2):
        assert tier.lock(b"key", 0.2) is None
