"""Choose the context and the stream for a launch, and find out which GPU an array is on.

The driver works in the calling thread's current *context*, which belongs to one device. A thread may have no context,
as autograd's threads and all new threads do, or its context may be on another GPU than the arrays. `EnteredContext`
makes a suitable context current, and restores the thread's own context afterwards. A device's *primary* context is the
context that PyTorch, CuPy and the CUDA runtime share.

A launch goes on one stream, but its arrays may be in use on others. `streams_of` lists all those streams, and
`make_stream_wait` keeps them in order with the launch.
"""

import contextlib
import ctypes
import functools
import numbers
from collections.abc import Collection, Iterator
from typing import Any

from cudalink.errors import DriverError, ToolchainError
from cudalink.kernel.arrays import FRAMEWORKS, DeviceArray, Framework
from cudalink.kernel.errors import READ_ERRORS, WrongCall
from cudalink.toolchain import driver

# No process has memory below this address. Smaller stream handles, such as 0, mean something in every context.
LOWEST_HOST_ADDRESS = 1 << 16

# These three handles mean something in every context. Any other handle is an address.
DEFAULT_STREAM, _LEGACY_STREAM, _PER_THREAD_STREAM = 0, 1, 2


# Contexts


@functools.cache
def start_driver() -> None:
    """Start the driver, or raise a ToolchainError that says why it cannot start."""
    if failure := driver.start_failure():
        raise ToolchainError(f"A launch needs a GPU. {failure}")
    if driver.version() is None:
        raise ToolchainError(f"A launch needs a GPU, and {driver.NOT_FOUND}")
    driver.call("cuInit", 0)


class EnteredContext:
    """A `with` block in which a context for the work is current. Entering it returns that context's device.

    If `stream` belongs to a context, that context is used. Otherwise the thread's own context is kept. If the thread
    has no context, or its context is on another device than `device`, the device's primary context is used.

    Attributes:
        has_switched: Whether the block ran in another context than the thread's own.
    """

    def __init__(self, device: int | None = None, stream: int | None = None) -> None:
        self._device = device
        self._stream = stream
        self.has_switched = False

    def __enter__(self) -> int:
        start_driver()
        if self._stream is not None and self._stream >= LOWEST_HOST_ADDRESS:
            context = driver.call("cuStreamGetCtx", self._stream)
            if int(context) != current_handle():
                self._switch_to(context)
            return current_device() or 0
        current = current_device()
        if current is None or self._device not in (None, current):
            current = self._device or 0
            self._switch_to(primary_context(current))
        return current

    def _switch_to(self, context: object) -> None:
        driver.call("cuCtxPushCurrent", context)
        self.has_switched = True

    def __exit__(self, *exception: object) -> None:
        if self.has_switched:
            driver.bindings().cuCtxPopCurrent()


@contextlib.contextmanager
def pushed(context: object) -> Iterator[None]:
    """Make a context current for the length of a `with` block."""
    driver.call("cuCtxPushCurrent", context)
    try:
        yield
    finally:
        driver.bindings().cuCtxPopCurrent()


def current_handle() -> int:
    """Return the handle of this thread's context, or 0 if the thread has no context."""
    return int(driver.call("cuCtxGetCurrent"))


def current_device() -> int | None:
    """Return the device of this thread's context, or None if the thread has no context."""
    status, device = driver.bindings().cuCtxGetDevice()
    return None if status else int(device)


def current_id() -> int:
    """Return the ID of this thread's context. Unlike a handle, an ID is never used again for a later context."""
    return int(driver.call("cuCtxGetId", 0))


def id_of(context: int) -> int | None:
    """Return the ID of the context with this handle, or None if that context has been destroyed."""
    status, number = driver.bindings().cuCtxGetId(context)
    return None if status else int(number)


@functools.cache
def primary_context(device: int) -> Any:
    """Return a device's primary context. It is never released, because the last release would free its memory."""
    return driver.call("cuDevicePrimaryCtxRetain", device)


def is_in_primary_context(device: int) -> bool:
    """Check whether this thread's context is the device's primary context, without creating that context."""
    status, _, is_active = driver.bindings().cuDevicePrimaryCtxGetState(device)
    return not status and bool(is_active) and int(primary_context(device)) == current_handle()


# Where memory is


def device_of(array: DeviceArray) -> int | None:
    """Return the GPU that an array is on. Managed and pinned memory serve every GPU, and so give None."""
    if array.device is not None:
        return array.device
    return device_at(array.address)


def device_at(address: int) -> int | None:
    """Ask the driver which GPU an address is on. Return None for an address that is not in a GPU's own memory."""
    if not address:
        return None
    start_driver()
    memory, is_managed, device = _query_pointer(address)
    if memory != driver.bindings().CUmemorytype.CU_MEMORYTYPE_DEVICE or is_managed:
        return None
    return int(device)


def owner_of(array: DeviceArray) -> object:
    """Return the context in which an array was allocated, or else the context in which it is most likely used."""
    if owner := owner_at(array.address):
        return owner
    if array.framework is not None and (device := device_of(array)) is not None:
        return primary_context(device)
    return current_handle()


def owner_at(address: int) -> int | None:
    """Return the handle of the context that owns an address. Memory from a pool belongs to no context."""
    attribute = driver.bindings().CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT
    try:
        return int(driver.call("cuPointerGetAttribute", attribute, address)) or None
    except DriverError:
        return None


def is_pinned(address: int) -> bool:
    """Detect host memory that is registered with the driver. Asking does not start the driver."""
    if address < LOWEST_HOST_ADDRESS or not driver.has_started():
        return False
    memory, _, _ = _query_pointer(address)
    return bool(memory == driver.bindings().CUmemorytype.CU_MEMORYTYPE_HOST)


def _query_pointer(address: int) -> list[int]:
    """Return the kind of memory at an address, whether that memory is managed, and its device."""
    attributes = _pointer_attributes()
    answers: list[int] = driver.call("cuPointerGetAttributes", len(attributes), attributes, address)
    return answers


@functools.cache
def _pointer_attributes() -> list[object]:
    names = ("MEMORY_TYPE", "IS_MANAGED", "DEVICE_ORDINAL")
    return [getattr(driver.bindings().CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]


# Streams


def read_stream(stream: Any) -> tuple[int, int | None]:
    """Return a stream's handle and its device, or raise `WrongCall`.

    The device is given only for a default stream, whose handle is the same on every GPU, and only if the object has it.
    """
    try:
        handle = _unwrap_stream(stream)
    except READ_ERRORS as error:
        raise WrongCall(f"stream cannot be read: {error!r}") from error
    if type(handle) is not int:
        if isinstance(handle, bool) or not isinstance(handle, numbers.Integral):
            raise WrongCall(
                f"stream is of type {type(stream).__name__}. It must have __cuda_stream__, be PyTorch's or CuPy's "
                "stream, or be a handle as an int"
            )
        handle = int(handle)
    if LOWEST_HOST_ADDRESS <= handle < 1 << 64:
        return handle, None
    # The driver follows a handle without checking it, so a stream's number in some list would end the process.
    if handle not in (DEFAULT_STREAM, _LEGACY_STREAM, _PER_THREAD_STREAM):
        raise WrongCall(f"stream is {handle}, which is no stream's handle")
    # The first name is PyTorch's. The second is CuPy's, whose null stream has -1.
    device = getattr(stream, "device_index", getattr(stream, "device_id", -1))
    return handle, device if isinstance(device, int) and device >= 0 else None


def _unwrap_stream(stream: Any) -> Any:
    """Return the handle inside any package's stream object. Return a value that is not recognised as it is."""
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
        with contextlib.suppress(*READ_ERRORS, ImportError, OSError):
            if framework.has_started():
                found[framework] = framework.stream_getter(device)()
    return found


def drop_waits_during_capture(streams: list[int], user_stream: int | None) -> list[int]:
    """Return only the stream that is being captured, if there is such a stream, and else all the streams.

    A graph that is being captured cannot wait for work outside it, and no such work can wait for the graph.
    """
    if len(streams) > 1:
        candidates = streams if user_stream is None else [user_stream]
        if captured := next(filter(is_capturing, candidates), None):
            return [captured]
    return streams


def is_capturing(stream: int) -> bool:
    """Return whether a graph is being captured on the stream."""
    # The legacy stream cannot be captured, and asking about it would break the capture of another stream.
    return stream > _LEGACY_STREAM and bool(driver.call("cuStreamIsCapturing", stream))


def make_stream_wait(waiter: int, awaited: int) -> None:
    """Make later work on `waiter` wait for the work that is on `awaited` now. They may belong to two contexts."""
    # An event can be recorded only on a stream of its own context.
    with EnteredContext(None, awaited):
        event = driver.call("cuEventCreate", driver.bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
    try:
        driver.call("cuEventRecord", event, awaited)
        driver.call("cuStreamWaitEvent", waiter, event, 0)
    finally:
        driver.call("cuEventDestroy", event)
