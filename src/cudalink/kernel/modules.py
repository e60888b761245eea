"""A cubin, and its one copy in the driver."""

import functools
import threading
from typing import Any

from cudalink.formats.cubin import Cubin
from cudalink.formats.entry_points import read_entry_points
from cudalink.formats.variables import Variable, read_variables
from cudalink.toolchain import driver

_load_lock = threading.Lock()


class Module:
    """It is loaded at its first use, for every context at once.

    It is never unloaded, because a captured graph can go on running its kernels.
    """

    def __init__(self, cubin: Cubin) -> None:
        self.cubin = cubin
        self.entry_points = read_entry_points(cubin)
        self._library: Any = None
        self._writers: dict[str, set[int]] = {}

    @functools.cached_property
    def variables(self) -> dict[str, Variable]:
        return read_variables(self.cubin)

    def _loaded(self) -> Any:
        with _load_lock:
            if self._library is None:
                self._library = driver.call("cuLibraryLoadData", self.cubin.machine_code(), [], [], 0, [], [], 0)
            return self._library

    def kernel(self, symbol: str) -> Any:
        return driver.call("cuLibraryGetKernel", self._loaded(), symbol.encode())

    def address_of(self, variable: Variable) -> Any:
        """On the current device."""
        return driver.call("cuLibraryGetGlobal", self._loaded(), variable.symbol.encode())

    def writers_of(self, variable: Variable) -> set[int]:
        """Return the IDs of the contexts in which the variable has been written. `variables.write` adds to this set."""
        return self._writers.setdefault(variable.symbol, set())

    def is_written(self, variable: Variable, context: int) -> bool:
        """Check whether this context sees a written value. Only a managed variable is shared by all contexts."""
        writers = self.writers_of(variable)
        return context in writers or (variable.is_managed and bool(writers))
