"""Read an array through the DLPack protocol. The structures are defined in dlpack.h."""

import ctypes
from typing import Any, NamedTuple

from cudalink.kernel.errors import Refused

CUDA, CUDA_MANAGED = 2, 13
_LEGACY_STREAM = 1
_READ_ONLY, _IS_COPY = 1, 2
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED_KINDS = {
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
_MAJOR_VERSION = 1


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
    """An exported array. `strides` are in bytes. The `capsule` is not consumed, so it frees the export when it dies."""

    address: int
    element: str
    element_size: int
    shape: list[int]
    strides: list[int] | None
    is_read_only: bool
    capsule: object


def export(array: Any, stream: int | None) -> Exported:
    """Ask an array's package to export the array, and to make it ready on this stream or on the default stream."""
    capsule = _capsule_of(array, stream or _LEGACY_STREAM)
    name = _name_of(capsule)
    if name == b"dltensor":
        tensor, flags = _Tensor.from_address(_pointer_in(capsule, name)), 0
    else:
        versioned = _Versioned.from_address(_pointer_in(capsule, b"dltensor_versioned"))
        if versioned.major != _MAJOR_VERSION:
            raise Refused(
                f"exports version {versioned.major}.{versioned.minor} of DLPack, and cudalink reads version "
                f"{_MAJOR_VERSION}. Upgrade cudalink, or pass the array's address as an int"
            )
        tensor, flags = versioned.tensor, versioned.flags
    if flags & _IS_COPY:
        raise Refused("exports a copy of itself, which would be freed while the kernel runs")
    element_size = (tensor.bits * tensor.lanes + 7) // 8
    return Exported(
        address=tensor.data + tensor.byte_offset,
        element=_element_of(tensor),
        element_size=element_size,
        shape=tensor.shape[: tensor.rank],
        strides=[stride * element_size for stride in tensor.strides[: tensor.rank]] if tensor.strides else None,
        is_read_only=bool(flags & _READ_ONLY),
        capsule=capsule,
    )


def _capsule_of(array: Any, stream: int) -> object:
    try:
        return array.__dlpack__(stream=stream, max_version=(_MAJOR_VERSION, 1))
    except TypeError:
        # This is how the protocol detects a producer that is older than version 1.
        return array.__dlpack__(stream=stream)


def _element_of(tensor: _Tensor) -> str:
    if tensor.kind in _NAMED_KINDS:
        return _NAMED_KINDS[tensor.kind]
    if tensor.kind in _KINDS:
        return f"{_KINDS[tensor.kind]}{tensor.bits}"
    return f"DLPack's type {tensor.kind} of {tensor.bits} bits"
