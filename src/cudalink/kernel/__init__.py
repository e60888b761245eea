"""Kernel: one kernel, its signature, and checked launches of it."""

from __future__ import annotations

import functools
import os
from typing import Any

from cudalink import object_code
from cudalink.build.caches import CacheArgument, resolve_caches
from cudalink.errors import DriverError, InputError, InputTypeError, warn
from cudalink.formats import names
from cudalink.formats.resources import KernelResources
from cudalink.formats.variables import Variable
from cudalink.kernel import contexts, description, parameter_names, shapes, variables
from cudalink.kernel.builds import MachineCode
from cudalink.kernel.errors import Refused, WrongCall, explain
from cudalink.kernel.launching import Launcher
from cudalink.kernel.modules import Module
from cudalink.kernel.occupancy import Occupancy, occupancy_of
from cudalink.kernel.shapes import DimensionsArgument
from cudalink.kernel.signature import Parameter, Signature
from cudalink.object_code import ObjectCode
from cudalink.options.values import is_cuda_core
from cudalink.program import Program

__all__ = ["Kernel"]

# Libraries and the compiler add hundreds of constants to a cubin. The last stands for a static of a function.
_NOT_THE_USERS = ("cuda::", "cub::", "thrust::", "cute::", "cutlass::", "std::", "cooperative_groups::", "__", "_ZZ")


class Kernel:
    """The kernel with this name in a Program, which is compiled for it, or in an ObjectCode.

    It needs no GPU until it is called. `cache` is as for `Program.compile`.
    """

    def __init__(self, code: Program | ObjectCode, name: str | bytes, *, cache: CacheArgument = None) -> None:
        if not isinstance(code, Program | ObjectCode) and not is_cuda_core(code, "ObjectCode"):
            raise InputTypeError(
                f"A Kernel is made from cudalink's Program or an ObjectCode, not from {type(code).__name__}. "
                "For a file, use Program.from_file."
            )
        if not isinstance(name, str | bytes):
            raise InputTypeError(f"A kernel's name must be a str, not {type(name).__name__}.")
        name = os.fsdecode(name)
        caches = resolve_caches(cache)
        if isinstance(code, Program):
            self._machine_code = MachineCode(description.compile_for(code, name, caches), caches, code._modules)
            texts = code._texts()
        else:
            code = object_code.coerce(code)
            self._machine_code = MachineCode(code, caches, code._modules)
            texts = []
        self._code = self._machine_code.code
        self._module = self._machine_code.to_inspect()
        symbol = description.find_symbol(self._code, name, self._module.entry_points, "kernel")
        self._entry = self._module.entry_points[symbol]
        self._signature = self._read_signature(name, texts)
        only_build = self._module if self._machine_code.has_one_build else None
        self._launcher = Launcher(
            self._signature, self._entry, self._machine_code.to_run, only_build, self._code._unfilled
        )
        if isinstance(code, Program):
            _warn_of_copied_variables(name, self._module, first=next(iter(code._modules.values()), self._module))

    def _read_signature(self, name: str, texts: list[bytes]) -> Signature:
        symbol, sizes = self._entry.symbol, self._entry.parameter_sizes
        in_source = names.plain_name(symbol).rpartition("::")[2]
        find_names = functools.cache(functools.partial(parameter_names.find, texts, in_source, len(sizes)))
        return Signature(name, description.types_of(self._code, name, symbol), sizes, find_names)

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """One item for each parameter. Its `str` is the C++ type, and its `size` is in bytes."""
        return self._signature.parameters

    @property
    def resources(self) -> KernelResources:
        """The registers and the memory that it takes."""
        return self._entry.resources

    def occupancy(self, block: DimensionsArgument, shared_memory: int = 0) -> Occupancy:
        """How many such blocks fit on one multiprocessor of the architecture that the code is for."""
        try:
            threads = shapes.read_dimensions("block", block).volume
            return occupancy_of(self._entry, threads, shapes.read_shared_memory(shared_memory))
        except WrongCall as wrong:
            raise self._signature.error(wrong) from wrong.__cause__

    def sass(self) -> str:
        """Its machine code as text. This needs nvdisasm, which the `sass` extra brings."""
        from cudalink.kernel import sass

        return sass.disassemble(self._module.cubin, self._entry)

    def __call__(
        self,
        *arguments: object,
        grid: DimensionsArgument,
        block: DimensionsArgument,
        shared_memory: int = 0,
        stream: object = None,
        cluster: DimensionsArgument | None = None,
        cooperative: bool = False,
    ) -> None:
        """Check the arguments, and launch. This does not wait for the kernel to finish.

        `grid` and `cluster` count blocks, and `shared_memory` is the dynamic bytes of each block. With no `stream`,
        the kernel runs on the arrays' device, in the current stream of their framework.
        """
        try:
            shape = shapes.read_shape(grid, block, shared_memory, cluster)
            self._launcher.launch(arguments, shape, stream, cooperative)
        except WrongCall as wrong:
            raise self._signature.error(wrong) from wrong.__cause__
        except DriverError as error:
            raise explain(error, f"Launching {self._signature}") from None

    def write(self, name: str, value: object) -> None:
        """Set a __constant__, __device__ or __managed__ variable on the current device, once its work is done.

        `value` is a NumPy array or scalar, a ctypes value, bytes or an array on the GPU, of just the variable's size.
        """
        variable = self._variable(name)
        try:
            data = variables.checked(value, variable)
            with contexts.Entered(None, None) as device:
                variables.write(self._machine_code.to_run(device), variable, data)
        except Refused as refused:
            raise InputError(f"The value for '{name}' {refused}.") from refused.__cause__
        except DriverError as error:
            raise explain(error, f"Writing '{name}'") from None

    def read(self, name: str) -> bytes:
        """The bytes of such a variable on the current device, once its work is done."""
        variable = self._variable(name)
        try:
            with contexts.Entered(None, None) as device:
                return variables.read(self._machine_code.to_run(device), variable)
        except DriverError as error:
            raise explain(error, f"Reading '{name}'") from None

    def _variable(self, name: str) -> Variable:
        if not isinstance(name, str):
            raise InputTypeError(f"A variable's name must be a str, not {type(name).__name__}.")
        known = self._module.variables
        return known[description.find_symbol(self._code, name, known, "variable")]

    def __reduce__(self) -> tuple[Any, ...]:
        # The ObjectCode has the format's version, and its `symbol_mapping` has the signature.
        return Kernel, (self._code, self._signature.name)

    def __repr__(self) -> str:
        return f"<Kernel {self._signature} for {self._entry.arch}>"


def _warn_of_copied_variables(name: str, module: Module, first: Module) -> None:
    """`first` is that of the Program's first Kernel."""
    if module is first or module.cubin.arch != first.cubin.arch:
        return
    in_both = map(names.plain_name, module.variables.keys() & first.variables.keys())
    if copied := sorted(variable for variable in in_both if not variable.startswith(_NOT_THE_USERS)):
        warn(
            f"{name} has its own copy of {', '.join(copied)}, apart from that of an earlier Kernel of this Program. "
            "To share them, instantiate each template explicitly in the source."
        )
