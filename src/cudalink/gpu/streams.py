"""Other packages' streams, and which of them a launch goes on."""

import ctypes
import numbers
from collections.abc import Iterable
from typing import Any

from cudalink.gpu import Refused
from cudalink.gpu.arrays import DeviceArray

DEFAULT_STREAM = 0
# The null, the legacy and the per-thread stream exist in every context.
_LAST_OF_ANY_CONTEXT = 2


def handle_of(stream: Any) -> int:
    """Raises `Refused`, with a whole sentence."""
    handle = _unwrap(stream)
    if isinstance(handle, bool) or not isinstance(handle, numbers.Integral):
        raise Refused(
            f"stream is of type {type(stream).__name__}. It must have __cuda_stream__, be PyTorch's or CuPy's stream, "
            "or be a handle as an int"
        )
    # The driver follows a handle without checking it, so a stream's number in some list would end the process.
    if not (0 <= int(handle) <= _LAST_OF_ANY_CONTEXT or 1 << 16 <= int(handle) < 1 << 64):
        raise Refused(f"stream is {handle}, which is no stream's handle")
    return int(handle)


def _unwrap(stream: Any) -> object:
    if protocol := getattr(stream, "__cuda_stream__", None):
        # The first draft of the protocol had an attribute in place of the method.
        _version, handle = protocol() if callable(protocol) else protocol
        return handle
    if isinstance(stream, ctypes.c_void_p):
        return stream.value or DEFAULT_STREAM
    kind = type(stream).__name__
    if kind in ("CUstream", "cudaStream_t"):
        return int(stream)
    if hasattr(stream, "cuda_stream"):
        return stream.cuda_stream
    if kind.endswith("Stream"):
        return getattr(stream, "ptr", None)
    return stream


def has_own_context(handle: int) -> bool:
    return handle > _LAST_OF_ANY_CONTEXT


def streams_of(arrays: Iterable[DeviceArray], device: int, named: int | None) -> list[int]:
    """The stream to launch on, and after it the others that the launch has to be in order with.

    A `named` stream takes the place of the frameworks' current ones. An array that has a stream of its own keeps it.
    """
    streams = [] if named is None else [named]
    for array in arrays:
        stream = array.stream
        if array.framework is not None and named is None:
            stream = array.framework.current_stream(device)
        if stream is not None and stream not in streams:
            streams.append(stream)
    return streams or [DEFAULT_STREAM]
