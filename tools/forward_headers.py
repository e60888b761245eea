"""Write the C++ headers in src/cudalink/nvcc/std, which forward to libcu++. `nox -s headers` runs this.

A using-declaration of a name that does not exist is an error, and each release of libcu++ has other names. So each
name that the host's g++ has in a header is tried on each release and dialect, and is written under the condition that
it needs. What cannot be forwarded by name is written by hand, in std/cudalink.
"""

import concurrent.futures
import ctypes
import glob
import itertools
import pathlib
import re
import subprocess
import sys
from typing import NamedTuple

FOLDER = pathlib.Path(__file__).parent.parent / "src/cudalink/nvcc/std"
# The wheels of earlier releases lack libcu++.
RELEASES = ("12.3", "12.4", "12.6", "12.8", "12.9", "13.0", "13.1", "13.2", "13.3", "13.5")
DIALECTS = {11: 201103, 14: 201402, 17: 201703, 20: 202002}
STANDALONE = ("limits", "ratio", "type_traits")
HEADERS = (
    *STANDALONE, "utility", "algorithm", "array", "atomic", "barrier", "bit", "bitset", "charconv", "chrono", "complex",
    "concepts", "expected", "functional", "iterator", "latch", "mdspan", "memory", "numbers", "numeric", "optional",
    "random", "ranges", "semaphore", "source_location", "span", "string_view", "tuple", "variant",
)  # fmt: skip
# Before libcu++ published <cuda/std/algorithm>, it had the algorithms in these files.
EARLIER_TWINS = {"algorithm": ("__algorithm_", "array")}
# The host's library may be too old to have these.
NEWER_NAMES = {"mdspan": "mdspan extents dextents dims layout_left layout_right layout_stride default_accessor"}
NAMESPACES = {"chrono", "chrono_literals", "complex_literals", "literals", "numbers", "ranges", "views"}
# A using-declaration takes only the overloads that have been declared so far, so each header repeats these.
OVERLOADED = {"get", "swap"}
# NVRTC or libcu++ declares these in std itself.
TAKEN = {"align_val_t", "construct_at", "contiguous_iterator_tag", "initializer_list"}


class Probe(NamedTuple):
    site: str
    dialect: int
    header: str
    names: tuple[str, ...]


class Condition(NamedTuple):
    """The oldest libcu++, such as 2008000 for 2.8, and the oldest dialect, that have a name."""

    version: int
    dialect: int


def declaration(name, namespace):
    if name in NAMESPACES:
        return f"namespace {name} = {namespace}::{name};"
    return f"using {namespace}::{name};"


def trial(names, namespace):
    """One line for each name, in a file called "names", so that an error's line tells which name is missing."""
    lines = [f"namespace trial{number} {{ {declaration(name, namespace)} }}" for number, name in enumerate(names)]
    return '#line 1 "names"\n' + "\n".join(lines) + "\n"


def names_of_host(header):
    def gxx(source, *flags):
        command = ["g++", "-std=c++23", "-x", "c++", "-", *flags]
        return subprocess.run(command, input=source, capture_output=True, text=True)

    include = f"#include <{header}>\n"
    words = sorted(set(re.findall(r"\b[a-z]\w+", gxx(include, "-E", "-P").stdout)) | NAMESPACES)
    errors = gxx(include + trial(words, "std"), "-fsyntax-only").stderr
    missing = {int(line) - 1 for line in re.findall(r"(?m)^names:(\d+):\d+: error", errors)}
    return {word for number, word in enumerate(words) if number not in missing} | {*NEWER_NAMES.get(header, "").split()}


def names_written_by_hand():
    """Everything that the C headers and the additions declare in std."""
    paths = [path for path in FOLDER.rglob("*") if path.is_file() and path.relative_to(FOLDER).name not in HEADERS]
    text = "\n".join(path.read_text() for path in paths)
    lists = re.findall(r"// Not forwarded:(.*)", text)
    return {*re.findall(r"using ::(?:cuda::std::|__cudalink::)?(\w+);", text), *" ".join(lists).split()}


def install(release, parent):
    site = f"{parent}/{release}"
    parts = "nvrtc,cccl,cudart," + ("nvcc" if release < "13" else "crt")
    subprocess.run(["uv", "pip", "install", "-q", "--target", site, f"cuda-toolkit[{parts}]=={release}.*"], check=True)
    return site


def include_lines(header):
    twins = (header, *EARLIER_TWINS.get(header, ()))
    lines = []
    for twin in twins:
        lines += [f"#{'elif' if lines else 'if'} __has_include(<cuda/std/{twin}>)", f"#include <cuda/std/{twin}>"]
    error = f'#error "<{header}> forwards to <cuda/std/{header}>, which was not found."'
    return [*lines, "#else", error, "#endif"]


def compile_log(site, source, dialect):
    for path in sorted(glob.glob(f"{site}/nvidia/*/lib/libnvrtc-builtins.so.*")):
        ctypes.CDLL(path)
    nvrtc = ctypes.CDLL(glob.glob(f"{site}/nvidia/*/lib/libnvrtc.so.*")[0])
    folders = glob.glob(f"{site}/nvidia/*/include") + glob.glob(f"{site}/nvidia/*/include/cccl")
    flags = ["-arch=compute_80", f"-std=c++{dialect}", "-w", "-Xcudafe=--error_limit=9999"]
    flags += [f"-I{folder}" for folder in folders]
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"probe", 0, None, None)
    nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*map(str.encode, flags)))
    size = ctypes.c_size_t()
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return log.value.decode()


def names_found(probe):
    """None if libcu++ cannot compile the header in this dialect, so that no list matters there."""
    source = "\n".join([*include_lines(probe.header), trial(probe.names, "::cuda::std")])
    errors = re.findall(r"(?m)^(\S+)\((\d+)\): (?:catastrophic )?error", compile_log(probe.site, source, probe.dialect))
    if any(file != "names" for file, _ in errors):
        return None
    return set(probe.names) - {probe.names[int(line) - 1] for _, line in errors}


def version_of(site):
    """An error inside a template names its arguments, which is a way to have NVRTC print a number."""
    source = """#include <cuda/std/cstddef>
    template <int N> struct Is { static_assert(N < 0, ""); };
    static_assert(sizeof(Is<_LIBCUDACXX_CUDA_API_VERSION / 1000>), "");"""
    return 1000 * int(re.search(r"N=(\d+)", compile_log(site, source, 17))[1])


def survey(site, wanted):
    """The version of one release's libcu++, and what it has for each header and dialect."""
    with concurrent.futures.ProcessPoolExecutor() as pool:
        places = list(itertools.product(HEADERS, DIALECTS))
        probes = [Probe(site, dialect, header, wanted[header]) for header, dialect in places]
        return pool.submit(version_of, site).result(), dict(zip(places, pool.map(names_found, probes), strict=True))


def condition_of(name, header, surveys):
    """The widest condition under which no probe lacks the name. Releases count for more than dialects below C++17."""

    def holds(condition):
        found = [
            names[header, dialect]
            for version, names in surveys.items()
            for dialect in DIALECTS
            if version >= condition.version and dialect >= condition.dialect
        ]
        usable = [names for names in found if names is not None]
        return usable and all(name in names for names in usable)

    conditions = [Condition(version, dialect) for version in sorted(surveys) for dialect in (11, 14, 17)]
    conditions += [Condition(version, 20) for version in sorted(surveys)]
    return next(filter(holds, conditions), None)


def text_of(header, conditions, oldest):
    lines = ["// Written by tools/forward_headers.py.", "#pragma once", '#include "cstddef"']
    has_light_twin = (FOLDER / "cudalink/light" / f"{header}.h").exists()
    if has_light_twin:
        lines += ["#ifdef __CUDALINK_LIGHT", f'#include "cudalink/light/{header}.h"', "#else"]
    if header not in STANDALONE:
        lines.append('#include "type_traits"' if header == "utility" else '#include "utility"')
    lines += [*include_lines(header), "", "namespace std {"]
    for condition in sorted(set(conditions.values())):
        tests = []
        if condition.version > oldest:
            tests.append(f"_LIBCUDACXX_CUDA_API_VERSION >= {condition.version}")
        if condition.dialect > min(DIALECTS):
            tests.append(f"__cplusplus >= {DIALECTS[condition.dialect]}L")
        group = [declaration(name, "::cuda::std") for name in sorted(conditions) if conditions[name] == condition]
        lines += [f"#if {' && '.join(tests)}", *group, "#endif"] if tests else group
    lines.append("}")
    if (FOLDER / "cudalink" / f"{header}.h").exists():
        lines.append(f'#include "cudalink/{header}.h"')
    if has_light_twin:
        lines.append("#endif")
    return "\n".join(lines) + "\n"


def write(surveys, wanted):
    skipped = TAKEN | names_written_by_hand()
    written = {}
    for header in HEADERS:
        conditions = {name: condition_of(name, header, surveys) for name in set(wanted[header]) - skipped}
        written[header] = {name: condition for name, condition in conditions.items() if condition}
        included = set() if header in STANDALONE else {*written["type_traits"], *written["utility"]}
        if header == "utility":
            included = set(written["type_traits"])
        own = {name: written[header][name] for name in written[header].keys() - (included - OVERLOADED)}
        (FOLDER / header).write_text(text_of(header, own, min(surveys)))


def main(parent):
    wanted = {header: tuple(sorted(names_of_host(header))) for header in HEADERS}
    write(dict(survey(install(release, parent), wanted) for release in RELEASES), wanted)


if __name__ == "__main__":
    main(sys.argv[1])
