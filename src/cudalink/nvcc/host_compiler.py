"""Describe what nvcc gets from the host's compiler and NVRTC does not: headers and macros.

cudalink has no host compiler to ask, so this module has tables. The package `skipping` is their main user.

- The first half lists the *host headers*, such as <vector> and <cublas_v2.h>, which only host code can use. An include
  of a host header is skipped in a whole file, and no other include ever is. `find_host_header` looks a header up. Its
  row says which names and macros are then missing, and what replaces the parts that device code may use.
- The second half lists what the host compiler tells the preprocessor, such as ``__GNUC__``, so that the user's ``#if``
  takes the same branch as under nvcc.
"""

import functools
import os
import re
import sys
from collections.abc import Mapping
from typing import NamedTuple

from cudalink.nvcc import pytorch


class HostHeaders(NamedTuple):
    """A row of the table: host headers that belong together, such as those of cuFFT. Patterns must match a whole name.

    Attributes:
        headers: A pattern for the names of the headers.
        names: A pattern for what they declare. A name in a namespace has only the outermost namespace and one name in
            it,
            as in ``std::vector``.
        macros: A pattern for the macros that they may define.
        brings: The headers with device code that they include under nvcc, such as cuda_fp16.h. Each key is a pattern
            for
            names, and its value has the headers to include if the kept code uses such a name.
        definitions: Those of their macros that device code uses, and that are the same in every release. Each key is a
            macro's name and parameters, and each value is its body.
        landmarks: Files by which to recognise the library's include folder. In a folder with none of them, a file that
            matches `headers` is the user's own.
        comes_with_system: Whether the headers come with a host compiler or an operating system, and not with a package.
    """

    headers: str
    names: str = ""
    macros: str = ""
    brings: Mapping[str, tuple[str, ...]] = {}
    definitions: Mapping[str, str] = {}
    landmarks: tuple[str, ...] = ()
    comes_with_system: bool = False


def _any_of(words: str) -> str:
    """Return a pattern that matches any of these patterns, which are separated by spaces."""
    return f"(?:{'|'.join(words.split())})"


# The headers of many libraries include CUDA's 16-bit floats and complex numbers.
_NUMBER_TYPES = {
    r"(?:make_|__)?half2?|__\w*(?:half2?|2half)\w*": ("cuda_fp16.h",),
    r"(?:__)?nv_bfloat162?|__\w*bfloat16\w*": ("cuda_bf16.h",),
    r"(?:make_)?cu(?:Float|Double)?Complex": ("cuComplex.h",),
}
# Each of CUB's collectives takes a tenth of a second to read, so its header is included only if its names are used.
_CUBS_COLLECTIVES = {
    r"BlockAdjacentDifference": "block/block_adjacent_difference",
    r"BlockDiscontinuity": "block/block_discontinuity",
    r"BlockExchange": "block/block_exchange",
    r"BlockLoad(?:Algorithm)?|BLOCK_LOAD_\w+": "block/block_load",
    r"BlockMergeSort": "block/block_merge_sort",
    r"BlockRadixSort": "block/block_radix_sort",
    r"BlockReduce(?:Algorithm)?|BLOCK_REDUCE_\w+": "block/block_reduce",
    r"BlockScan(?:Algorithm)?|BLOCK_SCAN_\w+": "block/block_scan",
    r"BlockStore(?:Algorithm)?|BLOCK_STORE_\w+": "block/block_store",
    r"WarpReduce": "warp/warp_reduce",
    r"WarpScan": "warp/warp_scan",
}
_CUBS_BASICS = r"Sum|Min|Max|ArgMin|ArgMax|KeyValuePair|NullType|Uninitialized|Shuffle(?:Up|Down|Index)"
_OTHER_NAME_IN_CUB = rf"cub::(?!(?:{'|'.join((*_CUBS_COLLECTIVES, _CUBS_BASICS))})$)\w+"
_THRUSTS_ALGORITHMS = _any_of(
    "seq device binary_search copy(?:_if|_n)? count(?:_if)? (?:ex|in)clusive_scan fill(?:_n)? find(?:_if)? for_each "
    "(?:lower|upper)_bound (?:max|min)_element (?:transform_)?reduce reverse sequence (?:stable_)?sort(?:_by_key)? "
    "transform unique"
)
_THRUSTS_ITERATORS = ("constant", "counting", "discard", "permutation", "reverse", "transform", "zip")
_THRUSTS_FUNCTORS = _any_of(
    r"plus minus multiplies divides modulus negate square (?:not_)?equal_to (?:greater|less)(?:_equal)? logical_\w+ "
    r"bit_\w+ maximum minimum identity project\w+"
)
# The C++ library and the system's headers include one another, so any of them may define any of these.
_MACROS_OF_THE_SYSTEM = _any_of(
    r"_+GLIBC\w+ __GNU_LIBRARY__ _(?:ATFILE|DEFAULT|GNU|ISOC\w\w|LARGEFILE(?:64)?|XOPEN)_SOURCE _POSIX\w+ _SC_\w+ "
    r"__USE_\w+ EOF BUFSIZ SEEK_(?:CUR|DATA|END|HOLE|SET) std(?:in|out|err) STD(?:IN|OUT|ERR)_FILENO "
    r"[FRWX]_OK F_(?:DUPFD|[GS]ETF[DL]|[GS]ETLKW?|RDLCK|WRLCK|UNLCK) RTLD_\w+ RLIMIT_\w+ MADV_\w+ AT_FDCWD "
    r"errno E(?:AGAIN|DOM|EXIST|INTR|INVAL|IO|NOENT|NOMEM|PERM|RANGE) "
    r"SIG(?:ABRT|(?:VT)?ALRM|BUS|CH?LD|CONT|FPE|HUP|ILL|INT|IOT?|KILL|PIPE|POLL|PROF|PWR|QUIT|RTMAX|RTMIN|SEGV) "
    r"SIG(?:STKFLT|STKSZ|STOP|SYS|TERM|TRAP|TSTP|TTIN|TTOU|URG|USR[12]|WINCH|XCPU|XFSZ) "
    r"O_(?:ACCMODE|APPEND|[ADFR]?SYNC|CLOEXEC|CREAT|DIRECT(?:ORY)?|EXCL|LARGEFILE|NDELAY|NOATIME|NOCTTY|NOFOLLOW) "
    r"O_(?:NONBLOCK|PATH|RDONLY|RDWR|TMPFILE|TRUNC|WRONLY) "
    r"S_I(?:[FS](?:BLK|CHR|DIR|F?IFO|LNK|REG|SOCK)|FMT|[RWX](?:USR|GRP|OTH)|RWX[UGO]|S[UG]ID|SVTX|READ|WRITE|EXEC) "
    r"MAP_(?:ANON(?:YMOUS)?|DENYWRITE|EXECUTABLE|FAILED|FILE|FIXED|GROWSDOWN|HUGETLB|LOCKED|NONBLOCK|NORESERVE) "
    r"MAP_(?:POPULATE|PRIVATE|SHARED|STACK|SYNC|TYPE) PROT_(?:EXEC|GROWSDOWN|GROWSUP|NONE|READ|WRITE) "
    r"CLOCK_(?:(?:BOOTTIME|MONOTONIC|REALTIME)(?:_ALARM|_COARSE|_RAW)?|(?:PROCESS|THREAD)_CPUTIME_ID|TAI) PTHREAD_\w+ "
    r"FE_(?:ALL_EXCEPT|DFL_ENV|DIVBYZERO|(?:DOWN|UP)WARD|INEXACT|INVALID|(?:OVER|UNDER)FLOW|TONEAREST|TOWARDZERO) "
    r"LC_(?:ADDRESS|ALL|COLLATE|CTYPE|IDENTIFICATION|MEASUREMENT|MESSAGES|MONETARY|NAME|NUMERIC|PAPER|TELEPHONE|TIME) "
    r"(?:PATH|NAME|FILENAME)_MAX ATOMIC_\w+_LOCK_FREE __SSE\w+ __AVX\w+"
)

_HOST_HEADERS = (
    HostHeaders(
        headers=_any_of(
            r"any cctype cerrno cfenv clocale codecvt condition_variable csetjmp csignal cuchar cwchar cwctype deque "
            r"exception execution filesystem format forward_list fstream future iomanip ios iosfwd iostream istream "
            r"list locale map memory_resource mutex ostream print queue regex scoped_allocator set shared_mutex "
            r"spanstream sstream stack stacktrace stdexcept stop_token streambuf string strstream syncstream "
            r"system_error thread typeindex typeinfo unordered_map unordered_set valarray vector cxxabi\.h "
            r"compare coroutine version "
            r"(?:bits|ext|experimental)/(?:stdc\+\+\.h|filesystem|pb_ds/.+)"
        ),
        names="std::"
        + _any_of(
            r"any cerr cin clog cout condition_variable deque endl exception filesystem forward_list future "
            r"[io]?f?stream [io]?stringstream ios(?:_base)? list locale (?:unordered_)?(?:multi)?(?:map|set) "
            r"\w*mutex lock_guard unique_lock (?:priority_)?queue regex stack (?:basic_|w)?string to_string thread "
            r"type_(?:index|info) valarray vector (?:runtime|logic)_error invalid_argument out_of_range "
            r"(?:shared|weak)_ptr make_shared function allocator hash random_device"
        ),
        macros=_MACROS_OF_THE_SYSTEM,
        comes_with_system=True,
    ),
    HostHeaders(
        headers=_any_of(
            r"aio alloca byteswap complex cpuid ctype dirent dlfcn elf err errno execinfo fcntl features fenv "
            r"fnmatch getopt stdatomic tgmath "
            r"glob grp ifaddrs langinfo libgen locale malloc netdb numa omp poll pthread pwd regex sched semaphore "
            r"setjmp signal spawn strings syslog termios unistd utime wchar wctype \w*intrin arm_neon "
            r"(?:arpa|asm|linux|mach|net|netinet)/[\w/]+ "
            r"sys/(?:auxv|epoll|file|inotify|io|ioctl|ipc|mman|mount|poll|prctl|queue|random|resource|select|sem"
            r"|shm|socket|stat|statvfs|syscall|sysctl|sysinfo|time|timeb|times|uio|un|utsname|wait)"
        )
        + r"\.h",
        names=r"FILE|DIR|time(?:val|spec)|(?:pid|mode|sem|pthread\w*)_t|omp_\w+|__m(?:64|128|256|512)[id]?",
        macros=f"{_MACROS_OF_THE_SYSTEM}|PAGE_SIZE",
        comes_with_system=True,
    ),
    HostHeaders(
        headers=r"sys/param\.h",
        macros=f"{_MACROS_OF_THE_SYSTEM}|MIN|MAX|MAXPATHLEN|NBBY",
        definitions={"MIN(a,b)": "(((a)<(b))?(a):(b))", "MAX(a,b)": "(((a)>(b))?(a):(b))"},
        comes_with_system=True,
    ),
    HostHeaders(
        headers=r"(?i:"
        + _any_of(
            r"aclapi commctrl conio crtdbg d3d\w+ DirectXMath dxgi\w* initguid mmsystem psapi "
            r"sddl shellapi shlobj strsafe tchar VersionHelpers windowsx? winsock2? winternl wrl(?:/[\w/]+)? ws2tcpip "
            r"xinput"
        )
        + r")\.h"
        # Anywhere else, a header with so plain a name is more likely one of the user's that is missing.
        + (r"|(?:direct|io|new|process)\.h" if os.name == "nt" else ""),
        names=r"DWORD|HANDLE|HRESULT|HWND|LARGE_INTEGER|(?:DirectX|Microsoft)::\w+|XM[A-Z]+\w*|I?D3D\w+",
        macros=r"WINAPI|WINVER|_WIN32_WINNT|MAX_PATH",
        comes_with_system=True,
    ),
    HostHeaders(
        headers=r"(?:GL|GLES[23]?|GLFW|GLUT|EGL|KHR|OpenGL|SDL[23]|X11|glad|vulkan)/.+|(?:SDL|drm_fourcc|xf86drm|xf86drmMode)\.h"
        r"|cuda(?:_(?:gl|egl|vdpau|d3d\d+)_interop|E?GL|VDPAU|D3D\d+)\.h",
        names=r"E?GL[A-Za-z]\w+|Vk[A-Z]\w+|SDL_\w+",
        macros=r"(?:E?GL|GLE[SW]|GLFW|GLUT|SDL|VK)_\w+",
        landmarks=("GL/gl.h", "GL/glew.h", "GLFW/glfw3.h", "glad/glad.h", "vulkan/vulkan.h", "SDL.h", "SDL2/SDL.h"),
    ),
    HostHeaders(
        headers=r"cublas(?:_v2|_api|Lt|Xt)?\.h|cusolver(?:_common|Dn|Mg|Rf|Sp\w*)\.h|cusparse(?:_v2|Lt)?\.h|cutensor\.h",
        names=r"cu(?:blas|solver|sparse|tensor)[A-Z]\w+",
        macros=r"CU(?:BLAS|BLASLT|SOLVER|SPARSE|TENSOR)_\w+",
        brings=_NUMBER_TYPES,
    ),
    HostHeaders(
        headers=r"cufft(?:Xt|w|Mp)?\.h",
        names=r"cufft[A-Z]\w+",
        macros=r"CUFFT_\w+",
        brings={**_NUMBER_TYPES, r"cufft(?:Double)?Complex": ("cuComplex.h",)},
        definitions={
            "cufftComplex": "cuComplex",
            "cufftDoubleComplex": "cuDoubleComplex",
            "cufftReal": "float",
            "cufftDoubleReal": "double",
        },
    ),
    HostHeaders(
        headers=r"cudnn(?:_(?:adv|backend|cnn|frontend|graph|ops|version))?\.h|nccl\.h",
        names=r"(?:cudnn|nccl)[A-Z]\w+|cudnn_frontend::\w+",
        macros=r"(?:CUDNN|NCCL)_\w+",
        brings=_NUMBER_TYPES,
    ),
    HostHeaders(
        headers=r"(?:curand|npp[is]?|npp(?:core|defs)|nvjpeg|nvml|nvrtc|nvJitLink|cufile|cudla|cuda_profiler_api"
        r"|channel_descriptor|nvToolsExt(?:Cuda|CudaRt)?|nvsci(?:buf|error|sync)|nvmedia_\w+|NvInfer\w*)\.h"
        r"|nvtx3/.+",
        names=r"curand(?:Generator|Status)_t|(?:[nN]pp|nvjpeg|nvml|nvrtc|nvtx|NvSci|NvMedia)[A-Za-z\d]\w+"
        r"|(?:nvtx3|nvinfer1)::\w+",
        macros=r"(?:NPP|NVJPEG|NVML|NVRTC|NVTX|NV_TENSORRT)_\w+|CURAND_VER\w+",
    ),
    # These two include <cuda.h>.
    HostHeaders(headers=r"(?:cupti|cudaProfiler)\.h", macros=r"CUPTI_\w+|CUDA_VERSION"),
    HostHeaders(
        headers=r"cub/(?:cub|util_allocator|device/.+)\.cuh",
        names=r"cub::(?:Device[A-Z]\w+|CachingDeviceAllocator)",
        macros=r"CUB_\w+|CCCL_\w+|THRUST_\w+",
        brings={
            r"cub|CUB_\w+": ("cudalink/cub/basics.h",),
            **{f"cub::(?:{names})": (f"cub/{header}.cuh",) for names, header in _CUBS_COLLECTIVES.items()},
            _OTHER_NAME_IN_CUB: ("cudalink/cub/all.h",),
            r"(?:cub::)?BlockRunLengthDecode": ("cub/block/block_run_length_decode.cuh",),
            r"(?:cub::)?(?:(?:Lower|Upper)Bound|MergePathSearch)": ("cub/thread/thread_search.cuh",),
            r"(?:cub::)?ArgIndexInputIterator": ("cub/iterator/arg_index_input_iterator.cuh",),
            r"(?:cub::)?CacheModifiedOutputIterator": ("cub/iterator/cache_modified_output_iterator.cuh",),
        },
    ),
    HostHeaders(
        headers=r"thrust/(?!version\.h).+",
        names=r"thrust::(?:(?:device|universal)_\w+|host(?:_\w+)?|random|\w+_(?:distribution|engine)|minstd_rand"
        r"|raw_pointer_cast)",
        macros=r"CUB_\w+|CCCL_\w+|THRUST_\w+",
        brings={
            r"thrust::(?:make_)?pair": ("thrust/pair.h",),
            r"thrust::(?:(?:make_)?tuple\w*|get|tie)": ("thrust/tuple.h",),
            f"thrust::{_THRUSTS_FUNCTORS}": ("thrust/functional.h",),
            r"thrust::swap": ("cudalink/thrust/swap.h",),
            r"thrust::(?:min|max)": ("cudalink/thrust/extrema.h",),
            r"thrust::(?:complex|polar)": ("cudalink/thrust/complex.h",),
            f"thrust::{_THRUSTS_ALGORITHMS}": ("cudalink/thrust/sequential.h",),
            **{
                f"thrust::(?:make_)?{kind}_iterator": (f"thrust/iterator/{kind}_iterator.h",)
                for kind in _THRUSTS_ITERATORS
            },
        },
    ),
    HostHeaders(
        headers=r"(?:pybind11|nanobind|numpy|python3\.\d+)/.+|Python\.h",
        names=r"(?:py|pybind11|nb|nanobind)::\w+|(?:PYBIND11|NB|NPY|npy)_\w+|Py[A-Z_]\w+",
        macros=r"(?:PYBIND11|NB|NPY|PY|Py)_\w+",
        landmarks=("pybind11/pybind11.h", "nanobind/nanobind.h", "numpy/arrayobject.h", "Python.h"),
    ),
    HostHeaders(
        headers=r"(?:gtest|gmock|catch2|doctest|nvbench)/.+|benchmark/benchmark\.h",
        names=r"(?:TYPED_)?TEST(?:_[FP]|_CASE|_SUITE)?|INSTANTIATE_\w*TEST_\w+|(?:BENCHMARK|NVBENCH)(?:_\w+)?"
        r"|SCENARIO|TEST_CASE_METHOD|TEMPLATE_TEST_CASE|(?:testing|benchmark|nvbench)::\w+",
        macros=r"(?:GTEST|CATCH|DOCTEST|BENCHMARK|NVBENCH)_\w+",
        landmarks=("gtest/gtest.h", "catch2/catch_all.hpp", "benchmark/benchmark.h", "nvbench/nvbench.cuh"),
    ),
    HostHeaders(
        headers=r"(?:absl|boost|fmt|gflags|glog|nlohmann|opencv2|spdlog|tbb|tensorflow|xla)/.+"
        r"|(?:cblas|fftw3|hdf5|lapacke|mkl|mpi|png|zlib)\.h",
        names=r"(?:absl|boost|cv|fmt|nlohmann|spdlog|tbb|tensorflow|xla)::\w+|(?:MPI|BOOST|CV|ABSL|XLA|fftwf?)_\w+"
        r"|REGISTER_(?:OP|KERNEL_BUILDER)|DEFINE_(?:bool|double|int32|int64|string)",
        macros=r"(?:ABSL|BOOST|CV|FMT|H5|MKL|MPI|OMPI|OPENCV|PNG|SPDLOG|TBB|TF|XLA|ZLIB)_\w+",
        landmarks=("boost/version.hpp", "opencv2/core.hpp", "absl/base/config.h", "fmt/format.h", "xla/ffi/api/ffi.h"),
    ),
)


def find_host_header(header: str) -> HostHeaders | None:
    """Return the row of the table that has this header, or None if it is not a host header."""
    if re.fullmatch(pytorch.ANY_HEADER, header):
        return _row_of_pytorch(header if header in pytorch.HEADERS_WITH_EXTRAS else None)
    return next((row for row in _HOST_HEADERS if re.fullmatch(row.headers, header)), None)


def is_system_header(header: str) -> bool:
    """Return whether this host header comes with a host compiler or an operating system, as <unistd.h> does."""
    row = find_host_header(header)
    return row is not None and row.comes_with_system


@functools.cache
def _row_of_pytorch(header: str | None) -> HostHeaders:
    """Return the row for one of `pytorch.HEADERS_WITH_EXTRAS`, or with None the row for PyTorch's other headers."""
    # PyTorch's headers include Thrust's, and one of them includes CUB.
    libraries = ["thrust/complex.h"]
    if header == pytorch.HEADER_WITH_CUB:
        libraries.append("cub/cub.cuh")
    of_libraries = {
        names: headers for row in map(find_host_header, libraries) if row for names, headers in row.brings.items()
    }
    return HostHeaders(
        headers=pytorch.ANY_HEADER if header is None else re.escape(header),
        names=pytorch.without_replaced_names(
            r"(?:torch|at|c10|caffe2|py|pybind11)::\w+|(?:TORCH|STABLE_TORCH|AT|C10|THC|PYBIND11)_\w+"
            r"|CUDA_KERNEL_ASSERT\w+|(?:Optional)?CUDA(?:Stream)?Guard|CUDA(?:Event|Stream)|getCurrentCUDA\w+"
        ),
        macros=r"(?:TORCH|AT|ATEN|C10|CAFFE2|THC|PYBIND11|PY|Py|CUBLAS|CUSPARSE|CUSOLVER)_\w+|CUDA_VERSION"
        r"|CUDA_KERNEL_ASSERT\w*",
        brings={**_NUMBER_TYPES, **of_libraries, **pytorch.replacements_by_name(header)},
        definitions=pytorch.macros_defined_by(header),
        landmarks=("torch/extension.h", "torch/all.h", "ATen/ATen.h"),
    )


# What the host compiler tells the preprocessor.
#
# Only the user's own conditions get these answers. NVIDIA's headers must keep seeing NVRTC, because they would
# otherwise include GCC's headers.

_NAMES_OF_LINUX = ("__linux", "__linux__", "__gnu_linux__", "__unix", "__unix__")
_NAMES_OF_THE_PROCESSOR = {
    "x86_64": ("__x86_64", "__x86_64__", "__amd64", "__amd64__", "__MMX__", "__SSE__", "__SSE2__"),
    "aarch64": ("__aarch64__", "__ARM_NEON"),
}
# Each text is what follows the macro's name in its definition.
_OF_GCC: dict[str, str] = {
    **dict.fromkeys((*_NAMES_OF_LINUX, "__ELF__", "_GNU_SOURCE", "__USE_GNU", "__GXX_RTTI", "__GXX_WEAK__"), " 1"),
    "__GXX_EXPERIMENTAL_CXX0X__": " 1",
    "__EXCEPTIONS": " 1",
    "__cpp_exceptions": " 199711L",
    "__cpp_rtti": " 199711L",
    "_POSIX_C_SOURCE": " 200809L",
    "__GNUG__": " __GNUC__",
    "__GNUC_PATCHLEVEL__": " 0",
    "__GNUC_PREREQ": "(major, minor) (__GNUC__ * 100 + __GNUC_MINOR__ >= (major) * 100 + (minor))",
    "_GLIBCXX_RELEASE": " __GNUC__",
    "__GLIBC__": " 2",
    "__GLIBC_PREREQ": "(major, minor) (200 + __GLIBC_MINOR__ >= (major) * 100 + (minor))",
    "__SIZEOF_INT128__": " 16",
    "__SIZEOF_LONG_DOUBLE__": " 16",
    "__SIZEOF_WCHAR_T__": " 4",
    "__has_attribute": "(name) __cudalink_gcc_has_##name",
    "__has_builtin": "(name) __cudalink_gcc_has_##name",
}
_OF_MSVC: dict[str, str] = {"_WIN32": " 1", "_WIN64": " 1", "_M_X64": " 100", "_MSVC_LANG": " __cplusplus"}
_OF_NVCC: dict[str, str] = {"__NVCC__": " 1"}

# These depend on which host compiler the user has. The ranges are those that nvcc supports.
_VERSIONS_OF_GCC = {
    "__GNUC__": range(7, 17),
    "__GNUC_MINOR__": range(1, 6),
    "__GLIBC_MINOR__": range(17, 46),
    "__GLIBCXX__": range(20170502, 20300101),
}
_VERSIONS_OF_MSVC = {"_MSC_VER": range(1920, 1960), "_MSC_FULL_VER": range(192000000, 196000000)}

# The definitions above turn __has_attribute(packed) into this prefix and the name, which `gcc_has` then answers.
GCC_HAS_PREFIX = "__cudalink_gcc_has_"
_ATTRIBUTES_AND_BUILTINS_OF_GCC = (
    r"(?:__)?(?:aligned|alias|alloc_align|alloc_size|always_inline|artificial|assume_aligned|cleanup|cold|const"
    r"|constructor|deprecated|destructor|error|fallthrough|flatten|format|gnu_inline|hot|leaf|likely|malloc|may_alias"
    r"|maybe_unused|mode|no_sanitize\w*?|no_unique_address|noclone|nodiscard|noinline|nonnull|noreturn|nothrow|optimize"
    r"|packed|pure|returns_nonnull|section|target|unlikely|unused|used|vector_size|visibility|warn_unused_result"
    r"|warning|weak)(?:__)?"
    r"|__builtin_(?:addressof|assume_aligned|bswap\d+|(?:clz|ctz|ffs|parity|popcount)l{0,2}|constant_p|expect"
    r"|(?:add|sub|mul)_overflow|(?:huge_val|inf|nan|fabs|sqrt)f?|is_constant_evaluated|is(?:nan|inf|finite)|launder"
    r"|mem(?:cmp|cpy|move|set)|offsetof|prefetch|trap|unreachable)"
)
# Other compilers have these, and GCC does not.
_ATTRIBUTES_AND_BUILTINS_OF_OTHERS = (
    r"(?:__)?(?:diagnose_if|enable_if|ext_vector_type|internal_linkage|nodebug|overloadable|trivial_abi)(?:__)?"
    r"|__builtin_(?:assume|bitreverse\d+|debugtrap|nontemporal_\w+|amdgcn_\w+|unpredictable)"
)
# The values of these are not listed here. They come from GCC, or from the C library's headers that nvcc includes.
_OTHER_MACROS_OF_GCC = (
    r"__(?:ATOMIC|BFLT|DBL|DEC|FLT|GCC|GNUC|GXX|LDBL|SEG|SIG_ATOMIC|SIZEOF|STDC|U?INT|[SW]?CHAR|WINT)\w+__"
    r"|__(?:ATOMIC|GCC|GLIBC|GLIBCXX|GNUC|GXX|SEG|USE)_[A-Z\d_]*[A-Z\d]|__cpp_(?:runtime_arrays|rvalue_reference|template_auto)"
    r"|__(?:LONG|LONG_LONG|PTRDIFF|SHRT|SIZE)_(?:MAX|TYPE|WIDTH)__|__(?:SSE2?_MATH|MMX_WITH_SSE|ARM_\w+|AARCH64EL)__"
    r"|__(?:BIGGEST_ALIGNMENT|FINITE_MATH_ONLY|FXSR|NO_INLINE|PIC|PIE|pic|pie|VERSION|k8|code_model_small)__|__k8"
    r"|__U?INT(?:\d+|MAX)_C|__(?:REGISTER|USER_LABEL)_PREFIX__|__DEPRECATED|__HAVE_SPECULATION_SAFE_VALUE|_STDC_PREDEF_H|linux|unix"
    r"|_GLIBCXX_\w+|_(?:DEFAULT|ISOC\w+|LARGEFILE\w*|POSIX|XOPEN)_SOURCE|PATH_MAX|NAME_MAX|EOF|BUFSIZ|CLOCKS_PER_SEC|offsetof"
)
_LIBRARY_FEATURES_OF_CXX20 = (
    r"__cpp_lib_(?:bit_cast|bitops|concepts|endian|int_pow2|integer_comparison_functions|interpolate"
    r"|is_constant_evaluated|math_constants|ranges|remove_cvref|source_location|span|three_way_comparison)"
)

# Every host compiler has these headers.
_ALWAYS_INSTALLED = (
    r"algorithm|any|array|atomic|bitset|c(?:assert|ctype|errno|fenv|float|inttypes|limits|locale|math|signal)"
    r"|cstd(?:arg|bool|def|int|io|lib)|cstring|ctime|cwchar|chrono|complex|deque|exception|functional|initializer_list"
    r"|iomanip|iosfwd|(?:f|i|io|o|s)stream|iterator|limits|list|(?:unordered_)?(?:map|set)|memory|mutex|new|numeric"
    r"|optional|queue|random|ratio|regex|stack|stdexcept|string|string_view|thread|tuple|type_traits|typeinfo|utility"
    r"|variant|vector|version|barrier|bit|charconv|compare|concepts|filesystem|latch|numbers|ranges|semaphore|span"
    r"|(?:assert|ctype|errno|float|inttypes|limits|math|signal|std(?:arg|bool|def|int|io|lib)|string|time)\.h"
)
_INSTALLED_ON_LINUX = r"(?:alloca|cxxabi|dirent|dlfcn|endian|fcntl|features|malloc|pthread|unistd|sys/\w+)\.h"
_INSTALLED_ON_WINDOWS = r"(?i:windows|conio|intrin|tchar|winsock2)\.h"


@functools.cache
def known_definitions() -> Mapping[str, str]:
    """Return the macros that are the same with every host compiler of this platform.

    Each value is the text that follows the macro's name in its ``#define``, so it starts with a space or with
    parameters.
    """
    if os.name == "nt":
        return _OF_NVCC | _OF_MSVC
    return _OF_NVCC | _OF_GCC | dict.fromkeys(_NAMES_OF_THE_PROCESSOR.get(os.uname().machine, ()), " 1")


def version_macros() -> Mapping[str, range]:
    """Return the macros that give the host compiler's version, with the values that each can have."""
    return _VERSIONS_OF_MSVC if os.name == "nt" else _VERSIONS_OF_GCC


def is_host_compiler_macro(name: str) -> bool:
    """Return whether the macro is in `known_definitions` or in `version_macros`."""
    return name in known_definitions() or name in version_macros()


def gcc_has(name: str) -> bool | None:
    """Return GCC's answer to ``__has_attribute(name)`` or ``__has_builtin(name)``, or None if that is not known."""
    if re.fullmatch(_ATTRIBUTES_AND_BUILTINS_OF_GCC, name):
        return True
    if re.fullmatch(_ATTRIBUTES_AND_BUILTINS_OF_OTHERS, name):
        return False
    return None


def may_be_predefined(name: str, *, has_cpp20: bool) -> bool:
    """Return whether the host compiler, or a header that nvcc always includes, may define this macro."""
    if name.startswith("__cpp_lib_"):
        return has_cpp20 or not re.fullmatch(_LIBRARY_FEATURES_OF_CXX20, name)
    return re.fullmatch(_OTHER_MACROS_OF_GCC, name) is not None


def host_has_header(header: str) -> bool | None:
    """Return whether the host compiler would find this header, for ``__has_include``, or None if that is not known."""
    if re.fullmatch(_ALWAYS_INSTALLED, header):
        return True
    if re.fullmatch(_INSTALLED_ON_WINDOWS, header):
        return sys.platform == "win32"
    if re.fullmatch(_INSTALLED_ON_LINUX, header):
        return sys.platform == "linux"
    return None


def headers_with_versions(host_header: str) -> tuple[str, ...]:
    """Return headers that NVRTC can read, and that define the same version macros as this host header does.

    For example, a source may test CUB_VERSION after including <cub/cub.cuh>, and cub/version.cuh defines that macro
    too.
    """
    if host_header.startswith(("cub/", "thrust/")):
        return ("cub/version.cuh", "thrust/version.h")
    if re.fullmatch(
        r"ATen/cuda/(?:CUDAContext\w*|Exceptions)\.h|c10/cuda/CUDA(?:Exception|Guard|Stream)\.h", host_header
    ):
        return ("cuda.h",)
    return ()
