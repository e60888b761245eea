"""Dependency files, in the syntax of make, which ninja reads too."""

import argparse
import os
import re
from collections.abc import Iterable

from cudalink.backends.base import Result
from cudalink.cli.output import write_whole
from cudalink.errors import InputError
from cudalink.includes.manifest import NO_LIST
from cudalink.sources import STANDARD_FOLDER
from cudalink.toolchain import header_wheels, headers, libraries


def write(arguments: argparse.Namespace, results: Iterable[Result]) -> None:
    manifests = [result.manifest for result in results if result.manifest is not None]
    if any(manifest.why_uncacheable == NO_LIST.why_uncacheable for manifest in manifests):
        raise InputError(f"No dependency file can be written: {NO_LIST.why_uncacheable}. -Xcudafe can cause that.")
    included = sorted({path for manifest in manifests for path in manifest.files})
    if arguments.dependencies == "users" and included:
        system = tuple(os.path.join(folder, "") for folder in _system_folders(arguments))
        included = [path for path in included if not path.startswith(system)]
    # As for other compilers, a target that is given is written as it is.
    targets = " ".join(arguments.dependency_targets or [_escaped(arguments.output)])
    needs = dict.fromkeys(map(_escaped, [*arguments.files, *included]))
    rules = [f"{targets}: " + " \\\n  ".join(needs)]
    if arguments.phony_headers:
        rules += [f"{_escaped(path)}:" for path in included]
    write_whole(arguments.depfile, os.fsencode("\n\n".join(rules) + "\n"))


def _system_folders(arguments: argparse.Namespace) -> list[str]:
    folders = [*(arguments.system_include or ()), STANDARD_FOLDER]
    if nvrtc := libraries.locate("nvrtc"):
        folders += [*headers.toolkit_dirs(), *header_wheels.folders(libraries.major_of(nvrtc)).values()]
    return [folder for folder in folders if folder not in (arguments.include_path or ())]


def _escaped(path: str) -> str:
    if "\n" in path:
        raise InputError(f"The path {path!r} has a line break, which a dependency file cannot hold.")
    if os.name == "nt":
        return re.sub(r"[ #]", r"\\\g<0>", path.replace("\\", "/")).replace("$", "$$")
    return re.sub(r"(\\*)([ \t#:])", r"\1\1\\\2", path).replace("$", "$$")
