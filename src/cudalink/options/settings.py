"""Options that have been checked and copied, and the flags that they become."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from cudalink.errors import InputError, InputTypeError
from cudalink.formats import text
from cudalink.options import extra_flags
from cudalink.options.table import Effect, OnDriver, Option, flag_order, rows_of
from cudalink.options.values import SWITCH, is_cuda_core, read_truth
from cudalink.typing import CompilerBackendType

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
    extra: tuple[extra_flags.ExtraFlag, ...]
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
        extra = extra_flags.read(fields["extra_flags"], options_class)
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
        return next(filter(extra_flags.is_untraceable, flags), None)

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
