"""Change a job so that NVRTC compiles a source that was written for nvcc.

`next_attempt` reads the log of a failed compile. Each fallback answers one kind of error in it, so a source that
compiles as it is never meets a fallback. A whole file has to equal nvcc's result even where it would compile as it is,
so `for_whole_file` prepares its job before the first compile.
"""

import re
from collections.abc import Callable, Iterator, Set
from dataclasses import replace
from typing import NamedTuple, Protocol

from cudalink.backends import diagnostics
from cudalink.backends.base import Job, NativeFailure, Result, RunOptions
from cudalink.backends.compile_errors import SourceLines
from cudalink.cpp import lexer
from cudalink.errors import Diagnostic
from cudalink.files import read_or_empty
from cudalink.nvcc import STANDARD_FOLDER, implicit, remarks, standard
from cudalink.toolchain import libraries, wheels

# Detect code that compiles only without CUDA's operators for 16-bit floats.
#
# PyTorch builds its extensions with macros that remove those operators. So extensions define their own, and users who
# compile such a file do not know that it needs the macros.

_MACRO_OF_TYPE = {
    "half": "__CUDA_NO_HALF_OPERATORS__",
    "half2": "__CUDA_NO_HALF2_OPERATORS__",
    "bfloat16": "__CUDA_NO_BFLOAT16_OPERATORS__",
    "bfloat162": "__CUDA_NO_BFLOAT162_OPERATORS__",
}
_MACROS_OF_PYTORCH = (
    "__CUDA_NO_HALF_OPERATORS__",
    "__CUDA_NO_HALF2_OPERATORS__",
    "__CUDA_NO_HALF_CONVERSIONS__",
    "__CUDA_NO_BFLOAT16_CONVERSIONS__",
)
_DEFINED_TWICE = "has already been defined|cannot overload functions|is incompatible with"
# This matches a whole message, with its indented lines.
_AMBIGUITY = r"error: more than one .*+(?:\n .*+)*+"
_TYPE_OF_PYTORCH = r"\b(?:c10|at)::(?:Half|BFloat16)\b"


def macros_for(log: str) -> list[str]:
    """Return the macros that remove the operators and conversions which caused errors in the log."""
    macros = [macro for name, macro in _MACRO_OF_TYPE.items() if _has_conflict(name, log)]
    if any(re.search(_TYPE_OF_PYTORCH, message) for message in re.findall(_AMBIGUITY, log)):
        macros += _MACROS_OF_PYTORCH
    return list(dict.fromkeys(macros))


def _has_conflict(type_name: str, log: str) -> bool:
    """Return whether the log shows two operators for the type that cannot both exist."""
    line_with_operator = rf".*\boperator\s*[^\w\s(]+\s*\([^()\n]*\b(?:__|nv_|__nv_)?{type_name}\b.*"
    # The operator is named in the message, or in the line of source below it.
    is_defined_twice = re.search(rf"error: (?=.*(?:{_DEFINED_TWICE}))(?:.*\n)?{line_with_operator}", log)
    is_ambiguous = re.search(rf"error: more than one operator .*\n{line_with_operator}\n{line_with_operator}", log)
    return bool(is_defined_twice or is_ambiguous)


# Finding the host code in a source that failed: `main`, kernel launches and calls of the runtime.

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
    first = next(lexer.leading_directives(text), None)
    if first and first.start == 0 and first.name == b"line" and first.operand.startswith(b'1 "'):
        name = first.operand.removeprefix(b"1 ").strip(b'"').decode("utf-8", "replace")
        text = text[first.end :]
    return _Main(name, _unconditional_code(text).split(b"\n"))


def _unconditional_code(text: bytes) -> bytes:
    """The code that no condition can skip, on the lines where it stands."""
    parts = []
    offset = 0
    depth = 0
    for directive in lexer.directives(text):
        if depth == 0:
            parts.append(lexer.blanked(text[offset : directive.start]))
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
        parts.append(lexer.blanked(text[offset:]))
    return b"".join(parts)


# Change a job so that NVRTC compiles a source that was written for nvcc.

_NARROWING = "2361"
MISSING_HEADER = r'(?:cannot|could not) open source file "([^"\n]+)"'
MISSING_FROM_STD = r'namespace "std" has no member(?: class)? "(\w+)"'
UNDEFINED = r'identifier "(\w+)" is undefined'
_NOT_A_TEMPLATE = r"error: (\w+) is not a template"
_ONLY_DECLARED = r'incomplete type "cuda::std::\w+::(array|complex|tuple)<'
_NO_FITTING_OVERLOAD = r'(?:no|more than one) instance of (?:overloaded function|function template) "(?:std::)?(\w+)"'
_MIXES_LONG_AND_LONG_LONG = r'more than one instance of overloaded function "(?:min|max)"'
_AMBIGUOUS_MOVE = r'more than one instance of (?:overloaded function|function template) "(?:std::)?(?:move|forward)"'
_NEEDS_MORE_THAN_LIGHT_HEADERS = (
    r'"cuda" has already been declared|invalid redeclaration of type name "cuda"|class "cuda"|type "cuda"'
    r'|no instance of [\w ]+ "(?:std::)?move"|cudalink.light.\w+\.h\(\d+\): error|signaling_NaN'
    r'|"[^"\n]*\bstd::(?:array|pair)<|types are: .*\bstd::(?:array|pair)<'
)
_REDECLARED_IN_ASYNC_COPIES = r"cuda_(?:pipeline|awbarrier)_helpers\.h\(\d+\): error: invalid redeclaration"
# Each macro keeps the standard headers from causing its error.
_GIVING_WAY = {
    "__CUDALINK_OWN_OFF_T": 'error: invalid redeclaration of type name "off_t"',
    "__CUDALINK_OWN_TIME_T": 'error: invalid redeclaration of type name "time_t"',
    "__CUDALINK_OWN_INT64_T": 'error: invalid redeclaration of type name "(?:int64_t|intptr_t)"',
    "__CUDALINK_OWN_UINT64_T": 'error: invalid redeclaration of type name "(?:uint64_t|uintptr_t)"',
    "__CUDALINK_OWN_POW_OF_DOUBLE": r'error: function "pow\(double, int\)" has already been defined',
    "__CUDALINK_OWN_POW_OF_FLOAT": r'error: function "pow\(float, int\)" has already been defined',
    "__CUDALINK_UNMARKED_POW": r'error.*: function "pow\(float, int\)"(?! has)',
}
# These are the host's macros whose names are not reserved, so that a program may have its own use for them.
_BYTE_ORDERS = r"\b(?:(?:LITTLE|BIG|PDP)_ENDIAN|BYTE_ORDER)\b"
_NUMBER_FOR_A_NAME = r'expected (?:an identifier|a "\)"|a "," or ">")'
# libcu++ defines INFINITY and NAN again, and CUTLASS defines FP_NAN and its kin again, all with the same values.
# A program's own byte orders replace the host's.
_HARMLESS_REDEFINITION = (
    rf'(?m)^.*: warning.* macro "(?:INFINITY|NAN|FP_(?:NAN|INFINITE|ZERO|SUBNORMAL|NORMAL)|{_BYTE_ORDERS})" '
    r"\(declared at line \d+ of %s.*\n(?: .*\n|\n)*"
)
_RENAMED_FUNCTION = r"\b__cudalink_(?=(?:pow|isfinite|isinf|isnan|signbit)\b)"
_REFUSED_POW = (
    "NVRTC's pow(float, int) and pow(double, int) differ from nvcc's, and cudalink cannot replace them in a file that "
    "has tile code, or its own kernel, type or macro named pow. Write std::pow or powf in this call.\n"
)


def for_whole_file(job: Job, words: Set[str]) -> Job:
    """Return the job with what nvcc gives every source without an include, so that its first compile is right.

    `words` are the identifiers of the kept code and of the name expressions, and their pairs such as ``std::min``.
    The job's sources must be the kept code.
    """
    # The standard headers need C++11.
    if job.settings.get("fallbacks") is False or job.settings.get("std") == "c++03":
        return job
    code = implicit.KeptCode(words, (source.data for source in job.sources), job.settings.texts("pre_include"))
    headers = implicit.standard_headers_for(code)
    # The user's includes have been resolved already, and the standard headers look for one another in their folders.
    job = replace(job, settings=job.settings.without("no_source_include"))
    job = standard.with_standard_headers(job, standard.WHOLE_FILE, *headers)
    job = standard.with_toolkit_headers(job, implicit.toolkit_headers_for(code))
    job = standard.with_macros(job, implicit.macros_for(code, headers, is_relocatable=job.is_relocatable))
    if implicit.has_thrusts_complex(code):
        job = standard.with_folder(job, standard.path_of(standard.THRUSTS_STREAMS))
    for option in implicit.options_for(code):
        job = standard.with_option_on(job, option)
    return job


def next_attempt(job: Job, log: str) -> Job | None:
    """Return the job with every fallback that the log calls for, or None if the job has them all already."""
    if job.settings.get("fallbacks") is False:
        return None
    if not job.host_code_is_skipped and reported(job, log, certain=True):
        return None
    # After these two faults, the log has many errors that follow from them and that would mislead other fallbacks.
    for fallback in (_use_libcudacxx, _include_async_copies):
        if (helped := fallback(job, log)) is not job:
            return _include_home(helped, log)
    for fallback in (_add_folder, _default_to_device, _allow_int128, _include_home, _use_one_move, _give_way):
        helped = fallback(helped, log)
    if job.host_code_is_skipped:
        for fallback in (_include_toolkit_header, _remove_half_operators, _allow_narrowing):
            helped = fallback(helped, log)
    if helped is job:
        helped = _spell_as_gnu(job, log)
    return None if helped is job else helped


def with_device_as_default(job: Job) -> Job:
    """Return the job with unmarked functions taken for device functions, unless its options forbid that."""
    if job.settings.get("fallbacks") is False:
        return job
    return standard.with_option_on(job, "device_as_default_execution_space")


def has_unparsed_tile_code(job: Job, log: str) -> bool:
    """Return whether the log shows a tile kernel in a job that lacks the option for tile code."""
    if job.settings.is_on("tile"):
        return False
    # The word counts only in a line of the source, which the log indents. NVRTC's own messages have it too.
    return "Tile constructs is not enabled" in log or re.search(r"(?m)^ .*\b__tile_global__\b", log) is not None


def without_noise(job: Job, log: str) -> str:
    """Return the log without the warnings and the internal names that the standard headers cause."""
    if STANDARD_FOLDER not in job.toolkit_dirs:
        return log
    log = re.sub(_HARMLESS_REDEFINITION % re.escape(STANDARD_FOLDER), "", log)
    log = re.sub(_RENAMED_FUNCTION, "", log)
    if re.search(r'(?m)^ +function "__cudalink_refused::pow', log) and _REFUSED_POW not in log:
        log += _REFUSED_POW
    return diagnostics.without_hint(remarks.about_pow(log))


def _add_folder(job: Job, log: str) -> Job:
    """Search the standard headers, or another of NVIDIA's wheels, for a header that is missing."""
    missing = re.search(MISSING_HEADER, log)
    if missing is None:
        return job
    if standard.has(missing[1]):
        return standard.with_standard_headers(job)
    if folder := wheels.folder_of(missing[1], libraries.major_of(libraries.require("nvrtc"))):
        return standard.with_folder(job, folder)
    return job


def _default_to_device(job: Job, log: str) -> Job:
    """Take unmarked functions for device functions, if NVRTC suggests that."""
    # Without its option a tile kernel looks like a plain function, which this would turn into dead code.
    if "Consider using -default-device" not in log or has_unparsed_tile_code(job, log):
        return job
    return with_device_as_default(job)


def _allow_narrowing(job: Job, log: str) -> Job:
    """Make a narrowing conversion in braces, as in ``dim3 size{n, n}``, the warning that it is under nvcc."""
    chosen = [number for field in ("diag_warn", "diag_error", "diag_suppress") for number in job.settings.texts(field)]
    if "error: invalid narrowing conversion" not in log or _NARROWING in chosen:
        return job
    return job.with_options(diag_warn=(*job.settings.fields.get("diag_warn", ()), _NARROWING))


def _allow_int128(job: Job, log: str) -> Job:
    """Allow __int128, if NVRTC suggests that."""
    return standard.with_option_on(job, "device_int128") if '"--device-int128" flag' in log else job


def _missing_from_std(job: Job, log: str) -> list[str]:
    """Return the names that the source seems to expect in std. Only in a whole file do unqualified names count."""
    names = re.findall(MISSING_FROM_STD, log)
    if standard.is_whole_file(job) and any(implicit.opens_std(source.data) for source in job.sources):
        for error in (UNDEFINED, _NOT_A_TEMPLATE, _NO_FITTING_OVERLOAD):
            names += re.findall(error, log)
    return names


def _include_home(job: Job, log: str) -> Job:
    """Include the header of each standard name that the source uses without an include, as nvcc allows."""
    in_std = standard.homes_of_names_in_std()
    wanted = {standard.homes_of_global_names().get(name) for name in re.findall(UNDEFINED, log)}
    # The host headers that a whole file had may have included any header of the C++ library.
    home_of = standard.home_in_std if standard.is_whole_file(job) else in_std.get
    wanted.update(map(home_of, _missing_from_std(job, log)), re.findall(_ONLY_DECLARED, log))
    for name in re.findall(UNDEFINED, log) + re.findall(_NO_FITTING_OVERLOAD, log):
        if in_std.get(name) == "cmath":
            wanted.add("cmath")
    if re.search(_MIXES_LONG_AND_LONG_LONG, log):
        wanted.add(standard.MIXED_INTEGERS)
    if _stops_for_want_of_host_macros(job, log):
        wanted.add(standard.HOST_MACROS)
    if homes := sorted(filter(None, wanted)):
        return standard.with_standard_headers(job, *homes)
    return job


def _use_libcudacxx(job: Job, log: str) -> Job:
    """Replace a whole file's light headers with libcu++, if the file turns out to need more than they declare."""
    if standard.LIGHT not in job.settings.texts("define_macro"):
        return job
    string_functions = standard.names_in_std("cstring").intersection(re.findall(UNDEFINED, log))
    missing = (*_missing_from_std(job, log), *string_functions)
    if re.search(_NEEDS_MORE_THAN_LIGHT_HEADERS, log) or any(map(standard.is_only_in_libcudacxx, missing)):
        return standard.without_macro(job, standard.LIGHT)
    return job


def _include_async_copies(job: Job, log: str) -> Job:
    """Read the toolkit's headers for asynchronous copies first, if their uint64_t conflicts with a whole file's."""
    if standard.is_whole_file(job) and re.search(_REDECLARED_IN_ASYNC_COPIES, log):
        return standard.with_standard_headers(job, standard.ASYNC_COPIES)
    return job


def _include_toolkit_header(job: Job, log: str) -> Job:
    """Include the header of an undefined name such as ``half``, or of a function of the device runtime."""
    if re.search(f'identifier "{implicit.NAME_OF_THE_RUNTIME}" is undefined', log):
        job = standard.with_standard_headers(job, standard.DEVICE_RUNTIME)
    homes = map(implicit.toolkit_header_with, re.findall(UNDEFINED, log))
    return standard.with_toolkit_headers(job, sorted(set(filter(None, homes))))


def _remove_half_operators(job: Job, log: str) -> Job:
    """Remove CUDA's operators for 16-bit floats, if they conflict with those of the source or of PyTorch's types."""
    # A macro that the user has undefined stays undefined, because that option wins over a definition.
    return standard.with_macros(job, macros_for(log))


def _stops_for_want_of_host_macros(job: Job, log: str) -> bool:
    """Return whether the source stopped at an #error, perhaps because it cannot detect the host's byte order."""
    file = diagnostics.file_with_error_directive(log, job.name)
    return file is not None and _mentions(job, standard.HOST_MACROS, read_or_empty(file))


def _mentions(job: Job, header: str, more: bytes) -> bool:
    """Return whether one of the header's macros is in the job's sources, or in the text `more`."""
    words = re.findall(rb"\w+", b" ".join([more, *(source.data for source in job.sources)]))
    return not standard.macros_of(header).isdisjoint(map(bytes.decode, words))


def _spell_as_gnu(job: Job, log: str) -> Job:
    """Define GNU's spellings if the source has one. No particular error shows that need, so this is tried last."""
    if not _mentions(job, standard.GNU_SPELLINGS, log.encode(errors="replace")):
        return job
    return standard.with_standard_headers(job, standard.GNU_SPELLINGS)


def _use_one_move(job: Job, log: str) -> Job:
    """Replace NVRTC's own std::move, which is ambiguous with that of libcu++ under ``using namespace std``."""
    if not re.search(_AMBIGUOUS_MOVE, log) or job.settings.get("builtin_move_forward") is not None:
        return job
    return standard.with_standard_headers(job, standard.ONE_MOVE).with_options(builtin_move_forward=False)


def _give_way(job: Job, log: str) -> Job:
    """Make the standard headers leave out each name that the source declares in its own way."""
    wanted = [macro for macro, error in _GIVING_WAY.items() if re.search(error, log)]
    wanted += [f"__CUDALINK_OWN_{name}" for name in _byte_orders_declared(job, log)]
    return standard.with_macros(job, wanted)


def _byte_orders_declared(job: Job, log: str) -> list[str]:
    """Return the names that the source seems to declare, as ``enum { BIG_ENDIAN }`` does, but that became numbers."""
    if STANDARD_FOLDER not in job.toolkit_dirs:
        return []
    lines = SourceLines(job, log)
    errors = (found for found in diagnostics.parse(log, job.name) if re.match(_NUMBER_FOR_A_NAME, found.message))
    code = b" ".join(text for error in errors for text in lines.code_at(error))
    return sorted(set(re.findall(_BYTE_ORDERS, code.decode(errors="replace"))))


# One try at compiling a source, and the choice of the next try. The loop itself is in `cudalink.build.retrying`.

RunOnce = Callable[[Job, RunOptions], Result]
"""Runs a job exactly as it is. Raises `NativeFailure`."""


class Attempt(Protocol):
    """A job to run, which knows what to try next if it fails."""

    @property
    def job(self) -> Job:
        """Return the job to run."""

    @property
    def options(self) -> RunOptions:
        """Return how to run the job."""

    def next_after(self, failure: NativeFailure) -> "Attempt":
        """Return the attempt that answers this failure of the job. Raise if nothing is left to try."""

    def finish(self, result: Result) -> Result:
        """Turn the result of the job into the result that the user gets."""


class PlainAttempt(NamedTuple):
    """An attempt to compile the whole source, which answers a failure with the fallbacks that its log calls for."""

    job: Job
    options: RunOptions

    def next_after(self, failure: NativeFailure) -> "PlainAttempt":
        helped = next_attempt(self.job, failure.log)
        if helped is None:
            failure.log = without_noise(self.job, failure.log)
            raise failure
        return self._replace(job=helped)

    def finish(self, result: Result) -> Result:
        quiet = result._replace(log=without_noise(self.job, result.log))
        return remarks.added_to(quiet, self.job)
