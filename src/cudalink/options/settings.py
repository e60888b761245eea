"""Options that have been checked and copied, and the flags that they become."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from cudalink.errors import InputError, InputTypeError
from cudalink.formats import text
from cudalink.options import extra_flags
from cudalink.options.table import Effect, Option, Spelling, flag_order, rows_of
from cudalink.options.values import is_cuda_core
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


@dataclass(frozen=True)
class Settings:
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
        if options is None or isinstance(options, dict):
            options = options_class(**options or {})
        elif not isinstance(options, options_class) and not is_cuda_core(options, options_class.__name__):
            raise InputTypeError(f"options must be a {options_class.__name__}, not {type(options).__name__}.")
        fields = {}
        for field, row in rows_of(options_class).items():
            given = getattr(options, field, None)
            if given is not None and (value := row.kind.read(field, given)) is not None:
                fields[field] = value
        return Settings.of(fields, options_class)

    @staticmethod
    def of(fields: Mapping[str, Any], options_class: type) -> Settings:
        """Make settings from values that have been checked already."""
        extra = extra_flags.read(fields.get("extra_flags", ()), options_class)
        values = dict(fields)
        for flag in extra:
            if flag.field is None or flag.value is None:
                continue
            if isinstance(flag.value, tuple):
                values[flag.field] = values.get(flag.field, ()) + flag.value
            else:
                values[flag.field] = flag.value
        return Settings(options_class, fields, extra, values)

    def with_fields(self, **changes: object) -> Settings:
        return Settings.of({**self.fields, **changes}, self.options_class)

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
        in_force = [field for field, value in self.values.items() if value is not False]
        return [field for field in in_force if any(effect in effects for effect in self.row(field).effects)]

    def untraceable(self) -> str | None:
        """An option or a flag that does something for which a cached result cannot stand in."""
        if fields := self.having(Effect.SIDE_EFFECT, Effect.USES_PCH):
            return fields[0]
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
        for field in flag_order(self.options_class, backend):
            if field in fields:
                spelled = _spell(self.row(field).spellings[backend], fields[field], _TRUTH[backend])
                flags += [Flag(field, flag) for flag in spelled]
        return flags + [Flag("extra_flags", word) for flag in self.extra for word in flag.words]


def _spell(spelling: Spelling, value: object, truth: tuple[str, str]) -> list[str]:
    if isinstance(value, tuple):
        return [f"{spelling.flag}{item}" for item in value]
    if not isinstance(value, bool):
        return [f"{spelling.flag}{value}"]
    if spelling.flag.endswith("="):
        words = spelling.truth or truth
        return [spelling.flag + words[value]]
    if value:
        return [spelling.flag]
    return []


def as_bytes(flags: Iterable[Flag]) -> list[bytes]:
    return [text.encode(flag.text) for flag in flags]
