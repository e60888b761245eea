"""The C++ types that a Kernel learns of its parameters: structs, pointers to structs and views."""

import io
import math
import os
import pathlib
import pickle
import random
import re
import struct
import warnings

import generated_structs
import pytest
from elftools.elf.elffile import ELFFile
from support import NVRTC, build, needs, needs_cccl, needs_link, on_one_toolchain, program, python, without_compiler

from cudalink import Kernel, Program, ProgramOptions
from cudalink.backends import nvrtc
from cudalink.formats import cpp_types
from cudalink.formats.cpp_types import FixedArray, Member, Numeric, Pointer, Struct, View, size_of
from cudalink.formats.names import as_written
from cudalink.kernel.compilations import KernelCompiler
from cudalink.pipeline import struct_layouts
from cudalink.pipeline.caches import Caches
from cudalink.pipeline.from_bundles import BundleLookup
from cudalink.program import recipe_of
from cudalink.utils import Bundle, InMemoryProgramCache, record_bundle

pytestmark = pytest.mark.filterwarnings("error")


def types_of(kernel):
    return [parameter.type for parameter in kernel._builds.first.description.parameters]


def described(source, name="k", **options):
    return types_of(Kernel(program(source, **options), name))


def variables_of(source, **options):
    """Return the bytes with which each __device__ variable starts. The compiler lays those out without DWARF."""
    cubin = ELFFile(io.BytesIO(build(source, **options).code))
    found = {}
    for symbol in cubin.get_section_by_name(".symtab").iter_symbols():
        if symbol.name.startswith("oracle"):
            section = cubin.get_section(symbol["st_shndx"])
            data = bytes(section["sh_size"]) if section["sh_type"] != "SHT_PROGBITS" else section.data()
            found[symbol.name] = data[symbol["st_value"] :][: symbol["st_size"]]
    return found


def locate(kind, keys, offset=0):
    """Return the member that the keys lead to, its type and its offset."""
    member = None
    for key in keys:
        if isinstance(kind, FixedArray):
            assert key < kind.length
            kind = kind.element
            offset += key * kind.size
        else:
            member, start = dict(visible(kind))[key]
            kind, offset = member.type, offset + start
    return member, kind, offset


def visible(kind, offset=0):
    for member in kind.members:
        if member.name:
            yield member.name, (member, offset + member.offset)
        else:
            yield from visible(member.type, offset + member.offset)


def value_at(data, member, kind, offset):
    if kind.element.startswith("float"):
        return struct.unpack_from("<f" if kind.size == 4 else "<d", data, offset)[0]
    bits = member.bits or 8 * kind.size
    value = int.from_bytes(data, "little") >> 8 * offset + member.first_bit & (1 << bits) - 1
    return value - (1 << bits) if kind.element.startswith("int") and value >> bits - 1 else value


def literal(leaf, value):
    return f"({leaf.spelling}){value if isinstance(value, float) else f'{value % 2**64}ull'}"


@pytest.mark.parametrize("seed", range(int(os.environ.get("LAYOUT_SEEDS", "8"))))
def test_generated_structs_have_the_layout_of_initialised_variables(seed):
    # From sm_100, NVRTC has another code generator, which describes bit-fields differently.
    arch = 100 if seed % 2 and NVRTC >= (12, 8) else 80
    structs = [generated_structs.generate(5 * seed + n, anonymous_structs=NVRTC >= (12, 9)) for n in range(5)]
    values = [one.values(random.Random(seed)) for one in structs]
    source = "".join(one.source for one in structs)
    oracles = ""
    for number, one in enumerate(structs):
        numbers = [leaf for leaf in one.leaves if not leaf.is_pointer]
        assignments = "".join(f"s.{leaf.path} = {literal(leaf, leaf.value_in(values[number]))};" for leaf in numbers)
        offsets = "".join(f", __INTADDR__(&(({one.name} *)0)->{leaf.path})" for leaf in one.leaves if leaf.is_pointer)
        oracles += f"""
            constexpr __device__ {one.name} make{number}() {{ {one.name} s{{}}; {assignments} return s; }}
            __device__ {one.name} oracle{number} = make{number}();
            __device__ long long oracle_facts{number}[] = {{sizeof({one.name}), alignof({one.name}) {offsets}}};
        """
    variables = variables_of(source + oracles, std="c++20", arch=arch)
    kinds = described(f"{source} __global__ void k({', '.join(one.name for one in structs)}) {{}}", arch=arch)

    for number, (one, kind) in enumerate(zip(structs, kinds, strict=True)):
        size, alignment, *pointer_offsets = memoryview(variables[f"oracle_facts{number}"]).cast("Q")
        if kind.members is None:
            # NVRTC passes some packed structs in other bytes than their size, and CUDA 12 misplaces some members.
            assert kind.size != size or NVRTC < (13, 0)
            continue
        assert kind.alignment == alignment
        for leaf in one.leaves:
            member, found, offset = locate(kind, leaf.keys)
            if leaf.is_pointer:
                pointee = leaf.element and Numeric("scalar", leaf.element, 1, size_of(leaf.element))
                assert (found, offset) == (Pointer(pointee, leaf.is_const), pointer_offsets.pop(0)), leaf
            else:
                assert (found.element, member.bits or 8 * found.size) == (leaf.element, leaf.bits or 8 * found.size)
                assert value_at(variables[f"oracle{number}"], member, found, offset) == leaf.value_in(values[number])


def scalar(element):
    return Numeric("scalar", element, 1, size_of(element))


def members_of(source, **options):
    """Return the type of each member of the struct S, by the member's name."""
    (kind,) = described(f"{source}\n__global__ void k(S) {{}}", **options)
    return {member.name: member.type for member in kind.members}


INT, FLOAT = scalar("int32"), scalar("float32")
PAIR = "struct Pair { float a; int b; };\n"
PAIR_TYPE = Struct("Pair", 8, (Member("a", FLOAT, 0), Member("b", INT, 4)), alignment=4)
TAKES_PAIR = PAIR + 'extern "C" __global__ void k(Pair p, float *out) { *out = p.a; }'


@pytest.mark.parametrize(
    "options",
    [
        {"std": "c++11"},
        {"debug": True},
        {"debug": True, "device_code_optimize": True},
        {"lineinfo": True, "ptxas_options": "-v", "max_register_count": 32},
        {"extra_flags": ["-lineinfo", "-U", "X"]},
        {"arch": "compute_80"},
        {"relocatable_device_code": True},
        {"link_time_optimization": True},
        {"warnings_as_errors": True, "fallbacks": False},
        {"skip_host_code": True},
        pytest.param({"pch": True}, marks=needs(NVRTC >= (12, 8), "precompiled headers")),
        pytest.param({"ofast_compile": "max"}, marks=needs(NVRTC >= (12, 9), "fast compiles")),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*ptxas info")
def test_options_leave_the_layout_as_it_is(options):
    source = "enum class E : unsigned { A }; struct S { E e; }; __global__ void k(S) {} // the end \\"
    code = KernelCompiler(recipe_of(program(source, **options)), Caches()).compile("k")
    _, types = cpp_types.load_signature(code.symbol_mapping[nvrtc.signature_expression_for("k")].decode())
    assert types == {0: Struct("S", 4, (Member("e", scalar("uint32"), 0),), alignment=4)}


@pytest.mark.parametrize(
    ("parameters", "compiles"),
    [
        ("int, float *, const void *, E, E *, float4, void (*)(int), wchar_t", 1),
        ("Pair *, const Pair &, Declared *, Empty", 1),
        ("CUtensorMap_st", 1),
        ("Pair, Nested, int", 2),
        ("Pair, Open", 3),
    ],
)
def test_a_kernel_pays_only_for_what_its_parameters_need(mocker, parameters, compiles):
    source = f"""{PAIR} struct Declared; struct Empty {{}}; enum E {{ A }};
        struct CUtensorMap_st {{ long opaque[16]; }};
        struct Nested {{ Pair pair; float *x; }}; struct Open {{ E e; Pair *pairs; }};
        __global__ void k({parameters}) {{}}"""
    spy = mocker.spy(nvrtc, "compile_job")
    kernel = Kernel(program(source), "k")
    assert spy.call_count == compiles
    assert kernel._builds.code.code == build(source).code


@pytest.mark.posix
def test_only_the_first_compile_of_a_struct_imports_pyelftools():
    script = """
        Kernel(program({!r}), "k", cache="cache")
        print("elftools" in sys.modules)
    """
    sources = [PAIR + "__global__ void k(Pair *) {}", TAKES_PAIR, TAKES_PAIR]
    assert [python(script.format(source)) for source in sources] == ["False", "True", "False"]


def test_a_layout_survives_the_cache_a_bundle_and_pickles(mocker):
    cache = InMemoryProgramCache()
    first = Kernel(program(TAKES_PAIR), "k", cache=cache)
    with record_bundle("k.bundle"):
        program(TAKES_PAIR).compile("cubin", ["k"])
    mocker.patch.object(nvrtc, "compile_job", side_effect=AssertionError)
    again = [Kernel(program(TAKES_PAIR), "k", cache=one) for one in (cache, Bundle("k.bundle"))]
    again += [pickle.loads(pickle.dumps(first)), Kernel(pickle.loads(pickle.dumps(first._builds.code)), "k")]
    assert [types_of(kernel)[0] for kernel in (first, *again)] == [PAIR_TYPE] * 5


def test_what_was_stored_without_layouts_is_built_again_or_else_served(mocker):
    plain = "__global__ void k(const void *, float4) {}"
    cache = InMemoryProgramCache()
    mocker.patch.object(struct_layouts, "compile_with_layouts", lambda first, runner: runner.compile(first).result)
    with record_bundle("k.bundle"):
        for source in (plain, TAKES_PAIR):
            Kernel(program(source), "k", cache=cache)
    mocker.stopall()

    for store in (cache, Bundle("k.bundle")):
        Kernel(program(plain), "k", cache=store)
        assert (types_of(Kernel(program(TAKES_PAIR), "k", cache=store))[0], store.hits) == (PAIR_TYPE, 1)
    mocker.patch.object(BundleLookup, "_has_toolchain", return_value=False)
    assert types_of(Kernel(program(TAKES_PAIR), "k", cache=Bundle("k.bundle")))[0] == Struct("Pair", 8)


@pytest.mark.posix
def test_a_bundle_serves_checked_kernels_without_cudalinks_dependencies():
    name = "T" * 2000
    source = f"struct {name} {{ int i; }}; __global__ void k({name}, double *) {{}} __global__ void plain(float *) {{}}"
    with record_bundle("k.bundle"):
        program(source).compile("cubin", ["k", "plain"])
    script = f"""
        for name in ("k", "plain"):
            kernel = Kernel(program({source!r}), name, cache=Bundle("k.bundle"))
            print(kernel.parameters[-1])
        try:
            Kernel(program({source!r}), "k", cache=Bundle("k.bundle"))({{"j": 1}}, None, grid=1, block=1)
        except InputError as error:
            print("'j'" in str(error))
    """
    assert without_compiler(script).split() == ["double*", "float*", "True"]


def test_types_of_a_newer_release_are_dropped():
    assert cpp_types.load_signature('name\0["f",[[0,{"class":"Unknown","size":4,"new":1}]]]') == ("name", {})


def test_code_without_a_signature_has_no_members():
    assert types_of(Kernel(build(PAIR + "__global__ void k(Pair, Pair *) {}"), "k")) == [
        Struct("Pair", 8),
        Pointer(None, is_const=False),
    ]


@pytest.mark.parametrize("debug", [False, True])
def test_the_macro_of_debug_builds_is_as_in_the_real_compile(debug):
    source = "struct S {\n#ifdef __CUDACC_DEBUG__\nenum : unsigned {A} x;\n#else\nfloat y;\n#endif\n};"
    assert members_of(source, debug=debug) == ({"x": scalar("uint32")} if debug else {"y": FLOAT})


@needs_link
def test_lto_keeps_the_macro_of_relocatable_code():
    source = "struct S {\n#ifdef __CUDACC_RDC__\nint x;\n#else\nfloat x;\n#endif\n};"
    assert members_of(source, link_time_optimization=True) == {"x": INT}


def test_a_failed_second_compile_leaves_the_members_unknown():
    source = f"{TAKES_PAIR}\nstruct __cudalink_root {{}};"
    assert described(source)[0] == Struct("Pair", 8, alignment=4)


def test_a_failed_third_compile_leaves_what_the_debug_information_has():
    source = "enum E : unsigned char { A = 200 }; enum F : short { B }; struct S { E e; F f; };"
    assert members_of(f"{source} enum {{ __cudalink_asked }};") == {"e": scalar("uint8"), "f": scalar("int16")}


def test_a_header_that_changes_between_the_compiles_gives_no_layout_and_no_cache_entry(mocker):
    header = pathlib.Path("pair.h")
    header.write_text(PAIR)
    os.utime(header, (0, 0))
    layouts = struct_layouts._LaterSteps.layouts

    def after_an_edit(*arguments):
        header.write_text("struct Pair { int b; float a; };")
        return layouts(*arguments)

    source = program('#include "pair.h"\n__global__ void k(Pair) {}', include_path=".")
    cache = InMemoryProgramCache()
    mocker.patch.object(struct_layouts._LaterSteps, "layouts", after_an_edit)
    with warnings.catch_warnings(action="ignore"):
        assert types_of(Kernel(source, "k", cache=cache))[0].members is None
    assert len(cache) == 0


def test_a_warning_is_given_once():
    log = io.StringIO()
    program(PAIR + "__global__ void k(Pair) { int unused; }").compile(
        "cubin", [nvrtc.signature_expression_for("k")], log
    )
    assert log.getvalue().count("never referenced") == 1


def test_a_whole_file_with_a_header_in_memory():
    pathlib.Path("app.cu").write_text(
        """#include <vector>
        #include "pair.h"
        template <int N> __global__ void k(Pair p) {}
        int main() { std::vector<Pair> pairs(1); k<1><<<1, 1>>>(pairs[0]); }"""
    )
    whole = Program.from_file("app.cu", ProgramOptions(arch=80), headers={"pair.h": PAIR})
    assert types_of(Kernel(whole, "k<2>", cache=InMemoryProgramCache())) == [PAIR_TYPE]


def test_an_overload_and_a_struct_in_an_anonymous_namespace():
    source = f"namespace {{ {PAIR} __global__ void k(Pair, int *) {{}} __global__ void k(int) {{}} }}"
    pair, pointer = described(source, "(void (*)(Pair, int *))k")
    assert (pair.members, pointer) == (PAIR_TYPE.members, Pointer(INT, is_const=False))


def test_private_members_enumerations_and_macros():
    source = """
        class Base { protected: enum { Low } level; };
        class S : Base {
            enum class Small : unsigned char { A } small; enum class Signed : int { B } sign;
            enum class Flag : bool { No } flag;
            struct alignas(32) Hidden { int x; } *hidden; struct { int q; } unnamed; static int shared; int &reference;
        };
        #define small 1
    """
    found = members_of(source)
    assert found.pop("unnamed").members == (Member("q", INT, 0),)
    hidden = found.pop("hidden").pointee
    assert (hidden.size, hidden.alignment) == (32, 32)
    assert found.pop("level").size == 4
    expected = {"small": scalar("uint8"), "sign": INT, "flag": scalar("bool"), "reference": Pointer(INT, False)}
    assert found == expected


def test_members_with_one_name_are_told_apart_by_their_bases():
    source = """
        namespace lib { struct A { int x; union { int u; float v; }; }; }
        struct B : lib::A { float x; }; struct C { int y, u; }; struct D { float y; };
        struct S : B, C, D {};
    """
    found = members_of(source)
    assert [member.name for member in found.pop("").members] == ["B::u", "v"]
    assert found == {"A::x": INT, "x": FLOAT, "C::y": INT, "C::u": INT, "D::y": FLOAT}
    tuple_like = "template <int N> struct Leaf { int x; }; struct S : Leaf<0>, Leaf<1> {};"
    assert members_of(tuple_like) == {"Leaf<0>::x": INT, "Leaf<1>::x": INT}


@pytest.mark.parametrize(
    "inner",
    [
        "struct Inner { virtual __device__ void f() {} int x; };",
        "struct Inner : virtual Pair { int x; };",
        "typedef void (Pair::*Inner)();",
        pytest.param(
            "struct A { void *a; }; struct B : A { char b : 8, c : 5; }; struct Inner : B { char x; int *y; };",
            marks=needs(NVRTC < (13, 0), "a compiler that misplaces x"),
        ),
    ],
)
def test_a_member_that_is_not_understood_has_only_a_size(inner):
    found = members_of(f"{PAIR} {inner} struct S {{ Inner inner; int after; }};")
    assert (found["inner"].members, found["after"]) == (None, INT)


def test_a_struct_that_nvrtc_passes_in_other_bytes_than_its_size_has_no_members():
    source = """struct A { int *p; }; struct alignas(32) B : A { int *q; unsigned short b : 10; };
        #pragma pack(2)
        struct S : B { long long x, y; };
        __global__ void k(S) {} __device__ long long oracle = sizeof(S);"""
    kernel = Kernel(program(source), "k")
    (kind,) = types_of(kernel)
    assert (kind.size,) == kernel._builds.first.entry.parameter_sizes
    assert kind.members is None or kind.size == int.from_bytes(variables_of(source)["oracle"], "little")


@pytest.mark.parametrize("last", ["char b", "char a : 3; char b", "char b : 3", "char b : 8", "char b; char : 3"])
def test_a_base_that_ends_in_a_bit_field_has_no_members_where_cuda_12_reads_other_offsets(last):
    source = (
        f"struct A {{}}; struct B : A {{ double d; {last}; }}; struct S : B {{ char c; }}; __global__ void k(S) {{}}"
    )
    (kind,) = described(source)
    assert (kind.members is None) == (NVRTC < (13, 0) and not last.endswith("char b"))


def same_as_parameter_and_member(prelude, spellings, **options):
    """Return the types of parameters with these spellings, after checking that members get the same types."""
    aliases = "".join(f"using T{number} = {spelling};\n" for number, spelling in enumerate(spellings))
    numbers = range(len(spellings))
    source = f"""{prelude}\n{aliases}
        struct S {{ {"".join(f"T{number} m{number};" for number in numbers)} }};
        __global__ void k(S, {", ".join(f"T{number}" for number in numbers)}) {{}}"""
    whole, *parameters = described(source, **options)
    for spelling, parameter, member in zip(spellings, parameters, whole.members, strict=True):
        assert without_names(member.type) == without_names(parameter), spelling
    return parameters


def without_names(kind):
    """Return the type without the names of structs, and the alignments that only a parameter has."""
    if isinstance(kind, Struct):
        return kind.size, kind.members is None
    if isinstance(kind, Pointer) and isinstance(kind.pointee, Struct):
        return kind._replace(pointee=kind.pointee._replace(name=""))
    if isinstance(kind, View):
        return kind._replace(pointer=without_names(kind.pointer))
    return kind


def test_pointers():
    expected = {
        "const Pair *": Pointer(Struct("Pair", 8, alignment=4), is_const=True),
        "Wide (*)[3]": Pointer(Struct("Wide", 64, alignment=64), is_const=False),
        "const volatile Box<short> *__restrict__": Pointer(Struct("Box<short>", 6, alignment=2), is_const=True),
        "Either &": Pointer(Struct("Either", 8, alignment=8), is_const=False),
        "Pair *const *": Pointer(Pointer(None, is_const=False), is_const=True),
        "const float (*)[4]": Pointer(FLOAT, is_const=True),
        "signed char *": Pointer(scalar("int8"), is_const=False),
        "int (*)(float)": Pointer(None, is_const=True, is_function=True),
        **dict.fromkeys(["char *", "unsigned char *", "void *", "E *", "Declared *"], Pointer(None, is_const=False)),
    }
    prelude = f"""{PAIR} struct alignas(64) Wide {{ int x; }}; template <class T> struct Box {{ T x[3]; }};
        union Either {{ int i; double d; }}; enum E {{ A }}; struct Declared;"""
    assert same_as_parameter_and_member(prelude, list(expected)) == list(expected.values())


@pytest.mark.parametrize("body", ["T value;", 'static_assert(sizeof(T *) == 1, "");', "signed x : sizeof(T *) / 8;"])
@pytest.mark.parametrize("options", [{}, {"skip_host_code": True}, {"brief_diagnostics": True}], ids=str)
def test_a_pointer_to_a_template_that_cannot_be_instantiated(body, options):
    source = f"""{PAIR} struct Declared; template <class T> struct Box {{ {body} }};
        __global__ void k(Box<Declared> *, Pair) {{}}"""
    pointer, pair = described(source, warnings_as_errors=True, **options)
    assert (type(pointer), pair.members) == (Pointer, PAIR_TYPE.members)


@needs_cccl
def test_numbers_of_libraries():
    expected = {
        "__half": scalar("float16"),
        "const __nv_bfloat16 *": Pointer(scalar("bfloat16"), is_const=True),
        "__half2": Numeric("vector", "float16", 2, 4),
        "float4": Numeric("vector", "float32", 4, 16),
        "dim3": Numeric("vector", "uint32", 3, 4),
        "cuda::std::complex<real>": Numeric("complex", "float32", 2, 8),
        "__nv_fp8_e4m3": scalar("float8_e4m3fn"),
        "__nv_fp8x2_e5m2": Numeric("vector", "float8_e5m2", 2, 2),
        "__nv_fp8x4_e4m3 *": Pointer(Numeric("vector", "float8_e4m3fn", 4, 4), is_const=False),
        "cuda::std::byte *": Pointer(None, is_const=False),
        "own::float4": Struct("own::float4", 16, (Member("x", FixedArray(INT, 4), 0),), alignment=4),
    }
    if NVRTC >= (12, 8):
        expected["__nv_fp8_e8m0"] = scalar("float8_e8m0fnu")
    prelude = """#include <cuda_fp8.h>
        #include <cuda/std/complex>
        #include <cuda/std/cstddef>
        typedef float real; namespace own { struct float4 { int x[4]; }; }"""
    assert same_as_parameter_and_member(prelude, list(expected)) == list(expected.values())


@on_one_toolchain
@needs(os.environ.get("CUTLASS_INCLUDE"), "CUTLASS's headers, in the folder that CUTLASS_INCLUDE names")
def test_numbers_of_cutlass():
    expected = {"half_t": "float16", "float_e4m3_t": "float8_e4m3fn", "float_e5m2_t": "float8_e5m2"}
    expected["float_ue8m0_t"] = "float8_e8m0fnu"
    prelude = "#include <cutlass/numeric_types.h>\nusing namespace cutlass;"
    found = same_as_parameter_and_member(prelude, list(expected), include_path=os.environ["CUTLASS_INCLUDE"])
    assert found == list(map(scalar, expected.values()))


def strided(view, element, index, rank, is_const=False):
    """Return the view with what it should have if a pointer is followed by the lengths and then by the strides."""
    width = size_of(index)
    offsets = tuple(range(8, 8 + 2 * rank * width, width))
    pointer = Pointer(scalar(element), is_const)
    return View(view.name, view.size, pointer, 0, index, "strided", (None,) * rank, offsets[:rank], offsets[rank:])


@needs_cccl
def test_the_types_of_pytorch():
    prelude = """#include <torch/extension.h>
        #include <ATen/cuda/detail/TensorInfo.cuh>
        #include <ATen/cuda/CUDAGeneratorImpl.h>
        template <class T> struct OwnTraits { using PtrType = T *; };"""
    float8 = ["e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"]
    spellings = [
        "torch::PackedTensorAccessor32<at::Half, 3, torch::RestrictPtrTraits>",
        "torch::PackedTensorAccessor64<const unsigned char, 1>",
        "at::cuda::detail::TensorInfo<float, unsigned>",
        "torch::PackedTensorAccessor32<float, 2, OwnTraits>",
        "at::PhiloxCudaState",
        "at::BFloat16 *",
        *(f"c10::Float8_{kind}" for kind in float8),
    ]
    narrow, wide, info, custom, philox, pointer, *numbers = same_as_parameter_and_member(
        prelude, spellings, skip_host_code=True
    )
    assert narrow == strided(narrow, "float16", "int32", 3)
    assert wide == strided(wide, "uint8", "int64", 1, is_const=True)
    assert info == strided(info, "float32", "uint32", 25)._replace(rank_offset=208)
    assert [member.name for member in custom.members] == ["data_", "sizes_", "strides_"]
    assert locate(philox, ["offset_", "val"])[1:] == (scalar("uint64"), 8)
    assert (pointer.pointee, numbers) == (scalar("bfloat16"), [scalar(f"float8_{kind}") for kind in float8])


@needs(os.environ.get("TORCH_INCLUDE"), "PyTorch's headers, in the folder that TORCH_INCLUDE names")
def test_the_accessor_of_pytorchs_own_header():
    header = pathlib.Path(os.environ["TORCH_INCLUDE"], "torch/headeronly/core/TensorAccessor.h").read_text()
    # The header's includes are for host code, which stays out of the compile.
    prelude = f"""#include <cstdint>
        #include <algorithm>
        #define C10_HOST __host__
        #define C10_DEVICE __device__
        #define C10_HOST_DEVICE __host__ __device__
        namespace torch::headeronly {{ struct IntHeaderOnlyArrayRef; }}
        {re.sub("#include.*|#pragma once", "", header)}
        using namespace torch::headeronly;"""
    spellings = [f"HeaderOnlyGenericPackedTensorAccessor<float, {rank}, RestrictPtrTraits, int>" for rank in (1, 2)]
    found = same_as_parameter_and_member(prelude, spellings, skip_host_code=True)
    assert found == [strided(view, "float32", "int32", rank) for rank, view in enumerate(found, 1)]
    assert as_written(found[1].name) == "PackedTensorAccessor32<float, 2, RestrictPtrTraits>"


@pytest.mark.parametrize(("more", "is_view"), [("", True), ("int extra;", False)])
def test_an_accessor_of_an_earlier_pytorch_is_a_view_if_it_holds_nothing_else(more, is_view):
    prelude = f"""namespace at {{
        template <class T> struct DefaultPtrTraits {{}};
        template <class T, int N, class I> class Base {{ protected: I strides_[N]; T *data_; I sizes_[N]; {more} }};
        template <class T, size_t N, template <class> class P, class I>
        class GenericPackedTensorAccessor : public Base<T, N, I> {{}};
    }}"""
    spelling = "at::GenericPackedTensorAccessor<double, 2, at::DefaultPtrTraits, int>"
    (found,) = same_as_parameter_and_member(prelude, [spelling])
    assert isinstance(found, View) == is_view
    if is_view:
        assert (found.stride_offsets, found.pointer_offset, found.extent_offsets) == ((0, 4), 8, (16, 20))


@needs_cccl
def test_library_types_are_shown_as_they_are_written():
    spellings = [
        "cuda::std::span<unsigned char>",
        "cuda::std::span<const float, 6>",
        "cuda::std::span<int>*",
        "cuda::std::mdspan<const float, cuda::std::dextents<int, 2>>",
        "cuda::std::mdspan<float, cuda::std::extents<long, 3, cuda::std::dynamic_extent>, cuda::std::layout_left>",
        "cuda::std::complex<float>",
        "Box<cuda::std::span<float>>",
        "PackedTensorAccessor32<float, 2>",
        "PackedTensorAccessor64<const double, 1, RestrictPtrTraits>",
    ]
    source = f"""#include <torch/extension.h>
        #include <cuda/std/complex>
        #include <cuda/std/mdspan>
        #include <cuda/std/span>
        using at::PackedTensorAccessor32, at::PackedTensorAccessor64, at::RestrictPtrTraits;
        template <class T> struct Box {{ T item; }};
        __global__ void k({", ".join(spellings)}) {{}}"""
    # With the headers of CUDA 12.4, a source that names dynamic_extent does not compile.
    kernel = Kernel(build(source.replace("cuda::std::dynamic_extent", "~0ull"), skip_host_code=True), "k")
    assert list(map(str, kernel.parameters)) == spellings


def test_the_stored_form_of_types_does_not_change():
    members = (Member("a", FixedArray(Pointer(None, True), 2), 0), Member("b", scalar("int8"), 16, 3))
    types = {1: Struct("S", 24, members, alignment=8)}
    stored = (
        'k\0["k",[[1,{"class":"Struct","name":"S","size":24,"members":[{"class":"Member","name":"a","type":'
        '{"class":"FixedArray","element":{"class":"Pointer","pointee":null,"is_const":true},"length":2},"offset":0},'
        '{"class":"Member","name":"b","type":{"class":"Numeric","form":"scalar","element":"int8","length":1,'
        '"alignment":1},"offset":16,"bits":3}],"alignment":8}]]]'
    )
    assert cpp_types.store_signature(b"k", types) == stored.encode()
    assert cpp_types.load_signature(stored) == ("k", types)


@needs_cccl
def test_spans_and_their_elements():
    prelude = f"""#include <cuda/std/span>
        #include <cuda/std/mdspan>
        #include <cuda/std/cstddef>
        using namespace cuda::std; {PAIR} enum E : unsigned short {{ A }};
        struct Scaled : default_accessor<float> {{}};"""
    elements = {"char": scalar("int8"), "byte": None, "E": scalar("uint16"), "Pair": Struct("Pair", 8, alignment=4)}
    spellings = ["span<const float>", "span<int, 6>", "mdspan<float, dextents<int, 1>, layout_right, Scaled>"]
    spellings += [f"span<{element}>" for element in elements]
    spellings += [f"mdspan<{element}, dextents<int, 1>>" for element in elements]
    dynamic, fixed, custom, *others = same_as_parameter_and_member(prelude, spellings)
    assert dynamic == View(dynamic.name, 16, Pointer(FLOAT, True), 0, "uint64", "C", (None,), (8,), is_flat=True)
    assert fixed == View(fixed.name, 8, Pointer(INT, False), 0, "uint64", "C", (6,), (None,), is_flat=True)
    assert isinstance(custom, Struct)
    assert [view.pointer.pointee for view in others] == 2 * list(elements.values())


@needs_cccl
def test_generated_mdspans_have_the_layout_of_initialised_variables():
    draw = random.Random(1)
    prelude = "#include <cuda/std/mdspan>\nusing namespace cuda::std;\n"
    orders = {"layout_right": "C", "layout_left": "F", "layout_stride": "strided"}
    spellings, expected, oracles = [], [], ""
    for number, layout in enumerate(5 * list(orders)):
        index, element = draw.choice(list(generated_structs.INTEGERS.items()))
        shape = draw.sample([2, 3, 4], draw.randint(1, 3))
        extents = tuple(draw.choice([length, None]) for length in shape)
        strides = [math.prod(shape[:axis]) for axis in range(len(shape))] if layout == "layout_stride" else []
        listed = ", ".join(str(extent or "dynamic_extent") for extent in extents)
        spellings.append(f"mdspan<float, extents<{index}, {listed}>, {layout}>")
        expected.append((orders[layout], element, extents, shape, strides))
        mapping = f"M{number}::extents_type({', '.join(map(str, shape))})"
        if strides:
            mapping += f", array<{index}, {len(shape)}>{{{', '.join(map(str, strides))}}}"
        oracles += f"using M{number} = {spellings[-1]};\n"
        oracles += f"__device__ M{number} oracle{number}((float *)nullptr, M{number}::mapping_type({mapping}));\n"
    variables = variables_of(prelude + oracles)

    for number, view in enumerate(same_as_parameter_and_member(prelude, spellings)):
        order, index, extents, shape, strides = expected[number]
        assert (view.order, view.index, view.extents, view.pointer) == (order, index, extents, Pointer(FLOAT, False))
        data = bytearray(view.size)
        for offset, value in zip(view.extent_offsets + view.stride_offsets, shape + strides, strict=True):
            if offset is not None:
                data[offset] = value
        assert (data, view.pointer_offset) == (variables[f"oracle{number}"], 0), view
