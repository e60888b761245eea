"""nvFatbin. It is called through ctypes, because early 12.9 and 13.x bindings do not wrap it.

It only packs bytes and parses no code, so it needs neither a Job nor a runner.
"""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_size_t
from typing import NamedTuple

from cudalink.arch import Arch, Release
from cudalink.backends.base import NativeFailure
from cudalink.formats import fatbin
from cudalink.formats.source import Source
from cudalink.formats.text import encode
from cudalink.toolchain import libraries


class Packing(NamedTuple):
    """`flags` are nvFatbin's. `ptx_flags` are stored with each PTX, for whatever assembles it later."""

    flags: tuple[str, ...] = ()
    ptx_flags: tuple[str, ...] = ()

    def command_line(self, source: Source) -> str:
        """Return the text to record beside an image: the options of its compile that matter when it is linked."""
        if source.kind == "ptx" and self.ptx_flags:
            return " ".join(self.ptx_flags)
        return fatbin.write(source.kind, source.origins[0].options if source.origins else {})


def version() -> Release:
    major = ctypes.c_uint()
    minor = ctypes.c_uint()
    libraries.native("nvfatbin").nvFatbinVersion(byref(major), byref(minor))
    return major.value, minor.value


def pack(sources: Sequence[Source], archs: Sequence[Arch], packing: Packing) -> bytes:
    library = libraries.native("nvfatbin")
    handle = ctypes.c_void_p()
    # nvFatbin points into these until the fatbin is made.
    labels = [f"{arch.number}{arch.suffix}".encode() for arch in archs]
    names = [encode(source.name) for source in sources]
    command_lines = [encode(packing.command_line(source)) for source in sources]
    flags = (ctypes.c_char_p * (len(packing.flags) + 1))(*map(encode, packing.flags))
    _check(library.nvFatbinCreate(byref(handle), flags, c_size_t(len(packing.flags))))
    try:
        for index, source in enumerate(sources):
            _check(_add(library, handle, source, labels[index], names[index], command_lines[index]), index)
        size = c_size_t()
        _check(library.nvFatbinSize(handle, byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        _check(library.nvFatbinGet(handle, buffer))
        return buffer.raw
    finally:
        library.nvFatbinDestroy(byref(handle))


def _add(
    library: ctypes.CDLL, handle: ctypes.c_void_p, source: Source, arch: bytes, name: bytes, command_line: bytes
) -> int:
    size = len(source.data)
    if source.kind == "cubin":
        return int(library.nvFatbinAddCubin(handle, source.data, c_size_t(size), arch, name))
    if source.kind == "ltoir":
        return int(library.nvFatbinAddLTOIR(handle, source.data, c_size_t(size), arch, name, command_line))
    # PTX must end in a NUL, and a bytes object has one just past its length.
    return int(library.nvFatbinAddPTX(handle, source.data, c_size_t(size + 1), arch, name, command_line))


def _check(status: int, culprit: int | None = None) -> None:
    if status:
        describe = libraries.native("nvfatbin").nvFatbinGetErrorString
        describe.restype = ctypes.c_char_p
        raise NativeFailure(status, (describe(status) or b"error").decode(), "", culprit)
