"""What each kernel of a cubin takes from the GPU."""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from cudalink.formats.cubin import Cubin, is_kernel

_SIZED_FORM = 4
_MAX_THREADS, _REQUIRED_THREADS, _FRAME_SIZE, _STACK_SIZE, _REGISTER_COUNT = 0x05, 0x10, 0x11, 0x12, 0x2F
_UNBOUNDED = 0xFFFFFFFF
# From sm_90, the section of a finished kernel starts with these bytes, which ptxas and the driver do not count.
_RESERVED_SHARED_MEMORY = 1024


@dataclass(frozen=True)
class KernelResources:
    """What a kernel takes. Sizes are in bytes, and docs/api.md says what each one counts.

    Only the first two are compared, so that a value which the first release pickled still equals a fresh one.
    """

    registers: int | None
    shared_memory: int
    stack_frame: int | None = field(default=None, compare=False)
    constant_memory: int | None = field(default=None, compare=False)
    parameter_memory: int | None = field(default=None, compare=False)
    launch_bound: int | None = field(default=None, compare=False)


def read_resources(cubin: Cubin) -> dict[str, KernelResources]:
    by_symbol = _by_symbol(cubin.elf.section(".nv.info"))
    sections = cubin.elf.sections_by_name()
    sizes = {name: section.size for name, section in sections.items()}
    reserves_shared_memory = cubin.arch is not None and cubin.arch.number >= 90 and not cubin.relocatable
    resources = {}
    for symbol in filter(is_kernel, cubin.elf.symbols()):
        shared = sizes.get(f".nv.shared.{symbol.name}", 0)
        if reserves_shared_memory and shared >= _RESERVED_SHARED_MEMORY:
            shared -= _RESERVED_SHARED_MEMORY
        figures = by_symbol.get(symbol.number, {})
        # Relocatable code has only the kernel's own frame, and recursion has no bound.
        stack = figures.get(_STACK_SIZE, figures.get(_FRAME_SIZE))
        own_info = sections.get(f".nv.info.{symbol.name}")
        resources[symbol.name] = KernelResources(
            registers=figures.get(_REGISTER_COUNT),
            shared_memory=shared,
            stack_frame=None if stack == _UNBOUNDED else stack,
            constant_memory=sizes.get(".nv.constant3", 0),
            parameter_memory=sizes.get(f".nv.constant0.{symbol.name}"),
            launch_bound=_launch_bound(cubin.elf.content(own_info)) if own_info else None,
        )
    return resources


def _attributes(info: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    """The kind and the words of each (format, kind, size) record of an .nv.info section that has a body."""
    at = 0
    while at + 4 <= len(info):
        form, kind, size = struct.unpack_from("<BBH", info, at)
        at += 4
        if form == _SIZED_FORM and at + size <= len(info):
            yield kind, struct.unpack_from(f"<{size // 4}I", info, at)
            at += size


def _by_symbol(info: bytes) -> dict[int, dict[int, int]]:
    figures: dict[int, dict[int, int]] = {}
    for kind, words in _attributes(info):
        if len(words) == 2:
            figures.setdefault(words[0], {})[kind] = words[1]
    return figures


def _launch_bound(info: bytes) -> int | None:
    bounds = [math.prod(words) for kind, words in _attributes(info) if kind in (_MAX_THREADS, _REQUIRED_THREADS)]
    return min(bounds, default=None)
