"""The __device__, __constant__ and __managed__ variables of a finished cubin, and the kernels that refer to them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from cudalink.formats import elf, instructions
from cudalink.formats.call_graph import functions_of_kernels
from cudalink.formats.cubin import Cubin
from cudalink.formats.reachability import reachable

_ZEROED, _INITIALISED, _CONSTANT = ".nv.global", ".nv.global.init", ".nv.constant3"
# This bit of a symbol's st_other marks a __managed__ variable.
_MANAGED = 4

# Code that was compiled as a whole program reads the address of each variable from a table in constant bank 4.
_ADDRESS_TABLE, _ADDRESS_BANK = ".nv.constant4", 4

# The compiler names an anonymous namespace, or the scope of a static, after the file and sometimes after its process.
_PRIVATE_SCOPE = re.compile(r"(?<=\d\d)(?:_GLOBAL__N__|_INTERNAL_)[0-9a-f]{8}_(\d+)_")


class Variable(NamedTuple):
    """A variable of a cubin. `size` is in bytes, and `is_constant` means that it is in __constant__ memory."""

    symbol: str
    size: int
    is_managed: bool = False
    is_constant: bool = False
    starts_as_zeros: bool = False


def read_variables(cubin: Cubin) -> dict[str, Variable]:
    """Return the cubin's variables by their symbols. String literals, whose names start with $, are left out."""
    homes = _homes(cubin)
    return {
        symbol.name: Variable(
            symbol.name, symbol.size, bool(symbol.other & _MANAGED), home == _CONSTANT, home == _ZEROED
        )
        for symbol in cubin.elf.symbols()
        if (home := homes.get(symbol.section)) and not symbol.name.startswith("$")
    }


def _homes(cubin: Cubin) -> dict[int, str | None]:
    """Return the name of each section that holds variables, by the section's number."""
    sections = cubin.elf.sections_by_name()
    names = {sections[name]: name for name in (_ZEROED, _INITIALISED, _CONSTANT) if name in sections}
    return {number: names.get(cubin.elf.section_at(number)) for number in range(cubin.elf.section_count)}


def stable_name(symbol: str) -> str:
    """Return the symbol without the parts that can differ between two compiles of one source."""
    scope = _PRIVATE_SCOPE.search(symbol)
    if scope is None:
        return symbol
    # The scope's length stands before it, and may follow a name that ends in a digit. It covers the file's name.
    start = scope.start()
    digits = 2
    if int(symbol[start - 2 : start]) < len(scope[0]) + int(scope[1]):
        digits = 3
    end = start + int(symbol[start - digits : start])
    return f"{symbol[: start - digits]}(private){stable_name(symbol[end:])}"


def symbols_reached(cubin: Cubin, start: str) -> set[str]:
    """Return the symbols that a kernel may refer to: in its code, in what it calls, or through a pointer variable.

    The result can have too many symbols. It may lack variables in __constant__ memory, whose offsets are built in.
    """
    sections = cubin.elf.sections_by_name()
    symbols = {symbol.number: symbol for symbol in cubin.elf.symbols()}
    relocations: dict[str, dict[int, str]] = defaultdict(dict)
    for section, table in cubin.relocations():
        rows = zip(table.offsets, table.symbols, strict=True)
        relocations[section].update((offset, symbols[number].name) for offset, number in rows if number in symbols)
    functions = functions_of_kernels(cubin)
    homes = _homes(cubin)
    initialised = {symbol.name: symbol for symbol in symbols.values() if homes.get(symbol.section) == _INITIALISED}

    def referred_to_by(name: str) -> Iterator[str]:
        if code := sections.get(f".text.{name}"):
            yield from functions.get(name, ())
            yield from relocations[f".text.{name}"].values()
            yield from _read_from_table(cubin, code, relocations[_ADDRESS_TABLE])
        elif symbol := initialised.get(name):
            inside = range(symbol.value, symbol.value + symbol.size)
            yield from (target for offset, target in relocations[_INITIALISED].items() if offset in inside)

    starts = [start]
    # A kernel's code does not show which __constant__ pointers it reads, so every such pointer counts.
    if start in functions:
        starts += relocations[_CONSTANT].values()
    return reachable(starts, referred_to_by)


def _read_from_table(cubin: Cubin, code: elf.Section, table: dict[int, str]) -> Iterator[str]:
    """Yield the symbols whose addresses a function reads from the table. Unknown instructions may read any."""
    if not table or cubin.arch is None or not instructions.is_readable(cubin.arch):
        yield from table.values()
        return
    for bank, offset in instructions.constants_read(cubin.elf.content(code)):
        if bank == _ADDRESS_BANK and offset in table:
            yield table[offset]
