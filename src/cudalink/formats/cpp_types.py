"""The C++ types of a kernel's parameters, as far as a launch needs to know them. Sizes and offsets are in bytes.

The types are named tuples, because every process that makes a Kernel would wait 4 ms for dataclasses to be defined.
"""

from __future__ import annotations

import re
from typing import Literal, NamedTuple

POINTER_SIZE = 8


class Numeric(NamedTuple):
    """A number, or `length` numbers in a row, as in float4. An enumeration counts as its underlying integer.

    `element` is NumPy's or PyTorch's name for the type of each number, such as "int32" or "float8_e5m2".
    """

    form: Literal["scalar", "vector", "complex"]
    element: str
    length: int
    alignment: int

    @property
    def size(self) -> int:
        return self.length * size_of(self.element)

    @property
    def as_complex(self) -> str | None:
        """Return the name of the complex element that has the same bytes, if there is such an element."""
        if self.length == 2 and self.element in ("float32", "float64"):
            return f"complex{8 * self.size}"
        return None


class Pointer(NamedTuple):
    """A pointer or a reference. A pointer to an array counts as a pointer to its first element.

    `pointee` is None where any elements will do: for void, char, unsigned char, an enumeration, a function, or a type
    whose size is not known. The members of a struct that is pointed to are not listed.
    """

    pointee: Numeric | Pointer | Struct | None
    is_const: bool
    is_function: bool = False

    @property
    def size(self) -> int:
        return POINTER_SIZE

    @property
    def alignment(self) -> int:
        return POINTER_SIZE


class FixedArray(NamedTuple):
    """An array that is a member of a struct. With several dimensions, `element` is a FixedArray too."""

    element: CppType
    length: int

    @property
    def size(self) -> int:
        return self.length * self.element.size


class Member(NamedTuple):
    """A member of a struct, `offset` bytes from its start. An anonymous struct or union has the name "".

    A bit-field has `bits` bits, which start `first_bit` (0 to 7) bits above the lowest bit of the byte at `offset`.
    """

    name: str
    type: CppType
    offset: int
    bits: int | None = None
    first_bit: int = 0


class Struct(NamedTuple):
    """A struct, a class or a union. `members` is None if they are not known.

    The members of its bases come first, as if they were its own. A member that a later member hides is named
    "Base::name". `alignment` is 1 if it is not known.
    """

    name: str
    size: int
    members: tuple[Member, ...] | None = None
    is_union: bool = False
    alignment: int = 1


class View(NamedTuple):
    """A struct that holds an array's address, shape and strides: an accessor, a TensorInfo, a span or an mdspan.

    `extents` has the fixed length of each dimension, or None where the length is dynamic. `extent_offsets` says where
    each length is stored, and has None for a length that is not stored. `stride_offsets` says where each stride is
    stored, in elements, if `order` is "strided". Otherwise the array must be contiguous in that order.

    With a `rank_offset`, the view takes any rank up to the length of `extents`, and stores the rank there as an int.
    A view that `is_flat`, such as a span, has one dimension, and takes a contiguous array of any rank.
    `index` is the integer element in which the lengths and strides are stored, and in which the kernel indexes.
    """

    name: str
    size: int
    pointer: Pointer
    pointer_offset: int
    index: str  # type: ignore[assignment]
    order: Literal["strided", "C", "F"]
    extents: tuple[int | None, ...]
    extent_offsets: tuple[int | None, ...]
    stride_offsets: tuple[int, ...] = ()
    rank_offset: int | None = None
    is_flat: bool = False


class Unknown(NamedTuple):
    """A parameter of which only the size is known."""

    size: int


CppType = Numeric | Pointer | FixedArray | Struct | View | Unknown


def size_of(element: str) -> int:
    """Return the bytes that one element takes. The first number in its name is its bits, and a bool has 8."""
    bits = re.search(r"\d+", element)
    return int(bits[0]) // 8 if bits else 1
