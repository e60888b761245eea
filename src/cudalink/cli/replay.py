"""The command ``replay``, which repeats a build from the folder in which pipeline/dump.py has saved it."""

import argparse
import contextlib
import json
import os
import pathlib
import sys
from typing import Any

from cudalink import files, object_code
from cudalink.cli.outputs import write_output
from cudalink.fatbin import make_fatbin
from cudalink.flags.command import UsageError
from cudalink.linker import Linker, LinkerOptions
from cudalink.object_code import ObjectCode
from cudalink.pipeline import dump
from cudalink.program import Program, ProgramOptions


def run(arguments: argparse.Namespace) -> None:
    """Build a folder's inputs again with no cache, print the log, and say whether the result is the same."""
    folder = pathlib.Path(arguments.folder).absolute()
    description = _read_description(folder / dump.DESCRIPTION_FILE)
    # Relative include paths start from the directory in which the build ran.
    directory = description["directory"] if os.path.isdir(description["directory"]) else os.curdir
    with contextlib.chdir(directory):
        code = _build(description, folder)
    if arguments.output:
        write_output(arguments.output, code.code.rstrip(b"\0") if code.code_type == "ptx" else code.code)

    saved = folder / f"output.{code.code_type}"
    if not saved.exists():
        print("The build succeeded, although the saved build had failed.")
    elif saved.read_bytes() == code.code:
        print(f"The build succeeded, and its result equals {saved.name}.")
    else:
        print(f"The build succeeded, and its result differs from {saved.name}.")


def _read_description(path: pathlib.Path) -> dict[str, Any]:
    """Read build.json, which the user may have edited."""
    if not path.is_file():
        raise UsageError(f"'{path.parent}' has no {path.name}. Name one of the folders inside CUDALINK_DUMP_DIR.")
    try:
        description: dict[str, Any] = json.loads(path.read_bytes())
        if description["version"] != dump.VERSION:
            raise UsageError(f"'{path}' was saved by another version of cudalink. Replay it with that version.")
        missing = {"action", "target", "directory", "options", "inputs"} - description.keys()
        missing.update(key for entry in description["inputs"] for key in ("file", "name", "kind") if key not in entry)
    except (ValueError, LookupError, TypeError) as fault:
        raise UsageError(f"'{path}' does not describe a build ({type(fault).__name__}: {fault}).") from None
    if missing or not description["inputs"]:
        raise UsageError(f"'{path}' does not describe a build: it has no {min(missing, default='inputs')}.")
    return description


def _build(description: dict[str, Any], folder: pathlib.Path) -> ObjectCode:
    """Do the build through the public classes, and print its log."""
    inputs = description["inputs"]
    contents = [files.read_file(str(folder / entry["file"]), files.BINARY_LIMIT) for entry in inputs]
    if description["action"] == "compile":
        options = description["options"] | {"name": inputs[0]["name"] or None}
        others = [(entry["name"], data) for entry, data in zip(inputs[1:], contents[1:], strict=True)]
        if inputs[0]["kind"] == "nvvm":
            program = Program(contents[0], "nvvm", ProgramOptions(**options | {"extra_sources": others}))
        else:
            program = Program(contents[0], "c++", ProgramOptions(**options), headers=dict(others))
        return program.compile(description["target"], description.get("name_expressions", ()), sys.stderr, cache=False)

    codes = [object_code.wrap(data, entry["kind"], entry["name"]) for entry, data in zip(inputs, contents, strict=True)]
    if description["action"] == "fatbin":
        return make_fatbin(*codes, cache=False)
    linker = Linker(*codes, options=LinkerOptions(**description["options"]), backend=description.get("backend"))
    code = linker.link(description["target"], cache=False)
    sys.stderr.write(linker.get_info_log() + linker.get_error_log())
    return code
