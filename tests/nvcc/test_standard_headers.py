"""cudalink's standard headers, which replace the host's C and C++ libraries under NVRTC."""

import io
import os
import pathlib
import shutil
import statistics
import string
import sys
import time

import pytest
from header_probes import includes
from support import HAS_CCCL, NVRTC, build, needs, needs_cccl, needs_cub, plan_of, program, python

import cudalink
from cudalink import NVRTCError
from cudalink.backends.base import RunOptions
from cudalink.nvcc import STANDARD_FOLDER, standard
from cudalink.toolchain import toolkit

C_HEADERS = [
    "assert",
    "float",
    "inttypes",
    "limits",
    "math",
    "stdalign",
    "stdarg",
    "stdbool",
    "stddef",
    "stdint",
    "stdio",
    "stdlib",
    "string",
    "time",
]
C_SPELLINGS = [spelling for name in C_HEADERS for spelling in (f"{name}.h", f"c{name}")]
TEXTS = {path.name: path.read_text() for path in pathlib.Path(STANDARD_FOLDER).iterdir() if path.is_file()}
FORWARDERS = sorted(name for name, text in TEXTS.items() if "forward_headers" in text)


def compiles_cleanly(names, body, before="", **options):
    logs = io.StringIO()
    source = f'{includes(names)}{before}\nextern "C" __global__ void use(float *p) {{ {body} }}'
    code = build(source, logs=logs, **{"device_as_default_execution_space": False, **options})
    assert logs.getvalue() == ""
    return code.info.kernels == ("use",)


def has_twin(name):
    return any(os.path.exists(f"{folder}/cuda/std/{name}") for folder in toolkit.toolkit_dirs())


@pytest.mark.parametrize("std", ["c++11", "c++17", "c++20"])
def test_the_c_headers_in_both_spellings(std):
    if std == "c++11" and NVRTC >= (12, 8):
        pytest.skip("this libcu++ needs a newer dialect")
    body = """
        static_assert(sizeof(std::uint64_t) == 8 && sizeof(int16_t) == 2 && sizeof(ushort) == 2, "");
        struct Pair { char a; double b; };
        static_assert(offsetof(Pair, b) == 8, "");
        constexpr float low = -INFINITY;
        assert(p != NULL);
        std::memcpy(p, p + 4, 4);
        std::printf("%" PRId64 " %f", INT64_C(1), std::sqrt(2) + pow(p[0], 2.0) + fmax(p[1], 0.5) + M_PI);
        p[0] = low + FLT_MAX + std::abs(p[1]) + std::isnan(p[2]) + std::ceil(3) + isnormal(p[3]) + (true || EOF);
    """
    in_a_condition = "#if UINT64_C(1) << 40 < SIZE_MAX && INT32_MAX == 0x7fffffff\n#else\n#error\n#endif"
    assert compiles_cleanly(C_SPELLINGS, body, in_a_condition, std=std)


@pytest.mark.parametrize("name", [*C_SPELLINGS[::2], "sys/types.h", "new", "initializer_list"])
def test_a_c_header_stands_alone_and_reads_none_of_the_slow_ones(name):
    job = standard.with_standard_headers(plan_of(program(f"#include <{name}>"), "ptx").job)
    read = job.backend.run(job, RunOptions(list_headers=True)).manifest
    assert standard.path_of(name) in map(os.path.normpath, read.files)
    assert read.why_uncacheable is None
    assert NVRTC < (12, 5) or not [path for path in read.files if path.endswith(("/type_traits", "std/limits"))]


@pytest.mark.posix
def test_the_c_headers_cost_no_more_than_a_few_small_kernels():
    def seconds(source):
        start = time.process_time()
        build(source)
        return time.process_time() - start

    kernel = "__global__ void k(float *p) { *p = sqrtf(*p); }"
    # A machine's speed varies from one second to the next, so each compile is weighed against its neighbour.
    ratios = [seconds(f"#include <math.h>\n{kernel}") / seconds(kernel) for _ in range(5)]
    # It is under 3, and over 25 with the <cmath> of a recent libcu++.
    assert statistics.median(ratios) < 6


def test_the_limits_of_the_fast_types_are_those_of_the_types():
    checks = [
        f"static_assert(UINT_FAST{bits}_MAX == uint_fast{bits}_t(-1));"
        f"static_assert(INT_FAST{bits}_MAX == uint_fast{bits}_t(-1) / 2);"
        f"static_assert(INT_FAST{bits}_MIN == -INT_FAST{bits}_MAX - 1);"
        for bits in (8, 16, 32, 64)
    ]
    assert compiles_cleanly(["cstdint"], "".join(checks))


def test_assert_follows_ndebug_as_it_stands_at_the_include():
    kernel = "#include <assert.h>\n__global__ void k(int *p) { assert(*p); }"
    assert b"__assertfail" in build(kernel, "ptx").code
    assert b"__assertfail" not in build(f"#define NDEBUG\n{kernel}", "ptx").code


def test_the_c_headers_need_no_libcudacxx_and_the_others_say_that_they_do(monkeypatch):
    monkeypatch.setattr(toolkit, "find_headers", lambda nvrtc: ())
    assert compiles_cleanly(C_SPELLINGS, "p[0] = uint_fast8_t(M_PI) + SIZE_MAX % 2 + INT_FAST16_MAX;")
    with pytest.raises(NVRTCError, match=r"forwards to libcu\+\+, which was not found. .*pip install"):
        build("#include <tuple>")


@needs_cccl
@pytest.mark.parametrize("std", ["c++14", "c++17", "c++20"][NVRTC >= (12, 8) :])
def test_every_header_that_forwards_to_an_installed_libcudacxx_header(std):
    names = [name for name in FORWARDERS if has_twin(name) or name == "algorithm"]
    assert len(names) > 15
    assert compiles_cleanly(names, "p[0] = std::min(p[1], p[2]);", std=std)


CXX = ("cmath", "cstdint", "cstring", "algorithm", "array", "complex", "functional", "limits", "tuple", "type_traits")
USES_CXX = """
    std::array<float, 3> values{p[0], p[1], p[2]};
    auto pair = std::make_pair(1, 2.f);
    auto [count, scale] = std::make_tuple(2, p[3]);
    static_assert(std::is_same_v<std::tuple<int>, cuda::std::tuple<int>>);
    static_assert(std::tuple_size_v<decltype(values)> == 3 && std::is_floating_point_v<std::common_type_t<int, float>>);
    std::swap(values[0], values[1]);
    std::complex<float> z(p[4], p[5]);
    p[0] = std::get<1>(values) + std::get<0>(pair) + count * scale + std::abs(std::exp(z) + std::pow(z, 2.f));
    p[1] = std::max({p[1], p[2], std::numeric_limits<float>::lowest()}) + std::plus<float>()(INFINITY, std::sqrt(p[2]));
"""


@needs_cccl
def test_the_cxx_headers_are_libcudacxxs_own():
    assert compiles_cleanly(CXX, USES_CXX)


@needs_cub
@pytest.mark.parametrize("ours_first", [True, False])
def test_beside_cub_thrust_and_cuda_std_under_using_namespace_std(ours_first):
    theirs = ("cub/block/block_reduce.cuh", "thrust/pair.h", "cuda/std/cmath", "cuda/std/tuple", "cuda_fp16.h")
    body = """
        using Reduce = cub::BlockReduce<float, 32>;
        __shared__ Reduce::TempStorage storage;
        p[2] = Reduce(storage).Sum(sqrt(p[0]) + pow(p[1], 2) + abs(p[2]) + max(p[3], p[4]) + log2(8) + abs(sqrt(z)));
        p[3] = thrust::make_pair(1, 2).first + cuda::std::sqrt(p[3]) + numeric_limits<size_t>::digits + isnan(p[0]);
        turn(values.begin(), values.end(), p);
    """
    before = """
        using namespace std;
        __device__ void turn(float *from, float *to, float *out) { reverse(from, to); std::move(from, to, out); }
    """
    assert compiles_cleanly(CXX + theirs if ours_first else theirs + CXX, USES_CXX + body, before, diag_suppress=1444)


@needs_cccl
def test_an_unqualified_move_of_a_libcudacxx_type():
    body = "pair<float, int> a(p[0], 1); auto b = move(a); p[1] = forward<pair<float, int>>(b).first;"
    assert compiles_cleanly(["utility"], body, "using namespace std;")


@needs_cccl
def test_the_traits_that_programs_specialise():
    before = """
        struct Fixed { int bits; };
        namespace std {
        template <> struct numeric_limits<Fixed> { static constexpr int digits = 7; };
        template <> struct is_floating_point<Fixed> : true_type {};
        }
        static_assert(std::numeric_limits<const Fixed>::digits == 7 && std::is_floating_point_v<Fixed>);
    """
    assert compiles_cleanly(["limits", "type_traits"], "p[0] = std::numeric_limits<float>::max();", before)


@needs_cccl
def test_what_libcudacxx_lacks_is_said():
    with pytest.raises(NVRTCError, match="std::stable_sort .* only what libcu"):
        build("#include <algorithm>\n__global__ void k(int *p) { std::stable_sort(p, p + 2); }")


@pytest.mark.parametrize(
    "use",
    [
        "M_PI + INT_MAX + (ushort)p[1] + (uint)p[2] + -INFINITY",
        "sqrt(2) + pow(p[1], 2.5)",
        "std::exp(p[1])",
        pytest.param("std::pair<int, int>().first + sizeof(std::tuple<int>)", marks=needs(NVRTC >= (13, 0), "CUDA 13")),
        pytest.param("std::is_same<int, int>::value + std::max(1, 2)", marks=needs(HAS_CCCL, "libcu++")),
    ],
)
def test_what_nvcc_includes_by_itself_needs_no_include(use):
    assert compiles_cleanly([], f"p[0] = {use};")


def kernel_of(body, before):
    return build(f"{before}\n__global__ void k(float *p) {{ {body} }}", "ptx").code.decode()


@pytest.mark.parametrize("later", ["", pytest.param("#include <cuda/std/cmath>", marks=needs_cccl)])
def test_infinity_and_nan_are_constants_with_nvccs_bits_even_where_libcudacxx_defines_them_again(later):
    body = """
        constexpr float low = -INFINITY;
        static_assert(sizeof(INFINITY) == 4 && sizeof(NAN) == 4 && sizeof(HUGE_VAL) == 8, "");
        p[0] = p[9] > 0 ? -INFINITY : p[1]; p[1] = p[8] > 0 ? NAN : p[2]; p[2] = p[7] > 0 ? HUGE_VAL : low;
    """
    ptx = kernel_of(body, f"#include <math.h>\n{later}")
    assert "div." not in ptx
    assert "0fFF800000" in ptx
    assert "0f7FC00000" in ptx


@needs_cccl
def test_the_infinity_of_numeric_limits_is_a_constant():
    body = "constexpr float x = std::numeric_limits<float>::infinity(); static_assert(x > 1e38f && y != y); *p = x;"
    assert compiles_cleanly(["limits"], body, "constexpr double y = std::numeric_limits<double>::quiet_NaN();")


@pytest.mark.parametrize(
    "before",
    [
        "#include <stdint.h>",
        "#include <inttypes.h>\n#include <cstdint>\nusing namespace std;",
        "#include <stdint.h>\ntemplate <class A, class B> __device__ A min(A a, B b) { return a < b ? a : b; }",
        "typedef long long int64_t; typedef unsigned long long uint64_t;",
        pytest.param("#include <algorithm>\n#include <cstdint>\nusing namespace std;", marks=needs_cccl),
    ],
)
def test_min_and_max_take_an_int64_with_a_long(before):
    assert compiles_cleanly([], "*p = min((int64_t)p[1], 1L) + max(sizeof(p), (uint64_t)p[2]);", before)


def test_a_macro_called_min_does_not_break_the_headers(monkeypatch):
    monkeypatch.setattr(toolkit, "find_headers", lambda nvrtc: ())
    assert compiles_cleanly([], "*p = min(1, 2);", "#define min(a, b) a\n#define max(a, b) b\n#include <cstdint>")


def test_the_c_headers_may_stand_inside_extern_c():
    assert compiles_cleanly([], "*p = sqrt(2) + INT64_C(1);", f'extern "C" {{\n{includes(C_SPELLINGS[::2])}}}')


def test_a_class_that_converts_to_a_float_is_taken_by_pow_and_isnan_in_std():
    before = "struct Real { __device__ operator float() const { return 2; } };"
    assert compiles_cleanly(["cmath"], "*p = std::pow(Real(), 2.f) + std::isnan(Real());", before)


@pytest.mark.parametrize("std", ["c++17", "c++20"])
def test_a_programs_own_lerp_wins(std):
    before = "using namespace std; __device__ constexpr float lerp(float, float, float) { return 7; }"
    assert compiles_cleanly(["cmath"], "static_assert(lerp(0.f, 1.f, 0.f) == 7);", before, std=std)


@pytest.mark.parametrize("real", ["float", "double"])
def test_a_programs_own_pow_with_an_int_wins(real):
    ptx = kernel_of(
        f"*p = pow(({real})*p, 3);", f"#include <cmath>\n__device__ {real} pow({real}, int) {{ return 42; }}"
    )
    assert str(0x42280000) in ptx


@pytest.mark.parametrize("own", ["typedef long time_t;", "typedef long long off_t;"])
def test_a_program_may_declare_these_types_itself(own):
    assert compiles_cleanly(["cmath", "ctime"], "*p = 1;", own)


@pytest.mark.parametrize(
    "own",
    [
        "enum Order { LITTLE_ENDIAN = 7, BIG_ENDIAN };\nstatic_assert(BIG_ENDIAN == 8 && PDP_ENDIAN == 3412);",
        "__device__ int twice(int BYTE_ORDER) { return 2 * BYTE_ORDER; }",
        "template <bool BIG_ENDIAN> struct Reader {};",
        "#define LITTLE_ENDIAN 7\nstatic_assert(LITTLE_ENDIAN == 7);",
    ],
)
def test_a_program_may_have_its_own_names_for_byte_orders(own):
    assert compiles_cleanly(["stdint.h"], "*p = 1;", own, std="c++17")


@pytest.mark.parametrize("header", ["stdio.h", "stdint.h"])
def test_pow_with_an_int_works_in_double_after_any_standard_header(header):
    with pytest.warns(RuntimeWarning, match="pow"):
        assert ".f64" in kernel_of("*p = pow(*p, 40);", f"#include <{header}>")
    assert ".f64" not in kernel_of("*p = pow(*p, 40);", "")


@pytest.mark.parametrize("std", ["c++11", "c++14"])
def test_the_c_headers_work_in_older_dialects(std):
    source = includes(["stdio.h", "stdint.h", "stdlib.h", "string.h", "limits.h", "float.h", "math.h"])
    assert build(f"{source}__global__ void k(int64_t *p) {{ *p = INT_MAX * sqrt(*p); }}", std=std).info.kernels


@needs(HAS_CCCL and NVRTC >= (13, 5), "a libcu++ that saves min with push_macro")
def test_a_macro_that_libcudacxx_undefines_gets_a_warning():
    with pytest.warns(RuntimeWarning, match="define your macro, such as min, after the includes"):
        build("#define min(a, b) 7\n#include <stdint.h>\n#ifdef min\n#error\n#endif")


@needs_cccl
def test_no_short_macro_of_a_program_breaks_the_c_headers_or_gnus_spellings():
    names = [*string.ascii_letters, "More", "real", "size", "rank", "word", "from", "special"]
    macros = "".join(f"#define {name} 4\n" for name in names)
    own = [
        standard.path_of(header) for header in ("cmath", "cstdint", standard.GNU_SPELLINGS, standard.MOVE_AND_FORWARD)
    ]
    source = f"{macros}{includes(own)}__global__ void kernel(float *out) {{ *out = std::pow(NAN, 2); }}"
    assert build(source).info.kernels


@pytest.mark.timeout(20)
def test_a_source_that_still_fails_once_redeclared_names_are_omitted_gets_its_error():
    with pytest.raises(NVRTCError, match='invalid redeclaration of type name "off_t"'):
        build("#include <stdlib.h>\ntypedef char off_t;\ntypedef short off_t;")


def test_a_change_of_a_standard_header_is_a_miss():
    package = shutil.copytree(os.path.dirname(cudalink.__file__), "copy/cudalink")
    script = "print(program('#include <stdint.h>\\n' + USES_VALUE).compile('ptx', cache='cache').code)"
    header = pathlib.Path(package, "nvcc/std/stdint.h")
    for value in (1234567, 7654321):
        header.write_text(f"#define VALUE {value}\n")
        assert str(value) in python(script, PYTHONPATH=os.pathsep.join(["copy", *sys.path]))
