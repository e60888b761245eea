"""The two promises: programs written against a release keep working, and what it stored keeps opening.

Each release is taken from the repository's history and run beside the code under test.
"""

import base64
import json
import os
import pathlib
import pickle
import shutil
import subprocess
import sys
import tempfile
from unittest.mock import ANY

import pytest
import released
from support import (
    CAN_LINK,
    NVRTC,
    installed,
    needs_link,
    needs_no_driver,
    needs_nvfatbin,
    needs_nvvm,
    on_one_toolchain,
    python,
    wait_for,
    without_compiler,
)

from cudalink import (
    BatchError,
    CompileError,
    CUDAError,
    Diagnostic,
    InputError,
    Linker,
    LinkerOptions,
    LinkError,
    NVRTCError,
    Outcome,
    ProgramOptions,
    make_fatbin,
)
from cudalink.typing import ObjectCodeFormatType

HERE = pathlib.Path(__file__).parent


@pytest.fixture(autouse=True)
def _own_precompiled_headers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    yield
    shutil.rmtree(tmp_path / "home", ignore_errors=True)


@pytest.fixture
def redis_url():
    if not (shutil.which("redis-server") and installed("redis")):
        pytest.skip("needs redis-server on PATH, and redis-py")
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "socket")
        command = ["redis-server", "--port", "0", "--unixsocket", path, "--save", "", "--dir", folder]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
            try:
                wait_for(lambda: os.path.exists(path))
                yield f"unix://{path}"
            finally:
                server.kill()


def test_every_signature_of_the_third_release_still_holds(third_release):
    pinned = run("surface", release=third_release)
    current = released.surface()
    assert sorted(pinned.keys() - current.keys()) == []
    for name, parameters in pinned.items():
        positional = [p for p in parameters if p.startswith("POSITIONAL")]
        assert current[name][: len(positional)] == positional, name
        assert set(parameters) <= set(current[name]), name
        added = set(current[name]) - set(parameters)
        assert all("=" in p or p.startswith("VAR_") for p in added), name


def run(*arguments, release=None, cwd=None, **variables):
    # The driver's own cache can give the first release the code of other options.
    environment = os.environ | {"CUDA_CACHE_DISABLE": "1"} | (release or {}) | variables
    command = [sys.executable, HERE / "released.py", *arguments]
    return json.loads(subprocess.check_output(command, env=environment, cwd=cwd))


def build(*arguments, **keywords):
    return run("build", *arguments, **keywords)["results"]


def as_hits(results):
    return {name: {**result, "missed": False} for name, result in results.items()}


def assert_all_hit_but_the_outdated(results, before):
    assert missed(results) == released.OUTDATED & before.keys()
    assert results.keys() == before.keys()
    assert all(results[name]["digest"] == before[name]["digest"] for name in before.keys() - released.OUTDATED)


def digests(results):
    return {name: result["digest"] for name, result in results.items()}


def missed(results):
    return {name for name, result in results.items() if result["missed"]}


def load(*arguments, release):
    stored = run(*arguments, release=release)
    return {name: pickle.loads(base64.b64decode(text)) for name, text in stored.items()}


def test_a_released_cache_still_hits_and_fresh_builds_give_the_same_bytes(first_release):
    before = run("build", "cache", "first", release=first_release)
    warm = run("build", "cache", "first")
    fresh = run("build", "another cache", "first")
    # Up to CUDA 13.0, debug information differs from one process to the next.
    for name in ("debug", "lineinfo and a header") if NVRTC <= (13, 0) else ():
        fresh["results"][name] = before["results"][name]
    assert fresh == before
    assert warm["manual key"] == before["manual key"]
    assert warm["results"] == as_hits(before["results"])
    assert len(before["results"]) >= (24 if CAN_LINK else 17)
    assert all(result["missed"] for result in before["results"].values())


def test_a_cache_of_the_second_release_still_hits(second_release):
    before = run("build", "cache", "first", release=second_release)
    warm = run("build", "cache", "first")
    assert warm["manual key"] == before["manual key"]
    assert warm["results"] == as_hits(before["results"])
    assert len(missed(before["results"])) >= (24 if CAN_LINK else 17)


@on_one_toolchain
def test_a_hit_of_the_second_release_gets_the_remarks_that_came_later(second_release, monkeypatch):
    build("cache", "remarks", release=second_release)
    monkeypatch.setenv("CUDALINK_ON_MISS", "error")
    with pytest.warns(RuntimeWarning, match="does not define __GNUC__"):
        released.program(released.TESTS_GNUC).compile("cubin", cache="cache")


@needs_link
def test_it_hits_after_a_move_and_its_headers_are_still_checked(second_release):
    os.mkdir("old")
    before = build("cache", "movable", release=second_release, cwd="old")
    assert missed(before) == set(released.MOVABLE)
    shutil.copytree("old", "edited")
    os.rename("old", "new")
    moved = build("cache", "movable", cwd="new")
    assert_all_hit_but_the_outdated(moved, before)
    assert digests(build("off", "movable", cwd="new")) == digests(moved)
    pathlib.Path("edited/inc/v.h").write_text("#define V 2\n")
    assert missed(build("cache", "movable", cwd="edited")) == {*released.READERS_OF_V, "implicit header"}


@on_one_toolchain
def test_many_programs_that_differ_only_in_their_folders_still_hit(second_release):
    build("cache", "folders", release=second_release)
    # Those that the first run pushed out of their shared key get keys of their own in the second.
    before = build("cache", "folders", release=second_release)
    assert len(set(digests(before).values())) == 34
    assert build("cache", "folders") == as_hits(before)


@needs_link
def test_entries_that_may_have_come_through_a_pch_are_built_again_once(second_release, can_fix_addresses):
    before = build("cache", "heavy", "light", release=second_release)
    plain = build("off", "heavy", "light")
    assert set(plain) == {*released.HEAVY, "light", "heavy but late"}
    if NVRTC >= (12, 9) and can_fix_addresses:
        wrong = {name for name in plain if before[name] != plain[name]}
        assert wrong >= {name for name in released.HEAVY if name.endswith("3")}
    again = build("cache", "heavy", "light")
    assert digests(again) == digests(plain)
    assert missed(again) == (set(released.HEAVY) if NVRTC >= (12, 9) else set())
    assert build("cache", "heavy", "light") == as_hits(plain)


@needs_link
def test_a_cached_link_that_lost_its_ptxas_options_is_built_again_once(second_release):
    before = build("cache", "ptxas", release=second_release)
    plain = build("off", "ptxas")
    # On CUDA 12.4, the option leaves this kernel as it is.
    if NVRTC >= (12, 9):
        assert plain["ltoir"]["digest"] != before["ltoir"]["digest"]
    again = build("cache", "ptxas")
    assert digests(again) == digests(plain)
    assert again["ltoir"]["missed"]
    assert build("cache", "ptxas") == as_hits(plain)


@needs_link
@needs_nvfatbin
def test_a_released_bundle_serves_after_a_move_and_takes_more(second_release):
    os.mkdir("old")
    before = run("record", "k.bundle", "movable", "fatbin", release=second_release, cwd="old")
    assert set(before["results"]) == {*released.MOVABLE, "fatbin"}
    os.rename("old", "new")
    assert build("k.bundle", "movable", "fatbin", cwd="new", CUDALINK_ON_MISS="error") == as_hits(before["results"])
    added = run("record", "k.bundle", "light", cwd="new")
    served = build("k.bundle", "movable", "fatbin", "light", cwd="new", CUDALINK_ON_MISS="error")
    assert served == as_hits(before["results"] | added["results"])
    assert len(added["info"]) == len(before["info"]) + 2
    for entry in before["info"]:
        assert any(entry.items() <= listed.items() for listed in added["info"]), entry


@needs_link
def test_a_released_bundle_serves_what_a_cache_would_build_again(second_release):
    """Where a bundle is deployed, there may be no compiler."""
    before = run("record", "k.bundle", "bytes", "ptxas", release=second_release)["results"]
    assert len(before) == 5
    assert build("k.bundle", "bytes", "ptxas", CUDALINK_ON_MISS="error") == as_hits(before)


@on_one_toolchain
def test_a_released_command_line_is_served_by_its_bundle_and_not_by_its_cache(second_release):
    """The flags include some that the help does not list, because they are ignored or respelled."""
    released.write("inc/v.h", "#define V 1\n")
    released.write("k.cu", f"#include <v.h>\n{released.USES_V}")
    cudalink = [sys.executable, "-m", "cudalink"]
    flags = "-gencode arch=compute_80,code=sm_80 -Iinc -DA --fmad=false -rdc -O3 -g -Xcompiler -fPIC -ccbin g++"
    command = [*cudalink, "compile", "k.cu", *flags.split(), "--expt-relaxed-constexpr", "-o"]
    record = [*cudalink, "bundle", "record", "-o", "k.bundle", "--"]
    subprocess.run([*record, *command, "old.cubin", "--cache-dir=cache"], env=os.environ | second_release, check=True)
    forbidding = os.environ | {"CUDALINK_ON_MISS": "error"}
    subprocess.run([*command, "served.cubin"], env=forbidding | {"CUDALINK_BUNDLE": "k.bundle"}, check=True)
    assert pathlib.Path("served.cubin").read_bytes() == pathlib.Path("old.cubin").read_bytes()
    refused = subprocess.run([*command, "new.cubin", "--cache-dir=cache"], env=forbidding, capture_output=True)
    assert b"is a cache miss" in refused.stderr


@on_one_toolchain
@pytest.mark.parametrize(
    "flags",
    [
        "-o k.cubin -Werror -I inc -isystem inc -isystem more",
        "-o k.cubin -Iinc -Xcudafe --diag_suppress=177",
        "-o k.fatbin -Iinc --arch compute_80 -maxrregcount=32",
    ],
)
def test_flags_that_are_read_another_way_keep_their_bundles(second_release, flags):
    released.write("inc/v.h", "#define V 1\n")
    released.write("k.cu", f"#include <v.h>\n{released.USES_V}")
    cudalink = [sys.executable, "-m", "cudalink"]
    command = [*cudalink, "compile", "k.cu", "--arch", "sm_80", *flags.split()]
    record = [*cudalink, "bundle", "record", "-o", "k.bundle", "--", *command]
    subprocess.run([*record, "--cache-dir=cache"], env=os.environ | second_release, check=True)
    output = pathlib.Path(flags.split()[1])
    made = output.read_bytes()
    subprocess.run(command, env=os.environ | {"CUDALINK_BUNDLE": "k.bundle", "CUDALINK_ON_MISS": "error"}, check=True)
    assert output.read_bytes() == made
    subprocess.run(record, env=os.environ | {"CUDALINK_BUNDLE": "k.bundle"}, check=True)
    assert (output.read_bytes() != made) == (output.suffix == ".fatbin")


@on_one_toolchain
def test_released_redis_keys_still_hit(second_release, redis_url):
    for machine in ("one", "another"):
        os.mkdir(machine)
    before = build(redis_url, "movable", release=second_release, cwd="one")
    assert missed(before) == set(released.MOVABLE)
    assert_all_hit_but_the_outdated(build(redis_url, "movable", cwd="another"), before)


@on_one_toolchain
def test_redis_entries_that_may_have_come_through_a_pch_are_built_again(second_release, redis_url):
    build(f"cache,{redis_url}", "bytes", "light", release=second_release)
    again = build(redis_url, "bytes", "light")
    assert digests(again) == digests(build("off", "bytes", "light"))
    assert missed(again) == (set(released.GROUPS["bytes"]) if NVRTC >= (12, 9) else set())


@needs_link
@needs_nvfatbin
@pytest.mark.parametrize("release", ["third_release", pytest.param("fourth_release", marks=on_one_toolchain)])
def test_what_a_later_release_stored_still_hits_after_a_move_unless_it_is_outdated(request, release):
    groups = ("movable", "fatbin", "whole", "bytes", "ptxas")
    os.mkdir("old")
    before = run("record", "k.bundle", *groups, release=request.getfixturevalue(release), cwd="old")["results"]
    assert len(before) == len(released.MOVABLE) + 9
    os.rename("old", "new")
    assert build("k.bundle", *groups, cwd="new", CUDALINK_ON_MISS="error") == as_hits(before)
    again = build("cache of the recording", *groups, cwd="new")
    assert_all_hit_but_the_outdated(again, before)
    assert build("cache of the recording", *groups, cwd="new", CUDALINK_ON_MISS="error") == as_hits(again)


@on_one_toolchain
@needs_no_driver
def test_a_released_bundle_serves_its_whole_files_only_where_there_is_no_compiler(fourth_release):
    before = digests(run("record", "k.bundle", "whole", release=fourth_release)["results"])
    assert missed(build("k.bundle", "whole")) == set(released.WHOLE_FILES)
    script = f"""
        sys.path.append({str(HERE)!r})
        import released
        set_default_cache(Bundle("k.bundle"))
        for make in released.GROUPS["whole"].values():
            code = make()
            print(released.hashlib.sha256(code.code + repr(code.symbol_mapping).encode()).hexdigest())
    """
    assert without_compiler(script).split() == list(before.values())
    run("record", "k.bundle", "whole")
    assert missed(build("k.bundle", "whole")) == set()


@on_one_toolchain
def test_the_third_releases_redis_keys_and_manual_key_still_hold(third_release, redis_url):
    before = run("build", redis_url, "first", release=third_release)
    assert run("build", redis_url, "first") == before | {"results": as_hits(before["results"])}


@on_one_toolchain
@needs_no_driver
def test_what_lost_its_recorded_options_is_built_again_where_there_is_a_toolchain(third_release):
    unfused = make_fatbin(released.program(released.KERNEL, fma=False).compile("ltoir"))
    pathlib.Path("unfused.fatbin").write_bytes(unfused.code)
    before = digests(run("record", "k.bundle", "recorded", release=third_release)["results"])
    right = digests(build("off", "recorded"))
    assert not set(before.values()) & set(right.values())
    assert digests(build("k.bundle,cache of the recording", "recorded")) == right
    script = f"""
        sys.path.append({str(HERE)!r})
        import released
        set_default_cache(Bundle("k.bundle"))
        for make in released.GROUPS["recorded"].values():
            code = make()
            print(released.hashlib.sha256(code.code + repr(code.symbol_mapping).encode()).hexdigest())
    """
    assert without_compiler(script).split() == list(before.values())


@on_one_toolchain
@needs_no_driver
def test_a_released_bundle_serves_kernels_with_no_compiler_or_linker(third_release):
    script = """
        from contextlib import nullcontext
        text = '''namespace { __constant__ int gain; __device__ int calls; }
            __device__ const int table[2] = {1, 2};
            __global__ void a(int *p) { *p = gain + ++calls; }
            __global__ void b(float *p) { *p = gain + calls; }
            template <int N> __global__ void c(int *p) { *p = table[*p] * gain; }
            template <int N> __global__ void d(int *p) { *p = table[*p]; }'''
        with record_bundle("k.bundle") if sys.argv[1:] else nullcontext(), warnings.catch_warnings(action="ignore"):
            for options in ({}, {"relocatable_device_code": True}, {"link_time_optimization": True}):
                source = program(text, **options)
                for name in ("a", "b", "c<1>", "d<1>"):
                    kernel = Kernel(source, name)
                    print(*kernel.parameters, kernel.resources.registers)
            print(Kernel(program(KERNEL).compile("ptx"), "store").resources.registers)
    """
    before = python(script, "record", **third_release)
    assert len(before.splitlines()) == 13
    assert without_compiler(script, CUDALINK_BUNDLE="k.bundle") == before


@needs_nvfatbin
@on_one_toolchain
def test_pickled_kernels_launch(third_release, two_gpus):
    pickles = run("pickled-kernels", release=third_release)
    script = """
        import base64, pickle
        for text in sys.argv[1:]:
            pickle.loads(base64.b64decode(text))[0](None, grid=1, block=1)
    """
    assert python(script, *pickles.values(), **two_gpus(*NVRTC)).splitlines() == ["sm_80 on GPU 0 in stream 0"] * 3


@needs_link
@needs_nvfatbin
def test_pickled_kernels_load_whole(third_release):
    loaded = load("pickled-kernels", release=third_release)
    assert len(loaded) == 3
    for kernel, shown, resources in loaded.values():
        assert (repr(kernel).replace(" out", ""), kernel.resources) == (shown.replace(" out", ""), resources)


@pytest.mark.parametrize("release", ["first_release", "second_release", "third_release"])
@pytest.mark.posix
def test_released_pickles_load_whole(request, release):
    loaded = load("pickles", release=request.getfixturevalue(release))
    code = loaded["code"]
    assert (code.code, code.name, code.symbol_mapping) == (loaded["bytes"], "fill.cu", {"fill<1>": b"_Z4fillILi1EEvPi"})
    assert loaded["program options"] == ProgramOptions(arch=90, define_macro=["A"], debug=False)
    assert loaded["linker options"] == LinkerOptions(arch=90, kernels_used="k")
    assert isinstance(loaded["compile error"], NVRTCError)
    assert loaded["compile error"].diagnostics[0] == Diagnostic("bad.cu", 1, "error", ANY)
    assert isinstance(loaded["batch error"], BatchError)
    assert loaded["batch error"].results[0].info.kernels == ("store",)
    assert list(loaded["batch error"].errors) == [1]
    assert isinstance(loaded["missing file"], InputError)
    assert isinstance(loaded["missing file"], FileNotFoundError)


@needs_link
@needs_nvvm
@pytest.mark.posix
@pytest.mark.parametrize("release", ["second_release", "third_release"])
def test_pickles_that_the_second_release_added_load_whole(request, release):
    loaded = load("more-pickles", release=request.getfixturevalue(release))
    assert loaded["info"] == loaded["code"].info
    assert loaded["enum"] is ObjectCodeFormatType("cubin")
    options = ProgramOptions(arch=90, define_macro={"A": 1}, fallbacks=False, warnings_as_errors=True)
    assert loaded["program options"] == options
    assert loaded["linker options"] == LinkerOptions(arch=90, ofast_compile="max")

    linked = Linker(loaded["code with origins"], options=LinkerOptions(arch=80)).link("cubin")
    assert linked.code == released.link_with("ltoir", fma=False).code
    assert linked.code != released.link_with("ltoir").code

    built, failed = loaded["outcomes"]
    assert isinstance(built, Outcome)
    assert (built.index, built.error, list(built.code.symbol_mapping)) == (0, None, ["fill<1>"])
    assert "unused" in built.log
    assert (failed.index, failed.code, failed.log) == (1, None, failed.error.log)
    assert isinstance(failed.error, NVRTCError)

    errors = {**loaded, "timeout": loaded["timeout"].errors[0]}
    for name, classes, words in (
        ("timeout", (CUDAError, TimeoutError), "0.1 seconds"),
        ("link error", (LinkError, RuntimeError), "shift"),
        ("nvvm error", (CompileError,), "parse"),
        ("wrong type", (CUDAError, TypeError), "int"),
        ("closed", (CUDAError, RuntimeError), "closed"),
    ):
        for error in (errors[name], pickle.loads(pickle.dumps(errors[name]))):
            assert all(isinstance(error, cls) for cls in classes), name
            assert words in str(error), name
