"""PyTorch's device types, with no PyTorch installed. test_pytorch_oracle.py compares them with the real ones."""

import itertools
import math
import os
import re
import struct

import pytest
from pytorch_probes import DEFAULT_FLAGS
from support import NVRTC, needs, needs_cccl, program

from cudalink import CompileError, Kernel, NVRTCError
from cudalink.nvcc import host_compiler, pytorch, standard

pytestmark = needs_cccl
TORCH = "#include <torch/extension.h>\n"
ATOMICS = "#include <ATen/cuda/Atomic.cuh>\n"
# For each 8-bit float: its bits of fraction, its bias, its largest finite code, and the byte for a larger number.
FORMATS = {
    "e4m3fn": (3, 7, 0x7E, 0x7E),
    "e5m2": (2, 15, 0x7B, 0x7C),
    "e4m3fnuz": (3, 8, 0x7F, 0x80),
    "e5m2fnuz": (2, 16, 0x7F, 0x80),
}


def ptx_of(text, names=(), **options):
    return program(text, skip_host_code=True, **options).compile("ptx", names).code.decode()


def value_of(expression, opening=TORCH, **options):
    """Return the number that the compiler folds the expression to."""
    code = ptx_of(f"{opening}\n__global__ void k(int *out) {{ *out = {expression}; }}", **options)
    [value] = re.findall(r"(?:mov\.[bsu]32\s+%r\d+|st\.global\.\w+\s+\S+), (-?\d+);", code)
    return int(value)


def all_hold(conditions, **options):
    """Return whether the compiler can prove each of these conditions, which need not be constant expressions."""
    body = "".join(f"if (!({condition})) __trap();\n" for condition in conditions)
    return "trap;" not in ptx_of(f"{TORCH}__global__ void k() {{\n{body}}}", **options)


def test_layouts_types_and_limits():
    """The oracle confirms these, and many more, where PyTorch's headers are at hand."""
    facts = """
        sizeof(at::Half) == 2 && alignof(at::BFloat16) == 2 && sizeof(c10::Float8_e5m2) == 1
        sizeof(at::PackedTensorAccessor32<float, 2>) == 24 && sizeof(torch::PackedTensorAccessor64<float, 3>) == 56
        sizeof(at::cuda::detail::TensorInfo<float, int>) == 216 && sizeof(at::PhiloxCudaState) == 32
        alignof(at::native::memory::aligned_vector<at::Half, 8>) == 16
        std::is_same_v<decltype(at::Half() * 2), at::Half> && std::is_same_v<decltype(at::Half() * 2.f), float>
        std::is_same_v<decltype(int64_t() - at::BFloat16()), at::BFloat16>
        std::is_same_v<at::acc_type<at::Half, true>, float> && std::is_same_v<at::acc_type<float, false>, double>
        std::is_same_v<at::acc_type<int, true>, int64_t> && std::is_same_v<at::opmath_type<int>, int>
        std::numeric_limits<at::Half>::max().x == 0x7BFF && std::numeric_limits<const at::BFloat16>::digits == 8
        std::numeric_limits<c10::Float8_e4m3fn>::lowest().x == 0xFE
        int(at::kBFloat16) == 15 && torch::kFloat16 == c10::CppTypeToScalarType<c10::Half>::value
        C10_MIN_BLOCKS_PER_SM(768, 4) == 3
    """
    assertions = "".join(f"static_assert({fact});\n" for fact in facts.strip().splitlines())
    assert value_of("1", TORCH + assertions) == 1


@pytest.mark.parametrize("name", FORMATS)
def test_an_8_bit_float_has_each_value_and_rounds_to_the_nearest_even(name):
    fraction, bias, largest, overflow = FORMATS[name]

    def value(code):
        exponent, digits = divmod(code, 1 << fraction)
        return math.ldexp(digits + (exponent > 0) * (1 << fraction), max(exponent, 1) - bias - fraction)

    def encodes(number, byte, steps=0):
        [bits] = struct.unpack("I", struct.pack("f", number))
        return f"c10::Float8_{name}(__uint_as_float({bits + steps}u)).x == {byte}"

    conditions = [encodes(1e30, overflow), encodes(1e-30, 0), encodes(-0.0, 0 if "uz" in name else 0x80)]
    conditions += [encodes(math.nan, 0x80 if "uz" in name else 0x7F), encodes(-value(9), 0x89)]
    for code in range(largest):
        tie = (value(code) + value(code + 1)) / 2
        conditions += [encodes(tie, code, -1), encodes(tie, code + code % 2), encodes(tie, code + 1, 1)]
        conditions.append(f"float(c10::Float8_{name}({code + 1}, {{}})) == {value(code + 1).hex()}f")
    assert all_hold(conditions)
    assert not all_hold([encodes(value(9), 8)])


@pytest.mark.parametrize(("minor", "byte"), [(12, 0x7F), (13, 0x7E)])
def test_the_release_decides_what_overflows_to(minor, byte):
    version = ["TORCH_VERSION_MAJOR=2", f"TORCH_VERSION_MINOR={minor}"]
    assert value_of("c10::Float8_e4m3fn(1000.f).x", define_macro=version) == byte


@pytest.mark.parametrize("macros", [[], DEFAULT_FLAGS], ids=["plain", "with PyTorch's flags"])
@pytest.mark.parametrize("arch", [75 if NVRTC >= (13, 0) else 53, 90])
def test_a_typical_kernel_compiles_for_each_type(arch, macros):
    text = """#include <ATen/native/cuda/KernelUtils.cuh>
        #include <ATen/native/cuda/block_reduce.cuh>
        #include <ATen/cuda/detail/KernelUtils.h>
        template <class T> C10_LAUNCH_BOUNDS_1(256) __global__ void k(at::PackedTensorAccessor32<T, 2> x, T *y, int n) {
            CUDA_KERNEL_LOOP(i, n) {
                CUDA_KERNEL_ASSERT(i < x.size(0));
                at::opmath_type<T> sum = at::native::cuda_utils::WarpReduceSum(float(x[i][0] * 2));
                if (x[i][1] < y[0]) gpuAtomicMax(y, T(exp(sum)));
                at::native::fastAtomicAdd(y, i, n, x[i][2], true);
            }
        }"""
    names = [f"k<{kind}>" for kind in ("at::Half", "c10::BFloat16", "float", "double")]
    code = ptx_of(text, names, arch=f"compute_{arch}", define_macro=[*macros, "NDEBUG"])
    assert code.count(".maxntid 256") == 4
    assert "__assertfail" in code
    assert ("f16x2" in code) == (arch >= 70)


def test_each_header_compiles_alone_and_is_brought_by_some_name():
    folder = standard.path_of("cudalink/torch")
    rows = map(host_compiler.find_host_header, pytorch.HEADERS_WITH_EXTRAS)
    brought = {header for row in rows for header in itertools.chain(*row.brings.values())}
    only_included = {name for name in os.listdir(folder) if f"cudalink/torch/{name}" not in brought}
    assert only_included == {"arithmetic.h", "traits.h"}
    # These read libcu++, which takes a second each. Other tests compile them.
    slow = {"block_reduce.h", "bounds.h", "complex.h", "complex_math.h", "limits.h", "philox_unpack.h"}
    for name in sorted(set(os.listdir(folder)) - slow):
        source = f'#include "{folder}/{name}"\n__global__ void k() {{}}'.replace("\\", "/")
        assert b".entry" in program(source, fallbacks=False).compile("ptx").code, name


def test_a_limit_is_never_zero_because_its_header_is_missing():
    half = standard.path_of("cudalink/torch/half.h").replace("\\", "/")
    with pytest.raises(NVRTCError, match="incomplete type"):
        program(
            f'#include <limits>\n#include "{half}"\nstatic_assert(!std::numeric_limits<c10::Half>::digits);'
        ).compile("ptx")


def test_the_slower_headers():
    opening = TORCH + "#include <ATen/cuda/NumericLimits.cuh>\n"
    assert value_of("at::numeric_limits<at::Half>::upper_bound().x", opening) == 0x7C00
    assert value_of("std::get<1>(at::cuda::philox::unpack({{5}, {6}}))") == 6


def test_the_helpers_whose_real_headers_are_too_heavy_for_the_oracle():
    assert value_of("at::cuda::ATenCeilDiv(7, 2)") == 4
    kernel = (
        "__global__ void k(float *p) { auto v = at::native::memory::load_vector<4>(p, 1); *p = v.val[0] + v.val[3]; }"
    )
    assert re.search(r"ld\.global\.v4\.\w32.*\+16\]", ptx_of(TORCH + kernel))


def test_complex_numbers():
    assert value_of("(c10::complex<float>(1, 2) * c10::complex<float>(3, 4) / 2).imag()") == 5
    assert value_of("alignof(complex<double>)", TORCH + "using namespace at;") == 16


@needs(NVRTC >= (12, 8), "a Thrust that NVRTC can compile")
def test_the_maths_of_complex_numbers():
    assert value_of("sizeof(std::abs(std::exp(c10::complex<float>())))") == 4


@pytest.mark.parametrize("opening", ["using namespace at;", "using namespace torch;", "using c10::Half;"])
def test_a_name_needs_no_namespace_after_using(opening):
    assert value_of("sizeof(Half)", TORCH + opening) == 2


def test_a_kernel_can_be_in_a_namespace_of_pytorchs():
    text = TORCH + "namespace at::native { __global__ void k(acc_type<BFloat16, true> *p, Half h) { *p = h; } }"
    assert "_ZN2at6native1kEPfN3c104HalfE" in ptx_of(text)


def test_a_file_that_includes_no_header_of_pytorchs_gets_none_of_it():
    with pytest.raises((NVRTCError, CompileError), match="at"):
        value_of("sizeof(at::Half)", "#include <vector>\n")
    assert value_of("sizeof(at::Half)", "namespace at { struct Half { char bytes[7]; }; }") == 7


def test_the_rest_of_pytorch_is_refused_by_name():
    with pytest.raises((NVRTCError, CompileError), match=r"(?s)at::Tensor.*<torch/extension\.h>"):
        ptx_of(TORCH + "__global__ void k(at::Tensor x) {}")


class TestPartsThatCanChangeAProgram:
    OWN_TEMPLATE = "template <class T> __device__ char atomicAdd(T *, T) { return 0; }"

    @pytest.mark.parametrize(("include", "size"), [(TORCH, 1), (ATOMICS, 2)])
    def test_atomic_add_beats_a_template_only_with_its_header(self, include, size):
        assert value_of("sizeof(atomicAdd((at::Half *)out, at::Half()))", include + self.OWN_TEMPLATE) == size

    def test_a_program_without_those_headers_can_define_the_names(self):
        own = """
            using namespace at;
            __device__ int atomicAdd(int64_t *, int64_t) { return 1; }
            template <class T> __device__ T WARP_SHFL_XOR(T x, int, int = 32, unsigned = 0) { return x; }
            template <class T> __device__ T ceil_div(T, T) { return 100; }
            #ifndef CUDA_KERNEL_LOOP
            #define CUDA_KERNEL_LOOP(i, n) 1000
            #endif
        """
        calls = "atomicAdd((int64_t *)out, int64_t()) + WARP_SHFL_XOR(10, 1) + ceil_div(1, 1) + CUDA_KERNEL_LOOP(,)"
        assert value_of(calls, TORCH + own) == 1111

    @pytest.mark.parametrize(("include", "is_fast"), [("#include <c10/util/Half.h>\n", False), (ATOMICS, True)])
    def test_log_in_the_namespace_at_is_the_fast_one_only_with_its_header(self, include, is_fast):
        code = ptx_of(include + "namespace at { __global__ void k(float *p) { *p = log(*p); } }")
        assert ("lg2.approx" in code) == is_fast

    @pytest.mark.parametrize(("include", "size"), [("", 4), ("#include <c10/util/BFloat16-math.h>\n", 2)])
    def test_std_exp_rounds_only_with_its_header(self, include, size):
        assert value_of("sizeof(std::exp(at::Half()))", TORCH + include) == size


def test_specialisations_from_a_list_of_dtypes_stay():
    opening = """template <class T> struct Dtype { static const int value = -1; };
        #define DEFINE(T, Name) template <> struct Dtype<T> { static const int value = int(at::ScalarType::Name); };
        AT_FORALL_SCALAR_TYPES_AND(Half, DEFINE)"""
    assert value_of("Dtype<at::Half>::value * 10 + Dtype<double>::value", TORCH + opening) == 57


def test_a_macro_that_only_resembles_one_of_the_systems_is_the_programs_own():
    names = ("SIGMA", "MAP_SIZE", "O_TILE", "CLOCK_RATE")
    defaults = "".join(f"#ifndef {name}\n#define {name} 2\n#endif\n" for name in names)
    assert value_of(f"MAX({' * '.join(names)}, MIN(3, 4))", "#include <sys/param.h>\n" + defaults) == 16


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["int8_t", "int16_t", "int64_t", "at::Half", "at::BFloat16"])
def test_atomics_lose_no_update_when_threads_share_a_word(kind):
    import cupy

    text = f"""#include <ATen/native/cuda/KernelUtils.cuh>
        __device__ {kind} sums[5], maxima[5];
        __global__ void count(float *out) {{
            at::native::fastAtomicAdd(sums, int(threadIdx.x % 5), 5, {kind}(1), true);
            gpuAtomicMax(maxima + threadIdx.x % 5, {kind}(threadIdx.x / 5));
            __syncthreads();
            if (threadIdx.x < 5) out[threadIdx.x] = float(sums[threadIdx.x]) * 1000 + float(maxima[threadIdx.x]);
        }}"""
    out = cupy.zeros(5, "float32")
    Kernel(program(text, skip_host_code=True, arch=None), "count")(out, grid=1, block=500)
    assert out.tolist() == [100_099] * 5
