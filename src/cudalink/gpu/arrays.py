"""Reading the arrays of other packages. None of those is imported here: whoever has such an array has done that."""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from cudalink.gpu import Refused

_KINDS = {"i": "int", "u": "uint", "f": "float", "c": "complex"}
# NumPy has no code for bfloat16, and the packages that add it use these.
_OTHER_TYPES = {"|b1": "bool", "<V2": "bfloat16", "<E2": "bfloat16"}
_NOT_CONTIGUOUS = "is a view that is not C-contiguous, and a pointer has no strides. Pass a contiguous copy"
_ON_THE_HOST = "is in the host's memory, and must be on a GPU. Copy it there first"


class Framework(NamedTuple):
    """A package whose arrays are ordered on its current stream.

    `glance` gives an array's address, and its traits: all else that its reader looks at, apart from its size.
    """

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
    """None if the value is no kind of array. `stream` is the one that the user named for the launch."""
    cls: type = type(value)
    if reader := _reader_for(cls):
        return reader(value)
    interface = getattr(value, "__cuda_array_interface__", None)
    if interface is not None:
        return _read_interface(interface)
    if hasattr(value, "__dlpack_device__"):
        return _read_dlpack(value, stream)
    if hasattr(value, "__array_interface__") and hasattr(value, "__len__"):
        raise Refused(_ON_THE_HOST)
    return None


@functools.lru_cache
def _reader_for(cls: type) -> Callable[[Any], DeviceArray] | None:
    """These know their device and their framework's stream, and some have no protocol for every element type."""
    readers = {"torch.Tensor": _read_tensor, "cupy.ndarray": _read_cupy, "cuda.Buffer": _read_buffer}
    for base in cls.__mro__:
        package = base.__module__.partition(".")[0]
        if reader := readers.get(f"{package}.{base.__name__}"):
            return reader
    return None


def _read_tensor(tensor: Any) -> DeviceArray:
    if not tensor.is_cuda:
        raise Refused(f"is on the device '{tensor.device}', and must be on a GPU. Move it there with .cuda()")
    try:
        address = tensor.data_ptr()
        size = tensor.nbytes
    except RuntimeError as error:
        raise Refused(f"is a tensor with no plain memory, such as a sparse or a fake one ({error})") from None
    if size and not address:
        raise Refused("is a tensor with no memory of its own. Pass the plain tensor that it wraps")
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


_PYTORCH = Framework(_torch_stream, _glance_at_tensor)


def _read_cupy(array: Any) -> DeviceArray:
    if not array.flags.c_contiguous:
        raise Refused(f"{_NOT_CONTIGUOUS}, from cupy.ascontiguousarray")
    return DeviceArray(array.data.ptr, array.nbytes, array.dtype.name, array.data.device_id, _CUPY)


def _cupy_stream(device: int) -> int:
    stream: int = sys.modules["cupy"].cuda.get_current_stream(device).ptr
    return stream


def _glance_at_cupy(array: Any) -> tuple[int, object]:
    return array.data.ptr, (array.data.device_id, array.dtype, array.flags.c_contiguous)


_CUPY = Framework(_cupy_stream, _glance_at_cupy)


def _read_buffer(buffer: Any) -> DeviceArray:
    try:
        address = int(buffer.handle)
        is_for_gpus = buffer.is_device_accessible
    except RuntimeError as error:
        raise Refused(f"is a Buffer that cannot be used ({error})") from None
    if not is_for_gpus:
        raise Refused(_ON_THE_HOST)
    return DeviceArray(address, buffer.size, element=None, device=None)


def _read_interface(interface: Any) -> DeviceArray:
    try:
        address, is_read_only = interface["data"]
        type_code = interface["typestr"]
        element_size = int(type_code[2:].partition("[")[0])
        shape = tuple(interface["shape"])
        size = element_size * math.prod(shape)
        array = DeviceArray(
            int(address or 0),
            size,
            _element_of(type_code, element_size),
            device=None,
            stream=interface.get("stream"),
            is_read_only=is_read_only,
        )
        is_contiguous = _is_contiguous(shape, interface.get("strides"), element_size)
    except (KeyError, TypeError, ValueError) as error:
        raise Refused(f"has a __cuda_array_interface__ that cannot be read ({error!r})") from None
    if interface.get("mask") is not None:
        raise Refused("has a mask, which the kernel would not see. Pass its data and its mask apart")
    if not is_contiguous:
        raise Refused(_NOT_CONTIGUOUS)
    return array


def _element_of(type_code: str, size: int) -> str:
    order, kind = type_code[0], type_code[1]
    if kind in _KINDS and order != ">":
        return f"{_KINDS[kind]}{8 * size}"
    return _OTHER_TYPES.get(type_code, f"'{type_code}'")


def _read_dlpack(value: Any, stream: int | None) -> DeviceArray:
    from cudalink.gpu import dlpack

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
