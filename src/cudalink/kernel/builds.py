"""From any kind of ObjectCode to finished cubins."""

from typing import Any, NamedTuple

from cudalink import formats, object_code
from cudalink.arch import Arch, dotted
from cudalink.build.caches import Caches
from cudalink.errors import DriverError, InputError, InputTypeError, ToolchainError, warn
from cudalink.formats import names
from cudalink.formats.cubin import Cubin
from cudalink.formats.entry_points import EntryPoint
from cudalink.formats.image import archs_of, images_of
from cudalink.formats.variables import Variable
from cudalink.kernel import contexts, description, unfilled, variables
from cudalink.kernel.description import Description
from cudalink.kernel.errors import Refused, WrongCall, explain
from cudalink.kernel.modules import Module
from cudalink.linker import Linker, LinkerOptions
from cudalink.object_code import ObjectCode
from cudalink.program import Program
from cudalink.toolchain import driver

# Libraries and the compiler add hundreds of constants to a cubin. The last stands for a static of a function.
_NOT_THE_USERS = ("cuda::", "cub::", "thrust::", "cute::", "cutlass::", "std::", "cooperative_groups::", "__", "_ZZ")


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
        self._texts = []
        if isinstance(code, Program):
            self._machine_code = MachineCode(description.compile_for(code, name, caches), caches, code._modules)
            self._texts = code._texts()
        else:
            self._machine_code = MachineCode(code, caches, code._modules)
        self.code = self._machine_code.code
        module = self._machine_code.to_inspect()
        entry = module.entry_points[description.find_symbol(self.code, name, module.entry_points, "kernel")]
        self.first = Build(module, entry, description.describe(self.code, name, entry, self._texts))
        self._must_be_written = unfilled.used_by(entry.symbol, module, self.code._unfilled)
        if isinstance(code, Program):
            _warn_of_copied_variables(name, module, first=next(iter(code._modules.values()), module))

    @property
    def has_one_build(self) -> bool:
        """Return whether every GPU gets the first build, or none."""
        return self._machine_code.has_one_build

    def check_without_gpu(self) -> None:
        """Raise `WrongCall` if the kernel cannot be launched yet on any GPU. This does not touch the driver."""
        if self.has_one_build:
            unfilled.refuse_if_never_written(self.first.module, self._must_be_written)

    def load_in_current_context(self, device: int) -> tuple[Build, Any]:
        """Make the kernel ready in this thread's context, which is on `device`. Return its build and its CUkernel.

        This is called before the first launch in each context, and again after a `WrongCall`. It may be called more
        often. Later launches check nothing about variables.
        """
        module = self._machine_code.to_run(device)
        entry = module.entry_points.get(self.first.entry.symbol)
        if entry is None or entry.parameter_sizes != self.first.entry.parameter_sizes:
            raise WrongCall(
                f"The code for GPU {device} has no such kernel as that for {self.first.entry.arch} has. "
                "Make the Kernel while that GPU is current"
            )
        if used := unfilled.used_by(entry.symbol, module, self.code._unfilled):
            unfilled.refuse_if_not_written_here(module, used, device)
        return Build(module, entry, self.first.description), module.kernel(entry.symbol)

    def write(self, name: str, value: object) -> None:
        """Set a variable on the current device."""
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
        """Return the bytes of a variable on the current device."""
        variable = self._variable(name)
        try:
            with contexts.Entered(None, None) as device:
                return variables.read(self._machine_code.to_run(device), variable)
        except DriverError as error:
            raise explain(error, f"Reading '{name}'") from None

    def _variable(self, name: str) -> Variable:
        if not isinstance(name, str):
            raise InputTypeError(f"A variable's name must be a str, not {type(name).__name__}.")
        known = self.first.module.variables
        return known[description.find_symbol(self.code, name, known, "variable")]


class MachineCode:
    """The builds of one code, as it is now, for each GPU that it serves.

    `modules` has a module for the bytes of each cubin. Those who share it share their variables.
    """

    def __init__(self, code: ObjectCode, caches: Caches, modules: dict[bytes, Module]) -> None:
        self.code = object_code.in_memory(code)
        (self._source,) = object_code.read_sources([self.code])
        self._archs = archs_of(images_of(self._source.units))
        if not self._archs:
            raise InputError(f"{self._source.label} has no device code in a format that cudalink can read.")
        self._caches = caches
        self._modules = modules
        self._by_arch: dict[int, Module] = {}

    @property
    def has_one_build(self) -> bool:
        return self._source.kind == "cubin"

    def to_inspect(self) -> Module:
        """That for the default architecture if the code serves it, and else that for its newest."""
        # A cubin has no choice to make, so it does not start the driver.
        default = None if self.has_one_build else driver.default_arch()
        return self._module_for(default if default and self._serves(default) else self._archs[-1])

    def to_run(self, device: int) -> Module:
        label = self._source.label
        arch = driver.arch_of(device)
        if not self._serves(arch):
            raise InputError(
                f"{label} was built for {', '.join(map(str, self._archs))}, which cannot run on GPU {device}, "
                f"an {arch}. Build it with arch='{arch}', or leave arch unset."
            )
        module = self._module_for(arch)
        toolkit, installed = module.cubin.toolkit, driver.version()
        if toolkit and installed and toolkit[0] > installed[0]:
            raise ToolchainError(
                f"{label} is from CUDA {dotted(toolkit)}, but the driver supports CUDA {dotted(installed)}. "
                f"Upgrade the driver, or compile with cudalink's cu{installed[0]} extra."
            )
        return module

    def _serves(self, arch: Arch) -> bool:
        return all(unit.pick_to_run(arch) for unit in self._source.units)

    def _module_for(self, arch: Arch) -> Module:
        if arch.number not in self._by_arch:
            with formats.blaming(self._source.label):
                data = self._finished_cubin(arch) or self._link(arch)
                module = self._modules.get(data) or self._modules.setdefault(data, Module(Cubin(data)))
            self._by_arch.setdefault(arch.number, module)
        return self._by_arch[arch.number]

    def _finished_cubin(self, arch: Arch) -> bytes | None:
        unit, *others = self._source.units
        image = unit.pick_to_run(arch)
        if others or image is None or image.relocatable is not False:
            return None
        return image.machine_code()

    def _link(self, arch: Arch) -> bytes:
        """This also assembles PTX."""
        linker = _LinkerForGpu(self.code, Arch(arch.number), self._source.name)
        return bytes(linker.link("cubin", cache=self._caches).code)


class _LinkerForGpu(Linker):
    """The architecture is a GPU's, and not the user's choice. So a bundle may answer with the nearest that it has."""

    def __init__(self, code: ObjectCode, gpu: Arch, name: str) -> None:
        self._gpu = gpu
        super().__init__(code, options=LinkerOptions(name=name or None))

    def _default_arch(self) -> Arch:
        return self._gpu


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
