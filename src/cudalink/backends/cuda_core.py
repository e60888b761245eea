"""The hand-over to cuda.core, which loads and launches."""

from __future__ import annotations

from cudalink.arch import Arch, dotted
from cudalink.backends import nvjitlink_runner
from cudalink.backends.job import Job, NativeFailure, Source
from cudalink.errors import LinkError, ToolchainError, also
from cudalink.formats.image import Unit
from cudalink.toolchain import driver, probe, wheels

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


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


def loadable(source: Source, units: list[Unit], label: str) -> Source:
    """The same code, assembled by nvJitLink if the driver would get PTX that is too new for it."""
    installed = driver.version()
    if installed is None or source.kind not in ("ptx", "fatbin") or len(units) != 1:
        return source
    if not any(image.kind == "ptx" and image.needs and image.needs > installed for image in units[0].images):
        return source
    device = driver.device_arch()
    image = device and units[0].pick(device._replace(suffix="a"), lto=False)
    if not (device and image and image.arch and image.kind == "ptx" and image.needs and image.needs > installed):
        return source
    problem = f"{label} is PTX from CUDA {dotted(image.needs)}, but the driver supports CUDA {dotted(installed)}"
    if image.needs[0] > installed[0]:
        raise ToolchainError(
            f"{problem}, and no code of a newer major runs on it. "
            f"Upgrade the driver, or compile with cudalink's cu{installed[0]} extra."
        )
    linker = probe.nvjitlink_version()
    if linker is None or linker < image.needs:
        raise ToolchainError(
            f"{problem}, and nvJitLink ({dotted(linker) if linker else 'not usable'}) cannot assemble it either. "
            f"Upgrade the driver, or run: {wheels.install_command('nvJitLink', installed[0], image.needs)}"
        )
    if text := image.text():
        source = Source(source.name, "ptx", text)
    try:
        job = Job("nvJitLink", "cubin", (f"-arch={Arch(device.number, image.arch.suffix)}",), (source,))
        return Source(source.name, "cubin", nvjitlink_runner()(job).code)
    except NativeFailure as failure:
        message = f"{problem}, and nvJitLink failed to assemble it ({failure.name}):\n{failure.log}"
        raise LinkError(message, failure.log) from None
