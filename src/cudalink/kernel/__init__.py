"""`Kernel`: compile and load a kernel, check each call against its signature, and launch it.

The CUDA driver takes a kernel's arguments as raw bytes, so a wrong argument silently gives wrong results or a crash. A
`Kernel` knows the C++ types of its parameters, and turns such a mistake into an error. Read the files in this order.

Making a Kernel, which needs no GPU:

- kernel.py: the public class, and the steps of a call from top to bottom.
- builds.py: the kernel's machine code for each kind of GPU. Its docstring lists the classes behind a Kernel.
- compilations.py: compiles a Program for a kernel, and lets Kernels share a compile so that they share variables.
- loading.py: turns any kind of code into a finished cubin, loads the cubin, and makes the driver's launch call.
- signature.py: finds the types of the parameters, and binds the arguments of a call to those parameters.

Calling a Kernel. A call that goes through all these checks is said to take the *full path*:

- shapes.py: checks the grid, block, cluster and shared memory. It also calculates occupancy.
- converters.py: turns a Python value into the bytes of a C++ type. It is helped by numerics.py for numbers, arrays.py
  for the arrays of other packages, and structs.py for structs.
- contexts.py: chooses the context and the stream.
- prepared.py: the one shortcut. It generates a fast launcher for calls that are like an earlier call.

The other files:

- tracing.py: puts a call into the graph of torch.compile.
- variables.py: `Kernel.write` and `Kernel.read`.
- parameter_names.py: finds the names of the parameters, for messages.
- errors.py: the two internal exceptions, and advice for the driver's errors.
- hand_over.py: `ObjectCode.get_kernel`, which loads code through cuda.core and does not use `Kernel`.

`Kernel` and `strided` are imported at their first use, so that `ObjectCode.get_kernel` imports only hand_over.py.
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
