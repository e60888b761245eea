"""Sources that were written for nvcc: the fallbacks, and the errors for what they cannot fix."""

import os

import pytest
from support import (
    CALLEE,
    CALLER,
    KERNEL,
    NOISY,
    NVJITLINK,
    NVRTC,
    build,
    installed,
    link,
    needs,
    needs_cccl,
    needs_link,
    program,
    ptx,
    python,
)

from cudalink import BatchError, CUDAError, LinkerOptions, NVRTCError, compile_many
from cudalink.backends import nvrtc
from cudalink.cli import main
from cudalink.toolchain import wheels
from cudalink.utils import InMemoryProgramCache

UNMARKED = 'int one() { return 1; }\nextern "C" __global__ void store(int *p) { *p = one(); }'
FOR_NVCC = f"#include <stdint.h>\nuint32_t unused() {{ return M_PI; }}\n{UNMARKED}"


@pytest.fixture
def attempts(mocker):
    return mocker.spy(nvrtc, "compile_job")


@pytest.mark.parametrize(
    "start",
    [
        "#if __has_include(<cstdint>)\n#error found\n#endif",
        "#include <stdint.h>\nstatic_assert(sizeof(int64_t) == 1);",
        "constexpr float INFINITY = 1, M_PI = 3;",
    ],
)
def test_a_source_that_compiles_as_it_is_gets_one_compile_and_no_fallback(start, tmp_path, attempts):
    folder = tmp_path / "own"
    folder.mkdir()
    (folder / "stdint.h").write_text("typedef char int64_t;")
    code = build(f"{start}\n{KERNEL}", include_path=folder)
    assert attempts.call_count == 1
    assert code == build(f"{start}\n{KERNEL}", include_path=folder, fallbacks=False)


def test_the_users_own_header_wins_over_ours_also_after_a_hit(tmp_path):
    store = InMemoryProgramCache()
    source = "#include <math.h>\n#include <limits.h>\n__global__ void k(int *p) { *p = CHAR_BIT + 70; }"
    for _ in range(2):
        assert b"78" in build(source, "ptx", cache=store, include_path=tmp_path).code
    assert (store.hits, store.misses) == (1, 1)
    (tmp_path / "limits.h").write_text("#undef CHAR_BIT\n#define CHAR_BIT 7000")
    assert b"7070" in build(source, "ptx", cache=store, include_path=tmp_path).code


def test_functions_and_variables_with_no_device_mark_and_128_bit_integers():
    assert build(UNMARKED).code == build(UNMARKED, device_as_default_execution_space=True).code
    assert build("__int128 g = 2;\n__global__ void k(int *p) { *p = g; }").info.kernels


@pytest.mark.parametrize(
    ("option", "says"),
    [("device_as_default_execution_space", "device_as_default_execution_space=True"), ("fallbacks", "fallbacks=False")],
)
def test_false_refuses_even_when_the_cache_has_the_result(option, says):
    store = InMemoryProgramCache()
    build(FOR_NVCC, cache=store)
    with pytest.raises(NVRTCError, match=says):
        build(FOR_NVCC, cache=store, **{option: False})
    with pytest.raises(BatchError) as caught:
        compile_many([program(FOR_NVCC), program(FOR_NVCC, **{option: False})], "cubin")
    assert list(caught.value.errors) == [1]


def test_the_command_line_and_its_switch(tmp_path, monkeypatch, capsys):
    (tmp_path / "k.cu").write_text(FOR_NVCC)
    assert main(["compile", "k.cu", "-arch=sm_80", "-o", "k.cubin"]) == 0
    monkeypatch.setenv("CUDALINK_FALLBACKS", "0")
    assert main(["compile", "k.cu", "-arch=sm_80", "-o", "k.cubin"]) == 1
    assert "CUDALINK_FALLBACKS=0" in capsys.readouterr().err
    assert build(FOR_NVCC, fallbacks=True).info.kernels == ("store",)


def test_the_first_error_is_not_buried():
    functions = "".join(f"int f{number}() {{ return 1; }}\n" for number in range(70))
    for source, options in ((functions, {"device_as_default_execution_space": False}), (functions + "oops", {})):
        with pytest.raises(NVRTCError) as caught:
            build(source, **options)
        assert len(str(caught.value).splitlines()) < 20
        assert len(caught.value.diagnostics) >= 70 if options else len(caught.value.diagnostics) <= 2


HOST_CODE = {
    "main": ("\nint main() { return 0; }", r"k\.cu\(3\) has main"),
    "launch": ("void go(int *p)\n{\n  // <<< no\n  store<<<1, 1>>>(p);\n}\nint main() {}", r"\(5\) launches a kernel"),
    "runtime": ("void wait() {\n  cudaDeviceSynchronize();\n}\nint main() {}", r"\(3\) uses cudaDeviceSynchronize"),
    "marked": ("__host__ int f() { return 1; }", r"\(2\) has a __host__ function"),
    "after a splice": ("// a \\\nb<<<1, 1>>>();\n%:if 0\nint main();\n%:endif\nint main() {}", r"\(7\) has main"),
    "header": ("#include <iostream>\nint main() {}", r"(?s)\(3\) has main.*<iostream>"),
}


@pytest.mark.parametrize("options", [{}, {"relocatable_device_code": True}, {"lineinfo": True}], ids=str)
@pytest.mark.parametrize("kind", HOST_CODE)
def test_host_code_gets_a_short_error_that_points_at_it(kind, options):
    code, says = HOST_CODE[kind]
    with pytest.raises(NVRTCError, match=says) as caught:
        build(f"{KERNEL}\n{code}", name="k.cu", **options)
    assert "host code" in str(caught.value)
    assert len(str(caught.value).splitlines()) == 2


def test_what_only_looks_like_host_code_compiles():
    source = f"""
        int helper(int *p) {{  // called from main(), never as helper<<<1, 1>>>(p)
        #ifndef __CUDACC_RTC__
            other<<<1, 1>>>(p);
        #endif
            return "<<<"[0];
        }}
        __global__ void other(int *p) {{ *p = helper(p); }}
        #ifndef __CUDACC_RTC__
        int main() {{}}
        #endif
        {KERNEL}"""
    assert len(build(source).info.kernels) == 2


@pytest.mark.parametrize("header", ["compare", "coroutine", "version"])
def test_a_standard_header_that_is_not_offered_says_so(header):
    with pytest.raises(NVRTCError, match=f"<{header}> is not among cudalink's standard headers"):
        build(f"#include <{header}>\n{KERNEL}")


@pytest.mark.parametrize("header", ["iostream", "vector", "unistd.h"])
def test_a_host_header_says_so(header):
    with pytest.raises(NVRTCError, match=f"<{header}> is a host header, which makes no sense on a device"):
        build(f"#include <{header}>\n{KERNEL}")


ROLL = """#include <curand_kernel.h>
extern "C" __global__ void roll(float *p) {
    curandStatePhilox4_32_10_t state;
    curand_init(1, threadIdx.x, 0, &state);
    p[threadIdx.x] = curand_uniform(&state);
}"""


@needs_cccl
@needs(os.environ.get("CURAND_WHEELS"), "the cuRAND wheels that nox installs")
@pytest.mark.parametrize("layout", ["12", "13"])
def test_curand_is_found_in_both_layouts(layout, monkeypatch):
    monkeypatch.syspath_prepend(os.path.join(os.environ["CURAND_WHEELS"], layout))
    if int(layout) <= NVRTC[0]:
        assert build(ROLL).info.kernels == ("roll",)
    else:
        with pytest.raises(NVRTCError, match="pip install nvidia-curand-cu12"):
            build(ROLL)


@pytest.mark.parametrize(("header", "package"), [("curand_kernel.h", "nvidia-curand"), ("nccl.h", "nvidia-nccl-cu")])
def test_a_missing_wheel_is_named(header, package):
    if wheels.folder_with_header(header, NVRTC[0]) or os.path.exists(f"/usr/local/cuda/include/{header}"):
        pytest.skip("it is installed")
    with pytest.raises(NVRTCError, match=f"pip install {package}") as caught:
        build(f"#include <{header}>")
    assert ("-cu12" in str(caught.value).partition("Searched")[0]) == (NVRTC[0] == 12)


def test_the_compilers_headers_are_never_taken_from_another_major(tmp_path, monkeypatch):
    for folder in ("cu13", "cuda_runtime"):
        (tmp_path / "nvidia" / folder / "include").mkdir(parents=True)
        (tmp_path / "nvidia" / folder / "include" / f"only_in_{folder}.h").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert wheels.folder_with_header("only_in_cu13.h", 13)
    assert not wheels.folder_with_header("only_in_cu13.h", 12)
    assert not wheels.folder_with_header("only_in_cuda_runtime.h", 13)


CUTE = """#include <cute/tensor.hpp>
extern "C" __global__ void place(float *p) {
    using namespace cute;
    make_tensor(make_gmem_ptr(p), make_layout(make_shape(_8{}, _4{})))(threadIdx.x, 1) = threadIdx.x;
}"""
GEMM = """#include <cutlass/gemm/kernel/default_gemm.h>
using namespace cutlass;
using Gemm = gemm::kernel::DefaultGemm<
    float, layout::RowMajor, 1, float, layout::RowMajor, 1, float, layout::RowMajor, float, arch::OpClassSimt,
    arch::Sm80, gemm::GemmShape<64, 64, 8>, gemm::GemmShape<32, 32, 8>, gemm::GemmShape<1, 1, 1>,
    epilogue::thread::LinearCombination<float, 1>, gemm::threadblock::GemmIdentityThreadblockSwizzle<>, 2, false,
    arch::OpMultiplyAdd>::GemmKernel;
extern "C" __global__ void multiply(Gemm::Params params) {
    __shared__ Gemm::SharedStorage storage;
    Gemm()(params, storage);
}"""


@needs(os.environ.get("CUTLASS_INCLUDE"), "the CUTLASS that nox installs")
@pytest.mark.parametrize("source", [CUTE, GEMM], ids=["CuTe", "GEMM"])
def test_cutlass_needs_its_include_path_alone(source):
    assert len(build(source, include_path=os.environ["CUTLASS_INCLUDE"]).info.kernels) == 1


@needs(installed("numba_cuda"), "numba-cuda")
def test_through_the_numba_integration():
    assert "True" == python(
        """
        import cudalink.integrations.numba
        cudalink.integrations.numba.install()
        from numba.cuda.cudadrv import nvrtc
        print(b".entry store" in nvrtc.compile(sys.argv[1], "k.cu", (8, 0))[0].code)
        """,
        FOR_NVCC,
    )


def test_warnings_as_errors():
    store = InMemoryProgramCache()
    build(NOISY, cache=store)
    with pytest.raises(NVRTCError, match=r"(?s)warnings_as_errors=True.*never referenced") as caught:
        build(NOISY, cache=store, warnings_as_errors=True)
    assert [found.line for found in caught.value.diagnostics] == [1]
    assert build(NOISY, warnings_as_errors=True, diag_suppress=177).info.kernels
    assert build(KERNEL, warnings_as_errors=True, ptxas_options="-v").info.kernels


@pytest.mark.parametrize("language", ["c++", pytest.param("ptx", marks=needs_link)])
def test_warnings_of_ptxas_are_errors_too(language):
    source = KERNEL if language == "c++" else ptx()
    assert build(source, language=language, max_register_count=4)
    with pytest.raises(CUDAError, match="regist"):
        build(source, language=language, max_register_count=4, warnings_as_errors=True)


@needs_link
def test_the_linkers_fast_compile():
    parts = [build(source, "ltoir") for source in (CALLER, CALLEE)]
    assert b"-Ofc=max" in LinkerOptions(arch=80, ofast_compile="max").as_bytes()
    if NVJITLINK < (12, 6):
        with pytest.raises(CUDAError, match="ofast_compile .* needs CUDA 12.6"):
            link(*parts, ofast_compile="max")
    else:
        assert link(*parts, ofast_compile="max").code != link(*parts).code
