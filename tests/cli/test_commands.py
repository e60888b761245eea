import json
import os
import pathlib
import re
import subprocess
import sys

import pytest
from support import (
    CALLEE,
    CALLER,
    KERNEL,
    NVJITLINK,
    NVRTC,
    USES_VALUE,
    build,
    ir,
    needs_cub,
    needs_link,
    needs_nvfatbin,
    needs_nvvm,
    on_one_toolchain,
    ptx,
    python,
    rdc,
)

from cudalink import ObjectCode
from cudalink.cli import main


@pytest.fixture
def cli(capsys):
    for name, text in {
        "k.cu": KERNEL,
        "caller.cu": CALLER,
        "callee.cu": CALLEE,
        "bad.cu": "oops",
        "k.ll": ir(),
    }.items():
        pathlib.Path(name).write_text(text)

    def run(line, *more, status=0):
        try:
            assert main([*line.split(), *more]) == status
        except SystemExit as stop:
            assert stop.code == status  # noqa: PT017
        return capsys.readouterr()[bool(status)]

    return run


def info(path):
    return ObjectCode.from_file(path).info


@pytest.mark.parametrize("kind", ["cubin", "ptx", "ltoir"])
def test_the_suffix_chooses_the_output(cli, kind):
    cli(f"compile k.cu --arch 80 -o out.{kind}")
    expected = build(KERNEL, kind, name="k.cu").code
    assert pathlib.Path(f"out.{kind}").read_bytes() == (expected.rstrip(b"\0") if kind == "ptx" else expected)


@pytest.mark.parametrize(
    "flags", ["-Iinc -DBASE=2 -std=c++17 -rdc -lineinfo", "-I inc -D BASE=2 -std c++17 -rdc=true -lineinfo"]
)
def test_nvcc_spellings(cli, flags):
    pathlib.Path("inc").mkdir()
    pathlib.Path("inc/v.h").write_text("#define VALUE BASE")
    source = f"#include <v.h>\n{USES_VALUE}"
    pathlib.Path("my é.cu").write_text(source, encoding="utf-16")
    cli(f"compile -arch=sm_80 -o out.cubin -j2 {flags}", "my é.cu")
    expected = rdc(source, name="my é.cu", include_path="inc", define_macro="BASE=2", lineinfo=True)
    assert pathlib.Path("out.cubin").read_bytes() == expected.code


@needs_link
@pytest.mark.parametrize("flags", ["", "-dlto -j 1", "-G"])
def test_link_takes_sources_and_binaries(cli, flags):
    pathlib.Path("idle.ptx").write_bytes(ptx())
    cli("compile callee.cu -rdc --arch sm_80 -o callee.cubin")
    cli(f"link caller.cu callee.cubin {flags} k.cu idle.ptx --arch sm_80 -o out.cubin")
    assert info("out.cubin").kernels == ("caller", "idle", "store")


@needs_link
@needs_nvvm
def test_nvvm_ir_to_a_cubin(cli):
    cli("compile k.ll --arch 80 -o out.cubin")
    assert info("out.cubin").kernels == ("from_ir",)


@needs_link
@needs_nvfatbin
@pytest.mark.parametrize("command", ["compile k.cu", "link caller.cu callee.cu"])
def test_several_archs_make_a_fatbin(cli, command):
    cli(f"{command} --arch sm_80 --arch 90,compute_75 -o out.fatbin")
    assert info("out.fatbin").archs == ("sm_75", "sm_80", "sm_90")


@pytest.mark.parametrize("files", ["bad.cu", "k.cu bad.cu"])
def test_a_failed_build_leaves_the_output(cli, files):
    pathlib.Path("out.cubin").write_text("old")
    assert "bad.cu(1): error" in cli(f"link {files} --arch 80 -o out.cubin", status=1)
    assert pathlib.Path("out.cubin").read_text() == "old"


@pytest.mark.parametrize(
    ("line", "says"),
    [
        ("", "COMMAND"),
        ("compile k.cu --arch 80", "-o"),
        ("compile absent.cu --arch 80 -o o.cubin", "'absent.cu' does not exist"),
        ("compile k.cu --arch 80 -o o.exe", "must end in"),
        ("compile k.cu --arch 80 -o no/o.cubin", "folder that exists"),
        ("compile k.cu --arch sm_1 -o o.cubin", "sm_1"),
        ("compile k.cu --arch 80,90 -o o.cubin", ".fatbin"),
        ("compile k.cu --arch 80 -dlto -o o.cubin", ".ltoir"),
        ("compile k.cu --arch compute_80 -o o.cubin", "sm_80"),
        ("inspect .", "not a file"),
    ],
)
def test_misuse(cli, line, says):
    assert says in cli(line, status=2)


def test_inspect(cli):
    cli("compile caller.cu -rdc --arch 90 -o out.cubin")
    report = json.loads(cli("inspect out.cubin --json"))
    assert (report["kind"], report["arch"], report["toolkit"]) == ("cubin", "sm_90", "{}.{}".format(*NVRTC))
    assert report["undefined_symbols"] == ["shift"]
    assert f"caller  {report['resources']['caller']['registers']} registers" in cli("inspect out.cubin")
    assert "is not PTX" in cli("inspect k.cu", status=1)


def test_cache_info_and_clear(cli, monkeypatch):
    monkeypatch.setenv("CUDALINK_CACHE_DIR", ".")
    assert json.loads(cli("cache info --json"))["entries"] == 0
    cli("compile k.cu --arch 80 --skip-host-code=false -o out.cubin")
    assert json.loads(cli("cache info --json"))["entries"] == 1
    assert "Removed 1 " in cli("cache clear")
    assert "entries:  0" in cli("cache info")
    assert os.path.exists("k.cu")


def test_doctor(cli):
    report = json.loads(cli("doctor --json"))
    assert report["nvrtc"]["version"] == "{}.{}".format(*NVRTC)
    assert os.path.isfile(report["nvrtc"]["path"])
    backends = [report["backends"][kind]["backend"] for kind in ("plain", "lto")]
    assert backends == (["nvJitLink"] * 2 if NVJITLINK else ["driver", None])
    fixes = " ".join(problem["fix"] for problem in report["problems"])
    assert ("nvidia-nvjitlink" in fixes) == (NVJITLINK is None or NVJITLINK < NVRTC)
    assert report["nvrtc"]["path"] in cli("doctor")


@pytest.mark.posix
def test_doctor_with_nothing_installed():
    command = [sys.executable, "-S", "-m", "cudalink", "doctor"]
    package = pathlib.Path(sys.modules["cudalink"].__file__).parent
    pathlib.Path("cudalink").symlink_to(package)
    report = subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": "."})
    assert "cuda-bindings not found" in report
    assert "pip install nvidia-cuda-nvrtc" in report
    assert "both linkers need cuda-bindings" in report


def test_doctor_reports_a_backend_that_is_no_linker(cli, monkeypatch):
    monkeypatch.setenv("CUDALINK_BACKEND", "gold")
    assert "CUDALINK_BACKEND has a wrong value" in cli("doctor")


@needs_link
def test_a_virtual_default_architecture_gives_a_cubin_for_its_gpu(cli, monkeypatch):
    monkeypatch.setenv("CUDALINK_ARCH", "compute_80")
    cli("compile k.cu -o k.cubin")
    cli("link caller.cu callee.cu -o linked.cubin")
    assert [str(ObjectCode.from_file(name).info.arch) for name in ("k.cubin", "linked.cubin")] == ["sm_80"] * 2


def test_doctor_with_an_older_driver(driver_of):
    report = python("import cudalink.cli; cudalink.cli.main(['doctor'])", **driver_of(12, 2))
    assert "The driver (CUDA 12.2) is older than NVRTC" in report


@pytest.mark.posix
@needs_cub
@on_one_toolchain
def test_long_work_shows_progress_on_a_terminal_only():
    pathlib.Path("long.cu").write_text(f"#include <cub/block/block_scan.cuh>\n{KERNEL}")
    command = [sys.executable, "-m", "cudalink", "compile", "long.cu", "--arch", "80", "-o", "long.cubin"]
    shown = shown_on_a_terminal(command)
    assert re.search(r"compiling: +0%.* 0/1 ", shown)
    # The bar is wiped at the end, and a quick step shows none.
    assert shown.endswith(" \r")
    assert "linking" not in shown
    assert subprocess.run(command, capture_output=True, check=True).stderr == b""
    without_tqdm = "import sys, runpy; sys.modules['tqdm'] = None; runpy.run_module('cudalink', run_name='__main__')"
    assert shown_on_a_terminal([sys.executable, "-c", without_tqdm, *command[3:]]) == ""


def shown_on_a_terminal(command):
    import pty
    import termios

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    subprocess.run(command, stderr=terminal, check=True)
    os.write(terminal, b"$")
    shown = b""
    while not shown.endswith(b"$"):
        shown += os.read(screen, 1000)
    os.close(screen)
    os.close(terminal)
    return shown.decode().removesuffix("$")
