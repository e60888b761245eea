"""Test the steps of skipping host code one by one: preprocessing, parsing, selection and rewriting.

A whole compile would hide many faults of these steps, because the next attempt corrects them.
"""

import re
import shutil
import subprocess
import sys

import pytest
from support import needs, needs_cccl
from whole_files import first_attempt, write

from cudalink.nvcc import host_compiler


def outline_of(text, **options):
    return first_attempt(text, **options).preparation.selection.outline


def squeezed(text):
    return re.sub(r"\s+", "", text if isinstance(text, str) else text.decode())


@needs(shutil.which("cpp"), "a C preprocessor")
@pytest.mark.parametrize(
    "text",
    [
        "#define F(a, ...) f(a __VA_OPT__(, (x)) __VA_ARGS__)\nF(1) F(1, 2, 3)",
        "#define F(a, rest...) f(a, ##rest)\nF(1) F(1, 2, 3)",
        "#define P(a, b) a##b\nP(, x) P(x, ) P(x y, z w) P(<, <)",
        '#define S(a) #a\nS(a+b) S(a + "\\n")',
        "#define F() 1\n#define G F\nF F() G() G",
        "#define A B\n#define B A\n#define F(x) x F\nA F(F)(1) F(A)",
        "#define A 1\nA\n#undef A\nA\n#ifdef A\nno\n#endif\n#define A 2\nA",
        "#if defined(__cplusplus) && !defined(UNSET)\nyes\n#else\nno\n#endif",
        "#ifndef A\n#define B\nonce\n#else\nno\n#endif",
        "GIVEN ONE\n#ifndef ONE\n#define ONE\nno\n#endif",
    ],
)
def test_macros_expand_as_the_preprocessor_expands_them(text):
    command = ["cpp", "-P", "-x", "c++", "-std=gnu++20", "-DGIVEN=7", "-DONE"]
    expected = subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout
    tokens = outline_of(text, std="c++20", define_macro=["GIVEN=7", "ONE"]).tokens
    assert squeezed(b"".join(tokens)) == squeezed(expected)
    assert re.findall(r'".*?[^\\]"', expected) == [token.decode() for token in tokens if token.startswith(b'"')]


@needs(shutil.which("g++") and sys.platform == "linux", "GCC")
def test_every_macro_of_gcc_is_defined_or_counts_as_unknown():
    listing = subprocess.run(
        ["g++", "-dM", "-E", "-x", "c++", "-"], input="", capture_output=True, text=True, check=True
    )
    names = re.findall(r"#define (\w+)", listing.stdout)
    certain = [name for name in names if not host_compiler.may_be_predefined(name, has_cpp20=False)]
    text = "".join(f'#ifndef {name}\n"{name}";\n#endif\n' for name in certain)
    assert len(certain) > 50
    assert outline_of(text).tokens == []


@pytest.mark.parametrize(
    ("text", "outline"),
    [
        ('extern "C" { int a; } namespace n::m { int b; } namespace x = n;', "VARIABLE a; VARIABLE b; ALIAS x"),
        ('_Pragma("x") int a; LIBRARY(1) namespace n { int b; }', "UNKNOWN; VARIABLE a; UNKNOWN; VARIABLE b"),
        ("extern template void f<int>(int); LIBRARY template <class T> T v;", "FUNCTION f; UNKNOWN; VARIABLE v"),
        ("void BOUNDS(1) f(int); void g(int) NOTHROW; static DEFINE(x);", "FUNCTION f; FUNCTION g; UNKNOWN"),
        ("int (*f(int))[2] { return 0; } int a;", "FUNCTION f; VARIABLE a"),
        ("static_assert(true); using namespace n; using n::a, n::b;", "ASSERTION; USING; ALIAS a b"),
        ("typedef int (*F)(int), G; typedef int A; int (*p)(int); int (&r)[2] = q;", "ALIAS F G; ALIAS A; "
         "VARIABLE p; VARIABLE r"),
        ("typedef void (*H)(Arg); T (p)[2]; const int a(N), b(M); unsigned int;", "ALIAS H; VARIABLE T; "
         "VARIABLE a b; UNKNOWN"),
        ("struct A; struct A a; struct B final : C<D>, E {}; enum class F { G = 1 };", "TYPE A; VARIABLE a; TYPE B; "
         "TYPE F G"),
        ("struct A { public: ~A(); int operator()(int); operator bool; int n }; A::~A() {} int b;",
         "TYPE A; FUNCTION A; FUNCTION operator; UNKNOWN; UNKNOWN; FUNCTION A; VARIABLE b"),
        ("void f() try {} catch (...) {} A::A() : a{1}, b{2} {} void g() {} -x;", "FUNCTION f; FUNCTION A; "
         "FUNCTION g; VARIABLE x"),
        ("template <class T> void f() requires requires { 1; } {} int a;", "FUNCTION f; VARIABLE a"),
        ("template <int N, bool B = N < 2> void f() {} bool a = b < c; int d, e = f > 1;", "FUNCTION f; VARIABLE a; "
         "VARIABLE d e"),
    ],
)  # fmt: skip
def test_the_declarations_and_their_names(text, outline):
    found = [" ".join([item.kind.name, *map(bytes.decode, item.names)]) for item in outline_of(text).all_declarations]
    assert "; ".join(found) == outline


KERNEL = "__global__ void k() { USES; }"


@pytest.mark.parametrize(
    ("uses", "text"),
    [
        ("0", "«int a; const int b = 1; struct C {}; typedef int D; void e() {}» using namespace n;"),
        ("a", "«int a;» struct { int b; } __device__ c;"),
        ("A", "struct A { «__host__» int f(int) «{ return 1; }»; }; «int A::g() { return 1; }»"),
        ("f", "template <class T> void f(T) «{ 1; }»; «template void f<int>(int);»"),
        ("A", "struct A { __device__ int f(const int); int f(long); }; int A::f(int n) { return n; "
         "} «int A::f(long) { 1; }»"),
        ("0", "«MY_MARK void f() { 1; }» CUB_DEVICE void g() { 1; }"),
        ("0", "#define B __global__ void b() { N; } void h() { 1; }\n«B»__global__ void b() { N; }"),
        ("0", "«#if __A\nint a;\n#elif 1\n»using namespace n;«\n#else\nint b;\n#endif»"),
        ("0", "#define G(x) __global__ void x() {}\nvoid f() { G(a) }"),
        ("0", "«template <class T> struct A {}; template <> struct A<int> {};» template <> struct B<int> {};"),
        ("0", "«#include <gtest/gtest.h>\nTEST(a, b) { 1; }» MINE(a) { 1; }"),
        ("a.std", "«#include <vector>\n»struct A { int vector; }; const A a = b.std::vector;"),
        ("A::n", "«#include <vector>\n»struct A { «std::vector<int> v; int m; int f();» static const int n = 1; };"),
        ("0", "«#include <algorithm>\n#include <random>\n#include <chrono>\n»#include <new>\n#include <cstdio>\n"),
        ("std::bitset", "«#include <random>\n»#include <bitset>\n"),
        ("bitset", "#include <bitset>\n«#include <bit>\n»using namespace std;"),
        ("0", "«#include <cuda.h>\n»#include <cstdio>\n"),
        ("CUtensorMap", "#include <cuda.h>\n"),
        ("0", "#include <cuda.h>\n#include <mma.h>\n"),
        ("bitset", "«#include <bitset>\n»"),
    ],
)  # fmt: skip
def test_what_is_removed(uses, text):
    """The text between « and » is removed. What follows » may be text that takes its place."""
    kernel = "\n" + KERNEL.replace("USES", uses)
    given = re.sub("[«»]", "", re.sub(r"(?<=«B»).*|(?<=}»);", "", text))
    assert squeezed(first_attempt(given + kernel).job.sources[0].data) == squeezed(
        re.sub("(?s)«.*?»", "", text) + kernel
    )


@pytest.mark.parametrize(
    ("uses", "implied"),
    [("std::array", ["array"]), ("std::make_tuple", ["tuple"]), ("std::is_same", ["type_traits"]),
     ("numeric_limits", ["limits"]), ("size", []), ("INT_MAX", ["climits"])],
)  # fmt: skip
def test_only_the_standard_headers_in_use_are_implied(uses, implied):
    job = first_attempt("using namespace std;" + KERNEL.replace("USES", uses)).job
    assert [re.split(r"[/\\]", path)[-1] for path in job.settings.texts("pre_include")[3:]] == implied


def test_no_fallback_is_used_unasked():
    text = "#include <cstdio>\nint f();" + KERNEL.replace("USES", "f")
    assert first_attempt(text, device_as_default_execution_space=False).job.settings.get("pre_include")
    job = first_attempt(text, fallbacks=False).job
    assert not job.settings.get("pre_include")
    assert job.settings.get("device_as_default_execution_space") is None


@needs_cccl
def test_only_the_users_headers_are_rewritten(tmp_path):
    write("inc/cutlass/a.h", "")
    write("toolkit/cuda_runtime.h", "")
    write("toolkit/b.h", "")
    write("guarded.h", "#ifndef GUARD\n#define GUARD\nint a;\n#endif")
    absolute = write(tmp_path / "far" / "c.h", "int c;")
    odd = write('in"c/d.h' if absolute.drive == "" else "inc/d.h", "int d;")
    names = ["<cutlass/a.h>", "<b.h>", "<cuda_fp16.h>", f"<{absolute}>", "<d.h>", '"guarded.h"', '"guarded.h"']
    job = first_attempt(
        "".join(f"#include {name}\n" for name in names), include_path=["inc", "toolkit", odd.parent]
    ).job
    assert [re.split(r"[/\\]", source.name)[-1] for source in job.sources[1:]] == ["c.h", "d.h", "guarded.h"]
    assert re.search(rb'#include (?:<in"c/d.h>|"inc.d.h")', job.sources[0].data)
