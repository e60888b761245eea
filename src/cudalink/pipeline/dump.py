"""CUDALINK_DUMP_DIR: save each build in a folder of its own, from which ``cudalink replay`` can repeat it.

    build.json      the kind of build, its target, options and name expressions, and what is known of each input
    input-1.cu ...  the inputs as cudalink was given them. Headers that the compiler reads from disk are not copied.
    flags.txt       the native library's flags, one on each line
    log.txt         the library's log
    output.cubin    the result, if the build succeeded
    error.txt       the error's message, if the build failed

Only build.json and the inputs are read again, by cli/replay.py.
"""

import contextlib
import itertools
import json
import os
import pathlib
import re
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from cudalink import formats
from cudalink.arch import Arch
from cudalink.backends.base import Job
from cudalink.errors import CUDAError, warn
from cudalink.formats.source import Source
from cudalink.formats.text import encode
from cudalink.options.settings import Settings
from cudalink.plans import NOTHING_INSTALLED, Built, Request, Toolchain
from cudalink.plans.compile import CompileRequest, as_bytes
from cudalink.plans.fatbin import FatbinRequest
from cudalink.plans.link import LinkRequest
from cudalink.toolchain.process import working_directory

DESCRIPTION_FILE = "build.json"
VERSION = 1
_SUFFIXES = {"c++": "cu", "header": "h", "nvvm": "ll", "object": "o", "library": "a"}
_LONGEST_NAME = 40
# This keeps the folders of one process in the order of its builds.
_numbers = itertools.count(1)


def save(parent: str, request: Request, toolchain: Toolchain, outcome: Built | CUDAError) -> None:
    """Save a build and its result or its error in a new folder inside `parent`. Only warn if that fails."""
    job = outcome.plan.job if isinstance(outcome, Built) else _job_of(request, toolchain)
    description, sources = _describe(request, job)
    files = {entry["file"]: source.data for entry, source in zip(description["inputs"], sources, strict=True)}
    files[DESCRIPTION_FILE] = json.dumps(description, indent=2).encode()
    if isinstance(outcome, Built):
        flags: Sequence[str] = outcome.report().flags
        files["log.txt"] = encode(outcome.result.log + outcome.result.error_log)
        files[f"output.{outcome.plan.job.target}"] = outcome.result.code
    else:
        flags = outcome._flags or (job.arguments if job else ())
        files["log.txt"] = encode(outcome.log)
        files["error.txt"] = encode(f"{type(outcome).__name__}: {outcome}\n")
    files["flags.txt"] = encode("".join(f"{flag}\n" for flag in flags))

    name = re.sub(r"[^\w.]+", "_", os.path.basename(job.name if job else sources[0].name), flags=re.ASCII).strip("_")
    prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-{next(_numbers):04}-{name[:_LONGEST_NAME]}-"
    try:
        os.makedirs(parent, exist_ok=True)
        # Only this user can read the new folder, because sources can be private.
        folder = tempfile.mkdtemp("" if isinstance(outcome, Built) else "-failed", prefix, parent)
        for file, data in files.items():
            pathlib.Path(folder, file).write_bytes(data)
    except OSError as error:
        warn(f"A build cannot be saved in CUDALINK_DUMP_DIR='{parent}': {error.strerror}.")


def _job_of(request: Request, toolchain: Toolchain) -> Job | None:
    """Return the job of a build that failed, or None if the build failed before it had a job."""
    for planner in (toolchain, NOTHING_INSTALLED):
        with contextlib.suppress(CUDAError, ImportError):
            return request.plan(planner).job
    return None


def _describe(request: Request, job: Job | None) -> tuple[dict[str, Any], Sequence[Source]]:
    """Return the content of build.json, and the inputs that it lists."""
    description: dict[str, Any] = {"version": VERSION, "target": request.target, "directory": working_directory()}
    if isinstance(request, CompileRequest):
        sources = request.inputs.sources
        options = _options_of(request.inputs.settings, request.inputs.arch)
        if request.inputs.toolkit_dirs:
            options["include_path"] = [*options.get("include_path", ()), *request.inputs.toolkit_dirs]
        expressions = [as_bytes(expression).decode(errors="surrogateescape") for expression in request.expressions]
        description |= {"action": "compile", "name_expressions": expressions}
    elif isinstance(request, LinkRequest):
        sources = request.inputs.sources
        options = _options_of(request.inputs.settings, request.inputs.arch)
        description |= {"action": "link", "backend": request.override and request.override.backend}
    elif isinstance(request, FatbinRequest):
        sources = request.sources
        options = request.packing._asdict()
        description["action"] = "fatbin"
    else:
        # numba-cuda's NVVM IR comes with its own libdevice, and has its architecture among its flags.
        assert job is not None
        sources = tuple(source for source in job.sources if source.kind == "nvvm")
        options = _options_of(job.settings.without("arch", "link_time_optimization"), job.arch)
        options["use_libdevice"] = len(sources) < len(job.sources)
        description |= {"action": "compile", "name_expressions": []}
    inputs = [_describe_input(number, source) for number, source in enumerate(sources, 1)]
    return description | {"options": options, "inputs": inputs}, sources


def _describe_input(number: int, source: Source) -> dict[str, Any]:
    """Return an input's entry in build.json. Its origins are the options of its compile that a link has to repeat."""
    origins = [{"kind": kind, "arch": str(arch), "options": options} for kind, arch, options in source.origins]
    return {
        "file": f"input-{number}.{_suffix_of(source)}",
        "name": source.name,
        "kind": source.kind,
        "origins": origins,
    }


def _options_of(settings: Settings, arch: Arch) -> dict[str, Any]:
    """Return the arguments of the options class that give these settings, on a machine with any GPU."""
    options = {**settings.fields, "arch": str(arch)}
    # The modules are saved as inputs.
    options.pop("extra_sources", None)
    if "use_bundled_headers" in options:
        options["use_bundled_headers"] = True
    return options


def _suffix_of(source: Source) -> str:
    if formats.is_bitcode(source.data):
        return "bc"
    return _SUFFIXES.get(source.kind, source.kind)
