"""Turn a list of nvcc's or NVRTC's flags into the fields of one ProgramOptions, for `ProgramOptions.from_flags`.

The list is read as a command line is. The table gets further rows for the flags that only NVRTC has, and those rows
are made from the table of options.
"""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from cudalink.arch import Arch
from cudalink.errors import InputError, InputTypeError
from cudalink.flags import table
from cudalink.flags.command import Command, UsageError, WantedImage, wanted_images
from cudalink.flags.reading import read_command
from cudalink.flags.table import Adds, Flag, Ignored, Refused, Sets
from cudalink.options.program import ProgramOptions
from cudalink.options.table import BOOLEAN, SWITCH, read_string, rows_of
from cudalink.typing import CompilerBackendType


def _read_short_macros(text: str) -> Sequence[object]:
    """Read the value of -D. The list may have been written for nvcc or for NVRTC, so refuse it where they disagree."""
    if table.may_be_one_macro(text):
        raise UsageError(
            f"-D{text} is several macros for nvcc, and one macro for NVRTC. "
            f"Write one -D for each macro, or write --define-macro={text} for one macro."
        )
    return table.MACROS.read(text)


def _read_long_macros(text: str) -> Sequence[object]:
    """Read the value of --define-macro, which is how front ends and `as_bytes` spell one macro for NVRTC."""
    return [text] if table.may_be_one_macro(text) else table.MACROS.read(text)


# These rows replace or add to the command line's rows. The command line has to act as nvcc does, so it refuses -c and
# -dc, which make host code there, and it reads -G with -dopt as -lineinfo.
_AS_IN_NVRTC = (
    Flag("-D", table.MACROS._replace(read=_read_short_macros), Adds("macros", "-D{}")),
    Flag("--define-macro", table.MACROS._replace(read=_read_long_macros), Adds("macros", "-D{}")),
    Flag("-dc --device-c", None, Sets("rdc", True)),
    Flag("-dw --device-w", None, Sets("rdc", False)),
    Flag("-c --compile", None, Ignored()),
    Flag("-dopt --dopt", table.one_of("on"), Sets("device_code_optimize", True)),
    Flag("--use-bundled-headers -use-bundled-headers", table.FOLDER, Sets("use_bundled_headers", True)),
    Flag("--modify-stack-limit -modify-stack-limit", table.TEXT, Adds("extra_flags", "--modify-stack-limit={}")),
    table.BY_NAME["-Werror"]._replace(names="--warning-as-error"),
    Flag("-h --help -V --version --cache-dir --name-expression", None, Refused("is not an option of a Program")),
)


def fields_of_flags(flags: Iterable[object], *, needs_arch: bool) -> dict[str, Any]:
    """Return the fields that the flags set. Without `needs_arch`, the flags that name architectures are ignored."""
    if isinstance(flags, str | bytes) or not isinstance(flags, Iterable):
        hint = " Split a command line with shlex.split." if isinstance(flags, str) else ""
        raise InputTypeError(f"flags must be a list of strings, not {type(flags).__name__}.{hint}")
    try:
        command = read_command("compile", list(_words_of(flags)), _flags_by_name(), reads_environment=False)
        images = _images_of(command) if needs_arch else []
    except UsageError as error:
        raise InputError(str(error)) from None
    if command.files:
        raise InputError(f"{command.files[0]!r} is not a flag. To compile a file, pass it to Program.from_file.")
    is_lto = command.lto or (bool(images) and all(image.lto for image in images))
    fields = command.fields_for_cpp() | {"arch": _only_arch(images), "link_time_optimization": is_lto or None}
    return {field: value for field, value in fields.items() if value != []}


def archs_of_flags(flags: Sequence[object]) -> list[Arch]:
    """Return every architecture that the flags name, from the oldest to the newest. The flags must be valid."""
    command = read_command("compile", list(_words_of(flags)), _flags_by_name(), reads_environment=False)
    # -arch=all stands for whatever the installed compiler knows, and asking that would load the compiler.
    command = command._replace(archs=[arch for arch in command.archs if not arch.startswith("all")])
    try:
        images = _images_of(command)
    except UsageError as error:
        raise InputError(str(error)) from None
    return sorted({image.arch.as_real() for image in images}, key=Arch.order)


def _words_of(flags: Iterable[object]) -> Iterator[str]:
    """Yield the words of the flags. An item such as "-I include", which NVRTC and build systems take, is two words."""
    for item in flags:
        word = read_string("flags", item)
        name, _, value = word.partition(" ")
        flag = _flags_by_name().get(name)
        if value and flag and flag.value:
            yield from (name, value.strip())
        elif word:
            yield word


def _images_of(command: Command) -> list[WantedImage]:
    """Return the images that the flags name. There are none if the flags ask for this machine's GPU, or for no GPU."""
    if not command.gencodes and set(command.archs) <= {"native"}:
        return []
    # As for nvcc, the last -arch counts.
    return wanted_images(command._replace(archs=command.archs[-1:]), "fatbin")


def _only_arch(images: list[WantedImage]) -> str | None:
    """Return the architecture of the images, or None if there are none. A GPU's cubin and its PTX count as one."""
    if not images:
        return None
    named = list(dict.fromkeys(arch.as_real() for image in images for arch in (image.source_arch, image.arch)))
    if len(named) > 1:
        raise InputError(
            f"The flags name several architectures ({', '.join(map(str, named))}), and a Program is compiled and "
            f"assembled for one. Pass arch='{named[-1]}' or another to from_flags, or arch=None for this machine's GPU."
        )
    is_only_ptx = all(image.arch.virtual and not image.lto for image in images)
    return str(images[0].arch if is_only_ptx else named[0])


@functools.cache
def _flags_by_name() -> dict[str, Flag]:
    """Return the command line's table, with rows for NVRTC's own flags. NVRTC takes most names with one dash too."""
    flags: dict[str, Flag] = {}
    for field, row in rows_of(ProgramOptions).items():
        if spelling := row.spellings.get(CompilerBackendType.NVRTC):
            long_name = spelling.flag.partition("=")[0]
            names = [long_name, long_name.removeprefix("-"), *filter(None, [spelling.short])]
            if row.kind is SWITCH:
                flag = Flag(" ".join(names), None, Sets(field, True))
            else:
                flag = Flag(" ".join(names), table.BOOLEAN if row.kind is BOOLEAN else table.TEXT, Sets(field))
            flags |= {name: flag for name in names if name.startswith("-")}
    return flags | table.BY_NAME | {name: flag for flag in _AS_IN_NVRTC for name in flag.names.split()}
