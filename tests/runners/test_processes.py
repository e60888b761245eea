"""Compiling in processes that fork during a batch, outlive their parent's recording, or have no home folder."""

import os

import pytest
from support import python

pytestmark = pytest.mark.posix

WAIT_FOR_CHILD = """
    import signal
    def in_child(work):
        pid = os.fork()
        if not pid:
            signal.alarm(60)
            work()
            os._exit(0)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
"""


def test_a_child_that_is_forked_inside_a_batch_can_compile():
    code = f"""{WAIT_FOR_CHILD}
    programs = (program(KERNEL.replace("42", str(n))) for n in range(6))
    for outcome in compile_each(programs, "cubin", cache="cache", max_workers=2):
        source = "#include <cuda_fp16.h>\\n" + KERNEL.replace("42", str(100 + outcome.index))
        print(in_child(lambda: program(source).compile("cubin", cache="cache")))
    """
    assert python(code).split() == ["0"] * 6


def test_a_fork_waits_for_a_thread_of_the_batch_that_holds_a_lock():
    code = f"""{WAIT_FOR_CHILD}
    import threading, time
    lock, is_held = threading.Lock(), threading.Event()
    class Store(dict):
        def __setitem__(self, key, value):
            with lock:
                if b"second" in value:
                    is_held.set()
                    time.sleep(1)
    programs = [program(KERNEL), program(KERNEL.replace("store", "second"))]
    outcomes = compile_each(programs, "ptx", cache=Store(), max_workers=1)
    next(outcomes)
    is_held.wait()
    print(in_child(lambda: lock.acquire(timeout=3) or os._exit(1)))
    """
    assert python(code) == "0"


def test_a_pool_that_was_started_inside_a_recording_outlives_it():
    code = """
        import multiprocessing
        def size_of(value):
            return len(program(KERNEL.replace("42", value)).compile("cubin").code)
        with record_bundle("b"):
            pool = multiprocessing.get_context("fork").Pool(1)
            pool.apply(size_of, ["1"])
        warnings.simplefilter("error")
        pool.apply(size_of, ["2"])
        bundle = Bundle("b")
        for value in "12":
            program(KERNEL.replace("42", value)).compile("cubin", cache=bundle)
        print(bundle.hits, bundle.misses)
    """
    assert python(code) == "1 1"


@pytest.mark.parametrize("cache", ['"cache"', "FileStreamProgramCache()"])
def test_a_user_with_no_home_and_no_account(tmp_path, cache):
    """An account that the system does not know cannot be had without root."""
    code = f"""
        import pwd
        from unittest import mock
        mock.patch.object(pwd, "getpwuid", side_effect=KeyError).start()
        os.environ.pop("HOME", None)
        del os.environ["XDG_CACHE_HOME"]
        open("heavy.h", "w").write("// " + "x" * (1 << 20) + "\\n")
        for value in "123":
            source = '#include "heavy.h"\\n' + KERNEL.replace("42", value)
            print(program(source).compile("cubin", cache={cache}).info.kernels)
    """
    (tmp_path / "tmp").mkdir()
    assert python(code, TMPDIR=tmp_path / "tmp").split() == ["('store',)"] * 3
    assert "~" not in os.listdir()


def test_a_fork_does_not_wait_for_threads_that_wait_for_it():
    code = f"""{WAIT_FOR_CHILD}
    import time
    programs = (program(KERNEL.replace("42", str(n))) for n in range(12))
    longest = 0
    for outcome in compile_each(programs, "ptx", cache="cache", max_workers=2):
        start = time.monotonic()
        in_child(lambda: None)
        longest = max(longest, time.monotonic() - start)
    print(longest < 8)
    """
    assert python(code) == "True"
