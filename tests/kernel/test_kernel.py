"""What a Kernel knows with no GPU: its name, its parameters, its variables and its machine code."""

import copy
import json
import pathlib
import pickle
import random
import subprocess
import sys
import weakref

import numpy
import pytest
from support import (
    CALLER,
    NVRTC,
    TEMPLATE,
    TESTS,
    bare_python,
    build,
    ir,
    link,
    needs,
    needs_link,
    needs_no_driver,
    needs_nvcc,
    needs_nvfatbin,
    needs_nvvm,
    on_one_toolchain,
    program,
    python,
    rdc,
)

from cudalink import (
    InputError,
    Kernel,
    LinkError,
    NVRTCError,
    ObjectCode,
    Program,
    ProgramOptions,
    ToolchainError,
    make_fatbin,
)
from cudalink.backends import nvrtc
from cudalink.kernel import signature
from cudalink.toolchain import toolkit
from cudalink.utils import Bundle, InMemoryProgramCache, record_bundle

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
needs_nvdisasm = needs(toolkit.find_program("nvdisasm"), "the sass extra")
DATA = TESTS / "data"
SCALE = 'typedef float real;\nextern "C" __global__ void scale(real a, const real *__restrict__ x, size_t n) {}'
LONG = "unsigned long long" if sys.platform == "win32" else "unsigned long"
SCALE_TYPES = ["float", "const float*", LONG]
PLAIN = "__global__ void k(float a, int *p) { *p = a; }"
PRELUDE = """struct Pair { char c; double d; }; struct Empty {}; enum class Mode : short { On };
namespace geo { template <class T, int N> struct Box { T sides[N]; }; }
"""
SIZES = {
    "bool": 1, "char": 1, "unsigned char": 1, "short": 2, "int": 4, "unsigned int": 4, "long long": 8, "float": 4,
    "double": 8, "float4": 16, "uchar3": 3, "Pair": 16, "Empty": 1, "Mode": 2, "geo::Box<float, 3>": 12,
    "geo::Box<geo::Box<short, 2>, 700>": 2800, "void*": 8, "const void*": 8, "float*": 8, "const Pair*": 8,
    "volatile int*": 8, "const geo::Box<int, 2>*": 8, "double**": 8, "const int&": 8, "float (*) [4]": 8,
    "int (*)(int, float)": 8, "geo::Box<const float*, 2>": 16, "geo::Box<const float*, 2>*": 8,
    "const geo::Box<const float*, 2>*": 8, "const volatile int* const*": 8, "float* const*": 8,
    "int (*)(float const*)": 8, "const float (*) [4]": 8,
}  # fmt: skip


def types(kernel):
    return [str(parameter) for parameter in kernel.parameters]


@pytest.mark.parametrize(
    ("arch", "has_pycxxfilt"), [(75, True), (90, True), pytest.param(80, False, marks=pytest.mark.posix)]
)
def test_generated_signatures_from_the_compiler_and_from_symbols(monkeypatch, arch, has_pycxxfilt):
    if not has_pycxxfilt:
        monkeypatch.setitem(sys.modules, "pycxxfilt", None)
    draw = random.Random(arch)
    for _ in range(10):
        declared = draw.choices(list(SIZES), k=draw.randrange(12))
        listed = ", ".join(declared)
        source = f"""{PRELUDE}
            extern "C" __global__ void c({listed}) {{}}
            namespace {{ __global__ void cxx({listed}) {{}} }}
            template <int N, class... T> __global__ void any(T...) {{}}"""
        instance = f"any<{', '.join(['1', *declared])}>"
        code = build(source, names=[instance], arch=arch)
        for kernel in (Kernel(program(source, arch=arch), "c"), Kernel(code, "cxx"), Kernel(code, instance)):
            # Within the arguments of a template, const stays where the demangler puts it.
            assert [found.replace("<float const*", "<const float*") for found in types(kernel)] == declared
            assert [parameter.size for parameter in kernel.parameters] == [SIZES[spelling] for spelling in declared]


@pytest.mark.parametrize("options", [{}, {"std": "c++11"}, {"fallbacks": False}, {"warnings_as_errors": True}], ids=str)
@pytest.mark.parametrize("end", ["", "\n// a comment that goes on \\"])
def test_asking_takes_one_compile_and_changes_no_byte(mocker, options, end):
    compiles = mocker.spy(nvrtc, "compile_job")
    kernel = Kernel(program(SCALE + end, **options), "scale")
    assert (types(kernel), compiles.call_count) == (SCALE_TYPES, 1)
    assert kernel._builds.code.code == build(SCALE + end, **options).code


def test_cxx03_has_only_what_the_symbol_spells():
    assert types(Kernel(program(PLAIN, std="c++03"), "k")) == ["float", "int*"]


DEPENDENT = """template <class T> struct Wide { using type = double; };
template <class T> __global__ void k(typename Wide<T>::type a, T b, typename Wide<T>::type *c) {}"""


def test_the_compiler_works_out_a_dependent_type_and_a_symbol_does_not():
    assert types(Kernel(program(DEPENDENT), "k<int>")) == ["double", "int", "double*"]
    kernel = Kernel(build(DEPENDENT, names=["k<int>"]), "k<int>")
    assert types(kernel) == ["Wide<int>::type", "int", "Wide<int>::type*"]
    with pytest.raises(InputError, match="a type of its own"):
        kernel(1.0, 1, None, grid=1, block=1)


@pytest.mark.parametrize("operator", ["<", ">", ",", ">>", "<=", "()"])
def test_an_operator_in_a_template_argument_leaves_the_other_parameters_known(operator):
    source = f"""struct A {{ __device__ bool operator{operator}(A); }}; template <auto> struct With {{}};
        __global__ void k(With<&A::operator{operator} >, double *) {{}}"""
    assert types(Kernel(program(source), "k"))[1:] == ["double*"]


def test_a_long_name_leaves_every_parameter_checked():
    name = "T" * 5000
    source = f"struct {name} {{ int i; }}; __global__ void k({name}, double *) {{}}"
    for kernel in (Kernel(program(source), "k"), Kernel(build(source), "k")):
        assert types(kernel) == [name, "double*"]
        with pytest.raises(InputError, match="Argument 2"):
            kernel(bytes(4), 0.5, grid=1, block=1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("__global__ void __launch_bounds__(64, 2)\nk(const float *__restrict__ x, int n) {}", ("x", "n")),
        ("__global__ void k(float x, // first, (\n int n = f(1, 2)) {}", ("x", "n")),
        ("__global__ void k(Box<int, (2)> box, float rows[][4]) { k(1, 2); }", ("box", "rows")),
        ("__global__ void k(unsigned int, const real) {}", ("", "")),
        ("__global__ void k(lib::Mode, float *) {}", ("", "")),
        ("__global__ void k(int a, int b); void k(int c, int d) {} __global__ void k(int e, int f) {}", ("e", "f")),
        ("__global__ void k(int a, int b) {} __global__ void k(int c) {}", ("a", "b")),
        ("__global__ void k(int a, int b) {} __global__ void k(float c, int d) {}", None),
        ("__global__ void k(int a,\n#if A\nint b\n#else\nint c\n#endif\n) {}", None),
        ("__global__ void k(PARAMETERS) {}", None),
    ],
)  # fmt: skip
def test_names_are_shown_only_where_they_are_certain(text, expected):
    assert signature._find_parameter_names([text.encode()], "k", 2) == expected


def test_types_survive_the_cache_a_bundle_and_a_pickle():
    cache = InMemoryProgramCache()
    with record_bundle("k.bundle"):
        first = Kernel(program(SCALE), "scale", cache=cache)
    bundle = Bundle("k.bundle")
    again = [Kernel(program(SCALE), "scale", cache=store) for store in (cache, bundle)]
    again += [pickle.loads(pickle.dumps(first)), copy.deepcopy(first)]
    assert [types(kernel) for kernel in again] == [SCALE_TYPES] * 4
    assert (cache.hits, bundle.hits) == (1, 1)


@needs(NVRTC >= (12, 8), "precompiled headers")
def test_types_through_a_precompiled_header():
    source = program(f"#include <cuda_fp16.h>\n{SCALE}", pch=True)
    assert (types(Kernel(source, "scale")), source.pch_status) == (SCALE_TYPES, "created")


@pytest.mark.posix
def test_a_hit_loads_no_compiler_and_imports_no_cuda_module():
    script = f"""
        kernel = Kernel(program({SCALE!r}), "scale", cache="cache")
        has_bindings = any(name.startswith("cuda.") for name in sys.modules)
        print(kernel.occupancy(32).blocks, "libnvrtc" in open("/proc/self/maps").read(), has_bindings)
    """
    assert python(script).startswith("32 True")
    assert python(script) == "32 False False"


def test_importing_kernel_does_not_import_what_only_sass_needs(tmp_path):
    script = "import sys; from cudalink import Kernel; print(sorted({'pathlib', 'subprocess'} & sys.modules.keys()))"
    assert bare_python("-c", script, cwd=tmp_path).stdout.strip() == "[]"


def test_a_whole_file():
    pathlib.Path("app.cu").write_text(
        f"#include <iostream>\n{TEMPLATE}\nint main() {{ fill<3><<<1, 1>>>(nullptr); std::cout << 1; }}"
    )
    whole = Program.from_file("app.cu", ProgramOptions(arch=80))
    assert repr(Kernel(whole, "fill<3>")) == "<Kernel fill<3>(int* out) for sm_80>"
    with pytest.raises(InputError, match=r"'fill' does not name a kernel of 'app.cu'.*needs all its arguments"):
        Kernel(whole, "fill")


KINDS_OF_CODE = {
    "PTX": lambda: build(PLAIN, "ptx"),
    "relocatable": lambda: rdc(PLAIN),
    "LTO-IR": lambda: build(PLAIN, "ltoir"),
    "linked": lambda: link(rdc(PLAIN)),
    "cuda.core's": lambda: build(PLAIN).to_cuda_core(),
    "a Program of PTX": lambda: program(build(PLAIN, "ptx").code, "ptx"),
    "a virtual architecture": lambda: program(f'extern "C" {PLAIN}', arch="compute_80"),
    "a Program with LTO": lambda: program(f'extern "C" {PLAIN}', link_time_optimization=True),
    "a relocatable Program": lambda: program(f'extern "C" {PLAIN}', relocatable_device_code=True),
    "a fatbin": pytest.param(lambda: make_fatbin(build(PLAIN, arch=75), build(PLAIN)), marks=needs_nvfatbin),
}


@needs_link
@needs_no_driver
@pytest.mark.parametrize("make", KINDS_OF_CODE.values(), ids=KINDS_OF_CODE)
def test_every_kind_of_code(make):
    kernel = Kernel(make(), "k")
    assert (types(kernel), kernel.resources.registers > 0) == (["float", "int*"], True)
    assert repr(kernel).endswith("for sm_80>")


@needs_link
def test_relocatable_code_has_to_be_whole():
    with pytest.raises(LinkError, match="'shift' is undefined"):
        Kernel(rdc(CALLER), "caller")


@needs_link
@needs_nvvm
def test_nvvm_ir_has_sizes():
    assert types(Kernel(program(ir(), "nvvm"), "from_ir")) == ["<8 bytes>"]


@needs_nvcc
@pytest.mark.parametrize(
    ("suffix", "flag"), [(".cubin", "-cubin"), (".fatbin", "-fatbin"), (".o", "-c"), (".o", "-dc")]
)
def test_what_nvcc_built(nvcc, suffix, flag):
    source = f"{SCALE}\nnamespace lib {{ {TEMPLATE} template __global__ void fill<3>(int *); }}"
    code = ObjectCode.from_file(nvcc(source, suffix, flag, "-arch=sm_90"))
    assert types(Kernel(code, "scale")) == ["<4 bytes>", "<8 bytes>", "<8 bytes>"]
    assert [types(Kernel(code, name)) for name in ("fill", "fill<3>", "lib::fill< 3 >")] == [["int*"]] * 3


def test_a_tile_kernel_takes_a_block_of_one():
    kernel = Kernel(ObjectCode.from_file(DATA / "tile-sm90.cubin"), "count")
    assert kernel.occupancy(1) == (16, 1.0, "threads")
    with pytest.raises(InputError, match="must be 1, because a tile kernel"):
        kernel(None, 1, grid=1, block=128)


def test_barriers_are_read_from_every_layout():
    source = '__global__ void k() { asm volatile("bar.sync 7;"); }'
    assert Kernel(build(source, arch=90), "k").occupancy(32) == (8, 0.125, "barriers")


OVERLOADS = """namespace lib { __global__ void inner(int) {} }
__global__ void twin(int) { int unused; } __global__ void twin(float) {} __device__ int table;"""


def test_names_in_a_program():
    source = program(OVERLOADS)
    for name in ("lib::inner", "&lib::inner", b"_ZN3lib5innerEi", "(void (*)(int))twin"):
        assert types(Kernel(source, name)) == ["int"]
    with pytest.warns(RuntimeWarning, match=r"does not take 'inner'.*Write its namespaces.*lib::inner\(int\)"):
        assert types(Kernel(source, "inner")) == ["int"]


@pytest.mark.parametrize(
    ("make", "name", "message"),
    [
        (program, "innr", r'"innr" is undefined. Its kernels include .*lib::inner\(int\).*with its namespaces'),
        (program, "twin", r"include '_Z4twinf' \(twin\(float\)\), '_Z4twini' [^,]*overload by its symbol"),
        (program, "table", "'table' does not name a kernel"),
        (program, "", "does not name a kernel"),
        (build, "twin", r"has 2 kernels called 'twin'. Ask for one of: '_Z4twinf'"),
        (build, "innr", r"has no kernels called 'innr'. Ask for .*lib::inner.*name_expressions"),
    ],
)
def test_a_wrong_name_lists_the_right_ones(make, name, message):
    with pytest.raises(InputError, match=message):
        Kernel(make(OVERLOADS), name)


def test_an_error_in_the_source_is_the_compilers():
    with pytest.raises(NVRTCError, match="too large") as caught:
        Kernel(program('template <int N> __global__ void k() { static_assert(N < 4, "too large"); }'), "k<5>")
    assert "__cudalink" not in str(caught.value)


def test_what_is_no_code_or_no_name():
    with pytest.raises(TypeError, match=r"not from str.*Program.from_file"):
        Kernel("k.cu", "k")
    with pytest.raises(TypeError, match="name must be a str"):
        Kernel(build(PLAIN), None)
    with pytest.raises(TypeError, match="variable's name must be a str"):
        Kernel(build(PLAIN), "k").read(None)
    with pytest.raises(InputError, match="no device code in a format"):
        Kernel(ObjectCode.from_cubin(b"not a cubin at all"), "k")
    with pytest.raises(InputError, match="truncated"):
        Kernel(ObjectCode.from_cubin(build(PLAIN).code[:300]), "k")


def test_resources_answer_to_cxx_names():
    code = build(f"{OVERLOADS}\n{TEMPLATE}", names=["fill<1 + 2>", "fill<4>"])
    resources = pickle.loads(pickle.dumps(code.info.resources))
    assert sorted(resources) == list(code.info.kernels)
    assert resources["fill<1 + 2>"] is resources[b"fill<3>"] is resources["_Z4fillILi3EEvPi"]
    assert resources.get("inner") is resources["lib::inner"] == Kernel(code, "inner").resources
    assert [name in resources for name in ("inner", "twin", "fill", "table", 3)] == [True, False, False, False, False]
    with pytest.raises(KeyError):
        resources["twin"]


def test_the_instance_of_a_variable_template():
    kernel = Kernel(program("template <class T> __device__ T v; __global__ void k() { v<float> = v<double>; }"), "k")
    with pytest.raises(InputError, match="the variable has 8"):
        kernel.write("v<double>", bytes(4))


@pytest.mark.parametrize(("start", "name"), [("", "scale"), ("template <class T = int>", "scale<>")])
def test_a_launcher_may_have_its_kernels_name(mocker, start, name):
    pathlib.Path("app.cu").write_text(f"""{start} __global__ void scale(int *x) {{ *x *= 2; }}
        {start} void scale(int *x, int blocks) {{ {name}<<<blocks, 1>>>(x); }}""")
    compiles = mocker.spy(nvrtc, "compile_job")
    kernel = Kernel(Program.from_file("app.cu", ProgramOptions(arch=80)), name)
    # The first call only preprocesses.
    assert (types(kernel), compiles.call_count) == (["int*"], 2)


def test_a_kernel_and_a_closed_program_free_the_code():
    source = program(PLAIN)
    kernel = Kernel(source, "k")
    module = weakref.ref(kernel._builds.first.module)
    source.close()
    del kernel
    assert module() is None


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("table", numpy.zeros(4), "has 32 bytes, and the variable has 16"),
        ("table", numpy.float32, "cannot be read"),
        ("table", bytes(8), "has 8 bytes, and the variable has 16"),
        ("table", [1.0, 2.0, 3.0, 4.0], "of type list, and must come with a C type"),
        ("tabel", bytes(16), "no variables called 'tabel'. Ask for one of: 'table'."),
    ],
)
def test_a_variable_is_checked_before_the_driver(name, value, message):
    kernel = Kernel(program("__constant__ float table[4]; __global__ void k(float *p) { *p = *table; }"), "k")
    with pytest.raises(InputError, match=message):
        kernel.write(name, value)


TWO = "__global__ void add(float *p) { p[0] += p[1]; } __global__ void multiply(double *p) { p[0] *= p[1]; }"


@needs_nvdisasm
@pytest.mark.parametrize("arch", [75, 90])
def test_sass_is_that_of_one_kernel(arch):
    code = build(TWO, arch=arch, lineinfo=True, name="two.cu")
    add, multiply = Kernel(code, "add").sass(), Kernel(code, "multiply").sass()
    assert ("FADD" in add, "DMUL" in add, "FADD" in multiply, "DMUL" in multiply) == (True, False, False, True)
    assert 'two.cu", line 1' in add


def test_sass_with_no_nvdisasm_or_one_that_fails(mocker):
    kernel = Kernel(build(TWO), "add")
    find = mocker.patch.object(toolkit, "find_program", return_value=None)
    with pytest.raises(ToolchainError, match=r'pip install "cudalink\[sass\]"'):
        kernel.sass()
    find.return_value = sys.executable
    with pytest.raises(ToolchainError, match=r"failed with status 2 on code for sm_80"):
        kernel.sass()
    find.return_value = "gone"
    with pytest.raises(ToolchainError, match="cannot be run"):
        kernel.sass()


def inspect(*words):
    return subprocess.run([sys.executable, "-m", "cudalink", "inspect", *words], capture_output=True, text=True)


@on_one_toolchain
@needs_nvdisasm
@pytest.mark.parametrize("target", ["cubin", "ptx"])
def test_inspect_shows_occupancy_and_sass(target, monkeypatch):
    monkeypatch.setenv("CUDALINK_ARCH", "86")
    pathlib.Path("code").write_bytes(build(TWO, target, arch=86).code)
    text = inspect("code", "--block", "1024", "--sass").stdout
    assert "with 1024 threads a block, on sm_86\n  _Z3addPf  1 blocks, 67%, limited by threads\n" in text
    assert ("FADD" in text, "DMUL" in text, "FADD" in inspect("code").stdout) == (True, True, False)
    report = json.loads(inspect("code", "--block=32", "--json").stdout)
    assert report["occupancy"]["_Z3addPf"] == {"blocks": 16, "fraction": 1 / 3, "limited_by": "blocks"}
    assert inspect("code", "--block", "0").returncode == 2
