"""Choose the headers that a whole file gets without an include.

nvcc includes much of the C and C++ libraries before every source, and host headers such as PyTorch's include more.
To include all of that would take seconds, so the headers are chosen by the identifiers that the kept code uses.

A header that nvcc always includes must never be missed, because the code might compile without it and compute
something else. The other headers are guesses that save time: if a guess is not made, the compile fails, and a fallback
includes the header.
"""

import functools
import re
from collections.abc import Iterable, Iterator, Set

from cudalink.formats import cpp
from cudalink.nvcc import standard

DEVICE_RUNTIME = "cuda_device_runtime_api.h"
_NAMES_IN_TOOLKIT_HEADERS = {
    "cuda_fp16.h": r"(?:make_|__|nv_|__nv_)?half2?(?:_raw)?|__(?:half2?2|[a-z\d]+(?:2|_as_)half|half_as_)\w*",
    "cuda_bf16.h": r"(?:__nv_|nv_|make_)bfloat162?(?:_raw)?|__(?:bfloat16|[a-z\d]+(?:2|_as_)bfloat16)\w*",
    DEVICE_RUNTIME: r"cuda[A-Z]\w+",
}
# These words can stand before a name that is only used. After any other word, the name is being declared.
_BEFORE_A_USE = rb"(?:const|volatile|return|else|case|new|sizeof|operator|static|inline|__\w+__)"
_LOOK_BEHIND_BYTES = 80


class Code:
    """The kept code of a whole file.

    `words` are its identifiers after macro expansion, and its pairs such as ``std::min``. `texts` are its files.
    """

    def __init__(self, words: Set[bytes], texts: Iterable[bytes]) -> None:
        self.text = b"\n".join(texts)
        directives = list(cpp.directives(self.text))
        self.includes = {one.operand.strip(b'<>"').decode("latin-1") for one in directives if one.name == b"include"}
        self.words = {word.decode("latin-1") for word in words}
        conditions = b" ".join(one.operand for one in directives if one.name.startswith((b"if", b"elif")))
        self.tested_words = set(re.findall(r"\w+", conditions.decode("latin-1")))

    @functools.cached_property
    def opens_std(self) -> bool:
        """Return whether the code has ``using namespace std``."""
        return "std" in self.words and re.search(rb"namespace\s++(?:::)?std\s*+;", self.text) is not None

    @functools.cached_property
    def names_in_std(self) -> set[str]:
        """Return the names that the code probably takes from the namespace std."""
        names = {word.removeprefix("std::") for word in self.words if word.startswith("std::")}
        if self.opens_std:
            # A plain word such as "size" is more likely the user's own variable.
            known = self.words & standard.homes_of_names_in_std().keys()
            names |= {name for name in known if "_" in name and not self.may_declare(name)}
        return names

    def may_declare(self, name: str) -> bool:
        """Return whether the code seems to have its own type, variable or macro of this name."""
        for found in re.finditer(rb"%s\b\s*+(==|.)?" % name.encode(), self.text):
            before = self.text[max(found.start() - _LOOK_BEHIND_BYTES, 0) : found.start()]
            if re.match(rb"\w", before[-1:]):
                continue
            line = before.rpartition(b"\n")[2].rstrip()
            if b"//" in line or line.lstrip().startswith((b"* ", b"/*")):
                continue
            if found[1] == b"=" or re.search(rb"\b(?:define|struct|class|union|enum|namespace|typename)$", line):
                return True
            follows_a_type = re.search(rb"[\w}]$", line) and not re.search(rb"\b%s$" % _BEFORE_A_USE, line)
            if follows_a_type and found[1] in (b";", b",", b")", b"(", b"[", b"{"):
                return True
        return False


def standard_headers_for(code: Code) -> list[str]:
    """Return the standard headers to include before the code."""
    headers = {*_headers_of_nvcc(code), *_homes_of_global_names(code), *_homes_in_std(code)}
    gnu_words = code.words & standard.macros_of(standard.GNU_SPELLINGS)
    if not all(map(code.may_declare, gnu_words)):
        headers.add(standard.GNU_SPELLINGS)
    return sorted(headers)


def toolkit_headers_for(code: Code) -> list[str]:
    """Return the toolkit's headers to include before the code, such as cuda_fp16.h for ``half``."""
    # A macro such as __CUDA_NO_HALF_OPERATORS__ must be defined before the header is read.
    if b"CUDA_NO_" in code.text:
        candidates = {DEVICE_RUNTIME} - code.includes
    else:
        candidates = _NAMES_IN_TOOLKIT_HEADERS.keys() - code.includes
    headers = []
    for header in sorted(candidates):
        names = filter(re.compile(_NAMES_IN_TOOLKIT_HEADERS[header]).fullmatch, code.words)
        if not all(map(code.may_declare, names)):
            headers.append(header)
    return headers


def toolkit_header_with(name: str) -> str | None:
    """Return the toolkit's header that declares the name, if it is among those that need no include."""
    return next((header for header, names in _NAMES_IN_TOOLKIT_HEADERS.items() if re.fullmatch(names, name)), None)


def _headers_of_nvcc(code: Code) -> Iterator[str]:
    """Yield the headers that nvcc always includes, if the code could compile without them and mean something else."""
    for header in standard.WITH_IMPLICIT_MACROS:
        if not standard.macros_of(header).isdisjoint(code.words | code.tested_words):
            yield header
    # Without <cmath>, a call such as fmax(x, 0) works in float. A function such as fmaxf has no overloads to miss.
    maths = standard.names_in_std("cmath")
    if any(not (name.endswith("f") and name[:-1] in maths and name != "modf") for name in maths & code.words):
        yield "cmath"


def _homes_of_global_names(code: Code) -> Iterator[str]:
    homes = standard.homes_of_global_names()
    return (homes[name] for name in code.words & homes.keys() if not code.may_declare(name))


def _homes_in_std(code: Code) -> Iterator[str]:
    """Yield a header for each name in std that none of the code's own includes declares.

    One header of the host's C++ library includes others, so a source can use ``std::array`` without <array>.
    """
    included = code.includes & standard.forwarded_headers()
    # Another header may only declare a class such as std::tuple, and not define it.
    yield from code.names_in_std & standard.forwarded_headers() - included
    for name in code.names_in_std.difference(*map(standard.names_in_std, included)):
        if home := standard.home_in_std(name):
            yield home
