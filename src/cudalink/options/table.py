"""What a row of the option table can say. The rows are the fields of `ProgramOptions` and `LinkerOptions`."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from cudalink.arch import Release
from cudalink.options.values import Kind
from cudalink.typing import CompilerBackendType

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
