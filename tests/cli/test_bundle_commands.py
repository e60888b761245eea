"""The commands `cudalink bundle record`, `merge` and `info`, and the cleanup after a recording that was killed."""

import json
import os
import pathlib
import signal
import subprocess
import sys
import tempfile

import pytest
from support import (
    CALLEE,
    CALLER,
    KERNEL,
    NOISY,
    NVRTC,
    TESTS,
    USES_VALUE,
    build,
    define,
    link,
    on_one_toolchain,
    python,
    read_process,
    start_python,
    wait_for,
)

from cudalink import InputError, Kernel, Linker, Program, make_fatbin
from cudalink.backends import nvrtc
from cudalink.bundles import writing
from cudalink.bundles.writing import rows_in
from cudalink.cli import main
from cudalink.utils import Bundle, record_bundle

pytestmark = on_one_toolchain


@pytest.fixture
def bundle(capfd):
    """Run a bundle command, and give its status and all that it printed."""

    def run(*words):
        status = main(["bundle", *map(str, words)])
        return status, "".join(capfd.readouterr())

    return run


@pytest.fixture
def record(monkeypatch):
    def run(path, arch, work):
        with record_bundle(path), monkeypatch.context() as patch:
            patch.setenv("CUDALINK_ARCH", arch)
            work()

    return run


def lto(first=CALLER, second=CALLEE):
    return Linker(*(Program(source, "c++").compile("ltoir") for source in (first, second))).link("cubin")


def plain():
    return Program(KERNEL, "c++").compile("cubin")


def test_merging_gives_what_one_recording_gives(record, bundle):
    for arch in ("sm_80", "sm_90"):
        record(arch, arch, lto)
        record("both", arch, lto)
    record("merged", "sm_75", plain)
    assert bundle("merge", "-o", "merged", "sm_90", "sm_80", "sm_90") == (0, "")
    assert bundle("merge", "-o", "sm_80", "sm_80", "sm_90") == (0, "")
    assert len({pathlib.Path(path).read_bytes() for path in ("both", "merged", "sm_80")}) == 1


def test_the_later_of_two_wins_and_a_link_that_is_lost_is_named(record, bundle, monkeypatch, tmp_path):
    """LTO-IR records the working directory."""
    made = []
    for folder in ("one", "two"):
        (tmp_path / folder).mkdir()
        monkeypatch.chdir(tmp_path / folder)
        record("b", "sm_80", lambda: link(made.append(build(KERNEL, "ltoir", name="part")) or made[-1]))
    status, said = bundle("merge", "-o", "merged", "../one/b", "b")
    assert (status, "different code for the same build of 'part'" in said) == (0, True)
    assert build(KERNEL, "ltoir", name="part", cache=Bundle("merged")) == made[1] != made[0]


def test_a_bundle_of_the_first_format_can_be_merged_and_listed(bundle):
    assert bundle("merge", "-o", "new", TESTS / "data/format-1.bundle") == (0, "")
    status, said = bundle("info", "new", "--require", "sm_86")
    assert (status, said.split(",")[0]) == (0, "2 entries")


def test_merging_refuses_what_is_no_bundle_and_loses_nothing(record, bundle):
    record("b", "sm_80", plain)
    before = pathlib.Path("b").read_bytes()
    pathlib.Path("notes").write_text("These are not a bundle, and are not to be overwritten.")
    pathlib.Path("cut").write_bytes(before[:-1])
    for words, status, says in (
        (["b", "b", "notes"], 1, "'notes' is not a cudalink bundle"),
        (["b", "cut"], 1, "'cut' is truncated"),
        (["notes", "b"], 1, "notes' is not a cudalink bundle"),
        (["b", "absent"], 2, "does not exist"),
        (["-", "b"], 2, "standard output"),
    ):
        done = bundle("merge", "-o", *words)
        assert (done[0], says in done[1]) == (status, True)
    assert (pathlib.Path("b").read_bytes(), sorted(os.listdir())) == (before, ["b", "cut", "notes"])


def test_fresh_drops_what_is_no_longer_built(record, bundle):
    record("b", "sm_80", lto)
    script = f"import cudalink; cudalink.Program({KERNEL!r}, 'c++').compile('cubin')"
    assert bundle("record", "-o", "b", "--fresh", "--arch", "sm_90", "--", sys.executable, "-c", script)[0] == 0
    record("only", "sm_90", plain)
    assert pathlib.Path("b").read_bytes() == pathlib.Path("only").read_bytes()


def test_fresh_replaces_a_damaged_bundle_and_no_other_file(record):
    record("b", "sm_80", plain)
    os.truncate("b", 40)
    pathlib.Path("notes").write_text("These are no bundle, and must be kept.")
    for path, fresh, says in (("b", False, "truncated"), ("notes", True, "not a cudalink bundle")):
        with pytest.raises(InputError, match=says), record_bundle(path, fresh=fresh):
            pytest.fail("The work began.")
    with record_bundle("b", fresh=True):
        build(KERNEL)
    assert [stored.read().note.target for stored in rows_in("b")] == ["cubin"]


def test_recording_again_reads_each_variant_of_a_header_a_few_times(mocker):
    reads = mocker.spy(writing, "read_recorded")
    for _ in range(2):
        with record_bundle("b"):
            for value in range(12):
                define("v.h", value)
                build(f'#include "v.h"\n{USES_VALUE}', "ptx")
    assert 0 < reads.call_count <= 2 * 12


def test_fresh_keeps_no_earlier_bytes(monkeypatch, tmp_path):
    with record_bundle("b"):
        first = build(KERNEL, "ltoir")
    monkeypatch.chdir(tmp_path.parent)
    with record_bundle(tmp_path / "b", fresh=True):
        assert build(KERNEL, "ltoir") != first


@pytest.mark.posix
@pytest.mark.parametrize("word", ["all", "all-major"])
def test_words_for_many_architectures(bundle, word):
    status, said = bundle("record", "-o", "b", "--arch", word, "--", "sh", "-c", "echo $CUDALINK_ARCH")
    numbers = [number for number in nvrtc.supported_archs() if word == "all" or number % 10 == 0 or number == 75]
    assert (status, said.split("cudalink:")[0].split()) == (1, [*(f"sm_{n}" for n in numbers), "compute_120"])


def test_info_shows_the_gpus_and_drivers(bundle):
    with record_bundle("b"):
        build(KERNEL)
        build(KERNEL, "ptx", arch="compute_120")
        build(KERNEL, "ltoir", arch="sm_120f")
        make_fatbin(build(KERNEL), build(KERNEL, arch="sm_90a"))
    served = [
        (entry["target"], " ".join(entry["gpus"]), entry["newer_gpus"], entry["driver"])
        for entry in json.loads(bundle("info", "b", "--json")[1])
    ]
    assert served == [
        ("fatbin", "sm_80 sm_86 sm_88 sm_89 sm_90", False, "13.0"),
        ("cubin", "sm_80 sm_86 sm_88 sm_89", False, "13.0"),
        ("cubin", "sm_90", False, "13.0"),
        ("ltoir", "sm_120 sm_121", False, "13.0"),
        ("ptx", "sm_120 sm_121", True, "{}.{}".format(*NVRTC)),
    ]
    assert "serves sm_120, sm_121 and newer GPUs, on drivers for CUDA 13." in bundle("info", "b")[1]


class TestRequire:
    def lacking(self, bundle, *gpus):
        status, said = bundle("info", "b", *(word for gpu in gpus for word in ("--require", gpu)))
        lines = [line for line in said.splitlines() if " lacks " in line]
        assert status == bool(lines)
        return lines

    def test_every_program_has_to_be_served(self, record, bundle):
        record("b", "sm_80", lambda: (plain(), Program(NOISY, "c++").compile("cubin")))
        record("b", "sm_90", plain)
        assert self.lacking(bundle, "sm_80,sm_86") == []
        assert self.lacking(bundle, "sm_86", "sm_90") == [
            "sm_90 lacks the cubin of 'default_program' (NVRTC), which is there for sm_80."
        ]

    def test_links_of_one_name_are_distinguished_by_their_inputs(self, record, bundle):
        record("b", "sm_80", lambda: (lto(), lto(second=CALLEE.replace("10", "11"))))
        record("b", "sm_90", lto)
        assert (len(self.lacking(bundle, "sm_89")), len(self.lacking(bundle, "sm_90"))) == (0, 1)

    def test_links_of_inputs_from_elsewhere_are_counted(self, record, bundle):
        caller, *callees = [build(source, "ltoir") for source in (CALLER, CALLEE, CALLEE.replace("10", "11"))]
        record("b", "sm_80", lambda: [Linker(caller, callee).link("cubin") for callee in callees])
        record("b", "sm_90", lambda: Linker(caller, callees[0]).link("cubin"))
        assert (len(self.lacking(bundle, "sm_80")), len(self.lacking(bundle, "sm_90"))) == (0, 1)

    def test_a_build_of_an_older_header_does_not_count(self, record, bundle):
        for value, archs in ((1, ["sm_80", "sm_90"]), (2, ["sm_90"])):
            define("v.h", value)
            for arch in archs:
                record("b", arch, lambda: build(f'#include "v.h"\n{USES_VALUE}', arch=None))
        assert (len(self.lacking(bundle, "sm_90")), len(self.lacking(bundle, "sm_86"))) == (0, 1)

    def test_an_lto_link_needs_a_build_of_its_own(self, record, bundle):
        record("b", "sm_80", lto)
        assert self.lacking(bundle, "sm_90") == [
            "sm_90 lacks the cubin of 'default_program', 'default_program' (nvJitLink), which is there for sm_80."
        ]

    def test_a_kernel_needs_no_link_where_its_fatbin_has_a_cubin(self, record, bundle):
        record("b", "sm_90", lambda: Kernel(make_fatbin(build(KERNEL), build(KERNEL, "ptx")), "store"))
        assert self.lacking(bundle, "sm_86") == []

    def test_ptx_covers_newer_gpus(self, record, bundle):
        record("b", "compute_80", lambda: (plain(), lto(), Kernel(Program(NOISY, "c++"), "noisy")))
        assert (self.lacking(bundle, "sm_86,sm_90,sm_120"), bool(self.lacking(bundle, "sm_75"))) == ([], True)

    def test_an_empty_bundle_and_a_name_that_is_no_gpu(self, record, bundle):
        record("b", "sm_80", lambda: None)
        assert [bundle("info", "b", "--require", gpu)[0] for gpu in ("sm_80", "hopper")] == [1, 2]


@pytest.mark.posix
@pytest.mark.parametrize(("locked", "says"), [(".", "cannot be written"), ("b", "cannot be read")])
def test_a_path_that_cannot_be_used_is_refused_before_any_work(locked, says, tmp_path):
    """Root may do anything, so the process gives that up."""
    (tmp_path / "folder").mkdir(0o777)
    (tmp_path / "folder/b").touch()
    (tmp_path / "folder" / locked).chmod(0o555 if locked == "." else 0)
    script = """
        import ctypes
        import cudalink.bundles.recording
        header = (ctypes.c_uint32 * 2)(0x20080522, 0)
        assert ctypes.CDLL(None).capset(header, (ctypes.c_uint32 * 6)()) == 0
        try:
            with record_bundle("folder/b"):
                print("worked")
        except InputError as error:
            print(error)
    """
    assert python(script) == f"The bundle '{tmp_path}/folder/b' {says}: Permission denied."


def test_a_name_of_a_folder_is_no_bundle():
    with pytest.raises(InputError, match="must be a regular file"), record_bundle("new/"):
        pytest.fail("The work began.")


def test_the_command_may_build_where_misses_are_forbidden(bundle, monkeypatch):
    monkeypatch.setenv("CUDALINK_ON_MISS", "error")
    script = f"import cudalink; cudalink.Program({KERNEL!r}, 'c++').compile('cubin')"
    assert bundle("record", "-o", "b", "--arch", "sm_80", "--", sys.executable, "-c", script) == (0, "")


def test_a_recording_starts_no_process(record, mocker):
    started = mocker.spy(subprocess, "Popen")
    record("b", "sm_80", plain)
    assert (len(list(rows_in("b"))), started.call_count) == (1, 0)


def test_a_folder_that_is_removed_meanwhile_is_named():
    os.mkdir("folder")
    pathlib.Path("folder/file").touch()
    with pytest.raises(InputError, match="b' cannot be written"), record_bundle("folder/b"):
        os.replace(pathlib.Path("folder").rename("moved") / "file", "folder")


@pytest.fixture
def paused_recording(tmp_path, monkeypatch):
    """Start a recording of out/b in another process, and wait until it pauses while "building" or "writing"."""
    for folder in ("tmp", "out"):
        os.mkdir(folder)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    script = """
        from cudalink.bundles.writing import Merger
        import os, time
        def pause():
            print(flush=True)
            while not os.path.exists("go-on"):
                time.sleep(0.02)
        write = Merger.write
        Merger.write = lambda *arguments: pause() or write(*arguments)
        with record_bundle("out/b"):
            program(KERNEL, name="paused").compile("cubin")
            sys.argv[1] == "building" and pause()
    """
    processes = []

    def start(when):
        processes.append(start_python(script, when, TMPDIR=tmp_path / "tmp"))
        processes[-1].stdout.readline()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


@pytest.mark.posix
@pytest.mark.parametrize("when", ["building", "writing"])
def test_the_next_recording_removes_all_that_a_killed_recording_left(paused_recording, when):
    """This process has recorded, and so swept, before the kill. The next recording fails, and so writes nothing."""
    with record_bundle("out/b"):
        build(KERNEL)
    before = pathlib.Path("out/b").read_bytes()
    process = paused_recording(when)
    process.kill()
    process.wait()
    # The spool is in tmp. While the bundle is written, the staging folder and the lock file are beside it.
    assert (len(os.listdir("tmp")), len(os.listdir("out"))) == (1, 3 if when == "writing" else 1)
    with pytest.raises(ZeroDivisionError), record_bundle("out/b"):
        raise ZeroDivisionError
    assert (os.listdir("tmp"), os.listdir("out"), pathlib.Path("out/b").read_bytes()) == ([], ["b"], before)


@pytest.mark.posix
def test_a_recording_removes_nothing_of_a_live_recording_or_of_the_user(paused_recording):
    process = paused_recording("writing")
    for name in ("cudalink-tile-examples", "cudalink-staging-20250101"):
        os.mkdir(f"out/{name}")
        os.utime(f"out/{name}", (0, 0))
    before = sorted(os.listdir("tmp") + os.listdir("out"))
    with pytest.raises(ZeroDivisionError), record_bundle("out/b"):
        raise ZeroDivisionError
    assert sorted(os.listdir("tmp") + os.listdir("out")) == before
    pathlib.Path("go-on").touch()
    assert process.wait(60) == 0
    assert [stored.read().note.names for stored in rows_in("out/b")] == [["paused"]]


def test_info_gives_the_driver_that_a_fatbins_ptx_needs(bundle):
    with record_bundle("b"):
        make_fatbin(build(KERNEL), build(KERNEL, "ptx", arch="compute_90"))
    (entry,) = (entry for entry in json.loads(bundle("info", "b", "--json")[1]) if entry["target"] == "fatbin")
    newest, major = f"{NVRTC[0]}.{NVRTC[1]}", f"{NVRTC[0]}.0"
    assert (entry["driver"], entry["driver_for_cubins"]) == (newest, major)
    assert (f"CUDA {newest} or newer (its cubins need only CUDA {major})" in bundle("info", "b")[1]) == (NVRTC[1] > 0)


@pytest.mark.posix
@pytest.mark.parametrize(("name", "stubborn"), [("SIGTERM", ""), ("SIGHUP", "trap '' TERM;")])
def test_a_signal_stops_the_command_and_what_it_started(name, stubborn):
    command = ["sh", "-c", f"{stubborn} sleep 100 & echo $$ $! > started; mv started pids; wait; touch went-on"]
    number = getattr(signal, name)
    line = [sys.executable, "-m", "cudalink", "bundle", "record", "-o", "b", "--", *command]
    recording = subprocess.Popen(line, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    wait_for(lambda: os.path.exists("pids"))
    recording.send_signal(number)
    assert recording.wait(30) == 128 + number
    pids = pathlib.Path("pids").read_text().split()
    wait_for(lambda: not any(read_process(pid, "cmdline") for pid in pids), seconds=10)
    assert not os.path.exists("b")
