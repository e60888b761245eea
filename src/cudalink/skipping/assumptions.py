"""Handle conditions that only nvcc could decide, such as ``#if TORCH_VERSION_MAJOR > 2`` or ``#if __GNUC__ >= 13``.

An *unknown* is a macro that a skipped header or the host compiler may define, or a header that may be installed. An
*assumption* gives values to some unknowns. Such conditions are common, but mostly guard host code. So the source is
preprocessed under each assumption that could change a condition: for ``__GNUC__ >= 13``, with the oldest and the newest
version and with 13 and 14. If the device code is the same each time, the values do not matter. Otherwise the compile
raises, and says how to make the values known.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from cudalink.backends.base import Job
from cudalink.errors import CompileError
from cudalink.nvcc import host_compiler, standard
from cudalink.skipping import files
from cudalink.skipping.files import FileLine
from cudalink.skipping.hazards import HazardFinder
from cudalink.skipping.parsing import Declaration
from cudalink.skipping.preprocessing import Preprocessor, TranslationUnit
from cudalink.skipping.selection import Selection

# The value that stands for "greater than any number in the condition".
_LARGE_NUMBER = 999_999_999
_MOST_VERSIONS_TRIED = 10
_UNDER_DEFINED = rb"\bdefined\b\s*+(?:\(\s*+\w++\s*+\)|\w++)"
# Matches a whole term of a condition that only compares a macro with a number, such as "&& NAME >= 4 )".
_PLAIN_COMPARISON = rb"(?:^|&&|\|\|)[\s(]*+%s\s*+(?:[<>=!]=?\s*+\d++)?(?=[\s)]*+(?:$|&&|\|\|))"

# Up to this many combinations of values are all tried. See `_assumptions` for what is tried if there are more.
_MOST_COMBINATIONS = 64
_MOST_ASSUMPTIONS = 300
# A library can change its device code if the user defines one of these macros.
_SWITCH_OF_A_LIBRARY = rb"NDEBUG|(?:__CUDA|_?CCCL|CUB|CUTE|CUTLASS|THRUST)_\w+"

Assumption = frozenset[tuple[str, str]]
"""The key and the value of each unknown that does not have its default."""


def select_device_code(preprocessor: Preprocessor, select: Callable[[TranslationUnit], Selection]) -> Selection:
    """Return the selection of the source's device code, after checking that every possible assumption gives the same.

    Args:
        preprocessor: Preprocesses the source.
        select: Parses a preprocessed unit and selects its device code.

    Raises:
        CompileError: The device code depends on an unknown, or there are too many unknowns to try.
    """
    units, unknowns = _distinct_units(preprocessor)
    # If nvcc builds the source at all, an assumption that leads to an error is false.
    possible = [assumption for assumption, unit in units.items() if not (unit.has_error_directive or unit.failure)]
    first, *others = possible or [Assumption()]
    if failure := units[first].failure:
        raise failure
    selection = select(units[first])
    device_code = _device_code_of(selection, unknowns) if others else None
    for other in sorted(others, key=len):
        if _device_code_of(select(units[other]), unknowns) != device_code:
            lines = [f"Compiling '{preprocessor.job.name}' failed."]
            for key in sorted(dict(first ^ other)):
                line, _, remedy = unknowns[key]
                lines.append(f"{line}: device code depends on a condition that only nvcc can decide. {remedy}")
            raise CompileError("\n".join(lines), "")
    return selection


def _distinct_units(preprocessor: Preprocessor) -> tuple[dict[Assumption, TranslationUnit], dict[str, _UnknownName]]:
    """Return one unit for each path that the preprocessor can take through the source, and the unknowns on those paths.

    A branch that is newly taken can have unknowns of its own, so this repeats until no new unknown turns up.
    """
    units: dict[Assumption, TranslationUnit] = {}
    paths: set[object] = set()
    tried: set[Assumption] = set()
    unknowns: dict[str, _UnknownName] = {}
    while untried := [assumption for assumption in _assumptions(unknowns) if assumption not in tried]:
        tried.update(untried)
        if len(tried) > _MOST_ASSUMPTIONS:
            line, _, remedy = next(iter(unknowns.values()))
            raise CompileError(f"{line}: too many conditions test macros that only nvcc knows. {remedy}", "")
        for assumption in untried:
            unit = preprocessor.preprocess(dict(assumption))
            path = (tuple(unit.reached_directives), unit.failure is None)
            if path not in paths:
                paths.add(path)
                units[assumption] = unit
                unknowns = _unknowns_in(unit, preprocessor.job, unknowns)
    return units, unknowns


def _assumptions(unknowns: Mapping[str, _UnknownName]) -> Iterator[Assumption]:
    """Yield the assumptions to try. The first leaves every unknown at its default.

    If there are too many combinations, each value is tried alone, and then the last values of all unknowns together.
    """
    choices = [unknown.values for unknown in unknowns.values()]
    if math.prod(map(len, choices)) <= _MOST_COMBINATIONS:
        for values in itertools.product(*choices):
            yield Assumption((key, value) for key, value in zip(unknowns, values, strict=True) if value is not None)
        return
    yield Assumption()
    for key, unknown in unknowns.items():
        yield from (Assumption([(key, value)]) for value in unknown.values if value is not None)
    yield Assumption((key, unknown.values[-1] or "") for key, unknown in unknowns.items())


def _device_code_of(selection: Selection, unknowns: Mapping[str, _UnknownName]) -> list[object]:
    """Return everything that the compiled code of the selection depends on, in a form that can be compared."""

    def matters(declaration: Declaration) -> bool:
        is_only_called_by_the_host = selection.is_host_function(declaration) and not declaration.is_constant
        is_visible = declaration.owner is not None or declaration.name in selection.unevaluated
        return declaration in selection.used.declarations and (is_visible or not is_only_called_by_the_host)

    unit = selection.outline.unit
    tokens = [
        unit.tokens[index] for kept in filter(matters, selection.kept()) for index in selection.tokens_that_stay(kept)
    ]
    pragmas = (directive.operand for _, directive in unit.reached_directives if directive.name == b"pragma")
    packing = [pragma for pragma in pragmas if pragma.startswith(b"pack")]
    switches = {
        (name, rest)
        for name, rest in unit.definitions
        if re.fullmatch(_SWITCH_OF_A_LIBRARY, name) and name.decode() not in unknowns and not rest.startswith(b"(")
    }
    missing_headers = {header.name for header in unit.headers if header.path is None and header.host_group is None}
    return [tokens, packing, switches, missing_headers, any(HazardFinder(selection).messages())]


class _UnknownName(NamedTuple):
    """A macro or a header that a condition depends on, and whose value under nvcc is not known.

    Attributes:
        line: The first condition that depends on the unknown.
        values: The definitions to try, each as the text after the macro's name. The first is None, which stands for
            what the preprocessor has by default.
        remedy: A sentence that tells the user how to make the value known.
    """

    line: FileLine
    values: tuple[str | None, ...]
    remedy: str


def _unknowns_in(unit: TranslationUnit, job: Job, known: Mapping[str, _UnknownName]) -> dict[str, _UnknownName]:
    """Return the unknowns that were `known` before, with those of the conditions that were evaluated in this unit.

    The key of a macro is its name, and the key of a header is like ``<name>``.
    """
    found = dict(known)
    for inclusion in unit.inclusions:
        for directive, text in files.dependent_directives(inclusion.file.directives):
            if directive.start not in inclusion.evaluated or directive.name == b"pragma":
                continue
            condition = _Condition(unit, text, inclusion.file.line_at(directive.start))
            for name, unknown in condition.unknowns(has_cpp20=job.has_cpp20):
                earlier = found.get(name, unknown)
                if name not in unit.source.macros_in_options:
                    found[name] = earlier._replace(values=tuple(dict.fromkeys(earlier.values + unknown.values)))
    return found


class _Condition:
    """Finds the unknown macros and headers that an ``#if`` tests, directly or through the user's macros."""

    def __init__(self, unit: TranslationUnit, text: bytes, line: FileLine) -> None:
        self._unit = unit
        self._line = line
        self._text = text
        graph = unit.source.macro_graph
        # These are the words whose values count. For the other words, it only counts whether they are defined.
        self._evaluated = graph.reached_from(re.findall(rb"\w+", re.sub(_UNDER_DEFINED, b"", text)))
        self._words = self._evaluated | set(re.findall(rb"\w+", text))
        self._bodies = b"".join(b";" + body for word in self._evaluated for body in graph.bodies.get(word, ()))
        # A comparison changes its answer at one of its numbers, or just above.
        numbers = (re.match(rb"0[xX][\da-fA-F]{1,8}|[1-9]\d{0,8}", word) for word in self._evaluated)
        self._boundary_values = sorted({int(number[0], 0) + step for number in numbers if number for step in (0, 1)})

    def unknowns(self, *, has_cpp20: bool) -> Iterator[tuple[str, _UnknownName]]:
        """Yield each unknown with its key."""
        pastes = files.PASTING in self._words and self._words.isdisjoint((b"__has_attribute", b"__has_builtin"))
        for name in host_compiler.version_macros():
            if name.encode() in self._evaluated or (pastes and name in ("__GNUC__", "_MSC_VER")):
                yield name, self._version(name)
        for word in sorted(self._words):
            name = word.decode("latin-1")
            if self._asks_gcc_for(word):
                remedy = f"Only some host compilers have {name}. Test __CUDACC_RTC__ first."
                yield host_compiler.GCC_HAS_PREFIX + name, _UnknownName(self._line, (None, " 1"), remedy)
            elif origin := _origin_of(self._unit, name, has_cpp20=has_cpp20):
                yield name, self._macro(name, origin)
        if b"__has_include" in self._words:
            yield from self._headers()

    def _version(self, name: str) -> _UnknownName:
        """Return the unknown for a version macro of the host compiler, whose default is the newest version.

        If the macro is used in more than plain comparisons, as in ``__GNUC__ * 100``, the condition's numbers do not
        show which versions matter. Every version is then tried, unless there are too many.
        """
        versions = host_compiler.version_macros()[name]
        values = [versions[0], *(number for number in self._boundary_values if number in versions)]
        rest = re.sub(_PLAIN_COMPARISON % name.encode(), b" ", re.sub(_UNDER_DEFINED, b"1", self._text))
        is_in_arithmetic = name.encode() in rest + self._bodies or name.encode() not in self._text
        if is_in_arithmetic and len(versions) <= _MOST_VERSIONS_TRIED:
            values = list(versions[:-1])
        remedy = f"{name} is the version of the host compiler. Pass -D{name}=VERSION."
        return _UnknownName(self._line, (None, *dict.fromkeys(f" {value}" for value in values)), remedy)

    def _macro(self, name: str, origin: str) -> _UnknownName:
        """Return the unknown for a macro that `origin` may define. By default, the macro is undefined."""
        if re.search(rb"\b%s\s*\(" % name.encode("latin-1"), self._text + self._bodies):
            values = ["(...) 0", "(...) 1"]
        else:
            near = self._boundary_values if name.encode("latin-1") in self._evaluated else []
            values = [f" {number}" for number in (*near, _LARGE_NUMBER)]
        remedy = f"Pass -D{name}=VALUE if nvcc defines it, or else -U{name}."
        if name == "CUDA_VERSION":
            remedy = "Include <cuda.h>."
        return _UnknownName(self._line, (None, *values), f"{origin} may define {name}. {remedy}")

    def _asks_gcc_for(self, word: bytes) -> bool:
        """Return whether the condition asks for this attribute or built-in function, and GCC may or may not have it."""
        if (
            self._words.isdisjoint((b"__has_attribute", b"__has_builtin"))
            or word in self._unit.source.macro_graph.words
        ):
            return False
        is_an_argument = re.search(rb"(?<!defined)(?<=\w)\s*\(\s*%s\s*\)" % word, self._text + self._bodies)
        is_a_name = word in self._evaluated and not word.startswith(b"__has_") and not word[:1].isdigit()
        return bool(is_an_argument and is_a_name) and host_compiler.gcc_has(word.decode("latin-1")) is None

    def _headers(self) -> Iterator[tuple[str, _UnknownName]]:
        """Yield the host headers that the condition asks ``__has_include`` about, and that may be missing."""
        for name, header in self._unit.source.probed_headers.items():
            is_unknown = header.path is None and header.host_group and host_compiler.host_has_header(name) is None
            if is_unknown and name.encode() in self._text + self._bodies:
                remedy = (
                    f"It is not known whether <{name}> is installed. "
                    "Add its folder to include_path, or remove the __has_include test."
                )
                yield f"<{name}>", _UnknownName(self._line, (None, ""), remedy)


def _origin_of(unit: TranslationUnit, name: str, *, has_cpp20: bool) -> str | None:
    """Return what may define the macro under nvcc, as the subject of a sentence, or None if the macro is no unknown."""
    if host_compiler.is_host_compiler_macro(name) or name in standard.implicit_macros():
        return None
    if host_compiler.may_be_predefined(name, has_cpp20=has_cpp20):
        return "The host compiler or its library"
    # Any host header may include the headers of the C library.
    is_of_the_c_library = name.isupper() and name in standard.homes_of_global_names()
    for host_group, header in unit.skipped_groups:
        if is_of_the_c_library or re.fullmatch(host_group.macros, name):
            if _is_given_in_place_of_a_header(unit, name):
                return None
            return f"The skipped header <{header.name}>"
    return None


def _is_given_in_place_of_a_header(unit: TranslationUnit, name: str) -> bool:
    """Return whether the preprocessor got the macro's true definition in place of a host header."""
    heads = (head.partition("(")[0] for host_group, _ in unit.skipped_groups for head in host_group.definitions)
    libraries = (
        library for header in unit.headers if header.host_group for library in unit.source.libraries_of(header)
    )
    return name in heads or any(name.encode("latin-1") in unit.source.macros_of(library) for library in libraries)
