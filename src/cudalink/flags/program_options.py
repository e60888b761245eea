"""Turn a list of nvcc's or NVRTC's flags into the fields of one ProgramOptions, for `ProgramOptions.from_flags`.

The list is read as a command line is. The table gets further rows for the flags that only NVRTC has, and those rows
are made from the table of options.
"""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

from cudalink.errors import InputError, InputTypeError
from cudalink.flags import table
from cudalink.flags.command import Command, UsageError, wanted_images
from cudalink.flags.reading import read_command
from cudalink.flags.table import Flag, Ignored, Sets
from cudalink.options.program import ProgramOptions
from cudalink.options.table import BOOLEAN, SWITCH, read_string, rows_of
from cudalink.typing import CompilerBackendType

# These flags mean something else to the command line, which has to act as nvcc does.
_AS_IN_NVRTC = (
    Flag("-dc --device-c", None, Sets("rdc", True)),
    Flag("-dw --device-w", None, Sets("rdc", False)),
    Flag("-c --compile", None, Ignored()),
    Flag("-dopt --dopt", table.one_of("on"), Sets("device_code_optimize", True)),
    Flag("--use-bundled-headers -use-bundled-headers", table.FOLDER, Sets("use_bundled_headers", True)),
)


def fields_of_flags(flags: Iterable[object], *, needs_arch: bool) -> dict[str, Any]:
    """Return the fields that the flags set. Without `needs_arch`, the flags that name architectures are not judged."""
    if isinstance(flags, str | bytes) or not isinstance(flags, Iterable):
        hint = " Split a command line with shlex.split." if isinstance(flags, str) else ""
        raise InputTypeError(f"flags must be a list of strings, not {type(flags).__name__}.{hint}")
    try:
        command = read_command("compile", list(_words_of(flags)), _flags_by_name(), reads_environment=False)
        arch = _only_arch(command) if needs_arch else None
    except UsageError as error:
        raise InputError(str(error)) from None
    if command.files:
        raise InputError(f"{command.files[0]!r} is not a flag. To compile a file, pass it to Program.from_file.")
    if command.expressions:
        raise InputError("--name-expression is not an option. Pass name_expressions to Program.compile.")
    fields = command.fields_for_cpp() | {"arch": arch, "link_time_optimization": command.lto or None}
    return {field: value for field, value in fields.items() if value != []}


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


def _only_arch(command: Command) -> str | None:
    """Return the architecture that the flags name, or None if they name none or ask for this machine's GPU."""
    if not command.gencodes and set(command.archs) <= {"native"}:
        return None
    # As for nvcc, the last -arch counts. Flags that ask for both the cubin and the PTX of a GPU name one architecture.
    images = wanted_images(command._replace(archs=command.archs[-1:]), "fatbin")
    named = list(dict.fromkeys(arch.as_real() for image in images for arch in (image.source_arch, image.arch)))
    if len(named) > 1:
        raise InputError(
            f"The flags name several architectures ({', '.join(map(str, named))}), and a Program is for one. "
            f"Pass arch='{named[-1]}' or another to from_flags, or arch=None for this machine's GPU."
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
