"""From a failure of NVRTC or libNVVM to an error that gives the cause and the remedy."""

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
from cudalink.options.settings import Flag, flag_name, read_extra_flags
from cudalink.toolchain import libraries, toolkit, wheels

# The code that diagnostics are about.

_MOST_MACROS = 20


class SourceLines:
    """NVRTC's log quotes a line without its macros, and an older one's quotes none. So the files are read too."""

    def __init__(self, job: Job, log: str) -> None:
        """Every compile makes one and few ask it anything, so nothing is read until then."""
        self._job = job
        self._log = log
        self._lines: dict[str, list[bytes]] = {}
        self._definitions: dict[bytes, bytes] = {}

    @functools.cached_property
    def _unread(self) -> dict[str, bytes]:
        return nvrtc.texts_of(self._job)

    @functools.cached_property
    def _quoted(self) -> dict[Diagnostic, bytes]:
        return {
            found: quote.encode(errors="replace")
            for line, quote in itertools.pairwise(self._log.splitlines())
            if quote.startswith("  ")
            for found in diagnostics.parse(line, self._job.name)
        }

    def code_at(self, found: Diagnostic) -> list[bytes]:
        """The line, and the definition of each macro that it leads to, as far as a few of them."""
        if found.file is None or found.line is None:
            return []
        for file in (*self._unread, found.file):
            self._read(file)
        # After a #line directive, only the quote is right.
        code = [self._quoted[found]] if found in self._quoted else self._lines[found.file][found.line - 1 : found.line]
        # The list grows as it is walked.
        for text in code:
            used = (self._definitions.get(word) for word in re.findall(rb"\w+", text))
            code += [macro for macro in dict.fromkeys(used) if macro and macro not in code][: _MOST_MACROS - len(code)]
        return code

    def _read(self, file: str) -> None:
        if file in self._lines:
            return
        text = self._unread.pop(file, None) or read_or_empty(file)
        self._lines[file] = text.split(b"\n")
        self._definitions |= {macro.name: macro.rest for macro in lexer.definitions(text)}


# From a failure of NVRTC or libNVVM to an error that gives the cause and the remedy.

_UNKNOWN_OPTION = r"unrecognized option (\S+) found|error ?: (\S+) is an unsupported option"
_OPAQUE_POINTER = rb"(?<![\w%@.$])ptr(?![\w.:])"
_FLAG_IN_ADVICE = r"""(?<=[\s"'])(--?[a-z][\w+=-]+)["']? (?:flag|option)\b"""


class Compiler(NamedTuple):
    """What an explanation needs to know of the compiler that failed."""

    library: str
    release: Callable[[], Release | None]
    supported_archs: Callable[[], list[int]]
    error_class: type[CompileError]

    def describe(self) -> str:
        release = self.release()
        shown = dotted(release) if release else "(version unknown)"
        return f"{wheels.title(self.library)} {shown} ({libraries.load(self.library)})"


def explain(failure: NativeFailure, job: Job, compiler: Compiler) -> CompileError:
    if isinstance(failure, TimedOut):
        return CompileTimeout(f"Compiling '{job.name}' took too long: {failure.name}. Raise timeout to allow it.")
    if isinstance(failure, WorkerLost):
        message = f"The worker compiling '{job.name}' crashed or was lost: {failure.name}.\n{failure.log}"
        return CompileError(message.rstrip(), failure.log)
    error = compiler.error_class(_message(failure, job, compiler), failure.log)
    error.diagnostics = diagnostics.parse(failure.log, job.name)
    vars(error)["status"] = failure.status
    # The source's own text can mention a flag, but a refusal of an option has no line number.
    has_read_the_source = any(diagnostic.line for diagnostic in error.diagnostics)
    is_unsupported = not has_read_the_source and (_is_arch_refused(failure, job) or bool(_refused_flag(failure, job)))
    error._blames_toolchain = is_unsupported or failure.about_source.lacks_nvidias_header
    return error


def _is_arch_refused(failure: NativeFailure, job: Job) -> bool:
    flag = _refused_flag(failure, job)
    return "--gpu-architecture" in failure.log or "--nv_arch" in failure.log or bool(flag and flag.field == "arch")


def _message(failure: NativeFailure, job: Job, compiler: Compiler) -> str:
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


def _advice(failure: NativeFailure, job: Job, compiler: Compiler) -> str:
    library = compiler.library
    if _is_arch_refused(failure, job):
        return diagnostics.arch_refused(
            library, compiler.describe(), compiler.release(), job.arch, compiler.supported_archs()
        )
    if flag := _refused_flag(failure, job):
        return diagnostics.option_refused(library, compiler.describe(), compiler.release(), job.settings, flag)
    if "VERSION_MISMATCH" in failure.name:
        return "The IR's !nvvmir.version does not suit this libNVVM. Emit version 2.0, or use a matching toolkit."
    if library == "nvvm":
        return _newer_dialect(failure, job)
    if failure.about_source.remedy:
        return failure.about_source.remedy
    advice = [diagnostics.instruction_refused(failure.log, job.arch), *_options_in_log(failure.log, job)]
    if "Unresolved extern" in failure.log:
        advice.append("To define it in another source, compile with relocatable_device_code=True and use a Linker.")
    if job.target == "ptx" and not job.arch.virtual and "ptxas" in failure.log:
        advice.append(f"NVRTC also assembles the PTX for {job.arch}. For {job.arch.as_virtual()} it does not.")
    advice += failure.about_source.guesses
    advice.append(_foreign_headers(failure.log, job, compiler))
    return "\n".join(filter(None, advice))


def _newer_dialect(failure: NativeFailure, job: Job) -> str:
    """Below sm_100, libNVVM reads the IR of LLVM 7."""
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


def _options_in_log(log: str, job: Job) -> list[str]:
    """NVRTC's advice names its flags, where our users set fields."""
    advice = []
    for flag in dict.fromkeys(re.findall(_FLAG_IN_ADVICE, log)):
        (named,) = read_extra_flags([flag], job.settings.options_class)
        if named.field is not None:
            value = "..." if named.value is None else repr(named.value)
            advice.append(f"For {flag}, set {named.field}={value} in ProgramOptions.")
    return advice


def _foreign_headers(log: str, job: Job, compiler: Compiler) -> str | None:
    """The toolkit's headers are written for the compiler of their own release."""
    release = compiler.release()
    if release is None or not any(folder in log for folder in job.toolkit_dirs):
        return None
    for folder in job.toolkit_dirs:
        found = toolkit.release_of(folder)
        if found and found != release:
            return (
                f"The headers in {folder} are from CUDA {dotted(found)}, but NVRTC is {dotted(release)}. "
                f"Install its own with: {wheels.install_headers_command(release)}"
            )
    return None


def _refused_flag(failure: NativeFailure, job: Job) -> Flag | None:
    match = re.search(_UNKNOWN_OPTION, failure.log)
    if match is None:
        return None
    named = match[1] or match[2]
    for flag in job.flags:
        if flag_name(flag.text) == flag_name(named):
            return flag
    return Flag("extra_flags", named)
