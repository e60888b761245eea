"""Dependency files, in the syntax of make, which ninja reads too."""

import os
import re
from collections.abc import Iterable

from cudalink.backends.base import Result
from cudalink.cli.command import Command, Outputs
from cudalink.cli.system_headers import OwnFiles, is_below, is_system
from cudalink.errors import InputError
from cudalink.includes.manifest import NO_LIST
from cudalink.nvcc import STANDARD_FOLDER
from cudalink.toolchain import header_wheels, headers, libraries


def text_of(command: Command, outputs: Outputs, results: Iterable[Result], own: OwnFiles) -> bytes:
    manifests = [result.manifest for result in results if result.manifest is not None]
    if any(manifest.why_uncacheable == NO_LIST.why_uncacheable for manifest in manifests):
        raise InputError(f"No dependency file can be written: {NO_LIST.why_uncacheable}. -Xcudafe can cause that.")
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
        folders += [*headers.toolkit_dirs(), *header_wheels.folders(libraries.major_of(nvrtc)).values()]
    return [folder for folder in folders if folder not in command.include_path]


def _escaped(path: str) -> str:
    if "\n" in path:
        raise InputError(f"The path {path!r} has a line break, which a dependency file cannot hold.")
    if os.name == "nt":
        return re.sub(r"[ #]", r"\\\g<0>", path.replace("\\", "/")).replace("$", "$$")
    return re.sub(r"(\\*)([ \t#:])", r"\1\1\\\2", path).replace("$", "$$")
