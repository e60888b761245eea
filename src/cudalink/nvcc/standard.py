"""Look up what the standard headers declare. The headers are the files in the folder std."""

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

# Look up what the standard headers declare. The headers are the files in the folder std.

HOST_MACROS = "cudalink/host_macros.h"
POW = "cudalink/pow.h"
MIXED_INTEGERS = "cudalink/mixed_integers.h"
ONE_MOVE = "cudalink/move.h"
GNU_SPELLINGS = "cudalink/gnu.h"
WHOLE_FILE = "cudalink/whole_file.h"
ASYNC_COPIES = "cudalink/async_copies.h"
DEVICE_RUNTIME = "cudalink/device_runtime.h"
THRUSTS_STREAMS = "cudalink/thrust/streams"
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
_CXX_HEADERS_WITH_A_C = ("charconv", "chrono", "complex", "concepts")
_GLOBAL_NAME = r"(?m)^(?:#define|typedef [^;]*|using ::cuda::std::(?=mem|str)) ?\b(\w+)(?:[ (;]|$)"
_MACRO_SECTION = r'(?s)begin_macros\.h"\n(.*?)#include "[\w/]*end_macros\.h"'
_NAME_IN_STD = r"(?m)^using ::(?:cuda::std::|__cudalink::)?(\w+);|^// Not forwarded: (.*)|^namespace (\w+) ="


def has(header: str) -> bool:
    """Return whether the name in an include is that of a standard header."""
    return header == "sys/types.h" or (header != "cudalink" and header in os.listdir(STANDARD_FOLDER))


def path_of(header: str) -> str:
    """Return the full path of a standard header."""
    return os.path.join(STANDARD_FOLDER, *header.split("/"))


def _text_of(header: str) -> str:
    """Return the text of a header, followed by the hand-written addition to it, if it has one."""
    paths = (pathlib.Path(path_of(header)), pathlib.Path(path_of(f"cudalink/{header}.h")))
    return "".join(path.read_text(encoding="utf-8") for path in paths if path.exists())


@functools.cache
def homes_of_global_names() -> dict[str, str]:
    """Return the header for each macro and global name of the C library."""
    homes: dict[str, str] = {}
    for header in _C_HEADERS:
        for name in re.findall(_GLOBAL_NAME, _text_of(header)):
            homes.setdefault(name, header)
    return homes


@functools.cache
def homes_of_names_in_std() -> dict[str, str]:
    """Return the header for each name in std that a source written for nvcc may use without any include."""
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
    # Of several headers, <tuple> is the best for make_tuple.
    return min([header for header in candidates if header in name] or candidates, default=None)


@functools.cache
def forwarded_headers() -> frozenset[str]:
    """Return the headers of the C++ library, which forward to the headers of libcu++."""
    names = (name for name in os.listdir(STANDARD_FOLDER) if "." not in name and name not in ("cudalink", "sys"))
    return frozenset(name for name in names if not name.startswith("c") or name in _CXX_HEADERS_WITH_A_C)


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
    """Return whether a standard header declares the name in std, but not under the macro LIGHT."""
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


# Add headers, folders, macros and options to a job. Each function returns the same job if it has nothing to add.


def with_folder(job: Job, folder: str) -> Job:
    """Return the job with this folder last on its include path."""
    if folder in job.toolkit_dirs:
        return job
    folders = job.toolkit_dirs
    if not job.reads_headers and not job.settings.is_on("use_bundled_headers"):
        folders = toolkit.toolkit_dirs()
    return replace(job, reads_headers=True, toolkit_dirs=(*folders, folder))


def with_standard_headers(job: Job, *wanted: str) -> Job:
    """Return the job with the standard headers on its include path, and with the wanted headers before its source."""
    included = job.settings.fields.get("pre_include", ())
    # The header for whole files configures all the others, so it stays in front.
    first = [WHOLE_FILE] if WHOLE_FILE in wanted or is_whole_file(job) else []
    paths = [path_of(name) for name in (*first, HOST_MACROS, POW, *wanted)]
    if set(paths) <= set(included):
        return job
    return with_folder(job, STANDARD_FOLDER).with_options(pre_include=tuple(dict.fromkeys((*paths, *included))))


def is_whole_file(job: Job) -> bool:
    """Return whether the job has been through `fallbacks.for_whole_file`."""
    return path_of(WHOLE_FILE) in job.settings.fields.get("pre_include", ())


def with_toolkit_headers(job: Job, wanted: Iterable[str]) -> Job:
    """Return the job with these headers of the toolkit before its source. A header that is not found is left out."""
    missing = [header for header in wanted if header not in job.settings.texts("pre_include")]
    if not missing:
        return job
    helped = with_standard_headers(job)
    folders = nvrtc.search_dirs(helped)
    found = [header for header in missing if any(os.path.isfile(os.path.join(folder, header)) for folder in folders)]
    return helped.with_options(pre_include=(*helped.settings.fields["pre_include"], *found)) if found else job


def with_macros(job: Job, wanted: Iterable[str]) -> Job:
    """Return the job with these macros defined."""
    defined = job.settings.fields.get("define_macro", ())
    missing = [macro for macro in wanted if macro not in job.settings.texts("define_macro")]
    return job.with_options(define_macro=(*defined, *missing)) if missing else job


def without_macro(job: Job, macro: str) -> Job:
    """Return the job without a macro that `with_macros` defined."""
    defined = job.settings.fields.get("define_macro", ())
    return job.with_options(define_macro=tuple(one for one in defined if one != macro)) if macro in defined else job


def with_option_on(job: Job, option: str) -> Job:
    """Return the job with this option set to True, unless the user has set it either way."""
    return job.with_options(**{option: True}) if job.settings.get(option) is None else job
