"""The stores in memory and on disk, stores that users write, pickles of stores, and the stored formats."""

import base64
import concurrent.futures
import json
import multiprocessing
import operator
import os
import pathlib
import pickle
import pickletools
import stat
import types
import warnings

import pytest
from support import KERNEL, TESTS, build, finish, installed, needs, plan_of, program, start_python

from cudalink import InputError, ObjectCode
from cudalink.backends.base import Identity, Result
from cudalink.backends.nvrtc import Nvrtc
from cudalink.cache import base, disk, entry
from cudalink.cache.key import literal_key_of
from cudalink.cli import main
from cudalink.cpp.manifest import Manifest
from cudalink.utils import FileStreamProgramCache, InMemoryProgramCache, ProgramCacheResource, RedisProgramCache


@pytest.fixture(params=["memory", "disk"])
def make(request, tmp_path):
    return (
        InMemoryProgramCache if request.param == "memory" else lambda **k: FileStreamProgramCache(tmp_path / "c", **k)
    )


def test_the_mapping_interface(make, tmp_path):
    (tmp_path / "code").write_bytes(b"from a file")
    with make() as store:
        store.update({"é": bytearray(b"1"), b"empty": b"", "path": ObjectCode.from_cubin("code")})
        assert (store["é".encode()], store["empty"], store["path"], store.get("no", b"?")) == (
            b"1",
            b"",
            b"from a file",
            b"?",
        )
        assert (store.hits, store.misses, len(store)) == (3, 1, 3)
        del store["é"]
        with pytest.raises(KeyError):
            del store["é"]
        with pytest.raises(TypeError):
            store["text"] = "not bytes"
        store.clear()
        assert len(store) == 0
    with pytest.raises(ValueError, match="positive"):
        make(max_size_bytes=0)


def test_the_least_recently_used_goes_first(make):
    store = make(max_size_bytes=300)
    store.update((key, bytes(100)) for key in "abc")
    store.get("a")
    store["d"] = bytes(100)
    store["e"] = store["e"] = bytes(100)
    store["too big"] = bytes(301)
    assert [key for key in ["a", "b", "c", "d", "e", "too big"] if store.get(key)] == ["a", "d", "e"]


def test_a_write_into_a_full_cache_lists_no_entries(mocker):
    FileStreamProgramCache("c").update((str(n), bytes(10)) for n in range(50))
    listdir = mocker.spy(os, "listdir")
    FileStreamProgramCache("c", max_size_bytes=400)["new"] = bytes(10)
    listdir.assert_not_called()
    assert len(FileStreamProgramCache("c")) == 40


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-1] + b"?", lambda data: b"?" * 999]
)
def test_damage_everywhere_is_survived(damage):
    store = FileStreamProgramCache("c", max_size_bytes=200)
    store.update((key, bytes(100)) for key in "ab")
    for path in filter(pathlib.Path.is_file, pathlib.Path("c").rglob("*")):
        path.write_bytes(damage(path.read_bytes()))
    assert store.get("a") is None
    store.update((key, bytes(100)) for key in "cde")
    assert (len(store), store["e"]) == (2, bytes(100))


@pytest.mark.posix
def test_new_folders_are_private_and_clear_spares_other_files(tmp_path):
    store = FileStreamProgramCache(tmp_path / "new" / "cache")
    store["key"] = b"value"
    folders = [path for path in tmp_path.rglob("*") if path.is_dir()]
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in folders} == {0o700}
    for folder in folders:
        (folder / "notes.txt").write_text("mine")
    store.clear()
    assert (len(store), len(list(tmp_path.rglob("notes.txt")))) == (0, len(folders))


@pytest.mark.parametrize("action", [lambda store: store.update({"new": b"1"}), FileStreamProgramCache.clear])
def test_abandoned_writes_and_locks_are_swept(action):
    store = FileStreamProgramCache("c")
    store["key"] = b"value"
    staging = pathlib.Path("c/cudalink-v1/tmp")
    for name in ("old.part", "old.lock", "old.txt"):
        (staging / name).touch()
        os.utime(staging / name, (1e9, 1e9))
    (staging / "recent.part").touch()
    action(store)
    assert sorted(os.listdir(staging)) == ["old.txt", "recent.part"]


@pytest.mark.posix
@pytest.mark.parametrize(("variable", "folder"), [("XDG_CACHE_HOME", "."), ("HOME", ".cache")])
def test_the_default_directory(tmp_path, monkeypatch, variable, folder):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    FileStreamProgramCache()["key"] = b"value"
    assert FileStreamProgramCache(tmp_path / folder / "cudalink" / "programs")["key"] == b"value"


def test_processes_writing_at_once_keep_the_cap_and_whole_values():
    code = """
        store = FileStreamProgramCache("c", max_size_bytes=20_000)
        for n in range(150):
            store[str(n % 40)] = sys.argv[1].encode() * 1000
            assert len(set(store.get(str(n * 7 % 40), b"x"))) == 1
    """
    for process in [start_python(code, letter) for letter in "abcd"]:
        finish(process)
    assert 15 <= len(FileStreamProgramCache("c")) <= 20


class TestFormatOne:
    """data/format-1.json was written by the first release. It must keep opening: never regenerate it."""

    RESULT = Result(b"code", "log é", "errors", (b"_Z1a",), ("kernel",), (13, 0))
    MANIFEST = Manifest({"a.h": bytes(32)}, {"inc/a.h": b"", "inc": b"d"})

    @pytest.fixture
    def stored(self):
        text = (TESTS / "data" / "format-1.json").read_text()
        return {name: base64.b64decode(value) for name, value in json.loads(text).items()}

    def test_a_pickle(self, stored):
        code = pickle.loads(stored["pickle"])
        assert code == ObjectCode.from_ltoir(b"code", name="name", symbol_mapping={"a<1>": b"_Z1a"})
        assert code.info.kernels == ("kernel",)

    def test_a_cache_directory(self, stored):
        for name in (name for name in stored if name.startswith("cudalink-v1")):
            os.makedirs(os.path.dirname(name), exist_ok=True)
            pathlib.Path(name).write_bytes(stored[name])
        store = FileStreamProgramCache(".")
        assert entry.decode(b"result", store["result"]) == entry.CacheEntry(1, self.RESULT)
        manifests = entry.decode(b"manifests", store["manifests"]).manifests
        assert list(map(Manifest.unpack, manifests)) == [self.MANIFEST]

    def test_a_key(self, stored, mocker):
        mocker.patch.object(Nvrtc, "identity", return_value=Identity(("build",), None))
        assert literal_key_of(plan_of(program("source", name="name"), "cubin", ["a<1>"])) == stored["key"]


def test_a_subclass_that_pickles_its_keys_hits():
    class Pickling(InMemoryProgramCache):
        # A subclass may use such names for purposes of its own.
        _count = _found = lock = name = read = write = "its own attribute"

        def __getitem__(self, key):
            return super().__getitem__(pickle.dumps(key))

        def __setitem__(self, key, value):
            super().__setitem__(pickle.dumps(key), value)

    store = Pickling()
    first = build(KERNEL, cache=store)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDALINK_ON_MISS", "error")
        assert build(KERNEL, cache=store) == first
    # 0.2.0 wrote its keys under this name.
    assert all(b"cudalink.cache.base" in key and b"BuildKey" in key for key in store._entries)


def test_a_direct_subclass_of_the_base_class_is_used_and_counted():
    class Own(dict, ProgramCacheResource):
        pass

    store = Own()
    assert build(KERNEL, cache=store) == build(KERNEL, cache=store)
    assert (store.hits, store.misses, len(store)) == (1, 1, 1)


def test_a_foreign_store_gets_plain_bytes_as_keys():
    build(KERNEL, cache=(store := {}))
    assert [type(key) for key in store] == [bytes]


def test_an_entry_that_is_damaged_after_a_hit_is_a_miss():
    store = InMemoryProgramCache()
    assert build(KERNEL, cache=store) == build(KERNEL, cache=store)
    store.update({key: value[:-1] + bytes([value[-1] ^ 1]) for key, value in store._entries.items()})
    build(KERNEL, cache=store)
    assert (store.hits, store.misses) == (1, 2)


class FolderWithLabel(FileStreamProgramCache):
    def __init__(self, label):
        super().__init__(f"folder-{label}")
        self.label = label


class TestPickles:
    @staticmethod
    def strings_in(store):
        """Return the names and the text arguments that a pickle of the store holds."""
        return {value for _, value, _ in pickletools.genops(pickle.dumps(store)) if isinstance(value, str)}

    def test_a_memory_store_keeps_its_cap_and_no_entries(self):
        store = InMemoryProgramCache(max_size_bytes=3)
        store["old"] = b"1"
        copy = pickle.loads(pickle.dumps(store))
        copy.update({"fits": b"123", "too large": b"1234"})
        assert [copy.get(key) for key in ("old", "fits", "too large")] == [None, b"123", None]
        expected = {"functools", "partial", "cudalink.utils", "InMemoryProgramCache", "max_size_bytes"}
        assert self.strings_in(store) == expected

    def test_a_disk_store_is_its_public_class_and_its_arguments(self, monkeypatch):
        store = FileStreamProgramCache("c", max_size_bytes=3)
        store["key"] = b"123"
        assert store["key"] == b"123"
        arguments = {os.path.abspath("c"), "max_size_bytes", "shared"}
        expected = {"functools", "partial", "cudalink.utils", "FileStreamProgramCache", *arguments}
        assert self.strings_in(store) == expected
        monkeypatch.setenv("CUDALINK_CACHE_SHARED", "1")
        copy = pickle.loads(pickle.dumps(store))
        assert (copy.hits, copy._cap, copy._shared, copy["key"]) == (0, 3, False, b"123")

    @needs(installed("redis"), "redis-py")
    def test_a_redis_store_keeps_its_settings_and_still_hides_its_password(self, tmp_path):
        store = RedisProgramCache(f"unix://:s3cr%2Fet@{tmp_path}/socket?ttl=5&db=2", prefix="p", read_only=True)
        copy = pickle.loads(pickle.dumps(store))
        assert vars(copy) == vars(store)
        assert "s3cr" not in repr(copy)
        assert {name for name in self.strings_in(store) if name.startswith(("cudalink", "_"))} == {"cudalink.utils"}

    def test_a_subclass_keeps_its_class_and_its_attributes(self):
        store = FolderWithLabel("a")
        store["key"] = b"value"
        copy = pickle.loads(pickle.dumps(store))
        assert (type(copy), copy.label, copy["key"]) == (FolderWithLabel, "a", b"value")

    def test_a_spawned_process_can_use_them(self):
        on_disk = FileStreamProgramCache("c")
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(operator.setitem, on_disk, "key", b"value").result()
            assert pool.submit(len, InMemoryProgramCache()).result() == 0
        assert on_disk["key"] == b"value"


class TestBackOff:
    @pytest.fixture(autouse=True)
    def _store_and_clock(self, monkeypatch, recwarn):
        self.now = 0
        self.store = base.as_cache_resource({})
        monkeypatch.setattr(base, "time", types.SimpleNamespace(monotonic=lambda: self.now))
        monkeypatch.setattr(base, "_failures_by_store", {})
        warnings.simplefilter("always")
        yield
        assert len(recwarn) == 1

    def fail(self, action, after=0):
        def work():
            self.now += 1
            raise TimeoutError

        self.now += after
        base.guarded(self.store, action, work)

    def works(self, action):
        return base.guarded(self.store, action, lambda: True)

    def pause(self, action):
        """The seconds until the action is tried again, and succeeds."""
        start = self.now
        while not self.works(action):
            self.now += 1
        return self.now - start

    @pytest.mark.parametrize("action", ["read", "written", "locked"])
    def test_a_success_ends_the_doubling(self, action):
        self.fail(action)
        self.fail(action, after=100)
        assert self.pause(action) == 200
        self.fail(action)
        assert self.pause(action) == 100

    def test_quick_reads_and_locks_do_not_end_that_of_writes(self):
        self.fail("written")
        self.now += 100
        assert self.works("read")
        assert self.works("locked")
        self.fail("written")
        assert self.pause("written") == 200

    def test_a_slow_read_does_not_shorten_the_pause_of_writes(self):
        self.fail("written")
        self.fail("written", after=100)
        self.fail("read")
        assert self.pause("written") == 199


@pytest.mark.parametrize("url", ["redis://:s3cret@127.0.0.1:1/0", "unix://:s3cret@/absent", " rediss://u:s3cret@[::1]"])
def test_a_url_is_no_directory_and_is_not_shown(url, monkeypatch, capsys):
    for path in (url, pathlib.Path(url)):
        with pytest.raises(InputError, match="CUDALINK_CACHE_URL") as caught:
            FileStreamProgramCache(path)
        assert "s3cret" not in str(caught.value)
    pathlib.Path("k.cu").write_text(KERNEL)
    compile_it = ["compile", "k.cu", "--arch", "80", "-o", "k.ptx"]
    assert main([*compile_it, "--cache-dir", url]) == main(["cache", "info", "--cache-dir", url]) == 1
    monkeypatch.setenv("CUDALINK_CACHE_DIR", url)
    assert main(compile_it) == main(["cache", "clear"]) == main(["cache", "info", "--cache-dir", "other"]) == 1
    assert main(["doctor"]) == 0
    printed = "".join(capsys.readouterr())
    assert ("CUDALINK_CACHE_DIR holds a URL" in printed, "s3cret" in printed) == (True, False)
    monkeypatch.delenv("CUDALINK_CACHE_DIR")
    monkeypatch.setenv("CUDALINK_BUNDLE", url)
    assert main(compile_it) == 1
    assert "s3cret" not in "".join(capsys.readouterr())
    assert os.listdir() == ["k.cu"]


@pytest.mark.posix
@pytest.mark.parametrize(
    ("outer", "inner", "owner", "is_used"),
    [
        (0o777, 0o700, None, False),
        (0o755, 0o777, None, False),
        (0o1777, 0o755, 4321, False),
        (0o1777, 0o700, None, True),
        (0o775, 0o775, 4321, True),
    ],
)
def test_a_directory_that_anyone_can_write_to_has_to_be_shared(outer, inner, owner, is_used, monkeypatch, capsys):
    if owner and os.geteuid():
        pytest.skip("needs the right to give a folder away")
    code = build(KERNEL, cache=FileStreamProgramCache("cache"))
    os.chmod("cache", outer)
    os.chmod("cache/cudalink-v1", inner)
    os.chown("cache/cudalink-v1", owner or -1, -1)
    private, shared = FileStreamProgramCache("cache"), FileStreamProgramCache("cache", shared=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert build(KERNEL, cache=private) == build(KERNEL, cache=shared) == code
        build(KERNEL, "ptx", cache=private)
    assert (private.hits, shared.hits, len(shared)) == (is_used, 1, 1 + is_used)
    assert ["CUDALINK_CACHE_SHARED=1" in str(warning.message) for warning in caught] == [True] * (not is_used)
    monkeypatch.setenv("CUDALINK_CACHE_DIR", "cache")
    assert main(["doctor"]) == main(["cache", "info"]) == 0
    assert capsys.readouterr().out.count("any user of this machine can write to") == 2 * (not is_used)


@pytest.mark.posix
def test_a_directory_that_becomes_unsafe_is_refused_by_a_store_in_use(monkeypatch):
    store = FileStreamProgramCache("cache")
    store["key"] = b"value"
    assert store["key"] == b"value"
    os.chmod("cache", 0o777)
    with pytest.raises(PermissionError, match="any user"):
        store["other"] = b"value"
    a_second_later = disk.time.time_ns() + 10**9
    monkeypatch.setattr(disk, "time", types.SimpleNamespace(time_ns=lambda: a_second_later))
    with pytest.raises(PermissionError, match="any user"):
        store["key"]


@pytest.mark.posix
def test_a_missing_directory_is_checked_again_at_once():
    store = FileStreamProgramCache("cache")
    os.rmdir("cache/cudalink-v1")
    assert store.get("key") is None
    os.mkdir("cache/cudalink-v1")
    os.chmod("cache/cudalink-v1", 0o777)
    with pytest.raises(PermissionError, match="any user"):
        store.get("key")
