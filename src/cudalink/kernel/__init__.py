"""`Kernel`: loading a kernel's code, checking each call against its signature, and launching it.

Start reading at kernel.py. Its names are imported at their first use, because `ObjectCode.get_kernel` needs only
hand_over.py from this package.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cudalink.kernel.kernel import Kernel, strided
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module("cudalink.kernel.kernel"), name)


__all__ = ["Kernel", "strided"]
