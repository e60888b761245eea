"""CUDALINK_DUMP_DIR saves each build, and ``cudalink replay`` repeats it. The oracle is the build itself."""

import json
import os
import pathlib
import stat

import pytest
from support import (
    CALLEE,
    CALLER,
    IR_HEAD,
    KERNEL,
    NOISY,
    TEMPLATE,
    USES_VALUE,
    build,
    define,
    ir,
    link,
    needs_link,
    needs_nvfatbin,
    needs_nvvm,
    program,
    ptx,
    rdc,
)

from cudalink import BatchError, CUDAError, compile_many, make_fatbin
from cudalink.cli import main

FUSIBLE = "__global__ void k(float *x) { x[0] = x[1] * x[2] + x[3]; }"
HELPER = f"{IR_HEAD}define i32 @helper() {{\n ret i32 7\n}}"
CALLS_HELPER = ir("%v = call i32 @helper()\nstore i32 %v, i32* %out", "declare i32 @helper()")


@pytest.fixture
def dumps(tmp_path, monkeypatch):
    """Return a function that lists the saved builds, oldest first."""
    monkeypatch.setenv("CUDALINK_DUMP_DIR", str(tmp_path / "new" / "dumps"))
    return lambda: sorted((tmp_path / "new" / "dumps").iterdir())


def test_the_files(dumps):
    code = build(NOISY, name="model/é noisy.cu", define_macro="N=3")
    (folder,) = dumps()
    assert "noisy.cu" in folder.name
    assert (folder / "input-1.cu").read_text() == NOISY
    assert (folder / "flags.txt").read_text().splitlines() == list(code.report.flags)
    assert "never referenced" in (folder / "log.txt").read_text(encoding="utf-8")
    assert (folder / "output.cubin").read_bytes() == code.code


@pytest.mark.posix
def test_only_the_user_can_read_them(dumps):
    build(KERNEL)
    assert stat.S_IMODE(dumps()[0].stat().st_mode) == 0o700


@pytest.mark.parametrize(
    "make",
    [
        lambda: build(TEMPLATE, names=["fill<3>"], use_fast_math=True, define_macro=["A", "B=1,2"]),
        lambda: build(KERNEL, lineinfo=True, name="k.cu"),
        lambda: build(f"#include <stdint.h>\n{KERNEL}\nint main() {{}}", "ptx", skip_host_code=True, name="a/k.cu"),
        lambda: program(f'#include "../v.h"\n{USES_VALUE}', headers={"../v.h": "#define VALUE 3"}).compile("cubin"),
        lambda: [build(KERNEL, cache="cache") for _ in range(2)],
        lambda: compile_many([program(KERNEL)], "ltoir"),
        pytest.param(lambda: build(CALLS_HELPER, "ptx", "nvvm", extra_sources=[("h", HELPER)]), marks=needs_nvvm),
        pytest.param(lambda: build(ptx(), "cubin", "ptx"), marks=needs_link),
        pytest.param(lambda: link(build(FUSIBLE, "ltoir", fma=False, ptxas_options="-O1")), marks=needs_link),
        pytest.param(lambda: make_fatbin(build(KERNEL), build(KERNEL, arch=90)), marks=needs_nvfatbin),
    ],
    ids=["options", "lineinfo", "whole file", "headers", "hit", "batch", "nvvm", "ptx", "link", "fatbin"],
)
def test_a_replay_gives_the_same_bytes(dumps, capsys, make):
    make()
    assert main(["replay", str(dumps()[-1])]) == 0
    assert "equals output." in capsys.readouterr().out
    assert not pathlib.Path("new/v.h").exists()


@pytest.mark.parametrize(
    "make",
    [
        lambda: build('#line 40 "model.py"\n__global__ void k() { oops; }'),
        lambda: build(KERNEL, arch=20),
        pytest.param(lambda: build("nonsense", "ptx", "nvvm"), marks=needs_nvvm),
        pytest.param(lambda: link(rdc(CALLER)), marks=needs_link),
        pytest.param(lambda: link(rdc(CALLEE), rdc(CALLEE + KERNEL)), marks=needs_link),
    ],
    ids=["c++", "arch", "nvvm", "undefined", "refused before the link"],
)
def test_a_replay_gives_the_same_error(dumps, capsys, make):
    with pytest.raises(CUDAError) as caught:
        make()
    folder = dumps()[-1]
    assert folder.name.endswith("-failed")
    assert str(caught.value) in (folder / "error.txt").read_text()
    assert (folder / "log.txt").read_text() == caught.value.log
    assert main(["replay", str(folder)]) == 1
    assert str(caught.value) in capsys.readouterr().err


@needs_nvfatbin
@pytest.mark.parametrize("flags", ["-arch=compute_80 -lineinfo --no-compress", "-arch=sm_80 -dlto --fmad=false"])
def test_a_fatbin_keeps_its_flags(dumps, capsys, flags):
    pathlib.Path("k.cu").write_text(FUSIBLE)
    assert main(f"compile k.cu {flags} -o k.fatbin".split()) == 0
    assert main(["replay", str(dumps()[-1])]) == 0
    assert "equals output.fatbin" in capsys.readouterr().out


def test_the_flags_of_a_failure_are_those_of_its_last_attempt(dumps):
    with pytest.raises(CUDAError, match="oops"):
        build("int one() { return 1; } __global__ void k(int *p) { *p = one() + oops; }")
    assert "--device-as-default-execution-space" in (dumps()[0] / "flags.txt").read_text()


def test_an_edited_input_is_replayed(dumps, capsys):
    with pytest.raises(BatchError):
        compile_many([program("oops")], "cubin")
    (dumps()[0] / "input-1.cu").write_text(KERNEL)
    assert main(["replay", str(dumps()[0]), "-o", "fixed.cubin"]) == 0
    assert "saved build had failed" in capsys.readouterr().out
    assert pathlib.Path("fixed.cubin").read_bytes() == build(KERNEL).code


def test_relative_headers_are_found_from_any_directory(dumps, capsys, monkeypatch):
    define("include/value.h", 1)
    build(f"#include <value.h>\n{USES_VALUE}", include_path="include")
    define("include/value.h", 2)
    monkeypatch.chdir(dumps()[0])
    assert main(["replay", "."]) == 0
    assert "differs from output.cubin" in capsys.readouterr().out


def test_a_folder_that_cannot_be_written_does_not_fail_the_build(monkeypatch):
    pathlib.Path("file").touch()
    monkeypatch.setenv("CUDALINK_DUMP_DIR", os.path.join("file", "dumps"))
    with pytest.warns(RuntimeWarning, match="cannot be saved in CUDALINK_DUMP_DIR"):
        assert build(KERNEL).info.kernels == ("store",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: "{", "does not describe a build"),
        (lambda saved: json.dumps(saved | {"version": 2}), "another version"),
        (lambda saved: json.dumps(saved | {"inputs": []}), "no inputs"),
        (lambda saved: json.dumps(saved | {"inputs": [{"file": "input-1.cu"}]}), "KeyError"),
        (lambda saved: json.dumps(saved | {"options": None}), "TypeError"),
        (lambda saved: json.dumps(saved | {"action": "launch"}), "unknown action"),
    ],
)
def test_a_damaged_description(dumps, capsys, change, message):
    build(KERNEL)
    path = dumps()[0] / "build.json"
    path.write_text(change(json.loads(path.read_text())))
    assert main(["replay", str(path.parent)]) == 2
    assert message in capsys.readouterr().err


def test_the_parent_folder_is_not_a_build(dumps, capsys):
    build(KERNEL)
    assert main(["replay", str(dumps()[0].parent)]) == 2
    assert "Name one of the folders inside" in capsys.readouterr().err
