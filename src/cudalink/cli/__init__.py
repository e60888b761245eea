"""The ``cudalink`` command, which docs/cli.md describes for users.

``compile`` and ``link`` take nvcc's flags, whose grammar argparse cannot read, so `cudalink.flags` reads those two
commands into a Command. The other commands use argparse.

The files of ``compile`` and ``link``, in reading order:

- help.py: the help, which is made from the table of flags.
- build.py: runs a Command. It compiles the sources as a batch, links them, and packs a fatbin.
- outputs.py: the files that a Command writes, and the checks that keep an input from being overwritten.
- headers.py: dependency files, and the special treatment of the headers that -isystem finds.

The other commands:

- reports.py: ``doctor``, ``inspect`` and ``cache``.
- replay.py: ``replay``.
- bundles.py: ``bundle record``, ``bundle merge`` and ``bundle info``.
"""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

import cudalink
from cudalink.cli import build
from cudalink.cli.help import SUMMARIES, help_text
from cudalink.flags import reading
from cudalink.flags.command import UsageError

_VERSION = f"cudalink {cudalink.__version__}"


def _parser() -> argparse.ArgumentParser:
    """Return the parser of every command except compile and link, which it only lists in its help."""
    # A build does not wait for these imports.
    from cudalink.cli import bundles, replay, reports

    top = argparse.ArgumentParser(prog="cudalink", description="Compile and link CUDA device code. No GPU is needed.")
    top.add_argument("--version", action="version", version=_VERSION)
    commands = top.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in SUMMARIES.items():
        commands.add_parser(name, help=summary)
    parsers = {}
    for name, run, summary in (
        ("doctor", reports.run_doctor, "show what is installed, which linker is used, and what to fix"),
        ("inspect", reports.run_inspect, "show the architecture, kernels and symbols of a binary or PTX"),
        ("cache", reports.run_cache, "show or clear the cache"),
        ("replay", replay.run, "repeat a build that CUDALINK_DUMP_DIR has saved"),
    ):
        parsers[name] = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        parsers[name].set_defaults(run=run)
    bundles.add_arguments(commands.add_parser("bundle", help="record, merge or list bundles"))
    parsers["inspect"].add_argument("file", metavar="FILE")
    parsers["inspect"].add_argument("--block", type=int, metavar="N", help="show the occupancy with N threads a block")
    parsers["inspect"].add_argument("--sass", action="store_true", help="show the machine code, through nvdisasm")
    parsers["replay"].add_argument("folder", metavar="FOLDER")
    parsers["replay"].add_argument("-o", "--output", metavar="FILE", help="write the result to FILE")
    parsers["cache"].add_argument("action", choices=("info", "clear"))
    parsers["cache"].add_argument("--cache-dir", metavar="DIR", help="the cache (default: $CUDALINK_CACHE_DIR)")
    for name in ("doctor", "inspect", "cache"):
        parsers[name].add_argument("--json", action="store_true", help="print JSON")
    return top


def _run(words: list[str]) -> None:
    """Read the command line, and run the command that it names."""
    if not words or words[0] not in SUMMARIES:
        parsed = _parser().parse_args(words)
        parsed.run(parsed)
        return
    command = reading.read_command(words[0], words[1:])
    if command.shows == "help":
        print(help_text(command.name))
    elif command.shows == "version":
        print(_VERSION)
    else:
        build.run(command)


def _show_flags_of_environment() -> None:
    """Name the flags that the user did not type, since an error may be about one of them."""
    for variable in reading.FLAG_VARIABLES:
        if flags := os.environ.get(variable):
            print(f"cudalink: note: {variable} adds: {flags}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 0, 1 for a failed build, 2 for wrong usage, or 130 for Ctrl-C."""
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"cudalink: warning: {message}", file=sys.stderr)
            # The compiler's log has these warnings too, and the log is printed.
            warnings.simplefilter("ignore", cudalink.UnlikeNvccWarning)
            _run(words)
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has gone, as `head` does. Without this line, Python would report the pipe again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (UsageError, cudalink.CUDAError, OSError, ImportError) as error:
        print(f"cudalink: error: {error}", file=sys.stderr)
        if words and words[0] in SUMMARIES:
            _show_flags_of_environment()
        return 2 if isinstance(error, UsageError) else 1
    return 0
