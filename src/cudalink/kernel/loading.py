"""Turning any kind of ObjectCode into a finished cubin for a Kernel, and loading that cubin."""

import contextlib
import functools
import threading
from typing import Any

from cudalink import formats, object_code
from cudalink.arch import Arch
from cudalink.build import build
from cudalink.build.caches import Caches
from cudalink.build.installed import read_override
from cudalink.errors import (
    CUDAError,
    ForbiddenMiss,
    InputError,
    LinkError,
    ToolchainError,
    warn,
)
from cudalink.formats.cubin import Cubin
from cudalink.formats.entry_points import read_entry_points
from cudalink.formats.image import archs_of, images_of, is_supplied_by_driver
from cudalink.formats.source import LaunchFacts, Source, about_wrong_gpu, parts_of
from cudalink.formats.variables import Variable, read_variables, stable_name, symbols_reached
from cudalink.object_code import ObjectCode
from cudalink.options.linker import LinkerOptions
from cudalink.options.settings import Settings
from cudalink.plans import Override
from cudalink.plans.inputs import implied_arch, read_inputs
from cudalink.plans.link import LinkRequest
from cudalink.toolchain import driver
from cudalink.toolchain.fit import check_major

_DEVICE_RUNTIME = ("cuda", "__cuda")


class Module:
    """A finished cubin, which the driver loads at its first use, for every context at once.

    A module is never unloaded, because a captured graph can go on running its kernels.
    """

    def __init__(self, cubin: Cubin, source: Source) -> None:
        self.cubin = cubin
        self.entry_points = read_entry_points(cubin, source)
        self.reached_from = functools.cache(functools.partial(symbols_reached, cubin))
        self._library: Any = None
        self._lock = threading.Lock()

    @functools.cached_property
    def variables(self) -> dict[str, Variable]:
        """Return the variables by their symbols."""
        return read_variables(self.cubin)

    @functools.cached_property
    def variables_by_stable_name(self) -> dict[str, Variable]:
        """Return the variables by the names that they have in every compile of the source."""
        return {stable_name(symbol): variable for symbol, variable in self.variables.items()}

    @functools.cached_property
    def kernels_by_stable_name(self) -> dict[str, str]:
        """Return the kernels' symbols by the names that the kernels have in every compile of the source."""
        return {stable_name(symbol): symbol for symbol in self.entry_points}

    def kernel(self, symbol: str) -> Any:
        """Return a kernel's CUkernel."""
        return driver.call("cuLibraryGetKernel", self._loaded(), symbol.encode())

    def address_of(self, variable: Variable) -> int:
        """Return the address of a variable in this thread's context."""
        return int(driver.call("cuLibraryGetGlobal", self._loaded(), variable.symbol.encode()))

    def _loaded(self) -> Any:
        with self._lock:
            if self._library is None:
                self._library = driver.call("cuLibraryLoadData", self.cubin.machine_code(), [], [], 0, [], [], 0)
            return self._library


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

    def serves(self, gpu: Arch) -> bool:
        """Return whether the code can run on this kind of GPU."""
        return all(unit.pick_to_run(gpu) for unit in self.source.units)

    def module_to_inspect(self, caches: Caches) -> Module:
        """Return the module for the default GPU, or else for the newest architecture in the code."""
        if not self._archs:
            raise InputError(f"{self.source.label} has no device code in a format that cudalink can read.")
        # A cubin leaves no choice, so the driver is not started to find the default GPU.
        if not self.is_cubin and (default := driver.default_arch()) and self.serves(default):
            return self._module_for(default, caches)
        return self._module_for(self._archs[-1], caches)

    def module_to_run(self, device: int, caches: Caches) -> Module:
        """Return the module for a device, or raise if the device or the driver cannot run the code."""
        gpu = driver.arch_of(device)
        if not self.serves(gpu):
            raise InputError(
                f"{about_wrong_gpu(self.source, f'GPU {device}', gpu)} Build it with arch='{gpu}', or make the Kernel "
                "from a Program that has no arch. An ObjectCode or a pickled Kernel has no source to build again."
            )
        module = self._module_for(gpu, caches)
        check_major(f"{self.source.label} is", module.cubin.toolkit)
        return module

    def _module_for(self, gpu: Arch, caches: Caches) -> Module:
        """Return the module for a kind of GPU. Kinds that run the same cubin get the same module."""
        if gpu.number not in self._by_arch:
            with formats.blaming(self.source.label):
                source, data = self.source, self._finished_cubin(gpu)
                if data is None:
                    source = self._linked(Arch(gpu.number), caches)
                    data = source.data
                module = self._modules.get(data) or self._modules.setdefault(data, Module(Cubin(data), source))
            self._by_arch.setdefault(gpu.number, module)
        return self._by_arch[gpu.number]

    def _finished_cubin(self, gpu: Arch) -> bytes | None:
        unit, *others = self.source.units
        image = unit.pick_to_run(gpu)
        if others or image is None or image.relocatable is not False:
            return None
        return image.machine_code()

    def _linked(self, gpu: Arch, caches: Caches) -> Source:
        """Link the code to a cubin, with the device runtime if the code needs the runtime."""
        symbols = [part.symbols(gpu) for part in parts_of([self.source])]
        undefined = {name for found in symbols if found for name in found.undefined}
        undefined -= {name for found in symbols if found for name in found.defined}
        if any(name.startswith(_DEVICE_RUNTIME) and not is_supplied_by_driver(name) for name in undefined):
            return self._linked_with_runtime(gpu, caches)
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
                    return self._linked_with_runtime(gpu, caches)
            raise
        return self._linked_with_runtime(gpu, caches)

    def _linked_with_runtime(self, gpu: Arch, caches: Caches) -> Source:
        from cudalink.toolchain import device_runtime

        release = min(filter(None, (image.toolkit for image in images_of(self.source.units))), default=None)
        path = device_runtime.find(self.source.label, release)
        # The name is part of the link's key, which must not depend on where the library is installed.
        (runtime,) = object_code.read_sources([ObjectCode.from_library(path, name="libcudadevrt.a")])
        return link_to_cubin((self.source, runtime._replace(label=f"'{path}'")), gpu, caches)


def link_to_cubin(sources: tuple[Source, ...], gpu: Arch, caches: Caches, linker: Override | None = None) -> Source:
    """Link or assemble the sources to a cubin. The options name no architecture, so a bundle may give its nearest."""
    settings = Settings.read({"name": sources[0].name or None}, LinkerOptions)
    inputs = read_inputs(sources, {}, settings, implied_arch(sources[:1], gpu))
    for message in inputs.warnings:
        warn(message)
    request = LinkRequest(inputs, "cubin", linker or read_override(), expects_a_kernel=False)
    built = build(request, caches)
    facts = LaunchFacts(dynamic_shared=built.result.dynamic_shared_users(built.plan.job.arch))
    return Source(sources[0].name, "cubin", built.result.code, facts=facts)
