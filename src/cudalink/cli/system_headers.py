"""What -isystem means besides a search, since NVRTC has no such flag: headers that -MMD omits, and that never warn.

For nvcc that depends on how a header was found, not on where it lies. A cached result does not record that, so the
includes of the user's own files are followed here.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cudalink.backends.explain import diagnostics
from cudalink.cli.command import Command
from cudalink.formats import cpp, files, text
from cudalink.nvcc import UNLIKE_NVCC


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
    for directive in cpp.directives(text.to_utf8(files.read_or_empty(path), "replace")):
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
        found = next(iter(diagnostics.parse(line, None)), None)
        if found and found.severity != "note":
            is_quiet = found.file is not None and is_system(found.file, command, own)
            is_dropped = is_quiet and UNLIKE_NVCC not in line
        elif not found and not line[0].isspace() and not line.startswith("Remark:"):
            is_dropped = False
        if not is_dropped:
            kept.append(line)
    return "".join(kept)
