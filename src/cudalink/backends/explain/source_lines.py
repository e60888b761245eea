"""The code that diagnostics are about."""

import functools
import itertools
import re

from cudalink.backends.base import Job
from cudalink.backends.explain import diagnostics
from cudalink.backends.nvrtc import api
from cudalink.errors import Diagnostic
from cudalink.formats import cpp
from cudalink.formats.files import read_or_empty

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
        return api.texts_of(self._job)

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
        self._definitions |= {macro.name: macro.rest for macro in cpp.definitions(text)}
