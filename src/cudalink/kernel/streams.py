"""Other packages' streams, and which of them a launch goes on."""

import contextlib
import ctypes
import numbers
from collections.abc import Collection, Iterator
from typing import Any

from cudalink.kernel.arrays import FRAMEWORKS, DeviceArray
from cudalink.kernel.errors import UNREADABLE, WrongCall
from cudalink.toolchain import driver

DEFAULT_STREAM = 0
# These handles, like that one, have a meaning in every context. Any other is an address.
_LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2
_ADDRESSES = range(1 << 16, 1 << 64)


def handle_of(stream: Any) -> int:
    try:
        handle = _unwrap(stream)
    except UNREADABLE as error:
        raise WrongCall(f"stream cannot be read: {error!r}") from error
    if isinstance(handle, bool) or not isinstance(handle, numbers.Integral):
        raise WrongCall(
            f"stream is of type {type(stream).__name__}. It must have __cuda_stream__, be PyTorch's or CuPy's stream, "
            "or be a handle as an int"
        )
    # The driver follows a handle without checking it, so a stream's number in some list would end the process.
    if handle not in (DEFAULT_STREAM, _LEGACY_STREAM, _PER_THREAD_STREAM) and int(handle) not in _ADDRESSES:
        raise WrongCall(f"stream is {handle}, which is no stream's handle")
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
        # The first is CuPy's name, and the second is that of PyTorch's class for any device.
        return stream.ptr if hasattr(stream, "ptr") else stream.native_handle
    return stream


def has_own_context(handle: int) -> bool:
    return handle > _PER_THREAD_STREAM


def streams_of(arrays: Collection[DeviceArray], device: int, named: int | None) -> list[int]:
    """The stream to launch on, and after it the others that the launch has to be in order with.

    A `named` stream takes the place of the frameworks' current ones. An array that has a stream of its own keeps it.
    """
    if named is not None:
        leading = [named]
    elif arrays:
        leading = [array.framework.current_stream(device) for array in arrays if array.framework]
    else:
        # Plain addresses may be any framework's.
        current = [framework.current_stream(device) for framework in FRAMEWORKS if framework.has_started()]
        leading = [stream for stream in current if stream != DEFAULT_STREAM]
    streams = list(dict.fromkeys([*leading, *(array.stream for array in arrays if array.stream is not None)]))
    if len(streams) > 1:
        # A graph that is being captured cannot wait for anything outside it, nor be waited for.
        candidates = streams if named is None else [named]
        if captured := next(filter(_is_capturing, candidates), None):
            return [captured]
    return streams or [DEFAULT_STREAM]


def _is_capturing(stream: int) -> bool:
    """The legacy stream cannot be captured, and asking about it would spoil another's capture."""
    return stream > _LEGACY_STREAM and bool(driver.call("cuStreamIsCapturing", stream))


@contextlib.contextmanager
def in_order_with(stream: int, others: list[int]) -> Iterator[None]:
    """What is put on `stream` meanwhile follows the work so far on the others, and comes before their later work."""
    for other in others:
        _wait(stream, other)
    yield
    for other in others:
        _wait(other, stream)


def _wait(waiter: int, awaited: int) -> None:
    event = driver.call("cuEventCreate", driver.bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
    try:
        driver.call("cuEventRecord", event, awaited)
        driver.call("cuStreamWaitEvent", waiter, event, 0)
    finally:
        driver.call("cuEventDestroy", event)
