"""Converting the types in debug information (dwarf.py) to the types that a launch works with (cpp_types.py).

The debug information lacks some facts, such as the underlying type of an enumeration. So a conversion takes two passes.
A first `Layouts` collects questions for the compiler, and a second `Layouts` takes the answers and gives exact types.

The second half of the file recognises the library types that describe an array, such as a span.
"""

from __future__ import annotations

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Literal, NamedTuple

from cudalink.formats import cpp_types, names
from cudalink.formats.cpp_types import CppType, FixedArray, Member, Numeric, Pointer, Struct, TypeMeasurement, View
from cudalink.formats.dwarf import DebugField, DebugType
from cudalink.formats.names import DYNAMIC_EXTENT, STD, TORCH


class Layouts:
    """Converts types, and collects the questions that the debug information leaves open.

    `measurements` has the compiler's answers to the questions of the first pass, or is empty in that pass. In the
    methods, a `path` is a C++ expression for the value being converted, or None for a member that C++ cannot name.

    Attributes:
        questions: The types to ask the compiler about, each with an expression for a value of the type or for a
            pointer to it.
        must_not_be_bit_fields: The paths of some members. The types are right only if none of them is a bit-field.
    """

    def __init__(self, measurements: Mapping[DebugType, TypeMeasurement]) -> None:
        self._measurements = measurements
        self.questions: dict[DebugType, str] = {}
        self.must_not_be_bit_fields: list[str | None] = []

    def convert_struct(self, found: DebugType, name: str, path: str | None) -> CppType:
        """Convert a struct whose full name is known. The result may also be numeric, as for float4, or a view."""
        numeric = cpp_types.numeric_type(name)
        if numeric is not None and numeric.size == found.size:
            return numeric
        fields = _own_and_inherited(found)
        if view := _as_view(name, found, lambda pointer: self._view_pointer(pointer, fields, path)):
            return view
        return self._struct(found, name, fields, path)

    def _struct(self, found: DebugType, name: str, fields: list[DebugField] | None, path: str | None) -> Struct:
        members = None if fields is None else tuple(self._member(field, path) for field in fields)
        return Struct(name, found.size, members, is_union=found.kind == "union")

    def _member(self, field: DebugField, parent: str | None) -> Member:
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
        return self.convert_struct(found, measurement.name if measurement else found.name, path)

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
        if not needs_name(target) and (numeric := cpp_types.numeric_type(target.name)):
            return Pointer(numeric, pointer.is_const)
        measurement = self._ask(target, path) or TypeMeasurement("", target.size, alignment=1)
        return Pointer(cpp_types.pointee_named(measurement.name or target.name, measurement), pointer.is_const)

    def _view_pointer(self, pointer: DebugType, fields: list[DebugField] | None, view: str | None) -> Pointer:
        """Convert the pointer in a view. Unlike other pointers, it keeps an enumeration as its pointee."""
        # An mdspan holds its pointer deep inside, where C++ may have no name for it.
        own = [_path_to(field, view) for field in fields or () if field.type is pointer]
        path = None
        if own:
            path = own[0]
        elif view is not None:
            path = f"{view}.data_handle()"
        target = _pointee(pointer)
        if target.kind == "enum":
            return Pointer(self._number(target, path), pointer.is_const)
        return self._pointer(pointer, path)

    def _ask(self, found: DebugType, path: str | None) -> TypeMeasurement | None:
        """Note a question about a type, and return the compiler's answer if an earlier pass has asked already."""
        if path is not None:
            self.questions.setdefault(found, path)
        return self._measurements.get(found)


def needs_name(found: DebugType) -> bool:
    """Return whether the compiler has to be asked for a name: an enumeration's integer, or a struct's full name.

    The full name matters only for a struct that may be a view or a numeric type, and that may lack its namespaces.
    Other names are not asked for, because NVRTC refuses to spell a type that is private or unnamed.
    """
    if found.kind == "enum":
        return True
    if "::" in found.name.partition("<")[0] or found.name.startswith("__"):
        return False
    return found.identifier in _VIEW_IDENTIFIERS or cpp_types.may_be_numeric(found.identifier)


def _pointee(pointer: DebugType) -> DebugType:
    """Return the type that a pointer points to. For a pointer to an array, return its innermost element."""
    target = pointer.target
    while target is not None and target.kind == "array":
        target = target.target
    assert target is not None
    return target


def _path_to(field: DebugField, parent: str | None) -> str | None:
    """Return a C++ expression for a member, given the expression for its struct, or None if C++ cannot name it."""
    if parent is None or not field.name.isidentifier():
        return None
    return f"{parent}.{field.name}"


def _own_and_inherited(struct: DebugType) -> list[DebugField] | None:
    """Return the members of a struct and of its bases in one list, or None if any member is not understood.

    An inherited member whose name is used twice gets the name "Base::name", so that all the names are distinct.
    """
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
        # The bases of a tuple are instances of one template, so only their full names differ.
        prefix = base.type.identifier if identifiers[base.type.identifier] == 1 else base.type.name
        members += [_qualified(field, prefix, clashes) for field in fields]
    members += own
    names = list(_names_in(members))
    return members if "" not in names and len(set(names)) == len(names) else None


def _names_in(fields: list[DebugField]) -> Iterator[str]:
    """Yield the names of members, also from inside anonymous members. Yield "" if such a member is not understood."""
    for field in fields:
        if field.name or field.type.fields is None:
            yield field.name
        else:
            yield from _names_in(list(field.type.fields))


def _qualified(field: DebugField, base: str, clashes: set[str]) -> DebugField:
    """Return an inherited member with its base's name as a prefix, if the member's name is among the `clashes`.

    For an anonymous struct or union, this applies to the members inside it.
    """
    if field.name:
        return field._replace(name=f"{base}::{field.name}") if field.name in clashes else field
    inner = field.type.fields and tuple(_qualified(member, base, clashes) for member in field.type.fields)
    return field._replace(type=dataclasses.replace(field.type, fields=inner))


# Recognising *views*, the library types that describe an array: PyTorch's accessors and TensorInfo, span and mdspan.
#
# The template arguments give the rank, the fixed extents and the order. The offsets come from the debug information,
# because the private members differ between releases. A struct that holds anything unexpected is not a view.

_VIEW_IDENTIFIERS = ("GenericPackedTensorAccessor", "PackedTensorAccessor", "TensorInfo", "span", "mdspan")
_ORDERS: dict[str, Literal["strided", "C", "F"]] = {"layout_right": "C", "layout_left": "F", "layout_stride": "strided"}


class _StructLeaf(NamedTuple):
    """A number or a pointer somewhere within a struct, however deeply it is nested.

    Attributes:
        type: The leaf's type.
        offset: The bytes from the start of the outermost struct.
        member: The name of the innermost member that holds the leaf.
        within: The identifiers of the structs that enclose the leaf.
    """

    type: DebugType
    offset: int
    member: str
    within: tuple[str, ...]


class _ViewShape(NamedTuple):
    """What one view stores beside its pointer.

    Attributes:
        element: The type of the array's elements, as C++ spells it.
        index_type: The type of the lengths and strides, as C++ spells it.
        order: "strided", or the order in which the array must be contiguous.
        extents: The fixed length of each dimension, or None where the length is dynamic.
        stored_extents: The leaves that hold the dynamic lengths.
        strides: The leaves that hold the strides.
        rank: The leaf that holds the number of dimensions, if there is such a leaf.
        is_flat: Whether the view takes a contiguous array of any shape as one dimension.
    """

    element: str
    index_type: str
    order: Literal["strided", "C", "F"]
    extents: list[int | None]
    stored_extents: list[_StructLeaf]
    strides: list[_StructLeaf]
    rank: _StructLeaf | None = None
    is_flat: bool = False


def _as_view(name: str, struct: DebugType, convert_pointer: Callable[[DebugType], Pointer]) -> View | None:
    """Return the `View` for a struct with this full name, or None if the struct is not a view.

    `convert_pointer` is called only if the name of the element does not determine the element's type.
    """
    template, arguments = names.split_template(name)
    read_shape = next((read for pattern, read in _SHAPE_READERS.items() if re.fullmatch(pattern, template)), None)
    if read_shape is None:
        return None
    leaves = list(_leaves(struct, 0, "", ()))
    pointers = [leaf for leaf in leaves if leaf.type.kind == "pointer"]
    numbers = [leaf for leaf in leaves if leaf.type.kind != "pointer"]
    shape = read_shape(arguments, numbers)
    index = cpp_types.numeric_type(shape.index_type) if shape else None
    if shape is None or index is None or len(pointers) != 1 or not _stores_exactly(shape, numbers, index.element):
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


def _stores_exactly(shape: _ViewShape, numbers: list[_StructLeaf], index: str) -> bool:
    """Return whether the struct stores exactly the numbers that the shape needs, in the type of its indices."""
    indices = [*shape.stored_extents, *shape.strides]
    return (
        len(shape.stored_extents) == shape.extents.count(None)
        and len(shape.strides) == (len(shape.extents) if shape.order == "strided" else 0)
        and len(numbers) == len(indices) + (shape.rank is not None)
        and all(leaf.type.element == index for leaf in indices)
    )


def _leaves(found: DebugType, offset: int, member: str, within: tuple[str, ...]) -> Iterator[_StructLeaf]:
    """Yield the numbers and pointers in a type that starts at `offset`, looking into its members and its arrays."""
    if found.kind == "array" and found.target is not None:
        for start in range(offset, offset + found.size, found.target.size):
            yield from _leaves(found.target, start, member, within)
    elif found.fields is None:
        yield _StructLeaf(found, offset, member, within)
    else:
        for field in found.fields:
            yield from _leaves(field.type, offset + field.offset, field.name, (*within, found.identifier))


def _leaves_named(member: str, numbers: list[_StructLeaf]) -> list[_StructLeaf]:
    return [leaf for leaf in numbers if leaf.member == member]


def _extent(argument: str) -> int | None:
    """Return the length that a template argument such as "3ul" gives, or None for dynamic_extent."""
    length = int(argument.rstrip("ul"))
    return None if length == DYNAMIC_EXTENT else length


def _accessor_shape(arguments: list[str], numbers: list[_StructLeaf]) -> _ViewShape | None:
    # Recent releases have two more template arguments before these four.
    if len(arguments) < 4 or not re.fullmatch(f"{TORCH}(Default|Restrict)PtrTraits", arguments[-2]):
        return None
    sizes = _leaves_named("sizes_", numbers)
    return _ViewShape(
        arguments[-4], arguments[-1], "strided", [None] * len(sizes), sizes, _leaves_named("strides_", numbers)
    )


def _tensor_info_shape(arguments: list[str], numbers: list[_StructLeaf]) -> _ViewShape | None:
    sizes, ranks = _leaves_named("sizes", numbers), _leaves_named("dims", numbers)
    if len(arguments) != 2 or [leaf.type.element for leaf in ranks] != ["int32"]:
        return None
    element, index = arguments
    return _ViewShape(
        element, index, "strided", [None] * len(sizes), sizes, _leaves_named("strides", numbers), ranks[0]
    )


def _span_shape(arguments: list[str], numbers: list[_StructLeaf]) -> _ViewShape:
    element, extent = arguments
    return _ViewShape(element, "unsigned long long", "C", [_extent(extent)], numbers, [], is_flat=True)


def _mdspan_shape(arguments: list[str], numbers: list[_StructLeaf]) -> _ViewShape | None:
    element, extents, layout, accessor = arguments
    order = _ORDERS.get(re.sub(f"^{STD}", "", layout)) if re.match(STD, layout) else None
    if order is None or not re.match(f"{STD}default_accessor<", accessor):
        return None
    index, *lengths = names.split_template(extents)[1]
    stored_extents = [leaf for leaf in numbers if "extents" in leaf.within]
    strides = [leaf for leaf in numbers if "extents" not in leaf.within]
    return _ViewShape(element, index, order, list(map(_extent, lengths)), stored_extents, strides)


# For each kind of view, the pattern of its template's name, and the function that works out its shape. The function
# takes the template's arguments and the numbers in the struct, and returns None if they are not as expected.
_SHAPE_READERS: dict[str, Callable[[list[str], list[_StructLeaf]], _ViewShape | None]] = {
    f"{TORCH}(Generic)?PackedTensorAccessor": _accessor_shape,
    "at::cuda::detail::TensorInfo": _tensor_info_shape,
    f"{STD}span": _span_shape,
    f"{STD}mdspan": _mdspan_shape,
}
