"""From any kind of ObjectCode to a finished cubin."""

from cudalink import formats, object_code
from cudalink.arch import Arch, dotted
from cudalink.build.caches import CacheArgument
from cudalink.errors import InputError, ToolchainError
from cudalink.formats.cubin import Cubin
from cudalink.formats.source import Source
from cudalink.linker import Linker, LinkerOptions
from cudalink.object_code import ObjectCode
from cudalink.plans.inputs import implied_arch
from cudalink.toolchain import driver


def cubin_to_inspect(code: ObjectCode, cache: CacheArgument) -> Cubin:
    """The one for the default architecture if the code has or gives one, and else the one for its newest."""
    (source,) = object_code.read_sources([code])
    archs = _archs_of(source)
    if not archs:
        raise InputError(f"{source.label} has no device code in a format that cudalink can read.")
    arch = archs[-1]
    # A cubin has no choice to make, so it does not start the driver.
    if source.kind != "cubin" and (default := driver.default_arch()) and _serves(source, default):
        arch = default
    return _cubin(code, source, arch, cache)


def cubin_to_run(code: ObjectCode, device: int, cache: CacheArgument) -> Cubin:
    (source,) = object_code.read_sources([code])
    arch = driver.arch_of(device)
    if not _serves(source, arch):
        raise InputError(
            f"{source.label} was built for {', '.join(map(str, _archs_of(source)))}, which cannot run on GPU {device}, "
            f"an {arch}. Build it with arch='{arch}', or leave arch unset."
        )
    cubin = _cubin(code, source, arch, cache)
    installed = driver.version()
    if installed and cubin.toolkit and cubin.toolkit[0] > installed[0]:
        raise ToolchainError(
            f"{source.label} is from CUDA {dotted(cubin.toolkit)}, but the driver supports CUDA {dotted(installed)}. "
            f"Upgrade the driver, or compile with cudalink's cu{installed[0]} extra."
        )
    return cubin


def _archs_of(source: Source) -> list[Arch]:
    return sorted({image.arch for unit in source.units for image in unit.images if image.arch}, key=Arch.order)


def _serves(source: Source, arch: Arch) -> bool:
    return all(unit.pick(arch._replace(suffix="a"), lto=False) for unit in source.units)


def _cubin(code: ObjectCode, source: Source, arch: Arch, cache: CacheArgument) -> Cubin:
    """A finished cubin is taken as it is. Anything else is linked, which also assembles PTX."""
    with formats.blaming(source.label):
        image = source.units[0].pick(arch._replace(suffix="a"), lto=False)
        if len(source.units) == 1 and image and image.relocatable is False and (data := image.machine_code()):
            return Cubin(data)
    options = LinkerOptions(arch=str(implied_arch([source], arch.as_real())), name=source.name or None)
    return Cubin(Linker(code, options=options).link("cubin", cache=cache).code)
