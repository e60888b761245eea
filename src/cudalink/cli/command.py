"""What compile or link was asked to do, and which files that writes."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cudalink import formats
from cudalink.build.caches import bundle_paths_of_environment
from cudalink.cli.output import STANDARD_OUTPUT, Misuse, is_standard_output, require_file

_KINDS = ("cubin", "ptx", "ltoir", "fatbin")


class Command(NamedTuple):
    """The table of flags says which flag sets each field. `options` are fields of ProgramOptions and LinkerOptions."""

    name: str
    options: Mapping[str, Any]
    shows: str | None = None
    files: Sequence[str] = ()
    options_files: Sequence[str] = ()
    all_cpp: bool = False
    output: str | None = None
    output_folder: str = ""
    kinds: Sequence[str] = ()
    fatbin_flags: Sequence[str] = ()
    flags_for_ptx: Sequence[str] = ()
    archs: Sequence[str] = ()
    codes: Sequence[str] = ()
    gencodes: Sequence[str] = ()
    rdc: bool = False
    lto: bool = False
    jump_table_density: int | None = None
    include_path: Sequence[str] = ()
    system_include: Sequence[str] = ()
    expressions: Sequence[str] = ()
    lowered_names: str | None = None
    saved_source: str | None = None
    dependencies: str | None = None
    depfile: str | None = None
    dependency_targets: Sequence[str] = ()
    phony_headers: bool = False
    jobs: int = 0
    cache_dir: str | None = None

    def options_among(self, fields: Iterable[str]) -> dict[str, Any]:
        return {field: self.options[field] for field in fields if field in self.options}


class Outputs(NamedTuple):
    """The `kind` of code to build, its `path`, and the path of the dependency file if there is to be one.

    `at_risk` are the outputs of any kind that exist already, and that could be one of the user's sources or headers.
    """

    kind: str
    path: str
    depfile: str | None
    at_risk: list[str]


def outputs_of(command: Command) -> Outputs:
    """Fill in the paths that were left out, and check that they all can be written."""
    if not command.files:
        raise Misuse(f"Name a FILE to {command.name}. See: cudalink {command.name} --help")
    path = _path(command)
    kind = _kind(command, path)
    for file in command.files:
        require_file(file)
    if is_standard_output(path) and command.expressions and not command.lowered_names:
        raise Misuse("With -o -, the lowered names need a file of their own: pass --lowered-names FILE.")
    depfile = command.depfile
    if command.dependencies and not depfile:
        if is_standard_output(path):
            raise Misuse("With -o -, the dependency file needs a name of its own: pass -MF FILE.")
        depfile = f"{os.path.splitext(path)[0]}.d"
    written = [path, *filter(None, [command.lowered_names, command.saved_source, depfile])]
    _check_writable(written)
    existing = [
        output for output in (*written, *reports_of(command)) if output != STANDARD_OUTPUT and os.path.isfile(output)
    ]
    refuse_to_overwrite(existing, [*command.files, *command.options_files, *bundle_paths_of_environment()])
    # A binary cannot be included, so the usual rebuild does not pay for a list of headers.
    at_risk = [output for output in existing if not _is_binary(output)]
    return Outputs(kind, path, depfile, at_risk)


def reports_of(command: Command) -> list[str]:
    """Return the files that NVRTC is asked to write its timings to."""
    return list(command.options_among(["time", "fdevice_time_trace"]).values())


def _is_binary(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return formats.sniff_binary(file.read(64)) is not None
    return False


def refuse_to_overwrite(outputs: Sequence[str], inputs: Iterable[str]) -> None:
    """Raise if one of these existing outputs is one of the inputs, under any name."""
    for path in filter(os.path.exists, inputs if outputs else ()):
        for output in outputs:
            if os.path.samefile(path, output):
                raise Misuse(f"The output '{output}' is also an input: the build reads it. Name another file.")


def _path(command: Command) -> str:
    if command.output:
        return command.output
    if command.output is not None or not command.kinds:
        raise Misuse("Name the output with -o, or its kind with -cubin, -ptx, -ltoir or -fatbin.")
    stem = os.path.splitext(os.path.basename(command.files[0]))[0]
    return os.path.join(command.output_folder, f"{stem}.{command.kinds[0]}")


def _kind(command: Command, path: str) -> str:
    suffix = os.path.splitext(path)[1][1:].lower()
    kinds = {*command.kinds, suffix}.intersection(_KINDS)
    if not kinds:
        raise Misuse(
            f"The output '{path}' must end in .cubin, .ptx, .ltoir or .fatbin, which says what to build. "
            "For any other name, pass -cubin, -ptx, -ltoir or -fatbin. cudalink makes no host objects or programs."
        )
    if len(kinds) > 1:
        raise Misuse(f"The output cannot be both {' and '.join(sorted(kinds))}.")
    return kinds.pop()


def _check_writable(outputs: list[str]) -> None:
    if outputs.count(STANDARD_OUTPUT) > 1:
        raise Misuse("Only one output can be -, which is standard output.")
    for output in outputs:
        if output == STANDARD_OUTPUT:
            continue
        if os.path.isdir(output) or not os.path.isdir(os.path.dirname(output) or "."):
            raise Misuse(f"The output '{output}' must be a file in a folder that exists.")
    # A device such as /dev/null can take several outputs.
    files = [output for output in outputs if os.path.isfile(output) or not os.path.exists(output)]
    for path, count in Counter(map(os.path.realpath, files)).items():
        if count > 1:
            raise Misuse(f"Two outputs would be written to '{path}'. Give each a file of its own.")
