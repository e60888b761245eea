"""The one retry loop, and the single runs that it is made of."""

import contextlib
import locale
import os
import pathlib
import tempfile
from dataclasses import replace

import pytest
from support import KERNEL, NVRTC, TEMPLATE, build, needs, plan_of, program

from cudalink import NVRTCError, ToolchainError
from cudalink.backends import nvrtc_tracing
from cudalink.backends.base import NativeFailure, RunOptions, WorkerLost
from cudalink.nvcc.fallbacks import PlainAttempt
from cudalink.pipeline.running import LocalRunner, run_job

NEEDS_TWO_FALLBACKS = "#include <stdint.h>\nint32_t one() { return 1; }\n__global__ void k(int *p) { *p = one(); }"


@pytest.fixture(params=["here", "in a worker"])
def runner(request):
    with contextlib.closing(LocalRunner() if request.param == "here" else LocalRunner.with_own_workers()) as runner:
        yield runner


def test_a_backend_compiles_once_and_the_loop_adds_the_fallbacks(runner):
    job = plan_of(program(NEEDS_TWO_FALLBACKS)).job
    with pytest.raises(NativeFailure, match=r"stdint\.h"):
        runner.run_once(job, RunOptions())
    assert run_job(job, RunOptions(), runner).code == build(NEEDS_TWO_FALLBACKS).code


def test_a_lost_worker_is_never_retried(mocker):
    run_once = mocker.patch.object(
        LocalRunner, "run_once", side_effect=WorkerLost.because("it crashed", 'cannot open source file "stdint.h"')
    )
    with pytest.raises(WorkerLost):
        LocalRunner().compile(PlainAttempt(plan_of(program(NEEDS_TWO_FALLBACKS)).job, RunOptions()))
    assert run_once.call_count == 1


def test_the_attempts_share_one_timeout(runner, mocker):
    run_once = mocker.spy(runner, "run_once")
    run_job(plan_of(program(NEEDS_TWO_FALLBACKS)).job, RunOptions(timeout=100), runner)
    first, second, third = (call.args[1].timeout for call in run_once.call_args_list)
    assert 100 == first > second > third > 50


def test_no_attempt_starts_once_the_time_is_spent():
    with pytest.raises(TimeoutError, match="in 1e-06 seconds"):
        run_job(plan_of(program(NEEDS_TWO_FALLBACKS)).job, RunOptions(timeout=1e-6))


@pytest.mark.parametrize("parameters", ["T *a, Undefined b", "const Undefined *a"])
def test_a_kernel_with_an_undefined_type_is_not_said_to_lack_global(parameters):
    with pytest.raises(NVRTCError, match='"Undefined" is undefined') as caught:
        build(f"template <class T> __global__ void k({parameters}) {{}}", names=["k<int>"])
    assert "Mark it" not in str(caught.value)
    with pytest.raises(NVRTCError, match="Mark it __global__"):
        build("__device__ void k() { int unused; }", names=["k"])


class TestPreprocessing:
    SOURCE = '#include "value.h"\n#warning careful\nint main() { return TWICE(VALUE); }\n'

    @pytest.fixture(autouse=True)
    def _header(self):
        pathlib.Path("value.h").write_text("#define VALUE 21\n#define TWICE(x) x * 2\n")

    def job(self, source=SOURCE, names=(), target="cubin", **options):
        return replace(plan_of(program(source, **options), target, names).job, target=nvrtc_tracing.PREPROCESSED_TARGET)

    def test_it_gives_the_text_and_the_headers(self, runner):
        result = runner.run_once(self.job(), RunOptions(list_headers=True))
        assert b"int main() { return 21 * 2; }" in result.code
        assert [include.path for include in result.listing] == list(result.manifest.files) == ["value.h"]
        assert result.manifest.why_uncacheable is None

    def test_a_source_with_no_includes(self):
        assert b"int x = 3;" in LocalRunner().run_once(self.job("int x = N;", define_macro="N=3"), RunOptions()).code

    @pytest.mark.parametrize(
        "options",
        [
            {"extra_flags": ["-Xcudafe=--diag_suppress=177", "-Xcudafe=--output=mine.i"]},
            {"extra_flags": ["-Xcudafe=--promote_warnings"], "warnings_as_errors": True},
            {"pch": True},
            {"create_pch": "mine.pch"},
            {"use_pch": "absent.pch"},
            {"time": "times.csv"},
            {"target": "ltoir"},
            {"debug": True, "lineinfo": True, "name": "k.cu"},
            {"names": ["&absent<1>"]},
            pytest.param({"tile": True, "extra_flags": ["--tile-only"]}, marks=needs(NVRTC >= (13, 3), "Tile C++")),
        ],
        ids=str,
    )
    def test_no_option_changes_the_text_or_writes_a_file(self, options):
        text = LocalRunner().run_once(self.job(**options), RunOptions()).code
        assert b"return 21 * 2;" in text
        assert b"__cudalink" not in text
        assert os.listdir() == ["value.h"]

    @pytest.mark.parametrize(("fault", "goes_on"), [('#include "absent.h"', True), ("#error absent", False)])
    def test_an_error_is_a_failure_with_the_text_so_far(self, runner, fault, goes_on):
        with pytest.raises(NativeFailure, match="absent") as caught:
            runner.run_once(self.job(f"int before;\n{fault}\nint after;\n"), RunOptions())
        assert b"int before;" in caught.value.output
        assert (b"int after;" in caught.value.output) == goes_on

    @pytest.mark.parametrize("flag", ["--nonsense", "-Xcudafe=--nonsense"])
    def test_a_refused_flag_is_a_failure(self, flag):
        with pytest.raises(NativeFailure, match="--nonsense"):
            LocalRunner().run_once(self.job(extra_flags=[flag]), RunOptions())

    def test_a_text_that_is_cut_short_is_a_failure(self, mocker):
        mocker.patch.object(nvrtc_tracing, "read_or_empty", lambda path: pathlib.Path(path).read_bytes()[:5000])
        with pytest.raises(NativeFailure) as caught:
            LocalRunner().run_once(self.job(), RunOptions())
        assert "disk full" in caught.value.advice

    def test_the_temporary_folder_may_have_any_name_but_must_exist(self, monkeypatch):
        monkeypatch.setattr(tempfile, "tempdir", os.path.abspath("a b,é=c"))
        with pytest.raises(ToolchainError, match="TMPDIR"):
            LocalRunner().run_once(self.job(), RunOptions())
        os.mkdir(tempfile.tempdir)
        assert b"21 * 2" in LocalRunner().run_once(self.job(), RunOptions()).code
        assert os.listdir(tempfile.tempdir) == []

    @pytest.mark.posix
    def test_it_leaves_the_locale_and_later_compiles_as_they_were(self):
        expected = build(KERNEL + TEMPLATE, names=["fill<1>"])
        before = locale.setlocale(locale.LC_ALL)
        try:
            chosen = locale.setlocale(locale.LC_ALL, "C.UTF-8")
            LocalRunner().run_once(self.job(), RunOptions())
            assert locale.setlocale(locale.LC_ALL) == chosen
        finally:
            locale.setlocale(locale.LC_ALL, before)
        assert build(KERNEL + TEMPLATE, names=["fill<1>"]) == expected
