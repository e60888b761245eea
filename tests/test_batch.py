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
    NVRTC,
    TEMPLATE,
    USES_VALUE,
    build,
    finish,
    installed,
    needs,
    needs_cccl,
    needs_nvjitlink,
    program,
    ptx,
    start_python,
)

from cudalink import BatchError, NVRTCError, ToolchainError, compile_many
from cudalink.batch import lanes
from cudalink.utils import FileStreamProgramCache, InMemoryProgramCache

SLOW = """template <int N> __device__ int f(int x) {
    if constexpr (N) return f<N - 1>(x * N) ^ f<N - 1>(x + N); else return x;
}
extern "C" __global__ void slow(int *p) { *p = f<22>(*p); }"""


def workers_of(parent):
    found = []
    for process in pathlib.Path("/proc").glob("[0-9]*"):
        try:
            if (
                f"PPid:\t{parent}\n" in (process / "status").read_text()
                and "popen_loky" in (process / "cmdline").read_text()
            ):
                found.append(int(process.name))
        except OSError:
            continue
    return found


def wait_for(look):
    deadline = time.monotonic() + 60
    while not (found := look()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def is_compiling(pid):
    return "libnvrtc" in pathlib.Path(f"/proc/{pid}/maps").read_text()


@pytest.mark.parametrize("target", ["cubin", "ltoir"])
def test_results_are_in_order_and_identical(target):
    orders = [(program(TEMPLATE, name=f"p{n}"), [f"fill<{n}>"]) for n in range(3)] + [(program(NOISY), ())]
    results = compile_many([*orders[:3], orders[3][0]], target, max_workers=2)
    assert results == [one.compile(target, names) for one, names in orders]
    assert workers_of(os.getpid()) == []


@needs_nvjitlink
def test_ptx_programs():
    assert compile_many([program(ptx(), "ptx")], "cubin") == [build(ptx(), language="ptx")]


def test_hits_and_duplicates_start_no_worker(mocker):
    cache, runs = InMemoryProgramCache(), mocker.spy(lanes.Lane, "run")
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


def test_a_crash_is_pinned_on_its_program():
    def kill_the_worker():
        os.kill(wait_for(lambda: list(filter(is_compiling, workers_of(os.getpid()))))[0], signal.SIGKILL)

    killer = threading.Thread(target=kill_the_worker)
    killer.start()
    with pytest.raises(BatchError, match="worker compiling 'slow.cu' crashed") as caught:
        compile_many([program(SLOW, name="slow.cu"), program(KERNEL)], "cubin", max_workers=1)
    killer.join()
    assert caught.value.results == [None, build(KERNEL)]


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
    workers = wait_for(lambda: len(found := list(filter(is_compiling, workers_of(process.pid)))) == 2 and found)
    process.send_signal(signal.SIGINT)
    assert finish(process) == "interrupted"
    assert [pid for pid in workers if os.path.exists(f"/proc/{pid}")] == os.listdir(tmp_path / "tmp") == []


def test_a_script_with_no_main_guard_runs_once():
    pathlib.Path("script.py").write_text(
        "from cudalink import *\nprint('top')\n"
        f"print(len(compile_many([Program({KERNEL!r}, 'c++', ProgramOptions(arch=a)) for a in (80, 90)], 'cubin')))"
    )
    assert finish(start_python("os.execv(sys.executable, [sys.executable, 'script.py'])")).split() == ["top", "2"]


@needs(NVRTC >= (12, 8), "PCH")
@needs_cccl
@pytest.mark.parametrize(
    "header", ["", "__device__ int helper(int x) { return x; }", "static __device__ void noisy() { int unused; }"]
)
def test_a_shared_pch_changes_nothing(header, mocker):
    pathlib.Path("mine.h").write_text(header)
    opening = "#include <cuda/std/iterator>\n" + ('#include "mine.h"\n' if header else "")
    programs = [program(opening + KERNEL.replace("42", str(n)), name=f"p{n % 2}.cu") for n in range(3)]
    cache, runs = InMemoryProgramCache(), mocker.spy(lanes.Lane, "run")
    assert compile_many(programs, "cubin", max_workers=1, cache=cache) == [one.compile("cubin") for one in programs]
    assert [call.args[2] for call in runs.call_args_list] == [True] * 3
    cached, fresh = mocker.Mock(), mocker.Mock()
    assert programs[2].compile("cubin", logs=cached, cache=cache) == programs[2].compile("cubin", logs=fresh)
    assert (cache.hits, cached.mock_calls) == (1, fresh.mock_calls)
    pathlib.Path("mine.h").write_text("// edited")
    programs[2].compile("cubin", cache=cache)
    assert cache.hits == (1 if header else 2)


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

    @needs(os.environ.get("OLDER_NVRTC"), "a second NVRTC wheel")
    def test_another_toolchain_is_refused(self, client):
        client.run(lambda folder: sys.path.insert(0, folder), os.environ["OLDER_NVRTC"])
        with pytest.raises(BatchError, match="another toolchain") as caught:
            compile_many([program(KERNEL)], "cubin", executor=client.get_executor())
        assert isinstance(caught.value.errors[0], ToolchainError)
