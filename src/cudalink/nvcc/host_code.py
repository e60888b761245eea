"""Finding the host code in a source that failed: `main`, kernel launches and calls of the runtime."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.backends.base import Job
from cudalink.backends.explain import diagnostics
from cudalink.errors import Diagnostic
from cudalink.formats import cpp

_RUNTIME_CALL = (
    r"cuda(?:Malloc|Free|Mem|Device|Stream|Event|Get|Set|Launch|Func|Occupancy|Peek|Host|Graph|Create|Destroy|Profiler)\w*"
    r"|cu(?:Init|Mem|Launch|Ctx|Module|Device)\w*"
)
_DEVICE_RUNTIME_NAME = (
    r"cuda(?:Stream(?:TailLaunch|FireAndForget|Graph\w+)|GraphSetConditional|GridDependencySynchronize"
    r"|TriggerProgrammaticLaunchCompletion)"
)
_MAIN_OR_LAUNCH = rb"\b(?:int|auto|void)\s+main\s*\(|(?<!operator)<<<"


class HostCode(NamedTuple):
    """`what` completes the sentence "this line ..."."""

    file: str
    line: int
    what: str


class _Main(NamedTuple):
    """The main source under the name that the log gives it. Comments, literals and conditional parts are blank."""

    name: str
    lines: list[bytes]


def reported(job: Job, log: str, *, certain: bool = False) -> HostCode | None:
    """The first host code that the log points at. With `certain`, only what no fallback could mend counts."""
    errors = [found for found in diagnostics.errors_in(log) if found.line]
    if not errors:
        return None
    main = _read_main(job)
    places = [place for error in errors for place in _places_of(error, main, certain=certain)]
    in_main = [place for place in places if place.file == main.name]
    if in_main:
        return min(in_main)._replace(file=job.name)
    return next(iter(places), None)


def in_text(job: Job) -> HostCode | None:
    """The first `main` or launch, for a compile that stopped at an include before it got there."""
    main = _read_main(job)
    return next(_search(job.name, b"\n".join(main.lines), first_line=1), None)


def _places_of(error: Diagnostic, main: _Main, *, certain: bool) -> Iterator[HostCode]:
    file = error.file or ""
    line = error.line or 0
    if name := re.match(rf'identifier "({_DEVICE_RUNTIME_NAME})" is undefined', error.message):
        yield HostCode(file, line, f"uses {name[1]} (in a kernel, that needs #include <cuda_device_runtime_api.h>)")
    elif call := re.match(rf'identifier "({_RUNTIME_CALL})" is undefined', error.message):
        yield HostCode(file, line, f"uses {call[1]}, which only the host has")
    elif "explicitly marked as a __host__ function" in error.message:
        yield HostCode(file, line, "has a __host__ function")
    elif "kernel launch" in error.message and not certain:
        yield HostCode(file, line, "launches a kernel (from a kernel, that needs relocatable_device_code=True)")
    elif "is considered a host function" in error.message and file == main.name:
        yield from _search(file, _function_at(main, line), line)


def _search(file: str, code: bytes, first_line: int) -> Iterator[HostCode]:
    if match := re.search(_MAIN_OR_LAUNCH, code):
        what = "launches a kernel" if match[0] == b"<<<" else "has main()"
        yield HostCode(file, first_line + code.count(b"\n", 0, match.start()), what)


def _function_at(main: _Main, line: int) -> bytes:
    """The text from this line to the end of the function that is declared on it."""
    depth = 0
    taken: list[bytes] = []
    for index in range(line - 1, len(main.lines)):
        text = main.lines[index]
        for mark in re.finditer(rb"[{};]", text):
            depth += {b"{": 1, b"}": -1, b";": 0}[mark[0]]
            # The line can start with the end of something else.
            if depth <= 0 and (taken or b"(" in text[: mark.start()]):
                return b"\n".join([*taken, text[: mark.end()]])
        taken.append(text)
    return b"\n".join(taken)


def _read_main(job: Job) -> _Main:
    name = job.sources[0].name
    text = job.sources[0].data
    first = next(cpp.leading_directives(text), None)
    if first and first.start == 0 and first.name == b"line" and first.operand.startswith(b'1 "'):
        name = first.operand.removeprefix(b"1 ").strip(b'"').decode("utf-8", "replace")
        text = text[first.end :]
    return _Main(name, _unconditional_code(text).split(b"\n"))


def _unconditional_code(text: bytes) -> bytes:
    """The code that no condition can skip, on the lines where it stands."""
    parts = []
    offset = 0
    depth = 0
    for directive in cpp.directives(text):
        if depth == 0:
            parts.append(cpp.blanked(text[offset : directive.start]))
            offset = directive.start
        is_line_marker = not directive.name and directive.operand
        if directive.name == b"line" or is_line_marker:
            # From here on, the log's lines are not those of the text.
            return b"".join(parts)
        parts.append(b"\n" * text.count(b"\n", offset, directive.end))
        offset = directive.end
        if directive.name.startswith(b"if"):
            depth += 1
        elif directive.name == b"endif":
            depth -= 1
    if depth == 0:
        parts.append(cpp.blanked(text[offset:]))
    return b"".join(parts)
