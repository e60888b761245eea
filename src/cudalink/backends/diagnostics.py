"""Reading the logs of the native libraries, and the advice that compile errors and link errors share.

NVRTC, libNVVM and ptxas report problems only as text, each in its own form. `parse_log` turns that text into
`Diagnostic` records. The second half of the module writes the remedy for the failures that any library can have: an
instruction, an option or an architecture that it does not support.
"""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace

from cudalink.arch import KNOWN_ARCH_NUMBERS, Arch, Release, dotted
from cudalink.errors import Diagnostic
from cudalink.options.settings import OptionFlag, Settings
from cudalink.toolchain import wheels

_SEVERITY = r"(?:catastrophic |internal )?(?P<severity>error|fatal|warning|remark|note)(?: #[\w-]++)? *+: "
# How the first line of a message starts. In order:
#   k.cu(3): warning #177-D: ...
#   ptxas application ptx input, line 3; error   : ...
#   k.ll (3, 10): ...
#   nvrtc: error: ...
#   k.ll: error: ...
_FORMS = (
    r"(?P<file>\S.*?)\((?P<line>\d++)(?:, ?\d++)?\): " + _SEVERITY,
    r"ptxas (?:application ptx input|(?P<file>.*?)), line (?P<line>\d++); " + _SEVERITY,
    r"(?P<file>\S.*?) \((?P<line>\d++), (?P<offset>\d++)\): ",
    r"(?:(?:ptxas|nvrtc:|libnvvm :|command-line|At end of source:) )?" + _SEVERITY,
    r"(?P<file>(?!ERROR )\S(?:(?!: ).)*+): (?P<severity>error|warning): ",
)
# NVRTC quotes a line of the source with this indentation, and puts a caret on the next line.
_QUOTE_INDENT = 2
_CARET = r"[ \t]++\^"
# The chain of instantiations follows "detected during", on the same line or with one line for each step.
_START_OF_CHAIN = r" {10}detected during(?::$| )"
_STEP_OF_CHAIN = r"(?P<message>.*?)(?: at line (?P<line>\d++)(?: of (?P<file>.+))?)?"
# NVRTC 12.0 gives the place of a step on a line of its own.
_PLACE_OF_STEP = r"(?P<file>.*)\((?P<line>\d++)\): here"
_HINT = "Remark: The warnings can be suppressed"
_LINES_SHOWN_WHOLE = 40
_ERRORS_SHOWN = 3


def parse_log(log: str, ptx_name: str | None = None) -> list[Diagnostic]:
    """Return the messages in a log.

    The assembler gives line numbers in a PTX text that it does not name. `ptx_name` is the name of that text if the
    user wrote it. Otherwise a compiler generated the PTX, and those line numbers are dropped.
    """
    messages: list[tuple[Diagnostic, list[str]]] = []
    # A quoted line of the source can have a form feed, at which `splitlines` would split.
    for line in re.split(r"\r?\n", log):
        if line.startswith(_HINT):
            continue
        if diagnostic := _parse_line(line, ptx_name):
            messages.append((diagnostic, []))
        elif messages:
            messages[-1][1].append(line)

    found: list[Diagnostic] = []
    subject = 0
    for diagnostic, details in messages:
        if diagnostic.severity != "note":
            subject = len(found)
        if column := _column_of_caret(details):
            diagnostic = replace(diagnostic, column=column)
        found.append(diagnostic)
        # NVRTC prints a message's chain after the message's notes, if it has any.
        if chain := _instantiations(details, found[subject].file):
            found[subject] = replace(found[subject], notes=chain)
    return found


def _column_of_caret(details: Sequence[str]) -> int | None:
    """Return the column of the caret below a message, in characters. NVRTC places the caret by counting bytes."""
    for quote, caret in itertools.pairwise(details):
        if re.fullmatch(_CARET, caret):
            before = quote.encode(errors="replace")[_QUOTE_INDENT : len(caret) - 1]
            return len(before.decode(errors="ignore")) + 1
    return None


def _instantiations(details: Sequence[str], file: str | None) -> tuple[Diagnostic, ...]:
    """Return the chain of instantiations in the lines below a message. A step in the message's `file` names no file."""
    steps: list[Diagnostic] = []
    has_started = False
    for line in details:
        if start := re.match(_START_OF_CHAIN, line):
            has_started = True
            line = line[start.end() :]
        elif not has_started:
            continue
        elif steps and (place := re.fullmatch(_PLACE_OF_STEP, line)):
            steps[-1] = replace(steps[-1], file=place["file"] or file, line=int(place["line"]))
            continue
        elif not line.startswith(" "):
            break
        step = re.fullmatch(_STEP_OF_CHAIN, line.strip())
        if step and step["line"]:
            steps.append(Diagnostic(step["file"] or file, int(step["line"]), "note", step["message"]))
        elif line.strip():
            steps.append(Diagnostic(None, None, "note", line.strip()))
    return tuple(steps)


def errors_in(log: str) -> list[Diagnostic]:
    """Return the messages in a log that are errors."""
    return [found for found in parse_log(log) if found.severity == "error"]


def without_hint(log: str) -> str:
    """Remove NVRTC's hint on how to suppress warnings.

    NVRTC prints the hint after the first warning, so the hint would be left alone if the caller removes that warning.
    """
    return re.sub(rf"(?m)^{_HINT}.*\n*", "", log)


def file_with_error_directive(log: str) -> str | None:
    """Return the file whose #error stopped the compile, or None if no #error did."""
    return next((found.file for found in parse_log(log) if found.message.startswith("#error directive")), None)


def shorten(log: str) -> str:
    """Return the log as an error's message shows it. A long log is cut down to its first errors, each in full."""
    blocks: list[tuple[str, list[str]]] = []
    for line in log.splitlines(keepends=True):
        if diagnostic := _parse_line(line.rstrip("\n"), None):
            blocks.append((diagnostic.severity, []))
        if blocks:
            blocks[-1][1].append(line)
    errors = ["".join(lines) for severity, lines in blocks if severity == "error"]
    if not errors or log.count("\n") <= _LINES_SHOWN_WHOLE:
        return log.rstrip()
    left_out = len(errors) - _ERRORS_SHOWN
    rest = f"{left_out} more errors are" if left_out > 0 else "The rest is"
    return "".join(errors[:_ERRORS_SHOWN]).rstrip() + f"\n({rest} in the exception's log.)"


def _parse_line(text: str, ptx_name: str | None) -> Diagnostic | None:
    """Return the message that starts on this line of a log, or None if no message starts there."""
    for form in _FORMS:
        match = re.match(form, text, re.IGNORECASE)
        if match is None:
            continue
        parts = match.groupdict()
        severity = parts.get("severity", "error").lower().replace("fatal", "error")
        message = text[match.end() :]
        if "line" not in parts:
            return Diagnostic(parts.get("file"), None, severity, message)
        file = parts["file"] or ptx_name
        if file is None:
            return Diagnostic(None, None, severity, message)
        # libNVVM counts its columns from 0.
        column = int(parts["offset"]) + 1 if "offset" in parts else None
        return Diagnostic(file, int(parts["line"]), severity, message, column)
    return None


# Advice that compile errors and link errors share.
#
# In these functions, `library` is the name of a native library, or "driver". `in_use` describes that library to the
# user, with its name, version and file, and `installed` is its release.

_INSTRUCTION = r"(?:Instruction|Feature|Modifier) '([^'\n]+)'[^\n]* (?:not supported on|requires) \.target"
# The instructions that one family of GPUs has, and no later one.
_ARCH_OF_INSTRUCTION = {"wgmma": Arch(90, "a"), "tcgen05": Arch(100, "a")}


def instruction_refused(log: str, arch: Arch) -> str | None:
    """Return the remedy for a PTX instruction that `arch` lacks, or None if the log reports no such instruction."""
    match = re.search(_INSTRUCTION, log)
    if match is None:
        return None
    problem = f"'{match[1]}' is not available on {arch}."
    needed = _ARCH_OF_INSTRUCTION.get(match[1].lstrip(".").partition(".")[0])
    if needed and needed.number // 10 != arch.number // 10:
        return f"{problem} It needs arch='{needed}', and a GPU of that kind."
    if arch.number >= 90 and arch.suffix != "a" and match[0].endswith("on .target"):
        specific = arch.as_specific()
        return f"{problem} Instructions that are specific to one GPU need a suffix: use arch='{specific}'."
    return f"{problem} Set arch to a GPU that has it."


def option_refused(library: str, in_use: str, installed: Release | None, settings: Settings, flag: OptionFlag) -> str:
    """Return the cause and the remedy for a flag that the library refused."""
    needed = settings.row(flag.field).since
    option = f"The option {flag.field} ({flag.text})"
    if installed and installed < needed:
        return (
            f"{option} needs CUDA {dotted(needed)} or newer, but this is {in_use}. "
            f"Leave the option out, or: {upgrade_advice(library, installed, needed)}"
        )
    return f"{option} is not accepted by {in_use}. Check its value, leave it out, or upgrade."


def arch_refused(library: str, in_use: str, installed: Release | None, arch: Arch, supported: Sequence[int]) -> str:
    """Return the cause and the remedy for an architecture that is not among those that the library `supported`."""
    if installed and arch.introduced > installed:
        remedy = f"It needs CUDA {dotted(arch.introduced)}. {upgrade_advice(library, installed, arch.introduced)}"
    elif supported and arch.number > supported[-1] and arch.number not in KNOWN_ARCH_NUMBERS:
        remedy = "If that is a new GPU, upgrade CUDA's wheels. Otherwise choose one of those for arch=."
    elif arch.number in supported:
        remedy = "The suffix 'a' starts with sm_90, and 'f' with sm_100."
    elif installed and installed >= (13, 0) and 50 <= arch.number < 75:
        remedy = "CUDA 12 supports older GPUs: install cudalink's cu12 extra."
    else:
        remedy = "Choose one of those for arch=."
    known = "other architectures"
    if supported:
        known = f"sm_{supported[0]} to sm_{supported[-1]} ({', '.join(map(str, supported))})"
    return f"{arch} is not supported by {in_use}, which knows {known}. {remedy}"


def upgrade_advice(library: str, installed: Release | None, needed: Release) -> str:
    """Return a sentence on how to upgrade the library to the release `needed`."""
    if library == "driver":
        return f"Upgrade the driver to one for CUDA {dotted(needed)} or newer."
    command = wheels.install_command(library, needed[0], needed)
    if installed and needed[0] > installed[0]:
        extra = wheels.install_extra_command(f"cu{needed[0]}")
        return f"Move to CUDA {needed[0]}, which needs a driver for it, with: {extra} && {command}"
    return f"Upgrade with: {command}"
