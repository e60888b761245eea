"""From any kind of ObjectCode to finished cubins."""

from cudalink import formats, object_code
from cudalink.arch import Arch, dotted
from cudalink.build.caches import Caches
from cudalink.errors import InputError, ToolchainError
from cudalink.formats.cubin import Cubin
from cudalink.formats.image import archs_of, images_of
from cudalink.kernel.modules import Module
from cudalink.linker import Linker, LinkerOptions
from cudalink.object_code import ObjectCode
from cudalink.toolchain import driver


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
