"""Putting our objects in the place of another package's, and taking them out again."""

import collections
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import NamedTuple

from cudalink.errors import warn


class Swap(NamedTuple):
    """`ours` replaces `theirs` wherever a module has it, under any name. With `owner`, only in that class."""

    theirs: object
    ours: object
    owner: type | None = None


class Obstacle(Exception):
    """The package cannot be patched. The text says why."""


class Patch:
    """One integration. `covers` tells by a module's name whether it is patched, and `steps` are what is counted."""

    def __init__(self, package: str, covers: Callable[[str], bool], steps: tuple[str, ...]) -> None:
        self._package = package
        self._covers = covers
        self._lock = threading.Lock()
        self._swaps: list[Swap] = []
        self._counts = collections.Counter(dict.fromkeys(steps, 0))

    def install(self, plan: Callable[[], list[Swap]]) -> bool:
        with self._lock:
            if self._swaps:
                return True
            try:
                self._swaps = plan()
            except (Obstacle, ImportError) as problem:
                cause = f"it cannot be imported ({problem})" if isinstance(problem, ImportError) else problem
                warn(f"{self._package} was not patched, and compiles on its own: {cause}.")
                return False
            self._rebind(self._swaps)
            return True

    def uninstall(self) -> None:
        with self._lock:
            self._rebind([Swap(swap.ours, swap.theirs, swap.owner) for swap in self._swaps])
            self._swaps = []

    def count(self, step: str) -> None:
        with self._lock:
            self._counts[step] += 1

    def counters(self) -> dict[str, int]:
        return dict(self._counts)

    def _rebind(self, swaps: list[Swap]) -> None:
        for swap in swaps:
            if swap.owner is not None:
                (name,) = [name for name, value in vars(swap.owner).items() if value is swap.theirs]
                setattr(swap.owner, name, swap.ours)
        replacements = {id(swap.theirs): swap.ours for swap in swaps if swap.owner is None}
        for names in self._namespaces():
            for name, value in list(names.items()):
                if id(value) in replacements:
                    names[name] = replacements[id(value)]

    def _namespaces(self) -> Iterator[dict[str, object]]:
        for name, module in list(sys.modules.items()):
            if issubclass(type(module), types.ModuleType) and self._covers(name):
                # The usual way to its names would make a lazy module load.
                yield object.__getattribute__(module, "__dict__")
