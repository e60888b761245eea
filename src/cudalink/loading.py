"""The hand-over to cuda.core, which loads and launches."""

from __future__ import annotations

from typing import Any

from cudalink import formats
from cudalink.arch import Arch, Release, dotted
from cudalink.backends.base import Backend, Job, NativeFailure
from cudalink.backends.culink import CuLink
from cudalink.backends.nvjitlink import NvJitLink
from cudalink.errors import ToolchainError, also
from cudalink.formats.image import Image
from cudalink.formats.source import Source
from cudalink.options.linker import LinkerOptions
from cudalink.options.settings import Settings
from cudalink.runners import Runner
from cudalink.toolchain import driver, numbers, probe, wheels


def convert(code: bytes | str, kind: str, name: str, symbol_mapping: dict[Any, Any]) -> Any:
    try:
        from cuda.core import ObjectCode
    except ImportError as cause:
        error = ToolchainError(
            f"Loading code onto a GPU needs cuda.core ({cause}). "
            "Install cudalink's 'launch' extra: pip install \"cudalink[launch]\""
        )
        raise also(error, "builtins:ImportError") from cause
    return getattr(ObjectCode, f"from_{kind}")(code, name=name, symbol_mapping=symbol_mapping)


def loadable(source: Source) -> Source:
    """The same code, with its PTX assembled first if the driver would refuse that PTX or misread it."""
    # The driver goes by the content, whatever kind it is told.
    kind = formats.sniff_binary(source.data) or source.kind
    with formats.blaming(source.label):
        data, units = formats.read(source.data, kind)
        source = source._replace(kind=kind, data=data, units=units)
        installed = driver.version()
        if installed is None or kind not in ("ptx", "fatbin") or len(units) != 1:
            return source
        if not any(_needs_assembling(image, installed) for image in units[0].images):
            return source
        device = driver.device_arch()
        if device is None:
            return source
        image = units[0].pick(device._replace(suffix="a"), lto=False)
        if image is None or image.arch is None or not _needs_assembling(image, installed):
            return source
        arch = device._replace(suffix=image.arch.suffix)
        return _assemble(source, image, arch, _assembler(source.label, image, installed))


def _needs_assembling(image: Image, installed: Release) -> bool:
    if image.kind != "ptx":
        return False
    # The driver assembles PTX as late as the first launch, under whatever locale the caller then has.
    return numbers.has_decimal_comma() or (image.needs is not None and image.needs > installed)


def _assembler(label: str, image: Image, installed: Release) -> Backend:
    if image.needs is None or image.needs <= installed:
        return CuLink("the locale has a decimal comma")
    problem = f"{label} is PTX from CUDA {dotted(image.needs)}, but the driver supports CUDA {dotted(installed)}"
    if image.needs[0] > installed[0]:
        raise ToolchainError(
            f"{problem}, and no code of a newer major runs on it. "
            f"Upgrade the driver, or compile with cudalink's cu{installed[0]} extra."
        )
    release = probe.nvjitlink_version()
    if release is None or release < image.needs:
        shown = dotted(release) if release else "not usable"
        raise ToolchainError(
            f"{problem}, and nvJitLink ({shown}) cannot assemble it either. "
            f"Upgrade the driver, or run: {wheels.install_command('nvJitLink', installed[0], image.needs)}"
        )
    return NvJitLink(release)


def _assemble(source: Source, image: Image, arch: Arch, backend: Backend) -> Source:
    if text := image.text():
        data, units = formats.read(text, "ptx")
        source = source._replace(kind="ptx", data=data, units=units)
    job = Job(backend, source.name, "cubin", arch, Settings.read(None, LinkerOptions), (source,))
    try:
        return Source(source.name, "cubin", Runner().run(job).code)
    except NativeFailure as failure:
        raise backend.explain(failure, job) from None
