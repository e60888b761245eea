"""A link whose inputs have been read and checked, before a backend or a target is chosen."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from cudalink.arch import Arch
from cudalink.checks.inputs import check_inputs
from cudalink.errors import InputError, warn
from cudalink.formats.source import Part, Source, parts_of
from cudalink.options.settings import Settings
from cudalink.toolchain.driver import NO_ARCH


class LinkRequest(NamedTuple):
    """`names` is the inputs' symbol mapping, and `with_ltoir` labels the inputs that carry LTO-IR.

    `finished` marks a lone cubin that needs no link.
    """

    sources: tuple[Source, ...]
    settings: Settings
    arch: Arch
    names: dict[Any, Any]
    with_ltoir: tuple[str, ...]
    lto: bool
    finished: bool


def make_request(
    sources: tuple[Source, ...], names: dict[Any, Any], settings: Settings, default_arch: Arch | None
) -> LinkRequest:
    """`default_arch` is that of the environment or the GPU."""
    arch = settings.get("arch") or default_arch or _arch_of(sources)
    if arch is None:
        raise InputError(f"The inputs do not settle on one architecture. {NO_ARCH}")
    with_ltoir = tuple(source.label for source in sources if _carries_ltoir(source, arch))
    lto = _decide_lto(sources, settings, arch, with_ltoir)
    finished = _is_finished_cubin(sources) and not settings.is_on("incremental")
    if not finished:
        check_inputs(sources, arch, lto=lto)
    elif problem := Part(sources[0], sources[0].units[0]).wrong_arch(arch):
        raise InputError(problem)
    return LinkRequest(sources, _lower_kernels_used(settings, names), arch, names, with_ltoir, lto, finished)


def warn_about_request(request: LinkRequest) -> None:
    if request.settings.fields.get("link_time_optimization") and not request.lto:
        warn(
            "link_time_optimization=True, but no input carries LTO-IR, so this links without LTO. "
            "Compile the inputs to 'ltoir' to get it."
        )


def _arch_of(sources: Sequence[Source]) -> Arch | None:
    """The newest architecture among the units that were built for just one."""
    settled: set[Arch] = set()
    for part in parts_of(sources):
        archs = {image.arch for image in part.unit.images if image.arch}
        if len(archs) == 1:
            settled |= archs
    return max(settled, key=Arch.order, default=None)


def _carries_ltoir(source: Source, arch: Arch) -> bool:
    return source.kind == "ltoir" or any(unit.has_ltoir(arch) for unit in source.units)


def _decide_lto(sources: Sequence[Source], settings: Settings, arch: Arch, with_ltoir: tuple[str, ...]) -> bool:
    asked = settings.fields.get("link_time_optimization")
    if with_ltoir and asked is False:
        raise InputError(
            f"{with_ltoir[0]} carries LTO-IR, but link_time_optimization=False. "
            "Leave the option unset, or compile that input without LTO."
        )
    if with_ltoir:
        return True
    # An input that cannot be read may hold LTO-IR, so the user's word is taken.
    return bool(asked) and any(part.unit.has_ltoir(arch) is None for part in parts_of(sources))


def _is_finished_cubin(sources: Sequence[Source]) -> bool:
    """Whether the only input is a cubin that has been linked already."""
    if len(sources) != 1 or sources[0].kind != "cubin":
        return False
    return sources[0].units[0].images[0].relocatable is False


def _lower_kernels_used(settings: Settings, names: dict[Any, Any]) -> Settings:
    """Replace each template's name expression by its mangled name, which is what the linker matches."""
    if "kernels_used" not in settings.fields:
        return settings
    lowered = {_text(key): _text(value) for key, value in names.items() if "<" in _text(key)}
    return settings.with_fields(kernels_used=tuple(lowered.get(name, name) for name in settings.fields["kernels_used"]))


def _text(name: str | bytes) -> str:
    if isinstance(name, str):
        return name
    return name.decode("utf-8", "replace")
