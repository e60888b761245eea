"""Turning the types in debug information into the types that a launch works with."""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from cudalink.formats import cpp_types, names
from cudalink.formats.cpp_types import CppType, FixedArray, Member, Numeric, Pointer, Struct, TypeMeasurement, View
from cudalink.formats.dwarf import DebugType, Field
from cudalink.formats.names import DYNAMIC_EXTENT, STD, TORCH

# Recognising the library types that describe an array: PyTorch's accessors and TensorInfo, span and mdspan.
#
# The template arguments give the rank, the fixed extents and the order. The offsets come from the debug information,
# because the private members differ between releases. A struct that holds anything unexpected is not a view.

IDENTIFIERS = ("GenericPackedTensorAccessor", "PackedTensorAccessor", "TensorInfo", "span", "mdspan")
_ORDERS: dict[str, Literal["strided", "C", "F"]] = {"layout_right": "C", "layout_left": "F", "layout_stride": "strided"}


class _Leaf(NamedTuple):
    """A number or a pointer. `member` is the name of the innermost member, and `within` has the enclosing structs."""

    type: DebugType
    offset: int
    member: str
    within: tuple[str, ...]


class _Shape(NamedTuple):
    """What one kind of view stores beside its pointer. `element` and `index_type` are spelled in C++."""

    element: str
    index_type: str
    order: Literal["strided", "C", "F"]
    extents: list[int | None]
    stored_extents: list[_Leaf]
    strides: list[_Leaf]
    rank: _Leaf | None = None
    is_flat: bool = False


def view_of(name: str, struct: DebugType, convert_pointer: Callable[[DebugType], Pointer]) -> View | None:
    """Return the view that a struct with this full name is, or None.

    `convert_pointer` is called only if the name of the element does not settle its type.
    """
    template, arguments = names.split_template(name)
    read_shape = next((read for pattern, read in _KINDS.items() if re.fullmatch(pattern, template)), None)
    if read_shape is None:
        return None
    leaves = list(_leaves(struct, 0, "", ()))
    pointers = [leaf for leaf in leaves if leaf.type.kind == "pointer"]
    numbers = [leaf for leaf in leaves if leaf.type.kind != "pointer"]
    shape = read_shape(arguments, numbers)
    index = cpp_types.numeric_type(shape.index_type) if shape else None
    if shape is None or index is None or len(pointers) != 1 or not _accounts_for(shape, numbers, index.element):
        return None

    (data,) = pointers
    element = re.sub(r"( const| volatile)+$", "", shape.element)
    pointer = Pointer(cpp_types.numeric_type(element), data.type.is_const)
    if pointer.pointee is None and not re.fullmatch(f"{STD}byte", element):
        pointer = convert_pointer(data.type)
        if pointer.pointee is None or element.endswith("]"):
            return None
    stored = iter(shape.stored_extents)
    return View(
        name,
        struct.size,
        pointer,
        data.offset,
        index.element,
        shape.order,
        extents=tuple(shape.extents),
        extent_offsets=tuple(next(stored).offset if extent is None else None for extent in shape.extents),
        stride_offsets=tuple(leaf.offset for leaf in shape.strides),
        rank_offset=shape.rank.offset if shape.rank else None,
        is_flat=shape.is_flat,
    )


def _accounts_for(shape: _Shape, numbers: list[_Leaf], index: str) -> bool:
    """Return whether the struct stores exactly the numbers that the shape needs, in the type of its indices."""
    indices = [*shape.stored_extents, *shape.strides]
    return (
        len(shape.stored_extents) == shape.extents.count(None)
        and len(shape.strides) == (len(shape.extents) if shape.order == "strided" else 0)
        and len(numbers) == len(indices) + (shape.rank is not None)
        and all(leaf.type.element == index for leaf in indices)
    )


def _leaves(found: DebugType, offset: int, member: str, within: tuple[str, ...]) -> Iterator[_Leaf]:
    if found.kind == "array" and found.target is not None:
        for start in range(offset, offset + found.size, found.target.size):
            yield from _leaves(found.target, start, member, within)
    elif found.fields is None:
        yield _Leaf(found, offset, member, within)
    else:
        for field in found.fields:
            yield from _leaves(field.type, offset + field.offset, field.name, (*within, found.identifier))


def _named(member: str, numbers: list[_Leaf]) -> list[_Leaf]:
    return [leaf for leaf in numbers if leaf.member == member]


def _extent(argument: str) -> int | None:
    """Return the length that a template argument such as "3ul" gives, or None for dynamic_extent."""
    length = int(argument.rstrip("ul"))
    return None if length == DYNAMIC_EXTENT else length


def _accessor(arguments: list[str], numbers: list[_Leaf]) -> _Shape | None:
    # Recent releases have two more template arguments before these four.
    if len(arguments) < 4 or not re.fullmatch(f"{TORCH}(Default|Restrict)PtrTraits", arguments[-2]):
        return None
    sizes = _named("sizes_", numbers)
    return _Shape(arguments[-4], arguments[-1], "strided", [None] * len(sizes), sizes, _named("strides_", numbers))


def _tensor_info(arguments: list[str], numbers: list[_Leaf]) -> _Shape | None:
    sizes, ranks = _named("sizes", numbers), _named("dims", numbers)
    if len(arguments) != 2 or [leaf.type.element for leaf in ranks] != ["int32"]:
        return None
    element, index = arguments
    return _Shape(element, index, "strided", [None] * len(sizes), sizes, _named("strides", numbers), ranks[0])


def _span(arguments: list[str], numbers: list[_Leaf]) -> _Shape:
    element, extent = arguments
    return _Shape(element, "unsigned long long", "C", [_extent(extent)], numbers, [], is_flat=True)


def _mdspan(arguments: list[str], numbers: list[_Leaf]) -> _Shape | None:
    element, extents, layout, accessor = arguments
    order = _ORDERS.get(re.sub(f"^{STD}", "", layout)) if re.match(STD, layout) else None
    if order is None or not re.match(f"{STD}default_accessor<", accessor):
        return None
    index, *lengths = names.split_template(extents)[1]
    stored_extents = [leaf for leaf in numbers if "extents" in leaf.within]
    strides = [leaf for leaf in numbers if "extents" not in leaf.within]
    return _Shape(element, index, order, list(map(_extent, lengths)), stored_extents, strides)


_KINDS: dict[str, Callable[[list[str], list[_Leaf]], _Shape | None]] = {
    f"{TORCH}(Generic)?PackedTensorAccessor": _accessor,
    "at::cuda::detail::TensorInfo": _tensor_info,
    f"{STD}span": _span,
    f"{STD}mdspan": _mdspan,
}


# Turning the types in debug information into the types that a launch works with.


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
        numeric = cpp_types.numeric_type(name)
        if numeric is not None and numeric.size == found.size:
            return numeric
        fields = _own_and_inherited(found)
        if view := view_of(name, found, lambda pointer: self._element(pointer, fields, path)):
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
        underlying = cpp_types.numeric_type(measurement.name) if measurement else None
        return underlying or Numeric("scalar", found.element, 1, found.size)

    def _pointer(self, pointer: DebugType, path: str | None) -> Pointer:
        target = _pointee(pointer)
        if target.kind == "function":
            return cpp_types.FUNCTION_POINTER
        if target.kind == "pointer":
            return Pointer(Pointer(None, is_const=False), pointer.is_const)
        if target.kind == "number" and target.name not in cpp_types.BYTES:
            return Pointer(self._number(target, path), pointer.is_const)
        if target.kind not in ("struct", "union"):
            return Pointer(None, pointer.is_const)
        if numeric := cpp_types.numeric_type(target.name) if not needs_name(target) else None:
            return Pointer(numeric, pointer.is_const)
        measurement = self._ask(target, path) or TypeMeasurement("", target.size, alignment=1)
        return Pointer(cpp_types.pointee_named(measurement.name or target.name, measurement), pointer.is_const)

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
    return found.identifier in IDENTIFIERS or cpp_types.may_be_numeric(found.identifier)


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
