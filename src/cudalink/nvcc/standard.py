"""Add cudalink's standard headers to a job, and look up what they declare.

NVRTC has no C or C++ library, so cudalink ships its own headers in the folder std. This module has two halves:

- The ``with_`` functions add headers, folders, macros and options to a job. Each returns the same job object if
  it has nothing to add, which is how fallbacks.py detects that another compile would be pointless.
- The other functions say which header declares a name. They read the answer from the headers' own text, so that there
  is no second list to keep up to date. The header to include for a name is called the name's *home*.

Including libcu++ can turn a compile of 0.1 seconds into 1.5 seconds. So the most used C++ headers also have *light*
versions, which declare their most used names without libcu++. The macro `LIGHT` selects them.
"""

import functools
import os
import pathlib
import re
from collections.abc import Iterable
from dataclasses import replace

from cudalink.backends import nvrtc
from cudalink.backends.base import Job
from cudalink.nvcc import STANDARD_FOLDER
from cudalink.toolchain import toolkit

# The macros that the host compiler and its C library define before every source, such as __BYTE_ORDER__.
HOST_MACROS = "cudalink/host_macros.h"
# nvcc's overloads of pow. NVRTC's own pow(float, int) returns a float, where nvcc's returns a double.
_POW = "cudalink/pow.h"
# Overloads of min and max for a long with a long long. int64_t is the former under nvcc on Linux, and the latter here.
MIXED_INTEGERS = "cudalink/mixed_integers.h"
# Replacements for NVRTC's std::move and std::forward, which can be ambiguous with those of libcu++.
MOVE_AND_FORWARD = "cudalink/move.h"
# GCC's keywords, macros and built-in functions.
GNU_SPELLINGS = "cudalink/gnu.h"
# The header that comes first in the compile of a whole file, and configures the others.
WHOLE_FILE = "cudalink/whole_file.h"
# The toolkit's headers for asynchronous copies, read so that they use the same uint64_t as a whole file.
ASYNC_COPIES = "cudalink/async_copies.h"
# The functions of the device runtime, which NVRTC itself declares only for relocatable code.
DEVICE_RUNTIME = "cudalink/device_runtime.h"
# A folder with a stand-in for <sstream>, which older releases of Thrust's complex.h include.
THRUST_STREAMS_FOLDER = "cudalink/thrust/streams"
# nvcc defines the macros of these headers before every source.
WITH_IMPLICIT_MACROS = (HOST_MACROS, "climits", "cmath", "cstdlib", "cstdio")
# WHOLE_FILE defines this macro, under which the headers follow nvcc where NVRTC differs from it.
IN_WHOLE_FILE = "__CUDALINK_WHOLE_FILE"
# Under this macro no header includes libcu++, and a few C++ headers declare only their most used names.
LIGHT = "__CUDALINK_LIGHT"

# If several headers have a name, the first of them in this order is included for it.
_C_HEADERS = (
    HOST_MACROS, "cstddef", "climits", "cfloat", "cstdint", "cstdio", "sys/types.h", "cstdlib", "cstring", "cmath",
    "ctime",
)  # fmt: skip
# nvcc includes these before every source, through its runtime's header.
_IMPLICIT_CXX_HEADERS = ("limits", "type_traits", "utility", "algorithm")
_WITH_LIGHT_VERSIONS = (*_IMPLICIT_CXX_HEADERS, "array")
# These headers of the C++ library can be included under the macro LIGHT.
WITHOUT_LIBCUDACXX = frozenset((*_WITH_LIGHT_VERSIONS, "initializer_list", "new"))
# Every other header whose name starts with a "c" belongs to the C library, as <cstdint> does.
_CXX_HEADERS_STARTING_WITH_C = ("charconv", "chrono", "complex", "concepts")
# These patterns find declarations in the text of the standard headers.
_GLOBAL_NAME = r"(?m)^(?:#define|typedef [^;]*|using ::cuda::std::(?=mem|str)) ?\b(\w+)(?:[ (;]|$)"
_MACRO_SECTION = r'(?s)begin_macros\.h"\n(.*?)#include "[\w/]*end_macros\.h"'
_NAME_IN_STD = r"(?m)^using ::(?:cuda::std::|__cudalink::)?(\w+);|^// Not forwarded: (.*)|^namespace (\w+) ="


# Changing a job.


def with_standard_headers(job: Job, *wanted: str) -> Job:
    """Return the job with the standard headers on its include path, and the `wanted` headers before its source.

    The host's macros and nvcc's overloads of pow always come too, because under nvcc they need no include.
    """
    included = job.settings.fields.get("pre_include", ())
    # The header for whole files configures all the others, so it stays in front.
    first = [WHOLE_FILE] if WHOLE_FILE in wanted or is_whole_file(job) else []
    paths = [path_of(name) for name in (*first, HOST_MACROS, _POW, *wanted)]
    if set(paths) <= set(included):
        return job
    return with_folder(job, STANDARD_FOLDER).with_options(pre_include=tuple(dict.fromkeys((*paths, *included))))


def with_toolkit_headers(job: Job, wanted: Iterable[str]) -> Job:
    """Return the job with these headers of the toolkit before its source. A header that is not found is left out."""
    missing = [header for header in wanted if header not in job.settings.texts("pre_include")]
    if not missing:
        return job
    changed = with_standard_headers(job)
    folders = nvrtc.search_dirs(changed)
    found = [header for header in missing if any(os.path.isfile(os.path.join(folder, header)) for folder in folders)]
    if not found:
        return job
    return changed.with_options(pre_include=(*changed.settings.fields["pre_include"], *found))


def with_folder(job: Job, folder: str) -> Job:
    """Return the job with this folder last on its include path.

    A job that could read no header until now also gets the toolkit's folders, which the new headers may include from.
    """
    if folder in job.toolkit_dirs:
        return job
    folders = job.toolkit_dirs
    if not job.reads_headers and not job.settings.is_on("use_bundled_headers"):
        folders = toolkit.toolkit_dirs()
    return replace(job, reads_headers=True, toolkit_dirs=(*folders, folder))


def with_macros(job: Job, wanted: Iterable[str]) -> Job:
    """Return the job with these macros defined."""
    defined = job.settings.fields.get("define_macro", ())
    missing = [macro for macro in wanted if macro not in job.settings.texts("define_macro")]
    if not missing:
        return job
    return job.with_options(define_macro=(*defined, *missing))


def without_macro(job: Job, macro: str) -> Job:
    """Return the job without a macro that `with_macros` defined."""
    defined = job.settings.fields.get("define_macro", ())
    if macro not in defined:
        return job
    return job.with_options(define_macro=tuple(other for other in defined if other != macro))


def with_option_on(job: Job, option: str) -> Job:
    """Return the job with this option set to True, unless the user has set it either way."""
    if job.settings.get(option) is not None:
        return job
    return job.with_options(**{option: True})


def is_whole_file(job: Job) -> bool:
    """Return whether `for_whole_file` in fallbacks.py has prepared the job."""
    return path_of(WHOLE_FILE) in job.settings.fields.get("pre_include", ())


# What the headers declare.


def has_header(header: str) -> bool:
    """Return whether the name in an include, such as "cstdint", is that of a standard header."""
    return header == "sys/types.h" or (header != "cudalink" and header in os.listdir(STANDARD_FOLDER))


def path_of(header: str) -> str:
    """Return the full path of a standard header."""
    return os.path.join(STANDARD_FOLDER, *header.split("/"))


@functools.cache
def homes_of_global_names() -> dict[str, str]:
    """Map each macro and global name of the C library to the header that declares it, as INT_MAX to "climits"."""
    homes: dict[str, str] = {}
    for header in _C_HEADERS:
        for name in re.findall(_GLOBAL_NAME, _text_of(header)):
            homes.setdefault(name, header)
    return homes


@functools.cache
def homes_of_names_in_std() -> dict[str, str]:
    """Map each name in std that nvcc provides without any include to the header that declares it."""
    homes: dict[str, str] = {}
    for header in (*_C_HEADERS, *_IMPLICIT_CXX_HEADERS):
        for name in names_in_std(header):
            homes.setdefault(name, header)
    return homes


def home_in_std(name: str) -> str | None:
    """Return the header to include for a name in std, or None if no header has the name."""
    if name in homes_of_names_in_std():
        return homes_of_names_in_std()[name]
    candidates = [header for header in forwarded_headers() if name in names_in_std(header)]
    # If several headers declare the name, prefer a header whose own name is part of it, as <tuple> for make_tuple.
    namesakes = [header for header in candidates if header in name]
    return min(namesakes or candidates, default=None)


@functools.cache
def forwarded_headers() -> frozenset[str]:
    """Return the headers of the C++ library, which forward to the headers of libcu++."""
    names = (name for name in os.listdir(STANDARD_FOLDER) if "." not in name and name not in ("cudalink", "sys"))
    return frozenset(name for name in names if not name.startswith("c") or name in _CXX_HEADERS_STARTING_WITH_C)


@functools.cache
def names_in_std(header: str) -> frozenset[str]:
    """Return the names that a header declares in the namespace std."""
    found = re.findall(_NAME_IN_STD, _text_of(header))
    return frozenset(name for groups in found for name in " ".join(groups).split())


@functools.cache
def light_names() -> frozenset[str]:
    """Return the names in std that the light versions of the C++ headers declare."""
    text = "".join(_text_of(f"cudalink/light/{header}.h") for header in _WITH_LIGHT_VERSIONS)
    return frozenset(" ".join(re.findall(r"(?m)^// Declares: (.*)", text)).split())


def is_only_in_libcudacxx(name: str) -> bool:
    """Return whether a name in std needs libcu++: a standard header declares it, but not under the macro `LIGHT`."""
    home = home_in_std(name)
    if home is None or name in light_names():
        return False
    return home not in _C_HEADERS or f"using ::cuda::std::{name};" in _text_of(home)


def implicit_macros() -> frozenset[str]:
    """Return the names of the macros that nvcc has before a file's first line, and that the standard headers define."""
    return frozenset(macro for header in WITH_IMPLICIT_MACROS for macro in macros_of(header))


@functools.cache
def implicit_definitions() -> bytes:
    """Return directives that define the macros which nvcc has before a file's first line, such as M_PI and INT_MAX."""
    sections = (section for header in WITH_IMPLICIT_MACROS for section in re.findall(_MACRO_SECTION, _text_of(header)))
    return "".join(sections).encode()


@functools.cache
def macros_of(header: str) -> frozenset[str]:
    """Return the names of the macros that a header defines for programs to use."""
    return frozenset(re.findall(r"(?m)^#define (?!__CUDALINK)(\w+)", _text_of(header)))


def _text_of(header: str) -> str:
    """Return the text of a header. A header such as <limits> is followed by its addition, cudalink/limits.h."""
    paths = (pathlib.Path(path_of(header)), pathlib.Path(path_of(f"cudalink/{header}.h")))
    return "".join(path.read_text(encoding="utf-8") for path in paths if path.exists())
