"""Recording a bundle, serving builds from it, and what happens when its file is damaged."""

import json
import os
import pathlib
import pickle
import pickletools
import shutil
import subprocess
import sys
import textwrap
import time
import zipfile

import pytest
from support import (
    CALLEE,
    CALLER,
    HAS_GPU,
    KERNEL,
    NOISY,
    NVRTC,
    REPOSITORY,
    TEMPLATE,
    TESTS,
    USES_VALUE,
    bare_python,
    build,
    define,
    finish,
    installed,
    ir,
    link,
    linker,
    needs,
    needs_cccl,
    needs_link,
    needs_nvfatbin,
    needs_nvvm,
    program,
    python,
    start_python,
)

from cudalink import InputError, ToolchainError, compile_many
from cudalink.backends import nvrtc
from cudalink.bundles import file as bundle_file
from cudalink.bundles import opened
from cudalink.cli import main
from cudalink.utils import Bundle, InMemoryProgramCache, record_bundle

APP = f"""
import hashlib, io, os, warnings
warnings.simplefilter("error")
from cudalink import *
def program(source, language="c++", **options):
    return Program(source, language, ProgramOptions(arch=os.environ.get("CUDALINK_ARCH", 80), **options))
here = os.getcwd()
logs = io.StringIO()
main = "#include <cuda_fp16.h>\\n#include <math.h>\\n#include <v.h>\\n" + {CALLER + TEMPLATE + NOISY!r}
parts = [program(main, include_path=here + "/inc", name=here + "/k.cu").compile("ltoir", ["fill<VALUE>"], logs)]
parts += compile_many([program({CALLEE!r}, lineinfo=True)], "ltoir")
linked = Linker(*parts).link("cubin")
from_ir = program({ir()!r}, "nvvm", use_libdevice=True).compile("ptx")
assembled = program(from_ir.code, "ptx").compile("cubin")
packed = make_fatbin(assembled, from_ir)
assert here + "/k.cu(" in logs.getvalue()
print(hashlib.sha256(linked.code + packed.code).hexdigest(), linked.info.arch, linked.symbol_mapping)
"""


def in_process(source=KERNEL, **options):
    with record_bundle("app.bundle"):
        code = build(source, **options)
    return code, Bundle("app.bundle")


@pytest.mark.posix
@needs_link
@needs_cccl
@needs_nvvm
@needs_nvfatbin
def test_an_application_runs_elsewhere_with_no_toolchain(tmp_path, capfd, monkeypatch):
    for machine in ("builder", "server"):
        define(tmp_path / machine / "inc/v.h", 3)
    monkeypatch.chdir("builder")
    child = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {APP!r}], check=True)"
    record = ["bundle", "record", "-o", "../app.bundle", "--arch", "sm_80", "--arch", "sm_90"]
    assert main([*record, "--", sys.executable, "-c", child]) == 0
    built = capfd.readouterr().out.splitlines()
    app = APP.replace('"ltoir")\nlinked', '"ltoir", max_workers=1)\nlinked')
    served = {"cwd": tmp_path / "server", "CUDALINK_BUNDLE": str(tmp_path / "app.bundle"), "CUDALINK_ON_MISS": "error"}
    monkeypatch.setenv("CUDALINK_ARCH", "sm_80")
    for arch, expected in zip(("sm_80", "sm_90"), built, strict=True):
        done = bare_python("-c", app, CUDALINK_ARCH=arch, **served)
        assert (done.stderr, done.stdout.strip()) == ("", expected)
        assert f"{arch} {{'fill<VALUE>': b'_Z4fillILi3EEvPi'}}" in expected
    with_toolchain = python(
        f"{APP}\nprint('libnv' in open('/proc/self/maps').read().replace('libnvidia', ''))", **served
    )
    assert with_toolchain.splitlines() == [built[0], "False"]

    assert "-arch=sm_86 is new" in bare_python("-c", app, CUDALINK_ARCH="sm_86", **served).stderr
    define(tmp_path / "server/inc/v.h", 4)
    assert "server/inc/v.h' has changed" in bare_python("-c", app, **served).stderr

    assert main(["bundle", "info", "../app.bundle", "--json"]) == 0
    listed = json.loads(capfd.readouterr().out)
    assert len(listed) == 12
    assert {entry["backend"] for entry in listed} == {"NVRTC", "NVVM", "nvJitLink", "nvFatbin"}
    assert main(["bundle", "info", "../app.bundle"]) == 0
    assert ".../k.cu" in capfd.readouterr().out


@needs_link
def test_a_bundle_given_to_each_call_and_a_front_end_that_asks_for_the_backend(tmp_path):
    script = textwrap.dedent(f"""
        import warnings; warnings.simplefilter("error")
        from cudalink import *
        from cudalink.utils import Bundle
        def cache(): return __import__("os").path.exists("app.bundle") and Bundle("app.bundle")
        target = "ltoir" if Linker.which_backend() == "nvJitLink" else "ptx"
        parts = [Program(s, "c++", ProgramOptions(arch=80)).compile(target, cache=cache()) for s in {CALLER, CALLEE}]
        print(Linker(*parts).link("cubin", cache=cache()).info.kernels)
    """)
    assert main(["bundle", "record", "-o", "app.bundle", "--arch", "80", "--", sys.executable, "-c", script]) == 0
    done = bare_python("-c", script, cwd=tmp_path, CUDALINK_BACKEND="nvJitLink", CUDALINK_ARCH="sm_80")
    assert (done.stderr, done.stdout) == ("", "('caller',)\n")


def test_with_no_dependencies_there_is_no_nvjitlink_and_a_missed_link_says_so(tmp_path):
    with record_bundle("app.bundle"):
        build(KERNEL, "ltoir")
    script = textwrap.dedent(f"""
        from cudalink import *
        print(Linker.which_backend())
        Linker(Program({KERNEL!r}, "c++", ProgramOptions(arch=80)).compile("ltoir")).link("cubin")
    """)
    done = bare_python("-c", script, cwd=tmp_path, CUDALINK_BUNDLE="app.bundle")
    assert done.stdout == "driver\n"
    assert "cannot be built here either: Linking LTO-IR needs nvJitLink" in done.stderr


def test_hits_are_recorded_and_the_same_builds_give_the_same_file():
    define("v.h", 1)
    sources = [f'#include "v.h"\n{USES_VALUE}', NOISY]
    store = InMemoryProgramCache()
    with record_bundle("one.bundle"):
        for source in sources:
            build(source, cache=store)
    for source in reversed(sources):
        with record_bundle("two.bundle"):
            compile_many([program(source)], "cubin", cache=store)
    assert store.hits == 2
    assert pathlib.Path("one.bundle").read_bytes() == pathlib.Path("two.bundle").read_bytes()
    assert sorted(os.listdir()) == ["one.bundle", "two.bundle", "v.h"]


@needs_link
def test_links_of_an_earlier_recording_keep_their_inputs(monkeypatch, tmp_path):
    """LTO-IR records the working directory, so the second recording's compile gives other bytes."""
    path = tmp_path / "app.bundle"
    for folder, registers in (("one", 32), ("two", 40)):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        with record_bundle(path):
            link(build(KERNEL, "ltoir"), max_register_count=registers)
    bundle = Bundle(path)
    for registers in (32, 40):
        link(build(KERNEL, "ltoir", cache=bundle), max_register_count=registers, cache=bundle)
    assert (bundle.hits, bundle.misses) == (4, 0)


@needs_link
def test_only_a_bundle_that_has_its_inputs_delays_a_linkers_errors():
    recorded, other = build(KERNEL, "ltoir"), build(NOISY, "ltoir")
    with record_bundle("b"):
        linked = link(recorded)
    bundle = Bundle("b")
    assert link(recorded, backend="driver", cache=bundle) == linked
    with pytest.raises(ToolchainError, match="only nvJitLink can do LTO"):
        linker(other, backend="driver")


def test_a_miss_compiles_as_usual(mocker):
    define("b/v.h", 1)
    source = f"#include <v.h>\n{USES_VALUE}"
    code, bundle = in_process(source, include_path=["a", "b"])
    compiles = mocker.spy(nvrtc, "compile_job")
    assert build(source, include_path=["a", "b"], cache=bundle) == code
    assert compiles.call_count == 0
    assert build(source, include_path=["a", "b"], ftz=True, cache=bundle)
    define("a/v.h", 2)
    assert build(source, include_path=["a", "b"], cache=bundle) == build(source, include_path=["a", "b"]) != code
    assert (bundle.hits, bundle.misses) == (1, 2)


@needs(NVRTC >= (13, 1), "a toolkit that is newer than 13.0")
@needs_link
def test_code_that_the_driver_cannot_run_is_a_miss(driver_of):
    with record_bundle("app.bundle"):
        build(KERNEL)
        build(KERNEL, "ptx")
        link(build(CALLEE + CALLER, "ptx"))
    script = """
        for source, target in ((KERNEL, "cubin"), (KERNEL, "ptx"), (CALLEE + CALLER, "ptx")):
            try:
                print(bool(program(source).compile(target, cache=Bundle("app.bundle"))))
            except CUDAError as error:
                print("cannot run" in str(error) and "refused")
    """
    assert python(script, CUDALINK_ON_MISS="error", **driver_of(12, 8)).split() == ["refused"] * 3
    assert python(script, CUDALINK_ON_MISS="error", **driver_of(13, 0)).split() == ["True", "refused", "True"]


def test_any_damage_is_a_miss_with_one_warning():
    code, _ = in_process()
    whole = pathlib.Path("app.bundle").read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 0x40]) + whole[at + 1 :] for at in (0, 5, 9, 15, 30, 80, len(whole) - 9)]
    for damaged in (*flipped, whole[:-1], whole[:40], b"", None):
        pathlib.Path("app.bundle").unlink()
        if damaged is not None:
            pathlib.Path("app.bundle").write_bytes(damaged)
        bundle = Bundle("app.bundle")
        with pytest.warns(RuntimeWarning, match="gives no answer") as caught:
            assert build(KERNEL, cache=bundle) == build(KERNEL, cache=bundle) == code
        assert (bundle.hits, len(caught)) == (0, 1)


@pytest.mark.parametrize(("size", "says"), [(3 << 30, "over the limit"), (10, "another size")])
def test_sizes_are_checked_before_unpacking(size, says):
    in_process()
    with open("app.bundle", "rb") as file:
        (row,) = bundle_file.read_index(file).rows()
        packed = bundle_file.read_packed(file, row)
    pathlib.Path("app.bundle").write_bytes(bundle_file.head_for([row._replace(size=size)]) + packed)
    with pytest.warns(RuntimeWarning, match=says):
        build(KERNEL, cache=Bundle("app.bundle"))


def test_ten_thousand_entries_cost_little_more_than_ten():
    in_process()
    with open("app.bundle", "rb") as file:
        (row,) = bundle_file.read_index(file).rows()
        packed = bundle_file.read_packed(file, row)

    def seconds(count):
        rows = [row._replace(key=number.to_bytes(32)) for number in range(count - 1)] + [row]
        pathlib.Path("many.bundle").write_bytes(bundle_file.head_for(rows) + packed * count)
        start = time.process_time()
        bundle = Bundle("many.bundle")
        build(KERNEL, cache=bundle)
        assert bundle.hits == 1
        return time.process_time() - start

    assert seconds(10_000) - seconds(10) < 0.1


class BundleWithLabel(Bundle):
    def __init__(self, label):
        super().__init__("app.bundle")
        self.label = label


def test_a_subclass_of_bundle_keeps_its_class_and_its_attributes_in_a_pickle():
    code, _ = in_process()
    bundle = BundleWithLabel("a")
    build(KERNEL, cache=bundle)
    copy = pickle.loads(pickle.dumps(bundle))
    assert (type(copy), copy.label, build(KERNEL, cache=copy), copy.hits) == (BundleWithLabel, "a", code, 1)
    assert opened[repr(copy)] is copy


def test_a_bundle_pickles_as_its_public_class_and_its_path(tmp_path):
    code, bundle = in_process()
    build(KERNEL, cache=bundle)
    pickled = pickle.dumps(bundle)
    strings = [argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str | bytes)]
    assert strings == ["cudalink.utils", "Bundle", str(tmp_path / "app.bundle")]
    copy = pickle.loads(pickled)
    assert (build(KERNEL, cache=copy), copy.hits) == (code, 1)
    pathlib.Path("pickled").write_bytes(pickled)
    assert python("import pickle, pathlib; print(pickle.loads(pathlib.Path('pickled').read_bytes()))") == repr(bundle)


def test_a_resource_inside_a_zip():
    code, _ = in_process()
    with zipfile.ZipFile("app.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write("app.bundle")
    bundle = Bundle(zipfile.Path("app.zip", "app.bundle"))
    assert (build(KERNEL, cache=bundle), bundle.hits) == (code, 1)


def test_a_failed_recording_loses_nothing(capfd):
    in_process()
    before = pathlib.Path("app.bundle").read_bytes()
    with pytest.raises(ZeroDivisionError), record_bundle("app.bundle"):
        build(NOISY) and 1 / 0
    for code, says in (("raise SystemExit(3)", "status 3"), ("pass", "built nothing")):
        assert main(["bundle", "record", "-o", "app.bundle", "--", sys.executable, "-c", code]) == 1
        assert says in capfd.readouterr().err
    assert pathlib.Path("app.bundle").read_bytes() == before
    pathlib.Path("notes.txt").write_text("These are not to be overwritten.")
    with pytest.raises(InputError, match="not a cudalink bundle"), record_bundle("notes.txt"):
        pass


def test_processes_that_record_together_lose_nothing():
    script = """
        with record_bundle("app.bundle"):
            program(KERNEL, name=sys.argv[1]).compile("ptx")
    """
    for process in [start_python(script, number) for number in range(4)]:
        finish(process)
    with open("app.bundle", "rb") as file:
        assert len(list(bundle_file.read_index(file).rows())) == 4


@pytest.mark.parametrize("options", [{"define_macro": "WHEN=__TIME__"}, {"time": "times.csv"}], ids=str)
def test_what_cannot_be_recorded_warns(options):
    with pytest.warns(RuntimeWarning, match="left out of the bundle"):
        _, bundle = in_process(**options)
    build(KERNEL, cache=bundle, **options)
    assert bundle.hits == 0


def test_the_first_format_still_answers():
    """data/format-1.bundle was recorded on CUDA 12.9. Never regenerate it."""
    define("inc/v.h", 7)
    script = """
        bundle = Bundle(sys.argv[1])
        source = program("#include <v.h>\\n" + USES_VALUE, include_path=os.path.abspath("inc"))
        part = source.compile("ltoir", cache=bundle)
        print(Linker(part, options=LinkerOptions(arch=80)).link("cubin", cache=bundle).info.kernels, bundle.hits)
    """
    assert python(script, TESTS / "data/format-1.bundle") == "('store',) 2"


@pytest.mark.posix
@needs_link
@needs_cccl
@needs(installed("hatchling"), "hatchling")
def test_the_example_package(tmp_path):
    source = shutil.copytree(REPOSITORY / "examples/shipped", tmp_path / "source")
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=source, env=hidden, check=True)
    assert not list(source.glob("**/*.bundle"))
    (wheel,) = source.glob("dist/*.whl")
    installed_at = tmp_path / "elsewhere"
    shutil.unpack_archive(wheel, installed_at, "zip")
    shutil.rmtree(source)
    for gpu, served in (("sm_90", "sm_90\n"), ("sm_89", "sm_80\n")):
        done = bare_python("-Werror", "-m", "gain", "--no-launch", cwd=tmp_path, path=[installed_at], CUDALINK_ARCH=gpu)
        assert (done.stderr, done.stdout) == ("", served)
    if HAS_GPU:
        script = """
            import re, runpy
            del sys.argv[1:]
            runpy.run_module("gain")
            print(re.findall("libnv(?:rtc|JitLink|vm)", open("/proc/self/maps").read()))
        """
        assert python(script, cwd=installed_at, CUDALINK_ON_MISS="error") == "[200, 205, 210, 215]\n[]"
