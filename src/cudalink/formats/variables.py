"""The __device__, __constant__ and __managed__ variables of a finished cubin."""

from typing import NamedTuple

from cudalink.formats.cubin import Cubin

_WITHOUT_VALUES = ".nv.global"
_SECTIONS = (_WITHOUT_VALUES, ".nv.global.init", ".nv.constant3")
_MANAGED = 0x4


class Variable(NamedTuple):
    """`size` is in bytes."""

    symbol: str
    size: int
    is_managed: bool
    starts_as_zero: bool


def read_variables(cubin: Cubin) -> dict[str, Variable]:
    sections = cubin.elf.sections_by_name()
    homes = {sections[name]: name for name in _SECTIONS if name in sections}
    variables = {}
    for symbol in cubin.elf.symbols():
        section = cubin.elf.section_at(symbol.section) if symbol.section < cubin.elf.section_count else None
        if section not in homes or not symbol.size:
            continue
        start = section.offset + symbol.value
        is_zero = homes[section] == _WITHOUT_VALUES or not any(cubin.elf.data[start : start + symbol.size])
        variables[symbol.name] = Variable(symbol.name, symbol.size, bool(symbol.other & _MANAGED), is_zero)
    return variables
