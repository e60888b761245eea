"""Say what replaces PyTorch's headers in the device code of a whole file.

An extension includes <torch/extension.h>, which is mostly host code, but its kernels use device types from it, such as
``at::Half``. PyTorch's own headers take many seconds to compile, and need PyTorch to be installed. So the include is
skipped like any host header, and cudalink's own versions of the device types, in the folder std/cudalink/torch, take
its place. Only the replacements whose names the kept code uses are included.

The table `_REPLACEMENTS` says which replacement each name needs. host_compiler.py turns the answers of the functions at
the end of this module into its rows for PyTorch's headers.
"""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class _TorchReplacement(NamedTuple):
    """Some of cudalink's replacement headers, and the names that need them. Each string is a list, separated by spaces.

    Most replacements come with any of PyTorch's headers. But a replacement may change what a program means, or clash
    with the program's own functions: `atomicAdd` gets new overloads, and `exp` gets a faster namesake in the namespace
    `at`. Such a replacement comes only with those of PyTorch's headers that include the original under nvcc.

    Attributes:
        names: Patterns for the names that need the headers. PyTorch's namespaces before a name are optional.
        headers: The files in std/cudalink/torch.
        only_with: PyTorch's headers that bring this replacement, or "" if all of them do.
        definitions: The macros that come with it. Each key is a macro's name and parameters, and each value is its
            body.
    """

    names: str
    headers: str
    only_with: str = ""
    definitions: Mapping[str, str] = {}


def _in_folder(folder: str, names: str) -> str:
    """Return the names with the folder before each, as a list that starts with a space and so can be appended."""
    return "".join(f" {folder}/{name}" for name in names.split())


# Each of these lists PyTorch's headers that include a certain part of PyTorch, directly or not.
_WITH_ATOMICS = (
    "ATen/cuda/Atomic.cuh ATen/cuda/CUDAApplyUtils.cuh THC/THCAtomics.cuh ATen/native/cuda/DistributionTemplates.h"
) + _in_folder(
    "ATen/native/cuda",
    "EmbeddingBackwardKernel.cuh GridSampler.cuh KernelUtils.cuh Normalization.cuh Reduce.cuh SortingRadixSelect.cuh "
    "UpSample.cuh",
)
_WITH_SHUFFLES = (
    "ATen/cuda/DeviceUtils.cuh ATen/cuda/ScanUtils.cuh THC/THCDeviceUtils.cuh ATen/native/SharedReduceOps.h"
) + _in_folder(
    "ATen/native/cuda",
    "Normalization.cuh PersistentSoftmax.cuh Reduce.cuh SortUtils.cuh SortingRadixSelect.cuh TensorModeKernel.cuh "
    "block_reduce.cuh",
)
_WITH_FAST_MATH = (
    _WITH_ATOMICS
    + _in_folder("ATen", "NumericUtils.h core/DistributionsHelper.h core/TransformationHelper.h")
    + _in_folder(
        "ATen/native", "Distributions.h Math.h SharedReduceOps.h SortingUtils.h TopKImpl.h UpSample.h im2col.h"
    )
    + _in_folder(
        "ATen/native/cuda",
        "ForeachMinMaxFunctors.cuh ScanUtils.cuh SortUtils.cuh SortingCommon.cuh TensorModeKernel.cuh block_reduce.cuh",
    )
)
_WITH_CEIL_DIV = "ATen/ceil_div.h ATen/cuda/CUDAApplyUtils.cuh ATen/cuda/ScanUtils.cuh" + _in_folder(
    "ATen/native/cuda",
    "DistributionTemplates.h Normalization.cuh SortUtils.cuh SortingCommon.cuh SortingRadixSelect.cuh "
    "TensorModeKernel.cuh",
)

_DTYPES = (
    r"Byte|Char|Short|Long|Bool|Double|Half|BFloat16|Q?U?Int\w*|Float\w*"
    r"|Complex(?:Half|Float|Double)|[UIF](?:8|16|32|64)"
)
# A name that the program declares itself brings no replacement. But some replacements have overloads that compete with
# the program's own, as they would under nvcc. Those list this word among their names, because every kernel has it.
_ALWAYS = "void"
# These are pieces of the macros in the table.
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

_REPLACEMENTS = (
    _TorchReplacement(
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
            # Unlike assert, these ignore NDEBUG.
            "CUDA_KERNEL_ASSERT(condition)": (
                f"if (__builtin_expect(!(condition), 0)) {{ {_FAIL.format('#condition')} }}"
            ),
            "CUDA_KERNEL_ASSERT_MSG(condition, message)": (
                f"if (__builtin_expect(!(condition), 0)) {{ {_FAIL.format('message')} }}"
            ),
        },
    ),
    _TorchReplacement(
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
    _TorchReplacement(r"k?Half kFloat16 kF16 ScalarTypeToCPPTypeT?", "half.h"),
    _TorchReplacement(r"k?BFloat16 ScalarTypeToCPPTypeT?", "bfloat16.h"),
    _TorchReplacement(r"k?Float8_e\w+ ScalarTypeToCPPTypeT?", "float8.h"),
    _TorchReplacement(r"qu?int(?:8|32|4x2|2x4) Float4_e2m1fn_x2", "storage.h"),
    _TorchReplacement(
        r"(?:at|c10|torch|headeronly)::(?:complex|is_complex|scalar_value_type|polar) k?Complex(?:Half|Float|Double)",
        "complex.h complex_math.h",
    ),
    _TorchReplacement("numeric_limits std::numeric_limits", "limits.h"),
    _TorchReplacement(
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
    _TorchReplacement(
        r"acc_type(?:_device)? AccumulateType(?:Device)? opmath_type OpMathType DeviceType kCPU kCUDA", "accumulate.h"
    ),
    _TorchReplacement(r"(?:(?:Generic)?Packed)?TensorAccessor(?:32|64)? (?:Default|Restrict)PtrTraits", "accessors.h"),
    _TorchReplacement("TensorInfo IndexToOffset cuda::detail", "tensor_info.h"),
    _TorchReplacement("IntDivider DivMod", "divider.h"),
    _TorchReplacement("_isnan _isinf", "classify.h"),
    _TorchReplacement("compat", "compat_math.h"),
    _TorchReplacement("c10::bit_cast at::bit_cast headeronly::bit_cast c10::load c10::convert", "casts.h"),
    _TorchReplacement("aligned_vector load_vector native::memory", "vectors.h"),
    _TorchReplacement("ATenCeilDiv at::cuda c10::cuda", "grid.h"),
    _TorchReplacement(r"getLaneId getLaneMask[LG][te] Bitfield", "lanes.h"),
    _TorchReplacement("PhiloxCudaState", "philox.h"),
    _TorchReplacement("philox philox::unpack", "philox_unpack.h"),
    _TorchReplacement("numeric_limits", "bounds.h", only_with="ATen/cuda/NumericLimits.cuh"),
    _TorchReplacement(f"ceil_div round_up {_ALWAYS}", "ceil_div.h", only_with=_WITH_CEIL_DIV),
    _TorchReplacement(f"exp log log1p tan {_ALWAYS}", "fast_math.h", only_with=_WITH_FAST_MATH),
    _TorchReplacement(
        f"is_reduced_floating_point(?:_v)? {_ALWAYS}",
        "narrow_math.h",
        only_with="c10/util/BFloat16-math.h ATen/native/UpSample.h ATen/native/im2col.h",
    ),
    _TorchReplacement(_ALWAYS, "atomics.h", only_with=_WITH_ATOMICS),
    _TorchReplacement(r"fast(?:Specialized)?AtomicAdd", "fast_atomics.h", only_with=_WITH_ATOMICS),
    _TorchReplacement(_ALWAYS, "shuffles.h", only_with=_WITH_SHUFFLES),
    _TorchReplacement(
        "cuda_utils",
        "block_reduce.h",
        only_with=_in_folder("ATen/native/cuda", "block_reduce.cuh Normalization.cuh TensorModeKernel.cuh"),
    ),
    _TorchReplacement(
        "CUDA_NUM_THREADS",
        "grid.h",
        only_with="ATen/cuda/detail/KernelUtils.h ATen/native/cuda/im2col.cuh ATen/native/cuda/vol2col.cuh",
        definitions={
            "CUDA_KERNEL_LOOP(index, count)": _LOOP.format("int"),
            "CUDA_KERNEL_LOOP_TYPE(index, count, type)": _LOOP.format("type"),
        },
    ),
)

# This matches every header of PyTorch's.
ANY_HEADER = r"(?:torch|ATen|c10|THC?|caffe2)/.+"
# This header of PyTorch's includes CUB.
HEADER_WITH_CUB = "ATen/cuda/cub.cuh"
# These headers bring more than all of PyTorch's headers do, so each needs its own row in host_compiler.py.
HEADERS_WITH_EXTRAS = frozenset(
    (HEADER_WITH_CUB, *(header for replacement in _REPLACEMENTS for header in replacement.only_with.split()))
)
_NAMESPACES = "at|c10|torch|headeronly|cuda|detail|impl|native|memory"


def replacements_by_name(header: str | None) -> dict[str, tuple[str, ...]]:
    """Map each pattern of names to the replacement headers that it needs, after an include of this header of PyTorch's.

    `header` is one of `HEADERS_WITH_EXTRAS`, or None for any other header of PyTorch's.
    """
    brought: dict[str, tuple[str, ...]] = {}
    for replacement in _replacements_with(header):
        names = _pattern_of([replacement])
        brought[names] = (*brought.get(names, ()), *(f"cudalink/torch/{name}" for name in replacement.headers.split()))
    return brought


def macros_defined_by(header: str | None) -> dict[str, str]:
    """Return the macros for device code that a header defines. `header` is as for `replacements_by_name`."""
    return {name: body for replacement in _replacements_with(header) for name, body in replacement.definitions.items()}


def without_replaced_names(pattern: str) -> str:
    """Return a pattern for the names that match `pattern` and have no replacement, which are for host code only."""
    macros = (re.split(r"\W", macro)[0] for replacement in _REPLACEMENTS for macro in replacement.definitions)
    return f"(?!(?:{_pattern_of(_REPLACEMENTS)}|{'|'.join(macros)})$)(?:{pattern})"


def _replacements_with(header: str | None) -> list[_TorchReplacement]:
    """Return the replacements that come with this header of PyTorch's."""
    return [
        replacement
        for replacement in _REPLACEMENTS
        if not replacement.only_with or header in replacement.only_with.split()
    ]


def _pattern_of(replacements: Iterable[_TorchReplacement]) -> str:
    """Return a pattern for the names of the replacements, alone or in one of PyTorch's namespaces."""
    names = [name for replacement in replacements for name in replacement.names.split()]
    return f"(?:(?:{_NAMESPACES})::)?(?:{'|'.join(names)})"
