"""Checking option values, and copying them into a form that cannot change."""

from __future__ import annotations

import operator
import os

from cudalink.errors import InputError, InputTypeError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Mapping
    from typing import Any

    Values = dict[str, Any]
    Rule = tuple[Callable[[str, Any], Any], str]

OFF = object()
"""What a reader returns for a value that asks for nothing."""


def switch(field: str, value: object) -> bool:
    """A flag that is present or absent."""
    if isinstance(value, str | bytes | list | tuple):
        raise InputTypeError(f"{field} takes True, False or None, not {value!r}.")
    return bool(value)


def boolean(field: str, value: object) -> bool:
    """A flag that is spelled out for both True and False."""
    return switch(field, value)


def number(field: str, value: Any) -> object:
    if value is False:
        return OFF
    if isinstance(value, str) and value.isascii() and value.isdigit():
        return int(value)
    if value is True or not hasattr(value, "__index__"):
        raise InputTypeError(f"{field} takes an int, not {value!r}.")
    return operator.index(value)


def string(field: str, value: object) -> str:
    if type(value) is str and "\0" not in value:
        return value
    if isinstance(value, (str, int)) and not isinstance(value, bool):
        result = str(value)
    elif isinstance(value, (bytes, os.PathLike)):
        result = os.fsdecode(value)
    else:
        raise InputTypeError(f"{field} takes a str or a path, not {value!r}.")
    if "\0" in result:
        raise InputError(f"{field}={result!r} contains a NUL character; remove it.")
    return result


def text(field: str, value: object) -> object:
    return OFF if value is False else string(field, value)


def texts(field: str, value: object) -> object:
    """One value or several: the flag is repeated."""
    items = value if isinstance(value, list | tuple) else [] if value is False else [value]
    return tuple(string(field, item) for item in items) or OFF


def macros(field: str, value: object) -> object:
    """Like `texts`, except that a pair is a name and its value."""

    def is_pair(item: Any) -> bool:
        return len(item) == 2 and "=" not in str(item[0]) and not any(isinstance(part, list | tuple) for part in item)

    def spell(item: object) -> object:
        return (
            "=".join(string(field, part) for part in item) if isinstance(item, list | tuple) and is_pair(item) else item
        )

    if isinstance(value, tuple) and is_pair(value):
        value = [value]
    return texts(field, [spell(item) for item in value] if isinstance(value, list | tuple) else value)


def snapshot(options: object, cls: Any, rules: Mapping[str, Rule]) -> Values:
    """The fields that are set, checked and copied. `options` is ours, cuda.core's, a dict of fields or None."""
    if options is None or isinstance(options, dict):
        options = cls(**options or {})
    elif not isinstance(options, cls) and not is_cuda_core(options, cls.__name__):
        raise InputTypeError(f"options must be a {cls.__name__}, not {type(options).__name__}.")
    values = {}
    for field, value in vars(options).items():
        if value is not None and field in rules and (value := rules[field][0](field, value)) is not OFF:
            values[field] = value
    return values


def is_cuda_core(instance: object, class_name: str) -> bool:
    return any(c.__name__ == class_name and c.__module__.startswith("cuda.core") for c in type(instance).__mro__)


def render(values: Values, rules: Mapping[str, Rule], spelling: tuple[str, str]) -> list[str]:
    """The flags for `values`, in the order of `rules`. `spelling` is how the library writes False and True."""
    flags: list[str] = []
    for field, (reader, flag) in rules.items():
        if field not in values or not flag:
            continue
        value = values[field]
        if reader is switch:
            flags += [flag] * value
        elif reader is boolean:
            flags.append(flag + spelling[value])
        else:
            flags += [f"{flag}{item}" for item in (value if isinstance(value, tuple) else (value,))]
    return flags


def extra_flags(values: Values, reserved: Mapping[str, str]) -> tuple[str, ...]:
    """The user's own flags. Those in `reserved` change what has to be checked, so they must be given as fields."""
    flags = tuple(flag.strip() for flag in values.get("extra_flags", ()))
    for flag in flags:
        if field := reserved.get(flag.lstrip("-").replace(" ", "=").partition("=")[0]):
            raise InputError(f"extra_flags has {flag!r}; set the option {field}= instead.")
    return flags


def field_of(flag: str, rules: Mapping[str, Rule]) -> str:
    """The field that a flag came from."""
    name = flag.partition("=")[0]
    return next((field for field, rule in rules.items() if rule[1] and rule[1].rstrip("=") == name), "extra_flags")


def encode(flags: Iterable[str]) -> list[bytes]:
    return [flag.encode("utf-8", "surrogateescape") for flag in flags]
