"""Handle the state of the process that changes what NVIDIA's libraries do.

- The working directory. The libraries search it for headers, and record it in their output.
- The locale. The libraries read the numbers in PTX with it, so that under a German locale 2.625 becomes 2.
- The code page of Windows. NVRTC takes paths in it, while all of NVRTC's other text is UTF-8.

This module also finds the user's cache folder, and whether the process has a core and memory to spare. A warm start
imports this module, so `locale` and `platformdirs` are imported only where they are used.
"""

import contextlib
import ctypes
import functools
import os
import re
import sys
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.files import read_or_empty
from cudalink.formats.text import encode


def working_directory() -> str:
    """Return the path of the working directory, or "" if that directory has been removed."""
    try:
        return os.getcwd()
    except OSError:
        return ""


def working_directory_id() -> tuple[int, ...]:
    """Return the device and inode of the working directory, which identify it even if it is renamed or replaced."""
    try:
        status = os.stat(".")
    except OSError:
        return ()
    return status.st_dev, status.st_ino


def user_cache_dir() -> str:
    """Return the user's folder for caches, such as ~/.cache.

    A user with no home, as in many containers, gets a private folder in the temporary directory.
    """
    import platformdirs

    from cudalink.files import users_folder

    # Releases of platformdirs differ: with no home, some raise and some leave the "~" in.
    with contextlib.suppress(RuntimeError):
        if os.path.isabs(folder := platformdirs.user_cache_dir()):
            return folder
    return users_folder("cache")


# The locale.


class _NumberFormat(NamedTuple):
    """How a process writes numbers.

    Attributes:
        locale: The name of its locale for LC_NUMERIC, such as "C" or "de_DE.UTF-8".
        decimal_point: That locale's decimal point, such as "." or ",".
    """

    locale: str
    decimal_point: str


# Older releases of NVRTC change the process's locale while they run. So each native call that is under way records
# here what the locale was before.
_formats_before_calls: dict[object, _NumberFormat] = {}


def has_decimal_comma() -> bool:
    """Return whether the user's locale would make a native library read 2.625 as 2."""
    return _users_number_format().decimal_point != "."


@contextlib.contextmanager
def use_c_locale_for_numbers() -> Iterator[None]:
    """Make this thread read numbers as the "C" locale does, for the time of a call to a native library.

    Other threads are not affected. If the library resets the whole process's locale, that is undone afterwards. This
    does nothing except on Linux.
    """
    if sys.platform != "linux":
        yield
        return
    import locale

    libc = _libc()
    call = object()
    original = _formats_before_calls[call] = _users_number_format()
    previous = libc.uselocale(None)
    c_locale = libc.newlocale(1 << locale.LC_NUMERIC, b"C", libc.duplocale(previous))
    libc.uselocale(c_locale)
    try:
        yield
    finally:
        libc.uselocale(previous)
        libc.freelocale(c_locale)
        if original.locale != "C" and locale.setlocale(locale.LC_NUMERIC) == "C":
            locale.setlocale(locale.LC_NUMERIC, original.locale)
        del _formats_before_calls[call]


def _users_number_format() -> _NumberFormat:
    """Return the number format that the user's program has set, even while a library has changed the locale."""
    import locale

    # The order matters. If a native call has changed the locale that is read here, its record is found afterwards.
    current = _NumberFormat(locale.setlocale(locale.LC_NUMERIC), locale.localeconv()["decimal_point"])
    return next(iter(_formats_before_calls.copy().values()), current)


@functools.cache
def _libc() -> ctypes.CDLL:
    """Return the C library, with the types of its functions for the locale of one thread."""
    libc = ctypes.CDLL(None)
    pointer = ctypes.c_void_p
    for function in (libc.uselocale, libc.duplocale, libc.freelocale):
        function.argtypes = [pointer]
        function.restype = pointer
    libc.newlocale.argtypes = [ctypes.c_int, ctypes.c_char_p, pointer]
    libc.newlocale.restype = pointer
    return libc


# Paths on Windows.

# NVRTC writes a path in its log and its list of headers as it was given. This maps each such spelling to the real path.
_real_paths: dict[bytes, bytes] = {}


def encode_path(path: str) -> bytes:
    """Encode a path for NVRTC. Only a path on Windows with characters beyond ASCII needs more than UTF-8."""
    if sys.platform != "win32" or path.isascii():
        return encode(path)
    folder, name = os.path.split(path)
    if os.path.isdir(path):
        native = _in_code_page(path)
    else:
        # NVRTC joins this folder with the names of other files, so the folder's spelling is remembered too.
        native = os.path.join(encode_path(folder), _in_code_page(name, folder))
    _real_paths[native] = encode(path)
    return native


def encode_source_name(name: str) -> bytes:
    """Encode the name of a source that NVRTC gets in memory.

    On Windows, NVRTC finds such a source again only if its name is ASCII, so other characters in the file's name become
    "_". NVRTC also searches the name's folder for headers, so the folder is given by its short name, which still
    exists.
    """
    if sys.platform != "win32" or name.isascii():
        return encode(name)
    folder, file = os.path.split(name)
    native_folder = (_short_name(folder) or folder).encode("ascii", "replace")
    native = os.path.join(native_folder, file.encode("ascii", "replace").replace(b"?", b"_"))
    _real_paths[native] = encode(name)
    if folder and b"?" not in native_folder:
        _real_paths[native_folder] = encode(folder)
    return native


def restore_paths(text: bytes) -> bytes:
    """Return NVRTC's output with each path that was encoded for NVRTC changed back to its real spelling in UTF-8."""
    for native in sorted(_real_paths, key=len, reverse=True):
        text = text.replace(native, _real_paths[native])
    return text


def _short_name(path: str) -> str:
    """Return the short (8.3) form of a path on Windows, or "" if it has none."""
    buffer = ctypes.create_unicode_buffer(32768)
    if sys.platform == "win32":
        ctypes.WinDLL("kernel32").GetShortPathNameW(path, buffer, len(buffer))
    return buffer.value


def _in_code_page(name: str, folder: str = "") -> bytes:
    """Encode a path, or the name of a file in `folder`, in the code page. If that fails, use its short name."""
    short = _short_name(os.path.join(folder, name))
    for spelling in filter(None, (name, os.path.basename(short) if folder else short)):
        native = spelling.encode("mbcs", "replace")
        if native.decode("mbcs") == spelling:
            return native
    return encode(name)


# The cores and the memory that this process may use.

# A container's limits are in this folder.
_CGROUP = "/sys/fs/cgroup"
_LOAD_FILE = "/proc/loadavg"
# A compile of CUB takes about 400 MiB. With less memory than this, two compiles are not run at once.
_MEMORY_FOR_TWO_COMPILES = 4 << 30


def can_run_two_compiles() -> bool:
    """Return whether this process may use two cores, and enough memory for a compile on each. Linux only.

    A batch counts its cores with loky. That is not done here, because importing loky would delay the plain compile.
    """
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2:
        return False
    # A container may use `quota` microseconds of CPU time in each `period`. Version 1 of cgroups has a file for each.
    cpu_limit = _read_limits("cpu.max") or _read_limits("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    if len(cpu_limit) == 2:
        quota, period = cpu_limit
        if quota < 2 * period:
            return False
    physical_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory_limits = [physical_memory, *_read_limits("memory.max", "memory/memory.limit_in_bytes")]
    return min(memory_limits) >= _MEMORY_FOR_TWO_COMPILES


def has_idle_core() -> bool:
    """Return whether the machine has an idle core now. Without one, two compiles at once only slow each other down."""
    # In "0.20 0.18 0.12 1/80 11206", the 1 is the number of threads that are running or ready to, this one included.
    running = re.search(rb"(\d+)/", read_or_empty(_LOAD_FILE))
    return running is None or int(running[1]) < (os.cpu_count() or 1)


def _read_limits(*files: str) -> list[int]:
    """Return the numbers in these cgroup files. A missing file, "max" and "-1" mean no limit, and are left out."""
    words = [word for file in files for word in read_or_empty(os.path.join(_CGROUP, file)).split()]
    return [int(word) for word in words if word.isdigit()]
