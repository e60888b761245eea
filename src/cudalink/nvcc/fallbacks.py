"""Change a job so that NVRTC compiles a source that was written for nvcc.

`next_attempt` reads the log of a failed compile. Each fallback answers one kind of error in it, so a source that
compiles as it is never meets a fallback. A whole file has to equal nvcc's result even where it would compile as it is,
so `for_whole_file` prepares its job before the first compile.
"""

import re
from collections.abc import Set
from dataclasses import replace

from cudalink.backends.base import Job
from cudalink.backends.explain import diagnostics
from cudalink.backends.explain.source_lines import SourceLines
from cudalink.formats.files import read_or_empty
from cudalink.nvcc import STANDARD_FOLDER, half_operators, host_code, implicit, job_edits, kept_code, remarks, standard
from cudalink.toolchain import header_wheels, libraries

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
    code = kept_code.KeptCode(words, (source.data for source in job.sources), job.settings.texts("pre_include"))
    headers = implicit.standard_headers_for(code)
    # The user's includes have been resolved already, and the standard headers look for one another in their folders.
    job = replace(job, settings=job.settings.without("no_source_include"))
    job = job_edits.with_standard_headers(job, standard.WHOLE_FILE, *headers)
    job = job_edits.with_toolkit_headers(job, implicit.toolkit_headers_for(code))
    job = job_edits.with_macros(job, implicit.macros_for(code, headers, is_relocatable=job.is_relocatable))
    if implicit.has_thrusts_complex(code):
        job = job_edits.with_folder(job, standard.path_of(standard.THRUSTS_STREAMS))
    for option in implicit.options_for(code):
        job = job_edits.with_option_on(job, option)
    return job


def next_attempt(job: Job, log: str) -> Job | None:
    """Return the job with every fallback that the log calls for, or None if the job has them all already."""
    if job.settings.get("fallbacks") is False:
        return None
    if not job.host_code_is_skipped and host_code.reported(job, log, certain=True):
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
    return job_edits.with_option_on(job, "device_as_default_execution_space")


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
        return job_edits.with_standard_headers(job)
    if folder := header_wheels.folder_of(missing[1], libraries.major_of(libraries.require("nvrtc"))):
        return job_edits.with_folder(job, folder)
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
    return job_edits.with_option_on(job, "device_int128") if '"--device-int128" flag' in log else job


def _missing_from_std(job: Job, log: str) -> list[str]:
    """Return the names that the source seems to expect in std. Only in a whole file do unqualified names count."""
    names = re.findall(MISSING_FROM_STD, log)
    if job_edits.is_whole_file(job) and any(kept_code.opens_std(source.data) for source in job.sources):
        for error in (UNDEFINED, _NOT_A_TEMPLATE, _NO_FITTING_OVERLOAD):
            names += re.findall(error, log)
    return names


def _include_home(job: Job, log: str) -> Job:
    """Include the header of each standard name that the source uses without an include, as nvcc allows."""
    in_std = standard.homes_of_names_in_std()
    wanted = {standard.homes_of_global_names().get(name) for name in re.findall(UNDEFINED, log)}
    # The host headers that a whole file had may have included any header of the C++ library.
    home_of = standard.home_in_std if job_edits.is_whole_file(job) else in_std.get
    wanted.update(map(home_of, _missing_from_std(job, log)), re.findall(_ONLY_DECLARED, log))
    for name in re.findall(UNDEFINED, log) + re.findall(_NO_FITTING_OVERLOAD, log):
        if in_std.get(name) == "cmath":
            wanted.add("cmath")
    if re.search(_MIXES_LONG_AND_LONG_LONG, log):
        wanted.add(standard.MIXED_INTEGERS)
    if _stops_for_want_of_host_macros(job, log):
        wanted.add(standard.HOST_MACROS)
    if homes := sorted(filter(None, wanted)):
        return job_edits.with_standard_headers(job, *homes)
    return job


def _use_libcudacxx(job: Job, log: str) -> Job:
    """Replace a whole file's light headers with libcu++, if the file turns out to need more than they declare."""
    if standard.LIGHT not in job.settings.texts("define_macro"):
        return job
    string_functions = standard.names_in_std("cstring").intersection(re.findall(UNDEFINED, log))
    missing = (*_missing_from_std(job, log), *string_functions)
    if re.search(_NEEDS_MORE_THAN_LIGHT_HEADERS, log) or any(map(standard.is_only_in_libcudacxx, missing)):
        return job_edits.without_macro(job, standard.LIGHT)
    return job


def _include_async_copies(job: Job, log: str) -> Job:
    """Read the toolkit's headers for asynchronous copies first, if their uint64_t conflicts with a whole file's."""
    if job_edits.is_whole_file(job) and re.search(_REDECLARED_IN_ASYNC_COPIES, log):
        return job_edits.with_standard_headers(job, standard.ASYNC_COPIES)
    return job


def _include_toolkit_header(job: Job, log: str) -> Job:
    """Include the header of an undefined name such as ``half``, or of a function of the device runtime."""
    if re.search(f'identifier "{implicit.NAME_OF_THE_RUNTIME}" is undefined', log):
        job = job_edits.with_standard_headers(job, standard.DEVICE_RUNTIME)
    homes = map(implicit.toolkit_header_with, re.findall(UNDEFINED, log))
    return job_edits.with_toolkit_headers(job, sorted(set(filter(None, homes))))


def _remove_half_operators(job: Job, log: str) -> Job:
    """Remove CUDA's operators for 16-bit floats, if they conflict with those of the source or of PyTorch's types."""
    # A macro that the user has undefined stays undefined, because that option wins over a definition.
    return job_edits.with_macros(job, half_operators.macros_for(log))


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
    return job_edits.with_standard_headers(job, standard.GNU_SPELLINGS)


def _use_one_move(job: Job, log: str) -> Job:
    """Replace NVRTC's own std::move, which is ambiguous with that of libcu++ under ``using namespace std``."""
    if not re.search(_AMBIGUOUS_MOVE, log) or job.settings.get("builtin_move_forward") is not None:
        return job
    return job_edits.with_standard_headers(job, standard.ONE_MOVE).with_options(builtin_move_forward=False)


def _give_way(job: Job, log: str) -> Job:
    """Make the standard headers leave out each name that the source declares in its own way."""
    wanted = [macro for macro, error in _GIVING_WAY.items() if re.search(error, log)]
    wanted += [f"__CUDALINK_OWN_{name}" for name in _byte_orders_declared(job, log)]
    return job_edits.with_macros(job, wanted)


def _byte_orders_declared(job: Job, log: str) -> list[str]:
    """Return the names that the source seems to declare, as ``enum { BIG_ENDIAN }`` does, but that became numbers."""
    if STANDARD_FOLDER not in job.toolkit_dirs:
        return []
    lines = SourceLines(job, log)
    errors = (found for found in diagnostics.parse(log, job.name) if re.match(_NUMBER_FOR_A_NAME, found.message))
    code = b" ".join(text for error in errors for text in lines.code_at(error))
    return sorted(set(re.findall(_BYTE_ORDERS, code.decode(errors="replace"))))
