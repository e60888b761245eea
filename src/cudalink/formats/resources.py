"""What each kernel of a cubin takes from the GPU."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from cudalink.formats import names
from cudalink.formats.cubin import Attribute, Cubin, records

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


class ResourcesByName(dict[str, KernelResources]):
    """Its keys are symbols. It also answers to a name expression, or to a C++ name that only one kernel has."""

    def __init__(
        self, by_symbol: Iterable[tuple[str, KernelResources]], lowered: Mapping[Any, Any] | None = None
    ) -> None:
        super().__init__(by_symbol)
        self._lowered = dict(lowered or {})

    def __missing__(self, name: object) -> KernelResources:
        symbols = names.symbols_named(name, self.keys(), self._lowered) if isinstance(name, str | bytes) else []
        if len(symbols) != 1:
            raise KeyError(name)
        return self[symbols[0]]

    def get(self, name: Any, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def __contains__(self, name: object) -> bool:
        return self.get(name) is not None


def read_resources(cubin: Cubin) -> dict[str, KernelResources]:
    by_symbol = _by_symbol(cubin.elf.section(".nv.info"))
    sections = cubin.elf.sections_by_name()
    sizes = {name: section.size for name, section in sections.items()}
    resources = {}
    for symbol in cubin.kernel_symbols:
        figures = by_symbol.get(symbol.number, {})
        # Relocatable code has only the kernel's own frame, and recursion has no bound.
        stack = figures.get(Attribute.STACK_SIZE, figures.get(Attribute.FRAME_SIZE))
        own_info = sections.get(f".nv.info.{symbol.name}")
        resources[symbol.name] = KernelResources(
            registers=figures.get(Attribute.REGISTER_COUNT),
            shared_memory=static_shared_memory(cubin, sizes.get(f".nv.shared.{symbol.name}", 0)),
            stack_frame=None if stack == _UNBOUNDED else stack,
            constant_memory=sizes.get(".nv.constant3", 0),
            parameter_memory=sizes.get(f".nv.constant0.{symbol.name}"),
            launch_bound=_launch_bound(cubin.elf.content(own_info)) if own_info else None,
        )
    return resources


def static_shared_memory(cubin: Cubin, section_size: int) -> int:
    """Return the bytes of a kernel's __shared__ variables, given the size of its section of shared memory."""
    reserves_shared_memory = cubin.arch is not None and cubin.arch.number >= 90 and not cubin.relocatable
    if reserves_shared_memory and section_size >= _RESERVED_SHARED_MEMORY:
        return section_size - _RESERVED_SHARED_MEMORY
    return section_size


def _by_symbol(info: bytes) -> dict[int, dict[int, int]]:
    figures: dict[int, dict[int, int]] = {}
    for attribute, words in records(info):
        if len(words) == 2:
            figures.setdefault(words[0], {})[attribute] = words[1]
    return figures


def _launch_bound(info: bytes) -> int | None:
    bounding = (Attribute.MAX_THREADS, Attribute.REQUIRED_THREADS)
    return min((math.prod(words) for attribute, words in records(info) if attribute in bounding), default=None)
