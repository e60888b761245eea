"""Following references from name to name, as in a call graph."""

from collections.abc import Callable, Iterable
from typing import TypeVar

Node = TypeVar("Node")


def reachable(starts: Iterable[Node], successors: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """Return the starts, their successors, the successors of those, and so on. The graph may have cycles."""
    reached: set[Node] = set()
    pending = list(starts)
    while pending:
        if (node := pending.pop()) not in reached:
            reached.add(node)
            pending += successors(node)
    return reached
