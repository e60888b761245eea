"""What compile or link was asked to do, and which files that writes."""

import contextlib
import os
import re
import stat
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from cudalink import formats
from cudalink.arch import Arch, parse_arch
from cudalink.backends import nvrtc
from cudalink.errors import InputError, warn
from cudalink.files import replacing
from cudalink.pipeline.caches import bundle_paths_of_environment
from cudalink.toolchain import driver

# What the commands have in common: misuse, progress and writing a file.

STANDARD_OUTPUT = "-"


class Misuse(Exception):
    """The command line itself is wrong."""


def require_file(path: str) -> None:
    if not os.path.exists(path):
        raise Misuse(f"'{path}' does not exist.")
    if not os.path.isfile(path):
        raise Misuse(f"'{path}' is not a file.")


@contextlib.contextmanager
def progress(action: str, total: int) -> Iterator[Callable[[int], None]]:
    """On a terminal, keep a line up to date once the work has taken half a second. Yields a way to count."""
    done: list[int] = []
    finished = threading.Event()
    start = time.monotonic()

    def draw() -> None:
        line = ""
        while not finished.wait(0.5):
            line = f"{action} {sum(done)}/{total} ({time.monotonic() - start:.0f} s)"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)

    painter = threading.Thread(target=draw, daemon=True)
    if sys.stderr.isatty():
        painter.start()
    try:
        yield done.append
    finally:
        finished.set()
        if painter.is_alive():
            painter.join()


def write_whole(path: str, data: bytes) -> None:
    """A regular file is replaced in one step, through any symbolic link. A pipe or a device is written as it is."""
    try:
        with _opened(path) as file:
            file.write(data)
            file.flush()
    except OSError as error:
        raise OSError(f"'{path}' cannot be written: {error.strerror}.") from None


def _opened(path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    if is_standard_output(path):
        return contextlib.nullcontext(sys.stdout.buffer)
    with contextlib.suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(path).st_mode):
            return open(path, "wb")
    return replacing(os.path.realpath(path))


def is_standard_output(path: str) -> bool:
    """/dev/stdout can lead to a regular file that the shell has open, which must not be replaced."""
    with contextlib.suppress(OSError):
        return path == STANDARD_OUTPUT or (os.path.islink(path) and os.path.samestat(os.stat(path), os.fstat(1)))
    return False


# What compile or link was asked to do, and which files that writes.

_KINDS = ("cubin", "ptx", "ltoir", "fatbin")


class Command(NamedTuple):
    """The table of flags says which flag sets each field. `options` are fields of ProgramOptions and LinkerOptions."""

    name: str
    options: Mapping[str, Any]
    shows: str | None = None
    files: Sequence[str] = ()
    options_files: Sequence[str] = ()
    all_cpp: bool = False
    output: str | None = None
    output_folder: str = ""
    kinds: Sequence[str] = ()
    fatbin_flags: Sequence[str] = ()
    flags_for_ptx: Sequence[str] = ()
    archs: Sequence[str] = ()
    codes: Sequence[str] = ()
    gencodes: Sequence[str] = ()
    rdc: bool = False
    lto: bool = False
    jump_table_density: int | None = None
    include_path: Sequence[str] = ()
    system_include: Sequence[str] = ()
    expressions: Sequence[str] = ()
    lowered_names: str | None = None
    saved_source: str | None = None
    dependencies: str | None = None
    depfile: str | None = None
    dependency_targets: Sequence[str] = ()
    phony_headers: bool = False
    jobs: int = 0
    cache_dir: str | None = None

    def options_among(self, fields: Iterable[str]) -> dict[str, Any]:
        return {field: self.options[field] for field in fields if field in self.options}


class Outputs(NamedTuple):
    """The `kind` of code to build, its `path`, and the path of the dependency file if there is to be one.

    `at_risk` are the outputs of any kind that exist already, and that could be one of the user's sources or headers.
    """

    kind: str
    path: str
    depfile: str | None
    at_risk: list[str]


def outputs_of(command: Command) -> Outputs:
    """Fill in the paths that were left out, and check that they all can be written."""
    if not command.files:
        raise Misuse(f"Name a FILE to {command.name}. See: cudalink {command.name} --help")
    path = _path(command)
    kind = _kind(command, path)
    for file in command.files:
        require_file(file)
    if is_standard_output(path) and command.expressions and not command.lowered_names:
        raise Misuse("With -o -, the lowered names need a file of their own: pass --lowered-names FILE.")
    depfile = command.depfile
    if command.dependencies and not depfile:
        if is_standard_output(path):
            raise Misuse("With -o -, the dependency file needs a name of its own: pass -MF FILE.")
        depfile = f"{os.path.splitext(path)[0]}.d"
    written = [path, *filter(None, [command.lowered_names, command.saved_source, depfile])]
    _check_writable(written)
    existing = [
        output for output in (*written, *reports_of(command)) if output != STANDARD_OUTPUT and os.path.isfile(output)
    ]
    refuse_to_overwrite(existing, [*command.files, *command.options_files, *bundle_paths_of_environment()])
    # A binary cannot be included, so the usual rebuild does not pay for a list of headers.
    at_risk = [output for output in existing if not _is_binary(output)]
    return Outputs(kind, path, depfile, at_risk)


def reports_of(command: Command) -> list[str]:
    """Return the files that NVRTC is asked to write its timings to."""
    return list(command.options_among(["time", "fdevice_time_trace"]).values())


def _is_binary(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return formats.sniff_binary(file.read(64)) is not None
    return False


def refuse_to_overwrite(outputs: Sequence[str], inputs: Iterable[str]) -> None:
    """Raise if one of these existing outputs is one of the inputs, under any name."""
    for path in filter(os.path.exists, inputs if outputs else ()):
        for output in outputs:
            if os.path.samefile(path, output):
                raise Misuse(f"The output '{output}' is also an input: the build reads it. Name another file.")


def _path(command: Command) -> str:
    if command.output:
        return command.output
    if command.output is not None or not command.kinds:
        raise Misuse("Name the output with -o, or its kind with -cubin, -ptx, -ltoir or -fatbin.")
    stem = os.path.splitext(os.path.basename(command.files[0]))[0]
    return os.path.join(command.output_folder, f"{stem}.{command.kinds[0]}")


def _kind(command: Command, path: str) -> str:
    suffix = os.path.splitext(path)[1][1:].lower()
    kinds = {*command.kinds, suffix}.intersection(_KINDS)
    if not kinds:
        raise Misuse(
            f"The output '{path}' must end in .cubin, .ptx, .ltoir or .fatbin, which says what to build. "
            "For any other name, pass -cubin, -ptx, -ltoir or -fatbin. cudalink makes no host objects or programs."
        )
    if len(kinds) > 1:
        raise Misuse(f"The output cannot be both {' and '.join(sorted(kinds))}.")
    return kinds.pop()


def _check_writable(outputs: list[str]) -> None:
    if outputs.count(STANDARD_OUTPUT) > 1:
        raise Misuse("Only one output can be -, which is standard output.")
    for output in outputs:
        if output == STANDARD_OUTPUT:
            continue
        if os.path.isdir(output) or not os.path.isdir(os.path.dirname(output) or "."):
            raise Misuse(f"The output '{output}' must be a file in a folder that exists.")
    # A device such as /dev/null can take several outputs.
    files = [output for output in outputs if os.path.isfile(output) or not os.path.exists(output)]
    for path, count in Counter(map(os.path.realpath, files)).items():
        if count > 1:
            raise Misuse(f"Two outputs would be written to '{path}'. Give each a file of its own.")


# Which architectures a command line asks for: --arch, with nvcc's words for several, and -gencode.


class Wanted(NamedTuple):
    """One image. The sources are compiled as for `source_arch`, which can be older. `arch` is virtual for PTX."""

    arch: Arch
    source_arch: Arch
    lto: bool = False


def read(command: Command, kind: str) -> list[Wanted]:
    """An empty list leaves the architecture to the binaries."""
    try:
        wanted = _asked_for(command, kind)
    except InputError as error:
        raise Misuse(str(error)) from None
    if kind != "fatbin" and (command.gencodes or command.codes):
        wanted = _fitting(wanted, kind)
    if len(wanted) > 1 and kind != "fatbin":
        raise Misuse("Several architectures need an output that ends in .fatbin.")
    return wanted


def _asked_for(command: Command, kind: str) -> list[Wanted]:
    given = command.archs
    if len(set(given)) > 1 and (kind != "fatbin" or command.codes):
        given = given[-1:]
        warn(f"Only the last architecture counts, which is {given[0]}. A .fatbin with no -code takes several.")
    wanted = [one for names in dict.fromkeys(given) for name in names.split(",") for one in _named(name, kind)]
    if command.codes:
        if len(wanted) != 1:
            raise Misuse("-code needs exactly one -arch.")
        wanted = _codes(wanted[0].arch, ",".join(command.codes))
    for gencode in command.gencodes:
        wanted += _gencode(gencode)
    if not wanted and (default := driver.default_arch()):
        wanted = [Wanted(default, default)]
    return list({(one.arch, one.lto): one for one in wanted}.values())


def _named(name: str, kind: str) -> list[Wanted]:
    is_lto = name.startswith("lto_")
    if is_lto and kind not in ("fatbin", "ltoir"):
        raise Misuse(f"-arch={name} needs an output that ends in .fatbin or .ltoir.")
    return [Wanted(arch, arch, is_lto) for arch in archs_named(name.removeprefix("lto_"))]


def _gencode(given: str) -> list[Wanted]:
    for form in (r"arch=(?P<arch>\w+),code=(?P<code>[^=]+)", r"code=(?P<code>[^=]+),arch=(?P<arch>\w+)"):
        if parts := re.fullmatch(form, re.sub(r'[\s"]', "", given)):
            return _codes(parse_arch(parts["arch"], "-gencode"), parts["code"])
    raise Misuse(f"-gencode takes arch=compute_NN,code=sm_NN, not {given!r}.")


def archs_named(name: str) -> list[Arch]:
    if name == "native":
        if (arch := driver.device_arch()) is None:
            why = driver.start_failure() or "There is none."
            raise Misuse(f"-arch=native needs a GPU. {why} Name the architecture, such as sm_90.")
        return [arch]
    if name not in ("all", "all-major"):
        return [parse_arch(name, "--arch")]
    numbers = nvrtc.supported_archs()
    majors = [number for number in numbers if number % 10 == 0 or number == numbers[0]]
    return [*map(Arch, numbers if name == "all" else majors), Arch(majors[-1], virtual=True)]


def _codes(source_arch: Arch, listed: str) -> list[Wanted]:
    wanted = []
    for name in re.findall(r"\w+", listed):
        is_lto = name.startswith("lto_")
        arch = parse_arch(name.removeprefix("lto_"), "code")
        if not source_arch.serves(arch, machine_code=False):
            raise Misuse(f"Code for {source_arch} cannot be made into {name}.")
        # As under nvcc, a source that is compiled for a family gives a cubin for that family.
        if not (arch.virtual or is_lto or arch.suffix):
            arch = arch._replace(suffix=source_arch.suffix)
        wanted.append(Wanted(arch, source_arch if arch.virtual else source_arch.as_real(), is_lto))
    return wanted


def _fitting(wanted: list[Wanted], kind: str) -> list[Wanted]:
    """Build systems list every kind of code, whichever one output they ask for."""
    if kind == "cubin":
        real = [one for one in wanted if not one.arch.virtual]
        return [one for one in real if not one.lto] or real or wanted
    archs = dict.fromkeys(one.source_arch.as_real() for one in wanted)
    return [Wanted(arch, arch) for arch in archs]
