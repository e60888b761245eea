"""Kernel: one kernel, its signature, and checked launches of it."""

from __future__ import annotations

import functools
import os
from typing import Any

from cudalink import formats, object_code
from cudalink.build.caches import CacheArgument, resolve_caches
from cudalink.errors import DriverError, InputError, InputTypeError, warn
from cudalink.formats import names
from cudalink.formats.cubin import Cubin
from cudalink.formats.resources import KernelResources
from cudalink.formats.variables import Variable
from cudalink.gpu import Refused, contexts, shapes, transfers
from cudalink.gpu.explain import explain
from cudalink.gpu.functions import Function
from cudalink.gpu.launching import Launcher
from cudalink.gpu.modules import Module
from cudalink.gpu.occupancy import Occupancy, occupancy_of
from cudalink.gpu.parameters import Parameter, parameters_of
from cudalink.gpu.shapes import DimensionsArgument
from cudalink.gpu.signature import Signature
from cudalink.kernel import machine_code, naming
from cudalink.object_code import ObjectCode
from cudalink.options.values import is_cuda_core
from cudalink.program import Program
from cudalink.sources import parameter_names

__all__ = ["Kernel"]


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
        self._caches = resolve_caches(cache)
        if isinstance(code, Program):
            self._code = naming.compile_for(code, name, self._caches)
            self._modules = code._modules
            texts = code._texts()
        else:
            self._code = object_code.coerce(code)
            self._modules = self._code._modules
            texts = []
        self._module = self._module_of(machine_code.cubin_to_inspect(self._code, self._caches))
        symbol = naming.find_symbol(self._code, name, self._module.entry_points, "kernel")
        self._entry = self._module.entry_points[symbol]
        parameters = parameters_of(naming.types_of(self._code, symbol), self._entry.parameter_sizes)
        in_source = names.plain_name(symbol).rpartition("::")[2]
        find_names = functools.partial(parameter_names.find, texts, in_source, len(parameters))
        self._signature = Signature(name, parameters, functools.cache(find_names))
        self._shapes = shapes.Shapes(self._entry)
        self._functions: dict[int, Function] = {}
        self._launcher = Launcher(self._signature, self._function_on)
        if isinstance(code, Program):
            self._warn_of_copied_variables()

    def _module_of(self, cubin: Cubin) -> Module:
        """Kernels that come from the same object and the same bytes share one, and so their variables."""
        data = cubin.machine_code()
        with formats.blaming(f"'{self._code.name or self._code.code_type}'"):
            return self._modules.get(data) or self._modules.setdefault(data, Module(cubin))

    def _warn_of_copied_variables(self) -> None:
        """A variable that starts as zero is there to be written. Libraries have many of one byte that never are."""
        others = [module for module in list(self._modules.values()) if module is not self._module]
        copied = [
            names.plain_name(symbol)
            for symbol, variable in (self._module.variables.items() if others else ())
            if variable.starts_as_zero and variable.size > 1 and any(symbol in other.variables for other in others)
        ]
        if copied:
            warn(
                f"{self._signature.name} has its own copy of {', '.join(copied)}, apart from that of an earlier Kernel "
                "of this Program. To share them, compile once with all the names, and make each Kernel from the result."
            )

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
        except Refused as refused:
            raise self._signature.error(str(refused)) from None

    def sass(self) -> str:
        """Its machine code as text. This needs nvdisasm, which the `sass` extra brings."""
        from cudalink.gpu import sass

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
            self._launcher.launch(
                arguments, self._shapes.read(grid, block, shared_memory, cluster), stream, cooperative
            )
        except Refused as refused:
            raise self._signature.error(str(refused)) from None
        except DriverError as error:
            raise explain(error, f"Launching {self._signature}") from None

    def _function_on(self, device: int) -> Function:
        if device not in self._functions:
            module = self._module_of(machine_code.cubin_to_run(self._code, device, self._caches))
            symbol = naming.find_symbol(self._code, self._entry.symbol, module.entry_points, "kernel")
            self._functions[device] = Function(module, symbol, device)
        return self._functions[device]

    def write(self, name: str, value: object) -> None:
        """Set a __constant__, __device__ or __managed__ variable on the current device, once its work is done.

        `value` is a NumPy array or scalar, a ctypes value, bytes or an array on the GPU, of just the variable's size.
        """
        variable = self._variable(name)
        try:
            data = transfers.checked(value, variable)
            with contexts.Entered(None, None) as device:
                transfers.write(self._function_on(device).module, variable, data)
        except Refused as refused:
            raise InputError(f"The value for '{name}' {refused}.") from None
        except DriverError as error:
            raise explain(error, f"Writing '{name}'") from None

    def read(self, name: str) -> bytes:
        """The bytes of such a variable on the current device, once its work is done."""
        variable = self._variable(name)
        try:
            with contexts.Entered(None, None) as device:
                return transfers.read(self._function_on(device).module, variable)
        except DriverError as error:
            raise explain(error, f"Reading '{name}'") from None

    def _variable(self, name: str) -> Variable:
        if not isinstance(name, str):
            raise InputTypeError(f"A variable's name must be a str, not {type(name).__name__}.")
        variables = self._module.variables
        return variables[naming.find_symbol(self._code, name, variables, "variable")]

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, (self._code, self._signature.name)

    def __repr__(self) -> str:
        return f"<Kernel {self._signature} for {self._entry.arch}>"
