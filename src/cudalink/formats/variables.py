"""The __device__, __constant__ and __managed__ variables of compiled code, and the kernels that use them.

`Kernel.read` and `Kernel.write` need each variable's size and memory space, which `read_variables` finds in a finished
cubin. Two more functions say which variables matter to one kernel. `symbols_reached` reads the cubin, and finds the
variables that the kernel may refer to. `read_variable_uses` reads PTX, and also finds the variables that the kernel may
change.

The symbol of a static variable can differ between two compiles of one source. `stable_name` gives a name that does not.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from cudalink.formats import elf, launch_needs
from cudalink.formats.cubin import Cubin, functions_of_kernels
from cudalink.formats.image import reachable

if TYPE_CHECKING:
    from cudalink.formats.ptx import PtxReferences

# The sections that hold variables.
_ZEROED, _INITIALISED, _CONSTANT = ".nv.global", ".nv.global.init", ".nv.constant3"
# This bit of a symbol's st_other marks a __managed__ variable.
_MANAGED = 4

# Code that was compiled as a whole program reads the address of each variable from a table in constant bank 4.
_ADDRESS_TABLE, _ADDRESS_BANK = ".nv.constant4", 4

# The compiler names an anonymous namespace, or the scope of a static, after the file and sometimes after its process.
_PRIVATE_SCOPE = re.compile(r"(?<=\d\d)(?:_GLOBAL__N__|_INTERNAL_)[0-9a-f]{8}_(\d+)_")


class CubinVariable(NamedTuple):
    """A variable of a finished cubin.

    Attributes:
        symbol: The variable's name, which may be mangled.
        size: Its size in bytes.
        is_managed: Whether it is __managed__.
        is_constant: Whether it is in __constant__ memory.
        starts_as_zeros: Whether it is in the part of global memory that has no initial data and starts as zeros.
    """

    symbol: str
    size: int
    is_managed: bool = False
    is_constant: bool = False
    starts_as_zeros: bool = False


def read_variables(cubin: Cubin) -> dict[str, CubinVariable]:
    """Return the cubin's variables by their symbols. String literals, whose names start with $, are left out."""
    section_names = _variable_sections(cubin)
    variables = {}
    for symbol in cubin.elf.symbols:
        section = section_names.get(symbol.section)
        if section and not symbol.name.startswith("$"):
            variables[symbol.name] = CubinVariable(
                symbol.name,
                symbol.size,
                is_managed=bool(symbol.other & _MANAGED),
                is_constant=section == _CONSTANT,
                starts_as_zeros=section == _ZEROED,
            )
    return variables


def stable_name(symbol: str) -> str:
    """Return the symbol without the parts that can differ between two compiles of one source."""
    scope = _PRIVATE_SCOPE.search(symbol)
    if scope is None:
        return symbol
    # The scope's length stands before the scope, in two or three digits, and may follow a name that ends in a digit.
    # The scope includes the file's name, so a length of two digits that is too small for that name has a third digit.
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
    symbols = {symbol.number: symbol for symbol in cubin.elf.symbols}
    relocations: dict[str, dict[int, str]] = defaultdict(dict)
    for section, table in cubin.relocations():
        rows = zip(table.offsets, table.symbols, strict=True)
        relocations[section].update((offset, symbols[number].name) for offset, number in rows if number in symbols)
    functions = functions_of_kernels(cubin)
    section_names = _variable_sections(cubin)
    initialised = {
        symbol.name: symbol for symbol in symbols.values() if section_names.get(symbol.section) == _INITIALISED
    }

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


def _variable_sections(cubin: Cubin) -> dict[int, str | None]:
    """Return, by the index of each section, the section's name if it holds variables, and otherwise None."""
    sections = cubin.elf.sections_by_name()
    names = {sections[name]: name for name in (_ZEROED, _INITIALISED, _CONSTANT) if name in sections}
    return {number: names.get(cubin.elf.section_at(number)) for number in range(cubin.elf.section_count)}


def _read_from_table(cubin: Cubin, code: elf.Section, table: dict[int, str]) -> Iterator[str]:
    """Yield the symbols whose addresses a function reads from the table of addresses, which is given by offset.

    If the function's instructions cannot be decoded, it may read any address, so all the symbols are yielded.
    """
    if not table or cubin.arch is None or not launch_needs.can_decode(cubin.arch):
        yield from table.values()
        return
    for bank, offset in launch_needs.constants_read(cubin.elf.content(code)):
        if bank == _ADDRESS_BANK and offset in table:
            yield table[offset]


# Reading from PTX which variables a kernel uses, and which of them it may change.
#
# PTX does not mark a variable as const. So the address of each variable is followed through registers and calls, to the
# instructions that store or load through it. An address that is stored in memory at run time is not followed further.

# Line numbers and labels end in no semicolon, and so would run into the next instruction.
_NOT_INSTRUCTIONS = re.compile(r"^\s*\.(?:loc|file)\b[^\n]*|^\s*[\w$]+:(?!:)", re.MULTILINE)
_NAMES = re.compile(r"(?<![\w.$%])[A-Za-z_$%][\w$]*")
_INSTRUCTION = re.compile(r"[\s{}]*(?:@!?[\w%$]+\s+)?([a-z][\w.:]*)\s+(.*)", re.DOTALL)
_CALL = re.compile(r"(?:\(([^()]*)\)\s*,\s*)?([\w$%]+)\s*(?:,\s*\(([^()]*)\))?")
_ADDRESS = re.compile(r"\[\s*([\w$%]+)")
# The result of one of these instructions can point into the same variable as an operand does.
_KEEP_ADDRESS = ("mov", "cvta", "add", "mad", "selp", "and", "or")
# These instructions write through their first address.
_STORES = ("st", "atom", "red", "cp", "multimem", "wmma.store")


class VariableUses(NamedTuple):
    """The variables that one kernel uses, by their stable names.

    Attributes:
        used: The variables that the kernel refers to, directly or through functions and pointers.
        written: The used variables that the kernel may change.
        read_only: The used variables that it reads through the read-only cache, as the compiler reads const variables.
    """

    used: frozenset[str]
    written: frozenset[str]
    read_only: frozenset[str]


def read_variable_uses(text: bytes, kernel: str) -> VariableUses | None:
    """Return the variables that the kernel with this stable name uses, or None if the PTX lacks that kernel."""
    # Every Kernel imports this module, and few have to read PTX.
    from cudalink.formats import ptx

    references = ptx.PtxReferences(text)
    starts = [name for name in references.kernels if stable_name(name) == kernel]
    if not starts:
        return None
    reached = reachable(starts, lambda name: references.names_used_by.get(name, ()))
    addresses = _AddressFlow(references)
    for function in reached - references.variables:
        addresses.read_function(function)
    used = reached & references.variables
    written, read_only = set(), set()
    for name in used:
        holders = addresses.holders_of(name)
        if holders & addresses.stored_through:
            written.add(name)
        if holders & addresses.read_only_through:
            read_only.add(name)
    return VariableUses(*(frozenset(map(stable_name, names)) for names in (used, written, read_only)))


class _AddressFlow:
    """Follows addresses as PTX instructions copy them.

    A *holder* is anything that can hold an address: a variable, a register, a parameter or a result.

    Attributes:
        stored_through: The holders whose address some instruction writes to.
        read_only_through: The holders whose address some instruction loads from, through the read-only cache.
    """

    def __init__(self, references: "PtxReferences") -> None:
        self._references = references
        self._copied_to: dict[str, set[str]] = defaultdict(set)
        self._loaded_into: dict[str, set[str]] = defaultdict(set)
        self.stored_through: set[str] = set()
        self.read_only_through: set[str] = set()

    def read_function(self, function: str) -> None:
        """Note what each instruction of a function does with addresses."""
        variables = self._references.variables & self._references.names_used_by.get(function, set())

        def holder(name: str) -> str:
            # Registers have the same names in every function, so a local name gets its function as a prefix.
            if name in variables or name.startswith(f"{function}_param_"):
                return name
            return f"{function} {name}"

        # Every call declares its arguments and its result anew, under the same names.
        arguments: dict[str, list[str]] = defaultdict(list)
        results: dict[str, str] = {}
        for operation, operands in _instructions(self._references.body_of(function)):
            names = [holder(name) for name in _NAMES.findall(operands)]
            address = _ADDRESS.search(operands)
            kind = operation.partition(".")[0]
            if kind == "call" and (call := _CALL.match(operands)):
                for position, argument in enumerate(_NAMES.findall(call[3] or "")):
                    self._copy(arguments[holder(argument)], [f"{call[2]}_param_{position}"])
                arguments.clear()
                results = {holder(name): f"{call[2]} func_retval0" for name in _NAMES.findall(call[1] or "")}
            elif address is None:
                if kind in _KEEP_ADDRESS:
                    self._copy(names[1:], names[:1])
            elif operation.startswith("st.param"):
                arguments[names[0]] += names[1:]
                self._copy(names[1:], names[:1])
            elif operation.startswith("ld.param"):
                self._copy([results.get(names[-1], names[-1])], names[:-1])
            elif kind == "ld":
                self._loaded_into[holder(address[1])].update(names[:-1])
                if ".nc." in operation:
                    self.read_only_through.add(holder(address[1]))
            elif operation.startswith(_STORES):
                self.stored_through.add(holder(address[1]))

    def _copy(self, sources: list[str], targets: list[str]) -> None:
        for source in sources:
            self._copied_to[source].update(targets)

    def holders_of(self, variable: str, visiting: tuple[str, ...] = ()) -> set[str]:
        """Return the holders that may have an address within the variable.

        The address may also be loaded from a pointer variable whose initialiser names the variable. `visiting` has the
        pointers that are being followed, which ends the recursion where pointers form a cycle.
        """
        starts = [variable]
        for pointer in self._references.variables.difference(visiting):
            if variable in self._references.names_used_by.get(pointer, ()):
                for address in self.holders_of(pointer, (*visiting, pointer)):
                    starts += self._loaded_into[address]
        return reachable(starts, self._copied_to.__getitem__)


def _instructions(body: str) -> Iterator[tuple[str, str]]:
    """Yield the operation and the operands of each instruction."""
    for statement in _NOT_INSTRUCTIONS.sub("", body).split(";"):
        if match := _INSTRUCTION.match(statement):
            yield match[1], match[2]
