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
        "`int64_t`, `intptr_t`, `intmax_t`, `time_t` and their kin are `long long`, not `long`",
        "The values are the same, and `min`, `max` and `clamp` take a mix. A braced list, other templates and `long *` "
        "do not, "
        'and a C++ name that mentions one does not link with nvcc\'s: use `extern "C"`.',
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
        "They overflow sooner, and a struct with one has another layout than the host's.",
        (r"layout (std::)?(atomic_)?u?int_fast(16|32)_t", r"(value|if) U?INT_FAST(16|32)_M.*"),
    ),
    Difference(
        "`pow(float, int)` without `std::` returns `float`",
        "It is worked out in double and rounded, so it overflows sooner. It warns: write `std::pow` or `powf`.",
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
        "A struct with one can have other offsets than the host's, and a pointer to one must be aligned so.",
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
        "Another branch is taken, with a [warning](#warnings). Test `__CUDACC_RTC__` too.",
        (r"if defined\(__(NVCC|GNUC|linux|x86_64|SIZEOF_INT128|GLIBCXX)__\).*",),
    ),
    Difference(
        "`__has_attribute` is undefined from CUDA 13.3, and `__has_cpp_attribute(no_unique_address)` is 0 below C++20",
        "An attribute behind such a test is left out. A test that names one of four which bear on a layout gives a "
        "[warning](#warnings). Others, and a bare `#ifdef __has_attribute`, give none.",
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
        "Do not copy one between host and device. A struct, a `pair` or an `array` can be copied.",
        (r"code .*std::tuple<int, int> both.*", r"code .*std::basic_string_view<char> view.*"),
    ),
    Difference(
        "`bitset` has narrower words, and `atomic` takes at least 4 bytes and has a lock above 8",
        "Their sizes differ from the host's, so do not share them with it.",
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
        "`clamp`, `lerp`, `midpoint`, `rotl` and `rotr` are written another way",
        "The instructions can differ, and the results do not.",
        (r"code std::(clamp|lerp|midpoint|rotl|rotr)\(.*",),
    ),
    Difference(
        "`__CUDACC_RTC__` is defined, and some `__cpp_lib_*` macros depend on the host's library",
        "Code that tests the first takes its branch for NVRTC. In a whole file, device code that depends on one of the "
        "others is an error.",
        (r"if defined\(__CUDACC_RTC__\)", r"if defined\(__cpp_lib_.*"),
    ),
    Difference(
        "An `enum` with no stated type and no negative value is based on `int`, not `unsigned`",
        "Its size and its enumerators are the same. State the type where a cast or a bit-field depends on it. "
        "In a whole file, `underlying_type` of one is an error.",
        (r"value \(__underlying_type\(Unscoped.*",),
    ),
    Difference(
        "There is no `LDBL_` macro, `FILE`, `rand`, `std::allocator` or `std::hash`",
        "A source that uses one does not compile.",
        (r"value LDBL_DIG|layout FILE \*|type rand\(\)", r"layout std::(allocator|allocator_traits|hash)<.*"),
    ),
    Difference(
        "Before CUDA 13.0 there is no `memcmp`, `memchr` or `memmove`",
        "A source that uses one does not compile.",
        (r"\w+ (std)?(::)?mem(chr|cmp|move)\(.*",),
        only_before=(13, 0),
    ),
    Difference(
        "Before CUDA 13.1 there is no `views::iota`, or `strlen` and its kin",
        "A source that uses one does not compile.",
        (r"\w+ (std)?(::)?str\w+\(.*", r"value \*std::views::iota.*"),
        only_before=(13, 1),
    ),
    Difference(
        "Before CUDA 13.2, `reverse_iterator` is twice as large, and `signaling_NaN()` has other bits",
        "Do not share the first with the host, or compare the bits of the second.",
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
        "They are refused by name, and `cudalink compile --help` lists them.",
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
        "Macros that flags define",
        "Ignored flags define none, such as `__OPTIMIZE__` and `__CUDACC_EXTENDED_LAMBDA__`: add a `-D`. NVRTC adds "
        "some, such as `__USE_FAST_MATH__`. `__CUDA_ARCH_LIST__` has only the architecture being compiled.",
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
        "Commas in one macro or path, as in `-DT=Pair<1,2>`, and backslashes",
        "The value stays whole where nvcc would break it, and a backslash escapes only a comma or a quote.",
        (r"line ('-DA=Pair<1,2>'|'-DF\(a,b\)=a\+b'|'-DA=f\(x,B=1\)'|'-DA=a\\b'|.* '?-(I|include )com\\?,ma.*)",),
    ),
    Difference(
        "What a fatbin holds",
        "Every `-arch` counts, each architecture has one cubin, only `compute_` adds PTX, PTX is never marked "
        "relocatable, and `-Xfatbin` is ignored.",
        (
            r"flag --(dlink-time-opt|lto)",
            r"line -fatbin (-arch=sm_80|-arch=compute_80 (-arch=compute_86|-rdc=true|-Xfatbin .*))",
            r"line -fatbin -gencode \S+sm_86 -gencode \S+sm_86",
        ),
    ),
    Difference(
        "A `code=` that is not its `arch=`",
        "PTX and LTO-IR are marked with the `arch=`, and are built even where nvcc refuses the pair. "
        "A cubin keeps an `f` that only its `code=` has.",
        (r"line (-fatbin )?-gencode arch=compute_(100,code=sm_100f|80,code=lto_86 .*|90,code=compute_90a)",),
    ),
    Difference(
        "Headers below `-isystem`",
        "They hide the toolkit's headers of the same name. `-diag-error`, and `-Werror` with a kind other than "
        "`all-warnings`, apply to them too. A header of yours below such a folder counts as one of them, if only "
        "an `#include MACRO` reaches it.",
        (
            r"line (-include half.h|-Werror deprecated-declarations .*) -isystem vendor",
            r"line -Werror all-warnings app/computed.cu .*",
        ),
    ),
    Difference(
        "`-ptx` with an `sm_` architecture or with `-gencode`",
        "The PTX is also assembled, so a call of an undefined function fails, as OptiX's do. Pass `-arch=compute_NN`.",
        (r"line -ptx .*undefined.cu",),
    ),
    Difference(
        "Dependency files",
        "The target is the output or every `-MT`. The last of `-MD` and `-MMD` counts, and an `#include MACRO` "
        "makes `-MMD` list `-isystem` headers.",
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
