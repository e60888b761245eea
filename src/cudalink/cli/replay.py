"""The command ``replay``, which repeats a build from the folder in which pipeline/dump.py has saved it."""

import argparse
import contextlib
import json
import os
import pathlib
import sys
from typing import Any, NamedTuple

from cudalink import files, object_code
from cudalink.arch import parse_arch
from cudalink.backends.nvfatbin import Packing
from cudalink.cli.outputs import write_code
from cudalink.fatbin import pack
from cudalink.flags.command import UsageError
from cudalink.formats.source import Origin
from cudalink.linker import Linker, LinkerOptions
from cudalink.object_code import ObjectCode
from cudalink.pipeline import dump
from cudalink.pipeline.caches import Caches
from cudalink.program import Program, ProgramOptions


def run(arguments: argparse.Namespace) -> None:
    """Build a folder's inputs again with no cache, print the log, and say whether the result is the same."""
    folder = pathlib.Path(arguments.folder).absolute()
    saved = _read_build(folder)
    # Relative include paths start from the directory in which the build ran.
    with contextlib.chdir(saved.directory if os.path.isdir(saved.directory) else os.curdir):
        code = _build(saved)
    if arguments.output:
        write_code(arguments.output, code)

    earlier = next(folder.glob("output.*"), None)
    if earlier is None:
        print("The build succeeded, although the saved build had failed.")
    elif earlier.read_bytes() == code.code:
        print(f"The build succeeded, and its result equals {earlier.name}.")
    else:
        print(f"The build succeeded, and its result differs from {earlier.name}.")


class _SavedBuild(NamedTuple):
    """The content of build.json, with the inputs read from their files."""

    action: str
    target: str
    directory: str
    options: dict[str, Any]
    name_expressions: list[str]
    backend: str | None
    inputs: list[ObjectCode]


def _read_build(folder: pathlib.Path) -> _SavedBuild:
    """Read build.json, which the user may have edited, and the inputs that it lists."""
    path = folder / dump.DESCRIPTION_FILE
    if not path.is_file():
        raise UsageError(f"'{folder}' has no {path.name}. Name one of the folders inside CUDALINK_DUMP_DIR.")
    try:
        saved = json.loads(path.read_bytes())
        if saved["version"] != dump.VERSION:
            raise UsageError(f"'{path}' was saved by another version of cudalink. Replay it with that version.")
        if saved["action"] not in ("compile", "link", "fatbin") or not saved["inputs"]:
            raise ValueError("it has an unknown action, or no inputs")
        return _SavedBuild(
            saved["action"],
            saved["target"],
            os.fspath(saved["directory"]),
            {**saved["options"]},
            saved.get("name_expressions", []),
            saved.get("backend"),
            [_read_input(folder, entry) for entry in saved["inputs"]],
        )
    except (ValueError, LookupError, TypeError) as fault:
        raise UsageError(f"'{path}' does not describe a build ({type(fault).__name__}: {fault}).") from None


def _read_input(folder: pathlib.Path, entry: dict[str, Any]) -> ObjectCode:
    """Return one input. A source is held in an ObjectCode too, with its language as the kind."""
    data = files.read_file(str(folder / entry["file"]), files.BINARY_LIMIT)
    origins = tuple(Origin(one["kind"], parse_arch(one["arch"]), one["options"]) for one in entry["origins"])
    return object_code.make(data, entry["kind"], entry["name"], {}, origins=origins)


def _build(saved: _SavedBuild) -> ObjectCode:
    """Do the build as its caller did, and print its log."""
    if saved.action == "fatbin":
        flags, ptx_flags = (tuple(saved.options.get(field, ())) for field in Packing._fields)
        return pack(saved.inputs, Caches(), Packing(flags, ptx_flags))
    if saved.action == "link":
        linker = Linker(*saved.inputs, options=LinkerOptions(**saved.options), backend=saved.backend)
        code = linker.link(saved.target, cache=False)
        sys.stderr.write(linker.get_info_log() + linker.get_error_log())
        return code

    main, *companions = saved.inputs
    options = ProgramOptions(**saved.options)
    options.name = main.name or None
    others = [(source.name, source.code) for source in companions]
    if main.code_type == "nvvm":
        options.extra_sources = others
        program = Program(main.code, "nvvm", options)
    else:
        program = Program(main.code, "c++", options, headers=dict(others))
    return program.compile(saved.target, saved.name_expressions, sys.stderr, cache=False)
