"""Lines for the log, about text that NVRTC takes and that means something else to nvcc.

They are remarks, because `warnings_as_errors` would otherwise refuse what nvcc takes. A cached result keeps them.
"""

import enum
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from cudalink.arch import Release
from cudalink.backends import diagnostics, nvrtc
from cudalink.backends.base import Job, Result
from cudalink.backends.compile_errors import SourceLines
from cudalink.cpp import lexer
from cudalink.files import read_or_empty
from cudalink.nvcc import STANDARD_FOLDER, UNLIKE_NVCC, host_compiler, is_standard_header, standard
from cudalink.options.table import Effect

# What can be told of a text's ``#if`` directives when only some macros are known.


class Truth(enum.IntEnum):
    """In this order, "or" is the greater of two truths, and "and" is the lesser."""

    FALSE = 0
    MAYBE = 1
    TRUE = 2

    @property
    def negated(self) -> "Truth":
        return Truth(Truth.TRUE - self)


IsDefined = Callable[[bytes], Truth]

_SYMBOLS = (b"0", b"@", b"1")
_DEFINED = rb"\bdefined\b\s*+(?:\(\s*+(\w++)\s*+\)|(\w++))"
_CONDITION_OF = {
    b"if": b"%s",
    b"ifdef": b"defined %s",
    b"ifndef": b"!defined %s",
    b"elif": b"%s",
    b"elifdef": b"defined %s",
    b"elifndef": b"!defined %s",
}


class Use(NamedTuple):
    """A macro or an attribute, and the `offset` of a directive that depends on it."""

    name: str
    offset: int


class _Chain(NamedTuple):
    """From an ``#if`` to its ``#endif``: whether the present branch is taken, and whether a later one can be."""

    is_taken: Truth
    is_open: Truth


def reachable(text: bytes, is_defined: IsDefined) -> Iterator[lexer.Directive]:
    """Yield the directives of the text that the preprocessor may have to carry out or to work out."""
    return reachable_among(lexer.directives(text), lambda directive: truth(condition_of(directive) or b"1", is_defined))


def reachable_among(
    directives: Iterable[lexer.Directive], truth_of: Callable[[lexer.Directive], Truth]
) -> Iterator[lexer.Directive]:
    """Yield the directives that the preprocessor may reach. `truth_of` says whether a branch's condition holds."""
    chains = [_Chain(Truth.TRUE, Truth.FALSE)]
    for directive in directives:
        is_later_branch = directive.name.startswith(b"el") and len(chains) > 1
        is_reached = chains.pop().is_open if is_later_branch else chains[-1].is_taken
        if is_reached:
            yield directive
        if is_later_branch or directive.name.startswith(b"if"):
            holds = truth_of(directive)
            chains.append(_Chain(min(is_reached, holds), min(is_reached, holds.negated)))
        elif directive.name == b"endif" and len(chains) > 1:
            chains.pop()


def condition_of(directive: lexer.Directive) -> bytes:
    """What an ``#if`` in the directive's place would have. It is empty if the directive tests nothing."""
    if directive.name not in _CONDITION_OF:
        return b""
    return _CONDITION_OF[directive.name] % directive.operand


def truth(condition: bytes, is_defined: IsDefined) -> Truth:
    """Only ``defined``, ``!``, ``&&`` and ``||`` are worked out. Any arithmetic is MAYBE."""
    condition = re.sub(_DEFINED, lambda test: _SYMBOLS[is_defined(test[1] or test[2])], condition)
    groups: list[list[bytes]] = [[]]
    for piece in re.split(rb"([()])", condition):
        if piece == b"(":
            groups.append([])
        elif piece == b")" and len(groups) > 1:
            inner = _truth_of_group(groups.pop(), is_defined)
            groups[-1].append(_SYMBOLS[inner])
        else:
            groups[-1].append(piece)
    return _truth_of_group(groups[0], is_defined)


def _truth_of_group(pieces: list[bytes], is_defined: IsDefined) -> Truth:
    text = b" ".join(pieces)
    if b"?" in text:
        return Truth.MAYBE
    return max(min(_truth_of_term(term, is_defined) for term in choice.split(b"&&")) for choice in text.split(b"||"))


def _truth_of_term(term: bytes, is_defined: IsDefined) -> Truth:
    operand = term.lstrip(b"! \t").rstrip()
    if operand in _SYMBOLS:
        holds = Truth(_SYMBOLS.index(operand))
    elif re.fullmatch(rb"(?!true$)[A-Za-z_]\w*", operand):
        # A macro that is defined may still be 0.
        holds = min(is_defined(operand), Truth.MAYBE)
    else:
        return Truth.MAYBE
    return holds.negated if term.count(b"!") % 2 else holds


# Finding where a source asks for an attribute that changes a layout, and NVRTC says no where nvcc says yes.

_GNU_OPERATOR = b"__has_attribute"
_STANDARD_OPERATOR = b"__has_cpp_attribute"
_FIRST_WITHOUT_GNU_OPERATOR = (13, 3)
_ATTRIBUTE = rb"(?:__)?(?P<attribute>packed|aligned|vector_size|no_unique_address)(?:__)?"
_SCOPE = rb"(?P<scope>(?:__)?gnu(?:__)?\s*+::\s*+)?"
_TEST = rb"\b(?P<macro>\w++)\s*+\(\s*+%s%s\s*+[,)]" % (_SCOPE, _ATTRIBUTE)


class Compiler(NamedTuple):
    """What NVRTC's answers depend on."""

    release: Release
    has_cpp20: bool

    def answers_as_nvcc(self, operator: bytes, attribute: bytes, *, is_scoped: bool) -> bool:
        if attribute == b"no_unique_address":
            # It is not in GNU's scope, so both say no there.
            return is_scoped or (operator == _STANDARD_OPERATOR and self.has_cpp20)
        if is_scoped or attribute == b"vector_size":
            return False
        return operator == _STANDARD_OPERATOR or self.release < _FIRST_WITHOUT_GNU_OPERATOR


def may_test_an_attribute(text: bytes) -> bool:
    """This is quick. It may say yes in vain."""
    if not re.search(rb"\b%s\b" % _ATTRIBUTE, lexer.spliced(text)):
        return False
    return any(re.search(_TEST, directive.operand) for directive in lexer.directives(text))


def operators_by_macro(texts: Iterable[bytes], is_defined: IsDefined) -> dict[bytes, set[bytes]]:
    """Portable code asks through macros of its own, such as HAS_ATTRIBUTE(name), which may call one another."""
    callers = defaultdict(list)
    for text in texts:
        for definition in lexer.definitions_among(reachable(text, is_defined)):
            for word in re.findall(rb"\w+", definition.rest):
                callers[word].append(definition.name)
    operators: dict[bytes, set[bytes]] = {}
    for operator in (_GNU_OPERATOR, _STANDARD_OPERATOR):
        waiting = [operator]
        while waiting:
            macro = waiting.pop()
            if operator not in operators.setdefault(macro, set()):
                operators[macro].add(operator)
                waiting += callers[macro]
    return operators


def denials_in(
    text: bytes, operators: dict[bytes, set[bytes]], is_defined: IsDefined, compiler: Compiler
) -> Iterator[Use]:
    """A directive may ask for one attribute in several ways, and then one good answer is enough."""
    for directive in reachable(text, is_defined):
        answers = defaultdict(list)
        for test in re.finditer(_TEST, _question_of(directive, is_defined)):
            for operator in operators.get(test["macro"], ()):
                is_good = compiler.answers_as_nvcc(operator, test["attribute"], is_scoped=bool(test["scope"]))
                answers[test["attribute"]].append(is_good)
        yield from (Use(name.decode(), directive.start) for name, are_good in answers.items() if not any(are_good))


def _question_of(directive: lexer.Directive, is_defined: IsDefined) -> bytes:
    """A definition can keep an answer for later. A condition counts if it can go either way."""
    if directive.name == b"define":
        return directive.operand
    condition = condition_of(directive)
    return condition if truth(condition, is_defined) == Truth.MAYBE else b""


# Finding where a source tests a macro that nvcc defines and its own compile does not.

# Each header of the host's C++ library defines some macros that start with this.
_OF_THE_LIBRARY = b"__cpp_lib_"
ALWAYS_DEFINED = (b"__CUDACC__", b"__CUDACC_RTC__", b"__CUDA_ARCH__", b"__cplusplus")
_MAY_BE_BUILT_IN = rb"__(?:CUDA|NV|cpp|has|STDC|LP64|cdecl)|CUDA"
_MAY_BE_BUILT_IN_TOO = r"__has_|__cpp_|__EXCEPTIONS|_WIN"
_IS_BIG_ENDIAN = rb"\b__BYTE_ORDER__\s*+==\s*+__ORDER_BIG_ENDIAN__\b"


@functools.cache
def macros_of_nvcc() -> frozenset[bytes]:
    """Return the macros that nvcc has before the first line of a source, and NVRTC does not."""
    names = {*host_compiler.known_definitions(), *host_compiler.versions(), *standard.implicit_macros()}
    return frozenset(name.encode() for name in names if not re.match(_MAY_BE_BUILT_IN_TOO, name))


def is_nvccs(name: bytes) -> bool:
    return name in macros_of_nvcc() or name.startswith(_OF_THE_LIBRARY)


def may_test_a_lacking_macro(text: bytes) -> bool:
    """This is quick. It may say yes in vain."""
    lines = re.findall(rb"#[ \t]*+(?:if|elif|define).*", lexer.spliced(text))
    return any(map(is_nvccs, re.findall(rb"\w+", b" ".join(lines))))


def macros_defined_in(own: Collection[bytes], others: Collection[bytes]) -> frozenset[bytes]:
    """In the user's `own` texts, a definition counts if it may be reached. In the `others`, each one counts."""
    of_others = frozenset(macro.name for text in others for macro in lexer.definitions(text))
    anywhere = of_others | {macro.name for text in own for macro in lexer.definitions(text)}
    reached = (one for text in own for one in reachable(text, functools.partial(is_macro_defined, anywhere)))
    return of_others | {macro.name for macro in lexer.definitions_among(reached)}


def is_macro_defined(defined: frozenset[bytes], name: bytes) -> Truth:
    if name in ALWAYS_DEFINED:
        return Truth.TRUE
    if name in defined or (re.match(_MAY_BE_BUILT_IN, name) and not is_nvccs(name)):
        return Truth.MAYBE
    return Truth.FALSE


def uses_in(text: bytes, defined: frozenset[bytes]) -> Iterator[Use]:
    """The conditions that could go another way with nvcc's macros. `defined` are those that the compile has."""
    is_defined_here = functools.partial(is_macro_defined, defined)

    def is_lacking(name: bytes) -> bool:
        return is_nvccs(name) and name not in defined

    def is_defined_by_nvcc(name: bytes) -> Truth:
        return Truth.TRUE if is_lacking(name) else is_defined_here(name)

    # A macro such as GCC_VERSION stands for the one that it is made from.
    made_from: dict[bytes, bytes] = {}

    def first_lacking_in(code: bytes) -> bytes | None:
        names = (made_from.get(name, name) for name in re.findall(rb"\w+", code))
        return next(filter(is_lacking, names), None)

    for definition in lexer.definitions(text):
        if origin := first_lacking_in(lexer.blanked(definition.rest)):
            made_from[definition.name] = origin

    for directive in reachable(text, is_defined_here):
        condition = condition_of(directive)
        if macro := first_lacking_in(condition):
            here = truth(condition, is_defined_here)
            under_nvcc = truth(re.sub(_IS_BIG_ENDIAN, b"0", condition), is_defined_by_nvcc)
            if here != under_nvcc or here == Truth.MAYBE:
                yield Use(macro.decode(), directive.start)


# Lines for the log, about text that NVRTC takes and that means something else to nvcc.

_POW_WITH_AN_INT = r'(?m)warning(?: #1444-D)?: function "pow\(float, int\)".*\n(?:(?: .*|%s.*)\n)*\n?'
_NVIDIAS_COPYRIGHT = rb"Copyright.*NVIDIA"
_NOTICE_BYTES = 1000
# A source that is compiled for a debugger starts with this line.
_LINE_DIRECTIVE = b'#line 1 "'


class _Ignored(NamedTuple):
    """`message` matches NVRTC's warning, and `word` is in the line that it is about, or in a macro there."""

    message: str
    word: bytes
    remark: str


_INSTEAD_OF = {
    "no_unique_address": "Compile as C++20.",
    "vector_size": "Use a type such as float4.",
    "packed": "Write __attribute__((packed)) before the type's name.",
    "aligned": "Write alignas before the type's name.",
}
_IN_THE_WRONG_PLACE = r"attribute .*does not apply"
_IGNORED = (
    _Ignored(
        "unknown attribute .*no_unique_address", b"",
        f"NVRTC ignores [[no_unique_address]], so the layout differs. {_INSTEAD_OF['no_unique_address']}",
    ),
    _Ignored(
        "unknown attribute .*vector_size", b"",
        f"NVRTC ignores vector_size, so the type has one element. {_INSTEAD_OF['vector_size']}",
    ),
    _Ignored(
        f"unknown attribute .*packed|{_IN_THE_WRONG_PLACE}", b"packed",
        f"NVRTC ignores this packed, so the layout differs. {_INSTEAD_OF['packed']}",
    ),
    _Ignored(
        f"unknown attribute .*aligned|{_IN_THE_WRONG_PLACE}", b"align",
        f"NVRTC ignores this aligned, so the layout differs. {_INSTEAD_OF['aligned']}",
    ),
    _Ignored(
        "unrecognized #pragma", b"pop_macro",
        "NVRTC ignores pop_macro, so the macro keeps its later definition. Use #undef and #define. "
        "If the pragma is in a header of libcu++, define your macro, such as min, after the includes.",
    ),
)  # fmt: skip


def about_pow(log: str) -> str:
    """pow.h marks this function as deprecated, which is the one way to learn where it is called."""
    remark = f"{UNLIKE_NVCC}pow(float, int) returns a float. Write std::pow for a double, or powf for speed.\n"
    return re.sub(_POW_WITH_AN_INT % re.escape(STANDARD_FOLDER), remark, log)


def added_to(result: Result, job: Job) -> Result:
    if job.settings.is_on("disable_warnings"):
        return result
    remarks = list(_about_what_is_ignored(result.log, job))
    paths = result.manifest.files if result.manifest else [include.path for include in result.listing]
    # Without a list of all the headers, nobody knows which macros there are.
    is_listed = (paths or result.listing) and not job.settings.having(Effect.NAMES_PCH)
    if is_listed or not job.reads_headers:
        remarks += about_conditions(job, paths)
    return result._replace(log=result.log + "".join(remarks))


def _about_what_is_ignored(log: str, job: Job) -> Iterator[str]:
    """A line for each thing that NVRTC has warned of, and gone on without."""
    found = diagnostics.parse(log, job.name)
    lines = SourceLines(job, log)
    for ignored in _IGNORED:
        suspects = [warning for warning in found if re.match(ignored.message, warning.message)]
        for warning in suspects:
            if ignored.word in b" ".join(lines.code_at(warning)):
                yield f"{warning.file}({warning.line}): {UNLIKE_NVCC}{ignored.remark}\n"


def about_conditions(job: Job, paths: Iterable[str]) -> Iterator[str]:
    """A line for each file's first test of each macro or attribute that only nvcc has.

    `paths` are the headers that the compile read.
    """
    on_disk = sorted(set(paths) - {source.name for source in job.sources})
    own = {source.name: source.data for source in job.sources} | _own_headers(on_disk, job)
    testing_macros = {name: text for name, text in own.items() if may_test_a_lacking_macro(text)}
    testing_attributes = {name: text for name, text in own.items() if may_test_an_attribute(text)}
    suspects = testing_macros | testing_attributes
    if not suspects:
        return
    texts = {path: read_or_empty(path) for path in on_disk} | nvrtc.texts_of(job)
    others = [text for name, text in texts.items() if name not in suspects]
    defined = macros_defined_in(suspects.values(), others)
    yield from _about_macros(testing_macros, defined)
    if testing_attributes:
        yield from _about_attributes(testing_attributes, texts.values(), defined, job)


def _about_macros(suspects: dict[str, bytes], defined: frozenset[bytes]) -> Iterator[str]:
    for name, text in suspects.items():
        yield from _first_of_each(name, text, uses_in(text, defined), _about_macro)


def _about_attributes(
    suspects: dict[str, bytes], texts: Iterable[bytes], defined: frozenset[bytes], job: Job
) -> Iterator[str]:
    is_defined = functools.partial(is_macro_defined, defined)
    operators = operators_by_macro(texts, is_defined)
    compiler = Compiler(nvrtc.version(), has_cpp20=job.has_cpp20)
    for name, text in suspects.items():
        denials = denials_in(text, operators, is_defined, compiler)
        yield from _first_of_each(name, text, denials, _about_attribute)


def _first_of_each(file: str, text: bytes, uses: Iterable[Use], remark_on: Callable[[str], str]) -> Iterator[str]:
    offsets: dict[str, int] = {}
    for use in uses:
        offsets.setdefault(use.name, use.offset)
    for name, offset in offsets.items():
        line = text.count(b"\n", 0, offset) + (not text.startswith(_LINE_DIRECTIVE))
        yield f"{file}({line}): {UNLIKE_NVCC}{remark_on(name)}\n"


def _about_macro(macro: str) -> str:
    return f"NVRTC does not define {macro}. {_remedy(macro)}"


def _about_attribute(attribute: str) -> str:
    remedy = f"Remove the test. {_INSTEAD_OF[attribute]}"
    return f"NVRTC gives 0 for this test of {attribute}, so a layout can differ. {remedy}"


def _own_headers(paths: list[str], job: Job) -> dict[str, bytes]:
    """The user can do nothing about an installed header, or about a copy of one of NVIDIA's."""
    texts = {}
    for path in paths:
        is_installed = re.search(r"\b(?:site|dist)-packages\b", path) or is_standard_header(path)
        if not (is_installed or nvrtc.is_toolkit_header(path, job)):
            texts[path] = read_or_empty(path)
    return {path: text for path, text in texts.items() if not re.search(_NVIDIAS_COPYRIGHT, text[:_NOTICE_BYTES])}


def _remedy(macro: str) -> str:
    if header := standard.homes_of_global_names().get(macro):
        return f"Include <{'endian.h' if header == standard.HOST_MACROS else header}> for it."
    return "If it needs nvcc's branch, test __CUDACC_RTC__ too."
