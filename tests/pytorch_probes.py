"""Probes of PyTorch's device types, for header_oracle.py, and the two compilers that answer them.

nvcc reads PyTorch's own headers, from TORCH_INCLUDE or from an installed PyTorch. cudalink never sees those.
"""

import importlib.util
import itertools
import os
import pathlib
import re
import subprocess
import tempfile
import warnings

from header_oracle import Outcome, Suite
from support import NVCC, needs

from cudalink import NVRTCError, Program, ProgramOptions

_INSTALLED = importlib.util.find_spec("torch")
TORCH_INCLUDE = os.environ.get("TORCH_INCLUDE") or (_INSTALLED and f"{os.path.dirname(_INSTALLED.origin)}/include")
needs_torch_headers = needs(TORCH_INCLUDE, "PyTorch's headers")
DEFAULT_FLAGS = [
    f"__CUDA_NO_{name}__" for name in ("HALF_OPERATORS", "HALF_CONVERSIONS", "BFLOAT16_CONVERSIONS", "HALF2_OPERATORS")
]

SIXTEEN_BIT = ("at::Half", "at::BFloat16")
EIGHT_BIT = tuple(f"c10::Float8_{name}" for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz"))
SCALE = "c10::Float8_e8m0fnu"
NARROW = (*SIXTEEN_BIT, *EIGHT_BIT, SCALE)
INTEGERS = ("uint8_t", "int8_t", "int16_t", "int", "int64_t")
COMPLEX = ("c10::complex<float>", "c10::complex<double>")

_INCLUDES = """
    ATen/AccumulateType.h ATen/OpMathType.h ATen/ceil_div.h ATen/core/TensorAccessor.h ATen/cuda/AsmUtils.cuh
    ATen/cuda/Atomic.cuh ATen/cuda/DeviceUtils.cuh ATen/cuda/NumericLimits.cuh ATen/cuda/PhiloxUtils.cuh
    ATen/cuda/detail/IntegerDivider.cuh ATen/cuda/detail/KernelUtils.h ATen/cuda/detail/TensorInfo.cuh
    ATen/native/cuda/KernelUtils.cuh ATen/native/cuda/block_reduce.cuh c10/cuda/CUDAMathCompat.h c10/util/Load.h
    c10/util/TypeCast.h
"""
_OPENING = "".join(f"#include <{name}>\n" for name in _INCLUDES.split()) + (
    (pathlib.Path(__file__).parent / "data/pytorch_probes.cuh").read_text()
)


def _number(kind, argument):
    """Return an expression of this type, made from one of a probe's arguments."""
    if kind in NARROW:
        return f"of_bits<{kind}>(int_{argument})"
    if kind in COMPLEX:
        real = kind[13:-1]
        return f"{kind}({real}_{argument}, {real}_{argument + 1})"
    return f"{kind}({kind if kind in ('float', 'double') else 'llong'}_{argument})"


def _exact_type(expression):
    return f"layout Exactly<decltype({expression})>"


def _type_and_code(expressions):
    for expression in expressions:
        yield _exact_type(expression)
        yield f"code word({expression})"


def _narrow_probes():
    for kind in NARROW:
        a, b = _number(kind, 1), _number(kind, 2)
        yield f"layout {kind}"
        yield f"value __is_trivial({kind})"
        yield f"code every_float<{kind}>(int_1)"
        expressions = [f"float({a})", f"{kind}(float_1)", f"{kind}(double_1)", f"{kind}(llong_1)", f"int({a})", f"-{a}"]
        for sign in "+-*/":
            expressions += [f"{a} {sign} {b}", f"copy(float_1).value {sign}= {b}"]
            expressions += [f"copy({a}).value {sign}= {b}"] * (kind != SCALE)
            for other in ("float_2", "double_2", "int_2", "int64_2", "short_2"):
                expressions += [f"{a} {sign} {other}", f"{other} {sign} {a}"]
        expressions += [f"{a} {sign} {other}" for sign in ("<", ">=", "==") for other in (b, "0", "float_2")]
        expressions += [f"{a}.isnan()"] if kind == SCALE else [f"at::_isnan({a})", f"at::_isinf({a})"]
        yield from _type_and_code(expressions)
    for kind, cuda in zip(SIXTEEN_BIT, ("__half", "__nv_bfloat16"), strict=True):
        a, b = _number(kind, 1), _number(kind, 2)
        expressions = [f"static_cast<{cuda}>({a})", f"{kind}(*OUT({cuda}))", f"__ldg((const {kind} *)&row)"]
        expressions += [f"copy({a}).value {sign} {b}" for sign in "|^&" if kind == "at::BFloat16"]
        expressions += [f"copy({a}).value {sign} copy({b}).value" for sign in "<>"]
        for space in ("std::", "::"):
            unary = "abs fabs exp log sqrt tanh floor round erf isnan isinf"
            expressions += [f"{space}{name}({a})" for name in unary.split()]
            expressions += [f"{space}{name}({a}, {b})" for name in ("min", "max", "fmax", "pow", "fmod")]
        expressions += [f"at::{name}({a})" for name in ("exp", "log", "log1p", "tan")]
        yield from _type_and_code(expressions)


def _limits_probes():
    constants = """is_specialized is_signed is_integer is_exact has_infinity has_quiet_NaN has_signaling_NaN has_denorm
        has_denorm_loss round_style is_iec559 is_bounded is_modulo digits digits10 max_digits10 radix min_exponent
        min_exponent10 max_exponent max_exponent10 traps tinyness_before"""
    for kind in NARROW:
        functions = "min lowest max epsilon round_error quiet_NaN"
        functions += " denorm_min" * (kind != SCALE) + " signaling_NaN" * (kind in SIXTEEN_BIT)
        functions += " infinity" * (kind not in (SCALE, "c10::Float8_e4m3fn"))
        yield from (f"value std::numeric_limits<{kind}>::{name}" for name in constants.split())
        yield from (f"value std::numeric_limits<{kind}>::{name}().x" for name in functions.split())
    yield "value std::numeric_limits<c10::complex<float>>::max()"
    for kind in (*SIXTEEN_BIT, "c10::Float8_e4m3fn", "float", "int64_t", "bool"):
        names = ("lowest", "max", "lower_bound", "upper_bound")
        yield from _type_and_code(f"at::numeric_limits<{kind}>::{name}()" for name in names)


def _complex_probes():
    unary = """real imag abs arg norm conj exp log log10 log2 log1p expm1 sqrt sin cos tan asin acos atan sinh cosh
        tanh asinh acosh atanh"""
    for kind, other in itertools.permutations(COMPLEX):
        real = kind[13:-1]
        z, w, x = _number(kind, 1), _number(kind, 2), f"{real}_3"
        yield f"layout {kind}"
        expressions = [f"-{z}", f"+{z}", f"bool({z})", f"{other}({z})", f"copy({z}).value = {x}", f"{kind}()"]
        for sign in ("+", "-", "*", "/", "==", "!="):
            expressions += [f"{z} {sign} {w}", f"{z} {sign} {x}", f"{x} {sign} {z}"]
        for sign in "+-*/":
            expressions += [f"{z} {sign} int_3", f"int_3 {sign} {z}"]
            expressions += [f"copy({z}).value {sign}= {right}" for right in (w, x, _number(other, 2))]
        expressions += [f"std::{name}({z})" for name in unary.split()]
        expressions += [f"::exp({z})", f"c10::polar({real}_1, {x})", f"at::_isnan({z})", f"std::pow({x}, {z})"]
        expressions += [f"std::pow({z}, {power})" for power in (w, x, "int_3")]
        expressions += [f"{kind}({space}::complex<{real}>({z}))" for space in ("std", "thrust")]
        yield from _type_and_code(expressions)
        yield f"value std::is_convertible_v<{kind}, {other}>"
        yield f"value c10::is_complex<{kind}>::value"
        yield f"layout c10::scalar_value_type<{kind}>::type"
    z, w = (f"c10::complex<at::Half>({_number(COMPLEX[0], n)})" for n in (1, 2))
    yield "layout c10::complex<at::Half>"
    yield from _type_and_code(f"copy({z}).value {sign}= {w}" for sign in "+-*")
    yield from _type_and_code([f"{z} * {w}", f"-{z}", f"c10::complex<float>({z})"])


def _trait_probes():
    for kind in (*SIXTEEN_BIT, *EIGHT_BIT, *INTEGERS, *COMPLEX, "c10::complex<at::Half>", "bool", "float", "double"):
        traits = (f"at::acc_type<{kind}, true>", f"at::acc_type<{kind}, false>", f"at::opmath_type<{kind}>")
        yield from (f"layout Exactly<{trait}>" for trait in traits)
        yield f"value int(c10::CppTypeToScalarType<{kind}>::value)"
    yield from (f"layout Exactly<at::acc_type<{kind}, true>>" for kind in ("char", "__half"))
    yield f"layout Exactly<at::opmath_type<{SCALE}>>"
    dtypes = """Byte Char Short Int Long Half Float Double ComplexHalf ComplexFloat ComplexDouble Bool QInt8 QUInt8
        QInt32 BFloat16 QUInt4x2 QUInt2x4 Float8_e5m2 Float8_e4m3fn Float8_e5m2fnuz Float8_e4m3fnuz UInt16 UInt32
        UInt64 Float8_e8m0fnu Float4_e2m1fn_x2"""
    for name in dtypes.split():
        yield f"value at::k{name}"
        yield f"layout Exactly<c10::impl::ScalarTypeToCPPTypeT<at::ScalarType::{name}>>"
        yield f"layout c10::impl::ScalarTypeToCPPTypeT<at::ScalarType::{name}>"
    yield from (f"value at::ScalarType::{name}" for name in ("Bits16", "UInt7", "Int7", "Undefined", "NumOptions"))
    yield from (f"value c10::DeviceType::{name}" for name in ("CPU", "CUDA", "PrivateUse1"))
    yield from (
        f"value {name}" for name in ("C10_WARP_SIZE", "CUDA_MAX_THREADS_PER_SM", "at::cuda::detail::CUDA_NUM_THREADS")
    )
    yield from (f"value C10_MAX_THREADS_PER_BLOCK({threads})" for threads in (1024, 1025))
    yield from (f"value C10_MIN_BLOCKS_PER_SM(768, {blocks})" for blocks in (2, 4))
    yield "value 0 AT_FORALL_SCALAR_TYPES_AND2(Half, Bool, DIGIT_OF_DTYPE)"
    kinds = (*SIXTEEN_BIT, *COMPLEX, "c10::complex<at::Half>", "float", "uint8_t", "int", "bool")
    sources = (*SIXTEEN_BIT, *COMPLEX, "float", "int64_t")
    yield from _type_and_code(f"c10::convert<{to}>({_number(kind, 1)})" for to in kinds for kind in sources)


def _tensor_probes():
    for bits, rank, traits in itertools.product((32, 64), (1, 3), ("Default", "Restrict")):
        kind = f"at::PackedTensorAccessor{bits}<at::Half, {rank}, at::{traits}PtrTraits>"
        yield from (f"layout {kind}", f"layout Exactly<{kind}>")
        for const in ("", "const "):
            tensor = f"(*({const}{kind} *)second_result)"
            yield from map(_exact_type, (f"{tensor}[0]", f"{tensor}{'[0]' * rank}", f"{tensor}.size(0)"))
            yield f"code unrun(word({tensor}{'[int_1]' * rank}) + {tensor}.size(0) * {tensor}.stride({rank - 1}))"
            yield f"code unrun(word(*{tensor}.data()))"
    yield "layout at::TensorAccessor<float, 2>"
    for index in ("int", "unsigned", "int64_t"):
        info = f"at::cuda::detail::TensorInfo<float, {index}>"
        yield from (f"layout {info}", f"layout Exactly<{info}>", f"layout at::cuda::detail::IntDivider<{index}>")
        yield from (f"value offsetof(Info<{index}>, {field})" for field in ("data", "sizes", "strides", "dims"))
        yield from (f"code offset_of<{index}, {rank}>(row)" for rank in (-1, 1, 3))
        yield f"code unrun(OUT(Info<{index}>)->isContiguous())"
        divider = f"OUT(at::cuda::detail::IntDivider<{index}>)"
        yield from (f"code unrun({divider}->{call})" for call in ("div(int_1)", "mod(int_1)", "divmod(int_1).mod"))
    yield "layout at::PhiloxCudaState"
    yield from (f"code unpacked<{part}>(row)" for part in (0, 1))


def _atomic_probes():
    for kind in (*SIXTEEN_BIT, *INTEGERS, "bool", "float", "double", "c10::complex<float>"):
        a, b = _number(kind, 1), _number(kind, 2)
        names = ["gpuAtomicAdd", "gpuAtomicAddNoReturn"] + ["atomicAdd"] * (kind not in COMPLEX)
        names += ["gpuAtomicMul", "gpuAtomicMax", "gpuAtomicMin"] * (kind not in (*COMPLEX, "bool"))
        for name in names:
            yield _exact_type(f"{name}(OUT({kind}), {b})")
            yield f"code ATOMIC({a}, {name}(element, {b}))"
        for is_fast in ("true", "false"):
            yield f"code ATOMIC({a}, at::native::fastAtomicAdd(start, place, count, {b}, {is_fast}))"


def _warp_probes():
    for kind in ("float", "int64_t", *SIXTEEN_BIT, "c10::complex<float>"):
        value = f"of_this_thread({_number(kind, 1)})"
        for name in ("_DOWN",) if kind in ("at::Half", *COMPLEX) else ("", "_XOR", "_UP", "_DOWN"):
            yield from (f"code OF_ALL_THREADS(WARP_SHFL{name}({value}, {lane}))" for lane in ("3", "3, 8"))
        for name in ("Sum",) if kind in COMPLEX else ("Sum", "Max"):
            yield f"code OF_ALL_THREADS(at::native::cuda_utils::WarpReduce{name}({value}))"
            yield f"code OF_ALL_THREADS(at::native::cuda_utils::BlockReduce{name}({value}, shared<{kind}>()))"
    calls = [
        "WARP_BALLOT(threadIdx.x % 3)",
        "(WARP_SYNC(), ACTIVE_MASK())",
        "doLdg(row.floats)",
        "at::cuda::getLaneId()",
    ]
    calls += [f"at::cuda::getLaneMask{name}()" for name in ("Lt", "Le", "Gt", "Ge")]
    yield from (f"code OF_ALL_THREADS({call})" for call in calls)


def _other_probes():
    expressions = ["at::ceil_div(int_1, 7)", "at::round_up(int64_1, int64_t(8))", "c10::bit_cast<int>(float_1)"]
    expressions += [
        "c10::load<bool>(row.integers)",
        "c10::load(row.floats)",
        "C10_LIKELY(int_1)",
        "C10_UNLIKELY(int_1)",
    ]
    for kind, argument in (("unsigned", "uint"), ("uint64_t", "uint64")):
        expressions += [f"at::cuda::Bitfield<{kind}>::getBitfield({argument}_1, 3, 5)"]
        expressions += [f"at::cuda::Bitfield<{kind}>::setBitfield({argument}_1, {argument}_2, 3, 5)"]
    for x, y in (("float_1", "float_2"), ("double_1", "double_2")):
        unary = "abs ceil exp floor log log1p normcdf rsqrt sqrt tan tanh"
        expressions += [f"c10::cuda::compat::{name}({x})" for name in unary.split()]
        expressions += [f"c10::cuda::compat::{name}({x}, {y})" for name in ("copysign", "max", "min", "pow")]
        expressions += [f"at::{name}({x})" for name in ("exp", "log", "log1p", "tan", "_isnan", "_isinf")]
    yield from _type_and_code(expressions)
    yield from ("code sum_of_loop(short_1)", "code unrun(asserted(int_1))")


def suite():
    makers = (_narrow_probes, _limits_probes, _complex_probes, _trait_probes, _tensor_probes, _atomic_probes)
    probes = itertools.chain.from_iterable(make() for make in (*makers, _warp_probes, _other_probes))
    return Suite(_OPENING, tuple(dict.fromkeys(probes)), "c++20")


def narrow_math_suite():
    """<c10/util/BFloat16-math.h> changes what other probes mean, so it has a compile of its own."""
    names = """abs acos asin atan atanh ceil cos cosh erf erfc exp expm1 floor isfinite lgamma log log10 log1p log2
        nearbyint rsqrt sin sinh sqrt tan tanh trunc"""
    expressions = []
    for kind in SIXTEEN_BIT:
        a, b = _number(kind, 1), _number(kind, 2)
        expressions += [f"std::{name}({a})" for name in names.split()]
        expressions += [f"std::{name}({a}, {b})" for name in ("pow", "fmod", "nextafter")] + [f"std::pow({a}, 2.5)"]
    # nvcc lets device code call only one of them.
    probes = (probe for probe in _type_and_code(expressions) if probe.startswith("layout") or "nextafter" in probe)
    return Suite("#include <c10/util/BFloat16-math.h>\n" + _OPENING, tuple(probes), "c++20")


def version_macros():
    text = pathlib.Path(TORCH_INCLUDE, "torch/headeronly/version.h").read_text()
    return [f"{name}={value}" for name, value in re.findall(r"#define (TORCH_VERSION_M\w+) (\d+)", text)]


def nvcc_with(arch, macros):
    def nvcc(source, suite):
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "probes.cu")
            path.write_text(source)
            flags = ["-ptx", f"-arch=sm_{arch}", f"-std={suite.std}", "-w", "-Xcudafe=--error_limit=9999"]
            flags += ["--expt-relaxed-constexpr", "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", f"-I{TORCH_INCLUDE}"]
            command = [NVCC, *flags, *(f"-D{macro}" for macro in macros), path.name]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            return Outcome(None, done.stderr) if done.returncode else Outcome(path.with_suffix(".ptx").read_text())

    return nvcc


def cudalink_with(arch, macros):
    def cudalink(source, suite):
        options = ProgramOptions(
            arch=f"compute_{arch}",
            std=suite.std,
            define_macro=macros,
            skip_host_code=True,
            extra_flags=["-Xcudafe=--error_limit=9999"],
        )
        try:
            with warnings.catch_warnings(action="ignore"):
                return Outcome(Program(source, "c++", options).compile("ptx").code.decode())
        except NVRTCError as error:
            return Outcome(None, error.log)

    return cudalink
