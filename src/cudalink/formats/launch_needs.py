"""What a cubin says about launching each of its kernels.

A launch with too little dynamic shared memory, or a plain launch of a kernel that syncs its whole grid, goes wrong on
the GPU. `Kernel` checks each launch against the kernel's `EntryPoint`, which `read_entry_points` reads from the cubin.

Most fields of an entry point come straight from the cubin's tables. Two facts are recorded nowhere, and most of this
file is about detecting them: whether a kernel uses dynamic shared memory, and whether it syncs its grid. The last part
of the file decodes the few machine instructions that this takes.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from cudalink import formats
from cudalink.arch import Arch
from cudalink.formats import elf
from cudalink.formats.cubin import MARK_OF_TILE_CODE, CallGraph, Cubin
from cudalink.formats.image import Damaged, Image, images_of
from cudalink.formats.resources import (
    KernelAttribute,
    KernelResources,
    read_attributes,
    read_resources,
    static_shared_memory,
)
from cudalink.formats.source import Source

if TYPE_CHECKING:
    from cudalink.formats.ptx import PtxUsers


class EntryPoint(NamedTuple):
    """A kernel in a finished cubin, with all that a launch has to know about it.

    Attributes:
        symbol: The kernel's name, which may be mangled.
        number: The kernel's index in the table of symbols.
        arch: The cubin's architecture.
        resources: The registers and memory that the kernel uses.
        parameter_sizes: The size of each parameter in bytes.
        barriers: The number of barriers that each block uses.
        required_block: The only shape of block that the kernel accepts, or None.
        required_cluster: The only shape of cluster that the kernel accepts, or None.
        cluster_bound: The most blocks that a cluster may have, or None.
        needs_cluster: Whether the kernel cannot run outside a cluster, with or without a `required_cluster`.
        grid_counts_clusters: Whether the grid of a launch is given in clusters instead of blocks.
        is_tile: Whether the cubin was compiled from tile code.
        uses_dynamic_shared_memory: Whether the kernel is known to use that memory. False where it cannot be known.
        syncs_grid: Whether the kernel may wait at the barrier of its whole grid, which takes a cooperative launch.
    """

    symbol: str
    number: int
    arch: Arch
    resources: KernelResources
    parameter_sizes: tuple[int, ...]
    barriers: int
    required_block: tuple[int, ...] | None
    required_cluster: tuple[int, ...] | None
    cluster_bound: int | None
    needs_cluster: bool
    grid_counts_clusters: bool
    is_tile: bool
    uses_dynamic_shared_memory: bool = False
    syncs_grid: bool = False


def read_entry_points(cubin: Cubin, source: Source) -> dict[str, EntryPoint]:
    """Return the kernels of a finished cubin by their symbols. `source` is the code that the cubin was taken from."""
    assert cubin.arch is not None
    resources = read_resources(cubin)
    sections = cubin.elf.sections_by_name()
    is_tile = MARK_OF_TILE_CODE in cubin.machine_code()
    using_dynamic_shared_memory = _kernels_using_dynamic_shared_memory(cubin, source)
    syncing = _kernels_that_sync_grid(cubin)
    entry_points = {}
    for symbol in cubin.kernel_symbols:
        section = sections.get(f".nv.info.{symbol.name}")
        info = cubin.elf.content(section) if section else b""
        attributes = dict(read_attributes(info))
        entry_points[symbol.name] = EntryPoint(
            symbol=symbol.name,
            number=symbol.number,
            arch=cubin.arch,
            resources=resources[symbol.name],
            parameter_sizes=_parameter_sizes(info),
            barriers=_barrier_count(attributes, cubin.elf.section_at(symbol.section)),
            required_block=attributes.get(KernelAttribute.REQUIRED_THREADS),
            required_cluster=attributes.get(KernelAttribute.REQUIRED_CLUSTER),
            cluster_bound=min(attributes.get(KernelAttribute.MAX_CLUSTER_BLOCKS, ()), default=None),
            needs_cluster=KernelAttribute.EXPLICIT_CLUSTER in attributes,
            grid_counts_clusters=KernelAttribute.GRID_COUNTS_CLUSTERS in attributes,
            is_tile=is_tile,
            uses_dynamic_shared_memory=symbol.name in using_dynamic_shared_memory,
            syncs_grid=symbol.name in syncing,
        )
    return entry_points


def _parameter_sizes(info: bytes) -> tuple[int, ...]:
    """Return the sizes of a kernel's parameters, in order, from the kernel's .nv.info section.

    The second word of a record has the parameter's position and its offset. The third word has its size, among flags.
    """
    sizes = {}
    for attribute, words in read_attributes(info):
        if attribute in (KernelAttribute.PARAMETER, KernelAttribute.LARGE_PARAMETER) and len(words) == 3:
            position = words[1] & 0xFFFF
            sizes[position] = words[2] >> 18 if attribute == KernelAttribute.PARAMETER else words[2] & 0xFFFF
    return tuple(sizes[position] for position in sorted(sizes))


def _barrier_count(attributes: dict[int, tuple[int, ...]], code: elf.Section) -> int:
    """Return the number of barriers that a kernel uses. Older cubins have it among the flags of the code's section."""
    if count := attributes.get(KernelAttribute.BARRIER_COUNT):
        return count[0]
    return code.flags >> 20 & 0x1F


# Dynamic shared memory, which C++ declares as an ``extern __shared__`` array.
#
# PTX and relocatable cubins name the array. In a finished cubin its address is a plain number, and a kernel that uses
# the array can have the same bytes as a kernel that does not. So a build finds these kernels in its PTX or in its
# inputs, and stores their names with its result.
#
# For a finished cubin that comes with no such names, `classify_kernels` reads the machine code. The code shows that
# most kernels do not use the array, and that a few kernels do. The remaining kernels are *undecided*.

# The tools align a kernel's section of shared memory to this, or to more, if dynamic shared memory may follow it.
_DYNAMIC_SHARED_ALIGNMENT = 16
_DECLARATION_IN_PTX = rb"\.extern\s++\.shared\b"


def dynamic_shared_kernels(text: bytes) -> tuple[str, ...] | None:
    """Return the kernels of a PTX text that use dynamic shared memory, or None if the PTX declares no such memory."""
    users = _users_in_ptx(text)
    return None if users is None else tuple(sorted(users.kernels))


def dynamic_shared_functions(image: Image) -> set[str]:
    """Return the kernels and functions of a link's input that use dynamic shared memory.

    The result is empty for LTO-IR, which cannot be read.
    """
    image = image.unpacked()
    if isinstance(image, Cubin):
        return image.functions_naming_dynamic_shared_memory()
    users = _users_in_ptx(image.text() or b"")
    return set() if users is None else users.kernels | users.others


def has_undecided_kernels(code: bytes) -> bool:
    """Detect a finished cubin that does not show, for some kernel, whether it uses dynamic shared memory."""
    # The checks of a result report any damage.
    with contextlib.suppress(Damaged):
        cubin = formats.read_image(code, "cubin")
        return isinstance(cubin, Cubin) and bool(classify_kernels(cubin)[1])
    return False


def classify_kernels(cubin: Cubin) -> tuple[set[str], set[str]]:
    """Return the kernels that a finished cubin proves to use dynamic shared memory, and the undecided kernels.

    A kernel that uses the memory has an aligned section of shared memory, but so do many other kernels in its cubin.
    The proof is a store to shared memory by a kernel that has no static shared memory, and that does not use the shared
    memory that the driver reserves.
    """
    proven: set[str] = set()
    undecided: set[str] = set()
    if cubin.arch is None or cubin.relocatable or not cubin.elf.has_section_starting(".nv.shared."):
        return proven, undecided
    can_read_code = can_decode(cubin.arch)
    sections = cubin.elf.sections_by_name()
    for kernel in cubin.kernel_symbols:
        shared = sections.get(f".nv.shared.{kernel.name}")
        if shared is None or shared.alignment < _DYNAMIC_SHARED_ALIGNMENT:
            continue
        info = sections.get(f".nv.info.{kernel.name}")
        attributes = dict(read_attributes(cubin.elf.content(info))) if info else {}
        has_other_memory = (
            static_shared_memory(cubin, shared.size) or KernelAttribute.USES_RESERVED_MEMORY in attributes
        )
        if can_read_code and not has_other_memory and stores_to_shared(cubin.code_of(kernel)):
            proven.add(kernel.name)
        else:
            undecided.add(kernel.name)
    return proven, undecided


def _kernels_using_dynamic_shared_memory(cubin: Cubin, source: Source) -> Collection[str]:
    """Return the kernels of a finished cubin that are known to use dynamic shared memory.

    `source` is the code that holds the cubin. If the cubin's build stored no names, the machine code is read, and then
    the PTX of that build if it is available.
    """
    for users in source.facts.dynamic_shared:
        if cubin.arch is not None and users.arch_number == cubin.arch.number:
            return users.kernels
    proven, undecided = classify_kernels(cubin)
    if undecided:
        # The PTX is not what runs, so a fault in it is no reason to refuse the cubin.
        with contextlib.suppress(Damaged):
            return proven.union(dynamic_shared_kernels(_ptx_of(cubin, source)) or ())
    return proven


def _users_in_ptx(text: bytes) -> PtxUsers | None:
    """Return all that uses dynamic shared memory in a PTX text, or None if the PTX declares no such memory."""
    if not re.search(_DECLARATION_IN_PTX, text):
        return None
    # Most builds, and most cache hits, need no reader of PTX.
    from cudalink.formats import ptx

    return ptx.users_of_dynamic_shared_memory(text)


def _ptx_of(cubin: Cubin, source: Source) -> bytes:
    """Return the PTX of a cubin, or b"".

    A fatbin may have the PTX beside the cubin, and a cubin with line numbers has a copy of it.
    """
    for image in images_of(source.units):
        if image.kind == "ptx" and image.arch == cubin.arch:
            return image.text() or b""
    return cubin.elf.section(".nv_debug_ptx_txt").replace(b"\0", b"\n")


# Syncing the whole grid, as `cooperative_groups::this_grid().sync()` does.
#
# The machine code shows this, so the answer is the same wherever the cubin came from. Reading the address of the grid's
# barrier does not prove a sync: `is_valid()` reads the address too, and so does every `this_grid()` in a debug build.
# A kernel must also do what a block does when it arrives at the barrier. That is an atomic addition with release order,
# which flips the barrier's highest bit.

# The first block adds 0x80000000 - (blocks - 1). The optimiser may fold the 1 into the constant, and negate it.
_FLIPS_THE_HIGHEST_BIT = frozenset((0x80000000, 0x80000001, 0x7FFFFFFF))


def _kernels_that_sync_grid(cubin: Cubin) -> set[str]:
    """Return the symbols of the kernels that may sync their grid, in their own code or in a function that they call."""
    arch = cubin.arch
    if arch is None or not can_decode(arch):
        return set()
    # A symbol that does not start its section is a copy of a function inside a kernel, whose code includes it.
    code_of = {symbol.number: cubin.code_of(symbol) for symbol in cubin.function_symbols if not symbol.value}
    arriving = {number for number, code in code_of.items() if _arrives_at_barrier(code)}
    if not arriving:
        return set()
    graph = CallGraph(cubin)
    kernels = set()
    for kernel in cubin.kernel_symbols:
        reached = graph.reached_from([kernel.number]) & code_of.keys()
        if reached & arriving and any(reads_grid_workspace(code_of[number], arch) for number in reached):
            kernels.add(kernel.name)
    return kernels


def _arrives_at_barrier(code: bytes) -> bool:
    """Detect what a block does when it arrives at the grid's barrier: an atomic addition that flips the highest bit."""
    return has_releasing_atomic(code) and bool(_FLIPS_THE_HIGHEST_BIT & numbers_in(code))


# Decoding machine instructions.
#
# NVIDIA does not publish the encoding. What is used here holds from sm_70 to sm_121, and the tests compare it with
# nvdisasm's listing. An instruction is a little-endian number of 16 bytes, whose lowest 12 bits are its opcode.

_INSTRUCTION_SIZE = 16
_KNOWN_ARCHS = range(70, 130)
# The opcodes have the names that nvdisasm shows.
_MEMBAR = 0x992
_RELEASE_TO_GPU = 0xA
_ATOM = (0x38A, 0x98A, 0x3A8, 0x9A8)
_UCGABAR_ARV = 0x9C7
_STS = (0x388, 0x988)
# Bits 9 to 11 of an opcode give the form of its operands.
_FORMS_WITH_A_NUMBER = (2, 4)
_FORMS_WITH_A_CONSTANT = (3, 5)
_LDCU, _SIXTEEN_BYTES = 0x7AC, 6
# Where constant bank 0 holds the register that PTX calls %envreg2, by the first architecture that has this offset.
_OFFSETS_OF_ENVREG_2 = {70: 0x90, 90: 0x48, 100: 0x258}


def can_decode(arch: Arch) -> bool:
    """Return whether this module knows how the architecture encodes its instructions."""
    return arch.number in _KNOWN_ARCHS


def stores_to_shared(code: bytes) -> bool:
    """Detect STS, the instruction that stores to shared memory. A store through a generic pointer is not detected."""
    return any(_offsets_of(code, opcode) for opcode in _STS)


def has_releasing_atomic(code: bytes) -> bool:
    """Detect an atomic operation with release order, which is compiled to the fence MEMBAR.ALL.GPU and then ATOM.

    __threadfence is compiled to a different fence. A cluster's barrier has this fence too, but UCGABAR_ARV follows it.
    """
    for at in _offsets_of(code, _MEMBAR):
        if _bits(_instruction_at(code, at), 76, 4) != _RELEASE_TO_GPU:
            continue
        following = (_opcode(instruction) for instruction in _instructions(code, at))
        if next((opcode for opcode in following if opcode in (*_ATOM, _UCGABAR_ARV)), None) in _ATOM:
            return True
    return False


def numbers_in(code: bytes) -> set[int]:
    """Return the 32-bit numbers that the instructions have as immediate operands."""
    return {
        _bits(instruction, 32, 32) for instruction in _instructions(code) if _form(instruction) in _FORMS_WITH_A_NUMBER
    }


def reads_grid_workspace(code: bytes, arch: Arch) -> bool:
    """Detect a read of %envreg2, where a cooperative launch puts half of the address of the grid's barrier."""
    offset = _OFFSETS_OF_ENVREG_2[max(first for first in _OFFSETS_OF_ENVREG_2 if first <= arch.number)]
    return (0, offset) in constants_read(code)


def constants_read(code: bytes) -> Iterator[tuple[int, int]]:
    """Yield the bank and the offset of each constant operand. A load of 16 bytes counts as two loads of 8."""
    for instruction in _instructions(code):
        if _form(instruction) not in _FORMS_WITH_A_CONSTANT:
            continue
        bank = _bits(instruction, 54, 5)
        if _opcode(instruction) != _LDCU:
            yield bank, _bits(instruction, 38, 16)
            continue
        offset = _bits(instruction, 37, 17)
        yield bank, offset
        if _bits(instruction, 73, 3) == _SIXTEEN_BYTES:
            yield bank, offset + 8


def _opcode(instruction: int) -> int:
    return _bits(instruction, 0, 12)


def _form(instruction: int) -> int:
    return _bits(instruction, 9, 3)


def _bits(instruction: int, first: int, count: int) -> int:
    """Return `count` bits of an instruction, starting at the bit `first`."""
    return instruction >> first & (1 << count) - 1


def _instruction_at(code: bytes, offset: int) -> int:
    return int.from_bytes(code[offset : offset + _INSTRUCTION_SIZE], "little")


def _instructions(code: bytes, start: int = 0) -> Iterator[int]:
    return (_instruction_at(code, at) for at in range(start, len(code), _INSTRUCTION_SIZE))


def _offsets_of(code: bytes, opcode: int) -> list[int]:
    """Return the offsets of the instructions with this opcode.

    Searching the first byte of each instruction is quicker than decoding all the instructions.
    """
    first_bytes = code[::_INSTRUCTION_SIZE]
    offsets = []
    index = -1
    while (index := first_bytes.find(opcode & 0xFF, index + 1)) >= 0:
        if _opcode(_instruction_at(code, index * _INSTRUCTION_SIZE)) == opcode:
            offsets.append(index * _INSTRUCTION_SIZE)
    return offsets
