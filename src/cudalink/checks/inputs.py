"""The faults in the inputs of a link that a linker would not report."""

from __future__ import annotations

from collections.abc import Sequence

from cudalink import formats
from cudalink.arch import Arch
from cudalink.errors import InputError, LinkError
from cudalink.formats.source import Part, Source, labels_of, parts_of


def check_inputs(sources: Sequence[Source], arch: Arch, *, lto: bool) -> None:
    parts = list(parts_of(sources))
    if not parts:
        raise InputError(f"There is no device code in {labels_of(sources)}. Compile CUDA sources with nvcc -dc.")
    owners: dict[str, Part] = {}
    for part in parts:
        if _is_dropped(part, arch, lto=lto):
            _refuse_unless_empty(part, arch)
            continue
        symbols = part.symbols(arch)
        for name in symbols.strong if symbols else ():
            first = owners.setdefault(name, part)
            if first is not part:
                raise LinkError(
                    f"'{name}' is defined twice: in {first.label} and in {part.label}. "
                    "Remove one definition, or declare it static or inline."
                )


def _is_dropped(part: Part, arch: Arch, *, lto: bool) -> bool:
    """Whether the linker would leave it out, because it is not relocatable."""
    if part.unit.whole_program:
        return True
    image = part.unit.pick(arch, lto=lto)
    with formats.blaming(part.label):
        return image is not None and image.relocatable is False


def _refuse_unless_empty(part: Part, arch: Arch) -> None:
    """A host file compiled by nvcc has a fatbin even when there is nothing in it to lose."""
    symbols = part.symbols(arch)
    if part.source.kind == "cubin" or symbols is None or symbols.kernels or symbols.strong:
        raise InputError(
            f"{part.label} is not relocatable, so the linker would drop its code. Compile it with "
            "relocatable_device_code=True (nvcc: -dc); the result of an earlier link needs incremental=True."
        )
