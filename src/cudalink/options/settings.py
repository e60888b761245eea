"""Settings: a checked, unchanging copy of one options object, and the flags that it becomes.

Users fill in a `ProgramOptions` or a `LinkerOptions`, which takes values in many forms and can be changed later. The
rest of cudalink never looks at that object. It asks a `Settings`, in which each value has been checked and has one
form.

Users can also pass raw flags in `extra_flags`. Those reach the library as written, but `Settings` reads them too, so
that cudalink's decisions treat `extra_flags=["-Iinc"]` like `include_path="inc"`.

cudalink's own code names options by strings. A name that neither options class has raises KeyError, so that a typo
cannot pass for an option that is not set.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from cudalink.errors import InputError, InputTypeError
from cudalink.formats.text import encode
from cudalink.options.table import SWITCH, Effect, OnDriver, Option, flag_order, is_cuda_core, read_truth, rows_of
from cudalink.typing import CompilerBackendType

# How each library spells False and True.
_FALSE_AND_TRUE = {
    CompilerBackendType.NVRTC: ("false", "true"),
    CompilerBackendType.NVVM: ("0", "1"),
    CompilerBackendType.NVJITLINK: ("0", "1"),
}
_UNCACHEABLE_EFFECTS = (Effect.SIDE_EFFECT, Effect.USES_PCH)
# These flags have no field, or are meant for ptxas. They read or write files, or report times, and a cached result
# would do none of that.
_UNCACHEABLE_FLAGS = frozenset((
    "Xcudafe", "apply-controls", "dump", "fdevice-time-trace", "keep", "o", "optf", "options-file", "output-file",
    "save-temps", "time",
))  # fmt: skip
# -Xcudafe passes a flag on to NVRTC's C++ front end. These few touch no file and write no report, so can be cached.
_CACHEABLE_FRONT_END_FLAG = (
    r"-Xcudafe=--(diag_[a-z]+|lossy_conversion_warning|promote_warnings|pending_instantiations)(=[\w,]+)?"
)


class OptionFlag(NamedTuple):
    """One argument for a native library.

    Attributes:
        field: The option that the argument came from, so that an error about the argument can name the option.
        text: The argument, such as "--ftz=true".
    """

    field: str
    text: str


class ExtraFlag(NamedTuple):
    """One flag that the user put in `extra_flags`.

    Attributes:
        words: The flag as it was written, such as ("-I", "inc") or ("-Iinc",).
        name: The flag without its dashes and its value, such as "I".
        field: The option that the flag sets, such as "include_path". None if no option has this flag.
        value: The value for that option. None if the value cannot be read, which the library will then report.
    """

    words: tuple[str, ...]
    name: str
    field: str | None = None
    value: Any = None


class Settings:
    """The checked values of one options object. Never change one: `with_fields` and `without` return copies.

    Every method that asks about an option accepts the options of both classes, because some code serves compiles and
    links alike. An option of the other class is simply not set.

    Attributes:
        options_class: `ProgramOptions` or `LinkerOptions`.
        fields: The options that the user set as fields. Flags are rendered from these, because `extra_flags` are
            passed on as written.
        extra: The flags in `extra_flags`, parsed.
        values: `fields`, together with the options that `extra` sets. `get` and `is_on` read these, and most decisions
            use them. Code reads `fields` for an option that `extra_flags` cannot set, or is not meant to set.
    """

    __slots__ = ("_flagless", "_hash", "_having", "_rendered", "_rows", "extra", "fields", "options_class", "values")

    def __init__(self, options_class: type, fields: Mapping[str, Any]) -> None:
        """Make settings from values that have already been checked. To check a user's options, use `read`."""
        self._rows = rows_of(options_class)
        self.options_class = options_class
        self.fields: Mapping[str, Any] = _OptionValues(fields)
        self.extra: tuple[ExtraFlag, ...] = ()
        self.values: Mapping[str, Any] = self.fields
        if "extra_flags" in fields:
            self.extra = read_extra_flags(fields["extra_flags"], options_class)
            self.values = self._fields_with_extra_flags()
        # Every cache hit asks the same few questions, so their answers are remembered.
        self._having: dict[tuple[Effect, ...], list[str]] = {}
        self._rendered: dict[tuple[object, ...], list[OptionFlag]] = {}
        self._flagless: list[str] | None = None
        self._hash: int | None = None

    @staticmethod
    def read(options: object, options_class: type) -> Settings:
        """Check and copy a user's options: our object, cuda.core's, a dict of fields, or None.

        Raises InputError or InputTypeError for a value that its option does not take.
        """
        checked = []
        rows = rows_of(options_class)
        given = given_fields(options, options_class)
        for field, value in given.items():
            read_value = rows[field].kind.read
            # False leaves an option unset, unless the option is a boolean.
            if value is False and read_value is not read_truth:
                continue
            if (value := read_value(field, value)) is not None:
                checked.append((field, value))
        # Whole modules of IR are too large to be kept alive by `_shared_settings`.
        if "extra_sources" in given:
            return Settings(options_class, dict(checked))
        return _shared_settings(options_class, tuple(checked))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Settings) and (self.options_class, self.fields) == (other.options_class, other.fields)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash(frozenset(self.fields.items()))
        return self._hash

    def __repr__(self) -> str:
        return f"Settings({self.options_class.__name__}, {self.fields!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return Settings, (self.options_class, dict(self.fields))

    def get(self, field: str) -> Any:
        """Return the value of an option, or None if the option is not set."""
        return _unchecked_get(self.values, field, _NONE_FOR_OPTION[field])

    def is_on(self, field: str) -> bool:
        """Return whether an option is set to a true value."""
        return bool(_unchecked_get(self.values, field, _NONE_FOR_OPTION[field]))

    def texts(self, field: str) -> tuple[str, ...]:
        """Return the values of an option that takes several, such as `include_path`. They are () if it is not set."""
        return tuple(self.get(field) or ())

    def row(self, field: str) -> Option:
        """Return what the option table says about an option of these settings' own class."""
        return self._rows[field]

    def with_fields(self, **changes: object) -> Settings:
        """Return a copy with these fields set. The values are not checked, so give them in their checked form."""
        self._require_own_options(changes)
        return Settings(self.options_class, {**self.fields, **changes})

    def without(self, *names: str) -> Settings:
        """Return a copy with these options unset, both in the fields and in `extra_flags`."""
        for name in names:
            _require_option(name)
        fields = {field: value for field, value in self.fields.items() if field not in names}
        if self.extra:
            fields["extra_flags"] = tuple(word for flag in self.extra if flag.field not in names for word in flag.words)
        return Settings(self.options_class, fields)

    def having(self, *effects: Effect) -> list[str]:
        """Return the options that are set to anything but False, and that have at least one of these effects."""
        if effects not in self._having:
            self._having[effects] = [
                field
                for field, value in self.values.items()
                if value is not False and not self._rows[field].effects.isdisjoint(effects)
            ]
        return self._having[effects].copy()

    def flagless_values(self) -> list[str]:
        """Return "field=value" for each option that can change the result although no flag shows it.

        A cache key is made from the flags, so it needs these as well. An example is "fallbacks=False".
        """
        if self._flagless is None:
            flagless = [field for field in self.values if Effect.NO_FLAG in self._rows[field].effects]
            self._flagless = sorted(f"{field}={self.values[field]}" for field in flagless)
        return self._flagless.copy()

    def asked(self) -> list[str]:
        """Return the fields that are set, in the table's order, without the switches that are off."""
        asked = {field for field, value in self.fields.items() if value or self._rows[field].kind is not SWITCH}
        return [field for field in self._rows if field in asked]

    def treated_by_driver(self, treatment: OnDriver) -> list[str]:
        """Return the fields that are set and that the driver's linker treats in this way, such as by refusing them."""
        return [field for field in self.asked() if self._rows[field].driver is treatment]

    def first_uncacheable_option(self) -> str | None:
        """Return the first option or flag that keeps the build from being cached, or None if there is none.

        Such an option writes a file, reports times, or reads a file that the cache does not track.
        """
        if fields := self.having(*_UNCACHEABLE_EFFECTS):
            return fields[0]
        ptxas_options = self.get("ptxas_options")
        if not self.extra and not ptxas_options:
            return None
        flags = [flag.words[0] for flag in self.extra if flag.field is None]
        for value in ptxas_options or ():
            flags += value.replace(",", " ").split()
        for flag in flags:
            # "@file" reads more flags from a file.
            if flag.startswith("@") or flag_name(flag) in _UNCACHEABLE_FLAGS:
                return flag
        return None

    def check_extra_flags(self) -> None:
        """Raise InputError if `extra_flags` has a flag that must be given as a field, such as the architecture."""
        for flag in self.extra:
            if flag.field and self._rows[flag.field].field_only:
                raise InputError(f"extra_flags has {flag.words[0]!r}; set the option {flag.field}= instead.")

    def render(self, backend: CompilerBackendType, **overrides: object) -> list[OptionFlag]:
        """Return the flags for one library: the flags of the fields, followed by `extra_flags` as they were written.

        `overrides` replace fields. They carry what cudalink decides itself, such as `arch`.
        """
        question = (backend, *overrides.items())
        flags = self._rendered.get(question)
        if flags is None:
            flags = self._rendered[question] = self._render(backend, overrides)
        return flags.copy()

    def _render(self, backend: CompilerBackendType, overrides: Mapping[str, object]) -> list[OptionFlag]:
        self._require_own_options(overrides)
        fields = {**self.fields, **overrides}
        flags = []
        places = flag_order(self.options_class, backend)
        for field in sorted(fields.keys() & places.keys(), key=places.__getitem__):
            for text in _spell(self._rows[field], backend, fields[field]):
                flags.append(OptionFlag(field, text))
        for extra in self.extra:
            flags += [OptionFlag("extra_flags", word) for word in extra.words]
        return flags

    def _fields_with_extra_flags(self) -> Mapping[str, Any]:
        values = _OptionValues(self.fields)
        for flag in self.extra:
            if flag.field is None or flag.value is None:
                continue
            if self._rows[flag.field].kind.repeats:
                values[flag.field] = values.get(flag.field, ()) + flag.value
            else:
                values[flag.field] = flag.value
        return values

    def _require_own_options(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self._rows:
                raise KeyError(f"{name!r} is not an option of {self.options_class.__name__}.")


@functools.lru_cache(maxsize=256)
def _shared_settings(options_class: type, checked: tuple[tuple[str, object], ...]) -> Settings:
    """Return one Settings for all options objects with the same checked values, so that they share its answers.

    Checked values are immutable, and each option's value has one type. So values that compare equal, which 1 and True
    would, also give the same flags.
    """
    return Settings(options_class, dict(checked))


def given_fields(options: object, options_class: type) -> dict[str, Any]:
    """Return the fields of a user's options that are not None, unchecked and as the user wrote them."""
    if not isinstance(options, options_class):
        if options is None or isinstance(options, dict):
            options = options_class(**options or {})
        elif not is_cuda_core(options, options_class.__name__):
            takes_flags = isinstance(options, list | tuple) and hasattr(options_class, "from_flags")
            hint = " For a list of flags, use ProgramOptions.from_flags." if takes_flags else ""
            raise InputTypeError(f"options must be a {options_class.__name__}, not {type(options).__name__}.{hint}")
    rows = rows_of(options_class)
    # A dataclass with slots keeps its fields out of vars().
    has_slots = hasattr(options, "__slots__")
    attributes = {field: getattr(options, field, None) for field in rows} if has_slots else vars(options)
    if type(options) is options_class and len(attributes) > len(rows):
        from cudalink.options.spelling import warn_about_misspelt_attributes

        warn_about_misspelt_attributes(attributes.keys() - rows.keys(), options_class)
    return {field: given for field, given in attributes.items() if given is not None and field in rows}


def encode_flags(flags: Iterable[OptionFlag]) -> list[bytes]:
    """Return the flags as the bytes that a native library takes."""
    return [encode(flag.text) for flag in flags]


def _spell(row: Option, backend: CompilerBackendType, value: Any) -> list[str]:
    """Return the arguments that give one option this value. A switch that is off needs none."""
    spelling = row.spellings[backend]
    if row.kind.repeats:
        return [f"{spelling.flag}{item}" for item in value]
    if not isinstance(value, bool):
        return [f"{spelling.flag}{value}"]
    if spelling.flag.endswith("="):
        words = spelling.truth or _FALSE_AND_TRUE[backend]
        return [spelling.flag + words[value]]
    if value:
        return [spelling.flag]
    return []


# Checking the option names that cudalink's own code uses.


def _require_option(name: str) -> None:
    """Raise KeyError unless ProgramOptions or LinkerOptions has an option of this name."""
    # Both of these modules import this module.
    from cudalink.options.linker import LinkerOptions
    from cudalink.options.program import ProgramOptions

    if name not in rows_of(ProgramOptions) and name not in rows_of(LinkerOptions):
        raise KeyError(f"{name!r} is not an option of ProgramOptions or LinkerOptions.")


class _NoneForOption(dict[str, None]):
    """Gives None for the name of any option, and raises KeyError for any other name.

    Each name is checked once. After that the check is a plain dict lookup, which is cheap enough for a cache hit.
    """

    def __missing__(self, name: str) -> None:
        _require_option(name)
        self[name] = None


_NONE_FOR_OPTION = _NoneForOption()
_unchecked_get: Any = dict.get


class _OptionValues(dict[str, Any]):
    """A dict from option names to values, whose `get` and `in` raise KeyError for a name that is not an option."""

    __slots__ = ()

    def get(self, name: str, default: Any = None, /) -> Any:
        _NONE_FOR_OPTION[name]  # This raises for a name that is not an option.
        return _unchecked_get(self, name, default)

    def __contains__(self, name: Any) -> bool:
        _NONE_FOR_OPTION[name]  # This raises for a name that is not an option.
        return dict.__contains__(self, name)


# Reading `extra_flags`.


def read_extra_flags(words: Sequence[str], options_class: type) -> tuple[ExtraFlag, ...]:
    """Group a list of words into flags, and find the option and the value that each flag stands for."""
    rest = iter(word.strip() for word in words)
    return tuple(_read_extra_flag(word, rest, options_class) for word in rest)


def _read_extra_flag(word: str, rest: Iterator[str], options_class: type) -> ExtraFlag:
    """Read the flag that starts with `word`. Its value may follow "=" or a space, or be the next word of `rest`."""
    fields = fields_by_flag_name(options_class)
    name = flag_name(word)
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
        # A switch takes no value, so -Gx is not -G.
        if is_joined:
            return unknown
        return ExtraFlag((word,), name, field, True)
    words: tuple[str, ...] = (word,)
    text = word.lstrip("-").removeprefix(name)
    if not text and (following := next(rest, None)) is not None:
        words += (following,)
        text = following
    value = parse(text.lstrip().removeprefix("="))
    if is_joined and value is None:
        return unknown._replace(words=words)
    return ExtraFlag(words, name, field, value)


def flag_name(flag: str) -> str:
    """Return a flag without its dashes and its value: "ftz" for "--ftz=true".

    A front-end flag that can be cached gives its own name, such as "diag_suppress", and not "Xcudafe".
    """
    if flag.startswith("-Xcudafe") and (match := re.fullmatch(_CACHEABLE_FRONT_END_FLAG, flag)):
        return match[1]
    return re.split(r"[= ]", flag.strip().lstrip("-"), maxsplit=1)[0]


@functools.cache
def fields_by_flag_name(options_class: type) -> dict[str, str]:
    """Return a dict from the name of each flag, long or short and of any library, to its field."""
    fields = {}
    for field, row in rows_of(options_class).items():
        for spelling in row.spellings.values():
            for flag in filter(None, (spelling.flag, spelling.short)):
                fields[flag_name(flag)] = field
    return fields
