"""What nvcc's host compiler tells the preprocessor, and NVRTC does not.

Only the user's own conditions get these answers. NVIDIA's headers must keep seeing NVRTC, because they would otherwise
ask for GCC's headers.
"""

import functools
import os
import re
import sys
from collections.abc import Mapping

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

GCC_HAS = "__cudalink_gcc_has_"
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

# The host has these headers if it runs Linux, whichever compiler it has.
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
    """Return the macros that are the same with every host compiler of this platform."""
    if os.name == "nt":
        return _OF_NVCC | _OF_MSVC
    return _OF_NVCC | _OF_GCC | dict.fromkeys(_NAMES_OF_THE_PROCESSOR.get(os.uname().machine, ()), " 1")


def versions() -> Mapping[str, range]:
    """Return the macros that give the host compiler's version, with the values that each can have."""
    return _VERSIONS_OF_MSVC if os.name == "nt" else _VERSIONS_OF_GCC


def is_of_the_host_compiler(name: str) -> bool:
    return name in known_definitions() or name in versions()


def gcc_has(name: str) -> bool | None:
    """Return GCC's answer to ``__has_attribute`` or ``__has_builtin``, or None if it cannot be told from the name."""
    if re.fullmatch(_ATTRIBUTES_AND_BUILTINS_OF_GCC, name):
        return True
    return False if re.fullmatch(_ATTRIBUTES_AND_BUILTINS_OF_OTHERS, name) else None


def may_be_predefined(name: str, *, has_cpp20: bool) -> bool:
    """Return whether the host compiler, or a header that nvcc always includes, may define this macro."""
    if name.startswith("__cpp_lib_"):
        return has_cpp20 or not re.fullmatch(_LIBRARY_FEATURES_OF_CXX20, name)
    return re.fullmatch(_OTHER_MACROS_OF_GCC, name) is not None


def is_installed(header: str) -> bool | None:
    """Return whether the host compiler finds this header, or None if that cannot be told from the name."""
    if re.fullmatch(_ALWAYS_INSTALLED, header):
        return True
    if re.fullmatch(_INSTALLED_ON_WINDOWS, header):
        return sys.platform == "win32"
    if re.fullmatch(_INSTALLED_ON_LINUX, header):
        return sys.platform == "linux"
    return None


def headers_with_versions(host_header: str) -> tuple[str, ...]:
    """Return the headers that NVRTC can read, and that define the version macros which this host header gives."""
    if host_header.startswith(("cub/", "thrust/")):
        return ("cub/version.cuh", "thrust/version.h")
    if re.fullmatch(
        r"ATen/cuda/(?:CUDAContext\w*|Exceptions)\.h|c10/cuda/CUDA(?:Exception|Guard|Stream)\.h", host_header
    ):
        return ("cuda.h",)
    return ()
