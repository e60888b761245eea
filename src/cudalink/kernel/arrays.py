"""Reading the arrays of other packages. None of those is imported here: whoever has such an array has done that."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from cudalink.kernel.errors import UNREADABLE, Refused

# No GPU has memory below this.
LOWEST_ADDRESS = 1 << 32
_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
# NumPy has no code for bfloat16, and the packages that add it use these.
_OTHER_TYPES = {"|b1": "bool", "<V2": "bfloat16", "<E2": "bfloat16"}
_NOT_CONTIGUOUS = "is a view that is not C-contiguous, and a pointer has no strides. Pass a contiguous copy"
_ON_THE_HOST = "is in the host's memory, and must be on a GPU. Copy it there first"


class Framework(NamedTuple):
    """A package whose arrays are ordered on its current stream.

    `has_started` is whether it can be asked for that stream. `glance` gives an array's address, and its traits:
    all else that its reader looks at, apart from its size.
    """

    has_started: Callable[[], bool]
    current_stream: Callable[[int], int]
    glance: Callable[[Any], tuple[int, object]]


class DeviceArray(NamedTuple):
    """`size` is in bytes. An `element` of None suits every pointer, and a `device` of None is for the driver to find.

    An array with no `framework` may have a `stream` of its own. `owner` has to live until the launch is made.
    """

    address: int
    size: int
    element: str | None
    device: int | None
    framework: Framework | None = None
    stream: int | None = None
    is_read_only: bool = False
    owner: object = None


def read_array(value: object, stream: int | None) -> DeviceArray | None:
    """None if the value is no kind of array. `stream` is the one that the launch will go on, if that is known."""
    if reader := _reader_of(value):
        return reader(value)
    if is_numpy_scalar(value):
        return None
    interface = getattr(value, "__cuda_array_interface__", None)
    has_dlpack = hasattr(value, "__dlpack_device__")
    if interface is None:
        return _read_dlpack(value, stream) if has_dlpack else None
    array = _read_interface(interface)
    if "stream" in interface or not has_dlpack:
        return array
    # An older interface, such as JAX's, does not say when the array is ready. DLPack sees to that.
    return _read_dlpack(value, stream)._replace(is_read_only=array.is_read_only)


def is_numpy_scalar(value: object) -> bool:
    """Detect a value such as numpy.float32(2). From NumPy 2.6 it has the DLPack methods, like an array."""
    return "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].generic)


def current_stream_among(values: Iterable[object]) -> int | None:
    """That of the first value that is a framework's array."""
    for value in values:
        reader = _reader_of(value)
        with contextlib.suppress(Refused, *UNREADABLE):
            array = reader(value) if reader else None
            if array and array.framework and array.device is not None:
                return array.framework.current_stream(array.device)
    return None


def _reader_of(value: object) -> Callable[[Any], DeviceArray] | None:
    """These know their device and their framework's stream, and some have no protocol for every element type."""
    cls: type = type(value)
    return _reader_of_class(cls)


@functools.lru_cache
def _reader_of_class(cls: type) -> Callable[[Any], DeviceArray] | None:
    readers = {"torch.Tensor": _read_tensor, "cupy.ndarray": _read_cupy, "cuda.Buffer": _read_buffer}
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        if reader := readers.get(f"{package}.{base.__name__}"):
            return reader
    return None


def _read_tensor(tensor: Any) -> DeviceArray:
    if not tensor.is_cuda:
        raise Refused(f"is on the device '{tensor.device}', and must be on a GPU. Move it there with .cuda()")
    address = tensor.data_ptr()
    size = tensor.nbytes
    if size and address == tensor.storage_offset() * tensor.element_size():
        raise Refused("is a tensor with no memory of its own: its storage has been freed, or it wraps other tensors")
    if not tensor.is_contiguous():
        raise Refused(f"{_NOT_CONTIGUOUS}, from .contiguous()")
    if tensor.is_conj() or tensor.is_neg():
        raise Refused("is a view whose memory has other signs. Pass its .resolve_conj().resolve_neg()")
    return DeviceArray(address, size, _torch_element(tensor.dtype), tensor.get_device(), _PYTORCH)


def _glance_at_tensor(tensor: Any) -> tuple[int, object]:
    dtype = tensor.dtype
    is_conjugate = dtype.is_complex and tensor.is_conj()
    return tensor.data_ptr(), (tensor.device, dtype, tensor.is_contiguous(), tensor.is_neg(), is_conjugate)


@functools.cache
def _torch_element(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def _torch_stream(device: int) -> int:
    """PyTorch's own compiler asks like this. The public way builds a Stream, which takes as long as a launch."""
    stream: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(device)
    return stream


def _torch_has_started() -> bool:
    return "torch.cuda" in sys.modules and bool(sys.modules["torch.cuda"].is_initialized())


_PYTORCH = Framework(_torch_has_started, _torch_stream, _glance_at_tensor)


def _read_cupy(array: Any) -> DeviceArray:
    if not array.flags.c_contiguous:
        raise Refused(f"{_NOT_CONTIGUOUS}, from cupy.ascontiguousarray")
    element = array.dtype.name if array.dtype.isnative else f"'{array.dtype.str}'"
    return DeviceArray(array.data.ptr, array.nbytes, element, array.data.device_id, _CUPY)


def _cupy_stream(device: int) -> int:
    stream: int = sys.modules["cupy"].cuda.get_current_stream(device).ptr
    return stream


def _glance_at_cupy(array: Any) -> tuple[int, object]:
    return array.data.ptr, (array.data.device_id, array.dtype, array.flags.c_contiguous)


_CUPY = Framework(lambda: "cupy.cuda" in sys.modules, _cupy_stream, _glance_at_cupy)
FRAMEWORKS = (_PYTORCH, _CUPY)


def _read_buffer(buffer: Any) -> DeviceArray:
    if not buffer.is_device_accessible:
        raise Refused(_ON_THE_HOST)
    return DeviceArray(int(buffer.handle), buffer.size, element=None, device=None)


def _read_interface(interface: Any) -> DeviceArray:
    address, is_read_only = interface["data"]
    type_code = interface["typestr"]
    element_size = int(type_code[2:].partition("[")[0])
    shape = tuple(interface["shape"])
    if interface.get("mask") is not None:
        raise Refused("has a mask, which the kernel would not see. Pass its data and its mask apart")
    if not _is_contiguous(shape, interface.get("strides"), element_size):
        raise Refused(_NOT_CONTIGUOUS)
    return DeviceArray(
        int(address or 0),
        element_size * math.prod(shape),
        _element_of(type_code, element_size),
        device=None,
        stream=interface.get("stream"),
        is_read_only=is_read_only,
    )


def _element_of(type_code: str, size: int) -> str:
    order, kind = type_code[0], type_code[1]
    if kind in _KINDS and order != ">":
        return f"{_KINDS[kind]}{8 * size}"
    return _OTHER_TYPES.get(type_code, f"'{type_code}'")


def _read_dlpack(value: Any, stream: int | None) -> DeviceArray:
    from cudalink.kernel import dlpack

    device_type, device = value.__dlpack_device__()
    if device_type not in (dlpack.CUDA, dlpack.CUDA_MANAGED):
        raise Refused(_ON_THE_HOST)
    exported = dlpack.export(value, stream)
    if not _is_contiguous(exported.shape, exported.strides, 1):
        raise Refused(_NOT_CONTIGUOUS)
    return DeviceArray(
        exported.address,
        exported.size,
        exported.element,
        device=int(device) if device_type == dlpack.CUDA else None,
        stream=stream or 0,
        is_read_only=exported.is_read_only,
        owner=exported.capsule,
    )


def _is_contiguous(shape: Sequence[int], strides: Sequence[int] | None, element_size: int) -> bool:
    """The stride of an axis with one element is never used, and an empty array uses none."""
    if strides is None or 0 in shape:
        return True
    expected = element_size
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True
