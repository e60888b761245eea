"""The inputs of a link, and the faults in them that a linker would not report."""

from __future__ import annotations

from collections import Counter

from cudalink import formats, object_code
from cudalink.arch import Arch
from cudalink.backends.job import Source
from cudalink.errors import InputError, LinkError
from cudalink.formats.image import Symbols, Unit
from cudalink.records import Frozen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence


class Input(Frozen):
    """`label` is how messages name it, quotes included. `kernels` is what its compiler knew."""

    label: str
    source: Source
    units: tuple[Unit, ...]
    kernels: tuple[str, ...] | None

    def label_of(self, unit: Unit) -> str:
        return f"{self.label} (member {unit.member})" if unit.member else self.label


def read_inputs(codes: Sequence[object_code.ObjectCode]) -> tuple[Input, ...]:
    """Read and check each input, keeping the first of those that are the same byte for byte."""
    names = [object_code.label_of(code) for code in codes]
    counts = Counter(names)
    inputs: dict[bytes, Input] = {}
    for position, (code, name) in enumerate(zip(codes, names, strict=True), 1):
        place = f"input {position}"
        label = f"{place} (unnamed)" if not name else f"'{name}'" if counts[name] == 1 else f"'{name}' ({place})"
        with formats.blaming(label):
            data, units = formats.read(object_code.content(code), code.code_type)
        inputs.setdefault(data, Input(label, Source(name, code.code_type, data), tuple(units), code._kernels))
    return tuple(inputs.values())


def labels_of(inputs: Sequence[Input]) -> str:
    return ", ".join(item.label for item in inputs)


def each_unit(inputs: Sequence[Input]) -> Iterator[tuple[Input, Unit]]:
    return ((item, unit) for item in inputs for unit in item.units)


def each_symbol_table(inputs: Sequence[Input], arch: Arch) -> Iterator[tuple[Input, Unit, Symbols | None]]:
    for item, unit in each_unit(inputs):
        with formats.blaming(item.label_of(unit)):
            symbols = unit.symbols(arch)
        yield item, unit, symbols


def has_ltoir(unit: Unit, arch: Arch) -> bool | None:
    """None when the unit holds something unknown. In a fatbin, LTO-IR for another architecture does not count."""
    alone = len(unit.images) == 1
    if any(image.kind == "ltoir" and (alone or image.serves(arch)) for image in unit.images):
        return True
    return None if any(image.kind is None for image in unit.images) else False


def arch_of(inputs: Sequence[Input]) -> Arch | None:
    """The newest architecture among the units that were built for just one."""
    choices = ({image.arch for image in unit.images if image.arch} for _, unit in each_unit(inputs))
    return max((archs.pop() for archs in choices if len(archs) == 1), key=lambda a: (a.number, a.suffix), default=None)


def is_finished_cubin(inputs: Sequence[Input]) -> bool:
    """Whether the only input is a cubin that has been linked already."""
    return len(inputs) == 1 and inputs[0].source.kind == "cubin" and inputs[0].units[0].images[0].relocatable is False


def wrong_arch(item: Input, unit: Unit, arch: Arch) -> str | None:
    if unit.pick(arch, lto=True) or not all(image.arch for image in unit.images):
        return None
    built_for = ", ".join(dict.fromkeys(str(image.arch) for image in unit.images))
    return (
        f"{item.label_of(unit)} was built for {built_for}, which cannot be linked for {arch}. "
        f"Compile it with arch='{arch}', or link for the architecture that it has."
    )


def check_inputs(inputs: Sequence[Input], arch: Arch, *, lto: bool) -> None:
    if not any(item.units for item in inputs):
        labels = labels_of(inputs)
        raise InputError(f"There is no device code in {labels}. Compile CUDA sources with nvcc -dc.")
    owners: dict[str, tuple[Input, Unit]] = {}
    for item, unit, symbols in each_symbol_table(inputs, arch):
        image = unit.pick(arch, lto=lto)
        with formats.blaming(item.label_of(unit)):
            dropped = unit.whole_program or (image is not None and image.relocatable is False)
        # A host file compiled by nvcc has a fatbin even when there is nothing in it to lose.
        if dropped and (item.source.kind == "cubin" or symbols is None or symbols.kernels or symbols.strong):
            raise InputError(
                f"{item.label_of(unit)} is not relocatable, so the linker would drop its code. Compile it with "
                "relocatable_device_code=True (nvcc: -dc); the result of an earlier link needs incremental=True."
            )
        for name in symbols.strong if symbols and not dropped else ():
            first, first_unit = owners.setdefault(name, (item, unit))
            if first_unit is not unit:
                raise LinkError(
                    f"'{name}' is defined twice: in {first.label_of(first_unit)} and in {item.label_of(unit)}. "
                    "Remove one definition, or declare it static or inline."
                )
