"""Finding the context for a piece of work, and leaving the thread's own as it was."""

import functools

from cudalink.errors import ToolchainError
from cudalink.kernel import streams
from cudalink.kernel.arrays import DeviceArray
from cudalink.toolchain import driver


@functools.cache
def start() -> None:
    if failure := driver.start_failure():
        raise ToolchainError(f"A launch needs a GPU. {failure}")
    if driver.version() is None:
        raise ToolchainError(
            "A launch needs a GPU, and no NVIDIA driver was found. "
            "Install one, or in a container, give it the GPU (docker run --gpus all)."
        )
    driver.call("cuInit", 0)


class Entered:
    """Within this, a context for the work is current, and its device is given.

    A stream belongs to one context, and so decides. Else the thread's own will do, unless it is on another device.
    """

    def __init__(self, device: int | None, stream: int | None) -> None:
        self._device = device
        self._stream = stream
        self._has_pushed = False

    def __enter__(self) -> int:
        start()
        if self._stream is not None and streams.has_own_context(self._stream):
            self._push(driver.call("cuStreamGetCtx", self._stream))
            return current_device() or 0
        current = current_device()
        if current is None or self._device not in (None, current):
            current = self._device or 0
            self._push(_primary_context(current))
        return current

    def _push(self, context: object) -> None:
        driver.call("cuCtxPushCurrent", context)
        self._has_pushed = True

    def __exit__(self, *exception: object) -> None:
        if self._has_pushed:
            driver.bindings().cuCtxPopCurrent()


def current_device() -> int | None:
    """That of this thread's context, if it has one."""
    status, device = driver.bindings().cuCtxGetDevice()
    return None if status else int(device)


def current_id() -> int:
    """Return the ID of this thread's context. Unlike a handle, an ID is never used again for a later context."""
    return int(driver.call("cuCtxGetId", 0))


def has_stream(stream: int) -> bool:
    """Whether it belongs to this thread's context."""
    return int(driver.call("cuStreamGetCtx", stream)) == int(driver.call("cuCtxGetCurrent"))


@functools.cache
def _primary_context(device: int) -> object:
    """It is never released, because its last release would free the memory and the work in it."""
    return driver.call("cuDevicePrimaryCtxRetain", device)


def located(array: DeviceArray) -> DeviceArray:
    """The array with its device. Managed and pinned memory serve every GPU, and so get none."""
    if array.device is not None or not array.address:
        return array
    start()
    api = driver.bindings()
    names = ("MEMORY_TYPE", "IS_MANAGED", "DEVICE_ORDINAL")
    attributes = [getattr(api.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]
    memory, is_managed, device = driver.call("cuPointerGetAttributes", len(attributes), attributes, array.address)
    if memory != api.CUmemorytype.CU_MEMORYTYPE_DEVICE or is_managed:
        return array
    return array._replace(device=int(device))
