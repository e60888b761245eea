"""Precompiled headers, automatic and with ``pch=True``. Whatever happens, the outcome must equal a plain compile's."""

import io
import json
import logging
import os
import pathlib
import re
import signal
import stat
import tempfile
import threading
import time
from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from support import (
    KERNEL,
    NVRTC,
    SLOW,
    build,
    needs,
    needs_cub,
    on_one_toolchain,
    program,
    python,
    read_process,
    start_python,
    wait_for,
    workers_of,
)

from cudalink import CUDAError, InputError, compile_each, compile_many
from cudalink.backends.base import WorkerLost
from cudalink.cli import main
from cudalink.pch import PchUnusable, automatic, session, source_names, store
from cudalink.pch import worker as pch_worker
from cudalink.pch.worker import BareWorker
from cudalink.pipeline import running
from cudalink.runners import pool
from cudalink.runners.pool import Worker
from cudalink.toolchain import process
from cudalink.utils import FileStreamProgramCache, InMemoryProgramCache, record_bundle

pytestmark = needs(NVRTC >= (12, 9), "an NVRTC with PCH and --no-cache")
needs_fixed_addresses = needs(
    pch_worker.addresses_can_be_fixed(), "a system that lets a process turn off address randomisation"
)

# This makes a header count as heavy, and takes no time to compile.
BULK = f"// {'x' * 100}\n" * 11000
OPENING = '// A comment.\n#include "heavy.h"\n'
BODY = 'extern "C" __global__ void store(int *out) { *out = VALUE + GAIN + __LINE__ + counter++; }\n'


def write_heavy(text="#define VALUE 1\n", path="heavy.h"):
    pathlib.Path(path).write_text(f"#pragma once\nstatic __device__ int counter;\n{text}{BULK}")


def pch_files():
    return sorted(pathlib.Path(store.default_folder()).glob("*.pch"))


def outcome_of(source, cache, target="cubin", **options):
    logs = io.StringIO()
    try:
        return build(source, target, cache=cache, logs=logs, **options).code, logs.getvalue()
    except CUDAError as error:
        return str(error), error.log


def wait_for_background():
    for thread in threading.enumerate():
        if thread.name == "cudalink-pch":
            thread.join()


def end_workers():
    wait_for_background()
    pool._close_at_exit()
    pool._pools.clear()
    automatic._for_process.cache_clear()


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    caplog.set_level(logging.DEBUG, "cudalink.pch")
    write_heavy()
    yield
    end_workers()
    store.PchStore(store.default_folder()).clear()


@pytest.fixture
def miss(tmp_path, caplog):
    """Compile on a miss, check the outcome against a plain compile, and say what was done about a PCH."""

    def run(source=OPENING + BODY, **options):
        options.setdefault("define_macro", {"GAIN": 2})
        caplog.clear()
        cache = FileStreamProgramCache(tempfile.mkdtemp(dir=tmp_path.parent))
        assert outcome_of(source, cache, **options) == outcome_of(source, False, **options)
        wait_for_background()
        return " ".join(record.getMessage() for record in caplog.records if record.name == "cudalink.pch")

    return run


def warm(miss, *arguments, **options):
    assert "includes are new" in miss(*arguments, **options)
    assert "made a PCH" in miss(*arguments, **options)


@needs_fixed_addresses
class TestOnDisk:
    @pytest.mark.filterwarnings("ignore:.*under nvcc")
    def test_the_remarks_know_the_macros_and_the_conditions_inside_it(self, miss):
        write_heavy("#define VALUE 1\n#define INT_MAX 7\n#ifdef __GNUC__\n#endif\n")
        source = f"{OPENING}{BODY}#if INT_MAX\n#endif\n"
        warm(miss, source)
        assert "made a PCH" not in miss(source)
        assert re.findall(r"does not define (\w+)", outcome_of(source, False, define_macro="GAIN")[1]) == ["__GNUC__"]

    @needs_cub
    def test_another_process_reuses_it_for_variants_of_a_cub_kernel(self):
        source = """#include <cub/block/block_reduce.cuh>
            #define ITEMS 4
            template <int N> __global__ void sum(int *x) {
                using Reduce = cub::BlockReduce<int, WIDTH>;
                __shared__ typename Reduce::TempStorage storage;
                x[0] = Reduce(storage).Sum(x[threadIdx.x] * ITEMS + N);
            }"""
        script = """
            import logging
            logging.basicConfig(filename="log", filemode="w")
            logging.getLogger("cudalink.pch").setLevel("DEBUG")
            variant = program(sys.argv[1], define_macro=["WIDTH=" + sys.argv[2]], name=sys.argv[2], frandom_seed="1")
            print(variant.compile("cubin", ["sum<1>"]).code.hex())
        """
        for width, says in ((32, "includes are new"), (64, "made a PCH"), (96, "reused a PCH")):
            edited = source.replace("ITEMS 4", f"ITEMS {width}")
            code = python(script, edited, width, CUDALINK_CACHE_DIR="cache")
            assert says in pathlib.Path("log").read_text()
        plain = build(edited, names=["sum<1>"], define_macro=["WIDTH=96"], name="96", frandom_seed="1")
        assert code == plain.code.hex()
        assert len(pch_files()) == 1

    @pytest.mark.parametrize(
        "options",
        [
            {"lineinfo": True},
            {"lineinfo": True, "name": "k.cu"},
            {"target": "ltoir"},
            {"target": "ptx"},
            {"relocatable_device_code": True},
            {"headers": {"extra.h": "#define EXTRA 1"}, "pre_include": "extra.h"},
        ],
        ids=str,
    )
    def test_every_kind_of_output(self, miss, options):
        if NVRTC <= (13, 0) and "lineinfo" in options:
            pytest.skip("up to CUDA 13.0, two plain compiles can give other line information")
        warm(miss, **options)
        assert "reused" in miss(OPENING + "\n\n" + BODY, **options)

    @pytest.mark.parametrize("fault", ["nonsense;", "static_assert(GAIN == 0);"])
    def test_a_failure_is_judged_by_a_plain_compile(self, miss, fault):
        warm(miss)
        assert "failed with the PCH" in miss(f"{OPENING}{BODY}\n__global__ void other() {{\n{fault}\n}}")
        assert "reused" in miss()

    @pytest.mark.parametrize("fault", ["int unused;", "check<GAIN>();"])
    def test_warnings_keep_their_lines(self, miss, fault):
        write_heavy("#define VALUE 1\ntemplate <int N> __device__ void check() { int idle; }\n")
        warm(miss)
        assert "reused" in miss(f"{OPENING}{BODY}\n__global__ void other() {{\n{fault}\n}}")

    @pytest.mark.parametrize("text", ["#warning careful\n", "__device__ void noisy() { int unused; }\n"])
    def test_headers_that_warn_are_not_kept(self, miss, text):
        write_heavy(f"#define VALUE 1\n{text}")
        miss()
        assert "its headers give warnings" in miss()
        assert pch_files() == []

    def test_edits_and_shadowing_are_seen_also_by_the_cached_result(self, miss, tmp_path):
        for folder in ("a", "b"):
            os.mkdir(folder)
        write_heavy("#include <value.h>\n")
        pathlib.Path("b/value.h").write_text("#define VALUE 1")
        warm(miss, include_path=["a", "b"])
        options = {"include_path": ["a", "b"], "define_macro": {"GAIN": 2}}
        cache = FileStreamProgramCache("cache")
        for path, value in (("b/value.h", 2), ("a/value.h", 3)):
            build(OPENING + BODY, cache=cache, **options)
            pathlib.Path(path).write_text(f"#define VALUE {value}")
            assert outcome_of(OPENING + BODY, cache, **options) == outcome_of(OPENING + BODY, False, **options)
            assert "reused" in miss(**options)
        assert len(pch_files()) == 1

    def test_a_small_header_after_the_heavy_one_may_be_edited(self, miss):
        pathlib.Path("mine.h").write_text(BODY)
        warm(miss, f'{OPENING}#include "mine.h"\n')
        pathlib.Path("mine.h").write_text(BODY.replace(" + ", " * "))
        assert "reused" in miss(f'{OPENING}#include "mine.h"\n')

    @pytest.mark.parametrize(
        "header",
        [
            "constexpr int VALUE = GAIN;",
            "#if GAIN == 2\n#define VALUE 1\n#else\n#define VALUE 50\n#endif",
            "#define GLUE(a, b) a##b\nconstexpr int VALUE = GLUE(GA, IN);",
            "#define G(a, b) a##b\n#define Q(x) #x\n#define S(x) Q(x)\nconstexpr int VALUE = S(G(GA, IN))[0];",
            "#define HAS(x) defined(GA##x)\n#if HAS(IN)\n#define VALUE 1\n#else\n#define VALUE 50\n#endif",
            "constexpr int VALUE = 1 + GA\\\nIN;",
            '#define NEXT "next.h"\n#include NEXT',
        ],
    )
    def test_a_macro_that_a_header_can_see_is_never_shared(self, miss, header):
        pathlib.Path("next.h").write_text("#ifdef GAIN\n#define VALUE 1\n#else\n#define VALUE 50\n#endif")
        write_heavy(f"{header}\n")
        warm(miss)
        assert "reused" in miss()
        assert "reused" not in miss(define_macro={"GAIN": 3})
        assert "reused" not in miss(OPENING + BODY.replace("GAIN", "0"), define_macro={})

    def test_hidden_macros_of_any_form_and_new_names_share_one_file(self, miss):
        warm(miss)
        for macros in (["GAIN"], ["GAIN=(1, 2)"], ['GAIN=sizeof("a b")']):
            assert "reused" in miss(define_macro=macros)
        assert "made" in miss(define_macro=["GAIN=STEP(1)", "STEP(x)=x + 1"])
        assert "reused" in miss(define_macro=["GAIN=7"])
        assert "reused" in miss(f"{OPENING}#define TWICE (2 * GAIN)\n#if GAIN\n#endif\n{BODY}")
        assert len(pch_files()) == 1
        assert "defined again" in miss(f"{OPENING}#define GAIN 9\n{BODY}")

    def test_a_fallback_for_the_includes_does_not_swallow_tile_code(self, miss):
        write_heavy("int one() { return 1; }\n#define VALUE one()\n")
        pathlib.Path("tile.h").write_text("__tile_global__ void tiled() {}\n")
        warm(miss)
        assert "reused" not in miss(f'{OPENING}{BODY}#include "tile.h"\n')

    def test_a_macro_that_a_visible_one_asks_about_is_visible(self, miss):
        write_heavy("#if ASK\n#define VALUE 1\n#else\n#define VALUE 50\n#endif\n")
        warm(miss, define_macro=["ASK=defined(FAST)", "FAST", "GAIN"])
        assert "reused" not in miss(define_macro=["ASK=defined(FAST)", "GAIN"])

    def test_includes_that_end_inside_a_declaration(self, miss):
        pathlib.Path("heavy.h").write_text(f"{BULK}template <int N>\n")
        for _ in range(3):
            assert "reused" not in miss(f"{OPENING}__global__ void k() {{}}\ntemplate __global__ void k<1>();")

    def test_ndebug_reaches_nvrtcs_own_header(self, miss):
        source = OPENING + "__global__ void k(int *p) { assert(*p); }"
        warm(miss, source, define_macro=["NDEBUG"])
        assert "reused" not in miss(source, define_macro=[])

    @pytest.mark.parametrize(
        "options", [{}, {"target": "ltoir"}, {"debug": True}, {"lineinfo": True}, {"relocatable_device_code": True}]
    )
    def test_a_pch_with_the_users_definitions_serves_every_name(self, miss, options):
        write_heavy("namespace { __device__ int hidden; }\n#define VALUE hidden++ + printf(__FILE__)\n")
        assert "includes are new" in miss(name="one.cu", **options)
        assert "made a PCH" in miss(name="two.cu", **options)
        assert "reused" in miss(name="a longer name, é.cu", **options)
        assert len(pch_files()) == 1

    @pytest.mark.parametrize(
        "header",
        [
            "__device__ int first() { return 1; }\n"
            "namespace n { static __device__ int value() { static int calls; return calls++; } }\nusing n::value;",
            "__device__ int value() { return printf(__BASE_FILE__); }",
            "#define JOIN(a, b) a##b\n__device__ int value() { return printf(JOIN(__BAS, E_FILE__)); }",
            "#define JOIN(a, b) a##b\n__device__ int value() { return printf(JOIN(__B, ASE_FILE__)); }",
            "#define JOIN(a, b, c) a##b##c\n__device__ int value() { return printf(JOIN(__, BASE, _FILE__)); }",
            '#if __has_include("é one.cu")\n#define value() 1\n#else\n#define value() 2\n#endif',
            '#if __has_include("two.cu")\n#define value() 1\n#else\n#define value() 2\n#endif',
        ],
        ids=[
            "module ID",
            "__BASE_FILE__",
            "pasted",
            "pasted early",
            "pasted twice",
            "looks for the creator",
            "looks for the other",
        ],
    )
    def test_a_pch_that_depends_on_a_name_does_not_serve_another(self, miss, header):
        write_heavy(f"{header}\n#define VALUE value()\n")
        warm(miss, name="é one.cu")
        assert "reused" in miss(name="é one.cu")
        assert "reused" not in miss(name="two.cu")

    def test_the_fallbacks_that_the_headers_need_are_remembered(self, miss, mocker):
        write_heavy("#include <stdint.h>\nint32_t one() { return 1; }\n#define VALUE one()\n")
        warm(miss)
        runs = mocker.spy(Worker, "run")
        assert "reused" in miss()
        assert runs.call_count == 1
        miss(f"{OPENING}{BODY}int main() {{}}")
        miss(device_as_default_execution_space=False)

    def test_a_pch_is_not_used_if_its_remembered_failures_lead_to_another_job(self, miss):
        write_heavy("int one() { return 1; }\n#define VALUE one()\n")
        warm(miss)
        record = pch_files()[0].with_suffix(".json")
        record.write_text(json.dumps(json.loads(record.read_text()) | {"made_for": "another job"}))
        assert "made a PCH" in miss()
        assert "reused" in miss()

    def test_a_fallback_that_only_the_body_needs_is_not_passed_on(self, miss):
        with_helper = f"{OPENING}int helper() {{ return 1; }}\n{BODY}"
        for _ in range(3):
            miss(with_helper)
        assert "reused" in miss(with_helper)
        assert "reused" in miss()
        assert len(pch_files()) == 2

    @pytest.mark.parametrize("damage", ["flip", "truncate", "remove", "record"])
    def test_damage_is_noticed(self, miss, damage):
        warm(miss)
        (path,) = pch_files()
        before = path.stat()
        if damage == "flip":
            path.write_bytes(path.read_bytes().replace(b"counter", b"cuonter"))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        elif damage == "truncate":
            os.truncate(path, before.st_size // 2)
        elif damage == "remove":
            path.unlink()
        else:
            path.with_suffix(".json").write_text("[1")
        assert "reused" not in miss()
        assert "reused" in miss()

    def test_a_pch_for_other_addresses_is_passed_over(self, miss, monkeypatch):
        warm(miss)
        end_workers()
        monkeypatch.setattr(pch_worker, "call_with_fixed_addresses", lambda start: start())
        assert "made a PCH" in miss()
        assert "reused" in miss()

    def test_a_pch_that_nvrtc_does_not_take_is_dropped(self, miss, monkeypatch):
        monkeypatch.setattr(BareWorker, "address_space_id", lambda worker: "0" * 12)
        warm(miss)
        end_workers()
        monkeypatch.setattr(pch_worker, "call_with_fixed_addresses", lambda start: start())
        assert "NVRTC did not take it" in miss()
        assert pch_files() == []

    @pytest.mark.parametrize("options", [{"disable_warnings": True}, {"target": "ltoir"}], ids=str)
    @pytest.mark.parametrize(
        ("ending", "body"),
        [
            ("#pragma pack(push, 1)", "struct S { char c; int i; }; __global__ void k(int *p) { *p = sizeof(S); }"),
            ("#pragma nv_abi preserve_n_data(8)", "__device__ int f(int); __global__ void k(int *p) { *p = f(*p); }"),
            ('#define EXTERN_C extern "C"\nEXTERN_C', "__global__ void k() {}"),
            ("constexpr int lacks_its_semicolon = 1", "__global__ void k() {}"),
            ("__device__ unsigned", "char c = 200; __global__ void k(int *p) { *p = c; }"),
            ('#define template\n#define struct\nextern "C"', "__global__ void k() {}"),
        ],
    )
    def test_what_a_header_leaves_open_reaches_the_next_declaration(self, miss, ending, body, options):
        pathlib.Path("heavy.h").write_text(f"{BULK}{ending}\n")
        messages = [miss(OPENING + body, relocatable_device_code=True, **options) for _ in range(3)]
        assert ("reused" in messages[-1]) == ("pack" in ending)

    @pytest.mark.parametrize(
        "options", [{"target": "ltoir"}, {"target": "ptx", "debug": True, "name": "k.cu"}], ids=str
    )
    def test_local_types_keep_their_numbered_names(self, miss, options):
        source = OPENING + "__global__ void k(int *p) { struct Local { int x; } l[2] = {}; *p = l[*p].x; }"
        warm(miss, source, std="c++03", **options)

    @needs_cub
    @on_one_toolchain
    def test_a_bundle_does_not_show_whether_it_came_through_one(self, miss):
        source = f'#include <cub/block/block_reduce.cuh>\n#include "mine.h"\n{KERNEL}'
        pathlib.Path("mine.h").write_text("#if __has_include(<absent.h>)\n#endif\n")
        warm(miss, source)
        for name, cache in (("plain", False), ("through", "cache")):
            with record_bundle(name):
                build(source, cache=cache, define_macro={"GAIN": 2})
        assert pathlib.Path("plain").read_bytes() == pathlib.Path("through").read_bytes()

    def test_a_header_that_repeats_a_definition_sees_the_macro(self, miss):
        write_heavy("#define VALUE 1\n#define GAIN 2\n")
        warm(miss)
        assert "reused" not in miss(define_macro={"GAIN": 3})

    def test_a_macro_that_nvrtcs_own_header_defines_is_not_hidden(self, miss):
        source = OPENING + "__global__ void k(int *p) { *p = cudaStreamNonBlocking; }"
        warm(miss, source, define_macro=["cudaStreamNonBlocking=0x01"])
        assert "reused" not in miss(source, define_macro=["cudaStreamNonBlocking=7"])

    def test_a_name_that_a_header_uses_can_be_hidden_only_with_its_brackets(self, miss):
        write_heavy("#define TEXT(x) #x\n#define SPELL(x) TEXT(x)\nconstexpr int VALUE = sizeof(SPELL(STEP));\n")
        warm(miss, define_macro=["GAIN=1", "STEP(x)=x"])
        assert "reused" not in miss(define_macro=["GAIN=1", "STEP=OTHER"])

    @pytest.mark.parametrize("macros", [["GAIN=2/**/+1"], ["GAIN=2//"], ["GAIN=1", "GAIN=1"]])
    def test_a_definition_that_cannot_be_moved_into_the_text_is_not(self, miss, macros):
        warm(miss)
        assert "reused" not in miss(define_macro=macros)

    def test_with_no_report_of_references_no_macro_is_hidden(self, miss, monkeypatch):
        compile_job = BareWorker.compile
        monkeypatch.setattr(
            BareWorker,
            "compile",
            lambda worker, job, flags=(): compile_job(worker, job, [flag for flag in flags if "xref" not in flag]),
        )
        write_heavy("constexpr int VALUE = GAIN;\n")
        warm(miss)
        assert "reused" not in miss(define_macro={"GAIN": 3})

    def test_headers_that_use_the_date_get_no_pch(self, miss):
        write_heavy("#define VALUE sizeof(__DATE__)\n")
        miss()
        assert "without a PCH" in miss()
        assert pch_files() == []

    def test_headers_with_a_macro_that_probes_beside_its_user_get_no_pch(self, miss):
        write_heavy('#define VALUE 1\n#define HAS_TUNING __has_include("tuning.h")\n')
        miss()
        assert "looks for a header beside" in miss()

    def test_heavy_includes_that_are_added_later_get_a_longer_one(self, miss):
        warm(miss)
        pathlib.Path("more.h").write_text(BULK)
        longer = f'{OPENING}#include "more.h"\n{BODY}'
        assert "includes are new" in miss(longer)
        assert "made a PCH" in miss(longer)

    def test_a_lost_worker_costs_only_the_pch(self, miss, monkeypatch):
        warm(miss)
        monkeypatch.setattr(BareWorker, "run", mock.Mock(side_effect=WorkerLost.because("it crashed")))
        assert "the worker was lost" in miss()

    @needs_cub
    @pytest.mark.parametrize("header", ["algorithm", "complex"])
    @on_one_toolchain
    def test_a_standard_header_is_weighed_by_what_it_reads(self, miss, header):
        warm(miss, f"#include <{header}>\n{KERNEL}")

    @needs(os.environ.get("CUTLASS_INCLUDE"), "CUTLASS")
    def test_cute_from_its_wheel_is_weighed_by_what_it_reads(self, miss, monkeypatch):
        monkeypatch.syspath_prepend(os.environ["CUTLASS_INCLUDE"].partition("cutlass_library")[0])
        warm(miss, f"#include <cute/layout.hpp>\n{KERNEL}")

    def test_addresses_are_fixed_in_the_worker_alone(self, miss):
        warm(miss)
        (worker,) = [pid for pid in workers_of(os.getpid()) if "pch" in read_process(pid, "cmdline")]
        assert int(read_process(worker, "personality"), 16) & 0x40000
        assert not int(read_process("thread-self", "personality"), 16) & 0x40000

    def test_the_files_are_private_and_a_folder_that_is_not_is_left_alone(self, miss):
        warm(miss)
        (path,) = pch_files()
        assert (stat.S_IMODE(path.stat().st_mode), stat.S_IMODE(path.parent.stat().st_mode)) == (0o600, 0o700)
        path.parent.chmod(0o777)
        assert "open to other users" in miss()

    def test_the_cap_drops_the_least_recently_used(self, miss, monkeypatch):
        warm(miss)
        (first,) = pch_files()
        monkeypatch.setenv("CUDALINK_PCH_MAX_BYTES", str(first.stat().st_size * 5 // 2))
        warm(miss, std="c++20")
        assert "reused" in miss()
        warm(miss, ftz=True)
        assert len(pch_files()) == 2
        assert first in pch_files()
        monkeypatch.setenv("CUDALINK_PCH_MAX_BYTES", "1000")
        miss(fma=False)
        assert "over the cap" in miss(fma=False)

    def test_pch_files_that_are_never_used_are_made_less_and_less_often(self, miss):
        messages = []
        for value in range(8):
            write_heavy(f"#define VALUE {value}\n")
            messages.append("made a PCH" in miss())
        assert messages == [False, True, True, False, True, False, False, False]

    def test_the_cache_commands_cover_them(self, miss, capsys):
        warm(miss)
        main(["cache", "info", "--json"])
        about = json.loads(capsys.readouterr().out)["pch"]
        assert (about["files"], about["bytes"]) == (1, pch_files()[0].stat().st_size)
        main(["cache", "clear"])
        assert os.listdir(store.default_folder()) == []

    def test_a_batch_makes_it_once_for_all_its_workers(self, caplog):
        variants = [program(OPENING + BODY, define_macro={"GAIN": gain}) for gain in range(12)]
        assert compile_many(variants, "cubin", max_workers=2) == [variant.compile("cubin") for variant in variants]
        assert caplog.text.count("made a PCH") == 1
        assert caplog.text.count("reused a PCH") >= 6
        assert pch_files() == []


@needs_fixed_addresses
class TestInTheBackground:
    """The compile that has to make the PCH gets its result from a plain compile, and does not wait for the PCH."""

    @pytest.fixture(autouse=True)
    def limits(self, tmp_path, monkeypatch):
        """Pretend to have four idle cores, and return the empty folder of the container's limits and the load."""
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(4))
        monkeypatch.setattr(process, "_MEMORY_FOR_TWO_COMPILES", 1 << 20)
        monkeypatch.setattr(process, "_CGROUP", str(tmp_path / "cgroup"))
        monkeypatch.setattr(os, "cpu_count", lambda: 4)
        monkeypatch.setattr(process, "_LOAD_FILE", str(tmp_path / "cgroup/loadavg"))
        return tmp_path / "cgroup"

    @pytest.fixture
    def resume(self, monkeypatch):
        """Stop the making of a PCH just after NVRTC has written it, until the returned event is set."""
        event, compile_prefix = threading.Event(), session._compile_prefix

        def compile_and_wait(*arguments):
            compiled = compile_prefix(*arguments)
            assert event.wait(60)
            return compiled

        monkeypatch.setattr(session, "_compile_prefix", compile_and_wait)
        yield event
        event.set()

    def test_the_result_comes_first_and_the_next_compile_waits_for_the_pch(self, miss, resume):
        miss()
        options = {"define_macro": {"GAIN": 2}}
        assert build(OPENING + BODY, cache="cache", **options) == build(OPENING + BODY, **options)
        assert pch_files() == []
        threading.Timer(0.5, resume.set).start()
        assert "reused a PCH" in miss()

    def test_a_script_that_exits_at_once_leaves_the_pch_and_nothing_else(self, miss, tmp_path):
        """Like Python 3.12.0, this script starts no thread once its main thread has ended."""
        script = """
            import threading
            from unittest import mock
            from cudalink.pch import session
            from cudalink.toolchain import process
            process.can_run_two_compiles = process.has_idle_core = lambda: True
            compile_prefix = session._compile_prefix
            def compile_after_exit(*arguments):
                threading.main_thread().join()
                threading.Thread.start = mock.Mock(side_effect=RuntimeError)
                return compile_prefix(*arguments)
            session._compile_prefix = compile_after_exit
            program(sys.argv[1], define_macro={"GAIN": 2}).compile("cubin", cache="cache")
        """
        miss()
        (folder := tmp_path / "tmp").mkdir()
        python(script, OPENING + BODY, TMPDIR=folder)
        assert os.listdir(folder) == []
        assert "reused a PCH" in miss()
        assert {path.suffix for path in pathlib.Path(store.default_folder()).iterdir()} == {".seen", ".pch", ".json"}

    @pytest.mark.parametrize(("ending", "runs"), [("compile_it(); os._exit(0)", 2), ("atexit.register(compile_it)", 1)])
    def test_processes_that_wait_for_no_thread_still_get_a_pch(self, miss, ending, runs):
        """The workers of a multiprocessing pool end with os._exit, or are killed."""
        script = """
            import atexit, os, threading, time
            from cudalink.pch import session
            from cudalink.toolchain import process
            process.can_run_two_compiles = process.has_idle_core = lambda: True
            compile_prefix, has_started = session._compile_prefix, threading.Event()
            def compile_unless_in_background(*arguments):
                has_started.set()
                if threading.current_thread() is not threading.main_thread():
                    time.sleep(60)
                return compile_prefix(*arguments)
            session._compile_prefix = compile_unless_in_background
            def compile_it():
                program(sys.argv[1], define_macro={"GAIN": 2}).compile("cubin", cache=sys.argv[2])
                assert has_started.wait(60)
            exec(sys.argv[3])
        """
        miss()
        for run in range(runs):
            python(script, OPENING + BODY, f"cache-{run}", ending)
        assert len(pch_files()) == 1

    def test_includes_that_get_no_pch_never_make_a_compile_wait(self, miss, mocker):
        mocker.patch.object(session, "_create_pch", side_effect=PchUnusable("its headers give warnings"))
        miss()
        in_background = mocker.spy(automatic._BackgroundChoice, "_make")
        for _ in range(2):
            assert "give warnings" in miss()
        assert in_background.call_count == 2

    def test_headers_that_were_hashed_in_another_directory_give_no_pch(self, miss, monkeypatch, caplog, tmp_path):
        """The caller goes to another directory and comes back, just while the thread reads the headers."""
        miss()
        os.mkdir("other")
        write_heavy("#define VALUE 50\n", "other/heavy.h")
        has_returned, read_headers = threading.Event(), session.HeaderTrace._read_headers

        def read_elsewhere(*arguments):
            if threading.current_thread().name == "cudalink-pch":
                assert has_returned.wait(60)
                os.chdir("other")
            read_headers(*arguments)
            os.chdir(tmp_path)

        monkeypatch.setattr(session.HeaderTrace, "_read_headers", read_elsewhere)
        build(OPENING + BODY, cache="cache", define_macro={"GAIN": 2})
        has_returned.set()
        wait_for_background()
        assert "not those that the plain compile read" in caplog.text
        assert pch_files() == []

    def test_an_error_in_the_body_is_compiled_once_and_still_leaves_a_pch(self, miss, mocker):
        miss()
        compiles = mocker.spy(automatic.nvrtc, "compile_job")
        with pytest.raises(CUDAError, match="nonsense"):
            build(f"{OPENING}__global__ void k() {{ nonsense; }}", cache="cache", define_macro={"GAIN": 2})
        assert (compiles.call_count, len(pch_files())) == (1, 1)

    @pytest.fixture
    def stalled(self, monkeypatch):
        """Suspend the worker when it is asked to make a PCH. The returned event is set once that has happened."""
        event, compile_prefix = threading.Event(), session._compile_prefix

        def suspend_and_compile(job, cut, path, worker):
            worker.compile(session._with_main_text(job, b""))
            threading.Timer(0.2, lambda: (os.kill(worker._process.pid, signal.SIGSTOP), event.set())).start()
            worker.compile(session._with_main_text(job, SLOW.encode()))
            return compile_prefix(job, cut, path, worker)

        monkeypatch.setattr(session, "_compile_prefix", suspend_and_compile)
        return event

    def test_ctrl_c_stops_the_worker(self, miss, stalled, monkeypatch, caplog):
        def interrupt(*arguments):
            assert stalled.wait(60)
            raise KeyboardInterrupt

        miss()
        monkeypatch.setattr(automatic.here, "run", interrupt)
        with pytest.raises(KeyboardInterrupt):
            build(OPENING + BODY, cache="cache", define_macro={"GAIN": 2})
        assert "the worker was lost: it was ended by signal 9" in caplog.text
        assert {path.suffix for path in pathlib.Path(store.default_folder()).iterdir()} == {".seen", ".misses"}

    def test_a_worker_that_hangs_is_given_up(self, miss, stalled, monkeypatch):
        miss()
        monkeypatch.setattr(automatic, "_BACKGROUND_SECONDS", 2)
        assert "no answer in 2 seconds" in miss()
        assert {path.suffix for path in pathlib.Path(store.default_folder()).iterdir()} == {".seen", ".misses"}

    def test_a_compile_does_not_wait_for_the_pch_of_other_includes(self, miss, resume):
        other = f"#include <cuda_fp16.h>\n{OPENING}{BODY}"
        resume.set()
        warm(miss, other)
        miss()
        resume.clear()
        for source in (OPENING + BODY, other):
            build(source, cache="cache", define_macro={"GAIN": 2})
        resume.set()
        wait_for_background()
        assert len(pch_files()) == 2

    def test_the_lock_is_held_for_every_attempt(self, miss, monkeypatch):
        locks, compile_prefix = [], session._compile_prefix

        def count_locks_and_compile(*arguments):
            locks.append(len(list(pathlib.Path(store.default_folder()).glob("*.lock"))))
            return compile_prefix(*arguments)

        monkeypatch.setattr(session, "_compile_prefix", count_locks_and_compile)
        warm(miss, f"#include <cstdint>\n{OPENING}{BODY}")
        assert locks == [1, 1]

    @pytest.mark.parametrize(
        ("files", "is_in_background"),
        [
            ({"cpu.max": "max 100000", "memory.max": "max"}, True),
            ({"cpu.max": "200000 100000"}, True),
            ({"cpu.max": "150000 100000"}, False),
            ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, True),
            ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, False),
            ({"loadavg": "9.00 9.00 9.00 3/80 11206"}, True),
            ({"loadavg": "0.00 0.00 0.00 4/80 11206"}, False),
            ({"memory.max": "1000"}, False),
            ({"memory/memory.limit_in_bytes": "1000"}, False),
        ],
        ids=str,
    )
    def test_the_load_and_the_limits_of_a_container_are_respected(self, miss, limits, files, is_in_background):
        for name, text in files.items():
            (limits / name).parent.mkdir(parents=True, exist_ok=True)
            (limits / name).write_text(f"{text}\n")
        miss()
        assert miss().endswith("made a PCH in the background" if is_in_background else "made a PCH")

    def test_on_one_core_the_pch_is_made_first(self, miss, monkeypatch):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0})
        miss()
        assert miss().endswith("made a PCH")
        assert "reused a PCH" in miss()


def test_where_addresses_cannot_be_fixed_only_a_batch_uses_one(miss, monkeypatch, caplog, capsys):
    monkeypatch.setattr(pch_worker, "addresses_can_be_fixed", lambda: False)
    for _ in range(2):
        assert "refuses to fix the addresses" in miss()
    assert pch_files() == []
    main(["doctor"])
    assert re.search("PCH +off +this system refuses to fix the addresses", capsys.readouterr().out)
    variants = [program(OPENING + BODY, define_macro={"GAIN": gain}) for gain in range(4)]
    assert compile_many(variants, "cubin", max_workers=1) == [variant.compile("cubin") for variant in variants]
    assert caplog.text.count("reused a PCH") == 3


def test_a_late_variant_with_a_pch_is_killed(mocker):
    plain_compiles = mocker.spy(pool.Pool, "run")
    variants = [program(OPENING + text, define_macro={"GAIN": 1}) for text in (BODY, SLOW, KERNEL)]
    first, late, last = compile_each(variants, "cubin", max_workers=1, timeout=3)
    assert (first.error, last.error) == (None, None)
    assert isinstance(late.error, TimeoutError)
    assert plain_compiles.call_count == 0


@pytest.mark.posix
def test_a_killed_batch_leaves_no_pch(tmp_path):
    (folder := tmp_path / "tmp").mkdir()
    script = "compile_many([program(sys.argv[1] + text) for text in sys.argv[2:]], 'cubin', max_workers=1)"
    caller = start_python(script, OPENING, KERNEL, SLOW, SLOW + " ", TMPDIR=folder)
    wait_for(lambda: list(folder.glob("*/*.json")) and list(folder.glob("cudalink-headers-*")))
    time.sleep(0.3)
    caller.kill()
    caller.communicate()
    wait_for(lambda: not os.listdir(folder), seconds=5)


def test_light_includes_a_memory_cache_and_the_off_switch_start_no_worker(miss, monkeypatch, mocker):
    starts = mocker.spy(Worker, "__init__")
    for _ in range(3):
        miss(f"#include <cuda_fp16.h>\n#include <cuda_runtime.h>\n#include <cmath>\n#include <stdint.h>\n{KERNEL}")
        build(OPENING + KERNEL, cache=InMemoryProgramCache())
    monkeypatch.setenv("CUDALINK_PCH", "0")
    for _ in range(3):
        miss()
    assert starts.call_count == 0


def test_a_batch_of_light_sources_tries_once(caplog):
    pathlib.Path("heavy.h").write_text("#define VALUE 1\nstatic __device__ int counter;\n")
    variants = [program(OPENING + BODY, define_macro={"GAIN": gain}) for gain in range(6)]
    assert compile_many(variants, "cubin", max_workers=1) == [variant.compile("cubin") for variant in variants]
    assert [record.getMessage().rpartition(": ")[2] for record in caplog.records] == ["its includes are light"]


class TestAskedFor:
    def test_light_includes_get_one_at_the_first_compile(self, caplog):
        pathlib.Path("heavy.h").write_text("#define VALUE 1\nstatic __device__ int counter;\n")
        messages = []
        for gain in (1, 2):
            compiled, logs = program(OPENING + BODY, pch=True, define_macro={"GAIN": gain}), io.StringIO()
            assert compiled.compile("cubin", logs=logs) == build(OPENING + BODY, define_macro={"GAIN": gain})
            messages.append((compiled.pch_status, logs.getvalue().split()[1]))
        assert messages == [("created", "creating"), ("not_attempted", "using")]
        assert pch_files() == []

    def test_its_messages_can_be_turned_off(self):
        assert outcome_of(OPENING + KERNEL, None, pch=True, pch_messages=False) == outcome_of(OPENING + KERNEL, None)

    def test_its_folder_can_be_chosen(self):
        os.mkdir("mine")
        build(OPENING + KERNEL, pch=True, pch_dir="mine")
        assert list(pathlib.Path("mine").glob("*/*.pch"))
        with pytest.raises(InputError, match="A PCH cannot be written in 'absent'"):
            build(OPENING + KERNEL, pch=True, pch_dir="absent")

    def test_flags_that_write_files_are_not_given_to_a_worker(self):
        compiled = program(OPENING + KERNEL, pch=True, time="times.csv")
        compiled.compile("cubin")
        assert compiled.pch_status == "not_attempted"


class EditsAcrossProcesses(RuleBasedStateMachine):
    """The cache's own state machine, with a heavy header in front, and a new process for each check."""

    HEADERS = st.sampled_from([f"{folder}/{name}" for folder in ("src", "a", "b") for name in ("x.h", "opt.h")])
    CONTENTS = st.sampled_from([f"#undef VALUE\n#define VALUE {value}\n" for value in (1, 2, "GAIN")])

    def __init__(self):
        super().__init__()
        self.root = pathlib.Path(tempfile.mkdtemp(dir="."))
        for folder in ("src", "a", "b"):
            (self.root / folder).mkdir()
        (self.root / "b/x.h").write_text("#define VALUE 4\n")
        write_heavy('#include "x.h"\n#if __has_include(<opt.h>)\n#include <opt.h>\n#endif\n', self.root / "src/heavy.h")
        self.gain = 0

    @rule(path=HEADERS, text=CONTENTS | st.none())
    def edit(self, path, text):
        if text is None:
            (self.root / path).unlink(missing_ok=True)
        else:
            (self.root / path).write_text(text)
            os.utime(self.root / path, (1e9, 1e9))
        self.check()

    @rule(gain=st.integers(0, 50))
    def vary(self, gain):
        self.gain = gain
        self.check()

    def check(self):
        options = {
            "name": f"{self.root}/src/main.cu",
            "include_path": [f"{self.root}/a", f"{self.root}/b"],
            "define_macro": {"GAIN": self.gain},
        }
        script = """
            import json, logging
            logging.basicConfig(filename="messages", level="DEBUG")
            try:
                print(program(sys.argv[1], **json.loads(sys.argv[2])).compile("cubin").code.hex())
            except CUDAError as error:
                print(error)
        """
        plain, _ = outcome_of(OPENING + BODY, False, **options)
        found = python(script, OPENING + BODY, json.dumps(options), CUDALINK_CACHE_DIR="cache")
        assert found == (plain.hex() if isinstance(plain, bytes) else plain)


@needs_fixed_addresses
@on_one_toolchain
def test_edits_at_random_across_processes():
    run_state_machine_as_test(EditsAcrossProcesses, settings=settings(max_examples=4, stateful_step_count=12))
    assert "reused a PCH" in pathlib.Path("messages").read_text()


class TestWholeFiles:
    def source(self, gain):
        write_heavy("#define VALUE 1\ninline void fail() { throw 1; }\n")
        opening = '#include <iostream>\n#ifdef UNSET\n#include "none.h"\n#endif\n#include "heavy.h"\n'
        return opening + BODY.replace("GAIN", str(gain)) + "int main() { std::cout << VALUE; }\n"

    @needs_fixed_addresses
    def test_edits_go_through_a_pch(self, miss):
        warm(miss, self.source(0), skip_host_code=True)
        assert "reused a PCH" in miss(self.source(1), skip_host_code=True)

    def test_after_a_failure_the_plain_compile_starts_with_the_first_attempt(self, mocker):
        """The later attempts answered the failures that came through the PCH."""
        loops = mocker.spy(running, "_run_attempts")
        with pytest.raises(CUDAError, match="nonsense"):
            build(self.source("nonsense"), skip_host_code=True, pch=True)
        with_pch, plain = (call.args[0] for call in loops.call_args_list)
        assert plain is with_pch

    def test_a_batch_shares_one(self, caplog):
        sources = [self.source(gain) for gain in range(6)]
        codes = compile_many([program(source, skip_host_code=True) for source in sources], "cubin", max_workers=1)
        assert "reused a PCH" in caplog.text
        assert codes[-1].code == build(sources[-1], skip_host_code=True).code


@pytest.mark.parametrize("offset", [-9, -4, 0])
def test_a_module_id_is_found_across_the_edge_of_a_chunk(offset):
    pathlib.Path("image").write_bytes(bytes(source_names._CHUNK_BYTES + offset) + b"00000000_")
    assert source_names._file_contains("image", b"00000000_")
