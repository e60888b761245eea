"""What the command line does with an output that is not a regular file, or that the build also reads."""

import os
import pathlib
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import KERNEL, TEMPLATE, USES_VALUE, build, define

from cudalink.cli import main
from cudalink.utils import record_bundle

pytestmark = pytest.mark.posix
COMPILE = ["compile", "k.cu", "--arch", "80", "-cubin"]


@pytest.fixture
def cubin():
    pathlib.Path("k.cu").write_text(KERNEL + TEMPLATE)
    return build(KERNEL + TEMPLATE, name="k.cu").code


def run(*arguments, **keywords):
    return subprocess.run([sys.executable, "-m", "cudalink", *arguments], **keywords)


def test_a_pipe_is_written_to(cubin):
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(pathlib.Path("pipe").read_bytes)
        try:
            assert main([*COMPILE, "-o", "pipe"]) == 0
            assert stat.S_ISFIFO(os.lstat("pipe").st_mode)
            assert reading.result(30) == cubin
        finally:
            pool.shutdown(wait=False)


@pytest.mark.parametrize("exists", [False, True])
def test_a_symbolic_link_is_followed(cubin, exists):
    os.mkdir("real")
    if exists:
        pathlib.Path("real/out").write_text("old")
    os.symlink("real/out", "link")
    assert main([*COMPILE, "-o", "link"]) == 0
    assert (os.readlink("link"), pathlib.Path("real/out").read_bytes()) == ("real/out", cubin)


def test_a_dash_is_standard_output(cubin):
    assert run(*COMPILE, "-o", "-", capture_output=True, check=True).stdout == cubin
    assert os.listdir() == ["k.cu"]


def test_a_folder_named_with_a_dash_is_not_in_the_way(cubin):
    os.mkdir("-")
    assert run(*COMPILE, "-o", "-", capture_output=True, check=True).stdout == cubin


def test_a_link_to_standard_output_keeps_what_the_shell_wrote(cubin):
    os.symlink("/proc/self/fd/1", "link")
    with open("log", "ab", buffering=0) as log:
        log.write(b"before")
        run(*COMPILE, "-o", "link", stdout=log, check=True)
    assert pathlib.Path("log").read_bytes() == b"before" + cubin


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--name-expression", "fill<1>"], "--lowered-names"),
        (["-MD"], "-MF"),
        (["-MD", "-MF", "-"], "Only one output"),
    ],
)
def test_nothing_else_is_mixed_into_standard_output(cubin, capsys, flags, says):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main([*COMPILE, "-o", "-", *flags]))
    assert says in capsys.readouterr().err


@pytest.mark.parametrize("name", ["pipe", "-"])
def test_a_bundle_has_to_be_a_regular_file(name):
    os.mkfifo("pipe")
    done = run("bundle", "record", "-o", name, "--", "true", capture_output=True, text=True, timeout=60)
    assert done.returncode
    assert "regular file" in done.stderr or "standard output" in done.stderr
    assert stat.S_ISFIFO(os.lstat("pipe").st_mode)


def test_a_link_to_itself_is_left_alone(cubin):
    os.symlink("loop", "loop")
    assert main([*COMPILE, "-o", "loop"]) == 1
    assert os.readlink("loop") == "loop"


INCLUDES = {
    "by name": ('#include "inc/v.h"', []),
    "through a folder": ("#include <v.h>", ["-isystem", "inc"]),
    "through a macro": ("#define NAME <v.h>\n#include NAME", ["-Iinc"]),
    "beside host code": ("#define NAME <v.h>\n#include NAME\nint main() {}", ["-Iinc", "--cache-dir=cache"]),
    "through a flag for NVRTC": ("#include <v.h>", ["-Xnvrtc", "-Iinc"]),
    "first": ("", ["-include", "inc/v.h"]),
}


@pytest.mark.parametrize("flag", ["-o", "--save-source", "--lowered-names", "-MF"])
@pytest.mark.parametrize(("include", "flags"), INCLUDES.values(), ids=INCLUDES)
def test_no_output_overwrites_a_header(include, flags, flag, capsys):
    define("inc/v.h", 1)
    os.symlink("inc/v.h", "alias")
    pathlib.Path("k.cu").write_text(f"{include}\n{USES_VALUE}")
    for path in ("inc/v.h", "alias"):
        assert main([*COMPILE, *flags, "-o", "k.cubin", flag, path]) == 2
        assert f"'{path}' is also an input" in capsys.readouterr().err
    pathlib.Path("k.cu").write_text(f"{include}\n{USES_VALUE} oops")
    assert main([*COMPILE, *flags, "-o", "k.cubin", flag, "inc/v.h"]) != 0
    assert pathlib.Path("inc/v.h").read_text() == "#define VALUE 1\n"
    assert not os.path.exists("k.cubin")


@pytest.mark.parametrize(
    "flags", ["-o k.cu", "-o out -optf flags --save-source flags", "-o out -time k.cu", "-o out --save-source ./out"]
)
def test_no_output_overwrites_a_source_an_options_file_or_another_output(cubin, flags):
    pathlib.Path("flags").write_text("-DA")
    before = {path: path.read_bytes() for path in pathlib.Path().iterdir()}
    assert main([*COMPILE, *flags.split()]) == 2
    assert {path: path.read_bytes() for path in pathlib.Path().iterdir()} == before


def test_earlier_outputs_are_replaced(cubin):
    for _ in range(2):
        assert main([*COMPILE, "-o", "out", "--save-source", "saved.cu", "-MD", "--lowered-names", os.devnull]) == 0
    pathlib.Path("k.cu").write_text("oops")
    assert main([*COMPILE, "-o", "out", "--save-source", "saved.cu"]) == 1
    assert pathlib.Path("saved.cu").read_text() == "oops"


def test_a_report_is_not_added_to_a_header_and_a_bundle_is_not_replaced(monkeypatch):
    define("v.h", 1)
    pathlib.Path("k.cu").write_text(f'#include "v.h"\n{USES_VALUE}')
    assert main([*COMPILE, "-o", "k.cubin", "-time", "v.h"]) == 2
    assert pathlib.Path("v.h").read_text() == "#define VALUE 1\n"
    with record_bundle("b"):
        build(KERNEL)
    monkeypatch.setenv("CUDALINK_BUNDLE", "b")
    assert main([*COMPILE, "-o", "b"]) == 2


def test_an_output_that_only_a_dead_branch_includes_is_replaced():
    pathlib.Path("k.cu").write_text(f'#ifdef EMBED\n#include "k.ptx"\n#endif\n{KERNEL}')
    assert [main(["compile", "k.cu", "--arch", "80", "-o", "k.ptx"]) for _ in range(2)] == [0, 0]
