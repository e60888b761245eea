"""The __device__, __constant__ and __managed__ variables of a finished cubin."""

from typing import NamedTuple

from cudalink.formats.cubin import Cubin

_SECTIONS = (".nv.global", ".nv.global.init", ".nv.constant3")
# This bit of a symbol's st_other marks a __managed__ variable.
_MANAGED = 4


class Variable(NamedTuple):
    """`size` is in bytes."""

    symbol: str
    size: int
    is_managed: bool = False


def read_variables(cubin: Cubin) -> dict[str, Variable]:
    """String literals, whose names start with $, are left out."""
    sections = cubin.elf.sections_by_name()
    homes = [sections[name] for name in _SECTIONS if name in sections]
    numbers = {number for number in range(cubin.elf.section_count) if cubin.elf.section_at(number) in homes}
    return {
        symbol.name: Variable(symbol.name, symbol.size, bool(symbol.other & _MANAGED))
        for symbol in cubin.elf.symbols()
        if symbol.section in numbers and not symbol.name.startswith("$")
    }
