import itertools
import os
import pathlib
import pickle
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import (
    KERNEL,
    NOISY,
    SLOW,
    TEMPLATE,
    USES_VALUE,
    build,
    compiling_workers_of,
    finish,
    installed,
    needs,
    needs_nvjitlink,
    on_one_toolchain,
    program,
    ptx,
    python,
    start_python,
    wait_for,
    workers_of,
)

from cudalink import BatchError, InputError, NVRTCError, ToolchainError, compile_each, compile_many
from cudalink.runners.pool import Worker
from cudalink.utils import FileStreamProgramCache, InMemoryProgramCache


@pytest.mark.posix
@pytest.mark.parametrize("target", ["cubin", "ltoir"])
def test_results_are_in_order_and_identical(target):
    orders = [(program(TEMPLATE, name=f"p{n}"), [f"fill<{n}>"]) for n in range(3)] + [(program(NOISY), ())]
    earlier = set(workers_of(os.getpid()))
    results = compile_many([*orders[:3], orders[3][0]], target, max_workers=2)
    assert results == [one.compile(target, names) for one, names in orders]
    assert set(workers_of(os.getpid())) <= earlier


@needs_nvjitlink
def test_ptx_programs():
    assert compile_many([program(ptx(), "ptx")], "cubin") == [build(ptx(), language="ptx")]


def test_hits_and_duplicates_start_no_worker(mocker):
    cache, runs = InMemoryProgramCache(), mocker.spy(Worker, "run")
    programs = [program(KERNEL), program(KERNEL), program(NOISY)]
    first = compile_many(programs, "cubin", cache=cache)
    assert runs.call_count == 2
    assert (
        compile_many(programs, "cubin", cache=cache) == first == [one.compile("cubin", cache=cache) for one in programs]
    )
    assert (runs.call_count, cache.misses, compile_many([], "cubin")) == (2, 2, [])


def test_failures_are_named_and_the_rest_is_kept():
    programs = [
        program("nonsense", name="bad.cu"),
        program(KERNEL),
        program(KERNEL, name="lto.cu", link_time_optimization=True),
    ]
    with pytest.raises(BatchError, match="2 of 3 programs failed: 'bad.cu' .* 'lto.cu'") as caught:
        compile_many(programs, "cubin")
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.results == [None, build(KERNEL), None]
    assert isinstance(error.errors[0], NVRTCError)
    assert error.errors[0].diagnostics[0].file == "bad.cu"


@pytest.mark.posix
def test_a_crash_is_pinned_on_its_program():
    earlier_workers = set(workers_of(os.getpid()))

    def kill_the_worker():
        os.kill(wait_for(lambda: set(compiling_workers_of(os.getpid())) - earlier_workers).pop(), signal.SIGKILL)

    killer = threading.Thread(target=kill_the_worker)
    killer.start()
    with pytest.raises(BatchError, match="worker compiling 'slow.cu' crashed") as caught:
        compile_many([program(SLOW, name="slow.cu"), program(KERNEL)], "cubin", max_workers=1)
    killer.join()
    assert caught.value.results == [None, build(KERNEL)]


@pytest.mark.posix
def test_ctrl_c_leaves_no_worker_and_no_files(tmp_path):
    code = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            compile_many([program(sys.argv[1], name=str(n)) for n in range(6)], "cubin", max_workers=2)
        except KeyboardInterrupt:
            print("interrupted")
    """
    (tmp_path / "tmp").mkdir()
    process = start_python(code, SLOW, TMPDIR=tmp_path / "tmp")
    workers = wait_for(lambda: len(found := compiling_workers_of(process.pid)) == 2 and found)
    process.send_signal(signal.SIGINT)
    assert finish(process) == "interrupted"
    assert [pid for pid in workers if os.path.exists(f"/proc/{pid}")] == os.listdir(tmp_path / "tmp") == []


@pytest.mark.posix
def test_a_script_with_no_main_guard_runs_once():
    pathlib.Path("script.py").write_text(
        "from cudalink import *\nprint('top')\n"
        f"print(len(compile_many([Program({KERNEL!r}, 'c++', ProgramOptions(arch=a)) for a in (80, 90)], 'cubin')))"
    )
    assert finish(start_python("os.execv(sys.executable, [sys.executable, 'script.py'])")).split() == ["top", "2"]


def test_sources_that_share_an_include_compile_on_any_nvrtc():
    pathlib.Path("v.h").write_text("#define VALUE 1")
    programs = [program(f'#include "v.h"\n{USES_VALUE}', name=f"p{n}.cu") for n in range(4)]
    assert compile_many(programs, "cubin", max_workers=1) == [one.compile("cubin") for one in programs]


@pytest.mark.parametrize(
    "setting",
    [
        pytest.param(
            "os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone'); sys.path.append('relative')",
            marks=pytest.mark.posix,
        ),
        "sys.frozen = True",
        "sys.executable = ''",
        "sys.executable = '/no/such/python'",
        "sys.executable = '/bin/true'",
        "import tempfile; tempfile.tempdir = '/no/such/folder'",
    ],
)
@on_one_toolchain
def test_a_batch_works_wherever_a_loop_does(setting):
    code = f"""
        {setting}
        programs = [program("#include <m.h>\\n" + KERNEL, name=str(n), include_path=sys.argv[1]) for n in range(3)]
        for target in ("cubin", "ltoir"):
            print(compile_many(programs, target, max_workers=1) == [one.compile(target) for one in programs])
    """
    pathlib.Path("m.h").touch()
    assert python(code, os.getcwd()).split() == ["True", "True"]


@pytest.mark.posix
def test_a_batch_inside_a_pool_of_multiprocessing():
    assert "[('store',), ('store',)]" == python("""
        import multiprocessing
        def work():
            return [code.info.kernels for code in compile_many([program(KERNEL, name=n) for n in "ab"], "cubin")]
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(pool.apply(work))
    """)


def test_any_executor_will_do_and_is_left_running():
    with ThreadPoolExecutor(2) as pool:
        assert compile_many([program(KERNEL), program(NOISY)], "ptx", executor=pool) == [
            build(KERNEL, "ptx"),
            build(NOISY, "ptx"),
        ]
        assert pool.submit(int).result() == 0


@needs(installed("distributed"), "Dask")
class TestOnDask:
    @pytest.fixture
    def client(self):
        from distributed import Client

        with Client(n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None) as client:
            yield client

    def test_results_are_identical_and_cached(self, client):
        cache, programs = FileStreamProgramCache("cache"), [program(f'#include "v.h"\n{USES_VALUE}'), program(KERNEL)]
        for value in (1, 2):
            pathlib.Path("v.h").write_text(f"#define VALUE {value}")
            results = compile_many(programs, "ltoir", executor=client.get_executor(), cache=cache)
            assert results == [one.compile("ltoir") for one in programs]
        assert (cache.hits, cache.misses) == (1, 3)

    def test_other_headers_are_refused(self, client, tmp_path):
        (tmp_path / "elsewhere").mkdir()
        for folder, value in ((tmp_path, 1), (tmp_path / "elsewhere", 2)):
            (folder / "v.h").write_text(f"#define VALUE {value}")
        client.run(os.chdir, tmp_path / "elsewhere")
        with pytest.raises(BatchError, match="other headers .* 'v.h' differs"):
            compile_many([program(f'#include "v.h"\n{USES_VALUE}')], "cubin", executor=client.get_executor())

    def test_another_working_directory_is_refused_where_the_output_records_it(self, client, tmp_path):
        (tmp_path / "elsewhere").mkdir()
        client.run(os.chdir, tmp_path / "elsewhere")
        assert compile_many([program(KERNEL)], "cubin", executor=client.get_executor()) == [build(KERNEL)]
        for target, options in (("ltoir", {}), ("cubin", {"extra_flags": "-lineinfo"})):
            with pytest.raises(BatchError, match="runs in '.*elsewhere' and the caller in"):
                compile_many([program(KERNEL, **options)], target, executor=client.get_executor())

    def test_a_batch_inside_a_worker(self, client):
        def work(source):
            from cudalink import Program, ProgramOptions, compile_many

            return compile_many([Program(source, "c++", ProgramOptions(arch=arch)) for arch in (80, 90)], "cubin")

        assert client.submit(work, KERNEL).result() == [build(KERNEL), build(KERNEL, arch=90)]

    @needs(os.environ.get("OLDER_NVRTC"), "a second NVRTC wheel")
    def test_another_toolchain_is_refused(self, client):
        client.run(lambda folder: sys.path.insert(0, folder), os.environ["OLDER_NVRTC"])
        with pytest.raises(BatchError, match="another toolchain") as caught:
            compile_many([program(KERNEL)], "cubin", executor=client.get_executor())
        assert isinstance(caught.value.errors[0], ToolchainError)


def test_outcomes_come_as_they_finish_and_a_late_one_fails_alone():
    variants = [program(SLOW, define_macro={"TILE": 8}), program(NOISY), program("nonsense", define_macro=["A=1", "B"])]
    start = time.monotonic()
    noisy, broken, late = compile_each(variants, "cubin", max_workers=2, timeout=3)
    assert time.monotonic() - start < 10
    assert (noisy.index, noisy.code, noisy.error) == (1, build(NOISY), None)
    assert "never referenced" in noisy.log
    assert (broken.index, broken.code, type(broken.error), broken.log) == (2, None, NVRTCError, broken.error.log)
    assert "A=1, B" in str(broken.error)
    assert (late.index, late.code) == (0, None)
    assert isinstance(pickle.loads(pickle.dumps(late.error)), TimeoutError)
    assert "3 seconds" in str(late.error)
    assert "TILE=8" in str(late.error)


@pytest.mark.posix
@pytest.mark.parametrize("on_an_executor", [False, True])
@on_one_toolchain
def test_compile_many_takes_a_timeout_that_does_not_count_the_wait(on_an_executor):
    with ThreadPoolExecutor(1) as pool:
        where = {"executor": pool} if on_an_executor else {"max_workers": 1}
        with pytest.raises(BatchError) as caught:
            compile_many([program(SLOW), program(KERNEL)], "cubin", timeout=2, **where)
    assert caught.value.results == [None, build(KERNEL)]
    assert isinstance(caught.value.errors[0], TimeoutError)
    assert not compiling_workers_of(os.getpid())


@pytest.mark.posix
def test_an_endless_iterable_is_read_lazily_and_leaving_the_loop_stops_the_work():
    taken = itertools.count()
    sources = itertools.chain([KERNEL], itertools.repeat(SLOW))
    for outcome in compile_each((program(s, name=f"p{next(taken)}") for s in sources), "cubin", max_workers=2):
        assert outcome.index == 0
        assert wait_for(lambda: compiling_workers_of(os.getpid()))
        break
    assert next(taken) < 10
    assert not compiling_workers_of(os.getpid())


@pytest.mark.parametrize("timeout", [0, -1, "5", float("nan")])
def test_a_bad_timeout_is_refused_at_the_call(timeout):
    with pytest.raises(InputError, match="timeout"):
        compile_each([], "cubin", timeout=timeout)


def test_progress(capsys):
    compile_many([program(KERNEL), program(KERNEL), program(NOISY)], "cubin", progress=True)
    assert "3/3" in capsys.readouterr().err
    compile_many([program(KERNEL)], "cubin")
    assert capsys.readouterr().err == ""
