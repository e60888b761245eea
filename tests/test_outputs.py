"""What the command line does with an output that is not a regular file."""

import os
import pathlib
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import KERNEL, TEMPLATE, build

from cudalink.cli import main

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
