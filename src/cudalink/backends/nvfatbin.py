"""nvFatbin. It is called through ctypes, because early 12.9 and 13.x bindings do not wrap it."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_size_t

from cudalink.arch import Arch, Release
from cudalink.backends.job import NativeFailure, Source, c_string
from cudalink.toolchain import libraries

_ADD = {"cubin": "nvFatbinAddCubin", "ptx": "nvFatbinAddPTX", "ltoir": "nvFatbinAddLTOIR"}


def version() -> Release:
    major, minor = ctypes.c_uint(), ctypes.c_uint()
    libraries.native("nvfatbin").nvFatbinVersion(byref(major), byref(minor))
    return major.value, minor.value


def pack(images: list[tuple[Source, Arch]]) -> bytes:
    api, handle, size = libraries.native("nvfatbin"), ctypes.c_void_p(), c_size_t()
    api.nvFatbinGetErrorString.restype = ctypes.c_char_p

    def check(status: int, culprit: int | None = None) -> None:
        if status:
            raise NativeFailure(status, (api.nvFatbinGetErrorString(status) or b"error").decode(), "", culprit)

    check(api.nvFatbinCreate(byref(handle), (ctypes.c_char_p * 1)(), c_size_t(0)))
    try:
        labels = [(f"{arch.number}{arch.suffix}".encode(), c_string(source.name)) for source, arch in images]
        for index, (source, _) in enumerate(images):
            data = (source.data, c_size_t(len(source.data) + (source.kind == "ptx")))
            options = () if source.kind == "cubin" else (b"",)
            check(api[_ADD[source.kind]](handle, *data, *labels[index], *options), index)
        check(api.nvFatbinSize(handle, byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(api.nvFatbinGet(handle, buffer))
        return buffer.raw
    finally:
        api.nvFatbinDestroy(byref(handle))
