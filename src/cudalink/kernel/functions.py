"""A loaded kernel, and the driver's calls that launch it."""

import array
import itertools
import struct
import threading
from typing import Any, NamedTuple

from cudalink.formats.entry_points import EntryPoint
from cudalink.kernel import shapes
from cudalink.kernel.errors import WrongCall
from cudalink.kernel.shapes import Dimensions
from cudalink.toolchain import driver

_SHARED_MEMORY_WITHOUT_ASKING = 48 << 10
_LARGEST_PORTABLE_CLUSTER = 8
_FIRST_WITH_PDL = 90

# This is cuda.h's CUlaunchConfig: the grid, the block with its shared memory, the stream, and the list of attributes.
# Packing it takes a fraction of the time that setting the fields of the bindings' class takes.
LAUNCH_CONFIG = struct.Struct("<3I16s4xQ16s")
_BLOCK, _ATTRIBUTE_LIST = struct.Struct("<4I"), struct.Struct("<QI4x")
# This is cuda.h's CUlaunchAttribute, for values of up to three ints, with the IDs from CUlaunchAttributeID.
_ATTRIBUTE = struct.Struct("<I4x3I52x")
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6


class Call(NamedTuple):
    """A call of a Kernel, just as the user made it."""

    arguments: tuple[object, ...]
    grid: object
    block: object
    shared_memory: object
    stream: object
    cluster: object
    cooperative: object
    pdl: object


class Configuration(NamedTuple):
    """The part of a launch that seldom changes: everything but its arguments, its grid and its stream.

    `packed_block` and `packed_attributes` are fields of LAUNCH_CONFIG. The second points into `attributes`.
    """

    packed_block: bytes
    packed_attributes: bytes
    blocks: shapes.Blocks
    attributes: "array.array[int]"


class _PerThread(threading.local):
    """The memory that the driver reads a launch from. Each thread has its own, and the driver copies it at once.

    `memory` has three items: a buffer with a LAUNCH_CONFIG followed by the arguments, the bindings' view of that
    config, and the address of a table that points to each argument.
    """

    def __init__(self, sizes: tuple[int, ...]) -> None:
        buffer = array.array("B", bytes(LAUNCH_CONFIG.size + sum(sizes)))
        start, _ = buffer.buffer_info()
        self._table = array.array("Q", itertools.accumulate(sizes, initial=start + LAUNCH_CONFIG.size))
        self.memory = (memoryview(buffer), driver.bindings().CUlaunchConfig(_ptr=start), self._table.buffer_info()[0])


class Function:
    """One kernel on one device. A context of that device has to be current for every call."""

    def __init__(self, kernel: Any, entry: EntryPoint, device: int) -> None:
        self.kernel = kernel
        self.entry = entry
        self.device = device
        self.per_thread = _PerThread(entry.parameter_sizes)
        self._most_shared_memory = _SHARED_MEMORY_WITHOUT_ASKING

    def launch(self, data: bytearray, grid: Dimensions, configuration: Configuration, stream: int) -> None:
        """Launch with the bytes of the arguments. Raise `DriverError` if the driver refuses."""
        buffer, config, table = self.per_thread.memory
        buffer[LAUNCH_CONFIG.size :] = data
        # The driver's launch calls take a CUkernel in the place of a CUfunction.
        function = driver.bindings().CUfunction(int(self.kernel))
        packed_block, packed_attributes, (block, shared_memory, _), attributes = configuration
        if attributes:
            LAUNCH_CONFIG.pack_into(buffer, 0, *grid, packed_block, stream, packed_attributes)
            driver.call("cuLaunchKernelEx", config, function, table, 0)
        else:
            driver.call("cuLaunchKernel", function, *grid, *block, shared_memory or 0, stream, table, 0)

    def configure(self, blocks: shapes.Blocks, cooperative: object, pdl: object) -> Configuration:
        """Check that the kernel can have these blocks, opt in to what they need, and pack them with the attributes."""
        shapes.check_blocks(self.entry, blocks)
        self._opt_in(blocks)
        packed = []
        if cooperative or (cooperative is None and self.entry.syncs_grid):
            packed.append(_ATTRIBUTE.pack(_COOPERATIVE, 1, 0, 0))
        if blocks.cluster:
            packed.append(_ATTRIBUTE.pack(_CLUSTER_DIMENSION, *blocks.cluster))
        # On an older GPU the kernel starts when the previous kernel has finished, which is always right.
        if pdl and self.entry.arch.number >= _FIRST_WITH_PDL:
            packed.append(_ATTRIBUTE.pack(_PROGRAMMATIC_STREAM_SERIALIZATION, 1, 0, 0))
        attributes = array.array("B", b"".join(packed))
        return Configuration(
            _BLOCK.pack(*blocks.block, blocks.shared_memory or 0),
            _ATTRIBUTE_LIST.pack(attributes.buffer_info()[0], len(packed)),
            blocks,
            attributes,
        )

    def _opt_in(self, blocks: shapes.Blocks) -> None:
        """Allow more shared memory or a larger cluster than the driver allows by default, if the launch needs that."""
        static, dynamic = self.entry.resources.shared_memory, blocks.shared_memory or 0
        if static + dynamic > self._most_shared_memory:
            # Asking for the most leaves nothing for another thread to lower, and does not change what a launch takes.
            most = driver.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", self.device) - static
            if dynamic > most:
                raise WrongCall(f"shared_memory is {dynamic}, and GPU {self.device} allows at most {most}")
            self._set("MAX_DYNAMIC_SHARED_SIZE_BYTES", most)
            self._most_shared_memory = static + most
        cluster = shapes.cluster_of(self.entry, blocks.cluster)
        if cluster and cluster.volume > _LARGEST_PORTABLE_CLUSTER:
            self._set("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)

    def _set(self, name: str, value: int) -> None:
        attribute = getattr(driver.bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        driver.call("cuKernelSetAttribute", attribute, value, self.kernel, self.device)
