"""The user's files, and the search for the header that an include names."""

import bisect
import functools
import os
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from cudalink import files
from cudalink.backends import nvrtc
from cudalink.backends.base import Job
from cudalink.cpp import lexer
from cudalink.cpp.manifest import FILE, Manifest, digest, presence
from cudalink.files import read_or_empty
from cudalink.formats import text
from cudalink.formats.image import Damaged, reachable
from cudalink.formats.text import encode
from cudalink.nvcc import STANDARD_FOLDER, host_compiler, is_standard_header, remarks, standard
from cudalink.nvcc.host_compiler import HostHeaders
from cudalink.toolchain import libraries, wheels

# The user's files, and the search for the header that an include names.

# NVIDIA's headers know NVRTC, wherever a copy of them is.
_OF_A_LIBRARY = r"(?:cub|thrust|cutlass|cute|nv|cuda/std|cooperative_groups)/"
_MARKS_OF_A_TOOLKIT = ("cuda_runtime.h", "curand_kernel.h", os.path.join("cuda", "std", "version"))
_NVIDIAS_NOTICE = rb"(?s).{0,500}Copyright.{0,40}NVIDIA"
# Device code can need these without naming anything in them.
_IMPLICITLY_USED = ("initializer_list", "new")
_PRAGMA_ON_A_MACRO = rb'_Pragma\s*\(\s*"\s*((?:push|pop)_macro[^)\n]*\))\s*"\s*\)'
HEADER_NAME = rb'([<"])([^<>"\n]+)[>"]'


class Line(NamedTuple):
    """A line, as the compiler's messages call it."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}({self.number})"


class File:
    """The main source, or a header of the user's. Messages call it `name`, and includes are to call it `alias`."""

    def __init__(self, name: str, data: bytes, alias: str | None = None) -> None:
        self.name = name
        self.alias = alias or name
        # GCC joins the lines even if spaces follow the backslash, and NVRTC does not.
        self.data = re.sub(rb"\\[ \t]++(?=\r?\n)", rb"\\", data)

    @functools.cached_property
    def directives(self) -> list[lexer.Directive]:
        """Return the directives. A ``_Pragma`` in the code that saves or restores a macro counts as one."""
        found = list(lexer.directives(self.data))
        operators = list(re.finditer(_PRAGMA_ON_A_MACRO, self.data))
        if not operators:
            return found
        code = bytearray(lexer.blanked(self.data))
        for directive in found:
            code[directive.start : directive.end] = bytes(directive.end - directive.start)
        for operator in operators:
            if code.startswith(b"_Pragma", operator.start()):
                found.append(lexer.Directive(b"pragma", operator[1].replace(b"\\", b""), *operator.span()))
        return sorted(found, key=lambda directive: directive.start)

    def line_at(self, offset: int) -> Line:
        """Return the line that holds this offset, as ``#line`` directives have numbered it."""
        index = bisect.bisect_left(self._line_ends, offset)
        position = bisect.bisect_right(self._renumberings, index, key=lambda pair: pair[0]) - 1
        start, first = self._renumberings[position]
        return Line(first.file, first.number + index - start)

    @functools.cached_property
    def _line_ends(self) -> list[int]:
        return [match.start() for match in re.finditer(b"\n", self.data)]

    @functools.cached_property
    def _renumberings(self) -> list[tuple[int, Line]]:
        """Return the index of each line that follows a ``#line``, with what the directive calls that line."""
        found = [(0, Line(self.name, 1))]
        name = self.name
        for directive in self.directives:
            given = directive.name in (b"line", b"") and re.match(rb'(\d{1,9})(?:\s*"(.*)")?', directive.operand)
            if given:
                name = text.decode_log(re.sub(rb"\\(.)", rb"\1", given[2])) if given[2] else name
                found.append((bisect.bisect_left(self._line_ends, directive.end), Line(name, int(given[1]))))
        return found


class Header(NamedTuple):
    """What an include leads to.

    A header of the user's has a `file`, a host header has a `row` of the table, and a header of a library that NVRTC
    can read has only its `path`. A header that was not found has no path.
    """

    name: str
    path: str | None = None
    file: File | None = None
    row: host_compiler.HostHeaders | None = None

    @property
    def is_of_the_cxx_library(self) -> bool:
        """Return whether this is one of cudalink's C++ headers, which are left out if nothing needs them."""
        is_ours = self.file is None and self.path in (None, standard.path_of(self.name))
        return is_ours and self.name in standard.forwarded_headers() and self.name not in _IMPLICITLY_USED


class Headers:
    """Finds headers as NVRTC would, and records each place that it looks at, for the cache.

    `added_folders` are those that a fallback would add to the search path for the headers found so far.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._folders = nvrtc.search_dirs(job)
        self._has_fallbacks = job.settings.get("fallbacks") is not False
        self.added_folders = [STANDARD_FOLDER] if self._has_fallbacks else []
        self._in_memory = {source.name: File(source.name, source.data) for source in job.sources[1:]}
        self._on_disk: dict[str, File] = {}
        self._digests: dict[str, bytes] = {}
        self._searched: dict[str, bytes] = {}

    @property
    def folders(self) -> list[str]:
        """Return the whole search path."""
        return [*self._folders, *self.added_folders]

    def find(self, spelling: bytes, includer: File, *, is_next: bool = False) -> Header | None:
        """Return the header that is spelled like ``<name>`` or ``"name"``, or None for any other spelling.

        With `is_next`, search as ``#include_next`` does.
        """
        spelled = re.match(HEADER_NAME, spelling)
        if spelled is None:
            return None
        name = spelled[2].decode("utf-8", "surrogateescape")
        if name in self._in_memory and not is_next:
            return Header(name, name, self._in_memory[name])
        beside = os.path.join(os.path.dirname(includer.name), name)
        looks_beside = spelled[1] == b'"' and not is_next and not self._job.settings.is_on("no_source_include")
        if looks_beside and self._is_file(beside):
            return Header(name, beside, self._file_at(beside))
        return self.search(name, after=includer.name if is_next else "")

    def search(self, name: str, after: str = "") -> Header:
        """Return the header of this name on the search path, in a later folder than the one that holds `after`."""
        row = host_compiler.row_of(name)
        folders = [""] if os.path.isabs(name) else self.folders
        holders = [index for index, folder in enumerate(folders) if after.startswith(os.path.join(folder, ""))]
        later = folders[max(holders, default=-1) + 1 :] if after else folders
        folder = next((folder for folder in later if self._is_file(os.path.join(folder, name))), None)
        if folder is None and row is None:
            folder = self._add_wheel_with(name)
        if folder is None:
            return Header(name, row=row)
        path = os.path.join(folder, name)
        if folder in self.added_folders or self._is_installed(folder, name, row):
            return Header(name, path, row=row)
        return Header(name, path, self._file_at(path))

    def manifest(self, read: Container[File]) -> Manifest:
        """Return what the search depended on. Of the user's files, only those that were `read` count."""
        unread = {identity for identity, file in self._on_disk.items() if file not in read}
        digests = {path: state for path, state in self._digests.items() if os.path.realpath(path) not in unread}
        return Manifest(digests, dict(self._searched))

    def _add_wheel_with(self, name: str) -> str | None:
        if not self._has_fallbacks:
            return None
        folder = wheels.folder_of(name, libraries.major_of(libraries.require("nvrtc")))
        if folder is not None and folder not in self.added_folders:
            self.added_folders.append(folder)
        return folder

    def _is_installed(self, folder: str, name: str, row: host_compiler.HostHeaders | None) -> bool:
        """Return whether the header is a library's. A file of the user's own may have the same name as one."""
        path = os.path.join(folder, name)
        if re.match(_OF_A_LIBRARY, name) or nvrtc.is_toolkit_header(path, self._job):
            return True
        landmarks = (*_MARKS_OF_A_TOOLKIT, *(row.landmarks if row else ()))
        if folder and any(self._is_file(os.path.join(folder, landmark)) for landmark in landmarks):
            return True
        return row is not None and re.match(_NVIDIAS_NOTICE, self._read(path)) is not None

    def _is_file(self, path: str) -> bool:
        if path not in self._searched:
            self._searched[path] = presence(path)
        return self._searched[path] == FILE

    def _read(self, path: str) -> bytes:
        data = files.read_file(path, files.SOURCE_LIMIT)
        self._digests.setdefault(path, digest(data))
        return data

    def _file_at(self, path: str) -> File | None:
        """Read a header of the user's. A file that several paths reach is one File, so that ``#pragma once`` holds."""
        identity = os.path.realpath(path)
        if identity in self._on_disk and path in self._digests:
            return self._on_disk[identity]
        try:
            data = text.clean(self._read(path))
        except Damaged:
            # The include may be in a branch that is not taken. If it is taken, the compile reports the damage.
            return None
        # A header in memory answers every include that is spelled like its name, even a library's.
        alias = path if os.path.dirname(path) else os.path.join(os.curdir, path)
        return self._on_disk.setdefault(identity, File(path, data, alias))


def including(name: str) -> bytes:
    """Return the directive that includes the header of this name."""
    return text.encode(f"#include <{name}>" if '"' in name else f'#include "{name}"')


def numbering(line: Line) -> bytes:
    """Return the directive, with its newline, that makes the next line seem to be this one."""
    return lexer.line_directive(text.encode(line.file)).replace(b"1", b"%d" % line.number, 1)


# Which macros a text may define or test, whichever branches are taken. This only decides what NVRTC is asked.

PASTING = b"##"
_WORD_OR_PASTING = rb"\w+|##"
_DIRECTIVE_OF_A_LIBRARY = rb'#[ \t]*+(?:(?:define|undef)[ \t]++(\w++)|include[ \t]*+([<"])([^<>"\n]++))'
_LIBRARY_FILES_REMEMBERED = 4096


class MacroGraph:
    """All the definitions of some macros. `bodies` has the texts of each macro, and `words` the words in them."""

    def __init__(self, definitions: Iterable[lexer.Definition]) -> None:
        self.words: dict[bytes, set[bytes]] = {}
        self.bodies: dict[bytes, set[bytes]] = {}
        self.function_like: set[bytes] = set()
        for name, rest in definitions:
            if rest.startswith(b"("):
                self.function_like.add(name)
            parameters = re.match(rb"(?:\([^)]*\))?", rest)
            assert parameters is not None
            body = set(re.findall(_WORD_OR_PASTING, rest)) - set(re.findall(rb"\w+", parameters[0]))
            self.bodies.setdefault(name, set()).add(rest[parameters.end() :])
            self.words.setdefault(name, set()).update(body)

    def reached_from(self, words: Iterable[bytes]) -> set[bytes]:
        """Return the words, and all words that the macros among them may expand to."""
        return reachable(words, lambda word: self.words.get(word, ()))


def definitions_in_options(job: Job) -> list[lexer.Definition]:
    """Return the macros that ``-D`` defines."""
    parts = (given.partition("=") for given in job.settings.texts("define_macro"))
    texts = (encode(f"#define {head} {body if equals else 1}") for head, equals, body in parts)
    return [definition for text in texts for definition in lexer.definitions(text)]


def named_in_options(job: Job) -> set[str]:
    """Return the names of the macros that the user has defined or undefined with an option."""
    return {*(name.decode("latin-1") for name, _ in definitions_in_options(job)), *job.settings.texts("undefine_macro")}


def definitions_of_row(row: HostHeaders) -> list[bytes]:
    """Return the directives that define the macros which device code takes from these host headers."""
    named = ((head.partition("(")[0], head, body) for head, body in row.definitions.items())
    return [f"#ifndef {name}\n#define {head} {body}\n#endif".encode() for name, head, body in named]


def macro_in_pragma(directive: lexer.Directive, pragma: bytes) -> bytes | None:
    """Return the macro that the directive names, if it is a ``#pragma push_macro`` or ``pop_macro`` as asked."""
    found = directive.name == b"pragma" and re.match(rb'%s\s*\(\s*"(\w+)"' % pragma, directive.operand)
    return found[1] if found else None


def dependent_directives(directives: Sequence[lexer.Directive]) -> Iterator[tuple[lexer.Directive, bytes]]:
    """Yield each directive whose effect depends on macros, with the text that names those macros.

    Include guards are left out, because nothing but their own file defines their macros.
    """
    for index, directive in enumerate(directives):
        if condition := remarks.condition_of(directive):
            if not _is_guard(condition, directives, index):
                yield directive, condition
        elif directive.name == b"include" and not directive.operand.startswith((b"<", b'"')):
            yield directive, directive.operand
        elif pushed := macro_in_pragma(directive, b"push_macro"):
            yield directive, pushed


def _is_guard(condition: bytes, directives: Sequence[lexer.Directive], index: int) -> bool:
    """Return whether the directive at this index tests a macro that the next one defines only as a flag."""
    tested = re.fullmatch(rb"!\s*defined[\s(]+(\w+)[\s)]*", condition)
    following = directives[index + 1 : index + 3]
    if tested is None or len(following) < 2 or following[0].name != b"define":
        return False
    if tested[1].decode() in standard.implicit_macros():
        return False
    definition = following[0].operand.split()
    # With a value, it is more likely a default, unless it opens a file that has more directives.
    opens_a_file = index == 0 and following[1].name != b"endif"
    return definition == [tested[1]] or (opens_a_file and definition == [tested[1], b"1"])


def macros_of_library(path: str, folders: tuple[str, ...]) -> frozenset[bytes]:
    """Return every macro that a library's header may define or undefine, with the headers that it may include."""
    macros: set[bytes] = set()
    pending = [path]
    seen = {path}
    # Each pair is a folder and a name that has been looked for there.
    searched: set[tuple[str, str]] = set()
    while pending:
        includer = pending.pop()
        status = os.stat(includer)
        defined, included = _scan(includer, status.st_mtime_ns, status.st_size)
        macros |= defined
        for name, is_quoted in included:
            # Under nvcc, the standard headers do not bring the macros of libcu++.
            if name.startswith("cuda/std/") and is_standard_header(includer):
                continue
            beside = [os.path.dirname(includer)] if is_quoted else []
            places = {(folder, name) for folder in (*beside, *folders)}
            candidates = {os.path.normpath(os.path.join(*place)) for place in places - searched} - seen
            searched |= places
            seen |= candidates
            pending += filter(os.path.isfile, candidates)
    return frozenset(macros)


# An installed toolkit does not change while a process runs.
macros_of_toolkit_header = functools.lru_cache(maxsize=_LIBRARY_FILES_REMEMBERED)(macros_of_library)


@functools.lru_cache(maxsize=_LIBRARY_FILES_REMEMBERED)
def _scan(path: str, _modified: int, _size: int) -> tuple[frozenset[bytes], frozenset[tuple[str, bool]]]:
    """Return the macros that the file defines, and each header that it includes with whether the name is in quotes.

    The file's time and size are only there to be in the cache's key.
    """
    found = re.findall(_DIRECTIVE_OF_A_LIBRARY, read_or_empty(path))
    macros = frozenset(macro for macro, _, _ in found if macro)
    return macros, frozenset((os.fsdecode(name), bracket == b'"') for _, bracket, name in found if name)
