"""A cache that is used at other paths, by other users, and with several stores, and that says why it missed."""

import io
import logging
import os
import pathlib
import shutil
import stat
import tempfile

import pytest
from support import KERNEL, NOISY, NVRTC, USES_VALUE, build, needs, needs_cccl, needs_link, program, python

import cudalink
from cudalink import CUDAError, InputError, compile_many, set_default_cache
from cudalink.backends import nvrtc
from cudalink.toolchain import libraries
from cudalink.utils import FileStreamProgramCache, InMemoryProgramCache


def define(path, value, more=""):
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#undef VALUE\n#define VALUE {value}\n{more}")


def served(store, source, **options):
    """Compile through the store, check the machine code and the log against a fresh compile, and say how it went."""
    hits = store.hits
    logs = io.StringIO(), io.StringIO()
    assert build(source, cache=store, logs=logs[0], **options).code == build(source, logs=logs[1], **options).code
    assert logs[0].getvalue() == logs[1].getvalue()
    return "hit" if store.hits > hits else "miss"


@pytest.mark.parametrize(
    ("include", "options"),
    [
        ("#include <v.h>", lambda app: {"include_path": app / "inc"}),
        ("#include <v.h>", lambda app: {"extra_flags": ["-I", f"{app}/inc/"]}),
        ('#include "inc/v.h"', lambda app: {"name": app / "k.cu"}),
        ("", lambda app: {"pre_include": app / "inc/v.h"}),
        ("#include <stdint.h>\n#include <v.h>", lambda app: {"name": app / "k.cu", "include_path": app / "inc"}),
    ],
)
def test_a_moved_application_hits_and_its_headers_are_still_checked(tmp_path, monkeypatch, include, options):
    store = InMemoryProgramCache()
    seen = []
    for name, value in (("first", 1), ("moved", 1), ("edited", 2)):
        define(tmp_path / name / "inc/v.h", value, "__device__ void warns() { int unused; }\n")
        monkeypatch.chdir(tmp_path / name)
        seen.append(served(store, f"{include}\n{USES_VALUE}", **options(tmp_path / name)))
    assert seen == ["miss", "hit", "miss"]


def test_shadowing_is_seen_after_a_move(tmp_path):
    store = InMemoryProgramCache()
    seen = []
    for name in ("first", "moved", "shadowed"):
        define(tmp_path / name / "b/v.h", 1)
        define(tmp_path / name / "a" / ("v.h" if name == "shadowed" else "other.h"), 2)
        folders = [tmp_path / name / "a", tmp_path / name / "b"]
        seen.append(served(store, f"#include <v.h>\n{USES_VALUE}", include_path=folders))
    assert seen == ["miss", "hit", "miss"]


def test_an_include_that_is_spelled_in_full_does_not_move(tmp_path):
    store = InMemoryProgramCache()
    source = f'#include "{tmp_path}/old/v.h"\n{USES_VALUE}'
    for name in ("old", "new"):
        define(tmp_path / name / "v.h", 1)
    served(store, source, include_path=tmp_path / "old")
    define(tmp_path / "old/v.h", 2)
    assert served(store, source, include_path=tmp_path / "new") == "miss"


def test_folders_that_no_longer_lie_within_each_other(tmp_path):
    store = InMemoryProgramCache()
    source = f"#include <sub/v.h>\n{USES_VALUE}"
    for path, value in (("old/sub/v.h", 1), ("new/sub/v.h", 2), ("apart/v.h", 1)):
        define(tmp_path / path, value)
    served(store, source, include_path=[tmp_path / "old", tmp_path / "old/sub"])
    assert served(store, source, include_path=[tmp_path / "new", tmp_path / "apart"]) == "miss"


@pytest.mark.parametrize(
    ("include", "options"),
    [
        ("#include <site-packages/v.h>", {}),
        ("#include HEADER", {"define_macro": "HEADER=<site-packages/v.h>"}),
        ("#include <outer.h>", {}),
    ],
)
def test_a_package_folder_that_is_reached_from_an_outer_one(tmp_path, include, options):
    store = InMemoryProgramCache()
    for path, value in (("old/site-packages/v.h", 1), ("new/site-packages/v.h", 2)):
        define(tmp_path / path, value)
        (tmp_path / path).parent.with_name("outer.h").write_text('#include "site-packages/v.h"\n')
    seen = [
        served(
            store,
            f"{include}\n{USES_VALUE}",
            include_path=[tmp_path / outer, tmp_path / "old/site-packages"],
            **options,
        )
        for outer in ("old", "old", "new")
    ]
    assert seen == ["miss", "hit", "miss"]


def test_a_package_that_is_not_reached_so_moves_by_itself(tmp_path):
    store = InMemoryProgramCache()
    seen = []
    for package in ("app/venv/site-packages", "elsewhere"):
        define(tmp_path / package / "v.h", 1)
        seen.append(
            served(store, f"#include <v.h>\n{USES_VALUE}", name=tmp_path / "app/k.cu", include_path=tmp_path / package)
        )
    assert seen == ["miss", "hit"]


def test_many_programs_that_differ_only_in_their_folders(tmp_path):
    store = InMemoryProgramCache()
    for value in range(40):
        define(tmp_path / f"v{value}/v.h", value)
    programs = [program(f"#include <v.h>\n{USES_VALUE}", include_path=tmp_path / f"v{value}") for value in range(40)]
    assert len({code.code for code in compile_many(programs, "ptx", cache=store, max_workers=1)}) == 40
    compile_many(programs, "ptx", cache=store, max_workers=1)
    misses = store.misses
    compile_many(programs, "ptx", cache=store)
    assert store.misses == misses


@pytest.mark.parametrize("option", ["debug", "lineinfo"])
def test_debug_builds_stay_tied_to_their_paths(tmp_path, option):
    store = InMemoryProgramCache()
    for name in ("first", "moved"):
        define(tmp_path / name / "v.h", 1)
        build(f"#include <v.h>\n{USES_VALUE}", cache=store, include_path=tmp_path / name, name="k.cu", **{option: True})
    assert store.hits == 0


@pytest.mark.posix
@needs_link
@needs_cccl
@needs(libraries.require("nvrtc").found_via == libraries.FROM_WHEEL, "NVRTC from a wheel")
def test_moved_packages_hit_and_the_toolkits_headers_are_still_checked(tmp_path):
    wheels = pathlib.Path(libraries.require("nvrtc").path).parents[2]
    script = """
        store = FileStreamProgramCache(sys.argv[1])
        source = "#include <cuda_fp16.h>\\n#include <math.h>\\n" + KERNEL
        Linker(program(source).compile("ltoir", cache=store)).link("cubin", cache=store)
        print(store.hits, cudalink.__file__.startswith(os.getcwd()))
    """
    seen = []
    for name in ("first", "moved", "edited"):
        site = tmp_path / name
        shutil.copytree(wheels, site / "nvidia", copy_function=os.symlink)
        shutil.copytree(os.path.dirname(cudalink.__file__), site / "cudalink")
        if name == "edited":
            (header,) = site.glob(f"nvidia/{'cu13' if NVRTC[0] == 13 else 'cuda_runtime'}/include/cuda_fp16.h")
            text = header.read_text()
            header.unlink()
            header.write_text(f"{text}\n// Edited.\n")
        path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
        seen.append(python(script, tmp_path / "cache", cwd=site, PYTHONPATH=path))
    assert seen[:2] == ["0 True", "2 True"]
    assert seen[2] != "2 True"


@pytest.mark.posix
@pytest.mark.parametrize(("how", "bits"), [("private", 0o000), ("argument", 0o075), ("variable", 0o075)])
def test_a_shared_directory_follows_the_umask(how, bits, monkeypatch):
    monkeypatch.setenv("CUDALINK_CACHE_SHARED", str(int(how == "variable")))
    before = os.umask(0o002)
    try:
        build(KERNEL, cache=FileStreamProgramCache("a/cache", shared=True) if how == "argument" else "a/cache")
    finally:
        os.umask(before)
    for path in pathlib.Path("a").rglob("*"):
        if bits or path.name != "index.sqlite":
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == bits & (0o077 if path.is_dir() else 0o066), path


@pytest.mark.posix
@needs(os.name == "posix" and os.getuid() == 0, "root, to be another user")
def test_another_user_gets_hits_from_a_directory_that_they_cannot_write():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        script = f"""
            os.umask(0o022)
            store = FileStreamProgramCache("{folder}/cache", shared=True)
            compiled = program(KERNEL)
            compiled.compile("cubin", cache=store)
            os.setuid(65534)
            with warnings.catch_warnings(action="error"):
                compiled.compile("cubin", cache=store)
            print(store.hits)
        """
        assert python(script) == "1"


def test_stores_are_tried_in_order_and_a_hit_is_copied_up(mocker):
    define("v.h", 1)
    source = f'#include "v.h"\n{USES_VALUE}'
    memory, disk, theirs = InMemoryProgramCache(), FileStreamProgramCache("disk"), {}
    first = build(source, cache=theirs)
    compiles = mocker.spy(nvrtc, "compile_job")
    for _ in range(2):
        assert build(source, cache=[memory, disk, theirs]) == first
    assert build(source, cache="disk") == build(source, cache=(pathlib.Path("disk"),)) == first
    assert (memory.hits, memory.misses, disk.hits, disk.misses, compiles.call_count) == (1, 1, 0, 1, 0)
    define("v.h", 2)
    set_default_cache([memory, "disk"])
    assert build(source) == build(source, cache=disk) != first
    assert compiles.call_count == 1


def test_a_store_that_fails_is_passed_over():
    class Broken(dict):
        def get(self, key):
            raise ConnectionError("down")

    below = InMemoryProgramCache()
    build(KERNEL, cache=below)
    with pytest.warns(RuntimeWarning, match="down"):
        build(KERNEL, cache=[Broken(), below])
    assert below.hits == 1


@pytest.mark.parametrize("bad", [1, 3, [None], [[]]])
def test_what_is_not_a_cache(bad):
    with pytest.raises(TypeError, match="cache must be"):
        build(KERNEL, cache=bad)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"define_macro": "A=2"}, "the option --define-macro=A=2 is new; the option --define-macro=A=1 is gone"),
        ({"arch": 90}, "-arch=sm_90 is new"),
        ({"target": "ptx"}, "the target was cubin"),
        ({"name": "other.cu"}, "the name was 'default_program'"),
        ({"header": 2}, "the header 'v.h' has changed"),
        ({"source": NOISY}, "new or have been edited"),
    ],
    ids=str,
)
def test_a_miss_says_what_changed(change, says, caplog):
    define("v.h", 1)
    asked = {"source": f'#include "v.h"\n{USES_VALUE}', "define_macro": "A=1", "header": 1}
    for options in (asked, asked | change):
        options = dict(options)
        define("v.h", options.pop("header"))
        caplog.clear()
        with caplog.at_level(logging.DEBUG, "cudalink.cache"):
            build(cache=FileStreamProgramCache("cache"), **options)
    assert says in caplog.text


@needs(os.environ.get("OLDER_NVRTC"), "a second NVRTC")
def test_a_miss_says_that_the_library_changed():
    script = 'program(KERNEL).compile("cubin", cache="cache")'
    python(script)
    with pytest.raises(AssertionError, match="the library changed: this NVRTC"):
        python(script, PYTHONPATH=os.environ["OLDER_NVRTC"], CUDALINK_ON_MISS="error")


def test_on_miss(monkeypatch, mocker):
    store = InMemoryProgramCache()
    build(KERNEL, cache=store)
    monkeypatch.setenv("CUDALINK_ON_MISS", "error")
    compiles = mocker.spy(nvrtc, "compile_job")
    assert build(KERNEL, cache=store)
    for options in ({"cache": store, "ftz": True}, {"cache": store, "time": "times.csv"}, {"cache": False}):
        with pytest.raises(CUDAError, match="is a cache miss: .*CUDALINK_ON_MISS=error"):
            build(KERNEL, **options)
    with pytest.raises(CUDAError, match="is a cache miss"):
        compile_many([program(NOISY)], "cubin", cache=store)
    assert compiles.call_count == 0
    monkeypatch.setenv("CUDALINK_ON_MISS", "warn")
    with pytest.warns(RuntimeWarning, match="--ftz=true is new"):
        assert build(KERNEL, cache=store, ftz=True)
    monkeypatch.setenv("CUDALINK_ON_MISS", "yes")
    with pytest.raises(InputError, match="'warn' or 'error'"):
        build(NOISY)
