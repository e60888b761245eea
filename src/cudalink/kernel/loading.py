"""Turn any kind of code into a finished cubin, load that cubin, and launch its kernels.

A *finished* cubin needs no further link. cudalink reads a kernel's parameter sizes, resources and limits from such a
cubin, so it makes the cubin itself instead of giving PTX to the driver. The classes follow the driver's own steps:

- A `Loader` picks the image of the code that a GPU can run, and assembles or links that image if necessary. Both
  `Kernel` and ``cudalink inspect`` use it. `ObjectCode.get_kernel` leaves the loading to cuda.core, but when it has to
  assemble PTX first, it calls the same `link_to_cubin`.
- A `Module` is the finished cubin. The driver loads it at its first use.
- A `Function` is one kernel of a module on one device. It makes the driver's launch call.
"""

from __future__ import annotations

import array
import contextlib
import functools
import itertools
import struct
import threading
from typing import Any, NamedTuple

from cudalink import formats, object_code
from cudalink.arch import Arch
from cudalink.errors import (
    CUDAError,
    ForbiddenMiss,
    InputError,
    LinkError,
    ToolchainError,
    warn,
)
from cudalink.formats.cubin import Cubin
from cudalink.formats.image import archs_of, images_of, is_supplied_by_driver
from cudalink.formats.launch_needs import EntryPoint, read_entry_points
from cudalink.formats.source import LaunchFacts, Source, about_wrong_gpu, parts_of
from cudalink.formats.variables import CubinVariable, read_variables, stable_name, symbols_reached
from cudalink.kernel import shapes
from cudalink.kernel.errors import WrongCall
from cudalink.kernel.shapes import Dimensions
from cudalink.linker import INSTALLED
from cudalink.object_code import ObjectCode
from cudalink.options.linker import LinkerOptions
from cudalink.options.settings import Settings
from cudalink.pipeline import build
from cudalink.pipeline.caches import Caches
from cudalink.plans import LinkerOverride
from cudalink.plans.link import LinkRequest, implied_arch, read_inputs
from cudalink.toolchain import driver
from cudalink.toolchain.libraries import check_driver_can_run

# The functions of the device runtime (libcudadevrt.a) have these prefixes.
_DEVICE_RUNTIME = ("cuda", "__cuda")

# A kernel has to opt in to more shared memory, or to more blocks in a cluster, than these.
_DEFAULT_SHARED_MEMORY_LIMIT = 48 << 10
_LARGEST_PORTABLE_CLUSTER = 8
# The first architecture that has programmatic dependent launch.
_FIRST_WITH_PDL = 90

# This is cuda.h's CUlaunchConfig: the grid, the block with its shared memory, the stream, and the list of attributes.
# Packing it takes a fraction of the time that setting the fields of the bindings' class takes.
LAUNCH_CONFIG = struct.Struct("<3I16s4xQ16s")
_BLOCK, _ATTRIBUTE_LIST = struct.Struct("<4I"), struct.Struct("<QI4x")
# This is cuda.h's CUlaunchAttribute, for values of up to three ints, with the IDs from CUlaunchAttributeID.
_ATTRIBUTE = struct.Struct("<I4x3I52x")
_COOPERATIVE, _CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 2, 4, 6


class Loader:
    """Makes a Module from an ObjectCode for each kind of GPU.

    It picks the image that the GPU can run. PTX is assembled, and LTO-IR or a relocatable cubin is linked.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._archs = archs_of(images_of(source.units))
        self._modules: dict[bytes, Module] = {}
        self._by_arch: dict[int, Module] = {}

    @property
    def is_cubin(self) -> bool:
        """Return whether the code is one cubin, so that it has only one module, whatever the GPU."""
        return self.source.kind == "cubin"

    def can_run_on(self, gpu: Arch) -> bool:
        """Return whether the code can run on this kind of GPU."""
        return all(unit.pick_to_run(gpu) for unit in self.source.units)

    def module_to_inspect(self, caches: Caches) -> Module:
        """Return the module for the default GPU, or else for the newest architecture in the code."""
        if not self._archs:
            raise InputError(f"{self.source.label} has no device code in a format that cudalink can read.")
        # A cubin leaves no choice, so the driver is not started to find the default GPU.
        if not self.is_cubin and (default := driver.default_arch()) and self.can_run_on(default):
            return self._module_for(default, caches)
        return self._module_for(self._archs[-1], caches)

    def module_to_run(self, device: int, caches: Caches) -> Module:
        """Return the module for a device, or raise if the device or the driver cannot run the code."""
        gpu = driver.arch_of(device)
        if not self.can_run_on(gpu):
            raise InputError(
                f"{about_wrong_gpu(self.source, f'GPU {device}', gpu)} Build it with arch='{gpu}', or make the Kernel "
                "from a Program that has no arch. An ObjectCode or a pickled Kernel has no source to build again."
            )
        module = self._module_for(gpu, caches)
        check_driver_can_run(f"{self.source.label} is", module.cubin.toolkit)
        return module

    def _module_for(self, gpu: Arch, caches: Caches) -> Module:
        """Return the module for a kind of GPU. Kinds that run the same cubin get the same module."""
        if gpu.number not in self._by_arch:
            with formats.blaming(self.source.label):
                source, data = self.source, self._finished_cubin(gpu)
                if data is None:
                    source = self._link(Arch(gpu.number), caches)
                    data = source.data
                module = self._modules.get(data) or self._modules.setdefault(data, Module(Cubin(data), source))
            self._by_arch.setdefault(gpu.number, module)
        return self._by_arch[gpu.number]

    def _finished_cubin(self, gpu: Arch) -> bytes | None:
        """Return the finished cubin that the code has for this GPU, or None if the code must be linked first."""
        unit, *others = self.source.units
        image = unit.pick_to_run(gpu)
        if others or image is None or image.relocatable is not False:
            return None
        return image.machine_code()

    def _link(self, gpu: Arch, caches: Caches) -> Source:
        """Link the code to a cubin, with the device runtime if the code needs the runtime."""
        symbols = [part.symbols(gpu) for part in parts_of([self.source])]
        undefined = {name for found in symbols if found for name in found.undefined}
        undefined -= {name for found in symbols if found for name in found.defined}
        if any(name.startswith(_DEVICE_RUNTIME) and not is_supplied_by_driver(name) for name in undefined):
            return self._link_with_runtime(gpu, caches)
        # LTO-IR does not show what it calls, so only a failed link says that the runtime is needed.
        try:
            return link_to_cubin((self.source,), gpu, caches)
        except LinkError as error:
            if "libcudadevrt" not in str(error):
                raise
        except (ForbiddenMiss, ToolchainError):
            # A failed link is not stored, so a bundle or a cache may have only the link with the runtime.
            if None in symbols:
                with contextlib.suppress(CUDAError):
                    return self._link_with_runtime(gpu, caches)
            raise
        return self._link_with_runtime(gpu, caches)

    def _link_with_runtime(self, gpu: Arch, caches: Caches) -> Source:
        """Link the code with the installed libcudadevrt.a."""
        from cudalink.toolchain import toolkit

        release = min(filter(None, (image.toolkit for image in images_of(self.source.units))), default=None)
        path = toolkit.find_device_runtime(self.source.label, release)
        # The name is part of the link's key, which must not depend on where the library is installed.
        (runtime,) = object_code.read_sources([ObjectCode.from_library(path, name="libcudadevrt.a")])
        return link_to_cubin((self.source, runtime._replace(label=f"'{path}'")), gpu, caches)


def link_to_cubin(
    sources: tuple[Source, ...], gpu: Arch, caches: Caches, linker: LinkerOverride | None = None
) -> Source:
    """Link or assemble the sources to a cubin for a GPU. `linker` overrides the usual choice of the linker.

    The options name no architecture, so a bundle may give its nearest build that the GPU can run.
    """
    settings = Settings.read({"name": sources[0].name or None}, LinkerOptions)
    inputs = read_inputs(sources, {}, settings, implied_arch(sources[:1], gpu))
    for message in inputs.warnings:
        warn(message)
    request = LinkRequest(inputs, "cubin", linker or INSTALLED.named_linker(), expects_a_kernel=False)
    built = build(request, INSTALLED, caches)
    facts = LaunchFacts(dynamic_shared=built.result.dynamic_shared_users(built.plan.job.arch))
    return Source(sources[0].name, "cubin", built.result.code, facts=facts)


class Module:
    """A finished cubin, which the driver loads at its first use, for every context at once.

    A module is never unloaded, because a captured graph can go on running its kernels.

    Attributes:
        cubin: The machine code.
        entry_points: The kernels, by their symbols.
        reached_from: A function that takes a symbol, and returns the symbols that its code may refer to.
    """

    def __init__(self, cubin: Cubin, source: Source) -> None:
        self.cubin = cubin
        self.entry_points = read_entry_points(cubin, source)
        self.reached_from = functools.cache(functools.partial(symbols_reached, cubin))
        self._library: Any = None
        self._lock = threading.Lock()

    @functools.cached_property
    def variables(self) -> dict[str, CubinVariable]:
        """Return the variables by their symbols."""
        return read_variables(self.cubin)

    @functools.cached_property
    def variables_by_stable_name(self) -> dict[str, CubinVariable]:
        """Return the variables by the names that they have in every compile of the source."""
        return {stable_name(symbol): variable for symbol, variable in self.variables.items()}

    @functools.cached_property
    def kernels_by_stable_name(self) -> dict[str, str]:
        """Return the kernels' symbols by the names that the kernels have in every compile of the source."""
        return {stable_name(symbol): symbol for symbol in self.entry_points}

    def kernel(self, symbol: str) -> Any:
        """Return a kernel's CUkernel."""
        return driver.call("cuLibraryGetKernel", self._load(), symbol.encode())

    def address_of(self, variable: CubinVariable) -> int:
        """Return the address of a variable in this thread's context."""
        return int(driver.call("cuLibraryGetGlobal", self._load(), variable.symbol.encode()))

    def _load(self) -> Any:
        """Return the CUlibrary, and load it first if this is its first use."""
        with self._lock:
            if self._library is None:
                self._library = driver.call("cuLibraryLoadData", self.cubin.machine_code(), [], [], 0, [], [], 0)
            return self._library


# Launching


class KernelCall(NamedTuple):
    """The arguments and keywords of `Kernel.__call__`, exactly as the user gave them and not yet checked."""

    arguments: tuple[object, ...]
    grid: object
    block: object
    shared_memory: object
    stream: object
    cluster: object
    cooperative: object
    pdl: object


LAUNCH_KEYWORDS = KernelCall._fields[1:]


class Function:
    """One kernel on one device. A context of that device has to be current for every call of a method.

    Attributes:
        kernel: The driver's CUkernel.
        entry: The kernel's symbol, resources and limits.
        device: The number of the GPU.
        per_thread: The memory in which each thread packs a launch.
    """

    def __init__(self, kernel: Any, entry: EntryPoint, device: int) -> None:
        self.kernel = kernel
        self.entry = entry
        self.device = device
        self.per_thread = _PerThread(entry.parameter_sizes)
        self._shared_memory_limit = _DEFAULT_SHARED_MEMORY_LIMIT

    def launch(self, data: bytearray, grid: Dimensions, configuration: LaunchConfiguration, stream: int) -> None:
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

    def configure(self, blocks: shapes.BlockSettings, cooperative: object, pdl: object) -> LaunchConfiguration:
        """Opt in to what the blocks need, and pack them with the attributes of the launch.

        The blocks must have passed `shapes.check_blocks` for this kernel.
        """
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
        return LaunchConfiguration(
            _BLOCK.pack(*blocks.block, blocks.shared_memory or 0),
            _ATTRIBUTE_LIST.pack(attributes.buffer_info()[0], len(packed)),
            blocks,
            attributes,
        )

    def _opt_in(self, blocks: shapes.BlockSettings) -> None:
        """Allow more shared memory or a larger cluster than the driver allows by default, if the launch needs that."""
        static, dynamic = self.entry.resources.shared_memory, blocks.shared_memory or 0
        if static + dynamic > self._shared_memory_limit:
            # Always ask for the maximum, so that no thread lowers the limit that another thread needs. A higher limit
            # does not change how much shared memory a launch takes.
            most = driver.device_attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN", self.device) - static
            if dynamic > most:
                raise WrongCall(f"shared_memory is {dynamic}, and GPU {self.device} allows at most {most}")
            self._set_attribute("MAX_DYNAMIC_SHARED_SIZE_BYTES", most)
            self._shared_memory_limit = static + most
        cluster = shapes.cluster_of(self.entry, blocks.cluster)
        if cluster and cluster.volume > _LARGEST_PORTABLE_CLUSTER:
            self._set_attribute("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)

    def _set_attribute(self, name: str, value: int) -> None:
        attribute = getattr(driver.bindings().CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}")
        driver.call("cuKernelSetAttribute", attribute, value, self.kernel, self.device)


class LaunchConfiguration(NamedTuple):
    """The part of a launch that seldom changes: everything but its arguments, its grid and its stream.

    Attributes:
        packed_block: The field of LAUNCH_CONFIG that has the block and the size of its dynamic shared memory.
        packed_attributes: The field of LAUNCH_CONFIG that has the address and the count of `attributes`.
        blocks: The same block and shared memory as numbers, with the cluster.
        attributes: The bytes of the CUlaunchAttributes. They must stay alive while `packed_attributes` is in use.
    """

    packed_block: bytes
    packed_attributes: bytes
    blocks: shapes.BlockSettings
    attributes: array.array[int]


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
