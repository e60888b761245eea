"""A loaded kernel, and the driver's calls that launch it."""

import array
import functools
import itertools
import math
import threading
from typing import Any

from cudalink.formats.entry_points import EntryPoint
from cudalink.kernel.errors import WrongCall
from cudalink.kernel.shapes import Shape, check_shape
from cudalink.toolchain import driver

_SHARED_MEMORY_WITHOUT_ASKING = 48 << 10
_PORTABLE_CLUSTER = 8


class _Slots(threading.local):
    """The driver takes a table of pointers to the arguments, and copies those before it returns."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        values = array.array("B", bytes(sum(sizes)))
        start, _ = values.buffer_info()
        self._table = array.array("Q", itertools.accumulate(sizes, initial=start))
        self.values = memoryview(values)
        self.pointers, _ = self._table.buffer_info()


class Function:
    """One kernel on one device. A context of that device has to be current for every call."""

    def __init__(self, kernel: Any, entry: EntryPoint, device: int) -> None:
        self.device = device
        self._entry = entry
        self._api = driver.bindings()
        self._kernel = kernel
        self._function = self._api.CUfunction(int(self._kernel))
        # The bindings take longer over a stream that is a plain int.
        self._as_stream = functools.lru_cache(self._api.CUstream)
        self._slots = _Slots(self._entry.parameter_sizes)
        self._most_shared_memory = _SHARED_MEMORY_WITHOUT_ASKING
        self._prepared_for: Shape | None = None

    def launch(self, values: list[bytes], shape: Shape, stream: int, cooperative: bool) -> None:
        if shape is not self._prepared_for:
            self._prepare(shape)
        grid, block, shared_memory, cluster = shape
        slots = self._slots
        slots.values[:] = b"".join(values)
        if cluster or cooperative:
            configuration = self._configuration(shape, stream, cooperative)
            driver.call("cuLaunchKernelEx", configuration, self._function, slots.pointers, 0)
            return
        handle = self._as_stream(stream)
        (status,) = self._api.cuLaunchKernel(self._function, *grid, *block, shared_memory, handle, slots.pointers, 0)
        if status:
            raise driver.refusal("cuLaunchKernel", status)

    def _prepare(self, shape: Shape) -> None:
        """Check the shape, and opt in to what it needs."""
        check_shape(self._entry, shape)
        static = self._entry.resources.shared_memory
        if static + shape.shared_memory > self._most_shared_memory:
            # Asking for the most leaves nothing for another thread to lower, and does not change what a launch takes.
            most = driver.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", self.device) - static
            if shape.shared_memory > most:
                raise WrongCall(f"shared_memory is {shape.shared_memory}, and GPU {self.device} allows at most {most}")
            self._set("MAX_DYNAMIC_SHARED_SIZE_BYTES", most)
            self._most_shared_memory = static + most
        if math.prod(shape.cluster or self._entry.required_cluster or ()) > _PORTABLE_CLUSTER:
            self._set("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        self._prepared_for = shape

    def _set(self, name: str, value: int) -> None:
        attribute = getattr(self._api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        driver.call("cuKernelSetAttribute", attribute, value, self._kernel, self.device)

    def _configuration(self, shape: Shape, stream: int, cooperative: bool) -> Any:
        attributes = []
        if cooperative:
            attributes.append(attribute := self._attribute("COOPERATIVE"))
            attribute.value.cooperative = 1
        if shape.cluster:
            attributes.append(attribute := self._attribute("CLUSTER_DIMENSION"))
            dimensions = attribute.value.clusterDim
            dimensions.x, dimensions.y, dimensions.z = shape.cluster
        configuration = self._api.CUlaunchConfig()
        configuration.gridDimX, configuration.gridDimY, configuration.gridDimZ = shape.grid
        configuration.blockDimX, configuration.blockDimY, configuration.blockDimZ = shape.block
        configuration.sharedMemBytes = shape.shared_memory
        configuration.hStream = stream
        configuration.attrs = attributes
        configuration.numAttrs = len(attributes)
        return configuration

    def _attribute(self, name: str) -> Any:
        attribute = self._api.CUlaunchAttribute()
        attribute.id = getattr(self._api.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attribute
