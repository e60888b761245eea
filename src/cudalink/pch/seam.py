"""The text that is put into a source where its PCH ends."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from cudalink.backends.base import Job
from cudalink.formats.source import Source
from cudalink.formats.text import encode
from cudalink.pch.opening import Cut

END_HEADER = "__cudalink_end_of_pch.h"
END_MACRO = b"__cudalink_end_of_pch"
# A PCH loses a pragma such as pack that waits for the next declaration, so one follows the includes. It has to stand in
# a header, because NVRTC ends the PCH at the source's own first token. The strict one fails after anything that is left
# open, such as extern "C". The empty one does not, but it leaves NVRTC's numbers for local types as they are.
_STRICT_DECLARATION = b"""#if defined(template) || defined(int) || defined(struct)
#error
#endif
template <int> struct __cudalink_declaration {};"""
_EMPTY_DECLARATION = b";"
# Templates must wait for the overloads and specialisations that follow the PCH. The warning is about the #line.
FLAGS = ("--instantiate-templates-in-pch=false", "--pch-messages=true", "--diag-suppress=20283")
_MESSAGE = r'(?m)^".*": %s precompiled header file ".*"\n'


def names_local_types(job: Job) -> bool:
    """Whether the job's output has NVRTC's numbered names for them."""
    return job.lto or job.settings.is_on("debug")


def with_seam(
    job: Job, cut: Cut, definitions: Sequence[str], directives: Iterable[str] = (), *, strict: bool = False
) -> Job:
    """The job with its PCH ending at the cut. The PCH is made with `definitions`, and `directives` follow it."""
    declaration = _EMPTY_DECLARATION if names_local_types(job) and not strict else _STRICT_DECLARATION
    end = Source(END_HEADER, "header", b"#define %s\n%s\n" % (END_MACRO, declaration))
    # NVRTC first skims the leading directives, and expands the macros in them. The semicolon ends that.
    lines = [f"#include <{END_HEADER}>", "#pragma nv_hdrstop", ";", *directives]
    seam = encode("\n".join(lines)) + b"\n#line %d%s\n" % (cut.lines + 1, cut.file)
    main, *headers = job.sources
    sources = (main._replace(data=cut.prefix + seam + cut.rest), *headers, end)
    return replace(job, sources=sources, settings=job.settings.with_fields(define_macro=tuple(definitions)))


def find_message(log: str, verb: str) -> re.Match[str] | None:
    """NVRTC's line that it is "creating" or "using" a PCH."""
    return re.search(_MESSAGE % verb, log)


def without_messages(log: str) -> str:
    """Return the log as a plain compile gives it, without NVRTC's lines about the PCH."""
    return re.sub(_MESSAGE % "(?:creating|using)", "", log)
