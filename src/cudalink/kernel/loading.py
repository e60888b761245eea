"""The hand-over to cuda.core, which loads and launches."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from cudalink import formats
from cudalink.arch import Arch, Release, dotted
from cudalink.build import build
from cudalink.build.caches import resolve_caches
from cudalink.build.installed import read_override
from cudalink.errors import CUDAError, InputError, MissingPackage, ToolchainError, catchable_as
from cudalink.formats import names
from cudalink.formats.image import Image, archs_of, images_of
from cudalink.formats.source import Source
from cudalink.object_code import SymbolMapping
from cudalink.plans import Override
from cudalink.plans.link import assembly_of
from cudalink.toolchain import driver, numbers, probe, wheels
from cudalink.typing import CompilerBackendType


def convert(code: bytes | str, kind: str, name: str, symbol_mapping: SymbolMapping) -> Any:
    try:
        from cuda.core import ObjectCode
    except ImportError as cause:
        raise MissingPackage(
            f"Loading code onto a GPU needs cuda.core ({cause}). "
            f"Install cudalink's 'launch' extra: {wheels.install_extra_command('launch')}"
        ) from cause
    return getattr(ObjectCode, f"from_{kind}")(code, name=name, symbol_mapping=symbol_mapping)


class Loaded:
    """Code in the hands of cuda.core, which loads it on first use. Its failures are explained, and keep their class."""

    def __init__(self, source: Source, symbol_mapping: SymbolMapping) -> None:
        # The driver goes by the content, whatever kind it is told.
        kind = formats.sniff_binary(source.data) or source.kind
        with formats.blaming(source.label):
            data, units = formats.read(source.data, kind)
        self._source = source._replace(kind=kind, data=data, units=units)
        ready = _loadable(self._source)
        self._code = convert(ready.data, ready.kind, source.name, symbol_mapping)

    def get_kernel(self, name: str | bytes) -> Any:
        with self._explaining():
            try:
                return self._code.get_kernel(name)
            except Exception as error:
                if "CUDA_ERROR_NOT_FOUND" not in str(error):
                    raise
                return self._code.get_kernel(self._by_plain_name(os.fsdecode(name), error))

    def get_module(self) -> Any:
        with self._explaining():
            return self._code.get_module()

    @property
    def handle(self) -> Any:
        with self._explaining():
            return self._code.handle

    def _images(self) -> list[Image]:
        return images_of(self._source.units)

    def _by_plain_name(self, name: str, cause: Exception) -> str:
        with formats.blaming(self._source.label):
            kernels = {kernel for image in self._images() if image.symbols for kernel in image.symbols.kernels}
        fitting = names.symbols_called(name, kernels)
        if len(fitting) == 1:
            return fitting[0]
        problem = f"{self._source.label} has {len(fitting) or 'no'} kernels called '{name}'"
        listed = names.listed(fitting or kernels)
        remedy = f"Ask for one of: {listed}." if listed else "A template is compiled only if name_expressions lists it."
        raise _in_place_of(cause, f"{problem} (CUDA_ERROR_NOT_FOUND). {remedy}") from None

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except CUDAError:
            raise
        except Exception as cause:
            if failure := driver.start_failure():
                error = ToolchainError(f"{self._source.label} cannot be loaded. {failure}")
                raise catchable_as(error, _class_path(cause)) from None
            archs = archs_of(self._images())
            device = driver.device_arch()
            if not archs or device is None or any(unit.pick_to_run(device) for unit in self._source.units):
                raise
            raise _in_place_of(
                cause,
                f"{self._source.label} was built for {', '.join(map(str, archs))}, which cannot run on this GPU, an "
                f"{device}. Build it with arch='{device}', or leave arch unset.\n{cause}",
            ) from None


def _in_place_of(cause: Exception, message: str) -> InputError:
    return catchable_as(InputError(message), _class_path(cause))


def _class_path(error: Exception) -> str:
    return f"{type(error).__module__}:{type(error).__name__}"


def _loadable(source: Source) -> Source:
    """The same code, with its PTX assembled first if the driver would refuse that PTX or misread it."""
    units = source.units
    with formats.blaming(source.label):
        installed = driver.version()
        if installed is None or source.kind not in ("ptx", "fatbin") or len(units) != 1:
            return source
        if not any(_needs_assembling(image, installed) for image in units[0].images):
            return source
        device = driver.device_arch()
        if device is None:
            return source
        image = units[0].pick_to_run(device)
        if image is None or image.arch is None or not _needs_assembling(image, installed):
            return source
        arch = device._replace(suffix=image.arch.suffix)
    return _assemble(source, image, arch, _assembler(source.label, image, installed))


def _needs_assembling(image: Image, installed: Release) -> bool:
    if image.kind != "ptx":
        return False
    # The driver assembles PTX as late as the first launch, under whatever locale the caller then has.
    return numbers.has_decimal_comma() or (image.needs is not None and image.needs > installed)


def _assembler(label: str, image: Image, installed: Release) -> Override:
    """The linker that can assemble the PTX. The user's choice of one comes first."""
    chosen = read_override()
    if image.needs is None or image.needs <= installed:
        return chosen or Override(CompilerBackendType.DRIVER, "with a decimal comma in the locale, backend")
    problem = f"{label} is PTX from CUDA {dotted(image.needs)}, but the driver supports CUDA {dotted(installed)}"
    if image.needs[0] > installed[0]:
        raise ToolchainError(
            f"{problem}, and no code of a newer major runs on it. "
            f"Upgrade the driver, or compile with cudalink's cu{installed[0]} extra."
        )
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


def _assemble(source: Source, image: Image, arch: Arch, linker: Override) -> Source:
    if text := image.text():
        data, units = formats.read(text, "ptx")
        source = source._replace(kind="ptx", data=data, units=units)
    return Source(source.name, "cubin", build(assembly_of(source, arch, linker), resolve_caches(None)).result.code)
