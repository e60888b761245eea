"""Preparing the user's files for NVRTC's preprocessor.

The preprocessor's output has no columns, and does not say which branches were taken. So each file gets numbered
markers: one after each directive, and one after each semicolon or brace. The markers pass through as identifiers, and
those that come out show which directives were reached, and which part of which file each token came from.
"""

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
from cudalink.skipping.files import HEADER_NAME, File, Header, Headers, including, numbering

MARKER = rb"__cudalink_mark_(\d+)_"
# NVRTC may have these operators too, with other answers. They get a prefix in the user's directives.
_OPERATORS_OF_GCC = rb"\b(?=__has_(?:attribute|builtin)\b)"
_PREFIX = b"__cudalink_host"
# These headers define and undefine the host compiler's macros. No library must see those macros.
_SHOW_HOST = "cudalink/show_host.h"
_HIDE_HOST = "cudalink/hide_host.h"
# A macro that NVRTC has itself is left alone, and so is a macro that the user has undefined.
_SHOWING = """#if defined(__cudalink_hidden_{0}) && !defined({0})
#define {0}{1}
#define __cudalink_shown_{0}
#endif
"""
_HIDING = """#undef __cudalink_hidden_{0}
#if defined(__cudalink_shown_{0}) && defined({0})
#undef {0}
#define __cudalink_hidden_{0}
#endif
"""
# This follows the marker of a push_macro whose macro is defined.
IS_DEFINED = b"__cudalink_is_defined"
_INCLUDES = (b"include", b"include_next")
# NVRTC expands these to attributes. They are made to expand to themselves, so that they can be recognised.
_KEPT_AS_WORDS = (
    b"__global__ __device__ __host__ __shared__ __constant__ __managed__ __forceinline__ __align__ __launch_bounds__ "
    b"__grid_constant__ __cluster_dims__ __maxnreg__ __tile_global__ __tile__ NULL assert"
).split()
# NVRTC denies having these attributes, which GCC has. A condition asks for an attribute that both have instead.
_ATTRIBUTE_OF_GCC = rb"(?<=\()\s*+(?:(?:__)?gnu(?:__)?\s*+::\s*+(\w+)|(no_unique_address))\s*+(?=\))"
# NVRTC has the runtime's headers built in, so no library needs to be read for these.
_OF_THE_BUILT_IN_HEADER = (b"__DRIVER_TYPES_H__", b"__CUDA_RUNTIME_H__", b"CUDART_VERSION")
_LARGE_TABLE_BYTES = 200


class Position(NamedTuple):
    """An offset in a file."""

    file: File
    offset: int


class Event(enum.Enum):
    """What a marker stands for.

    A CUT ends one segment of a file and starts the next. Inside parentheses, which may hold the arguments of a macro, a
    directive is only REACHED. An INCLUDE is followed by the header's text, or by a name if it is a COMPUTED_INCLUDE.
    """

    START = enum.auto()
    END = enum.auto()
    CUT = enum.auto()
    REACHED = enum.auto()
    INCLUDE = enum.auto()
    COMPUTED_INCLUDE = enum.auto()


class Marker(NamedTuple):
    """A place in a file that the output can point to.

    `directive` is the directive that the marker follows, or the include that it precedes.
    """

    event: Event
    file: File
    offset: int
    directive: lexer.Directive | None = None


class MarkedSource:
    """The marked text of every file that the source may include, whichever branches are taken.

    `computed` are the headers whose names come from macros, and `restorations` are the directives that restore a
    macro at a ``#pragma pop_macro`` or after an include. Both are known only once the preprocessor has run, and the
    source is then marked again.
    `tested` are the words that conditions may depend on, `included` says what each include leads to, and `given` are
    the macros that options define or undefine.
    """

    def __init__(
        self,
        job: Job,
        roots: list[File],
        headers: Headers,
        computed: Mapping[str, Header],
        restorations: Mapping[Position, bytes],
    ) -> None:
        self._job = job
        self._headers = headers
        self._restorations = restorations
        self.main = roots[-1]
        self.given = files.named_in_options(job)
        self.markers: list[Marker] = []
        self.included: dict[Position, Header] = {}
        self.files = self._find_files([*roots, *(header.file for header in computed.values() if header.file)])

        definitions = [definition for file in self.files for definition in lexer.definitions_among(file.directives)]
        self.graph = files.MacroGraph([*definitions, *files.definitions_in_options(job), *_implicit_definitions()])
        tests = (text for file in self.files for _, text in files.dependent_directives(file.directives))
        self.tested = self.graph.reached_from(re.findall(rb"\w+", b" ".join(tests)))
        self.macros_of = functools.cache(self._macros_of)

        self._main_text = b"".join(map(self._marked, roots))
        self._header_texts = {_marked_name(file): self._marked(file) for file in self.files if file not in roots}
        self._header_texts |= {name: self._text_for_header(header, by_path=True) for name, header in computed.items()}

    def texts(self, assumed: Mapping[str, str]) -> tuple[bytes, dict[str, bytes]]:
        """Return the main text and the headers to preprocess.

        `assumed` maps unknown macros to their definitions. A key such as ``<name>`` says that a header exists.
        """
        absent = (name for name, header in self.probed.items() if header.path is None)
        headers = {name: b"" for name in absent if host_compiler.is_installed(name) or f"<{name}>" in assumed}
        of_the_host = self._macros_of_the_host(assumed)
        headers[_SHOW_HOST] = _with_prefix(encode("".join(_SHOWING.format(*macro) for macro in of_the_host.items())))
        headers[_HIDE_HOST] = _with_prefix(encode("".join(map(_HIDING.format, of_the_host))))
        hidden = _with_prefix(encode("".join(f"#define __cudalink_hidden_{name}\n" for name in of_the_host)))
        return hidden + self._prologue() + self._main_text, headers | self._header_texts

    @functools.cached_property
    def probed(self) -> dict[str, Header]:
        """Return the headers that ``__has_include`` may ask about. It can be called through a macro."""
        if b"__has_include" not in self.tested:
            return {}
        found = {}
        for file in self.files:
            operands = (
                directive.operand for directive in file.directives if directive.name in (b"if", b"elif", b"define")
            )
            for spelled in re.finditer(HEADER_NAME, b"\n".join(operands)):
                if re.fullmatch(rb"[\w./+-]+", spelled[2]) and (header := self._headers.find(spelled[0], file)):
                    found[header.name] = header
        return found

    def libraries_of(self, header: Header) -> list[Header]:
        """Return the headers of libraries that define macros for this include."""
        if header.row is None:
            return [header] if header.file is None and header.path else []
        found = map(self._headers.search, host_compiler.headers_with_versions(header.name))
        return [library for library in found if library.path]

    def _macros_of(self, library: Header) -> Set[bytes]:
        path = library.path or ""
        is_installed = is_standard_header(path) or nvrtc.is_toolkit_header(path, self._job)
        scan = files.macros_of_toolkit_header if is_installed else files.macros_of_library
        return scan(path, tuple(self._headers.folders))

    def _find_files(self, pending: list[File]) -> dict[File, None]:
        files: dict[File, None] = {}
        while pending:
            file = pending.pop()
            if file in files:
                continue
            files[file] = None
            for directive in (found for found in file.directives if found.name in _INCLUDES):
                header = self._headers.find(directive.operand, file, is_next=directive.name == b"include_next")
                if header is not None:
                    self.included[Position(file, directive.start)] = header
                    pending += filter(None, [header.file])
        return files

    def _prologue(self) -> bytes:
        """Return the directives that define what nvcc has defined before the first line."""
        lines = [b"#ifdef %s\n#undef %s\n#define %s %s\n#endif" % ((word,) * 4) for word in _KEPT_AS_WORDS]
        lines += [b"#define " + macro.encode() for macro in (standard.IN_WHOLE_FILE, standard.LIGHT)]
        # A macro that no condition tests stays a name in the output, where it shows which header the code needs.
        for name, rest in _implicit_definitions():
            if (name in self.tested or files.PASTING in self.tested) and name.decode() not in self.given:
                lines.append(b"#ifndef %s\n#define %s%s\n#endif" % (name, name, rest))
        return b"\n".join([*lines, including(_SHOW_HOST), b""])

    def _macros_of_the_host(self, assumed: Mapping[str, str]) -> dict[str, str]:
        """Return what follows the name in the definition of each macro that only the user's conditions may see."""
        defined = {name: f" {values[-1]}" for name, values in host_compiler.versions().items()}
        defined |= host_compiler.known_definitions()
        for name in self.given:
            defined.pop(name, None)
        given = (
            (name.decode("latin-1"), rest.decode("latin-1")) for name, rest in files.definitions_in_options(self._job)
        )
        defined |= {name: rest for name, rest in given if host_compiler.is_of_the_host_compiler(name)}
        for word in filter(host_compiler.gcc_has, (word.decode("latin-1") for word in self.tested)):
            defined[host_compiler.GCC_HAS + word] = " 1"
        return defined | {name: rest for name, rest in assumed.items() if not name.startswith("<")}

    def _marked(self, file: File) -> bytes:
        pieces = [self._marker(Event.START, file, 0), b"\n", numbering(file.line_at(0))]
        parentheses = _Parentheses()
        offset = 0
        for directive in file.directives:
            pieces += self._marked_code(file, offset, directive.start, parentheses)
            parentheses.pass_over(directive)
            # No macro can have an include among its arguments.
            is_cut = parentheses.depth == 0 or directive.name in _INCLUDES
            pieces += (self._text_for_directive(file, directive), b"\n")
            pieces.append(self._marker(Event.CUT if is_cut else Event.REACHED, file, directive.end, directive))
            if pushed := files.macro_in_pragma(directive, b"push_macro"):
                pieces.append(b"\n#ifdef %s\n%s\n#endif" % (pushed, IS_DEFINED))
            pieces += (b"\n", numbering(file.line_at(directive.end)))
            offset = directive.end
        pieces += self._marked_code(file, offset, len(file.data), parentheses)
        # The last line may end with a backslash.
        pieces += (b"\n\n", self._marker(Event.END, file, len(file.data)), b"\n")
        return b"".join(pieces)

    def _marked_code(self, file: File, start: int, end: int, parentheses: "_Parentheses") -> Iterator[bytes]:
        """Yield the text between two directives, with a marker at each place where no macro's use can be cut in two."""
        data = file.data
        is_before_a_word = re.compile(rb"\s*+[A-Za-z_]").match
        for separator in lexer.separators(data, start, end):
            character = data[separator.start : separator.start + 1]
            parentheses.count(character)
            if parentheses.depth or (character == b")" and not is_before_a_word(data, separator.stop)):
                continue
            if len(separator) > _LARGE_TABLE_BYTES:
                # A table stays or goes as a whole, so its numbers need not be read.
                yield data[start : separator.start] + self._marker(Event.CUT, file, separator.start)
                yield b"{0}\n" + numbering(file.line_at(separator.stop))
            else:
                yield data[start : separator.stop]
            yield self._marker(Event.CUT, file, separator.stop)
            start = separator.stop
        yield data[start:end]

    def _marker(self, event: Event, file: File, offset: int, directive: lexer.Directive | None = None) -> bytes:
        self.markers.append(Marker(event, file, offset, directive))
        return b" __cudalink_mark_%d_ " % (len(self.markers) - 1)

    def _text_for_directive(self, file: File, directive: lexer.Directive) -> bytes:
        """Return what the preprocessor gets for the directive. Whatever would stop the preprocessor is left out."""
        position = Position(file, directive.start)
        if directive.name in _INCLUDES:
            restoration = b"\n" + self._restorations.get(position, b"")
            start = self._marker(Event.INCLUDE, file, directive.start, directive) + b"\n"
            if position in self.included:
                is_next = directive.name == b"include_next"
                return start + self._text_for_header(self.included[position], by_path=is_next) + restoration
            name = self._marker(Event.COMPUTED_INCLUDE, file, directive.start, directive) + directive.operand
            return name + start + numbering(file.line_at(directive.start)) + b"#include " + directive.operand
        if directive.name in (b"error", b"warning", b"line", b""):
            return b""
        if directive.name == b"pragma" and directive.operand != b"once":
            # A _Pragma can stand in the middle of a line.
            return b"\n" + self._restorations.get(position, b"")
        operand = directive.operand
        if remarks.condition_of(directive):
            operand = re.sub(_ATTRIBUTE_OF_GCC, _attribute_that_nvrtc_has, operand)
        return _with_prefix(b"#%s %s" % (directive.name, operand))

    def _text_for_header(self, header: Header, *, by_path: bool) -> bytes:
        """Return what the preprocessor gets for a header.

        A library can take a second to preprocess, so it is included only if a condition may depend on its macros.
        """
        if header.file is not None:
            return including(_marked_name(header.file))
        lines = files.definitions_of_row(header.row) if header.row else []
        for library in self.libraries_of(header) if self._tested_library_words else ():
            if files.PASTING in self.tested or not self._tested_library_words.isdisjoint(self.macros_of(library)):
                name = os.path.abspath(library.path or "") if by_path else library.name
                lines += (including(_HIDE_HOST), encode(f"#include <{name}>"), including(_SHOW_HOST))
        return b"\n".join(lines)

    @functools.cached_property
    def _tested_library_words(self) -> set[bytes]:
        """Return the tested words that a library might define."""
        answered = {
            b"defined",
            *remarks.ALWAYS_DEFINED,
            *_OF_THE_BUILT_IN_HEADER,
            *(name for name, _ in _implicit_definitions()),
        }
        names = (word for word in self.tested - answered if not word[:1].isdigit())
        return {name for name in names if not host_compiler.is_of_the_host_compiler(name.decode("latin-1"))}


class _Parentheses:
    """Counts the open parentheses of a file without knowing which branches are taken."""

    def __init__(self) -> None:
        self.depth = 0
        # For each open #if: the depth at its start, and the depths at the ends of its branches.
        self._chains: list[tuple[int, list[int]]] = []

    def count(self, character: bytes) -> None:
        self.depth = max(self.depth + (character == b"(") - (character == b")"), 0)

    def pass_over(self, directive: lexer.Directive) -> None:
        if directive.name.startswith(b"if"):
            self._chains.append((self.depth, []))
        elif directive.name.startswith(b"el") and self._chains:
            self._chains[-1][1].append(self.depth)
            self.depth = self._chains[-1][0]
        elif directive.name == b"endif" and self._chains:
            # A branch that is never taken can hold any text, so the lowest count is the most credible.
            at_start, at_ends = self._chains.pop()
            self.depth = min(self.depth, *(at_ends or [at_start]))


def without_markers(log: str) -> str:
    """Return the preprocessor's log as if it had been given the user's own text."""
    return re.sub(f" ?{MARKER.decode()} ?|{_PREFIX.decode()}", "", log)


@functools.cache
def _implicit_definitions() -> list[lexer.Definition]:
    """Return the definitions of macros such as INT_MAX, from the branches that this platform takes."""
    is_defined = {b"__LP64__": os.name != "nt"}

    def truth(name: bytes) -> remarks.Truth:
        return remarks.Truth.TRUE if is_defined.get(name) else remarks.Truth.FALSE

    return list(lexer.definitions_among(remarks.reachable(standard.implicit_definitions(), truth)))


def _marked_name(file: File) -> str:
    return f"{file.alias}.marked"


def _with_prefix(directives: bytes) -> bytes:
    return re.sub(_OPERATORS_OF_GCC, _PREFIX, directives)


def _attribute_that_nvrtc_has(asked: re.Match[bytes]) -> bytes:
    return b"deprecated" if host_compiler.gcc_has((asked[1] or asked[2]).decode()) else asked[0]
