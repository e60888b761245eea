"""How caches, bundles and pickles hold the types of a kernel's parameters.

The types follow the lowered name of the kernel's signature, as a zero byte and then JSON. Earlier releases pass all of
that to a C function, so they read only the name. The JSON also has the demangled name, because a machine that only
serves bundles may have no demangler for a long name.

A type is an object with its class's name under "class" and its fields by their names. Stored data depends on those
names, so a class of `cpp_types` may only gain fields that have defaults.
"""

import os
from collections.abc import Mapping
from typing import Any

from cudalink.formats import names
from cudalink.formats.cpp_types import CppType, FixedArray, Member, Numeric, Pointer, Struct, Unknown, View

_CLASSES: dict[str, type] = {
    kind.__name__: kind for kind in (Numeric, Pointer, FixedArray, Member, Struct, View, Unknown)
}


def append(lowered: bytes, types: Mapping[int, CppType]) -> bytes:
    """Return a lowered name, followed by the types of some parameters, which are given by their index."""
    import json

    stored = [names.demangle(os.fsdecode(lowered)), _as_json(tuple(types.items()))]
    return lowered + b"\0" + json.dumps(stored, separators=(",", ":")).encode()


def split(answer: str) -> tuple[str, dict[int, CppType]]:
    """Return the name, which may be demangled already, and the types that were appended.

    If a newer release wrote a class or a field that is not known, there are no types.
    """
    lowered, _, text = answer.partition("\0")
    if not text:
        return lowered, {}
    # The cache hit of a kernel without structs does not wait for this import.
    import json

    try:
        demangled, types = json.loads(text, object_hook=_from_object)
        return demangled, dict(types)
    except (KeyError, TypeError, ValueError):
        return lowered, {}


def _as_json(value: Any) -> object:
    """Return a value with its types as dicts and its other tuples as lists. Fields at their default are left out."""
    if not isinstance(value, tuple):
        return value
    kind: Any = type(value)
    if kind is tuple:
        return list(map(_as_json, value))
    fields = zip(kind._fields, value, strict=True)
    given = {name: _as_json(field) for name, field in fields if (name, field) not in kind._field_defaults.items()}
    return {"class": kind.__name__, **given}


def _from_object(fields: dict[str, Any]) -> object:
    kind = _CLASSES[fields.pop("class")]
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})
