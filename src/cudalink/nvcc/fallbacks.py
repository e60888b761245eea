"""Change a job so that NVRTC compiles a source that was written for nvcc.

A source is first compiled as it is. If that fails, `apply_fallbacks` reads the log and applies each *fallback* that the
errors call for. A fallback is a function from a job and a log to a changed job, or to the same job object if it has
nothing to offer. For example, if ``#include <cstdint>`` is not found, a fallback adds the standard headers to the
include path. So a source that compiles as it is never meets a fallback. The option ``fallbacks=False`` turns them off.

A whole file has to equal nvcc's result even where it would compile as it is, so `for_whole_file` prepares its job
before the first compile.

Nothing here compiles. The retry loop, `_run_attempts` in pipeline/running.py, runs one `Attempt` after another.

The last part of this module detects host code in a source that failed. No fallback can make that compile, so the
retries stop, and advice.py points the user at the line.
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

RunOnce = Callable[[Job, RunOptions], Result]
"""A function that runs a job once, exactly as it is. It raises `NativeFailure` if the compile fails."""

# NVRTC's number for its diagnostic about a narrowing conversion.
_NARROWING = "2361"
# These patterns match NVRTC's errors. A group captures the header or the name at fault.
MISSING_HEADER = r'(?:cannot|could not) open source file "([^"\n]+)"'
MISSING_FROM_STD = r'namespace "std" has no member(?: class)? "(\w+)"'
_UNDEFINED = r'identifier "(\w+)" is undefined'
_NOT_A_TEMPLATE = r"error: (\w+) is not a template"
_ONLY_DECLARED = r'incomplete type "cuda::std::\w+::(array|complex|tuple)<'
_NO_FITTING_OVERLOAD = r'(?:no|more than one) instance of (?:overloaded function|function template) "(?:std::)?(\w+)"'
_MIXES_LONG_AND_LONG_LONG = r'more than one instance of overloaded function "(?:min|max)"'
_AMBIGUOUS_MOVE = r'more than one instance of (?:overloaded function|function template) "(?:std::)?(?:move|forward)"'
# These errors show that a whole file needs libcu++ in place of the light headers.
_NEEDS_MORE_THAN_LIGHT_HEADERS = (
    r'"cuda" has already been declared|invalid redeclaration of type name "cuda"|class "cuda"|type "cuda"'
    r'|no instance of [\w ]+ "(?:std::)?move"|cudalink.light.\w+\.h\(\d+\): error|signaling_NaN'
    r'|"[^"\n]*\bstd::(?:array|pair)<|types are: .*\bstd::(?:array|pair)<'
)
_REDECLARED_IN_ASYNC_COPIES = r"cuda_(?:pipeline|awbarrier)_helpers\.h\(\d+\): error: invalid redeclaration"
# Each macro makes the standard headers leave out a declaration, which fixes the error beside it.
_ERROR_FIXED_BY_MACRO = {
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
# libcu++ defines INFINITY and NAN again, and CUTLASS defines FP_NAN and the other FP_ macros again, all with the same
# values. A program's own byte orders replace the host's. The %s stands for the folder of the standard headers.
_HARMLESS_REDEFINITION = (
    rf'(?m)^.*: warning.* macro "(?:INFINITY|NAN|FP_(?:NAN|INFINITE|ZERO|SUBNORMAL|NORMAL)|{_BYTE_ORDERS})" '
    r"\(declared at line \d+ of %s.*\n(?: .*\n|\n)*"
)
# The prefix with which the standard headers rename these functions. Users should see the names that they wrote.
_RENAMED_FUNCTION = r"\b__cudalink_(?=(?:pow|isfinite|isinf|isnan|signbit)\b)"
_REFUSED_POW = (
    "NVRTC's pow(float, int) and pow(double, int) differ from nvcc's, and cudalink cannot replace them in a file that "
    "has tile code, or its own kernel, type or macro named pow. Write std::pow or powf in this call.\n"
)

# The macro that removes CUDA's operators for each type of 16-bit floats.
_MACRO_OF_TYPE = {
    "half": "__CUDA_NO_HALF_OPERATORS__",
    "half2": "__CUDA_NO_HALF2_OPERATORS__",
    "bfloat16": "__CUDA_NO_BFLOAT16_OPERATORS__",
    "bfloat162": "__CUDA_NO_BFLOAT162_OPERATORS__",
}
# PyTorch builds its extensions with these.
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

# Names that only host code has, and names that look like them but belong to the device runtime.
_RUNTIME_CALL = (
    r"cuda(?:Malloc|Free|Mem|Device|Stream|Event|Get|Set|Launch|Func|Occupancy|Peek|Host|Graph|Create|Destroy"
    r"|Profiler)\w*"
    r"|cu(?:Init|Mem|Launch|Ctx|Module|Device)\w*"
)
_DEVICE_RUNTIME_NAME = (
    r"cuda(?:Stream(?:TailLaunch|FireAndForget|Graph\w+)|GraphSetConditional|GridDependencySynchronize"
    r"|TriggerProgrammaticLaunchCompletion)"
)
_MAIN_OR_LAUNCH = rb"\b(?:int|auto|void)\s+main\s*\(|(?<!operator)<<<"


class Attempt(Protocol):
    """One try at compiling a source: a job to run, which knows what to try next if it fails."""

    @property
    def job(self) -> Job:
        """Return the job to run."""

    @property
    def options(self) -> RunOptions:
        """Return how to run the job."""

    def next_after(self, failure: NativeFailure) -> "Attempt":
        """Return the attempt that answers this failure of the job. Raise if nothing is left to try."""

    def finish(self, result: Result) -> Result:
        """Return the result that the user gets. If this raises NativeFailure, the failure goes to `next_after`."""


class PlainAttempt(NamedTuple):
    """An attempt that skips no host code, and answers a failure with the fallbacks that its log calls for.

    Attributes:
        job: The job to run, with the fallbacks of all earlier attempts.
        options: How to run the job.
    """

    job: Job
    options: RunOptions

    def next_after(self, failure: NativeFailure) -> "PlainAttempt":
        """Return the attempt with more fallbacks. If no fallback is left, raise the failure."""
        changed = apply_fallbacks(self.job, failure.log)
        if changed is None:
            failure.log = without_noise(self.job, failure.log)
            raise failure
        return self._replace(job=changed)

    def finish(self, result: Result) -> Result:
        """Return the result with its log cleaned of the standard headers' noise, and with remarks added."""
        quiet = result._replace(log=without_noise(self.job, result.log))
        return remarks.add_remarks(quiet, self.job)


def apply_fallbacks(job: Job, log: str) -> Job | None:
    """Return the job with every fallback that the log of its failure calls for, or None if no fallback can help."""
    if job.settings.get("fallbacks") is False:
        return None
    if not job.host_code_is_skipped and host_code_in_log(job, log, certain=True):
        return None
    # The faults that these two fix cause many further errors, which would mislead the other fallbacks.
    for fallback in (_use_libcudacxx, _include_async_copies):
        changed = _apply(fallback, job, log)
        if changed is not job:
            return _apply(_include_declaring_headers, changed, log)
    changed = job
    for fallback in (
        _add_standard_folder,
        _add_folder_of_wheel,
        _default_to_device,
        _allow_int128,
        _include_declaring_headers,
        _replace_builtin_move,
        _omit_redeclared_names,
    ):
        changed = _apply(fallback, changed, log)
    if job.host_code_is_skipped:
        for fallback in (_include_toolkit_header, _remove_half_operators, _allow_narrowing):
            changed = _apply(fallback, changed, log)
    if changed is job:
        changed = _apply(_define_gnu_spellings, job, log)
    if changed is job:
        return None
    return changed


def _apply(fallback: Callable[[Job, str], Job], job: Job, log: str) -> Job:
    """Apply one fallback. If it changes the job, add the fallback's name to the job's `fallbacks`."""
    changed = fallback(job, log)
    if changed is job:
        return job
    return replace(changed, fallbacks=(*job.fallbacks, _NAMES_IN_REPORTS[fallback]))


def for_whole_file(job: Job, words: Set[str]) -> Job:
    """Return the job with what nvcc gives every source without an include, so that its first compile is right.

    `words` are the identifiers in the kept code and in the name expressions, and their qualified pairs such as
    ``std::min``. The job's sources must be the kept code.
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
    if implicit.uses_thrust_complex(code):
        job = standard.with_folder(job, standard.path_of(standard.THRUST_STREAMS_FOLDER))
    for option in implicit.options_for(code):
        job = standard.with_option_on(job, option)
    return job


def with_device_as_default(job: Job) -> Job:
    """Return the job with ``__device__`` as the default for functions, unless its options forbid that."""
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
    return diagnostics.without_hint(remarks.with_pow_remarks(log))


# The fallbacks, in the order in which `apply_fallbacks` tries them. Each is followed by its helpers.


def _use_libcudacxx(job: Job, log: str) -> Job:
    """Replace a whole file's light headers with libcu++, if the file turns out to need more than they declare."""
    if standard.LIGHT not in job.settings.texts("define_macro"):
        return job
    string_functions = standard.names_in_std("cstring").intersection(re.findall(_UNDEFINED, log))
    missing = (*_names_missing_from_std(job, log), *string_functions)
    if re.search(_NEEDS_MORE_THAN_LIGHT_HEADERS, log) or any(map(standard.is_only_in_libcudacxx, missing)):
        return standard.without_macro(job, standard.LIGHT)
    return job


def _names_missing_from_std(job: Job, log: str) -> list[str]:
    """Return the names that the source seems to expect in std, and that NVRTC did not find.

    In a whole file with ``using namespace std``, that includes the names which have no ``std::``.
    """
    names = re.findall(MISSING_FROM_STD, log)
    if standard.is_whole_file(job) and any(implicit.has_using_namespace_std(source.data) for source in job.sources):
        for error in (_UNDEFINED, _NOT_A_TEMPLATE, _NO_FITTING_OVERLOAD):
            names += re.findall(error, log)
    return names


def _include_async_copies(job: Job, log: str) -> Job:
    """Read the toolkit's headers for asynchronous copies first, if their uint64_t conflicts with a whole file's."""
    if standard.is_whole_file(job) and re.search(_REDECLARED_IN_ASYNC_COPIES, log):
        return standard.with_standard_headers(job, standard.ASYNC_COPIES)
    return job


def _add_standard_folder(job: Job, log: str) -> Job:
    """Search the standard headers, if they have a header that is missing."""
    missing = re.search(MISSING_HEADER, log)
    if missing is not None and standard.has_header(missing[1]):
        return standard.with_standard_headers(job)
    return job


def _add_folder_of_wheel(job: Job, log: str) -> Job:
    """Search another of NVIDIA's wheels, such as cuRAND's, if it has a header that is missing."""
    missing = re.search(MISSING_HEADER, log)
    if missing is None or standard.has_header(missing[1]):
        return job
    if folder := wheels.folder_with_header(missing[1], libraries.major_of(libraries.require("nvrtc"))):
        return standard.with_folder(job, folder)
    return job


def _default_to_device(job: Job, log: str) -> Job:
    """Treat functions that lack ``__device__`` as device functions, if NVRTC suggests that."""
    # Without its option a tile kernel looks like a plain function, which this would turn into dead code.
    if "Consider using -default-device" not in log or has_unparsed_tile_code(job, log):
        return job
    return with_device_as_default(job)


def _allow_int128(job: Job, log: str) -> Job:
    """Allow __int128, if NVRTC suggests that."""
    if '"--device-int128" flag' not in log:
        return job
    return standard.with_option_on(job, "device_int128")


def _include_declaring_headers(job: Job, log: str) -> Job:
    """Include the header of each standard name that the source uses without an include, as nvcc allows."""
    in_std = standard.homes_of_names_in_std()
    wanted = {standard.homes_of_global_names().get(name) for name in re.findall(_UNDEFINED, log)}
    # The host headers that were skipped in a whole file may have included any header of the C++ library.
    home_of = standard.home_in_std if standard.is_whole_file(job) else in_std.get
    wanted.update(map(home_of, _names_missing_from_std(job, log)), re.findall(_ONLY_DECLARED, log))
    for name in re.findall(_UNDEFINED, log) + re.findall(_NO_FITTING_OVERLOAD, log):
        if in_std.get(name) == "cmath":
            wanted.add("cmath")
    if re.search(_MIXES_LONG_AND_LONG_LONG, log):
        wanted.add(standard.MIXED_INTEGERS)
    if _may_lack_host_macros(job, log):
        wanted.add(standard.HOST_MACROS)
    if homes := sorted(filter(None, wanted)):
        return standard.with_standard_headers(job, *homes)
    return job


def _may_lack_host_macros(job: Job, log: str) -> bool:
    """Return whether the source stopped at an #error, perhaps because it cannot detect the host's byte order."""
    file = diagnostics.file_with_error_directive(log)
    return file is not None and _uses_macro_of(job, standard.HOST_MACROS, read_or_empty(file))


def _uses_macro_of(job: Job, header: str, more: bytes) -> bool:
    """Return whether one of the header's macros is in the job's sources, or in the text `more`."""
    words = re.findall(rb"\w+", b" ".join([more, *(source.data for source in job.sources)]))
    return not standard.macros_of(header).isdisjoint(map(bytes.decode, words))


def _replace_builtin_move(job: Job, log: str) -> Job:
    """Replace NVRTC's own std::move, which is ambiguous with that of libcu++ under ``using namespace std``."""
    if not re.search(_AMBIGUOUS_MOVE, log) or job.settings.get("builtin_move_forward") is not None:
        return job
    return standard.with_standard_headers(job, standard.MOVE_AND_FORWARD).with_options(builtin_move_forward=False)


def _omit_redeclared_names(job: Job, log: str) -> Job:
    """Make the standard headers leave out each name that the source declares in its own way, such as ``int64_t``."""
    wanted = [macro for macro, error in _ERROR_FIXED_BY_MACRO.items() if re.search(error, log)]
    wanted += [f"__CUDALINK_OWN_{name}" for name in _byte_orders_declared(job, log)]
    return standard.with_macros(job, wanted)


def _byte_orders_declared(job: Job, log: str) -> list[str]:
    """Return the byte orders that the source seems to declare itself, as in ``enum { BIG_ENDIAN }``.

    The host's macro of the same name turns such a name into a number, which is a syntax error.
    """
    if STANDARD_FOLDER not in job.toolkit_dirs:
        return []
    lines = SourceLines(job, log)
    errors = (found for found in diagnostics.parse_log(log) if re.match(_NUMBER_FOR_A_NAME, found.message))
    code = b" ".join(text for error in errors for text in lines.code_at(error))
    return sorted(set(re.findall(_BYTE_ORDERS, code.decode(errors="replace"))))


def _include_toolkit_header(job: Job, log: str) -> Job:
    """Include the header of an undefined name such as ``half``, or of a function of the device runtime."""
    if re.search(f'identifier "{implicit.RUNTIME_NAME}" is undefined', log):
        job = standard.with_standard_headers(job, standard.DEVICE_RUNTIME)
    homes = map(implicit.toolkit_header_declaring, re.findall(_UNDEFINED, log))
    return standard.with_toolkit_headers(job, sorted(set(filter(None, homes))))


def _remove_half_operators(job: Job, log: str) -> Job:
    """Remove CUDA's operators for 16-bit floats, if they conflict with those of the source or of PyTorch's types.

    PyTorch builds its extensions with macros that remove those operators. So extensions define their own, and users who
    compile such a file do not know that it needs the macros.
    """
    # A macro that the user has undefined stays undefined, because that option wins over a definition.
    return standard.with_macros(job, _macros_against_half_conflicts(log))


def _macros_against_half_conflicts(log: str) -> list[str]:
    """Return the macros that remove those of CUDA's operators and conversions which caused errors in the log."""
    macros = [macro for name, macro in _MACRO_OF_TYPE.items() if _has_conflicting_operators(name, log)]
    if any(re.search(_TYPE_OF_PYTORCH, message) for message in re.findall(_AMBIGUITY, log)):
        macros += _MACROS_OF_PYTORCH
    return list(dict.fromkeys(macros))


def _has_conflicting_operators(type_name: str, log: str) -> bool:
    """Return whether the log shows two operators for the type that cannot both exist."""
    line_with_operator = rf".*\boperator\s*[^\w\s(]+\s*\([^()\n]*\b(?:__|nv_|__nv_)?{type_name}\b.*"
    # The operator is named in the message, or in the line of source below it.
    is_defined_twice = re.search(rf"error: (?=.*(?:{_DEFINED_TWICE}))(?:.*\n)?{line_with_operator}", log)
    is_ambiguous = re.search(rf"error: more than one operator .*\n{line_with_operator}\n{line_with_operator}", log)
    return bool(is_defined_twice or is_ambiguous)


def _allow_narrowing(job: Job, log: str) -> Job:
    """Turn the error for a narrowing conversion, as in ``dim3 size{n, n}``, into the warning that nvcc gives."""
    chosen = [number for field in ("diag_warn", "diag_error", "diag_suppress") for number in job.settings.texts(field)]
    if "error: invalid narrowing conversion" not in log or _NARROWING in chosen:
        return job
    return job.with_options(diag_warn=(*job.settings.fields.get("diag_warn", ()), _NARROWING))


def _define_gnu_spellings(job: Job, log: str) -> Job:
    """Define GCC's keywords and built-ins if the source uses any. No fixed error shows that, so this comes last."""
    if not _uses_macro_of(job, standard.GNU_SPELLINGS, log.encode(errors="replace")):
        return job
    return standard.with_standard_headers(job, standard.GNU_SPELLINGS)


# What `BuildReport.fallbacks` calls each fallback. docs/sources.md lists these names.
_NAMES_IN_REPORTS: dict[Callable[[Job, str], Job], str] = {
    _use_libcudacxx: "standard headers",
    _include_async_copies: "standard headers",
    _add_standard_folder: "standard headers",
    _add_folder_of_wheel: "headers of another wheel",
    _default_to_device: "device as default execution space",
    _allow_int128: "int128",
    _include_declaring_headers: "standard headers",
    _replace_builtin_move: "standard headers",
    _omit_redeclared_names: "standard headers",
    _include_toolkit_header: "toolkit headers",
    _remove_half_operators: "no half operators",
    _allow_narrowing: "narrowing allowed",
    _define_gnu_spellings: "GNU spellings",
}


# Detecting host code: `main`, kernel launches and calls of CUDA's runtime.


class HostCodeLine(NamedTuple):
    """A line of host code, for an error message.

    Attributes:
        file: The name of its file.
        line: Its line number, from 1.
        what: Completes the sentence "this line ...", as "launches a kernel" does.
    """

    file: str
    line: int
    what: str


class _MainSource(NamedTuple):
    """The job's main source, prepared for a search for host code.

    Attributes:
        name: The name that the log gives the source.
        lines: Its lines. Comments, literals, directives and all code inside an ``#if`` are blank.
    """

    name: str
    lines: list[bytes]


def host_code_in_log(job: Job, log: str, *, certain: bool = False) -> HostCodeLine | None:
    """Return the first host code that the errors in the log point at, or None.

    The main source comes before its headers. With `certain`, an error about a kernel launch does not count, because the
    launch may be in device code.
    """
    errors = [found for found in diagnostics.errors_in(log) if found.line]
    if not errors:
        return None
    main = _read_main(job)
    places = [place for error in errors for place in _host_code_behind(error, main, certain=certain)]
    in_main = [place for place in places if place.file == main.name]
    if in_main:
        return min(in_main)._replace(file=job.name)
    return next(iter(places), None)


def host_code_in_text(job: Job) -> HostCodeLine | None:
    """Return the first ``main`` or kernel launch in the main source's text, or None.

    This is for a compile that stopped at an include, so that its log says nothing about the code.
    """
    main = _read_main(job)
    return next(_find_main_or_launch(job.name, b"\n".join(main.lines), first_line=1), None)


def _host_code_behind(error: Diagnostic, main: _MainSource, *, certain: bool) -> Iterator[HostCodeLine]:
    """Yield the host code that this error points at, if any."""
    file = error.file or ""
    line = error.line or 0
    if name := re.match(rf'identifier "({_DEVICE_RUNTIME_NAME})" is undefined', error.message):
        yield HostCodeLine(file, line, f"uses {name[1]} (in a kernel, that needs #include <cuda_device_runtime_api.h>)")
    elif call := re.match(rf'identifier "({_RUNTIME_CALL})" is undefined', error.message):
        yield HostCodeLine(file, line, f"uses {call[1]}, which only the host has")
    elif "explicitly marked as a __host__ function" in error.message:
        yield HostCodeLine(file, line, "has a __host__ function")
    elif "kernel launch" in error.message and not certain:
        yield HostCodeLine(file, line, "launches a kernel (from a kernel, that needs relocatable_device_code=True)")
    elif "is considered a host function" in error.message and file == main.name:
        yield from _find_main_or_launch(file, _function_at(main, line), line)


def _find_main_or_launch(file: str, code: bytes, first_line: int) -> Iterator[HostCodeLine]:
    """Yield the first ``main`` or kernel launch, if any, in code that starts on the line `first_line` of the file."""
    if match := re.search(_MAIN_OR_LAUNCH, code):
        what = "launches a kernel" if match[0] == b"<<<" else "has main()"
        yield HostCodeLine(file, first_line + code.count(b"\n", 0, match.start()), what)


def _function_at(main: _MainSource, line: int) -> bytes:
    """Return the text from this line to the end of the function that is declared on it."""
    depth = 0
    taken: list[bytes] = []
    for index in range(line - 1, len(main.lines)):
        text = main.lines[index]
        for mark in re.finditer(rb"[{};]", text):
            depth += {b"{": 1, b"}": -1, b";": 0}[mark[0]]
            # The first line can start with the end of an earlier declaration, which has to be passed over.
            if depth <= 0 and (taken or b"(" in text[: mark.start()]):
                return b"\n".join([*taken, text[: mark.end()]])
        taken.append(text)
    return b"\n".join(taken)


def _read_main(job: Job) -> _MainSource:
    """Return the main source. A source that is compiled for a debugger starts with a ``#line``, which renames it."""
    name = job.sources[0].name
    text = job.sources[0].data
    first = next(lexer.leading_directives(text), None)
    if first and first.start == 0 and first.name == b"line" and first.operand.startswith(b'1 "'):
        name = first.operand.removeprefix(b"1 ").strip(b'"').decode("utf-8", "replace")
        text = text[first.end :]
    return _MainSource(name, _unconditional_code(text).split(b"\n"))


def _unconditional_code(text: bytes) -> bytes:
    """Return the code that is outside every ``#if``, on its original lines. It stops at a ``#line``."""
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
