"""What a cubin says about launching each of its kernels."""

from typing import NamedTuple

from cudalink.arch import Arch
from cudalink.formats import dynamic_shared, elf, grid_sync
from cudalink.formats.cubin import MARK_OF_TILE_CODE, Cubin
from cudalink.formats.nv_info import Attribute, records
from cudalink.formats.resources import KernelResources, read_resources
from cudalink.formats.source import Source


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
    using_dynamic_shared_memory = dynamic_shared.kernels_of(cubin, source)
    syncing = grid_sync.kernels_that_sync(cubin)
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
