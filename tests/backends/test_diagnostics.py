"""What an error tells a front end: places, columns, chains of instantiations and symbols."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import CALLEE, CALLER, KERNEL, build, ir, link, needs_cccl, needs_link, needs_nvvm, ptx, rdc

from cudalink import CompileError, Diagnostic, LinkError, ObjectCode
from cudalink.backends.diagnostics import parse_log

TEMPLATES = """template <class T> __device__ int inner(T t) { return t.size; }
template <class T> __device__ int outer(T t) { return inner(t); }
"""
BAD_ASSEMBLY = '__global__ void k(float *x) { asm("bogus.f32 %0;" : "=f"(x[0])); }'


def diagnostics_of(*arguments, **options):
    with pytest.raises(CompileError) as caught:
        build(*arguments, **options)
    return pickle.loads(pickle.dumps(caught.value)).diagnostics


def places(diagnostics):
    return [(found.file, found.line) for found in diagnostics]


def link_error(*codes, **options):
    with pytest.raises(LinkError) as caught:
        link(*codes, **options)
    return pickle.loads(pickle.dumps(caught.value))


@settings(max_examples=15)
@given(st.text(" \t", max_size=4), st.text("a é中\t^\f\u2028", max_size=6), st.booleans())
def test_the_column_is_that_of_the_character(indent, comment, skip_host_code):
    line = f"{indent}/*{comment}*/ *out = missing;"
    (found,) = diagnostics_of(f"__global__ void k(int *out) {{\n{line}\n}}", skip_host_code=skip_host_code)
    assert (found.line, found.column) == (2, line.index("missing") + 1)


def test_the_end_of_the_source_is_not_a_file():
    assert places(diagnostics_of("__global__ void k() {"))[0] == (None, None)


def test_brief_diagnostics_have_no_column():
    assert diagnostics_of("__global__ void k() { missing; }", brief_diagnostics=True)[0].column is None


def test_the_notes_lead_to_the_users_line():
    source = f'{TEMPLATES}#line 40 "my model (at line 1).py"\n__global__ void k(int *out) {{ *out = outer(1); }}'
    (found,) = diagnostics_of(source, name="k.cu")
    assert places([found, *found.notes]) == [("k.cu", 1), ("k.cu", 2), ("my model (at line 1).py", 40)]
    assert [(note.severity, note.message) for note in found.notes] == [
        ("note", f'instantiation of "int {name}(T) [with T=int]"') for name in ("inner", "outer")
    ]


def test_a_name_expression_has_no_place():
    source = "template <class T> __global__ void k(T t) { t.size; }"
    (found,) = diagnostics_of(source, names=["k<int>"])
    assert places(found.notes) == [(None, None)]


@needs_cccl
def test_every_error_inside_a_library_leads_to_the_users_line():
    source = """#include <cuda/std/tuple>
#line 7 "model.py"
__global__ void k(int *out) { cuda::std::tuple<int> one; *out = cuda::std::get<3>(one); }"""
    errors = [found for found in diagnostics_of(source) if found.severity == "error" and found.file != "model.py"]
    assert errors
    assert {places(found.notes)[-1] for found in errors} == {("model.py", 7)}


def test_the_chain_as_nvrtc_12_0_prints_it():
    (found,) = parse_log("""k.cu(1): error: expression must have class type but it has type "int"
          detected during:
            instantiation of "int g(T) [with T=int]"
(3): here
            instantiation of "int f(T) [with T=int]"
my model.py(40): here

1 error detected in the compilation of "k.cu".
""")
    assert places(found.notes) == [("k.cu", 3), ("my model.py", 40)]


def test_a_status_is_not_a_file():
    assert parse_log("ERROR 9 in nvvmCompileProgram: error: symbol multiply defined!") == []


def test_the_new_attributes_do_not_change_equality():
    found = diagnostics_of("__global__ void k() { x = 1; }", name="k.cu")[0]
    assert found == Diagnostic("k.cu", 1, "error", 'identifier "x" is undefined')


def test_an_error_in_inline_assembly_has_no_false_line():
    found = diagnostics_of(BAD_ASSEMBLY, name="k.cu")
    assert "bogus" in found[0].message
    assert set(places(found)) == {(None, None)}


@needs_link
@pytest.mark.parametrize("target", ["ptx", "ltoir"])
def test_nor_has_it_when_the_link_finds_it(target):
    error = link_error(build(BAD_ASSEMBLY, target, name="k.cu", arch="compute_80"))
    assert set(places(error.diagnostics)) == {(None, None)}


@needs_link
def test_handwritten_ptx_keeps_its_line():
    error = link_error(ObjectCode.from_ptx(ptx().replace(b"ret", b"bogus"), name="k.ptx"))
    assert places(error.diagnostics)[0] == ("k.ptx", 6)


@needs_nvvm
class TestNvvm:
    def test_a_syntax_error_has_its_column(self):
        source = ir("store i32 5, i64* %out")
        (found,) = diagnostics_of(source, "ptx", "nvvm", name="k.ll")
        assert source.splitlines()[found.line - 1][found.column - 1 :] == "%out"

    def test_a_version_mismatch(self):
        (found,) = diagnostics_of(ir().replace("i32 2, i32 0", "i32 1, i32 0"), "ptx", "nvvm", name="k.ll")
        assert (found.file, found.line, found.severity) == ("k.ll", None, "error")
        assert "incompatible" in found.message

    def test_a_complaint_of_the_verifier(self):
        found = diagnostics_of(ir("%a = add i32 %b, 1\n%b = add i32 %a, 1"), "ptx", "nvvm")
        assert found == [Diagnostic(None, None, "error", "Instruction does not dominate all uses!")]


@needs_link
class TestSymbols:
    @pytest.mark.parametrize("target", ["cubin", "ptx", "ltoir"])
    def test_undefined(self, target):
        assert link_error(rdc(CALLER, target)).symbols == ("shift",)

    def test_all_that_are_undefined(self):
        source = "__device__ int f(); extern __device__ int v; __global__ void k(int *p) { *p = f() + v; }"
        assert sorted(link_error(rdc(source)).symbols) == ["_Z1fv", "v"]

    def test_all_that_are_defined_twice(self):
        both = f"{CALLEE} __device__ int v;"
        assert link_error(rdc(both), rdc(both + KERNEL)).symbols == ("shift", "v")

    def test_defined_twice_in_ltoir(self):
        error = link_error(rdc(CALLEE, "ltoir"), rdc(CALLEE + CALLER, "ltoir"))
        assert error.symbols == ("shift",)
        assert {found.file for found in error.diagnostics} <= {None}

    def test_a_call_of_another_type(self):
        callee = 'extern "C" __device__ int shift(double x, double y) { return x * y; }'
        assert link_error(rdc(CALLER), rdc(callee)).symbols == ("shift",)

    def test_a_variable_in_another_memory(self):
        user = "extern __device__ int v; __global__ void k(int *p) { *p = v; }"
        assert link_error(rdc(user), rdc("__constant__ int v;")).symbols == ("v",)

    def test_a_variable_of_another_size_under_lto(self):
        user = "extern __device__ int v[4]; __global__ void k(int *p) { *p = v[1]; }"
        error = link_error(rdc(user, "ltoir"), rdc("__device__ int v[8];", "ltoir"))
        assert error.symbols == ("v",)

    def test_none_for_another_fault(self):
        assert link_error(ObjectCode.from_ptx(ptx().replace(b"ret", b"bogus"))).symbols == ()
