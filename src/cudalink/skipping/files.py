"""The user's files, and the search for the header that an include names."""

import bisect
import functools
import os
import re
from collections.abc import Container
from typing import NamedTuple

from cudalink.backends.base import Job
from cudalink.backends.nvrtc import api
from cudalink.formats import cpp, files, text
from cudalink.formats.image import Damaged
from cudalink.includes.manifest import FILE, Manifest, digest, presence
from cudalink.nvcc import STANDARD_FOLDER, host_headers, standard
from cudalink.toolchain import header_wheels, libraries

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
    def directives(self) -> list[cpp.Directive]:
        """Return the directives. A ``_Pragma`` in the code that saves or restores a macro counts as one."""
        found = list(cpp.directives(self.data))
        operators = list(re.finditer(_PRAGMA_ON_A_MACRO, self.data))
        if not operators:
            return found
        code = bytearray(cpp.blanked(self.data))
        for directive in found:
            code[directive.start : directive.end] = bytes(directive.end - directive.start)
        for operator in operators:
            if code.startswith(b"_Pragma", operator.start()):
                found.append(cpp.Directive(b"pragma", operator[1].replace(b"\\", b""), *operator.span()))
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
    row: host_headers.HostHeaders | None = None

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
        self._folders = api.search_dirs(job)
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
        row = host_headers.row_of(name)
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
        folder = header_wheels.folder_of(name, libraries.major_of(libraries.require("nvrtc")))
        if folder is not None and folder not in self.added_folders:
            self.added_folders.append(folder)
        return folder

    def _is_installed(self, folder: str, name: str, row: host_headers.HostHeaders | None) -> bool:
        """Return whether the header is a library's. A file of the user's own may have the same name as one."""
        path = os.path.join(folder, name)
        if re.match(_OF_A_LIBRARY, name) or api.is_toolkit_header(path, self._job):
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
    return cpp.line_directive(text.encode(line.file)).replace(b"1", b"%d" % line.number, 1)
