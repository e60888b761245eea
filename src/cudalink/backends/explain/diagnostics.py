"""The logs of NVRTC, libNVVM and ptxas as Diagnostic records."""

import re

from cudalink.errors import Diagnostic

_SEVERITY = r"(?:catastrophic |internal )?(?P<severity>error|fatal|warning|remark|note)(?: #[\w-]++)? *+: "
_FORMS = (
    r"(?P<file>\S.*?)\((?P<line>\d++)(?:, ?\d++)?\): " + _SEVERITY,
    r"ptxas (?:application ptx input|(?P<file>.*?)), line (?P<line>\d++); " + _SEVERITY,
    r"(?P<file>\S.*?) \((?P<line>\d++), \d++\): ",
    r"(?:(?:ptxas|nvrtc:|libnvvm :|command-line) )?" + _SEVERITY,
)
_HINT = "Remark: The warnings can be suppressed"
_LINES_SHOWN_WHOLE = 40
_ERRORS_SHOWN = 3


def parse(log: str, main: str | None) -> list[Diagnostic]:
    """`main` is the file meant by a message that has a line number and no file name."""
    lines = [line for line in log.splitlines() if not line.startswith(_HINT)]
    return [diagnostic for line in lines if (diagnostic := _parse_line(line, main))]


def errors_in(log: str) -> list[Diagnostic]:
    return [found for found in parse(log, None) if found.severity == "error"]


def without_hint(log: str) -> str:
    """NVRTC's hint on suppressing warnings follows whichever came first, and that one may have been taken out."""
    return re.sub(rf"(?m)^{_HINT}.*\n*", "", log)


def _parse_line(text: str, main: str | None) -> Diagnostic | None:
    for form in _FORMS:
        match = re.match(form, text, re.IGNORECASE)
        if match is None:
            continue
        parts = match.groupdict()
        severity = parts.get("severity", "error").lower().replace("fatal", "error")
        message = text[match.end() :]
        if "line" not in parts:
            return Diagnostic(None, None, severity, message)
        return Diagnostic(parts["file"] or main, int(parts["line"]), severity, message)
    return None


def file_with_error_directive(log: str, main: str | None) -> str | None:
    """The file whose #error stopped the compile, if one did."""
    return next((found.file for found in parse(log, main) if found.message.startswith("#error directive")), None)


def shorten(log: str) -> str:
    """The log as an error's message shows it: a long one is cut down to its first errors, each in full."""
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
