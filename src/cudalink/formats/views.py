"""Recognising the library types that describe an array: PyTorch's accessors and TensorInfo, span and mdspan.

The template arguments give the rank, the fixed extents and the order. The offsets come from the debug information,
because the private members differ between releases. A struct that holds anything unexpected is not a view.
"""

import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from cudalink.formats import parameter_types, type_names
from cudalink.formats.cpp_types import Pointer, View
from cudalink.formats.dwarf import DebugType
from cudalink.formats.spellings import DYNAMIC_EXTENT, STD, TORCH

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
    template, arguments = parameter_types.split_template(name)
    read_shape = next((read for pattern, read in _KINDS.items() if re.fullmatch(pattern, template)), None)
    if read_shape is None:
        return None
    leaves = list(_leaves(struct, 0, "", ()))
    pointers = [leaf for leaf in leaves if leaf.type.kind == "pointer"]
    numbers = [leaf for leaf in leaves if leaf.type.kind != "pointer"]
    shape = read_shape(arguments, numbers)
    index = type_names.numeric_type(shape.index_type) if shape else None
    if shape is None or index is None or len(pointers) != 1 or not _accounts_for(shape, numbers, index.element):
        return None

    (data,) = pointers
    element = re.sub(r"( const| volatile)+$", "", shape.element)
    pointer = Pointer(type_names.numeric_type(element), data.type.is_const)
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
    index, *lengths = parameter_types.split_template(extents)[1]
    stored_extents = [leaf for leaf in numbers if "extents" in leaf.within]
    strides = [leaf for leaf in numbers if "extents" not in leaf.within]
    return _Shape(element, index, order, list(map(_extent, lengths)), stored_extents, strides)


_KINDS: dict[str, Callable[[list[str], list[_Leaf]], _Shape | None]] = {
    f"{TORCH}(Generic)?PackedTensorAccessor": _accessor,
    "at::cuda::detail::TensorInfo": _tensor_info,
    f"{STD}span": _span,
    f"{STD}mdspan": _mdspan,
}
