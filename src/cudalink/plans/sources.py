"""The text and the names that a Program is given, checked and normalised."""

import os
from collections.abc import Mapping
from typing import Any

from cudalink import formats
from cudalink.errors import InputError, InputTypeError
from cudalink.formats import files, text
from cudalink.formats.source import Source
from cudalink.options.settings import Settings
from cudalink.options.values import string

LANGUAGES = {
    **dict.fromkeys((".cu", ".cuh", ".cpp", ".cc", ".cxx", ".c"), "c++"),
    **dict.fromkeys((".ll", ".bc", ".nvvm"), "nvvm"),
    ".ptx": "ptx",
}


def language_of(path: str) -> str | None:
    return LANGUAGES.get(os.path.splitext(path)[1].lower())


def read_path(path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise InputTypeError(f"A path must be a str or a Path, not {type(path).__name__}.")
    return os.fsdecode(path)


def read_source(code: object, name: str, kind: str) -> Source:
    label = f"'{name}'"
    if not isinstance(code, (str, bytes, bytearray)):
        raise InputTypeError(f"The code of {label} must be str, bytes or bytearray, not {type(code).__name__}.")
    files.check_size(len(code), files.SOURCE_LIMIT, label)
    if not isinstance(code, str):
        code = bytes(code)
        if kind == "nvvm" and formats.is_bitcode(code):
            return Source(name, kind, code)
        if binary := formats.sniff_binary(code):
            raise InputError(f"{label} holds {formats.NOUNS[binary]}, not source. Use ObjectCode.from_{binary}.")
    with formats.blaming(label):
        data = text.clean(code)
    files.check_size(len(data), files.SOURCE_LIMIT, label)
    if kind in ("ptx", "nvvm") and not data.strip():
        raise InputError(f"{label} is empty: there is nothing to compile.")
    return Source(name, kind, data)


def read_companions(kind: str, settings: Settings, headers: Mapping[str, str | bytes]) -> tuple[Source, ...]:
    """The headers in memory of a C++ source, or the further modules of NVVM IR."""
    modules = settings.get("extra_sources") or ()
    if modules and kind != "nvvm":
        raise InputError(f"extra_sources is not supported for {kind}: it takes NVVM IR modules. Use a Linker.")
    if headers and kind != "c++":
        raise InputError(f"headers= is for C++, not {kind}.")
    if not hasattr(headers, "items"):
        raise InputTypeError(f"headers must map names to text, not be a {type(headers).__name__}.")
    sources = [read_source(code, name, "nvvm") for name, code in modules]
    sources += [read_source(code, string("headers", name), "header") for name, code in headers.items()]
    return tuple(sources)


def read_expressions(given: Any) -> tuple[str | bytes, ...]:
    """The distinct name expressions, as the user wrote them."""
    if given is None:
        return ()
    if isinstance(given, (str, bytes)) or not hasattr(given, "__iter__"):
        given = [given]
    expressions: list[Any] = list(given)
    for expression in expressions:
        if not isinstance(expression, str | bytes):
            raise InputTypeError(f"A name expression must be str or bytes, not {type(expression).__name__}.")
        if b"\0" in as_bytes(expression):
            raise InputError(f"The name expression {expression!r} contains a NUL character; remove it.")
    return tuple(dict.fromkeys(expressions))


def as_bytes(expression: str | bytes) -> bytes:
    if isinstance(expression, str):
        return text.encode(expression)
    return expression
