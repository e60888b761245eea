"""The kinds of value that options take. Each reader checks a value and returns a copy that cannot change.

A reader returns None for a value that asks for nothing. False leaves an option unset, unless it is read as a truth.
"""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeGuard

from cudalink.arch import arch_named, parse_arch
from cudalink.errors import InputError, InputTypeError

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
