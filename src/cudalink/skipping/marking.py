"""Prepare the user's files for NVRTC's preprocessor, by adding markers and nvcc's macros.

The preprocessor's output has no columns, and does not say which branches were taken. So each file gets *markers*, which
are numbered identifiers: one after each directive, and one after each semicolon or brace. In outline::

    #ifdef A                #ifdef A
    int a; int b;           __cudalink_mark_1_ int a; __cudalink_mark_2_ int b; __cudalink_mark_3_
    #endif                  #endif
                            __cudalink_mark_4_

Markers pass through the preprocessor unchanged. If marker 1 comes out, the branch was taken, and the tokens between
markers 2 and 3 came from the text ``int b;``. The part of a file between two markers is a *segment*.

The user's conditions must also be decided as under nvcc. So the marked text defines the host compiler's macros, such as
``__GNUC__``, but hides them around each library's header, which must still see NVRTC. It also defines the *implicit*
macros, such as INT_MAX, which nvcc provides without an include.
"""

from __future__ import annotations

import enum
import functools
import os
import re
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

from cudalink.backends import nvrtc
from cudalink.backends.base import Job
from cudalink.cpp import lexer
from cudalink.formats.text import encode
from cudalink.nvcc import host_compiler, is_standard_header, remarks, standard
from cudalink.skipping import files
from cudalink.skipping.files import (
    HEADER_NAME,
    HeaderFinder,
    ResolvedHeader,
    UserFile,
    include_directive,
    line_directive,
)

MARKER = rb"__cudalink_mark_(\d+)_"
# NVRTC may have these operators too, and answer differently from GCC. So they get `_PREFIX` in the user's directives,
# which turns them into macros that give GCC's answers.
_OPERATORS_OF_GCC = rb"\b(?=__has_(?:attribute|builtin)\b)"
_PREFIX = b"__cudalink_host"
# These two generated headers define and undefine the host compiler's macros, which no library must see.
_SHOW_HOST = "cudalink/show_host.h"
_HIDE_HOST = "cudalink/hide_host.h"
# What those headers contain for each macro. A macro that NVRTC defines itself is left alone, and so is a macro that the
# user has undefined.
_SHOW_MACRO = """#if defined(__cudalink_hidden_{0}) && !defined({0})
#define {0}{1}
#define __cudalink_shown_{0}
#endif
"""
_HIDE_MACRO = """#undef __cudalink_hidden_{0}
#if defined(__cudalink_shown_{0}) && defined({0})
#undef {0}
#define __cudalink_hidden_{0}
#endif
"""
# This word follows the marker of a "#pragma push_macro" in the output if the macro was defined at that point.
IS_DEFINED = b"__cudalink_is_defined"
_INCLUDES = (b"include", b"include_next")
# NVRTC defines these words as macros, mostly for attributes. They are made to expand to themselves, so that the parser
# can recognise them.
_KEPT_AS_WORDS = (
    b"__global__ __device__ __host__ __shared__ __constant__ __managed__ __forceinline__ __align__ __launch_bounds__ "
    b"__grid_constant__ __cluster_dims__ __maxnreg__ __tile_global__ __tile__ NULL assert"
).split()
# NVRTC denies having these attributes of GCC's. A condition is changed to ask for an attribute that both have.
_ATTRIBUTE_OF_GCC = rb"(?<=\()\s*+(?:(?:__)?gnu(?:__)?\s*+::\s*+(\w+)|(no_unique_address))\s*+(?=\))"
# NVRTC has the runtime's headers built in, so no library needs to be read to test these macros.
_BUILT_IN_MACROS = (b"__DRIVER_TYPES_H__", b"__CUDA_RUNTIME_H__", b"CUDART_VERSION")
_LARGE_TABLE_BYTES = 200


class MarkedSource:
    """The marked text of every file that the source may include, whichever branches are taken.

    Two of the arguments are known only once the preprocessor has run. They start empty, and the source is marked again
    when they grow.

    Args:
        job: The original job.
        roots: A made-up file with an include for each `pre_include` option, and then the main source.
        headers: Finds the included headers.
        computed: The headers whose names come from macros, by name.
        restorations: The directives that restore a macro at a ``#pragma pop_macro`` or after an include.

    Attributes:
        main: The main source.
        files: All of the user's files, as the keys of a dict.
        markers: The markers, by their numbers.
        included: The header that each include leads to, except for computed includes.
        macros_in_options: The macros that the user's options define or undefine.
        macro_graph: The macros of the user's files, those of the options, and the implicit macros.
        tested_words: Every word that a condition may depend on, directly or through macros.
        macros_of: Returns the macros that a library's header may define.
    """

    def __init__(
        self,
        job: Job,
        roots: list[UserFile],
        headers: HeaderFinder,
        computed: Mapping[str, ResolvedHeader],
        restorations: Mapping[FileOffset, bytes],
    ) -> None:
        self._job = job
        self._headers = headers
        self._restorations = restorations
        self.main = roots[-1]
        self.macros_in_options = files.named_in_options(job)
        self.markers: list[Marker] = []
        self.included: dict[FileOffset, ResolvedHeader] = {}
        self.files = self._find_files([*roots, *(header.file for header in computed.values() if header.file)])

        definitions = [definition for file in self.files for definition in lexer.definitions_among(file.directives)]
        self.macro_graph = files.MacroGraph(
            [*definitions, *files.definitions_in_options(job), *_implicit_definitions()]
        )
        tests = (text for file in self.files for _, text in files.dependent_directives(file.directives))
        self.tested_words = self.macro_graph.reached_from(re.findall(rb"\w+", b" ".join(tests)))
        self.macros_of = functools.cache(self._macros_of)

        self._main_text = b"".join(map(self._mark_file, roots))
        self._header_texts = {_marked_name(file): self._mark_file(file) for file in self.files if file not in roots}
        self._header_texts |= {name: self._text_for_header(header, by_path=True) for name, header in computed.items()}

    def texts(self, assumed: Mapping[str, str]) -> tuple[bytes, dict[str, bytes]]:
        """Return the main text to preprocess, and the texts of its headers by name.

        `assumed` maps unknown macros to the definitions to try (see assumptions.py). A key such as ``<name>`` means
        that the header is assumed to exist.
        """
        # An empty header makes __has_include true for a header that the host compiler would find.
        absent = (name for name, header in self.probed_headers.items() if header.path is None)
        headers = {name: b"" for name in absent if host_compiler.host_has_header(name) or f"<{name}>" in assumed}
        host_macros = self._macros_of_the_host(assumed)
        headers[_SHOW_HOST] = _with_prefix(encode("".join(_SHOW_MACRO.format(*macro) for macro in host_macros.items())))
        headers[_HIDE_HOST] = _with_prefix(encode("".join(map(_HIDE_MACRO.format, host_macros))))
        hidden = _with_prefix(encode("".join(f"#define __cudalink_hidden_{name}\n" for name in host_macros)))
        return hidden + self._prologue() + self._main_text, headers | self._header_texts

    @functools.cached_property
    def probed_headers(self) -> dict[str, ResolvedHeader]:
        """Return the headers that ``__has_include`` may ask about, by name.

        The operator can be called through a macro, so every header name in a condition or a definition counts.
        """
        if b"__has_include" not in self.tested_words:
            return {}
        found = {}
        for file in self.files:
            operands = (
                directive.operand for directive in file.directives if directive.name in (b"if", b"elif", b"define")
            )
            for spelled in re.finditer(HEADER_NAME, b"\n".join(operands)):
                if re.fullmatch(rb"[\w./+-]+", spelled[2]) and (header := self._headers.find_include(spelled[0], file)):
                    found[header.name] = header
        return found

    def libraries_of(self, header: ResolvedHeader) -> list[ResolvedHeader]:
        """Return the libraries' headers to read for the macros of this include.

        That is the header itself if it is a library's. For a host header, it is the headers that define its version
        macros.
        """
        if header.host_group is not None:
            found = map(self._headers.search, host_compiler.headers_with_versions(header.name))
            return [library for library in found if library.path]
        if header.file is None and header.path:
            return [header]
        return []

    def _macros_of(self, library: ResolvedHeader) -> Set[bytes]:
        path = library.path or ""
        is_installed = is_standard_header(path) or nvrtc.is_toolkit_header(path, self._job)
        scan = files.macros_of_toolkit_header if is_installed else files.macros_of_library
        return scan(path, tuple(self._headers.folders))

    def _find_files(self, pending: list[UserFile]) -> dict[UserFile, None]:
        """Return these files and all of the user's headers that they may include. Also fill in `included`."""
        found: dict[UserFile, None] = {}
        while pending:
            file = pending.pop()
            if file in found:
                continue
            found[file] = None
            for directive in file.directives:
                if directive.name not in _INCLUDES:
                    continue
                header = self._headers.find_include(directive.operand, file, is_next=directive.name == b"include_next")
                if header is not None:
                    self.included[FileOffset(file, directive.start)] = header
                    if header.file is not None:
                        pending.append(header.file)
        return found

    def _prologue(self) -> bytes:
        """Return the directives that define what nvcc has defined before the first line."""
        lines = [b"#ifdef %s\n#undef %s\n#define %s %s\n#endif" % ((word,) * 4) for word in _KEPT_AS_WORDS]
        lines += [b"#define " + macro.encode() for macro in (standard.IN_WHOLE_FILE, standard.LIGHT)]
        # A macro that no condition tests stays a name in the output, where it shows which header the code needs.
        for name, rest in _implicit_definitions():
            if (
                name in self.tested_words or files.PASTING in self.tested_words
            ) and name.decode() not in self.macros_in_options:
                lines.append(b"#ifndef %s\n#define %s%s\n#endif" % (name, name, rest))
        return b"\n".join([*lines, include_directive(_SHOW_HOST), b""])

    def _macros_of_the_host(self, assumed: Mapping[str, str]) -> dict[str, str]:
        """Return the macros that the user's files see and libraries do not, each with the text after its name."""
        defined = {name: f" {values[-1]}" for name, values in host_compiler.version_macros().items()}
        defined |= host_compiler.known_definitions()
        for name in self.macros_in_options:
            defined.pop(name, None)
        given = (
            (name.decode("latin-1"), rest.decode("latin-1")) for name, rest in files.definitions_in_options(self._job)
        )
        defined |= {name: rest for name, rest in given if host_compiler.is_host_compiler_macro(name)}
        for word in filter(host_compiler.gcc_has, (word.decode("latin-1") for word in self.tested_words)):
            defined[host_compiler.GCC_HAS_PREFIX + word] = " 1"
        return defined | {name: rest for name, rest in assumed.items() if not name.startswith("<")}

    def _mark_file(self, file: UserFile) -> bytes:
        """Return the file's text with its markers, and with ``#line`` directives that keep its line numbers."""
        pieces = [self._add_marker(MarkerKind.START, file, 0), b"\n", line_directive(file.line_at(0))]
        parentheses = _ParenthesisCounter()
        offset = 0
        for directive in file.directives:
            pieces += self._mark_code(file, offset, directive.start, parentheses)
            parentheses.follow_directive(directive)
            # No macro can have an include among its arguments.
            is_cut = parentheses.depth == 0 or directive.name in _INCLUDES
            pieces += (self._text_for_directive(file, directive), b"\n")
            pieces.append(
                self._add_marker(MarkerKind.CUT if is_cut else MarkerKind.REACHED, file, directive.end, directive)
            )
            if pushed := files.macro_in_pragma(directive, b"push_macro"):
                pieces.append(b"\n#ifdef %s\n%s\n#endif" % (pushed, IS_DEFINED))
            pieces += (b"\n", line_directive(file.line_at(directive.end)))
            offset = directive.end
        pieces += self._mark_code(file, offset, len(file.data), parentheses)
        # The last line may end with a backslash.
        pieces += (b"\n\n", self._add_marker(MarkerKind.END, file, len(file.data)), b"\n")
        return b"".join(pieces)

    def _mark_code(self, file: UserFile, start: int, end: int, parentheses: _ParenthesisCounter) -> Iterator[bytes]:
        """Yield the pieces of the text between two directives, with a marker after each separator.

        No marker is put inside parentheses, where it could become part of a macro's argument. A closing parenthesis
        gets a marker only if a word follows, as after a macro that is used without a semicolon.
        """
        data = file.data
        is_before_a_word = re.compile(rb"\s*+[A-Za-z_]").match
        for separator in lexer.separators(data, start, end):
            character = data[separator.start : separator.start + 1]
            parentheses.count(character)
            if parentheses.depth or (character == b")" and not is_before_a_word(data, separator.stop)):
                continue
            if len(separator) > _LARGE_TABLE_BYTES:
                # A table is kept or removed as a whole, so its numbers need not be preprocessed and parsed.
                yield data[start : separator.start] + self._add_marker(MarkerKind.CUT, file, separator.start)
                yield b"{0}\n" + line_directive(file.line_at(separator.stop))
            else:
                yield data[start : separator.stop]
            yield self._add_marker(MarkerKind.CUT, file, separator.stop)
            start = separator.stop
        yield data[start:end]

    def _add_marker(
        self, kind: MarkerKind, file: UserFile, offset: int, directive: lexer.Directive | None = None
    ) -> bytes:
        """Record a new marker, and return its text."""
        self.markers.append(Marker(kind, file, offset, directive))
        return b" __cudalink_mark_%d_ " % (len(self.markers) - 1)

    def _text_for_directive(self, file: UserFile, directive: lexer.Directive) -> bytes:
        """Return the text that the preprocessor gets in place of the directive.

        A directive that would stop the preprocessor, such as ``#error``, is left out. Its marker still shows whether it
        was reached.
        """
        position = FileOffset(file, directive.start)
        if directive.name in _INCLUDES:
            restoration = b"\n" + self._restorations.get(position, b"")
            start = self._add_marker(MarkerKind.INCLUDE, file, directive.start, directive) + b"\n"
            if position in self.included:
                is_next = directive.name == b"include_next"
                return start + self._text_for_header(self.included[position], by_path=is_next) + restoration
            name = self._add_marker(MarkerKind.COMPUTED_INCLUDE, file, directive.start, directive) + directive.operand
            return name + start + line_directive(file.line_at(directive.start)) + b"#include " + directive.operand
        if directive.name in (b"error", b"warning", b"line", b""):
            return b""
        if directive.name == b"pragma" and directive.operand != b"once":
            # A _Pragma can stand in the middle of a line.
            return b"\n" + self._restorations.get(position, b"")
        operand = directive.operand
        if remarks.condition_of(directive):
            operand = re.sub(_ATTRIBUTE_OF_GCC, _attribute_that_nvrtc_has, operand)
        return _with_prefix(b"#%s %s" % (directive.name, operand))

    def _text_for_header(self, header: ResolvedHeader, *, by_path: bool) -> bytes:
        """Return the text that the preprocessor gets in place of an include of this header.

        A library can take a second to preprocess, so it is included only if a condition may depend on its macros. With
        `by_path`, the library is named by its absolute path, because a search for its name might find another file.
        """
        if header.file is not None:
            return include_directive(_marked_name(header.file))
        lines = files.definitions_of_group(header.host_group) if header.host_group else []
        if not self._tested_library_words:
            return b"\n".join(lines)
        for library in self.libraries_of(header):
            if files.PASTING in self.tested_words or not self._tested_library_words.isdisjoint(self.macros_of(library)):
                name = os.path.abspath(library.path or "") if by_path else library.name
                lines += (include_directive(_HIDE_HOST), encode(f"#include <{name}>"), include_directive(_SHOW_HOST))
        return b"\n".join(lines)

    @functools.cached_property
    def _tested_library_words(self) -> set[bytes]:
        """Return the tested words that a library might define."""
        answered = {
            b"defined",
            *remarks.ALWAYS_DEFINED,
            *_BUILT_IN_MACROS,
            *(name for name, _ in _implicit_definitions()),
        }
        names = (word for word in self.tested_words - answered if not word[:1].isdigit())
        return {name for name in names if not host_compiler.is_host_compiler_macro(name.decode("latin-1"))}


class Marker(NamedTuple):
    """The place in a file that a marker's number stands for.

    Attributes:
        kind: What the marker stands for.
        file: The file that has the marker.
        offset: Where the marker is in the file's original text.
        directive: The directive that the marker follows, or the include that it precedes, if any.
    """

    kind: MarkerKind
    file: UserFile
    offset: int
    directive: lexer.Directive | None = None


class MarkerKind(enum.Enum):
    """What a marker stands for.

    Attributes:
        START: The start of a file.
        END: The end of a file.
        CUT: The end of one segment and the start of the next. After a directive, it also shows that the directive was
            reached.
        REACHED: Only shows that a directive was reached. It is used inside parentheses, which may hold the arguments of
            a macro and so cannot be cut.
        INCLUDE: An include. The header's text follows.
        COMPUTED_INCLUDE: An include such as ``#include NAME``. What the macro expands to follows.
    """

    START = enum.auto()
    END = enum.auto()
    CUT = enum.auto()
    REACHED = enum.auto()
    INCLUDE = enum.auto()
    COMPUTED_INCLUDE = enum.auto()


class FileOffset(NamedTuple):
    """An offset in a file."""

    file: UserFile
    offset: int


def without_markers(log: str) -> str:
    """Return the preprocessor's log as if it had been given the user's own text."""
    return re.sub(f" ?{MARKER.decode()} ?|{_PREFIX.decode()}", "", log)


class _ParenthesisCounter:
    """Counts the open parentheses of a file without knowing which branches are taken."""

    def __init__(self) -> None:
        self.depth = 0
        # For each open #if: the depth at its start, and the depths at the ends of its branches.
        self._chains: list[tuple[int, list[int]]] = []

    def count(self, character: bytes) -> None:
        self.depth = max(self.depth + (character == b"(") - (character == b")"), 0)

    def follow_directive(self, directive: lexer.Directive) -> None:
        """Adjust the depth at a directive: each branch of an ``#if`` starts at the depth that the ``#if`` had."""
        if directive.name.startswith(b"if"):
            self._chains.append((self.depth, []))
        elif directive.name.startswith(b"el") and self._chains:
            self._chains[-1][1].append(self.depth)
            self.depth = self._chains[-1][0]
        elif directive.name == b"endif" and self._chains:
            # A branch that is never taken can hold any text, so the lowest count is the most credible.
            at_start, at_ends = self._chains.pop()
            self.depth = min(self.depth, *(at_ends or [at_start]))


@functools.cache
def _implicit_definitions() -> list[lexer.Definition]:
    """Return the definitions of the implicit macros, such as INT_MAX, for this platform."""
    is_defined = {b"__LP64__": os.name != "nt"}

    def truth(name: bytes) -> remarks.Truth:
        return remarks.Truth.TRUE if is_defined.get(name) else remarks.Truth.FALSE

    return list(lexer.definitions_among(remarks.reachable_directives(standard.implicit_definitions(), truth)))


def _marked_name(file: UserFile) -> str:
    return f"{file.alias}.marked"


def _with_prefix(directives: bytes) -> bytes:
    """Rename ``__has_attribute`` and ``__has_builtin`` in the directives to the macros that imitate GCC's."""
    return re.sub(_OPERATORS_OF_GCC, _PREFIX, directives)


def _attribute_that_nvrtc_has(asked: re.Match[bytes]) -> bytes:
    """Return "deprecated" if GCC has the attribute that is asked for, so that NVRTC answers yes too."""
    return b"deprecated" if host_compiler.gcc_has((asked[1] or asked[2]).decode()) else asked[0]
