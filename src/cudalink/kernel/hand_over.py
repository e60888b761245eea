"""Hand an ObjectCode over to cuda.core, which loads it for `ObjectCode.get_kernel` and owns the handles.

`get_kernel` has to return cuda.core's own Kernel, so cuda.core and the driver load the code, and the driver picks the
image. cudalink adds three things: it finds a kernel by its plain C++ name, it explains why a load failed, and it
assembles PTX that the driver would refuse or misread. That PTX goes through `loading.link_to_cubin`, as a Kernel's PTX
does.

A program that uses only cuda.core's launcher waits for this module's imports, so loading.py is imported only when there
is PTX to assemble.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from cudalink import formats
from cudalink.arch import Release, dotted
from cudalink.errors import CUDAError, InputError, MissingPackage, ToolchainError, catchable_as
from cudalink.formats import names
from cudalink.formats.image import Image, archs_of, images_of
from cudalink.formats.source import Source, about_wrong_gpu
from cudalink.linker import read_override
from cudalink.object_code import SymbolMapping
from cudalink.pipeline.caches import resolve_caches
from cudalink.plans import LinkerOverride
from cudalink.toolchain import driver, probe, process, wheels
from cudalink.toolchain.libraries import check_driver_can_run
from cudalink.typing import CompilerBackendType


def to_cuda_core(code: bytes | str, kind: str, name: str, symbol_mapping: SymbolMapping) -> Any:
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
    """Wraps a ``cuda.core.ObjectCode``, and explains its errors.

    An explained error is also an instance of the class that cuda.core raised, so existing `except` clauses still work.
    """

    def __init__(self, source: Source, symbol_mapping: SymbolMapping) -> None:
        # The driver detects the kind of code from its bytes, so a wrong kind from the user has to be ignored here too.
        kind = formats.sniff_binary(source.data) or source.kind
        with formats.blaming(source.label):
            data, units = formats.read(source.data, kind)
        self._source = source._replace(kind=kind, data=data, units=units)
        ready = _assemble_if_needed(self._source)
        self._code = to_cuda_core(ready.data, ready.kind, source.name, symbol_mapping)
        if driver.version() is None and driver.start_failure() is None:
            raise ToolchainError(
                f"Loading {source.label} needs a GPU, and {driver.NOT_FOUND} "
                "With no GPU, the code's `info` lists its kernels."
            )

    def get_kernel(self, name: str | bytes) -> Any:
        """Return the ``cuda.core.Kernel`` with this symbol, or else with this plain C++ name."""
        with self._explaining():
            try:
                return self._code.get_kernel(name)
            except Exception as error:
                if "CUDA_ERROR_NOT_FOUND" not in str(error):
                    raise
                return self._code.get_kernel(self._symbol_for_plain_name(os.fsdecode(name), error))

    def get_module(self) -> Any:
        """Return the CUmodule in this thread's context."""
        with self._explaining():
            return self._code.get_module()

    @property
    def handle(self) -> Any:
        """Return the CUlibrary."""
        with self._explaining():
            return self._code.handle

    def _symbol_for_plain_name(self, name: str, cause: Exception) -> str:
        """Return the symbol of the only kernel with this plain name, or raise in place of `cause`."""
        images = images_of(self._source.units)
        with formats.blaming(self._source.label):
            kernels = {kernel for image in images if image.symbols for kernel in image.symbols.kernels}
        fitting = names.symbols_called(name, kernels)
        if len(fitting) == 1:
            return fitting[0]
        message = names.explain_failed_search(self._source.label, "kernel", name, fitting, kernels)
        raise _in_place_of(cause, InputError(f"{message} (CUDA_ERROR_NOT_FOUND)")) from None

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Explain an error from cuda.core if the driver cannot start, or if the code is for another kind of GPU."""
        try:
            yield
        except CUDAError:
            raise
        except Exception as cause:
            if failure := driver.start_failure():
                raise _in_place_of(cause, ToolchainError(f"{self._source.label} cannot be loaded. {failure}")) from None
            if problem := _why_not_for_this_gpu(self._source):
                raise _in_place_of(cause, InputError(f"{problem}\n{cause}")) from None
            raise


def _in_place_of(cause: Exception, error: CUDAError) -> CUDAError:
    """Return the error in a form that a handler for the class of `cause` also catches."""
    return catchable_as(error, f"{type(cause).__module__}:{type(cause).__name__}")


def _why_not_for_this_gpu(source: Source) -> str | None:
    """Return the problem and its remedy, if no part of the code can run on the current GPU."""
    gpu = driver.device_arch()
    if gpu is None or not archs_of(images_of(source.units)) or any(unit.pick_to_run(gpu) for unit in source.units):
        return None
    return f"{about_wrong_gpu(source, 'this GPU', gpu)} Build it with arch='{gpu}', or leave arch unset."


def _assemble_if_needed(source: Source) -> Source:
    """Return the code unchanged, or a cubin if the code is PTX that the driver would refuse or misread."""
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
    from cudalink.kernel.loading import link_to_cubin

    linker = _choose_assembler(source.label, image, installed)
    return link_to_cubin((source,), gpu, resolve_caches(None), linker)


def _needs_assembling(image: Image, installed: Release) -> bool:
    """Return whether an image is PTX that the installed driver must not be left to assemble.

    The driver refuses PTX that is newer than itself, and misreads PTX under a locale that has a decimal comma.
    """
    if image.kind != "ptx":
        return False
    # The driver assembles PTX as late as the first launch, under whatever locale the caller then has.
    return process.has_decimal_comma() or (image.needs is not None and image.needs > installed)


def _choose_assembler(label: str, image: Image, installed: Release) -> LinkerOverride:
    """Return the linker that can assemble the PTX. The linker that the user has chosen comes first."""
    chosen = read_override()
    if image.needs is None or image.needs <= installed:
        return chosen or LinkerOverride(CompilerBackendType.DRIVER, "with a decimal comma in the locale, backend")
    check_driver_can_run(f"{label} is PTX", image.needs)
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
    return LinkerOverride(CompilerBackendType.NVJITLINK, "for PTX that is newer than the driver, backend")
