"""Kernel: one kernel, its signature, and checked launches of it."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from cudalink import object_code
from cudalink.build.caches import CacheArgument, resolve_caches
from cudalink.errors import DriverError, InputTypeError
from cudalink.formats.resources import KernelResources
from cudalink.kernel import shapes
from cudalink.kernel.arrays import strided
from cudalink.kernel.builds import Builds
from cudalink.kernel.errors import WrongCall, explain
from cudalink.kernel.functions import Call
from cudalink.kernel.launching import Launcher
from cudalink.kernel.occupancy import Occupancy, occupancy_of
from cudalink.kernel.shapes import DimensionsArgument
from cudalink.kernel.signature import Parameter, Signature
from cudalink.object_code import ObjectCode
from cudalink.options.values import is_cuda_core
from cudalink.program import Program

__all__ = ["Kernel", "strided"]
_Result = TypeVar("_Result")


class Kernel:
    """A kernel that knows its signature, checks each call against it, and launches on any framework's arrays.

    `code` is a Program, which is compiled for the kernel called `name`, or an ObjectCode that has that kernel. `cache`
    is as for `Program.compile`. No GPU is needed until the Kernel is called.

        axpy = Kernel(Program.from_file("axpy.cu"), "axpy<float>")
        axpy(2.0, x, y, x.numel(), grid=blocks, block=256)
    """

    # Pickles name the class by this module, which stays the same if the file moves.
    __module__ = "cudalink.kernel"

    def __init__(self, code: Program | ObjectCode, name: str | bytes, *, cache: CacheArgument = None) -> None:
        if not isinstance(code, Program | ObjectCode) and not is_cuda_core(code, "ObjectCode"):
            raise InputTypeError(
                f"A Kernel is made from cudalink's Program or an ObjectCode, not from {type(code).__name__}. "
                "For a file, use Program.from_file."
            )
        if not isinstance(name, str | bytes):
            raise InputTypeError(f"A kernel's name must be a str, not {type(name).__name__}.")
        name = os.fsdecode(name)
        if not isinstance(code, Program | ObjectCode):
            code = object_code.lasting_wrapper_of(code)
        self._builds = Builds(code, name, resolve_caches(cache))
        self._entry = self._builds.first.entry
        self._signature = Signature(name, self._builds.first.description)
        self._launcher = Launcher(self._signature, self._builds)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """Return the kernel's parameters in order. A parameter's `str` is its C++ type, and its `size` is in bytes."""
        return self._signature.parameters

    @property
    def resources(self) -> KernelResources:
        """Return the registers and the memory that the kernel uses."""
        return self._entry.resources

    def occupancy(self, block: DimensionsArgument, shared_memory: int = 0) -> Occupancy:
        """Return how many such blocks fit on one multiprocessor of the architecture that the code is for."""
        try:
            threads = shapes.read_dimensions("block", block).volume
            return occupancy_of(self._entry, threads, shapes.read_shared_memory(shared_memory))
        except WrongCall as wrong:
            raise self._signature.error(wrong) from wrong.__cause__

    def sass(self) -> str:
        """Return the machine code as text. This needs nvdisasm, which the `sass` extra brings."""
        from cudalink.kernel import sass

        return sass.disassemble(self._builds.first.module.cubin, self._entry)

    def __call__(
        self,
        *arguments: object,
        grid: DimensionsArgument,
        block: DimensionsArgument,
        shared_memory: int | None = None,
        stream: object = None,
        cluster: DimensionsArgument | None = None,
        cooperative: bool | None = None,
        pdl: bool = False,
    ) -> None:
        """Check the arguments, and launch the kernel. This does not wait for the kernel to finish.

        A pointer or an accessor takes an array on a GPU, and a struct takes a dict of its members. `grid` and `cluster`
        count blocks. `shared_memory` is the dynamic bytes of each block, and a kernel that uses any must be given it.
        With no `stream`, the kernel runs on the arrays' device, in the current stream of their framework. The launch
        is `cooperative` by default if the kernel syncs its grid. With `pdl` (programmatic dependent launch), the kernel
        may start before the previous kernel on its stream has finished.

        Raises InputError if the call is wrong, and ToolchainError if there is no GPU or the driver fails.
        """
        # This is `_is_traced()`, whose call would slow down every launch.
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            keywords = {"shared_memory": shared_memory, "cluster": cluster, "cooperative": cooperative, "pdl": pdl}
            _untraced(self.__call__)(*arguments, grid=grid, block=block, stream=stream, **keywords)
            return
        for launch in self._launcher.prepared:
            if launch(arguments, grid, block, shared_memory, stream, cluster, cooperative, pdl):
                return
        try:
            self._launcher.launch(Call(arguments, grid, block, shared_memory, stream, cluster, cooperative, pdl))
        except WrongCall as wrong:
            raise self._signature.error(wrong) from wrong.__cause__
        except DriverError as error:
            raise explain(error, f"Launching {self._signature}") from None

    def write(self, name: str, value: object) -> None:
        """Set a __constant__, __device__ or __managed__ variable on the current device, once its work is done.

        `value` is a NumPy array or scalar, a ctypes value, bytes or an array on the GPU, of just the variable's size.
        """
        write = _untraced(self._builds.write) if _is_traced() else self._builds.write
        write(name, value)

    def read(self, name: str) -> bytes:
        """Return the bytes of a variable on the current device, once the device's work is done."""
        read = _untraced(self._builds.read) if _is_traced() else self._builds.read
        return read(name)

    def __reduce__(self) -> tuple[Any, ...]:
        # The ObjectCode has the format's version, and its `symbol_mapping` has the signature.
        return Kernel, (self._builds.code, self._signature.name)

    def __repr__(self) -> str:
        return f"<Kernel {self._signature} for {self._entry.arch}>"


def _is_traced() -> bool:
    """Detect that torch.compile is tracing the caller."""
    return "torch._dynamo" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())


def _untraced(method: Callable[..., _Result]) -> Callable[..., _Result]:
    """Make torch.compile, which cannot trace calls of the driver, break its graph and run the method as it is."""
    wrapped: Callable[..., _Result] = sys.modules["torch"].compiler.disable(method)
    return wrapped
