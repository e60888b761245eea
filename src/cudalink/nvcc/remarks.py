"""Warn about a source that NVRTC compiles without an error, but reads differently from nvcc.

`add_remarks` adds a *remark* to the log for each of these:

- An attribute or a pragma that NVRTC ignores, such as ``vector_size``.
- A test of a macro that nvcc defines and NVRTC lacks, such as ``#ifdef __GNUC__``.
- A test for an attribute that changes a layout, such as ``__has_attribute(packed)``, to which only nvcc says yes.

They are remarks and not warnings, because `warnings_as_errors` would otherwise refuse a source that nvcc accepts. They
are part of the log, so a cached result keeps them, and `UnlikeNvccWarning` is made from them on every build.

A test that the preprocessor never reaches, or that has the same outcome under nvcc, deserves no remark. So the last
part of this module evaluates ``#if`` directives when only some macros are known. The package `skipping` uses it too.
"""

from __future__ import annotations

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

# NVRTC's warning with the lines that belong to it. The %s stands for the folder of the standard headers.
_POW_WITH_AN_INT = r'(?m)warning(?: #1444-D)?: function "pow\(float, int\)".*\n(?:(?: .*|%s.*)\n)*\n?'
# A header with this notice in its first bytes is a copy of one of NVIDIA's.
_NVIDIAS_COPYRIGHT = rb"Copyright.*NVIDIA"
_NOTICE_BYTES = 1000
# A source that is compiled for a debugger starts with this line.
_LINE_DIRECTIVE = b'#line 1 "'


class _TestedName(NamedTuple):
    """A directive that tests a macro or an attribute.

    Attributes:
        name: The macro or the attribute.
        offset: Where the directive starts in the text.
    """

    name: str
    offset: int


class _IgnoredConstruct(NamedTuple):
    """Something that NVRTC warns about and then ignores, while nvcc applies it.

    Attributes:
        message: A pattern for NVRTC's warning.
        word: Text that must be in the line of the warning, or in a macro that the line uses. It may be empty.
        remark: What to tell the user.
    """

    message: str
    word: bytes
    remark: str


# The remedy for each attribute.
_INSTEAD_OF = {
    "no_unique_address": "Compile as C++20.",
    "vector_size": "Use a type such as float4.",
    "packed": "Write __attribute__((packed)) before the type's name.",
    "aligned": "Write alignas before the type's name.",
}
_IN_THE_WRONG_PLACE = r"attribute .*does not apply"
_IGNORED = (
    _IgnoredConstruct(
        "unknown attribute .*no_unique_address", b"",
        f"NVRTC ignores [[no_unique_address]], so the layout differs. {_INSTEAD_OF['no_unique_address']}",
    ),
    _IgnoredConstruct(
        "unknown attribute .*vector_size", b"",
        f"NVRTC ignores vector_size, so the type has one element. {_INSTEAD_OF['vector_size']}",
    ),
    _IgnoredConstruct(
        f"unknown attribute .*packed|{_IN_THE_WRONG_PLACE}", b"packed",
        f"NVRTC ignores this packed, so the layout differs. {_INSTEAD_OF['packed']}",
    ),
    _IgnoredConstruct(
        f"unknown attribute .*aligned|{_IN_THE_WRONG_PLACE}", b"align",
        f"NVRTC ignores this aligned, so the layout differs. {_INSTEAD_OF['aligned']}",
    ),
    _IgnoredConstruct(
        "unrecognized #pragma", b"pop_macro",
        "NVRTC ignores pop_macro, so the macro keeps its later definition. Use #undef and #define. "
        "If the pragma is in a header of libcu++, define your macro, such as min, after the includes.",
    ),
)  # fmt: skip


def add_remarks(result: Result, job: Job) -> Result:
    """Return the result of a compile with remarks added to its log, unless the job disables warnings."""
    if job.settings.is_on("disable_warnings"):
        return result
    remarks = list(_about_what_is_ignored(result.log, job))
    paths = result.manifest.files if result.manifest else [include.path for include in result.listing]
    # Any header may define a macro. So conditions can be judged only if all the headers are known, which they are not
    # with a PCH that the user has named.
    is_listed = (paths or result.listing) and not job.settings.having(Effect.NAMES_PCH)
    if is_listed or not job.reads_headers:
        remarks += about_conditions(job, paths)
    return result._replace(log=result.log + "".join(remarks))


def with_pow_remarks(log: str) -> str:
    """Return the log with each warning about ``pow(float, int)`` replaced by a remark.

    The standard headers mark that function as deprecated, because the warning is the only way to learn where it is
    called.
    """
    remark = f"{UNLIKE_NVCC}pow(float, int) returns a float. Write std::pow for a double, or powf for speed.\n"
    return re.sub(_POW_WITH_AN_INT % re.escape(STANDARD_FOLDER), remark, log)


def about_conditions(job: Job, paths: Iterable[str]) -> Iterator[str]:
    """Yield a remark for the first test, in each of the user's files, of each macro or attribute that only nvcc has.

    `paths` are the headers that the compile read.
    """
    on_disk = sorted(set(paths) - {source.name for source in job.sources})
    own = {source.name: source.data for source in job.sources} | _users_headers(on_disk, job)
    testing_macros = {name: text for name, text in own.items() if _may_test_a_lacking_macro(text)}
    testing_attributes = {name: text for name, text in own.items() if _may_test_an_attribute(text)}
    suspects = testing_macros | testing_attributes
    if not suspects:
        return
    texts = {path: read_or_empty(path) for path in on_disk} | nvrtc.texts_of(job)
    others = [text for name, text in texts.items() if name not in suspects]
    defined = _macros_defined_in(suspects.values(), others)
    for name, text in testing_macros.items():
        yield from _remarks_on_first_tests(name, text, lacking_macros_tested_in(text, defined), _remark_on_macro)
    if testing_attributes:
        yield from _about_attributes(testing_attributes, texts.values(), defined, job)


def _about_what_is_ignored(log: str, job: Job) -> Iterator[str]:
    """Yield a remark for each attribute or pragma that NVRTC has warned about and then ignored."""
    found = diagnostics.parse_log(log)
    lines = SourceLines(job, log)
    for ignored in _IGNORED:
        suspects = [warning for warning in found if re.match(ignored.message, warning.message)]
        for warning in suspects:
            if ignored.word in b" ".join(lines.code_at(warning)):
                yield f"{warning.file}({warning.line}): {UNLIKE_NVCC}{ignored.remark}\n"


def _users_headers(paths: list[str], job: Job) -> dict[str, bytes]:
    """Return the text of each header that the user can edit, which excludes installed headers and NVIDIA's."""
    texts = {}
    for path in paths:
        is_installed = re.search(r"\b(?:site|dist)-packages\b", path) or is_standard_header(path)
        if not (is_installed or nvrtc.is_toolkit_header(path, job)):
            texts[path] = read_or_empty(path)
    return {path: text for path, text in texts.items() if not re.search(_NVIDIAS_COPYRIGHT, text[:_NOTICE_BYTES])}


def _remarks_on_first_tests(
    file: str, text: bytes, uses: Iterable[_TestedName], remark_on: Callable[[str], str]
) -> Iterator[str]:
    """Yield a remark for the first test of each name in a file. `remark_on` gives the remark's text for a name."""
    offsets: dict[str, int] = {}
    for use in uses:
        offsets.setdefault(use.name, use.offset)
    for name, offset in offsets.items():
        line = text.count(b"\n", 0, offset) + 1
        if text.startswith(_LINE_DIRECTIVE):
            line -= 1
        yield f"{file}({line}): {UNLIKE_NVCC}{remark_on(name)}\n"


# Tests of macros that nvcc defines and NVRTC lacks.

# Each header of the host's C++ library defines some macros that start with this.
_LIBRARY_MACRO_PREFIX = b"__cpp_lib_"
# NVRTC defines these in every compile.
ALWAYS_DEFINED = (b"__CUDACC__", b"__CUDACC_RTC__", b"__CUDA_ARCH__", b"__cplusplus")
# NVRTC may itself define a macro that starts like this.
_MAY_BE_BUILT_IN = rb"__(?:CUDA|NV|cpp|has|STDC|LP64|cdecl)|CUDA"
# NVRTC may have these macros of the host compiler too, so they do not count as lacking.
_MAY_BE_BUILT_IN_TOO = r"__has_|__cpp_|__EXCEPTIONS|_WIN"
# This comparison is false under nvcc. Under NVRTC it is true, because both macros are undefined and so count as 0.
_IS_BIG_ENDIAN = rb"\b__BYTE_ORDER__\s*+==\s*+__ORDER_BIG_ENDIAN__\b"


def lacking_macros_tested_in(text: bytes, defined: frozenset[bytes]) -> Iterator[_TestedName]:
    """Yield the conditions that could have another outcome with nvcc's macros.

    `defined` has the macros that the compile's sources, headers and options may define.
    """
    is_defined_here = functools.partial(_is_macro_defined, defined)

    def is_lacking(name: bytes) -> bool:
        return _is_only_in_nvcc(name) and name not in defined

    def is_defined_by_nvcc(name: bytes) -> Truth:
        return Truth.TRUE if is_lacking(name) else is_defined_here(name)

    # A test of a macro such as GCC_VERSION counts as a test of the lacking macro in its definition, such as __GNUC__.
    made_from: dict[bytes, bytes] = {}

    def first_lacking_in(code: bytes) -> bytes | None:
        names = (made_from.get(name, name) for name in re.findall(rb"\w+", code))
        return next(filter(is_lacking, names), None)

    for definition in lexer.definitions(text):
        if origin := first_lacking_in(lexer.blanked(definition.rest)):
            made_from[definition.name] = origin

    for directive in reachable_directives(text, is_defined_here):
        condition = condition_of(directive)
        if macro := first_lacking_in(condition):
            here = evaluate_condition(condition, is_defined_here)
            under_nvcc = evaluate_condition(re.sub(_IS_BIG_ENDIAN, b"0", condition), is_defined_by_nvcc)
            if here != under_nvcc or here == Truth.MAYBE:
                yield _TestedName(macro.decode(), directive.start)


@functools.cache
def macros_only_in_nvcc() -> frozenset[bytes]:
    """Return the macros that nvcc has before the first line of a source, and NVRTC does not."""
    names = {*host_compiler.known_definitions(), *host_compiler.version_macros(), *standard.implicit_macros()}
    return frozenset(name.encode() for name in names if not re.match(_MAY_BE_BUILT_IN_TOO, name))


def _is_only_in_nvcc(name: bytes) -> bool:
    """Return whether nvcc has this macro before the first line of a source, and NVRTC does not."""
    return name in macros_only_in_nvcc() or name.startswith(_LIBRARY_MACRO_PREFIX)


def _may_test_a_lacking_macro(text: bytes) -> bool:
    """Return whether the text may test a macro that only nvcc has. This quick filter has false positives."""
    lines = re.findall(rb"#[ \t]*+(?:if|elif|define).*", lexer.spliced(text))
    return any(map(_is_only_in_nvcc, re.findall(rb"\w+", b" ".join(lines))))


def _macros_defined_in(examined: Collection[bytes], others: Collection[bytes]) -> frozenset[bytes]:
    """Return the names of the macros that the texts may define.

    In the `examined` texts, a definition counts only if the preprocessor may reach it. In the `others`, every
    definition counts.
    """
    of_others = frozenset(macro.name for text in others for macro in lexer.definitions(text))
    anywhere = of_others | {macro.name for text in examined for macro in lexer.definitions(text)}
    is_defined = functools.partial(_is_macro_defined, anywhere)
    reached = (directive for text in examined for directive in reachable_directives(text, is_defined))
    return of_others | {macro.name for macro in lexer.definitions_among(reached)}


def _is_macro_defined(defined: frozenset[bytes], name: bytes) -> Truth:
    """Return whether a macro is defined under NVRTC. `defined` has the macros that the texts may define."""
    if name in ALWAYS_DEFINED:
        return Truth.TRUE
    if name in defined or (re.match(_MAY_BE_BUILT_IN, name) and not _is_only_in_nvcc(name)):
        return Truth.MAYBE
    return Truth.FALSE


def _remark_on_macro(macro: str) -> str:
    return f"NVRTC does not define {macro}. {_remedy_for_macro(macro)}"


def _remedy_for_macro(macro: str) -> str:
    """Return what the user can do about a macro that NVRTC lacks."""
    if header := standard.homes_of_global_names().get(macro):
        if header == standard.HOST_MACROS:
            # That header is internal, and <endian.h> is the public way to get its macros.
            header = "endian.h"
        return f"Include <{header}> for it."
    return "If it needs nvcc's branch, test __CUDACC_RTC__ too."


# Tests for attributes that change a layout, where NVRTC says no and nvcc says yes.

_GNU_OPERATOR = b"__has_attribute"
_STANDARD_OPERATOR = b"__has_cpp_attribute"
_FIRST_WITHOUT_GNU_OPERATOR = (13, 3)
_ATTRIBUTE = rb"(?:__)?(?P<attribute>packed|aligned|vector_size|no_unique_address)(?:__)?"
_SCOPE = rb"(?P<scope>(?:__)?gnu(?:__)?\s*+::\s*+)?"
# A call of any macro or operator whose first argument is such an attribute.
_ATTRIBUTE_TEST = rb"\b(?P<macro>\w++)\s*+\(\s*+%s%s\s*+[,)]" % (_SCOPE, _ATTRIBUTE)


class _AttributeSupport(NamedTuple):
    """The facts on which NVRTC's answer to a test for an attribute depends.

    Attributes:
        release: NVRTC's release.
        has_cpp20: Whether the job is compiled as C++20 or later.
    """

    release: Release
    has_cpp20: bool

    def answers_as_nvcc(self, operator: bytes, attribute: bytes, *, is_scoped: bool) -> bool:
        """Return whether NVRTC gives nvcc's answer to ``operator(attribute)``. `is_scoped` stands for ``gnu::``."""
        if attribute == b"no_unique_address":
            # There is no gnu::no_unique_address, so both compilers say no to that.
            return is_scoped or (operator == _STANDARD_OPERATOR and self.has_cpp20)
        if is_scoped or attribute == b"vector_size":
            return False
        return operator == _STANDARD_OPERATOR or self.release < _FIRST_WITHOUT_GNU_OPERATOR


def _about_attributes(
    suspects: dict[str, bytes], texts: Iterable[bytes], defined: frozenset[bytes], job: Job
) -> Iterator[str]:
    """Yield the remarks on tests for attributes in the `suspects`. `texts` are all the texts that the compile read."""
    is_defined = functools.partial(_is_macro_defined, defined)
    operators = _operators_by_macro(texts, is_defined)
    support = _AttributeSupport(nvrtc.version(), has_cpp20=job.has_cpp20)
    for name, text in suspects.items():
        denials = _denied_attributes(text, operators, is_defined, support)
        yield from _remarks_on_first_tests(name, text, denials, _remark_on_attribute)


def _may_test_an_attribute(text: bytes) -> bool:
    """Return whether the text may test for a layout attribute. This quick filter has false positives."""
    if not re.search(rb"\b%s\b" % _ATTRIBUTE, lexer.spliced(text)):
        return False
    return any(re.search(_ATTRIBUTE_TEST, directive.operand) for directive in lexer.directives(text))


def _operators_by_macro(texts: Iterable[bytes], is_defined: IsDefined) -> dict[bytes, set[bytes]]:
    """Map each macro that tests for attributes to the operators, such as ``__has_attribute``, that it ends up using.

    Portable code tests through macros of its own, such as HAS_ATTRIBUTE(name), which may call one another. Each
    operator also maps to itself.
    """
    callers = defaultdict(list)
    for text in texts:
        for definition in lexer.definitions_among(reachable_directives(text, is_defined)):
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


def _denied_attributes(
    text: bytes, operators: dict[bytes, set[bytes]], is_defined: IsDefined, support: _AttributeSupport
) -> Iterator[_TestedName]:
    """Yield the tests for an attribute to which NVRTC says no where nvcc says yes.

    A directive may test for one attribute in several ways. It is then enough that one of them gets nvcc's answer.
    """
    for directive in reachable_directives(text, is_defined):
        answers = defaultdict(list)
        for test in re.finditer(_ATTRIBUTE_TEST, _part_that_tests(directive, is_defined)):
            for operator in operators.get(test["macro"], ()):
                is_good = support.answers_as_nvcc(operator, test["attribute"], is_scoped=bool(test["scope"]))
                answers[test["attribute"]].append(is_good)
        for attribute, are_good in answers.items():
            if not any(are_good):
                yield _TestedName(attribute.decode(), directive.start)


def _part_that_tests(directive: lexer.Directive, is_defined: IsDefined) -> bytes:
    """Return the part of a directive in which a test for an attribute matters, which may be empty.

    That is the body of a ``#define``, which can keep the answer for later, or a condition whose outcome is not certain.
    """
    if directive.name == b"define":
        return directive.operand
    condition = condition_of(directive)
    return condition if evaluate_condition(condition, is_defined) == Truth.MAYBE else b""


def _remark_on_attribute(attribute: str) -> str:
    remedy = f"Remove the test. {_INSTEAD_OF[attribute]}"
    return f"NVRTC gives 0 for this test of {attribute}, so a layout can differ. {remedy}"


# Evaluating #if directives when only some macros are known.


class Truth(enum.IntEnum):
    """The value of a condition that may be unknown. With these numbers, "or" is `max` and "and" is `min`."""

    FALSE = 0
    MAYBE = 1
    TRUE = 2

    @property
    def negated(self) -> Truth:
        return Truth(Truth.TRUE - self)


IsDefined = Callable[[bytes], Truth]
"""A function that says whether the macro of a name is defined."""

# While a condition is evaluated, each finished part is replaced in the text with the symbol for its Truth.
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


class _IfChain(NamedTuple):
    """The state of one ``#if`` with its ``#elif`` and ``#else`` branches, up to its ``#endif``.

    Attributes:
        is_taken: Whether the preprocessor takes the current branch.
        is_open: Whether the preprocessor goes on to consider the next branch.
    """

    is_taken: Truth
    is_open: Truth


def reachable_directives(text: bytes, is_defined: IsDefined) -> Iterator[lexer.Directive]:
    """Yield the directives of the text that the preprocessor may reach, given what is known of each macro."""

    def truth_of(directive: lexer.Directive) -> Truth:
        # An #else has no condition, and always holds.
        return evaluate_condition(condition_of(directive) or b"1", is_defined)

    return reachable_among(lexer.directives(text), truth_of)


def reachable_among(
    directives: Iterable[lexer.Directive], truth_of: Callable[[lexer.Directive], Truth]
) -> Iterator[lexer.Directive]:
    """Yield the directives that the preprocessor may reach. `truth_of` says whether a branch's condition holds."""
    chains = [_IfChain(Truth.TRUE, Truth.FALSE)]
    for directive in directives:
        is_later_branch = directive.name.startswith(b"el") and len(chains) > 1
        is_reached = chains.pop().is_open if is_later_branch else chains[-1].is_taken
        if is_reached:
            yield directive
        if is_later_branch or directive.name.startswith(b"if"):
            holds = truth_of(directive)
            chains.append(_IfChain(min(is_reached, holds), min(is_reached, holds.negated)))
        elif directive.name == b"endif" and len(chains) > 1:
            chains.pop()


def condition_of(directive: lexer.Directive) -> bytes:
    """Return the directive's condition as ``#if`` would spell it, such as ``defined X`` for ``#ifdef X``.

    The result is empty for a directive that tests nothing.
    """
    if directive.name not in _CONDITION_OF:
        return b""
    return _CONDITION_OF[directive.name] % directive.operand


def evaluate_condition(condition: bytes, is_defined: IsDefined) -> Truth:
    """Evaluate a condition. Only ``defined``, ``!``, ``&&`` and ``||`` are understood. Arithmetic gives MAYBE."""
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
    """Evaluate the inside of a pair of parentheses. Its own parentheses have been replaced with their values."""
    text = b" ".join(pieces)
    if b"?" in text:
        return Truth.MAYBE
    alternatives = [alternative.split(b"&&") for alternative in text.split(b"||")]
    return max(min(_truth_of_term(term, is_defined) for term in terms) for terms in alternatives)


def _truth_of_term(term: bytes, is_defined: IsDefined) -> Truth:
    """Evaluate one operand of ``&&`` or ``||``, with any ``!`` before it."""
    operand = term.lstrip(b"! \t").rstrip()
    if operand in _SYMBOLS:
        holds = Truth(_SYMBOLS.index(operand))
    elif re.fullmatch(rb"(?!true$)[A-Za-z_]\w*", operand):
        # A macro that is defined may still be 0.
        holds = min(is_defined(operand), Truth.MAYBE)
    else:
        return Truth.MAYBE
    return holds.negated if term.count(b"!") % 2 else holds
