"""Check a Python value against a C++ type, and convert it to the bytes that the kernel gets.

Each kind of type has a converter. This module has those for numbers, pointers and opaque bytes. Structs, their member
arrays and views such as accessors are in structs.py.
"""

import abc
import contextlib
import ctypes
import importlib
import numbers
import struct
from collections.abc import Mapping, Sequence, Set, Sized
from typing import Any, NamedTuple

from cudalink.formats import cpp_types
from cudalink.formats.cpp_types import POINTER_SIZE
from cudalink.kernel import contexts, numerics
from cudalink.kernel.arrays import RECORDS, DeviceArray, is_numpy_scalar, read_array, unmarked
from cudalink.kernel.errors import Refused
from cudalink.kernel.mirrors import MirrorCheck

# No GPU has memory below this address.
LOWEST_ADDRESS = 1 << 32
_TENSOR_MAP_SIZE = 128
_PLAIN_BYTES = ("uint8", "int8", RECORDS)
# The classes of cuda-bindings for the handles that are pointers in C++, and for the handles that are integers.
_POINTER_HANDLES = ("CUdeviceptr", "CUgraphExec", "cudaGraphExec_t", "CUgraphDeviceNode", "cudaGraphDeviceNode_t")
_INTEGER_HANDLES = (
    "CUtexObject", "cudaTextureObject_t", "CUsurfObject", "cudaSurfaceObject_t", "CUgraphConditionalHandle",
    "cudaGraphConditionalHandle",
)  # fmt: skip
# The classes of cuda.core and CuPy that own such a handle.
_HANDLE_OWNERS = ("TextureObject", "SurfaceObject", "GraphCondition")


class Converted(NamedTuple):
    """The bytes that the kernel gets for a value, and the array that they point to, if the value is an array."""

    data: bytes
    array: DeviceArray | None = None


class SubValue(NamedTuple):
    """A member or an item of a value, which has a converter of its own. `offset` is from the start of the value."""

    key: str | int
    value: Any
    converter: "Converter"
    offset: int


class Converter(abc.ABC):
    """Checks and converts the values for one C++ type, which has `size` bytes.

    A converter that takes an array puts its address `address_offset` bytes into the result. That address has to be a
    multiple of `alignment`.
    """

    address_offset = 0
    alignment = 1

    def __init__(self, size: int) -> None:
        self.size = size

    def split(self, value: Any) -> Sequence[SubValue] | None:
        """Return the parts of a value such as a dict, or None if the value is converted as a whole."""
        return None

    @abc.abstractmethod
    def convert(self, value: Any, stream: int | None) -> Converted:
        """Convert a whole value, or raise `Refused`. `stream` is the stream of the launch, if that is known."""


class OpaqueConverter(Converter):
    """A type whose members are not known. It takes any value that has the right number of bytes.

    `wanted` tells a user what to pass. It continues the words "and must be".
    """

    def __init__(self, size: int, wanted: str) -> None:
        super().__init__(size)
        self._wanted = wanted

    def convert(self, value: Any, stream: int | None) -> Converted:
        data = host_bytes(value)
        if data is None:
            raise Refused(f"is of type {type(value).__name__}, and must be {self._wanted}")
        if len(data) != self.size:
            raise Refused(
                f"has {len(data)} bytes, and must have {self.size}. Check its type, its fields and its padding"
            )
        return Converted(data)


class MirroredConverter(OpaqueConverter):
    """A type whose layout is known. It takes plain bytes, or a ctypes or NumPy value that has the same layout."""

    def __init__(self, cpp_type: cpp_types.CppType, wanted: str) -> None:
        super().__init__(cpp_type.size, wanted)
        self._mirrors = MirrorCheck(cpp_type)

    def convert(self, value: Any, stream: int | None) -> Converted:
        converted = super().convert(value, stream)
        self._mirrors.check(value)
        return converted


class NumberConverter(Converter):
    """An integer, a float, a bool or an enumeration. A texture or another handle is an integer of 64 bits."""

    def __init__(self, element: str) -> None:
        super().__init__(cpp_types.size_of(element))
        self.element = element
        self._encode = numerics.encoder_for(element)

    def convert(self, value: Any, stream: int | None) -> Converted:
        if self.element == "uint64" and (handle := _handle_in(value)) is not None:
            value = handle
        return Converted(self._encode(value))


class Float8Converter(NumberConverter):
    """An 8-bit float. It takes a number, or its bits as one plain byte."""

    def convert(self, value: Any, stream: int | None) -> Converted:
        if has_no_numbers(value):
            return _ONE_BYTE.convert(value, stream)
        is_numpy_byte = is_numpy_scalar(value) and value.dtype.name in _PLAIN_BYTES
        if is_numpy_byte or isinstance(value, ctypes.c_uint8 | ctypes.c_int8):
            raise Refused(
                "is an 8-bit integer, which may mean a number or its bits. Pass a float, or the bits as bytes"
            )
        return super().convert(value, stream)


class VectorConverter(MirroredConverter):
    """A fixed number of components that hold no pointer: a float4, a dim3, a complex number or a member array."""

    def __init__(self, component: Converter, vector: cpp_types.Numeric | cpp_types.FixedArray) -> None:
        super().__init__(vector, f"a tuple of its {vector.length} components")
        self._component = component
        self._length = vector.length

    def convert(self, value: Any, stream: int | None) -> Converted:
        if has_no_numbers(value) or self._is_stored_alike(value):
            return super().convert(value, stream)
        components = items_of(value, self._length, "components")
        if packed := self._packed_at_once(components):
            return Converted(packed)
        try:
            return Converted(b"".join([self._component.convert(component, None).data for component in components]))
        except Refused as refused:
            raise Refused(f"has a component that {refused}") from None

    def _packed_at_once(self, components: list[Any]) -> bytes | None:
        """Pack plain numbers with one call. Return None if any needs converting, or an error, of its own."""
        if not isinstance(self._component, NumberConverter):
            return None
        classes: set[type] = set(map(type, components))
        code, *others = {numerics.format_code(self._component.element, cls) for cls in classes} or {None}
        with contextlib.suppress(struct.error, OverflowError):
            return struct.pack(f"<{self._length}{code}", *components) if code and not others else None
        return None

    def _is_stored_alike(self, value: Any) -> bool:
        """Detect a NumPy array whose bytes are already right, so that a long table is not converted item by item."""
        if not isinstance(self._component, NumberConverter) or not hasattr(value, "__array_interface__"):
            return False
        return bool(value.shape == (self._length,) and str(value.dtype) == self._component.element)


class ComplexConverter(VectorConverter):
    """Two floats that also take a complex number. A real number suits a complex type, and not a float2 or a double2."""

    def __init__(self, component: Converter, pair: cpp_types.Numeric) -> None:
        super().__init__(component, pair)
        self._takes_real = pair.form == "complex"

    def convert(self, value: Any, stream: int | None) -> Converted:
        if isinstance(value, numbers.Complex) and (self._takes_real or not isinstance(value, numbers.Real)):
            value = (value.real, value.imag)
        return super().convert(value, stream)


class PointerConverter(Converter):
    """A pointer or a reference. It takes an array, None, or an address."""

    def __init__(self, pointer: cpp_types.Pointer) -> None:
        super().__init__(POINTER_SIZE)
        self._pointer = pointer
        if pointer.pointee is not None:
            self.alignment = pointer.pointee.alignment

    def convert(self, value: Any, stream: int | None) -> Converted:
        array = read_array(value, stream)
        if array is None:
            return Converted(address_bytes(self._address_in(value)))
        self.check(array, "Convert it, or to have its bytes read as they are, pass its address as an int")
        return Converted(address_bytes(array.address), array)

    def check(self, array: DeviceArray, remedy: str) -> None:
        """Refuse an array that this pointer must not point to. `remedy` is for an array with the wrong elements."""
        if array.element and (wanted := self._elements_wanted(array)):
            held = f"records of {array.element_size} bytes" if array.element == RECORDS else array.element
            raise Refused(f"holds {held}, and must hold {wanted}. {remedy}")
        if array.is_read_only and not self._pointer.is_const:
            raise Refused("is read-only, and the kernel may write to it. Pass a copy, or make it a pointer to const")
        if array.address % self.alignment:
            raise Refused(
                f"starts at {array.address:#x}, and must start at a multiple of {self.alignment}. Pass a copy"
            )

    def _elements_wanted(self, array: DeviceArray) -> str | None:
        """Describe the elements that the array should have, or return None if its elements are right."""
        pointee = self._pointer.pointee
        if pointee is None:
            return None
        if isinstance(pointee, cpp_types.Struct):
            # An array of plain numbers is a common way to allocate structs, so only records are compared.
            is_right = array.element != RECORDS or array.element_size == pointee.size
            wanted = f"records of {pointee.size} bytes, the size of {pointee.name} with its padding"
        elif isinstance(pointee, cpp_types.Pointer):
            is_right = array.element in ("int64", "uint64")
            wanted = "int64 or uint64"
        elif pointee.element.startswith("float8"):
            is_right = array.element_size == 1 and array.element in (pointee.element, *_PLAIN_BYTES)
            wanted = f"{pointee.element} or plain bytes"
        elif pointee.element == "int8" and pointee.form == "scalar":
            is_right = array.element_size == 1
            wanted = "int8 or other elements of one byte"
        else:
            is_right = array.element in (pointee.element, pointee.as_complex)
            wanted = " or ".join(filter(None, (pointee.element, pointee.as_complex)))
        return None if is_right else wanted

    def _address_in(self, value: Any) -> int:
        """Return the address that a value other than an array stands for."""
        value = unmarked(value)
        if value is None:
            return 0
        if isinstance(value, ctypes.c_void_p):
            return value.value or 0
        if type(value).__name__ in _POINTER_HANDLES:
            return int(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise Refused(
                f"is of type {type(value).__name__}, and must be an array on a GPU, None, or an address as an int"
            )
        address = numerics.checked_integer(value, range(1 << 64))
        # The address of a device function can be small. So can that of host memory which is registered with the driver.
        if 0 < address < LOWEST_ADDRESS and not (self._pointer.is_function or contexts.is_pinned(address)):
            raise Refused(
                f"is {address}, which is too small to be an address on a GPU. Check the order of the arguments. "
                "To pass it all the same, wrap it in ctypes.c_void_p"
            )
        return address


class UnknownConverter(OpaqueConverter):
    """A parameter of which only the size is known. If that is the size of a pointer, it also takes an array."""

    def __init__(self, size: int) -> None:
        super().__init__(
            size,
            f"a value of {size} bytes. The code does not tell this parameter's type, so a number must come with a type "
            "of its own, such as numpy.float32(2) or ctypes.c_int(2). A Kernel that is made from a Program knows the "
            'types, for extern "C" too',
        )

    def convert(self, value: Any, stream: int | None) -> Converted:
        if self.size == POINTER_SIZE and not is_numpy_scalar(value) and not is_record(value):
            if array := read_array(value, stream):
                return Converted(address_bytes(array.address), array)
            # A double is unlikely to be given as so large an int.
            is_address = type(value) is int and (value == 0 or value >= LOWEST_ADDRESS)
            if is_address or value is None:
                return _ANY_POINTER.convert(value, stream)
            if (handle := _handle_in(value)) is not None:
                return Converted(address_bytes(handle))
        return super().convert(value, stream)


_ONE_BYTE = OpaqueConverter(1, "a number or one byte")
_ANY_POINTER = PointerConverter(cpp_types.Pointer(None, is_const=True))
address_bytes = struct.Struct("<Q").pack


def numeric_converter(numeric: cpp_types.Numeric) -> Converter:
    """Return the converter for a number, a vector such as float4, or a complex number."""
    is_float8 = numeric.element.startswith("float8")
    number = Float8Converter(numeric.element) if is_float8 else NumberConverter(numeric.element)
    if numeric.form == "scalar":
        return number
    if numeric.form == "complex" or numeric.as_complex:
        return ComplexConverter(number, numeric)
    return VectorConverter(number, numeric)


def items_of(value: Any, length: int, noun: str) -> list[Any]:
    """Return the items of a tuple, a list or an array in the host's memory, which must have `length` of them."""
    is_ordered = isinstance(value, Sized) and not isinstance(value, Mapping | Set | str)
    if not is_ordered or hasattr(value, "__cuda_array_interface__"):
        raise Refused(f"is of type {type(value).__name__}. Pass a tuple of its {length} {noun}")
    if len(value) != length:
        raise Refused(f"has {len(value)} {noun}, and must have {length}")
    return list(value)


def host_bytes(value: Any) -> bytes | None:
    """Return the bytes of a ctypes value, a NumPy scalar or array, a tensor map or any buffer. Else return None."""
    if hasattr(value, "__array_interface__"):
        return None if value.dtype.hasobject else bytes(value.tobytes())
    if type(value).__name__ in ("CUtensorMap", "CUtensorMap_st") and hasattr(value, "getPtr"):
        return ctypes.string_at(value.getPtr(), _TENSOR_MAP_SIZE)
    if type(value).__name__ == "TensorMapDescriptor":
        # cuda.core gives the bytes only to its own launcher, as a table of pointers to the arguments.
        arguments = importlib.import_module("cuda.core._kernel_arg_handler").ParamHolder([value])
        return ctypes.string_at(ctypes.c_void_p.from_address(arguments.ptr), _TENSOR_MAP_SIZE)
    try:
        return memoryview(value).tobytes()
    except (TypeError, BufferError):
        return None


def is_record(value: Any) -> bool:
    """Detect a NumPy scalar or array that has named fields."""
    return hasattr(value, "__array_interface__") and value.dtype.names is not None


def has_no_numbers(value: Any) -> bool:
    """Detect a value that has no numbers of its own to convert, and so is taken as its bytes."""
    return isinstance(value, bytes | bytearray | ctypes.Structure) or is_record(value)


def _handle_in(value: Any) -> int | None:
    """Return the handle that a texture, a surface, a graph or a CUdeviceptr holds. Return None for any other value."""
    name = type(value).__name__
    if name in _POINTER_HANDLES or name in _INTEGER_HANDLES:
        return int(value)
    if name in _HANDLE_OWNERS:
        return int(value.ptr if hasattr(value, "ptr") else value.handle)
    return None
