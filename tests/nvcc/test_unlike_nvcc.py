"""The warnings and errors for a source that NVRTC reads differently from nvcc."""

import io
import pathlib
import random
import re
import subprocess
import time

import pytest
from header_oracle import needs_oracle
from support import NVCC, NVRTC, build, needs, needs_cccl, plan_of, program

from cudalink import NVRTCError
from cudalink.backends import diagnostics
from cudalink.backends.compile_errors import SourceLines
from cudalink.cli import main
from cudalink.nvcc import remarks
from cudalink.utils import FileStreamProgramCache

pytestmark = [pytest.mark.posix, pytest.mark.filterwarnings("error::RuntimeWarning")]
KERNEL = "__global__ void k(float *p) { %s }\n"


def either(condition):
    return f"#if {condition}\n__global__ void taken() {{}}\n#else\n__global__ void other() {{}}\n#endif\n"


def takes_the_branch(source, **options):
    return b"taken" in build(source, "ptx", **options).code


def nvcc(source, *flags):
    pathlib.Path("oracle.cu").write_text(source)
    return subprocess.run([NVCC, "-arch=sm_80", "-std=c++17", *flags, "oracle.cu"], capture_output=True, text=True)


@pytest.mark.parametrize("header", ["stdint.h", "sys/types.h", "limits.h", "cmath", "endian.h"])
def test_any_standard_header_brings_the_macros_of_the_host_even_before_its_include(header):
    condition = "__BYTE_ORDER__ != __ORDER_BIG_ENDIAN__ && BYTE_ORDER != BIG_ENDIAN && __SIZEOF_POINTER__ == 8"
    assert takes_the_branch(f"{either(condition)}#include <{header}>")


def test_an_error_directive_about_the_hosts_macros_brings_them_in():
    pathlib.Path("check.h").write_text("#if __WORDSIZE != 64\n#error too small\n#endif\n")
    assert takes_the_branch(f'#include "check.h"\n{either("1")}')


def test_an_error_directive_about_gcc_is_explained():
    with pytest.raises(NVRTCError, match=r"\(1\): remark: unlike nvcc, NVRTC does not define __GNUC__"):
        build("#if !defined(__GNUC__) && __WORDSIZE\n#error\n#elif !defined(__GNUC__)\n#error unknown\n#endif")


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("__BYTE_ORDER__ == __ORDER_BIG_ENDIAN__", "__BYTE_ORDER__. Include <endian.h>"),
        ("INT_MAX > 32767", "INT_MAX. Include <climits>"),
        ("defined(__NVCC__)", "__NVCC__. If it needs nvcc's branch, test __CUDACC_RTC__"),
        ("__LONG_MAX__ > 2147483647", "__LONG_MAX__. Include <endian.h>"),
        ("defined(__GLIBCXX__)", "__GLIBCXX__"),
        ("__cpp_lib_is_invocable", "__cpp_lib_is_invocable"),
        ("!defined __GNUC__ || \\\n defined(__clang__)", "__GNUC__"),
        ("__CUDA_ARCH__ >= 700 && (__linux__)", "__linux__"),
    ],
)
def test_a_test_of_a_lacking_macro_warns_and_keeps_its_bytes(condition, message):
    source = f"// One.\n{either(condition)}"
    with pytest.warns(RuntimeWarning, match=rf"k.cu\(2\): NVRTC does not define {re.escape(message)}"):
        ours = build(source, "ptx", name="k.cu", warnings_as_errors=True)
    assert ours.code == build(source, "ptx", name="k.cu", fallbacks=False, disable_warnings=True).code


@pytest.mark.parametrize(
    "source",
    [
        either("defined(__NVCC__) || defined(__CUDACC__)"),
        either("defined(__GNUC__) && !defined(__CUDACC_RTC__)"),
        either("defined(__GNUC__) && defined(NEVER_DEFINED)"),
        f"#ifndef __CUDA_ARCH__\n{either('__GNUC__')}#endif",
        f"#ifdef __CUDACC__\n#elif __GNUC__\n#else\n{either('__GNUC__')}#endif",
        f"#if _MSC_VER\n{either('__GNUC__')}#endif",
        f"#ifdef _MSC_VER\n{either('__GNUC__')}#endif",
        either("defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__"),
        f"#include <stdio.h>\n{either('__LONG_MAX__ > 1')}",
        "#ifndef M_PI\n#define M_PI 3\n#endif",
        f"/*\n{either('__GNUC__')}*/",
        f"#include <limits.h>\n{either('INT_MAX > 1 && __WORDSIZE == 64')}",
        either("defined(_MSC_VER) && __has_cpp_attribute(no_unique_address)"),
        f"#ifdef _MSC_VER\n{either('__has_cpp_attribute(no_unique_address)')}#endif",
        f"#define WANTS(x) 1\n{either('WANTS(vector_size)')}",
        either("__has_cpp_attribute(gnu::cold)"),
        either("__has_cpp_attribute(gnu::no_unique_address)"),
        either("__has_cpp_attribute(gnu::packed) || __has_cpp_attribute(packed)"),
        "#ifdef _MSC_VER\n#define HAS(x) __has_cpp_attribute(x)\n#else\n#define HAS(x) 1\n#endif\n"
        + either("HAS(vector_size)"),
    ],
)
def test_a_test_that_cannot_go_another_way_is_silent(source):
    logs = io.StringIO()
    build(source, logs=logs)
    assert logs.getvalue() == ""


@pytest.mark.parametrize(
    "before",
    ["#define VERSION (__GNUC__ * 100)", "#define MAJOR __GNUC__\n#define VERSION MAJOR", "// #define __GNUC__ 4"],
)
def test_a_lacking_macro_is_seen_through_another_and_past_a_comment(before):
    with pytest.warns(RuntimeWarning, match="does not define __GNUC__"):
        build(f"{before}\n{either('VERSION >= 408' if 'VERSION' in before else '__GNUC__')}")


LAYOUT_ATTRIBUTES = ("packed", "__packed__", "aligned", "vector_size", "no_unique_address")
ATTRIBUTE_TESTS = [
    *(f"__has_attribute({name})" for name in LAYOUT_ATTRIBUTES),
    *(f"__has_cpp_attribute({name})" for name in (*LAYOUT_ATTRIBUTES, "gnu::packed", "__gnu__::__aligned__")),
]
# Each test has a header, with a variable that is there if the answer is yes.
ASKING_HEADERS = {
    f"{number}.h": f"#ifdef {test.partition('(')[0]}\n#if {test}\n__device__ int yes_{number}_;\n#endif\n#endif\n"
    for number, test in enumerate(ATTRIBUTE_TESTS)
}


def asking_for_each():
    for name, text in ASKING_HEADERS.items():
        pathlib.Path(name).write_text(text)
    return "".join(f'#include "{name}"\n' for name in ASKING_HEADERS) + KERNEL % ""


def denied_in(ptx):
    return {test for number, test in enumerate(ATTRIBUTE_TESTS) if f"yes_{number}_" not in ptx}


@pytest.mark.parametrize("dialect", [None, "c++14", "c++20"])
def test_just_the_layout_attributes_that_nvrtc_denies_give_a_warning(dialect):
    logs = io.StringIO()
    with pytest.warns(RuntimeWarning, match="NVRTC gives 0"):
        ptx = build(asking_for_each(), "ptx", std=dialect, logs=logs).code.decode()
    numbers = re.findall(r"(\d+)\.h\(2\): .*NVRTC gives 0", logs.getvalue())
    assert {ATTRIBUTE_TESTS[int(number)] for number in numbers} == denied_in(ptx)


@needs_oracle
def test_nvcc_denies_none_of_those_attributes():
    assert nvcc(asking_for_each(), "-ptx").returncode == 0
    assert denied_in(pathlib.Path("oracle.ptx").read_text()) == set()


@pytest.mark.parametrize(
    "asks",
    [
        either("OUTER(no_unique_address)"),
        either("HAS(no_unique_address /* C++20 */)"),
        either("SINCE(no_unique_address, 9, 0)"),
        f"#define HAS_IT HAS(no_unique_address)\n{either('HAS_IT')}",
    ],
)
def test_an_attribute_is_asked_for_through_the_macros_of_headers(asks):
    pathlib.Path("a.h").write_text('#include "z.h"\n#define OUTER(x) HAS(x)\n#define SINCE(x, a, b) OUTER(x)\n')
    pathlib.Path("z.h").write_text("#define HAS(x) __has_cpp_attribute(x)\n#define LOOP(x) HAS(x) LOOP(x)\n")
    with pytest.warns(RuntimeWarning, match=r"k.cu\(2\): NVRTC gives 0 for this test of no_unique_address.* C\+\+20"):
        build(f'#include "a.h"\n{asks}', name="k.cu")


def test_a_macro_that_the_options_define_is_not_lacking():
    assert takes_the_branch(either("defined(__linux__)"), define_macro="__linux__")


def test_the_users_headers_count_and_installed_ones_do_not():
    for folder in ("own", "site-packages"):
        pathlib.Path(folder).mkdir()
        pathlib.Path(folder, "lib.h").write_text(either("defined(__GNUC__)"))
    pathlib.Path("own/nvidias.h").write_text(f"// Copyright 2026 NVIDIA Corporation\n{either('defined(__GNUC__)')}")
    build("#include <lib.h>", include_path="site-packages")
    build("#include <nvidias.h>", include_path="own")
    with pytest.warns(RuntimeWarning, match=r"own/lib.h\(1\)"):
        build("#include <lib.h>", include_path="own")
    with pytest.warns(RuntimeWarning, match=r"lib.h\(1\)"):
        build("#include <lib.h>", headers={"lib.h": either("defined(__GNUC__)")})


def test_nothing_is_said_where_the_headers_cannot_be_listed():
    source = f"#include <limits.h>\n{either('INT_MAX > 1')}"
    assert takes_the_branch(source, extra_flags=["-Xcudafe=--error_limit=9"])


@needs(NVRTC >= (12, 8), "an NVRTC with PCH")
def test_nothing_is_said_of_the_macros_inside_a_named_pch():
    pathlib.Path("own.h").write_text('#pragma once\n#include "inner.h"\n')
    pathlib.Path("inner.h").write_text("#define INT_MAX 7\n")
    pathlib.Path("later.h").touch()
    source = f'#include "own.h"\n__device__ int first;\n#include "later.h"\n{either("INT_MAX > 1")}'
    assert takes_the_branch(source, create_pch="own.pch")
    assert takes_the_branch(source, use_pch="own.pch")


def test_the_line_is_the_users_in_a_build_for_a_debugger():
    with pytest.warns(RuntimeWarning, match=r"\(2\): NVRTC does not define"):
        build(f"#include <stdint.h>\n{either('__GNUC__')}", lineinfo=True)


@needs_cccl
def test_a_cache_hit_warns_too(tmp_path):
    cache = FileStreamProgramCache(tmp_path / "cache")
    for value in (1, 1):
        source = f"#include <tuple>\n#include <climits>\n{either(f'__GNUC__ > {value}')}{either('INT_MAX')}"
        with pytest.warns(RuntimeWarning, match=r"nvcc.\n\S+\(3\): NVRTC does not define __GNUC__[^\n]*$"):
            build(source.replace("taken", "first", 1).replace("other", "second", 1), cache=cache)


@needs_oracle
def test_nvcc_has_each_of_the_macros_and_nvrtc_has_none():
    names = sorted(name.decode() for name in remarks.macros_only_in_nvcc())
    source = "".join(f"#ifdef {name}\n__device__ int has_{name}_;\n#endif\n" for name in names)
    assert re.findall(r" has_(\w+)_;", nvcc(source, "-ptx", "-o", "-").stdout) == names
    assert b"has_" not in build(source, "ptx", disable_warnings=True).code


def random_condition(rng, depth):
    if depth == 0:
        return rng.choice(["defined(YES)", "defined NO", "NO", "YES", "0", "1", "YES > 1", "defined ( OPEN )", "F(NO)"])
    left, right = (random_condition(rng, rng.randrange(depth)) for _ in range(2))
    return rng.choice([f"!({left})", f"{left} && {right}", f"{left}||{right}", f"({left} ? {right} : 0)", f"!{left}"])


def test_a_condition_that_is_evaluated_with_certainty_agrees_with_the_preprocessor():
    known = {b"YES": remarks.Truth.TRUE, b"NO": remarks.Truth.FALSE}
    rng = random.Random(0)
    certain = {}
    for text in (random_condition(rng, 4) for _ in range(2000)):
        truth = remarks.evaluate_condition(text.encode(), lambda name: known.get(name, remarks.Truth.MAYBE))
        if truth != remarks.Truth.MAYBE:
            certain[text] = truth == remarks.Truth.TRUE
    assert len(certain) > 300
    source = "".join(f"#if {'!' * holds}({text})\n#error {text}\n#endif\n" for text, holds in certain.items())
    for macros in (["YES=0", "F(x)=1"], ["YES=2", "OPEN", "F(x)=x"]):
        build(source, define_macro=macros)


def test_the_time_is_linear_in_the_conditions():
    text = b"#if %s\n#endif\n" % (b"(" * 50_000 + b"__GNUC__" + b")" * 50_000) + b"#ifdef A\n#else\n" * 20_000
    start = time.process_time()
    assert [use.name for use in remarks.lacking_macros_tested_in(text, frozenset())] == ["__GNUC__"]
    assert time.process_time() - start < 5


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("struct E {};\nstruct S { [[no_unique_address]] E e; int a; };", r"\[\[no_unique_address\]\].*C\+\+20"),
        ("struct E {};\nstruct S { [[__no_unique_address__]] E e; int a; };", r"\[\[no_unique_address"),
        ("\ntypedef int Four __attribute__((__vector_size__(16)));", "vector_size"),
        ("\nstruct [[gnu::packed]] S { char a; int b; };", "this packed"),
        ("\ntypedef struct { char a; int b; } __attribute__((packed)) S;", "this packed"),
        ("#define TIGHT __attribute__((__packed__))\nstruct S { char a; int b; } TIGHT;", "this packed"),
        ("\nstruct S { char a; } __attribute__((aligned(16)));", "this aligned"),
        ("\nstruct S { char a; } __align__(16);", "this aligned"),
        ('#define POP _Pragma("pop_macro(\\"A\\")")\nPOP', "pop_macro"),
        ("\nstruct [[gnu::aligned(16)]] S { char a; };", "this aligned"),
        ('#pragma push_macro("A")\n#pragma pop_macro("A")', "pop_macro"),
    ],
)
def test_what_nvrtc_ignores_warns(source, message):
    with pytest.warns(RuntimeWarning, match=rf"k.cu\(2\): NVRTC ignores {message}"):
        build(source, name="k.cu", std="c++17")


@needs(NVRTC >= (12, 9), "an NVRTC that quotes the source")
@pytest.mark.parametrize("directive", ['#line 100 "generated.cu"', "#line 100"])
def test_a_line_directive_hides_nothing(directive):
    with pytest.warns(RuntimeWarning, match=r"\(100\): NVRTC ignores this packed"):
        build(f"#define TIGHT __attribute__((packed))\n{directive}\nstruct S {{ char a; int b; }} TIGHT;")
    with pytest.raises(NVRTCError, match=r"\(100\) seems to have a statement expression"):
        build(f"{directive}\n{KERNEL % '*p = ({ 1; });'}")


def test_the_next_warning_is_not_mistaken_for_a_quoted_line():
    source = '#pragma pop_macro("A")\n#pragma other\n'
    job = plan_of(program(source, name="k.cu")).job
    log = "k.cu(1): warning: unrecognized #pragma\nk.cu(2): warning: unrecognized #pragma\n"
    assert SourceLines(job, log).code_at(diagnostics.parse_log(log, "k.cu")[0]) == [b'#pragma pop_macro("A")']


@pytest.mark.parametrize("around", ["/*\n%s*/", "#ifdef _WIN32\n%s#endif", "#ifdef __CUDACC__\n#else\n%s#endif"])
def test_a_definition_that_cannot_be_reached_defines_nothing(around):
    shim = around % "#define __GNUC__ 4\n"
    with pytest.warns(RuntimeWarning, match="does not define __GNUC__"):
        build(f"{shim}\n{either('__GNUC__')}")


def test_only_an_error_directive_is_answered_with_the_hosts_macros():
    with pytest.raises(NVRTCError, match='"missing" is undefined'):
        build("#if __WORDSIZE != 64\n__device__ int x = missing;\n#endif")


def test_a_warning_is_not_mistaken_for_a_gnu_extension():
    with pytest.raises(NVRTCError) as failure:
        build(f"#warning __COUNTER__ is not used\n{KERNEL % 'missing();'}")
    assert "GNU extension" not in str(failure.value)


def test_an_attribute_is_seen_in_a_macro_of_the_options():
    with pytest.warns(RuntimeWarning, match="NVRTC ignores this packed"):
        build("struct S { char a; int b; } TIGHT;", define_macro="TIGHT=__attribute__((packed))")


LAUNCHES_A_TEMPLATE = "template <int> __global__ void t() {}\n__global__ void k() {}\nvoid run() { t<1><<<1, 1>>>(); }"


def test_a_header_below_isystem_is_quiet_about_all_but_what_is_unlike_nvcc(capsys):
    pathlib.Path("vendor").mkdir()
    pathlib.Path("vendor/v.h").write_text(f"{LAUNCHES_A_TEMPLATE}\n__global__ void idle() {{ int unused; }}")
    pathlib.Path("k.cu").write_text("#include <v.h>")
    assert main(["compile", "k.cu", "-cubin", "-arch=sm_80", "-isystem", "vendor", "-Werror"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "v.h(1): warning: unlike nvcc, any instance of the template t" in line


def test_ptx_that_the_assembler_refuses_can_be_had_for_a_virtual_architecture():
    source = f"__device__ int elsewhere();\n{KERNEL % '*p = elsewhere();'}"
    with pytest.raises(NVRTCError, match="For compute_80 it does not"):
        build(source, "ptx", arch="sm_80")
    assert b"elsewhere" in build(source, "ptx", arch="compute_80").code


def test_other_unknown_pragmas_and_attributes_stay_in_the_log():
    logs = io.StringIO()
    build("#pragma shiny\n[[shiny]] __device__ int x;\nstruct S {} __attribute__((unused));", logs=logs)
    assert logs.getvalue().count("warning #") == 3


def test_pow_of_a_float_and_an_int_warns_without_std_and_is_no_error():
    logs = io.StringIO()
    with pytest.warns(RuntimeWarning, match=r"k.cu\(2\): pow\(float, int\) returns a float. Write std::pow"):
        build("#include <math.h>\n" + KERNEL % "*p = pow(*p, 2);", name="k.cu", logs=logs, warnings_as_errors=True)
    assert len(logs.getvalue().splitlines()) == 1
    build("#include <cmath>\n" + KERNEL % "*p = std::pow(*p, 2) + pow(*p, 2.f) + pow(p[1] + 1., 2);")


def test_the_mark_on_pow_is_no_error_where_deprecations_are():
    assert build("#include <math.h>\n" + KERNEL % "*p = pow(*p, 2);", diag_error=1444).info.kernels


def test_the_command_line_warns_once(capsys):
    pathlib.Path("k.cu").write_text(f"\n{LAUNCHES_A_TEMPLATE}")
    assert main(["compile", "k.cu", "-Werror", "all-warnings", "-arch=sm_80", "-cubin"]) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("k.cu(2): warning: unlike nvcc, any instance of the template t")


@pytest.mark.parametrize(
    "body",
    [
        '__asm__ __volatile__("membar.gl;");',
        "__typeof__(*p) x = 1; x += 1; *p = x;",
        "*p = LOWEST;",
        "static_assert(__builtin_popcount(7) == 3); *p = __builtin_ctz(p[1]) + __builtin_inff();",
        "SWAP(p[0], p[1]);",
        "FENCE;",
    ],
)
def test_a_gnu_spelling_compiles_even_from_a_macro(body):
    macros = "#define LOWEST (-__FLT_MAX__)\n#define SWAP(a, b) { typeof(a) t = a; a = b; b = t; }\n"
    macros += '#define FENCE asm __volatile("membar.gl;")\n'
    assert build(macros + KERNEL % body).info.kernels
    with pytest.raises(NVRTCError):
        build(macros + KERNEL % body, fallbacks=False)


def test_the_gnu_spellings_leave_a_sources_own_names_alone():
    assert build("typedef unsigned long uint64_t;" + KERNEL % "*p = __builtin_popcountl((uint64_t)p);").info.kernels
    assert build("int typeof(int x) { return x; }" + KERNEL % "*p = typeof(1);").info.kernels


def test_a_nan_with_a_payload_is_refused():
    with pytest.raises(NVRTCError, match="payload"):
        build(KERNEL % '*p = __builtin_nanf("1");')


BEYOND_A_FALLBACK = {
    "*p = ({ int v = 2; v + 1; });": "a lambda",
    "*p = TWICE(3);": "a lambda",
    "*p = p[1] ?: 2;": r"x \? x : y",
    "float2 v = {.x = 1, .y = 2}; *p = v.x;": r"C\+\+20",
    "*p = []<class T>(T v) { return v; }(4);": "auto parameters",
    "switch ((int)*p) { case 1 ... 3: *p = 0; }": "each case",
    "struct S { int n; float rest[]; }; *p = ((S *)p)->rest[1];": "an array of 1",
    "struct S { int n; float rest[0]; }; *p = ((S *)p)->rest[1];": "an array of 1",
    "*p = ({\n int v = 2;\n v; });": "a lambda",
    "void *v = p; *(float *)(v + 4) = 1;": r"char \*",
    "__typeof__(int) v = 1; *p = v;": "the type itself",
    "*p = __COUNTER__;": "__LINE__",
    "*p = __FILE_NAME__[0];": "__FILE__",
    "*p = FIRST(1, 2);": "##__VA_ARGS__",
    "__label__ done; goto done; done: *p = 1;": "a plain label",
    "_Complex float z = 0; *p = sizeof z;": "std::complex",
    "int a$b = 1; *p = a$b;": "_",
    "*p = __builtin_powif(*p, 2);": "CUDA's function",
}
if NVRTC >= (13, 5):
    BEYOND_A_FALLBACK["\n#if __has_attribute(unused)\n#endif\n"] = "#ifdef"
MACROS = """#define LOCAL(x) ({ int v = x; v; })
#define TWICE(x) (2 * LOCAL(x))
#define FIRST(x, ...) (x __VA_OPT__(+ 0))
"""


@pytest.mark.parametrize("body", BEYOND_A_FALLBACK)
def test_an_extension_that_cannot_compile_says_what_to_write(body):
    with pytest.raises(NVRTCError, match=rf"nvcc takes as a GNU extension.* Write .*{BEYOND_A_FALLBACK[body]}"):
        build(MACROS + KERNEL % body, std="c++17")


@needs_oracle
def test_nvcc_takes_each_of_those_extensions():
    kernels = (KERNEL.replace(" k(", f" k{number}(") % body for number, body in enumerate(BEYOND_A_FALLBACK))
    done = nvcc(MACROS + "".join(kernels), "-ptx")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("body", ["*p = ;", "k({1, 2}, );", '*p = "({" + ;', "*p = q; // __COUNTER__"])
def test_a_plain_mistake_is_not_blamed_on_gnu(body):
    with pytest.raises(NVRTCError) as raised:
        build(KERNEL % body)
    assert "GNU" not in str(raised.value)
