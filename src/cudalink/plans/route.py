"""Which linker does a link, and why. The link, its cache key and `doctor` all ask `choose_route`."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from cudalink.arch import EVERY_NUMBER, NEWEST_KNOWN, Release, dotted
from cudalink.backends.base import Backend
from cudalink.backends.nvjitlink import NvJitLink
from cudalink.errors import ToolchainError
from cudalink.formats.source import parts_of
from cudalink.options.table import OnDriver
from cudalink.plans import Linkers, Override
from cudalink.toolchain.probe import OLDEST_USABLE, upgrade_command
from cudalink.toolchain.wheels import install_extra_command
from cudalink.typing import CompilerBackendType

if TYPE_CHECKING:
    from cudalink.plans.link import LinkInputs

# This release alone also takes the cubins of newer ones.
_TAKES_NEWER_CUBINS = (12, 9)


class Route(NamedTuple):
    backend: Backend
    reason: str


def choose_backend(
    driver_major: int | None, nvjitlink_probe: tuple[int, int] | None, inputs_have_ltoir: bool, lto_requested: bool
) -> CompilerBackendType:
    """nvJitLink, unless it is missing, older than 12.3, or of a newer major than the driver. A pure function.

    None stands for no driver, or no nvJitLink. Raises a RuntimeError if that leaves LTO with only the driver.
    """
    obstacle = why_not_nvjitlink(driver_major, nvjitlink_probe)
    if obstacle is None:
        return CompilerBackendType.NVJITLINK
    if inputs_have_ltoir or lto_requested:
        need = "Linking LTO-IR" if inputs_have_ltoir else "link_time_optimization=True"
        raise ToolchainError(
            f"{need} needs nvJitLink, because the driver's linker cannot do LTO. "
            f"But {obstacle}. {nvjitlink_remedy(driver_major, nvjitlink_probe)}"
        )
    return CompilerBackendType.DRIVER


def why_not_nvjitlink(driver_major: int | None, version: Release | None) -> str | None:
    the_driver = f"the driver is for CUDA {driver_major}" if driver_major else "there is no driver"
    if version is None:
        return f"no nvJitLink of 12.3 or newer is available ({the_driver})"
    if tuple(version) < OLDEST_USABLE:
        return f"nvJitLink {dotted(version)} is older than 12.3 ({the_driver})"
    if driver_major is not None and driver_major < version[0]:
        return f"{the_driver}, and cannot run what nvJitLink {dotted(version)} produces"
    return None


def nvjitlink_remedy(driver_major: int | None, version: Release | None) -> str:
    if driver_major and version and driver_major < version[0]:
        return (
            f"Upgrade the driver, or use older libraries: {install_extra_command(f'cu{max(12, driver_major)}')}. "
            "To build for another machine, pass backend='nvJitLink'."
        )
    # The wheel has to be of the CUDA major that is in use. That of another major would not be loaded.
    return f"Install it with: {upgrade_command(12 if version or driver_major == 12 else None)}"


def choose_route(linkers: Linkers, inputs: LinkInputs | None = None, *, lto_requested: bool = False) -> Route:
    """The linker for `inputs`, or with none, for a link in general. Raises a ToolchainError if neither can do it."""
    with_ltoir: tuple[str, ...] = ()
    if inputs is not None:
        with_ltoir = inputs.only_ltoir
        lto_requested = bool(inputs.settings.fields.get("link_time_optimization"))
    if linkers.override is not None:
        return _overridden(linkers, linkers.override, with_ltoir, lto_requested)
    try:
        kind = choose_backend(linkers.driver_major, linkers.nvjitlink, bool(with_ltoir), lto_requested)
    except ToolchainError as error:
        if not with_ltoir:
            raise
        raise ToolchainError(f"{error}\nThe LTO-IR is in {', '.join(with_ltoir)}.") from None
    if kind is CompilerBackendType.DRIVER or linkers.nvjitlink is None:
        return _to_driver(str(why_not_nvjitlink(linkers.driver_major, linkers.nvjitlink)))
    if inputs is not None and not inputs.lto and _driver_can_rescue(inputs, linkers.nvjitlink, linkers.driver):
        return _to_driver("nvJitLink is too old for this link")
    return Route(NvJitLink(linkers.nvjitlink), "nvJitLink is 12.3 or newer, and no older driver is in its way")


def _to_driver(reason: str) -> Route:
    from cudalink.backends.culink import CuLink

    return Route(CuLink(reason), reason)


def _overridden(linkers: Linkers, override: Override, with_ltoir: tuple[str, ...], lto_requested: bool) -> Route:
    reason = f"{override.origin}={override.backend} asks for it"
    if override.backend is CompilerBackendType.DRIVER:
        if with_ltoir or lto_requested:
            need = f"{with_ltoir[0]} carries LTO-IR" if with_ltoir else "LTO was asked for"
            raise ToolchainError(f"The backend is set to 'driver', but {need}, and only nvJitLink can do LTO.")
        return _to_driver(reason)
    if linkers.nvjitlink is None:
        raise ToolchainError(
            "The backend is set to 'nvJitLink', but no nvJitLink of 12.3 or newer is available. "
            + nvjitlink_remedy(linkers.driver_major, None)
        )
    return Route(NvJitLink(linkers.nvjitlink), reason)


def _driver_can_rescue(inputs: LinkInputs, nvjitlink: Release, driver: Release | None) -> bool:
    """Whether nvJitLink is too old for an input or for the architecture, and the driver is not."""
    if driver is None or driver <= nvjitlink:
        return False
    if inputs.settings.treated_by_driver(OnDriver.REFUSED):
        return False
    driver_needs = nvjitlink_needs = inputs.arch.introduced
    for part in parts_of(inputs.sources):
        image = part.unit.pick(inputs.arch, lto=False)
        if image is None or image.needs is None:
            continue
        driver_needs = max(driver_needs, image.needs)
        if image.kind != "cubin" or nvjitlink != _TAKES_NEWER_CUBINS:
            nvjitlink_needs = max(nvjitlink_needs, image.needs)
    # A GPU that came after every known release is known to its own driver.
    is_a_later_gpu = inputs.arch.number > EVERY_NUMBER[-1] and nvjitlink <= NEWEST_KNOWN < driver
    return (nvjitlink_needs > nvjitlink or is_a_later_gpu) and driver_needs <= driver
