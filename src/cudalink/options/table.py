"""What a row of the option table can say. The rows are the fields of `ProgramOptions` and `LinkerOptions`."""

import dataclasses
import enum
import functools
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar

from cudalink.arch import Release, arch_named, parse_arch
from cudalink.errors import InputError, InputTypeError
from cudalink.typing import CompilerBackendType

# The kinds of value that options take. Each reader checks a value and returns a copy that cannot change.
#
# A reader returns None for a value that asks for nothing. False leaves an option unset, unless it is read as a truth.

ArchLike = str | int | tuple[int, int] | tuple[int, int, str]
Text = str | os.PathLike[str]
Texts = Text | Sequence[Text]
MacroValue = str | int | float
Macro = str | tuple[str, MacroValue]

_TRUTH = {"true": True, "1": True, "false": False, "0": False}


class Kind(NamedTuple):
    """`read` takes a field's name and value. `parse` takes the text after a flag in `extra_flags`.

    A kind with no `parse` is a switch: its flag stands alone, and False leaves the flag out.
    The value of one that `repeats` is a tuple, and its flag is given once for each item.
    """

    read: Callable[[str, object], object]
    parse: Callable[[str], object] | None
    repeats: bool = False


def string(field: str, value: object) -> str:
    if isinstance(value, (str, int)) and not isinstance(value, bool):
        result = str(value)
    elif isinstance(value, (bytes, os.PathLike)):
        result = os.fsdecode(value)
    else:
        raise InputTypeError(f"{field} takes a str or a path, not {value!r}.")
    if "\0" in result:
        raise InputError(f"{field}={result!r} contains a NUL character; remove it.")
    return result


def size_from_environment(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not (text.isascii() and text.isdigit() and int(text)):
        raise InputError(f"{variable}={text!r} must be a positive whole number of bytes.")
    return int(text)


def is_cuda_core(instance: object, class_name: str) -> bool:
    classes = type(instance).__mro__
    return any(cls.__name__ == class_name and cls.__module__.startswith("cuda.core") for cls in classes)


def _is_list(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes, bytearray))


def read_truth(field: str, value: object) -> bool:
    if isinstance(value, str | bytes) or _is_list(value):
        raise InputTypeError(f"{field} takes True, False or None, not {value!r}.")
    return bool(value)


def _parse_number(text: str) -> int | None:
    if text.isascii() and text.isdigit():
        return int(text)
    return None


def _read_number(field: str, value: object) -> int:
    if isinstance(value, str) and (number := _parse_number(value)) is not None:
        return number
    if value is True or not hasattr(value, "__index__"):
        raise InputTypeError(f"{field} takes an int, not {value!r}.")
    return operator.index(value)


def _read_threads(field: str, value: object) -> int:
    """True asks for every core, which the libraries spell as 0."""
    if value is True:
        return 0
    return _read_number(field, value)


def _read_report_file(field: str, value: object) -> str:
    """True asks for the standard output, which NVRTC spells as "-"."""
    if value is True:
        return "-"
    return string(field, value)


def _read_texts(field: str, value: object) -> tuple[str, ...] | None:
    if not _is_list(value):
        return (string(field, value),)
    return tuple(string(field, item) for item in value) or None


def _read_assembler_flags(field: str, value: object) -> tuple[str, ...] | None:
    """NVRTC aborts the process on one that is blank."""
    return tuple(filter(str.strip, _read_texts(field, value) or ())) or None


def _is_pair(item: object) -> TypeGuard[Sequence[object]]:
    """Whether a list is a macro's name and its value, as opposed to two macros."""
    return _is_list(item) and len(item) == 2 and "=" not in str(item[0]) and not any(map(_is_list, item))


def _define(field: str, name: object, body: object) -> str:
    """None defines the name alone, and True and False are 1 and 0."""
    if body is None:
        return string(field, name)
    if isinstance(body, float):
        body = repr(float(body))
    elif hasattr(body, "__index__"):
        body = int(operator.index(body))
    return f"{string(field, name)}={string(field, body)}"


def _read_macros(field: str, value: object) -> tuple[str, ...] | None:
    if isinstance(value, Mapping):
        return tuple(_define(field, name, body) for name, body in value.items()) or None
    if not _is_list(value):
        return _read_texts(field, value)
    if isinstance(value, tuple) and _is_pair(value):
        return (_define(field, *value),)
    return tuple(_define(field, *item) if _is_pair(item) else string(field, item) for item in value) or None


def _read_modules(field: str, value: object) -> tuple[tuple[str, str | bytes], ...] | None:
    if value is False:
        return None
    shape = f"{field} takes a list of (name, source) pairs, where a source is str or bytes"
    if not _is_list(value):
        raise InputTypeError(f"{shape}, not {type(value).__name__}.")
    modules = []
    for index, item in enumerate(value):
        name, source = item if _is_list(item) and len(item) == 2 else (None, None)
        if not isinstance(source, str | bytes | bytearray):
            raise InputTypeError(f"{shape}; item {index} is not one.")
        if not source:
            raise InputError(f"The source of {name!r} in {field} is empty.")
        if isinstance(source, bytearray):
            source = bytes(source)
        modules.append((string(field, name), source))
    return tuple(modules) or None


SWITCH = Kind(read_truth, None)
BOOLEAN = Kind(read_truth, _TRUTH.get)
NUMBER = Kind(_read_number, _parse_number)
THREADS = Kind(_read_threads, _parse_number)
REPORT_FILE = Kind(_read_report_file, str)
TEXT = Kind(string, str)
TEXTS = Kind(_read_texts, lambda text: (text,), repeats=True)
ASSEMBLER_FLAGS = Kind(_read_assembler_flags, lambda text: (text,), repeats=True)
MACROS = Kind(_read_macros, lambda text: (text,), repeats=True)
MODULES = Kind(_read_modules, None)
ARCH = Kind(lambda field, value: parse_arch(value, field), arch_named)


# What a row of the option table can say. The rows are the fields of `ProgramOptions` and `LinkerOptions`.

_Class = TypeVar("_Class", bound=type)


class Effect(enum.StrEnum):
    """What an option does besides shaping the code."""

    READS_HEADERS = enum.auto()
    """The result depends on files that the option points at."""
    USES_PCH = enum.auto()
    """The compile reads or writes a precompiled header, which no cache can follow."""
    NAMES_PCH = enum.auto()
    """It names a precompiled header, which only the process that made it can use."""
    SIDE_EFFECT = enum.auto()
    """The build writes a file or reports times, which a cached result would not."""
    RECORDS_DIRECTORY = enum.auto()
    """NVRTC's output records the working directory."""
    REPORTS = enum.auto()
    """It can ask for a report, which a result from the driver's own cache would lack."""
    NO_FLAG = enum.auto()
    """It has a value that no flag shows, and that can change the outcome. So the cache key has the value itself."""
    OWN_THREADS = enum.auto()
    """The library parses PTX on threads of its own, which follow the locale of the process."""


class OnDriver(enum.Enum):
    """What the driver's linker does about an option that has no CUjit_option."""

    REFUSED = enum.auto()
    IGNORED = enum.auto()
    HONOURED = enum.auto()


class Spelling(NamedTuple):
    """How one library writes an option.

    `flag` is followed by the value, and `short` is another name for it that `extra_flags` may use.
    `truth` spells False and True, where the library's usual words do not apply.
    Flags are passed in the order of the fields, except that one may `follow` another field, as it does in cuda.core.
    """

    flag: str
    short: str | None = None
    truth: tuple[str, str] | None = None
    follows: str | None = None


class Option(NamedTuple):
    doc: str
    kind: Kind
    spellings: Mapping[CompilerBackendType, Spelling]
    driver: int | OnDriver
    since: Release
    effects: frozenset[Effect]
    field_only: bool
    for_ptx: bool
    strictest: Callable[[Iterable[int]], int] | None
    usual: object
    implies: Mapping[str, object]


def option(
    doc: str,
    kind: Kind,
    *effects: Effect,
    nvrtc: str | Spelling | None = None,
    nvvm: str | Spelling | None = None,
    nvjitlink: str | Spelling | None = None,
    driver: int | OnDriver = OnDriver.REFUSED,
    since: Release = (12, 0),
    field_only: bool = False,
    for_ptx: bool = False,
    strictest: Callable[[Iterable[int]], int] | None = None,
    usual: object = None,
    implies: Mapping[str, object] | None = None,
    default: str | None = None,
) -> Any:
    """A dataclass field that carries its row. `doc` is its line in `help()` and in docs/options.md.

    `driver` is the option's number in CUjit_option, if it has one. `since` is the first release that takes it.
    `field_only` bars its flag from `extra_flags`. `for_ptx` passes it on to the linker that
    assembles a PTX program.

    A linker option with `strictest` travels from the compile: that function picks among the values of inputs that
    disagree, and `usual` is its value when it is not set. `implies` gives the options that this one stands for.
    """
    columns = {
        CompilerBackendType.NVRTC: nvrtc,
        CompilerBackendType.NVVM: nvvm,
        CompilerBackendType.NVJITLINK: nvjitlink,
    }
    spellings = {}
    for backend, spelling in columns.items():
        if isinstance(spelling, str):
            spellings[backend] = Spelling(spelling)
        elif spelling is not None:
            spellings[backend] = spelling
    row = Option(
        doc, kind, spellings, driver, since, frozenset(effects), field_only, for_ptx, strictest, usual, implies or {}
    )
    return dataclasses.field(default=default, metadata={"option": row})


@functools.cache
def rows_of(options_class: Any) -> dict[str, Option]:
    return {field.name: field.metadata["option"] for field in dataclasses.fields(options_class)}


@functools.cache
def flag_order(options_class: type, backend: CompilerBackendType) -> dict[str, int]:
    """The fields that have a flag for `backend`, each with its place in the order that the flags are passed."""
    spellings = {field: row.spellings.get(backend) for field, row in rows_of(options_class).items()}
    order = [field for field, spelling in spellings.items() if spelling and not spelling.follows]
    for field, spelling in spellings.items():
        if spelling and spelling.follows:
            order.insert(order.index(spelling.follows) + 1, field)
    return {field: place for place, field in enumerate(order)}


def documented(options_class: _Class) -> _Class:
    """Add each field's line to the docstring of the class."""
    lines = [f"    {field}: {row.doc}" for field, row in rows_of(options_class).items()]
    options_class.__doc__ = "\n".join([options_class.__doc__ or "", *lines])
    return options_class


def describe(options: Any) -> str:
    """A repr that leaves out the many fields that are not set."""
    values = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    shown = [f"{name}={value!r}" for name, value in values.items() if value is not None]
    return f"{type(options).__name__}({', '.join(shown)})"
