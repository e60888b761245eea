"""Which kernels of a cubin wait at the barrier of their whole grid, as `cooperative_groups::this_grid().sync()` does.

The machine code shows this, so the answer is the same wherever the cubin came from. Reading the barrier's address does
not prove it: `is_valid()` reads the address too, and so does every `this_grid()` in a debug build. A kernel must also
do what a block does when it arrives: an atomic addition with release order, which flips the barrier's highest bit.
"""

from cudalink.formats import instructions
from cudalink.formats.call_graph import CallGraph
from cudalink.formats.cubin import Cubin

# The first block adds 0x80000000 - (blocks - 1). The optimiser may fold the 1 into the constant, and negate it.
_FLIPS_THE_HIGHEST_BIT = frozenset((0x80000000, 0x80000001, 0x7FFFFFFF))


def kernels_that_sync(cubin: Cubin) -> set[str]:
    """Return the symbols of the kernels that may sync their grid, themselves or in a function that they call."""
    arch = cubin.arch
    if arch is None or not instructions.is_readable(arch):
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
        if reached & arriving and any(instructions.reads_grid_workspace(code_of[number], arch) for number in reached):
            kernels.add(kernel.name)
    return kernels


def _arrives_at_barrier(code: bytes) -> bool:
    return instructions.has_releasing_atomic(code) and bool(_FLIPS_THE_HIGHEST_BIT & instructions.numbers_in(code))
