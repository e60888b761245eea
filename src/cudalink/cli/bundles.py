"""The bundle commands."""

import argparse
import json
import os
import subprocess

from cudalink import formats, object_code
from cudalink.arch import dotted, parse_arch
from cudalink.bundles import recording
from cudalink.bundles.bundle import Bundle
from cudalink.bundles.file import Index
from cudalink.cache.notes import Note
from cudalink.cli.output import STANDARD_OUTPUT, Misuse, require_file
from cudalink.errors import CUDAError, InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    record = actions.add_parser("record", help="run a command for each architecture, and record what it builds")
    record.add_argument("-o", "--output-file", dest="output", required=True, metavar="FILE", help="made, or added to")
    record.add_argument("--arch", "-arch", action="append", help="such as sm_90; repeat it for more")
    record.add_argument("warm_up", nargs="+", metavar="COMMAND", help="after --, the command and its arguments")
    record.set_defaults(run=_record)
    info = actions.add_parser("info", help="list what a bundle holds")
    info.add_argument("file", metavar="FILE")
    info.add_argument("--json", action="store_true", help="print JSON")
    info.set_defaults(run=_info)


def _record(arguments: argparse.Namespace) -> None:
    try:
        archs = [str(parse_arch(name, "--arch")) for given in arguments.arch or () for name in given.split(",")]
    except InputError as error:
        raise Misuse(str(error)) from None
    if arguments.output == STANDARD_OUTPUT:
        raise Misuse("A bundle cannot go to standard output, which the command writes to. Name a file.")
    inherited = {name: value for name, value in os.environ.items() if name != "CUDALINK_ON_MISS"}
    with recording.spool_for(arguments.output) as spool:
        for setting in [{"CUDALINK_ARCH": arch} for arch in dict.fromkeys(archs)] or [{}]:
            status = subprocess.call(arguments.warm_up, env=inherited | setting | {"CUDALINK_RECORD_INTO": spool})
            if status:
                where = f" for {setting['CUDALINK_ARCH']}" if setting else ""
                raise CUDAError(f"The command ended with status {status}{where}, so nothing was recorded.")
        if recording.is_empty(spool):
            raise CUDAError("The command built nothing through cudalink, so nothing was recorded.")


def _entries(path: str) -> list[dict[str, object]]:
    entries: list[dict[str, object]] = []
    with formats.blaming(f"'{path}'"):
        for row, value in Bundle(path)._values(Index.rows):
            note = Note(**json.loads(value.note))
            code = value.read(row.key).result.code
            info = object_code.make(code, note.target, "", {}).info
            entries.append(
                {
                    "names": note.names,
                    "backend": note.kind,
                    "target": note.target,
                    "archs": list(info.archs or ()),
                    "toolkit": dotted(info.toolkit) if info.toolkit else None,
                    "bytes": len(code),
                    "asked": note.facts,
                }
            )
    return sorted(entries, key=lambda found: json.dumps(list(found.values())))


def _info(arguments: argparse.Namespace) -> None:
    require_file(arguments.file)
    entries = _entries(arguments.file)
    if arguments.json:
        print(json.dumps(entries, indent=2))
        return
    print(f"{len(entries)} entries, {os.path.getsize(arguments.file)} bytes")
    for found in entries:
        shown = {key: ", ".join(value) if isinstance(value, list) else value for key, value in found.items()}
        print("  {backend:9} {target:6} {archs:10} CUDA {toolkit!s:5} {bytes:>9} bytes  {names}".format(**shown))
