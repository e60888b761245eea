"""Read the command line of ``compile`` or ``link`` into a Command, by nvcc's grammar.

`read_command` looks each flag up in table.py, and applies the flag's effect to a dict of fields. It then
adjusts the fields wherever NVRTC would understand a combination of flags differently from nvcc.

nvcc also has its host compiler preprocess the device code. So some flags for the host compiler matter, and so do that
compiler's environment variables. The end of this file handles both.
"""

import functools
import os
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cudalink import files
from cudalink.errors import InputError, warn
from cudalink.flags.command import Command, UsageError, require_file
from cudalink.flags.table import (
    BY_NAME,
    FLAGS,
    Adds,
    ByItem,
    Effect,
    Flag,
    Ignored,
    ReadsOptionsFile,
    Refused,
    Sets,
    split_options_file,
    split_paths,
)
from cudalink.formats import blaming, text
from cudalink.toolchain import libraries, toolkit

FLAG_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
# This bounds the depth of nesting, and the work where each file names the next one twice.
_MOST_OPTIONS_FILES = 100


class _TooManyOptionsFiles(UsageError):
    """Too many options files were read. Unlike other errors, the message does not list the chain of files."""


class _GivenFlag(NamedTuple):
    """One flag of a command line.

    Attributes:
        written: How the user wrote the flag, for messages.
        effect: What the flag does.
        items: The items of its value. A switch has one item, which is None.
    """

    written: str
    effect: Effect
    items: Sequence[object] = (None,)


def read_command(
    name: str, words: Sequence[str], table: Mapping[str, Flag] = BY_NAME, *, reads_environment: bool = True
) -> Command:
    """Read the command `name` from these words, and from the environment variables that nvcc reads too.

    `table` has the flags that are known, by each of their names.
    """
    options_files: list[str] = []
    fields: dict[str, Any] = {"options_files": options_files}
    prepended: list[_GivenFlag] = []
    appended: list[_GivenFlag] = []
    if reads_environment:
        prepended, appended = (_read_variable(variable, table, options_files) for variable in FLAG_VARIABLES)
    for given in (*prepended, *_read_flags(words, table, options_files), *appended):
        for item in given.items:
            _apply_effect(given.effect, item, given.written, fields)
    _take_host_flags(fields, table)
    _order_macros(fields)
    if reads_environment:
        _take_search_variables(fields)
    _resolve_header_folders(fields)
    _resolve_levels(fields)
    _resolve_diagnostics(fields)
    command_fields = {field: fields.pop(field) for field in Command._fields if field in fields}
    return Command(name, options=fields, **command_fields)


def _read_variable(variable: str, table: Mapping[str, Flag], options_files: list[str]) -> list[_GivenFlag]:
    """Read the flags in an environment variable. Its words are split as those of an options file are."""
    try:
        return list(_read_flags(split_options_file(os.environ.get(variable, "")), table, options_files))
    except ValueError as fault:
        raise UsageError(f"{variable} {fault}.") from None


def _read_flags(
    words: Sequence[str], table: Mapping[str, Flag], options_files: list[str], open_files: tuple[str, ...] = ()
) -> Iterator[_GivenFlag]:
    """Yield the flags in order, with the flags of each options file in that file's place.

    Args:
        words: The words of the command line, or of an options file.
        table: The flags that are known, by name.
        options_files: Collects the path of every options file that is read.
        open_files: The options files that are being read now, to detect a file that includes itself.
    """
    rest = deque(words)
    while rest:
        word = rest.popleft()
        if word == "--":
            yield _GivenFlag(word, Adds("files"), rest)
            return
        given = _read_flag(word, rest, table)
        if isinstance(given.effect, ReadsOptionsFile):
            for path in map(str, given.items):
                yield from _read_options_file(path, table, options_files, open_files)
        else:
            yield given


def _read_flag(word: str, rest: deque[str], table: Mapping[str, Flag]) -> _GivenFlag:
    """Read the flag or the file name in `word`, taking a flag's value from the `rest` of the words if necessary.

    A flag's whole name is tried before a joined value, so -objtemp is never read as -o with the value "bjtemp".
    """
    if not word.startswith("-") or word == "-":
        return _GivenFlag(word, Adds("files"), [word])
    name, equals, value = word.partition("=")
    if flag := table.get(name):
        return _read_value(flag, name, value if equals else None, rest)
    for flag in FLAGS:
        name = flag.names.split()[0]
        if flag.joined and word.startswith(name) and re.fullmatch(flag.joined, word.removeprefix(name)):
            return _read_value(table[name], name, word.removeprefix(name), rest)._replace(written=word)
    return _GivenFlag(word, Adds("unknown"), [word])


def _read_value(flag: Flag, name: str, value: str | None, rest: deque[str]) -> _GivenFlag:
    """Check and split a flag's value. If `value` is None, the value is the next word, which is removed from `rest`."""
    if isinstance(flag.effect, Refused):
        raise UsageError(f"{name} {flag.effect.reason}.")
    kind = flag.value
    if kind is None:
        if value is not None:
            raise UsageError(f"{name} takes no value.")
        return _GivenFlag(name, flag.effect)
    if value is None and rest and (kind.optional is None or re.fullmatch(kind.optional, rest[0])):
        value = rest.popleft()
    if value is None and kind.optional is None:
        raise UsageError(f"{name} needs a value: {kind.shown}.")
    value = value or kind.default
    try:
        return _GivenFlag(f"{name} {value}", flag.effect, kind.read(value))
    except ValueError as expected:
        raise UsageError(f"{name} takes {expected}, not {value!r}.") from None


def _read_options_file(
    path: str, table: Mapping[str, Flag], options_files: list[str], open_files: tuple[str, ...]
) -> list[_GivenFlag]:
    """Return the flags in an options file. As in nvcc, its relative paths start from the working directory."""
    require_file(path)
    if os.path.realpath(path) in open_files:
        raise UsageError(f"The options file '{path}' includes itself.")
    options_files.append(path)
    if len(options_files) > _MOST_OPTIONS_FILES:
        raise _TooManyOptionsFiles(
            f"More than {_MOST_OPTIONS_FILES} options files were read (the last was '{path}'). Merge them into fewer."
        )
    try:
        with blaming(f"'{path}'"):
            content = text.clean(files.read_file(path, files.SOURCE_LIMIT))
        words = split_options_file(os.fsdecode(content))
        return list(_read_flags(words, table, options_files, (*open_files, os.path.realpath(path))))
    except InputError as error:
        raise UsageError(str(error)) from None
    except ValueError as fault:
        raise UsageError(f"The options file '{path}' {fault}.") from None
    except _TooManyOptionsFiles:
        raise
    except UsageError as error:
        raise UsageError(f"In '{path}': {error}") from None


def _apply_effect(effect: Effect, item: object, written: str, fields: dict[str, Any]) -> None:
    """Change the fields as a flag's effect says, for one item of the flag's value."""
    match effect:
        case Sets(field, to):
            fields[field] = item if to is None else to
        case Adds(names, form):
            for field in names.split():
                fields.setdefault(field, []).extend(word.format(item) for word in form.split())
        case ByItem(effects, otherwise):
            _apply_effect(effects.get(str(item), otherwise), item, f"{written.split()[0]} {item}", fields)
        case Ignored(warning) if warning:
            warn(f"{written} is ignored: {warning}.")


def _remedy_for_unknown(word: str, table: Mapping[str, Flag]) -> str:
    """Suggest what the user may have meant by an unknown flag."""
    import difflib

    remedies = [f"Did you mean {name}?" for name in difflib.get_close_matches(word.partition("=")[0], table, n=1)]
    if word.startswith("-o"):
        remedies.append(f"To name the output, write -o {word.removeprefix('-o')}.")
    return " ".join([*remedies, "cudalink compile --help lists the flags, and -Xnvrtc FLAG passes any other to NVRTC."])


def _order_macros(fields: dict[str, Any]) -> None:
    """Sort the -D and -U flags into two lists that have the same effect as the flags in their order.

    NVRTC is given every -D before any -U. So where a macro is defined again after a -U, its earlier flags are dropped.
    """
    in_order = list(enumerate(fields.pop("macros", ())))
    undefined: set[str] = set()
    starts: dict[str, int] = {}
    for position, flag in in_order:
        name = _macro_name(flag)
        if flag.startswith("-U"):
            undefined.add(name)
        elif name in undefined:
            undefined.remove(name)
            starts[name] = position
    kept = [flag for position, flag in in_order if position >= starts.get(_macro_name(flag), 0)]
    fields["define_macro"] = [flag.removeprefix("-D") for flag in kept if flag.startswith("-D")]
    fields["undefine_macro"] = [flag.removeprefix("-U") for flag in kept if flag.startswith("-U")]


def _macro_name(flag: str) -> str:
    """Return the name of the macro in a flag such as -DNAME=1 or -UNAME."""
    return re.split(r"[=(]", flag[len("-D") :])[0]


def _resolve_header_folders(fields: dict[str, Any]) -> None:
    """Put the header folders in nvcc's order, and split the values of -include, which needs those folders.

    As in nvcc, a folder that is given to both -I and -isystem counts as a system folder.
    """
    real_path = functools.cache(os.path.realpath)
    own = fields.get("include_path", [])
    system = []
    for folder in fields.get("system_include", ()):
        # The -I spelling is moved and not dropped. That keeps the keys that release 0.2.0 stored, if the order is the
        # same.
        twins = [other for other in own if real_path(other) == real_path(folder)]
        own = [other for other in own if other not in twins]
        system += [*twins, folder]
    searched = [*own, *system, *map(os.path.dirname, fields.get("files", ()))]
    fields["include_path"] = own
    fields["system_include"] = system
    fields["pre_include"] = [path for given in fields.get("pre_include", ()) for path in split_paths(given, searched)]


def _resolve_levels(fields: dict[str, Any]) -> None:
    """Read -G -dopt=on as -lineinfo, and drop a register limit or level of 0 and an empty dialect, as nvcc does."""
    if fields.pop("optimizes_debug", False) and fields.pop("debug", False):
        fields["lineinfo"] = True
    for field in ("max_register_count", "ofast_compile", "std"):
        if fields.get(field) in (0, "0", ""):
            del fields[field]


def _resolve_diagnostics(fields: dict[str, Any]) -> None:
    """Let -diag-suppress win over -diag-warn in either order, as nvcc does. In NVRTC the last flag would win."""
    suppressed = ",".join(fields.get("diag_suppress", ())).split(",")
    warned = ",".join(fields.pop("diag_warn", ())).split(",")
    if kept := [number for number in warned if number and number not in suppressed]:
        fields["diag_warn"] = kept


# The flags for the host compiler, which follow -Xcompiler.

_FOR_THE_PREPROCESSOR = r"(?s)(-D|-U|-I|-isystem|-include)(.*)"
# These flags cannot change device code. They concern the host's warnings, debug information, machine code and link.
# The last pattern has the flags of MSVC.
_FOR_THE_HOST_ALONE = (
    r"-W(?!p\b).*|-w|-pedantic(-errors)?|-f(no-)?diagnostics-.*|-fmessage-length=.*",
    r"-g.*|-fdebug-prefix-map=.*",
    r"-O.*|-m64|-mtune=.*|-pipe|-pthread|-rdynamic|-f(no-)?(pic|PIC|pie|PIE|plt|lto.*|visibility.*|stack-.*)",
    r"-f(no-)?(omit-frame-pointer|strict-aliasing|(function|data)-sections|(asynchronous-)?unwind-tables)",
    r"[-/](M[DT]d?|EH\w+|w[de]\d+|Z[i7]|F[dS].*|RTC\w+|bigobj|nologo|utf-8)|/[WO]\w+",
)


def _take_host_flags(fields: dict[str, Any], table: Mapping[str, Flag]) -> None:
    """Apply the preprocessor flags among the host compiler's flags. As in nvcc, they come before the other flags.

    An unknown flag counts as the host compiler's if the command line forwards unknown flags, and is an error otherwise.
    """
    words = fields.pop("host_flags", [])
    unknown = fields.pop("unknown", [])
    forwards_to_linker = fields.pop("forwards_to_linker", False)
    if fields.pop("forwards_to_compiler", False):
        words += unknown
    elif unknown and not forwards_to_linker:
        raise UsageError(f"{unknown[0]} is not a flag of cudalink or of nvcc. {_remedy_for_unknown(unknown[0], table)}")
    taken: dict[str, Any] = {}
    for name, value in _preprocessor_flags(words):
        # The host compiler does not split a value at commas, so the commas are escaped.
        given = _read_value(BY_NAME[name], name, value.replace(",", "\\,"), deque())
        for item in given.items:
            _apply_effect(given.effect, item, given.written, taken)
    for field, items in taken.items():
        fields[field] = items + fields.get(field, [])


def _preprocessor_flags(words: Sequence[str]) -> list[tuple[str, str]]:
    """Return the name and the value of each preprocessor flag. Warn about other flags that might change device code."""
    found = []
    dropped = []
    rest = iter(words)
    for word in rest:
        match = re.fullmatch(_FOR_THE_PREPROCESSOR, word)
        if match and (value := match[2] or next(rest, "")):
            found.append((match[1], value))
        elif not re.fullmatch("|".join(_FOR_THE_HOST_ALONE), word):
            dropped.append(word)
    if dropped:
        warn(
            f"{' '.join(dropped)} is ignored: there is no host compiler. Under nvcc, its flags can change how device "
            "code is preprocessed. Of those, only -D, -U, -I, -isystem and -include are honoured."
        )
    return found


# CPATH and CPLUS_INCLUDE_PATH: the header folders that nvcc gets from the environment, through its host compiler.

# A folder that has both files of a pair contains the host's C library or C++ library.
_SIGNS_OF_A_LIBRARY = (("features.h", "stdio.h"), ("cstdint", "iostream"))


def _take_search_variables(fields: dict[str, Any]) -> None:
    """Add the folders that nvcc's host compiler takes from the environment, after the command line's folders."""
    for variable, field in (("CPATH", "include_path"), ("CPLUS_INCLUDE_PATH", "system_include")):
        fields.setdefault(field, []).extend(_folders_in(variable))


def _folders_in(variable: str) -> list[str]:
    """Return the folders to search for this variable, in the order in which nvcc would search them."""
    value = os.environ.get(variable)
    if not value:
        return []
    # An empty entry stands for the working directory.
    listed = [folder or os.curdir for folder in value.split(os.pathsep)]
    folders = [folder for folder in listed if os.path.isdir(folder) and not _has_a_standard_library(folder)]
    return [*_toolkit_folders_hidden_by(folders), *folders]


def _has_a_standard_library(folder: str) -> bool:
    """Detect the host's C or C++ library, as in /usr/include. Its headers would hide cudalink's standard headers."""
    return any(all(os.path.isfile(os.path.join(folder, name)) for name in signs) for signs in _SIGNS_OF_A_LIBRARY)


def _toolkit_folders_hidden_by(folders: list[str]) -> list[str]:
    """Return the toolkit's folders that have to be searched first, because these folders have some of the same names.

    On a cluster, CPATH often has the headers of another CUDA release. nvcc searches its own headers before those,
    except that it searches the folder "cccl" last.
    """
    if not folders or libraries.locate("nvrtc") is None:
        return []
    return [
        hidden
        for hidden in toolkit.toolkit_dirs()
        if os.path.basename(hidden) != "cccl"
        and any(os.path.exists(os.path.join(folder, name)) for name in os.listdir(hidden) for folder in folders)
    ]
