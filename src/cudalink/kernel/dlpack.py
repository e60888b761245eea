"""The consumer's side of DLPack, whose structures are those of dlpack.h."""

import ctypes
import math
from typing import Any, NamedTuple

from cudalink.kernel.errors import Refused

CUDA, CUDA_MANAGED = 2, 13
_LEGACY_STREAM = 1
_READ_ONLY, _IS_COPY = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BOOL = 6


class _Tensor(ctypes.Structure):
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


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Exported(NamedTuple):
    """`strides` count elements. The `capsule` is only borrowed from, so it frees the export as it dies."""

    address: int
    size: int
    element: str
    shape: list[int]
    strides: list[int] | None
    is_read_only: bool
    capsule: object


def export(array: Any, stream: int | None) -> Exported:
    """The producer makes the array ready on this stream, or on the default one."""
    capsule = _capsule_of(array, stream or _LEGACY_STREAM)
    name = _name_of(capsule)
    if name == b"dltensor":
        tensor, flags = _Tensor.from_address(_pointer_in(capsule, name)), 0
    else:
        versioned = _Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
        tensor, flags = versioned.tensor, versioned.flags
    if flags & _IS_COPY:
        raise Refused("exports a copy of itself, which would be freed while the kernel runs")
    shape = tensor.shape[: tensor.rank]
    return Exported(
        address=tensor.data + tensor.byte_offset,
        size=math.prod(shape) * tensor.bits * tensor.lanes // 8,
        element=_element_of(tensor),
        shape=shape,
        strides=tensor.strides[: tensor.rank] if tensor.strides else None,
        is_read_only=bool(flags & _READ_ONLY),
        capsule=capsule,
    )


def _capsule_of(array: Any, stream: int) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0))
    except TypeError:
        # This is how the protocol tells a producer that is older than its version 1.
        return array.__dlpack__(stream=stream)


def _element_of(tensor: _Tensor) -> str:
    if tensor.kind == _BOOL:
        return "bool"
    if tensor.kind in _KINDS:
        return f"{_KINDS[tensor.kind]}{tensor.bits}"
    return f"DLPack's type {tensor.kind} of {tensor.bits} bits"
