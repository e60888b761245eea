"""Explain why a source that nvcc would accept fails under NVRTC, even with the fallbacks.

NVRTC's log names the symptom, such as "cannot open source file". `explain_source_failure` works out the cause and the
remedy from the log of the last attempt, and the backend puts them into its error. There are three kinds of advice, and
the first that applies is used:

1. The source has host code. That message replaces the log, whose errors would all follow from it.
2. A definite remedy, such as the package to install for a missing header.
3. Guesses, such as that the line at fault uses a GNU extension.
"""

import re
from typing import NamedTuple

from cudalink.backends import diagnostics, nvrtc
from cudalink.backends.base import Job, SourceAdvice
from cudalink.backends.compile_errors import SourceLines
from cudalink.cpp import lexer
from cudalink.nvcc import fallbacks, host_compiler, remarks, standard
from cudalink.toolchain import libraries, toolkit, wheels

# The start of the name of a header that comes with CUDA or CCCL.
_TOOLKIT_HEADER = r"cuda[_/.]|cub/|thrust/|crt/|nv/|cooperative_groups|mma\.h|cuComplex|vector_types"
# The #error of a standard header whose counterpart in libcu++ is missing.
_NOT_IN_LIBCUDACXX = r"<(\w+)> forwards to <cuda/std/\w+>, which was not found"
_NOT_A_KERNEL = r"Name expression cannot form address of a non-__global__.*\n *#pragma nv_mangled_name (.+)"
# NVRTC reports an error in a name expression under this file name.
_FILE_OF_NAME_EXPRESSIONS = "__nv_name_map"
# These headers of the C++ library have no version among the standard headers.
_NOT_OFFERED = ("compare", "coroutine", "version")
# Sentences that several messages share.
HOW_TO_USE_NVCC = "Where device code needs host code, build with nvcc -cubin, and load that with ObjectCode.from_file."
_HOW_TO_SKIP = "To compile the kernels alone, set skip_host_code=True in ProgramOptions, or use Program.from_file."
_HOW_TO_HIDE = "put it between #ifndef __CUDACC_RTC__ and #endif"


class _GnuExtension(NamedTuple):
    """An extension that nvcc accepts, and that no fallback can add to NVRTC.

    Attributes:
        error: A part of NVRTC's error message, or "" if the message can be anything.
        code: A pattern for the line at fault, or for a macro that the line uses.
        what: The extension's name in the advice.
        remedy: What to write in its place.
    """

    error: str
    code: bytes
    what: str
    remedy: str


_NO_EXPRESSION = "expected an expression"
_GNU_EXTENSIONS = (
    _GnuExtension(_NO_EXPRESSION, rb"\(\s*+\{(?:[^{};]*+[;{]|\s*+\Z)", "a statement expression, ({ ... })",
                  "a lambda: [&] { ...; return x; }()"),
    _GnuExtension(_NO_EXPRESSION, rb"\?\s*:(?!:)", "x ?: y", "x ? x : y"),
    _GnuExtension(_NO_EXPRESSION, rb"[{,]\s*\.[a-zA-Z_]", "a designated initialiser",
                  "the values alone, or compile as C++20"),
    _GnuExtension(_NO_EXPRESSION, rb"[{,]\s*\[\w+\]\s*=", "an initialiser with an index", "the values in order"),
    _GnuExtension(_NO_EXPRESSION, rb"[=,(]\s*+\([\w \[\]]++\)\s*+\{", "a compound literal, (T){ ... }", "T{ ... }"),
    _GnuExtension("", rb"\[[&=]?\]\s*<\s*(?:class|typename|int)", "a template lambda",
                  "auto parameters, or compile as C++20"),
    _GnuExtension('expected a ":"', rb"\.\.\.", "a range of cases", "each case, or an if"),
    _GnuExtension("incomplete type", rb"\w\s*\[\s*\]\s*;", "a flexible array member", "a pointer, or an array of 1"),
    _GnuExtension("greater than zero", rb"\[\s*0\s*\]", "an array of no elements", "a pointer, or an array of 1"),
    _GnuExtension("pointer to a complete object type", rb"[-+]", "arithmetic on void *", "a cast to char * first"),
    _GnuExtension("type name is not allowed", rb"typeof", "typeof of a type", "the type itself"),
    _GnuExtension("", rb"\b(?:_Complex|__complex__|__real__|__imag__)\b", "_Complex", "std::complex"),
    _GnuExtension("", rb"\b(?:__label__\b|goto\s*\*)", "a local or computed label", "a switch, or a plain label"),
    _GnuExtension("", rb"\b__COUNTER__\b", "__COUNTER__", "__LINE__"),
    _GnuExtension("", rb"\b__FILE_NAME__\b", "__FILE_NAME__", "__FILE__"),
    _GnuExtension("", rb"\b__VA_OPT__\b", "__VA_OPT__", "##__VA_ARGS__, or compile as C++20"),
    _GnuExtension("", rb"\b__auto_type\b", "__auto_type", "auto"),
    _GnuExtension("function call is not allowed", rb"\b__has_(?:attribute|builtin)\b",
                  "__has_attribute or __has_builtin",
                  "the attribute with no test if it changes a layout, or else an #ifdef of it around the test"),
    _GnuExtension("unrecognized token", rb"\$", "$ in a name", "_"),
    _GnuExtension('identifier "__builtin_', b"", "this __builtin_ function", "CUDA's function for the same job"),
)  # fmt: skip
_ERRORS_EXAMINED = 10


def explain_source_failure(job: Job, log: str) -> SourceAdvice:
    """Return what the log of a failed compile shows about the source, for the backend to put into its error."""
    if message := _host_code_message(job, log):
        return SourceAdvice(message=message, lacks_nvidias_header=_lacks_only_nvidias_header(log))
    if remedy := _remedy(job, log):
        return SourceAdvice(remedy=remedy, lacks_nvidias_header=_lacks_only_nvidias_header(log))
    guesses = [_guess_missing_include(log), _guess_gnu_extension(job, log), *_guess_lacking_macros(job, log)]
    return SourceAdvice(guesses=tuple(filter(None, guesses)))


def _host_code_message(job: Job, log: str) -> str | None:
    """Return the whole error message for a source with host code, or None if no host code is found."""
    if job.settings.is_on("skip_host_code"):
        return None
    place = fallbacks.host_code_in_log(job, log)
    header = _missing_header(log)
    about_header = ""
    if place is None and header and host_compiler.find_host_header(header):
        place = fallbacks.host_code_in_text(job)
        about_header = f" <{header}> is a host header."
    if place is None:
        return None
    return (
        f"'{job.name}' has host code, and NVRTC compiles only device code: {place.file}({place.line}) {place.what}."
        f"{about_header}\n{_HOW_TO_SKIP} Or move the host code to another file, or {_HOW_TO_HIDE}."
    )


def _remedy(job: Job, log: str) -> str | None:
    """Return the remedy for a failure whose cause is certain, or None."""
    if header := _missing_header(log):
        return _explain_missing_header(job, header)
    if missing := re.search(_NOT_IN_LIBCUDACXX, log):
        if any(found.part == "CCCL" for found in toolkit.find_headers(libraries.require("nvrtc"))):
            return f"<{missing[1]}> forwards to libcu++, and this release's has no such header. Upgrade CUDA's wheels."
        return f"<{missing[1]}> forwards to libcu++, which was not found. {_how_to_install_headers()}"
    needs_tile_dialect = "cuda_tile.h" in log and not job.settings.is_on("tile")
    if needs_tile_dialect or fallbacks.has_unparsed_tile_code(job, log):
        return "This is Tile C++: set tile=True in ProgramOptions."
    if job.settings.is_on("skip_host_code") and "kernel launch" in log:
        return "A launch from device code needs relocatable_device_code=True."
    # A kernel whose declaration has an error, such as an undefined type, gets the same message from NVRTC.
    declarations_are_sound = all(error.file == _FILE_OF_NAME_EXPRESSIONS for error in diagnostics.errors_in(log))
    if declarations_are_sound and (refused := re.search(_NOT_A_KERNEL, log)):
        return (
            f"The name expression '{refused[1].strip()}' names a function that is not a kernel. "
            "Mark it __global__, or name a kernel that calls it. To call it from another source, take it out of "
            'name_expressions, declare it extern "C", and compile with relocatable_device_code=True.'
        )
    return None


def _explain_missing_header(job: Job, header: str) -> str:
    """Return why this header was not found, and how to get it or do without it."""
    if header in _NOT_OFFERED:
        return f"<{header}> is not among cudalink's standard headers. Remove the include, or {_HOW_TO_HIDE}."
    if host_compiler.is_system_header(header):
        about_header = f"<{header}> is a host header, which makes no sense on a device."
        if job.settings.is_on("skip_host_code"):
            return f"{about_header} The header that includes it was not written for NVRTC. {HOW_TO_USE_NVCC}"
        return f"{about_header} {_HOW_TO_SKIP} Or remove the include, or {_HOW_TO_HIDE}."
    folder = wheels.folder_with_header(header, _nvrtc_major())
    if job.settings.get("fallbacks") is False and (folder or standard.has_header(header)):
        where = f"in {folder}" if folder else "among cudalink's standard headers"
        return f"<{header}> is {where}, but fallbacks=False or CUDALINK_FALLBACKS=0 keeps it from being found."
    searched = f"Searched: {', '.join(nvrtc.search_dirs(job)) or 'no include path'}."
    if host_compiler.find_host_header(header) and not job.settings.is_on("skip_host_code"):
        searched += f" If only host code uses it, it is not needed. {_HOW_TO_SKIP}"
    if package := wheels.package_with_header(header, _nvrtc_major()):
        return f"<{header}> was not found. Install it with: pip install {package}, or set include_path. {searched}"
    if header == "cuda_tile.h":
        command = wheels.install_extra_command("tile")
        return f"<{header}> was not found. Tile C++ needs CUDA 13.3 or newer: {command}. {searched}"
    if re.match(_TOOLKIT_HEADER, header):
        return f"<{header}> was not found. {_how_to_install_headers()} {searched}"
    return f"'{header}' was not found. Add its folder to include_path, or pass its text in headers=. {searched}"


def _lacks_only_nvidias_header(log: str) -> bool:
    """Return whether the only error in the log is that one of NVIDIA's headers is not installed."""
    if len(diagnostics.errors_in(log)) != 1:
        return False
    if header := _missing_header(log):
        return bool(re.match(_TOOLKIT_HEADER, header) or wheels.package_with_header(header, _nvrtc_major()))
    return re.search(_NOT_IN_LIBCUDACXX, log) is not None


def _guess_missing_include(log: str) -> str | None:
    """Return advice for a name that was not found in std, or None if the log has no such error."""
    if missing := re.search(fallbacks.MISSING_FROM_STD, log):
        return f"If std::{missing[1]} is standard, include its header. Device code has only what libcu++ has."
    return None


def _guess_gnu_extension(job: Job, log: str) -> str | None:
    """Return what to write instead, if one of the first errors seems to be caused by a GNU extension."""
    lines = SourceLines(job, log)
    for error in diagnostics.errors_in(log)[:_ERRORS_EXAMINED]:
        code = b"\n".join(map(lexer.blanked, lines.code_at(error)))
        for extension in _GNU_EXTENSIONS:
            if extension.error in error.message and re.search(extension.code, code):
                return (
                    f"{error.file}({error.line}) seems to have {extension.what}, which nvcc takes as a GNU extension "
                    f"and NVRTC does not. Write {extension.remedy}."
                )
    return None


def _guess_lacking_macros(job: Job, log: str) -> list[str]:
    """Return remarks on the macros that NVRTC lacks, if the compile stopped at an ``#error``.

    A source often stops itself because it does not recognise the compiler, as when __GNUC__ is not defined.
    """
    file = diagnostics.file_with_error_directive(log)
    if file is None:
        return []
    read = [file, *map(standard.path_of, standard.WITH_IMPLICIT_MACROS)]
    return [remark.rstrip() for remark in remarks.about_conditions(job, read)]


def _missing_header(log: str) -> str | None:
    """Return the name of the first header that NVRTC could not find, or None."""
    missing = re.search(fallbacks.MISSING_HEADER, log)
    return missing[1] if missing else None


def _nvrtc_major() -> int:
    return libraries.major_of(libraries.require("nvrtc"))


def _how_to_install_headers() -> str:
    return f"Install the CUDA headers with: {wheels.install_extra_command(f'cu{_nvrtc_major()}')}."
