"""Sharing one PCH between programs whose macros differ.

A PCH is made with its creator's own macros, and NVRTC reports each reference to one of them. A macro that had none is
*hidden*: the PCH would be the same whatever it stood for, so a later program can define it anew after the PCH.
"""

import collections
import re
from collections.abc import Container, Iterable, Sequence

from cudalink.backends.base import Job
from cudalink.formats import cpp
from cudalink.formats.text import encode

# A body with a comment or a line break in it would not mean the same in a #define.
_PLAIN_DEFINITION = r"[A-Za-z]\w*(?:\([\w, .]*\))?(?:=(?:(?!/[/*]|\?\?)[^\\\n\r])*)?"


def name_of(definition: str) -> str:
    return re.split(r"\W", definition, maxsplit=1)[0]


def form_of(definition: str) -> str:
    """The name, with a bracket if the macro takes arguments. Such a macro is not referred to by its bare name."""
    name = name_of(definition)
    return f"{name}(" if definition.startswith(f"{name}(") else name


def definitions_of(job: Job) -> list[str]:
    """Those in `extra_flags` stay where they are."""
    return list(job.settings.fields.get("define_macro", ()))


def movable(job: Job) -> list[str]:
    """The job's definitions that would mean the same in the text as on the command line."""
    mentions = collections.Counter(map(name_of, job.settings.texts("define_macro")))
    mentions.update(job.settings.texts("undefine_macro"))
    plain = [definition for definition in definitions_of(job) if re.fullmatch(_PLAIN_DEFINITION, definition)]
    return [definition for definition in plain if mentions[name_of(definition)] == 1]


def moved(job: Job, hidden: Container[str]) -> list[str]:
    """The job's definitions that go after a PCH in which these forms are hidden."""
    return [definition for definition in movable(job) if form_of(definition) in hidden]


def unreferenced(definitions: Sequence[str], references: bytes, texts: Iterable[bytes]) -> list[str]:
    """The definitions that a PCH did not use. `references` is NVRTC's report, and `texts` are what went into it."""
    unused = [definition for definition in definitions if b"\t%s\t" % encode(name_of(definition)) not in references]
    # The report leaves out a #define that repeats the definition in force.
    names = {encode(name_of(definition)) for definition in unused}
    for text in texts:
        spliced = cpp.spliced(text)
        if any(name in spliced for name in names):
            names -= {definition.name for definition in cpp.definitions(text)}
    return [definition for definition in unused if encode(name_of(definition)) in names]


def refusing(definitions: Iterable[str]) -> bytes:
    """A source that compiles only if none of these macros is defined."""
    return encode("".join(f"#ifdef {name_of(definition)}\n#error\n#endif\n" for definition in definitions))


def redefinitions(hidden: Iterable[str], definitions: Iterable[str]) -> list[str]:
    """The directives that replace the hidden macros of a PCH with these."""
    lines = [f"#undef {name_of(form)}" for form in hidden]
    for definition in definitions:
        name, has_body, body = definition.partition("=")
        lines.append(f"#define {name} {body if has_body else 1}")
    return lines
