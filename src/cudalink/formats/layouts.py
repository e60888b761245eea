"""Turning the types in debug information into the types that a launch works with."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping

from cudalink.formats import type_names, views
from cudalink.formats.cpp_types import CppType, FixedArray, Member, Numeric, Pointer, Struct
from cudalink.formats.dwarf import DebugType, Field
from cudalink.formats.type_names import TypeMeasurement


class Layouts:
    """Converts types, and collects the questions that the debug information leaves open.

    `questions` has a C++ expression for each type about which the compiler can tell more: for a value of the type, or
    for a pointer to it. With the answers as `measurements`, a second `Layouts` gives the exact types. The types are
    right only if none of the members in `must_not_be_bit_fields` is a bit-field.

    In the methods, `path` is such an expression. It is None for a member that C++ cannot name.
    """

    def __init__(self, measurements: Mapping[DebugType, TypeMeasurement]) -> None:
        self._measurements = measurements
        self.questions: dict[DebugType, str] = {}
        self.must_not_be_bit_fields: list[str | None] = []

    def of_struct(self, found: DebugType, name: str, path: str | None) -> CppType:
        """Return the type of a struct whose full name is known."""
        numeric = type_names.numeric_type(name)
        if numeric is not None and numeric.size == found.size:
            return numeric
        fields = _own_and_inherited(found)
        if view := views.view_of(name, found, lambda pointer: self._element(pointer, fields, path)):
            return view
        return self._struct(found, name, fields, path)

    def _struct(self, found: DebugType, name: str, fields: list[Field] | None, path: str | None) -> Struct:
        members = None if fields is None else tuple(self._member(field, path) for field in fields)
        return Struct(name, found.size, members, is_union=found.kind == "union")

    def _member(self, field: Field, parent: str | None) -> Member:
        if field.must_not_be_bit_field:
            self.must_not_be_bit_fields.append(_path_to(field, parent))
        if field.name:
            kind = self._convert(field.type, _path_to(field, parent))
        else:
            kind = self._struct(field.type, "", list(field.type.fields or ()), parent)
        return Member(field.name, kind, field.offset, field.bits, field.first_bit)

    def _convert(self, found: DebugType, path: str | None) -> CppType:
        if found.kind in ("number", "enum"):
            return self._number(found, path)
        if found.kind == "pointer":
            return self._pointer(found, path)
        if found.target is not None:
            return FixedArray(self._convert(found.target, path and f"{path}[0]"), found.size // found.target.size)
        measurement = self._ask(found, path) if needs_name(found) else None
        return self.of_struct(found, measurement.name if measurement else found.name, path)

    def _number(self, found: DebugType, path: str | None) -> Numeric:
        measurement = self._ask(found, path) if found.kind == "enum" else None
        underlying = type_names.numeric_type(measurement.name) if measurement else None
        return underlying or Numeric("scalar", found.element, 1, found.size)

    def _pointer(self, pointer: DebugType, path: str | None) -> Pointer:
        target = _pointee(pointer)
        if target.kind == "function":
            return type_names.FUNCTION_POINTER
        if target.kind == "pointer":
            return Pointer(Pointer(None, is_const=False), pointer.is_const)
        if target.kind == "number" and target.name not in type_names.BYTES:
            return Pointer(self._number(target, path), pointer.is_const)
        if target.kind not in ("struct", "union"):
            return Pointer(None, pointer.is_const)
        if numeric := type_names.numeric_type(target.name) if not needs_name(target) else None:
            return Pointer(numeric, pointer.is_const)
        measurement = self._ask(target, path) or TypeMeasurement("", target.size, alignment=1)
        return Pointer(type_names.pointee_named(measurement.name or target.name, measurement), pointer.is_const)

    def _element(self, pointer: DebugType, fields: list[Field] | None, view: str | None) -> Pointer:
        """Return the pointer of a view. Unlike other pointers, it keeps the type of an enumeration."""
        # An mdspan holds its pointer deep inside, where C++ may have no name for it.
        own = [_path_to(field, view) for field in fields or () if field.type is pointer]
        path = own[0] if own else view and f"{view}.data_handle()"
        target = _pointee(pointer)
        if target.kind == "enum":
            return Pointer(self._number(target, path), pointer.is_const)
        return self._pointer(pointer, path)

    def _ask(self, found: DebugType, path: str | None) -> TypeMeasurement | None:
        if path is not None:
            self.questions.setdefault(found, path)
        return self._measurements.get(found)


def needs_name(found: DebugType) -> bool:
    """Detect a type for which the compiler has to give a name: an enumeration's integer, or a struct's full name.

    The names of other structs do not matter, and NVRTC refuses to spell a type that is private or unnamed.
    """
    if found.kind == "enum":
        return True
    if "::" in found.name.partition("<")[0] or found.name.startswith("__"):
        return False
    return found.identifier in views.IDENTIFIERS or type_names.may_be_numeric(found.identifier)


def _pointee(pointer: DebugType) -> DebugType:
    target = pointer.target
    while target is not None and target.kind == "array":
        target = target.target
    assert target is not None
    return target


def _path_to(field: Field, parent: str | None) -> str | None:
    if parent is None or not field.name.isidentifier():
        return None
    return f"{parent}.{field.name}"


def _own_and_inherited(struct: DebugType) -> list[Field] | None:
    """Return the members of a struct and of its bases with distinct names, or None if any are not understood."""
    if struct.fields is None:
        return None
    own = [field for field in struct.fields if not field.is_base]
    inherited = {}
    for base in struct.fields:
        if base.is_base:
            fields = _own_and_inherited(base.type)
            if fields is None:
                return None
            inherited[base] = [field._replace(offset=base.offset + field.offset) for field in fields]

    uses = Counter(name for fields in (own, *inherited.values()) for name in _names_in(fields))
    clashes = {name for name, count in uses.items() if count > 1}
    identifiers = Counter(base.type.identifier for base in inherited)
    members = []
    for base, fields in inherited.items():
        # The bases of a tuple are instances of one template.
        prefix = base.type.identifier if identifiers[base.type.identifier] == 1 else base.type.name
        members += [_qualified(field, prefix, clashes) for field in fields]
    members += own
    names = list(_names_in(members))
    return members if "" not in names and len(set(names)) == len(names) else None


def _names_in(fields: list[Field]) -> Iterator[str]:
    """Yield the names of members, also from inside anonymous members. Yield "" if such a member is not understood."""
    for field in fields:
        if field.name or field.type.fields is None:
            yield field.name
        else:
            yield from _names_in(list(field.type.fields))


def _qualified(field: Field, base: str, clashes: set[str]) -> Field:
    if field.name:
        return field._replace(name=f"{base}::{field.name}") if field.name in clashes else field
    inner = field.type.fields and tuple(_qualified(member, base, clashes) for member in field.type.fields)
    return field._replace(type=dataclasses.replace(field.type, fields=inner))
