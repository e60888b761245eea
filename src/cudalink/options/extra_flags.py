"""Reading `extra_flags`, so that a flag there counts as its field does."""

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from cudalink.options.table import rows_of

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
