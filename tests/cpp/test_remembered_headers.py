"""A process hashes an unchanged header only once, and must still see every change. The oracle reads the disk again."""

import concurrent.futures
import contextlib
import hashlib
import operator
import os
import pathlib
import shutil
import sys
import tempfile
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cudalink.cpp import manifest
from cudalink.cpp.manifest import ABSENT, FOLDER, UNREADABLE, Manifest, ManifestChecker, content_of, digest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other systems hash every time")
SETTLED_SECONDS = 0.05
NFS = 0x6969


@pytest.fixture(autouse=True)
def _forget_and_settle_quickly(monkeypatch):
    monkeypatch.setattr(manifest, "_SETTLED_NANOSECONDS", int(SETTLED_SECONDS * 1e9))
    monkeypatch.setattr(manifest, "_remembered_digests", {})
    monkeypatch.setattr(manifest, "_remembered_listings", {})


@pytest.fixture
def checker():
    """Return the checker of a compile that read inc/a.h, and that would have preferred inc/shadow.h."""
    os.mkdir("inc")
    write("inc/a.h", b"1")
    return ManifestChecker(Manifest({"inc/a.h": digest(b"1")}, {"inc/shadow.h": ABSENT}))


def settle():
    time.sleep(SETTLED_SECONDS + 0.001)


def write(path, content):
    """Write a file in place, and give it the same modification time as ever."""
    pathlib.Path(path).write_bytes(content)
    os.utime(path, (1e9, 1e9))


def test_an_unchanged_header_is_hashed_once_and_its_folder_is_listed_once(checker, mocker):
    with open("inc/a.h", "rb") as file:
        if manifest._file_system_of(file.fileno()) not in manifest._LOCAL_FILE_SYSTEMS:
            pytest.skip("needs a local file system")
    settle()
    spies = [mocker.spy(manifest, "digest"), mocker.spy(os, "listdir"), mocker.spy(manifest, "presence")]
    assert [checker.first_change() for _ in range(3)] == [None] * 3
    assert content_of("inc/a.h") == digest(b"1")
    assert [spy.call_count for spy in spies] == [1, 1, 0]


@pytest.mark.parametrize("changed", ["inc/a.h", "inc/shadow.h"])
@pytest.mark.parametrize("cause", ["coarse timestamps", "a network file system", "Windows"])
def test_a_change_that_keeps_the_stamp_is_seen(checker, mocker, cause, changed):
    mocker.patch.object(manifest, "_stamp_of", operator.attrgetter("st_dev", "st_ino"))
    if cause == "coarse timestamps":
        mocker.patch.object(manifest, "_SETTLED_NANOSECONDS", 3600 * 10**9)
    elif cause == "a network file system":
        mocker.patch.object(manifest, "_file_system_of", return_value=NFS)
    else:
        mocker.patch.object(manifest, "sys", wraps=sys, platform="win32")
    settle()
    assert checker.first_change() is None
    write(changed, b"2")
    assert checker.first_change() == changed


def test_a_write_while_the_header_is_hashed(checker, mocker):
    def hash_and_write(data):
        write("inc/a.h", b"2")
        return digest(data)

    settle()
    mocker.patch.object(manifest, "digest", hash_and_write)
    assert checker.first_change() is None
    assert checker.first_change() == "inc/a.h"


def test_a_dangling_link_whose_target_appears(checker):
    os.symlink("../target.h", "inc/shadow.h")
    settle()
    assert checker.first_change() is None
    write("target.h", b"")
    assert checker.first_change() == "inc/shadow.h"


def test_absent_names_that_a_listing_cannot_answer_for():
    os.mkdir("inc")
    write("inc/A.h", b"")
    settle()
    for paths in (["inc/a.h", "inc/A.h"], ["inc/A.h", "inc/a.h"], ["inc/."], ["inc/.."], ["inc/"]):
        assert Manifest({}, dict.fromkeys(paths, ABSENT)).first_change() in paths


def test_threads_share_tables_of_bounded_size(monkeypatch):
    monkeypatch.setattr(manifest, "_MOST_DIGESTS", 4)
    monkeypatch.setattr(manifest, "_MOST_LISTINGS", 4)
    manifests = []
    for number in range(20):
        os.mkdir(str(number))
        write(f"{number}/a.h", b"%d" % number)
        manifests.append(Manifest({f"{number}/a.h": digest(b"%d" % number)}, {f"{number}/b.h": ABSENT}))
    settle()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert set(pool.map(Manifest.first_change, manifests * 20)) == {None}
    # Each thread may add an entry just after another has found room for its own.
    assert max(len(manifest._remembered_digests), len(manifest._remembered_listings)) < 4 + 4


FOLDERS = ["a", "b", "link"]
HEADERS = [f"{folder}/{name}" for folder in FOLDERS for name in ("x.h", "y.h")]


def read_again():
    """Return the manifest of all the headers, without any of the code under test."""
    files, searched = {}, {}
    for path in HEADERS:
        if os.path.isfile(path):
            files[path] = hashlib.sha256(pathlib.Path(path).read_bytes()).digest()
        else:
            searched[path] = FOLDER if os.path.isdir(path) else ABSENT
    return Manifest(files, searched)


def relink(path, target):
    os.symlink(os.path.abspath(target), "new")
    os.replace("new", path)


def swap_folders():
    for old, new in (("a", "spare"), ("b", "a"), ("spare", "b")):
        os.rename(old, new)


def enter_another_tree():
    """Change to a copy of the tree, in which the same relative paths lead to other files."""
    os.chdir(shutil.copytree(".", f"../{os.urandom(8).hex()}", symlinks=True))


headers = st.sampled_from(HEADERS)
EDITS = st.one_of(
    st.tuples(st.just(write), headers, st.sampled_from([b"1", b"2", b"3"])),
    st.tuples(st.sampled_from([os.unlink, os.mkdir, os.rmdir]), headers),
    st.tuples(st.sampled_from([os.replace, os.link, relink]), headers, headers),
    st.tuples(st.just(relink), st.just("link"), st.sampled_from(["a", "b", "missing"])),
    st.tuples(st.sampled_from([swap_folders, enter_another_tree])),
)


@given(steps=st.lists(st.tuples(EDITS, st.booleans()), min_size=3, max_size=8))
@settings(max_examples=30, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_generated_edits_against_reading_again(tmp_path, steps):
    os.chdir(tempfile.mkdtemp(dir=tmp_path))
    for folder, content in (("a", b"1"), ("b", b"2")):
        os.mkdir(folder)
        write(f"{folder}/x.h", content)
    relink("link", "a")
    checkers = []
    for (edit, *arguments), waits in [((os.getcwd,), True), *steps]:
        with contextlib.suppress(OSError):
            edit(*arguments)
        if waits:
            settle()
        now = read_again()
        checkers.append((now, ManifestChecker(now)))
        for recorded, checker in checkers:
            assert (checker.first_change() is None) == (recorded == now)
        assert [content_of(path) for path in HEADERS] == [now.files.get(path, UNREADABLE) for path in HEADERS]
