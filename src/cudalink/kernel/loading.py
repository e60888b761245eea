"""The loader, which turns any kind of ObjectCode into code that a GPU can run.

A `Kernel` gets a `Module` from the loader. `ObjectCode.get_kernel` gets cuda.core's objects, which own their handles.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

from cudalink import formats, object_code
from cudalink.arch import Arch, Release, dotted
from cudalink.build import build
from cudalink.build.caches import Caches, resolve_caches
from cudalink.build.installed import read_override
from cudalink.errors import (
    CUDAError,
    ForbiddenMiss,
    InputError,
    LinkError,
    MissingPackage,
    ToolchainError,
    catchable_as,
    warn,
)
from cudalink.formats import names
from cudalink.formats.cubin import Cubin
from cudalink.formats.entry_points import read_entry_points
from cudalink.formats.image import Image, archs_of, images_of, is_supplied_by_driver
from cudalink.formats.source import Facts, Source, parts_of
from cudalink.formats.variables import Variable, read_variables, stable_name, symbols_reached
from cudalink.object_code import ObjectCode, SymbolMapping
from cudalink.options.linker import LinkerOptions
from cudalink.options.settings import Settings
from cudalink.plans import Override
from cudalink.plans.inputs import implied_arch, read_inputs
from cudalink.plans.link import LinkRequest
from cudalink.toolchain import driver, numbers, probe, wheels
from cudalink.typing import CompilerBackendType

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
    """Chooses the part of one code that a GPU can run, and links or assembles that part if it is not finished."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._archs = archs_of(images_of(source.units))
        self._modules: dict[bytes, Module] = {}
        self._by_arch: dict[int, Module] = {}

    @property
    def is_cubin(self) -> bool:
        """Return whether the code is one cubin, so that every GPU gets the same module or none."""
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
                f"{self._why_not_for(f'GPU {device}', gpu)} Build it with arch='{gpu}', or make the Kernel from a "
                "Program that has no arch. An ObjectCode or a pickled Kernel has no source to build again."
            )
        module = self._module_for(gpu, caches)
        _check_major(f"{self.source.label} is", module.cubin.toolkit)
        return module

    def for_cuda_core(self) -> Source:
        """Return the code as the driver may be given it. PTX that the driver would refuse or misread is assembled."""
        source = self.source
        with formats.blaming(source.label):
            installed = driver.version()
            if installed is None or source.kind not in ("ptx", "fatbin") or len(source.units) != 1:
                return source
            if not any(_needs_assembling(image, installed) for image in source.units[0].images):
                return source
            gpu = driver.device_arch()
            image = gpu and source.units[0].pick_to_run(gpu)
            if gpu is None or image is None or not _needs_assembling(image, installed):
                return source
            if text := image.text():
                data, units = formats.read(text, "ptx")
                source = source._replace(kind="ptx", data=data, units=units)
        linker = _assembler(source.label, image, installed)
        return _link((source,), gpu, resolve_caches(None), linker)

    def why_not_for_this_gpu(self) -> str | None:
        """Return the problem and its remedy, if no part of the code can run on the current GPU."""
        gpu = driver.device_arch()
        if not self._archs or gpu is None or any(unit.pick_to_run(gpu) for unit in self.source.units):
            return None
        return f"{self._why_not_for('this GPU', gpu)} Build it with arch='{gpu}', or leave arch unset."

    def _why_not_for(self, which: str, gpu: Arch) -> str:
        built_for = ", ".join(map(str, self._archs))
        return f"{self.source.label} was built for {built_for}, which cannot run on {which}, an {gpu}."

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
        """Link the code to a cubin, with the device runtime if the code calls that."""
        symbols = [part.symbols(gpu) for part in parts_of([self.source])]
        undefined = {name for found in symbols if found for name in found.undefined}
        undefined -= {name for found in symbols if found for name in found.defined}
        if any(name.startswith(_DEVICE_RUNTIME) and not is_supplied_by_driver(name) for name in undefined):
            return self._linked_with_runtime(gpu, caches)
        # LTO-IR does not show what it calls, so only a failed link says that the runtime is needed.
        try:
            return _link((self.source,), gpu, caches)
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
        return _link((self.source, runtime._replace(label=f"'{path}'")), gpu, caches)


def _link(sources: tuple[Source, ...], gpu: Arch, caches: Caches, linker: Override | None = None) -> Source:
    """Link or assemble the sources to a cubin. The options name no architecture, so a bundle may give its nearest."""
    settings = Settings.read({"name": sources[0].name or None}, LinkerOptions)
    inputs = read_inputs(sources, {}, settings, implied_arch(sources[:1], gpu))
    for message in inputs.warnings:
        warn(message)
    request = LinkRequest(inputs, "cubin", linker or read_override(), expects_a_kernel=False)
    built = build(request, caches)
    facts = Facts(dynamic_shared=built.result.shared_users(built.plan.job.arch))
    return Source(sources[0].name, "cubin", built.result.code, facts=facts)


def _check_major(subject: str, release: Release | None) -> None:
    """Raise if code from this release is of a newer major than the driver. `subject` starts the message."""
    installed = driver.version()
    if release and installed and release[0] > installed[0]:
        raise ToolchainError(
            f"{subject} from CUDA {dotted(release)}, but the driver supports CUDA {dotted(installed)}. "
            f"Upgrade the driver, or compile with cudalink's cu{installed[0]} extra."
        )


def _needs_assembling(image: Image, installed: Release) -> bool:
    if image.kind != "ptx":
        return False
    # The driver assembles PTX as late as the first launch, under whatever locale the caller then has.
    return numbers.has_decimal_comma() or (image.needs is not None and image.needs > installed)


def _assembler(label: str, image: Image, installed: Release) -> Override:
    """Return the linker that can assemble the PTX. The linker that the user has chosen comes first."""
    chosen = read_override()
    if image.needs is None or image.needs <= installed:
        return chosen or Override(CompilerBackendType.DRIVER, "with a decimal comma in the locale, backend")
    _check_major(f"{label} is PTX", image.needs)
    problem = f"{label} is PTX from CUDA {dotted(image.needs)}, but the driver supports CUDA {dotted(installed)}"
    if chosen is not None and chosen.backend is CompilerBackendType.DRIVER:
        raise ToolchainError(f"{problem}. nvJitLink could assemble it, but {chosen.origin}=driver rules that out.")
    release = probe.nvjitlink_version()
    if release is None or release < image.needs:
        shown = dotted(release) if release else "not usable"
        raise ToolchainError(
            f"{problem}, and nvJitLink ({shown}) cannot assemble it either. "
            f"Upgrade the driver, or run: {wheels.install_command('nvJitLink', installed[0], image.needs)}"
        )
    return Override(CompilerBackendType.NVJITLINK, "for PTX that is newer than the driver, backend")


def convert(code: bytes | str, kind: str, name: str, symbol_mapping: SymbolMapping) -> Any:
    """Return the code as a ``cuda.core.ObjectCode``."""
    try:
        from cuda.core import ObjectCode
    except ImportError as cause:
        raise MissingPackage(
            f"Loading code onto a GPU needs cuda.core ({cause}). "
            f"Install cudalink's 'launch' extra: {wheels.install_extra_command('launch')}"
        ) from cause
    return getattr(ObjectCode, f"from_{kind}")(code, name=name, symbol_mapping=symbol_mapping)


class HandedOver:
    """The loader's code in the hands of cuda.core. Failures of cuda.core are explained, and keep their class."""

    def __init__(self, source: Source, symbol_mapping: SymbolMapping) -> None:
        # The driver goes by the content, whatever kind it is told.
        kind = formats.sniff_binary(source.data) or source.kind
        with formats.blaming(source.label):
            data, units = formats.read(source.data, kind)
        self._label = source.label
        self._loader = Loader(source._replace(kind=kind, data=data, units=units))
        ready = self._loader.for_cuda_core()
        self._code = convert(ready.data, ready.kind, source.name, symbol_mapping)

    def get_kernel(self, name: str | bytes) -> Any:
        """Return the ``cuda.core.Kernel`` with this symbol, or else with this plain C++ name."""
        with self._explaining():
            try:
                return self._code.get_kernel(name)
            except Exception as error:
                if "CUDA_ERROR_NOT_FOUND" not in str(error):
                    raise
                return self._code.get_kernel(self._by_plain_name(os.fsdecode(name), error))

    def get_module(self) -> Any:
        """Return the CUmodule in this thread's context."""
        with self._explaining():
            return self._code.get_module()

    @property
    def handle(self) -> Any:
        """Return the CUlibrary."""
        with self._explaining():
            return self._code.handle

    def _by_plain_name(self, name: str, cause: Exception) -> str:
        """Return the symbol of the only kernel with this plain name, or raise in place of `cause`."""
        images = images_of(self._loader.source.units)
        with formats.blaming(self._label):
            kernels = {kernel for image in images if image.symbols for kernel in image.symbols.kernels}
        fitting = names.symbols_called(name, kernels)
        if len(fitting) == 1:
            return fitting[0]
        problem = f"{self._label} has {len(fitting) or 'no'} kernels called '{name}'"
        listed = names.listed(fitting or kernels)
        remedy = f"Ask for one of: {listed}." if listed else "A template is compiled only if name_expressions lists it."
        raise _in_place_of(cause, InputError(f"{problem} (CUDA_ERROR_NOT_FOUND). {remedy}")) from None

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except CUDAError:
            raise
        except Exception as cause:
            if failure := driver.start_failure():
                raise _in_place_of(cause, ToolchainError(f"{self._label} cannot be loaded. {failure}")) from None
            if problem := self._loader.why_not_for_this_gpu():
                raise _in_place_of(cause, InputError(f"{problem}\n{cause}")) from None
            raise


def _in_place_of(cause: Exception, error: CUDAError) -> CUDAError:
    """Return the error in a form that a handler for the class of `cause` also catches."""
    return catchable_as(error, f"{type(cause).__module__}:{type(cause).__name__}")
