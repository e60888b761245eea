"""A whole file gets from the standard headers what it gets under nvcc, in one compile."""

import io
import os
import re
import shutil
import subprocess

import pytest
from support import NVCC, NVRTC, TESTS, needs, needs_cccl, needs_cub, needs_nvcc, program
from whole_files import by_nvcc, first_attempt, kernels_of, stored_by_got, whole, write

from cudalink import NVRTCError
from cudalink.backends import nvrtc
from cudalink.backends.base import RunOptions
from cudalink.nvcc import standard
from cudalink.toolchain import toolkit

pytestmark = [needs_cccl, pytest.mark.filterwarnings("error::RuntimeWarning")]

BY_TYPE = """template <class T> struct Is { static constexpr int which = 0; };
template <> struct Is<long> { static constexpr int which = 1; };
template <> struct Is<unsigned long> { static constexpr int which = 2; };
"""
OWN_POW = "template <class T> __device__ constexpr int pow(T, int) { return 7; }"
# Each name has the text of a file, an expression for its kernel, and the value that nvcc gives that.
WITHOUT_LIBCUDACXX = {
    "mixed maths": ("", "sizeof(fmod(1.f, 3))", 8),
    "M_PI is there first": ("#ifndef M_PI\n#define M_PI 3.f\n#endif", "sizeof(M_PI)", 8),
    "a macro that is only tested": ("#if INT_MAX > 40000\n#define X 1\n#else\n#define X 2\n#endif", "X", 1),
    "FLT_MAX is not there": ("#ifndef FLT_MAX\n#define FLT_MAX 5\n#endif", "FLT_MAX + sizeof(sqrt(2))", 13),
    "FLT_MAX is not in <cmath>": ("#include <cmath>\n#ifndef FLT_MAX\n#define FLT_MAX 5\n#endif", "FLT_MAX", 5),
    "a tested limit": ("#include <cstdint>\n#if INT_FAST16_MAX > 40000\nenum { wide = 3 };\n#endif", "wide", 3),
    "own FLT_MAX": ("constexpr int FLT_MAX = 6;", "FLT_MAX", 6),
    "ushort and uint": ("", "sizeof(ushort) + sizeof(uint)", 6),
    "int64_t": (f"#include <cstdint>\n{BY_TYPE}", "Is<int64_t>::which + 10 * Is<uintptr_t>::which", 21),
    "int64_t with no include": (BY_TYPE, "Is<int64_t>::which", 1),
    "int_fast16_t": ("#include <stdint.h>", "sizeof(int_fast16_t) + sizeof(UINT_FAST32_MAX)", 16),
    "NULL": ("", "sizeof(NULL)", 8),
    "pow of a float and an int": ("", "sizeof(pow(1.f, 2))", 8),
    "pow in a comment": ("/* It uses\n exp, pow, log. */", "sizeof(pow(1.f, 2))", 8),
    "own template of pow": (OWN_POW, "pow(2.f, 2) + pow(2., 2)", 14),
    "own overload of pow": ("__device__ inline char pow(float, int) { return 3; }", "pow(2.f, 2)", 3),
    "isnan and its kin": (
        "",
        "sizeof(isnan(1.f)) + sizeof(isinf(1.)) + sizeof(isfinite(1.f)) + sizeof(signbit(1.))",
        4,
    ),
    "min and limits": ("", "std::min(9, std::numeric_limits<short>::digits)", 9),
    "included traits": ("#include <type_traits>\n#include <algorithm>", "std::max(0, +std::is_same_v<int, int>)", 1),
    "pair and array": ("#include <array>", "std::get<1>(std::array{3, 4}) + (std::pair(1, 2) < std::pair(1, 3))", 5),
    "own half": ("struct half { char bytes[5]; };", "sizeof(half)", 5),
    "a constant named half": ("constexpr int half = 4;", "half", 4),
    "int128": ("", "sizeof(__int128)", 16),
    "GNU spellings": ("", "__builtin_popcount(7) + sizeof(__typeof__(1.))", 11),
    "the driver's header": ("#include <cuda.h>", "sizeof(CUdeviceptr)", 8),
    "asynchronous copies": (f"#include <cuda_pipeline_primitives.h>\n{BY_TYPE}", "Is<uint64_t>::which", 2),
}
WITH_LIBCUDACXX = {
    "int64_t of libcu++": (
        f"#include <cuda/std/chrono>\n#include <cuda/std/cstdint>\n#include <ctime>\n{BY_TYPE}",
        "Is<cuda::std::int64_t>::which + 10 * Is<time_t>::which + 100 * Is<uint64_t>::which",
        211,
    ),
    "complex": ("#include <complex>\nstruct S { float a; std::complex<float> z; };", "sizeof(S)", 12),
    "a name that is not light": ("#include <type_traits>", "std::is_union<int>::value + std::min(3, 4)", 3),
}
# Nothing in the words of these files shows what they need, so their first compile fails.
AFTER_A_FALLBACK = {
    "libcu++ behind a macro": (
        f"#define HEADER <cuda/std/array>\n#include HEADER\n{BY_TYPE}",
        "Is<int64_t>::which + std::min(2, 3)",
        3,
    ),
    "asynchronous copies behind a macro": (
        f"#define HEADER <cuda_pipeline_primitives.h>\n#include HEADER\n{BY_TYPE}",
        "Is<uint64_t>::which",
        2,
    ),
    "a plain name in std": ("#include <utility>\nusing namespace std;", "sizeof(exchange(*p, 1))", 4),
    "a member that is not light": ("#include <array>", "sizeof(*std::array{3, 4}.rbegin())", 4),
    "an operator that is not light": ("#include <array>", "sizeof(std::array{3, 4} < std::array{3, 5})", 1),
    "own uint64_t": (f"typedef unsigned long long uint64_t;\n{BY_TYPE}", "Is<int64_t>::which + sizeof(uint64_t)", 9),
}
CASES = WITHOUT_LIBCUDACXX | WITH_LIBCUDACXX | AFTER_A_FALLBACK


def file_with(text, value):
    return write("whole.cu", f'{text}\nextern "C" __global__ void got(int *p) {{ *p = {value}; }}\n')


def ptx_of(text, names=(), **options):
    return whole(write("whole.cu", text), **options).compile("ptx", names).code


def arithmetic_of(ptx):
    return sorted(re.findall(rb"\b(?:add|sub|mul|div|fma|ex2|min|max)\.[\w.]*(?:f32|f64)", ptx))


@pytest.fixture
def compiles(monkeypatch):
    """The jobs that NVRTC compiles, apart from those that it only preprocesses."""
    jobs = []
    compile_job = nvrtc.compile_job

    def record(job, *arguments):
        if job.host_code_is_skipped:
            jobs.append(job)
        return compile_job(job, *arguments)

    monkeypatch.setattr(nvrtc, "compile_job", record)
    return jobs


@pytest.mark.parametrize("name", CASES)
def test_a_file_gets_what_nvcc_gives_it(name, compiles):
    text, value, expected = CASES[name]
    assert stored_by_got(whole(file_with(text, value), warnings_as_errors=True).compile("ptx").code) == expected
    if name not in AFTER_A_FALLBACK:
        (job,) = compiles
        assert (standard.LIGHT in job.settings.texts("define_macro")) == (name in WITHOUT_LIBCUDACXX)


@needs_nvcc
@pytest.mark.parametrize("name", CASES)
def test_nvcc_gives_those_values(name):
    text, value, expected = CASES[name]
    assert stored_by_got(by_nvcc(file_with(text, value))) == expected


@needs_nvcc
def test_the_implicit_macros_are_among_nvccs():
    """The tests of the C headers compare their values."""
    command = [NVCC, "-E", "-Xcompiler", "-dM", write("empty.cu", "")]
    of_nvcc = re.findall(rb"#define (\w+)", subprocess.run(command, capture_output=True, check=True).stdout)
    ours = set(re.findall(rb"#define (\w+)", standard.implicit_definitions()))
    assert {b"M_PI", b"INT_MAX", b"BYTE_ORDER", b"RAND_MAX"} <= ours <= set(of_nvcc)


def test_a_text_keeps_the_types_of_nvrtc():
    source = (
        f"#include <cstdint>\n#include <cmath>\n{BY_TYPE}"
        + """
    extern "C" __global__ void got(int *p) { *p = Is<int64_t>::which + sizeof(isnan(1.f)) + sizeof(int_fast32_t); }"""
    )
    assert stored_by_got(program(source).compile("ptx").code) == 8


def test_a_file_for_nvrtc_keeps_its_own_int64_t_and_traits():
    text = """#include <stdint.h>
    typedef long long int64_t;
    namespace std { template <class T> struct is_void { static constexpr int value = 5; }; }"""
    path = file_with(text, "sizeof(int64_t) + std::is_void<int>::value")
    assert stored_by_got(whole(path).compile("ptx").code) == 13


def test_the_device_runtime_needs_no_include_and_no_link(compiles):
    text = "__global__ void k() { cudaGridDependencySynchronize(); }"
    assert b"griddepcontrol.wait" in ptx_of(text, arch="sm_90", warnings_as_errors=True)
    assert len(compiles) == 1


@pytest.mark.parametrize(("name", "mangled"), [("half", "6__half"), ("nv_bfloat16", "13__nv_bfloat16")])
def test_a_type_of_16_bits_brings_its_header(name, mangled, compiles):
    assert mangled.encode() in ptx_of(f"__global__ void k({name} *p) {{ p[0] = p[1]; }}")
    assert mangled.encode() in ptx_of("template <class T> __global__ void k(T *p) { p[0] = p[1]; }", [f"k<{name}>"])
    assert len(compiles) == 2


def test_half_comes_although_a_variable_has_that_name():
    assert b"6__half" in ptx_of("__global__ void k(half *p) {}\n__global__ void j(int *p) { int half = 2; *p = half; }")


def test_a_macro_that_configures_half_comes_before_its_header():
    text = """#define __CUDA_NO_HALF_CONVERSIONS__
    #include <mma.h>
    template <class T> __device__ constexpr int converts(T *x, decltype(float(*x)) = 0) { return 1; }
    __device__ constexpr int converts(...) { return 2; }"""
    assert stored_by_got(whole(file_with(text, "converts((half *)0)")).compile("ptx").code) == 2


@needs_cub
def test_a_macro_that_configures_libcudacxx_comes_before_it():
    text = """#include <cuda/std/cassert>
    __global__ void k(int *p) { _CCCL_ASSERT(*p, "a message"); }"""
    assert b"__assertfail" not in ptx_of(text)
    assert b"__assertfail" in ptx_of("#define CCCL_ENABLE_ASSERTIONS\n" + text)


@needs(os.environ.get("CUTLASS_INCLUDE"), "the CUTLASS that nox installs")
@pytest.mark.parametrize(("header", "is_whole"), [("cmath", False), ("cmath", True), ("cuda/std/cmath", True)])
def test_the_maths_may_come_before_cutlass(header, is_whole):
    text = f"""#include <{header}>
    #include <cutlass/numeric_types.h>
    extern "C" __global__ void got(int *p) {{ *p = cutlass::fpclassify(cutlass::half_t(0)); }}"""
    compiled = program(text, include_path=os.environ["CUTLASS_INCLUDE"], skip_host_code=is_whole)
    log = io.StringIO()
    assert b"got" in compiled.compile("ptx", logs=log).code
    assert "FP_NORMAL" not in log.getvalue()


OWN_OPERATORS = {
    "by value": ("half operator+(half a, half b) { return __hadd_sat(a, b); }", "half", "*p = p[1] + p[2]"),
    "another result": ("void operator+=(half &a, const half &b) { a = __hadd_sat(a, b); }", "half", "*p += p[1]"),
    "half2": ("half2 operator+(half2 a, half2 b) { return __hadd2_sat(a, b); }", "half2", "*p = p[1] + p[2]"),
}


@pytest.mark.parametrize("name", OWN_OPERATORS)
def test_an_extension_keeps_its_own_operators_for_half(name):
    definition, kind, statement = OWN_OPERATORS[name]
    text = f"#include <cuda_fp16.h>\n__device__ {definition}\n__global__ void k({kind} *p) {{ {statement}; }}"
    assert b"add.sat.f16" in ptx_of(text)


def test_cudas_operators_for_half_stay_otherwise():
    assert b"add.f16" in ptx_of("#include <torch/extension.h>\n__global__ void k(half *p) { *p = p[1] + p[2]; }")


def test_pytorchs_macros_are_defined_where_its_types_need_them():
    text = "#include <torch/extension.h>\n__global__ void k(at::Half *p, bool *less) { *less = p[0] < p[1]; }"
    assert b"setp.lt.f32" in ptx_of(text)
    with pytest.raises(NVRTCError, match="more than one"):
        ptx_of(text, undefine_macro=["__CUDA_NO_HALF_OPERATORS__", "__CUDA_NO_HALF_CONVERSIONS__"])


KEEPING_THE_NAME = {
    "a kernel": ("__global__ void pow(int *p) { *p = 1; }", "_Z3powPi"),
    "a kernel from a macro": ("#define K(name) __global__ void name(int *p) { *p = 1; }\nK(pow)", "_Z3powPi"),
    "a kernel on two lines": ("__global__ void\npow(int *p) { *p = 1; }", "_Z3powPi"),
    "a kernel after a macro": ("#define KERNEL __global__ void\nKERNEL pow(int *p) { *p = 1; }", "_Z3powPi"),
    "an #undef": ("#undef pow", "_Z1kPf"),
    "a type": ("namespace op { struct pow {}; }\n__global__ void j(op::pow) {}", "_Z1jN2op3powE"),
    "a variable": ("namespace op { __device__ int pow; }\n__global__ void j() { op::pow = 1; }", "_ZN2op3powE"),
}


@pytest.mark.parametrize("name", KEEPING_THE_NAME)
def test_a_file_with_its_own_use_for_the_name_pow_must_call_std_pow(name):
    text, symbol = KEEPING_THE_NAME[name]
    text += "\n__global__ void k(float *p) { *p = %s(*p, 3); }"
    assert symbol.encode() in ptx_of(text % "std::pow")
    with pytest.raises(NVRTCError, match="Write std::pow or powf in this call"):
        ptx_of(text % "pow")


def test_a_function_named_pow_keeps_its_name_for_the_linker():
    text = "struct V { float x; };\n__device__ V pow(V v, V) { return v; }"
    assert b"_Z3pow1VS_" in ptx_of(text, relocatable_device_code=True)


@needs(NVRTC >= (13, 3) and toolkit.find_tileiras(), "the tile extra")
def test_tile_code_keeps_its_own_isnan():
    text = """#include <cuda_tile.h>
    namespace ct = cuda::tiles;
    __tile_global__ void k(float *p) {
      auto places = p + ct::iota<ct::tile<int, ct::shape<8>>>();
      ct::store(places, ct::select(ct::isnan(ct::load(places)), ct::load(places + 1), ct::load(places)));
    }"""
    assert whole(write("tile.cu", text), tile=True).compile("cubin").info.kernels == ("_Z1kPf",)


def test_the_parts_of_a_link_have_the_same_pair():
    text = "#include <utility>\n__device__ int first(std::pair<int, int> both) { return both.first; }"
    parts = (ptx_of(opening + text, relocatable_device_code=True) for opening in ("", "#include <cuda/atomic>\n"))
    (name,) = {re.search(rb"_Z5first\w+?(?=\()", ptx)[0] for ptx in parts}
    assert b"4pair" in name


def test_an_error_names_pow_as_the_source_does():
    with pytest.raises(NVRTCError, match='overloaded function "pow"') as caught:
        ptx_of("__global__ void k(float *p) { *p = pow(p, 3); }")
    assert "__cudalink_pow" not in caught.value.log


@pytest.mark.parametrize("opening", ["", "#include <cuda/std/limits>"])
def test_the_limits_of_half_are_refused_unless_they_are_specialised(opening):
    text = f"{opening}\n#include <cuda_fp16.h>\n#include <limits>\n"
    with pytest.raises(NVRTCError, match="Write cuda::std::numeric_limits"):
        whole(file_with(text, "std::numeric_limits<half>::digits")).compile("ptx")
    text += "template <> class std::numeric_limits<half> { public: static constexpr int digits = 11; };"
    assert stored_by_got(whole(file_with(text, "std::numeric_limits<half>::digits")).compile("ptx").code) == 11


def test_complex_numbers_compute_as_those_of_libcudacxx():
    text = """#include <complex>
    #include <cuda/std/complex>
    extern "C" __global__ void k(float *p) {
      NAMESPACE::complex<float> z(p[0], p[1]), w(p[2], p[3]);
      z *= w;
      z = NAMESPACE::exp(z / w - 2.f) + conj(-z);
      p[0] = z.real(), p[1] = NAMESPACE::abs(z);
    }"""
    ours, theirs = (ptx_of(text.replace("NAMESPACE", name)) for name in ("std", "cuda::std"))
    assert arithmetic_of(ours) == arithmetic_of(theirs) != []


@needs_cub
@pytest.mark.parametrize(
    ("opening", "name", "with_all"),
    [
        ("", "cub::BlockReduce<int, 64>::TempStorage", False),
        ("", "cub::WarpExchange<int, 2>::TempStorage", True),
        ("using namespace cub;", "WarpExchange<int, 2>::TempStorage", True),
    ],
)
def test_cub_brings_the_parts_that_are_named(opening, name, with_all, compiles):
    text = f"#include <cub/cub.cuh>\n{opening}"
    assert stored_by_got(whole(file_with(text, f"sizeof({name})")).compile("ptx").code) > 0
    (job,) = compiles
    read = [include.path for include in job.backend.run(job, RunOptions()).listing]
    assert any(path.endswith("block_radix_sort.cuh") for path in read) == with_all


THRUST = """#include <thrust/complex.h>
#include <thrust/extrema.h>
#include <thrust/swap.h>
extern "C" __global__ void numbers(thrust::complex<float> *z) { z[0] = thrust::exp(z[1] * z[2]) / z[3]; }
extern "C" __global__ void extrema(int *p) { p[0] = thrust::min(p[1], thrust::max(p[2], p[3])); }
extern "C" __global__ void exchange(int *p) { thrust::swap(p[0], p[1]); }
"""


@needs_cub
def test_thrusts_complex_numbers_and_extrema_compile(compiles):
    assert set(kernels_of(ptx_of(THRUST))) == {"numbers", "extrema", "exchange"}
    assert len(compiles) == 1


@needs_nvcc
def test_thrusts_complex_numbers_and_extrema_are_nvccs():
    ours, nvccs = ptx_of(THRUST), by_nvcc("whole.cu")
    # Under NVRTC, libcu++ detects an infinity with other instructions.
    assert arithmetic_of(ours) == arithmetic_of(nvccs) != []
    # With some releases, Thrust's headers give nvcc an empty kernel of CUB's.
    expected = {name: code for name, code in kernels_of(nvccs).items() if "EmptyKernel" not in name}
    assert {**kernels_of(ours), "numbers": None} == {**expected, "numbers": None}


@needs_cub
@needs(shutil.which("g++"), "a host compiler")
def test_the_sequential_algorithms_give_thrusts_values():
    """Thrust itself runs on the host. cudalink's versions run in NVRTC's front end, as constant expressions."""
    sizes = (0, 1, 33, 150)
    algorithms = (TESTS / "data/thrust_algorithms.cuh").read_text()
    printing = "".join(f'printf("%u ", digest_of_algorithms({size}));' for size in sizes)
    write("host.cpp", f"#include <cstdio>\n{algorithms}\nint main() {{ {printing} }}")
    flags = ["-DTHRUST_DEVICE_SYSTEM=THRUST_DEVICE_SYSTEM_CPP", "-DCONSTEXPR=", "-D__host__=", "-D__device__=", "-w"]
    flags += [f"-I{folder}" for folder in toolkit.toolkit_dirs()]
    subprocess.run(["g++", "-std=c++17", *flags, "host.cpp", "-o", "host"], check=True)
    expected = subprocess.run(["./host"], capture_output=True, check=True).stdout.split()

    text = f"{algorithms}\ntemplate <int Size, unsigned Digest = digest_of_algorithms(Size)> __global__ void k() {{}}"
    limit = "-Xcudafe=--max_cost_constexpr_call=100000000"
    ptx = ptx_of(text, [f"k<{size}>" for size in sizes], define_macro="CONSTEXPR=constexpr", extra_flags=[limit])
    digests = dict(re.findall(rb"\.entry _Z1kILi(\d+)ELj(\d+)E", ptx))
    assert [digests[b"%d" % size] for size in sizes] == expected


@needs_cub
def test_the_sequential_algorithms_take_thrusts_iterators_and_functors():
    text = """#include <thrust/device_vector.h>
    __global__ void k(float *keys, int *values, int size) {
      auto pairs = thrust::make_zip_iterator(thrust::make_tuple(keys, values));
      thrust::sort(thrust::device, pairs, pairs + size);
    }
    extern "C" __global__ void got(int *p) {
      *p = thrust::reduce(thrust::seq, thrust::counting_iterator<int>(0), thrust::counting_iterator<int>(5));
    }"""
    assert stored_by_got(ptx_of(text)) == 10


@pytest.mark.parametrize(
    ("group", "is_light"),
    [("this_thread_block()", True), ("this_grid()", False), ("tiled_partition<64>(this_thread_block())", False)],
)
def test_cooperative_groups_leave_out_libcudacxx_only_where_the_code_stays_the_same(group, is_light):
    text = "#include <cooperative_groups.h>\nusing namespace cooperative_groups;\n"
    text += f'extern "C" __global__ void k(int *p) {{ auto g = {group}; p[g.thread_rank()] = 1; sync(g); *p += 2; }}'
    macros = first_attempt(text).job.settings.texts("define_macro")
    assert ("_CG_LIMIT_INCLUDED_DEPENDENCIES" in macros) == is_light
    if is_light:
        plain = whole(write("k.cu", text), skip_host_code=False).compile("ptx").code
        assert kernels_of(whole("k.cu").compile("ptx").code) == kernels_of(plain)
