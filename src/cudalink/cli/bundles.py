"""The commands ``bundle record``, ``bundle merge`` and ``bundle info``.

``record`` runs the user's own program once for each architecture. Two environment variables make cudalink, in that
program, build for the architecture and put each build into a spool folder. The bundle is then written from the spool.
"""

import argparse
import contextlib
import glob
import json
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn, cast

from cudalink import formats, object_code
from cudalink.arch import Arch, dotted, parse_arch
from cudalink.backends import nvrtc
from cudalink.bundles import recording
from cudalink.bundles.coverage import BuildSummary, Coverage
from cudalink.bundles.file import WINNER_FAMILY, RecordedBuild
from cudalink.bundles.writing import BundleWriter, rows_in
from cudalink.cli.outputs import STANDARD_OUTPUT
from cudalink.errors import CUDAError, InputError, warn
from cudalink.files import read_or_empty
from cudalink.flags.command import UsageError, archs_named, require_file
from cudalink.formats import names
from cudalink.module import winners


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the three actions to the parser of ``cudalink bundle``."""
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    record = actions.add_parser("record", help="run a command for each architecture, and record what it builds")
    record.add_argument("-o", "--output-file", dest="output", required=True, metavar="FILE", help="made, or added to")
    record.add_argument("--arch", "-arch", action="append", help="sm_90, compute_90, all or all-major; may be repeated")
    record.add_argument("--fresh", action="store_true", help="drop whatever the command does not build")
    record.add_argument("warm_up", nargs="+", metavar="COMMAND", help="after --, the command and its arguments")
    record.set_defaults(run=_run_record)
    merge = actions.add_parser("merge", help="join bundles into one")
    merge.add_argument("-o", "--output-file", dest="output", required=True, metavar="FILE", help="made, or replaced")
    merge.add_argument("files", nargs="+", metavar="FILE", help="where two have the same build, the later one wins")
    merge.set_defaults(run=_run_merge)
    info = actions.add_parser("info", help="list what a bundle holds, and the GPUs and drivers that it serves")
    info.add_argument("file", metavar="FILE")
    info.add_argument("--require", action="append", metavar="ARCH", help="fail if a build is lacking for such a GPU")
    info.add_argument("--json", action="store_true", help="print JSON")
    info.set_defaults(run=_run_info)


def _read_archs(given: Sequence[str] | None, read: Callable[[str], list[Arch]]) -> list[Arch]:
    """Return the architectures that a repeated flag names, each only once. `read` reads one name."""
    try:
        return list(dict.fromkeys(arch for names in given or () for name in names.split(",") for arch in read(name)))
    except InputError as error:
        raise UsageError(str(error)) from None


def _output_path(arguments: argparse.Namespace) -> str:
    if arguments.output == STANDARD_OUTPUT:
        raise UsageError("A bundle cannot go to standard output. Name a file.")
    return str(arguments.output)


def _run_record(arguments: argparse.Namespace) -> None:
    """Run the user's command for each architecture, and write the bundle only if every run succeeds."""
    settings = [{"CUDALINK_ARCH": str(arch)} for arch in _read_archs(arguments.arch, archs_named)]
    inherited = {name: value for name, value in os.environ.items() if name != "CUDALINK_ON_MISS"}
    with recording.spool_for(_output_path(arguments), fresh=arguments.fresh) as spool:
        for setting in settings or [{}]:
            status = _run_child(arguments.warm_up, inherited | setting | {"CUDALINK_RECORD_INTO": spool})
            if status:
                where = f" for {setting['CUDALINK_ARCH']}" if setting else ""
                raise CUDAError(f"The command ended with status {status}{where}, so nothing was recorded.")
        if recording.is_spool_empty(spool):
            raise CUDAError("The command built nothing through cudalink, so nothing was recorded.")


def _run_merge(arguments: argparse.Namespace) -> None:
    """Write one bundle that has the builds of all the given bundles."""
    for path in arguments.files:
        require_file(path)
    writer = BundleWriter(_output_path(arguments), fresh=True)
    merger = writer.write([rows_in(path) for path in arguments.files])
    if lost := merger.lost_inputs():
        warn(
            f"The bundles have different code for the same build of {', '.join(map(repr, lost))}, so the links that "
            "took the earlier code will not be found. Record them with the same toolchain, in the same folder."
        )


def _recorded_in(path: str) -> Iterator[RecordedBuild]:
    return (stored.read() for stored in rows_in(path) if stored.row.is_build)


def _winners_in(path: str) -> list[dict[str, str]]:
    """Return what ``bundle info --json`` prints for each winner of a tuning."""
    stored = (row.value() for row in rows_in(path) if row.row.family == WINNER_FAMILY)
    described = [{"target": "winner", **winner} for winner in map(winners.describe_stored, stored) if winner]
    return sorted(described, key=lambda winner: list(winner.values()))


def _describe_build(recorded: RecordedBuild, build: BuildSummary) -> dict[str, object]:
    """Return what ``bundle info --json`` prints for one build."""
    note = recorded.note
    info = object_code.make(recorded.result.code, note.target, "", {}).info
    for_cubins = build.oldest_driver_for_cubins()
    return {
        "names": note.names,
        "backend": note.kind,
        "target": note.target,
        "kernels": sorted(map(names.demangle, info.kernels or recorded.result.kernels or ())),
        "archs": list(info.archs or ()),
        "toolkit": dotted(info.toolkit) if info.toolkit else None,
        "bytes": len(recorded.result.code),
        "asked": note.facts,
        "gpus": list(map(str, build.gpus())),
        "newer_gpus": build.serves_future_gpus(),
        "driver": dotted(build.oldest_driver()),
        "driver_for_cubins": dotted(for_cubins) if for_cubins else None,
    }


def _format_entry(entry: dict[str, object]) -> str:
    """Return the lines that ``bundle info`` prints for one build."""
    shown = {key: ", ".join(value) if isinstance(value, list) else value for key, value in entry.items()}
    first = "  {backend:9} {target:6} {archs:10} CUDA {toolkit!s:5} {bytes:>9} bytes  {names}".format(**shown)
    gpus = f"{shown['gpus']} and newer GPUs" if entry["newer_gpus"] else shown["gpus"]
    proviso = ""
    if entry["target"] == "ltoir":
        proviso = ", once it is linked"
    elif entry["driver_for_cubins"] not in (None, entry["driver"]):
        proviso = f" (its cubins need only CUDA {entry['driver_for_cubins']})"
    details = [f"serves {gpus}, on drivers for CUDA {entry['driver']} or newer{proviso}"]
    if nvrtc.KERNEL_LIST in str(entry["asked"]):
        details.append("the list of kernels for cudalink.load")
    details += (f"kernel {kernel.removeprefix('void ')}" for kernel in cast(list[str], entry["kernels"]))
    return f"\n{'':12}".join([first, *details])


def _run_info(arguments: argparse.Namespace) -> None:
    """List a bundle's builds, and check that it serves the GPUs that --require names."""
    required = _read_archs(arguments.require, lambda name: [parse_arch(name, "--require")])
    require_file(arguments.file)
    builds = []
    entries = []
    with formats.blaming(f"'{arguments.file}'"):
        for recorded in _recorded_in(arguments.file):
            builds.append(BuildSummary.of(recorded))
            entries.append(_describe_build(recorded, builds[-1]))
    entries.sort(key=lambda entry: json.dumps(list(entry.values())))
    tunings = _winners_in(arguments.file)
    if arguments.json:
        print(json.dumps([*entries, *tunings], indent=2))
    else:
        print(f"{len(entries) + len(tunings)} entries, {os.path.getsize(arguments.file)} bytes")
        print(*map(_format_entry, entries), sep="\n")
        for tuning in tunings:
            print("  winner    {kernel} with {winner}\n            for {key}".format(**tuning))
    _check_coverage(required, builds, arguments.file)


def _check_coverage(gpus: Sequence[Arch], builds: Sequence[BuildSummary], path: str) -> None:
    """Raise if the bundle lacks a build for one of these GPUs. Warn if a GPU needs a newer driver than the others."""
    if gpus and not builds:
        raise CUDAError(f"'{path}' is empty, so it serves no GPU.")
    coverage = Coverage(builds)
    faults = []
    for gpu in gpus:
        for program in coverage.lacking(gpu):
            note = program[0].note
            archs = sorted({code.arch for build in program for code in build.codes}, key=Arch.order)
            what = f"the {note.target} of {', '.join(map(repr, note.names))} ({note.kind})"
            faults.append(f"{gpu} lacks {what}, which is there for {', '.join(map(str, archs))}.")
    if faults:
        advice = "Record it again with an --arch for each, and with --fresh if it has builds of older headers."
        raise CUDAError("\n".join([f"'{path}' leaves out a GPU. {advice}", *faults]))
    oldest = min((build.needs[0] for build in builds), default=0)
    for gpu in gpus:
        if (needed := coverage.major_needed(gpu)) > oldest:
            warn(f"{gpu} needs a driver for CUDA {needed}: it lacks some of the builds of CUDA {oldest}.")


# Running the command of `bundle record`, so that it stops when cudalink is told to stop.

_SECONDS_TO_STOP = 3


def _run_child(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run the command and return its exit status. SIGTERM, SIGHUP or Ctrl-C stops it, and whatever it started.

    The command stays in this process group, so that it can use the terminal, and so that a signal to the group reaches
    it.
    """
    with _exiting_on_signals():
        child = subprocess.Popen(command, env=environment)
        try:
            return child.wait()
        except BaseException:
            _stop(child)
            raise


@contextlib.contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into SystemExit, so that the code which cleans up gets to run."""

    def exit_as_a_shell_reports_it(number: int, frame: object) -> NoReturn:
        raise SystemExit(128 + number)

    # Only the main thread may set a handler.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # A signal that is ignored, as SIGHUP is under nohup, stays ignored.
    handled = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in handled:
        signal.signal(number, exit_as_a_shell_reports_it)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Ask the child and its descendants to end, and kill those that take too long."""
    descendants = _descendants_of(child.pid)
    child.terminate()
    _send(descendants, signal.SIGTERM)
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while (child.poll() is None or descendants) and time.monotonic() < deadline:
        time.sleep(0.02)
        # A process that has ended has no command line.
        descendants = [pid for pid in descendants if read_or_empty(f"/proc/{pid}/cmdline")]
    if descendants:
        _send(descendants, signal.SIGKILL)
    child.kill()
    child.wait()


def _send(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _descendants_of(ancestor: int) -> list[int]:
    """List the processes below `ancestor`. A shell that is stopped would leave them running. This needs /proc."""
    children: dict[int, list[int]] = {}
    for path in glob.glob("/proc/[0-9]*/stat"):
        # The line is "pid (name) state parent ...", and the name can contain anything.
        if line := read_or_empty(path):
            parent = int(line.rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(line.split()[0]))
    found = children.pop(ancestor, [])
    for pid in found:
        found += children.pop(pid, [])
    return found
