"""Pick the converter for a C++ type, and convert structs, their member arrays and views.

A struct is usually given as a dict. Its converter does not pack the dict, but *splits* it into members, each with its
own converter and offset. `Signature.bind` then treats each member like an argument. That is how an error can name the
member, and how an array inside a struct counts for the device and the stream of the launch.

A *view* is a struct that describes an array, such as a PyTorch accessor or an mdspan. It is filled in from an array.
"""

import collections
import ctypes
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from cudalink.formats import cpp_types
from cudalink.formats.names import as_written
from cudalink.kernel import arrays, converters, numerics
from cudalink.kernel.arrays import DeviceArray
from cudalink.kernel.converters import Converted, Converter, MirroredConverter, OpaqueConverter, SubValue
from cudalink.kernel.errors import UnusableValue


def converter_for(cpp_type: cpp_types.CppType) -> Converter:
    """Return the converter for the type of a parameter or a member."""
    match cpp_type:
        case cpp_types.Numeric():
            return converters.numeric_converter(cpp_type)
        case cpp_types.Pointer():
            return converters.PointerConverter(cpp_type)
        case cpp_types.FixedArray():
            item = converter_for(cpp_type.element)
            if isinstance(item, converters.NumberConverter | converters.VectorConverter):
                return converters.VectorConverter(item, cpp_type)
            return _ItemsConverter(item, cpp_type)
        case cpp_types.View():
            return ViewConverter(cpp_type)
        case cpp_types.Struct(members=None):
            return OpaqueConverter(cpp_type.size, _wanted_for_opaque(cpp_type))
        case cpp_types.Struct(members=[cpp_types.Member(type=cpp_types.FixedArray() as array, offset=0)]):
            return _WrappedArrayConverter(cpp_type, array)
        case cpp_types.Struct():
            return _StructConverter(cpp_type)
    return converters.UnknownConverter(cpp_type.size)


def _wanted_for_opaque(struct: cpp_types.Struct) -> str:
    """Return the words that say what to pass for a struct whose members are not known."""
    if struct.name.startswith("CUtensorMap"):
        return "cuda-bindings' CUtensorMap or cuda.core's TensorMapDescriptor"
    return (
        f"a ctypes structure or a NumPy record of {struct.size} bytes, or for an enumeration a NumPy integer. The "
        f"members of {as_written(struct.name)} are not known: either the Kernel was not made from a Program, or "
        "cudalink cannot read this layout, as for a class with virtual functions"
    )


class _StructConverter(MirroredConverter):
    """A struct or a union whose members are known. It takes a dict of them."""

    def __init__(self, struct: cpp_types.Struct) -> None:
        self._struct = struct
        self._members = {member.name: (_member_converter(member), offset) for member, offset in _named_members(struct)}
        super().__init__(
            struct, f"a dict of its members ({self._list_members()}), a ctypes structure or a NumPy record"
        )

    def split(self, value: Any) -> Sequence[SubValue] | None:
        if not isinstance(value, Mapping):
            return None
        unknown = [repr(key) for key in value if key not in self._members]
        missing = list(_missing_members(self._struct, value))
        has_default = isinstance(value, collections.defaultdict) and value.default_factory is not None
        if unknown or (missing and not has_default):
            raise UnusableValue(self._explain_wrong_members(unknown, [] if has_default else missing))
        parts = [SubValue(name, value[name], *self._members[name]) for name in self._members if name in value]
        if missing:
            # Indexing a defaultdict would add the missing members to it.
            default = value.default_factory()  # type: ignore[attr-defined]
            if type(default) in (int, float, bool) and default == 0:
                return [*parts, SubValue(missing[0][0], default, _ZEROS, 0)]
            parts += [SubValue(name, default, *self._members[name]) for name, *_ in missing]
        return parts

    def convert(self, value: Any, stream: int | None) -> Converted:
        converted = super().convert(value, stream)
        # The one byte of an empty struct means nothing, and another member may be stored there.
        return converted if self._members else Converted(b"")

    def _list_members(self) -> str:
        return ", ".join(self._members) or "none"

    def _explain_wrong_members(self, unknown: list[str], missing: list[list[str]]) -> str:
        problems = []
        if unknown:
            problems.append(f"has the unknown member{'s' * (len(unknown) > 1)} {', '.join(unknown)}")
        if missing:
            problems.append(f"lacks {', '.join(' or '.join(choices) for choices in missing)}")
        sentences = [
            ", and ".join(problems),
            f"The members of {as_written(self._struct.name)} are: {self._list_members()}",
        ]
        if missing:
            sentences.append("To fill missing members with zeros, pass a collections.defaultdict(int)")
        return ". ".join(sentences)


class _WrappedArrayConverter(_StructConverter):
    """A struct whose only member is an array, such as std::array. It also takes what that array takes."""

    def __init__(self, struct: cpp_types.Struct, array: cpp_types.FixedArray) -> None:
        super().__init__(struct)
        self._array = converter_for(array)
        self._length = array.length

    def split(self, value: Any) -> Sequence[SubValue] | None:
        return super().split(value) if isinstance(value, Mapping) else self._array.split(value)

    def convert(self, value: Any, stream: int | None) -> Converted:
        is_array = isinstance(value, ctypes.Array) or getattr(value, "ndim", 0) > 0
        has_the_items = is_array and len(value) == self._length and not converters.is_taken_as_bytes(value)
        if has_the_items or isinstance(value, list | tuple):
            return self._array.convert(value, stream)
        return super().convert(value, stream)


class _ItemsConverter(MirroredConverter):
    """A member array of pointers or structs. It takes a list or a tuple, whose items may be arrays or dicts."""

    def __init__(self, item: Converter, array: cpp_types.FixedArray) -> None:
        super().__init__(array, f"a list of its {array.length} items")
        self._item = item
        self._length = array.length

    def split(self, value: Any) -> Sequence[SubValue] | None:
        if not isinstance(value, list | tuple):
            return None
        items = converters.items_of(value, self._length, "items")
        return [SubValue(index, item, self._item, index * self._item.size) for index, item in enumerate(items)]


class BitFieldConverter(Converter):
    """A bit-field. It shares its bytes with its neighbours, so its result has to be stored with `add_bits`."""

    def __init__(self, element: str, bits: int, first_bit: int) -> None:
        super().__init__((first_bit + bits + 7) // 8)
        self._allowed = numerics.range_of(element, bits)
        self._mask = (1 << bits) - 1
        self._first_bit = first_bit

    def convert(self, value: Any, stream: int | None) -> Converted:
        bits = numerics.checked_integer(value, self._allowed) & self._mask
        return Converted((bits << self._first_bit).to_bytes(self.size, "little"))


def add_bits(buffer: Any, offset: int, data: bytes) -> None:
    """Set the bits of `data` in a buffer, and keep the bits that are already set there."""
    for index, byte in enumerate(data, offset):
        buffer[index] |= byte


class _ZerosConverter(Converter):
    """Stands for all the members that a defaultdict fills with 0. Their bytes stay zero, whatever their types are."""

    def convert(self, value: Any, stream: int | None) -> Converted:
        if value != 0:
            raise UnusableValue("is not 0")
        return Converted(b"")


_ZEROS = _ZerosConverter(0)


class ViewConverter(MirroredConverter):
    """An accessor, a TensorInfo, a span or an mdspan. It takes an array, and stores its address, shape and strides."""

    def __init__(self, view: cpp_types.View) -> None:
        super().__init__(view, "an array on a GPU, or None")
        self._view = view
        self.pointer = view.pointer
        self._pointer_converter = converters.PointerConverter(view.pointer)
        self._element_size = view.pointer.pointee.size if view.pointer.pointee else 1
        self._indices = numerics.range_of(view.index)
        self._encode_index = numerics.encoder_for(view.index)
        self.address_offset = view.pointer_offset
        self.alignment = self._pointer_converter.alignment

    def convert(self, value: Any, stream: int | None) -> Converted:
        if value is None:
            return Converted(bytes(self.size))
        is_bytes = converters.is_record(value) or arrays.is_numpy_scalar(value)
        array = None if is_bytes else arrays.read_array(value, stream, any_strides=True)
        if array is None:
            return super().convert(value, stream)
        self._pointer_converter.check(array, "Convert it, or view it as that type")
        self._check_order(array)
        shape, strides = self._flatten(array) if self._view.is_flat else self._in_elements(array)
        self._check_shape(shape)
        self._check_indices(shape, strides)
        return Converted(self._pack(array.address, shape, strides), array)

    def _check_order(self, array: DeviceArray) -> None:
        """Refuse an array that is not contiguous in the order which a view without strides assumes."""
        step = {"C": 1, "F": -1}.get(self._view.order)
        if step and not arrays.is_contiguous(array.shape[::step], array.strides[::step], array.element_size):
            order = {"C": "row-major (C)", "F": "column-major (Fortran)"}[self._view.order]
            raise UnusableValue(
                f"must be contiguous in {order} order, because that type has no strides. Pass such a copy"
            )

    def _flatten(self, array: DeviceArray) -> tuple[Sequence[int], Sequence[int]]:
        """Return the shape and the strides of the array as one row of the view's elements."""
        length, left_over = divmod(array.size, self._element_size)
        if left_over:
            raise UnusableValue(
                f"has {array.size} bytes, which is not a whole number of {self._element_size}-byte elements"
            )
        return [length], [1]

    def _in_elements(self, array: DeviceArray) -> tuple[Sequence[int], Sequence[int]]:
        """Return the array's shape, and its strides in elements."""
        size = self._element_size
        if array.element_size != size:
            raise UnusableValue(f"has elements of {array.element_size} bytes, and must have elements of {size} bytes")
        strides = []
        for length, stride in zip(array.shape, array.strides, strict=True):
            if length > 1 and stride % size:
                raise UnusableValue(
                    f"has a stride of {stride} bytes, which is not a whole number of elements. Pass a copy"
                )
            # An axis with at most one element never uses its stride, which therefore does not have to fit.
            is_kept = length > 1 or stride // size in self._indices
            strides.append(stride // size if is_kept else 1)
        return array.shape, strides

    def _check_shape(self, shape: Sequence[int]) -> None:
        """Refuse a shape that has the wrong rank, or that differs from a length which the view's type fixes."""
        extents = self._view.extents
        if self._view.rank_offset is not None:
            if len(shape) > len(extents):
                raise UnusableValue(f"has {len(shape)} dimensions, and can have at most {len(extents)}")
        elif len(shape) != len(extents):
            raise UnusableValue(f"has {len(shape)} dimension{'s' * (len(shape) != 1)}, and must have {len(extents)}")
        for axis, (length, fixed) in enumerate(zip(shape, extents, strict=False)):
            if fixed not in (None, length):
                raise UnusableValue(f"has the length {length} in dimension {axis}, and must have {fixed}")

    def _check_indices(self, shape: Sequence[int], strides: Sequence[int]) -> None:
        """Refuse an array in which a length, a stride or an element's offset would overflow the index type."""
        for number in (math.prod(shape), *shape, *strides, *arrays.extreme_offsets(shape, strides)):
            if int(number) not in self._indices:
                raise UnusableValue(
                    f"has the shape {tuple(shape)} and the strides {tuple(strides)}, so the kernel needs the index "
                    f"{number}, which does not fit its {self._view.index}. Use a wider, signed index type, or pass "
                    "a smaller or contiguous array"
                )

    def _pack(self, address: int, shape: Sequence[int], strides: Sequence[int]) -> bytes:
        """Return the bytes of the view. Lengths and strides that its type fixes are not stored."""
        view = self._view
        fields = {view.pointer_offset: converters.address_bytes(address)}
        for offset, number in [*zip(view.extent_offsets, shape), *zip(view.stride_offsets, strides)]:  # noqa: B905
            if offset is not None:
                fields[offset] = self._encode_index(number)
        if view.rank_offset is not None:
            fields[view.rank_offset] = len(shape).to_bytes(4, "little")
        data = bytearray(self.size)
        for offset, field in fields.items():
            data[offset : offset + len(field)] = field
        return bytes(data)


# The members of a struct


def _member_converter(member: cpp_types.Member) -> Converter:
    if member.bits and isinstance(member.type, cpp_types.Numeric):
        return BitFieldConverter(member.type.element, member.bits, member.first_bit)
    return converter_for(member.type)


def _named_members(struct: cpp_types.Struct, start: int = 0) -> Iterator[tuple[cpp_types.Member, int]]:
    """Yield each member with its offset. As in C++, an anonymous struct or union adds its members to its parent."""
    for member in struct.members or ():
        if member.name:
            yield member, start + member.offset
        elif isinstance(member.type, cpp_types.Struct):
            yield from _named_members(member.type, start + member.offset)


def _missing_members(struct: cpp_types.Struct, given: Mapping[Any, Any]) -> Iterator[list[str]]:
    """Yield the names for each member that is missing. A union takes one member, and so yields all of its names."""
    members: Sequence[cpp_types.Member] = struct.members or ()
    if struct.is_union and members:
        chosen = [member for member in members if not given.keys().isdisjoint(_names_in(member))]
        if len(chosen) > 1:
            both = [name for member in chosen for name in _names_in(member) if name in given]
            raise UnusableValue(f"has {' and '.join(both)}, which are in one union. Pass only one of them")
        if not chosen:
            yield [name for member in members for name in _names_in(member)]
        members = chosen
    for member in members:
        if not member.name and isinstance(member.type, cpp_types.Struct):
            yield from _missing_members(member.type, given)
        elif member.name and member.name not in given and not _is_empty(member.type):
            yield [member.name]


def _names_in(member: cpp_types.Member) -> list[str]:
    """Return the keys by which a dict can give a member: its name, or the names inside an anonymous member."""
    if not member.name and isinstance(member.type, cpp_types.Struct):
        return [inner.name for inner, _ in _named_members(member.type)]
    return [member.name]


def _is_empty(cpp_type: cpp_types.CppType) -> bool:
    """Detect a type that holds no data, such as a tag or a functor. A dict may leave out such a member."""
    if isinstance(cpp_type, cpp_types.Struct) and cpp_type.members is not None:
        return all(_is_empty(member.type) for member in cpp_type.members)
    return cpp_type.size == 0
