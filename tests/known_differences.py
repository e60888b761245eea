"""Where cudalink is known to differ from nvcc. These lists are the tables in docs/nvcc.md."""

import re
from typing import NamedTuple


class Difference(NamedTuple):
    """`patterns` match the whole names of probes. Each of them must match a probe that differs."""

    what: str
    consequence: str
    patterns: tuple[str, ...]
    only_before: tuple[int, int] | None = None

    def covers(self, probe):
        return any(re.fullmatch(pattern, probe) for pattern in self.patterns)


# A whole file has none of these differences.
ONLY_IN_TEXTS = (
    Difference(
        "`int64_t`, `intptr_t`, `intmax_t`, `time_t` and similar types are `long long`, not `long`",
        "The values are the same, and `min`, `max` and `clamp` accept a mix of the two types. A braced list, other "
        "templates and `long *` do not. A C++ function with such a parameter does not link with nvcc's code, so "
        'declare it `extern "C"`.',
        (
            r"layout (std::)?(u?int(64|_least64|_fast64|ptr|max)_t|time_t)",
            r"value (U?INT(64|_LEAST64|_FAST64|PTR|MAX)_(MIN|MAX|C\(1\))|PRI.(64|MAX|PTR))",
            r"type (::|\+std::)(min|max)\(.*int64_.*",
            r"type std::(min|max)\(\{int64_1.*",
            r"value std::(\w+::num \+ .*|ratio.*::(num|den))",
        ),
    ),
    Difference(
        "`int_fast16_t` and `int_fast32_t` have 16 and 32 bits, not 64",
        "They overflow sooner, and a struct that contains them has a different layout than on the host.",
        (r"layout (std::)?(atomic_)?u?int_fast(16|32)_t", r"(value|if) U?INT_FAST(16|32)_M.*"),
    ),
    Difference(
        "`pow(float, int)` without `std::` returns `float`",
        "It is computed in `double` and rounded to `float`, so it overflows sooner. The call gives a warning. Write "
        "`std::pow` or `powf`.",
        (r"(type ::|code ::|unqualified )pow\(float_1, int_2\)",),
    ),
    Difference(
        "NVRTC's `pow(float, int)` and `pow(double, int)` win over a template of your own",
        "Your `pow(T, int)` is not called for those types. Rename it, or write overloads.",
        (r"type own::pow.*",),
    ),
    Difference(
        "`isnan`, `isinf`, `isfinite` and `signbit` without `std::` return `int`",
        "The value is 0 or 1, so only `auto` and overloads see it.",
        (r"(type ::|unqualified )(isnan|isinf|isfinite|signbit)\((float|double)_1\)",),
    ),
    Difference(
        "`complex<T>` is aligned to its whole size",
        "A struct that contains a `complex` can have different offsets than on the host, and a pointer to a "
        "`complex` needs that alignment.",
        (r"layout std::complex<.*", r"type std::(exp|sqrt|sin|conj|proj|polar)\(.*"),
    ),
    Difference("`NULL` is an `int`, not a `long`", "Only `auto` and `sizeof` see it.", ("value NULL",)),
    Difference(
        "`max_align_t` has 8 bytes, not 32",
        "A buffer that is aligned to it has an alignment of 8, not 16.",
        (r"layout (std::)?max_align_t",),
    ),
    Difference(
        "`__NVCC__`, `__GNUC__`, `__linux__`, `__x86_64__`, `__SIZEOF_INT128__` and `__GLIBCXX__` are undefined",
        "An `#if` that tests them takes the other branch, with a [warning](#warnings). Test `__CUDACC_RTC__` too.",
        (r"if defined\(__(NVCC|GNUC|linux|x86_64|SIZEOF_INT128|GLIBCXX)__\).*",),
    ),
    Difference(
        "`__has_attribute` is undefined from CUDA 13.3, and `__has_cpp_attribute(no_unique_address)` is 0 below C++20",
        "An attribute behind such a test is left out. A test for `packed`, `aligned`, `vector_size` or "
        "`no_unique_address` gives a [warning](#warnings). A test for another attribute, or a bare `#ifdef "
        "__has_attribute`, gives no warning.",
        (r"if .*__has_(cpp_)?attribute.*",),
    ),
)

HEADERS = (
    Difference(
        "The counts of `chrono`, `streamoff` and the result of `std::time` are `long long`, not `long`",
        "The values are the same, so only overloads and templates see it.",
        (r"layout std::(streamoff|chrono::\w*seconds::rep)|type std::time\(.*|value .*\(2ms\).*",),
    ),
    Difference(
        "The arithmetic of `complex<T>` may not be `constexpr`",
        "A constant that needs it does not compile.",
        (r"value \(std::complex.*",),
    ),
    Difference(
        "`tuple` and `string_view` keep their members in another order than the host's",
        "Do not copy these types between host and device. A struct, a `pair` or an `array` can be copied.",
        (r"code .*std::tuple<int, int> both.*", r"code .*std::basic_string_view<char> view.*"),
    ),
    Difference(
        "`bitset` has narrower words. `atomic` takes at least 4 bytes, and contains a lock if its value is larger "
        "than 8 bytes",
        "Their sizes differ from the host's, so do not share them with the host.",
        (
            r"layout std::bitset<.*",
            r"layout std::atomic(<(char|Plain|std::array.*)>|_(bool|flag|[su]?char|char16_t|u?short|u?int\w*(8|16)_t))",
        ),
    ),
    Difference(
        "`aligned_storage` with no alignment, `array<T, 0>`, `barrier`, `latch`, semaphores, `source_location`, "
        "`va_list`, and random engines and distributions have other layouts",
        "Do not share them with the host. A distribution can also draw other numbers.",
        (
            r"layout std::(aligned_storage(_t)?<3>.*|array<int, 0>|source_location)",
            r"layout std::(barrier<>|latch|counting_semaphore.*|\w+_distribution<.*|minstd_rand0?|seed_seq)",
            r"layout (std::)?va_list",
        ),
    ),
    Difference(
        "`clamp`, `lerp`, `midpoint`, `rotl` and `rotr` are implemented differently",
        "The instructions can differ, but the results are the same.",
        (r"code std::(clamp|lerp|midpoint|rotl|rotr)\(.*",),
    ),
    Difference(
        "`__CUDACC_RTC__` is defined, and some `__cpp_lib_*` macros depend on the host's library",
        "Code that tests `__CUDACC_RTC__` takes its branch for NVRTC. In a whole file, it is an error if device code "
        "depends on such a `__cpp_lib_*` macro.",
        (r"if defined\(__CUDACC_RTC__\)", r"if defined\(__cpp_lib_.*"),
    ),
    Difference(
        "An `enum` with no stated type and no negative value is based on `int`, not `unsigned`",
        "Its size and its enumerators are the same. State the type where a cast or a bit-field depends on it. In a "
        "whole file, `underlying_type` of such an `enum` is an error.",
        (r"value \(__underlying_type\(Unscoped.*",),
    ),
    Difference(
        "There is no `LDBL_` macro, `FILE`, `rand`, `std::allocator` or `std::hash`",
        "A source that uses them does not compile.",
        (r"value LDBL_DIG|layout FILE \*|type rand\(\)", r"layout std::(allocator|allocator_traits|hash)<.*"),
    ),
    Difference(
        "Before CUDA 13.0 there is no `memcmp`, `memchr` or `memmove`",
        "A source that uses them does not compile.",
        (r"\w+ (std)?(::)?mem(chr|cmp|move)\(.*",),
        only_before=(13, 0),
    ),
    Difference(
        "Before CUDA 13.1 there is no `views::iota`, and no `strlen` or other string function",
        "A source that uses them does not compile.",
        (r"\w+ (std)?(::)?str\w+\(.*", r"value \*std::views::iota.*"),
        only_before=(13, 1),
    ),
    Difference(
        "Before CUDA 13.2, `reverse_iterator` is twice as large, and `signaling_NaN()` has other bits",
        "Do not share a `reverse_iterator` with the host, and do not compare the bits of a signalling NaN.",
        (
            r"type std::(c?rbegin|c?rend|make_reverse_iterator)\(.*|layout std::reverse_iterator<.*",
            r"value .*::signaling_NaN\(\)",
        ),
        only_before=(13, 2),
    ),
)

FLAGS = (
    Difference(
        "`-c`, `-dlink`, `-E`, `-optix-ir` and other flags that need nvcc's programs",
        "cudalink refuses them, and `cudalink compile --help` lists them.",
        (
            r"flag --(cuda|compile|device-[cw]|(device-|relocatable-|host-relocatable-)?link|lib|shared|run"
            r"|preprocess|generate-(nonsystem-)?dependencies|optix-ir|keep-device-functions|compile-as-tools-patch"
            r"|apply-controls|safety-compatibility|tile-(only|preview)|simt-only|tile(bc|cubin|fatbin)|dryrun"
            r"|clean-targets|list-gpu-.*)",
            r"line -Xcicc .*",
        ),
    ),
    Difference(
        "`-keep`, and host compiler flags other than `-D`, `-U`, `-I`, `-isystem` and `-include`",
        "They are ignored with a warning, so `-Xcompiler -funsigned-char` changes nothing.",
        (
            r"flag --(keep|save-temps)",
            r"line -Xcompiler .*(-Wp,|-funsigned-char).*",
        ),
    ),
    Difference(
        "Flags define different macros",
        "An ignored flag defines no macro, so add a `-D` if you need `__OPTIMIZE__` or `__CUDACC_EXTENDED_LAMBDA__`. "
        "NVRTC defines some extra macros, such as `__USE_FAST_MATH__`. `__CUDA_ARCH_LIST__` has only the "
        "architecture that is being compiled.",
        (r"line .* -DA=(__OPTIMIZE__|__CUDACC_\w+|CUDA_API_\w+|__USE_FAST_MATH__)",),
    ),
    Difference(
        "`-oout.cubin`, `-MFfile`, a bare `-rdc` or `-Werror`, `-fPIC` and `-x c++`",
        "cudalink takes them, and nvcc does not.",
        (
            r"spelling (-oother.cubin|-isystemone|-MFother.d|-MT7|-xcu|--arch sm_86|-rdc|-Werror)",
            r"line (-Werror=return-type|-fPIC|-Os|-x c\+\+)",
        ),
    ),
    Difference(
        "A macro or a path contains commas, as in `-DT=Pair<1,2>`, or backslashes",
        "cudalink keeps the value whole where nvcc would split it. A backslash escapes only a comma or a quote.",
        (r"line ('-DA=Pair<1,2>'|'-DF\(a,b\)=a\+b'|'-DA=f\(x,B=1\)'|'-DA=a\\b'|.* '?-(I|include )com\\?,ma.*)",),
    ),
    Difference(
        "A fatbin has different contents",
        "Every `-arch` counts, and each architecture gets one cubin. Only `compute_` adds PTX, and that PTX is never "
        "marked as relocatable. `-Xfatbin` is ignored.",
        (
            r"flag --(dlink-time-opt|lto)",
            r"line -fatbin (-arch=sm_80|-arch=compute_80 (-arch=compute_86|-rdc=true|-Xfatbin .*))",
            r"line -fatbin -gencode \S+sm_86 -gencode \S+sm_86",
        ),
    ),
    Difference(
        "In `-gencode`, `code=` names another architecture than `arch=`",
        "PTX and LTO-IR are marked with the architecture of `arch=`, and are built even if nvcc refuses the pair. A "
        "cubin keeps the suffix `f` even if only `code=` has it.",
        (r"line (-fatbin )?-gencode arch=compute_(100,code=sm_100f|80,code=lto_86 .*|90,code=compute_90a)",),
    ),
    Difference(
        "Headers in an `-isystem` folder",
        "They hide the toolkit's headers of the same name. `-diag-error` applies to them, and so does `-Werror` with "
        "a kind other than `all-warnings`. A header of yours below such a folder counts as a system header if it is "
        "reached only through `#include MACRO`.",
        (
            r"line (-include half.h|-Werror deprecated-declarations .*) -isystem vendor",
            r"line -Werror all-warnings app/computed.cu .*",
        ),
    ),
    Difference(
        "`-ptx` with an `sm_` architecture or with `-gencode`",
        "The PTX is also assembled, so a call of an undefined function, such as an OptiX function, is an error. Pass "
        "`-arch=compute_NN` instead.",
        (r"line -ptx .*undefined.cu",),
    ),
    Difference(
        "Dependency files",
        "The rule's target is the output, or every name that `-MT` gives. If both `-MD` and `-MMD` are given, the "
        "last counts. If a source has `#include MACRO`, `-MMD` also lists the `-isystem` headers.",
        (r"line (-MD|-MD -MT one -MT two|-MMD -MD .*|app/computed.cu .*)",),
    ),
    Difference(
        "`--enable-tile`",
        "It also makes C++20 the default dialect.",
        (r"flag --enable-tile",),
    ),
)


def table(differences=(*HEADERS, *FLAGS)):
    rows = (f"| {difference.what} | {difference.consequence} |\n" for difference in differences)
    return "| Difference | Consequence |\n|---|---|\n" + "".join(rows)
