"""Paths as NVRTC takes them. On Windows that is the ANSI code page, while all its other text is UTF-8."""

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


def name_to_native(name: str) -> bytes:
    """NVRTC finds a source in memory again only under a name of ASCII, and looks in that name's folder for headers."""
    if sys.platform != "win32" or name.isascii():
        return encode(name)
    folder, file = os.path.split(name)
    native_folder = (_short_name(folder) or folder).encode("ascii", "replace")
    native = os.path.join(native_folder, file.encode("ascii", "replace").replace(b"?", b"_"))
    _spellings[native] = encode(name)
    if folder and b"?" not in native_folder:
        _spellings[native_folder] = encode(folder)
    return native


def _short_name(path: str) -> str:
    buffer = ctypes.create_unicode_buffer(32768)
    if sys.platform == "win32":
        ctypes.WinDLL("kernel32").GetShortPathNameW(path, buffer, len(buffer))
    return buffer.value


def _in_code_page(name: str, folder: str = "") -> bytes:
    """What the code page cannot spell goes by its short name, if it has one."""
    short = _short_name(os.path.join(folder, name))
    for spelling in filter(None, (name, os.path.basename(short) if folder else short)):
        native = spelling.encode("mbcs", "replace")
        if native.decode("mbcs") == spelling:
            return native
    return encode(name)


def to_utf8(text: bytes) -> bytes:
    """NVRTC's output, with the paths that it was given as they really are."""
    for native in sorted(_spellings, key=len, reverse=True):
        text = text.replace(native, _spellings[native])
    return text
