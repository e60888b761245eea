"""Finding where a source tests a macro that nvcc defines and its own compile does not."""

import functools
import platform
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from cudalink.formats import cpp
from cudalink.sources import conditions, standard
from cudalink.sources.conditions import FALSE, MAYBE, TRUE

# No header defines these, because code behind them asks for GCC or for an operating system.
OF_THE_HOST = frozenset((
    "__NVCC__", "__GNUC__", "__GNUC_MINOR__", "__GNUG__", "__GLIBC__", "__linux__", "__linux", "__unix__",
    "__SIZEOF_INT128__", f"__{platform.machine()}__",
))  # fmt: skip
_ALWAYS_DEFINED = (b"__CUDACC__", b"__CUDACC_RTC__", b"__CUDA_ARCH__", b"__cplusplus")
_MAY_BE_BUILT_IN = rb"__(?:CUDA|NV|cpp|has|STDC|LP64|cdecl)|CUDA"
_DEFINITION = rb"#[ \t]*+define[ \t]++(\w++)"


class Test(NamedTuple):
    macro: str
    offset: int


@functools.cache
def macros_of_nvcc() -> frozenset[bytes]:
    return frozenset(name.encode() for name in OF_THE_HOST | standard.implicit_macros())


def may_test_one(text: bytes) -> bool:
    """This is quick. It may say yes in vain."""
    tests = b" ".join(re.findall(rb"#[ \t]*+(?:el)?if.*", cpp.spliced(text)))
    return any(word in macros_of_nvcc() for word in re.findall(rb"\w+", tests))


def macros_defined_in(texts: Collection[bytes]) -> frozenset[bytes]:
    """A definition counts wherever it stands, even in a branch that is not taken."""
    return frozenset(name for text in texts for name in re.findall(_DEFINITION, text))


def tests_in(text: bytes, defined: frozenset[bytes]) -> Iterator[Test]:
    """The tests that could go another way if nvcc's macros were there. `defined` are those that the compile has."""
    lacking = macros_of_nvcc() - defined

    def is_defined_here(name: bytes) -> int:
        if name in _ALWAYS_DEFINED:
            return TRUE
        if name in lacking:
            return FALSE
        return MAYBE if name in defined or re.match(_MAY_BE_BUILT_IN, name) else FALSE

    def is_defined_by_nvcc(name: bytes) -> int:
        return TRUE if name in lacking else is_defined_here(name)

    for condition in conditions.reachable(text, is_defined_here):
        names = [name for name in re.findall(rb"\w+", condition.text) if name in lacking]
        outcomes = {conditions.truth(condition.text, test) for test in (is_defined_here, is_defined_by_nvcc)}
        if names and outcomes not in ({TRUE}, {FALSE}):
            yield Test(names[0].decode(), condition.offset)
