"""What a cubin says about launching each of its kernels."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, NamedTuple

from cudalink import formats
from cudalink.arch import Arch
from cudalink.formats import elf
from cudalink.formats.cubin import MARK_OF_TILE_CODE, Attribute, CallGraph, Cubin, records
from cudalink.formats.image import Damaged, Image, images_of
from cudalink.formats.resources import KernelResources, read_resources, static_shared_memory
from cudalink.formats.source import Source

if TYPE_CHECKING:
    from cudalink.formats.ptx import Users


# Detecting a few instructions in machine code.
#
# NVIDIA does not publish the encoding. What is used here holds from sm_70 to sm_121, and the tests compare it with
# nvdisasm's listing. An instruction is a little-endian number of 16 bytes, whose lowest 12 bits are its opcode.

_SIZE = 16
_KNOWN_ARCHS = range(70, 130)
_MEMBAR = 0x992
_RELEASE_TO_GPU = 0xA
_ATOM = (0x38A, 0x98A, 0x3A8, 0x9A8)
_UCGABAR_ARV = 0x9C7
_STS = (0x388, 0x988)
# Bits 9 to 11 of an opcode give the form of its operands.
_FORMS_WITH_A_NUMBER = (2, 4)
_FORMS_WITH_A_CONSTANT = (3, 5)
_LDCU, _SIXTEEN_BYTES = 0x7AC, 6
# Where constant bank 0 holds the register that PTX calls %envreg2, from each architecture on.
_OFFSETS_OF_ENVREG_2 = {70: 0x90, 90: 0x48, 100: 0x258}


def is_readable(arch: Arch) -> bool:
    """Return whether this module knows the instructions of the architecture."""
    return arch.number in _KNOWN_ARCHS


def stores_to_shared(code: bytes) -> bool:
    """Detect STS. A store through a generic pointer is another instruction."""
    return any(_offsets_of(code, opcode) for opcode in _STS)


def has_releasing_atomic(code: bytes) -> bool:
    """Detect an atomic operation after MEMBAR.ALL.GPU.

    __threadfence is another fence. A cluster's barrier has this fence too, before an instruction of its own.
    """
    for at in _offsets_of(code, _MEMBAR):
        if _bits(_instruction_at(code, at), 76, 4) != _RELEASE_TO_GPU:
            continue
        following = (_opcode(instruction) for instruction in _all(code, at))
        if next((opcode for opcode in following if opcode in (*_ATOM, _UCGABAR_ARV)), None) in _ATOM:
            return True
    return False


def numbers_in(code: bytes) -> set[int]:
    """Return the immediate operands of 32 bits."""
    return {_bits(instruction, 32, 32) for instruction in _all(code) if _form(instruction) in _FORMS_WITH_A_NUMBER}


def reads_grid_workspace(code: bytes, arch: Arch) -> bool:
    """Detect a read of %envreg2, where a cooperative launch puts half of the address of the grid's barrier."""
    offset = _OFFSETS_OF_ENVREG_2[max(first for first in _OFFSETS_OF_ENVREG_2 if first <= arch.number)]
    return (0, offset) in constants_read(code)


def constants_read(code: bytes) -> Iterator[tuple[int, int]]:
    """Yield the bank and the offset of each constant operand. A load of 16 bytes counts as two loads of 8."""
    for instruction in _all(code):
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
    return instruction >> first & (1 << count) - 1


def _instruction_at(code: bytes, offset: int) -> int:
    return int.from_bytes(code[offset : offset + _SIZE], "little")


def _all(code: bytes, start: int = 0) -> Iterator[int]:
    return (_instruction_at(code, at) for at in range(start, len(code), _SIZE))


def _offsets_of(code: bytes, opcode: int) -> list[int]:
    """Return where the instructions with this opcode are. Searching their first bytes is quicker than decoding them."""
    first_bytes = code[::_SIZE]
    offsets = []
    index = -1
    while (index := first_bytes.find(opcode & 0xFF, index + 1)) >= 0:
        if _opcode(_instruction_at(code, index * _SIZE)) == opcode:
            offsets.append(index * _SIZE)
    return offsets


# Which kernels of a cubin wait at the barrier of their whole grid, as `cooperative_groups::this_grid().sync()` does.
#
# The machine code shows this, so the answer is the same wherever the cubin came from. Reading the barrier's address
# does
# not prove it: `is_valid()` reads the address too, and so does every `this_grid()` in a debug build. A kernel must also
# do what a block does when it arrives: an atomic addition with release order, which flips the barrier's highest bit.

# The first block adds 0x80000000 - (blocks - 1). The optimiser may fold the 1 into the constant, and negate it.
_FLIPS_THE_HIGHEST_BIT = frozenset((0x80000000, 0x80000001, 0x7FFFFFFF))


def kernels_that_sync(cubin: Cubin) -> set[str]:
    """Return the symbols of the kernels that may sync their grid, themselves or in a function that they call."""
    arch = cubin.arch
    if arch is None or not is_readable(arch):
        return set()
    # A symbol that does not start its section is a copy inside a kernel.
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
    return has_releasing_atomic(code) and bool(_FLIPS_THE_HIGHEST_BIT & numbers_in(code))


# Which kernels use dynamic shared memory, which C++ declares as an ``extern __shared__`` array.
#
# PTX and relocatable cubins name the array. In a finished cubin its address is a plain number, and a kernel that uses
# the
# array can have the same bytes as a kernel that does not. So a build finds these kernels in its PTX or in its inputs,
# and
# stores their names with its result.
#
# For a finished cubin that comes with no such names, `classify_kernels` reads the machine code. That shows that most
# kernels do not use the array, and that a few kernels do. The remaining kernels are *undecided*.

# The tools align a kernel's section of shared memory to this, or to more, if dynamic shared memory may follow it.
_ALIGNMENT = 16
_DECLARATION_IN_PTX = rb"\.extern\s++\.shared\b"


def kernels_in_ptx(text: bytes) -> tuple[str, ...] | None:
    """Return the kernels that use dynamic shared memory, or None if the PTX declares none."""
    users = _users_in_ptx(text)
    return None if users is None else tuple(sorted(users.kernels))


def functions_in(image: Image) -> set[str]:
    """Return the kernels and functions of a link's input that use dynamic shared memory. LTO-IR cannot be read."""
    image = image.unpacked()
    if isinstance(image, Cubin):
        return image.functions_naming_dynamic_shared_memory()
    users = _users_in_ptx(image.text() or b"")
    return set() if users is None else users.kernels | users.others


def _users_in_ptx(text: bytes) -> Users | None:
    if not re.search(_DECLARATION_IN_PTX, text):
        return None
    # Most builds, and most cache hits, need no reader of PTX.
    from cudalink.formats import ptx

    return ptx.users_of_dynamic_shared_memory(text)


def kernels_of(cubin: Cubin, source: Source) -> Collection[str]:
    """Return the kernels of a finished cubin that are known to use dynamic shared memory.

    `source` is the code that holds the cubin. If the cubin's build stored no names, the PTX of that build is read where
    it is at hand: a fatbin may have the PTX, and a cubin with line numbers has a copy.
    """
    for users in source.facts.dynamic_shared:
        if cubin.arch is not None and users.arch_number == cubin.arch.number:
            return users.kernels
    evident, undecided = classify_kernels(cubin)
    if undecided:
        # The PTX is not what runs, so a fault in it is no reason to refuse the cubin.
        with contextlib.suppress(Damaged):
            return evident.union(kernels_in_ptx(_ptx_of(cubin, source)) or ())
    return evident


def _ptx_of(cubin: Cubin, source: Source) -> bytes:
    for image in images_of(source.units):
        if image.kind == "ptx" and image.arch == cubin.arch:
            return image.text() or b""
    return cubin.elf.section(".nv_debug_ptx_txt").replace(b"\0", b"\n")


def classify_kernels(cubin: Cubin) -> tuple[set[str], set[str]]:
    """Return the kernels that a finished cubin proves to use dynamic shared memory, and the undecided kernels.

    A kernel that uses the memory has an aligned section of shared memory, but so do many other kernels in its cubin.
    The proof is a store to shared memory by a kernel that has no static shared memory, and that does not use the shared
    memory that the driver reserves.
    """
    evident: set[str] = set()
    undecided: set[str] = set()
    if cubin.arch is None or cubin.relocatable or not cubin.elf.has_section_starting(".nv.shared."):
        return evident, undecided
    can_read_code = is_readable(cubin.arch)
    sections = cubin.elf.sections_by_name()
    for kernel in cubin.kernel_symbols:
        shared = sections.get(f".nv.shared.{kernel.name}")
        if shared is None or shared.alignment < _ALIGNMENT:
            continue
        info = sections.get(f".nv.info.{kernel.name}")
        attributes = dict(records(cubin.elf.content(info))) if info else {}
        has_other_memory = static_shared_memory(cubin, shared.size) or Attribute.USES_RESERVED_MEMORY in attributes
        if can_read_code and not has_other_memory and stores_to_shared(cubin.code_of(kernel)):
            evident.add(kernel.name)
        else:
            undecided.add(kernel.name)
    return evident, undecided


def has_undecided_kernels(code: bytes) -> bool:
    """Detect a finished cubin that does not show, for some kernel, whether it uses dynamic shared memory."""
    # The checks of a result report any damage.
    with contextlib.suppress(Damaged):
        cubin = formats.read_image(code, "cubin")
        return isinstance(cubin, Cubin) and bool(classify_kernels(cubin)[1])
    return False


# What a cubin says about launching each of its kernels.


class EntryPoint(NamedTuple):
    """A kernel in a cubin. `number` is its place in the table of symbols.

    `needs_cluster` marks a kernel that cannot run outside a cluster, whether or not it has a `required_cluster`.
    `uses_dynamic_shared_memory` is False where it cannot be known: see `cudalink.formats.dynamic_shared`.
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
    using_dynamic_shared_memory = kernels_of(cubin, source)
    syncing = kernels_that_sync(cubin)
    entry_points = {}
    for symbol in cubin.kernel_symbols:
        section = sections.get(f".nv.info.{symbol.name}")
        info = cubin.elf.content(section) if section else b""
        attributes = dict(records(info))
        entry_points[symbol.name] = EntryPoint(
            symbol=symbol.name,
            number=symbol.number,
            arch=cubin.arch,
            resources=resources[symbol.name],
            parameter_sizes=_parameter_sizes(info),
            barriers=_barriers(attributes, cubin.elf.section_at(symbol.section)),
            required_block=attributes.get(Attribute.REQUIRED_THREADS),
            required_cluster=attributes.get(Attribute.REQUIRED_CLUSTER),
            cluster_bound=min(attributes.get(Attribute.MAX_CLUSTER_BLOCKS, ()), default=None),
            needs_cluster=Attribute.EXPLICIT_CLUSTER in attributes,
            grid_counts_clusters=Attribute.GRID_COUNTS_CLUSTERS in attributes,
            is_tile=is_tile,
            uses_dynamic_shared_memory=symbol.name in using_dynamic_shared_memory,
            syncs_grid=symbol.name in syncing,
        )
    return entry_points


def _parameter_sizes(info: bytes) -> tuple[int, ...]:
    """The second word of a record has the parameter's position and its offset. The third has its size, among flags."""
    sizes = {}
    for attribute, words in records(info):
        if attribute in (Attribute.PARAMETER, Attribute.LARGE_PARAMETER) and len(words) == 3:
            position = words[1] & 0xFFFF
            sizes[position] = words[2] >> 18 if attribute == Attribute.PARAMETER else words[2] & 0xFFFF
    return tuple(sizes[position] for position in sorted(sizes))


def _barriers(attributes: dict[int, tuple[int, ...]], code: elf.Section) -> int:
    """Older cubins have the count among the flags of the kernel's section."""
    if count := attributes.get(Attribute.BARRIER_COUNT):
        return count[0]
    return code.flags >> 20 & 0x1F
