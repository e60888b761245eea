"""The machine code of one Kernel for each kind of GPU, and the Kernel's access to its variables.

A Kernel is made before anyone knows which GPU will run it, and a machine may have several kinds of GPU. So a Kernel has
a *first build*, which is made at once, and gets further builds as GPUs need them.

These are the classes between a Kernel and the driver:

- `KernelBuilds` belongs to one Kernel. It has a `KernelBuild` for each GPU, which says where the kernel is in a
  `Module`.
- A `KernelCompiler` (compilations.py) belongs to one Kernel of a Program, and compiles that Program.
- A `Compilation` (compilations.py) is the result of one compile. Several Kernels can run in it. A Program or an
  ObjectCode keeps its `Compilations`, so that a later Kernel finds them.
- A `Loader` (loading.py) belongs to one Compilation. It turns that code into a `Module`, which is a finished cubin.
- A `KernelGroup` (compilations.py) has the Kernels that are meant to share variables. Its `SharedVariables`
  (variables.py) has the values that were written to those variables.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from cudalink import object_code
from cudalink.arch import Arch
from cudalink.errors import CompileError, DriverError, InputError, InputTypeError
from cudalink.formats.launch_needs import EntryPoint
from cudalink.formats.variables import CubinVariable, stable_name
from cudalink.kernel import contexts
from cudalink.kernel.compilations import Compilation, Compilations, GroupMember, KernelCompiler, global_variables_of
from cudalink.kernel.errors import UnusableValue, WrongCall, explain_driver_error
from cudalink.kernel.loading import Module
from cudalink.kernel.signature import ParameterList, describe_parameters, find_symbol
from cudalink.kernel.variables import bytes_of, check_size, read_value, variables_to_write_first
from cudalink.object_code import ObjectCode
from cudalink.pipeline.caches import Caches
from cudalink.program import Program, recipe_of
from cudalink.toolchain import driver


class KernelBuild(NamedTuple):
    """A kernel in the machine code for one kind of GPU.

    Attributes:
        module: The cubin that contains the kernel.
        entry: The kernel's symbol, resources and limits in that cubin.
        description: The kernel's parameters.
        unfilled: The variables that only skipped host code fills. The user must write them before a launch.
    """

    module: Module
    entry: EntryPoint
    description: ParameterList
    unfilled: list[CubinVariable]


class KernelBuilds:
    """The builds of one kernel for each kind of GPU, and their variables.

    Attributes:
        first: The build that is made at once, with no GPU. It gives the Kernel's parameters and resources.
        code: The code of the first build, which a pickle of the Kernel holds.
    """

    def __init__(self, code: Program | ObjectCode, name: str, caches: Caches) -> None:
        self._name = name
        self._caches = caches
        self._compiler: KernelCompiler | None = None
        self._by_device: dict[int, KernelBuild] = {}
        self._lock = threading.Lock()
        if isinstance(code, Program):
            self._compiler = KernelCompiler(recipe_of(code), caches)
            # The kernel's own compile gives its signature. The kernel runs in the earliest compile that contains it,
            # so that Kernels share variables.
            self._compilation, self.code = Compilations.of(code).add_kernel(self._compiler, name, caches)
            self._compiler.report_pch_status(code)
        else:
            self.code = object_code.in_memory(code)
            self._compilation = Compilations.of(code).add_object_code(self.code, name)
        self._variables = self._compilation.group.variables
        module = self._compilation.loader.module_to_inspect(caches)
        symbol = find_symbol(self.code, name, module.entry_points, "kernel")
        self.first = self._build_in(self._compilation, module, symbol, self.code)

    @property
    def has_one_build(self) -> bool:
        """Return whether the first build is the only possible build, so that a GPU either runs it or is refused."""
        return self._compilation.loader.is_cubin and not (self._compiler and self._compiler.leaves_arch_unset)

    def check_without_gpu(self) -> None:
        """Raise `WrongCall` if the kernel cannot be launched yet on any GPU. This does not touch the driver."""
        if self._compilation.loader.is_cubin:
            self._variables.refuse_if_unwritten(self.first.module, self.first.unfilled, None)

    def load_in_current_context(self, device: int) -> tuple[KernelBuild, Any]:
        """Make the kernel ready in this thread's context, which is on `device`. Return its build and its CUkernel.

        This must be called before the first launch in each context, and again after a `WrongCall`. Further calls do
        no harm, and later launches need none.
        """
        build = self._on_device(device)
        self._variables.refuse_if_unwritten(build.module, build.unfilled, device)
        self._variables.apply_writes(build.module, build.entry.symbol, device)
        return build, build.module.kernel(build.entry.symbol)

    def uses_variables(self) -> bool:
        """Return whether the kernel may use a ``__device__`` or ``__managed__`` variable."""
        return bool(global_variables_of(self.first.module, self.first.entry.symbol))

    def variables_in_current_context(self, device: int) -> list[tuple[int, int]]:
        """Return the address and the size of each such variable in this thread's context, which is on `device`."""
        build, _ = self.load_in_current_context(device)
        variables = global_variables_of(build.module, build.entry.symbol).values()
        return [(build.module.address_of(variable), variable.size) for variable in variables]

    def write(self, name: str, value: object) -> None:
        """Set every copy of a variable on the current device."""
        with _explaining("Writing", name):
            # A wrong name or value is reported before a missing GPU is.
            first_variable = self._find_variable(name, self.first.module) if self.can_check_without_gpu() else None
            source = read_value(value)
            if first_variable is not None:
                check_size(source, first_variable)
            with contexts.EnteredContext() as device:
                module = self._on_device(device).module
                # The device may run another build, in which the variable has another size.
                variable = self._find_variable(name, module)
                check_size(source, variable)
                self._variables.write(module, variable, bytes_of(source), device)

    def read(self, name: str) -> bytes:
        """Return the bytes of a variable on the current device."""
        with _explaining("Reading", name):
            if self.can_check_without_gpu():
                # This raises for a wrong name before a missing GPU does.
                self._find_variable(name, self.first.module)
            with contexts.EnteredContext() as device:
                module = self._on_device(device).module
                return self._variables.read(module, self._find_variable(name, module), device)

    def can_check_without_gpu(self) -> bool:
        """Return whether a call can be checked against the first build: there is no other build, or there is no GPU."""
        return self.has_one_build or driver.current_device() is None

    def _find_variable(self, name: str, module: Module) -> CubinVariable:
        """Return the module's variable that the user calls `name`, or raise InputError."""
        if not isinstance(name, str):
            raise InputTypeError(f"A variable's name must be a str, not {type(name).__name__}.")
        return module.variables[find_symbol(self.code, name, module.variables, "variable")]

    def _build_in(self, compilation: Compilation, module: Module, symbol: str, own_code: ObjectCode) -> KernelBuild:
        """Return the build of the kernel with this symbol in a compilation's module. `own_code` has its signature."""
        entry = module.entry_points[symbol]
        texts = self._compiler.texts if self._compiler else []
        unfilled = variables_to_write_first(symbol, module, compilation.loader.source.facts.unfilled)
        return KernelBuild(module, entry, describe_parameters(own_code, self._name, entry, texts), unfilled)

    def _on_device(self, device: int) -> KernelBuild:
        """Return the build that a device runs. Raise if it does not take the same arguments as the first build."""
        with self._lock:
            if device not in self._by_device:
                build = self._build_for(device)
                if build is None or build.description.contradicts(self.first.description):
                    raise WrongCall(
                        f"This kernel is missing from the build for GPU {device}, or has different parameters there "
                        f"than for {self.first.entry.arch}. Make a Kernel for each kind of GPU, while that GPU is "
                        "current"
                    )
                self._by_device[device] = build
            return self._by_device[device]

    def _build_for(self, device: int) -> KernelBuild | None:
        """Return the build for a device, or None if the code for that device lacks the kernel."""
        loader = self._compilation.loader
        gpu = driver.arch_of(device)
        if self._compiler and self._compiler.leaves_arch_unset and not loader.can_run_on(gpu):
            return self._compile_again(self._compiler, device, gpu)
        module = loader.module_to_run(device, self._caches)
        if module is self.first.module:
            return self.first
        if self.first.entry.symbol not in module.entry_points:
            return None
        return self._build_in(self._compilation, module, self.first.entry.symbol, self.code)

    def _compile_again(self, first_compiler: KernelCompiler, device: int, gpu: Arch) -> KernelBuild | None:
        """Compile the Program for another kind of GPU. Return None if the result lacks the kernel.

        Kernels that share a module in the first build also share a module on that GPU.
        """
        if changed := first_compiler.manifest.first_change():
            raise InputError(
                f"{self._name} has to be built again for GPU {device}, an {gpu}, but '{changed}' has changed since "
                f"its build for {self.first.entry.arch}. Make the Kernel again, or undo that change."
            )
        compiler = first_compiler.for_gpu(gpu)
        own = Compilation(compiler.compile(self._name), self._name)
        own_kernels = own.loader.module_to_run(device, self._caches).entry_points
        kernel = stable_name(find_symbol(own.code, self._name, own_kernels, "kernel"))

        # The first build may run in the compile of another Kernel. That compile is then repeated too, if possible.
        by_gpu, other_name = self._compilation.for_other_gpus, self._compilation.name
        if gpu not in by_gpu and other_name != self._name:
            with contextlib.suppress(CompileError, InputError):
                by_gpu.setdefault(gpu, Compilation(compiler.compile(other_name), other_name))
        shared = by_gpu.setdefault(gpu, own)

        module = shared.loader.module_to_run(device, self._caches)
        symbol = module.kernels_by_stable_name.get(kernel)
        if symbol is None:
            return None
        compile_ptx = functools.partial(compiler.compile_ptx, self._name)
        self._compilation.group.add(GroupMember(self._name, module, symbol, compile_ptx), gpu)
        return self._build_in(shared, module, symbol, own.code)


@contextlib.contextmanager
def _explaining(action: str, name: str) -> Iterator[None]:
    """Turn the failures of writing or reading a variable into errors that name the variable."""
    try:
        yield
    except UnusableValue as refused:
        raise InputError(f"The value for '{name}' {refused}.") from refused.__cause__
    except WrongCall as wrong:
        raise InputError(f"{action} '{name}' failed. {wrong}.") from None
    except DriverError as error:
        raise explain_driver_error(error, f"{action} '{name}'") from None
