"""Read other packages' streams, choose the stream for a launch, and keep the launch in order with the other streams."""

import contextlib
import ctypes
import numbers
from collections.abc import Collection
from typing import Any

from cudalink.kernel import contexts
from cudalink.kernel.arrays import FRAMEWORKS, DeviceArray, Framework
from cudalink.kernel.errors import UNREADABLE, WrongCall
from cudalink.toolchain import driver

# These three handles mean something in every context. Any other handle is an address.
DEFAULT_STREAM, _LEGACY_STREAM, _PER_THREAD_STREAM = 0, 1, 2


def read_stream(stream: Any) -> tuple[int, int | None]:
    """Return a stream's handle and its device, or raise `WrongCall`.

    The device is given only for a default stream, whose handle is the same on every GPU, and only if the object has it.
    """
    try:
        handle = _unwrap(stream)
    except UNREADABLE as error:
        raise WrongCall(f"stream cannot be read: {error!r}") from error
    if type(handle) is not int:
        if isinstance(handle, bool) or not isinstance(handle, numbers.Integral):
            raise WrongCall(
                f"stream is of type {type(stream).__name__}. It must have __cuda_stream__, be PyTorch's or CuPy's "
                "stream, or be a handle as an int"
            )
        handle = int(handle)
    if contexts.LOWEST_HOST_ADDRESS <= handle < 1 << 64:
        return handle, None
    # The driver follows a handle without checking it, so a stream's number in some list would end the process.
    if handle not in (DEFAULT_STREAM, _LEGACY_STREAM, _PER_THREAD_STREAM):
        raise WrongCall(f"stream is {handle}, which is no stream's handle")
    # The first name is PyTorch's. The second is CuPy's, whose null stream has -1.
    device = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    return handle, device if isinstance(device, int) and device >= 0 else None


def _unwrap(stream: Any) -> Any:
    if type(stream) is int:
        return stream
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
        # The first name is CuPy's. The second is that of PyTorch's class of stream for any device.
        return stream.ptr if hasattr(stream, "ptr") else stream.native_handle
    return stream


def streams_of(arrays: Collection[DeviceArray], device: int, user_stream: int | None) -> list[int]:
    """Return the streams that a launch has to be in order with, without repeats. The launch goes on the first.

    The `user_stream` takes the place of the frameworks' current streams. An array that has its own stream keeps it.
    """
    if user_stream is not None:
        leading = [user_stream]
    elif arrays:
        leading = [array.framework.stream_getter(device)() for array in arrays if array.framework]
    else:
        leading = [stream for stream in current_streams(device).values() if stream != DEFAULT_STREAM]
    own = [array.stream for array in arrays if array.stream is not None]
    return list(dict.fromkeys([*leading, *own])) or [DEFAULT_STREAM]


def current_streams(device: int) -> dict[Framework, int]:
    """Return the current stream of each framework that has started. A plain address may belong to any framework."""
    found = {}
    for framework in FRAMEWORKS:
        # A package that is imported may still be unable to start, for example when it is built for another driver.
        with contextlib.suppress(*UNREADABLE, ImportError, OSError):
            if framework.has_started():
                found[framework] = framework.stream_getter(device)()
    return found


def without_waits_in_capture(streams: list[int], user_stream: int | None) -> list[int]:
    """Return only the stream that is being captured, if there is such a stream, and else all the streams.

    A graph that is being captured cannot wait for work outside it, and no such work can wait for the graph.
    """
    if len(streams) > 1:
        candidates = streams if user_stream is None else [user_stream]
        if captured := next(filter(_is_capturing, candidates), None):
            return [captured]
    return streams


def _is_capturing(stream: int) -> bool:
    # The legacy stream cannot be captured, and asking about it would break the capture of another stream.
    return stream > _LEGACY_STREAM and bool(driver.call("cuStreamIsCapturing", stream))


def wait(waiter: int, awaited: int) -> None:
    """Make later work on `waiter` wait for the work that is on `awaited` now. They may belong to two contexts."""
    # An event can be recorded only on a stream of its own context.
    with contexts.Entered(None, awaited):
        event = driver.call("cuEventCreate", driver.bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
    try:
        driver.call("cuEventRecord", event, awaited)
        driver.call("cuStreamWaitEvent", waiter, event, 0)
    finally:
        driver.call("cuEventDestroy", event)
