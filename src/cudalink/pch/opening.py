"""The leading directives of a source, and the part of them that is worth a PCH."""

import collections
import os
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from cudalink.backends import nvrtc
from cudalink.backends.base import Job
from cudalink.cpp import lexer
from cudalink.cpp.manifest import Include
from cudalink.formats.source import Source
from cudalink.formats.text import encode

# The leading directives of a source, and the part of them that is worth a PCH.

_MAY_BE_IN_A_PCH = b"include define undef pragma error if ifdef ifndef elif else endif".split()
_RENAMED = rb'#line 1( ".*")\n'
# Each cut copies the source, so their number is limited.
_MOST_CUTS = 64
# With this many files, or this many bytes of the user's own, parsing takes a second or more.
HEAVY_FILES = 150
HEAVY_BYTES = 1 << 20
_WORTH_INCLUDING = 0.2


class Cut(NamedTuple):
    """A source, split after an include. `names` are what `prefix` includes since the cut before.

    `file` is the quoted name that a leading ``#line`` gave the source, if there was one.
    """

    prefix: bytes
    rest: bytes
    names: tuple[str, ...]
    file: bytes

    @property
    def lines(self) -> int:
        return self.prefix.count(b"\n")


def cuts_of(source: bytes) -> list[Cut]:
    """The start of the source, then each place among its leading directives that follows an include outside ``#if``."""
    file = b""
    if renamed := re.match(_RENAMED, source):
        file = renamed[1]
        source = source[renamed.end() :]
    cuts = [Cut(b"", source, (), file)]
    names: list[str] = []
    depth = 0
    for directive in lexer.leading_directives(source):
        is_closed = source.endswith(b"\n", 0, directive.end)
        if directive.name not in _MAY_BE_IN_A_PCH or b"hdrstop" in directive.operand or not is_closed:
            break
        depth += directive.name.startswith(b"if") - (directive.name == b"endif")
        if directive.name == b"include":
            names.append(os.fsdecode(directive.operand.strip(b'<>"')))
        if names and depth == 0 and len(cuts) < _MOST_CUTS:
            cuts.append(Cut(source[: directive.end], source[directive.end :], tuple(names), file))
            names = []
    return cuts


def heavy_cut(job: Job, cuts: Sequence[Cut], listing: Sequence[Include]) -> Cut | None:
    """Where a PCH should end, going by the headers that a compile read. None if they are too few to need one.

    The user's own small headers are left out of the PCH where they can be, because those get edited.
    """
    weights = list(_running_weights(job, listing))
    best = None
    best_weight = weight = 0.0
    for cut in cuts:
        before = weight
        paths = []
        for name in cut.names:
            if found := _first_called(name, weights):
                del weights[: weights.index(found) + 1]
                weight = found.weight
                paths.append(found.path)
        is_toolkits = paths and all(nvrtc.is_toolkit_header(path, job) for path in paths)
        if is_toolkits or weight - before > _WORTH_INCLUDING:
            best, best_weight = cut, weight
    return best if best_weight >= 1 else None


class _Weighed(NamedTuple):
    """One of the source's own includes. `weight` is that of all headers up to its end, and is 1 for heavy ones."""

    path: str
    weight: float


def _first_called(name: str, weights: Sequence[_Weighed]) -> _Weighed | None:
    return next((one for one in weights if os.path.basename(one.path) == os.path.basename(name)), None)


def _running_weights(job: Job, listing: Sequence[Include]) -> Iterator[_Weighed]:
    in_memory = {source.name: len(source.data) for source in job.sources[1:]}
    seen: set[str] = set()
    users_bytes = 0
    outermost = ""
    for include, following in zip(listing, [*listing[1:], None], strict=False):
        path = include.path
        if include.depth == 0:
            outermost = path
        if path not in seen and not nvrtc.is_toolkit_header(path, job):
            users_bytes += in_memory.get(path) or _size_of(path)
        seen.add(path)
        if following is None or following.depth == 0:
            yield _Weighed(outermost, max(len(seen) / HEAVY_FILES, users_bytes / HEAVY_BYTES))


def _size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


# The text that is put into a source where its PCH ends.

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


# Sharing one PCH between programs whose macros differ.
#
# A PCH is made with its creator's own macros, and NVRTC reports each reference to one of them. A macro that had none is
# *hidden*: the PCH would be the same whatever it stood for, so a later program can define it anew after the PCH.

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
        spliced = lexer.spliced(text)
        if any(name in spliced for name in names):
            names -= {definition.name for definition in lexer.definitions(text)}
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
