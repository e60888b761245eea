"""From a failure of NVRTC or libNVVM to an error that gives the cause and the remedy."""

from __future__ import annotations

import re

from cudalink.arch import Release, dotted, parse_arch
from cudalink.backends import nvrtc, nvvm
from cudalink.backends.job import Job, NativeFailure
from cudalink.checks import diagnostics, remedies
from cudalink.errors import CompileError, NVRTCError, also
from cudalink.includes.observe import search_dirs
from cudalink.options import program, values
from cudalink.toolchain import libraries, wheels

_MISSING_HEADER = re.compile(r'(?:cannot|could not) open source file "([^"\n]+)"')
_UNKNOWN_OPTION = re.compile(r"unrecognized option (\S+) found|error ?: (\S+) is an unsupported option")
_TOOLKIT_HEADER = re.compile(r"cuda[_/.]|cub/|thrust/|crt/|nv/|cooperative_groups|mma\.h|cuComplex|vector_types")
_HOST_TWINS = frozenset((
    "algorithm", "array", "atomic", "barrier", "bit", "bitset", "cassert", "cfloat", "chrono", "climits", "cmath",
    "complex", "concepts", "cstddef", "cstdint", "cstdlib", "cstring", "ctime", "expected", "functional",
    "initializer_list", "iterator", "latch", "limits", "mdspan", "memory", "numbers", "numeric", "optional", "ranges",
    "ratio", "semaphore", "span", "string_view", "tuple", "type_traits", "utility", "variant", "version",
))  # fmt: skip
_HOST_ONLY = frozenset(
    ("cstdio", "fstream", "iostream", "list", "map", "mutex", "set", "sstream", "string", "unordered_map", "vector")
)


def explain(failure: NativeFailure, job: Job, name: str) -> CompileError:
    is_nvrtc = job.backend == "NVRTC"
    library, backend = ("nvrtc", nvrtc) if is_nvrtc else ("nvvm", nvvm)
    release: Release | None = backend.version()
    in_use = (
        f"{wheels.title(library)} {dotted(release) if release else '(version unknown)'} ({libraries.load(library)})"
    )
    unknown = _UNKNOWN_OPTION.search(failure.log)
    flag = (unknown[1] or unknown[2]) if unknown else ""
    advice = ""
    if "--gpu-architecture" in failure.log or "--nv_arch" in failure.log or flag.startswith("-arch="):
        arch = parse_arch(next(f for f in job.flags if f.startswith("-arch=")).removeprefix("-arch="))
        advice = remedies.arch_refused(library, in_use, release, arch, backend.supported_archs())
    elif flag:
        field = values.field_of(flag if is_nvrtc else f"-{flag}", program.RULES)
        advice = remedies.option_refused(library, in_use, release, field, flag)
    elif missing := _MISSING_HEADER.search(failure.log):
        advice = _missing_header(missing[1], job, (release or (13, 0))[0])
    elif "VERSION_MISMATCH" in failure.name:
        advice = "The IR's !nvvmir.version does not suit this libNVVM. Emit version 2.0, or use a matching toolkit."
    lines = [f"Compiling '{name}' failed with {failure.name}.", advice, failure.log.rstrip()]
    if in_use not in advice:
        lines.append(f"The compiler is {in_use}.")
    error = (NVRTCError if is_nvrtc else CompileError)("\n".join(filter(None, lines)), failure.log)
    error.diagnostics = diagnostics.parse(failure.log, name)
    vars(error)["status"] = failure.status
    return error if is_nvrtc else also(error, "cuda.bindings.nvvm:nvvmError")


def _missing_header(header: str, job: Job, major: int) -> str:
    twin = f"c{header.removesuffix('.h')}" if header.endswith(".h") else header
    if twin in _HOST_TWINS:
        return f"<{header}> is a host header, which NVRTC does not have. Include <cuda/std/{twin}> instead."
    if twin in _HOST_ONLY:
        builtin = (
            " printf needs no header." if twin == "cstdio" else " See <cuda/std/...> for what device code can use."
        )
        return f"<{header}> is a host header, which NVRTC does not have. Remove the include.{builtin}"
    searched = f"Searched: {', '.join(search_dirs(job.flags)) or 'no include path'}."
    if _TOOLKIT_HEADER.match(header):
        return f'<{header}> was not found. Install the CUDA headers with: pip install "cudalink[cu{major}]". {searched}'
    return f"'{header}' was not found. Add its folder to include_path, or pass its text in headers=. {searched}"
