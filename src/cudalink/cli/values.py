"""The kinds of value that the flags of compile and link take, and how nvcc splits text into lists and words."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from typing import NamedTuple

_STRING = r'"(?:\\.|[^"\\])*"'
# A string that is never closed takes the rest of the text, so that no quote is looked at twice.
_STRING_OR_REST = _STRING + "?"
_DEFINITION = r"(?s)[^\W\d][\w$]*(\([^()]*\))?(=.*)?"
# On Windows, a backslash is part of a path unless a quote follows it.
_ESCAPE = r'\\(")' if os.name == "nt" else r"\\(.)"


class Value(NamedTuple):
    """`read` gives the items in a flag's value, or raises ValueError. `shown` stands for the value in the help.

    A flag whose value is `optional` takes the next word only if that matches this pattern, and is `default` otherwise.
    """

    shown: str
    read: Callable[[str], Sequence[object]] = lambda text: [text]
    optional: str | None = None
    default: str = ""


def _split_at_commas(text: str) -> list[str]:
    """A comma does not count between double quotes, or after a backslash."""
    items: list[list[str]] = [[]]
    for part in re.findall(rf'(?s){_STRING_OR_REST}|\\[,"]|.', text):
        if part == ",":
            items.append([])
        else:
            items[-1].append('"' if part == '\\"' else part.replace("\\,", ","))
    return list(map("".join, items))


def _items(text: str) -> list[str]:
    return [item.lstrip() for item in _split_at_commas(text) if item.strip()]


def _is_definition(text: str) -> bool:
    code = re.sub(_STRING_OR_REST, "", text)
    return re.fullmatch(_DEFINITION, text) is not None and code.count("(") == code.count(")")


def _macros(text: str) -> list[str]:
    """One definition can have commas of its own, as T=Pair<1,2> does. Its parts are then no definitions."""
    items = _items(text)
    if all(map(_is_definition, items)):
        return items
    return [",".join(_split_at_commas(text))]


def paths(text: str, folders: Sequence[str] = ()) -> list[str]:
    """One path can have commas of its own. It then exists, here or in one of the folders, and its parts do not."""

    def exists(path: str) -> bool:
        return any(os.path.exists(os.path.join(folder, path)) for folder in ("", *folders))

    items = [item.replace('"', "") for item in _items(text)]
    if exists(text) and not all(map(exists, items)):
        return [text]
    return items


def _assembler_flags(text: str) -> list[str]:
    return " ".join(_items(text)).replace('"', "").split()


def _front_end_flags(text: str) -> list[str]:
    """NVRTC shows the numbers of diagnostics without being asked."""
    flags = re.split(r"(?<![,\s])[,\s]++(?=-)", text.replace('"', "").strip())
    return [re.sub(r"^(--diag_\w+)\s+", r"\1=", flag) for flag in flags if flag != "--display_error_number"]


def _host_flags(text: str) -> list[str]:
    """nvcc puts these in a command for the shell."""
    line = " ".join(_items(text))
    try:
        return shlex.split(line.replace("\\", "\\\\") if os.name == "nt" else line)
    except ValueError:
        return line.split()


def words_of_file(text: str) -> list[str]:
    """The words of an options file. Only double quotes group, and a quote that is to stay is escaped twice."""
    text = text.replace("\\\n", " ")
    words = re.findall(rf'(?s)(?:{_ESCAPE.replace("(", "(?:")}|{_STRING}|[^\s"])+|"', text)
    if '"' in words:
        raise ValueError("has a double quote that is never closed")
    return [re.sub(r'(?<!\\)"', "", re.sub(_ESCAPE, r"\1", word)) for word in words]


def _number(text: str) -> list[int]:
    """As in C, a number may be octal or hexadecimal."""
    if re.fullmatch("0[0-7]+", text):
        return [int(text, 8)]
    if re.fullmatch("0[xX][0-9a-fA-F]+", text):
        return [int(text, 16)]
    if re.fullmatch(r"\s*\+?\d+\s*", text):
        return [int(text)]
    raise ValueError("a whole number, from 0")


def one_of(*choices: str) -> Value:
    def read(text: str) -> list[str]:
        if text not in choices:
            raise ValueError(" or ".join(choices))
        return [text]

    return Value("|".join(choices), read)


def _truth(text: str) -> list[bool]:
    return [word == "true" for word in one_of("true", "false").read(text)]


TEXT = Value("TEXT")
NAME = Value("NAME")
FILE = Value("FILE")
FOLDER = Value("DIR")
NUMBER = Value("N", _number)
TRUTH = Value("true|false", _truth)
FILES = Value("FILE,...", paths)
FOLDERS = Value("DIR,...", paths)
NAMES = Value("NAME,...", _items)
MACROS = Value("NAME[=VALUE],...", _macros)
ASSEMBLER_FLAGS = Value("FLAG,...", _assembler_flags)
FRONT_END_FLAGS = Value("FLAG,...", _front_end_flags)
HOST_FLAGS = Value("FLAG,...", _host_flags)
# NVRTC reads these lists itself.
DIAGNOSTICS = Value("N,...")
