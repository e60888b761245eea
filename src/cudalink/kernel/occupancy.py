"""How many blocks of a kernel a multiprocessor holds at once, with the default carve-out and no clusters."""

import math
from typing import NamedTuple

from cudalink.errors import InputError
from cudalink.formats.entry_points import EntryPoint

MOST_THREADS_IN_A_BLOCK = 1024
_WARP = 32
# A multiprocessor has four parts, and a warp gets all its registers from one of them.
_PARTS = 4
_REGISTERS_IN_A_PART = 16384
_REGISTER_STEP = 256


class Multiprocessor(NamedTuple):
    """A block takes `reserved` bytes of shared memory besides its own, and the sum is rounded up to `shared_step`."""

    threads: int
    blocks: int
    shared_memory: int
    barriers: int | None = None
    reserved: int = 1024
    shared_step: int = 128

    @property
    def most_shared_memory(self) -> int:
        """Of one block."""
        return self.shared_memory - self.reserved


MULTIPROCESSORS = {
    **dict.fromkeys((70, 72), Multiprocessor(2048, 32, 96 << 10, reserved=0, shared_step=256)),
    75: Multiprocessor(1024, 16, 64 << 10, reserved=0, shared_step=256),
    80: Multiprocessor(2048, 32, 164 << 10),
    **dict.fromkeys((86, 88), Multiprocessor(1536, 16, 100 << 10)),
    87: Multiprocessor(1536, 16, 164 << 10),
    89: Multiprocessor(1536, 24, 100 << 10),
    **dict.fromkeys((90, 100), Multiprocessor(2048, 32, 228 << 10, barriers=64)),
    103: Multiprocessor(2048, 32, 228 << 10, barriers=32),
    107: Multiprocessor(1024, 16, 228 << 10, barriers=16),
    **dict.fromkeys((101, 110), Multiprocessor(1536, 24, 228 << 10, barriers=24)),
    **dict.fromkeys((120, 121), Multiprocessor(1536, 24, 100 << 10, barriers=24)),
}


class Occupancy(NamedTuple):
    """The `blocks` on each multiprocessor, and the `fraction` of its threads that their warps take.

    `limited_by` is "threads", "blocks", "registers", "shared_memory" or "barriers": the first that allows no more.
    """

    blocks: int
    fraction: float
    limited_by: str


def occupancy_of(entry: EntryPoint, threads: int, dynamic_shared_memory: int) -> Occupancy:
    multiprocessor = MULTIPROCESSORS.get(entry.arch.number)
    if multiprocessor is None:
        known = ", ".join(f"sm_{number}" for number in sorted(MULTIPROCESSORS))
        raise InputError(f"The limits of {entry.arch} are not known. Occupancy can be worked out for {known}.")
    # A tile kernel runs with as many threads as its compiler chose.
    if entry.is_tile and entry.required_block:
        threads = math.prod(entry.required_block)
    warp_threads = _round_up(threads, _WARP)
    limits = {
        "threads": multiprocessor.threads // warp_threads if threads <= MOST_THREADS_IN_A_BLOCK else 0,
        "blocks": multiprocessor.blocks,
        "registers": most_threads_for(entry.resources.registers) // warp_threads,
    }
    if shared := entry.resources.shared_memory + dynamic_shared_memory + multiprocessor.reserved:
        limits["shared_memory"] = multiprocessor.shared_memory // _round_up(shared, multiprocessor.shared_step)
    if multiprocessor.barriers and entry.barriers:
        limits["barriers"] = multiprocessor.barriers // entry.barriers
    limited_by = min(limits, key=limits.__getitem__)
    blocks = limits[limited_by]
    return Occupancy(blocks, blocks * warp_threads / multiprocessor.threads, limited_by)


def most_threads_for(registers: int | None) -> int:
    """How many threads with so many registers each a multiprocessor has registers for."""
    of_a_warp = _round_up((registers or 1) * _WARP, _REGISTER_STEP)
    return _REGISTERS_IN_A_PART // of_a_warp * _PARTS * _WARP


def _round_up(number: int, step: int) -> int:
    return -(-number // step) * step
