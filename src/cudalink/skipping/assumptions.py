"""Conditions whose answer is not known, such as ``#if TORCH_VERSION_MAJOR > 2`` or ``#if __GNUC__ >= 13``.

The source is preprocessed once for each answer that such a condition could have under nvcc. If the device code is the
same each time, the answer does not matter. Otherwise the compile raises, and says how to settle the question.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from cudalink.errors import CompileError
from cudalink.nvcc import host_macros, standard
from cudalink.skipping import macros, marking
from cudalink.skipping.files import Line
from cudalink.skipping.hazards import Hazards
from cudalink.skipping.reading import Reader, Unit
from cudalink.skipping.selection import Selection

# Up to this many, every combination of answers is tried. With more, each answer is tried alone, and all together.
_MOST_COMBINATIONS = 64
_MOST_QUESTIONS = 100
_LARGE_NUMBER = 999_999_999
_UNDER_DEFINED = rb"\bdefined\b\s*+(?:\(\s*+\w++\s*+\)|\w++)"
# A library can change its device code if one of these is defined.
_SWITCH_OF_A_LIBRARY = rb"(?:__CUDA|_?CCCL|CUB|CUTE|CUTLASS|THRUST)_\w+"
_OF_THE_C_LIBRARY = "PATH_MAX|NAME_MAX|EOF|BUFSIZ|CLOCKS_PER_SEC|offsetof|_GLIBCXX_\\w+"


class Question(NamedTuple):
    """An unknown that a condition on `line` depends on.

    Each of the `answers` is what follows a macro's name in its definition, or None if the macro is undefined.
    `remedy` is a sentence that tells the user how to settle the question.
    """

    line: Line
    answers: tuple[str | None, ...]
    remedy: str


Assumption = frozenset[tuple[str, str]]


def settle(reader: Reader, select: Callable[[Unit], Selection]) -> Selection:
    """Return the selection of the source's device code. Raise if that depends on something unknown."""
    questions: dict[str, Question] = {}
    units = {Assumption(): reader.read({})}
    unasked = list(units.values())
    while found := {name: question for unit in unasked for name, question in _new_questions(reader, unit, questions)}:
        questions |= found
        if len(questions) > _MOST_QUESTIONS:
            first = next(iter(questions.values()))
            raise CompileError(f"{first.line}: too many conditions test macros of skipped headers. {first.remedy}", "")
        new = {one: reader.read(dict(one)) for one in _assumptions(questions) if one not in units}
        units |= new
        unasked = list(new.values())

    # If nvcc builds the source at all, an assumption that leads to #error is false.
    possible = {one: unit for one, unit in units.items() if not (unit.has_error or unit.failure)}
    by_course = {tuple(unit.course): one for one, unit in reversed(possible.items())}
    first_assumption, *others = [one for one in possible if one in by_course.values()] or [Assumption()]
    if failure := units[first_assumption].failure:
        raise failure
    selection = select(units[first_assumption])
    for assumption in sorted(others, key=len):
        if _device_code_of(select(units[assumption]), questions) != _device_code_of(selection, questions):
            differing = (questions[name] for name in sorted(dict(assumption ^ first_assumption)))
            lines = (
                f"{one.line}: device code depends on a condition that only nvcc can decide. {one.remedy}"
                for one in differing
            )
            raise CompileError(f"Compiling '{reader.job.name}' failed.\n" + "\n".join(lines), "")
    return selection


def _assumptions(questions: Mapping[str, Question]) -> Iterator[Assumption]:
    choices = [question.answers for question in questions.values()]
    combinations: list[tuple[str | None, ...]]
    if math.prod(map(len, choices)) <= _MOST_COMBINATIONS:
        combinations = list(itertools.product(*choices))
    else:
        firsts = tuple(answers[0] for answers in choices)
        combinations = [tuple(answers[-1] for answers in choices)]
        for place, answers in enumerate(choices):
            combinations += ((*firsts[:place], answer, *firsts[place + 1 :]) for answer in answers)
    for combination in combinations:
        yield Assumption(
            (name, answer) for name, answer in zip(questions, combination, strict=True) if answer is not None
        )


def _device_code_of(selection: Selection, questions: Mapping[str, Question]) -> list[object]:
    """Return all that the result depends on, in a form that can be compared."""
    unit = selection.outline.unit
    used = (one for one in selection.kept() if one in selection.used.declarations)
    for_the_device = (
        one
        for one in used
        if not selection.is_host_function(one) or one.is_constant or one.owner or one.name in selection.unevaluated
    )
    tokens = [unit.tokens[index] for one in for_the_device for index in selection.visible(one)]
    directives = (mark.directive for mark in unit.course if mark.directive)
    packing = [one.operand for one in directives if one.name == b"pragma" and one.operand.startswith(b"pack")]
    switches = {
        one for one in unit.definitions if one.name == b"NDEBUG" or re.fullmatch(_SWITCH_OF_A_LIBRARY, one.name)
    }
    switches = {
        one
        for one in switches
        if one.name.decode() not in questions
        and (one.name.startswith((b"_", b"NDEBUG")) or not one.rest.startswith(b"("))
    }
    return [tokens, packing, switches, any(Hazards(selection).messages())]


def _new_questions(reader: Reader, unit: Unit, known: Mapping[str, Question]) -> Iterator[tuple[str, Question]]:
    """Yield the unknowns of the conditions that the preprocessor has evaluated, with all the answers so far."""
    found = dict(known)
    settled = marking.settled_by_options(reader.job)
    for inclusion in unit.inclusions:
        for directive, condition in macros.questions(inclusion.file.directives):
            if directive.start in inclusion.evaluated and directive.name != b"pragma":
                line = inclusion.file.line_at(directive.start)
                for name, question in _questions_in(reader, unit, condition, line):
                    earlier = found.get(name, question)
                    if name not in settled:
                        found[name] = earlier._replace(answers=tuple(dict.fromkeys(earlier.answers + question.answers)))
    return ((name, question) for name, question in found.items() if known.get(name) != question)


def _questions_in(reader: Reader, unit: Unit, condition: bytes, line: Line) -> Iterator[tuple[str, Question]]:
    """Yield each unknown that the condition may depend on, directly or through the user's macros."""
    with_values = unit.source.graph.reached_from(re.findall(rb"\w+", re.sub(_UNDER_DEFINED, b"", condition)))
    words = with_values | set(re.findall(rb"\w+", condition))
    numbers = sorted({int(found[0]) for word in with_values if (found := re.match(rb"[1-9]\d{0,8}", word))})
    dialect = reader.job.settings.get("std") or ""
    texts = b" ".join([condition, *(one.rest for one in unit.definitions if one.name in with_values)])
    for word in sorted(words):
        name = word.decode("latin-1")
        settle_it = f"Pass -D{name}=VALUE if nvcc defines it, or else -U{name}."
        if name in host_macros.versions():
            if word in with_values:
                yield name, _about_a_version(name, numbers, line)
        elif b"__has_builtin" in words and host_macros.only_some_gccs_have(name):
            remedy = f"Only some host compilers have {name}. Test __CUDACC_RTC__ first."
            yield host_macros.GCC_HAS + name, Question(line, (None, " 1"), remedy)
        elif origin := _origin_of(unit, name, has_cpp20=dialect.startswith("c++2")):
            near = [*numbers, *(number + 1 for number in numbers)] if word in with_values else []
            values = [*near, _LARGE_NUMBER]
            is_called = re.search(rb"\b%s\s*\(" % word, texts)
            answers = ("(...) 0", "(...) 1") if is_called else tuple(f" {value}" for value in values)
            include_it = "Include <cuda.h>. " if name == "CUDA_VERSION" else ""
            yield (
                name,
                Question(line, (None, *answers), f"{origin} may define {name}. {include_it or settle_it}".strip()),
            )
    if b"__has_include" in words:
        for name, header in unit.source.probed.items():
            is_unknown = header.path is None and header.row and host_macros.is_installed(name) is None
            if is_unknown and name.encode() in texts:
                remedy = f"It is not known whether <{name}> is installed. Add its folder to include_path, or edit this."
                yield f"<{name}>", Question(line, (None, ""), remedy)


def _about_a_version(name: str, numbers: list[int], line: Line) -> Question:
    """Return the question which version the host compiler has. The default is the newest."""
    versions = host_macros.versions()[name]
    near = [value for number in numbers for value in (number, number + 1) if value in versions]
    # A number such as 120300 may stand for a version too, so every value of a short range is tried then.
    scaled = list(versions) if len(versions) <= len(range(10)) and any(n > versions[-1] * 50 for n in numbers) else []
    answers = dict.fromkeys(f" {value}" for value in (versions[0], *near, *scaled))
    return Question(line, (None, *answers), f"It is the version of the host compiler. Pass -D{name}=VERSION.")


def _origin_of(unit: Unit, name: str, *, has_cpp20: bool) -> str | None:
    """Return what may define the macro under nvcc, or None if the preprocessor has all that could define it."""
    if host_macros.is_of_the_host_compiler(name) or name in standard.implicit_macros():
        return None
    if host_macros.is_unknown_library_feature(name, has_cpp20=has_cpp20) or re.fullmatch(_OF_THE_C_LIBRARY, name):
        return "The host's standard library"
    # Any host header may include the headers of the C library.
    is_of_the_c_library = name.isupper() and name in standard.homes_of_global_names()
    for row, header in unit.skipped_rows:
        if is_of_the_c_library or re.fullmatch(row.macros, name):
            return None if _is_answered(unit, name) else f"The skipped header <{header.name}>"
    return None


def _is_answered(unit: Unit, name: str) -> bool:
    """Return whether the preprocessor got the macro's true definition in place of a host header."""
    heads = (head.partition("(")[0] for row, _ in unit.skipped_rows for head in row.definitions)
    libraries = (library for header in unit.headers if header.row for library in unit.source.libraries_of(header))
    return name in heads or any(name.encode("latin-1") in unit.source.macros_of(library) for library in libraries)
