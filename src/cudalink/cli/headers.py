"""The headers of a build."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cudalink import files
from cudalink.backends import diagnostics
from cudalink.backends.base import Result
from cudalink.cli.command import Command
from cudalink.cli.outputs import Outputs
from cudalink.cpp import lexer
from cudalink.cpp.manifest import HEADERS_NOT_LISTED
from cudalink.errors import InputError
from cudalink.formats.text import to_utf8
from cudalink.nvcc import STANDARD_FOLDER, UNLIKE_NVCC
from cudalink.toolchain import libraries, toolkit, wheels

# What -isystem means besides a search, since NVRTC has no such flag: headers that -MMD omits, and that never warn.
#
# For nvcc that depends on how a header was found, not on where it lies. A cached result does not record that, so the
# includes of the user's own files are followed here.


class OwnFiles(NamedTuple):
    """The absolute paths that the sources reach without -isystem. An include through a macro may reach more."""

    paths: set[str]
    is_complete: bool


def own_files(command: Command, sources: Iterable[str]) -> OwnFiles:
    if not command.system_include:
        return OwnFiles(set(), is_complete=False)
    return follow_includes(command, sources, command.include_path)


def follow_includes(command: Command, sources: Iterable[str], folders: Sequence[str]) -> OwnFiles:
    """Find the files that the sources may include from these folders, whatever their #if directives say."""
    pending = list(sources)
    folders_of_sources = [os.path.dirname(path) for path in pending]
    for name in command.options["pre_include"]:
        pending += _found(name, ["", *folders_of_sources, *folders])
    paths = set()
    is_complete = True
    while pending:
        path = pending.pop()
        if os.path.abspath(path) in paths:
            continue
        paths.add(os.path.abspath(path))
        for operand in _includes(path):
            if operand.startswith("<"):
                pending += _found(operand[1:-1], folders)
            elif operand.startswith('"'):
                pending += _found(operand[1:-1], [os.path.dirname(path), *folders_of_sources, *folders])
            else:
                is_complete = False
    return OwnFiles(paths, is_complete)


def _includes(path: str) -> Iterator[str]:
    for directive in lexer.directives(to_utf8(files.read_or_empty(path), "replace")):
        if directive.name in (b"include", b"include_next"):
            yield os.fsdecode(directive.operand)


def _found(name: str, folders: Sequence[str]) -> Iterable[str]:
    return filter(os.path.isfile, (os.path.join(folder, name) for folder in folders))


def is_below(path: str, folders: Iterable[str]) -> bool:
    return any(os.path.abspath(path).startswith(os.path.join(os.path.abspath(folder), "")) for folder in folders)


def is_system(path: str, command: Command, own: OwnFiles) -> bool:
    return is_below(path, command.system_include) and os.path.abspath(path) not in own.paths


def without_their_warnings(log: str, command: Command, own: OwnFiles) -> str:
    """A warning goes with the indented lines, the notes and the remark that follow it.

    What is unlike nvcc stays, because it can change the code.
    """
    kept = []
    is_dropped = False
    for line in log.splitlines(keepends=True):
        found = next(iter(diagnostics.parse_log(line, None)), None)
        if found and found.severity != "note":
            is_quiet = found.file is not None and is_system(found.file, command, own)
            is_dropped = is_quiet and UNLIKE_NVCC not in line
        elif not found and not line[0].isspace() and not line.startswith("Remark:"):
            is_dropped = False
        if not is_dropped:
            kept.append(line)
    return "".join(kept)


# Dependency files, in the syntax of make, which ninja reads too.


def text_of(command: Command, outputs: Outputs, results: Iterable[Result], own: OwnFiles) -> bytes:
    manifests = [result.manifest for result in results if result.manifest is not None]
    if any(manifest.why_uncacheable == HEADERS_NOT_LISTED.why_uncacheable for manifest in manifests):
        raise InputError(
            f"No dependency file can be written: {HEADERS_NOT_LISTED.why_uncacheable}. -Xcudafe can cause that."
        )
    included = sorted({path for manifest in manifests for path in manifest.files})
    if command.dependencies == "own" and included:
        toolkit = _toolkit_folders(command)
        included = [path for path in included if not is_below(path, toolkit)]
        # One header too many costs a rebuild, and one too few gives stale code.
        if own.is_complete:
            included = [path for path in included if not is_system(path, command, own)]
    # As for other compilers, a target that is given is written as it is.
    targets = " ".join(command.dependency_targets or [_escaped(outputs.path)])
    needs = dict.fromkeys(map(_escaped, [*command.files, *included]))
    rules = [f"{targets}: " + " \\\n  ".join(needs)]
    if command.phony_headers:
        rules += [f"{_escaped(path)}:" for path in included]
    return os.fsencode("\n\n".join(rules) + "\n")


def _toolkit_folders(command: Command) -> list[str]:
    folders = [STANDARD_FOLDER]
    if nvrtc := libraries.locate("nvrtc"):
        folders += [*toolkit.toolkit_dirs(), *wheels.header_folders(libraries.major_of(nvrtc)).values()]
    return [folder for folder in folders if folder not in command.include_path]


def _escaped(path: str) -> str:
    if "\n" in path:
        raise InputError(f"The path {path!r} has a line break, which a dependency file cannot hold.")
    if os.name == "nt":
        return re.sub(r"[ #]", r"\\\g<0>", path.replace("\\", "/")).replace("$", "$$")
    return re.sub(r"(\\*)([ \t#:])", r"\1\1\\\2", path).replace("$", "$$")
