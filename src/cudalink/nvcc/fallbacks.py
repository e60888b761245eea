"""What is tried when a source fails because it was written for nvcc.

Each fallback answers one kind of error, and is used only after NVRTC has reported that. So a source that compiles as it
is never sees any of them.
"""

import os
import re
from collections.abc import Sequence, Set
from dataclasses import replace

from cudalink.backends.base import Job
from cudalink.backends.explain import diagnostics
from cudalink.backends.explain.source_lines import SourceLines
from cudalink.backends.nvrtc import api
from cudalink.formats.files import read_or_empty
from cudalink.nvcc import STANDARD_FOLDER, host_code, implicit, remarks, standard
from cudalink.toolchain import header_wheels, headers, libraries

MISSING_HEADER = r'(?:cannot|could not) open source file "([^"\n]+)"'
MISSING_FROM_STD = r'namespace "std" has no member(?: class)? "(\w+)"'
# These headers of the toolkit declare functions with no __device__, which NVRTC refuses by default.
_WITH_UNMARKED_FUNCTIONS = ("cuda.h", "cudaTypedefs.h")
UNDEFINED = r'identifier "(\w+)" is undefined'
_ONLY_DECLARED = r'incomplete type "cuda::std::\w+::(array|complex|tuple)<'
_NO_FITTING_OVERLOAD = r'(?:no|more than one) instance of overloaded function "(?:std::)?(\w+)"'
_MIXES_LONG_AND_LONG_LONG = r'more than one instance of overloaded function "(?:min|max)"'
_AMBIGUOUS_MOVE = r'more than one instance of (?:overloaded function|function template) "(?:std::)?(?:move|forward)"'
# Each macro keeps the standard headers from causing its error.
_GIVING_WAY = {
    "__CUDALINK_OWN_OFF_T": 'error: invalid redeclaration of type name "off_t"',
    "__CUDALINK_OWN_TIME_T": 'error: invalid redeclaration of type name "time_t"',
    "__CUDALINK_OWN_POW_OF_DOUBLE": r'error: function "pow\(double, int\)" has already been defined',
    "__CUDALINK_OWN_POW_OF_FLOAT": r'error: function "pow\(float, int\)" has already been defined',
    "__CUDALINK_UNMARKED_POW": r'error.*: function "pow\(float, int\)"(?! has)',
}
# These are the host's macros whose names are not reserved, so that a program may have its own use for them.
_BYTE_ORDERS = r"\b(?:(?:LITTLE|BIG|PDP)_ENDIAN|BYTE_ORDER)\b"
_NUMBER_FOR_A_NAME = r'expected (?:an identifier|a "\)"|a "," or ">")'
# libcu++ defines INFINITY and NAN again, with the same values, and does not look whether they exist.
# A program's own byte orders replace the host's.
_HARMLESS_REDEFINITION = (
    rf'(?m)^.*: warning.* macro "(?:INFINITY|NAN|{_BYTE_ORDERS})" \(declared at line \d+ of %s.*\n(?: .*\n|\n)*'
)


def next_attempt(job: Job, log: str) -> Job | None:
    """The job with every fallback that this log calls for, or None if there is no new one."""
    if job.settings.get("fallbacks") is False:
        return None
    if not job.host_code_is_skipped and host_code.reported(job, log, certain=True):
        return None
    helped = job
    for fallback in (_add_folder, _default_to_device, _allow_int128, _include_home, _use_one_move, _give_way):
        helped = fallback(helped, log)
    if job.host_code_is_skipped:
        helped = _include_toolkit_header(helped, log)
    if helped is job:
        helped = _spell_as_gnu(job, log)
    return None if helped is job else helped


def for_whole_file(job: Job, words: Set[bytes], implied: Sequence[str]) -> Job:
    """Return the job with what nvcc gives every source without an include, so that its first compile is right.

    `words` are the identifiers of the kept code and of the name expressions, and their pairs such as ``std::min``.
    `implied` are more standard headers to include first. The job's sources must be the kept code.
    """
    if job.settings.get("fallbacks") is False:
        return job
    code = implicit.Code(words, (source.data for source in job.sources))
    job = _including(job, *implicit.standard_headers_for(code), *implied)
    job = _including_from_toolkit(job, implicit.toolkit_headers_for(code))
    if not code.words.isdisjoint(("__int128", "__int128_t", "__uint128_t")):
        job = _with_int128(job)
    if not code.includes.isdisjoint(_WITH_UNMARKED_FUNCTIONS) and "__tile_global__" not in code.words:
        job = with_device_as_default(job)
    return job


def with_standard_headers(job: Job, *wanted: str) -> Job:
    return job if job.settings.get("fallbacks") is False else _including(job, *wanted)


def with_device_as_default(job: Job) -> Job:
    if job.settings.get("fallbacks") is False or job.settings.get("device_as_default_execution_space") is not None:
        return job
    return job.with_options(device_as_default_execution_space=True)


def _add_folder(job: Job, log: str) -> Job:
    missing = re.search(MISSING_HEADER, log)
    if missing is None:
        return job
    if standard.has(missing[1]):
        return _including(job)
    if folder := header_wheels.folder_of(missing[1], libraries.major_of(libraries.require("nvrtc"))):
        return _searching(job, folder)
    return job


def _searching(job: Job, folder: str) -> Job:
    if folder in job.toolkit_dirs:
        return job
    folders = job.toolkit_dirs
    if not job.reads_headers and not job.settings.is_on("use_bundled_headers"):
        folders = headers.toolkit_dirs()
    return replace(job, reads_headers=True, toolkit_dirs=(*folders, folder))


def _including(job: Job, *wanted: str) -> Job:
    """The job with the standard headers to choose from, and with these of them before its source."""
    included = job.settings.fields.get("pre_include", ())
    names = (standard.HOST_MACROS, standard.POW, *wanted)
    paths = [path for path in map(standard.path_of, names) if path not in included]
    if not paths:
        return job
    return _searching(job, STANDARD_FOLDER).with_options(pre_include=(*dict.fromkeys(paths), *included))


def _default_to_device(job: Job, log: str) -> Job:
    if "Consider using -default-device" not in log:
        return job
    # Without its option a tile kernel looks like a plain function, which this would turn into dead code.
    if has_unparsed_tile_code(job, log):
        return job
    return with_device_as_default(job)


def has_unparsed_tile_code(job: Job, log: str) -> bool:
    if job.settings.is_on("tile"):
        return False
    # The word counts only in a line of the source, which the log indents. NVRTC's own messages have it too.
    return "Tile constructs is not enabled" in log or re.search(r"(?m)^ .*\b__tile_global__\b", log) is not None


def _allow_int128(job: Job, log: str) -> Job:
    return _with_int128(job) if '"--device-int128" flag' in log else job


def _with_int128(job: Job) -> Job:
    return job.with_options(device_int128=True) if job.settings.get("device_int128") is None else job


def _include_home(job: Job, log: str) -> Job:
    """nvcc includes much of the standard library before every source, so people use it without an include."""
    global_names = standard.homes_of_global_names()
    in_std = standard.homes_of_names_in_std()
    wanted = {global_names.get(name) for name in re.findall(UNDEFINED, log)}
    wanted |= {in_std.get(name) for name in re.findall(MISSING_FROM_STD, log)}
    wanted.update(re.findall(_ONLY_DECLARED, log))
    for name in re.findall(UNDEFINED, log) + re.findall(_NO_FITTING_OVERLOAD, log):
        if in_std.get(name) == "cmath":
            wanted.add("cmath")
    if re.search(_MIXES_LONG_AND_LONG_LONG, log):
        wanted.add(standard.MIXED_INTEGERS)
    if _stops_for_want_of_host_macros(job, log):
        wanted.add(standard.HOST_MACROS)
    if homes := sorted(filter(None, wanted)):
        return _including(job, *homes)
    return job


def _include_toolkit_header(job: Job, log: str) -> Job:
    """Include the header of an undefined name such as ``half``, or of a function of the device runtime."""
    homes = map(implicit.toolkit_header_with, re.findall(UNDEFINED, log))
    return _including_from_toolkit(job, sorted(set(filter(None, homes))))


def _including_from_toolkit(job: Job, wanted: Sequence[str]) -> Job:
    """Return the job with these of the toolkit's headers before its source. A header that is not found is left out."""
    wanted = [header for header in wanted if header not in job.settings.texts("pre_include")]
    if not wanted:
        return job
    job = _including(job)
    folders = api.search_dirs(job)
    found = [header for header in wanted if any(os.path.isfile(os.path.join(folder, header)) for folder in folders)]
    return job.with_options(pre_include=(*job.settings.fields["pre_include"], *found)) if found else job


def _stops_for_want_of_host_macros(job: Job, log: str) -> bool:
    """A source that cannot tell the byte order or the size of a pointer often has an #error for that."""
    file = diagnostics.file_with_error_directive(log, job.name)
    return file is not None and _mentions(job, standard.HOST_MACROS, read_or_empty(file))


def _mentions(job: Job, header: str, more: bytes) -> bool:
    """Whether one of the header's macros is in the job's sources, or in this other text."""
    words = re.findall(rb"\w+", b" ".join([more, *(source.data for source in job.sources)]))
    return not standard.macros_of(header).isdisjoint(map(bytes.decode, words))


def _spell_as_gnu(job: Job, log: str) -> Job:
    """No one error tells of a keyword that NVRTC does not know. So this is a guess, and is tried last."""
    if not _mentions(job, standard.GNU_SPELLINGS, log.encode(errors="replace")):
        return job
    return _including(job, standard.GNU_SPELLINGS)


def _use_one_move(job: Job, log: str) -> Job:
    """Under "using namespace std", NVRTC's own std::move is ambiguous with the one that libcu++'s types bring along."""
    if not re.search(_AMBIGUOUS_MOVE, log) or job.settings.get("builtin_move_forward") is not None:
        return job
    return _including(job, standard.ONE_MOVE).with_options(builtin_move_forward=False)


def _give_way(job: Job, log: str) -> Job:
    defined = job.settings.fields.get("define_macro", ())
    wanted = [macro for macro, error in _GIVING_WAY.items() if re.search(error, log)]
    wanted += [f"__CUDALINK_OWN_{name}" for name in _byte_orders_declared(job, log)]
    macros = [macro for macro in wanted if macro not in defined]
    if not macros:
        return job
    return job.with_options(define_macro=(*defined, *macros))


def _byte_orders_declared(job: Job, log: str) -> list[str]:
    """The names that the source seems to declare, as ``enum { BIG_ENDIAN }`` does, and that have become numbers."""
    if STANDARD_FOLDER not in job.toolkit_dirs:
        return []
    lines = SourceLines(job, log)
    errors = (found for found in diagnostics.parse(log, job.name) if re.match(_NUMBER_FOR_A_NAME, found.message))
    code = b" ".join(text for error in errors for text in lines.code_at(error))
    return sorted(set(re.findall(_BYTE_ORDERS, code.decode(errors="replace"))))


def without_noise(job: Job, log: str) -> str:
    """The log without the warnings that the standard headers cause."""
    if STANDARD_FOLDER not in job.toolkit_dirs:
        return log
    log = re.sub(_HARMLESS_REDEFINITION % re.escape(STANDARD_FOLDER), "", log)
    return diagnostics.without_hint(remarks.about_pow(log))
