"""RedisProgramCache, on real servers that these tests start on the loopback address."""

import concurrent.futures
import contextlib
import multiprocessing
import operator
import os
import pickle
import shutil
import signal
import socket
import subprocess
import threading
import time
import traceback
import warnings

import pytest
from support import KERNEL, NOISY, SLOW, build, finish, installed, needs, program, python, start_python, wait_for

from cudalink import InputError, compile_many
from cudalink.cache import base
from cudalink.utils import FileStreamProgramCache, RedisProgramCache

pytestmark = needs(shutil.which("redis-server") and installed("redis"), "redis-server on PATH, and redis-py")
PASSWORD = "s3cr/et"
PLAIN_RIGHTS = ["+@read", "+@write", "+@connection"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Server:
    def __init__(self, folder, settings=()):
        import redis

        self.port = free_port()
        self.url = f"redis://:s3cr%2Fet@127.0.0.1:{self.port}/0"
        self.settings = {"port": self.port, "bind": "127.0.0.1", "requirepass": PASSWORD, "save": "", "dir": folder}
        self.settings.update(settings)
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def start(self):
        words = [word for name, value in self.settings.items() for word in (f"--{name}", str(value))]
        self.process = subprocess.Popen(["redis-server", *words], stdout=subprocess.DEVNULL)
        wait_for(self.answers)

    def url_of_user(self, *rights):
        self.client.execute_command("ACL", "SETUSER", "builder", "reset", "on", f">{PASSWORD}", "~*", *rights)
        return self.url.replace("//:", "//builder:")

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


@pytest.fixture(params=["installed", "5.0"])
def redis_py(request):
    """The environment for a process that imports one release of redis-py."""
    if request.param == "installed":
        return {}
    if not os.environ.get("OLDER_REDIS"):
        pytest.skip("needs redis-py 5.0, in the folder that OLDER_REDIS names")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [os.environ["OLDER_REDIS"], os.environ.get("PYTHONPATH")]))}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """A folder with right.pem for the loopback address, wrong.pem for another name, their key, and trusted.pem."""
    if not shutil.which("openssl"):
        pytest.skip("needs openssl")
    folder = tmp_path_factory.mktemp("certificates")
    commands = ["ecparam -genkey -name prime256v1 -out key.pem"]
    for file, name in {"right": "IP:127.0.0.1", "wrong": "DNS:another.invalid"}.items():
        commands.append(f"req -x509 -key key.pem -subj /CN={file} -addext subjectAltName={name} -out {file}.pem")
    for command in commands:
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    (folder / "trusted.pem").write_text((folder / "right.pem").read_text() + (folder / "wrong.pem").read_text())
    return folder


def tls_settings(certificates):
    return {
        "tls-port": free_port(),
        "tls-cert-file": certificates / "right.pem",
        "tls-key-file": certificates / "key.pem",
        "tls-ca-cert-file": certificates / "trusted.pem",
        "tls-auth-clients": "no",
    }


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, certificates):
    """Three nodes of one cluster. Each has a plain port and one for TLS."""
    with contextlib.ExitStack() as running:
        started = []
        for slots in [(0, 5000), (5001, 11000), (11001, 16383)]:
            settings = {"cluster-enabled": "yes", "cluster-port": free_port(), "tls-cluster": "yes"}
            node = Server(tmp_path_factory.mktemp("node"), settings | tls_settings(certificates))
            running.callback(node.stop)
            node.client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            for other in started:
                ports = (other.settings["tls-port"], other.settings["cluster-port"])
                node.client.execute_command("CLUSTER", "MEET", "127.0.0.1", *ports)
            started.append(node)
        yield started


@pytest.fixture
def cluster(nodes):
    for node in nodes:
        if node.process.poll() is not None:
            node.start()
    for node in nodes:
        wait_for(lambda node=node: b"cluster_state:ok" in node.client.execute_command("CLUSTER", "INFO"))
        node.client.flushall()
    return nodes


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


def test_it_is_the_origin_in_a_report(server):
    store = RedisProgramCache(server.url, prefix="report")
    assert [build(KERNEL, cache=store).report.origin for _ in range(2)] == ["built", "redis"]


def test_a_connected_store_works_in_a_spawned_process(server):
    store = RedisProgramCache(server.url, prefix="own")
    store["key"] = b"value"
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(operator.getitem, store, "key").result() == b"value"


def test_the_environments_stores_in_order(server):
    script = """
        from cudalink.pipeline.caches import resolve_caches
        program(KERNEL).compile("cubin")
        print([store.hits for store in resolve_caches(None).stores], "redis" in sys.modules)
    """
    seen = [python(script, CUDALINK_CACHE_DIR=folder, CUDALINK_CACHE_URL=server.url) for folder in "abb"]
    assert seen == ["[0, 0] True", "[0, 1] True", "[1, 0] False"]


def test_machines_that_miss_together_compile_once(server):
    """The compile outlasts the lock, which therefore has to be renewed."""
    script = """
        import cudalink.cache.redis
        cudalink.cache.redis._LOCK_SECONDS = 1
        store = RedisProgramCache(sys.argv[1])
        program(sys.argv[2]).compile("cubin", cache=[sys.argv[3], store])
        print(store.misses)
    """
    machines = [start_python(script, server.url, SLOW.replace("<22>", "<11>"), folder) for folder in "abc"]
    assert sorted(map(finish, machines)) == ["0", "0", "1"]


def test_the_lock_of_a_dead_machine_expires(server):
    script = """
        import cudalink.cache.redis
        cudalink.cache.redis._LOCK_SECONDS = 1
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
    store = RedisProgramCache(server.url)
    with store._lock_for_build(b"key", 0.2):
        assert store._lock_for_build(b"key", 0.2) is None


def test_a_user_who_cannot_run_scripts_renews_and_releases_a_lock(server, monkeypatch):
    monkeypatch.setattr("cudalink.cache.redis._LOCK_SECONDS", 1)
    with RedisProgramCache(server.url_of_user(*PLAIN_RIGHTS))._lock_for_build(b"key", 0):
        time.sleep(1.2)
        assert server.client.keys() == [b"cudalink:v1:lock:" + b"key".hex().encode()]
    assert not server.client.keys()


def test_a_lock_that_another_has_taken_over_is_neither_renewed_nor_released(server, monkeypatch):
    monkeypatch.setattr("cudalink.cache.redis._LOCK_SECONDS", 1)
    with RedisProgramCache(server.url)._lock_for_build(b"key", 0):
        (name,) = server.client.keys()
        server.client.set(name, "another", ex=500)
        time.sleep(0.4)
    assert server.client.ttl(name) > 400


@pytest.mark.parametrize("kind", ["disk", "redis"])
def test_a_batchs_timeout_bounds_its_wait_for_a_lock(server, kind, mocker):
    store = RedisProgramCache(server.url) if kind == "redis" else FileStreamProgramCache("cache")
    exclusive = mocker.spy(base, "exclusive")
    build(KERNEL, cache=store)
    key = exclusive.call_args.args[1]
    store.clear()
    start = time.monotonic()
    with store._lock_for_build(key, 0):
        (code,) = compile_many([program(KERNEL)], "cubin", cache=store, timeout=1.5)
    assert 1.5 < time.monotonic() - start < 10
    assert code.info.kernels


def test_one_wait_covers_the_locks_of_threads_redis_and_disk(server):
    stores = [FileStreamProgramCache("cache"), RedisProgramCache(server.url)]
    with base.exclusive(stores, b"key"), stores[0]._lock_for_build(b"key", 0):
        start = time.monotonic()
        with base.exclusive(stores, b"key", 0.5):
            assert 0.5 <= time.monotonic() - start < 0.95


def test_the_wait_for_a_lock_does_not_lengthen_the_pause_after_a_failure(server, monkeypatch):
    monkeypatch.setattr(base, "_SLOWEST_LOCK_FAILURE_SECONDS", 0.01)
    store = RedisProgramCache(server.url)
    with store._lock_for_build(b"key", 0):
        threading.Timer(0.3, server.stop).start()
        with pytest.warns(RuntimeWarning, match="cannot be locked"), base.exclusive([store], b"key"):
            server.start()
    assert base.write_guarded(store, b"key", b"value")


@pytest.mark.parametrize("word", ["1", "True", "yes", "ON", "0", "FALSE", "No", "off", True, False, None])
def test_the_words_for_read_only(word):
    stores = [RedisProgramCache("unix:///nobody", read_only=word)]
    if word is not None:
        stores.append(RedisProgramCache(f"unix:///nobody?read_only={word}"))
    assert {store._refuses_build_writes for store in stores} == {word in ("1", "True", "yes", "ON", True)}


@pytest.mark.parametrize("query", ["read_only", "read_only=", "read_only=y", "read_only=2&ttl=5"])
def test_an_unclear_read_only_is_refused(query):
    with pytest.raises(InputError, match="read_only must be one of"):
        RedisProgramCache(f"unix:///nobody?{query}")


def tls_outcomes(server, impostor, certificates, redis_py):
    """What comes of connecting, first with sound certificates, and then while `impostor` has that of another name."""
    script = """
        import redis
        url, impostor, folder = sys.argv[1:]
        def attempt(query):
            try:
                print(len(RedisProgramCache(f"{url}?{query}")))
            except OSError as error:
                print("mismatch" if "mismatch" in str(error) else error)
        trusting = f"ssl_ca_certs={folder}/trusted.pem"
        attempt(trusting)
        redis.Redis.from_url(impostor).config_set("tls-cert-file", f"{folder}/wrong.pem")
        for query in (trusting, f"{trusting}&ssl_check_hostname=false", "ssl_cert_reqs=none"):
            attempt(query)
    """
    url = f"rediss://:s3cr%2Fet@127.0.0.1:{server.settings['tls-port']}"
    try:
        return python(script, url, impostor.url, certificates, **redis_py).splitlines()
    finally:
        impostor.client.config_set("tls-cert-file", str(certificates / "right.pem"))


def test_tls_checks_the_name_unless_told_not_to(tmp_path, certificates, redis_py):
    server = Server(tmp_path, tls_settings(certificates))
    try:
        assert tls_outcomes(server, server, certificates, redis_py) == ["0", "mismatch", "0", "0"]
    finally:
        server.stop()


def test_tls_checks_the_name_of_every_node(cluster, certificates, redis_py):
    assert tls_outcomes(cluster[0], cluster[2], certificates, redis_py) == ["0", "mismatch", "0", "0"]


def test_a_cluster_is_a_store(cluster, redis_py):
    script = """
        import pickle, redis
        warnings.simplefilter("error")
        nodes = [redis.Redis.from_url(url) for url in sys.argv[2:]]
        with RedisProgramCache(sys.argv[1], ttl=500) as store:
            store.update({str(number): b"value" for number in range(30)})
            del store["0"]
            assert [store.get(str(number)) for number in range(30)] == [None] + 29 * [b"value"]
            assert len(pickle.loads(pickle.dumps(store))) == 29
            store._write_build_notes("00", b"notes")
            assert store._read_build_notes("00") == b"notes"
            with store._lock_for_build(b"key", 0):
                assert store._lock_for_build(b"key", 0) is None
            assert all(400 < node.ttl(name) <= 500 for node in nodes for name in node.keys())
            assert all(node.dbsize() for node in nodes)
            program(KERNEL).compile("cubin", cache=store)
            os.environ["CUDALINK_ON_MISS"] = "error"
            program(KERNEL).compile("cubin", cache=sys.argv[3])
            store.clear()
        assert not any(node.dbsize() for node in nodes)
    """
    urls = [node.url_of_user(*PLAIN_RIGHTS, "+cluster|slots", "+info") for node in cluster]
    python(script, urls[0], *(node.url for node in cluster), **redis_py)


def test_a_user_who_cannot_list_the_nodes_is_told_the_right_and_recovers(cluster):
    urls = [node.url_of_user(*PLAIN_RIGHTS) for node in cluster]
    store = RedisProgramCache(urls[0])
    entries = {str(number): b"value" for number in range(30)}
    with pytest.raises(OSError, match=r"needs the right \+cluster\|slots"):
        store.update(entries)
    for node in cluster:
        node.url_of_user(*PLAIN_RIGHTS, "+cluster|slots")
    store.update(entries)


def test_a_cluster_does_not_try_again_after_a_timeout(cluster, redis_py):
    script = """
        import redis, time
        store = RedisProgramCache(sys.argv[1], timeout=0.4)
        len(store)
        for url in sys.argv[1:]:
            redis.Redis.from_url(url).execute_command("CLIENT", "PAUSE", 10000, "WRITE")
        start = time.monotonic()
        try:
            store["key"] = b"value"
        except OSError:
            print(time.monotonic() - start)
    """
    try:
        assert float(python(script, *(node.url for node in cluster), **redis_py)) < 0.8
    finally:
        for node in cluster:
            node.client.execute_command("CLIENT", "UNPAUSE")


def test_a_cluster_that_was_out_of_reach_is_found_again(cluster, redis_py):
    script = """
        import contextlib, redis
        nodes = [redis.Redis.from_url(url) for url in sys.argv[1:]]
        store = RedisProgramCache(sys.argv[1])
        store.update({str(number): b"value" for number in range(9)})
        try:
            for node in nodes:
                node.config_set("bind", "127.0.0.2")
                node.client_kill_filter(_type="normal", skipme=True)
            for number in range(9):
                with contextlib.suppress(OSError):
                    print(store[str(number)])
        finally:
            for node in nodes:
                node.config_set("bind", "127.0.0.1")
        print(len(store))
    """
    assert python(script, *(node.url for node in cluster), **redis_py) == "9"


@pytest.mark.parametrize("fault", ["frozen", "down"])
def test_a_faulty_node_costs_seconds_and_one_warning(cluster, redis_py, fault):
    script = """
        import time
        store = RedisProgramCache(sys.argv[1], timeout=0.5)
        len(store)
        program(KERNEL).compile("cubin")
        os.kill(int(sys.argv[2]), int(sys.argv[3]))
        start = time.monotonic()
        with warnings.catch_warnings(record=True, action="always") as caught:
            for number in range(12):
                program(KERNEL, name=f"k{number}").compile("cubin", cache=store)
        print(time.monotonic() - start, len(caught), *(warning.message for warning in caught))
    """
    node = cluster[2]
    number = signal.SIGSTOP if fault == "frozen" else signal.SIGKILL
    try:
        seconds, count, message = python(script, cluster[0].url, node.process.pid, int(number), **redis_py).split(
            " ", 2
        )
    finally:
        if fault == "frozen":
            node.process.send_signal(signal.SIGCONT)
        else:
            node.stop()
    assert float(seconds) < 5
    assert count == "1"
    assert "s3cr" not in message


@contextlib.contextmanager
def slow_link(server, bytes_per_second):
    """The URL of a proxy on the loopback address that passes requests on slowly, and replies at once."""

    def copy(source, destination, rate):
        with contextlib.suppress(OSError):
            while data := source.recv(16384):
                time.sleep(len(data) / rate)
                destination.sendall(data)

    def serve(listener, connections):
        with contextlib.suppress(OSError):
            while True:
                near = connections.enter_context(listener.accept()[0])
                far = connections.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                threading.Thread(target=copy, args=(near, far, bytes_per_second), daemon=True).start()
                threading.Thread(target=copy, args=(far, near, float("inf")), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as connections:
        threading.Thread(target=serve, args=(listener, connections), daemon=True).start()
        yield server.url.replace(f":{server.port}/", f":{listener.getsockname()[1]}/")


def test_an_upload_may_take_longer_than_the_timeout(server):
    value = os.urandom(4 << 20)
    with slow_link(server, 2 << 20) as url, RedisProgramCache(url) as store:
        store["key"] = value
        assert store["key"] == value
    (name,) = server.client.keys()
    assert server.client.ttl(name) == -1


@pytest.mark.parametrize("prefix", ["cudalink:", "{one node}:"])
def test_a_large_entry_in_a_cluster_keeps_its_time_to_live(cluster, prefix):
    value = os.urandom(300_000)
    with RedisProgramCache(cluster[0].url, prefix=prefix, ttl=500) as store:
        for key in "abcd":
            store[key] = value
        assert [store[key] for key in "abcd"] == [value] * 4
    lives = [node.client.ttl(name) for node in cluster for name in node.client.scan_iter()]
    assert [400 < seconds <= 500 for seconds in lives] == [True] * 4


def test_an_upload_that_is_evicted_halfway_stores_nothing(server, monkeypatch):
    import redis

    append = redis.Redis.append

    def evict_and_append(client, name, piece):
        server.client.delete(name)
        return append(client, name, piece)

    monkeypatch.setattr(redis.Redis, "append", evict_and_append)
    with pytest.raises(OSError, match="lost a part"):
        RedisProgramCache(server.url)["key"] = bytes(300_000)
    assert server.client.keys() == []


def test_an_upload_that_the_server_refuses_leaves_nothing_and_clear_removes_an_unfinished_one(server):
    with pytest.raises(OSError, match="rename"):
        RedisProgramCache(server.url_of_user(*PLAIN_RIGHTS, "-rename"))["key"] = bytes(300_000)
    assert server.client.keys() == []
    server.client.set("cudalink:v1:upload:{of a machine that died}", b"")
    RedisProgramCache(server.url).clear()
    assert server.client.keys() == []
