"""The working directory, which the native libraries search and record, and the user's cache folder."""

import contextlib
import ctypes
import functools
import locale
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.formats.text import encode

# The working directory, which the native libraries search and record, and the user's cache folder.


def working_directory() -> str:
    """The path of the working directory, or "" if it has been removed."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def working_directory_id() -> tuple[int, ...]:
    """A value that tells the working directory from every other, whatever it is called."""
    try:
        status = os.stat(".")
    except OSError:
        return ()
    return status.st_dev, status.st_ino


def user_cache_dir() -> str:
    """A user with no home, as in many containers, gets a private folder in the temporary directory."""
    import platformdirs

    from cudalink.files import users_folder

    # Releases of platformdirs differ: with no home, some raise and some leave the "~" in.
    with contextlib.suppress(RuntimeError):
        if os.path.isabs(folder := platformdirs.user_cache_dir()):
            return folder
    return users_folder("cache")


# The locale's way of writing numbers, with which the native libraries read the literals in PTX.


class _Numbers(NamedTuple):
    """How a process writes numbers."""

    locale: str
    decimal_point: str


# Older NVRTC changes the process's locale while it runs, so each call under way records the caller's own here.
_calls: dict[object, _Numbers] = {}


def _callers_numbers() -> _Numbers:
    # The locale is read first, so that a call that has changed it is still on record afterwards.
    current = _Numbers(locale.setlocale(locale.LC_NUMERIC), locale.localeconv()["decimal_point"])
    return next(iter(_calls.copy().values()), current)


def has_decimal_comma() -> bool:
    """Whether the caller's locale would make a native library read 2.625 as 2."""
    return _callers_numbers().decimal_point != "."


@contextlib.contextmanager
def c_numbers() -> Iterator[None]:
    """Have this thread read numbers as the "C" locale does, and undo what a library does to the process's locale."""
    if sys.platform != "linux":
        yield
        return
    libc = _libc()
    call = object()
    found = _calls[call] = _callers_numbers()
    previous = libc.uselocale(None)
    ours = libc.newlocale(1 << locale.LC_NUMERIC, b"C", libc.duplocale(previous))
    libc.uselocale(ours)
    try:
        yield
    finally:
        libc.uselocale(previous)
        libc.freelocale(ours)
        if found.locale != "C" and locale.setlocale(locale.LC_NUMERIC) == "C":
            locale.setlocale(locale.LC_NUMERIC, found.locale)
        del _calls[call]


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    pointer = ctypes.c_void_p
    for function in (libc.uselocale, libc.duplocale, libc.freelocale):
        function.argtypes = [pointer]
        function.restype = pointer
    libc.newlocale.argtypes = [ctypes.c_int, ctypes.c_char_p, pointer]
    libc.newlocale.restype = pointer
    return libc


# Paths as NVRTC takes them. On Windows that is the ANSI code page, while all its other text is UTF-8.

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
