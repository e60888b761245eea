"""Dependency files, and the special treatment of *system headers*, which are the headers that -isystem finds.

NVRTC has no -isystem, so those folders are passed as plain include folders. This file adds the flag's two other
effects: a system header gives no warnings, and -MMD leaves it out of the dependency file.

In nvcc, a header is a system header because of how it was found, and not because of where it lies. A cached result does
not record how a header was found. So `follow_includes` reads the includes of the user's own files, and a header that
those reach without -isystem is not a system header.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cudalink import files
from cudalink.backends import diagnostics
from cudalink.backends.base import Result
from cudalink.cli.outputs import Outputs
from cudalink.cpp import lexer
from cudalink.cpp.manifest import HEADERS_NOT_LISTED
from cudalink.errors import InputError
from cudalink.flags.command import Command
from cudalink.formats.text import to_utf8
from cudalink.nvcc import STANDARD_FOLDER, UNLIKE_NVCC
from cudalink.toolchain import libraries, toolkit, wheels


class ReachedFiles(NamedTuple):
    """The sources, and the files that they may include.

    Attributes:
        paths: The absolute paths of the files.
        is_complete: False if more files may be included, for example because an include names a macro.
    """

    paths: set[str]
    is_complete: bool


def non_system_files(command: Command, sources: Iterable[str]) -> ReachedFiles:
    """Find the files that the sources reach without -isystem. With no -isystem, nothing needs to be read."""
    if not command.system_include:
        return ReachedFiles(set(), is_complete=False)
    return follow_includes(command, sources, command.include_path)


def follow_includes(command: Command, sources: Iterable[str], folders: Sequence[str]) -> ReachedFiles:
    """Find the files that the sources may include from these folders, whatever their #if directives say."""
    pending = list(sources)
    folders_of_sources = [os.path.dirname(path) for path in pending]
    for name in command.options["pre_include"]:
        pending += _candidates(name, ["", *folders_of_sources, *folders])
    paths = set()
    is_complete = True
    while pending:
        path = pending.pop()
        if os.path.abspath(path) in paths:
            continue
        paths.add(os.path.abspath(path))
        for operand in _include_operands(path):
            if operand.startswith("<"):
                pending += _candidates(operand[1:-1], folders)
            elif operand.startswith('"'):
                pending += _candidates(operand[1:-1], [os.path.dirname(path), *folders_of_sources, *folders])
            else:
                is_complete = False
    return ReachedFiles(paths, is_complete)


def _include_operands(path: str) -> Iterator[str]:
    """Yield what follows each #include of a file: <name>, "name" or a macro."""
    for directive in lexer.directives(to_utf8(files.read_or_empty(path), "replace")):
        if directive.name in (b"include", b"include_next"):
            yield os.fsdecode(directive.operand)


def _candidates(name: str, folders: Sequence[str]) -> Iterable[str]:
    """Return every file of this name in these folders."""
    return filter(os.path.isfile, (os.path.join(folder, name) for folder in folders))


def _is_below(path: str, folders: Iterable[str]) -> bool:
    return any(os.path.abspath(path).startswith(os.path.join(os.path.abspath(folder), "")) for folder in folders)


def _is_system_header(path: str, command: Command, non_system: ReachedFiles) -> bool:
    return _is_below(path, command.system_include) and os.path.abspath(path) not in non_system.paths


def without_system_warnings(log: str, command: Command, non_system: ReachedFiles) -> str:
    """Remove the warnings of system headers from a log, with the indented lines, notes and remark that follow each.

    A warning that NVRTC compiles a line differently from nvcc is kept, because that difference can change the code.
    """
    kept = []
    is_dropped = False
    for line in log.splitlines(keepends=True):
        found = next(iter(diagnostics.parse_log(line)), None)
        if found and found.severity != "note":
            is_quiet = found.file is not None and _is_system_header(found.file, command, non_system)
            is_dropped = is_quiet and UNLIKE_NVCC not in line
        elif not found and not line[0].isspace() and not line.startswith("Remark:"):
            is_dropped = False
        if not is_dropped:
            kept.append(line)
    return "".join(kept)


def dependency_file(command: Command, outputs: Outputs, results: Iterable[Result], non_system: ReachedFiles) -> bytes:
    """Return the dependency file for these compiles, in the syntax of make, which ninja reads too."""
    manifests = [result.manifest for result in results if result.manifest is not None]
    if any(manifest.why_uncacheable == HEADERS_NOT_LISTED.why_uncacheable for manifest in manifests):
        raise InputError(
            f"No dependency file can be written: {HEADERS_NOT_LISTED.why_uncacheable}. -Xcudafe can cause that."
        )
    included = sorted({path for manifest in manifests for path in manifest.files})
    if command.dependencies == "own" and included:
        toolkit_folders = _toolkit_folders(command)
        included = [path for path in included if not _is_below(path, toolkit_folders)]
        # When in doubt, the system headers stay: an extra header costs a rebuild, but a missing one gives stale code.
        if non_system.is_complete:
            included = [path for path in included if not _is_system_header(path, command, non_system)]
    # As in other compilers, a target from -MT is not escaped.
    targets = " ".join(command.dependency_targets or [_escape_for_make(outputs.path)])
    needs = dict.fromkeys(map(_escape_for_make, [*command.files, *included]))
    rules = [f"{targets}: " + " \\\n  ".join(needs)]
    if command.phony_headers:
        rules += [f"{_escape_for_make(path)}:" for path in included]
    return os.fsencode("\n\n".join(rules) + "\n")


def _toolkit_folders(command: Command) -> list[str]:
    """Return the folders of NVIDIA's and cudalink's headers, except those that the user named with -I."""
    folders = [STANDARD_FOLDER]
    if nvrtc := libraries.locate("nvrtc"):
        folders += [*toolkit.toolkit_dirs(), *wheels.header_folders(libraries.major_of(nvrtc)).values()]
    return [folder for folder in folders if folder not in command.include_path]


def _escape_for_make(path: str) -> str:
    """Return the path as it has to be written in a rule of make."""
    if "\n" in path:
        raise InputError(f"The path {path!r} has a line break, which a dependency file cannot hold.")
    if os.name == "nt":
        return re.sub(r"[ #]", r"\\\g<0>", path.replace("\\", "/")).replace("$", "$$")
    return re.sub(r"(\\*)([ \t#:])", r"\1\1\\\2", path).replace("$", "$$")
