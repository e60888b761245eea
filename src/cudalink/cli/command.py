"""What compile or link was asked to do, and which files that writes."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cudalink.arch import Arch, parse_arch
from cudalink.backends import nvrtc
from cudalink.errors import InputError, warn
from cudalink.toolchain import driver

# What the commands have in common: misuse, progress and writing a file.


class Misuse(Exception):
    """The command line itself is wrong."""


def require_file(path: str) -> None:
    if not os.path.exists(path):
        raise Misuse(f"'{path}' does not exist.")
    if not os.path.isfile(path):
        raise Misuse(f"'{path}' is not a file.")


# What compile or link was asked to do, and which files that writes.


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
