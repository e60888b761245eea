"""Test skipping host code as a user sees it: the option, the messages, and its use with caches, batches and links."""

import io
import pathlib
import re
import sys
import time
import warnings

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import KERNEL, TEMPLATE, build, ir, link, needs_cccl, needs_link, program, ptx
from whole_files import MAIN, SAMPLES, first_attempt, kernels_of, stored_by_got, whole, write

from cudalink import (
    CompileError,
    CUDAError,
    InputError,
    NVRTCError,
    Program,
    ProgramOptions,
    cli,
    compile_many,
)
from cudalink.backends import nvrtc
from cudalink.backends.base import NativeFailure
from cudalink.program import recipe_of
from cudalink.skipping import preprocessing
from cudalink.utils import Bundle, InMemoryProgramCache, make_program_cache_key, record_bundle

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

GOT = 'extern "C" __global__ void got(int *p) { *p = %s; }\n'
HOST = "#include <vector>\nint count() { return std::vector<int>(3).size(); }\n"
TORCH = "#include <torch/extension.h>\n"
LAUNCH = "void run(int *p) { fill<32><<<1, 1>>>(p); fill< 2 * 4 ><<<1, 1>>>(p); }\n"


def compiled(text, target="ptx", names=(), cache=None, **options):
    return whole(write("whole.cu", text), **options).compile(target, names, cache=cache)


def got(text, **options):
    return stored_by_got(compiled(text, **options).code)


def refused(text, **options):
    with pytest.raises(CompileError) as caught:
        compiled(text, **options)
    return caught.value


@pytest.fixture
def tries(mocker):
    """Count the compiles. Runs of the preprocessor do not count."""
    compiles = mocker.Mock()
    compile_job = nvrtc.compile_job

    def counting(job, more_flags=()):
        if "-Xcudafe=--preprocess" not in more_flags:
            compiles()
        return compile_job(job, more_flags)

    mocker.patch.object(nvrtc, "compile_job", counting)
    return compiles


class TestFromFile:
    def test_the_file_is_read_at_once_and_names_the_result(self):
        path = write("kernels/a.CU", HOST + GOT % 1)
        read = whole(path, name="other")
        path.unlink()
        assert read.compile("cubin").name == str(path)

    def test_the_suffix_determines_the_language(self):
        assert whole(write("a.ll", ir())).backend == "NVVM"
        assert recipe_of(whole(write("a.ptx", ptx()))).language == "ptx"
        with pytest.raises(InputError, match=r"'a.txt' cannot be detected from its suffix.*\.cu"):
            whole(write("a.txt", KERNEL))

    def test_what_is_no_file_is_refused(self):
        with pytest.raises(FileNotFoundError, match=r"'none\.cu' cannot be read"):
            whole("none.cu")
        with pytest.raises(TypeError, match="must be a str or a Path, not int"):
            whole(3)

    def test_the_options_are_left_as_they_were(self):
        options = ProgramOptions(arch="sm_80", define_macro=["A", ("N", "3")])
        assert stored_by_got(Program.from_file(write("a.cu", HOST + GOT % "A + N"), options).compile("ptx").code) == 4
        assert options == ProgramOptions(arch="sm_80", define_macro=["A", ("N", "3")])

    @pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
    def test_files_as_windows_saves_them(self, encoding):
        write("n.h", (HOST + "#define N \\\n 5\n").replace("\n", "\r\n").encode(encoding))
        assert got(('#include "n.h"\n' + GOT % "N" + MAIN).replace("\n", "\r\n").encode(encoding)) == 5


class TestTheOption:
    @pytest.mark.parametrize("text", [HOST + KERNEL, KERNEL + MAIN, "#include <torch/all.h>\n" + KERNEL])
    def test_text_needs_it_and_the_error_says_so(self, text):
        with pytest.raises(NVRTCError, match="skip_host_code=True"):
            build(text)
        assert "skip_host_code=True" in str(refused(text, skip_host_code=False))
        assert b"store" in build(text, skip_host_code=True).code

    @pytest.mark.parametrize(
        "more", ["", "int helper() { return 1; }\n", "#ifndef __CUDACC_RTC__" + MAIN + "#endif\n",
                 "#if __CUDA_ARCH__ < 100" + MAIN + "#endif\n"],
    )  # fmt: skip
    def test_a_source_that_compiles_as_it_is_keeps_its_bytes_and_takes_one_try(self, more, tries):
        plain = compiled(more + KERNEL, skip_host_code=False).code
        tries.reset_mock()
        assert compiled(more + KERNEL).code == plain
        assert tries.call_count == 1

    def test_with_the_device_as_the_default_even_main_compiles_as_it_is(self):
        options = {"device_as_default_execution_space": True, "relocatable_device_code": True}
        text = KERNEL + "\n__device__ int f() { return 1; }\nint g() { return 2; }" + MAIN
        assert compiled(text, **options).code == compiled(text, skip_host_code=False, **options).code

    def test_an_unmarked_function_may_launch_from_the_device(self):
        text = "__global__ void a() {}\nvoid go() { a<<<1, 1>>>(); }\n__global__ void b() { go(); }"
        options = {"relocatable_device_code": True, "device_as_default_execution_space": True}
        assert kernels_of(compiled(text, **options).code) == kernels_of(
            compiled(text, skip_host_code=False, **options).code
        )

    def test_the_systems_macros_are_hidden_from_libraries(self):
        write("inc/nv/a.h", "#ifdef __NVCC__\n#error seen\n#endif\n#define FROM_A_LIBRARY 1")
        text = "#include <nv/a.h>\n#if defined(__NVCC__) && FROM_A_LIBRARY\n#define N 1\n#else\n#define N 2\n#endif\n"
        assert got(text + GOT % "N" + MAIN, include_path="inc") == 1

    def test_the_compilers_own_macros_take_no_second_try(self, tries):
        branches = "".join(f"#ifdef cudaStreamDefault\n#define N{n} 1\n#endif\n" for n in range(9))
        assert got(branches + GOT % "N8" + MAIN) == 1
        assert tries.call_count == 1

    def test_constants_that_call_one_host_function_are_removed_together(self, tries):
        constants = "".join(f"const int {name} = getpid();\n" for name in "abc")
        assert (
            got("#include <unistd.h>\n" + constants + GOT % "[](int a, int b, int c) { return a; }(1, 2, 3)" + MAIN)
            == 1
        )
        assert tries.call_count <= 3

    def test_headers_are_found_as_nvrtc_finds_them(self):
        write("n.h", "#define N 1")
        write("inc/n.h", "#define N 2")
        write("damaged.h", "\0 x")
        text = '#if __CUDA_ARCH__ < 1\n#include "damaged.h"\n#endif\n#include "n.h"\n' + GOT % "N" + MAIN
        assert got(text, include_path="inc") == 1
        assert got(text, include_path="inc", no_source_include=True) == 2
        assert stored_by_got(whole("whole.cu", {"whole.cu": "no"}).compile("ptx").code) == 1

    def test_an_ordinary_program_takes_one_try(self, tries):
        text = "#include <cstdio>\n#include <string>\nstruct A { int n; void f(std::string); int g() { throw 1; } };\n"
        assert got(text + GOT % "sizeof(A)" + MAIN) == 4
        assert tries.call_count == 1

    def test_it_is_in_every_key(self):
        cache = InMemoryProgramCache()
        build(KERNEL + MAIN, skip_host_code=True, cache=cache)
        with pytest.raises(NVRTCError):
            build(KERNEL + MAIN, cache=cache)
        options = [ProgramOptions(arch="sm_80", skip_host_code=value) for value in (None, False, True)]
        unset, off, on = (
            make_program_cache_key(code=KERNEL, code_type="c++", options=each, target_type="ptx") for each in options
        )
        assert unset == off != on
        build(KERNEL, cache=cache)
        entries = len(cache)
        build(KERNEL, cache=cache, skip_host_code=False)
        assert len(cache) == entries

    def test_unmarked_functions_stay_whole_if_they_are_meant_for_the_device(self):
        text = HOST + "int seven() { return 7; }\n" + GOT % "seven()" + MAIN
        assert got(text, device_as_default_execution_space=True) == 7
        for options in ({}, {"relocatable_device_code": True}):
            assert re.search(r"calls 'seven' of whole.cu\(3\), which is a host function", str(refused(text, **options)))

    def test_macros_from_options_count(self):
        text = "#ifdef WIDE\n#define MARK __device__\n#endif\nMARK int f() { return 2; }\n"
        text += "#ifdef __linux__\n#error linux\n#endif\n"
        assert got(text + GOT % "f()" + MAIN, define_macro="WIDE", undefine_macro="__linux__") == 2

    def test_headers_in_memory_and_before_the_source_are_covered(self):
        write("first.h", "#include <map>\nconst int A = 1;\nvoid f() { throw 1; }")
        path = write("whole.cu", '#include "mem.h"\n' + GOT % "A + B")
        read = whole(path, {"mem.h": HOST + "const int B = 2;"}, pre_include=["first.h", "iostream"])
        assert stored_by_got(read.compile("ptx").code) == 3


class TestErrors:
    def test_lines_and_columns_stay(self):
        write("inc/a.cuh", HOST + "void f() { throw 1; } __device__ int g() { return misspelt; }")
        error = refused("#include <a.cuh>\nvoid h() {\n}\n" + GOT % "wrong", include_path="inc")
        assert [(pathlib.Path(found.file), found.line) for found in error.diagnostics] == [
            (pathlib.Path("inc/a.cuh"), 3),
            (pathlib.Path("whole.cu"), 4),
        ]

    def test_debug_information_has_the_real_places(self):
        write("a.cuh", HOST + "void f() { throw 1; } __device__ __noinline__ int g(int n) { return n * n; }")
        text = compiled('#include "a.cuh"\n' + GOT % "g(*p)", lineinfo=True).code.decode()
        number = re.search(r'\.file\s+(\d+) ".*a\.cuh"', text)[1]
        assert re.search(rf"\.loc\s+{number} 3 (?:5\d|6\d)", text)

    @pytest.mark.parametrize("name", ["tuning.h", "cublas_common.h", "sys/mine.h", "benchmark/config.h"])
    def test_a_missing_header_is_never_taken_for_a_host_header(self, name):
        text = f'#include "{name}"\n#ifndef N\n#define N 1\n#endif\n' + GOT % "N" + MAIN
        assert re.search(f"{name}. was not found", str(refused(text)))

    @pytest.mark.parametrize(
        ("text", "said"),
        [
            (TORCH + "__global__ void k(at::Tensor *p) {}", r"whole.cu\(2\) needs at::Tensor, from <torch/ext"),
            (TORCH + "using H = at::Tensor;\n__global__ void k(H *p) {}", "'H' .* it needs at::Tensor, from <torch"),
            (TORCH + "__device__ int f() {\nreturn sizeof(at::Tensor); }" + GOT % "f()",
             "calls 'f' .* because it needs at::Tensor"),
            (
                "#include <iostream>\nstruct A { std::string s; };\nstruct B { A a; };\n__global__ void k(B b) {}",
                "(?s)'B' of .*'A' of .* it needs std::string, from <string>",
            ),
            ("#include <mpi.h>\n" + GOT % "PMPI_Wtime()", "headers were skipped, .*<mpi.h>"),
            (HOST + "using T = int;\nnamespace n { struct T { std::vector<int> v; }; const int s = sizeof(T); }\n"
             + GOT % "n::s", "'T' of .* it needs std::vector"),
            (HOST + "struct A { alignas(16) std::vector<int> *v; "
             "};" + GOT % "sizeof(A)", "'A' of .* needs std::vector"),
            (HOST + "__host__ __device__ int f() {\nreturn std::vector<int>().size(); }\n" + GOT % "f()",
             "calls 'f' .* skipped, because it needs std::vector"),
            ("const int N = 1;\n#define N (N + 1)\n#define K __global__ void k(int *p) { *p = N; "
             "} void h() { throw 1; }\n"
             "K", "defined in terms of itself"),
            ("int n = 3;\n" + GOT % "n", r"'n' of whole.cu\(1\) is a host variable"),
            ("struct A { flaot x; };\n__global__ void k(A a) {}", r'whole.cu\(1\): error: identifier "flaot"'),
            ('static_assert(sizeof(int) == 3, "odd");' + KERNEL, "odd"),
            ("__device__ int unused() { return typo; }" + KERNEL, '"typo"'),
            ("__glboal__ void k() {}" + KERNEL, "__glboal__"),
            ("DEFINE_KERNL(float);\n" + KERNEL, r"whole.cu\(1\)"),
            ("void open() { {" + KERNEL + "}", r"whole.cu\(1\)"),
            ("void run() { ;" + KERNEL, r"whole.cu\(\d\)"),
            ("__global__ void a() {}\n__global__ void b() { a<<<1, 1>>>(); }", "relocatable_device_code=True"),
            (
                "template <class T> constexpr int n(T t) { return t.n; }\n__device__ int n(...) { return 1; "
                "}" + GOT % "n(1)",
                "must have class type",
            ),
        ],
    )  # fmt: skip
    def test_the_error_names_the_cause(self, text, said):
        assert re.search(said, str(refused(text + MAIN)))

    def test_an_error_of_a_skipped_file_never_says_to_skip(self):
        write("inc/nv/a.h", "#include <vector>")
        assert "not written for NVRTC" in str(refused("#include <nv/a.h>\n" + KERNEL + MAIN, include_path="inc"))
        assert "skip_host_code" not in str(refused(GOT % "cudaSetDevice(0)" + MAIN))

    def test_a_standard_header_that_fails_is_removed_if_nothing_needs_it(self):
        assert got("#include <expected>\n#include <mdspan>\n" + GOT % 1, std="c++11") == 1

    def test_a_name_expression_can_need_a_host_header(self):
        text = TORCH + "template <class T> __global__ void k(T *) {}"
        assert "needs at::Tensor, from <torch/extension.h>" in str(refused(text, names=["k<at::Tensor>"]))

    def test_a_file_for_nvrtc_may_leave_out_the_marks_and_its_faults_are_reported(self):
        assert got("int inner() { return 3; }\nint helper() { return inner(); }\n" + GOT % "helper()") == 3
        assert b"table" in compiled("int table[2] = {1, 2};\n" + GOT % "table[*p]").code
        assert '"typo" is undefined' in str(refused("int helper() { return typo; }\n" + GOT % "helper()"))

    def test_an_exported_device_function_is_never_lost(self):
        text = TORCH + "__device__ int f(at::Tensor h) { return 1; }\n" + KERNEL
        assert b"store" in compiled(text).code
        assert "needs at::Tensor" in str(refused(text, relocatable_device_code=True))

    def test_a_header_that_is_read_again_too_often_is_refused(self):
        write("big.h", ";//" + "x" * (1 << 20))
        with pytest.raises(InputError, match=r"'.*big\.h' is included too often"):
            compiled('#include "big.h"\n' * 70 + KERNEL + MAIN)


class TestNothingDiffersSilently:
    @pytest.mark.parametrize(
        ("text", "said"),
        [
            (TORCH + "#ifdef TORCH_CHECK\n#define N 1\n#else\n#define N 2\n"
             "#endif\n", r"\(2\): .*<torch/extension.h> may define TORCH_CHECK. Pass -DTORCH_CHECK"),
            (TORCH + "#if CUDA_VERSION > 11000\nconst int N = 1;\n#else\nconst int N = 2;\n#endif\n", "<cuda.h>"),
            ("#include <cublas_v2.h>\n#define NEW (CUBLAS_VERSION > 1)\n#if NEW\n#define N 1\n#else\n#define N 2\n"
             "#endif\n",
             "CUBLAS_VERSION"),
            (HOST + "#ifdef INT32_MAX\n#define A\n#endif\n#ifdef A\n#define N 1\n#else\n#define N 2\n"
             "#endif\n", "may define INT32_MAX"),
            ("#if __has_include(<torch/all.h>)\n#define N 1\n#else\n#define N 2\n"
             "#endif\n", "whether <torch/all.h> is installed"),
            ("#if __GNUC__ > 11\n#define N 1\n#else\n#define N 2\n#endif\n", "Pass -D__GNUC__=VERSION"),
            (HOST + "template <class T> constexpr int v = 2;\n"
             "template <> constexpr int v<int> = sizeof(std::vector<int>);\n"
             "#define N v<int>\n", r"'v' of whole.cu\(4\) cannot be compiled, because it needs std::vector"),
            (HOST + "short f(...);\nstd::vector<int> f(int);\n#define N sizeof(f(1))\n", "'f' of whole.cu"),
            (HOST + "struct B { using T = short; };\nstruct D : B { using T = std::vector<int>; };\n"
             "#define N sizeof(D::T)\n",
             "'T' of whole.cu"),
            (HOST + "using T = short;\nstruct A { using T = std::vector<int>;\nT t; };\n#define N sizeof(A)\n",
             "'A' of whole.cu"),
            ("#include <cerrno>\nenum { B = 2 };\nnamespace n { enum { A, B = 7, C = EIO };\nconst int b = B; }\n"
             "#define N n::b\n", "'b' of whole.cu"),
            ("#include <unistd.h>\ntemplate <class T> const int v = 2;\ntemplate <> const int v<mode_t> = 1;\n"
             "#define N v<unsigned>\n", "'v' of whole.cu"),
            (HOST + "__device__ int f(int) { return 2; }\n__device__ int f(std::vector<int>::size_type) { return 1; }\n"
             "#define N f(1ul)\n", "'f' of whole.cu"),
            (HOST + "__device__ int f(long) { return 2; }\n__device__ int f(int, std::vector<int> * = 0) { return 1; "
             "}\n"
             "#define N f(1)\n", "'f' of whole.cu"),
            ("#include <nccl.h>\n#define NEW (V > 1)\n#define V NCCL_MAJOR\n#if NEW\n#define N 1\n#else\n#define N 2\n"
             "#endif\n", "NCCL_MAJOR"),
            (TORCH + "#ifdef TORCH_CHECK\n#define A 1\n#endif\n#ifndef A\n#define A 1\n#define N 2\n"
             "#endif\n", "TORCH_CHECK"),
            (TORCH + '#include "default.h"\n#define N TORCH_VERSION_MAJOR + 1\n', "TORCH_VERSION_MAJOR"),
        ],
    )  # fmt: skip
    def test_what_may_differ_from_nvcc_is_refused(self, text, said):
        write("default.h", "#ifndef TORCH_VERSION_MAJOR\n#define TORCH_VERSION_MAJOR 1\n#endif")
        assert re.search(said, str(refused(text + GOT % "N" + MAIN)))

    def test_overloads_that_device_code_cannot_call_are_removed_quietly(self):
        text = HOST + "std::vector<int> a(int);\nstruct A { using T = std::vector<int>; __device__ void f(); };\n"
        text += "struct B { using T = int; };\n__device__ int f(int a) { return a; }\n"
        assert got(text + GOT % "f(sizeof(B::T))") == 4

    @needs_cccl
    def test_a_librarys_template_that_loses_a_specialisation_is_refused(self):
        text = "#include <unistd.h>\n#include <mma.h>\n"
        text += "template <> struct nvcuda::wmma::helper_traits<pid_t *> {};\n"
        assert re.search("'helper_traits' .* because it needs pid_t", str(refused(text + KERNEL)))

    @pytest.mark.parametrize("options", [{}, {"disable_warnings": True}])
    def test_a_class_that_is_only_declared_has_no_alignment(self, options):
        text = HOST + "struct A { std::vector<int> v; };\n" + GOT % "alignof(A)"
        assert "incomplete type" in str(refused(text, **options))

    def test_a_warning_is_no_reason_to_refuse(self):
        text = "#include <cstdio>\nconst unsigned char n = 257;\nstruct A { void f(FILE *); };\n"
        assert got(text + GOT % "n * sizeof(A)" + MAIN) == 1

    def test_a_requirement_sees_host_functions(self):
        text = HOST + "std::vector<int> f(int);\ntemplate <class T> concept C = requires(T t) { f(t); };\n"
        assert "'f' of whole.cu(3)" in str(refused(text + GOT % "C<int>", std="c++20"))

    def test_an_override_need_not_say_so(self):
        text = "struct B { virtual void h() {} };\nstruct D : B { void h() { throw 1; } };\n"
        assert b"make" in compiled(text + "__global__ void make(D **p) { *p = new D; }" + MAIN, "cubin").code

    def test_a_test_that_only_host_code_depends_on_is_quiet(self):
        text = TORCH + "#if TORCH_VERSION_MAJOR < 2\n#error old\n#define OLD 1\nvoid f() {}\n#endif\n"
        assert got(text + "#ifndef TORCH_CHECK\n#define TORCH_CHECK AT_CHECK\n#endif\n" + GOT % 1) == 1

    def test_overloads_for_a_host_type_are_removed_quietly(self):
        text = TORCH + "__device__ int f(at::Tensor) { return 1; }\n__device__ int f(int) { return 2; }\n"
        assert got(text + GOT % "f(0)") == 2

    @needs_cccl
    def test_a_host_header_still_brings_its_device_code(self):
        text = TORCH + "C10_HOST_DEVICE int f() { return sizeof(half) + C10_WARP_SIZE; }\n"
        assert got(text + "PYBIND11_MODULE(a, m) { m.def(1); }\n" + GOT % "f()") == 34
        assert got("#include <cufft.h>\n" + GOT % "sizeof(cufftDoubleComplex)") == 16

    def test_a_host_librarys_header_is_skipped_where_it_is_installed_but_not_where_it_is_the_users(self):
        write("inc/torch/extension.h", "#error host only")
        write("inc/nccl.h", "// Copyright (c) NVIDIA\n#error host only")
        write("mpi.h", "const int B = 2;")
        assert got(TORCH + '#include <nccl.h>\n#include "mpi.h"\n' + GOT % "B", include_path="inc") == 2

    def test_templates_that_the_host_launches_are_listed(self):
        with pytest.warns(RuntimeWarning, match=r"(?s)template fill .*name_expressions.*fill<32>, fill<2\*4>\."):
            compiled(TEMPLATE + LAUNCH + KERNEL)
        assert len(kernels_of(compiled(TEMPLATE + LAUNCH + KERNEL, names=["fill<32>"]).code)) == 2
        compiled(TEMPLATE + LAUNCH + KERNEL, disable_warnings=True)

    def test_an_instance_that_is_spelled_out_is_not_missed(self):
        text = TEMPLATE + "template __global__ void fill<32>(int *);\nvoid run(int *p) { fill<32><<<1, 1>>>(p); }"
        assert len(kernels_of(compiled(text).code)) == 1

    @pytest.mark.parametrize(
        ("device", "host"),
        [
            ("template <int N, class T> __global__ void k(T *) {}\ntemplate __global__ void k<1>(int *);", "k<1>(p)"),
            ("namespace a { template <int N> __global__ void k() {} template __global__ void k<1>(); }\n"
             "template <int N> __global__ void k() {}", "k<1>"),
            ("__global__ void k(auto *) {}", "k(p)"),
            ("#if __CUDA_ARCH__ > 1\n#define G __global__\n#endif\ntemplate <int N> G void k() {}", "k<1>"),
            ("template <class T> __constant__ T k[4];", "k<float>"),
        ],
    )  # fmt: skip
    def test_any_instance_that_may_be_missing_warns(self, device, host):
        with pytest.warns(RuntimeWarning, match="any instance of the template k"):
            compiled(f"{device}\nvoid run(float *p) {{ {host}; }}\n{KERNEL}{MAIN}", std="c++20")

    @pytest.mark.parametrize("target", ["ptx", "cubin", "ltoir"])
    def test_no_kernel_is_an_error(self, target):
        assert re.search(r"(?s)has no kernel.*fill<32>", str(refused(TEMPLATE + LAUNCH, target=target)))

    def test_many_launches_are_cut_short(self):
        launches = "".join(f"fill<{n}><<<1, 1>>>(0);" for n in range(9))
        assert "fill<5>, and more." in str(refused(f"{TEMPLATE}\nvoid run() {{ {launches} }}"))

    def test_no_kernel_and_no_launch(self):
        assert "has no kernel" in str(refused("#if __CUDA_ARCH__ < 100\n" + KERNEL + "\n#endif" + MAIN))
        assert "name_expressions: n::fill" in str(refused(f"namespace n {{ {TEMPLATE} }}" + MAIN))
        assert "relocatable_device_code=True" in str(refused("__device__ int f() { return 1; }" + MAIN))

    def test_a_file_with_no_sign_of_a_program_needs_no_kernel(self):
        assert not kernels_of(compiled("inline int unused() { return 1; }\n__device__ int f() { return 1; }").code)

    @needs_link
    def test_a_part_of_a_link_needs_no_kernel(self):
        part = compiled("__device__ int f() { return 1; }" + MAIN, "cubin", relocatable_device_code=True)
        user = compiled("__device__ int f();" + GOT % "f()" + MAIN, "cubin", relocatable_device_code=True)
        assert b"got" in link(part, user).code

    def test_skipping_adds_no_warning_and_hides_none(self):
        text = "static __global__ void k() { int idle; }\nconst int idle = 1;\n__device__ int f(int idle) { return 1; }"
        text += "\nstatic inline int host(int n) { throw n; }\ntemplate <class T> T t(T) { throw 1; }"
        text += "\nstatic __host__ __device__ int g(int n) { return host(n) + t(n); }"
        log = io.StringIO()
        whole(write("whole.cu", text + MAIN)).compile("ptx", logs=log)
        assert re.findall(r'warning.*?"(\w+)"', log.getvalue()) == ["idle"]


POSIX = "#include <unistd.h>\n#include <string>\n#include <boost/config.hpp>\n"
DETECTS = "template <class T, class = void> constexpr int has = 1;\ntemplate <class T> constexpr int has<T, %s> = 2;\n"


class TestWhatCouldBeSelected:
    """Each source here would compile to another number than under nvcc, if its second declaration were just removed."""

    @pytest.mark.parametrize(
        ("text", "value", "said"),
        [
            ("template <class> struct A { enum { n = 1 }; };\nBOOST_SPECIALISE(A, int);", "A<int>::n", "stands for"),
            (DETECTS % "decltype(void(sizeof(T)))" + "struct S { std::string s; };", "has<S>", "another kind of type"),
            ("struct B {};\nstruct D : B { std::string s; };\n__device__ int f(void *) { return 1; }\n"
             "__device__ int f(B *) { return 2; }", "f((D *)p)", "another kind of type"),
            (DETECTS % "decltype(void((char (*)[T::f()])0))"
             + "struct S { static constexpr int f() {\nreturn R_OK; } };", "has<S>", "different overload"),
            ("template <class T> struct Box { T v; __device__ Box(T); };\nBox(char) -> Box<pid_t>;", "sizeof(Box('a'))",
             "different overload"),
            ("enum E { a };\n__device__ int operator+(E, pid_t) { return 2; }", "a + 1", "different overload"),
            ("struct S {\nS(pid_t); };", "__is_constructible(S, int)", "different overload"),
            ("struct S {\npid_t operator&() const; };", "sizeof(&*(S *)p)", "different overload"),
            ("struct S {\nvirtual void f(std::string) = 0; };", "__is_abstract(S)", "different overload"),
            ("float fdimf(float a, float b) { return 7; }", "fdimf(5.f, 2.f)", "redefines a function"),
            ("struct S { char c; int n; } BOOST_PACKED;", "sizeof(S)", "a macro of a skipped header"),
            ("using boost::max;", "sizeof(max('a', 'b'))", "mean something else"),
            ("enum { red = 1 };\nnamespace n { using enum boost::C;\nconst int r = red; }",
             "n::r", "mean something else"),
            (DETECTS % "decltype(void(sizeof(typename T::type *)))" + "struct S {\nusing type = pid_t; };", "has<S>",
             "mean something else"),
            ("template <class> struct A { using type = void; };\ntemplate <> struct A<int> : std::string {};\n"
             + DETECTS % "typename A<T>::type", "has<int>", "primary template"),
            ("const int tile = 1;\nnamespace n { const int tile = R_OK;\nconst int t = tile; }", "n::t", "'t' of"),
            ("namespace n { using namespace boost;\n__device__ auto f(char a) { return max(a, a); } }",
             "sizeof(n::f(1))", "deleted"),
            ("namespace n { template <class T> __device__ int f(T) { return 1; } }\n"
             "template <> __device__ int n::f(int) {\nreturn sizeof(std::string); }", "n::f(0)", "calls 'f'"),
            ("typedef int V __attribute__((vector_size(16)));", "sizeof(V)", "NVRTC ignores vector_size"),
            ("enum E { a };", "__underlying_type(E)(-1) > 0", "enum E : unsigned"),
            ("namespace n { void __syncthreads() {}\n__device__ int f() { __syncthreads(); return 1; } }", "n::f()",
             "host function"),
        ],
        ids=lambda text: text[-24:],
    )  # fmt: skip
    def test_it_is_refused(self, text, value, said):
        assert said in str(refused(f"{POSIX}{text}\n{GOT % value}{MAIN}", std="c++20"))

    @pytest.mark.parametrize(
        "declaration",
        ["constexpr int weight(S) { return 2; }", "template <> struct nv::Weight<S> { enum { n = 2 }; };"],
    )
    def test_what_only_a_library_names_stays(self, declaration):
        library = "namespace nv { __device__ constexpr int weight(...) { return 1; }\n"
        library += "template <class> struct Weight { enum { n = 1 }; };\n"
        library += "template <class T> __device__ int ask(T t) { return weight(t) * Weight<T>::n; } }"
        write("inc/nv/a.h", library)
        text = f"#include <nv/a.h>\nstruct S {{}};\n{declaration}\n{GOT % 'nv::ask(S())'}{MAIN}"
        assert got(text, include_path="inc") == 2


def choosing(condition):
    """Return a program whose kernel stores 1 if the condition holds, and else 2."""
    return f"#if {condition}\n#define N 1\n#else\n#define N 2\n#endif\n" + GOT % "N" + MAIN


@pytest.mark.skipif(sys.platform != "linux", reason="the answers are those of GCC")
class TestConditions:
    @pytest.mark.parametrize(
        ("text", "options", "value"),
        [
            (choosing("__GNUC__ >= 13"), {"define_macro": "__GNUC__=13"}, 1),
            (choosing("__GNUC__ >= 13"), {"define_macro": "__GNUC__=12"}, 2),
            (TORCH + choosing("TORCH_VERSION_MAJOR >= 2"), {"define_macro": "TORCH_VERSION_MAJOR=2"}, 1),
            (TORCH + choosing("defined(AT_CHECK)"), {"undefine_macro": "AT_CHECK"}, 2),
        ],
    )
    def test_the_option_that_the_error_names_settles_it(self, text, options, value):
        assert "only nvcc can decide" in str(refused(text))
        assert got(text, **options) == value

    @pytest.mark.parametrize(
        ("text", "value"),
        [
            (TORCH + choosing("defined(USE_ROCM) && TORCH_VERSION_MAJOR > 1"), 2),
            (TORCH + "#if TORCH_VERSION_MAJOR < 2\n#error old\n#endif\n" + choosing("TORCH_VERSION_MAJOR >= 1"), 1),
            (TORCH + "#ifndef TORCH_MINE_H\n#define TORCH_MINE_H\n" + choosing(1) + "#endif\n", 1),
            (choosing("__GNUC_PREREQ(4, 8) && !__has_attribute(ext_vector_type)"), 1),
            (choosing("defined(__cpp_lib_bit_cast)"), 2),
            ("#define M_E\n#undef M_E\n#include <cmath>\n" + choosing("defined(M_E)"), 2),
            ("#ifndef M_PI\n#define M_PI\n#define N 1\n#else\n#define N 2\n#endif\n" + GOT % "N", 2),
        ],
    )
    def test_unknowns_that_do_not_change_device_code_are_accepted(self, text, value):
        assert got(text) == value

    @needs_cccl
    def test_a_library_does_not_bring_back_a_macro_that_the_user_undefined(self):
        assert got("#undef __linux__\n#include <cuda.h>\n" + choosing("defined(__linux__) && CUDA_VERSION")) == 2

    @needs_cccl
    def test_pytorchs_cuda_headers_give_the_version_of_cuda(self):
        assert got("#include <ATen/cuda/CUDAContext.h>\n" + choosing("CUDA_VERSION >= 12000")) == 1

    @pytest.mark.parametrize(
        ("text", "said"),
        [
            ('#if __GNUC__ >= 12\n#include "forgotten.h"\n#endif\n' + KERNEL, "only nvcc can decide"),
            ("#if __GNUC__ >= 12\n#pragma pack(1)\n#endif\n" + KERNEL, "only nvcc can decide"),
            ("#if __GNUC__ >= 12\n#define NDEBUG\n#endif\n" + KERNEL, "only nvcc can decide"),
            (TORCH + choosing("TORCH_VERSION_MAJOR == 2 && TORCH_VERSION_MINOR == 3"), "TORCH_VERSION_MINOR"),
            (TORCH + choosing("TORCH_AT_LEAST(2, 1)"), "may define TORCH_AT_LEAST"),
            (TORCH + choosing("CUDA_VERSION > 11000"), "Include <cuda.h>"),
            ("#if 0\n#line 500\n#endif\n" + choosing("__LINE__ > 100"), "plain number"),
            (TORCH + "".join(f"#if AT_{n} > 5\n#endif\n" for n in range(110)) + KERNEL, "too many conditions"),
        ],
        ids=lambda text: text[-30:],
    )
    def test_what_depends_on_an_unknown_is_refused(self, text, said):
        assert said in str(refused(text))

    @pytest.mark.parametrize("directive", ["#defin N 3", "#ifdef A", "#if 1 +\n#endif", "#error stop"])
    def test_a_faulty_directive_keeps_its_line(self, directive):
        error = refused(f"int a;\n\n{directive}\n{KERNEL}")
        assert error.diagnostics[0].line == 3
        assert "cudalink_" not in error.log

    @needs_cccl
    def test_own_macros_named_min_survive_libcudacxx(self):
        assert got("#define min(a, b) 7\n#include <cuda/std/limits>\n" + GOT % "min(1, 2)") == 7

    @pytest.mark.parametrize(
        ("text", "said"),
        [
            (
                '#pragma push_macro("assert")\n#undef assert\n#define assert(x)\n#pragma pop_macro("assert")',
                "not one of",
            ),
            ('#define POP _Pragma("pop_macro(\\"M\\")")\n#pragma push_macro("M")\nPOP', "comes from a macro"),
            ('#define M 1\n#include "m.h"\n#undef M\n#define M 2\n#include "m.h"', "different definitions"),
        ],
    )
    def test_a_pop_macro_that_cannot_be_imitated_is_refused(self, text, said):
        write("m.h", '#pragma push_macro("M")\n#undef M\n#pragma pop_macro("M")')
        assert said in str(refused(f"{text}\n{KERNEL}"))

    def test_the_version_of_gcc_in_device_code_must_be_given(self):
        assert "Pass -D__GNUC__=VERSION" in str(refused(GOT % "__GNUC__"))
        assert got(GOT % "__GNUC__", define_macro="__GNUC__=11") == 11

    def test_include_next_finds_the_later_header(self):
        write("first/n.h", "#include_next <n.h>\nconst int A = 1;")
        write("second/n.h", HOST + "const int B = 2;")
        assert got("#include <n.h>\n" + GOT % "A + B", include_path=["first", "second"]) == 3

    def test_a_probed_header_that_appears_is_a_miss(self):
        cache = InMemoryProgramCache()
        text = choosing('__has_include("tuning.h")')
        assert got(text, cache=cache) == 2
        write("tuning.h", "")
        assert got(text, cache=cache) == 1

    def test_a_brace_that_is_never_closed_is_named(self):
        text = "#include <string>\nvoid run() {\nstd::string s;\n" + KERNEL
        assert "whole.cu(2) has a { that is never closed" in str(refused(text))


class TestVariablesThatHostCodeFills:
    @pytest.mark.parametrize(
        ("declaration", "device", "host"),
        [
            ("__constant__ int v[2];", "*p = v[1];", "cudaMemcpyToSymbol(v, p, 8);"),
            ("__constant__ int v[2] = {0};", "*p = v[1];", "upload(v, p);"),
            ("__device__ int v;", "*p = v;", "cudaMemcpyToSymbol((const void *)&v, p, 4);"),
            ("__device__ int v;", "*p = atomicAdd(&v, 1);", "cudaMemcpyToSymbol(v, p, 4);"),
            ("__managed__ int v;", "*p = v; v += 1;", "v = 5;"),
            ("__managed__ int v[2];", "*p = v[0];", "auto &first = v[0]; first = 3;"),
        ],
    )
    def test_the_warning_names_the_variable_and_only_its_kernels(self, declaration, device, host):
        text = f"namespace n {{ {declaration}\nstruct F {{ __device__ void operator()(int *p) {{ {device} }} }};\n"
        text += f"__global__ void user(int *p) {{ F()(p); }}\nvoid run(int *p) {{ {host} }} }}\n{GOT % 1}"
        with pytest.warns(RuntimeWarning, match=r"whole.cu\(1\).*n::v") as caught:
            compiled(text, "cubin")
        assert "n::user" in str(caught[0].message)
        assert "got" not in str(caught[0].message)

    @pytest.mark.parametrize(
        ("declaration", "device", "host"),
        [
            ("__constant__ int v[2] = {1, 2};", "*p = v[1];", "cudaMemcpyToSymbol(v, p, 8);"),
            ("__constant__ int v[2];", "*p = v[1];", "*p = sizeof(v);"),
            ("__device__ int v;", "*p = v;", "cudaMemcpyFromSymbol(p, v, 4);"),
            ("__device__ int v;", "v = *p;", "download(p, v);"),
            ("__device__ int v[2];", "(v + 1)[0] = *p;", "cudaGetSymbolAddress(&p, v);"),
            ("__managed__ int v;", "atomicAdd(&v, *p);", "v = 0; *p = v;"),
        ],
    )
    def test_other_variables_give_no_warning(self, declaration, device, host):
        text = f"{declaration}\n__global__ void user(int *p) {{ {device} }}\nvoid run(int *p) {{ {host} }}"
        assert b"user" in compiled(text, "cubin").code


class TestWithOtherFeatures:
    def test_a_hit_does_none_of_the_work_and_follows_the_files_on_disk(self, mocker, tmp_path):
        header = write("inc/n.h", HOST + "const int N = 1;")
        text = "#include <n.h>\n" + GOT % "N" + MAIN
        options = {"include_path": ["first", "inc"], "cache": tmp_path / "cache"}
        reads = mocker.spy(preprocessing.Preprocessor, "preprocess")
        time.sleep(0.05)
        assert [got(text, **options), got(text, **options), reads.call_count] == [1, 1, 1]
        header.write_text(HOST + "const int N = 2;")
        assert got(text, **options) == 2
        write("first/n.h", "const int N = 3;")
        assert got(text, **options) == 3

    def test_a_new_file_with_a_host_headers_name_is_a_miss(self):
        text = '#include "signal.h"\n#ifndef N\n#define N 1\n#endif\n' + GOT % "N" + MAIN
        cache = InMemoryProgramCache()
        with warnings.catch_warnings(action="ignore"):
            assert got(text, cache=cache) == 1
        write("signal.h", "#define N 2")
        assert got(text, cache=cache) == 2

    def test_a_batch_and_a_bundle(self):
        write("n.h", HOST + "const int N = VALUE;")
        path = write("whole.cu", '#include "n.h"\n' + GOT % "N" + MAIN)
        time.sleep(0.05)
        with record_bundle("kernels.bundle"):
            codes = compile_many([whole(path, define_macro=f"VALUE={value}") for value in (1, 2)], "ptx")
        assert [stored_by_got(code.code) for code in codes] == [1, 2]
        bundle = Bundle("kernels.bundle")
        assert whole(path, define_macro="VALUE=2").compile("ptx", cache=bundle).code == codes[1].code
        assert bundle.hits == 1

    def test_the_text_that_was_compiled(self):
        write("lib/n.h", HOST + "const int N = 1;")
        text = '#include "lib/n.h"\nint host() { return 1; } ' + GOT % "N + typo"
        texts = whole(write("whole.cu", text)).compiled_text()
        assert texts.pop("whole.cu") == text.replace("int host() { return 1; }", " " * 24)
        assert [(pathlib.Path(name), text.split()) for name, text in texts.items()] == [
            (pathlib.Path("lib/n.h"), ["const", "int", "N", "=", "1;"])
        ]
        assert program(KERNEL + MAIN).compiled_text() == {"default_program": KERNEL + MAIN}
        lto = program(KERNEL + MAIN, skip_host_code=True, link_time_optimization=True)
        assert "main" not in lto.compiled_text()["default_program"]
        with pytest.raises(InputError, match="for C\\+\\+"):
            program(ir(), "nvvm").compiled_text()

    def test_the_command_line(self, capsys):
        write("n.h", HOST + "const int N = 4;")
        write("whole.cu", '#include "n.h"\n' + GOT % "N" + MAIN)
        command = ["compile", "whole.cu", "-arch=sm_80", "-o", "out.ptx"]
        assert cli.main([*command, "-MMD", "--save-source", "seen.txt"]) == 0
        assert stored_by_got(pathlib.Path("out.ptx").read_bytes()) == 4
        assert [pathlib.Path(word).name for word in pathlib.Path("out.d").read_text().split()[1::2]] == [
            "whole.cu",
            "n.h",
        ]
        seen = pathlib.Path("seen.txt").read_text()
        assert re.search(r"(?s)got.*==> .*n.h <==.*const int N", seen)
        assert "main" not in seen
        assert cli.main([*command, "--skip-host-code=false"]) == 1
        assert "host header" in capsys.readouterr().err


def skipped(text):
    """Return the text of the first compile, or None if the preprocessor refuses the source."""
    try:
        return first_attempt(text).job.sources[0].data
    except (CUDAError, NativeFailure):
        return None


PIECES = re.findall(r"\n#\w+ |\w+|\S", " ".join(sample.text for sample in SAMPLES.values()))
PIECES = [*sorted(set(PIECES)), "\n", "\n#endif\n", "\n#else\n", "\\\n", "<<<", "::", "##", "...", "__VA_OPT__"]


class TestAnyText:
    @settings(max_examples=150)
    @given(st.lists(st.sampled_from(PIECES) | st.sampled_from("{}()<>;,\n"), max_size=40))
    def test_every_line_stays_and_no_kernel_is_lost(self, pieces):
        text = " ".join(pieces)
        new_text = skipped(text)
        assume(new_text is not None)
        assert new_text.count(b"\n") == text.count("\n")
        if not re.search(r"""[#"'/\\]""", text):
            assert new_text.count(b"__global__") == text.count("__global__")

    @settings(max_examples=60)
    @given(st.sampled_from(sorted(SAMPLES)), st.integers(0, 600), st.integers(0, 12), st.sampled_from(PIECES))
    def test_a_damaged_program_gives_a_result_or_an_error_of_ours(self, name, start, length, piece):
        text = re.sub("#include <(?:limits|type_traits|functional|chrono)>", "", SAMPLES[name].text)
        start %= len(text)
        text = f"{text[:start]} {piece} {text[start + length :]}\n{KERNEL}{MAIN}"
        with warnings.catch_warnings(action="ignore"):
            try:
                outcome = build(text, "ptx", skip_host_code=True).code.decode()
            except CUDAError as error:
                outcome = str(error)
        assert re.search(r"\.entry|default_program", outcome)

    @pytest.mark.parametrize(
        "piece",
        ["void f() { g<<<1, 1>>>(); }\n", "(", "{", "a<", "struct A {", "namespace a {", "F(",
         "#define F(x) x x\nF(F(F(1)));\n",
         "#if __A\n#define B 1\nB;\n#endif\n", "namespace ", "struct A { int n; void f(); };", "template <> ", "A::",
         "void f() : a{1} ", "#line 5\nint a;\n", "#define D 1\n#if D\n#endif\n", "{1, {2}}, "],
    )  # fmt: skip
    def test_the_time_is_linear(self, piece):
        def seconds(count):
            start = time.process_time()
            skipped("#define F(x) x\n" + piece * count)
            return time.process_time() - start

        assert seconds(5000) < 25 * seconds(500) + 0.5
