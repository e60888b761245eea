"""Choose the headers, macros and options that a whole file gets without asking for them.

nvcc includes much of the C and C++ libraries before every source, and host headers such as PyTorch's include more.
To include all of that would take seconds, so the headers are chosen by the identifiers that the kept code uses.
`for_whole_file` in fallbacks.py puts that code into a `KeptCode`, and applies the answers of the functions here.

A header that nvcc always includes must never be missed, because the code might compile without it and compute
something else. The other choices are guesses that save time: if a guess is wrong, the compile fails, and a fallback
corrects it. So nothing here parses C++. Looking at the words around a name is enough.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import NamedTuple

from cudalink.cpp import lexer
from cudalink.nvcc import standard

# These words can stand before a name that is only used. After any other word, the name is being declared.
_BEFORE_A_USE = rb"(?:const|volatile|return|else|case|new|sizeof|operator|static|inline|__\w+__)"
_STARTS_A_TYPE_OR_MACRO = rb"\b(?:define|struct|class|union|enum|namespace|typename)$"
_LOOK_BEHIND_BYTES = 80

# The names that each of these headers declares. A whole file may use them without an include.
_NAMES_IN_TOOLKIT_HEADERS = {
    "cuda_fp16.h": r"(?:make_|__|nv_|__nv_)?half2?(?:_raw)?|__(?:half2?2|[a-z\d]+(?:2|_as_)half|half_as_)\w*",
    "cuda_bf16.h": r"(?:__nv_|nv_|make_)bfloat162?(?:_raw)?|__(?:bfloat16|[a-z\d]+(?:2|_as_)bfloat16)\w*",
}
# A name of CUDA's runtime, such as cudaGridDependencySynchronize.
RUNTIME_NAME = r"cuda[A-Z]\w+"
# The headers that include libcu++.
_INCLUDES_LIBCUDACXX = (
    r"(?:cudalink/)?(?:cuda|cub|thrust|cutlass|cute)/|cooperative_groups|curand|cuda_(?:tile|pipeline|awbarrier)\.h"
    r"|cudalink/torch/(?:complex|philox_unpack)"
)
# These words show a use of libcu++ itself, or of the groups that may synchronise through its atomics.
_GROUPS_THAT_NEED_LIBCUDACXX = (
    r"^cuda$|grid_group|this_(?:multi_)?grid|tiled?_(?:partition|memory)|block_tile|coalesced|cluster|_CG_"
)
# The macros with which a source configures libcu++.
_CONFIGURES_LIBCUDACXX = r"CCCL_(?:DISABLE|ENABLE|IGNORE)_|_?LIBCUDACXX_"
_HAS_ASYNC_COPIES = r"cuda_pipeline|cuda_awbarrier|cooperative_groups/memcpy_async"
# These headers of the toolkit declare functions with no __device__, which NVRTC refuses by default.
_WITH_UNMARKED_FUNCTIONS = r"cuda\.h|cudaTypedefs\.h|thrust/iterator/"
# After "using namespace cub;" or an alias for it, the words no longer show which parts of CUB the code uses.
_OPENS_OR_RENAMES_CUB = rb"namespace\s++(?:\w++\s*+=\s*+)?(?:::)?cub\s*+[;{]"
_CLASSES_OF_STD = ("array", "pair", "integral_constant", "bool_constant", "true_type", "false_type")
# What can come right before a kernel's name. The last choice is a macro, which may stand for "__global__ void".
_ENDS_HEAD_OF_KERNEL = rb"(?:\bvoid|__global__|__launch_bounds__\s*\([^;{]*\)|^[A-Z_]{3,})$"
_INT128 = ("__int128", "__int128_t", "__uint128_t")
# NVRTC declares these functions with other result types than nvcc does, and no declaration can replace them. So the
# standard headers define each name as a macro for a function of their own, where that is safe.
_RENAMED_FUNCTIONS = ("pow", "isfinite", "isinf", "isnan", "signbit")


class KeptCode:
    """The code that remains of a whole file after its host code is skipped.

    Attributes:
        words: The code's identifiers after macro expansion, and its qualified pairs such as ``std::min``.
        text: The text of all its files, before macro expansion.
        includes: The names of the headers that it includes, directly or through the option `pre_include`.
    """

    def __init__(self, words: Set[str], texts: Iterable[bytes], pre_includes: Iterable[str]) -> None:
        self.words = set(words)
        self.text = b"\n".join(texts)
        self._directives = list(lexer.directives(self.text))
        operands = (directive.operand for directive in self._directives if directive.name == b"include")
        self.includes = {*pre_includes, *(operand.strip(b'<>"').decode("latin-1") for operand in operands)}

    @functools.cached_property
    def tested_words(self) -> set[str]:
        """Return the identifiers in the conditions of ``#if``, ``#ifdef``, ``#elif`` and the like."""
        conditions = b" ".join(
            directive.operand for directive in self._directives if directive.name.startswith((b"if", b"elif"))
        )
        return set(re.findall(r"\w+", conditions.decode("latin-1")))

    @functools.cached_property
    def names_in_std(self) -> set[str]:
        """Return the names that the code probably takes from the namespace std."""
        names = {word.removeprefix("std::") for word in self.words if word.startswith("std::")}
        if has_using_namespace_std(self.text):
            # A plain word such as "size" is more likely the user's own variable.
            known = self.words & standard.homes_of_names_in_std().keys()
            names |= {name for name in known if "_" in name and not self.may_declare(name)}
        # A header that was written for NVRTC may have its own std::is_same.
        if re.search(rb"namespace\s++std\s*+\{", self.text):
            names = {name for name in names if not self.has_occurrence(name, _Occurrence.is_type_or_macro)}
        return names

    def includes_header_like(self, pattern: str) -> bool:
        """Return whether the code includes a header whose name starts with a match of the pattern."""
        return any(re.match(pattern, header) for header in self.includes)

    def definitions_like(self, pattern: str) -> Iterator[str]:
        """Yield ``NAME=value`` for each macro of the code whose name starts with a match of the pattern."""
        for name, rest in lexer.definitions_among(self._directives):
            if re.match(pattern, name.decode("latin-1")) and not rest.startswith(b"("):
                yield (name + b"=" + rest.strip()).decode(errors="replace")

    def may_declare(self, name: str) -> bool:
        """Return whether the code seems to have its own type, variable, function or macro of this name."""
        return self.has_occurrence(name, _Occurrence.is_declaration)

    def has_occurrence(self, name: str, fits: Callable[[_Occurrence], bool]) -> bool:
        """Return whether the identifier occurs, outside comments and strings, in a place for which `fits` is true."""
        # Removing the comments is slow, and is seldom needed.
        return any(map(fits, _occurrences(self.text, name))) and any(map(fits, _occurrences(self._bare_text, name)))

    @functools.cached_property
    def _bare_text(self) -> bytes:
        """Return the text without its comments and literals, and with one space for each run of spaces."""
        return re.sub(rb" {2,}", b" ", lexer.without_text(self.text))


def standard_headers_for(code: KeptCode) -> list[str]:
    """Return the standard headers to include before the code."""
    headers = {
        *_headers_that_nvcc_always_includes(code),
        *_headers_for_global_names(code),
        *_headers_for_names_in_std(code),
    }
    gnu_spellings = code.words & standard.macros_of(standard.GNU_SPELLINGS)
    if not all(map(code.may_declare, gnu_spellings)):
        headers.add(standard.GNU_SPELLINGS)
    if any(map(re.compile(RUNTIME_NAME).fullmatch, code.words)):
        headers.add(standard.DEVICE_RUNTIME)
    if code.includes_header_like(_HAS_ASYNC_COPIES):
        headers.add(standard.ASYNC_COPIES)
    # CUTLASS cannot be read after libcu++ has defined FP_NAN, and <cmath> keeps libcu++ from doing so.
    if code.includes_header_like("cutlass/|cute/"):
        headers.add("cmath")
    return sorted(headers)


def toolkit_headers_for(code: KeptCode) -> list[str]:
    """Return the toolkit's headers to include before the code, such as cuda_fp16.h for ``half``."""
    # The code may define a macro such as __CUDA_NO_HALF_OPERATORS__, which has to come before the header.
    if b"CUDA_NO_" in code.text:
        return []
    headers = []
    for header in sorted(_NAMES_IN_TOOLKIT_HEADERS.keys() - code.includes):
        names = filter(re.compile(_NAMES_IN_TOOLKIT_HEADERS[header]).fullmatch, code.words)
        if not all(map(code.may_declare, names)):
            headers.append(header)
    return headers


def macros_for(code: KeptCode, headers: Sequence[str], *, is_relocatable: bool) -> Iterator[str]:
    """Yield the macros that configure the standard headers. `headers` are those that come before the code."""
    # The linker sees the names of classes, so all the parts of a link must have the same std::pair.
    shares_classes = is_relocatable and _may_use_classes_of_std(code)
    if not shares_classes and not _needs_libcudacxx(code, headers):
        yield standard.LIGHT
    else:
        # libcu++ reads its configuration only once, and that is now before the first line of the file.
        yield from code.definitions_like(_CONFIGURES_LIBCUDACXX)
    if _needs_only_thread_blocks(code):
        # This is NVIDIA's own switch. It leaves out libcu++'s atomics, which take a second to compile.
        yield "_CG_LIMIT_INCLUDED_DEPENDENCIES"
    if "cub" in code.words and re.search(_OPENS_OR_RENAMES_CUB, code.text):
        yield "__CUDALINK_ALL_OF_CUB"
    for name in filter(code.words.__contains__, _RENAMED_FUNCTIONS):
        # If relocatable code has its own function of this name, the linker must still find it by that name.
        is_exported = is_relocatable and code.may_declare(name)
        # The compiler of tile code recognises its own functions by their names.
        is_built_in = code.includes_header_like("cuda_tile")
        if not is_exported and not is_built_in and not code.has_occurrence(name, _must_keep_its_name):
            yield f"__CUDALINK_RENAME_{name}"
        elif name == "pow":
            yield "__CUDALINK_REFUSE_POW_OF_INT"


def options_for(code: KeptCode) -> Iterator[str]:
    """Yield the options that the code cannot compile without."""
    if not code.words.isdisjoint(_INT128):
        yield "device_int128"
    has_unmarked_functions = code.includes_header_like(_WITH_UNMARKED_FUNCTIONS) or uses_thrust_complex(code)
    # Without its own option, a tile kernel looks like a plain function, which this option would turn into dead code.
    if has_unmarked_functions and "__tile_global__" not in code.words:
        yield "device_as_default_execution_space"


def toolkit_header_declaring(name: str) -> str | None:
    """Return cuda_fp16.h or cuda_bf16.h if that header declares the name, such as ``half``, and otherwise None."""
    for header, names in _NAMES_IN_TOOLKIT_HEADERS.items():
        if re.fullmatch(names, name):
            return header
    return None


def uses_thrust_complex(code: KeptCode) -> bool:
    """Return whether the code includes Thrust's complex numbers, directly or through PyTorch's."""
    return code.includes_header_like(r"cudalink/(?:thrust|torch)/complex")


def has_using_namespace_std(text: bytes) -> bool:
    """Return whether the text has ``using namespace std``."""
    return re.search(rb"namespace\s++(?:::)?std\s*+;", text) is not None


def _needs_only_thread_blocks(code: KeptCode) -> bool:
    """Return whether the code uses cooperative groups only for whole blocks, and no other library with libcu++."""
    libraries = set(filter(re.compile(_INCLUDES_LIBCUDACXX).match, code.includes))
    return libraries == {"cooperative_groups.h"} and not any(
        map(re.compile(_GROUPS_THAT_NEED_LIBCUDACXX).search, code.words)
    )


def _may_use_classes_of_std(code: KeptCode) -> bool:
    """Return whether the code names a class that the light headers and libcu++ both have, under different names."""
    return "std" in code.words and not code.words.isdisjoint(_CLASSES_OF_STD)


def _must_keep_its_name(occurrence: _Occurrence) -> bool:
    """Return whether a macro of this name could change the name of a kernel or a variable, or the branch of an #if."""
    is_kernel = re.search(_ENDS_HEAD_OF_KERNEL, occurrence.before)
    is_variable = re.search(rb"__(?:device|constant|managed)__", occurrence.before) and occurrence.after in b"=;[{"
    is_tested = re.match(rb"#\s*+(?:if|elif|undef)", occurrence.before)
    may_be_argument_of_macro = occurrence.before[-1:] in (b"(", b",") and occurrence.after in (b",", b")")
    return bool(occurrence.is_type_or_macro() or is_kernel or is_variable or is_tested or may_be_argument_of_macro)


def _needs_libcudacxx(code: KeptCode, headers: Sequence[str]) -> bool:
    """Return whether the light headers seem not to be enough for the code."""
    if code.includes_header_like(_INCLUDES_LIBCUDACXX):
        return True
    if {*code.includes, *headers} & standard.forwarded_headers() - standard.WITHOUT_LIBCUDACXX:
        return True
    if code.names_in_std and not code.words.isdisjoint((*_INT128, "signaling_NaN")):
        return True
    string_functions = code.words & standard.names_in_std("cstring")
    return any(map(standard.is_only_in_libcudacxx, code.names_in_std | string_functions))


def _headers_that_nvcc_always_includes(code: KeptCode) -> Iterator[str]:
    """Yield the headers that nvcc always includes, if the code could compile without them and mean something else."""
    for header in standard.WITH_IMPLICIT_MACROS:
        if not standard.macros_of(header).isdisjoint(code.words | code.tested_words):
            yield header
    # Without <cmath>, a call such as fmax(x, 0) works in float. A function such as fmaxf has no overloads to miss.
    maths = standard.names_in_std("cmath")
    if any(not (name.endswith("f") and name[:-1] in maths) for name in maths & code.words):
        yield "cmath"


def _headers_for_global_names(code: KeptCode) -> Iterator[str]:
    """Yield a header for each name of the C library that the code uses and does not declare itself."""
    homes = standard.homes_of_global_names()
    return (homes[name] for name in code.words & homes.keys() if not code.may_declare(name))


def _headers_for_names_in_std(code: KeptCode) -> Iterator[str]:
    """Yield a header for each name in std that none of the code's own includes declares.

    One header of the host's C++ library includes others, so a source can use ``std::array`` without <array>.
    """
    included = code.includes & standard.forwarded_headers()
    # Another header may only declare a class such as std::tuple, and not define it.
    yield from code.names_in_std & standard.forwarded_headers() - included
    for name in code.names_in_std.difference(*map(standard.names_in_std, included)):
        if home := standard.home_in_std(name):
            yield home


class _Occurrence(NamedTuple):
    """The text around an occurrence of an identifier, from which to guess whether the identifier is declared there.

    Attributes:
        before: The last line of code before the identifier, such as ``static float``.
        after: The character, or the ``==``, that follows the identifier.
    """

    before: bytes
    after: bytes

    def is_type_or_macro(self) -> bool:
        """Return whether a type, a namespace or a macro is declared here. A specialisation declares nothing new."""
        return self.after != b"<" and re.search(_STARTS_A_TYPE_OR_MACRO, self.before) is not None

    def is_declaration(self) -> bool:
        """Return whether anything seems to be declared here."""
        follows_a_type = re.search(rb"[\w}]$", self.before) and not re.search(rb"\b%s$" % _BEFORE_A_USE, self.before)
        ends_a_declarator = self.after in (b";", b",", b")", b"(", b"[", b"{")
        return self.is_type_or_macro() or self.after == b"=" or bool(follows_a_type and ends_a_declarator)


def _occurrences(text: bytes, name: str) -> Iterator[_Occurrence]:
    """Yield each place where the text has this identifier."""
    for found in re.finditer(rb"%s\b\s*+(==|.?)" % name.encode("latin-1"), text):
        before = text[max(found.start() - _LOOK_BEHIND_BYTES, 0) : found.start()]
        if not re.match(rb"\w", before[-1:]):
            yield _Occurrence(before.rstrip().rpartition(b"\n")[2].lstrip(), found[1])
