"""What takes the place of PyTorch's headers in device code.

cudalink has its own versions of PyTorch's device types and functions, in the folder std/cudalink/torch. The tables here
say which of those headers a name in device code needs, and host_headers.py makes its rows for PyTorch from them.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Part(NamedTuple):
    """Headers of cudalink's that belong together, and the names that need them. Each text is a list of words.

    `names` are patterns for names without their namespaces, and `headers` are files in std/cudalink/torch.

    Most parts come with any of PyTorch's headers. But a part may change what a program means, or clash with the
    program's own functions: `atomicAdd` gets new overloads, and `exp` gets a faster namesake in the namespace `at`.
    Such a part comes only with the headers of PyTorch's that include it under nvcc, which `only_with` lists.
    """

    names: str
    headers: str
    only_with: str = ""
    definitions: Mapping[str, str] = {}


def _in(folder: str, names: str) -> str:
    return "".join(f" {folder}/{name}" for name in names.split())


_WITH_ATOMICS = (
    "ATen/cuda/Atomic.cuh ATen/cuda/CUDAApplyUtils.cuh THC/THCAtomics.cuh ATen/native/cuda/DistributionTemplates.h"
) + _in(
    "ATen/native/cuda",
    "EmbeddingBackwardKernel.cuh GridSampler.cuh KernelUtils.cuh Normalization.cuh Reduce.cuh SortingRadixSelect.cuh "
    "UpSample.cuh",
)
_WITH_SHUFFLES = (
    "ATen/cuda/DeviceUtils.cuh ATen/cuda/ScanUtils.cuh THC/THCDeviceUtils.cuh ATen/native/SharedReduceOps.h"
) + _in(
    "ATen/native/cuda",
    "Normalization.cuh PersistentSoftmax.cuh Reduce.cuh SortUtils.cuh SortingRadixSelect.cuh TensorModeKernel.cuh "
    "block_reduce.cuh",
)
_WITH_FAST_MATH = (
    _WITH_ATOMICS
    + _in("ATen", "NumericUtils.h core/DistributionsHelper.h core/TransformationHelper.h")
    + _in("ATen/native", "Distributions.h Math.h SharedReduceOps.h SortingUtils.h TopKImpl.h UpSample.h im2col.h")
    + _in(
        "ATen/native/cuda",
        "ForeachMinMaxFunctors.cuh ScanUtils.cuh SortUtils.cuh SortingCommon.cuh TensorModeKernel.cuh block_reduce.cuh",
    )
)
_WITH_CEIL_DIV = "ATen/ceil_div.h ATen/cuda/CUDAApplyUtils.cuh ATen/cuda/ScanUtils.cuh" + _in(
    "ATen/native/cuda",
    "DistributionTemplates.h Normalization.cuh SortUtils.cuh SortingCommon.cuh SortingRadixSelect.cuh "
    "TensorModeKernel.cuh",
)

_DTYPES = (
    r"Byte|Char|Short|Long|Bool|Double|Half|BFloat16|Q?U?Int\w*|Float\w*"
    r"|Complex(?:Half|Float|Double)|[UIF](?:8|16|32|64)"
)
# A name that the program declares itself brings nothing. So a part with overloads that compete with the program's own
# is brought by this word, which every kernel has.
_ALWAYS = "void"
_INTEGER_DTYPES = "_(uint8_t, Byte) _(int8_t, Char) _(int16_t, Short) _(int, Int) _(int64_t, Long)"
_PLAIN_DTYPES = f"{_INTEGER_DTYPES} _(float, Float) _(double, Double)"
_DTYPE = "_(c10::impl::ScalarTypeToCPPTypeT<c10::ScalarType::{0}>, {0})"
_FAIL = "__assertfail({}, __FILE__, __LINE__, __func__, sizeof(char));"
_THREADS = "(threads) <= CUDA_MAX_THREADS_PER_BLOCK ? (threads) : CUDA_THREADS_PER_BLOCK_FALLBACK"
_BLOCKS = (
    "(threads) * (blocks) <= CUDA_MAX_THREADS_PER_SM ? (blocks) : (CUDA_MAX_THREADS_PER_SM + (threads) - 1) / (threads)"
)
# The loop counts in 64 bits, so that an index of a narrower type cannot overflow on its last step.
_LOOP = (
    "long long __cudalink_index = static_cast<long long>(blockIdx.x) * blockDim.x + threadIdx.x; "
    "for ({} index = __cudalink_index; __cudalink_index < (count); index = __cudalink_index += blockDim.x * gridDim.x)"
)
_INLINE = "__attribute__((__always_inline__))"

_PARTS = (
    Part(
        "at c10 caffe2 torch native headeronly",
        "namespaces.h",
        definitions={
            "C10_HOST_DEVICE": "__host__ __device__",
            "C10_DEVICE": "__device__",
            "C10_HOST": "__host__",
            "C10_HIP_HOST_DEVICE": "",
            "C10_RESTRICT": "__restrict",
            "C10_ALWAYS_INLINE": f"{_INLINE} inline",
            "C10_ALWAYS_INLINE_ATTRIBUTE": _INLINE,
            "C10_NOINLINE": "__attribute__((noinline))",
            "C10_NODISCARD": "[[nodiscard]]",
            "C10_UNUSED": "[[maybe_unused]]",
            "C10_LIKELY(condition)": "(__builtin_expect(static_cast<bool>(condition), 1))",
            "C10_UNLIKELY(condition)": "(__builtin_expect(static_cast<bool>(condition), 0))",
            "C10_WARP_SIZE": "32",
            "C10_WARP_SIZE_LOWER_BOUND": "32",
            "C10_WARP_SIZE_UPPER_BOUND": "32",
            # Unlike assert, these do not heed NDEBUG.
            "CUDA_KERNEL_ASSERT(condition)": (
                f"if (__builtin_expect(!(condition), 0)) {{ {_FAIL.format('#condition')} }}"
            ),
            "CUDA_KERNEL_ASSERT_MSG(condition, message)": (
                f"if (__builtin_expect(!(condition), 0)) {{ {_FAIL.format('message')} }}"
            ),
        },
    ),
    Part(
        r"C10_LAUNCH_BOUNDS_[12] C10_MAX_THREADS_PER_BLOCK C10_MIN_BLOCKS_PER_SM CUDA_MAX_THREADS_PER_(?:SM|BLOCK) "
        r"CUDA_THREADS_PER_BLOCK_FALLBACK",
        "launch.h",
        definitions={
            "C10_MAX_THREADS_PER_BLOCK(threads)": f"({_THREADS})",
            "C10_MIN_BLOCKS_PER_SM(threads, blocks)": f"({_BLOCKS})",
            "C10_LAUNCH_BOUNDS_0": "__launch_bounds__(256, 4)",
            "C10_LAUNCH_BOUNDS_1(threads)": f"__launch_bounds__(({_THREADS}))",
            "C10_LAUNCH_BOUNDS_2(threads, blocks)": f"__launch_bounds__(({_THREADS}), ({_BLOCKS}))",
        },
    ),
    Part(r"k?Half kFloat16 kF16 ScalarTypeToCPPTypeT?", "half.h"),
    Part(r"k?BFloat16 ScalarTypeToCPPTypeT?", "bfloat16.h"),
    Part(r"k?Float8_e\w+ ScalarTypeToCPPTypeT?", "float8.h"),
    Part(r"qu?int(?:8|32|4x2|2x4) Float4_e2m1fn_x2", "storage.h"),
    Part(
        r"(?:at|c10|torch|headeronly)::(?:complex|is_complex|scalar_value_type|polar) k?Complex(?:Half|Float|Double)",
        "complex.h complex_math.h",
    ),
    Part("numeric_limits std::numeric_limits", "limits.h"),
    Part(
        rf"ScalarType Dtype CppTypeToScalarType ScalarTypeToCPPTypeT? c10::impl k(?:{_DTYPES})",
        "scalar_type.h",
        definitions={
            "AT_FORALL_INT_TYPES(_)": _INTEGER_DTYPES,
            "AT_FORALL_SCALAR_TYPES(_)": _PLAIN_DTYPES,
            "AT_FORALL_SCALAR_TYPES_AND(A, _)": " ".join([_PLAIN_DTYPES, *map(_DTYPE.format, "A")]),
            "AT_FORALL_SCALAR_TYPES_AND2(A, B, _)": " ".join([_PLAIN_DTYPES, *map(_DTYPE.format, "AB")]),
            "AT_FORALL_SCALAR_TYPES_AND3(A, B, C, _)": " ".join([_PLAIN_DTYPES, *map(_DTYPE.format, "ABC")]),
        },
    ),
    Part(
        r"acc_type(?:_device)? AccumulateType(?:Device)? opmath_type OpMathType DeviceType kCPU kCUDA", "accumulate.h"
    ),
    Part(r"(?:(?:Generic)?Packed)?TensorAccessor(?:32|64)? (?:Default|Restrict)PtrTraits", "accessors.h"),
    Part("TensorInfo IndexToOffset cuda::detail", "tensor_info.h"),
    Part("IntDivider DivMod", "divider.h"),
    Part("_isnan _isinf", "classify.h"),
    Part("compat", "compat_math.h"),
    Part("c10::bit_cast at::bit_cast headeronly::bit_cast c10::load c10::convert", "casts.h"),
    Part("aligned_vector load_vector native::memory", "vectors.h"),
    Part("ATenCeilDiv at::cuda c10::cuda", "grid.h"),
    Part(r"getLaneId getLaneMask[LG][te] Bitfield", "lanes.h"),
    Part("PhiloxCudaState", "philox.h"),
    Part("philox philox::unpack", "philox_unpack.h"),
    Part("numeric_limits", "bounds.h", only_with="ATen/cuda/NumericLimits.cuh"),
    Part(f"ceil_div round_up {_ALWAYS}", "ceil_div.h", only_with=_WITH_CEIL_DIV),
    Part(f"exp log log1p tan {_ALWAYS}", "fast_math.h", only_with=_WITH_FAST_MATH),
    Part(
        f"is_reduced_floating_point(?:_v)? {_ALWAYS}",
        "narrow_math.h",
        only_with="c10/util/BFloat16-math.h ATen/native/UpSample.h ATen/native/im2col.h",
    ),
    Part(_ALWAYS, "atomics.h", only_with=_WITH_ATOMICS),
    Part(r"fast(?:Specialized)?AtomicAdd", "fast_atomics.h", only_with=_WITH_ATOMICS),
    Part(_ALWAYS, "shuffles.h", only_with=_WITH_SHUFFLES),
    Part(
        "cuda_utils",
        "block_reduce.h",
        only_with=_in("ATen/native/cuda", "block_reduce.cuh Normalization.cuh TensorModeKernel.cuh"),
    ),
    Part(
        "CUDA_NUM_THREADS",
        "grid.h",
        only_with="ATen/cuda/detail/KernelUtils.h ATen/native/cuda/im2col.cuh ATen/native/cuda/vol2col.cuh",
        definitions={
            "CUDA_KERNEL_LOOP(index, count)": _LOOP.format("int"),
            "CUDA_KERNEL_LOOP_TYPE(index, count, type)": _LOOP.format("type"),
        },
    ),
)

HEADERS = r"(?:torch|ATen|c10|THC?|caffe2)/.+"
WITH_CUB = "ATen/cuda/cub.cuh"
# These bring more than the others do, so each needs a row of its own.
HEADERS_WITH_MORE = frozenset((WITH_CUB, *(header for part in _PARTS for header in part.only_with.split())))
_NAMESPACES = "at|c10|torch|headeronly|cuda|detail|impl|native|memory"


def _pattern_of(parts: Iterable[Part]) -> str:
    """Return a pattern for the names of the parts, alone or in one of PyTorch's namespaces."""
    return f"(?:(?:{_NAMESPACES})::)?(?:{'|'.join(name for part in parts for name in part.names.split())})"


def _parts_with(header: str | None) -> list[Part]:
    return [part for part in _PARTS if not part.only_with or header in part.only_with.split()]


def brought_by(header: str | None) -> dict[str, tuple[str, ...]]:
    """Return cudalink's headers for each pattern of names, given one of HEADERS_WITH_MORE, or None for any other."""
    brought: dict[str, tuple[str, ...]] = {}
    for part in _parts_with(header):
        names = _pattern_of([part])
        brought[names] = (*brought.get(names, ()), *(f"cudalink/torch/{name}" for name in part.headers.split()))
    return brought


def defined_by(header: str | None) -> dict[str, str]:
    """Return the macros for device code that one of HEADERS_WITH_MORE defines, or with None that every header does."""
    return {name: body for part in _parts_with(header) for name, body in part.definitions.items()}


def but_for_device_names(pattern: str) -> str:
    """Return a pattern for the names that `pattern` matches and that cudalink has no version of."""
    macros = (re.split(r"\W", macro)[0] for part in _PARTS for macro in part.definitions)
    return f"(?!(?:{_pattern_of(_PARTS)}|{'|'.join(macros)})$)(?:{pattern})"
