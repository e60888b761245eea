"""The faults in the inputs of a link that a linker would not report."""

from collections.abc import Sequence

from cudalink.arch import Arch
from cudalink.checks.calls import check_calls
from cudalink.errors import InputError, LinkError
from cudalink.formats.image import Symbols
from cudalink.formats.source import Part, Source, labels_of, parts_of

_SPACES = {"global": "__device__", "const": "__constant__", "shared": "__shared__"}


def check_inputs(sources: Sequence[Source], arch: Arch, *, lto: bool) -> list[str]:
    """Raises for what is sure to be wrong, and returns the warnings about what may be."""
    parts = list(parts_of(sources))
    if not parts:
        raise InputError(f"There is no device code in {labels_of(sources)}. Compile CUDA sources with nvcc -dc.")
    kept: list[tuple[Part, Symbols]] = []
    dropped = []
    for part in parts:
        if part.is_dropped(arch, lto=lto):
            dropped.append(part)
        elif symbols := part.symbols(arch) or _known_kernels(part.source):
            kept.append((part, symbols))
    owners = _find_owners(kept)
    warnings = _check_variables(kept)
    warnings += check_calls(kept, arch, lto=lto)
    if dropped:
        elsewhere = {name for _, symbols in kept for name in symbols.defined | symbols.kernels}
        warnings += filter(None, (_check_dropped(part, arch, elsewhere) for part in dropped))
    if lto:
        warnings += _check_overrides(kept, owners, arch)
    return warnings


def _known_kernels(source: Source) -> Symbols | None:
    """Of LTO-IR, at most the kernels are known. They may be weak, so they count as that."""
    if not source.kernels:
        return None
    kernels = frozenset(source.kernels)
    return Symbols(kernels, frozenset(), kernels, frozenset(), {})


def _find_owners(kept: list[tuple[Part, Symbols]]) -> dict[str, Part]:
    """The one input that defines each strong symbol."""
    owners: dict[str, Part] = {}
    for part, symbols in kept:
        for name in symbols.strong:
            first = owners.setdefault(name, part)
            if first is not part:
                raise LinkError(
                    f"'{name}' is defined twice: in {first.label} and in {part.label}. "
                    "Remove one definition, or declare it static or inline."
                )
    return owners


def _check_dropped(part: Part, arch: Arch, elsewhere: set[str]) -> str | None:
    """The linker leaves out what is not relocatable, which is harmless if nothing is in it alone.

    A host file that nvcc compiled has an empty fatbin, and the output of ``nvcc -dlink`` repeats its inputs.
    """
    symbols = part.symbols(arch)
    remedy = "Compile it with relocatable_device_code=True (nvcc: -dc)"
    if part.source.kind == "library":
        # If a symbol that is needed is only here, the link fails, and its error says so.
        if symbols is not None and (lost := sorted(symbols.kernels - elsewhere)):
            return f"{part.label} is not relocatable, so its kernel '{lost[0]}' is left out of the link. {remedy}."
        return None
    if part.source.kind == "cubin" or symbols is None or (symbols.kernels | symbols.strong) - elsewhere:
        raise InputError(
            f"{part.label} is not relocatable, so the linker would drop its code. "
            f"{remedy}; the result of an earlier link needs incremental=True."
        )
    if symbols.kernels:
        return f"{part.label} is not relocatable, so it is left out. Other inputs define the same kernels."
    return None


def _check_variables(kept: list[tuple[Part, Symbols]]) -> list[str]:
    """Compare each extern declaration with the definition that it will be bound to."""
    kept = [(part, symbols) for part, symbols in kept if symbols.variables]
    definitions: dict[str, tuple[Part, Symbols]] = {}
    for part, symbols in kept:
        for name in symbols.variables.keys() - symbols.undefined:
            if name in symbols.strong or name not in definitions:
                definitions[name] = part, symbols
    warnings = []
    for user, symbols in kept:
        for name in sorted(symbols.variables.keys() & symbols.undefined & definitions.keys()):
            owner, owners_symbols = definitions[name]
            declared = symbols.variables[name]
            defined = owners_symbols.variables[name]
            if declared.space != defined.space:
                raise LinkError(
                    f"'{name}' is declared {_SPACES[declared.space]} in {user.label}, but defined "
                    f"{_SPACES[defined.space]} in {owner.label}, so it would be read from the wrong memory. "
                    "Give both the same qualifier."
                )
            if declared.size and defined.size and declared.size != defined.size:
                warnings.append(
                    f"'{name}' is declared with {declared.size} bytes in {user.label}, but defined with "
                    f"{defined.size} in {owner.label}. Give both the same type."
                )
    return warnings


def _check_overrides(kept: list[tuple[Part, Symbols]], owners: dict[str, Part], arch: Arch) -> list[str]:
    """LTO binds each call to the definition in LTO-IR, before it sees the other inputs."""
    warnings = []
    for part, symbols in kept:
        if part.kind_linked(arch, lto=True) != "ltoir":
            continue
        for name in sorted(symbols.weak & owners.keys()):
            owner = owners[name]
            if owner.kind_linked(arch, lto=True) != "ltoir":
                warnings.append(
                    f"Under LTO, '{name}' from {part.label} is used, and the definition in {owner.label} does not "
                    f"override it. Compile {owner.label} to LTO-IR too, or link without LTO."
                )
    return warnings
