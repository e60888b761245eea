"""The logs of NVRTC, libNVVM and ptxas as Diagnostic records."""

import re
from collections.abc import Iterable

from cudalink.errors import Diagnostic
from cudalink.formats import cpp
from cudalink.formats.files import read_or_empty
from cudalink.formats.source import Source

_SEVERITY = r"(?:catastrophic |internal )?(?P<severity>error|fatal|warning|remark|note)(?: #[\w-]++)? *+: "
_FORMS = (
    r"(?P<file>\S.*?)\((?P<line>\d++)(?:, ?\d++)?\): " + _SEVERITY,
    r"ptxas (?:application ptx input|(?P<file>.*?)), line (?P<line>\d++); " + _SEVERITY,
    r"(?P<file>\S.*?) \((?P<line>\d++), \d++\): ",
    r"(?:(?:ptxas|nvrtc:|libnvvm :|command-line) )?" + _SEVERITY,
)
_LINES_SHOWN_WHOLE = 40
_ERRORS_SHOWN = 3
_MOST_MACROS = 20


class SourceLines:
    """The code that diagnostics are about. NVRTC's log leaves out its macros, and an older one's shows none of it."""

    def __init__(self, in_memory: Iterable[Source]) -> None:
        self._unread = {source.name: source.data for source in in_memory}
        self._lines: dict[str, list[bytes]] = {}
        self._definitions: dict[bytes, bytes] = {}

    def code_at(self, found: Diagnostic) -> list[bytes]:
        """The line, and the definition of each macro that it leads to, as far as a few of them."""
        if found.file is None or found.line is None:
            return []
        for file in (*self._unread, found.file):
            self._read(file)
        code = self._lines[found.file][found.line - 1 : found.line]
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
        for directive in cpp.directives(text):
            if directive.name == b"define" and (name := re.match(rb"\w+", directive.operand)):
                self._definitions[name[0]] = directive.operand


def parse(log: str, main: str | None) -> list[Diagnostic]:
    """`main` is the file meant by a message that has a line number and no file name."""
    lines = [line for line in log.splitlines() if not line.startswith("Remark: The warnings can be suppressed")]
    return [diagnostic for line in lines if (diagnostic := _parse_line(line, main))]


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
