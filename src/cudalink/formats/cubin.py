"""A reader for cubins, which are ELF files that hold the machine code for one GPU architecture.

A cubin is *relocatable* if it can still be linked with other code, and *finished* otherwise. `Cubin` reads what every
link asks about: the architecture, the toolkit, the symbols and the prototypes of functions. Two more classes answer
rarer questions. `CallGraph` says which functions call which, and `ConstantBanks` says where the constants are.

The figures about each kernel are read in resources.py and launch_needs.py, which most builds never import.
"""

import functools
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from cudalink.arch import Arch, Release
from cudalink.formats import elf
from cudalink.formats.image import Image, PassedValue, Prototype, Symbols, VariableStorage, reachable
from cudalink.formats.text import release_in

# A cubin of tile code contains this name.
MARK_OF_TILE_CODE = b"___NV_TILE_LAUNCH_META_DATA___"
_CUDA_MACHINE = b"\xbe\0"
# Byte 8 of a cubin says how its header and its notes are laid out.
_CUDA_12_LAYOUT, _CUDA_13_LAYOUT = 7, 8
_RELOCATABLE_BY_TYPE = {1: True, 2: False}
_SUFFIX_A_FLAG = 0x800

# The fields of a symbol.
_LOCAL, _GLOBAL = 0, 1
_FUNCTION = 2
_COMMON = 0xFFF2
_KERNEL_FLAG, _SPACE_MASK = 0x10, 0xE0
_SPACES = {0x20: "global", 0x40: "shared", 0x80: "const"}
_NAME_AND_SECTION = struct.Struct("<I2xH16x")
# The assembler adds symbols with these prefixes for its own use.
_ASSEMBLER_PREFIXES = ("__nv_reservedSMEM", ".nv.")

# The fields of a section.
_EXECUTABLE_FLAG = 0x4
_SYMBOL_IN_INFO = 0xFFFFFF
# Global, local and shared memory take no space in the file, and neither does reserved shared memory.
_TYPES_WITHOUT_BYTES = (elf.NOBITS, 0x70000007, 0x70000009, 0x7000000A, 0x70000015)
_TYPE_FLAGS_OFFSET_SIZE_INFO = struct.Struct("<4xIQ8xQQ4xI16x")

# A relocation is a row of 32-bit words. The first word is the offset that it patches, in any section below 4 GiB.
_WORDS_PER_RELOCATION = {elf.REL: 4, elf.RELA: 6}
_OFFSET_WORD, _SYMBOL_WORD = 0, 3

# An entry of .nv.prototype is the number of a symbol, and the offset of a string such as "#vib12" among their names.
_PROTOTYPE_ENTRY = struct.Struct("<II")
_SCALARS = {
    "i": PassedValue("scalar", 4),
    "l": PassedValue("scalar", 8),
    "f": PassedValue("float", 4),
    "d": PassedValue("float", 8),
}
_VALUE = r"[ilfd]|b[1-9]\d{0,8}"

# The section .nv.callgraph has pairs of numbers. A pair of 0 and one of these negative numbers starts each of its
# lists. In the first list, both numbers stand for symbols. In the next two, the second number stands for a prototype.
_PAIR = struct.Struct("<ii")
_DIRECT_CALLS, _ADDRESSES_TAKEN, _INDIRECT_CALLS = -1, -2, -3

_VARIABLES_SECTION = ".nv.constant3"
_LITERALS_PREFIX = ".nv.constant2."
# This note has the names and the command lines of the tools that built a cubin. The assembler is called "ptxas".
_TOOLS_SECTION = ".note.nv.tkinfo"
_LINKER_NAMES = (b"nvJIT API", b"nvlink")


class Relocations(NamedTuple):
    """A table of relocations, which are the places where a linker or the driver fills in the address of a symbol.

    Attributes:
        offsets: For each relocation, the offset in the section that it patches.
        symbols: For each relocation, the number of its symbol.
    """

    offsets: Sequence[int]
    symbols: Sequence[int]


class Cubin(Image):
    """A cubin, whose ELF tables have been checked.

    Two layouts are understood: layout 7, of CUDA 12, and layout 8, of CUDA 13 and of sm_100 and up. For any other
    layout, the architecture, the toolkit and the symbols are None.

    Attributes:
        elf: The file's sections and symbols.
    """

    kind = "cubin"

    def __init__(self, data: bytes) -> None:
        self.elf = elf.Elf(data)
        self._layout = data[8]
        self._symbols: Symbols | None = None
        self.arch = self._read_arch()

    def _read_arch(self) -> Arch | None:
        flags = self.elf.header.flags
        if self._layout == _CUDA_12_LAYOUT:
            return Arch(flags & 0xFF, "a" if flags & _SUFFIX_A_FLAG else "")
        if self._layout != _CUDA_13_LAYOUT:
            return None
        number = flags >> 8 & 0xFF
        # The suffix is recorded in the command lines of the tools that built it.
        tools = self.elf.section(_TOOLS_SECTION)
        if b"-arch sm_%da" % number in tools:
            return Arch(number, "a")
        if b"-arch sm_%df" % number in tools:
            return Arch(number, "f")
        return Arch(number)

    @property
    def relocatable(self) -> bool | None:
        if self.arch is None:
            return None
        return _RELOCATABLE_BY_TYPE.get(self.elf.header.type)

    @property
    def toolkit(self) -> Release | None:
        if self.arch is None:
            return None
        number = self.elf.header.version
        if self._layout == _CUDA_13_LAYOUT:
            number = int.from_bytes(self.elf.section(".note.nv.cuinfo")[28:32], "little")
        # CUDA 12.9 is stored as 129.
        if 100 <= number < 1000:
            return divmod(number, 10)
        return release_in(self.elf.section(_TOOLS_SECTION))

    @property
    def symbols(self) -> Symbols | None:
        # This runs for every input of a link, and on Python 3.11 `cached_property` would take a lock each time.
        if self._symbols is None and self.arch is not None:
            self._symbols = self._classify_symbols()
        return self._symbols

    def _classify_symbols(self) -> Symbols:
        kernels: set[str] = set()
        duplicate_kernels, strong, weak, undefined = set(), set(), set(), set()
        variables = {}
        for symbol in self.elf.symbols:
            name = symbol.name
            if is_kernel(symbol):
                if name in kernels:
                    duplicate_kernels.add(name)
                kernels.add(name)
            if not _takes_part_in_links(symbol):
                continue
            if symbol.section == elf.UNDEFINED:
                undefined.add(name)
            elif symbol.binding == _GLOBAL and symbol.section != _COMMON:
                strong.add(name)
            else:
                weak.add(name)
            space = _SPACES.get(symbol.other & _SPACE_MASK)
            if space and symbol.type != _FUNCTION:
                variables[name] = VariableStorage(space, symbol.size)
        return Symbols(
            frozenset(kernels),
            frozenset(strong),
            frozenset(weak),
            frozenset(undefined),
            variables,
            frozenset(duplicate_kernels),
        )

    def undefined_names(self) -> set[str]:
        """Return the names in `symbols.undefined`, without the work of reading all the other symbols."""
        if self.arch is None:
            return set()
        return {symbol.name for symbol in self.elf.read_symbols(only_undefined=True) if _takes_part_in_links(symbol)}

    @functools.cached_property
    def function_symbols(self) -> list[elf.Symbol]:
        """The kernels and functions. A cubin with CUB has hundreds of variables, whose names this does not read."""
        return self.elf.read_symbols(_FUNCTION)

    @functools.cached_property
    def kernel_symbols(self) -> list[elf.Symbol]:
        return list(filter(is_kernel, self.function_symbols))

    def code_of(self, function: elf.Symbol) -> bytes:
        """Return the instructions in a function's section, into which the assembler may have copied its callees."""
        if not elf.UNDEFINED < function.section < self.elf.section_count:
            return b""
        return self.elf.content(self.elf.section_at(function.section))

    def relocations(self, prefix: str = "") -> Iterator[tuple[str, Relocations]]:
        """Yield the name of each patched section that starts with `prefix`, with the relocations for that section."""
        for name, section in self.elf.sections_by_name().items():
            if section.type not in _WORDS_PER_RELOCATION:
                continue
            patched = name.removeprefix(".rela").removeprefix(".rel")
            if patched.startswith(prefix) and (table := _read_relocations(section.type, self.elf.content(section))):
                yield patched, table

    def symbols_named_by_code(self) -> dict[str, set[int]]:
        """Return each function's name with the numbers of the symbols that the relocations in its code refer to."""
        named: dict[str, set[int]] = {}
        for section, table in self.relocations(".text."):
            named.setdefault(section.removeprefix(".text."), set()).update(table.symbols)
        return named

    def functions_naming_dynamic_shared_memory(self) -> set[str]:
        """Return the kernels and functions of a relocatable cubin whose own code refers to dynamic shared memory."""
        arrays = set()
        for symbol in self.elf.symbols:
            if symbol.section != elf.UNDEFINED or symbol.size or symbol.name.startswith(_ASSEMBLER_PREFIXES):
                continue
            if _SPACES.get(symbol.other & _SPACE_MASK) == "shared":
                arrays.add(symbol.number)
        # Most cubins have no such array, and reading the relocations is slow.
        if not arrays:
            return set()
        return {function for function, numbers in self.symbols_named_by_code().items() if numbers & arrays}

    @functools.cached_property
    def _prototype_codes(self) -> dict[str, str]:
        """The code of each function's prototype, such as "#vib12", by the function's name."""
        entries = self.elf.section(".nv.prototype")
        if not entries or len(entries) % _PROTOTYPE_ENTRY.size:
            return {}
        offsets = dict(_PROTOTYPE_ENTRY.iter_unpack(entries))
        strings = self.elf.symbol_names()
        # Local symbols come first, so a public function takes the place of a private function of the same name.
        return {symbol.name: strings[offsets[symbol.number]] for symbol in self.elf.symbols if symbol.number in offsets}

    def prototype(self, name: str) -> Prototype | None:
        return _read_prototype(self._prototype_codes.get(name, ""))

    def machine_code(self) -> bytes:
        return bytes(self.elf.data)

    def has_constants(self) -> bool:
        """Detect __constant__ variables or the assembler's literals. Bank 0, with the parameters, does not count."""
        return self.elf.has_section_starting(".nv.constant2") or self.elf.has_section_starting(".nv.constant3")

    def is_irregular(self) -> bool:
        table = self.elf.symbol_table
        if table is None or table.entry_size != elf.SYMBOL.size or table.size % elf.SYMBOL.size:
            return True
        if table.link >= self.elf.section_count:
            return True
        return self._has_irregular_symbol(table) or self._has_irregular_section(table.size // elf.SYMBOL.size)

    def _has_irregular_symbol(self, table: elf.Section) -> bool:
        """Detect a symbol whose name or section does not exist."""
        names_size = self.elf.section_at(table.link).size
        section_count = self.elf.section_count
        for name_at, section in _NAME_AND_SECTION.iter_unpack(self.elf.content(table)):
            if name_at >= names_size or section_count <= section < elf.FIRST_RESERVED_INDEX:
                return True
        return False

    def _has_irregular_section(self, symbol_count: int) -> bool:
        """Detect a section that ends outside the file, or that refers to a section or a symbol that does not exist."""
        file_size = len(self.elf.data)
        # The field `info` holds the index of a section or of a symbol, depending on the type.
        highest_index = max(self.elf.section_count - 1, symbol_count)
        for kind, flags, offset, size, info in _TYPE_FLAGS_OFFSET_SIZE_INFO.iter_unpack(self.elf.section_table):
            if offset + size > file_size and kind not in _TYPES_WITHOUT_BYTES:
                return True
            if flags & _EXECUTABLE_FLAG:
                if info & _SYMBOL_IN_INFO >= symbol_count:
                    return True
            elif info > highest_index:
                return True
            if kind in _WORDS_PER_RELOCATION:
                table = _read_relocations(kind, self.elf.data[offset : offset + size])
                if table is None or max(table.symbols, default=0) >= symbol_count:
                    return True
        return False


def is_for_gpu(data: bytes) -> bool:
    """Return whether an ELF file is a cubin. The machine number in a cubin's header is 190."""
    return data[18:20] == _CUDA_MACHINE


def is_kernel(symbol: elf.Symbol) -> bool:
    """Return whether a symbol is the definition of a kernel."""
    return symbol.type == _FUNCTION and bool(symbol.other & _KERNEL_FLAG) and symbol.section != elf.UNDEFINED


def is_from_an_incremental_link(cubin: Cubin) -> bool:
    """Detect a relocatable cubin that a linker wrote, and not the assembler."""
    if not cubin.relocatable:
        return False
    tools = cubin.elf.section(_TOOLS_SECTION)
    return any(linker in tools for linker in _LINKER_NAMES)


class CallGraph:
    """The calls between the functions of a cubin. Each function is given by the number of its symbol.

    Optimised code that was never relocatable has no calls here, because the assembler copies each function into the
    sections of the kernels that may call it.

    Attributes:
        behind_pointers: The functions whose address is taken, each with the numbers of its prototypes.
    """

    def __init__(self, cubin: Cubin) -> None:
        lists: dict[int, dict[int, list[int]]] = {}
        current: dict[int, list[int]] = {}
        section = cubin.elf.section(".nv.callgraph")
        for first, second in _PAIR.iter_unpack(section[: len(section) - len(section) % _PAIR.size]):
            if first == 0 and second < 0:
                current = lists.setdefault(second, {})
            else:
                current.setdefault(first, []).append(second)
        self._callees = lists.get(_DIRECT_CALLS, {})
        self._prototypes_called = lists.get(_INDIRECT_CALLS, {})
        self.behind_pointers = lists.get(_ADDRESSES_TAKEN, {})

    def reached_from(self, functions: Iterable[int]) -> set[int]:
        """Return these functions and all that they may call. A pointer may lead to any function of its prototype."""
        return reachable(functions, self._called_by)

    def _called_by(self, function: int) -> Iterator[int]:
        """Yield the functions that this function calls, directly or through a pointer."""
        yield from self._callees.get(function, ())
        for prototype in self._prototypes_called.get(function, ()):
            yield from (target for target, prototypes in self.behind_pointers.items() if prototype in prototypes)


def functions_of_kernels(cubin: Cubin) -> dict[str, set[str]]:
    """Return the names of the functions that each kernel may run.

    These are the kernel itself, every function whose address is taken, and all that those functions may call.
    """
    graph = CallGraph(cubin)
    names = {symbol.number: symbol.name for symbol in cubin.elf.symbols}
    functions = {}
    for kernel in cubin.kernel_symbols:
        reached = graph.reached_from([kernel.number, *graph.behind_pointers])
        functions[kernel.name] = {names[number] for number in reached & names.keys()}
    return functions


class ConstantBanks:
    """The constants of one cubin, and whether a link can still move them.

    Constant memory is divided into banks. Bank 3 has the __constant__ variables, and bank 2 has the *literals*, which
    are the numbers and switch tables that the assembler stores for a function. Constants are *pinned* if no relocation
    in the machine code refers to their section. The code may then have their offsets built in.
    """

    def __init__(self, cubin: Cubin) -> None:
        self.cubin = cubin
        self._sections = cubin.elf.sections_by_name()
        self._symbols = {symbol.number: symbol for symbol in cubin.elf.symbols}

    def _section_of(self, symbol: elf.Symbol) -> elf.Section | None:
        if not 0 < symbol.section < self.cubin.elf.section_count:
            return None
        return self.cubin.elf.section_at(symbol.section)

    @functools.cached_property
    def _movable_sections(self) -> set[elf.Section | None]:
        """The sections that some relocation in the machine code refers to."""
        numbers = set().union(*self.cubin.symbols_named_by_code().values())
        return {self._section_of(self._symbols[number]) for number in numbers & self._symbols.keys()}

    def variables(self) -> set[tuple[str, int]]:
        """Return the name of each __constant__ variable, with its offset in the bank."""
        bank = self._sections.get(_VARIABLES_SECTION)
        in_bank = (symbol for symbol in self._symbols.values() if bank and self._section_of(symbol) == bank)
        return {(symbol.name, symbol.value) for symbol in in_bank}

    def pinned_variables(self) -> set[tuple[str, int]]:
        """Return the `variables` if the cubin has code that may have their offsets built in, or else nothing."""
        has_code = any(name.startswith(".text.") for name in self._sections)
        if not has_code or self._sections.get(_VARIABLES_SECTION) in self._movable_sections:
            return set()
        return self.variables()

    def pinned_literals(self) -> set[str]:
        """Return the functions whose literals are pinned."""
        return {
            name.removeprefix(_LITERALS_PREFIX)
            for name, section in self._sections.items()
            if name.startswith(_LITERALS_PREFIX) and section not in self._movable_sections
        }

    def literals_of(self, function: str) -> bytes:
        """Return the bytes of a function's literals. They are empty if the function has none."""
        section = self._sections.get(_LITERALS_PREFIX + function)
        return self.cubin.elf.content(section) if section else b""


def _takes_part_in_links(symbol: elf.Symbol) -> bool:
    """Return whether a symbol is a definition that other inputs can see, or a name that they may have to define."""
    if symbol.binding == _LOCAL or symbol.name.startswith(_ASSEMBLER_PREFIXES):
        return False
    # Dynamic shared memory is declared extern, and no input is expected to define it.
    return symbol.section != elf.UNDEFINED or _SPACES.get(symbol.other & _SPACE_MASK) != "shared"


def _read_relocations(section_type: int, data: bytes) -> Relocations | None:
    """Return the columns of a table of relocations, or None if the table ends within a row."""
    row = _WORDS_PER_RELOCATION[section_type]
    if len(data) % (4 * row):
        return None
    words = memoryview(data).cast("I")
    return Relocations(words[_OFFSET_WORD::row], words[_SYMBOL_WORD::row])


def _read_prototype(code: str) -> Prototype | None:
    """Parse the code of a prototype, such as "#vib12", or return None if the code is not understood.

    The result comes first, and "v" stands for void. A struct is "b" and its size, and `_SCALARS` has the other letters.
    """
    match = re.fullmatch(f"#(v|{_VALUE})((?:{_VALUE})*+)", code)
    if match is None:
        return None
    return Prototype(results=_read_values(match[1]), parameters=_read_values(match[2]))


def _read_values(code: str) -> tuple[PassedValue, ...]:
    return tuple(_SCALARS.get(word) or PassedValue("struct", int(word[1:])) for word in re.findall(_VALUE, code))
