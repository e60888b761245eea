"""Sharing one PCH between programs whose macros differ.

A macro that no header can see is *hidden*: it is defined after the PCH, in the text. Two things prove that. Its name
stands in no header. And while the PCH is made, it is defined so that expanding it is an error, which catches a name
that a header builds by pasting.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable

from cudalink.backends.base import Job
from cudalink.formats.text import encode
from cudalink.includes.scan import blanked
from cudalink.precompiled.opening import Cut

TRAP = "__cudalink_hidden"
# NVRTC's built-in header, whose text is not at hand, asks about names such as these.
_MAYBE_BUILT_IN = r"_\w*|(?:CUDA|CU_|NV_)\w*|NDEBUG|NOMINMAX|NULL|assert|warpSize|defined"
# A body with a comment or a line break in it would not mean the same in a #define.
_PLAIN_DEFINITION = r"\w+(?:\([\w, .]*\))?(?:=(?:(?!/[/*]|\?\?)[^\\\n\r])*)?"
# The operand of "defined" is not expanded, so a pasted one would not spring the trap.
_ASKS_ABOUT_A_PARAMETER = rb"#[ \t]*+define[ \t]++\w++\([^\n]*\bdefined\b"


def name_of(definition: str) -> str:
    return re.split(r"\W", definition, maxsplit=1)[0]


def definitions_of(job: Job) -> tuple[str, ...]:
    """Those in `extra_flags` stay where they are."""
    return tuple(job.settings.fields.get("define_macro", ()))


def movable(job: Job) -> set[str]:
    """The job's macros that would mean the same in the text as on the command line."""
    counts = collections.Counter(map(name_of, job.settings.texts("define_macro")))
    counts.update(job.settings.texts("undefine_macro"))
    plain = {name_of(text) for text in definitions_of(job) if re.fullmatch(_PLAIN_DEFINITION, text)}
    return {name for name in plain if counts[name] == 1 and not re.fullmatch(_MAYBE_BUILT_IN, name)}


def unmovable(job: Job) -> set[str]:
    mentioned = (*job.settings.texts("define_macro"), *job.settings.texts("undefine_macro"))
    return set(map(name_of, mentioned)) - movable(job)


def not_named_in(texts: Iterable[bytes], names: set[str]) -> set[str]:
    unseen = set(names)
    for text in texts:
        if not unseen:
            break
        text = text.replace(b"\\\r\n", b"").replace(b"\\\n", b"")
        suspects = [name for name in unseen if encode(name) in text]
        if suspects or re.search(_ASKS_ABOUT_A_PARAMETER, text):
            code = blanked(text)
            if re.search(_ASKS_ABOUT_A_PARAMETER, code):
                return set()
            unseen -= {name for name in suspects if re.search(rb"\b%s\b" % encode(name), code)}
    return unseen


def hideable(job: Job, names: set[str], texts: Iterable[bytes]) -> list[str]:
    """Those of the names that stand neither in the texts, nor in the body of a macro that the texts can see."""
    hidden = not_named_in(texts, names)
    while True:
        seen = [text for text in job.settings.texts("define_macro") if name_of(text) not in hidden]
        fewer = not_named_in(map(encode, seen), hidden)
        if fewer == hidden:
            return sorted(hidden)
        hidden = fewer


def visible(job: Job, hidden: Iterable[str]) -> list[str]:
    """The definitions that go into the PCH."""
    names = set(hidden)
    return [definition for definition in definitions_of(job) if name_of(definition) not in names]


def around_pch(job: Job, cut: Cut, hidden: list[str], marker: str | None) -> Job:
    """The same compile, with the PCH ending at the cut. `hidden` may have names that the job does not define.

    `marker` is an empty header to include there.
    """
    # NVRTC first skims the leading directives, and expands the macros in them. A declaration ends that.
    lines = ["#pragma nv_hdrstop", 'static_assert(true, "");', *(f"#undef {name}" for name in hidden)]
    if marker is not None:
        lines.append(f'#include "{marker}"')
    for definition in definitions_of(job):
        if name_of(definition) in hidden:
            name, has_body, body = definition.partition("=")
            lines.append(f"#define {name} {body if has_body else 1}")
    seam = encode("\n".join(lines)) + b"\n#line %d%s\n" % (cut.lines + 1, cut.file)
    main = job.sources[0]._replace(data=cut.prefix + seam + cut.rest)
    traps = [f"{TRAP}()=", *(f"{name}={TRAP}(1)" for name in hidden)]
    settings = job.settings.with_fields(define_macro=(*visible(job, hidden), *traps))
    return job._replace(sources=(main, *job.sources[1:]), settings=settings)
