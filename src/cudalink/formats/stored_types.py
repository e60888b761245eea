"""How caches, bundles and pickles hold the types of a kernel's parameters.

The types follow the lowered name of the kernel's signature, as a zero byte and then JSON. Earlier releases pass all of
that to a C function, so they read only the name. The JSON also has the demangled name, because a machine that only
serves bundles may have no demangler for a long name.

A type is an object with its class's name under "class" and its fields by their names. Stored data depends on those
names, so a class of `cpp_types` may only gain fields that have defaults.
"""

import dataclasses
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

    stored = [names.demangle(os.fsdecode(lowered)), list(types.items())]
    return lowered + b"\0" + json.dumps(stored, default=_as_object, separators=(",", ":")).encode()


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


def _as_object(kind: Any) -> dict[str, object]:
    values = {field: getattr(kind, field.name) for field in dataclasses.fields(kind)}
    given = {field.name: value for field, value in values.items() if value != field.default}
    return {"class": type(kind).__name__, **given}


def _from_object(fields: dict[str, Any]) -> object:
    kind = _CLASSES[fields.pop("class")]
    return kind(**{name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()})
