"""The text that is put into a source where its PCH ends."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cudalink.backends.base import Job
from cudalink.formats import cpp
from cudalink.formats.source import Source
from cudalink.formats.text import encode
from cudalink.pch.opening import Cut

END_MACRO = b"__cudalink_end_of_pch"
# A PCH loses a pragma such as pack that waits for the next declaration. The empty declaration takes that up, fails
# after anything else that is left open, and has no word that a header could have made a macro. It has to stand in a
# header, because NVRTC ends the PCH at the source's own first token.
END_HEADER = Source("__cudalink_end_of_pch.h", "header", b"#define %s\n;\n" % END_MACRO)
# Templates must wait for the overloads and specialisations that follow the PCH. The warning is about the #line.
FLAGS = ("--instantiate-templates-in-pch=false", "--pch-messages=true", "--diag-suppress=20283")
_MESSAGE = r'(?m)^".*": %s precompiled header file ".*"\n'


def with_seam(job: Job, cut: Cut, definitions: Sequence[str], directives: Iterable[str] = ()) -> Job:
    """The job with its PCH ending at the cut. The PCH is made with `definitions`, and `directives` follow it."""
    # NVRTC first skims the leading directives, and expands the macros in them. The semicolon ends that.
    lines = [f"#include <{END_HEADER.name}>", "#pragma nv_hdrstop", ";", *directives]
    seam = encode("\n".join(lines)) + b"\n#line %d%s\n" % (cut.lines + 1, cut.file)
    main, *headers = job.sources
    sources = (main._replace(data=cut.prefix + seam + cut.rest), *headers, END_HEADER)
    return replace(job, sources=sources, settings=job.settings.with_fields(define_macro=tuple(definitions)))


def find_message(log: str, verb: str) -> re.Match[str] | None:
    """NVRTC's line that it is "creating" or "using" a PCH."""
    return re.search(_MESSAGE % verb, log)


def ends_in_linkage(text: bytes) -> bool:
    """Whether the last code is ``extern "C"``, which the empty declaration would take from the one that follows."""
    start = text.rfind(b"extern")
    if start < 0:
        return False
    code = []
    is_directive = False
    for token in cpp.tokens(text[start:]):
        is_directive = token.kind != "newline" and (is_directive or token.text == b"#")
        if token.kind != "newline" and not is_directive:
            code.append(token.kind)
        if len(code) > 2:
            return False
    return code == ["word", "literal"]
