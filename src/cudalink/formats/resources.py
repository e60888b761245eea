"""What each kernel of a cubin takes from the GPU."""

from __future__ import annotations

import struct
from dataclasses import dataclass

from cudalink.formats.cubin import Cubin, is_kernel

_SIZED_ATTRIBUTE, _REGISTER_COUNT = 4, 0x2F
# From sm_90, the section of a finished kernel starts with these bytes, which ptxas and the driver do not count.
_RESERVED_SHARED_MEMORY = 1024


@dataclass(frozen=True)
class KernelResources:
    """Registers per thread, and bytes of static shared memory per block."""

    registers: int | None
    shared_memory: int


def read_resources(cubin: Cubin) -> dict[str, KernelResources]:
    registers = _register_counts(cubin.elf.section(".nv.info"))
    sections = cubin.elf.sections_by_name()
    reserves_shared_memory = cubin.arch is not None and cubin.arch.number >= 90 and not cubin.relocatable
    resources = {}
    for symbol in filter(is_kernel, cubin.elf.symbols()):
        shared = sections.get(f".nv.shared.{symbol.name}")
        size = shared.size if shared else 0
        if reserves_shared_memory and size >= _RESERVED_SHARED_MEMORY:
            size -= _RESERVED_SHARED_MEMORY
        resources[symbol.name] = KernelResources(registers.get(symbol.number), size)
    return resources


def _register_counts(info: bytes) -> dict[int, int]:
    """Registers by symbol number, from the (format, attribute, size) records of .nv.info."""
    counts = {}
    at = 0
    while at + 4 <= len(info):
        form, attribute, size = struct.unpack_from("<BBH", info, at)
        at += 4
        if form != _SIZED_ATTRIBUTE:
            continue
        if attribute == _REGISTER_COUNT and at + 8 <= len(info):
            symbol, count = struct.unpack_from("<II", info, at)
            counts[symbol] = count
        at += size
    return counts
