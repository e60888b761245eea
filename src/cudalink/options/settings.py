"""Options that have been checked and copied, and the flags that they become."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cudalink.errors import InputError, InputTypeError
from cudalink.formats import text
from cudalink.options.table import SWITCH, Effect, OnDriver, Option, flag_order, is_cuda_core, read_truth, rows_of
from cudalink.typing import CompilerBackendType

# Reading `extra_flags`, so that a flag there counts as its field does.

# These flags have no field, or are meant for ptxas. They read or write files, or report times.
_UNTRACEABLE = frozenset((
    "Xcudafe", "apply-controls", "dump", "fdevice-time-trace", "keep", "o", "optf", "options-file", "output-file",
    "save-temps", "time",
))  # fmt: skip
# These flags of the front end touch no file and no report. They go by their own names, so a result can be cached.
_TRACEABLE_IN_FRONT_END = (
    r"-Xcudafe=--(diag_[a-z]+|lossy_conversion_warning|promote_warnings|pending_instantiations)(=[\w,]+)?"
)


class ExtraFlag(NamedTuple):
    """One flag, with its `words` as they were written and its `name` without dashes.

    `field` is the option that it sets, if any. `value` is None if it cannot be read, which the library will report.
    """

    words: tuple[str, ...]
    name: str
    field: str | None = None
    value: Any = None


def name_of(flag: str) -> str:
    if flag.startswith("-Xcudafe") and (match := re.fullmatch(_TRACEABLE_IN_FRONT_END, flag)):
        return match[1]
    return re.split(r"[= ]", flag.strip().lstrip("-"), maxsplit=1)[0]


def is_untraceable(flag: str) -> bool:
    return flag.startswith("@") or name_of(flag) in _UNTRACEABLE


@functools.cache
def _fields_by_name(options_class: type) -> dict[str, str]:
    fields = {}
    for field, row in rows_of(options_class).items():
        for spelling in row.spellings.values():
            for flag in filter(None, (spelling.flag, spelling.short)):
                fields[name_of(flag)] = field
    return fields


def read(words: Sequence[str], options_class: type) -> tuple[ExtraFlag, ...]:
    rest = iter(word.strip() for word in words)
    return tuple(_read_one(word, rest, options_class) for word in rest)


def _read_one(word: str, rest: Iterator[str], options_class: type) -> ExtraFlag:
    """Read the flag that starts with `word`. Its value may follow "=" or a space, or be the next word of `rest`."""
    fields = _fields_by_name(options_class)
    name = name_of(word)
    unknown = ExtraFlag((word,), name)
    # A flag of one letter may be joined to its value, as in -Iinclude.
    is_joined = name not in fields
    if is_joined:
        name = word[1:2]
    if name not in fields or not word.startswith("-"):
        return unknown
    field = fields[name]
    parse = rows_of(options_class)[field].kind.parse
    if parse is None:
        return unknown if is_joined else ExtraFlag((word,), name, field, True)
    words: tuple[str, ...] = (word,)
    text = word.lstrip("-").removeprefix(name)
    if not text and (following := next(rest, None)) is not None:
        words += (following,)
        text = following
    value = parse(text.lstrip().removeprefix("="))
    if is_joined and value is None:
        return unknown._replace(words=words)
    return ExtraFlag(words, name, field, value)


# Options that have been checked and copied, and the flags that they become.

# How each library spells False and True.
_TRUTH = {
    CompilerBackendType.NVRTC: ("false", "true"),
    CompilerBackendType.NVVM: ("0", "1"),
    CompilerBackendType.NVJITLINK: ("0", "1"),
}


class Flag(NamedTuple):
    """One argument for a library, with the field that it came from."""

    field: str
    text: str


class Settings(NamedTuple):
    """What one options object asks for.

    `fields` are those that were set, and `extra` is the reading of `extra_flags`. `values` is the two together, and is
    what every decision rests on. Only flags are made from `fields` alone, because extra flags are passed as written.
    """

    options_class: type
    fields: Mapping[str, Any]
    extra: tuple[ExtraFlag, ...]
    values: Mapping[str, Any]

    @staticmethod
    def read(options: object, options_class: type) -> Settings:
        """`options` is ours, cuda.core's, a dict of fields or None."""
        fields = {}
        rows = rows_of(options_class)
        for field, given in given_fields(options, options_class).items():
            read = rows[field].kind.read
            if given is False and read is not read_truth:
                continue
            if (value := read(field, given)) is not None:
                fields[field] = value
        return Settings.of(fields, options_class)

    @staticmethod
    def of(fields: Mapping[str, Any], options_class: type) -> Settings:
        """Make settings from values that have been checked already."""
        if "extra_flags" not in fields:
            return Settings(options_class, fields, (), fields)
        extra = read(fields["extra_flags"], options_class)
        values = dict(fields)
        for flag in extra:
            if flag.field is None or flag.value is None:
                continue
            if rows_of(options_class)[flag.field].kind.repeats:
                values[flag.field] = values.get(flag.field, ()) + flag.value
            else:
                values[flag.field] = flag.value
        return Settings(options_class, fields, extra, values)

    def with_fields(self, **changes: object) -> Settings:
        return Settings.of({**self.fields, **changes}, self.options_class)

    def without(self, *names: str) -> Settings:
        """The settings with these options unset, in the fields and in `extra_flags`."""
        fields = {field: value for field, value in self.fields.items() if field not in names}
        if self.extra:
            fields["extra_flags"] = tuple(word for flag in self.extra if flag.field not in names for word in flag.words)
        return Settings.of(fields, self.options_class)

    def row(self, field: str) -> Option:
        return rows_of(self.options_class)[field]

    def get(self, field: str) -> Any:
        """The value of an option, or None if it is not set."""
        return self.values.get(field)

    def is_on(self, field: str) -> bool:
        return bool(self.values.get(field))

    def texts(self, field: str) -> tuple[str, ...]:
        """The values of an option that takes several."""
        return tuple(self.values.get(field, ()))

    def having(self, *effects: Effect) -> list[str]:
        """The options in force that have one of these effects."""
        rows = rows_of(self.options_class)
        found = []
        for field, value in self.values.items():
            if value is not False and not rows[field].effects.isdisjoint(effects):
                found.append(field)
        return found

    def flagless_values(self) -> list[str]:
        """The values that can change the outcome although no flag shows them."""
        rows = rows_of(self.options_class)
        return sorted(
            f"{field}={value}" for field, value in self.values.items() if Effect.NO_FLAG in rows[field].effects
        )

    def asked(self) -> list[str]:
        """The fields that ask for something, in the table's order. A switch that is off does not."""
        asked = []
        for field, row in rows_of(self.options_class).items():
            if field in self.fields and (self.fields[field] or row.kind is not SWITCH):
                asked.append(field)
        return asked

    def treated_by_driver(self, treatment: OnDriver) -> list[str]:
        return [field for field in self.asked() if self.row(field).driver is treatment]

    def untraceable(self) -> str | None:
        """An option or a flag that does something for which a cached result cannot stand in."""
        if fields := self.having(Effect.SIDE_EFFECT, Effect.USES_PCH):
            return fields[0]
        if "extra_flags" not in self.values and "ptxas_options" not in self.values:
            return None
        flags = [flag.words[0] for flag in self.extra if flag.field is None]
        for value in self.texts("ptxas_options"):
            flags += value.replace(",", " ").split()
        return next(filter(is_untraceable, flags), None)

    def check_extra_flags(self) -> None:
        """Refuse the flags that choose the kind of output. cudalink sets those itself, from the fields."""
        for flag in self.extra:
            if flag.field and self.row(flag.field).field_only:
                raise InputError(f"extra_flags has {flag.words[0]!r}; set the option {flag.field}= instead.")

    def render(self, backend: CompilerBackendType, **overrides: object) -> list[Flag]:
        """The flags for one library: those of the fields, with `overrides` in their place, then the extra ones."""
        fields = {**self.fields, **overrides}
        flags = []
        places = flag_order(self.options_class, backend)
        for field in sorted(fields.keys() & places.keys(), key=places.__getitem__):
            for spelled in _spell(self.row(field), backend, fields[field]):
                flags.append(Flag(field, spelled))
        for extra in self.extra:
            flags += [Flag("extra_flags", word) for word in extra.words]
        return flags


def given_fields(options: object, options_class: type) -> dict[str, Any]:
    """The fields that are set, as the user wrote them."""
    if options is None or isinstance(options, dict):
        options = options_class(**options or {})
    elif not isinstance(options, options_class) and not is_cuda_core(options, options_class.__name__):
        raise InputTypeError(f"options must be a {options_class.__name__}, not {type(options).__name__}.")
    rows = rows_of(options_class)
    # A dataclass with slots keeps its fields out of vars().
    has_slots = hasattr(options, "__slots__")
    attributes = {field: getattr(options, field, None) for field in rows} if has_slots else vars(options)
    return {field: given for field, given in attributes.items() if given is not None and field in rows}


def _spell(row: Option, backend: CompilerBackendType, value: Any) -> list[str]:
    spelling = row.spellings[backend]
    if row.kind.repeats:
        return [f"{spelling.flag}{item}" for item in value]
    if not isinstance(value, bool):
        return [f"{spelling.flag}{value}"]
    if spelling.flag.endswith("="):
        words = spelling.truth or _TRUTH[backend]
        return [spelling.flag + words[value]]
    if value:
        return [spelling.flag]
    return []


def as_bytes(flags: Iterable[Flag]) -> list[bytes]:
    return [text.encode(flag.text) for flag in flags]
