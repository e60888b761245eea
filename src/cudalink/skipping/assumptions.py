"""Deciding conditions whose answer is not known, such as ``#if TORCH_VERSION_MAJOR > 2`` or ``#if __GNUC__ >= 13``.

The source is preprocessed once for each value that the unknowns could have under nvcc. If the device code is the same
each time, the values do not matter. Otherwise the compile raises, and says how to make them known.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from cudalink.backends.base import Job
from cudalink.errors import CompileError
from cudalink.nvcc import host_compiler, standard
from cudalink.skipping import files
from cudalink.skipping.files import Line
from cudalink.skipping.hazards import Hazards
from cudalink.skipping.parsing import Declaration
from cudalink.skipping.preprocessing import Reader, Unit
from cudalink.skipping.selection import Selection

# Finding what a condition tests that cudalink cannot know, such as TORCH_VERSION_MAJOR or the version of GCC.

_LARGE_NUMBER = 999_999_999
_MOST_VERSIONS_TRIED = 10
_UNDER_DEFINED = rb"\bdefined\b\s*+(?:\(\s*+\w++\s*+\)|\w++)"
# This is a whole term of a condition, such as "&& NAME >= 4 )".
_PLAIN_COMPARISON = rb"(?:^|&&|\|\|)[\s(]*+%s\s*+(?:[<>=!]=?\s*+\d++)?(?=[\s)]*+(?:$|&&|\|\|))"


class UnknownName(NamedTuple):
    """A macro or a header that a condition on `line` depends on, with the values that are worth trying.

    Each of the `values` is what follows the macro's name in its definition. The first is None, which stands for what
    the preprocessor has by default. `remedy` tells the user how to make the value known.
    """

    line: Line
    values: tuple[str | None, ...]
    remedy: str


def unknowns_in(unit: Unit, job: Job, known: Mapping[str, UnknownName]) -> dict[str, UnknownName]:
    """Return the unknowns found so far, with those of the conditions that the preprocessor has evaluated in this unit.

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
                if name not in unit.source.given:
                    found[name] = earlier._replace(values=tuple(dict.fromkeys(earlier.values + unknown.values)))
    return found


class _Condition:
    """Finds the unknown macros and headers that an ``#if`` tests, directly or through the user's macros."""

    def __init__(self, unit: Unit, text: bytes, line: Line) -> None:
        self._unit = unit
        self._line = line
        self._text = text
        graph = unit.source.graph
        # These are the words whose values count. For the other words, it only counts whether they are defined.
        self._evaluated = graph.reached_from(re.findall(rb"\w+", re.sub(_UNDER_DEFINED, b"", text)))
        self._words = self._evaluated | set(re.findall(rb"\w+", text))
        self._bodies = b"".join(b";" + body for word in self._evaluated for body in graph.bodies.get(word, ()))
        numbers = (re.match(rb"0[xX][\da-fA-F]{1,8}|[1-9]\d{0,8}", word) for word in self._evaluated)
        self._near = sorted({int(number[0], 0) + step for number in numbers if number for step in (0, 1)})

    def unknowns(self, *, has_cpp20: bool) -> Iterator[tuple[str, UnknownName]]:
        """Yield each unknown with its key."""
        pastes = files.PASTING in self._words and self._words.isdisjoint((b"__has_attribute", b"__has_builtin"))
        for name in host_compiler.versions():
            if name.encode() in self._evaluated or (pastes and name in ("__GNUC__", "_MSC_VER")):
                yield name, self._version(name)
        for word in sorted(self._words):
            name = word.decode("latin-1")
            if self._asks_gcc_for(word):
                remedy = f"Only some host compilers have {name}. Test __CUDACC_RTC__ first."
                yield host_compiler.GCC_HAS + name, UnknownName(self._line, (None, " 1"), remedy)
            elif origin := _origin_of(self._unit, name, has_cpp20=has_cpp20):
                yield name, self._macro(name, origin)
        if b"__has_include" in self._words:
            yield from self._headers()

    def _version(self, name: str) -> UnknownName:
        """Return the unknown for a version of the host compiler. The default is the newest."""
        versions = host_compiler.versions()[name]
        values = [versions[0], *(number for number in self._near if number in versions)]
        rest = re.sub(_PLAIN_COMPARISON % name.encode(), b" ", re.sub(_UNDER_DEFINED, b"1", self._text))
        is_in_arithmetic = name.encode() in rest + self._bodies or name.encode() not in self._text
        if is_in_arithmetic and len(versions) <= _MOST_VERSIONS_TRIED:
            values = list(versions[:-1])
        remedy = f"{name} is the version of the host compiler. Pass -D{name}=VERSION."
        return UnknownName(self._line, (None, *dict.fromkeys(f" {value}" for value in values)), remedy)

    def _macro(self, name: str, origin: str) -> UnknownName:
        if re.search(rb"\b%s\s*\(" % name.encode("latin-1"), self._text + self._bodies):
            values = ["(...) 0", "(...) 1"]
        else:
            near = self._near if name.encode("latin-1") in self._evaluated else []
            values = [f" {number}" for number in (*near, _LARGE_NUMBER)]
        remedy = f"Pass -D{name}=VALUE if nvcc defines it, or else -U{name}."
        if name == "CUDA_VERSION":
            remedy = "Include <cuda.h>."
        return UnknownName(self._line, (None, *values), f"{origin} may define {name}. {remedy}")

    def _asks_gcc_for(self, word: bytes) -> bool:
        """Detect an attribute or a built-in function that is asked for, and that GCC may or may not have."""
        if self._words.isdisjoint((b"__has_attribute", b"__has_builtin")) or word in self._unit.source.graph.words:
            return False
        is_an_argument = re.search(rb"(?<!defined)(?<=\w)\s*\(\s*%s\s*\)" % word, self._text + self._bodies)
        is_a_name = word in self._evaluated and not word.startswith(b"__has_") and not word[:1].isdigit()
        return bool(is_an_argument and is_a_name) and host_compiler.gcc_has(word.decode("latin-1")) is None

    def _headers(self) -> Iterator[tuple[str, UnknownName]]:
        for name, header in self._unit.source.probed.items():
            is_unknown = header.path is None and header.row and host_compiler.is_installed(name) is None
            if is_unknown and name.encode() in self._text + self._bodies:
                remedy = (
                    f"It is not known whether <{name}> is installed. "
                    "Add its folder to include_path, or remove the __has_include test."
                )
                yield f"<{name}>", UnknownName(self._line, (None, ""), remedy)


def _origin_of(unit: Unit, name: str, *, has_cpp20: bool) -> str | None:
    """Return what may define the macro under nvcc, or None if the preprocessor has all that could define it."""
    if host_compiler.is_of_the_host_compiler(name) or name in standard.implicit_macros():
        return None
    if host_compiler.may_be_predefined(name, has_cpp20=has_cpp20):
        return "The host compiler or its library"
    # Any host header may include the headers of the C library.
    is_of_the_c_library = name.isupper() and name in standard.homes_of_global_names()
    for row, header in unit.skipped_rows:
        if is_of_the_c_library or re.fullmatch(row.macros, name):
            return None if _is_given_in_place_of_a_header(unit, name) else f"The skipped header <{header.name}>"
    return None


def _is_given_in_place_of_a_header(unit: Unit, name: str) -> bool:
    """Return whether the preprocessor got the macro's true definition in place of a host header."""
    heads = (head.partition("(")[0] for row, _ in unit.skipped_rows for head in row.definitions)
    libraries = (library for header in unit.headers if header.row for library in unit.source.libraries_of(header))
    return name in heads or any(name.encode("latin-1") in unit.source.macros_of(library) for library in libraries)


# Deciding conditions whose answer is not known, such as ``#if TORCH_VERSION_MAJOR > 2`` or ``#if __GNUC__ >= 13``.

# Up to this many, every combination of values is tried. With more, each value is tried alone, and the last together.
_MOST_COMBINATIONS = 64
_MOST_ASSUMPTIONS = 300
# A library can change its device code if one of these is defined.
_SWITCH_OF_A_LIBRARY = rb"NDEBUG|(?:__CUDA|_?CCCL|CUB|CUTE|CUTLASS|THRUST)_\w+"

Assumption = frozenset[tuple[str, str]]
"""The key and the value of each unknown that does not have its default."""


def select_under_all(reader: Reader, select: Callable[[Unit], Selection]) -> Selection:
    """Return the selection of the source's device code. Raise if that depends on something unknown."""
    units, unknowns = _distinct_units(reader)
    # If nvcc builds the source at all, an assumption that leads to an error is false.
    possible = [assumption for assumption, unit in units.items() if not (unit.has_error_directive or unit.failure)]
    first, *others = possible or [Assumption()]
    if failure := units[first].failure:
        raise failure
    selection = select(units[first])
    device_code = _device_code_of(selection, unknowns) if others else None
    for other in sorted(others, key=len):
        if _device_code_of(select(units[other]), unknowns) != device_code:
            lines = [f"Compiling '{reader.job.name}' failed."]
            for key in sorted(dict(first ^ other)):
                line, _, remedy = unknowns[key]
                lines.append(f"{line}: device code depends on a condition that only nvcc can decide. {remedy}")
            raise CompileError("\n".join(lines), "")
    return selection


def _distinct_units(reader: Reader) -> tuple[dict[Assumption, Unit], dict[str, UnknownName]]:
    """Return one unit for each way that the preprocessor can take through the source, and all the unknowns on them.

    A branch that is newly taken can have unknowns of its own, so this goes on until no new unknown turns up.
    """
    units: dict[Assumption, Unit] = {}
    ways: set[object] = set()
    tried: set[Assumption] = set()
    unknowns: dict[str, UnknownName] = {}
    while untried := [assumption for assumption in _assumptions(unknowns) if assumption not in tried]:
        tried.update(untried)
        if len(tried) > _MOST_ASSUMPTIONS:
            line, _, remedy = next(iter(unknowns.values()))
            raise CompileError(f"{line}: too many conditions test macros that only nvcc knows. {remedy}", "")
        for assumption in untried:
            unit = reader.read(dict(assumption))
            way = (tuple(unit.reached_directives), unit.failure is None)
            if way not in ways:
                ways.add(way)
                units[assumption] = unit
                unknowns = unknowns_in(unit, reader.job, unknowns)
    return units, unknowns


def _assumptions(unknowns: Mapping[str, UnknownName]) -> Iterator[Assumption]:
    """Yield the assumptions to try. The first leaves every unknown its default."""
    choices = [unknown.values for unknown in unknowns.values()]
    if math.prod(map(len, choices)) <= _MOST_COMBINATIONS:
        for values in itertools.product(*choices):
            yield Assumption((key, value) for key, value in zip(unknowns, values, strict=True) if value is not None)
        return
    yield Assumption()
    for key, unknown in unknowns.items():
        yield from (Assumption([(key, value)]) for value in unknown.values if value is not None)
    yield Assumption((key, unknown.values[-1] or "") for key, unknown in unknowns.items())


def _device_code_of(selection: Selection, unknowns: Mapping[str, UnknownName]) -> list[object]:
    """Return all that the result of the compile depends on, in a form that can be compared."""

    def matters(declaration: Declaration) -> bool:
        is_only_called_by_the_host = selection.is_host_function(declaration) and not declaration.is_constant
        is_visible = declaration.owner is not None or declaration.name in selection.unevaluated
        return declaration in selection.used.declarations and (is_visible or not is_only_called_by_the_host)

    unit = selection.outline.unit
    tokens = [unit.tokens[index] for kept in filter(matters, selection.kept()) for index in selection.visible(kept)]
    pragmas = (directive.operand for _, directive in unit.reached_directives if directive.name == b"pragma")
    packing = [pragma for pragma in pragmas if pragma.startswith(b"pack")]
    switches = {
        (name, rest)
        for name, rest in unit.definitions
        if re.fullmatch(_SWITCH_OF_A_LIBRARY, name) and name.decode() not in unknowns and not rest.startswith(b"(")
    }
    missing_headers = {header.name for header in unit.headers if header.path is None and header.row is None}
    return [tokens, packing, switches, missing_headers, any(Hazards(selection).messages())]
