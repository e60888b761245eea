"""Finding the file that an include names, as NVRTC would, and telling whose it is."""

import bisect
import functools
import os
import re
from typing import NamedTuple

from cudalink import formats
from cudalink.backends.base import Job
from cudalink.backends.nvrtc import api
from cudalink.formats import cpp, files, text
from cudalink.includes.manifest import FILE, Manifest, digest, presence
from cudalink.sources import host_headers, standard

# NVIDIA's headers know NVRTC, wherever a copy of them is.
_OF_A_LIBRARY = r"(?:cub|thrust|cutlass|cute|nv|cuda/std|cooperative_groups)/"
_MARKS_OF_A_TOOLKIT = ("cuda_runtime.h", "curand_kernel.h", os.path.join("cuda", "std", "version"))
# Device code can need these without naming anything in them.
_IMPLICITLY_USED = ("initializer_list", "new")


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
        self.data = data

    @functools.cached_property
    def directives(self) -> list[cpp.Directive]:
        return list(cpp.directives(self.data))

    @functools.cached_property
    def _line_ends(self) -> list[int]:
        return [match.start() for match in re.finditer(b"\n", self.data)]

    @functools.cached_property
    def _renumberings(self) -> dict[int, Line]:
        """What each ``#line`` calls the line after it, by that line's index."""
        found = {0: Line(self.name, 1)}
        name = self.name
        for directive in self.directives:
            given = re.match(rb'(\d{1,9})(?:\s*"(.*)")?', directive.operand)
            if given and directive.name in (b"line", b""):
                name = text.decode_log(re.sub(rb"\\(.)", rb"\1", given[2])) if given[2] else name
                found[bisect.bisect_left(self._line_ends, directive.end)] = Line(name, int(given[1]))
        return found

    @functools.cached_property
    def _renumbered(self) -> list[int]:
        return list(self._renumberings)

    def line_at(self, offset: int) -> Line:
        index = bisect.bisect_left(self._line_ends, offset)
        start = self._renumbered[bisect.bisect_right(self._renumbered, index) - 1]
        first = self._renumberings[start]
        return Line(first.file, first.number + index - start)


class Header(NamedTuple):
    """What an include leads to. It has a `file` if it is the user's, and a `row` if it is a host header.

    One that `is_forwarded` is of the C++ library, and slow to compile. `is_found` says whether NVRTC would find it.
    """

    name: str
    file: File | None = None
    row: host_headers.HostHeaders | None = None
    is_forwarded: bool = False
    is_found: bool = True


class Headers:
    """It notes each file that it reads, as that is on disk, and each place that it looks at."""

    def __init__(self, job: Job) -> None:
        self._manifest = Manifest({}, {})
        self._job = job
        self._folders = api.search_dirs(job)
        self._in_memory = {source.name: File(source.name, source.data) for source in job.sources[1:]}
        self._on_disk: dict[str, File] = {}

    def find(self, name: str, beside: str | None) -> Header:
        """`beside` is the folder that a quoted include looks in first."""
        if name in self._in_memory:
            return Header(name, self._in_memory[name])
        row = host_headers.row_of(name)
        if beside is not None and self._is_file(os.path.join(beside, name)):
            return Header(name, self._read(os.path.join(beside, name)))
        folder = next((folder for folder in self._folders if self._is_file(os.path.join(folder, name))), None)
        if os.path.isabs(name) and self._is_file(name):
            folder = ""
        if folder is None:
            is_forwarded = name in standard.forwarded_headers() and name not in _IMPLICITLY_USED
            return Header(name, row=row, is_forwarded=is_forwarded, is_found=False)
        if row is not None and not row.of_the_system:
            return Header(name, row=row)
        if self._is_librarys(folder, name):
            return Header(name, row=row)
        return Header(name, self._read(os.path.join(folder, name)))

    def added_to(self, manifest: Manifest) -> Manifest:
        """The manifest of a compile, with all that was read to prepare its text."""
        names = {file.alias: file.name for file in self._on_disk.values()}
        read = {names.get(path, path): state for path, state in manifest.files.items()}
        return manifest._replace(files=read).merge(self._manifest)

    def _is_librarys(self, folder: str, name: str) -> bool:
        if re.match(_OF_A_LIBRARY, name) or api.is_toolkit_header(os.path.join(folder, name), self._job):
            return True
        return bool(folder) and any(self._is_file(os.path.join(folder, mark)) for mark in _MARKS_OF_A_TOOLKIT)

    def _is_file(self, path: str) -> bool:
        if path not in self._manifest.searched:
            self._manifest.searched[path] = presence(path)
        return self._manifest.searched[path] == FILE

    def _read(self, path: str) -> File:
        """A file that is reached by several paths is one file, so that ``#pragma once`` holds."""
        identity = os.path.realpath(path)
        if identity not in self._on_disk or path not in self._manifest.files:
            data = files.read_file(path, files.SOURCE_LIMIT)
            self._manifest.files[path] = digest(data)
            with formats.blaming(f"The header '{path}'"):
                cleaned = text.clean(data)
            # A header in memory answers every include that is spelled like its name, even one of a library's.
            alias = path if os.path.dirname(path) else os.path.join(os.curdir, path)
            self._on_disk.setdefault(identity, File(path, cleaned, alias))
        return self._on_disk[identity]
