"""The opening of a source, which is the directives before its first line of code, and how a PCH is fitted into it.

This file only works on text. It has three parts:

- A *cut* is a place in the opening, just after an include, where a PCH could end. `cuts_of` finds the cuts, and
  `heavy_cut` chooses among them.
- The *seam* is the text that `with_seam` inserts at a cut, to make NVRTC end the PCH there.
- A *hidden* macro is a ``-D`` macro that the headers in a PCH never used. The PCH would be the same whatever that
  macro stood for, so another program can share the PCH, and define the macro anew after the seam.
"""

import collections
import os
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from cudalink.backends import nvrtc
from cudalink.backends.base import Job
from cudalink.cpp import lexer
from cudalink.cpp.manifest import ListedHeader
from cudalink.formats.source import Source
from cudalink.formats.text import encode

# Cuts.

_DIRECTIVES_ALLOWED_IN_A_PCH = b"include define undef pragma error if ifdef ifndef elif else endif".split()
_LEADING_LINE_DIRECTIVE = rb'#line 1( ".*")\n'
# Each cut copies the source, so their number is limited.
_MOST_CUTS = 64
# Includes are *heavy* if they read this many files, or this many bytes of the user's own headers. Parsing them then
# takes a second or more. Their *weight* is the larger of the two fractions of these limits, so 1 or more is heavy.
HEAVY_FILES = 150
HEAVY_BYTES = 1 << 20
# A PCH is extended to cover a header of the user's only if that header adds more than this weight.
_WEIGHT_WORTH_INCLUDING = 0.2


class Cut(NamedTuple):
    """A source, split after an include.

    Attributes:
        prefix: The text before the cut, which goes into the PCH.
        rest: The text after the cut.
        names: The headers that the prefix includes after the previous cut, without their quotes or brackets.
        file: If the source began with ``#line 1 "name"``, a space and that quoted name. The prefix lacks that line.
    """

    prefix: bytes
    rest: bytes
    names: tuple[str, ...]
    file: bytes

    @property
    def lines(self) -> int:
        """Return the number of lines in the prefix."""
        return self.prefix.count(b"\n")


def cuts_of(source: bytes) -> list[Cut]:
    """Return the cuts of a source, in order. The first is at the very start, and has an empty prefix.

    Each of the others follows an include, or the ``#endif`` of a conditional that contains an include.
    """
    file = b""
    if line_directive := re.match(_LEADING_LINE_DIRECTIVE, source):
        file = line_directive[1]
        source = source[line_directive.end() :]
    cuts = [Cut(b"", source, (), file)]
    names: list[str] = []
    open_conditionals = 0
    for directive in lexer.leading_directives(source):
        ends_its_line = source.endswith(b"\n", 0, directive.end)
        if directive.name not in _DIRECTIVES_ALLOWED_IN_A_PCH or b"hdrstop" in directive.operand or not ends_its_line:
            break
        if directive.name.startswith(b"if"):
            open_conditionals += 1
        elif directive.name == b"endif":
            open_conditionals -= 1
        elif directive.name == b"include":
            names.append(os.fsdecode(directive.operand.strip(b'<>"')))
        if names and open_conditionals == 0 and len(cuts) < _MOST_CUTS:
            cuts.append(Cut(source[: directive.end], source[directive.end :], tuple(names), file))
            names = []
    return cuts


def heavy_cut(job: Job, cuts: Sequence[Cut], listing: Sequence[ListedHeader]) -> Cut | None:
    """Return the cut at which a PCH should end, judging by the headers that a compile read. None if they are light.

    That is the last cut that follows a toolkit header or a large header. Small headers of the user's that come later
    are left out of the PCH, because those get edited.
    """
    remaining = list(_weigh_includes(job, listing))
    best_cut = None
    best_weight = weight = 0.0
    for cut in cuts:
        weight_before = weight
        paths = []
        for name in cut.names:
            if include := _first_with_name(name, remaining):
                del remaining[: remaining.index(include) + 1]
                weight = include.weight
                paths.append(include.path)
        has_only_toolkit_headers = paths and all(nvrtc.is_toolkit_header(path, job) for path in paths)
        if has_only_toolkit_headers or weight - weight_before > _WEIGHT_WORTH_INCLUDING:
            best_cut, best_weight = cut, weight
    return best_cut if best_weight >= 1 else None


class _WeighedInclude(NamedTuple):
    """A header that the source itself includes. `weight` is that of all the headers read up to this header's end."""

    path: str
    weight: float


def _weigh_includes(job: Job, listing: Sequence[ListedHeader]) -> Iterator[_WeighedInclude]:
    """Yield each header that the source itself includes, with the running total of the weight."""
    sizes_in_memory = {source.name: len(source.data) for source in job.sources[1:]}
    seen: set[str] = set()
    users_bytes = 0
    outermost = ""
    for include, following in zip(listing, [*listing[1:], None], strict=False):
        path = include.path
        if include.depth == 0:
            outermost = path
        if path not in seen and not nvrtc.is_toolkit_header(path, job):
            users_bytes += sizes_in_memory.get(path) or _size_of(path)
        seen.add(path)
        if following is None or following.depth == 0:
            yield _WeighedInclude(outermost, max(len(seen) / HEAVY_FILES, users_bytes / HEAVY_BYTES))


def _first_with_name(name: str, includes: Sequence[_WeighedInclude]) -> _WeighedInclude | None:
    """Return the first include that has the same file name, whatever its folder."""
    for include in includes:
        if os.path.basename(include.path) == os.path.basename(name):
            return include
    return None


def _size_of(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0


# The seam.

# The seam includes this header from memory, and the header defines this macro. So both mark the end of the PCH in
# NVRTC's reports.
END_HEADER = "__cudalink_end_of_pch.h"
END_MACRO = b"__cudalink_end_of_pch"
# A PCH loses a pragma, such as pack, that waits for the next declaration. So a declaration must follow the includes.
# It has to stand in a header, because NVRTC ends the PCH at the first token of the source itself.
#
# The strict declaration fails to compile after anything that a header left open, such as extern "C". The empty
# declaration does not detect that, but it leaves the numbers that NVRTC gives to local types unchanged.
_STRICT_DECLARATION = b"""#if defined(template) || defined(int) || defined(struct)
#error
#endif
template <int> struct __cudalink_declaration {};"""
_EMPTY_DECLARATION = b";"
# These go with both --create-pch and --use-pch. Templates must wait for the overloads and specialisations that follow
# the PCH. The messages show whether NVRTC really made or used the PCH. Warning 20283 is about the seam's #line.
PCH_FLAGS = ("--instantiate-templates-in-pch=false", "--pch-messages=true", "--diag-suppress=20283")
_PCH_MESSAGE = r'(?m)^".*": %s precompiled header file ".*"\n'


def with_seam(
    job: Job, cut: Cut, definitions: Sequence[str], directives: Iterable[str] = (), *, strict: bool = False
) -> Job:
    """Return the job with a seam at the cut, and with the line numbers of the rest unchanged.

    `definitions` replace the job's ``-D`` macros, and must be those that the PCH is made with. `directives` are put
    after the end of the PCH. With `strict`, the strict declaration is used even if it changes names in the output.
    """
    declaration = _STRICT_DECLARATION
    if numbers_local_types(job) and not strict:
        declaration = _EMPTY_DECLARATION
    end_header = Source(END_HEADER, "header", b"#define %s\n%s\n" % (END_MACRO, declaration))
    # NVRTC first skims the leading directives, and expands the macros in them. The semicolon ends that.
    lines = [f"#include <{END_HEADER}>", "#pragma nv_hdrstop", ";", *directives]
    seam = encode("\n".join(lines)) + b"\n#line %d%s\n" % (cut.lines + 1, cut.file)
    main, *headers = job.sources
    sources = (main._replace(data=cut.prefix + seam + cut.rest), *headers, end_header)
    return replace(job, sources=sources, settings=job.settings.with_fields(define_macro=tuple(definitions)))


def numbers_local_types(job: Job) -> bool:
    """Return whether the job's output contains the numbered names that NVRTC gives to local types."""
    return job.lto or job.settings.is_on("debug")


def find_pch_message(log: str, verb: str) -> re.Match[str] | None:
    """Find the line in which NVRTC says that it is "creating" or "using" a PCH. `verb` is one of those two words."""
    return re.search(_PCH_MESSAGE % verb, log)


def without_pch_messages(log: str) -> str:
    """Return the log as a plain compile gives it, without NVRTC's lines about the PCH."""
    return re.sub(_PCH_MESSAGE % "(?:creating|using)", "", log)


# Hidden macros. A *definition* is an item of `define_macro`, such as "WIDTH=32" or "STEP(x)=x + 1".

# A body with a comment, a trigraph or a line break in it would not mean the same in a #define.
_SIMPLE_DEFINITION = r"[A-Za-z]\w*(?:\([\w, .]*\))?(?:=(?:(?!/[/*]|\?\?)[^\\\n\r])*)?"


def definitions_of(job: Job) -> list[str]:
    """Return the definitions in the job's `define_macro`. Those in `extra_flags` are not included, and never move."""
    return list(job.settings.fields.get("define_macro", ()))


def form_of(definition: str) -> str:
    """Return the macro's *form*: its name, with a bracket if it takes arguments, such as "WIDTH" or "STEP(".

    A header that contains the bare word STEP does not use the macro "STEP(", but would use a macro "STEP".
    """
    name = _name_of(definition)
    return f"{name}(" if definition.startswith(f"{name}(") else name


def movable_definitions(job: Job) -> list[str]:
    """Return the job's definitions that would mean the same in a ``#define`` as they do on the command line."""
    mentions = collections.Counter(map(_name_of, job.settings.texts("define_macro")))
    mentions.update(job.settings.texts("undefine_macro"))
    simple = [definition for definition in definitions_of(job) if re.fullmatch(_SIMPLE_DEFINITION, definition)]
    return [definition for definition in simple if mentions[_name_of(definition)] == 1]


def moved_definitions(job: Job, hidden: Container[str]) -> list[str]:
    """Return the job's definitions that go after the seam of a PCH in which these forms are hidden."""
    return [definition for definition in movable_definitions(job) if form_of(definition) in hidden]


def unreferenced_definitions(definitions: Sequence[str], references: bytes, texts: Iterable[bytes]) -> list[str]:
    """Return the definitions that the headers of a PCH did not use.

    `references` is NVRTC's cross-reference report, and `texts` are all the texts that went into the PCH.
    """
    unused = [definition for definition in definitions if b"\t%s\t" % encode(_name_of(definition)) not in references]
    # The report leaves out a #define that repeats the definition in force, so the texts are searched for those.
    names = {encode(_name_of(definition)) for definition in unused}
    for text in texts:
        spliced = lexer.spliced(text)
        if any(name in spliced for name in names):
            names -= {definition.name for definition in lexer.definitions(text)}
    return [definition for definition in unused if encode(_name_of(definition)) in names]


def source_that_refuses(definitions: Iterable[str]) -> bytes:
    """Return a source that compiles only if none of these macros is defined."""
    return encode("".join(f"#ifdef {_name_of(definition)}\n#error\n#endif\n" for definition in definitions))


def redefinitions(hidden: Iterable[str], definitions: Iterable[str]) -> list[str]:
    """Return the directives that replace the hidden macros of a PCH with these definitions."""
    lines = [f"#undef {_name_of(form)}" for form in hidden]
    for definition in definitions:
        name, has_body, body = definition.partition("=")
        lines.append(f"#define {name} {body if has_body else 1}")
    return lines


def _name_of(definition: str) -> str:
    return re.split(r"\W", definition, maxsplit=1)[0]
