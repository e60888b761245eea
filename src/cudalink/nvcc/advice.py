"""Why a C++ source that nvcc would take fails under NVRTC, even with the fallbacks."""

import re
from typing import NamedTuple

from cudalink.backends import diagnostics, nvrtc
from cudalink.backends.base import Job, SourceAdvice
from cudalink.backends.compile_errors import SourceLines
from cudalink.cpp import lexer
from cudalink.nvcc import fallbacks, host_compiler, remarks, standard
from cudalink.toolchain import libraries, toolkit, wheels

# What to write in place of the GNU extensions that nvcc takes, and that no fallback can give NVRTC.


class Extension(NamedTuple):
    """`error` is in NVRTC's message, and `code` is in the line at fault or in a macro that it uses."""

    error: str
    code: bytes
    what: str
    remedy: str


_NO_EXPRESSION = "expected an expression"
_EXTENSIONS = (
    Extension(_NO_EXPRESSION, rb"\(\s*+\{(?:[^{};]*+[;{]|\s*+\Z)", "a statement expression, ({ ... })",
              "a lambda: [&] { ...; return x; }()"),
    Extension(_NO_EXPRESSION, rb"\?\s*:(?!:)", "x ?: y", "x ? x : y"),
    Extension(_NO_EXPRESSION, rb"[{,]\s*\.[a-zA-Z_]", "a designated initialiser",
              "the values alone, or compile as C++20"),
    Extension(_NO_EXPRESSION, rb"[{,]\s*\[\w+\]\s*=", "an initialiser with an index", "the values in order"),
    Extension(_NO_EXPRESSION, rb"[=,(]\s*+\([\w \[\]]++\)\s*+\{", "a compound literal, (T){ ... }", "T{ ... }"),
    Extension("", rb"\[[&=]?\]\s*<\s*(?:class|typename|int)", "a template lambda",
              "auto parameters, or compile as C++20"),
    Extension('expected a ":"', rb"\.\.\.", "a range of cases", "each case, or an if"),
    Extension("incomplete type", rb"\w\s*\[\s*\]\s*;", "a flexible array member", "a pointer, or an array of 1"),
    Extension("greater than zero", rb"\[\s*0\s*\]", "an array of no elements", "a pointer, or an array of 1"),
    Extension("pointer to a complete object type", rb"[-+]", "arithmetic on void *", "a cast to char * first"),
    Extension("type name is not allowed", rb"typeof", "typeof of a type", "the type itself"),
    Extension("", rb"\b(?:_Complex|__complex__|__real__|__imag__)\b", "_Complex", "std::complex"),
    Extension("", rb"\b(?:__label__\b|goto\s*\*)", "a local or computed label", "a switch, or a plain label"),
    Extension("", rb"\b__COUNTER__\b", "__COUNTER__", "__LINE__"),
    Extension("", rb"\b__FILE_NAME__\b", "__FILE_NAME__", "__FILE__"),
    Extension("", rb"\b__VA_OPT__\b", "__VA_OPT__", "##__VA_ARGS__, or compile as C++20"),
    Extension("", rb"\b__auto_type\b", "__auto_type", "auto"),
    Extension("function call is not allowed", rb"\b__has_(?:attribute|builtin)\b", "__has_attribute or __has_builtin",
              "the attribute with no test if it changes a layout, or else an #ifdef of it around the test"),
    Extension("unrecognized token", rb"\$", "$ in a name", "_"),
    Extension('identifier "__builtin_', b"", "this __builtin_ function", "CUDA's function for the same job"),
)  # fmt: skip
_ERRORS_EXAMINED = 10


def advice(job: Job, log: str) -> str | None:
    lines = SourceLines(job, log)
    errors = [found for found in diagnostics.parse(log, job.name) if found.severity == "error"]
    for error in errors[:_ERRORS_EXAMINED]:
        code = b"\n".join(map(lexer.blanked, lines.code_at(error)))
        for extension in _EXTENSIONS:
            if extension.error in error.message and re.search(extension.code, code):
                return (
                    f"{error.file}({error.line}) seems to have {extension.what}, which nvcc takes as a GNU extension "
                    f"and NVRTC does not. Write {extension.remedy}."
                )
    return None


# Why a C++ source that nvcc would take fails under NVRTC, even with the fallbacks.

_TOOLKIT_HEADER = r"cuda[_/.]|cub/|thrust/|crt/|nv/|cooperative_groups|mma\.h|cuComplex|vector_types"
_NO_TWIN = r"<(\w+)> forwards to <cuda/std/\w+>, which was not found"
_NOT_A_KERNEL = r"Name expression cannot form address of a non-__global__.*\n *#pragma nv_mangled_name (.+)"
# NVRTC reports an error in a name expression under this file name.
_NAME_EXPRESSIONS = "__nv_name_map"
_NOT_OFFERED = ("compare", "coroutine", "version")
WAY_ROUND = "Where device code needs host code, build with nvcc -cubin, and load that with ObjectCode.from_file."
_SKIP_IT = "To compile the kernels alone, set skip_host_code=True in ProgramOptions, or use Program.from_file."
_HIDE_IT = "put it between #ifndef __CUDACC_RTC__ and #endif"


def about_source(job: Job, log: str) -> SourceAdvice:
    """Return what the log of a failed compile shows about the source, for the backend to put into its error."""
    if message := _host_code_message(job, log):
        return SourceAdvice(message=message, lacks_nvidias_header=_lacks_only_nvidias_header(log))
    if remedy := _remedy(job, log):
        return SourceAdvice(remedy=remedy, lacks_nvidias_header=_lacks_only_nvidias_header(log))
    guesses = [_missing_from_std(log), advice(job, log), *_macros_behind_error_directive(job, log)]
    return SourceAdvice(guesses=tuple(filter(None, guesses)))


def _host_code_message(job: Job, log: str) -> str | None:
    """The whole of the error for a source with host code. The log would only list what follows from it."""
    if job.settings.is_on("skip_host_code"):
        return None
    place = fallbacks.reported(job, log)
    header = _missing_header(log)
    about_header = ""
    if place is None and header and host_compiler.row_of(header):
        place = fallbacks.in_text(job)
        about_header = f" <{header}> is a host header."
    if place is None:
        return None
    return (
        f"'{job.name}' has host code, and NVRTC compiles only device code: {place.file}({place.line}) {place.what}."
        f"{about_header}\n{_SKIP_IT} Or move the host code to another file, or {_HIDE_IT}."
    )


def _remedy(job: Job, log: str) -> str | None:
    if header := _missing_header(log):
        return _about_header(job, header)
    if twin := re.search(_NO_TWIN, log):
        if any(found.part == "CCCL" for found in toolkit.find_headers(libraries.require("nvrtc"))):
            return f"<{twin[1]}> forwards to libcu++, and this release's has no such header. Upgrade CUDA's wheels."
        return f"<{twin[1]}> forwards to libcu++, which was not found. {_install_headers()}"
    needs_tile_dialect = "cuda_tile.h" in log and not job.settings.is_on("tile")
    if needs_tile_dialect or fallbacks.has_unparsed_tile_code(job, log):
        return "This is Tile C++: set tile=True in ProgramOptions."
    if job.settings.is_on("skip_host_code") and "kernel launch" in log:
        return "A launch from device code needs relocatable_device_code=True."
    # A kernel whose declaration has an error, such as an undefined type, is no kernel to NVRTC either.
    declarations_are_sound = all(error.file == _NAME_EXPRESSIONS for error in diagnostics.errors_in(log))
    if declarations_are_sound and (refused := re.search(_NOT_A_KERNEL, log)):
        return (
            f"The name expression '{refused[1].strip()}' names a function that is not a kernel. "
            "Mark it __global__, or name a kernel that calls it. To call it from another source, take it out of "
            'name_expressions, declare it extern "C", and compile with relocatable_device_code=True.'
        )
    return None


def _lacks_only_nvidias_header(log: str) -> bool:
    """Detect a compile whose only error is that one of NVIDIA's headers is not installed."""
    if len(diagnostics.errors_in(log)) != 1:
        return False
    if header := _missing_header(log):
        return bool(re.match(_TOOLKIT_HEADER, header) or wheels.package_of(header, _major()))
    return re.search(_NO_TWIN, log) is not None


def _missing_from_std(log: str) -> str | None:
    if missing := re.search(fallbacks.MISSING_FROM_STD, log):
        return f"If std::{missing[1]} is standard, include its header. Device code has only what libcu++ has."
    return None


def _macros_behind_error_directive(job: Job, log: str) -> list[str]:
    """A source may stop itself because it does not know the compiler."""
    file = diagnostics.file_with_error_directive(log, job.name)
    if file is None:
        return []
    read = [file, *map(standard.path_of, standard.WITH_IMPLICIT_MACROS)]
    return [remark.rstrip() for remark in remarks.about_conditions(job, read)]


def _missing_header(log: str) -> str | None:
    missing = re.search(fallbacks.MISSING_HEADER, log)
    return missing[1] if missing else None


def _major() -> int:
    return libraries.major_of(libraries.require("nvrtc"))


def _install_headers() -> str:
    return f"Install the CUDA headers with: {wheels.install_extra_command(f'cu{_major()}')}."


def _about_header(job: Job, header: str) -> str:
    if header in _NOT_OFFERED:
        return f"<{header}> is not among cudalink's standard headers. Remove the include, or {_HIDE_IT}."
    if host_compiler.is_of_the_system(header):
        about_header = f"<{header}> is a host header, which makes no sense on a device."
        if job.settings.is_on("skip_host_code"):
            return f"{about_header} The header that includes it was not written for NVRTC. {WAY_ROUND}"
        return f"{about_header} {_SKIP_IT} Or remove the include, or {_HIDE_IT}."
    folder = wheels.folder_of(header, _major())
    if job.settings.get("fallbacks") is False and (folder or standard.has(header)):
        where = f"in {folder}" if folder else "among cudalink's standard headers"
        return f"<{header}> is {where}, but fallbacks=False or CUDALINK_FALLBACKS=0 keeps it from being found."
    searched = f"Searched: {', '.join(nvrtc.search_dirs(job)) or 'no include path'}."
    if host_compiler.row_of(header) and not job.settings.is_on("skip_host_code"):
        searched += f" If only host code uses it, it is not needed. {_SKIP_IT}"
    if package := wheels.package_of(header, _major()):
        return f"<{header}> was not found. Install it with: pip install {package}, or set include_path. {searched}"
    if header == "cuda_tile.h":
        command = wheels.install_extra_command("tile")
        return f"<{header}> was not found. Tile C++ needs CUDA 13.3 or newer: {command}. {searched}"
    if re.match(_TOOLKIT_HEADER, header):
        return f"<{header}> was not found. {_install_headers()} {searched}"
    return f"'{header}' was not found. Add its folder to include_path, or pass its text in headers=. {searched}"
