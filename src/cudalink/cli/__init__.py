"""The command line. Exit status: 0, 1 for a failed build, 2 for misuse, 130 for Ctrl-C."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

import cudalink
from cudalink.cli import build, bundles, doctor, nvcc_flags, reports
from cudalink.cli.arguments import add_arguments
from cudalink.cli.output import Misuse


def _parse(words: list[str]) -> argparse.Namespace:
    top = argparse.ArgumentParser(prog="cudalink", description="Compile and link CUDA device code. No GPU is needed.")
    top.add_argument("--version", action="version", version=f"cudalink {cudalink.__version__}")
    commands = top.add_subparsers(metavar="COMMAND", required=True)
    parsers = {}
    for name, run, summary in (
        ("doctor", doctor.run, "show what is installed, which linker is used, and what to fix"),
        ("compile", build.run, "compile sources into one output"),
        ("link", build.run, "compile sources, and link them with binaries"),
        ("inspect", reports.inspect, "show the architecture, kernels and symbols of a binary or PTX"),
        ("cache", reports.cache, "show or clear the cache"),
    ):
        parsers[name] = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        parsers[name].set_defaults(run=run, command=name)
    bundles.add_arguments(commands.add_parser("bundle", help="record builds into a bundle, or list one"))
    for name in ("compile", "link"):
        add_arguments(parsers[name])
    parsers["inspect"].add_argument("file", metavar="FILE")
    parsers["cache"].add_argument("action", choices=("info", "clear"))
    for name in ("compile", "link", "cache"):
        parsers[name].add_argument("--cache-dir", metavar="DIR", help="the cache (default: $CUDALINK_CACHE_DIR)")
    for name in ("doctor", "inspect", "cache"):
        parsers[name].add_argument("--json", action="store_true", help="print JSON")
    if words[:1] in (["compile"], ["link"]):
        return parsers[words[0]].parse_intermixed_args(nvcc_flags.respell(words[1:]))
    return top.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"cudalink: warning: {message}", file=sys.stderr)
            arguments = _parse(words)
            arguments.run(arguments)
            sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (Misuse, cudalink.CUDAError, OSError, ImportError) as error:
        print(f"cudalink: error: {error}", file=sys.stderr)
        return 2 if isinstance(error, Misuse) else 1
    return 0
