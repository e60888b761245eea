"""Where a cubin keeps its constants, and whether a link can still move them."""

import functools
from typing import NamedTuple

from cudalink.formats import elf
from cudalink.formats.cubin import Cubin

_VARIABLES = ".nv.constant3"
_LITERALS = ".nv.constant2."
# The tools that built a cubin are named in a note. The assembler is "ptxas", and these are the linkers.
_LINKERS = (b"nvJIT API", b"nvlink")


class Placed(NamedTuple):
    """A variable, and its offset in its bank."""

    name: str
    offset: int


def is_from_an_incremental_link(cubin: Cubin) -> bool:
    """Detect a relocatable cubin that a linker wrote, and not the assembler."""
    if not cubin.relocatable:
        return False
    tools = cubin.elf.section(".note.nv.tkinfo")
    return any(linker in tools for linker in _LINKERS)


class ConstantBanks:
    """The constants of one cubin. They are *pinned* if no relocation in its code refers to their section."""

    def __init__(self, cubin: Cubin) -> None:
        self.cubin = cubin
        self._sections = cubin.elf.sections_by_name()
        self._symbols = {symbol.number: symbol for symbol in cubin.elf.symbols()}

    def _section_of(self, symbol: elf.Symbol) -> elf.Section | None:
        if not 0 < symbol.section < self.cubin.elf.section_count:
            return None
        return self.cubin.elf.section_at(symbol.section)

    @functools.cached_property
    def _movable_sections(self) -> set[elf.Section | None]:
        """The sections that some relocation in the machine code refers to."""
        numbers = set().union(*self.cubin.symbols_named_by_code().values())
        return {self._section_of(self._symbols[number]) for number in numbers & self._symbols.keys()}

    def variables(self) -> set[Placed]:
        """Return the __constant__ variables."""
        bank = self._sections.get(_VARIABLES)
        in_bank = (symbol for symbol in self._symbols.values() if bank and self._section_of(symbol) == bank)
        return {Placed(symbol.name, symbol.value) for symbol in in_bank}

    def pinned_variables(self) -> set[Placed]:
        """Return the __constant__ variables, if the cubin has code that may have their offsets built in."""
        has_code = any(name.startswith(".text.") for name in self._sections)
        if not has_code or self._sections.get(_VARIABLES) in self._movable_sections:
            return set()
        return self.variables()

    def pinned_literals(self) -> set[str]:
        """Return the functions whose literals are pinned."""
        return {
            name.removeprefix(_LITERALS)
            for name, section in self._sections.items()
            if name.startswith(_LITERALS) and section not in self._movable_sections
        }

    def literals_of(self, function: str) -> bytes:
        section = self._sections.get(_LITERALS + function)
        return self.cubin.elf.content(section) if section else b""
