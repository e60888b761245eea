"""C++ names as the Itanium ABI mangles them, which device code does on every platform."""

import ctypes
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

_SYMBOLS_SHOWN = 20


def plain_name(symbol: str) -> str:
    """Return the name as in the source, with its namespaces, and without template arguments or parameters.

    A name that is not mangled, or that this cannot read, is returned as it is.
    """
    start = re.match(r"_Z(N[KVr]*)?", symbol)
    if start is None:
        return symbol
    parts: list[str] = []
    at = start.end()
    # Each part is its length and its text, after an L if it is static. Only a nested name has several.
    while (start[1] or not parts) and (length := re.compile(r"L?(\d{1,4})").match(symbol, at)):
        at = length.end() + int(length[1])
        parts.append(symbol[length.end() : at])
    named = [part for part in parts if not part.startswith(("_GLOBAL__N_", "_INTERNAL_"))]
    return "::".join(named) or symbol


def is_called(symbol: str, name: str) -> bool:
    """Return whether `name` is the symbol's plain name, with or without its outer namespaces."""
    return f"::{plain_name(symbol)}".endswith(f"::{name}")


def symbols_called(name: str, symbols: Collection[str]) -> list[str]:
    """Return the symbols with this plain name, or else the symbols that have the name within some namespace."""
    exactly = sorted(symbol for symbol in symbols if plain_name(symbol) == name)
    return exactly or sorted(symbol for symbol in symbols if is_called(symbol, name))


def symbols_named(name: str | bytes, symbols: Collection[str], lowered: Mapping[Any, Any]) -> list[str]:
    """Return the symbols that match a name expression in `lowered`, a symbol, a plain name or a template instance."""
    name = os.fsdecode(name)
    symbol = lowered_name(name, lowered) or name
    if symbol in symbols:
        return [symbol]
    template, bracket, _ = name.partition("<")
    candidates = symbols_called(template, symbols)
    if not bracket:
        return candidates
    wanted = f"{name}(".replace(" ", "")
    # A variable has no parameters to end its name.
    return [symbol for symbol in candidates if wanted in f"{demangle(symbol)}(".replace(" ", "")]


def lowered_name(expression: str, lowered: Mapping[Any, Any]) -> str | None:
    """Return the symbol for a name expression. In `lowered`, expressions and symbols may be str or bytes."""
    symbol = lowered.get(expression) or lowered.get(os.fsencode(expression))
    return os.fsdecode(symbol) if symbol else None


def listed(symbols: Collection[str]) -> str:
    """List the first few symbols for a message."""
    return ", ".join(map(quoted, sorted(symbols)[:_SYMBOLS_SHOWN]))


def about_search(label: str, what: str, name: str, matches: Collection[str], symbols: Collection[str]) -> str:
    """Return the message for a name that matches none or several of the `symbols`. `what` is "kernel" or "variable"."""
    sentences = [f"{label} has {len(matches) or 'no'} {what}s called '{name}'."]
    if symbols:
        sentences.append(f"Ask for one of: {listed(matches or symbols)}.")
    if not matches:
        sentences.append("An instance of a template is there only if name_expressions lists it.")
    return " ".join(sentences)


def demangle(symbol: str) -> str:
    """Return the full signature of a symbol, or its plain name if the signature cannot be worked out."""
    if not symbol.startswith("_Z"):
        return symbol
    try:
        # Only a Kernel or an error needs this native module.
        import pycxxfilt

        return str(pycxxfilt.itanium_demangle(symbol))
    except ValueError:
        return plain_name(symbol)
    except ImportError:
        return _demangle_with_libstdcxx(symbol) or plain_name(symbol)


def _demangle_with_libstdcxx(symbol: str) -> str | None:
    """Demangle where cudalink only serves bundles, and was installed without its dependencies.

    This demangler refuses a name of over 1,024 bytes.
    """
    try:
        function = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except OSError:
        return None
    function.restype = ctypes.c_void_p
    address = function(symbol.encode(), None, None, None)
    if not address:
        return None
    signature = ctypes.string_at(address).decode("utf-8", "replace")
    ctypes.CDLL(None).free(ctypes.c_void_p(address))
    return signature


def quoted(symbol: str) -> str:
    """Quote a symbol for a message, followed by its signature if it is mangled."""
    signature = demangle(symbol)
    if signature == symbol:
        return f"'{symbol}'"
    return f"'{symbol}' ({signature})"
