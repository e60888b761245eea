"""Manifests: what is recorded from a list of headers, and when a path counts as changed."""

import os
import pathlib
import sys
import time
from types import SimpleNamespace

import pytest

from cudalink.cpp import observe as observe_module
from cudalink.cpp.manifest import ABSENT, FILE, HEADERS_NOT_LISTED, Manifest, digest
from cudalink.cpp.observe import ListedHeader, Stopwatch, observe, observe_text, parse_listing
from cudalink.nvcc import standard

SECOND = 10**9


def touch(path):
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()


def observed(*listing, texts=None, dirs=(), probes=(), during=lambda: None):
    """The manifest of a compile that listed these paths. Each leading space is one level of depth."""
    includes = parse_listing("\n".join(listing).encode())
    stopwatch = Stopwatch()
    during()
    paths = [pathlib.Path(include.path) for include in includes]
    contents = {include.path: path.read_bytes() for include, path in zip(includes, paths, strict=True) if path.exists()}
    return observe(includes, contents, texts or {"main.cu": b""}, dirs, stopwatch, frozenset(probes), ())


def test_the_list_loses_blank_lines_and_built_in_headers():
    listing = b"__nv_nvrtc_builtin_header.h\na.h\n\n b.h\n__nv_name_map\n"
    assert parse_listing(listing) == [ListedHeader(0, "a.h"), ListedHeader(1, "b.h")]


def test_a_listed_header_that_is_gone():
    assert observed("gone.h").why_uncacheable == "'gone.h' changed during the compile"


@pytest.mark.posix
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda: pathlib.Path("inc/a.h").write_text("edited"), id="a header is edited"),
        pytest.param(lambda: touch("a.h"), id="a shadowing file appears"),
        pytest.param(lambda: os.unlink("inc/opt.h"), id="a probed file is removed"),
    ],
)
def test_a_change_during_the_compile(change):
    touch("inc/a.h")
    touch("inc/opt.h")
    manifest = observed("inc/a.h", texts={"main.cu": b"__has_include(<opt.h>)"}, dirs=["inc"], during=change)
    assert "changed during the compile" in manifest.why_uncacheable


def test_a_listed_header_is_scanned():
    pathlib.Path("a.h").write_text("__DATE__")
    assert observed("a.h").why_uncacheable == "'a.h' uses __DATE__"


def test_headers_that_need_not_be_on_disk():
    assert observed("memory.h", "cuda_tile.h", texts={"main.cu": b"", "memory.h": b""}).why_uncacheable is None


def test_a_text_that_includes_nothing_is_scanned():
    assert "__TIME__" in observe_text({"main.cu": b"__TIME__"}).why_uncacheable


@pytest.mark.parametrize("folder", [" a", "a\nb", "a\rb"])
def test_folders_that_the_list_cannot_show(folder):
    assert "cannot be told from others" in observed(dirs=[folder]).why_uncacheable
    assert "cannot be told from others" in observed(texts={f"{folder}/main.cu": b""}).why_uncacheable


@pytest.mark.parametrize("shadow", ["src/opt.h", "lib/opt.h", "inc/opt.h"])
def test_a_quoted_probe_is_watched_in_every_folder(shadow):
    for path in ("src/main.cu", "lib/a.h", "inc/b.h"):
        touch(path)
    manifest = observed("lib/a.h", texts={"src/main.cu": b'__has_include("opt.h")'}, dirs=["inc"])
    assert manifest.first_change() is None
    touch(shadow)
    assert manifest.first_change()


def test_a_probe_for_an_absolute_path(tmp_path):
    path = tmp_path / "opt.h"
    manifest = observed(texts={"main.cu": f"HAS(<{path}>)".encode()}, dirs=["missing"], probes=[b"HAS"])
    assert (manifest.searched, manifest.probes) == ({str(path): ABSENT}, {b"HAS"})


@pytest.mark.posix
@pytest.mark.parametrize(
    ("listing", "dirs", "shadow"),
    [
        pytest.param(["inc/v.h"], ["inc"], "v.h", id="in the working directory, for a pre-include"),
        pytest.param(["lib/a.h", " inc/v.h"], ["inc"], "src/v.h", id="beside the main source"),
        pytest.param(["lib/a.h", " inc/v.h"], ["inc"], "lib/v.h", id="beside the includer"),
        pytest.param(["inc/v.h", "lib/a.h", " inc/v.h"], ["inc"], "lib/v.h", id="beside a second includer"),
        pytest.param(["lib/v.h"], ["inc"], "inc/lib/v.h", id="by the whole of a relative path"),
        pytest.param(["inc/v.h"], ["lib", "./inc"], "lib/v.h", id="through a folder with a dot"),
        pytest.param(["inc/v.h"], ["lib", "inc/"], "lib/v.h", id="through a folder with a slash"),
    ],
)
def test_a_new_file_that_could_shadow_a_listed_header(listing, dirs, shadow):
    for path in ("src/main.cu", "lib/a.h", "inc/b.h", *listing):
        touch(path.strip())
    manifest = observed(*listing, texts={"src/main.cu": b""}, dirs=dirs)
    assert (manifest.why_uncacheable, manifest.first_change()) == (None, None)
    touch(shadow)
    assert manifest.first_change()


@pytest.mark.posix
def test_windows_looks_beside_every_open_file(mocker):
    for path in ("outer/a.h", "inner/b.h", "inc/v.h"):
        touch(path)
    system = mocker.patch("cudalink.cpp.observe.os", wraps=os, sep=os.sep)
    system.name = "nt"
    assert observed("outer/a.h", " inner/b.h", "  inc/v.h", dirs=["inc"]).searched["outer/v.h"] == ABSENT


def test_a_missing_folder_stands_for_all_that_is_under_it():
    manifest = observed(texts={"main.cu": b"__has_include(<a/b.h>) __has_include(<c.h>)"}, dirs=["missing"])
    assert manifest.searched == {"missing": ABSENT}


def test_a_folder_that_becomes_a_file_is_a_change():
    os.makedirs("inc/opt.h")
    manifest = observed(texts={"main.cu": b"__has_include(<opt.h>)"}, dirs=["inc"])
    os.rmdir("inc/opt.h")
    touch("inc/opt.h")
    assert manifest.first_change() == os.path.join("inc", "opt.h")


@pytest.mark.parametrize("path", ["gone.h", "nul\0.h"])
def test_a_path_that_cannot_be_read_is_a_change(path):
    assert Manifest({path: digest(b"")}, {}).first_change() == path
    assert Manifest({}, {path: FILE}).first_change() == path


def test_merging_keeps_all_that_either_knows():
    first = Manifest({"a.h": b"1"}, {"x": ABSENT}, probes=frozenset([b"A"]))
    second = Manifest({"a.h": b"1", "b.h": b"2"}, {"y": FILE}, probes=frozenset([b"B"]))
    assert first.merge(second) == Manifest(second.files, {"x": ABSENT, "y": FILE}, None, frozenset([b"A", b"B"]))
    assert "did not list" in first.merge(HEADERS_NOT_LISTED).why_uncacheable
    assert "did not list" in HEADERS_NOT_LISTED.merge(first).why_uncacheable


@pytest.mark.parametrize("later", [Manifest({"a.h": b"2"}, {}), Manifest({}, {"x": FILE})])
def test_manifests_that_disagree_are_not_cached(later):
    assert "changed during" in Manifest({"a.h": b"1"}, {"x": ABSENT}).merge(later).why_uncacheable


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_the_start_waits_for_the_clock_that_stamps_files():
    for _ in range(20):
        before = time.time_ns()
        Stopwatch()
        assert time.clock_gettime_ns(observe_module._COARSE_CLOCK) > before


@pytest.mark.posix
def test_a_link_is_followed():
    touch("a.h")
    os.symlink("a.h", "link.h")
    stopwatch = Stopwatch()
    pathlib.Path("a.h").write_text("edited")
    assert stopwatch.changed("link.h")


@pytest.mark.posix
def test_a_folder_that_is_moved_into_place():
    touch("spare/a.h")
    stopwatch = Stopwatch()
    os.rename("spare", "inc")
    assert stopwatch.changed("inc/a.h")


def test_a_path_that_is_gone_has_changed():
    assert Stopwatch().changed("gone.h")
    assert Stopwatch().folder_changed("gone")


@pytest.mark.posix
def test_a_new_neighbour_is_no_change():
    touch("inc/a.h")
    stopwatch = Stopwatch()
    touch("inc/b.h")
    assert not stopwatch.changed("inc/a.h")


@pytest.mark.posix
def test_a_loop_of_links_ends():
    os.symlink("loop", "loop")
    assert not Stopwatch().changed("loop")


def test_a_file_system_that_keeps_whole_seconds(mocker):
    stopwatch = Stopwatch()
    stamp = (time.time_ns() - SECOND // 2) // SECOND * SECOND
    mocker.patch.object(observe_module, "os").stat.return_value = SimpleNamespace(st_ctime_ns=stamp, st_mtime_ns=stamp)
    assert stopwatch.folder_changed("inc")


class TestAsOnWindows:
    @pytest.fixture(autouse=True)
    def _windows(self, mocker):
        mocker.patch.object(observe_module, "sys", wraps=sys, platform="win32")

    def test_the_start_waits_for_the_clock_of_files(self):
        start = time.perf_counter()
        Stopwatch()
        assert time.perf_counter() - start > 0.015

    def test_the_time_of_writing_counts(self):
        touch("a.h")
        later = time.time_ns() + 60 * SECOND
        os.utime("a.h", ns=(later, later))
        assert Stopwatch().changed("a.h")

    def test_a_path_may_pass_through_a_missing_folder(self):
        touch("a.h")
        assert not Stopwatch().changed("missing/../a.h")


def test_which_standard_headers_there_are():
    names = ("cstdint", "sys/types.h", "cudalink", "vector")
    assert [standard.has_header(name) for name in names] == [True, True, False, False]


def test_a_standard_header_needs_no_addition_by_hand():
    assert standard.homes_of_global_names()["ssize_t"] == "sys/types.h"
