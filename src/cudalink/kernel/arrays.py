"""Read the arrays of other packages: their address, their elements, their layout, their device and their stream.

`read_array` turns any such array into a `DeviceArray`. It tries three ways, in this order:

1. The arrays of PyTorch, CuPy, numba and cuda.core are read directly. Each has a `KnownClass`.
2. The CUDA array interface, which is the attribute ``__cuda_array_interface__``.
3. DLPack, which is how JAX's arrays are read.

cudalink never imports those packages, because a caller who has such an array has already imported its package.
"""

import contextlib
import ctypes
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cudalink.kernel.errors import READ_ERRORS, UnusableValue

# The `element` of an array of structs. Their size is in `element_size`.
RECORDS = "records"
# An array that holds addresses has one of these elements.
ELEMENTS_OF_TABLES = ("uint8", "int8", "int64", "uint64", RECORDS, None)
_ON_THE_HOST = "is in the host's memory, and must be on a GPU. Copy it there first"


class strided:
    """Mark an array that need not be contiguous, for a kernel that takes the strides as other arguments.

    A pointer has no strides, so a `Kernel` normally refuses a view that is not C-contiguous, such as a transposed
    array. With this mark, the kernel gets the address of the view's first element. All other checks of the array still
    apply. The mark also works for a pointer in a struct. Accessors, spans and mdspans do not need it.

    Args:
        array: An array on a GPU. Pass its strides yourself: PyTorch counts them in elements, and CuPy and numba count
            them in bytes.

    Example:
        >>> source = "__global__ void clear(float *x, long long stride) { x[threadIdx.x * stride] = 0; }"
        >>> clear = Kernel(Program(source, "c++", ProgramOptions(arch="sm_80")), "clear")
        >>> column = torch.ones(32, 8, device="cuda")[:, 0]  # doctest: +SKIP
        >>> clear(strided(column), column.stride(0), grid=1, block=32)  # doctest: +SKIP
    """

    __slots__ = ("array",)

    def __init__(self, array: object) -> None:
        self.array = array

    @property
    def dtype(self) -> object:
        """The array's `dtype`."""
        return self.array.dtype  # type: ignore[attr-defined]

    def __repr__(self) -> str:
        return f"strided({self.array!r})"


class ArrayStandIn:
    """Takes the place of a tensor while torch.compile traces a call, when no more than the tensor's dtype is known."""

    def __init__(self, dtype: object) -> None:
        self.dtype = dtype


def unwrap_strided(value: object) -> object:
    """Return the array inside a `strided`, and any other value as it is."""
    return value.array if isinstance(value, strided) else value


class Framework(NamedTuple):
    """A package that queues its work on a current stream for each device. PyTorch and CuPy are the two frameworks.

    Attributes:
        has_started: Returns whether the package can be asked for its current stream.
        stream_getter: Takes a device, and returns a function that gives the handle of that device's current stream.
    """

    has_started: Callable[[], bool]
    stream_getter: Callable[[int], Callable[[], int]]


class DeviceArray(NamedTuple):
    """An array on a GPU, from any package.

    Attributes:
        address: The address of the first element.
        size: The bytes of all the elements.
        element: NumPy's name for the type of the elements, or RECORDS. None is plain memory, which suits every pointer.
        element_size: The bytes of one element.
        shape: The length of each axis. It may be left empty unless the array was read with `any_strides`.
        strides: The stride of each axis in bytes. It may be left empty, like `shape`.
        device: The number of the GPU, or None if the driver has to be asked.
        framework: The package whose current stream the array is used on, if there is such a package.
        stream: The array's own stream. Only an array with no `framework` can have it.
        is_read_only: Whether only a pointer to const may take the array.
        capsule: The DLPack export, which has to stay alive until the launch is made.
    """

    address: int
    size: int
    element: str | None
    element_size: int
    shape: Sequence[int] = ()
    strides: Sequence[int] = ()
    device: int | None = None
    framework: Framework | None = None
    stream: int | None = None
    is_read_only: bool = False
    capsule: object = None


class KnownClass(NamedTuple):
    """How to read the arrays of a class that cudalink knows by name.

    All fields but `read` are Python expressions in which `{x}` stands for the array. prepared.py uses the expressions
    to recognise an array that is like an array that passed the checks, so together they must cover everything that
    `read` looks at.

    Attributes:
        read: Takes an array and whether any strides are allowed, and returns the `DeviceArray`.
        address: The array's address.
        elements: A value that decides which pointers take the array, such as its dtype.
        layout: The array's shape and strides.
        device: The array's device. If this is None, the driver is asked.
        is_contiguous: Whether the array is C-contiguous.
        traits: Everything else that `read` looks at. A trait may refer to `{address}` and `{elements}`.
    """

    read: Callable[[Any, bool], DeviceArray]
    address: str
    elements: str | None
    layout: str
    device: str | None
    is_contiguous: str | None = None
    traits: tuple[str, ...] = ()


def read_array(value: object, stream: int | None, *, any_strides: bool = False) -> DeviceArray | None:
    """Return the array that `value` is, or None if it is not an array. Raise `UnusableValue` if no kernel can use it.

    `stream` is the stream that the launch will go on, if that is known.
    """
    if isinstance(value, strided):
        return read_array(value.array, stream, any_strides=True)
    if known := known_class_of(value):
        return known.read(value, any_strides)
    if is_numpy_scalar(value):
        return None
    interface = getattr(value, "__cuda_array_interface__", None)
    has_dlpack = hasattr(value, "__dlpack_device__")
    if interface is not None and ("stream" in interface or not has_dlpack):
        return _read_interface(value, interface, any_strides)
    if not has_dlpack:
        return None
    # An older interface, such as JAX's, does not say when the array is ready. DLPack makes the array ready.
    array = _read_dlpack(value, stream, any_strides)
    # JAX's arrays are immutable. Those of bfloat16 or 8-bit floats have no interface and no DLPack flag to say so.
    if "jax.Array" in _names_of(type(value)) or (interface and _read_interface(value, interface, True).is_read_only):
        return array._replace(is_read_only=True)
    return array


def is_array(value: object) -> bool:
    """Detect a value that `read_array` would try to read, or a stand-in for a tensor. The array is not checked."""
    value = unwrap_strided(value)
    if isinstance(value, ArrayStandIn) or known_class_of(value):
        return True
    # NumPy's values have the DLPack methods too, but a kernel gets their bytes.
    is_on_host = hasattr(value, "__array_interface__")
    return hasattr(value, "__cuda_array_interface__") or (hasattr(value, "__dlpack_device__") and not is_on_host)


def known_class_of(value: object) -> KnownClass | None:
    """Return the entry for the value's class, if cudalink reads that class directly instead of through a protocol.

    The protocols leave out the device, the framework's stream, some element types, or the strides of a broadcast.
    """
    cls: type = type(value)
    return known_class(cls)


@functools.lru_cache
def known_class(cls: type) -> KnownClass | None:
    """Return the entry for a class of arrays, or None if cudalink does not read that class directly."""
    return next((_KNOWN_CLASSES[name] for name in _names_of(cls) if name in _KNOWN_CLASSES), None)


def _names_of(cls: type) -> list[str]:
    """Return "package.Class" for a class and for each of its bases."""
    return [f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in cls.__mro__]


def is_numpy_scalar(value: object) -> bool:
    """Detect a value such as numpy.float32(2). From NumPy 2.6 it has the DLPack methods, like an array."""
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].generic)


def stream_for_dlpack(values: Sequence[object]) -> int | None:
    """Return the stream on which the DLPack arrays among these values have to be ready, if there are such arrays.

    That is the current stream of the first value that belongs to a framework, because the launch will go there.
    """
    values = list(map(unwrap_strided, values))
    if not any(hasattr(value, "__dlpack__") and not known_class_of(value) for value in values):
        return None
    for value in filter(known_class_of, values):
        with contextlib.suppress(UnusableValue, *READ_ERRORS):
            array = read_array(value, None, any_strides=True)
            if array and array.framework and array.device is not None:
                return array.framework.stream_getter(array.device)()
    return None


def is_contiguous(shape: Sequence[int], strides: Sequence[int], element_size: int) -> bool:
    """Check for C order with no gaps. An axis of length 1 never uses its stride, and an empty array uses no stride."""
    if 0 in shape:
        return True
    expected = _contiguous_strides(shape, element_size)
    return all(length == 1 or stride == wanted for length, stride, wanted in zip(shape, strides, expected, strict=True))


def extreme_offsets(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """Return the lowest and the highest offset of an element, in the unit of the strides. A stride may be negative."""
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True) if length]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)


def _contiguous_strides(shape: Sequence[int], element_size: int) -> list[int]:
    return [element_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _checked_strides(
    shape: Sequence[int], strides: Sequence[int] | None, element_size: int, any_strides: bool
) -> Sequence[int]:
    """Return an array's strides. In both protocols, an array that gives no strides is contiguous."""
    if strides is None:
        return _contiguous_strides(shape, element_size) if any_strides else ()
    if not any_strides and not is_contiguous(shape, strides, element_size):
        raise _not_contiguous("a contiguous copy")
    return strides


def _not_contiguous(copy: str) -> UnusableValue:
    """Return the error for an array that is not contiguous. `copy` says how its package makes a contiguous copy."""
    return UnusableValue(
        f"is a view that is not C-contiguous, and a pointer has no strides. Pass {copy}, or if the kernel takes the "
        "strides as other arguments, pass cudalink.strided(view)"
    )


# PyTorch


# A tensor with no storage gives its offset as its address. No offset reaches 16 TiB, and most addresses do.
_TENSOR_HAS_NO_MEMORY = "{address} < 1 << 44 and {address} == {x}.storage_offset() * {x}.element_size() and {x}.nbytes"
_has_no_memory = eval("lambda x, address: " + _TENSOR_HAS_NO_MEMORY.format(x="x", address="address"))


def _read_tensor(tensor: Any, any_strides: bool) -> DeviceArray:
    if not tensor.is_cuda:
        raise UnusableValue(f"is on the device '{tensor.device}', and must be on a GPU. Move it there with .cuda()")
    address = tensor.data_ptr()
    if _has_no_memory(tensor, address):
        raise UnusableValue(
            "is a tensor with no memory of its own: its storage has been freed, or it wraps other tensors"
        )
    if not any_strides and not tensor.is_contiguous():
        raise _not_contiguous("its .contiguous()")
    if tensor.is_conj() or tensor.is_neg():
        raise UnusableValue("is a view whose memory has other signs. Pass its .resolve_conj().resolve_neg()")
    element, element_size = element_of_torch(tensor.dtype), tensor.element_size()
    shape, strides = (), []
    if any_strides:
        shape, strides = tensor.shape, [stride * element_size for stride in tensor.stride()]
    return DeviceArray(address, tensor.nbytes, element, element_size, shape, strides, tensor.get_device(), _PYTORCH)


def element_of_torch(dtype: object) -> str:
    """Return NumPy's name for a dtype of PyTorch's."""
    return str(dtype).removeprefix("torch.")


def _torch_stream_getter(device: int) -> Callable[[], int]:
    # PyTorch's own compiler asks in this way. The public way builds a Stream, which takes as long as a launch.
    return functools.partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, device)


def _torch_has_started() -> bool:
    return "torch.cuda" in sys.modules and bool(sys.modules["torch.cuda"].is_initialized())


_PYTORCH = Framework(_torch_has_started, _torch_stream_getter)
_TENSOR = KnownClass(
    _read_tensor,
    address="{x}.data_ptr()",
    elements="{x}.dtype",
    layout="{x}.shape, {x}.stride()",
    device="{x}.device",
    is_contiguous="{x}.is_contiguous()",
    traits=("{x}.is_neg()", "{elements}.is_complex and {x}.is_conj()", _TENSOR_HAS_NO_MEMORY),
)


# CuPy


def _read_cupy(array: Any, any_strides: bool) -> DeviceArray:
    if not any_strides and not array.flags.c_contiguous:
        raise _not_contiguous("a copy from cupy.ascontiguousarray")
    element, memory = _element_of(array.dtype.str, array.dtype), array.data
    return DeviceArray(
        memory.ptr, array.nbytes, element, array.itemsize, array.shape, array.strides, memory.device_id, _CUPY
    )


def _cupy_stream_getter(device: int) -> Callable[[], int]:
    get_current_stream = sys.modules["cupy"].cuda.get_current_stream
    return lambda: get_current_stream(device).ptr


_CUPY = Framework(lambda: "cupy.cuda" in sys.modules, _cupy_stream_getter)
_CUPY_ARRAY = KnownClass(
    _read_cupy,
    address="{x}.data.ptr",
    elements="{x}.dtype",
    layout="{x}.shape, {x}.strides",
    device="{x}.data.device_id",
    # The public `flags` builds an object, which takes seven times as long.
    is_contiguous="{x}._c_contiguous",
)
FRAMEWORKS = (_PYTORCH, _CUPY)


# numba and cuda.core


def _read_numba(array: Any, any_strides: bool) -> DeviceArray:
    # numba's interface leaves out the strides of a broadcast array, as if the array were contiguous.
    return _read_interface(array, {**array.__cuda_array_interface__, "strides": array.strides}, any_strides)


_NUMBA_ARRAY = KnownClass(
    _read_numba,
    address="({x}.device_ctypes_pointer.value or 0)",
    elements="({x}.dtype, {x}.shape, {x}.strides)",
    layout="{x}.shape",
    device=None,
    traits=("None if {x}.stream == 0 else int({x}.stream)",),
)


def _read_buffer(buffer: Any, any_strides: bool) -> DeviceArray:
    if not buffer.is_device_accessible:
        raise UnusableValue(_ON_THE_HOST)
    return DeviceArray(int(buffer.handle), buffer.size, element=None, element_size=1, shape=[buffer.size], strides=[1])


_BUFFER = KnownClass(
    _read_buffer,
    address="int({x}.handle)",
    elements=None,
    layout="{x}.size",
    device="{x}.device_id",
    traits=("{x}.is_device_accessible",),
)
_KNOWN_CLASSES = {
    "torch.Tensor": _TENSOR,
    "cupy.ndarray": _CUPY_ARRAY,
    "numba.DeviceNDArrayBase": _NUMBA_ARRAY,
    "cuda.Buffer": _BUFFER,
}


# The CUDA array interface


_INTERFACE_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
# NumPy has no code for bfloat16 or 8-bit floats, and the packages that add them use these codes.
_INTERFACE_OTHER_TYPES = {"|b1": "bool", "<V2": "bfloat16", "<E2": "bfloat16", "<f1": "float8_e5m2"}


def _read_interface(value: object, interface: Any, any_strides: bool) -> DeviceArray:
    """Read an array from its ``__cuda_array_interface__``, which is the dict `interface`."""
    address, is_read_only = interface["data"]
    type_code = interface["typestr"]
    element_size = int(type_code[2:].partition("[")[0])
    shape = tuple(interface["shape"])
    if interface.get("mask") is not None:
        raise UnusableValue("has a mask, which the kernel would not see. Pass its data and its mask as two arguments")
    return DeviceArray(
        int(address or 0),
        element_size * math.prod(shape),
        _element_of(type_code, getattr(value, "dtype", None)),
        element_size,
        shape,
        _checked_strides(shape, interface.get("strides"), element_size, any_strides),
        stream=interface.get("stream"),
        is_read_only=is_read_only,
    )


def _element_of(type_code: str, dtype: object) -> str:
    """Return NumPy's name for the elements. Most 8-bit floats can be distinguished only by the array's `dtype`."""
    order, kind, size = type_code[0], type_code[1], type_code[2:]
    if size == "1" and (name := getattr(dtype, "name", "")).startswith("float8"):
        return name
    if type_code in _INTERFACE_OTHER_TYPES:
        return _INTERFACE_OTHER_TYPES[type_code]
    if kind == "V":
        return RECORDS
    if kind in _INTERFACE_KINDS and order != ">":
        return f"{_INTERFACE_KINDS[kind]}{8 * int(size)}"
    return f"'{type_code}'"


# DLPack


# These constants are from dlpack.h. The first two are kinds of device.
_DLPACK_CUDA, _DLPACK_CUDA_MANAGED = 2, 13
_LEGACY_STREAM = 1
# The flags of a versioned export.
_READ_ONLY, _IS_COPY = 1, 2
# The codes of DLDataTypeCode. The names in the first table still need their number of bits.
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_NAMED_KINDS = {
    6: "bool",
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_DLPACK_MAJOR = 1


def _read_dlpack(value: Any, stream: int | None, any_strides: bool) -> DeviceArray:
    """Read an array through DLPack, and have its package make the array ready on `stream`."""

    device_type, device = value.__dlpack_device__()
    if device_type not in (_DLPACK_CUDA, _DLPACK_CUDA_MANAGED):
        raise UnusableValue(_ON_THE_HOST)
    exported = _export_dlpack(value, stream)
    return DeviceArray(
        exported.address,
        exported.element_size * math.prod(exported.shape),
        exported.element,
        exported.element_size,
        exported.shape,
        _checked_strides(exported.shape, exported.strides, exported.element_size, any_strides),
        device=int(device) if device_type == _DLPACK_CUDA else None,
        stream=stream or 0,
        is_read_only=exported.is_read_only,
        capsule=exported.capsule,
    )


class _DLPackExport(NamedTuple):
    """What a DLPack capsule says about an array. The fields mean the same as in `DeviceArray`.

    `strides` is None if the export has no strides. The `capsule` is not consumed, so deleting it frees the export.
    """

    address: int
    element: str
    element_size: int
    shape: list[int]
    strides: list[int] | None
    is_read_only: bool
    capsule: object


def _export_dlpack(array: Any, stream: int | None) -> _DLPackExport:
    """Ask an array's package to export the array, and to make it ready on this stream or on the default stream."""
    capsule = _capsule_of(array, stream or _LEGACY_STREAM)
    plain_struct, versioned_struct, name_of, pointer_in = _dlpack_api()
    name = name_of(capsule)
    if name == b"dltensor":
        tensor, flags = plain_struct.from_address(pointer_in(capsule, name)), 0
    else:
        versioned = versioned_struct.from_address(pointer_in(capsule, b"dltensor_versioned"))
        if versioned.major != _DLPACK_MAJOR:
            raise UnusableValue(
                f"exports version {versioned.major}.{versioned.minor} of DLPack, and cudalink reads version "
                f"{_DLPACK_MAJOR}. Upgrade cudalink, or pass the array's address as an int"
            )
        tensor, flags = versioned.tensor, versioned.flags
    if flags & _IS_COPY:
        raise UnusableValue("exports a copy of itself, which would be freed while the kernel runs")
    element_size = (tensor.bits * tensor.lanes + 7) // 8
    return _DLPackExport(
        address=tensor.data + tensor.byte_offset,
        element=_dlpack_element_of(tensor),
        element_size=element_size,
        shape=tensor.shape[: tensor.rank],
        strides=[stride * element_size for stride in tensor.strides[: tensor.rank]] if tensor.strides else None,
        is_read_only=bool(flags & _READ_ONLY),
        capsule=capsule,
    )


def _capsule_of(array: Any, stream: int) -> object:
    """Return the array's DLPack capsule, in the versioned format if its package has that format."""
    try:
        return array.__dlpack__(stream=stream, max_version=(_DLPACK_MAJOR, 1))
    except TypeError:
        # This is how the protocol detects a producer that is older than version 1.
        return array.__dlpack__(stream=stream)


def _dlpack_element_of(tensor: Any) -> str:
    """Return NumPy's name for the elements of a DLTensor, or a description if NumPy has no name for them."""
    if tensor.kind in _DLPACK_NAMED_KINDS:
        return _DLPACK_NAMED_KINDS[tensor.kind]
    if tensor.kind in _DLPACK_KINDS:
        return f"{_DLPACK_KINDS[tensor.kind]}{tensor.bits}"
    return f"DLPack's type {tensor.kind} of {tensor.bits} bits"


@functools.cache
def _dlpack_api() -> tuple[Any, Any, Any, Any]:
    """Return the two structures of dlpack.h, and the functions that give a capsule's name and its pointer.

    They are defined at the first use, because that takes time at start-up and most programs never need them.
    """

    class DLTensor(ctypes.Structure):
        _fields_ = (
            ("data", ctypes.c_uint64),
            ("device_type", ctypes.c_int32),
            ("device", ctypes.c_int32),
            ("rank", ctypes.c_int32),
            ("kind", ctypes.c_uint8),
            ("bits", ctypes.c_uint8),
            ("lanes", ctypes.c_uint16),
            ("shape", ctypes.POINTER(ctypes.c_int64)),
            ("strides", ctypes.POINTER(ctypes.c_int64)),
            ("byte_offset", ctypes.c_uint64),
        )

    class DLManagedTensorVersioned(ctypes.Structure):
        _fields_ = (
            ("major", ctypes.c_uint32),
            ("minor", ctypes.c_uint32),
            ("manager", ctypes.c_void_p),
            ("deleter", ctypes.c_void_p),
            ("flags", ctypes.c_uint64),
            ("tensor", DLTensor),
        )

    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return DLTensor, DLManagedTensorVersioned, name_of, pointer_in
