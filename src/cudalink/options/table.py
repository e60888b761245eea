"""The parts that the option table is made of.

The table's rows are the fields of `ProgramOptions` and `LinkerOptions`. Each field is declared by a call of `option`,
which attaches an `Option` record to the field, and `rows_of` gives those records back. The second half of this module
defines the kinds of value that options take, such as SWITCH and TEXTS.
"""

import dataclasses
import enum
import functools
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard, TypeVar

from cudalink.arch import Release, parse_arch, try_parse_arch
from cudalink.errors import InputError, InputTypeError
from cudalink.typing import CompilerBackendType

# The types that users may give for options.
ArchLike = str | int | tuple[int, int] | tuple[int, int, str]
Text = str | os.PathLike[str]
Texts = Text | Sequence[Text]
MacroValue = str | int | float
Macro = str | tuple[str, MacroValue]

_Class = TypeVar("_Class", bound=type)

_BOOLEAN_WORDS = {"true": True, "1": True, "false": False, "0": False}


class Effect(enum.StrEnum):
    """What an option does besides shaping the code."""

    READS_HEADERS = enum.auto()
    """The result depends on files that the option points at."""
    USES_PCH = enum.auto()
    """The compile reads or writes a precompiled header, whose contents no cache can track."""
    NAMES_PCH = enum.auto()
    """The option names a precompiled header, which only the process that made it can use."""
    SIDE_EFFECT = enum.auto()
    """The build writes a file or reports times, which a cached result would not."""
    RECORDS_DIRECTORY = enum.auto()
    """NVRTC's output records the working directory."""
    REPORTS = enum.auto()
    """The option can ask for a report, which a result from the driver's own cache would lack."""
    NO_FLAG = enum.auto()
    """The option can change the result in a way that no flag shows, so the cache key includes its value."""
    OWN_THREADS = enum.auto()
    """The library parses PTX on threads of its own, which follow the locale of the process."""


class OnDriver(enum.Enum):
    """What happens to an option that the driver's linker has no CUjit_option for, when that linker is in use."""

    REFUSED = enum.auto()
    """The link raises an error."""
    IGNORED = enum.auto()
    """The link goes ahead without the option, and warns."""
    HONOURED = enum.auto()
    """cudalink handles the option itself, so the link neither raises nor warns."""


class Spelling(NamedTuple):
    """How one library writes an option.

    Attributes:
        flag: The text that comes before the value, such as "--ftz=". For a switch, it is the whole flag.
        short: Another name of the flag, which users may write in `extra_flags`.
        truth: The words for False and True, where they differ from the library's usual words.
        follows: The field after whose flag this flag is passed, to match cuda.core's order. Other flags are passed in
            the order of the fields.
    """

    flag: str
    short: str | None = None
    truth: tuple[str, str] | None = None
    follows: str | None = None


class ValueKind(NamedTuple):
    """One kind of value that options take, such as a number or a list of paths.

    Attributes:
        read: Takes a field's name and the user's value. It checks the value and returns an immutable copy, or None if
            the value asks for nothing, as an empty list does.
        parse: Takes the text after the flag in `extra_flags`, and returns the value, or None if the text is not valid.
            A kind with no `parse` is a *switch*: its flag stands alone, and False leaves the flag out.
        repeats: Whether the value is a tuple, whose flag is passed once for each item.
    """

    read: Callable[[str, object], object]
    parse: Callable[[str], object] | None
    repeats: bool = False


class Option(NamedTuple):
    """One row of the option table.

    Attributes:
        doc: The option's line in `help()` and in docs/options.md.
        kind: How the option's value is checked.
        spellings: The option's flag, for each library that has one.
        driver: The option's number in the driver's CUjit_option, or else what happens to it on the driver's linker.
        since: The first CUDA release that takes the option.
        effects: What the option does besides shaping the code.
        field_only: Whether the option's flag is refused in `extra_flags`.
        for_ptx: Whether a Program of PTX passes the option on to the linker that assembles it.
        for_nvvm: Whether NVVM IR takes the option although libNVVM has no flag for it. cudalink or the link honours it.
        strictest: Set for a linker option that propagates from the compiles of the inputs. This function chooses the
            value when the inputs disagree.
        usual: The value that an option which propagates has when it is not set.
        implies: The values of other options that this option stands for.
    """

    doc: str
    kind: ValueKind
    spellings: Mapping[CompilerBackendType, Spelling]
    driver: int | OnDriver
    since: Release
    effects: frozenset[Effect]
    field_only: bool
    for_ptx: bool
    for_nvvm: bool
    strictest: Callable[[Iterable[int]], int] | None
    usual: object
    implies: Mapping[str, object]


def option(
    doc: str,
    kind: ValueKind,
    *effects: Effect,
    nvrtc: str | Spelling | None = None,
    nvvm: str | Spelling | None = None,
    nvjitlink: str | Spelling | None = None,
    driver: int | OnDriver = OnDriver.REFUSED,
    since: Release = (12, 0),
    field_only: bool = False,
    for_ptx: bool = False,
    for_nvvm: bool = False,
    strictest: Callable[[Iterable[int]], int] | None = None,
    usual: object = None,
    implies: Mapping[str, object] | None = None,
    default: str | None = None,
) -> Any:
    """Return a dataclass field that carries one row of the table. `Option` describes the arguments.

    `nvrtc`, `nvvm` and `nvjitlink` are the option's spellings, where a str is short for `Spelling(flag)`. `default` is
    the default value of the field.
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
        doc,
        kind,
        spellings,
        driver,
        since,
        frozenset(effects),
        field_only,
        for_ptx,
        for_nvvm,
        strictest,
        usual,
        implies or {},
    )
    return dataclasses.field(default=default, metadata={"option": row})


@functools.cache
def rows_of(options_class: Any) -> dict[str, Option]:
    """Return the table of `ProgramOptions` or `LinkerOptions`, as a dict from each field's name to its row."""
    return {field.name: field.metadata["option"] for field in dataclasses.fields(options_class)}


@functools.cache
def flag_order(options_class: type, backend: CompilerBackendType) -> dict[str, int]:
    """Return the fields that have a flag for `backend`, each with its position in the order that flags are passed."""
    spellings = {field: row.spellings.get(backend) for field, row in rows_of(options_class).items()}
    order = [field for field, spelling in spellings.items() if spelling and not spelling.follows]
    for field, spelling in spellings.items():
        if spelling and spelling.follows:
            order.insert(order.index(spelling.follows) + 1, field)
    return {field: place for place, field in enumerate(order)}


def documented(options_class: _Class) -> _Class:
    """Decorate an options class: list each field, with its `doc`, under "Args:" in the docstring of the class."""
    # Python 3.13 and newer remove the indentation of docstrings, and `python -OO` removes them altogether.
    before, heading, after = (options_class.__doc__ or "").partition("Args:\n")
    indent = before.rpartition("\n")[2]
    lines = [f"{indent}    {field}: {row.doc}\n" for field, row in rows_of(options_class).items()]
    options_class.__doc__ = "".join([before, heading, *lines, after])
    return options_class


def checking_keywords(options_class: _Class) -> _Class:
    """Decorate an options class, so that a keyword that is not one of its fields gets an error with a suggestion.

    The new constructor also sets all the fields in one step, because setting so many fields one by one would be a tenth
    of a cache hit. That works only while every field is a plain attribute with a constant default.
    """
    generated = vars(options_class)["__init__"]
    defaults = {field.name: field.default for field in dataclasses.fields(options_class)}

    @functools.wraps(generated)
    def __init__(self: Any, /, *values: object, **keywords: object) -> None:
        fields = defaults | keywords
        if len(fields) > len(defaults):
            from cudalink.options.spelling import explain_unknown_option

            raise InputTypeError(explain_unknown_option(min(keywords.keys() - defaults.keys()), options_class))
        is_subclass = type(self) is not options_class
        if values or is_subclass:
            generated(self, *values, **keywords)
        else:
            self.__dict__ = fields
            self.__post_init__()

    options_class.__init__ = __init__  # type: ignore[misc]
    return options_class


class OptionsBase:
    """The `repr` and `==` of both options classes.

    `dataclass` could generate `==`, but compiling that for so many fields would slow down `import cudalink`.
    """

    def __repr__(self) -> str:
        """Show only the fields that are set, because most of the many fields are not."""
        shown = [f"{field}={value!r}" for field, value in _all_fields(self).items() if value is not None]
        return f"{type(self).__name__}({', '.join(shown)})"

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return _all_fields(self) == _all_fields(other)


def _all_fields(options: Any) -> dict[str, object]:
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}


# The kinds of value, and the functions that check them. `ValueKind.read` says what each of these functions does.


def read_string(field: str, value: object) -> str:
    """Return a str, an int, bytes or a path as a str. `field` names the argument in errors."""
    if isinstance(value, (str, int)) and not isinstance(value, bool):
        result = str(value)
    elif isinstance(value, (bytes, os.PathLike)):
        result = os.fsdecode(value)
    else:
        raise InputTypeError(f"{field} takes a str or a path, not {value!r}.")
    if "\0" in result:
        raise InputError(f"{field}={result!r} contains a NUL character; remove it.")
    return result


def _is_list(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, Sequence) and not isinstance(value, (str, bytes, bytearray))


def read_truth(field: str, value: object) -> bool:
    """Return a value as a bool. Text and lists are refused, because "false" would count as true."""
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
    """Read a number of threads. True asks for every core, which the libraries spell as 0."""
    if value is True:
        return 0
    return _read_number(field, value)


def _read_dialect(field: str, value: object) -> str:
    """Read `std`. NVRTC would refuse 17 or "gnu++17" without saying what to write."""
    text = read_string(field, value)
    if not text.startswith("c++") and text[-1:].isdigit():
        year = text[-2:] if text[-2:] in ("03", "11", "14", "17", "20", "23") else "17"
        raise InputError(
            f"{field}={value!r} is not a dialect of C++ that NVRTC knows. Write it as {field}='c++{year}'."
        )
    return text


def _read_report_file(field: str, value: object) -> str:
    """Read the path of a report. True asks for the standard output, which NVRTC spells as "-"."""
    if value is True:
        return "-"
    return read_string(field, value)


def _read_texts(field: str, value: object) -> tuple[str, ...] | None:
    """Read one string or path, or a list of them."""
    if not _is_list(value):
        return (read_string(field, value),)
    return tuple(read_string(field, item) for item in value) or None


def _read_assembler_flags(field: str, value: object) -> tuple[str, ...] | None:
    """Read flags for ptxas, and drop the blank flags, because NVRTC aborts the process on a blank flag."""
    return tuple(filter(str.strip, _read_texts(field, value) or ())) or None


def _is_pair(item: object) -> TypeGuard[Sequence[object]]:
    """Return whether `item` is a macro's name and its value, as ("A", 1) is and ("A=1", "B=2") is not."""
    return _is_list(item) and len(item) == 2 and "=" not in str(item[0]) and not any(map(_is_list, item))


def _macro_definition(field: str, name: object, body: object) -> str:
    """Return "NAME=BODY", or only the name if `body` is None. True and False become 1 and 0."""
    if body is None:
        return read_string(field, name)
    if isinstance(body, float):
        body = repr(float(body))
    elif hasattr(body, "__index__"):
        body = int(operator.index(body))
    return f"{read_string(field, name)}={read_string(field, body)}"


def _read_macros(field: str, value: object) -> tuple[str, ...] | None:
    """Read `define_macro`: one macro, a list of macros, or a dict. A tuple of two is one macro, but a list of two is
    two.
    """
    if isinstance(value, Mapping):
        return tuple(_macro_definition(field, name, body) for name, body in value.items()) or None
    if not _is_list(value):
        return _read_texts(field, value)
    if isinstance(value, tuple) and _is_pair(value):
        return (_macro_definition(field, *value),)
    return (
        tuple(_macro_definition(field, *item) if _is_pair(item) else read_string(field, item) for item in value) or None
    )


def _read_modules(field: str, value: object) -> tuple[tuple[str, str | bytes], ...] | None:
    """Read `extra_sources`, a list of (name, source) pairs."""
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
        modules.append((read_string(field, name), source))
    return tuple(modules) or None


SWITCH = ValueKind(read_truth, None)
BOOLEAN = ValueKind(read_truth, _BOOLEAN_WORDS.get)
NUMBER = ValueKind(_read_number, _parse_number)
THREADS = ValueKind(_read_threads, _parse_number)
REPORT_FILE = ValueKind(_read_report_file, str)
TEXT = ValueKind(read_string, str)
DIALECT = ValueKind(_read_dialect, str)
TEXTS = ValueKind(_read_texts, lambda text: (text,), repeats=True)
ASSEMBLER_FLAGS = ValueKind(_read_assembler_flags, lambda text: (text,), repeats=True)
MACROS = ValueKind(_read_macros, lambda text: (text,), repeats=True)
MODULES = ValueKind(_read_modules, None)
ARCH = ValueKind(lambda field, value: parse_arch(value, field), try_parse_arch)


# Checks of other arguments than options.


def is_cuda_core(instance: object, class_name: str) -> bool:
    """Return whether `instance` is of cuda.core's class of this name, without importing cuda.core."""
    classes = type(instance).__mro__
    return any(cls.__name__ == class_name and cls.__module__.startswith("cuda.core") for cls in classes)


def size_from_environment(variable: str, default: int) -> int:
    """Return the number of bytes that an environment variable gives, or `default` if the variable is unset or empty."""
    text = os.environ.get(variable) or str(default)
    if not (text.isascii() and text.isdigit() and int(text)):
        raise InputError(f"{variable}={text!r} must be a positive whole number of bytes.")
    return int(text)
