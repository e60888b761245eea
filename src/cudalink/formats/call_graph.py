"""Which functions of a cubin call which."""

import struct
from collections.abc import Iterable, Iterator

from cudalink.formats.cubin import Cubin
from cudalink.formats.reachability import reachable

# The section has pairs of numbers. A pair of 0 and a negative number starts each of its lists. In the first list, both
# numbers stand for symbols. In the next two, the second number stands for a prototype.
_PAIR = struct.Struct("<ii")
_DIRECT_CALLS, _ADDRESSES_TAKEN, _INDIRECT_CALLS = -1, -2, -3


class CallGraph:
    """The calls between functions, where each function is given by the number of its symbol.

    Optimised code that was never relocatable has no calls here, because the assembler copies each function into the
    sections of the kernels that may call it.
    """

    def __init__(self, cubin: Cubin) -> None:
        lists: dict[int, dict[int, list[int]]] = {}
        current: dict[int, list[int]] = {}
        section = cubin.elf.section(".nv.callgraph")
        for first, second in _PAIR.iter_unpack(section[: len(section) - len(section) % _PAIR.size]):
            if first == 0 and second < 0:
                current = lists.setdefault(second, {})
            else:
                current.setdefault(first, []).append(second)
        self._callees = lists.get(_DIRECT_CALLS, {})
        self._prototypes_called = lists.get(_INDIRECT_CALLS, {})
        self.behind_pointers = lists.get(_ADDRESSES_TAKEN, {})

    def reached_from(self, functions: Iterable[int]) -> set[int]:
        """Return these functions and all that they may call. A pointer may lead to any function of its prototype."""
        return reachable(functions, self._called_by)

    def _called_by(self, function: int) -> Iterator[int]:
        yield from self._callees.get(function, ())
        for prototype in self._prototypes_called.get(function, ()):
            yield from (target for target, prototypes in self.behind_pointers.items() if prototype in prototypes)


def functions_of_kernels(cubin: Cubin) -> dict[str, set[str]]:
    """Return each kernel with the functions that it may run: itself, its callees, and any function behind a pointer."""
    graph = CallGraph(cubin)
    names = {symbol.number: symbol.name for symbol in cubin.elf.symbols()}
    functions = {}
    for kernel in cubin.kernel_symbols:
        reached = graph.reached_from([kernel.number, *graph.behind_pointers])
        functions[kernel.name] = {names[number] for number in reached & names.keys()}
    return functions
