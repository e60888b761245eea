"""Wherever a job runs, the caller's process survives and is left as it was found."""

import contextlib
import os
import pathlib
import signal
import sys
import tempfile
import time

import pytest
from support import (
    KERNEL,
    NVRTC,
    SLOW,
    build,
    compiling_workers_of,
    is_worker,
    needs,
    needs_cub,
    needs_link,
    needs_nvjitlink,
    plan_of,
    program,
    python,
    start_python,
    wait_for,
)

from cudalink import CompileError
from cudalink.backends.base import RunOptions
from cudalink.pipeline.running import LocalRunner, run_job
from cudalink.runners import pool

DECIMALS = r"""
    import locale, struct
    source = "".join(
        'extern "C" __global__ void grow%d(float *p) { asm volatile("mul.f32 %%0, %%0, 2.625;" : "+f"(*p)); }' % n
        for n in range(4)
    )
    def is_right(code):
        return code.code.count(struct.pack("<f", 2.625)) == 4
    def link(kind, **options):
        return Linker(program(source).compile(kind), options=LinkerOptions(arch=80, **options)).link("cubin")
    locale.setlocale(locale.LC_ALL, "de_DE.UTF-8")
"""
# With no readable version, an input might be rejected, so its link is risky. It succeeds all the same.
RISKY = """
    from unittest import mock
    mock.patch("cudalink.formats.ptx.Ptx.needs", None).start()
    from cudalink.runners.pool import pool_of_this_process
    def idle_workers():
        return [worker._process.pid for worker in pool_of_this_process()._idle]
    def link_in_worker():
        assert Linker(ptx()).link("cubin").info.kernels == ("idle",)
        (pid,) = idle_workers()
        return pid
"""


@pytest.mark.parametrize(
    "result",
    [
        "program(source).compile('cubin')",
        "compile_many([program(source)], 'cubin')[0]",
        pytest.param("link('ptx')", marks=needs_link),
        pytest.param("link('ltoir')", marks=needs_link),
        pytest.param("link('ltoir', split_compile=2)", marks=needs_link),
        pytest.param("link('ltoir', split_compile_extended=2)", marks=needs_link),
    ],
)
def test_a_decimal_comma_changes_no_number(german, result):
    code = f"{DECIMALS}\n    print(is_right({result}), locale.setlocale(locale.LC_ALL), locale.str(0.5))"
    assert python(code, **german) == "True de_DE.UTF-8 0,5"


@needs_link
def test_a_link_that_cannot_escape_a_decimal_comma_is_refused(german):
    code = f"""{DECIMALS}
    sys.frozen = True
    try:
        link("ltoir", split_compile_extended=2)
    except ToolchainError as error:
        print(error)
    """
    assert "locale.LC_NUMERIC" in python(code, **german)


def test_the_callers_locale_outlasts_an_nvrtc_that_resets_it(german):
    """NVRTC 12.1 does this. So that every toolchain has the test, the same call is added to each compile."""
    code = f"""{DECIMALS}
    from concurrent.futures import ThreadPoolExecutor
    from cudalink.backends import nvrtc as api
    compile_job = api.compile_job
    api.compile_job = lambda *given: locale.setlocale(locale.LC_NUMERIC, "C") and compile_job(*given)
    results = ThreadPoolExecutor(4).map(lambda _: program(source).compile("cubin"), range(12))
    print(all(list(map(is_right, results))), locale.setlocale(locale.LC_ALL))
    """
    assert python(code, **german) == "True de_DE.UTF-8"


@needs(NVRTC >= (12, 8), "an NVRTC that follows the locale")
def test_wrong_numbers_that_the_first_release_stored_are_not_served(german, first_release):
    code = f"""{DECIMALS}
    cache = FileStreamProgramCache("cache")
    print(is_right(program(source).compile("cubin", cache=cache)), cache.hits)
    """
    # The driver's own cache gets the wrong cubin too.
    german = {**german, "CUDA_CACHE_PATH": os.path.abspath("driver cache")}
    assert python(code, **german, **first_release) == "False 0"
    assert [python(code, **german) for _ in range(2)] == ["True 0", "True 1"]


@needs_cub
@pytest.mark.parametrize("frozen", [False, True])
def test_a_thread_with_a_small_stack(frozen):
    code = rf"""
        import threading
        sys.frozen = {frozen}
        source = '''#include <cub/block/block_reduce.cuh>
        extern "C" __global__ void sum(int *x) {{
            __shared__ cub::BlockReduce<int, 64>::TempStorage storage;
            *x = cub::BlockReduce<int, 64>(storage).Sum(*x);
        }}'''
        def work():
            code = compile_many([program(source)], "cubin")[0] if sys.frozen else program(source).compile("cubin")
            print("sum" in code.info.kernels)
        threading.stack_size(256 << 10)
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        print(threading.stack_size())
    """
    assert python(code).split() == ["True", str(256 << 10)]


@pytest.mark.posix
@needs_nvjitlink
def test_the_worker_for_risky_links_is_reused_while_it_is_sound():
    code = f"""{RISKY}
    pids = [link_in_worker(), link_in_worker()]
    try:
        Linker(ptx("9.9")).link("cubin")
    except LinkError:
        assert idle_workers() == []
    pids.append(link_in_worker())
    os.environ["ANYTHING"] = "new"
    pids.append(link_in_worker())
    os.chdir("..")
    pids.append(link_in_worker())
    os.kill(pids[-1], 9)
    pids.append(link_in_worker())
    print([pids.index(pid) for pid in pids])
    """
    assert python(code) == "[0, 0, 2, 3, 4, 5]"


@pytest.mark.posix
@needs_nvjitlink
def test_a_forked_child_leaves_its_parents_worker_alone(tmp_path):
    code = f"""{RISKY}
    first = link_in_worker()
    if os.fork() == 0:
        sys.exit(link_in_worker() == first)
    print(os.wait()[1], link_in_worker() == first, len(os.listdir()))
    """
    assert (python(code, TMPDIR=tmp_path), os.listdir(tmp_path)) == ("0 True 1", [])


@pytest.mark.posix
@needs_nvjitlink
def test_an_idle_worker_ends_by_itself(tmp_path):
    code = f"""{RISKY}
    import time
    from cudalink.runners import pool as worker
    worker._WORKER_CODE = worker._WORKER_CODE.replace("s.main()", "s.lifetime.IDLE_SECONDS = 1; s.main()")
    first = link_in_worker()
    os.waitid(os.P_PID, first, os.WEXITED | os.WNOWAIT)
    print(os.listdir(), link_in_worker() != first)
    """
    assert python(code, TMPDIR=tmp_path) == "[] True"


@pytest.mark.posix
@needs_link
def test_with_no_worker_a_link_that_would_hang_is_refused():
    code = """
        from concurrent.futures import ThreadPoolExecutor
        sys.frozen = True
        hopper = Program(KERNEL, "c++", ProgramOptions(arch=90, relocatable_device_code=True)).compile("cubin")
        try:
            Linker(hopper, options=LinkerOptions(arch=80), backend="nvJitLink").link("cubin")
        except LinkError:
            print(Linker(ptx()).link("cubin").info.kernels)
            print(ThreadPoolExecutor().submit(Linker(ptx()).link, "cubin").exception(30), flush=True)
        os._exit(0)
    """
    same_thread, other_thread = python(code).splitlines()
    assert (same_thread, "restart the program" in other_thread) == ("('idle',)", True)


@needs_nvjitlink
def test_with_no_worker_an_input_of_the_wrong_type_stops_no_later_link():
    assert "('idle',)" == python("""
        sys.frozen = True
        try:
            Linker(ObjectCode.from_ltoir(b"not device code " * 20), options=LinkerOptions(arch=80)).link("cubin")
        except LinkError:
            print(Linker(ptx()).link("cubin").info.kernels)
    """)


@pytest.mark.posix
def test_a_late_worker_is_stopped_and_the_next_job_gets_another():
    # Earlier tests may have left idle workers to this process.
    earlier = set(compiling_workers_of(os.getpid()))
    with contextlib.closing(LocalRunner.with_own_workers()) as runner:
        with pytest.raises(CompileError, match="'slow.cu' took too long: it gave no answer in 3 seconds"):
            run_job(plan_of(program(SLOW, name="slow.cu")).job, RunOptions(timeout=3), runner)
        assert set(compiling_workers_of(os.getpid())) <= earlier
        assert run_job(plan_of(program(KERNEL)).job, RunOptions(timeout=3), runner).code == build(KERNEL).code


@pytest.mark.posix
def test_an_interpreter_that_never_answers_is_waited_for_once(monkeypatch):
    silent = pathlib.Path("silent").absolute()
    silent.write_text("#!/bin/sh\necho >> starts\nsleep 600\n")
    silent.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(silent))
    monkeypatch.setattr(pool, "START_SECONDS", 1)
    with contextlib.closing(LocalRunner.with_own_workers()) as runner:
        for _ in range(2):
            assert run_job(plan_of(program(KERNEL)).job, RunOptions(), runner).code == build(KERNEL).code
    assert pathlib.Path("starts").read_text() == "\n"


@pytest.mark.posix
@pytest.mark.parametrize("fork", [False, True])
def test_workers_do_not_outlive_a_killed_caller(tmp_path, fork):
    """A forked child of the caller keeps the workers' pipes open."""
    code = """
        import signal, time
        def fork(*_):
            if os.fork() == 0:
                time.sleep(60)
                os._exit(0)
            print("forked", flush=True)
        signal.signal(signal.SIGUSR1, fork)
        os.setsid()
        compile_many([program(sys.argv[1], name=str(n)) for n in range(6)], "cubin", max_workers=2)
    """
    with start_python(code, SLOW, TMPDIR=tmp_path) as caller:
        wait_for(lambda: len(compiling_workers_of(caller.pid)) == 2)
        workers = compiling_workers_of(caller.pid)
        assert len(os.listdir(tmp_path)) == 2
        if fork:
            caller.send_signal(signal.SIGUSR1)
            assert caller.stdout.readline() == "forked\n"
        caller.kill()
        try:
            wait_for(lambda: not any(map(is_worker, workers)), seconds=5)
        finally:
            os.killpg(caller.pid, signal.SIGKILL)
    assert os.listdir(tmp_path) == []


def age(path, days):
    then = time.time() - days * 24 * 3600
    os.utime(path, (then, then))


def test_the_leftovers_of_dead_processes_are_swept(tmp_path):
    holder = """
        import time
        from cudalink.files import TemporaryFolder
        folder = TemporaryFolder("pch")
        print(os.path.basename(folder.path), flush=True)
        time.sleep(60)
    """
    with start_python(holder, TMPDIR=tmp_path) as living, start_python(holder, TMPDIR=tmp_path) as dead:
        kept = [living.stdout.readline().strip(), "cudalink-checkout", "cudalink-headers-new00000"]
        assert dead.stdout.readline()
        dead.kill()
        dead.wait()
        for name in ("cudalink-checkout", "cudalink-pch-old00000"):
            (tmp_path / name).mkdir()
        (tmp_path / "cudalink-headers-old00000").touch()
        for path in tmp_path.iterdir():
            age(path, days=2)
        (tmp_path / "cudalink-headers-new00000").touch()
        python("compile_many([program(KERNEL)], 'cubin')", TMPDIR=tmp_path)
        living.kill()
    assert sorted(os.listdir(tmp_path)) == sorted(kept)


def test_debug_sources_are_swept_a_week_after_their_last_use(tmp_path):
    def compile_in_new_process(*comments):
        code = "for comment in sys.argv[1:]: program(KERNEL + comment, debug=True).compile('cubin')"
        python(code, *comments, TMPDIR=tmp_path)
        return {path.read_text().removeprefix(KERNEL): path for path in tmp_path.glob("*/*.cu")}

    paths = compile_in_new_process("//forgotten", "//recent", "//used again")
    for comment, days in (("//forgotten", 8), ("//recent", 6), ("//used again", 6)):
        age(paths[comment], days)
    assert compile_in_new_process("//used again").keys() == {"//recent", "//used again"}
    assert paths["//used again"].stat().st_mtime > time.time() - 3600


@pytest.mark.posix
def test_debug_sources_are_not_written_through_a_planted_link(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / f"cudalink-sources-{os.getuid()}").symlink_to("elsewhere")
    assert b"cudalink-sources" not in build(KERNEL, debug=True).code
    assert os.listdir("elsewhere") == []
