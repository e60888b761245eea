"""The logs of NVRTC, libNVVM and ptxas as Diagnostic records."""

from __future__ import annotations

import re

from cudalink.errors import Diagnostic

_SEVERITY = r"(?P<severity>(?:catastrophic |internal )?error|fatal|warning|remark|note)(?: #[\w-]++)? *+: "
_FORMS = [
    re.compile(form + r"(?P<message>.*)", re.IGNORECASE)
    for form in (
        r"(?P<file>\S.*?)\((?P<line>\d++)(?:, ?\d++)?\): " + _SEVERITY,
        r"ptxas (?:application ptx input|(?P<file>.*?)), line (?P<line>\d++); " + _SEVERITY,
        r"(?P<file>\S.*?) \((?P<line>\d++), \d++\): ",
        r"(?:(?:ptxas|nvrtc:|libnvvm :|command-line) )?" + _SEVERITY,
    )
]


def parse(log: str, main: str | None) -> list[Diagnostic]:
    """`main` is the file meant by a message that has a line number and no file name."""
    found = []
    for text in log.splitlines():
        if text.startswith("Remark: The warnings can be suppressed"):
            continue
        if match := next(filter(None, (form.match(text) for form in _FORMS)), None):
            parts = match.groupdict()
            line = int(parts["line"]) if parts.get("line") else None
            severity = parts.get("severity", "error").lower().rpartition(" ")[2].replace("fatal", "error")
            found.append(Diagnostic(parts.get("file") or (main if line else None), line, severity, parts["message"]))
    return found
