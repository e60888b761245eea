"""Check the shape of a launch, which is its grid, block, cluster and shared memory, and calculate occupancy.

The driver answers most wrong shapes with only "invalid value". The checks here say which limit was broken, and need no
GPU. The `read_` functions take the user's keywords, and apply the limits that hold for every kernel. `check_blocks` and
`check_grid` then apply the limits of one kernel's machine code.

Occupancy is here because it depends on the same limits of a multiprocessor.
"""

import math
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

from cudalink.errors import InputError
from cudalink.formats.launch_needs import EntryPoint
from cudalink.kernel.errors import WrongCall

_MAX_THREADS_PER_BLOCK = 1024
_WARP = 32
# A multiprocessor has four partitions. A warp gets all its registers from one partition, in multiples of a step.
_PARTITIONS = 4
_REGISTERS_PER_PARTITION = 16384
_REGISTER_STEP = 256

_Ints = int | tuple[int, ...]
# What a user may pass as a grid, a block or a cluster.
DimensionsArgument = _Ints | list[int]
_FIRST_WITH_CLUSTERS = 90
_MAX_BLOCKS_PER_CLUSTER = 16


class Dimensions(NamedTuple):
    """The three lengths of a grid, a block or a cluster."""

    x: int
    y: int = 1
    z: int = 1

    def __str__(self) -> str:
        return str(self.x) if self.y == self.z == 1 else f"({self.x}, {self.y}, {self.z})"

    @property
    def volume(self) -> int:
        return self.x * self.y * self.z


LARGEST_GRID = Dimensions((1 << 31) - 1, 65535, 65535)
_LARGEST_BLOCK = Dimensions(1024, 1024, 64)


class BlockSettings(NamedTuple):
    """The blocks of a launch, as the caller asked for them. Unlike the grid, they seldom change between calls.

    Attributes:
        block: The threads of each block.
        shared_memory: The bytes of dynamic shared memory of each block, or None if the caller did not give them.
        cluster: The blocks of each cluster, or None if the caller did not give them.
    """

    block: Dimensions
    shared_memory: int | None
    cluster: Dimensions | None


# Reading the keywords


def read_grid(grid: object) -> Dimensions:
    """Return a grid that some kernel could have, or raise `WrongCall`. The grid may be empty."""
    dimensions = read_dimensions("grid", grid, least=0)
    _check_within("grid", dimensions, LARGEST_GRID)
    return dimensions


def read_blocks(block: object, shared_memory: object, cluster: object) -> BlockSettings:
    """Return blocks that some kernel could have, or raise `WrongCall`."""
    dimensions = read_dimensions("block", block)
    _check_within("block", dimensions, _LARGEST_BLOCK)
    if dimensions.volume > _MAX_THREADS_PER_BLOCK:
        raise WrongCall(f"block has {dimensions.volume} threads, and can have at most {_MAX_THREADS_PER_BLOCK}")
    return BlockSettings(
        dimensions,
        None if shared_memory is None else read_shared_memory(shared_memory),
        None if cluster is None else read_dimensions("cluster", cluster),
    )


def check_flags(cooperative: object, pdl: object) -> None:
    """Raise `WrongCall` unless both keywords are a bool, None, 0 or 1. Any text, even "no", would count as true."""
    for what, given in (("cooperative", cooperative), ("pdl", pdl)):
        if not isinstance(given, Hashable) or given not in (None, False, True):
            raise WrongCall(f"{what} is {given!r}, and must be True or False")


def read_dimensions(what: str, given: object, *, least: int = 1) -> Dimensions:
    """Return the lengths that the keyword `what` gives as an int, a tuple or a list, or raise `WrongCall`."""
    ints = _as_ints(what, given)
    lengths = ints if isinstance(ints, tuple) else (ints,)
    if not 1 <= len(lengths) <= len(Dimensions._fields):
        raise WrongCall(f"{what} has {len(lengths)} dimensions, and must have one, two or three")
    if min(lengths) < least:
        raise WrongCall(f"{what} is {ints}, and must be at least {least}")
    return Dimensions(*lengths)


def read_shared_memory(given: object) -> int:
    """Return the `shared_memory` keyword as a count of bytes, or raise `WrongCall`."""
    size = _as_ints("shared_memory", given)
    if isinstance(size, tuple) or size < 0:
        raise WrongCall(f"shared_memory is {size}, and must be a count of bytes")
    return size


def _as_ints(what: str, given: Any) -> _Ints:
    """Return the keyword `what` as a plain int or a tuple of plain ints. A float is refused, even if it is whole."""
    if type(given) is int:
        return given
    try:
        if isinstance(given, tuple | list):
            return tuple(map(operator.index, given))
        return operator.index(given)
    except TypeError:
        raise WrongCall(f"{what} is {given!r}, and must be counted in ints") from None


def _check_within(what: str, given: Dimensions, largest: Dimensions) -> None:
    if any(map(operator.gt, given, largest)):
        raise WrongCall(f"{what} is {given}, and can be at most {largest}")


# Checking them against a kernel


def check_blocks(entry: EntryPoint, blocks: BlockSettings) -> None:
    """Raise `WrongCall` if this machine code cannot be launched with these blocks."""
    _check_block(entry, blocks.block)
    _check_shared_memory(entry, blocks.shared_memory)
    _check_cluster(entry, blocks.cluster)


def check_grid(entry: EntryPoint, grid: Dimensions, blocks: BlockSettings) -> None:
    """Raise `WrongCall` if the grid cannot be divided into the launch's clusters."""
    cluster = cluster_of(entry, blocks.cluster)
    if cluster and any(map(operator.mod, grid, cluster)) and not entry.grid_counts_clusters:
        raise WrongCall(f"grid is {grid}, and must be a multiple of the cluster, {cluster}. Both count blocks")


def cluster_of(entry: EntryPoint, given: Dimensions | None) -> Dimensions | None:
    """Return the cluster that a launch has: the caller's, or else the cluster that the kernel was compiled for."""
    if given is None and entry.required_cluster:
        return Dimensions(*entry.required_cluster)
    return given


def _check_block(entry: EntryPoint, block: Dimensions) -> None:
    """Raise `WrongCall` if the kernel's declaration or its use of registers rules out this block."""
    if entry.is_tile:
        if block.volume != 1:
            raise WrongCall(f"block is {block}, and must be 1, because a tile kernel chooses its own threads")
        return
    if entry.required_block and block != entry.required_block:
        raise WrongCall(f"block is {block}, and the kernel was compiled for {Dimensions(*entry.required_block)}")
    threads = f"block has {block.volume} threads"
    used = entry.resources
    if used.launch_bound and block.volume > used.launch_bound:
        raise WrongCall(f"{threads}, and the kernel's __launch_bounds__ allow {used.launch_bound}")
    if block.volume > (most := _max_threads_for(used.registers)):
        raise WrongCall(
            f"{threads}, and with {used.registers} registers each there is room for {most}. "
            f"Use a smaller block, or give the kernel __launch_bounds__({block.volume})"
        )


def _check_shared_memory(entry: EntryPoint, dynamic: int | None) -> None:
    """Raise `WrongCall` if the dynamic shared memory is needed and not given, or if it does not fit."""
    if dynamic is None:
        if entry.uses_dynamic_shared_memory:
            raise WrongCall(
                "shared_memory is not given, and the kernel uses an extern __shared__ array. Pass the size of that "
                "array in bytes, or shared_memory=0 if this launch does not touch it"
            )
        return
    multiprocessor = _MULTIPROCESSORS.get(entry.arch.number)
    # The driver checks the limit of any other architecture, but it is given only 32 bits.
    most = multiprocessor.max_shared_memory if multiprocessor else (1 << 31) - 1
    static = entry.resources.shared_memory
    if static + dynamic > most:
        raise WrongCall(
            f"shared_memory is {dynamic}, and can be at most {most - static}: "
            f"a block on {entry.arch} has {most} bytes, of which the kernel declares {static}"
        )


def _check_cluster(entry: EntryPoint, given: Dimensions | None) -> None:
    """Raise `WrongCall` if the cluster is needed and not given, or if the kernel or its architecture rules it out."""
    required, cluster = cluster_of(entry, None), cluster_of(entry, given)
    if cluster is None:
        if entry.needs_cluster:
            raise WrongCall("The kernel has __cluster_dims__ with no size, so the launch needs cluster=")
        return
    if required and cluster != required:
        raise WrongCall(f"cluster is {cluster}, and the kernel was compiled for {required}")
    if entry.arch.number < _FIRST_WITH_CLUSTERS:
        raise WrongCall(f"cluster needs sm_{_FIRST_WITH_CLUSTERS} or newer, and the code is for {entry.arch}")
    if cluster.volume > _MAX_BLOCKS_PER_CLUSTER:
        raise WrongCall(f"cluster has {cluster.volume} blocks, and can have at most {_MAX_BLOCKS_PER_CLUSTER}")
    if entry.cluster_bound and cluster.volume > entry.cluster_bound:
        raise WrongCall(f"cluster has {cluster.volume} blocks, and its __launch_bounds__ allow {entry.cluster_bound}")


# Occupancy


class Occupancy(NamedTuple):
    """How many blocks of a kernel one multiprocessor can run at once.

    Attributes:
        blocks: The number of blocks.
        fraction: The share of the multiprocessor's threads that the warps of those blocks take, from 0 to 1.
        limited_by: The first of "threads", "blocks", "registers", "shared_memory" and "barriers" that allows no more
            blocks.
    """

    blocks: int
    fraction: float
    limited_by: str


def occupancy_of(entry: EntryPoint, threads: int, dynamic_shared_memory: int) -> Occupancy:
    """Return the occupancy for blocks of this many threads, with the default carve-out and no clusters."""
    multiprocessor = _MULTIPROCESSORS.get(entry.arch.number)
    if multiprocessor is None:
        known = ", ".join(f"sm_{number}" for number in sorted(_MULTIPROCESSORS))
        raise InputError(f"The limits of {entry.arch} are not known. Occupancy can be worked out for {known}.")
    # A tile kernel runs with as many threads as its compiler chose.
    if entry.is_tile and entry.required_block:
        threads = math.prod(entry.required_block)
    warp_threads = _round_up(threads, _WARP)
    limits = {
        "threads": multiprocessor.threads // warp_threads if threads <= _MAX_THREADS_PER_BLOCK else 0,
        "blocks": multiprocessor.blocks,
        "registers": _max_threads_for(entry.resources.registers) // warp_threads,
    }
    if shared := entry.resources.shared_memory + dynamic_shared_memory + multiprocessor.reserved:
        limits["shared_memory"] = multiprocessor.shared_memory // _round_up(shared, multiprocessor.shared_step)
    if multiprocessor.barriers and entry.barriers:
        limits["barriers"] = multiprocessor.barriers // entry.barriers
    limited_by = min(limits, key=limits.__getitem__)
    blocks = limits[limited_by]
    return Occupancy(blocks, blocks * warp_threads / multiprocessor.threads, limited_by)


class _Multiprocessor(NamedTuple):
    """The limits of one multiprocessor of an architecture.

    Attributes:
        threads: How many threads it can hold at once.
        blocks: How many blocks it can hold at once.
        shared_memory: Its bytes of shared memory.
        barriers: How many barriers its blocks can use together, or None if barriers do not limit the blocks.
        reserved: The bytes of shared memory that each block takes besides its own.
        shared_step: A block's shared memory, with the reserved bytes, is rounded up to a multiple of this.
    """

    threads: int
    blocks: int
    shared_memory: int
    barriers: int | None = None
    reserved: int = 1024
    shared_step: int = 128

    @property
    def max_shared_memory(self) -> int:
        """Return the most bytes of shared memory that one block can use."""
        return self.shared_memory - self.reserved


# The limits of each architecture, by its number.
_MULTIPROCESSORS = {
    **dict.fromkeys((70, 72), _Multiprocessor(2048, 32, 96 << 10, reserved=0, shared_step=256)),
    75: _Multiprocessor(1024, 16, 64 << 10, reserved=0, shared_step=256),
    80: _Multiprocessor(2048, 32, 164 << 10),
    **dict.fromkeys((86, 88), _Multiprocessor(1536, 16, 100 << 10)),
    87: _Multiprocessor(1536, 16, 164 << 10),
    89: _Multiprocessor(1536, 24, 100 << 10),
    **dict.fromkeys((90, 100), _Multiprocessor(2048, 32, 228 << 10, barriers=64)),
    103: _Multiprocessor(2048, 32, 228 << 10, barriers=32),
    107: _Multiprocessor(1024, 16, 228 << 10, barriers=16),
    **dict.fromkeys((101, 110), _Multiprocessor(1536, 24, 228 << 10, barriers=24)),
    **dict.fromkeys((120, 121), _Multiprocessor(1536, 24, 100 << 10, barriers=24)),
}


def _max_threads_for(registers: int | None) -> int:
    """Return how many threads fit in a multiprocessor's registers, if each thread uses this many registers."""
    registers_per_warp = _round_up((registers or 1) * _WARP, _REGISTER_STEP)
    return _REGISTERS_PER_PARTITION // registers_per_warp * _PARTITIONS * _WARP


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
