"""nvFatbin, the library that packs cubins, PTX and LTO-IR into one fatbin.

It only copies bytes and parses no code, so it never needs a worker process. It is called through ctypes, because the
early releases of cuda-bindings 12.9 and 13 do not wrap it.
"""

import ctypes
from collections.abc import Sequence
from ctypes import byref, c_size_t
from typing import NamedTuple, cast

from cudalink.arch import Arch, Release
from cudalink.backends.base import Backend, Identity, Job, NativeFailure, Result, RunOptions
from cudalink.errors import CUDAError, LinkError
from cudalink.formats import fatbin
from cudalink.formats.source import Source
from cudalink.formats.text import encode
from cudalink.options.settings import OptionFlag
from cudalink.toolchain import libraries
from cudalink.typing import CompilerBackendType


class Packing(NamedTuple):
    """The options for making a fatbin.

    Attributes:
        flags: The flags for nvFatbin itself.
        ptx_flags: The flags to store with each PTX image, for whatever assembles that PTX later.
    """

    flags: tuple[str, ...] = ()
    ptx_flags: tuple[str, ...] = ()

    def command_line(self, source: Source) -> str:
        """Return the text to record beside an image: the options of its compile that matter when it is linked."""
        if source.kind == "ptx" and self.ptx_flags:
            return " ".join(self.ptx_flags)
        return fatbin.format_recorded_options(source.kind, source.origins[0].options if source.origins else {})


class NvFatbin(Backend):
    """nvFatbin, with the options of one fatbin and the architecture of each of its images."""

    # CompilerBackendType is cuda.core's enumeration, which has no member for this library. Keys need only the string.
    kind = cast(CompilerBackendType, "nvFatbin")

    def __init__(self, packing: Packing, archs: Sequence[Arch]) -> None:
        self._packing = packing
        self._archs = archs

    def identity(self) -> Identity:
        return Identity.of_library("nvfatbin")

    def flags(self, job: Job) -> list[OptionFlag]:
        """Return every option that changes the fatbin, for a bundle's key. Stored bundles depend on this order."""
        packing = self._packing
        words = [*packing.flags, *packing.ptx_flags]
        command_lines = list(map(packing.command_line, job.sources))
        if set(command_lines) - {"", " ".join(packing.ptx_flags)}:
            words += command_lines
        return [OptionFlag("extra_flags", word) for word in words]

    def run(self, job: Job, options: RunOptions) -> Result:
        return Result(_pack(job.sources, self._archs, self._packing))

    def explain(self, failure: NativeFailure, job: Job) -> CUDAError:
        refused = " ".join(self._packing.flags) or "the inputs"
        if failure.culprit is not None:
            refused = job.sources[failure.culprit].label
        return LinkError(
            f"nvFatbin ({libraries.load('nvfatbin')}) refused {refused}: {failure.name}. "
            "Check that it is at least as new as the compiler."
        )


def _pack(sources: Sequence[Source], archs: Sequence[Arch], packing: Packing) -> bytes:
    """Return a fatbin with one image for each source, labelled with the architecture at the same index in `archs`.

    Raises NativeFailure if nvFatbin refuses a flag or a source.
    """
    library = libraries.load_handle("nvfatbin")
    handle = ctypes.c_void_p()
    # nvFatbin points into these until the fatbin is made.
    arch_names = [f"{arch.number}{arch.suffix}".encode() for arch in archs]
    names = [encode(source.name) for source in sources]
    command_lines = [encode(packing.command_line(source)) for source in sources]
    flags = (ctypes.c_char_p * (len(packing.flags) + 1))(*map(encode, packing.flags))
    _check(library.nvFatbinCreate(byref(handle), flags, c_size_t(len(packing.flags))))
    try:
        for index, source in enumerate(sources):
            _check(_add_image(library, handle, source, arch_names[index], names[index], command_lines[index]), index)
        size = c_size_t()
        _check(library.nvFatbinSize(handle, byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        _check(library.nvFatbinGet(handle, buffer))
        return buffer.raw
    finally:
        library.nvFatbinDestroy(byref(handle))


def version() -> Release:
    """Return the release of the installed nvFatbin."""
    major = ctypes.c_uint()
    minor = ctypes.c_uint()
    libraries.load_handle("nvfatbin").nvFatbinVersion(byref(major), byref(minor))
    return major.value, minor.value


def _add_image(
    library: ctypes.CDLL, handle: ctypes.c_void_p, source: Source, arch: bytes, name: bytes, command_line: bytes
) -> int:
    """Add one source to the fatbin that is being made, and return nvFatbin's status."""
    size = len(source.data)
    if source.kind == "cubin":
        return int(library.nvFatbinAddCubin(handle, source.data, c_size_t(size), arch, name))
    if source.kind == "ltoir":
        return int(library.nvFatbinAddLTOIR(handle, source.data, c_size_t(size), arch, name, command_line))
    # PTX must end in a NUL, and a bytes object has one just past its length.
    return int(library.nvFatbinAddPTX(handle, source.data, c_size_t(size + 1), arch, name, command_line))


def _check(status: int, culprit: int | None = None) -> None:
    """Raise NativeFailure unless `status` is success. `culprit` is the index of the source that was being added."""
    if status:
        describe = libraries.load_handle("nvfatbin").nvFatbinGetErrorString
        describe.restype = ctypes.c_char_p
        raise NativeFailure(status, (describe(status) or b"error").decode(), "", culprit)
