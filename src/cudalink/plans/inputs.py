"""A link whose inputs have been read and checked, before a backend or a target is chosen."""

from collections.abc import Sequence
from typing import NamedTuple

from cudalink.arch import Arch
from cudalink.checks.inputs import check_inputs
from cudalink.errors import InputError
from cudalink.formats import blaming
from cudalink.formats.source import Part, Source, parts_of
from cudalink.object_code import SymbolMapping
from cudalink.options.settings import Settings


class LinkInputs(NamedTuple):
    """`names` is the inputs' symbol mapping, and `only_ltoir` labels those that have nothing but LTO-IR.

    `lto` says whether a link to a cubin uses LTO. `finished` marks a lone cubin that needs no link.
    """

    sources: tuple[Source, ...]
    settings: Settings
    arch: Arch
    names: SymbolMapping
    only_ltoir: tuple[str, ...] = ()
    lto: bool = False
    finished: bool = False
    warnings: Sequence[str] = ()


def read_inputs(sources: tuple[Source, ...], names: SymbolMapping, settings: Settings, arch: Arch) -> LinkInputs:
    """Check the inputs of a link for `arch`, and decide whether the link uses LTO."""
    only_ltoir = tuple(part.label for part in parts_of(sources) if _has_only_ltoir(part, arch))
    lto = _decide_lto(sources, settings, arch, only_ltoir)
    warnings = []
    if settings.fields.get("link_time_optimization") and not lto:
        warnings.append(
            "link_time_optimization=True, but no input carries LTO-IR, so this links without LTO. "
            "Compile the inputs to 'ltoir' to get it."
        )
    finished = _is_finished_cubin(sources) and not settings.is_on("incremental")
    if not finished:
        warnings += check_inputs(sources, arch, lto=lto)
    elif problem := Part(sources[0], sources[0].units[0]).wrong_arch(arch):
        raise InputError(problem)
    settings = _lower_kernels_used(settings, names)
    return LinkInputs(sources, settings, arch, names, only_ltoir, lto, finished, warnings)


def implied_arch(sources: Sequence[Source], default: Arch) -> Arch:
    """Return the architecture for a link that names none: `default`, with the suffix of the inputs' best images.

    A GPU runs the code that is specific to it where an input has both kinds, so a link for that GPU does the same.
    """
    arch = default
    for part in parts_of(sources):
        if not any(image.arch and image.arch.suffix for image in part.unit.images):
            continue
        if default.suffix and part.unit.pick(default, lto=True):
            # CUDALINK_ARCH has chosen the suffix, and this input needs no other.
            continue
        for lto in (False, True):
            image = part.unit.pick(default.as_specific(), lto=lto)
            if image is not None and image.arch is not None:
                arch = max(arch, default._replace(suffix=image.arch.suffix), key=Arch.order)
    return arch


def newest_arch(sources: Sequence[Source]) -> Arch | None:
    """Return the newest GPU among the units that were built for just one GPU, with no suffix."""
    numbers: set[int] = set()
    for part in parts_of(sources):
        built_for = {image.arch.number for image in part.unit.images if image.arch}
        if len(built_for) == 1 and not (part.unit.whole_program and part.source.kind == "library"):
            numbers |= built_for
    return Arch(max(numbers)) if numbers else None


def _has_only_ltoir(part: Part, arch: Arch) -> bool:
    if part.source.kind == "ltoir":
        return True
    with blaming(part.label):
        return bool(part.unit.has_ltoir(arch)) and not part.unit.has_plain_code(arch)


def _decide_lto(sources: Sequence[Source], settings: Settings, arch: Arch, only_ltoir: tuple[str, ...]) -> bool:
    """LTO can change which definition wins, so it is used only when it is asked for or needed."""
    asked = settings.fields.get("link_time_optimization")
    if only_ltoir and asked is False:
        raise InputError(
            f"{only_ltoir[0]} carries LTO-IR and no other code for {arch}, but link_time_optimization=False. "
            "Leave the option unset, or compile that input without LTO."
        )
    if only_ltoir:
        return True
    # An input that cannot be read may hold LTO-IR, so the user's word is taken.
    return bool(asked) and any(part.unit.has_ltoir(arch) is not False for part in parts_of(sources))


def _is_finished_cubin(sources: Sequence[Source]) -> bool:
    """Whether the only input is a cubin that has been linked already."""
    if len(sources) != 1 or sources[0].kind != "cubin":
        return False
    return sources[0].units[0].images[0].relocatable is False


def _lower_kernels_used(settings: Settings, names: SymbolMapping) -> Settings:
    """Replace each template's name expression by its mangled name, which is what the linker matches."""
    if "kernels_used" not in settings.fields:
        return settings
    lowered = {_text(key): _text(value) for key, value in names.items() if "<" in _text(key)}
    return settings.with_fields(kernels_used=tuple(lowered.get(name, name) for name in settings.fields["kernels_used"]))


def _text(name: str | bytes) -> str:
    if isinstance(name, str):
        return name
    return name.decode("utf-8", "replace")
