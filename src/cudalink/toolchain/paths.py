"""Paths as NVRTC takes them. On Windows that is the ANSI code page, while all its other text is UTF-8."""

from __future__ import annotations

import ctypes
import os
import sys

from cudalink.formats.text import encode

# How each path that differs was given to NVRTC, which writes it the same way in its log and its list of headers.
_spellings: dict[bytes, bytes] = {}


def to_native(path: str) -> bytes:
    if sys.platform != "win32" or path.isascii():
        return encode(path)
    folder, name = os.path.split(path)
    # NVRTC joins folders with other names, so the folder is remembered too.
    native = (
        _in_code_page(path) if os.path.isdir(path) else os.path.join(to_native(folder), _in_code_page(name, folder))
    )
    _spellings[native] = encode(path)
    return native


def _in_code_page(name: str, folder: str = "") -> bytes:
    """What the code page cannot spell goes by its short name, if it has one."""
    buffer = ctypes.create_unicode_buffer(32768)
    if sys.platform == "win32":
        ctypes.WinDLL("kernel32").GetShortPathNameW(os.path.join(folder, name), buffer, len(buffer))
    short = os.path.basename(buffer.value) if folder else buffer.value
    for spelling in filter(None, (name, short)):
        native = spelling.encode("mbcs", "replace")
        if native.decode("mbcs") == spelling:
            return native
    return encode(name)


def to_utf8(text: bytes) -> bytes:
    """NVRTC's output, with the paths that it was given as they really are."""
    for native in sorted(_spellings, key=len, reverse=True):
        text = text.replace(native, _spellings[native])
    return text
