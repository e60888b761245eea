"""Finding the file that an include names, as NVRTC would, and telling whose it is."""

import os
import re
from typing import NamedTuple

from cudalink.backends.base import Job
from cudalink.backends.nvrtc import api
from cudalink.formats import files, text
from cudalink.formats.image import Damaged
from cudalink.includes.manifest import FILE, Manifest, digest, presence
from cudalink.nvcc import host_headers, standard
from cudalink.skipping.places import File

# NVIDIA's headers know NVRTC, wherever a copy of them is.
_OF_A_LIBRARY = r"(?:cub|thrust|cutlass|cute|nv|cuda/std|cooperative_groups)/"
_MARKS_OF_A_TOOLKIT = ("cuda_runtime.h", "curand_kernel.h", os.path.join("cuda", "std", "version"))
_NVIDIAS_NOTICE = rb"(?s).{0,500}Copyright.{0,40}NVIDIA"
# Device code can need these without naming anything in them.
_IMPLICITLY_USED = ("initializer_list", "new")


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
        self._copies: dict[tuple[File, int], File] = {}

    def find(self, name: str, beside: str | None) -> Header:
        """`beside` is the folder that a quoted include looks in first."""
        if name in self._in_memory:
            return Header(name, self._in_memory[name])
        if beside is not None and self._is_file(os.path.join(beside, name)):
            return Header(name, self._file_at(os.path.join(beside, name)))
        row = host_headers.row_of(name)
        folders = [""] if os.path.isabs(name) else self._folders
        folder = next((folder for folder in folders if self._is_file(os.path.join(folder, name))), None)
        if folder is None:
            is_forwarded = name in standard.forwarded_headers() and name not in _IMPLICITLY_USED
            return Header(name, row=row, is_forwarded=is_forwarded, is_found=False)
        if self._is_installed(folder, name, row):
            return Header(name, row=row)
        return Header(name, self._file_at(os.path.join(folder, name)))

    def copy_of(self, file: File, number: int) -> File:
        """A file with no guard can be host code at one include and device code at the next, so each has a text."""
        return self._copies.setdefault((file, number), File(file.name, file.data, f"{file.alias}#{number}"))

    def added_to(self, manifest: Manifest) -> Manifest:
        """The manifest of a compile, with all that was read to prepare its text."""
        names = {file.alias: file.name for file in self._on_disk.values()}
        read = {names.get(path, path): state for path, state in manifest.files.items()}
        return manifest._replace(files=read).merge(self._manifest)

    def _is_installed(self, folder: str, name: str, row: host_headers.HostHeaders | None) -> bool:
        """Whether the header is a library's. A file of the user's own may have the same name as one."""
        path = os.path.join(folder, name)
        if re.match(_OF_A_LIBRARY, name) or api.is_toolkit_header(path, self._job):
            return True
        landmarks = (*_MARKS_OF_A_TOOLKIT, *(row.landmarks if row else ()))
        if folder and any(self._is_file(os.path.join(folder, landmark)) for landmark in landmarks):
            return True
        return row is not None and re.match(_NVIDIAS_NOTICE, self._read(path)) is not None

    def _is_file(self, path: str) -> bool:
        if path not in self._manifest.searched:
            self._manifest.searched[path] = presence(path)
        return self._manifest.searched[path] == FILE

    def _read(self, path: str) -> bytes:
        data = files.read_file(path, files.SOURCE_LIMIT)
        self._manifest.files.setdefault(path, digest(data))
        return data

    def _file_at(self, path: str) -> File | None:
        """A file that is reached by several paths is one file, so that ``#pragma once`` holds."""
        identity = os.path.realpath(path)
        if identity in self._on_disk and path in self._manifest.files:
            return self._on_disk[identity]
        try:
            data = text.clean(self._read(path))
        except Damaged:
            # The include may be in a branch that is not taken. If it is taken, the compile tells of the damage.
            return None
        # A header in memory answers every include that is spelled like its name, even one of a library's.
        alias = path if os.path.dirname(path) else os.path.join(os.curdir, path)
        return self._on_disk.setdefault(identity, File(path, data, alias))
