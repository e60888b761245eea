"""Builds through a cache: what hits, what misses, and that a hit is the same as a miss."""

import contextlib
import io
import logging
import os
import pathlib
import shutil
import sqlite3
import subprocess
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule
from support import (
    CALLEE,
    CALLER,
    KERNEL,
    NOISY,
    NVRTC,
    TEMPLATE,
    TESTS,
    USES_VALUE,
    build,
    finish,
    ir,
    link,
    linker,
    needs,
    needs_cccl,
    needs_cub,
    needs_link,
    needs_nvjitlink,
    needs_nvvm,
    plan_of,
    program,
    ptx,
    python,
    rdc,
    start_python,
)

from cudalink import CUDAError, InputError, ObjectCode, ProgramOptions, set_default_cache
from cudalink.backends import nvrtc, nvrtc_tracing
from cudalink.backends.nvrtc import Nvrtc
from cudalink.cache.lookup import Lookup
from cudalink.toolchain import libraries, toolkit
from cudalink.utils import FileStreamProgramCache, InMemoryProgramCache, make_program_cache_key


@pytest.fixture
def cache(tmp_path_factory):
    return FileStreamProgramCache(tmp_path_factory.mktemp("cache"))


def write(path, text):
    path = pathlib.Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def define(path, value):
    write(path, f"#undef VALUE\n#define VALUE {value}\n")


def outcome(cache, preamble, **options):
    """Compile through the cache, check the result against a fresh compile, and say how it was served."""
    source, hits = f"{preamble}\n{USES_VALUE}", cache.hits
    assert build(source, cache=cache, **options) == build(source, **options)
    return "hit" if cache.hits > hits else "miss"


def test_a_hit_equals_a_miss(cache, mocker):
    runs, logs = mocker.spy(nvrtc, "compile_job"), [io.StringIO(), io.StringIO()]
    miss, hit = (
        build(TEMPLATE + NOISY, names=["fill<1>", b"fill<2>"], name="n.cu", cache=cache, logs=log) for log in logs
    )
    assert (hit, logs[1].getvalue()) == (miss, logs[0].getvalue())
    assert "never referenced" in logs[1].getvalue()
    assert (runs.call_count, cache.hits, cache.misses, len(cache)) == (1, 1, 1, 1)


def test_spellings_share_an_entry_and_differences_do_not(cache):
    for options in ({"arch": 80, "define_macro": ("A", 1)}, {"arch": "8.0", "define_macro": ["A=1"], "debug": False}):
        build(KERNEL, cache=cache, **options)
    assert (cache.hits, cache.misses) == (1, 1)
    for options in (
        {},
        {"arch": 90},
        {"name": "other"},
        {"target": "ptx"},
        {"headers": {"a.h": "1"}},
        {"headers": {"a.h": "2"}},
    ):
        build(KERNEL, cache=cache, **options)
    assert cache.hits == 1


@needs_link
def test_links_are_cached_with_their_logs_and_checks(cache):
    parts = rdc(CALLER, "ltoir"), rdc(CALLEE, "ltoir")
    miss, hit = (linker(*parts, verbose=True, link_time_optimization=lto) for lto in (None, True))
    assert (miss.link("cubin", cache=cache), miss.get_info_log()) == (
        hit.link("cubin", cache=cache),
        hit.get_info_log(),
    )
    for _ in range(2):
        with pytest.warns(RuntimeWarning, match="left no kernel"):
            link(parts[1], cache=cache)
        with pytest.raises(InputError, match="matches no kernel"):
            link(*parts, kernels_used="typo", cache=cache)
    assert (cache.hits, len(cache)) == (2, 2)


@needs_nvjitlink
def test_a_link_input_given_by_path_is_followed(cache):
    code = ObjectCode.from_ptx("input.ptx")
    for name in ("aaa", "bbb", "aaa"):
        pathlib.Path("input.ptx").write_bytes(ptx(name=name))
        assert link(code, cache=cache).info.kernels == (name,)
    assert cache.hits == 1


def test_driver_keys_ignore_what_the_driver_ignores():
    def key(**options):
        with warnings.catch_warnings(action="ignore"):
            return Lookup(plan_of(linker(ObjectCode.from_ptx(ptx()), **options)), []).key

    assert key(backend="driver") == key(backend="driver", ftz=True, fma=False) != key(backend="driver", debug=True)
    assert key(backend="driver") != key() or linker(ObjectCode.from_ptx(ptx())).backend == "driver"


@needs_nvvm
def test_libdevice_is_followed(cache, mocker):
    shutil.copy(toolkit.find_libdevice(libraries.locate("nvvm")), "libdevice.bc")
    mocker.patch.object(toolkit, "find_libdevice", return_value="libdevice.bc")
    first, second = (build(ir(), "ltoir", "nvvm", use_libdevice=True, cache=cache) for _ in range(2))
    assert first.info == second.info
    write("libdevice.bc", "damaged")
    with pytest.raises(CUDAError):
        build(ir(), "ltoir", "nvvm", use_libdevice=True, cache=cache)


@pytest.mark.parametrize(
    ("preamble", "options", "path"),
    [
        ("#include <outer.h>", {"include_path": "in c"}, "in c/deep/inner.h"),
        ("#define WHICH <deep/inner.h>\n#include WHICH", {"include_path": "in c"}, "in c/deep/inner.h"),
        pytest.param("#inc\\\nlude <é.h>", {"extra_flags": "-Iin c"}, "in c/é.h", marks=pytest.mark.posix),
        ('#include "here.h"', {}, "here.h"),
        ('#include "beside.h"', {"name": "src/main.cu"}, "src/beside.h"),
        ("", {"pre_include": "first.h"}, "first.h"),
        ("#include <memory.h>", {"headers": {"memory.h": '#include "here.h"'}}, "here.h"),
    ],
)
def test_edits_are_seen_and_going_back_hits(cache, preamble, options, path):
    write("in c/outer.h", '#include "deep/inner.h"')
    seen = []
    for value in (1, 1, 2, 1, 2):
        define(path, value)
        os.utime(path, (1e9, 1e9))  # the same size and mtime each time
        seen.append(outcome(cache, preamble, **options))
    assert seen == ["miss", "hit", "miss", "hit", "hit"]


@pytest.mark.parametrize(
    ("preamble", "original", "shadow"),
    [
        ("#include <v.h>", "b/v.h", "a/v.h"),
        ("#include <x/y/v.h>", "b/x/y/v.h", "a/x/y/v.h"),
        ('#include "v.h"', "b/v.h", "v.h"),
        ('#include "./v.h"', "b/v.h", "v.h"),
        ("#include <sub/outer.h>", "a/v.h", "b/sub/v.h"),
        ("#include <../up/v.h>", "up/v.h", "nest/up/v.h"),
        ("#include <sub/up.h>", "up/v.h", "b/up/v.h"),
    ],
)
@pytest.mark.parametrize("spelling", ["{}", "./{}/", "{cwd}/{}"])
def test_a_new_file_that_shadows_an_old_one(cache, tmp_path, preamble, original, shadow, spelling):
    write("b/sub/outer.h", '#include "v.h"')
    write("b/sub/up.h", '#include "../up/v.h"')
    write("nest/c/unrelated.h", "")
    folders = [spelling.format(folder, cwd=tmp_path) for folder in ("nest/c", "a", "b")]
    define(original, 1)
    assert outcome(cache, preamble, include_path=folders) == "miss"
    write("b/unrelated.h", "")
    assert outcome(cache, preamble, include_path=folders) == "hit"
    define(shadow, 2)
    assert outcome(cache, preamble, include_path=folders) == "miss"


@pytest.mark.parametrize(
    "flags", [["-Ia", "-Ib"], ["-I", "a", "-I", "b"], ["-I a", "-I=b"], ["--include-path", "a", "-Ib"]]
)
def test_include_paths_in_extra_flags_are_watched(cache, flags):
    define("b/v.h", 1)
    assert [outcome(cache, "#include <v.h>", extra_flags=flags) for _ in range(2)] == ["miss", "hit"]
    define("a/v.h", 2)
    assert outcome(cache, "#include <v.h>", extra_flags=flags) == "miss"


@pytest.mark.parametrize(
    "test",
    [
        "#if __has_include(<opt.h>)",
        '#if defined(__has_include) && __has_include ( /* why */ "opt.h" )',
        "#define HAS(x) __has_include(x)\n#define ALSO(y) HAS(y)\n#if ALSO(<opt.h>)",
    ],
)
def test_has_include(cache, test):
    preamble = f"{test}\n#define VALUE 1\n#else\n#define VALUE 2\n#endif // __has_include, __TIME__"
    write("inc/other.h", "")
    assert [outcome(cache, preamble, include_path="inc") for _ in range(2)] == ["miss", "hit"]
    write("inc/opt.h", "")
    assert [outcome(cache, preamble, include_path="inc") for _ in range(2)] == ["miss", "hit"]


PROBES = {
    "a parameter between brackets": "#define HAS(x) __has_include(<x>)\n#if HAS(opt.h)",
    "part of the name": "#define HAS(a, stem) (a && __has_include(<stem.h>))\n#if HAS(1, opt)",
    "variadic": "#define HAS(...) __has_include(<__VA_ARGS__>)\n#if HAS(opt.h)",
    "from an option": "#if FROM_OPTION(opt.h)",
    "a macro in the name": "#define other opt\n#define HAS(x) __has_include(x)\n#if HAS(<other.h>)",
    "pasted": "#define CAT(a, b) a##b\n#if CAT(__has_, include)(<opt.h>)",
    "pasted in a macro": "#define HAS(x) __has_##include(<x>)\n#if HAS(opt.h)",
    "pasted at the start": "#define HAS(x) __##has_include(<x>)\n#if HAS(opt.h)",
    "pasted from many": "#define HAS(x) _##_##h##as_in##clude(x)\n#if HAS(<opt.h>)",
    "digraphs": "%:define HAS(x) __has_include(<x>)\n%:if HAS(opt.h)",
    "trigraphs": "#if __has_in??/\nclude(<opt.h>)",
}


def probing(way):
    """The preamble and the options of a source whose value depends on whether inc/opt.h exists."""
    options = {"include_path": "inc", "std": "c++14"}
    if way == "from an option":
        options["define_macro"] = "FROM_OPTION(x)=__has_include(<x>)"
    return f"{PROBES[way]}\n#define VALUE 1\n#else\n#define VALUE 2\n#endif", options


@pytest.mark.parametrize("way", PROBES)
def test_a_probe_that_only_the_preprocessor_can_follow_is_never_stale(cache, way):
    preamble, options = probing(way)
    write("inc/unrelated.h", "")
    before = build(f"{preamble}\n{USES_VALUE}", cache=cache, **options)
    write("inc/opt.h", "")
    assert build(f"{preamble}\n{USES_VALUE}", **options) != before
    assert outcome(cache, preamble, **options) == "miss"


@pytest.mark.parametrize("in_header", [False, True])
def test_a_stale_entry_of_the_first_release_is_not_served(first_release, in_header):
    preamble, _ = probing("a parameter between brackets")
    write("inc/probe.h", preamble)
    source = f"{'#include <probe.h>' if in_header else preamble}\n{USES_VALUE}"
    code = "program(sys.argv[1], include_path='inc').compile('cubin', cache=FileStreamProgramCache('cache'))"
    python(code, source, **first_release)
    write("inc/opt.h", "")
    cache = FileStreamProgramCache("cache")
    assert len(cache) > 0
    assert build(source, include_path="inc", cache=cache) == build(source, include_path="inc")


@pytest.mark.parametrize(
    "preamble",
    [
        '#if defined(__has_warning) && 0\n#if __has_warning("-Wshadow")\n#endif\n#endif',
        "#define CAT(a, b) a##b\n#if (CAT(1, 2) < 3) // what??? see <a.h>, (<b.h>)\n#endif",
        "__device__ int __half_way, no_include;",
    ],
)
def test_what_only_looks_like_a_probe_is_cached(cache, preamble):
    assert [outcome(cache, preamble, define_macro="VALUE=1") for _ in range(2)] == ["miss", "hit"]


@pytest.mark.parametrize(
    ("preamble", "options", "first", "then"),
    [
        ("#include <v.h>", {"include_path": ["a ", "b"]}, "b/v.h", "a/v.h"),
        ("#include <v.h>", {"include_path": " a"}, " a/v.h", " a/v.h"),
        ("#include <v.h>", {"extra_flags": ["--include-path= a", "-Ib"]}, "b/v.h", " a/v.h"),
        ('#include "v.h"', {"name": " a/main.cu"}, " a/v.h", " a/v.h"),
        ('#include " a/v.h"', {}, " a/v.h", " a/v.h"),
        ("", {"pre_include": " a/v.h"}, " a/v.h", " a/v.h"),
        ("#inc??/\nlude <v.h>", {"include_path": "b", "std": "c++14"}, "b/v.h", "b/v.h"),
    ],
)
def test_a_path_that_nvrtc_reads_in_its_own_way_is_never_stale(cache, preamble, options, first, then):
    if first.startswith(" "):
        define(first.lstrip(), 9)
    for path, value in ((first, 1), (then, 2)):
        define(path, value)
        assert outcome(cache, preamble, **options) == "miss"


def test_headers_that_are_not_hashed_again_are_still_followed(cache, monkeypatch):
    monkeypatch.setattr("cudalink.cpp.manifest._SETTLED_NANOSECONDS", 50 * 10**6)
    options = {"include_path": ["first", "second"]}
    source = f"#include <v.h>\n{USES_VALUE}"
    os.mkdir("first")
    for path, value in (("second/v.h", 1), ("second/v.h", 2), ("first/v.h", 3)):
        define(path, value)
        os.utime(path, (1e9, 1e9))
        time.sleep(0.06)
        assert [build(source, cache=cache, **options) for _ in range(3)] == 3 * [build(source, **options)]
    assert (cache.hits, cache.misses) == (6, 3)


def test_the_working_directory(cache, monkeypatch, tmp_path):
    seen = []
    for folder, value in (("one", 1), ("two", 2), ("three", 1)):
        define(tmp_path / folder / "v.h", value)
        monkeypatch.chdir(tmp_path / folder)
        seen += [outcome(cache, '#include "v.h"', name="k.cu", **o) for o in ({}, {"lineinfo": True})]
    assert [index for index, served in enumerate(seen) if served == "hit"] == [4]


def after_each_compile(mocker, action):
    assert nvrtc_tracing.listing_works(Nvrtc)
    compile_job = nvrtc.compile_job

    def compile_then_act(*arguments):
        result = compile_job(*arguments)
        action()
        return result

    mocker.patch.object(nvrtc, "compile_job", compile_then_act)


def edit_and_restore():
    define("real/v.h", 2)
    define("real/v.h", 1)


def retarget():
    os.unlink("link")
    os.symlink("spare", "link")


def swap_folders():
    os.rename("real", "old")
    os.rename("spare", "real")


@pytest.mark.posix
@pytest.mark.parametrize(
    "change",
    [
        lambda: define("real/v.h", 2),
        edit_and_restore,
        retarget,
        swap_folders,
        lambda: define("v.h", 2),
        lambda: os.unlink("real/opt.h"),
    ],
)
def test_a_change_during_the_compile_is_not_cached(cache, mocker, caplog, change):
    define("real/v.h", 1)
    define("spare/v.h", 2)
    write("real/opt.h", "")
    os.symlink("real", "link")
    after_each_compile(mocker, change)
    with caplog.at_level(logging.DEBUG, "cudalink"):
        build(f'#include "v.h"\n#if __has_include(<opt.h>)\n#endif\n{USES_VALUE}', include_path="link", cache=cache)
    assert (len(cache), "changed during the compile" in caplog.text) == (0, True)


@pytest.mark.parametrize(
    ("preamble", "options", "reason"),
    [
        ("__device__ char when[] = __TIME__;", {}, "__TIME__"),
        ('#include "date.h"', {}, "__DATE__"),
        ("", {"define_macro": "WHEN=__DATE__"}, "__DATE__"),
        ("#define H <opt.h>\n#if __has_include(H)\n#endif", {}, "__has_include"),
        ("", {"time": "times.csv"}, "time"),
        ("", {"extra_flags": "-time=times.csv"}, "time"),
        ("", {"extra_flags": "-Xptxas=--options-file=empty"}, "options-file"),
        ("", {"ptxas_options": "--options-file=empty"}, "options-file"),
    ],
)
def test_what_cannot_be_shown_valid_is_compiled_and_logged(cache, caplog, preamble, options, reason):
    write("date.h", "__device__ char when[] = __DATE__;")
    write("empty", "-O3")
    with caplog.at_level(logging.DEBUG, "cudalink.cache"):
        assert build(f"{preamble}\n{KERNEL}", cache=cache, **options).info.kernels == ("store",)
    assert len(cache) == 0
    assert [record.levelname for record in caplog.records if reason in record.message] == ["DEBUG"]


@pytest.mark.parametrize("answer", ["ignores", "refuses"])
def test_an_nvrtc_that_does_not_list_headers(cache, mocker, answer):
    def run_without(job, more_flags=(), run=nvrtc.compile_job):
        return run(job, ["-unknown" for _ in more_flags if answer == "refuses"])

    define("v.h", 1)
    mocker.patch.object(nvrtc, "compile_job", run_without)
    assert (outcome(cache, '#include "v.h"'), len(cache)) == ("miss", 0)


def test_a_list_of_headers_that_leaves_some_out_is_not_trusted():
    """No release of NVRTC does this, so its list is edited: only the main source's own includes stay."""
    write("outer.h", '#include "v.h"')
    define("v.h", 1)
    assert "0" == python(r"""
        from cudalink.backends import nvrtc_tracing as traced
        parse = traced.parse_listing
        traced.parse_listing = lambda listing: [include for include in parse(listing) if include.depth == 0]
        cache = InMemoryProgramCache()
        program('#include "outer.h"\n' + USES_VALUE).compile("cubin", cache=cache)
        print(len(cache))
    """)


@pytest.mark.parametrize(
    ("source", "lineinfo", "reason"),
    [
        (KERNEL, True, "the library or the working directory changed during the build"),
        (f'#include "v.h"\n{USES_VALUE}', False, "the working directory changed during the compile"),
    ],
)
def test_leaving_the_working_directory_during_a_compile(cache, mocker, caplog, source, lineinfo, reason):
    define("v.h", 1)
    define("elsewhere/v.h", 2)
    after_each_compile(mocker, lambda: os.chdir("elsewhere"))
    with caplog.at_level(logging.DEBUG, "cudalink"):
        build(source, lineinfo=lineinfo, cache=cache)
    assert (len(cache), reason in caplog.text) == (0, True)


@pytest.mark.posix
def test_nvrtcs_builtins_are_part_of_its_identity(tmp_path):
    original = pathlib.Path(libraries.load("nvrtc").path)
    if libraries.load("nvrtc").found_via != libraries.FROM_WHEEL:
        pytest.skip("needs NVRTC from a wheel")
    folder = tmp_path / "site" / original.parent.relative_to(original.parents[3])
    folder.mkdir(parents=True)
    (folder / original.name).symlink_to(original)
    builtins = shutil.copy(next(original.parent.glob("libnvrtc-builtins.so.*")), folder)
    code = """
        sys.path.insert(0, sys.argv[1])
        cache = FileStreamProgramCache("cache")
        program(KERNEL).compile("cubin", cache=cache)
        print(cache.hits)
    """
    assert [python(code, tmp_path / "site") for _ in range(2)] == ["0", "1"]
    with open(builtins, "ab") as file:
        file.write(b"another build")
    assert python(code, tmp_path / "site") == "0"


@needs_cccl
@pytest.mark.parametrize("header", ["cuda/std/type_traits", pytest.param("cub/block/block_scan.cuh", marks=needs_cub)])
def test_toolkit_headers_can_be_cached(cache, header):
    source = f"#include <{header}>\n#include <cuda_fp16.h>\n{KERNEL}"
    assert build(source, cache=cache) == build(source, cache=cache)
    assert cache.hits == 1


def test_a_hit_restores_the_debug_source(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for _ in range(2):
        code = build(KERNEL, debug=True, cache=cache)
        (path,) = tmp_path.glob("*/*.cu")
        assert path.name.encode() in code.code
        path.unlink()
    assert cache.hits == 1


def test_the_default_cache(cache, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDALINK_CACHE_DIR", str(tmp_path / "from env"))
    build(KERNEL, cache=False)
    assert not (tmp_path / "from env").exists()
    for default in (None, cache, False):
        set_default_cache(default)
        build(f"{KERNEL} // {default}")
    assert len(FileStreamProgramCache(tmp_path / "from env")) == len(cache) == 1


@pytest.mark.filterwarnings("error")
def test_damage_is_a_miss_in_any_store():
    store, good = {}, build(KERNEL)
    build(KERNEL, cache=store)
    ((key, whole),) = store.items()
    for damaged in (b"", whole[:-1], whole[:200] + b"!" + whole[201:], whole + b"\0", good.code):
        store[key] = damaged
        assert (build(KERNEL, cache=store), store[key]) == (good, whole)


def test_a_directory_that_cannot_be_written_warns_once(tmp_path):
    write("a file", "")
    with pytest.warns(RuntimeWarning, match="cannot be written") as caught:
        results = {build(KERNEL, cache=FileStreamProgramCache(tmp_path / "a file" / "cache")) for _ in range(3)}
    assert (results, len(caught)) == ({build(KERNEL)}, 1)


@pytest.mark.posix
def test_a_full_disk_warns_once():
    assert "1 True" == python("""
        import resource
        # The limit would cut short the bytecode of later imports, which other interpreters then load.
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with warnings.catch_warnings(record=True, action="always") as caught:
            results = [program(KERNEL).compile("cubin", cache=FileStreamProgramCache("cache")) for _ in range(2)]
        print(len(caught), results[0] == results[1])
    """)


@pytest.mark.posix
@needs(shutil.which("cc"), "a C compiler")
@pytest.mark.parametrize("failure", ["ENOLCK", "ENOSYS"])
def test_a_file_system_with_no_locks_still_caches_and_costs_no_wait(failure):
    source = TESTS / "data" / "no_locks.c"
    subprocess.run(["cc", "-shared", "-fPIC", f"-DFAILURE={failure}", "-o", "no_locks.so", source, "-ldl"], check=True)
    code = """
        import time
        warnings.simplefilter("error")
        cache, start = FileStreamProgramCache("cache"), time.monotonic()
        for name in "abcabc":
            program(KERNEL, name=name).compile("cubin", cache=cache)
        print(cache.hits, time.monotonic() - start < 5)
    """
    assert python(code, LD_PRELOAD=os.path.abspath("no_locks.so")) == "3 True"


def test_an_index_that_stays_locked_is_waited_for_once(cache, monkeypatch):
    monkeypatch.setattr("cudalink.cache.disk_index._BUSY_SECONDS", 2)
    cache["key"] = b"value"
    with contextlib.closing(sqlite3.connect(cache._layout.database, isolation_level=None)) as holder:
        holder.execute("BEGIN IMMEDIATE")
        with pytest.warns(RuntimeWarning, match="cannot be written"):
            build(KERNEL, cache=cache)
        start = time.monotonic()
        build(NOISY, cache=cache)
        assert time.monotonic() - start < 2
    assert build(KERNEL, cache=cache) == build(KERNEL, cache=cache)
    assert cache.hits == 1


def test_processes_that_miss_one_key_compile_it_once():
    code = """
        import time
        from cudalink.backends import nvrtc as api
        run = api.compile_job
        api.compile_job = lambda *given: (time.sleep(1.5), run(*given))[1]
        cache = FileStreamProgramCache("cache")
        print(hash(tuple(program(KERNEL).compile("cubin", cache=cache).code)), cache.misses)
    """
    answers = [finish(process).split() for process in [start_python(code) for _ in range(5)]]
    assert (len({digest for digest, _ in answers}), sum(int(misses) for _, misses in answers)) == (1, 1)


def test_threads_that_miss_one_key_compile_it_once():
    cache, shared = InMemoryProgramCache(), program(KERNEL)
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda _: shared.compile("cubin", cache=cache), range(4)))) == 1
    assert (cache.hits, cache.misses) == (3, 1)


@pytest.mark.posix
@pytest.mark.parametrize("moment", ["os.replace", "cudalink.cache.disk_index._forget"])
def test_a_kill_during_a_write_leaves_nothing_in_the_way(moment):
    killed = start_python(f"""
        import cudalink.cache.disk_index, filelock
        {moment} = lambda *_, **__: os.kill(os.getpid(), 9)
        program(KERNEL).compile("cubin", cache=FileStreamProgramCache("cache"))
    """)
    killed.communicate()
    assert killed.returncode == -9
    cache = FileStreamProgramCache("cache")
    with warnings.catch_warnings(action="error"):
        assert build(KERNEL, cache=cache) == build(KERNEL, cache=cache) == build(KERNEL)
    assert (cache.hits, len(cache)) == (1, 1)


JOB = """
    import hashlib
    parts = [program("#include <cuda_fp16.h>\\n" + source).compile("ltoir") for source in (CALLER, CALLEE)]
    code = Linker(*parts, options=LinkerOptions(arch=80)).link("cubin").code
    loaded = [line for line in open("/proc/self/maps") if "libnvrtc" in line or "libnvJitLink" in line]
    print(hashlib.sha256(code).hexdigest(), bool(loaded or [name for name in sys.modules if name.startswith("cuda.")]))
"""


@needs_link
@needs_cccl
def test_a_warm_process_loads_no_cuda():
    cold, warm = (python(JOB, CUDALINK_CACHE_DIR="cache").split() for _ in range(2))
    assert (cold[1], warm) == ("True", [cold[0], "False"])


UPGRADED = """
    import ctypes
    sys.path.insert(0, sys.argv[1])
    cache = FileStreamProgramCache("cache")
    if len(sys.argv) > 2:
        program(KERNEL).compile("cubin", cache=cache)
        ctypes.CDLL(sys.argv[2])
    print("%d.%d" % program(KERNEL).compile("cubin", cache=cache).info.toolkit, cache.hits)
"""


@pytest.mark.posix
@needs(os.environ.get("OLDER_NVRTC"), "a second NVRTC wheel, in the folder that OLDER_NVRTC names")
def test_upgrading_a_wheel_between_two_runs(tmp_path):
    older = pathlib.Path(os.environ["OLDER_NVRTC"])
    newer = pathlib.Path(libraries.load("nvrtc").path).parents[3]
    place = pathlib.Path(libraries.load("nvrtc").path).parent.relative_to(newer)
    installed = tmp_path / "site" / place

    def install(origin):
        shutil.rmtree(installed, ignore_errors=True)
        installed.mkdir(parents=True)
        for file in (origin / place).glob("libnvrtc*"):
            (installed / file.name).symlink_to(file)

    install(older)
    old = python(UPGRADED, tmp_path / "site").split()[0]
    new = "{}.{}".format(*NVRTC)
    assert (old != new, python(UPGRADED, tmp_path / "site")) == (True, f"{old} 1")
    install(newer)
    assert [python(UPGRADED, tmp_path / "site") for _ in range(2)] == [f"{new} 0", f"{new} 1"]
    # A library that something else loads is the one in use from then on, whatever is installed.
    assert python(UPGRADED, tmp_path / "site", next((older / place).glob("libnvrtc.so.*"))) == f"{old} 2"


def test_manual_keys():
    def key(code=KERNEL, names=(), digest=None, **options):
        options = ProgramOptions(**{"arch": 80, **options})
        return make_program_cache_key(
            code=code,
            code_type="C++",
            options=options,
            target_type="cubin",
            name_expressions=names,
            extra_digest=digest,
        )

    assert key(names=["a", "b"]) == key(names=("b", "a"), arch="sm_80")
    variants = [key(), key(CALLEE), key(arch=90), key(names=["a"]), key(names=[b"a"]), key(digest=b""), key(name="n")]
    assert len({*variants, key(include_path="x", digest=b"1")}) == 8
    with pytest.raises(ValueError, match="include_path.*extra_digest"):
        key(include_path="x")
    with pytest.raises(ValueError, match="side effect"):
        key(time="t.csv", digest=b"1")
    for flags in ("-Iinc", ["-I", "inc"], "--include-path=inc", "-include first.h"):
        with pytest.raises(ValueError, match="include.*extra_digest"):
            key(extra_flags=flags)
        assert key(extra_flags=flags, digest=b"1") != key(digest=b"1")
    with pytest.raises(ValueError, match="time has a side effect"):
        key(extra_flags="--time=t.csv", digest=b"1")


def test_making_a_key_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    options = ProgramOptions(arch=80, debug=True)
    assert make_program_cache_key(code=KERNEL, code_type="c++", options=options, target_type="cubin")
    assert os.listdir(tmp_path) == []


class EditsAtRandom(RuleBasedStateMachine):
    HEADERS = st.sampled_from([f"{folder}/{name}" for folder in ("src", "a", "b") for name in ("x.h", "y.h", "opt.h")])
    CONTENTS = st.sampled_from(
        [f"#undef VALUE\n#define VALUE {n}\n" for n in (1, 2, 3)]
        + ['#pragma once\n#include "y.h"\n', "#pragma once\n#include <y.h>\n"]
    )
    PREAMBLES = st.sampled_from(
        ['#include "x.h"', "#include <x.h>", "#if __has_include(<opt.h>)\n#include <y.h>\n#endif"]
    )

    def __init__(self):
        super().__init__()
        self.root = pathlib.Path(tempfile.mkdtemp(dir=".")).resolve()
        self.cache = InMemoryProgramCache()
        self.requests = []
        for path in ("b/x.h", "b/y.h"):
            define(self.root / path, 4)

    @rule(path=HEADERS, text=CONTENTS | st.none())
    def edit(self, path, text):
        if text is None:
            (self.root / path).unlink(missing_ok=True)
        else:
            write(self.root / path, text)
            os.utime(self.root / path, (1e9, 1e9))
        self.check()

    @rule(keep_old_tree=st.booleans())
    def move(self, keep_old_tree):
        moved = pathlib.Path(tempfile.mkdtemp(dir=".")).resolve() / "tree"
        (shutil.copytree if keep_old_tree else shutil.move)(self.root, moved)
        self.root = moved
        misses = self.cache.misses
        failures = self.check()
        assert self.cache.misses == misses + failures

    @rule(preamble=PREAMBLES, folders=st.permutations("ab"), value=st.integers(5, 6))
    def request(self, preamble, folders, value):
        self.requests = [*self.requests[-1:], (f"{preamble}\n{USES_VALUE}", folders, value)]
        self.check()

    def check(self):
        def result(source, options, cache):
            try:
                return build(source, name=self.root / "src/main.cu", cache=cache, **options).code
            except CUDAError as error:
                return str(error)

        failures = 0
        for source, folders, value in self.requests:
            options = {"include_path": [self.root / folder for folder in folders], "define_macro": ("VALUE", value)}
            fresh = result(source, options, False)
            assert result(source, options, self.cache) == fresh
            failures += isinstance(fresh, str)
        return failures


TestEditsAtRandom = EditsAtRandom.TestCase
TestEditsAtRandom.settings = settings(max_examples=12, stateful_step_count=16)
