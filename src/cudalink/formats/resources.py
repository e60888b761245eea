"""The registers and memory that each kernel of a cubin uses, read with no GPU.

The figures come from the sizes of the cubin's sections, and from the .nv.info sections, in which the assembler (ptxas)
describes the kernels to the driver. The section ".nv.info" has figures for all functions, and ".nv.info.NAME" has the
attributes of one kernel. `read_attributes` parses both kinds of section, here and for launch_needs.py.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from cudalink.formats import names
from cudalink.formats.cubin import Cubin

# The stack size of a kernel that uses recursion.
_UNBOUNDED = 0xFFFFFFFF
# From sm_90, a finished kernel's section of shared memory starts with this many reserved bytes. Neither ptxas nor the
# driver counts them.
_RESERVED_SHARED_MEMORY = 1024

# A record of a .nv.info section starts with its form, its attribute and a number.
_RECORD_HEADER = struct.Struct("<BBH")
_FORM_WITH_BODY = 4


@dataclass(frozen=True)
class KernelResources:
    """The registers and memory that one kernel uses.

    `Kernel.resources` is such a record, and `ObjectCode.info.resources` has a record for each kernel of a cubin. The
    figures of a relocatable cubin are not final, because a link adds the functions that the kernel calls.

    Attributes:
        registers: The registers per thread, or None if the cubin does not say.
        shared_memory: The bytes of static shared memory per block.
        stack_frame: The bytes of local memory per thread, including the functions that the kernel calls. Spilled
            registers show here. It is None if the cubin gives no bound, as for recursion.
        constant_memory: The bytes of ``__constant__`` data, which all the kernels of a cubin share.
        parameter_memory: The bytes of the kernel's own constant bank, which has the space that the driver reserves and
            then the kernel's parameters. It is None if the cubin has no such bank.
        launch_bound: The most threads per block that ``__launch_bounds__`` allows, or None if there is no such bound.

    Example:
        >>> source = "__global__ void __launch_bounds__(128) fill(int *p) { *p = 1; }"
        >>> cubin = Program(source, "c++", ProgramOptions(arch="sm_80")).compile("cubin")
        >>> used = cubin.info.resources["fill"]
        >>> used.shared_memory, used.stack_frame, used.launch_bound
        (0, 0, 128)
    """

    registers: int | None
    shared_memory: int
    stack_frame: int | None
    constant_memory: int | None
    parameter_memory: int | None
    launch_bound: int | None


class ResourcesByName(dict[str, KernelResources]):
    """A dict from each kernel's symbol to its resources, in which a kernel can also be looked up by its other names.

    Those names are a name expression of the compile, and a plain C++ name that only one kernel has. `lowered` maps the
    name expressions to their symbols.
    """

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
    """Return the resources of each kernel in a cubin, by the kernel's symbol."""
    by_symbol = _figures_by_symbol(cubin.elf.section(".nv.info"))
    sections = cubin.elf.sections_by_name()
    sizes = {name: section.size for name, section in sections.items()}
    resources = {}
    for symbol in cubin.kernel_symbols:
        figures = by_symbol.get(symbol.number, {})
        # Relocatable code has only the kernel's own frame, and with recursion the stack has no bound.
        stack = figures.get(KernelAttribute.STACK_SIZE, figures.get(KernelAttribute.FRAME_SIZE))
        own_info = sections.get(f".nv.info.{symbol.name}")
        resources[symbol.name] = KernelResources(
            registers=figures.get(KernelAttribute.REGISTER_COUNT),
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


class KernelAttribute(IntEnum):
    """What a record of a .nv.info section describes. Only the attributes that cudalink reads are listed."""

    MAX_THREADS = 0x05
    REQUIRED_THREADS = 0x10
    FRAME_SIZE = 0x11
    STACK_SIZE = 0x12
    PARAMETER = 0x17
    REGISTER_COUNT = 0x2F
    REQUIRED_CLUSTER = 0x3D
    EXPLICIT_CLUSTER = 0x3E
    MAX_CLUSTER_BLOCKS = 0x3F
    USES_RESERVED_MEMORY = 0x41
    # Every parameter of a kernel has this form once they take more than 4 KiB.
    LARGE_PARAMETER = 0x45
    BARRIER_COUNT = 0x4C
    GRID_COUNTS_CLUSTERS = 0x5B


def read_attributes(section: bytes) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Yield the attribute of each record in a .nv.info section, with the record's value as 32-bit words.

    The number in a record's header is the size of the record's body. If the form has no body, the number is the value.
    """
    at = 0
    while at + _RECORD_HEADER.size <= len(section):
        form, attribute, number = _RECORD_HEADER.unpack_from(section, at)
        at += _RECORD_HEADER.size
        if form != _FORM_WITH_BODY:
            yield attribute, (number,)
        elif at + number <= len(section):
            yield attribute, struct.unpack_from(f"<{number // 4}I", section, at)
            at += number


def _figures_by_symbol(info: bytes) -> dict[int, dict[int, int]]:
    """Return each function's figures by their attributes, under the number of the function's symbol.

    In the section ".nv.info", a record of two words has the number of a symbol and a figure.
    """
    figures: dict[int, dict[int, int]] = {}
    for attribute, words in read_attributes(info):
        if len(words) == 2:
            figures.setdefault(words[0], {})[attribute] = words[1]
    return figures


def _launch_bound(info: bytes) -> int | None:
    """Return the most threads per block that a kernel's own .nv.info section allows, or None if it sets no bound."""
    bounding = (KernelAttribute.MAX_THREADS, KernelAttribute.REQUIRED_THREADS)
    return min((math.prod(words) for attribute, words in read_attributes(info) if attribute in bounding), default=None)
