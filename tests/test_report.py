"""`ObjectCode.report`, and the line that each build logs."""

import copy
import dataclasses
import logging
import pathlib
import pickle
import shutil
import subprocess
import sys
import time

import pytest
from support import (
    CALLEE,
    CALLER,
    KERNEL,
    NOISY,
    NVRTC,
    USES_VALUE,
    build,
    define,
    ir,
    link,
    needs_link,
    needs_no_driver,
    needs_nvfatbin,
    needs_nvvm,
    program,
    rdc,
    without_compiler,
)

from cudalink import ObjectCode, Program, ProgramOptions, compile_many, make_fatbin
from cudalink.backends import nvrtc_calls
from cudalink.cache import entry
from cudalink.nvcc import STANDARD_FOLDER
from cudalink.toolchain import libraries
from cudalink.utils import Bundle, FileStreamProgramCache, InMemoryProgramCache, record_bundle

NEEDS_FALLBACKS = (
    "#include <stdint.h>\nint32_t one() { return 1; }\n__global__ void k(int *p) { int idle; *p = one(); }"
)


def facts(report):
    return report.backend, report.flags, report.fallbacks, report.diagnostics


def test_a_plain_compile():
    started = time.perf_counter()
    report = build(f'#line 40 "model.py"\n{NOISY}', define_macro="N=3").report
    assert 0 < report.seconds < time.perf_counter() - started
    assert (report.origin, report.backend, report.fallbacks) == ("built", "NVRTC", ())
    assert report.library == libraries.require("nvrtc").path
    assert [(found.file, found.line, found.severity) for found in report.diagnostics] == [("model.py", 40, "warning")]
    with pytest.raises(dataclasses.FrozenInstanceError):
        report.origin = "disk"


@pytest.mark.parametrize("source", [KERNEL, NEEDS_FALLBACKS], ids=["plain", "with fallbacks"])
def test_the_flags_are_those_that_nvrtc_got(source, mocker):
    calls = mocker.spy(nvrtc_calls, "compile_program")
    report = build(source, define_macro="N=3", ftz=True).report
    passed = [flag.decode() for flag in calls.call_args.args[1]["flags"]]
    assert list(report.flags) == [flag for flag in passed if not flag.startswith("-Xcudafe")]


@pytest.mark.parametrize(
    ("source", "options", "fallbacks"),
    [
        (NEEDS_FALLBACKS, {}, ("standard headers", "device as default execution space")),
        ("__global__ void k(__int128 *p) { *p = 1; }", {}, ("int128",)),
        (f"{KERNEL}\nint main() {{}}", {"skip_host_code": True}, ("host code skipped",)),
    ],
)
def test_the_fallbacks_are_named(source, options, fallbacks):
    assert build(source, **options).report.fallbacks == fallbacks


@pytest.mark.parametrize(
    ("make_store", "origin"),
    [(InMemoryProgramCache, "memory"), (lambda: FileStreamProgramCache("cache"), "disk"), (dict, "store")],
)
def test_a_hit_has_its_origin_and_the_facts_of_its_build(make_store, origin):
    store = make_store()
    built, found = (build(NEEDS_FALLBACKS, cache=store) for _ in range(2))
    assert (built.report.origin, found.report.origin) == ("built", origin)
    assert facts(found.report) == facts(built.report)
    assert (found, hash(found)) == (built, hash(built))


def test_the_origin_is_the_store_that_had_the_result():
    build(KERNEL, cache="cache")
    tiers = [InMemoryProgramCache(), "cache"]
    assert [build(KERNEL, cache=tiers).report.origin for _ in range(2)] == ["disk", "memory"]


def test_the_flags_of_a_hit_name_the_folders_where_they_are_now():
    source = f"#include <value.h>\n{USES_VALUE}"
    define("first/value.h", 1)
    build(source, cache="cache", include_path=pathlib.Path("first").absolute())
    moved = pathlib.Path(shutil.move("first", "second")).absolute()
    report = build(source, cache="cache", include_path=moved).report
    assert report.origin == "disk"
    assert f"--include-path={moved}" in report.flags


def test_a_bundle_gives_the_facts_of_its_build_and_no_path_of_its_machine():
    with record_bundle("kernels.bundle"):
        built = build(NEEDS_FALLBACKS).report
    served = build(NEEDS_FALLBACKS, cache=Bundle("kernels.bundle")).report
    assert (served.origin, served.library, served.fallbacks) == ("bundle", None, built.fallbacks)
    assert served.diagnostics == built.diagnostics
    assert any(sys.prefix in flag for flag in built.flags)
    assert not any(sys.prefix in flag.replace(STANDARD_FOLDER, "") for flag in served.flags)


@needs_no_driver
def test_a_bundles_build_for_an_older_gpu_is_a_fallback(monkeypatch):
    monkeypatch.setenv("CUDALINK_ARCH", "sm_80")
    with record_bundle("kernels.bundle"):
        Program(KERNEL, "c++").compile("cubin")
    monkeypatch.setenv("CUDALINK_ARCH", "sm_86")
    script = 'print(Program(KERNEL, "c++").compile("cubin", cache=Bundle("kernels.bundle")).report.fallbacks)'
    assert without_compiler(script) == "('older architecture',)"


def test_an_entry_of_an_earlier_release_reports_the_flags_of_the_request():
    code = build(KERNEL).code
    store = {}
    build(KERNEL, cache=store, ftz=True)
    (key,) = store
    body = entry._RESULT_HEAD.pack(*NVRTC, len(code)) + code
    store[key] = entry._frame(key, 6, b"R", body) + body
    report = build(KERNEL, cache=store, ftz=True).report
    assert (report.origin, report.flags) == ("store", ("-arch=sm_80", "--ftz=true"))


@needs_link
def test_a_link_reports_the_options_that_it_inherits():
    parts = [build(source, "ltoir", fma=False) for source in (CALLER, CALLEE)]
    built, found = (link(*parts, cache="cache").report for _ in range(2))
    assert (built.origin, built.backend, built.library) == ("built", "nvJitLink", libraries.require("nvJitLink").path)
    assert {"-lto", "-fma=0"} <= set(built.flags)
    assert (found.origin, facts(found)) == ("disk", facts(built))


@needs_link
def test_a_link_reports_its_warnings():
    report = link(rdc(KERNEL, "ptx"), max_register_count=1).report
    assert [found.severity for found in report.diagnostics] == ["warning"]


@needs_nvvm
def test_nvvm_ir():
    report = build(ir(), "ptx", "nvvm").report
    assert (report.backend, report.flags) == ("NVVM", ("-arch=compute_80",))


@needs_nvfatbin
def test_a_fatbin():
    assert make_fatbin(build(KERNEL)).report.backend == "nvFatbin"


def test_a_batch():
    built, found = (compile_many([program(NEEDS_FALLBACKS)], "cubin", cache="cache")[0].report for _ in range(2))
    assert (built.origin, found.origin) == ("built", "disk")
    assert facts(built) == facts(build(NEEDS_FALLBACKS).report)


def test_only_a_build_has_a_report():
    code = build(KERNEL)
    wrapped = ObjectCode.from_cubin(code.code, name=code.name)
    assert (wrapped.report, wrapped) == (None, code)
    assert pickle.loads(pickle.dumps(code)).report is None
    assert copy.copy(code).report == code.report == pickle.loads(pickle.dumps(code.report))


def test_each_build_logs_one_line(caplog):
    with caplog.at_level(logging.DEBUG, "cudalink.build"):
        codes = [build(NEEDS_FALLBACKS, cache="cache", name="two\nlines.cu") for _ in range(2)]
    assert caplog.messages == [f"'two\\nlines.cu' to cubin: {code.report}" for code in codes]
    assert "\n" not in "".join(caplog.messages)


def test_a_hit_imports_nothing_for_its_report():
    script = f"""import sys, cudalink
code = cudalink.Program({KERNEL!r}, "c++", cudalink.ProgramOptions(arch=80)).compile("cubin", cache="cache")
print([name for name in ("logging", "cudalink.report") if name in sys.modules], code.report.origin)"""
    printed = [subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2)]
    assert printed[1] == "[] disk\n"


@pytest.mark.parametrize("option", ["debug", "lineinfo"])
def test_debug_code_is_named_by_the_file_that_has_its_source(option):
    code = Program(KERNEL, "c++", ProgramOptions(arch=80, **{option: True})).compile("cubin")
    assert pathlib.Path(code.name).read_text() == KERNEL
    assert build(KERNEL, name="mine.cu", **{option: True}).name == "mine.cu"


def test_debug_code_from_a_bundle_equals_that_of_a_compile():
    with record_bundle("kernels.bundle"):
        built = build(KERNEL, lineinfo=True)
    served = build(KERNEL, lineinfo=True, cache=Bundle("kernels.bundle"))
    assert (served.report.origin, served, hash(served)) == ("bundle", built, hash(built))


@needs_link
def test_a_bundle_serves_the_link_of_debug_code_that_has_no_name():
    def compile_and_link(cache=None):
        return link(*(rdc(source, debug=True, cache=cache) for source in (CALLER, CALLEE)), cache=cache)

    with record_bundle("kernels.bundle"):
        compile_and_link()
    assert compile_and_link(Bundle("kernels.bundle")).report.origin == "bundle"
