"""Turning a failure of NVRTC or libNVVM into an error that gives the cause and the remedy.

`explain_compile_failure` is the entry point. It detects the causes that concern the compiler and its options, such as
an architecture that the compiler does not know. Advice about the C++ source itself comes from `cudalink.nvcc`, and is
already attached to the failure. That package uses `SourceLines`, at the end of this module, to see the code that a
message is about.
"""

import functools
import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from cudalink.arch import Release, dotted
from cudalink.backends import diagnostics, nvrtc
from cudalink.backends.base import Job, NativeFailure, TimedOut, WorkerLost
from cudalink.cpp import lexer
from cudalink.errors import CompileError, CompileTimeout, Diagnostic
from cudalink.files import read_or_empty
from cudalink.options.settings import OptionFlag, flag_name, read_extra_flags
from cudalink.toolchain import libraries, toolkit, wheels

_MAX_MACROS = 20
_UNKNOWN_OPTION = r"unrecognized option (\S+) found|error ?: (\S+) is an unsupported option"
_OPAQUE_POINTER = rb"(?<![\w%@.$])ptr(?![\w.:])"
_FLAG_IN_ADVICE = r"""(?<=[\s"'])(--?[a-z][\w+=-]+)["']? (?:flag|option)\b"""


class FailedCompiler(NamedTuple):
    """What an explanation needs to know about the compiler that failed.

    Attributes:
        library: "nvrtc" or "nvvm".
        release: Returns the compiler's CUDA release, or None if that is not known.
        supported_archs: Returns the numbers of the architectures that the compiler accepts.
        error_class: The exception to raise for this compiler.
    """

    library: str
    release: Callable[[], Release | None]
    supported_archs: Callable[[], list[int]]
    error_class: type[CompileError]

    def describe(self) -> str:
        """Return the compiler's name, version and file, for a message."""
        release = self.release()
        shown = dotted(release) if release else "(version unknown)"
        return f"{wheels.title(self.library)} {shown} ({libraries.load(self.library)})"


def explain_compile_failure(failure: NativeFailure, job: Job, compiler: FailedCompiler) -> CompileError:
    """Return the error to raise for a compile that failed, timed out, or lost its worker process."""
    if isinstance(failure, TimedOut):
        return CompileTimeout(f"Compiling '{job.name}' took too long: {failure.name}. Raise timeout to allow it.")
    if isinstance(failure, WorkerLost):
        message = f"The worker compiling '{job.name}' crashed or was lost: {failure.name}.\n{failure.log}"
        return CompileError(message.rstrip(), failure.log)
    error = compiler.error_class(_message(failure, job, compiler), failure.log)
    error.diagnostics = _diagnostics_of(failure)
    vars(error)["status"] = failure.status
    # A quoted line of the source can mention a flag, so a log with line numbers is not taken for a refused option.
    has_read_the_source = any(diagnostic.line for diagnostic in error.diagnostics)
    is_unsupported = not has_read_the_source and (_is_arch_refused(failure, job) or bool(_refused_flag(failure, job)))
    error._blames_toolchain = is_unsupported or failure.about_source.lacks_nvidias_header
    return error


def _diagnostics_of(failure: NativeFailure) -> list[Diagnostic]:
    """Return the messages in the log, with at least one error. libNVVM's verifier marks none of its lines as errors."""
    found = diagnostics.parse_log(failure.log)
    if all(diagnostic.severity != "error" for diagnostic in found):
        unmarked = (line for line in failure.log.splitlines() if line[:1].strip() and not diagnostics.parse_log(line))
        found.append(Diagnostic(None, None, "error", next(unmarked, failure.name)))
    return found


def _message(failure: NativeFailure, job: Job, compiler: FailedCompiler) -> str:
    """Return the text of the error: what failed, the advice, the first errors of the log, and which compiler ran."""
    if failure.about_source.message:
        return failure.about_source.message
    in_use = compiler.describe()
    advice = _advice(failure, job, compiler)
    lines = [
        f"Compiling '{job.name}' failed with {failure.name}.",
        failure.advice,
        advice,
        diagnostics.shorten(failure.log),
    ]
    if in_use not in advice:
        lines.append(f"The compiler is {in_use}.")
    return "\n".join(filter(None, lines))


def _advice(failure: NativeFailure, job: Job, compiler: FailedCompiler) -> str:
    """Return the remedy if the cause is certain, and otherwise all the advice that may apply, which can be none."""
    library = compiler.library
    if _is_arch_refused(failure, job):
        return diagnostics.arch_refused(
            library, compiler.describe(), compiler.release(), job.arch, compiler.supported_archs()
        )
    if flag := _refused_flag(failure, job):
        return diagnostics.option_refused(library, compiler.describe(), compiler.release(), job.settings, flag)
    if "VERSION_MISMATCH" in failure.name:
        return (
            "The IR's !nvvmir.version does not suit this libNVVM. Emit version 2.0 as !{i32 2, i32 0}, or with debug "
            "metadata as !{i32 2, i32 0, i32 3, i32 1}. Or use a matching toolkit."
        )
    if library == "nvvm":
        return _advice_on_newer_llvm(failure, job)
    if failure.about_source.remedy:
        return failure.about_source.remedy
    advice = [diagnostics.instruction_refused(failure.log, job.arch), *_advice_on_flags_in_log(failure.log, job)]
    if "Unresolved extern" in failure.log:
        advice.append("To define it in another source, compile with relocatable_device_code=True and use a Linker.")
    if job.target == "ptx" and not job.arch.virtual and "ptxas" in failure.log:
        advice.append(f"NVRTC also assembles the PTX for {job.arch}. For {job.arch.as_virtual()} it does not.")
    advice += failure.about_source.guesses
    advice.append(_advice_on_mismatched_headers(failure.log, job, compiler))
    return "\n".join(filter(None, advice))


def _is_arch_refused(failure: NativeFailure, job: Job) -> bool:
    """Return whether the log says that the compiler does not accept the architecture."""
    flag = _refused_flag(failure, job)
    return "--gpu-architecture" in failure.log or "--nv_arch" in failure.log or bool(flag and flag.field == "arch")


def _refused_flag(failure: NativeFailure, job: Job) -> OptionFlag | None:
    """Return the job's flag that the log calls unknown or unsupported, or None if the log names no such flag."""
    match = re.search(_UNKNOWN_OPTION, failure.log)
    if match is None:
        return None
    named = match[1] or match[2]
    for flag in job.flags:
        if flag_name(flag.text) == flag_name(named):
            return flag
    return OptionFlag("extra_flags", named)


def _advice_on_newer_llvm(failure: NativeFailure, job: Job) -> str:
    """Return advice for IR that is too new to parse, or else "". Below sm_100, libNVVM reads only LLVM 7's IR."""
    if job.arch.number >= 100 or "parse" not in failure.log:
        return ""
    has_opaque_pointers = any(
        re.search(_OPAQUE_POINTER, source.data) for source in job.sources if source.kind == "nvvm"
    )
    if not has_opaque_pointers and "Producer: 'LLVM" not in failure.log:
        return ""
    return (
        "Below sm_100, libNVVM reads only the IR of LLVM 7, which has no opaque pointers (ptr). "
        "Emit typed pointers such as i32*, as text, or use arch='sm_100' or newer."
    )


def _advice_on_flags_in_log(log: str, job: Job) -> list[str]:
    """Return advice that names the field of ProgramOptions for each flag that NVRTC's log recommends."""
    advice = []
    for flag in dict.fromkeys(re.findall(_FLAG_IN_ADVICE, log)):
        (named,) = read_extra_flags([flag], job.settings.options_class)
        if named.field is not None:
            value = "..." if named.value is None else repr(named.value)
            advice.append(f"For {flag}, set {named.field}={value} in ProgramOptions.")
    return advice


def _advice_on_mismatched_headers(log: str, job: Job, compiler: FailedCompiler) -> str | None:
    """Return advice if the log mentions a toolkit header, and the toolkit is of another release than NVRTC.

    The toolkit's headers are written for the compiler of their own release.
    """
    release = compiler.release()
    if release is None or not any(folder in log for folder in job.toolkit_dirs):
        return None
    for folder in job.toolkit_dirs:
        found = toolkit.release_of_headers(folder)
        if found and found != release:
            return (
                f"The headers in {folder} are from CUDA {dotted(found)}, but NVRTC is {dotted(release)}. "
                f"Install its own with: {wheels.install_headers_command(release)}"
            )
    return None


class SourceLines:
    """Finds the source code that a compiler's message is about.

    The log alone is not enough. NVRTC quotes the line without expanding its macros, and an older NVRTC quotes nothing.
    So the job's sources and the files on disk are read too.
    """

    def __init__(self, job: Job, log: str) -> None:
        # Every compile makes a SourceLines and few use it, so nothing is read until `code_at` is called.
        self._job = job
        self._log = log
        self._lines: dict[str, list[bytes]] = {}
        self._definitions: dict[bytes, bytes] = {}

    @functools.cached_property
    def _unread_texts(self) -> dict[str, bytes]:
        """Return the job's sources in memory by name. `_read_file` removes each source as it reads it."""
        return nvrtc.texts_of(self._job)

    @functools.cached_property
    def _lines_quoted_in_log(self) -> dict[Diagnostic, bytes]:
        """Return the line of code that the log quotes, indented, below each message."""
        return {
            found: quote.encode(errors="replace")
            for line, quote in itertools.pairwise(self._log.splitlines())
            if quote.startswith("  ")
            for found in diagnostics.parse_log(line)
        }

    def code_at(self, found: Diagnostic) -> list[bytes]:
        """Return the line that a message is about, followed by the definitions of the macros that the line uses.

        Macros that those macros use are included, up to a limit. The list is empty if the message names no place.
        """
        if found.file is None or found.line is None:
            return []
        for file in (*self._unread_texts, found.file):
            self._read_file(file)
        # The log's own quote is preferred, because after a #line directive the line number points elsewhere.
        code = (
            [self._lines_quoted_in_log[found]]
            if found in self._lines_quoted_in_log
            else self._lines[found.file][found.line - 1 : found.line]
        )
        # The list grows during the loop, so that macros which other macros use are found too.
        for text in code:
            used = (self._definitions.get(word) for word in re.findall(rb"\w+", text))
            code += [macro for macro in dict.fromkeys(used) if macro and macro not in code][: _MAX_MACROS - len(code)]
        return code

    def _read_file(self, file: str) -> None:
        """Keep the lines and the macro definitions of one file, unless it has been read already."""
        if file in self._lines:
            return
        text = self._unread_texts.pop(file, None) or read_or_empty(file)
        self._lines[file] = text.split(b"\n")
        self._definitions |= {macro.name: macro.rest for macro in lexer.definitions(text)}
