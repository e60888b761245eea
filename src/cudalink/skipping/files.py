"""Find the files of a source, and the macros that they may define or test, before anything is preprocessed.

An include leads to one of three kinds of header, which `HeaderFinder` distinguishes:

- A header of the user's (a `UserFile`). It may have host code, so it is parsed and rewritten like the main source.
- A library's header that NVRTC can compile, such as <cuda_fp16.h>. It is never parsed or changed.
- A host header, such as <vector>, which only host code can use. It is skipped. A table in the package `nvcc` lists the
  host headers in groups, each with the names and macros that its headers declare.

The second half of this module scans directives without evaluating any condition, so its answers cover every branch.
They only decide which questions NVRTC's preprocessor is asked.
"""

from __future__ import annotations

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

# NVIDIA's headers support NVRTC, so they count as a library's wherever a copy of them is.
_NVIDIA_LIBRARY_FOLDER = r"(?:cub|thrust|cutlass|cute|nv|cuda/std|cooperative_groups)/"
# A folder that has any of these files holds NVIDIA's headers.
_TOOLKIT_LANDMARKS = ("cuda_runtime.h", "curand_kernel.h", os.path.join("cuda", "std", "version"))
_NVIDIAS_NOTICE = rb"(?s).{0,500}Copyright.{0,40}NVIDIA"
# Device code can need these headers without naming anything in them.
_IMPLICITLY_USED = ("initializer_list", "new")
_PRAGMA_ON_A_MACRO = rb'_Pragma\s*\(\s*"\s*((?:push|pop)_macro[^)\n]*\))\s*"\s*\)'
# Captures the opening bracket or quote, and the name.
HEADER_NAME = rb'([<"])([^<>"\n]+)[>"]'

# A macro that pastes tokens can build any name, so `MacroGraph` keeps this operator among the macro's words.
PASTING = b"##"
_WORD_OR_PASTING = rb"\w+|##"
# Captures the macro of a #define or #undef, or else the bracket and the name of an #include.
_DIRECTIVE_OF_A_LIBRARY = rb'#[ \t]*+(?:(?:define|undef)[ \t]++(\w++)|include[ \t]*+([<"])([^<>"\n]++))'
_LIBRARY_FILES_REMEMBERED = 4096


class HeaderFinder:
    """Finds headers as NVRTC would, and records every path that it looks at, so that the cache can detect changes.

    Attributes:
        added_folders: The folders that a fallback would add to the search path for the headers found so far: the folder
            of cudalink's standard headers, and those of NVIDIA's wheels.
    """

    def __init__(self, job: Job) -> None:
        self._job = job
        self._folders = nvrtc.search_dirs(job)
        self._fallback_roots_added = job.settings.get("fallbacks") is not False
        self.added_folders = [STANDARD_FOLDER] if self._fallback_roots_added else []
        self._in_memory = {source.name: UserFile(source.name, source.data) for source in job.sources[1:]}
        self._on_disk: dict[str, UserFile] = {}
        self._digests: dict[str, bytes] = {}
        self._searched: dict[str, bytes] = {}

    @property
    def folders(self) -> list[str]:
        """Return the whole search path."""
        return [*self._folders, *self.added_folders]

    def find_include(self, spelling: bytes, includer: UserFile, *, is_next: bool = False) -> ResolvedHeader | None:
        """Return the header that is spelled like ``<name>`` or ``"name"``, or None for any other spelling.

        With `is_next`, search as ``#include_next`` does.
        """
        spelled = re.match(HEADER_NAME, spelling)
        if spelled is None:
            return None
        name = spelled[2].decode("utf-8", "surrogateescape")
        if name in self._in_memory and not is_next:
            return ResolvedHeader(name, name, self._in_memory[name])
        beside = os.path.join(os.path.dirname(includer.name), name)
        looks_beside = spelled[1] == b'"' and not is_next and not self._job.settings.is_on("no_source_include")
        if looks_beside and self._is_file(beside):
            return ResolvedHeader(name, beside, self._file_at(beside))
        return self.search(name, after=includer.name if is_next else "")

    def search(self, name: str, after: str = "") -> ResolvedHeader:
        """Look for the header on the search path, and determine its kind.

        For ``#include_next``, `after` is the including file, and only the folders after its folder are searched.
        """
        host_group = host_compiler.find_host_header(name)
        folders = [""] if os.path.isabs(name) else self.folders
        if after:
            holders = [index for index, folder in enumerate(folders) if after.startswith(os.path.join(folder, ""))]
            folders = folders[max(holders, default=-1) + 1 :]
        folder = next((folder for folder in folders if self._is_file(os.path.join(folder, name))), None)
        if folder is None and host_group is None:
            folder = self._add_wheel_with(name)
        if folder is None:
            return ResolvedHeader(name, host_group=host_group)
        path = os.path.join(folder, name)
        if folder in self.added_folders or self._belongs_to_a_library(folder, name, host_group):
            return ResolvedHeader(name, path, host_group=host_group)
        return ResolvedHeader(name, path, self._file_at(path))

    def manifest(self, read: Container[UserFile]) -> Manifest:
        """Return the paths that were searched and the digests of the files that were read.

        `read` has the files that the preprocessor entered. Any other header of the user's was only included in a branch
        that was not taken, so its contents do not count.
        """
        unread = {identity for identity, file in self._on_disk.items() if file not in read}
        digests = {path: state for path, state in self._digests.items() if os.path.realpath(path) not in unread}
        return Manifest(digests, dict(self._searched))

    def _add_wheel_with(self, name: str) -> str | None:
        """Add the folder of an installed wheel that has this header to the search path. Return the folder, or None."""
        if not self._fallback_roots_added:
            return None
        folder = wheels.folder_with_header(name, libraries.major_of(libraries.require("nvrtc")))
        if folder is not None and folder not in self.added_folders:
            self.added_folders.append(folder)
        return folder

    def _belongs_to_a_library(self, folder: str, name: str, host_group: host_compiler.HostHeaders | None) -> bool:
        """Return whether the header belongs to a library. A file of the user's can have the same name."""
        path = os.path.join(folder, name)
        if re.match(_NVIDIA_LIBRARY_FOLDER, name) or nvrtc.is_toolkit_header(path, self._job):
            return True
        landmarks = (*_TOOLKIT_LANDMARKS, *(host_group.landmarks if host_group else ()))
        if folder and any(self._is_file(os.path.join(folder, landmark)) for landmark in landmarks):
            return True
        return host_group is not None and re.match(_NVIDIAS_NOTICE, self._read(path)) is not None

    def _is_file(self, path: str) -> bool:
        if path not in self._searched:
            self._searched[path] = presence(path)
        return self._searched[path] == FILE

    def _read(self, path: str) -> bytes:
        data = files.read_file(path, files.SOURCE_LIMIT)
        self._digests.setdefault(path, digest(data))
        return data

    def _file_at(self, path: str) -> UserFile | None:
        """Read a header of the user's, or return None if its text is damaged.

        All the paths that lead to one file give the same `UserFile`, so that ``#pragma once`` works.
        """
        identity = os.path.realpath(path)
        if identity in self._on_disk and path in self._digests:
            return self._on_disk[identity]
        try:
            data = text.clean(self._read(path))
        except Damaged:
            # The include may be in a branch that is not taken. If it is taken, the compile reports the damage.
            return None
        # NVRTC uses a header in memory for every include that is spelled like its name, even in a library. So a bare
        # name such as "util.h" gets the alias "./util.h".
        alias = path if os.path.dirname(path) else os.path.join(os.curdir, path)
        return self._on_disk.setdefault(identity, UserFile(path, data, alias))


class ResolvedHeader(NamedTuple):
    """The header that an include leads to.

    Attributes:
        name: The name between the brackets or quotes.
        path: Where the header is, or None if it was not found. A host header need not be installed.
        file: The contents, only for a header of the user's.
        host_group: The header's group in the table of host headers, only for a host header.
    """

    name: str
    path: str | None = None
    file: UserFile | None = None
    host_group: host_compiler.HostHeaders | None = None

    @property
    def is_optional_cxx_header(self) -> bool:
        """Return whether this is one of cudalink's own C++ standard headers, which is left out if no code needs it."""
        is_ours = self.file is None and self.path in (None, standard.path_of(self.name))
        return is_ours and self.name in standard.forwarded_headers() and self.name not in _IMPLICITLY_USED


class UserFile:
    """The main source, or a header of the user's.

    Attributes:
        name: What messages call the file.
        alias: The name under which NVRTC gets the file from memory, and by which rewritten includes name it.
        data: The text.
    """

    def __init__(self, name: str, data: bytes, alias: str | None = None) -> None:
        self.name = name
        self.alias = alias or name
        # GCC joins the lines even if spaces follow the backslash, and NVRTC does not.
        self.data = re.sub(rb"\\[ \t]++(?=\r?\n)", rb"\\", data)

    @functools.cached_property
    def directives(self) -> list[lexer.Directive]:
        """Return the directives of every branch, in order.

        A ``_Pragma`` operator in the code counts as a directive if it saves or restores a macro.
        """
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

    def line_at(self, offset: int) -> FileLine:
        """Return the line that holds this offset, as ``#line`` directives have numbered it."""
        index = bisect.bisect_left(self._line_ends, offset)
        position = bisect.bisect_right(self._renumberings, index, key=lambda pair: pair[0]) - 1
        start, first = self._renumberings[position]
        return FileLine(first.file, first.number + index - start)

    @functools.cached_property
    def _line_ends(self) -> list[int]:
        return [match.start() for match in re.finditer(b"\n", self.data)]

    @functools.cached_property
    def _renumberings(self) -> list[tuple[int, FileLine]]:
        """Return where each run of consecutive line numbers starts: the line's index, and what ``#line`` calls it."""
        found = [(0, FileLine(self.name, 1))]
        name = self.name
        for directive in self.directives:
            given = directive.name in (b"line", b"") and re.match(rb'(\d{1,9})(?:\s*"(.*)")?', directive.operand)
            if given:
                name = text.decode_log(re.sub(rb"\\(.)", rb"\1", given[2])) if given[2] else name
                found.append((bisect.bisect_left(self._line_ends, directive.end), FileLine(name, int(given[1]))))
        return found


class FileLine(NamedTuple):
    """A file name and a line number, as they appear in the compiler's messages."""

    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}({self.number})"


def include_directive(name: str) -> bytes:
    """Return the directive that includes the header of this name."""
    return text.encode(f"#include <{name}>" if '"' in name else f'#include "{name}"')


def line_directive(line: FileLine) -> bytes:
    """Return the ``#line`` directive, with its newline, that gives the next line this file name and number."""
    return lexer.line_directive(text.encode(line.file)).replace(b"1", b"%d" % line.number, 1)


class MacroGraph:
    """Records which words each macro may expand to. A macro with several definitions gets the words of them all.

    Attributes:
        words: The words in the bodies of each macro, without its parameters.
        bodies: The replacement texts of each macro.
        function_like: The macros that take arguments.
    """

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


def definitions_of_group(host_group: HostHeaders) -> list[bytes]:
    """Return the directives that define the macros which device code takes from this group of host headers."""
    named = ((head.partition("(")[0], head, body) for head, body in host_group.definitions.items())
    return [f"#ifndef {name}\n#define {head} {body}\n#endif".encode() for name, head, body in named]


def macro_in_pragma(directive: lexer.Directive, pragma: bytes) -> bytes | None:
    """Return the macro that the directive names, if it is this `pragma` (push_macro or pop_macro), or else None."""
    found = directive.name == b"pragma" and re.match(rb'%s\s*\(\s*"(\w+)"' % pragma, directive.operand)
    return found[1] if found else None


def dependent_directives(directives: Sequence[lexer.Directive]) -> Iterator[tuple[lexer.Directive, bytes]]:
    """Yield each directive whose effect depends on macros, with the text that names those macros.

    Include guards are left out, because nothing but their own file defines their macros.
    """
    for index, directive in enumerate(directives):
        if condition := remarks.condition_of(directive):
            if not _is_include_guard(condition, directives, index):
                yield directive, condition
        elif directive.name == b"include" and not directive.operand.startswith((b"<", b'"')):
            yield directive, directive.operand
        elif pushed := macro_in_pragma(directive, b"push_macro"):
            yield directive, pushed


def _is_include_guard(condition: bytes, directives: Sequence[lexer.Directive], index: int) -> bool:
    """Return whether the directive at this index is an include guard: ``#ifndef X``, followed by ``#define X``."""
    tested = re.fullmatch(rb"!\s*defined[\s(]+(\w+)[\s)]*", condition)
    following = directives[index + 1 : index + 3]
    if tested is None or len(following) < 2 or following[0].name != b"define":
        return False
    if tested[1].decode() in standard.implicit_macros():
        return False
    definition = following[0].operand.split()
    # "#define X 1" more likely gives a setting its default, unless it opens a file that has more directives.
    opens_a_file = index == 0 and following[1].name != b"endif"
    return definition == [tested[1]] or (opens_a_file and definition == [tested[1], b"1"])


def macros_of_library(path: str, folders: tuple[str, ...]) -> frozenset[bytes]:
    """Return every macro that a library's header, or any header that it may include, may define or undefine."""
    macros: set[bytes] = set()
    pending = [path]
    seen = {path}
    # Each pair is a folder and a name that has been looked for there.
    searched: set[tuple[str, str]] = set()
    while pending:
        includer = pending.pop()
        status = os.stat(includer)
        defined, included = _scan_directives(includer, status.st_mtime_ns, status.st_size)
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


@functools.lru_cache(maxsize=_LIBRARY_FILES_REMEMBERED)
def _scan_directives(path: str, _modified: int, _size: int) -> tuple[frozenset[bytes], frozenset[tuple[str, bool]]]:
    """Return the macros that the file defines, and each header that it includes with whether the name is in quotes.

    The file's modification time and size are unused. They are part of the key of `lru_cache`, so that an edited file is
    scanned again.
    """
    found = re.findall(_DIRECTIVE_OF_A_LIBRARY, read_or_empty(path))
    macros = frozenset(macro for macro, _, _ in found if macro)
    return macros, frozenset((os.fsdecode(name), bracket == b'"') for _, bracket, name in found if name)


# An installed toolkit does not change while a process runs, so the answers for its headers are remembered.
macros_of_toolkit_header = functools.lru_cache(maxsize=_LIBRARY_FILES_REMEMBERED)(macros_of_library)
