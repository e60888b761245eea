"""The builds of one kernel for each kind of GPU, and the way from a Kernel to its variables."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from cudalink import object_code
from cudalink.arch import Arch
from cudalink.build.caches import Caches
from cudalink.errors import CompileError, DriverError, InputError, InputTypeError
from cudalink.formats.entry_points import EntryPoint
from cudalink.formats.variables import Variable, stable_name
from cudalink.kernel import contexts, description, variables
from cudalink.kernel.compilations import Compilation, Compilations, ProgramCopy
from cudalink.kernel.description import Description
from cudalink.kernel.errors import Refused, WrongCall, explain
from cudalink.kernel.loading import Module
from cudalink.object_code import ObjectCode
from cudalink.program import Program
from cudalink.toolchain import driver


class Build(NamedTuple):
    """A kernel in the machine code for one kind of GPU."""

    module: Module
    entry: EntryPoint
    description: Description


class Builds:
    """The builds of one kernel for each kind of GPU, and their variables.

    `first` is the build that a Kernel shows, and `code` is what its pickle holds.
    """

    def __init__(self, code: Program | ObjectCode, name: str, caches: Caches) -> None:
        self._name = name
        self._caches = caches
        self._program: ProgramCopy | None = None
        self._texts: list[bytes] = []
        self._by_device: dict[int, tuple[Build, list[Variable]]] = {}
        self._lock = threading.Lock()
        if isinstance(code, Program):
            self._program = ProgramCopy(code, caches)
            self._texts = code._texts()
            own_code = self._program.compile_kernel(name)
            code._pch_status = self._program.pch_status
            own, self._compilation = Compilations.of(code).for_program(self._program, own_code, name)
        else:
            own_code = object_code.in_memory(code)
            own = self._compilation = Compilations.of(code).for_object_code(own_code, name)
        own_build = self._build_in(own.loader.module_to_inspect(caches), own_code)
        self.first = _moved(own_build, self._compilation.loader.module_to_inspect(caches))
        self.code = own_code
        if self._compilation.code.code != own_code.code:
            self.code = _with_names_of(own_code, self._compilation.code, name, self.first.entry.symbol)
        self._variables = self._compilation.group.variables
        self._unfilled = variables.must_be_written(
            self.first.entry.symbol, self.first.module, self.code._facts.unfilled
        )

    @property
    def has_one_build(self) -> bool:
        """Return whether every GPU gets the first build, or none."""
        return self._compilation.loader.is_cubin and not (self._program and self._program.is_for_any_gpu)

    def check_without_gpu(self) -> None:
        """Raise `WrongCall` if the kernel cannot be launched yet on any GPU. This does not touch the driver."""
        if self._compilation.loader.is_cubin:
            self._variables.refuse_if_unwritten(self.first.module, self._unfilled, None)

    def load_in_current_context(self, device: int) -> tuple[Build, Any]:
        """Make the kernel ready in this thread's context, which is on `device`. Return its build and its CUkernel.

        This is called before the first launch in each context, and again after a `WrongCall`. It may be called more
        often. Later launches check nothing about variables.
        """
        found, unfilled = self._on_device(device)
        self._variables.refuse_if_unwritten(found.module, unfilled, device)
        self._variables.prepare(found.module, found.entry.symbol, device)
        return found, found.module.kernel(found.entry.symbol)

    def write(self, name: str, value: object) -> None:
        """Set every copy of a variable on the current device."""
        with _explaining("Writing", name):
            if self._only_first_matters():
                variables.checked(value, self._variable(name, self.first.module))
            with contexts.Entered(None, None) as device:
                module = self._on_device(device)[0].module
                variable = self._variable(name, module)
                data = variables.bytes_of(variables.checked(value, variable))
                self._variables.write(module, variable, data, device)

    def read(self, name: str) -> bytes:
        """Return the bytes of a variable on the current device."""
        with _explaining("Reading", name):
            if self._only_first_matters():
                self._variable(name, self.first.module)
            with contexts.Entered(None, None) as device:
                module = self._on_device(device)[0].module
                return self._variables.read(module, self._variable(name, module), device)

    def _only_first_matters(self) -> bool:
        """Return whether the first build can judge a call, so that a wrong call is refused even with no GPU."""
        return self.has_one_build or driver.current_device() is None

    def _variable(self, name: str, module: Module) -> Variable:
        if not isinstance(name, str):
            raise InputTypeError(f"A variable's name must be a str, not {type(name).__name__}.")
        return module.variables[description.find_symbol(self.code, name, module.variables, "variable")]

    def _build_in(self, module: Module, code: ObjectCode) -> Build:
        """Find the kernel in a module that was made from `code`, and describe it."""
        entry = module.entry_points[description.find_symbol(code, self._name, module.entry_points, "kernel")]
        return Build(module, entry, description.describe(code, self._name, entry, self._texts))

    def _on_device(self, device: int) -> tuple[Build, list[Variable]]:
        """Return the build that the device runs, and the variables that must be written before it is launched."""
        with self._lock:
            if device not in self._by_device:
                found, code = self._build_for(device)
                if found.entry.parameter_sizes != self.first.entry.parameter_sizes:
                    raise self._missing_on(device)
                unfilled = variables.must_be_written(found.entry.symbol, found.module, code._facts.unfilled)
                self._by_device[device] = found, unfilled
            return self._by_device[device]

    def _build_for(self, device: int) -> tuple[Build, ObjectCode]:
        """Return the build for a device, and the code that its module comes from."""
        loader = self._compilation.loader
        gpu = driver.arch_of(device)
        if self._program and self._program.is_for_any_gpu and not loader.serves(gpu):
            return self._build_again(self._program, device, gpu)
        module = loader.module_to_run(device, self._caches)
        if module is self.first.module:
            return self.first, self.code
        entry = module.entry_points.get(self.first.entry.symbol)
        if entry is None:
            raise self._missing_on(device)
        return Build(module, entry, description.describe(self.code, self._name, entry, self._texts)), self.code

    def _build_again(self, first: ProgramCopy, device: int, gpu: Arch) -> tuple[Build, ObjectCode]:
        """Compile for another kind of GPU. The kernels that share a module in the first build share one there too."""
        if changed := first.manifest.first_change():
            raise InputError(
                f"{self._name} has to be built again for GPU {device}, an {gpu}, but '{changed}' has changed since "
                f"its build for {self.first.entry.arch}. Make the Kernel again, or undo that change."
            )
        program = ProgramCopy(first, self._caches, gpu)
        own = Compilation(program.compile_kernel(self._name), self._name)
        own_build = self._build_in(own.loader.module_to_run(device, self._caches), own.code)
        others, first_name = self._compilation.for_other_gpus, self._compilation.name
        if gpu not in others and first_name != self._name:
            # The other kernel need not compile for every GPU that this kernel does.
            with contextlib.suppress(CompileError, InputError):
                others.setdefault(gpu, Compilation(program.compile_kernel(first_name), first_name))
        shared = others.setdefault(gpu, own)
        module = shared.loader.module_to_run(device, self._caches)
        if stable_name(own_build.entry.symbol) not in module.kernels_by_stable_name:
            raise self._missing_on(device)
        found = _moved(own_build, module)
        self._compilation.group.add_user(program.user_of(self._name, module, found.entry.symbol), gpu)
        return found, shared.code

    def _missing_on(self, device: int) -> WrongCall:
        return WrongCall(
            f"This kernel is missing from the build for GPU {device}, or has different parameters there than for "
            f"{self.first.entry.arch}. Make a Kernel for each kind of GPU, while that GPU is current"
        )


def _moved(own: Build, module: Module) -> Build:
    """Return the same kernel in the module of another compile of its source."""
    if module is own.module:
        return own
    symbol = module.kernels_by_stable_name[stable_name(own.entry.symbol)]
    return Build(module, module.entry_points[symbol], own.description)


def _with_names_of(own: ObjectCode, shared: ObjectCode, name: str, symbol: str) -> ObjectCode:
    """Return the shared code with what a kernel's own compile found out about its name, such as its signature."""
    code = object_code.in_memory(shared)
    code._names = {**own.symbol_mapping, name: os.fsencode(symbol)}
    return code


@contextlib.contextmanager
def _explaining(action: str, name: str) -> Iterator[None]:
    """Turn the failures of writing or reading a variable into errors that name the variable."""
    try:
        yield
    except Refused as refused:
        raise InputError(f"The value for '{name}' {refused}.") from refused.__cause__
    except WrongCall as wrong:
        raise InputError(f"{action} '{name}' failed. {wrong}.") from None
    except DriverError as error:
        raise explain(error, f"{action} '{name}'") from None
