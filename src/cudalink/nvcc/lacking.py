"""Finding where a source tests a macro that nvcc defines and its own compile does not."""

import functools
import re
from collections.abc import Collection, Iterator

from cudalink.formats import cpp
from cudalink.nvcc import conditions, host_macros, standard
from cudalink.nvcc.conditions import Truth, Use

# Each header of the host's C++ library defines some macros that start with this.
_OF_THE_LIBRARY = b"__cpp_lib_"
ALWAYS_DEFINED = (b"__CUDACC__", b"__CUDACC_RTC__", b"__CUDA_ARCH__", b"__cplusplus")
_MAY_BE_BUILT_IN = rb"__(?:CUDA|NV|cpp|has|STDC|LP64|cdecl)|CUDA"
_MAY_BE_BUILT_IN_TOO = r"__has_|__cpp_|__EXCEPTIONS|_WIN"
_IS_BIG_ENDIAN = rb"\b__BYTE_ORDER__\s*+==\s*+__ORDER_BIG_ENDIAN__\b"


@functools.cache
def macros_of_nvcc() -> frozenset[bytes]:
    """Return the macros that nvcc has before the first line of a source, and NVRTC does not."""
    names = {*host_macros.known_definitions(), *host_macros.versions(), *standard.implicit_macros()}
    return frozenset(name.encode() for name in names if not re.match(_MAY_BE_BUILT_IN_TOO, name))


def is_nvccs(name: bytes) -> bool:
    return name in macros_of_nvcc() or name.startswith(_OF_THE_LIBRARY)


def may_test_one(text: bytes) -> bool:
    """This is quick. It may say yes in vain."""
    lines = re.findall(rb"#[ \t]*+(?:if|elif|define).*", cpp.spliced(text))
    return any(map(is_nvccs, re.findall(rb"\w+", b" ".join(lines))))


def macros_defined_in(own: Collection[bytes], others: Collection[bytes]) -> frozenset[bytes]:
    """In the user's `own` texts, a definition counts if it may be reached. In the `others`, each one counts."""
    of_others = frozenset(macro.name for text in others for macro in cpp.definitions(text))
    anywhere = of_others | {macro.name for text in own for macro in cpp.definitions(text)}
    reached = (one for text in own for one in conditions.reachable(text, functools.partial(is_defined, anywhere)))
    return of_others | {macro.name for macro in cpp.definitions_among(reached)}


def is_defined(defined: frozenset[bytes], name: bytes) -> Truth:
    if name in ALWAYS_DEFINED:
        return Truth.TRUE
    if name in defined or (re.match(_MAY_BE_BUILT_IN, name) and not is_nvccs(name)):
        return Truth.MAYBE
    return Truth.FALSE


def uses_in(text: bytes, defined: frozenset[bytes]) -> Iterator[Use]:
    """The conditions that could go another way with nvcc's macros. `defined` are those that the compile has."""
    is_defined_here = functools.partial(is_defined, defined)

    def is_lacking(name: bytes) -> bool:
        return is_nvccs(name) and name not in defined

    def is_defined_by_nvcc(name: bytes) -> Truth:
        return Truth.TRUE if is_lacking(name) else is_defined_here(name)

    # A macro such as GCC_VERSION stands for the one that it is made from.
    made_from: dict[bytes, bytes] = {}

    def first_lacking_in(code: bytes) -> bytes | None:
        names = (made_from.get(name, name) for name in re.findall(rb"\w+", code))
        return next(filter(is_lacking, names), None)

    for definition in cpp.definitions(text):
        if origin := first_lacking_in(cpp.blanked(definition.rest)):
            made_from[definition.name] = origin

    for directive in conditions.reachable(text, is_defined_here):
        condition = conditions.condition_of(directive)
        if macro := first_lacking_in(condition):
            here = conditions.truth(condition, is_defined_here)
            under_nvcc = conditions.truth(re.sub(_IS_BIG_ENDIAN, b"0", condition), is_defined_by_nvcc)
            if here != under_nvcc or here == Truth.MAYBE:
                yield Use(macro.decode(), directive.start)
