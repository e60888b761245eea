"""The files that ``compile`` and ``link`` write: their paths, the checks of those paths, and the writing itself.

A slip such as ``-o kernel.cuh`` must not destroy the user's work. `outputs_of` refuses an output that is one of the
named inputs. The headers are known only after the compile, so build.py compares them with `Outputs.at_risk` before it
writes.
"""

import contextlib
import os
import stat
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import IO, NamedTuple

from cudalink import formats
from cudalink.files import replacing
from cudalink.flags.command import Command, UsageError, require_file
from cudalink.object_code import ObjectCode, content
from cudalink.pipeline.caches import bundle_paths_of_environment

STANDARD_OUTPUT = "-"
_KINDS = ("cubin", "ptx", "ltoir", "fatbin")


class Outputs(NamedTuple):
    """What a command writes.

    Attributes:
        kind: The kind of code to build: "cubin", "ptx", "ltoir" or "fatbin".
        path: Where that code goes.
        depfile: The path of the dependency file, or None if no such file was asked for.
        at_risk: The outputs, of any kind, that exist already and could be one of the user's headers.
    """

    kind: str
    path: str
    depfile: str | None
    at_risk: list[str]


def outputs_of(command: Command) -> Outputs:
    """Fill in the paths that were left out, and check that they all can be written."""
    if not command.files:
        raise UsageError(f"Name a FILE to {command.name}. See: cudalink {command.name} --help")
    path = _output_path(command)
    kind = _output_kind(command, path)
    for file in command.files:
        require_file(file)
    if is_standard_output(path) and command.expressions and not command.lowered_names:
        raise UsageError("With -o -, the lowered names need a file of their own: pass --lowered-names FILE.")
    depfile = command.depfile
    if command.dependencies and not depfile:
        if is_standard_output(path):
            raise UsageError("With -o -, the dependency file needs a name of its own: pass -MF FILE.")
        depfile = f"{os.path.splitext(path)[0]}.d"
    written = [path, *filter(None, [command.lowered_names, command.saved_source, depfile])]
    _check_writable(written)
    existing = [
        output
        for output in (*written, *timing_reports_of(command))
        if output != STANDARD_OUTPUT and os.path.isfile(output)
    ]
    refuse_to_overwrite(existing, [*command.files, *command.options_files, *bundle_paths_of_environment()])
    # A binary cannot be included, so the usual rebuild does not pay for a list of headers.
    at_risk = [output for output in existing if not _is_binary(output)]
    return Outputs(kind, path, depfile, at_risk)


def timing_reports_of(command: Command) -> list[str]:
    """Return the files that NVRTC is asked to write its timings to."""
    return list(command.options_among(["time", "fdevice_time_trace"]).values())


def _is_binary(path: str) -> bool:
    """Return whether the file starts like compiled device code."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return formats.sniff_binary(file.read(64)) is not None
    return False


def refuse_to_overwrite(outputs: Sequence[str], inputs: Iterable[str]) -> None:
    """Raise if one of these existing outputs is one of the inputs, under any name."""
    for path in filter(os.path.exists, inputs if outputs else ()):
        for output in outputs:
            if os.path.samefile(path, output):
                raise UsageError(f"The output '{output}' is also an input: the build reads it. Name another file.")


def _output_path(command: Command) -> str:
    """Return the value of -o, or else a path that is made from the name of the first input."""
    if command.output:
        return command.output
    if command.output is not None or not command.kinds:
        raise UsageError("Name the output with -o, or its kind with -cubin, -ptx, -ltoir or -fatbin.")
    stem = os.path.splitext(os.path.basename(command.files[0]))[0]
    return os.path.join(command.output_folder, f"{stem}.{command.kinds[0]}")


def _output_kind(command: Command, path: str) -> str:
    """Return the kind of code to build, which the output's suffix or a flag such as -cubin gives."""
    suffix = os.path.splitext(path)[1][1:].lower()
    kinds = {*command.kinds, suffix}.intersection(_KINDS)
    if not kinds:
        raise UsageError(
            f"The output '{path}' must end in .cubin, .ptx, .ltoir or .fatbin, which says what to build. "
            "For any other name, pass -cubin, -ptx, -ltoir or -fatbin. cudalink makes no host objects or programs."
        )
    if len(kinds) > 1:
        raise UsageError(f"The output cannot be both {' and '.join(sorted(kinds))}.")
    return kinds.pop()


def _check_writable(outputs: list[str]) -> None:
    """Raise unless each output is in a folder that exists, and differs from the other outputs."""
    if outputs.count(STANDARD_OUTPUT) > 1:
        raise UsageError("Only one output can be -, which is standard output.")
    for output in outputs:
        if output == STANDARD_OUTPUT:
            continue
        if os.path.isdir(output) or not os.path.isdir(os.path.dirname(output) or "."):
            raise UsageError(f"The output '{output}' must be a file in a folder that exists.")
    # A device such as /dev/null can take several outputs.
    files = [output for output in outputs if os.path.isfile(output) or not os.path.exists(output)]
    for path, count in Counter(map(os.path.realpath, files)).items():
        if count > 1:
            raise UsageError(f"Two outputs would be written to '{path}'. Give each a file of its own.")


def write_code(path: str, code: ObjectCode) -> None:
    """Write the result of a build. A file of PTX is plain text, so it does not get the NUL that ends PTX in memory."""
    data = content(code)
    write_output(path, data.rstrip(b"\0") if code.code_type == "ptx" else data)


def write_output(path: str, data: bytes) -> None:
    """Write an output. A regular file is replaced atomically, through any symbolic link; a pipe or a device is not."""
    try:
        with _open_output(path) as file:
            file.write(data)
            file.flush()
    except OSError as error:
        raise OSError(f"'{path}' cannot be written: {error.strerror}.") from None


def _open_output(path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if is_standard_output(path):
        return contextlib.nullcontext(sys.stdout.buffer)
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(path).st_mode):
            return open(path, "wb")
    return replacing(os.path.realpath(path))


def is_standard_output(path: str) -> bool:
    """Return whether the path is "-", or a link to standard output such as /dev/stdout.

    Such a link can lead to a regular file that the shell has open, and that file must not be replaced.
    """
    with contextlib.suppress(OSError):
        return path == STANDARD_OUTPUT or (os.path.islink(path) and os.path.samestat(os.stat(path), os.fstat(1)))
    return False
