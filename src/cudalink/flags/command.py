"""`Command`: what ``compile`` or ``link`` was asked to do, and the images that its architecture flags ask for.

An *image* is the code for one architecture: a cubin, PTX or LTO-IR. A fatbin has several images, and any other output
has one. nvcc's flags -arch, -code and -gencode name the images, and `wanted_images` reads all three.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from cudalink.arch import Arch, parse_arch
from cudalink.backends import nvrtc
from cudalink.errors import InputError, warn
from cudalink.options.program import ProgramOptions
from cudalink.options.table import rows_of
from cudalink.toolchain import driver


class UsageError(Exception):
    """The command line itself is wrong. The exit status is 2. `from_flags` raises an InputError in its place."""


def require_file(path: str) -> None:
    """Raise a UsageError unless the path leads to a regular file."""
    if not os.path.exists(path):
        raise UsageError(f"'{path}' does not exist.")
    if not os.path.isfile(path):
        raise UsageError(f"'{path}' is not a file.")


class Command(NamedTuple):
    """A command line of ``compile`` or ``link``, after it has been read.

    To see which flag sets a field, search for the field's name in table.py.

    Attributes:
        name: "compile" or "link".
        options: The values for fields of ProgramOptions and LinkerOptions.
    """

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
        """Return the options that the command line has set, among these fields."""
        return {field: self.options[field] for field in fields if field in self.options}

    def fields_for_cpp(self) -> dict[str, Any]:
        """Return the fields of ProgramOptions that the flags set for C++, apart from the architecture and LTO."""
        fields = self.options_among(rows_of(ProgramOptions))
        fields["include_path"] = [*self.include_path, *self.system_include]
        if self.jump_table_density is not None:
            fields["extra_flags"] = [*fields.get("extra_flags", ()), f"--jump-table-density={self.jump_table_density}"]
        if self.rdc:
            fields["relocatable_device_code"] = True
        return fields


class WantedImage(NamedTuple):
    """One image that the output is to have.

    Attributes:
        arch: The image's architecture. It is virtual for PTX.
        source_arch: The architecture that the sources are compiled for, which sets __CUDA_ARCH__. It may be older than
            `arch`, as in ``-gencode arch=compute_80,code=sm_90``.
        lto: Whether the image is LTO-IR.
    """

    arch: Arch
    source_arch: Arch
    lto: bool = False


def wanted_images(command: Command, kind: str) -> list[WantedImage]:
    """Return the images that an output of this kind is to have.

    The list is empty if no architecture was named and there is no default. A link then takes that of its binaries.
    """
    try:
        wanted = _images_named(command, kind)
    except InputError as error:
        raise UsageError(str(error)) from None
    if kind != "fatbin" and (command.gencodes or command.codes):
        wanted = _fitting_one_output(wanted, kind)
    if len(wanted) > 1 and kind != "fatbin":
        raise UsageError("Several architectures need an output that ends in .fatbin.")
    return wanted


def _images_named(command: Command, kind: str) -> list[WantedImage]:
    """Return each image that -arch, -code and -gencode name, or else the image for the default architecture."""
    given = command.archs
    if len(set(given)) > 1 and (kind != "fatbin" or command.codes):
        given = given[-1:]
        warn(f"Only the last architecture counts, which is {given[0]}. A .fatbin with no -code takes several.")
    wanted = [
        image for names in dict.fromkeys(given) for name in names.split(",") for image in _images_of_arch(name, kind)
    ]
    if command.codes:
        if len(wanted) != 1:
            raise UsageError("-code needs exactly one -arch.")
        wanted = _images_of_codes(wanted[0].arch, ",".join(command.codes))
    for gencode in command.gencodes:
        wanted += _images_of_gencode(gencode)
    if not wanted and (default := driver.default_arch()):
        # As for a Program, a default such as CUDALINK_ARCH=compute_90 means sm_90 for a cubin.
        arch = default.as_real() if kind == "cubin" else default
        wanted = [WantedImage(arch, arch)]
    return list({(image.arch, image.lto): image for image in wanted}.values())


def _images_of_arch(name: str, kind: str) -> list[WantedImage]:
    """Return the images for one name in -arch, such as sm_90, lto_90 or all."""
    is_lto = name.startswith("lto_")
    if is_lto and kind not in ("fatbin", "ltoir"):
        raise UsageError(f"-arch={name} needs an output that ends in .fatbin or .ltoir.")
    return [WantedImage(arch, arch, is_lto) for arch in archs_named(name.removeprefix("lto_"))]


def _images_of_gencode(given: str) -> list[WantedImage]:
    """Return the images for the value of one -gencode."""
    for form in (r"arch=(?P<arch>\w+),code=(?P<code>[^=]+)", r"code=(?P<code>[^=]+),arch=(?P<arch>\w+)"):
        if parts := re.fullmatch(form, re.sub(r'[\s"]', "", given)):
            return _images_of_codes(parse_arch(parts["arch"], "-gencode"), parts["code"])
    raise UsageError(f"-gencode takes arch=compute_NN,code=sm_NN, not {given!r}.")


def archs_named(name: str) -> list[Arch]:
    """Return the architectures that a name stands for. As in nvcc, "all" and "all-major" end with one for PTX."""
    if name == "native":
        if (arch := driver.device_arch()) is None:
            why = driver.start_failure() or "There is none."
            raise UsageError(f"-arch=native needs a GPU. {why} Name the architecture, such as sm_90.")
        return [arch]
    if name not in ("all", "all-major"):
        return [parse_arch(name, "--arch")]
    numbers = nvrtc.supported_archs()
    majors = [number for number in numbers if number % 10 == 0 or number == numbers[0]]
    return [*map(Arch, numbers if name == "all" else majors), Arch(majors[-1], virtual=True)]


def _images_of_codes(source_arch: Arch, listed: str) -> list[WantedImage]:
    """Return the images in a list such as "sm_90,compute_90", all made from sources compiled for `source_arch`."""
    wanted = []
    for name in re.findall(r"\w+", listed):
        is_lto = name.startswith("lto_")
        arch = parse_arch(name.removeprefix("lto_"), "code")
        if not source_arch.serves(arch, machine_code=False):
            raise UsageError(f"Code for {source_arch} cannot be made into {name}.")
        # As under nvcc, a source that is compiled for a family gives a cubin for that family.
        if not (arch.virtual or is_lto or arch.suffix):
            arch = arch._replace(suffix=source_arch.suffix)
        wanted.append(WantedImage(arch, source_arch if arch.virtual else source_arch.as_real(), is_lto))
    return wanted


def _fitting_one_output(wanted: list[WantedImage], kind: str) -> list[WantedImage]:
    """Keep the images that suit an output which is not a fatbin.

    Build systems pass the same -gencode flags, with cubins, PTX and LTO-IR, whichever kind of output they ask for.
    """
    if kind == "cubin":
        real = [image for image in wanted if not image.arch.virtual]
        return [image for image in real if not image.lto] or real or wanted
    archs = dict.fromkeys(image.source_arch.as_real() for image in wanted)
    return [WantedImage(arch, arch) for arch in archs]
